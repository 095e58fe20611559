//! Small mixtures of experts.

use piebald::DType;

use super::tiny::{Contents, Tiny};

/// `llama` stands for Mixtral.
pub const MIXTURES: [&str; 4] = ["granitemoe", "qwen3moe", "qwen35moe", "llama"];
pub const CHOSEN: usize = 2;
pub const SHARED_NEURONS: usize = 64;
/// Granite's multipliers, and an epsilon that is large enough to count: GGUF's key, that of `config.json`, and the value.
pub const MULTIPLIERS: [(&str, &str, f32); 5] = [
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps", 0.004),
    ("embedding_scale", "embedding_multiplier", 0.5),
    ("residual_scale", "residual_multiplier", 0.25),
    ("attention.scale", "attention_multiplier", 0.0625),
    ("logit_scale", "logits_scaling", 0.75),
];

impl Tiny {
    /// Two cards cut its experts by neuron, except that Granite's are so narrow that they are dealt out whole.
    pub fn mixture(architecture: &'static str) -> Self {
        let feed_forward = if architecture == "granitemoe" { 64 } else { 128 };
        Self {
            experts: 8,
            width: 64,
            feed_forward,
            head_size: 32,
            vocabulary: 288,
            ..Self::new(architecture)
        }
    }

    /// Replaces each feed-forward block by experts of its size, which move the logits far more than it did.
    pub(super) fn add_experts(&self, model: &mut Contents) {
        let Self { architecture, width, feed_forward: neurons, experts, dtype, .. } = *self;
        let has_shared = ["granitemoe", "qwen35moe"].contains(&architecture);
        model.tensors.retain(|tensor| !tensor.name.contains("ffn_") || tensor.name.contains("norm"));
        model.set("expert_count", experts as u32);
        model.set("expert_used_count", CHOSEN as u32);
        if has_shared {
            model.set("expert_shared_feed_forward_length", SHARED_NEURONS as u32);
        }
        match architecture {
            "granitemoe" => MULTIPLIERS.iter().for_each(|&(key, _, value)| model.set(key, value)),
            "qwen3moe" => model.set("feed_forward_length", 999u32),
            "qwen35moe" => model.metadata.retain(|key| !key.ends_with(".feed_forward_length")),
            _ => {}
        }
        if architecture.starts_with("qwen") {
            model.set("expert_feed_forward_length", neurons as u32);
        }
        for layer in 0..self.layers {
            let name = |module: &str| format!("blk.{layer}.ffn_{module}");
            model.matrix(&name("gate_inp"), DType::F32, [width, experts], 1.0);
            for (module, gain) in [("gate", 1.0), ("up", 1.0), ("down", 0.3)] {
                let shape = |neurons| if module == "down" { [neurons, width] } else { [width, neurons] };
                let [inputs, outputs] = shape(neurons);
                let deviation = gain / (inputs as f32).sqrt();
                model.add(
                    &name(&format!("{module}_exps.weight")),
                    dtype,
                    &[inputs, outputs, experts],
                    0.0,
                    deviation,
                );
                if has_shared {
                    model.matrix(&name(&format!("{module}_shexp")), dtype, shape(SHARED_NEURONS), gain);
                }
            }
            if architecture == "qwen35moe" {
                model.add(&name("gate_inp_shexp.weight"), DType::F32, &[width], 0.0, 0.2);
            }
        }
    }
}

impl Contents {
    /// Stores the modules `parts` as the one module `merged`, in each layer that has them all. Each expert's rows
    /// stay together.
    pub fn merge(&mut self, parts: &[&str], merged: &str) {
        let firsts = self.tensors.iter().filter(|tensor| tensor.name.split('.').nth(2) == Some(parts[0]));
        for first in firsts.map(|tensor| tensor.name.clone()).collect::<Vec<_>>() {
            let tensors = parts.iter().map(|part| {
                let name = first.replace(parts[0], part);
                self.tensors.remove(self.tensors.iter().position(|tensor| tensor.name == name).unwrap())
            });
            let mut tensors: Vec<_> = tensors.collect();
            let (rows, experts) =
                (usize::from(tensors[0].shape.len() > 1), *tensors[0].shape.get(2).unwrap_or(&1));
            let of_expert = |expert| {
                tensors
                    .iter()
                    .flat_map(move |one| one.values.chunks(one.values.len() / experts).nth(expert).unwrap())
            };
            let values = (0..experts).flat_map(of_expert).copied().collect();
            let len = tensors.iter().map(|tensor| tensor.shape[rows]).sum();
            let mut whole = tensors.swap_remove(0);
            (whole.name, whole.shape[rows], whole.values) = (first.replace(parts[0], merged), len, values);
            self.tensors.push(whole);
        }
    }
}
