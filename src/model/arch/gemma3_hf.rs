//! Hugging Face checkpoints of Gemma 3: the text model, alone or beside a vision encoder.

use serde_json::json;

use super::{gemma3, layer_types_hf, llama_hf, rope_hf};
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation, Weight};
use crate::{Result, io::FileTensor};

pub(super) const MULTIMODAL: ModelType =
    ModelType { name: "gemma3", section: Some("text_config"), naming: &NAMING, settings };
pub(super) const TEXT: ModelType = ModelType { name: "gemma3_text", ..MULTIMODAL };

/// With the names that only Gemma 4 has, other than those of its experts.
pub(super) const NAMING: Naming = Naming {
    wrappers: &["language_model.", "model."],
    outer: &[
        ("embed_tokens", "token_embd"),
        ("norm", "output_norm"),
        ("lm_head", "output"),
        ("embed_tokens_per_layer", "per_layer_token_embd"),
        ("per_layer_model_projection", "per_layer_model_proj"),
        ("per_layer_projection_norm", "per_layer_proj_norm"),
    ],
    inner: &[
        llama_hf::ATTENTION,
        llama_hf::FEED_FORWARD,
        &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
            ("per_layer_input_gate", "inp_gate"),
            ("per_layer_projection", "proj"),
            ("post_per_layer_input_norm", "post_norm"),
            ("layer_scalar", "layer_output_scale.weight"),
        ],
    ],
    ignored: &["vision_tower.", "multi_modal_projector."],
    tied_by_default: true,
    arrange,
    ..llama_hf::NAMING
};

/// A norm stores how far its gain is from 1.
fn arrange(_: &ConfigJson, name: String, tensor: &FileTensor) -> Result<Weight> {
    if name.ends_with("norm.weight") {
        Weight::derived(name, tensor, |offset| 1.0 + offset)
    } else {
        Ok(Weight::stored(name, tensor))
    }
}

/// The sizes that Gemma 4 spells alike.
pub(super) struct Sizes {
    pub layers: u32,
    pub width: u32,
    pub neurons: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
}

/// Translates all that the two generations have in common, given the default number of `layers`. The published files
/// leave out whatever is the default of the configuration class in `transformers`.
pub(super) fn common_settings(model: &mut Translation, layers: u32) -> Result<Sizes> {
    let config = model.config();
    config.allow_only("hidden_activation", &[json!("gelu_pytorch_tanh")])?;
    // Only the tokens of an image would see one another.
    config.allow_only("use_bidirectional_attention", &[json!(false), json!("vision")])?;
    config.allow_only("attn_logit_softcapping", &[json!(null)])?;
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-6));
    if let Some(cap) = config.number("final_logit_softcapping")? {
        model.set("final_logit_softcapping", cap);
    }
    model.copy_count_or("max_position_embeddings", "context_length", 131_072)?;
    let sizes = Sizes {
        layers: model.copy_count_or("num_hidden_layers", "block_count", layers)?,
        width: model.copy_count_or("hidden_size", "embedding_length", 2304)?,
        neurons: model.copy_count_or("intermediate_size", "feed_forward_length", 9216)?,
        heads: model.copy_count_or("num_attention_heads", "attention.head_count", 8)?,
        kv_heads: model.copy_count_or("num_key_value_heads", "attention.head_count_kv", 4)?,
        head_size: model.copy_count_or("head_dim", "attention.key_length", 256)?,
    };
    model.set("attention.value_length", sizes.head_size);
    rope_hf::window_settings(model)?;
    Ok(sizes)
}

fn settings(model: &mut Translation) -> Result<()> {
    let config = model.config();
    let Sizes { layers, width, heads, head_size, .. } = common_settings(model, 26)?;
    let implied = gemma3::score_divisor(layers as usize, width as usize, heads as usize, head_size as usize);
    let divisor = config.number("query_pre_attn_scalar")?.unwrap_or(256.0);
    if divisor != implied as f32 {
        return Err(
            config.fault(format!("query_pre_attn_scalar is {divisor}; supported at these sizes: {implied}"))
        );
    }
    layer_types_hf::windows(model, layers, 4096, gemma3::INTERVAL)?;
    rope_hf::settings_with_base(model, head_size, 1e6)
}
