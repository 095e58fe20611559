//! The operations that backends compute. Each has a variant here, and in its family's file a [`Definition`] and the
//! methods that add it to a graph.

mod attention;
mod copy;
mod definition;
mod elementwise;
mod experts;
mod matmul;
mod recurrent;
mod rope;
mod rowwise;
mod tables;

use std::fmt;

pub use attention::AttentionOptions;
pub(crate) use attention::{AttentionForm, AttentionSources};
pub(crate) use definition::{Class, Cost, Cut, OperandAxes, Table};
pub use elementwise::{BinaryOp, GluOp, UnaryOp};
pub(crate) use experts::MulMatId;
pub use experts::{Route, Routing};
pub use rope::{Rope, RopeMode, RopeSections};
pub(crate) use rowwise::NormKind;

use self::definition::{Definition, Rule, Signature};
use crate::{DType, Shape};

/// What a backend computes. The `ref` backend is the definition of each.
///
/// Sources and results are `f32` unless a variant says otherwise: the scheduler casts the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Op {
    /// `[table, indices]`. The table `[c, r, a, b]` has any type and the indices `[n, a, b]` are `i32` or
    /// `i64`. The result `[c, n, a, b]` is `f32`, or the table's type if that is an integer. Index
    /// `first_row` is the table's first row, and an index outside the table gives zeros.
    GetRows { first_row: usize },
    /// `[values, indices]`, written into the destination `[c, r, a, b]` of any float or quantised type.
    /// The values are `[c, n, a, b]`; the indices `[n, a', b']` repeat along their last two axes. Index
    /// `first_row` is the destination's first row, and an index outside it is skipped. With `skips`,
    /// `set_input` lets -1 through.
    SetRows { first_row: usize, skips: bool },
    /// `[w, x]`: `w` `[k, m, a, b]` of any float or quantised type and `x` `[k, n, a·i, b·j]` give
    /// `[m, n, a·i, b·j]`. Consecutive matrices of `x` share one of `w`.
    MulMat,
    /// See [`Graph::mul_mat_id`](crate::Graph::mul_mat_id) and [`Graph::mix_experts`](crate::Graph::mix_experts).
    MulMatId(MulMatId),
    /// `[x]`: see [`Graph::top_k_indices`](crate::Graph::top_k_indices).
    TopKIndices { count: usize },
    /// `[logits, indices]`, where the indices are the logits' [`TopKIndices`](Self::TopKIndices): see
    /// [`Graph::route`](crate::Graph::route).
    ExpertShares(Routing),
    /// `[a, b]`: `b` repeats along each axis to fill `a`.
    Binary(BinaryOp),
    /// `[x]`: `x * scale + bias`.
    Scale { scale: f32, bias: f32 },
    /// `[x]`: see [`Graph::clamp`](crate::Graph::clamp).
    Clamp { min: f32, max: f32 },
    /// `[x]`
    Unary(UnaryOp),
    /// `[gate, up]`, of one shape.
    Glu(GluOp),
    /// `[x]`, along each row.
    Norm { kind: NormKind, eps: f32 },
    /// `[x]` or `[x, mask]`: softmax of `x * scale + mask` along each row. The mask is `f32` or `f16`
    /// and repeats along axes 2 and 3. A fully masked row gives zeros.
    SoftMax { scale: f32 },
    /// `[x, positions]` or `[x, positions, factors]`: `x` `[d, heads, tokens, batch]`, positions `i32`
    /// `[tokens]` (`[tokens, 4]` with sections), factors `[dims / 2]`.
    Rope(Rope),
    /// [`AttentionForm::name`] names the sources. `q` `[d, queries, heads,
    /// batch]`, `k` `[d, keys, kv heads, batch]` and `v` `[e, keys, kv heads, batch]` give `[e, heads,
    /// queries, batch]`. `k` and `v` have any float or quantised type. Consecutive heads share a KV head.
    /// A query that sees no key gives zeros, and the contents of a key that it doesn't see never matter.
    Attention(AttentionForm),
    /// `[x, kernel]` and the state `history`: each channel of `x` `[channels, tokens, batch]` is convolved
    /// with its row of `kernel` `[taps, channels]`, whose last tap meets the current token. `history`
    /// `[channels, taps - 1, batch]` holds the tokens before the first, and is left with the last ones.
    /// With a third source, the slots: see [`Graph::causal_conv_in_slots`](crate::Graph::causal_conv_in_slots).
    CausalConv { activation: Option<UnaryOp> },
    /// `[q, k, v, gate, beta]` and a state: see [`Graph::delta_rule`](crate::Graph::delta_rule). With a
    /// sixth source, the slots: see [`Graph::delta_rule_in_slots`](crate::Graph::delta_rule_in_slots).
    DeltaRule { scale: f32 },
    /// `[x]`: see [`Graph::hadamard`](crate::Graph::hadamard).
    Hadamard { block: usize },
    /// `[x]` into a destination of the same shape. Either may have any type and any strides. Equal
    /// types copy bytes. Integers and floats convert as Rust's `as` does.
    Copy,
    /// `[x]`: the sum of each row, `[1, ..]`.
    SumRows,
    /// `[x]`: the `i32` index of each row's first greatest element, `[1, ..]`. NaN is least.
    Argmax,
    /// `[x]`: see [`Graph::top_k`](crate::Graph::top_k). A row's first element has the index `first`. With
    /// `of_pairs`, the rows are themselves such results, end to end, and their indices are kept.
    TopK { count: usize, first: usize, of_pairs: bool },
}

impl Op {
    fn ask<R>(self, question: impl FnOnce(&dyn Definition) -> R) -> R {
        let definition: &dyn Definition = match self {
            Self::GetRows { first_row } => &tables::GetRows { first_row },
            Self::SetRows { first_row, skips } => &tables::SetRows { first_row, skips },
            Self::MulMat => &matmul::MulMat,
            Self::MulMatId(ref op) => op,
            Self::TopKIndices { count } => &experts::TopKIndices { count },
            Self::ExpertShares(ref routing) => routing,
            Self::Binary(ref op) => op,
            Self::Scale { .. } => &elementwise::Scale,
            Self::Clamp { min, max } => &elementwise::Clamp { min, max },
            Self::Unary(ref op) => op,
            Self::Glu(ref op) => op,
            Self::Norm { kind, eps } => &rowwise::Norm { kind, eps },
            Self::SoftMax { .. } => &rowwise::SoftMax,
            Self::Rope(ref rope) => rope,
            Self::Attention(ref form) => form,
            Self::CausalConv { .. } => &recurrent::CausalConv,
            Self::DeltaRule { .. } => &recurrent::DeltaRule,
            Self::Hadamard { block } => &rowwise::Hadamard { block },
            Self::Copy => &copy::Copy,
            Self::SumRows => &rowwise::SumRows,
            Self::Argmax => &rowwise::Argmax,
            Self::TopK { count, of_pairs, .. } => &rowwise::TopK { count, of_pairs },
        };
        question(definition)
    }

    pub fn class(self) -> Class {
        self.ask(|op| op.properties().class)
    }

    pub fn cost(self) -> Cost {
        self.ask(|op| op.properties().cost)
    }

    pub(super) fn result(self, operands: &[Signature]) -> Rule<Signature> {
        self.ask(|op| op.result(operands))
    }

    /// See [`Definition::cuts`].
    pub fn cuts(self, cut: Cut) -> Option<OperandAxes> {
        self.ask(|op| op.cuts(cut))
    }

    /// See [`Definition::repeats`].
    pub fn repeats(self, index: usize, source: Shape, result: Shape) -> usize {
        self.ask(|op| op.repeats(index, source, result))
    }

    /// Whether its first source is a matrix or table, which is too large to move or cast.
    pub fn has_weight(self) -> bool {
        match self.class() {
            Class::Product | Class::Gather(_) => true,
            Class::Elementwise | Class::Scatter(_) | Class::Recurrent | Class::Copy | Class::General => false,
        }
    }

    /// Whether kernels read source `index` in this type. The scheduler casts any other to `f32`.
    pub fn takes(self, index: usize, dtype: DType) -> bool {
        dtype == DType::F32
            || dtype.is_integer()
            || (index == 0 && (self.has_weight() || self == Self::Copy))
            || self.ask(|op| op.also_takes(index, dtype))
    }

    /// Whether it is a [`Class::Product`].
    pub fn is_product(self) -> bool {
        matches!(self.class(), Class::Product)
    }

    /// Whether it is [`Class::Recurrent`].
    pub fn updates_state(self) -> bool {
        matches!(self.class(), Class::Recurrent)
    }

    /// Whether it leaves part of its destination as it was.
    pub fn keeps_destination(self) -> bool {
        matches!(self.class(), Class::Scatter(_))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.ask(|op| op.properties().name))
    }
}
