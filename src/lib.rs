//! A compute-graph backend for people whose GPUs don't match.
//!
//! Build a [`Graph`], say where its tensors live, and run it on any mix of CUDA cards and the CPU. A
//! [`Split`] buffer stores each device's slice of a weight in its own type.
//!
//! ```
//! use piebald::{CompileOptions, Context, DType, Graph, PlaceOptions, Role, SplitMode, TensorSpec, place};
//!
//! let mut graph = Graph::new();
//! let w = graph.tensor(TensorSpec::new("w", DType::F32, [256, 64]).with_role(Role::Matrix))?;
//! let x = graph.input("x", DType::F32, [256])?;
//! let y = graph.mul_mat(w, x)?;
//! graph.output(y)?;
//!
//! // On two cards this would be "cuda:0,cuda:1".
//! let context = Context::open("cpu,cpu")?;
//! let mut options = PlaceOptions::new(SplitMode::Row, context.devices());
//! options.shares = vec![3.0, 1.0];
//! options.slice_types = vec![Some(DType::Q6_K), Some(DType::Q4_K)];
//! let tensors = context.allocate(place(&graph, &options)?.tensors())?;
//! tensors.get("w")?.write_values(&[0.5f32; 256 * 64])?;
//!
//! let mut executable = context.compile(&graph, &tensors, &CompileOptions::default())?;
//! executable.set_input(x, &[1.0f32; 256])?;
//! executable.run()?;
//! assert!(executable.output::<f32>(y)?.iter().all(|sum| (sum - 128.0).abs() < 0.5));
//! # Ok::<(), piebald::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Describe a computation | [`Graph`], [`TensorSpec`], [`DType`] |
//! | Decide where weights live | [`place`], [`BufferType`] |
//! | Store and run | [`Context`], [`Tensor`], [`Executable`] |
//! | See what will run | [`Schedule`] |
//! | Read and write files | [`io`] |

mod backend;
mod buffer;
pub mod check;
pub mod dtype;
#[cfg(feature = "model")]
pub mod engine;
mod error;
mod graph;
pub mod io;
#[cfg(feature = "model")]
pub mod model;
pub mod plan;
mod runtime;
mod sched;
mod simd;
#[cfg(test)]
#[path = "../tests/internal/mod.rs"]
mod tests;

pub use backend::DeviceInfo;
pub use buffer::{MappedBytes, Part};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use graph::{
    AttentionOptions, BinaryOp, BufferType, DeviceId, GluOp, Graph, NodeId, Role, Rope, RopeMode,
    RopeSections, Route, Routing, Shape, Slice, Split, SplitAxis, TensorSpec, UnaryOp,
};
pub use runtime::{
    Context, ContextOptions, Executable, Inputs, PinnedBytes, Scratch, Tensor, TensorSet, WriteOptions,
    cpu_device, cuda_devices,
};
pub use sched::{
    CompileOptions, DeviceLoad, Exchange, PlaceOptions, Placement, Schedule, ScheduleCounts, SplitMode, place,
};
pub use simd::SimdLevel;
