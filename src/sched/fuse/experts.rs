//! The patterns that make three tasks of a mixture of experts: the route, gate with up, and the mix.

use super::{Flow, Proposal};
use crate::BinaryOp;
use crate::graph::Op;
use crate::sched::{Experts, Fused, Kernel, Task};

/// The chosen experts with their shares.
pub(super) fn route(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index)?;
    let (Kernel::Op(Op::ExpertShares(routing)), &[logits, indices]) = (task.kernel, &task.sources[..]) else {
        return None;
    };
    let (at, choice) = flow.producer(&indices, index)?;
    let is_choice = matches!(choice.kernel, Kernel::Op(Op::TopKIndices { .. }));
    let (kernel, outputs) = (Kernel::Fused(Fused::Route(routing)), vec![indices, task.outputs[0]]);
    (is_choice && choice.sources == [logits] && choice.outputs == [indices])
        .then(|| Proposal::new(vec![at, index], Task::new(kernel, vec![logits], outputs)))
}

/// `glu(mul_mat_id(gate, x), mul_mat_id(up, x))`.
pub(super) fn gated_experts(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index)?;
    let Kernel::Op(Op::Glu(glu)) = task.kernel else { return None };
    let product = |operand| {
        let (at, task) = flow.producer(operand, index)?;
        Experts::of(task).filter(|own| own.up.is_none() && own.shares.is_none()).map(|own| (at, own))
    };
    let ((gate_at, gate), (up_at, up)) = (product(&task.sources[0])?, product(&task.sources[1])?);
    let reads = |experts: &Experts| (experts.x, experts.indices, experts.first, experts.bank.w.shape);
    (gate_at != up_at && reads(&gate) == reads(&up)).then(|| {
        let both = Experts { up: Some((up.bank, glu)), out: task.outputs[0], ..gate };
        Proposal::new(vec![gate_at, up_at, index], both.task())
    })
}

/// A mix plus a shared expert's result, a residual, or both.
pub(super) fn mix_add(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index).filter(|task| task.kernel == Kernel::Op(Op::Binary(BinaryOp::Add)))?;
    let (a, b, out) = (task.sources[0], task.sources[1], task.outputs[0]);
    let candidates = [(a, b), (b, a)].into_iter().filter_map(|(mix, addend)| {
        let (at, producer) = flow.producer(&mix, index)?;
        let experts = Experts::of(producer).filter(|experts| experts.shares.is_some())?;
        // A card mustn't put off its own experts until the CPU's result has arrived.
        let is_sent = |step: usize| flow.steps[step].is_some() && flow.task(step).is_none();
        let arrives = flow.users[addend.buffer.0].iter().any(|&step| step > at && is_sent(step));
        (mix.shape == out.shape && addend.shape == out.shape && !arrives).then_some((at, experts, addend))
    });
    // Of two mixes, the older one is the residual.
    let (at, mut experts, addend) = candidates.max_by_key(|(at, ..)| *at)?;
    experts.addends.push(addend);
    Some(Proposal::new(vec![at, index], Experts { out, ..experts }.task()))
}
