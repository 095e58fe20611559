//! gpt-oss: a mixture of experts with a clamped activation. Each head has a sink, and every other layer a window.

use std::sync::Arc;

use super::{Architecture, attention::Attention, rope::Rotation, windows::Windows};
use crate::model::{
    Config, Memory,
    checkpoint::Checkpoint,
    net::{Head, Net},
};
use crate::{GluOp, Result, RopeMode};

/// The last of every so many layers is full, unless the file says otherwise.
pub(super) const INTERVAL: u32 = 2;

struct GptOss {
    eps: f32,
    rotation: Rotation,
    windows: Windows,
}

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    checkpoint.count("attention.sliding_window")?;
    let window_base = checkpoint.optional_number("rope.freq_base_swa")?;
    if window_base.is_some() && window_base != checkpoint.optional_number("rope.freq_base")? {
        let key = checkpoint.key("rope.freq_base_swa");
        return Err(
            checkpoint.fault(format!("{key} differs from the full layers' base, which is not supported"))
        );
    }
    Ok(Arc::new(GptOss {
        eps: checkpoint.number("attention.layer_norm_rms_epsilon")?,
        rotation: Rotation::read(checkpoint, config, RopeMode::Neox)?,
        windows: Windows::take(checkpoint, config, Some(INTERVAL as usize))?,
    }))
}

impl Architecture for GptOss {
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head> {
        let attention = Attention { has_sinks: true, ..Attention::plain(config, &self.rotation, self.eps) };
        let x = net.embed()?;
        let x = net.layers(
            x,
            |net, _, x| attention.apply(net, x),
            |net, x| {
                let x = net.rms_norm("post_attention_norm", x, self.eps)?;
                let route = net.route(x)?;
                net.mix_experts(x, route, GluOp::ClampedSwiGlu)
            },
        )?;
        let x = net.rms_norm("output_norm", x, self.eps)?;
        net.head(x)
    }

    fn memory(&self, layer: usize) -> Memory {
        self.windows.memory(layer)
    }
}
