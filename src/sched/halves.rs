//! Hides a prompt's exchanges behind its own work, by taking the tokens in two halves.
//!
//! From one attention to the next, every step treats each token by itself. So while half `a` of a sum crosses the
//! link on the side lanes, the cards work on half `b`:
//!
//! ```text
//! kernels   attention  out a  out b   feed-forward a  feed-forward b  qkv a   qkv b  attention
//! link                        sum a   sum b           sum a           sum b
//! ```
//!
//! Any other step stays whole and in its place: attention, recurrent state, cache writes and experts.

use super::{Action, Bytes, Fused, Kernel, Lane, Machine, Operand, Products, Schedule, Step, Task};
use crate::graph::{Class, Op};

/// The tokens that a matmul's warps take together. Each half has at least so many, and the first a multiple.
const TILE_TOKENS: usize = 128;
/// A smaller copy takes about as long as the launches that halving adds.
const MIN_BYTES: usize = 512 << 10;
/// A longer stretch stays whole, which keeps the pass linear.
const MAX_STEPS: usize = 256;

pub(super) fn overlap_exchanges(schedule: &mut Schedule, machine: &Machine) {
    let tokens = schedule.steps.iter().filter_map(|step| summed_tokens(schedule, machine, step)).max();
    // Experts that are uploaded ahead of their layer would have to queue behind the sums.
    let has_uploads = schedule.steps.iter().any(|step| step.lane == Lane::side(step.lane.device()));
    let Some(tokens) = tokens.filter(|&tokens| tokens >= 2 * TILE_TOKENS && !has_uploads) else { return };

    let halving = Halving { schedule, machine, tokens };
    let steps: Vec<_> = schedule.steps.iter().map(|step| (step, halving.step(step))).collect();
    let is_copy = |(step, halves): &Halved| halves.is_some() && step.task().is_none();
    // A stretch can be halved throughout or nowhere, and ends with the copies of one sum at the latest.
    let stretches = steps.chunk_by(|a, b| a.1.is_some() == b.1.is_some() && (!is_copy(a) || is_copy(b)));
    let (mut result, mut follows_copies) = (Vec::new(), false);
    for stretch in stretches {
        let has_copies = stretch.last().is_some_and(is_copy);
        match (has_copies || follows_copies).then(|| half_by_half(stretch)).flatten() {
            Some(halves) => result.extend(halves),
            None => result.extend(stretch.iter().map(|&(step, _)| step.clone())),
        }
        follows_copies = has_copies;
    }
    schedule.steps = result;
}

/// A step, with its halves if it has any.
type Halved<'a> = (&'a Step, Option<[Step; 2]>);

/// All the first halves and then all the second ones, unless that order could change a result.
fn half_by_half(stretch: &[Halved]) -> Option<Vec<Step>> {
    (stretch.len() <= MAX_STEPS).then_some(())?;
    let halves: Vec<_> = stretch.iter().map(|(_, halves)| halves.as_ref()).collect::<Option<_>>()?;
    let overtakes =
        |at: usize| halves[..at].iter().any(|[_, earlier]| earlier.conflicts_with(&halves[at][0]));
    let in_order = (0..2).flat_map(|half| halves.iter().map(move |both| both[half].clone()));
    (!(0..halves.len()).any(overtakes)).then(|| in_order.collect())
}

/// The tokens of a large sum, if the step copies a part of one from card to card.
fn summed_tokens(schedule: &Schedule, machine: &Machine, step: &Step) -> Option<usize> {
    let Action::Transfer { to, from } = &step.action else { return None };
    let is_card = |end: &Bytes| !machine.target(schedule.buffer(end.buffer).device).is_host();
    let is_large = to.range.len() >= MIN_BYTES && is_card(to) && is_card(from);
    schedule.origins[step.nodes.first()?.0].summed_rows.filter(|_| is_large)
}

struct Halving<'a> {
    schedule: &'a Schedule,
    machine: &'a Machine,
    tokens: usize,
}

impl Halving<'_> {
    fn step(&self, step: &Step) -> Option<[Step; 2]> {
        let middle = (self.tokens / 2 + TILE_TOKENS / 2) / TILE_TOKENS * TILE_TOKENS;
        let [first, second] = [0..middle, middle..self.tokens].map(|tokens| match &step.action {
            Action::Compute(task) => {
                let half = self.task(task, |operand| operand.only_rows(tokens.clone()))?;
                let target = self.machine.target(step.lane.device());
                let is_supported = !target.is_host() && target.supports(&half);
                is_supported.then(|| Step {
                    action: Action::Compute(half),
                    nodes: step.nodes.clone(),
                    ..*step
                })
            }
            Action::Transfer { to, from } => {
                (summed_tokens(self.schedule, self.machine, step)? == self.tokens).then_some(())?;
                let [to, from] = [to, from].map(|Bytes { buffer, range }| {
                    let place = |token: usize| range.start + token * (range.len() / self.tokens);
                    Bytes { buffer: *buffer, range: place(tokens.start)..place(tokens.end) }
                });
                Some(Step::new(Lane::side(step.lane.device()), Action::Transfer { to, from }, &step.nodes))
            }
            Action::Record(_) | Action::Wait(_) => None,
        });
        Some([first?, second?])
    }

    /// The task on the rows that `narrow` keeps, if each row of its results comes from the same row of its sources.
    fn task(&self, task: &Task, narrow: impl Fn(Operand) -> Operand) -> Option<Task> {
        let weights: Vec<_> = match Products::of(task) {
            Some(Products { parts, .. }) => {
                parts.iter().flat_map(|part| part.up.into_iter().chain([part.w])).collect()
            }
            None => is_by_row(task.kernel).then(Vec::new)?,
        };
        // A matrix that is also a vector or an addend would have to be both whole and halved.
        (task.sources.iter().filter(|source| weights.contains(source)).count() == weights.len())
            .then_some(())?;
        let half = |&operand: &Operand| (operand.shape[1..] == [self.tokens, 1, 1]).then(|| narrow(operand));
        let source = |source: &Operand| match weights.contains(source) || source.rows() == 1 {
            true => Some(*source),
            false => half(source),
        };
        Some(Task {
            sources: task.sources.iter().map(source).collect::<Option<_>>()?,
            outputs: task.outputs.iter().map(half).collect::<Option<_>>()?,
            ..*task
        })
    }
}

fn is_by_row(kernel: Kernel) -> bool {
    match kernel {
        Kernel::Op(op) => matches!(op, Op::Norm { .. }) || matches!(op.class(), Class::Elementwise),
        Kernel::Fused(fused) => matches!(fused, Fused::NormAffine { .. } | Fused::Sum),
        Kernel::RoundPart | Kernel::SumRounded => true,
        Kernel::Exchange(_) => false,
    }
}
