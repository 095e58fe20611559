//! Open devices, the tensors stored on them, and the executor that runs schedules.

mod context;
mod devices;
mod exchange;
mod executable;
mod inputs;
mod launchers;
mod pinned;
mod queue;
mod relay;
mod scratch;
mod tensor;
mod tensor_bytes;
mod tensor_io;

pub use context::{Context, ContextOptions};
pub use devices::{cpu_device, cuda_devices};
pub use executable::Executable;
pub use inputs::Inputs;
pub use pinned::PinnedBytes;
pub use scratch::Scratch;
pub use tensor::{Tensor, TensorSet};
pub use tensor_io::WriteOptions;
