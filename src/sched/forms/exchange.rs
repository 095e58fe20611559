//! One card's side of an exchange inside a kernel.

use std::fmt;

use crate::graph::Combine;
use crate::sched::{Kernel, Operand, Task};

/// A card sends its part to the others, waits for theirs, and combines them.
#[derive(Clone, Debug)]
pub(crate) struct ExchangeTask {
    pub form: ExchangeForm,
    /// A card that has none still takes part, so that no other can leave it behind.
    pub part: Option<Operand>,
    /// Added to a sum in order. Each is one row, or has the result's shape.
    pub addends: Vec<Operand>,
    pub out: Operand,
    /// The start of the card's [`Home::Post`](crate::sched::Home::Post).
    pub post: Operand,
}

/// The sources are the part and the addends, and the outputs the result and the post.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExchangeForm {
    pub combine: Combine,
    /// Its place among the exchanges of a run.
    pub index: usize,
    /// The last of a run sends the host its receipts.
    pub is_last: bool,
    /// This card's place among those that exchange, and their number.
    pub card: usize,
    pub cards: usize,
    /// A bit for each place whose card has a part.
    pub senders: u64,
}

impl ExchangeForm {
    pub fn sends(&self, card: usize) -> bool {
        self.senders >> card & 1 == 1
    }
}

impl ExchangeTask {
    pub fn of(task: &Task) -> Option<Self> {
        let Kernel::Exchange(form) = task.kernel else { return None };
        let (part, addends) = task.sources.split_at(form.sends(form.card).into());
        let &[out, post] = task.outputs.first_chunk()?;
        Some(Self { form, part: part.first().copied(), addends: addends.to_vec(), out, post })
    }

    pub fn task(&self) -> Task {
        let sources = self.part.iter().chain(&self.addends).copied().collect();
        Task::new(Kernel::Exchange(self.form), sources, vec![self.out, self.post])
    }

    /// The shape of each sender's part.
    pub fn part_shape(&self) -> [usize; 4] {
        let mut shape = self.out.shape;
        if self.form.combine == Combine::Join {
            shape[0] /= self.form.senders.count_ones() as usize;
        }
        shape
    }
}

impl fmt::Display for ExchangeForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exchange {} {}", self.index, self.combine)
    }
}
