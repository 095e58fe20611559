//! Files: GGUF and safetensors models, importance files, snapshots, and downloads from the hub.
//!
//! Readers check every count against [`limits`] before they allocate, and writers replace their
//! output atomically.

mod atomic;
mod cache_settings;
mod cursor;
mod file;
mod fp8;
mod gguf;
mod holes;
#[cfg(feature = "hub")]
pub mod hub;
mod importance;
pub mod limits;
mod metadata;
mod mxfp4;
mod npy;
mod nvfp4;
mod safetensors;
mod shards;
mod slice_cache;
mod snapshot;
mod sniff;
mod streamed;
mod tensor;
mod text;

pub use atomic::{AtomicFile, write_atomic};
pub use cache_settings::cache_folder_from_env;
pub use file::{Access, Format, TensorFile};
pub use gguf::{FromValue, GgufWriter, TensorHeader, Value};
pub use importance::Importance;
pub use metadata::Metadata;
pub use npy::write_npy;
pub use slice_cache::SliceCache;
pub use snapshot::{Snapshot, SnapshotWriter};
pub use sniff::placeholder;
pub use tensor::FileTensor;
pub use text::{TextFile, escape, read_json, read_text};

#[cfg(target_endian = "big")]
compile_error!(
    "tensors are used as their little-endian files hold them, so big-endian hosts are not supported"
);
