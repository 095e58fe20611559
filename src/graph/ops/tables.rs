//! Ops that read or write the rows of a table by index.

use smallvec::smallvec;

use super::definition::*;
use crate::{DType, Graph, NodeId, Result, Shape};

impl Graph {
    /// Picks rows of `table` `[c, r, a, b]` by `i32` or `i64` `indices` `[n, a, b]`, giving `[c, n, a, b]`.
    ///
    /// An index outside the table is an error from `set_input` if the indices are an input. A computed one
    /// gives a row of zeros.
    pub fn get_rows(&mut self, table: NodeId, indices: NodeId) -> Result<NodeId> {
        self.add_op(Op::GetRows { first_row: 0 }, &[table, indices], None)
    }

    /// Writes the rows of `values` into `table` at `indices`, in place, and gives the table.
    ///
    /// The indices should differ from one another. One outside the table is an error from `set_input` if the
    /// indices are an input. A computed one is skipped.
    ///
    /// A finite value that is too large for a table of `f16`, `q8_0` or `q4_0` becomes NaN.
    pub fn set_rows(&mut self, table: NodeId, values: NodeId, indices: NodeId) -> Result<NodeId> {
        self.add_op(Op::SetRows { first_row: 0, skips: false }, &[values, indices], Some(table))
    }

    /// As [`set_rows`](Self::set_rows), but an index may be -1, which skips its row. That suits padding.
    pub fn set_some_rows(&mut self, table: NodeId, values: NodeId, indices: NodeId) -> Result<NodeId> {
        self.add_op(Op::SetRows { first_row: 0, skips: true }, &[values, indices], Some(table))
    }
}

fn indices((dtype, shape): Signature) -> Rule<Shape> {
    need(matches!(dtype, DType::I32 | DType::I64), "indices must be i32 or i64")?;
    need(shape[3] == 1, "indices have at most 3 dimensions")?;
    Ok(shape)
}

pub(super) struct GetRows {
    pub first_row: usize,
}

impl Definition for GetRows {
    fn properties(&self) -> Properties {
        let starting_at = |first_row| Op::GetRows { first_row };
        let table = Table { first_row: self.first_row, skips: false, starting_at };
        Properties { name: "get_rows", class: Class::Gather(table), cost: Cost::RowsRead }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let ((dtype, table), at) = (operands[0], indices(operands[1])?);
        need(at[1] == table[2] && at[2] == table[3], "indices [n, a, b] go with a table [c, r, a, b]")?;
        need(table[1] > 0 || at[0] == 0, "the table has no rows")?;
        let dtype = if dtype.is_integer() { dtype } else { DType::F32 };
        Ok((dtype, table.with(1, at[0])))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        (cut.axis == 0).then(|| smallvec![Some(0), None])
    }
}

pub(super) struct SetRows {
    pub first_row: usize,
    pub skips: bool,
}

impl Definition for SetRows {
    fn properties(&self) -> Properties {
        let starting_at = |first_row| Op::SetRows { first_row, skips: true };
        let table = Table { first_row: self.first_row, skips: self.skips, starting_at };
        Properties { name: "set_rows", class: Class::Scatter(table), cost: Cost::RowsWritten }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let destination = *operands.get(2).ok_or("it needs a destination")?;
        let (table, values, at) = (real(destination)?, real(operands[0])?, indices(operands[1])?);
        need(values == table.with(1, at[0]), "it needs one row of the destination's length per index")?;
        need(
            repeats(at[1], table[2]) && repeats(at[2], table[3]),
            "the indices' last two axes must divide the destination's",
        )?;
        Ok(destination)
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        (cut.axis == 0).then(|| smallvec![Some(0), None, Some(0)])
    }
}
