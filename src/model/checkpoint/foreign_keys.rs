//! Keys that would change the computation, in files of an architecture that doesn't read them.

use super::Checkpoint;
use crate::Result;

/// The starts of the keys with which forks of llama.cpp say that the weights are stored in another basis.
const ROTATED_WEIGHTS: &[&str] = &["prism.hadamard."];

/// Each setting, the value besides 0 at which it does nothing, and the architectures that honour it.
const SETTINGS: &[(&str, f32, &[&str])] = &[
    ("attention.clamp_kqv", 0.0, &[]),
    ("attention.max_alibi_bias", 0.0, &[]),
    ("attention.scale", 0.0, &["granitemoe"]),
    ("attention.output_scale", 1.0, &[]),
    ("attn_logit_softcapping", 0.0, &[]),
    ("router_logit_softcapping", 0.0, &[]),
    ("final_logit_softcapping", 0.0, &["gemma3", "gemma4"]),
    ("embedding_scale", 1.0, &["granitemoe"]),
    ("residual_scale", 1.0, &["granitemoe"]),
    ("logit_scale", 1.0, &["granitemoe"]),
    ("expert_weights_scale", 1.0, &[]),
    ("expert_gating_func", 1.0, &[]),
];

impl Checkpoint {
    /// Refuses what would give nonsense, and warns of what llama.cpp leaves out too.
    pub(in crate::model) fn check_foreign_keys(&self) -> Result<()> {
        let (metadata, architecture) = (self.metadata(), self.architecture.as_str());
        let mut keys = metadata.iter().map(|(key, _)| key);
        if let Some(key) = keys.find(|key| ROTATED_WEIGHTS.iter().any(|start| key.starts_with(start))) {
            return Err(self.fault(format!(
                "it has the key {key:?}, so its weights are stored rotated, which is not supported"
            )));
        }
        let key = self.key("attention.causal");
        if metadata.optional(&key)? == Some(false) {
            return Err(self.fault(format!("{key} is false; tokens that see later ones are not supported")));
        }
        for (setting, neutral, _) in SETTINGS.iter().filter(|(.., readers)| !readers.contains(&architecture))
        {
            let key = self.key(setting);
            if let Some(value) = metadata.get(&key)
                && !value.to::<f32>().is_some_and(|number| number == 0.0 || number == *neutral)
            {
                tracing::warn!(
                    "{key} is {value}, but {architecture} has no such setting; as in llama.cpp, it is ignored"
                );
            }
        }
        Ok(())
    }
}
