//! Ops that carry a state from token to token.

use super::{UnaryOp, definition::*};
use crate::{DType, Graph, NodeId, Result, Shape};

impl Graph {
    /// Convolves each channel of `x` `[channels, tokens, batch]` over time with its row of `kernel`
    /// `[taps, channels]`, whose last tap meets the current token, and applies `activation`.
    ///
    /// `history`, `f32` `[channels, taps - 1, batch]`, holds the tokens before the first, oldest first. It
    /// is updated in place, so the next run carries on from this one.
    pub fn causal_conv(
        &mut self,
        x: NodeId,
        kernel: NodeId,
        history: NodeId,
        activation: Option<UnaryOp>,
    ) -> Result<NodeId> {
        self.add_op(Op::CausalConv { activation }, &[x, kernel, history], None)
    }

    /// As [`causal_conv`](Self::causal_conv), for the tokens of several sequences end to end.
    ///
    /// `x` is `[channels, tokens]`, and `history` `[channels, taps - 1, S]` has `S` slots. `slots`, `i32`
    /// `[2, tokens]`, gives each token a pair `(load, store)`:
    ///
    /// | Value | `load`, before the token | `store`, after it |
    /// |---|---|---|
    /// | 0 to `S - 1` | starts from that slot | writes that slot |
    /// | -1 | carries on from the token before, or from zeros if there is none | writes nothing |
    /// | any other | starts from zeros | writes nothing |
    ///
    /// So `(0, -1), (-1, 0), (-2, 1)` adds two tokens to the sequence in slot 0, and begins one in slot 1. Of two
    /// stores to a slot the later wins. The result is unspecified if a token loads what an earlier one stored.
    pub fn causal_conv_in_slots(
        &mut self,
        x: NodeId,
        kernel: NodeId,
        history: NodeId,
        slots: NodeId,
        activation: Option<UnaryOp>,
    ) -> Result<NodeId> {
        self.add_op(Op::CausalConv { activation }, &[x, kernel, slots, history], None)
    }

    /// The gated delta rule, a linear attention that keeps one matrix per head in place of a cache.
    ///
    /// `q` and `k` are `[d, key heads, tokens, batch]`, `v` and the result `[e, heads, tokens, batch]`, and
    /// `gate` and `beta` `[1, heads, tokens, batch]`. Head `h` uses key head `h % key heads`, as in GGUF.
    /// `state`, `f32` `[d, e, heads, batch]`, is updated in place. For each token, with `S` a head's `e`
    /// rows of `d`:
    ///
    /// ```text
    /// S = exp(gate) · S
    /// S = S + beta · (v - S k) kᵀ
    /// result = S q / sqrt(d)
    /// ```
    ///
    /// From 16 tokens, a GPU may round the operands of these products to the precision of `f16`.
    pub fn delta_rule(
        &mut self,
        [q, k, v]: [NodeId; 3],
        gate: NodeId,
        beta: NodeId,
        state: NodeId,
    ) -> Result<NodeId> {
        let scale = 1.0 / (self.shape(q)?[0] as f32).sqrt();
        self.add_op(Op::DeltaRule { scale }, &[q, k, v, gate, beta, state], None)
    }

    /// As [`delta_rule`](Self::delta_rule), for the tokens of several sequences end to end.
    ///
    /// The batch is 1, `state` `[d, e, heads, S]` has `S` slots, and `slots` is as for
    /// [`causal_conv_in_slots`](Self::causal_conv_in_slots).
    pub fn delta_rule_in_slots(
        &mut self,
        [q, k, v]: [NodeId; 3],
        gate: NodeId,
        beta: NodeId,
        state: NodeId,
        slots: NodeId,
    ) -> Result<NodeId> {
        let scale = 1.0 / (self.shape(q)?[0] as f32).sqrt();
        self.add_op(Op::DeltaRule { scale }, &[q, k, v, gate, beta, slots, state], None)
    }
}

/// How many states a recurrent op has: one for each of the batch, or with `slots` all that `held` says.
fn state_count(slots: &[Signature], [tokens, batch]: [usize; 2], held: usize) -> Rule<usize> {
    let Some(&slots) = slots.first() else { return Ok(batch) };
    need(slots == (DType::I32, [2, tokens].into()), "the slots must be i32 [2, tokens]")?;
    need(batch == 1 && held > 0, "slots go with a batch of 1, and a state that has one or more")?;
    Ok(held)
}

/// The axes of the first sources and of the state. The slots, which lie between them, are needed whole.
fn axes(cut: Cut, sources: &[usize], state: usize) -> OperandAxes {
    let before_state = (0..cut.operands.len() - 1).map(|index| sources.get(index).copied());
    before_state.chain([Some(state)]).collect()
}

pub(super) struct CausalConv;

impl Definition for CausalConv {
    fn properties(&self) -> Properties {
        Properties {
            name: "causal_conv",
            class: Class::Recurrent,
            cost: Cost::State { slot_axis: 2, passes: 0 },
        }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let (x, kernel) = (real(operands[0])?, real(operands[1])?);
        need(
            x[3] == 1 && kernel[0] > 1 && kernel == [kernel[0], x[0]].into(),
            "the kernel must be [taps, channels], with 2 or more taps",
        )?;
        let (&history, slots) = operands[2..].split_last().ok_or("it needs a history")?;
        let count = state_count(slots, [x[1], x[2]], history.1[2])?;
        need(
            history == (DType::F32, [x[0], kernel[0] - 1, count].into()),
            "the history must be f32 [channels, taps - 1, batch or slots]",
        )?;
        Ok((DType::F32, x))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        (cut.axis == 0).then(|| axes(cut, &[0, 1], 0))
    }
}

pub(super) struct DeltaRule;

impl Definition for DeltaRule {
    fn properties(&self) -> Properties {
        // Each token reads the state with its key, updates it, and reads it with its query.
        Properties {
            name: "delta_rule",
            class: Class::Recurrent,
            cost: Cost::State { slot_axis: 3, passes: 3 },
        }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let (q, k, v) = (real(operands[0])?, real(operands[1])?, real(operands[2])?);
        need(
            q == k && k[0] > 0 && k[2] == v[2] && k[3] == v[3],
            "q and k must have one shape, and v's tokens and batch",
        )?;
        need(repeats(k[1], v[1]), "the key heads must divide the value heads")?;
        need(
            [real(operands[3])?, real(operands[4])?] == [v.with(0, 1); 2],
            "gate and beta must be [1, heads, tokens, batch]",
        )?;
        let (&state, slots) = operands[5..].split_last().ok_or("it needs a state")?;
        let count = state_count(slots, [v[2], v[3]], state.1[3])?;
        need(
            state == (DType::F32, Shape([k[0], v[0], v[1], count])),
            "the state must be f32 [key length, value length, heads, batch or slots]",
        )?;
        Ok((DType::F32, v))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        (cut.axis == 1).then(|| axes(cut, &[1; 5], 2))
    }

    fn repeats(&self, index: usize, source: Shape, result: Shape) -> usize {
        // The heads take the key heads in turn.
        if index < 2 { result[1] / source[1].max(1) } else { 1 }
    }
}
