//! Copies and casts.

use super::definition::*;
use crate::graph::{Kind, buffer_type::check_rows};
use crate::{DType, Graph, NodeId, Result};

impl Graph {
    /// Writes `x` over `destination`, converting it to that type, and gives the destination.
    ///
    /// The shapes may differ if they have the same number of elements.
    pub fn copy(&mut self, mut x: NodeId, destination: NodeId) -> Result<NodeId> {
        let (from, to) = (self.node(x)?.layout, self.shape(destination)?);
        if from.shape != to && from.shape.elements() == to.elements() {
            if from.reshape(to).is_none() {
                x = self.contiguous(x)?;
            }
            x = self.reshape(x, to)?;
        }
        self.add_op(Op::Copy, &[x], Some(destination))
    }

    /// A contiguous copy of `x` in another type. Integers and floats convert as Rust's `as` does.
    pub fn cast(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        let shape = self.shape(x)?;
        check_rows(dtype, shape).map_err(|reason| self.next_error("cast", reason))?;
        self.push(Kind::Op(Op::Copy), &[x], dtype, shape)
    }

    /// A contiguous copy of `x`. It keeps its type, unless that is quantised: then it becomes `f32`.
    pub fn contiguous(&mut self, x: NodeId) -> Result<NodeId> {
        let dtype = self.dtype(x)?;
        self.cast(x, if dtype.is_quantized() { DType::F32 } else { dtype })
    }

    /// Surrounds `x` with zeros: along each axis, `before` of them in front and `after` behind.
    ///
    /// `x` must not be empty. It keeps its type, unless that is quantised: then it becomes `f32`.
    pub fn pad(&mut self, x: NodeId, before: [usize; 4], after: [usize; 4]) -> Result<NodeId> {
        if self.shape(x)?.elements() == 0 {
            return Err(self.rule_error("pad", "it needs one or more elements", &[x]));
        }
        let axes: Vec<_> = (0..4).filter(|&axis| before[axis] > 0 || after[axis] > 0).collect();
        if axes.is_empty() {
            return self.contiguous(x);
        }
        let mut padded = if self.dtype(x)?.is_quantized() { self.contiguous(x)? } else { x };
        // Graphs have no constants, but the greatest of one element is at index 0, even if it is NaN.
        let corner = (0..4).try_fold(padded, |part, axis| self.narrow(part, axis, 0..1))?;
        let corner = self.cast(corner, DType::F32)?;
        let index = self.argmax(corner)?;
        let zero = self.cast(index, self.dtype(padded)?)?;
        for axis in axes {
            let shape = self.shape(padded)?;
            let mut zeros = |len| (len > 0).then(|| self.view(zero, shape.with(axis, len), [0; 4], 0));
            let parts = [zeros(before[axis]), Some(Ok(padded)), zeros(after[axis])];
            padded = self.concat(&parts.into_iter().flatten().collect::<Result<Vec<_>>>()?, axis)?;
        }
        Ok(padded)
    }
}

/// A cast is a copy without a destination.
pub(super) struct Copy;

impl Definition for Copy {
    fn properties(&self) -> Properties {
        Properties { name: "copy", class: Class::Copy, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let destination = *operands.get(1).ok_or("it needs a destination")?;
        need(operands[0].1 == destination.1, "source and destination must have one shape")?;
        Ok(destination)
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        // The pieces of a quantised row might not join again.
        let casts_to_blocks = cut.operands.len() == 1 && cut.result.0.is_quantized();
        if casts_to_blocks { cut.whole_rows() } else { cut.alike() }
    }
}
