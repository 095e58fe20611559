//! Element and block formats: their layout, decoders and quantisers.

pub(crate) mod blocks;
mod codec;
mod convert;
pub(crate) mod foreign;
pub mod fp8;
mod plain;
mod quantize;
mod sample;
mod types;

pub use codec::{decode, encode};
pub use convert::convert;
pub(crate) use convert::mark_overflow;
pub use sample::encode_or_imitate;
pub(crate) use types::match_type;
pub use types::{DType, Element};

/// Changes whenever [`encode`] or [`convert`] may give other bytes for the same input. Caches of
/// converted weights belong under it.
pub const QUANTIZER_VERSION: u32 = 2;
