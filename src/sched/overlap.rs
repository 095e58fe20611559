//! Lets `row` mode gather a large result while the matmul that makes it is still at work.
//!
//! The matmul is cut into runs of tokens, and each run's result travels on the receiver's side lane
//! while the next is computed.

use std::collections::HashMap;
use std::ops::Range;

use super::{Action, Bytes, Home, Kernel, Lane, Machine, Schedule, Step, Task};

/// A copy of this size takes about four times a link's latency, so cutting finer gains nothing.
const MIN_CHUNK_BYTES: usize = 512 << 10;
/// Each chunk reads the weights again, which only a compute-bound matmul can afford.
const MIN_CHUNK_TOKENS: usize = 64;
const MAX_CHUNKS: usize = 4;

pub(super) fn overlap_gathers(schedule: &mut Schedule, machine: &Machine) {
    let mut writers = vec![Vec::new(); schedule.buffers.len()];
    for (index, step) in schedule.steps.iter().enumerate() {
        step.accesses()
            .iter()
            .filter(|access| access.1)
            .for_each(|(bytes, _)| writers[bytes.buffer.0].push(index));
    }
    let mut replacements: HashMap<usize, Vec<Step>> = HashMap::new();
    for (index, step) in schedule.steps.iter().enumerate() {
        let Action::Transfer { to, from } = &step.action else { continue };
        let is_card_scratch = |end: &&Bytes| {
            let buffer = schedule.buffer(end.buffer);
            buffer.home == Home::Scratch && !machine.target(buffer.device).is_host()
        };
        // With one writer, the receiving buffer belongs to the side lane alone.
        let has_one_writer = writers[to.buffer.0].len() == 1;
        if !schedule.is_split_backed(step) || ![to, from].iter().all(is_card_scratch) || !has_one_writer {
            continue;
        }
        let producers = &writers[from.buffer.0];
        let Some(cuts) =
            producers.iter().map(|&at| cut(&schedule.steps[at], from)).collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        let pieces: Vec<_> =
            cuts.iter().flatten().filter_map(Step::task).map(|task| task.outputs[0].bytes()).collect();
        if pieces.len() < 2 || pieces.iter().map(Range::len).sum::<usize>() != from.range.len() {
            continue;
        }
        let transfers = pieces.into_iter().map(|range| {
            let start = to.range.start + (range.start - from.range.start);
            let to = Bytes { buffer: to.buffer, range: start..start + range.len() };
            let action = Action::Transfer { to, from: Bytes { buffer: from.buffer, range } };
            Step::new(Lane::side(step.lane.device()), action, &step.nodes)
        });
        replacements.insert(index, transfers.collect());
        replacements.extend(producers.iter().copied().zip(cuts));
    }
    let steps = std::mem::take(&mut schedule.steps).into_iter().enumerate();
    schedule.steps =
        steps.flat_map(|(index, step)| replacements.remove(&index).unwrap_or_else(|| vec![step])).collect();
}

/// Cuts a matmul whose dense result is part of a large transfer into runs of tokens.
fn cut(step: &Step, sent: &Bytes) -> Option<Vec<Step>> {
    let task = step.task().filter(|task| matches!(task.kernel, Kernel::Op(op) if op.is_product()))?;
    // A further source might tie a row of the result to any row of `x`.
    let (&[w, x], result) = (&task.sources[..], task.outputs[0]) else { return None };
    let tokens = result.shape[1];
    let is_dense = result.extent == result.shape[0] * tokens * size_of::<f32>() && result.rows() == tokens;
    let is_sent = sent.range.start <= result.offset && result.bytes().end <= sent.range.end;
    if !is_dense || !is_sent || sent.range.len() < 2 * MIN_CHUNK_BYTES {
        return None;
    }
    let chunks = (result.extent / MIN_CHUNK_BYTES).min(tokens / MIN_CHUNK_TOKENS).clamp(1, MAX_CHUNKS);
    let len = tokens.div_ceil(chunks).next_multiple_of(MIN_CHUNK_TOKENS);
    let steps = (0..tokens).step_by(len).map(|start| {
        let run = start..tokens.min(start + len);
        let task = Task::new(task.kernel, vec![w, x.only_rows(run.clone())], vec![result.only_rows(run)]);
        Step::new(step.lane, Action::Compute(task), &step.nodes)
    });
    Some(steps.collect())
}
