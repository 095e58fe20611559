//! Tasks: the unit of work that a backend is given, and what a device says it can do.

use std::{fmt, ops::Range};

use super::{
    DeltaNetForm, ExchangeForm, ExpertsForm, HeadWriteForm, MAX_HEAD_WRITES, ProductsForm, RouterForm,
};
use crate::DType;
use crate::graph::{AttentionForm, GluOp, NormKind, Op, Routing};

/// A block of memory in a schedule. Its address is known only when the schedule is bound.
///
/// Buffers start at a multiple of 256 bytes, except mapped ones, which are aligned to their elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BufferId(pub usize);

/// A tensor as a kernel sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub buffer: BufferId,
    /// Bytes from the start of the buffer to the first element.
    pub offset: usize,
    pub dtype: DType,
    pub shape: [usize; 4],
    /// In bytes, as in ggml: `strides[0]` is the step between elements, or blocks if quantised.
    pub strides: [usize; 4],
    /// Whether its rows are in the device's own layout. See [`Target::packed_row_bytes`].
    pub packed: bool,
    /// The bytes from the first element to the end of the last.
    pub extent: usize,
}

impl Operand {
    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.extent
    }

    pub fn rows(&self) -> usize {
        self.shape[1] * self.shape[2] * self.shape[3]
    }

    /// Some of a matrix's rows.
    pub fn only_rows(mut self, rows: Range<usize>) -> Self {
        self.offset += rows.start * self.strides[1];
        self.extent -= (self.shape[1] - rows.len()) * self.strides[1];
        self.shape[1] = rows.len();
        self
    }
}

/// Several ops as one kernel. A target takes the ones that it has, and the rest stay unfused.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "kernels are `Copy`, which rules out a box")]
pub(crate) enum Fused {
    /// `[x, weight]` or `[x, weight, bias]`: `norm(x) * weight + bias`. Weight and bias are one row each.
    NormAffine { kind: NormKind, eps: f32 },
    /// `[w, x, a]` or `[w, x, a, b]`: `mul_mat(w, x) + a + b`, added in that order. Each addend is
    /// either one row (a bias) or has the result's shape (a residual).
    MulMatAdd,
    /// `[gate, up, x]`: `glu(mul_mat(gate, x), mul_mat(up, x))`. Gate and up have one type and shape.
    MulMatGlu(GluOp),
    /// Matmuls that share an input, with the norm before them. [`Products`](super::Products) names the operands.
    Products(ProductsForm),
    /// Ropes, with their norms, and cache writes that don't depend on one another. [`HeadWrite`](super::HeadWrite)
    /// names the operands.
    HeadWrites([Option<HeadWriteForm>; MAX_HEAD_WRITES]),
    /// [`Op::Attention`], then [`Op::Hadamard`] with this block, or a product with the sigmoid of one more source, or
    /// both. [`Attention`](super::Attention) names the operands.
    Attention { form: AttentionForm, hadamard: Option<usize>, is_gated: bool },
    /// All of a delta net between its matrices. [`DeltaNet`](super::DeltaNet) names the operands.
    DeltaNet(DeltaNetForm),
    /// `[logits]`: [`Op::TopKIndices`] and [`Op::ExpertShares`], whose results are its two outputs.
    Route(Routing),
    /// A route with the matmuls and the norm before it. [`Router`](super::Router) names the operands.
    Router(RouterForm),
    /// Gate with up, or a mix with addends. [`Experts`](super::Experts) names the operands.
    Experts(ExpertsForm),
    /// `[a, b, c, ..]`, of one shape: their sum, from left to right.
    Sum,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "as for `Fused`")]
pub(crate) enum Kernel {
    Op(Op),
    Fused(Fused),
    /// One card's side of an exchange. [`ExchangeTask`](super::ExchangeTask) names the operands.
    Exchange(ExchangeForm),
    /// `[part]`: a card's part of a large sum, rounded for its way to the other cards.
    RoundPart,
    /// The sum of such parts. [`RoundedSum`](super::RoundedSum) names the operands.
    SumRounded,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Op(op) => op.fmt(f),
            Self::Exchange(form) => form.fmt(f),
            Self::RoundPart => f.write_str("round_part"),
            Self::SumRounded => f.write_str("sum_rounded"),
            Self::Fused(Fused::NormAffine { kind, eps }) => write!(f, "{}·mul", Op::Norm { kind, eps }),
            Self::Fused(Fused::MulMatAdd) => f.write_str("mul_mat+add"),
            Self::Fused(Fused::MulMatGlu(glu)) => write!(f, "gate·up·{}", Op::Glu(glu)),
            Self::Fused(Fused::Products(form)) => form.fmt(f),
            Self::Fused(Fused::HeadWrites(forms)) => {
                f.write_str(&forms.iter().flatten().map(ToString::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Fused(Fused::Attention { hadamard, is_gated, .. }) => {
                let gate = if is_gated { "·sigmoid·mul" } else { "" };
                write!(f, "attention{}{gate}", hadamard.map_or("", |_| "·hadamard"))
            }
            Self::Fused(Fused::DeltaNet(_)) => f.write_str("causal_conv·delta_rule·rms_norm·swiglu"),
            Self::Fused(Fused::Route(_)) => f.write_str("route"),
            Self::Fused(Fused::Router(form)) => form.fmt(f),
            Self::Fused(Fused::Experts(form)) => form.fmt(f),
            Self::Fused(Fused::Sum) => f.write_str("add+add"),
        }
    }
}

/// One kernel with its operands, all on one device.
///
/// The scheduler guarantees that no operand is empty, that no output overlaps a source, and that
/// every operand's rows are contiguous, but for those of [`Op::Copy`] and a convolution's history.
/// The other strides, an output's too, may be anything. A quantised operand has whole blocks, and an FP8 or packed one has
/// whole rows. Outputs are never packed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Task {
    pub kernel: Kernel,
    pub sources: Vec<Operand>,
    /// What it writes. An op has one, and then its state if it [updates one](Op::updates_state).
    pub outputs: Vec<Operand>,
    /// Whether a product must leave its weights as they are. See [`CompileOptions`](super::CompileOptions).
    pub is_exact: bool,
}

impl Task {
    pub fn new(kernel: Kernel, sources: Vec<Operand>, outputs: Vec<Operand>) -> Self {
        Self { kernel, sources, outputs, is_exact: false }
    }
}

/// The arithmetic of one kernel on a card, as if every multiprocessor had as much as the busiest.
///
/// It is nothing for a kernel that is taken to be bound by its bytes, as all are that serve a single token.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Effort {
    /// Those of whole warps.
    pub instructions: f64,
    /// Multiply-adds on tensor cores.
    pub int8_products: f64,
    pub f16_products: f64,
    /// If the kernel only prepares or finishes another's work, the bytes that it reads and writes.
    pub own_bytes: Option<f64>,
}

/// What a kind of device can do. It needs no hardware, so schedules can be made for absent cards.
pub(crate) trait Target: Send + Sync {
    /// Whether it can run this task. An op that it can't falls back to the CPU.
    ///
    /// Every target runs [`Op::Copy`] between equal unpacked types, and from any type to `f32`.
    fn supports(&self, task: &Task) -> bool;

    /// The bytes of temporary memory that the task needs while it runs.
    fn workspace(&self, _task: &Task) -> usize {
        0
    }

    /// The bytes at the start of the workspace that are zero between tasks.
    fn counter_bytes(&self) -> usize {
        0
    }

    /// The kernels that the task takes. If it is attention, its queries see a mean of `keys` keys.
    fn efforts(&self, _task: &Task, _keys: f64) -> Vec<Effort> {
        vec![Effort::default()]
    }

    /// The size of a weight's row of `row_len` values in the device's own layout, or `None` to keep
    /// ggml's. State, inputs and scratch are never packed.
    fn packed_row_bytes(&self, _dtype: DType, _row_len: usize) -> Option<usize> {
        None
    }

    /// The size of its [`Home::Post`](super::Home::Post), where `cards` exchange parts of up to `values`.
    fn post_bytes(&self, _cards: usize, _values: usize) -> usize {
        0
    }

    /// Whether its memory is main memory and its tasks run on the calling thread.
    fn is_host(&self) -> bool;

    /// Whether it can capture a run of tasks and replay them with one call.
    fn captures(&self) -> bool {
        false
    }
}
