//! A large sum between cards, whose parts are rounded to 16 bits a value before they are copied.

use crate::sched::{Kernel, Operand, Task};
use crate::{DType, Shape};

/// Adds rounded parts in order, and then the addends.
#[derive(Clone, Debug)]
pub(crate) struct RoundedSum {
    /// Results of [`Kernel::RoundPart`], with one layout.
    pub parts: Vec<Operand>,
    /// Each is one row, or has the result's shape.
    pub addends: Vec<Operand>,
    pub out: Operand,
}

impl RoundedSum {
    /// What a rounded part is typed as. Only the two kernels know what its bytes mean.
    pub const PART_TYPE: DType = DType::I16;
    /// Rows are rounded in groups of this many values, and one more group holds a row's scale.
    pub const GROUP: usize = 4;

    /// The shape of a part once it is rounded.
    pub fn part_shape(shape: Shape) -> Shape {
        shape.with(0, shape[0] + Self::GROUP)
    }

    pub fn of(task: &Task) -> Option<Self> {
        (task.kernel == Kernel::SumRounded).then(|| {
            let (parts, addends) = task.sources.iter().partition(|source| source.dtype == Self::PART_TYPE);
            Self { parts, addends, out: task.outputs[0] }
        })
    }

    pub fn task(&self) -> Task {
        let sources = [&self.parts[..], &self.addends].concat();
        Task::new(Kernel::SumRounded, sources, vec![self.out])
    }
}
