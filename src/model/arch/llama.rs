//! Llama and its close kin. Mistral is the same model, and may have a window. Qwen2 adds biases to Q, K and V, and Qwen3 a norm
//! on each head of Q and K. Mixtral and Qwen3-MoE have experts in place of the feed-forward block, and Ministral 3
//! has a temperature.

use std::sync::Arc;

use super::{Architecture, attention::Attention, rope::Rotation, temperature::Temperature};
use crate::model::{
    Config, Memory,
    checkpoint::Checkpoint,
    experts::SharedGate,
    net::{Head, Net},
};
use crate::{GluOp, Result, RopeMode};

pub(super) struct Llama {
    pub eps: f32,
    pub embedding_scale: f32,
    /// What the scores are multiplied by, unless that is one over the square root of the head size.
    pub attention_scale: Option<f32>,
    pub logit_scale: f32,
    rotation: Rotation,
    interleaves_in_gguf: bool,
    head_norms: bool,
    window: Option<usize>,
    temperature: Option<Temperature>,
}

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    Ok(Arc::new(Llama::read(
        checkpoint,
        config,
        matches!(config.architecture.as_str(), "llama" | "mistral3"),
    )?))
}

impl Architecture for Llama {
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head> {
        let attention = Attention {
            head_norms: self.head_norms,
            scale: self.attention_scale,
            query_factors: self
                .temperature
                .as_ref()
                .map_or(Ok(None), |temperature| temperature.factors(net))?,
            ..Attention::plain(config, &self.rotation, self.eps)
        };
        let x = net.embed()?;
        let x = net.scale(x, self.embedding_scale)?;
        let x = net.layers(
            x,
            |net, _, x| attention.apply(net, x),
            |net, x| {
                let x = net.rms_norm("ffn_norm", x, self.eps)?;
                net.feed_forward(x, GluOp::SwiGlu, SharedGate::None)
            },
        )?;
        let x = net.rms_norm("output_norm", x, self.eps)?;
        // The head is linear, and its input is much shorter than the logits.
        let x = net.scale(x, self.logit_scale)?;
        net.head(x)
    }

    fn interleaves_in_gguf(&self) -> bool {
        self.interleaves_in_gguf
    }

    fn memory(&self, _layer: usize) -> Memory {
        self.window.map_or(Memory::Full, Memory::Window)
    }
}

impl Llama {
    pub fn read(checkpoint: &Checkpoint, config: &Config, interleaves_in_gguf: bool) -> Result<Self> {
        let is_interleaved = interleaves_in_gguf && checkpoint.folder().is_none();
        let mode = if is_interleaved { RopeMode::Normal } else { RopeMode::Neox };
        Ok(Self {
            eps: checkpoint.number("attention.layer_norm_rms_epsilon")?,
            embedding_scale: 1.0,
            attention_scale: None,
            logit_scale: 1.0,
            rotation: Rotation::read(checkpoint, config, mode)?,
            interleaves_in_gguf,
            head_norms: config.architecture.starts_with("qwen3"),
            window: config.window,
            temperature: Temperature::read(checkpoint, config)?,
        })
    }
}
