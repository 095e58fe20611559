//! Ropes, with the norms before them, Hadamard transforms and cache writes.

use std::fmt;

use crate::graph::{Op, Rope};
use crate::sched::{Fused, Kernel, Operand, Task};

/// The most that one task has.
pub(crate) const MAX_HEAD_WRITES: usize = 4;

/// One or more of a rope, a Hadamard transform and a write to rows of a cache, in that order.
#[derive(Clone, Debug)]
pub(crate) struct HeadWrite {
    /// `[d, heads, tokens, batch]`
    pub x: Operand,
    /// With a weight and an epsilon, `rms_norm(x) * weight` takes the place of `x`. Only a rope has one.
    pub norm: Option<(Operand, f32)>,
    /// With its positions and its factors.
    pub rope: Option<(Rope, Operand, Option<Operand>)>,
    /// The length of its runs.
    pub hadamard: Option<usize>,
    /// One index for each token, and the index of the first row, as for [`Op::SetRows`].
    pub rows: Option<(Operand, usize)>,
    /// `[d, heads, rows, batch]`
    pub out: Operand,
}

/// The sources are `x`, the norm's weight, the positions, the factors and the indices, as far as it has them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct HeadWriteForm {
    norm_eps: Option<f32>,
    rope: Option<Rope>,
    has_factors: bool,
    hadamard: Option<usize>,
    first_row: Option<usize>,
}

impl HeadWrite {
    pub fn of(task: &Task) -> Option<Vec<Self>> {
        let (sources, out) = (&task.sources, task.outputs[0]);
        let copy = Self { x: *sources.first()?, norm: None, rope: None, hadamard: None, rows: None, out };
        let forms = match task.kernel {
            Kernel::Op(Op::Rope(rope)) => {
                let rope = Some((rope, sources[1], sources.get(2).copied()));
                return Some(vec![Self { rope, ..copy }]);
            }
            Kernel::Op(Op::Hadamard { block }) => return Some(vec![Self { hadamard: Some(block), ..copy }]),
            Kernel::Op(Op::SetRows { first_row, .. }) if sources[1].rows() == 1 => {
                let by_head = |mut operand: Operand| {
                    operand.shape.swap(1, 2);
                    operand.strides.swap(1, 2);
                    operand
                };
                let rows = Some((sources[1], first_row));
                let (x, out) = (by_head(sources[0]), by_head(out));
                return Some(vec![Self { x, rows, out, ..copy }]);
            }
            Kernel::Fused(Fused::HeadWrites(forms)) => forms,
            _ => return None,
        };
        let mut sources = sources.iter().copied();
        let writes = forms.iter().flatten().zip(&task.outputs).map(|(form, &out)| {
            let x = sources.next()?;
            let norm = form.norm_eps.and_then(|eps| Some((sources.next()?, eps)));
            let rope = form.rope.and_then(|rope| {
                Some((rope, sources.next()?, if form.has_factors { sources.next() } else { None }))
            });
            let rows = form.first_row.and_then(|first_row| Some((sources.next()?, first_row)));
            Some(Self { x, norm, rope, hadamard: form.hadamard, rows, out })
        });
        writes.collect()
    }

    /// `None` if there are too many.
    pub fn task(writes: &[Self]) -> Option<Task> {
        let form = |write: &Self| HeadWriteForm {
            norm_eps: write.norm.map(|(_, eps)| eps),
            rope: write.rope.map(|(rope, ..)| rope),
            has_factors: matches!(write.rope, Some((.., Some(_)))),
            hadamard: write.hadamard,
            first_row: write.rows.map(|(_, first_row)| first_row),
        };
        let mut sources = Vec::new();
        for write in writes {
            sources.push(write.x);
            sources.extend(write.norm.map(|(weight, _)| weight));
            sources.extend(
                write.rope.iter().flat_map(|&(_, positions, factors)| [positions].into_iter().chain(factors)),
            );
            sources.extend(write.rows.map(|(indices, _)| indices));
        }
        let kernel = Kernel::Fused(Fused::HeadWrites(std::array::from_fn(|i| writes.get(i).map(form))));
        let outputs = writes.iter().map(|write| write.out).collect();
        (writes.len() <= MAX_HEAD_WRITES).then_some(Task::new(kernel, sources, outputs))
    }

    /// This write and then `next`, which reads its result, as one. `None` if their parts would be out of order.
    pub fn followed_by(&self, next: &Self) -> Option<Self> {
        let is_in_order =
            self.rows.is_none() && next.rope.is_none() && self.hadamard.and(next.hadamard).is_none();
        let hadamard = self.hadamard.or(next.hadamard);
        is_in_order.then_some(Self { hadamard, rows: next.rows, out: next.out, ..*self })
    }

    /// The same write with its one head of each token cut into heads of `len`, if the blocks allow.
    pub fn cut_into_heads(&self, len: usize) -> Option<Self> {
        let cut = |mut operand: Operand| {
            let whole =
                operand.shape[1] == 1 && operand.shape[0].is_multiple_of(len) && !operand.dtype.is_fp8();
            operand.strides[1] = operand.dtype.row_bytes(len).filter(|_| whole)?;
            (operand.shape[0], operand.shape[1]) = (len, operand.shape[0] / len);
            Some(operand)
        };
        let is_separable = self.rope.is_none() && self.hadamard.is_none_or(|block| len.is_multiple_of(block));
        is_separable.then_some(Self { x: cut(self.x)?, out: cut(self.out)?, ..*self })
    }
}

impl fmt::Display for HeadWriteForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.norm_eps.and(Some("rms_norm·mul")),
            self.rope.and(Some("rope")),
            self.hadamard.and(Some("hadamard")),
            self.first_row.and(Some("set_rows")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join("·"))
    }
}
