//! Copies of ggml's nodes as plain data, which can be compared and outlive the call that brought them.

use std::hash::Hash;

use piebald::{DType, DeviceId};
use xxhash_rust::xxh3::Xxh3;

use crate::abi;
use crate::host::Host;

/// The op of [`Step::all_reduce`], which isn't one of ggml's.
pub const ALL_REDUCE: &str = "ALL_REDUCE";

/// A tensor as a node reads or writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// `None` for a type that piebald lacks.
    pub dtype: Option<DType>,
    /// The address of the tensor that owns the storage.
    pub root: usize,
    /// Whether a node computes that tensor. An empty one doesn't count, as it shares another's address.
    pub root_is_result: bool,
    pub is_view: bool,
    /// Whether the root is named as llama.cpp's caches are.
    pub is_cache: bool,
    /// In bytes from the root, as are the strides.
    pub offset: usize,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

impl Operand {
    pub fn of(tensor: &abi::Tensor) -> Self {
        let root = tensor.root();
        let offset = if tensor.is_view() { tensor.view_offs } else { 0 };
        Self {
            dtype: DType::from_ggml_id(tensor.type_id),
            root: tensor.data.saturating_sub(offset),
            root_is_result: root.op != abi::OP_NONE && !root.ne.contains(&0),
            is_view: tensor.is_view(),
            is_cache: root.op == abi::OP_NONE && root.name().starts_with("cache_"),
            offset,
            shape: tensor.shape(),
            strides: tensor.nb,
        }
    }

    /// The `len` bytes that a tensor spans, whatever its type.
    pub fn bytes_of(tensor: &abi::Tensor, len: usize) -> Self {
        Self {
            dtype: Some(DType::I8),
            root_is_result: false,
            is_view: true,
            shape: [len, 1, 1, 1],
            strides: [1, len, len, len],
            ..Self::of(tensor)
        }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether any of its bytes may be the other's.
    pub fn overlaps(&self, other: &Self) -> bool {
        let start = |it: &Self| it.root + it.offset;
        let reach = |it: &Self, axis: usize| it.shape[axis].saturating_sub(1) * it.strides[axis];
        let end = |it: &Self| start(it) + it.strides[0] + (0..4).map(|axis| reach(it, axis)).sum::<usize>();
        start(self) < end(other) && start(other) < end(self)
    }
}

/// One of ggml's nodes.
#[derive(Clone, Debug, Hash)]
pub struct Step {
    pub op: &'static str,
    pub name: String,
    pub device: DeviceId,
    pub result: Operand,
    pub sources: Vec<Option<Operand>>,
    pub params: [i32; 16],
    /// How often the whole graph has it as a source. 0 if the caller may read it, or that isn't known.
    pub uses: i32,
    /// False for a branch that ggml has switched off.
    pub is_enabled: bool,
}

impl Step {
    pub fn of(host: &Host, device: DeviceId, node: &abi::Tensor, uses: i32) -> Self {
        // A cast lists itself as its destination.
        let is_itself = |source: &&abi::Tensor| std::ptr::eq(*source, node);
        let own_uses = node.sources().iter().flatten().copied().filter(is_itself).count() as i32;
        let source = |source: &Option<&abi::Tensor>| source.filter(|it| !is_itself(it)).map(Operand::of);
        Self {
            op: host.op_name(node),
            name: node.name().into(),
            device,
            result: Operand::of(node),
            sources: node.sources().iter().map(source).collect(),
            params: node.op_params,
            uses: if node.flags & abi::FLAG_OUTPUT == 0 { (uses - own_uses).max(0) } else { 0 },
            is_enabled: node.flags & abi::FLAG_COMPUTE != 0,
        }
    }

    /// A copy into memory on `device`.
    pub fn copy(device: DeviceId, from: Operand, to: Operand) -> Self {
        let (name, sources) = ("copy".into(), vec![Some(from)]);
        Self { op: "CPY", name, device, result: to, sources, params: [0; 16], uses: 0, is_enabled: true }
    }

    /// One device's side of an all-reduce, which replaces `tensor` by the sum. The parameter is 0 if the device has an
    /// empty slice, so that it computed nothing.
    pub fn all_reduce(device: DeviceId, tensor: &abi::Tensor) -> Self {
        let (name, operand) = (tensor.name().into(), Operand { is_view: true, ..Operand::of(tensor) });
        // ggml doesn't count this step's use of the tensor, so the step adds one.
        let mut step = Self { op: ALL_REDUCE, name, uses: 1, ..Self::copy(device, operand, operand) };
        step.params[0] = tensor.flags & abi::FLAG_COMPUTE;
        step
    }

    pub fn source(&self, index: usize) -> Option<&Operand> {
        self.sources.get(index)?.as_ref()
    }

    /// Whether it is a leaf or a view.
    pub fn is_metadata(&self) -> bool {
        matches!(self.op, "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
    }

    pub fn computes(&self) -> bool {
        self.is_enabled && !self.is_metadata() && !self.result.is_empty()
    }

    /// Whether a new tensor takes over the result's address here.
    pub fn starts_a_root(&self) -> bool {
        self.result.root_is_result && !self.result.is_view
    }

    /// The values of an `ARANGE`.
    pub fn range(&self) -> Vec<f32> {
        (0..self.result.shape[0]).map(|at| self.float_param(0) + self.float_param(2) * at as f32).collect()
    }

    pub fn float_param(&self, index: usize) -> f32 {
        f32::from_bits(self.params[index].cast_unsigned())
    }
}

/// The work of one call from ggml: a graph, or the sides of an all-reduce.
#[derive(Debug)]
pub struct Piece {
    pub steps: Vec<Step>,
    pub digest: u128,
}

impl Piece {
    pub fn new(steps: Vec<Step>) -> Self {
        Self { digest: digest(&steps), steps }
    }

    pub fn of(host: &Host, device: DeviceId, graph: &abi::Graph) -> Self {
        let step = |&node| Step::of(host, device, node, graph.use_count(node).unwrap_or(0));
        Self::new(graph.nodes().iter().map(step).collect())
    }

    /// Whether the graph that it was cut from needs its last node, and so goes on.
    pub fn is_continued(&self) -> bool {
        self.steps.last().is_some_and(|step| step.uses > 0)
    }
}

/// A hash wide enough to stand for the value.
pub fn digest(value: &impl Hash) -> u128 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.digest128()
}
