//! GPT-2: learned positions, layer norm, one matrix for Q, K and V, and a feed-forward block with no gate.

use std::sync::Arc;

use super::Architecture;
use crate::model::{
    Config,
    checkpoint::{Checkpoint, JoinedQkv},
    net::{Head, Net},
};
use crate::{NodeId, Result, Role, UnaryOp};

struct Gpt2 {
    eps: f32,
}

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    config.limit_context(config.trained_context, "it has learned embeddings for only that many positions");
    Ok(Arc::new(Gpt2 { eps: checkpoint.number("attention.layer_norm_epsilon")? }))
}

impl Architecture for Gpt2 {
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head> {
        let tokens = net.embed()?;
        let table =
            net.weight("position_embd.weight", Role::Embedding, &[config.width, config.trained_context])?;
        let positions = net.graph.get_rows(table, net.positions)?;
        let x = net.graph.add(tokens, positions)?;
        let x = net.layers(
            x,
            |net, _, x| self.attention(net, config, x),
            |net, x| self.feed_forward(net, config, x),
        )?;
        let x = net.layer_norm("output_norm", x, self.eps)?;
        net.head(x)
    }

    fn joined_qkv(&self) -> JoinedQkv {
        JoinedQkv::Whole
    }
}

impl Gpt2 {
    fn attention(&self, net: &mut Net, config: &Config, x: NodeId) -> Result<NodeId> {
        let (q_len, kv_len) = (config.heads * config.head_size, config.kv_heads * config.head_size);
        let x = net.layer_norm("attn_norm", x, self.eps)?;
        let joined = net.linear("attn_qkv", x, q_len + 2 * kv_len)?;
        let mut part = |start, len| {
            let part = net.graph.narrow(joined, 0, start..start + len)?;
            net.split_heads(part)
        };
        let (q, k, v) = (part(0, q_len)?, part(q_len, kv_len)?, part(q_len + kv_len, kv_len)?);
        let mixed = net.attend(q, k, v)?;
        net.linear("attn_output", mixed, config.width)
    }

    fn feed_forward(&self, net: &mut Net, config: &Config, x: NodeId) -> Result<NodeId> {
        let x = net.layer_norm("ffn_norm", x, self.eps)?;
        let up = net.linear("ffn_up", x, config.feed_forward)?;
        let neurons = net.graph.unary(UnaryOp::Gelu, up)?;
        net.linear("ffn_down", neurons, config.width)
    }
}
