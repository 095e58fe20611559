//! Buffer types and storage.

mod mapped;
mod memory;
mod parts;

pub use mapped::MappedBytes;
pub(crate) use mapped::SharedCopy;
pub(crate) use memory::{ALIGNMENT, HostMemory, Memory, Space, Span};
pub use parts::Part;
pub(crate) use parts::{parts_in, stored_parts};
