//! Ops that make each row of their result from one row of their source.

use smallvec::smallvec;

use super::definition::*;
use crate::{DType, Graph, NodeId, Result, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NormKind {
    /// `(x - mean) / sqrt(variance + eps)`
    Layer,
    /// `x / sqrt(mean(x²) + eps)`
    Rms,
    /// `x / max(sqrt(sum(x²)), eps)`
    L2,
    /// `x / sqrt(sum(x²) + eps)`
    SmoothL2,
}

impl Graph {
    /// Brings each row to mean 0 and variance 1: `(x - mean) / sqrt(variance + eps)`.
    pub fn norm(&mut self, x: NodeId, eps: f32) -> Result<NodeId> {
        self.add_op(Op::Norm { kind: NormKind::Layer, eps }, &[x], None)
    }

    /// Divides each row by `sqrt(mean(x²) + eps)`.
    pub fn rms_norm(&mut self, x: NodeId, eps: f32) -> Result<NodeId> {
        self.add_op(Op::Norm { kind: NormKind::Rms, eps }, &[x], None)
    }

    /// Divides each row by its length, or by `eps` if that is greater.
    pub fn l2_norm(&mut self, x: NodeId, eps: f32) -> Result<NodeId> {
        self.add_op(Op::Norm { kind: NormKind::L2, eps }, &[x], None)
    }

    /// Divides each row by `sqrt(sum(x²) + eps)`. Unlike with [`l2_norm`](Self::l2_norm), rows shorter than about
    /// `sqrt(eps)` stay short.
    pub fn smooth_l2_norm(&mut self, x: NodeId, eps: f32) -> Result<NodeId> {
        self.add_op(Op::Norm { kind: NormKind::SmoothL2, eps }, &[x], None)
    }

    /// The softmax of `x * scale + mask` along each row. A fully masked row gives zeros.
    ///
    /// The mask repeats along the last two axes.
    pub fn soft_max(&mut self, x: NodeId, mask: Option<NodeId>, scale: f32) -> Result<NodeId> {
        let sources: Vec<_> = [x].into_iter().chain(mask).collect();
        self.add_op(Op::SoftMax { scale }, &sources, None)
    }

    /// The Walsh-Hadamard transform of each run of `block` values of each row: a rotation that spreads an outlier
    /// over its run, so that the run quantises better.
    ///
    /// Value `i` of a run becomes the sum over `j` of `±x[j] / sqrt(block)`, with a minus where `i & j` has an odd
    /// number of bits. The transform is its own inverse. `block` is a power of two from 2 to 256 that divides the row.
    pub fn hadamard(&mut self, x: NodeId, block: usize) -> Result<NodeId> {
        self.add_op(Op::Hadamard { block }, &[x], None)
    }

    /// The sum of each row, as a row of length 1.
    pub fn sum_rows(&mut self, x: NodeId) -> Result<NodeId> {
        self.add_op(Op::SumRows, &[x], None)
    }

    /// The `i32` index of each row's first greatest element, as a row of length 1. NaN is passed over,
    /// and a row of nothing else gives -1.
    pub fn argmax(&mut self, x: NodeId) -> Result<NodeId> {
        self.add_op(Op::Argmax, &[x], None)
    }

    /// The `count` greatest elements of each row, greatest first, as a row of `count` pairs: the element, and then
    /// its index as an `f32`. Of equal elements the first comes first. NaN is greater than any number, so that it
    /// can't go unnoticed. Rows hold at most 2^24 elements, which is as far as an `f32` counts.
    ///
    /// In `tensor` mode each device ranks its own part of a row, and only those pairs travel.
    pub fn top_k(&mut self, x: NodeId, count: usize) -> Result<NodeId> {
        self.add_op(Op::TopK { count, first: 0, of_pairs: false }, &[x], None)
    }
}

pub(super) struct Norm {
    pub kind: NormKind,
    pub eps: f32,
}

impl Definition for Norm {
    fn properties(&self) -> Properties {
        let name = match self.kind {
            NormKind::Layer => "norm",
            NormKind::Rms => "rms_norm",
            NormKind::L2 => "l2_norm",
            NormKind::SmoothL2 => "smooth_l2_norm",
        };
        Properties { name, class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        need(self.eps >= 0.0 && self.eps.is_finite(), "epsilon must be finite and not negative")?;
        Ok((DType::F32, real(operands[0])?))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}

pub(super) struct SoftMax;

impl Definition for SoftMax {
    fn properties(&self) -> Properties {
        Properties { name: "soft_max", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let x = real(operands[0])?;
        operands.get(1).map_or(Ok(()), |&source| mask(source, x))?;
        Ok((DType::F32, x))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        match (cut.axis, cut.operands.len()) {
            (1.., 2) => Some(smallvec![Some(cut.axis), cut.repeating(1, cut.axis)?]),
            _ => cut.whole_rows(),
        }
    }

    fn also_takes(&self, index: usize, dtype: DType) -> bool {
        index == 1 && dtype == DType::F16
    }
}

pub(super) struct Hadamard {
    pub block: usize,
}

impl Definition for Hadamard {
    fn properties(&self) -> Properties {
        Properties { name: "hadamard", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let (x, block) = (real(operands[0])?, self.block);
        need(
            block.is_power_of_two() && (2..=256).contains(&block) && repeats(block, x[0]),
            "the block must be a power of two from 2 to 256 that divides the row",
        )?;
        Ok((DType::F32, x))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}

/// The shape of one value for each row.
fn reduced(source: Signature) -> Rule<Shape> {
    let x = real(source)?;
    need((1..=i32::MAX as usize).contains(&x[0]), "rows must hold 1 to 2^31 - 1 elements")?;
    Ok(x.with(0, 1))
}

pub(super) struct SumRows;

impl Definition for SumRows {
    fn properties(&self) -> Properties {
        Properties { name: "sum_rows", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        Ok((DType::F32, reduced(operands[0])?))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}

pub(super) struct Argmax;

impl Definition for Argmax {
    fn properties(&self) -> Properties {
        Properties { name: "argmax", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        Ok((DType::I32, reduced(operands[0])?))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}

pub(super) struct TopK {
    pub count: usize,
    pub of_pairs: bool,
}

impl Definition for TopK {
    fn properties(&self) -> Properties {
        Properties { name: "top_k", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let Self { count, of_pairs } = *self;
        let x = real(operands[0])?;
        need(of_pairs || x[0] <= 1 << f32::MANTISSA_DIGITS, "rows must hold at most 2^24 elements")?;
        need((1..=x[0]).contains(&count), "the count must be from 1 to the length of a row")?;
        Ok((DType::F32, x.with(0, 2 * count)))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}
