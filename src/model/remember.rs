//! The blocks that carry something from token to token: attention over a cache, and recurrent state.

use super::{Memory, net::Net};
use crate::{AttentionOptions, DType, Error, NodeId, Result, UnaryOp};

/// The longest runs of a key, and of a value, that are rotated together.
const ROTATIONS: [usize; 2] = [256, 128];

/// What a layer attends to.
pub(super) enum Keys {
    /// Its own cache, once these keys and values are in it.
    New(NodeId, NodeId),
    /// The cache of an earlier layer that remembers as it does.
    OfLayer(usize),
}

/// The [`AttentionOptions`] that are the architecture's to choose.
#[derive(Default)]
pub(super) struct Scores {
    pub scale: Option<f32>,
    pub sinks: Option<NodeId>,
}

impl Net<'_> {
    /// Stores `k` and `v` in the layer's cache, and lets each query attend to its sequence up to its own token. All
    /// three are `[head size, heads, tokens]`, and the result is `[heads · head size, tokens]`.
    pub fn attend(&mut self, q: NodeId, k: NodeId, v: NodeId) -> Result<NodeId> {
        self.attend_with(q, Keys::New(k, v), Scores::default())
    }

    /// As [`attend`](Self::attend), with any keys and scores.
    pub fn attend_with(&mut self, q: NodeId, keys: Keys, scores: Scores) -> Result<NodeId> {
        let (shape, cache) = (self.graph.shape(q)?, self.cache);
        let window = if let Memory::Window(window) = self.memory() { Some(window) } else { None };
        let ring = window.and_then(|window| cache.ring(window));
        let (rows, mut options) = match &self.inputs {
            None => (self.positions, AttentionOptions::causal(self.positions)),
            Some(inputs) if ring.is_some() => {
                (inputs.ring_rows, AttentionOptions::ranged(inputs.ring_ranges))
            }
            Some(inputs) => (inputs.rows, AttentionOptions::ranged(inputs.ranges)),
        };
        (options.window, options.ring) = (window, ring);
        (options.scale, options.sinks) = (scores.scale, scores.sinks);
        let height = ring.map_or(cache.context, |ring| ring * cache.sequences);

        // A rotation keeps the product of a query and a key, and is its own inverse.
        let rotate =
            |net: &mut Self, x, side: usize| match cache.rotated && cache.types()[side].is_quantized() {
                true => net.graph.hadamard(x, ROTATIONS[side].min(1 << shape[0].trailing_zeros())),
                false => Ok(x),
            };
        let q = rotate(self, q, 0)?;
        let [keys, values] = match keys {
            Keys::New(k, v) => {
                let (k, v) = (rotate(self, k, 0)?, rotate(self, v, 1)?);
                let keys = self.remember("cache_k", cache.types()[0], k, rows, height)?;
                let both = [keys, self.remember("cache_v", cache.types()[1], v, rows, height)?];
                self.caches.insert(self.layer.unwrap_or(0), both);
                both
            }
            Keys::OfLayer(layer) => *self
                .caches
                .get(&layer)
                .ok_or_else(|| Error::Invalid(format!("layer {layer} has no cache to share")))?,
        };
        let queries = self.graph.permute(q, [0, 2, 1, 3])?;
        let mixed = self.graph.attention(queries, keys, values, options)?;
        let mixed = rotate(self, mixed, 1)?;
        self.graph.reshape(mixed, [shape[0] * shape[1], shape[2]])
    }

    /// Writes each token of `x` into its row of a cache, and gives the cache as `[head size, height, heads]`.
    fn remember(
        &mut self,
        name: &str,
        dtype: DType,
        x: NodeId,
        rows: NodeId,
        height: usize,
    ) -> Result<NodeId> {
        let [size, heads, tokens, _] = self.graph.shape(x)?.dims();
        let cache = self.state(name, dtype, [size * heads, height])?;
        let x = self.graph.reshape(x, [size * heads, tokens])?;
        let written = match self.inputs {
            Some(_) => self.graph.set_some_rows(cache, x, rows)?,
            None => self.graph.set_rows(cache, x, rows)?,
        };
        let by_token = self.graph.reshape(written, [size, heads, height])?;
        self.graph.permute(by_token, [0, 2, 1, 3])
    }

    /// Convolves each channel of `x` `[channels, tokens]` over its sequence, and applies SiLU.
    pub fn convolve(&mut self, x: NodeId, kernel: NodeId) -> Result<NodeId> {
        let [taps, channels, ..] = self.graph.shape(kernel)?.dims();
        let history = self.state("conv_state", DType::F32, [channels, taps - 1, self.cache.slots()])?;
        let silu = Some(UnaryOp::Silu);
        match &self.inputs {
            Some(inputs) => self.graph.causal_conv_in_slots(x, kernel, history, inputs.slots, silu),
            None => self.graph.causal_conv(x, kernel, history, silu),
        }
    }

    /// The gated delta rule over the layer's state, as [`Graph::delta_rule`](crate::Graph::delta_rule).
    pub fn delta_rule(&mut self, qkv: [NodeId; 3], decay: NodeId, beta: NodeId) -> Result<NodeId> {
        let ([size, heads, ..], slots) = (self.graph.shape(qkv[2])?.dims(), self.cache.slots());
        // A row per head, which is how tensor mode cuts it.
        let state = self.state("delta_state", DType::F32, [size * size, heads, slots])?;
        let state = self.graph.reshape(state, [size, size, heads, slots])?;
        match &self.inputs {
            Some(inputs) => self.graph.delta_rule_in_slots(qkv, decay, beta, state, inputs.slots),
            None => self.graph.delta_rule(qkv, decay, beta, state),
        }
    }
}
