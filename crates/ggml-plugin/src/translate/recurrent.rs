//! The ops of delta-net layers. ggml's leave their state alone and piebald's update it, so they get a copy, unless the
//! state can stay [resident](super::resident).

use piebald::{NodeId, Result, UnaryOp};

use super::flow::Read;
use super::ops::check_known;
use super::resident::Resident;
use super::window::Window;
use super::{Translator, unsupported};
use crate::snapshot::Step;

/// The states that a `GATED_DELTA_NET` gives after its outputs: those after each of the last `count` tokens.
pub struct Snapshots {
    /// `[length, heads, tokens, sequences]`
    pub outputs: [usize; 4],
    count: usize,
    is_newest_first: bool,
}

impl Snapshots {
    /// Since ggml 0.15 the count is a parameter. Before, the first state was padded to that many, and the order was
    /// the other way round.
    pub fn of(step: &Step) -> Result<Self> {
        check_known(step, 6, 1)?;
        let (Some(v), Some(state)) = (step.source(2), step.source(5)) else {
            return Err(unsupported("a source is missing"));
        };
        let one = Self { outputs: v.shape, count: 1, is_newest_first: step.params[0] != 0 };
        let set = (one.state_len() * one.sequences()).max(1);
        let count = if one.is_newest_first {
            step.params[0].cast_unsigned() as usize
        } else {
            state.elements() / set
        };
        if count == 0 || v.elements() + count * set != step.result.elements() {
            return Err(unsupported("its result isn't its outputs and its snapshots"));
        }
        Ok(Self { count, ..one })
    }

    pub fn tokens(&self) -> usize {
        self.outputs[2]
    }

    pub fn sequences(&self) -> usize {
        self.outputs[3]
    }

    /// The values in one sequence's state.
    pub fn state_len(&self) -> usize {
        self.outputs[0] * self.outputs[0] * self.outputs[1]
    }

    /// The token that a snapshot follows. Where there are fewer tokens than snapshots, some have none.
    pub fn token(&self, snapshot: usize) -> Option<usize> {
        let age = if self.is_newest_first { snapshot } else { self.count.checked_sub(snapshot + 1)? };
        self.tokens().checked_sub(age + 1)
    }
}

/// How sequences of equal length use the slots of a state. Each takes the slot after the one that the last has.
pub struct Slots<'a> {
    pub tokens: usize,
    pub sequences: usize,
    /// The slot that the first sequence starts from.
    pub load: usize,
    /// A token, and the slot that takes the first sequence's state after it.
    pub stores: &'a [(usize, usize)],
}

impl Slots<'_> {
    /// As [`piebald::Graph::causal_conv_in_slots`] takes them.
    pub fn pairs(&self) -> Vec<i32> {
        let mut pairs = vec![-1; 2 * self.tokens * self.sequences];
        for (sequence, own) in pairs.chunks_mut(2 * self.tokens).enumerate() {
            own[0] = (self.load + sequence) as i32;
            self.stores.iter().for_each(|&(token, slot)| own[2 * token + 1] = (slot + sequence) as i32);
        }
        pairs
    }
}

impl Translator<'_> {
    /// ggml's source is `[time, channels, batch]`, with the history before the tokens.
    pub(super) fn convolution(&mut self, step: &Step) -> Result<NodeId> {
        let [by_channel, kernel] = self.sources(step, 0)?;
        let (time, tokens) = (self.graph.shape(by_channel)?[0], step.result.shape[1]);
        let start = time.checked_sub(tokens).ok_or_else(|| unsupported("its source is too short"))?;
        let by_time = self.graph.transpose(by_channel)?;
        let history = self.graph.narrow(by_time, 1, 0..start)?;
        let history = self.graph.contiguous(history)?;
        let x = self.graph.narrow(by_time, 1, start..time)?;
        self.graph.causal_conv(x, kernel, history, None)
    }

    /// The current step is the convolution or its activation.
    pub(super) fn resident_convolution(&mut self) -> Result<NodeId> {
        let Resident { plan, slots } =
            self.residents.get(self.now).ok_or_else(|| unsupported("it has no cache"))?;
        check_known(self.flow.steps[plan.op], 2, 0)?;
        let ([kept, channels, ..], tokens) = (self.operand(plan.states)?.shape, Read(plan.states.0, 1));
        let mut x = Window::of(&self.operand(tokens)?)?;
        x.shape.swap(0, 1);
        x.strides.swap(0, 1);
        let (x, kernel) = (self.flat_source_as(tokens, x, 1)?, self.source(Read(plan.op, 1))?);
        let by_channel = self.resident_state(&plan, &[kept, channels])?;
        let history = self.graph.transpose(by_channel)?;
        let activation = (plan.op != self.now).then_some(UnaryOp::Silu);
        self.graph.causal_conv_in_slots(x, kernel, history, slots, activation)
    }

    /// The sequences go end to end, so that each can store a snapshot after any token.
    pub(super) fn delta_net(&mut self, step: &Step) -> Result<Option<NodeId>> {
        let snapshots = Snapshots::of(step)?;
        let [len, heads, tokens, sequences] = snapshots.outputs;
        let [q, k] = self.query_and_key()?;
        let [v, gate, beta] = [2, 3, 4].map(|index| self.flat_source(self.read(index), 2));
        let (qkv, gate, beta) = ([q, k, v?], gate?, beta?);
        let of_outputs = Window::dense(snapshots.outputs);
        if let Some(Resident { plan, slots }) = self.residents.get(self.now) {
            let state = self.resident_state(&plan, &[len, len, heads])?;
            let outputs = self.graph.delta_rule_in_slots(qkv, gate, beta, state, slots)?;
            self.pin(outputs)?;
            self.parts.insert(self.now, vec![(of_outputs, outputs)]);
            return Ok(None);
        }

        // Every snapshot starts as the first state, which leaves none undefined.
        let (state_len, count) = (snapshots.state_len(), snapshots.count);
        let given = self.operand(self.read(5))?;
        if !Window::of(&given)?.is_dense() {
            return Err(unsupported("its state is not contiguous"));
        }
        let (given, apart) = (self.source(self.read(5))?, given.elements() / sequences);
        let repeated = self.graph.view(given, [state_len, sequences, count], [1, apart, 0, 0], 0)?;
        let states = self.graph.contiguous(repeated)?;
        self.pin(states)?;
        let stores: Vec<_> =
            (0..count).filter_map(|at| Some((snapshots.token(at)?, at * sequences))).collect();
        let slots = self.constant("slots", &Slots { tokens, sequences, load: 0, stores: &stores }.pairs())?;
        let slots = self.graph.reshape(slots, [2, tokens * sequences])?;
        let state = self.graph.reshape(states, [len, len, heads, sequences * count])?;
        let outputs = self.graph.delta_rule_in_slots(qkv, gate, beta, state, slots)?;

        let of_states =
            Window { offset: of_outputs.end(), ..Window::dense([state_len, sequences, count, 1]) };
        if self.flow.root(self.now).changes.is_empty() {
            self.parts.insert(self.now, vec![(of_outputs, outputs), (of_states, states)]);
        }
        let outputs = self.graph.reshape(outputs, [of_outputs.end()])?;
        let states = self.graph.reshape(states, [state_len * sequences * count])?;
        self.graph.concat(&[outputs, states], 0).map(Some)
    }

    /// Where they are neighbours that llama.cpp has normalised one by one, they get one norm, which can be fused.
    fn query_and_key(&mut self) -> Result<[NodeId; 2]> {
        let find = || {
            let ((q, norm), (k, other)) = (self.before_norm(self.read(0))?, self.before_norm(self.read(1))?);
            let (mut both, key) = (self.flow.window(q)?, self.flow.window(k)?);
            let [len, heads, ..] = both.shape;
            let are_neighbours = norm == other
                && self.flow.origin(q)? == self.flow.origin(k)?
                && (both.strides[0], both.strides[1].max(len)) == (1, len)
                && key == Window { offset: both.offset + len * heads, ..both };
            (both.shape[1], both.strides[1]) = (2 * heads, len);
            are_neighbours.then_some((q, both, norm))
        };
        let Some((read, window, norm)) = find() else {
            return Ok([self.flat_source(self.read(0), 2)?, self.flat_source(self.read(1), 2)?]);
        };
        let (both, heads) = (self.flat_source_as(read, window, 2)?, window.shape[1] / 2);
        let both = match norm {
            KeyNorm::Floored(eps) => self.graph.l2_norm(both, eps),
            KeyNorm::Smooth(eps) => self.graph.smooth_l2_norm(both, eps),
        }?;
        self.pin(both)?;
        Ok([self.graph.narrow(both, 1, 0..heads)?, self.graph.narrow(both, 1, heads..2 * heads)?])
    }

    /// If a read is of rows that have been brought to a length of one: those rows, and the norm.
    fn before_norm(&self, read: Read) -> Option<(Read, KeyNorm)> {
        let (flow, shape) = (self.flow, self.flow.operand(read)?.shape);
        let (at, norm) = match flow.producer(read, "L2_NORM") {
            Some(at) => (at, KeyNorm::Floored(flow.steps[at].float_param(0))),
            // An RMS norm with `eps / n`, times `1 / sqrt(n)`.
            None => {
                let (scale, len) = (flow.producer(read, "SCALE")?, shape[0] as f32);
                let at = flow.producer(Read(scale, 0), "RMS_NORM")?;
                let error = flow.steps[scale].float_param(0) * len.sqrt() - 1.0;
                (error.abs() < 4.0 * f32::EPSILON && flow.steps[scale].float_param(1) == 0.0).then_some(())?;
                (at, KeyNorm::Smooth(flow.steps[at].float_param(0) * len))
            }
        };
        Some((self.still(Read(at, 0)).filter(|_| flow.steps[at].result.shape == shape)?, norm))
    }
}

/// With its epsilon.
#[derive(Clone, Copy, PartialEq)]
enum KeyNorm {
    Floored(f32),
    Smooth(f32),
}
