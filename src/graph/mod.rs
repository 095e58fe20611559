//! The compute graph: nodes, their shapes and buffer types, and the ops that they compute.

mod buffer_type;
mod builder;
mod layout;
mod node;
mod ops;
mod shape;
mod spec;
mod views;

pub use buffer_type::{BufferType, DeviceId, Slice, Split, SplitAxis};
pub(crate) use builder::Combine;
pub(crate) use layout::Layout;
pub(crate) use node::{Binding, Kind, View};
pub use node::{Graph, NodeId};
pub(crate) use ops::{
    AttentionForm, AttentionSources, Class, Cost, Cut, MulMatId, NormKind, Op, OperandAxes, Table,
};
pub use ops::{AttentionOptions, BinaryOp, GluOp, Rope, RopeMode, RopeSections, Route, Routing, UnaryOp};
pub use shape::Shape;
pub use spec::{Role, TensorSpec};
