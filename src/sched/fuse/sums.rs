//! The patterns that save a GPU its additions.

use super::{Flow, Proposal};
use crate::BinaryOp;
use crate::graph::{Combine, Op};
use crate::sched::{ExchangeTask, Fused, Kernel, Operand, RoundedSum, Task};

const ADD: Kernel = Kernel::Op(Op::Binary(BinaryOp::Add));

/// A bias or a residual, added by the exchange that sums the cards' parts.
pub(super) fn exchange_add(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index).filter(|task| task.kernel == ADD)?;
    let (a, b, out) = (task.sources[0], task.sources[1], task.outputs[0]);
    let candidates = [(a, b), (b, a)].into_iter().filter_map(|(sum, addend)| {
        let (at, producer) = flow.producer(&sum, index)?;
        let fits = sum.shape == out.shape && [out.shape, [out.shape[0], 1, 1, 1]].contains(&addend.shape);
        with_addend(producer, addend, out).filter(|_| fits).map(|task| (at, task))
    });
    // Of two sums, the older one is the residual.
    let (at, task) = candidates.max_by_key(|(at, _)| *at)?;
    Some(Proposal::new(vec![at, index], task))
}

/// If a task sums the cards' parts: the same with one more addend, and its result in `out`.
fn with_addend(task: &Task, addend: Operand, out: Operand) -> Option<Task> {
    if let Some(mut sum) = RoundedSum::of(task) {
        sum.addends.push(addend);
        return Some(RoundedSum { out, ..sum }.task());
    }
    let mut exchange = ExchangeTask::of(task).filter(|task| task.form.combine == Combine::Sum)?;
    exchange.addends.push(addend);
    Some(ExchangeTask { out, ..exchange }.task())
}

/// A chain of additions, such as parts that were copied from other devices and a residual.
pub(super) fn chained_sum(flow: &Flow, index: usize) -> Option<Proposal> {
    let is_sum = |task: &Task| {
        matches!(task.kernel, ADD | Kernel::Fused(Fused::Sum))
            && task.sources.iter().all(|term| term.shape == task.outputs[0].shape)
    };
    let task = flow.task(index).filter(|task| is_sum(task))?;
    let &[a, b] = &task.sources[..] else { return None };
    let chains =
        [(a, b), (b, a)].into_iter().filter_map(|(sum, term)| Some((flow.producer(&sum, index)?, term)));
    let ((at, chain), term) =
        chains.filter(|((_, chain), _)| is_sum(chain)).max_by_key(|((at, _), _)| *at)?;
    let sources = chain.sources.iter().copied().chain([term]).collect();
    Some(Proposal::new(vec![at, index], Task::new(Kernel::Fused(Fused::Sum), sources, task.outputs.clone())))
}
