//! Gemma 3's text model. Most layers have a window, and a rope of their own. Each block has a norm after it as well as
//! before.

use std::sync::Arc;

use super::{Architecture, attention::Attention, rope::Rotation, windows::Windows};
use crate::model::{
    Config, Memory,
    checkpoint::Checkpoint,
    net::{Head, Net},
};
use crate::{GluOp, NodeId, Result, RopeMode, UnaryOp};

/// The last of every so many layers is full, unless the file says otherwise.
pub(super) const INTERVAL: u32 = 6;

/// The settings and blocks that Gemma 4 keeps.
pub(super) struct Gemma {
    pub eps: f32,
    pub windows: Windows,
    full_rotation: Rotation,
    window_rotation: Rotation,
    /// The bound of the logits.
    cap: Option<f32>,
}

struct Gemma3 {
    gemma: Gemma,
    scale: f32,
}

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    let windows = Windows::take(checkpoint, config, Some(INTERVAL as usize))?;
    let divisor = score_divisor(config.layers, config.width, config.heads, config.head_size);
    let gemma = Gemma::read(checkpoint, config, windows)?;
    Ok(Arc::new(Gemma3 { gemma, scale: 1.0 / (divisor as f32).sqrt() }))
}

/// The square of what divides the scores. GGUF has no key for it: the 27B is known by its number of layers.
pub(super) fn score_divisor(layers: usize, width: usize, heads: usize, head_size: usize) -> usize {
    if layers == 62 { (width / heads).max(1) } else { head_size }
}

impl Architecture for Gemma3 {
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head> {
        let gemma = &self.gemma;
        let x = gemma.embed(net, config)?;
        let x = net.layers(
            x,
            |net, layer, x| {
                gemma.attend(net, Attention { scale: Some(self.scale), ..gemma.attention(config, layer) }, x)
            },
            |net, x| gemma.feed_forward(net, config.feed_forward, "post_ffw_norm", x),
        )?;
        gemma.head(net, x)
    }

    fn memory(&self, layer: usize) -> Memory {
        self.gemma.windows.memory(layer)
    }
}

impl Gemma {
    pub fn read(checkpoint: &Checkpoint, config: &Config, windows: Windows) -> Result<Self> {
        Ok(Self {
            eps: checkpoint.number("attention.layer_norm_rms_epsilon")?,
            windows,
            full_rotation: Rotation::read(checkpoint, config, RopeMode::Neox)?,
            window_rotation: Rotation::of_windows(checkpoint, config, RopeMode::Neox)?,
            cap: checkpoint.optional_number("final_logit_softcapping")?,
        })
    }

    pub fn embed(&self, net: &mut Net, config: &Config) -> Result<NodeId> {
        let embeddings = net.embed()?;
        net.graph.scale(embeddings, (config.width as f32).sqrt(), 0.0)
    }

    pub fn attention(&self, config: &Config, layer: usize) -> Attention<'_> {
        let is_full = self.windows.is_full(layer);
        let rotation = if is_full { &self.full_rotation } else { &self.window_rotation };
        Attention { head_norms: true, ..Attention::plain(config, rotation, self.eps) }
    }

    pub fn attend(&self, net: &mut Net, attention: Attention, x: NodeId) -> Result<NodeId> {
        let mixed = attention.apply(net, x)?;
        net.rms_norm("post_attention_norm", mixed, self.eps)
    }

    /// A GeGLU block that closes with the norm of the module `last_norm`.
    pub fn feed_forward(&self, net: &mut Net, neurons: usize, last_norm: &str, x: NodeId) -> Result<NodeId> {
        let x = net.rms_norm("ffn_norm", x, self.eps)?;
        let x = net.gated_neurons(["ffn_gate", "ffn_up"], x, neurons, GluOp::GeGlu)?;
        let x = net.linear("ffn_down", x, net.parts.config.width)?;
        net.rms_norm(last_norm, x, self.eps)
    }

    pub fn head(&self, net: &mut Net, x: NodeId) -> Result<Head> {
        let x = net.rms_norm("output_norm", x, self.eps)?;
        let head = net.head(x)?;
        let Some(cap) = self.cap else { return Ok(head) };
        let shrunk = net.graph.scale(head.logits, 1.0 / cap, 0.0)?;
        let bounded = net.graph.unary(UnaryOp::Tanh, shrunk)?;
        Ok(Head { logits: net.graph.scale(bounded, cap, 0.0)?, ..head })
    }
}
