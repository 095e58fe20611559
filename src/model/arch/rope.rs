//! A model's rotary position embedding, with the scaling that stretches it to a longer context.

use std::f32::consts::TAU;

use crate::model::{Config, Weight, checkpoint::Checkpoint, net::Net};
use crate::{NodeId, Result, Rope, RopeMode, RopeSections};

/// The `rope.scaling.*` settings that are honoured, or that change nothing.
const SCALING_SETTINGS: &[&str] = &[
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_log_multiplier",
    "yarn_truncate",
];

pub(super) const DEFAULT_BASE: f32 = 10_000.0;
/// A divisor that holds a pair still.
pub(super) const STILL: f32 = 1e30;

pub(super) struct Rotation {
    rope: Rope,
    /// A divisor for each pair's frequency. Llama 3's are in the file, and YaRN's are computed.
    factors: Option<Weight>,
}

impl Rotation {
    pub fn read(checkpoint: &Checkpoint, config: &Config, mode: RopeMode) -> Result<Self> {
        let dims = checkpoint.optional_count("rope.dimension_count")?.unwrap_or(config.head_size);
        let base = checkpoint.optional_number("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
        let mut rope = Rope::new(mode, dims, base);
        let mut factors = checkpoint.get("rope_freqs.weight").cloned();

        let kind = checkpoint.metadata().optional::<&str>(&checkpoint.key("rope.scaling.type"))?;
        let factor = checkpoint.optional_number("rope.scaling.factor")?;
        let factor = factor.or(checkpoint.optional_number("rope.scale_linear")?).unwrap_or(1.0);
        match kind {
            Some("none") => {}
            Some("linear") | None => rope.freq_scale = 1.0 / factor,
            Some("yarn") if factors.is_some() => {
                return Err(
                    checkpoint.fault("yarn rope scaling together with rope_freqs.weight is not supported")
                );
            }
            Some("yarn") => {
                factors =
                    Some(Weight::computed("rope_yarn", yarn_factors(checkpoint, config, rope, factor)?));
                let growth = |multiplier| yarn_growth(factor, multiplier);
                let undone = checkpoint.optional_number("rope.scaling.yarn_log_multiplier")?;
                rope.magnitude = growth(1.0) / undone.map_or(1.0, growth);
            }
            Some(other) => {
                return Err(checkpoint
                    .fault(format!("unknown rope scaling {other:?}; the kinds are none, linear, yarn")));
            }
        }
        check_scaling_settings(checkpoint, (kind == Some("yarn")).then_some(rope.magnitude))?;
        Ok(Self { rope, factors })
    }

    /// That of the layers with a window, where they have their own. They see no distance that needs scaling.
    pub fn of_windows(checkpoint: &Checkpoint, config: &Config, mode: RopeMode) -> Result<Self> {
        let dims = checkpoint.optional_count("rope.dimension_count_swa")?;
        let dims = dims.or(checkpoint.optional_count("rope.dimension_count")?).unwrap_or(config.head_size);
        let base = checkpoint.optional_number("rope.freq_base_swa")?.unwrap_or(DEFAULT_BASE);
        Ok(Self { rope: Rope::new(mode, dims, base), factors: None })
    }

    /// Applies multi-section rope to text, where a token's first three positions are one number and its
    /// fourth is zero. That is plain rope with the pairs of the fourth held still.
    pub fn for_text(mut self, checkpoint: &Checkpoint, sections: RopeSections) -> Result<Self> {
        let is_still = |pair| sections.position_of(pair) == 3;
        let pairs = 0..self.rope.dims / 2;
        if pairs.clone().any(is_still) {
            if self.factors.is_some() {
                return Err(
                    checkpoint.fault(format!("rope scaling with the sections {sections:?} is not supported"))
                );
            }
            let divisors = pairs.map(|pair| if is_still(pair) { STILL } else { 1.0 });
            self.factors = Some(Weight::computed("rope_sections", divisors.collect()));
        }
        Ok(self)
    }

    /// Rotates `[head size, heads, tokens]` to the tokens' positions.
    pub fn apply(&self, net: &mut Net, heads: NodeId) -> Result<NodeId> {
        let factors = self.factors.as_ref().map(|factors| net.shared(factors)).transpose()?;
        net.graph.rope(heads, net.positions, factors, self.rope)
    }
}

/// Refuses the other `rope.scaling.*` settings, unless they change nothing. `yarn` is the magnitude, if there is YaRN.
fn check_scaling_settings(checkpoint: &Checkpoint, yarn: Option<f32>) -> Result<()> {
    let prefix = checkpoint.key("rope.scaling.");
    for (key, value) in checkpoint.metadata().iter() {
        let Some(setting) = key.strip_prefix(&prefix) else { continue };
        let is_any =
            |usual: &[f32]| value.to().is_some_and(|given| usual.iter().any(|&usual| is_near(given, usual)));
        let is_harmless = match (setting, yarn) {
            _ if SCALING_SETTINGS.contains(&setting) => true,
            ("attn_factor", _) => is_any(&[1.0]),
            ("alpha", _) => is_any(&[0.0, 1.0]),
            (_, None) => setting.starts_with("yarn_"),
            // llama.cpp's -1 means unset.
            ("yarn_ext_factor", _) => is_any(&[-1.0, 1.0]),
            // The last is the `attn_factor` of DeepSeek's Qwen3, which neither llama.cpp nor `transformers` applies.
            ("yarn_attn_factor", Some(magnitude)) => is_any(&[-1.0, 1.0, magnitude, 1.0 / magnitude]),
            _ => false,
        };
        if !is_harmless {
            return Err(checkpoint.fault(format!(
                "{key} is {value}, which is not supported; the rope scaling settings are {}",
                SCALING_SETTINGS.join(", ")
            )));
        }
    }
    Ok(())
}

/// Whether two settings are equal, but for the digits that a file leaves out.
pub(super) fn is_near(first: f32, second: f32) -> bool {
    (first - second).abs() < 1e-4
}

/// What YaRN multiplies queries and keys by.
pub(super) fn yarn_growth(factor: f32, multiplier: f32) -> f32 {
    1.0 + 0.1 * multiplier * factor.max(1.0).ln()
}

/// The context that the model had before it was stretched.
pub(super) fn original_context(checkpoint: &Checkpoint, config: &Config) -> Result<usize> {
    Ok(checkpoint.optional_count("rope.scaling.original_context_length")?.unwrap_or(config.trained_context))
}

/// YaRN leaves alone the pairs that turn many times in the original context, slows those that turn few times by
/// `factor`, and blends the two frequencies linearly over the pairs in between.
fn yarn_factors(checkpoint: &Checkpoint, config: &Config, rope: Rope, factor: f32) -> Result<Vec<f32>> {
    let (dims, original) = (rope.dims as f32, original_context(checkpoint, config)? as f32);
    let pair_turning = |turns: f32| dims * (original / (turns * TAU)).ln() / (2.0 * rope.base.ln());
    let first = pair_turning(checkpoint.optional_number("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0));
    let last = pair_turning(checkpoint.optional_number("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0));
    // gpt-oss was trained on a ramp that ends between two pairs, which its first GGUF files don't say.
    let truncates = checkpoint.metadata().optional(&checkpoint.key("rope.scaling.yarn_truncate"))?;
    let (first, last) = match truncates.unwrap_or(config.architecture != "gpt-oss") {
        true => (first.floor(), last.ceil()),
        false => (first, last),
    };
    let (first, last) = (first.max(0.0), last.min(dims - 1.0));
    let divisor = |pair: usize| {
        let slowed = ((pair as f32 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
        1.0 / (1.0 - slowed + slowed / factor)
    };
    Ok((0..rope.dims / 2).map(divisor).collect())
}
