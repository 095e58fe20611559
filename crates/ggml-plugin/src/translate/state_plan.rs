//! Follows a delta net's states from the `GET_ROWS` that takes them out of their cache to the steps that put them back.
//! Each release of llama.cpp has spelt that in another way.

use piebald::DType;

use super::flow::{Flow, Read};
use super::recurrent::Snapshots;
use super::window::Window;
use crate::snapshot::Operand;

#[derive(Clone)]
pub struct StatePlan {
    pub gather: usize,
    /// The read of the gathered states of the sequences in the batch.
    pub states: Read,
    /// The `SSM_CONV` or the `GATED_DELTA_NET`.
    pub op: usize,
    /// The op, or its activation.
    pub last: usize,
    pub tokens: usize,
    pub sequences: usize,
    /// A token, and the row that takes the first sequence's state after it. The other sequences' rows follow that.
    pub stores: Vec<(usize, usize)>,
    /// The row among those for the last token.
    pub newest_row: usize,
    /// The steps that put states back.
    pub writes: Vec<usize>,
    /// Those of them that copy the history from before the first token, as some releases do for spare snapshots.
    pub old_copies: Vec<usize>,
    /// Whether it is one sequence, which can load its state straight from the row that the gather names.
    pub is_alone: bool,
    /// The first row of every set of states that is put back.
    targets: Vec<usize>,
}

impl StatePlan {
    pub fn of(flow: &Flow, gather: usize) -> Option<Self> {
        let (cache, rows) = (flow.operand(Read(gather, 0))?, flow.operand(Read(gather, 1))?);
        let is_table = cache.is_cache
            && (cache.dtype, rows.dtype) == (Some(DType::F32), Some(DType::I32))
            && flow.window(Read(gather, 0))? == Window::dense([cache.shape[0], cache.shape[1], 1, 1]);
        (is_table && flow.is_private(gather) && flow.root(gather).changes.is_empty()).then_some(())?;
        let states = *flow.root(gather).reads.iter().find(|read| flow.steps[read.0].op != "CPY")?;
        let window = flow.window(states).filter(|it| *it == Window::dense(it.shape))?;
        let mut plan = Self {
            gather,
            states,
            op: states.0,
            last: states.0,
            tokens: 0,
            sequences: Some(window.end() / cache.shape[0])
                .filter(|count| count * cache.shape[0] == window.end())?,
            stores: Vec::new(),
            newest_row: 0,
            writes: Vec::new(),
            old_copies: Vec::new(),
            is_alone: false,
            targets: Vec::new(),
        };
        let is_state_of_rule = |read: &Read| (flow.steps[read.0].op, read.1) == ("GATED_DELTA_NET", 5);
        match (flow.steps[states.0].op, states.1) {
            ("CONCAT", 0) => plan.follow_convolution(flow, cache),
            ("PAD", 0) if flow.steps[states.0].params[..8].iter().step_by(2).all(|&before| before == 0) => {
                plan.follow_rule(flow, cache, flow.only_read(states.0).filter(is_state_of_rule)?.0)
            }
            _ => plan.follow_rule(flow, cache, Some(states).filter(is_state_of_rule)?.0),
        }?;
        plan.newest_row = plan.stores.iter().find(|(token, _)| token + 1 == plan.tokens)?.1;

        plan.targets.sort_unstable();
        plan.stores.sort_unstable();
        let are_distinct = plan.targets.windows(2).all(|pair| pair[0] + plan.sequences <= pair[1])
            && plan.stores.windows(2).all(|pair| pair[0].0 < pair[1].0)
            && plan.targets.last()? + plan.sequences <= cache.shape[1];
        // llama.cpp also moves the states of idle sequences, which is fine while it comes before all of ours.
        let first = plan.writes.iter().fold(plan.op, |first, &at| first.min(at));
        let others = flow.cache_users(cache).iter().filter(|&at| *at > gather && !plan.writes.contains(at));
        let last_other = others.max();
        plan.is_alone = rows.elements() == 1 && last_other.is_none();
        (are_distinct && last_other.is_none_or(|&at| at < first)).then_some(plan)
    }

    /// The history is joined to the tokens as `[time, channels, sequences]`, and each later history is a window of that.
    fn follow_convolution(&mut self, flow: &Flow, cache: &Operand) -> Option<()> {
        let (join, [kept, channels, sequences, _]) = (self.states.0, flow.operand(self.states)?.shape);
        let (root, whole) = (flow.root(join), Window::dense(flow.steps[join].result.shape));
        let op = root.reads.iter().find(|read| (flow.steps[read.0].op, read.1) == ("SSM_CONV", 0))?;
        (self.op, self.tokens) = (op.0, flow.steps[op.0].result.shape[1]);
        let is_joined_in_time = whole.shape == [kept + self.tokens, channels, sequences, 1]
            && sequences == self.sequences
            && flow.window(*op)? == whole;
        (is_joined_in_time && flow.is_private(join) && root.changes.is_empty()).then_some(())?;
        let is_activation =
            |read: &Read| flow.steps[read.0].op == "SILU" && flow.steps[read.0].starts_a_root();
        self.last = flow.only_read(op.0).filter(is_activation).unwrap_or(*op).0;
        flow.still(Read(join, 1), self.last).and(flow.still(Read(op.0, 1), self.last))?;

        let [_, by_channel, by_sequence, _] = whole.strides;
        for &read in root.reads.iter().filter(|read| *read != op) {
            let window = flow.window(read).filter(|_| read.1 == 0)?;
            let (rows, expected) = if flow.steps[read.0].op == "SET_ROWS" {
                let shape = [kept, window.shape[1], channels, sequences];
                let rows = self.rows_set(flow, cache, read.0, kept).filter(|_| window.offset > 0)?;
                (rows, Window::new(shape, [1, 1, by_channel, by_sequence], window.offset))
            } else {
                let (shape, rows) = ([kept, channels, sequences, 1], self.rows_copied(flow, cache, read.0)?);
                (rows, Window::new(shape, [1, by_channel, by_sequence, 0], window.offset))
            };
            (window == expected && window.offset + rows.len() <= self.tokens + 1).then_some(())?;
            match window.offset.checked_sub(1) {
                Some(first_token) => self.stores.extend((first_token..).zip(rows.iter().copied())),
                None => self.old_copies.push(read.0),
            }
            self.writes.push(read.0);
            self.targets.extend(rows);
        }
        Some(())
    }

    /// The rule's result is its outputs, and then a set of states for each snapshot.
    fn follow_rule(&mut self, flow: &Flow, cache: &Operand, op: usize) -> Option<()> {
        let (root, snapshots) = (flow.root(op), Snapshots::of(flow.steps[op]).ok()?);
        let fits = (snapshots.state_len(), snapshots.sequences()) == (cache.shape[0], self.sequences);
        (fits && flow.is_private(op) && root.changes.is_empty()).then_some(())?;
        (self.op, self.last, self.tokens) = (op, op, snapshots.tokens());
        let (outputs, set) = (Window::dense(snapshots.outputs), cache.shape[0] * self.sequences);
        for &read in &root.reads {
            let window = flow.window(read)?;
            if window.inside(outputs).is_some() {
                continue;
            }
            let (start, rows) =
                (window.offset.checked_sub(outputs.end())?, self.rows_copied(flow, cache, read.0)?);
            (read.1 == 0 && window.is_dense() && start.is_multiple_of(set)).then_some(())?;
            // A snapshot from before the first token holds nothing, so its row may stay as it is.
            self.stores.extend(
                rows.iter().zip(start / set..).filter_map(|(&row, at)| Some((snapshots.token(at)?, row))),
            );
            self.writes.push(read.0);
            self.targets.extend(rows);
        }
        Some(())
    }

    /// If a step is a `CPY` of whole sets of states into the cache: the row at which each set starts.
    fn rows_copied(&self, flow: &Flow, cache: &Operand, at: usize) -> Option<Vec<usize>> {
        let (window, len) = (destination(flow, cache, at, "CPY")?, cache.shape[0]);
        let (sets, apart) = (window.shape[2], window.strides[2]);
        let is_sets =
            window == Window::new([len, self.sequences, sets, 1], [1, len, apart, 0], window.offset);
        (0..sets).map(|set| row_at(window.offset + set * apart, len).filter(|_| is_sets)).collect()
    }

    /// The same for a `SET_ROWS` of histories, whose table is `[kept, sets, channels, sequences]`.
    fn rows_set(&self, flow: &Flow, cache: &Operand, at: usize, kept: usize) -> Option<Vec<usize>> {
        let (window, len) = (destination(flow, cache, at, "SET_ROWS")?, cache.shape[0]);
        let (sets, apart) = (window.shape[1], window.strides[1]);
        let shape = [kept, sets, len / kept, self.sequences];
        (window == Window::new(shape, [1, apart, kept, len], window.offset)).then_some(())?;
        let row = |index: f32| {
            (index >= 0.0 && (index as usize) < sets).then_some(())?;
            row_at(window.offset + index as usize * apart, len)
        };
        known_values(flow, Read(at, 1))?.into_iter().map(row).collect()
    }
}

/// Where in the cache a step of this `op` writes.
fn destination(flow: &Flow, cache: &Operand, at: usize, op: &str) -> Option<Window> {
    let step = flow.steps[at];
    Window::of(&step.result)
        .ok()
        .filter(|_| (step.op, step.result.root, step.result.dtype) == (op, cache.root, cache.dtype))
}

fn row_at(offset: usize, row_len: usize) -> Option<usize> {
    offset.is_multiple_of(row_len).then(|| offset / row_len)
}

/// The numbers that a read gives, if they are a run of an `ARANGE` that may have been scaled and cast.
fn known_values(flow: &Flow, read: Read) -> Option<Vec<f32>> {
    let (origin, window) = (flow.origin(read)?, flow.window(read)?);
    let (at, step) = (origin.writer, flow.steps[origin.writer]);
    (origin.root == at && step.computes() && window.is_dense() && window.shape[1..] == [1; 3])
        .then_some(())?;
    let all = match step.op {
        "ARANGE" => step.range(),
        "CPY" if step.result.dtype == Some(DType::I32) => {
            known_values(flow, Read(at, 0))?.into_iter().map(f32::trunc).collect()
        }
        "SCALE" => {
            let values = known_values(flow, Read(at, 0))?;
            values.into_iter().map(|value| value * step.float_param(0) + step.float_param(1)).collect()
        }
        _ => return None,
    };
    all.get(window.offset..window.end()).map(<[f32]>::to_vec)
}
