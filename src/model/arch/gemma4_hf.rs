//! Hugging Face checkpoints of Gemma 4: the text model, alone or beside encoders of images and sound.

use serde_json::json;

use super::gemma3_hf::{self, Sizes};
use super::layer_types_hf::{self, SLIDING};
use super::{gemma3, llama_hf, rope_hf};
use crate::Result;
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation};

pub(super) const MULTIMODAL: ModelType =
    ModelType { name: "gemma4", section: Some("text_config"), naming: &NAMING, settings };
pub(super) const TEXT: ModelType = ModelType { name: "gemma4_text", ..MULTIMODAL };
pub(super) const UNIFIED: ModelType = ModelType { name: "gemma4_unified", ..MULTIMODAL };
pub(super) const UNIFIED_TEXT: ModelType = ModelType { name: "gemma4_unified_text", ..MULTIMODAL };

const NAMING: Naming = Naming {
    wrappers: &["model.", "language_model."],
    experts: &[
        ("router.proj", "ffn_gate_inp"),
        ("router.scale", "ffn_gate_inp.scale"),
        ("router.per_expert_scale", "ffn_down_exps.scale"),
        ("experts.gate_up_proj", "ffn_gate_up_exps.weight"),
        ("experts.down_proj", "ffn_down_exps.weight"),
        ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ],
    ignored: &["vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio."],
    arrange: llama_hf::NAMING.arrange,
    ..gemma3_hf::NAMING
};

fn settings(model: &mut Translation) -> Result<()> {
    let (config, is_unified) = (model.config(), model.model_type().contains("unified"));
    let sizes = gemma3_hf::common_settings(model, 30)?;
    model.copy_count_or("sliding_window", "attention.sliding_window", if is_unified { 1024 } else { 512 })?;
    let windowed = windowed_layers(config, sizes.layers)?;
    let (head_size, kv_heads) = full_heads(config, &sizes, &windowed)?;
    for setting in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        model.set(setting, head_size);
        model.set(&format!("{setting}_swa"), sizes.head_size);
    }
    rope_hf::proportional_settings(model, head_size)?;
    let kv_heads = windowed.iter().map(|&has_window| if has_window { sizes.kv_heads } else { kv_heads });
    model.set("attention.head_count_kv", kv_heads.collect::<Vec<_>>());
    model.set("attention.sliding_window_pattern", windowed);

    let shared = config.unless_zero("num_kv_shared_layers", ConfigJson::count)?.unwrap_or(0);
    model.set("attention.shared_kv_layers", shared);
    if config.flag("use_double_wide_mlp")? == Some(true) {
        let neurons =
            (0..sizes.layers).map(|layer| sizes.neurons << u32::from(layer + shared >= sizes.layers));
        model.set("feed_forward_length", neurons.collect::<Vec<_>>());
    }
    let key = "hidden_size_per_layer_input";
    let usual = if is_unified || config.keys().any(|own| own == key) { 0 } else { 256 };
    model.set(
        "embedding_length_per_layer_input",
        config.unless_zero(key, ConfigJson::count)?.unwrap_or(usual),
    );
    if config.flag("enable_moe_block")? == Some(true) {
        model.copy_count("num_experts", "expert_count")?;
        model.copy_count("top_k_experts", "expert_used_count")?;
        let older = config.count("expert_intermediate_size")?;
        let key = if older.is_some() { "expert_intermediate_size" } else { "moe_intermediate_size" };
        model.copy_count(key, "expert_feed_forward_length")?;
    }
    Ok(())
}

/// Whether each layer has the window. `transformers` makes the last one full, whatever the list says.
fn windowed_layers(config: &ConfigJson, layers: u32) -> Result<Vec<bool>> {
    let usual = || (1..=layers).map(|count| !count.is_multiple_of(gemma3::INTERVAL)).collect();
    let mut flags = layer_types_hf::flags(config, layers, SLIDING)?.unwrap_or_else(usual);
    flags[layers as usize - 1] = false;
    Ok(flags)
}

/// The head size and the KV heads of the full layers. Later versions of `transformers` list them layer by layer.
fn full_heads(config: &ConfigJson, sizes: &Sizes, windowed: &[bool]) -> Result<(u32, u32)> {
    let Some(listed) = config.section("per_layer_config")? else {
        let has_own_count = config.flag("attention_k_eq_v")? == Some(true);
        let kv_heads = config.count("num_global_key_value_heads")?.filter(|_| has_own_count);
        return Ok((config.count("global_head_dim")?.unwrap_or(512), kv_heads.unwrap_or(sizes.kv_heads)));
    };
    let usual = (sizes.head_size, sizes.kv_heads);
    let mut heads = vec![usual; windowed.len()];
    for key in listed.keys() {
        let own = listed.required(key, ConfigJson::section)?;
        let mut others = own.keys().filter(|key| !["head_dim", "num_key_value_heads"].contains(key));
        others.try_for_each(|key| own.allow_only(key, &[json!(null)]))?;
        let layer = key.parse().ok().and_then(|layer: usize| heads.get_mut(layer));
        *layer
            .ok_or_else(|| config.fault(format!("per_layer_config has {key:?}, which is not a layer")))? =
            (own.count("head_dim")?.unwrap_or(usual.0), own.count("num_key_value_heads")?.unwrap_or(usual.1));
    }
    let full = heads[heads.len() - 1];
    match (0..heads.len()).find(|&layer| heads[layer] != if windowed[layer] { usual } else { full }) {
        None => Ok(full),
        Some(layer) => Err(config.fault(format!(
            "per_layer_config gives layer {layer} other heads than the rest of its type, which is not supported"
        ))),
    }
}
