//! What every op must say about itself. The passes and the planner go by this, and not by which op it is.

use smallvec::SmallVec;

pub(super) use super::Op;
use crate::{DType, Shape};

/// The type and shape of an operand or a result.
pub(crate) type Signature = (DType, Shape);

/// The rule that was broken. The caller adds the node and its sources' shapes.
pub(crate) type Rule<T> = Result<T, &'static str>;

/// For each operand: the axis to cut, or `None` if every piece needs all of it.
pub(crate) type OperandAxes = SmallVec<[Option<usize>; 6]>;

/// An op's operands are its sources, and then its destination if it works in place.
pub(super) trait Definition {
    fn properties(&self) -> Properties;

    /// What it gives, if the operands are as they must be.
    fn result(&self, operands: &[Signature]) -> Rule<Signature>;

    /// Which axes of the operands, cut in the same proportions, give the result cut along `cut.axis`. `None` if the
    /// pieces wouldn't be independent.
    fn cuts(&self, cut: Cut) -> Option<OperandAxes>;

    /// How many times the axis that [`cuts`](Self::cuts) gives for a source repeats along the result's.
    fn repeats(&self, _index: usize, _source: Shape, _result: Shape) -> usize {
        1
    }

    /// Whether kernels read a source in this type. They always read `f32`, integers, and a weight of any type.
    fn also_takes(&self, _index: usize, _dtype: DType) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Properties {
    /// As schedules and errors print it.
    pub name: &'static str,
    pub class: Class,
    pub cost: Cost,
}

/// What an op does with its operands. It decides where the op runs, and what becomes of a split operand.
#[derive(Clone, Copy)]
pub(crate) enum Class {
    /// Each element of the result comes from the same element of each source, which may repeat.
    Elementwise,
    /// `[w, x, ..]`: element `i` of a row of the result is row `i` of a matrix of the weight `w`, times a row of `x`.
    /// So slices of `w`'s rows give columns of the result, and slices of its columns give partial sums. Further
    /// sources may choose the matrices or rows, and every slice reads them whole, but for a [bias](Op::has_bias). Without any, row `n` of the result
    /// is of row `n` of `x`.
    Product,
    /// `[table, indices]`: the result has rows of the weight `table`, and zeros for an index outside it. So slices
    /// of its rows give partial sums.
    Gather(Table),
    /// `[values, indices]`: it writes some rows of its destination, skips an index outside it, and keeps the rest.
    Scatter(Table),
    /// Its last source is state that it reads and then rewrites. A task has that state as its second output, and not
    /// among its sources.
    Recurrent,
    /// The one op that takes any type and strides, with which the scheduler moves and converts values.
    Copy,
    /// It has no weight, and writes only its result. A split source is gathered unless the op's cuts suit it.
    General,
}

/// A table whose rows an op's second source names.
#[derive(Clone, Copy)]
pub(crate) struct Table {
    /// The index of its first row.
    pub first_row: usize,
    /// Whether `set_input` lets an index of -1 through.
    pub skips: bool,
    /// The same op on a table whose first row has this index.
    pub starting_at: fn(usize) -> Op,
}

impl Table {
    /// The op for a slice of the table that starts at `row`.
    pub fn op_from(self, row: usize) -> Op {
        (self.starting_at)(self.first_row + row)
    }
}

/// What the planner charges for an op.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    /// Reading every source and writing the result.
    Traffic,
    /// The same, or a multiply-add for each weight and token if that takes longer.
    Products,
    /// Of its first source, it reads only as many rows as it gives.
    RowsRead,
    /// Of its destination, it writes only as many rows as its first source has.
    RowsWritten,
    /// It reads and multiplies only the keys and values that its queries see.
    KeysSeen,
    /// Each of the batch reads and writes one slot of the state. The slots and the result's batch lie along
    /// `slot_axis`, which follows the tokens' axis. A token takes `passes` multiply-adds for each value in a slot.
    State { slot_axis: usize, passes: u8 },
}

/// A result that is to be computed in pieces along `axis`.
#[derive(Clone, Copy)]
pub(crate) struct Cut<'a> {
    pub axis: usize,
    pub operands: &'a [Signature],
    pub result: Signature,
}

impl Cut<'_> {
    pub(super) fn shape(self, index: usize) -> Shape {
        self.operands[index].1
    }

    /// Every operand is cut along the same axis.
    pub(super) fn alike(self) -> Option<OperandAxes> {
        Some(self.operands.iter().map(|_| Some(self.axis)).collect())
    }

    /// The same, along any axis that leaves rows whole.
    pub(super) fn whole_rows(self) -> Option<OperandAxes> {
        self.alike().filter(|_| self.axis > 0)
    }

    /// An operand that repeats along `own_axis` is either cut too or needed whole. One that repeats in part is neither.
    pub(super) fn repeating(self, index: usize, own_axis: usize) -> Option<Option<usize>> {
        match self.shape(index)[own_axis] {
            1 => Some(None),
            len => (len == self.result.1[self.axis]).then_some(Some(own_axis)),
        }
    }
}

pub(super) fn need(holds: bool, rule: &'static str) -> Rule<()> {
    if holds { Ok(()) } else { Err(rule) }
}

pub(super) fn real((dtype, shape): Signature) -> Rule<Shape> {
    need(!dtype.is_integer(), "it needs real numbers, not integers")?;
    Ok(shape)
}

pub(super) fn positions((dtype, shape): Signature, tokens: usize) -> Rule<()> {
    need(dtype == DType::I32 && shape == [tokens].into(), "positions must be one i32 per token")
}

pub(super) fn repeats(part: usize, whole: usize) -> bool {
    whole.is_multiple_of(part)
}

pub(super) fn mask(source: Signature, scores: Shape) -> Rule<()> {
    let mask = real(source)?;
    need(mask[0] == scores[0] && mask[1] == scores[1], "the mask's first two axes must match the scores'")?;
    need(
        (2..4).all(|axis| repeats(mask[axis], scores[axis])),
        "the mask's last two axes must divide the scores'",
    )
}
