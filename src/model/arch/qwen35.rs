//! The Qwen3.5 text model. Most layers are gated delta nets, which keep a state of fixed size in place of a
//! cache. Every few layers there is attention, with a gate on its result. The feed-forward blocks are dense, or
//! mixtures with a shared expert.

use std::sync::Arc;

use super::{Architecture, MtpBlock, rope::Rotation};
use crate::model::{
    Config, Memory,
    checkpoint::{Checkpoint, JoinedQkv},
    experts::SharedGate,
    net::{Head, Net},
};
use crate::{GluOp, NodeId, Result, Role, RopeMode, RopeSections, UnaryOp};

struct Qwen35 {
    eps: f32,
    rotation: Rotation,
    /// The layers of the model itself.
    layers: usize,
    /// The layers after them, of which the first is the MTP block.
    predictors: usize,
    /// The last of every so many layers is attention.
    attention_interval: usize,
    taps: usize,
    /// The length of a delta net's keys and values.
    head_size: usize,
    key_heads: usize,
    value_heads: usize,
}

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    let metadata = checkpoint.metadata();
    let predictors = metadata.optional::<usize>(&checkpoint.key("nextn_predict_layers"))?.unwrap_or(0);
    if predictors >= config.layers {
        return Err(checkpoint
            .fault(format!("{predictors} of its {} layers can't be prediction heads", config.layers)));
    }
    config.layers -= predictors;
    let model = Qwen35 {
        eps: checkpoint.number("attention.layer_norm_rms_epsilon")?,
        rotation: Rotation::read(checkpoint, config, RopeMode::Neox)?
            .for_text(checkpoint, sections(checkpoint)?)?,
        layers: config.layers,
        predictors,
        attention_interval: checkpoint.optional_count("full_attention_interval")?.unwrap_or(4),
        taps: checkpoint.count("ssm.conv_kernel")?,
        head_size: checkpoint.count("ssm.state_size")?,
        key_heads: checkpoint.count("ssm.group_count")?,
        value_heads: checkpoint.count("ssm.time_step_rank")?,
    };
    let Qwen35 { head_size, key_heads, value_heads, .. } = model;
    let inner = checkpoint.count("ssm.inner_size")?;
    if inner != head_size * value_heads || !value_heads.is_multiple_of(key_heads) {
        return Err(checkpoint.fault(format!(
            "a delta net of {inner} values can't have {value_heads} heads of {head_size} that share {key_heads} key heads"
        )));
    }
    Ok(Arc::new(model))
}

fn sections(checkpoint: &Checkpoint) -> Result<RopeSections> {
    let key = checkpoint.key("rope.dimension_sections");
    let listed: Vec<i64> = checkpoint.metadata().required(&key)?;
    let counts: Option<Vec<u16>> = listed.iter().map(|&count| u16::try_from(count).ok()).collect();
    match counts.as_deref() {
        Some(&[a, b, c, d]) if [a, b, c] != [0; 3] => Ok(RopeSections::Interleaved([a, b, c, d])),
        _ => Err(checkpoint.fault(format!("{key} must be four counts of pairs, not {listed:?}"))),
    }
}

impl Architecture for Qwen35 {
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head> {
        let x = net.embed()?;
        let x = net.layers(
            x,
            |net, layer, x| self.mix(net, config, layer, x),
            |net, x| self.feed_forward(net, x),
        )?;
        let x = self.hidden(net, x)?;
        net.head(x)
    }

    fn mtp_block(&self) -> Option<&dyn MtpBlock> {
        (self.predictors > 0).then_some(self)
    }

    fn memory(&self, layer: usize) -> Memory {
        let attends = layer >= self.layers || (layer + 1).is_multiple_of(self.attention_interval);
        if attends { Memory::Full } else { Memory::Recurrent }
    }

    fn joined_qkv(&self) -> JoinedQkv {
        JoinedQkv::GatedQueries
    }

    fn skips(&self, name: &str) -> bool {
        let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        layer.is_some_and(|layer| (self.layers..self.layers + self.predictors).contains(&layer))
    }
}

impl MtpBlock for Qwen35 {
    fn hidden(&self, net: &mut Net, x: NodeId) -> Result<NodeId> {
        net.rms_norm("output_norm", x, self.eps)
    }

    /// The block may have its own embeddings, last norm and head. Each that it lacks is the model's.
    fn forward(&self, net: &mut Net, config: &Config, previous: NodeId) -> Result<Head> {
        let [own_table, own_norm, own_head] = ["embed_tokens", "shared_head_norm", "shared_head_head"]
            .map(|name| format!("nextn.{name}.weight"));
        let enter = |net: &mut Net, name: &str| {
            net.layer = Some(self.layers);
            net.layer = net.layer.filter(|_| net.has(name));
            net.layer.is_some()
        };
        let embeddings = if enter(net, &own_table) {
            let table = net.table(&own_table, Role::Embedding)?;
            net.graph.get_rows(table, net.tokens)?
        } else {
            net.embed()?
        };

        net.layer = Some(self.layers);
        let embeddings = net.rms_norm("nextn.enorm", embeddings, self.eps)?;
        let previous = net.rms_norm("nextn.hnorm", previous, self.eps)?;
        let both = net.graph.concat(&[embeddings, previous], 0)?;
        let x = net.linear("nextn.eh_proj", both, config.width)?;
        let mixed = self.mix(net, config, self.layers, x)?;
        let x = net.graph.add(mixed, x)?;
        let transformed = self.feed_forward(net, x)?;
        let x = net.graph.add(transformed, x)?;

        let norm = if enter(net, &own_norm) { "nextn.shared_head_norm" } else { "output_norm" };
        let x = net.rms_norm(norm, x, self.eps)?;
        if enter(net, &own_head) { net.head_of(&own_head, x) } else { net.head(x) }
    }
}

impl Qwen35 {
    fn feed_forward(&self, net: &mut Net, x: NodeId) -> Result<NodeId> {
        let x = net.rms_norm("post_attention_norm", x, self.eps)?;
        net.feed_forward(x, GluOp::SwiGlu, SharedGate::Sigmoid)
    }

    fn mix(&self, net: &mut Net, config: &Config, layer: usize, x: NodeId) -> Result<NodeId> {
        let x = net.rms_norm("attn_norm", x, self.eps)?;
        match self.memory(layer) {
            Memory::Recurrent => self.delta_net(net, config, x),
            _ => self.attention(net, config, x),
        }
    }

    fn attention(&self, net: &mut Net, config: &Config, x: NodeId) -> Result<NodeId> {
        let (size, tokens) = (config.head_size, net.graph.shape(x)?[1]);
        let both = net.linear("attn_q", x, 2 * size * config.heads)?;
        let k = net.linear("attn_k", x, size * config.kv_heads)?;
        let v = net.linear("attn_v", x, size * config.kv_heads)?;
        // Each head's query is followed by its gate.
        let both = net.graph.reshape(both, [2 * size, config.heads, tokens])?;
        let (q, gate) = (net.graph.narrow(both, 0, 0..size)?, net.graph.narrow(both, 0, size..2 * size)?);
        let (k, v) = (net.split_heads(k)?, net.split_heads(v)?);
        let (q, k) = (net.rms_norm("attn_q_norm", q, self.eps)?, net.rms_norm("attn_k_norm", k, self.eps)?);
        let (q, k) = (self.rotation.apply(net, q)?, self.rotation.apply(net, k)?);
        let mixed = net.attend(q, k, v)?;
        let gate = net.graph.unary(UnaryOp::Sigmoid, gate)?;
        let gate = net.graph.reshape(gate, [size * config.heads, tokens])?;
        let gated = net.graph.mul(mixed, gate)?;
        net.linear("attn_output", gated, config.width)
    }

    fn delta_net(&self, net: &mut Net, config: &Config, x: NodeId) -> Result<NodeId> {
        let Self { head_size: size, key_heads, value_heads, taps, .. } = *self;
        let (all_heads, tokens) = (2 * key_heads + value_heads, net.graph.shape(x)?[1]);
        let qkv = net.linear("attn_qkv", x, size * all_heads)?;
        let gate = net.linear("attn_gate", x, size * value_heads)?;
        let beta = net.linear("ssm_beta", x, value_heads)?;
        let alpha = net.linear("ssm_alpha", x, value_heads)?;

        let kernel = net.weight("ssm_conv1d.weight", Role::Weight, &[taps, size * all_heads])?;
        let qkv = net.convolve(qkv, kernel)?;
        let qkv = net.graph.reshape(qkv, [size, all_heads, tokens])?;
        let (qk, v) = (
            net.graph.narrow(qkv, 1, 0..2 * key_heads)?,
            net.graph.narrow(qkv, 1, 2 * key_heads..all_heads)?,
        );
        let qk = net.graph.smooth_l2_norm(qk, self.eps)?;
        let (q, k) =
            (net.graph.narrow(qk, 1, 0..key_heads)?, net.graph.narrow(qk, 1, key_heads..2 * key_heads)?);

        let (beta, decay) = (net.graph.unary(UnaryOp::Sigmoid, beta)?, self.log_decay(net, alpha)?);
        let per_head = [1, value_heads, tokens];
        let (beta, decay) = (net.graph.reshape(beta, per_head)?, net.graph.reshape(decay, per_head)?);
        let mixed = net.delta_rule([q, k, v], decay, beta)?;

        let mixed = net.rms_norm("ssm_norm", mixed, self.eps)?;
        let mixed = net.graph.reshape(mixed, [size * value_heads, tokens])?;
        let gated = net.graph.glu(GluOp::SwiGlu, gate, mixed)?;
        net.linear("ssm_out", gated, config.width)
    }

    /// The logarithm of how much of each head's state a token keeps. The file's rates are negative.
    fn log_decay(&self, net: &mut Net, alpha: NodeId) -> Result<NodeId> {
        let bias = net.weight("ssm_dt.bias", Role::Weight, &[self.value_heads])?;
        let rate = net.weight("ssm_a", Role::Weight, &[self.value_heads])?;
        let step = net.graph.add(alpha, bias)?;
        let step = net.graph.unary(UnaryOp::Softplus, step)?;
        net.graph.mul(step, rate)
    }
}
