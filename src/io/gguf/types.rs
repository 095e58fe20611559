//! The names and sizes of ggml's tensor types, including those that can only be listed.

use crate::{DType, dtype::foreign::FOREIGN, io::tensor::StoredType};

/// The interleaved layouts of 4-bit blocks that ggml no longer reads either.
const WITHDRAWN: &[(u32, &str)] = &[
    (31, "q4_0_4_4"),
    (32, "q4_0_4_8"),
    (33, "q4_0_8_8"),
    (36, "iq4_nl_4_4"),
    (37, "iq4_nl_4_8"),
    (38, "iq4_nl_8_8"),
];

/// The type with this number, the values in its block, and the block's bytes.
///
/// A number from a later ggml or from a fork has no known size, and counts as no bytes.
pub(super) fn lookup(id: u32) -> (StoredType, usize, usize) {
    if let Some(dtype) = DType::from_ggml_id(id) {
        return (StoredType::Supported(dtype), dtype.block_len(), dtype.block_bytes());
    }
    if let Some(foreign) = FOREIGN.iter().find(|foreign| foreign.id == id) {
        return (StoredType::Converted(foreign), foreign.block_len, foreign.block_bytes);
    }
    match WITHDRAWN.iter().find(|other| other.0 == id) {
        Some(&(_, name)) => (StoredType::Other(name.into()), 32, 18),
        None => (StoredType::Other(format!("ggml_type_{id}")), 1, 0),
    }
}
