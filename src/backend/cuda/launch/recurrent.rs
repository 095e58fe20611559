//! The ops that carry state from token to token.

use bytemuck::Pod;

use super::params::{
    self, ConvolutionParams, DeltaChunkParams, DeltaNetChunkParams, DeltaNetParams, DeltaParams,
};
use super::{Plan, is_aligned, rows};
use crate::UnaryOp;
use crate::sched::{DeltaNet, Operand, Task};

const THREADS: usize = params::RECURRENT_THREADS as usize;
const CHUNK: usize = params::DELTA_CHUNK_TOKENS as usize;
const CHUNK_ROWS: usize = params::DELTA_CHUNK_ROWS as usize;

/// Whether the rule can take its tokens in chunks. `out` is its result, and `others` what else is read in wide loads.
fn has_chunks(state: &Operand, out: &Operand, others: &[&Operand]) -> bool {
    state.shape[0] == params::DELTA_CHUNK_LEN as usize
        && state.shape[1].is_multiple_of(CHUNK_ROWS)
        && out.shape[2] >= CHUNK
        && [state, out].iter().chain(others).all(|rows| is_aligned(rows, 16))
}

impl Plan<'_> {
    fn slots(&self, pairs: Option<&Operand>, count: usize) -> params::Slots {
        let stride = pairs.map_or(0, |pairs| pairs.strides[1] as u64);
        params::Slots { pairs: self.optional(pairs), stride, count: count as u32, unused: 0 }
    }

    pub(super) fn causal_conv(&mut self, task: &Task, activation: Option<UnaryOp>) -> Option<()> {
        let (([x, kernel], slots), [out, history]) =
            (task.sources.split_first_chunk()?, task.outputs.first_chunk()?);
        let ([channels, tokens, batch, _], kept) = (x.shape, history.shape[1]);
        let run = params::CONVOLUTION_TOKENS as usize;
        if kept > run {
            return None;
        }
        let params = ConvolutionParams {
            x: self.rows(x),
            kernel: self.rows(kernel),
            history: self.rows(history),
            history_step: history.strides[0] as u64,
            out: self.rows(out),
            slots: self.slots(slots.first(), history.shape[2]),
            channels: channels as u32,
            tokens: tokens as u32,
            kept: kept as u32,
            activation: activation.map_or(params::FUNCTION_NONE, rows::unary),
        };
        let grid = [channels.div_ceil(THREADS), tokens.div_ceil(run), batch];
        self.launch(("recurrent", "causal_conv"), grid, [THREADS, 1], &params).map(drop)
    }

    pub(super) fn delta_rule(&mut self, task: &Task, scale: f32) -> Option<()> {
        let (([q, k, v, gate, beta], slots), [out, state]) =
            (task.sources.split_first_chunk()?, task.outputs.first_chunk()?);
        let ([len, key_heads, ..], [value_len, heads, _, batch]) = (q.shape, v.shape);
        let params = DeltaParams {
            q: self.rows(q),
            k: self.rows(k),
            v: self.rows(v),
            gate: self.rows(gate),
            beta: self.rows(beta),
            ..self.rule(state, out, slots.first(), key_heads, scale)
        };
        if has_chunks(state, out, &[q, k, v]) {
            let chunks = self.chunks(params, out);
            return self.prepare_and_scan("delta_prepare", &chunks, &chunks, batch);
        }
        let kernel = match len {
            ..=128 if len.is_multiple_of(4) && [q, k, state].iter().all(|rows| is_aligned(rows, 16)) => {
                "delta_rule_128"
            }
            ..=256 => "delta_rule_256",
            _ => return None,
        };
        let grid = [(value_len * params::DELTA_LANES as usize).div_ceil(THREADS), heads, batch];
        self.launch(("recurrent", kernel), grid, [THREADS, 1], &params).map(drop)
    }

    /// The rule's parameters, but for its sources.
    fn rule(
        &self,
        state: &Operand,
        out: &Operand,
        slots: Option<&Operand>,
        key_heads: usize,
        scale: f32,
    ) -> DeltaParams {
        DeltaParams {
            state: self.rows(state),
            out: self.rows(out),
            slots: self.slots(slots, state.shape[3]),
            len: state.shape[0] as u32,
            value_len: state.shape[1] as u32,
            key_heads: key_heads as u32,
            tokens: out.shape[2] as u32,
            scale,
            ..Default::default()
        }
    }

    /// Reserves the workspace in which a rule's chunks are prepared.
    fn chunks(&mut self, rule: DeltaParams, out: &Operand) -> DeltaChunkParams {
        let [_, heads, tokens, batch] = out.shape;
        let chunks = tokens.div_ceil(CHUNK);
        let mut reserve = |heads: usize, bytes: u32| self.reserve(chunks * heads * batch * bytes as usize);
        DeltaChunkParams {
            rule,
            vectors: reserve(rule.key_heads as usize, params::DELTA_CHUNK_VECTORS_BYTES),
            terms: reserve(heads, params::DELTA_CHUNK_TERMS_BYTES),
            heads: heads as u32,
            chunks: chunks as u32,
        }
    }

    /// Launches the `kernel` that prepares the `chunks`, and then the one that takes the state through them.
    fn prepare_and_scan(
        &mut self,
        kernel: &str,
        params: &impl Pod,
        chunks: &DeltaChunkParams,
        batch: usize,
    ) -> Option<()> {
        let grid = [chunks.chunks as usize, chunks.rule.key_heads as usize, batch];
        self.launch(("delta_prompt", kernel), grid, [THREADS, 1], params)?;
        let grid = [chunks.rule.value_len as usize / CHUNK_ROWS, chunks.heads as usize, batch];
        self.launch(("delta_scan", "delta_scan"), grid, [THREADS, 1], chunks).map(drop)
    }

    pub(super) fn delta_net(&mut self, net: &DeltaNet) -> Option<()> {
        let ([len, heads, tokens, batch], key_heads) = (net.out.shape, net.key_heads());
        (net.kernel.shape[0] == params::DELTA_NET_TAPS as usize).then_some(())?;
        let params = DeltaNetParams {
            x: self.rows(&net.x),
            kernel: self.rows(&net.kernel),
            history: self.rows(&net.history),
            history_step: net.history.strides[0] as u64,
            step: self.rows(&net.step),
            beta: self.rows(&net.beta),
            gate: self.rows(&net.gate),
            state: self.rows(&net.state),
            out: self.rows(&net.out),
            slots: self.slots(net.slots.as_ref(), net.state.shape[3]),
            step_bias: self.optional(net.step_bias.as_ref()),
            rate: self.address(&net.rate),
            gain: self.address(&net.gain),
            counters: 0,
            len: len as u32,
            key_heads: key_heads as u32,
            tokens: tokens as u32,
            scale: net.form.scale,
            key_eps: net.form.key_eps,
            key_floor: net.form.key_floor,
            eps: net.form.eps,
            unused: 0,
        };
        if has_chunks(&net.state, &net.out, &[&net.gate, &net.gain]) {
            let rule = self.rule(&net.state, &net.out, net.slots.as_ref(), key_heads, net.form.scale);
            let chunks = self.chunks(DeltaParams { v: rule.out, ..rule }, &net.out);
            let params = DeltaNetChunkParams { net: params, chunks };
            self.prepare_and_scan("delta_net_prepare", &params, &chunks, batch)?;
            let grid = [chunks.chunks as usize, heads, batch];
            return self.launch(("delta_prompt", "delta_net_finish"), grid, [THREADS, 1], &params).map(drop);
        }
        // Longer passes are bound by arithmetic, which the rule's own kernel spreads over more of the card.
        let fits = tokens <= params::DELTA_NET_TOKENS as usize
            && len <= params::DELTA_NET_LEN as usize
            && len.is_multiple_of(4)
            && is_aligned(&net.state, 16);
        fits.then_some(())?;
        let params = DeltaNetParams { counters: self.counters(key_heads * batch)?, ..params };
        let block = [params::DELTA_NET_THREADS as usize, 1];
        self.launch(("delta_net", "delta_net"), [heads, batch, 1], block, &params).map(drop)
    }
}
