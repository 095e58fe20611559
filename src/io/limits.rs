//! The most that a file may declare. Each limit is well above what published models need, and low
//! enough that a damaged file is refused quickly and in little memory.

/// Bytes of metadata and tensor descriptions in one GGUF file.
pub const GGUF_HEADER_BYTES: usize = 64 << 20;
/// Bytes of JSON at the start of one safetensors file.
pub const SAFETENSORS_HEADER_BYTES: usize = 8 << 20;
/// Tensors in one file.
pub const TENSORS: usize = 65_536;
/// Metadata keys in one file.
pub const KEYS: usize = 65_536;
/// Bytes in a key or in a tensor's name.
pub const NAME_BYTES: usize = 1024;
/// Elements in one metadata array.
pub const ARRAY_LEN: usize = 1 << 22;
/// Levels of metadata arrays within arrays.
pub const ARRAY_DEPTH: usize = 4;
/// Dimensions of a tensor in a safetensors file. GGUF allows four.
pub const DIMENSIONS: usize = 8;
/// Files in a sharded model.
pub const SHARDS: usize = 4096;
/// Bytes that are read of a text or JSON file.
pub const TEXT_BYTES: usize = 64 << 20;
