//! Hugging Face checkpoints of Llama and its kin.
//!
//! GGUF's `llama` reorders the rows of Q and K so that rope turns neighbouring values. Here they stay as they
//! are, in the mapped file, and the architecture turns halves instead.

use serde_json::json;

use super::{
    layer_types_hf::{self, SLIDING},
    rope_hf,
};
use crate::Result;
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation, Weight};

pub(super) const LLAMA: ModelType = ModelType { name: "llama", section: None, naming: &NAMING, settings };
pub(super) const MISTRAL: ModelType = ModelType { name: "mistral", ..LLAMA };
pub(super) const QWEN2: ModelType = ModelType { name: "qwen2", ..LLAMA };
pub(super) const QWEN3: ModelType = ModelType { name: "qwen3", ..LLAMA };

pub(super) const ATTENTION: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
];
pub(super) const FEED_FORWARD: &[(&str, &str)] =
    &[("mlp.gate_proj", "ffn_gate"), ("mlp.up_proj", "ffn_up"), ("mlp.down_proj", "ffn_down")];

pub(super) const NAMING: Naming = Naming {
    wrappers: &["model."],
    outer: &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")],
    layers: "layers.",
    inner: &[ATTENTION, FEED_FORWARD, &[("post_attention_layernorm", "ffn_norm")]],
    experts: &[],
    predictor: &[],
    ignored: &[],
    buffers: &["rotary_emb.inv_freq"],
    tied_by_default: false,
    arrange: |_, name, tensor| Ok(Weight::stored(name, tensor)),
};

/// The defaults are those of the configuration classes in `transformers`.
pub(super) fn settings(model: &mut Translation) -> Result<()> {
    let (config, model_type) = (model.config(), model.model_type());
    config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
    let (context, kv_heads) = match model_type {
        "mistral" | "mixtral" => (131_072, Some(8)),
        "mistral3" | "ministral3" => (262_144, Some(8)),
        "qwen2" | "qwen3" => (32_768, None),
        "qwen3_moe" => (32_768, Some(4)),
        _ => (2048, None),
    };
    let context = model.copy_count_or("max_position_embeddings", "context_length", context)?;
    let layers = model.copy_count("num_hidden_layers", "block_count")?;
    model.copy_count("intermediate_size", "feed_forward_length")?;
    let width = model.copy_count("hidden_size", "embedding_length")?;
    let heads = model.copy_count("num_attention_heads", "attention.head_count")?;
    let head_size = config.count("head_dim")?.unwrap_or(if matches!(model_type, "qwen3" | "ministral3") {
        128
    } else {
        width / heads
    });
    model.set("attention.head_count_kv", config.count_or("num_key_value_heads", kv_heads)?.unwrap_or(heads));
    model.set("attention.key_length", head_size);
    model.set("attention.value_length", head_size);
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-6));
    if let Some(window) = window(model, layers, context)? {
        model.set("attention.sliding_window", window);
    }
    rope_hf::settings(model, head_size)
}

/// The sliding window, unless no layer has it.
fn window(model: &Translation, layers: u32, context: u32) -> Result<Option<u32>> {
    let config = model.config();
    let model_type = config.text("model_type")?.unwrap_or(model.model_type());
    let is_qwen = model_type.starts_with("qwen");
    let window = match model_type {
        "mistral" => config.count_or("sliding_window", Some(4096))?,
        "mixtral" | "mistral3" | "ministral3" => config.count("sliding_window")?,
        _ if is_qwen && config.flag("use_sliding_window")? == Some(true) => {
            config.count_or("sliding_window", Some(4096))?
        }
        _ => None,
    };
    let Some(length) = window else { return Ok(None) };
    match layer_types_hf::flags(config, layers, SLIDING)? {
        Some(flags) if !flags.contains(&true) => Ok(None),
        // A Qwen's context ends at its window, so that it doesn't matter which layers have it.
        Some(flags) if flags.contains(&false) && !is_qwen && length < context => Err(config.fault(format!(
            "layer_types gives only some layers the window, which {model_type} doesn't support"
        ))),
        None if matches!(model_type, "qwen2" | "qwen3") => {
            let full_layers = config.unless_zero("max_window_layers", ConfigJson::count)?;
            Ok(window.filter(|_| full_layers.is_none_or(|count| count < layers)))
        }
        _ => Ok(window),
    }
}
