//! The attention block of Llama, with the ways in which other families depart from it.

use super::rope::Rotation;
use crate::model::{
    Config,
    net::Net,
    remember::{Keys, Scores},
};
use crate::{NodeId, Result, Role};

/// One layer's block. [`plain`](Self::plain) gives the fields that a family doesn't change.
#[derive(Clone, Copy)]
pub(super) struct Attention<'a> {
    pub rotation: &'a Rotation,
    pub eps: f32,
    pub head_size: usize,
    pub kv_heads: usize,
    /// Whether each head of Q and K has an RMS norm before its rope.
    pub head_norms: bool,
    /// Whether each head of V has an RMS norm, without a weight. If V then has no matrix, it is read from K's.
    pub value_norm: bool,
    /// Multiplies the scores, in place of one over the square root of the head size.
    pub scale: Option<f32>,
    /// `[1, 1, tokens]`, which multiplies each token's queries.
    pub query_factors: Option<NodeId>,
    pub has_sinks: bool,
    /// The earlier layer whose keys and values it reads, if it makes none.
    pub borrows: Option<usize>,
}

impl<'a> Attention<'a> {
    pub fn plain(config: &Config, rotation: &'a Rotation, eps: f32) -> Self {
        Self {
            rotation,
            eps,
            head_size: config.head_size,
            kv_heads: config.kv_heads,
            head_norms: false,
            value_norm: false,
            scale: None,
            query_factors: None,
            has_sinks: false,
            borrows: None,
        }
    }

    /// What the block gathers for each token of `x`, from its opening norm to its output matrix.
    pub fn apply(self, net: &mut Net, x: NodeId) -> Result<NodeId> {
        let &Config { width, heads, .. } = net.parts.config;
        let x = net.rms_norm("attn_norm", x, self.eps)?;
        let q = self.project(net, "attn_q", x, heads)?;
        let (q, keys) = match self.borrows {
            Some(layer) => {
                (self.positioned(net, "attn_q_norm", q, self.query_factors)?, Keys::OfLayer(layer))
            }
            None => {
                let k = self.project(net, "attn_k", x, self.kv_heads)?;
                let v = self.values(net, x, k)?;
                let q = self.positioned(net, "attn_q_norm", q, self.query_factors)?;
                (q, Keys::New(self.positioned(net, "attn_k_norm", k, None)?, v))
            }
        };
        let sinks =
            self.has_sinks.then(|| net.weight("attn_sinks.weight", Role::Weight, &[heads])).transpose()?;
        let mixed = net.attend_with(q, keys, Scores { scale: self.scale, sinks })?;
        net.linear("attn_output", mixed, width)
    }

    /// The product with the matrix of `module`, as `[head size, heads, tokens]`.
    fn project(self, net: &mut Net, module: &str, x: NodeId, heads: usize) -> Result<NodeId> {
        let (product, tokens) = (net.linear(module, x, heads * self.head_size)?, net.graph.shape(x)?[1]);
        net.graph.reshape(product, [self.head_size, heads, tokens])
    }

    fn values(self, net: &mut Net, x: NodeId, k: NodeId) -> Result<NodeId> {
        let is_own = !self.value_norm || net.has("attn_v.weight");
        let v = if is_own { self.project(net, "attn_v", x, self.kv_heads)? } else { k };
        if self.value_norm { net.graph.rms_norm(v, self.eps) } else { Ok(v) }
    }

    /// Queries or keys, rotated to their positions. Rope comes last, so that it fuses with what follows.
    fn positioned(self, net: &mut Net, norm: &str, x: NodeId, factors: Option<NodeId>) -> Result<NodeId> {
        let x = if self.head_norms { net.rms_norm(norm, x, self.eps)? } else { x };
        let x = factors.map_or(Ok(x), |factors| net.graph.mul(x, factors))?;
        self.rotation.apply(net, x)
    }
}
