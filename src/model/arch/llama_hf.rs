//! Hugging Face checkpoints of Llama and its kin.
//!
//! GGUF's `llama` reorders the rows of Q and K so that rope turns neighbouring values. Here they stay as they
//! are, in the mapped file, and the architecture turns halves instead.

use serde_json::json;

use super::rope_hf;
use crate::Result;
use crate::model::checkpoint::{ModelType, Naming, Translation, Weight};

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
    model.copy_count("max_position_embeddings", "context_length")?;
    model.copy_count("num_hidden_layers", "block_count")?;
    model.copy_count("intermediate_size", "feed_forward_length")?;
    let width = model.copy_count("hidden_size", "embedding_length")?;
    let heads = model.copy_count("num_attention_heads", "attention.head_count")?;
    let head_size =
        config.count("head_dim")?.unwrap_or(if model_type == "qwen3" { 128 } else { width / heads });
    model.set("attention.head_count_kv", config.count("num_key_value_heads")?.unwrap_or(heads));
    model.set("attention.key_length", head_size);
    model.set("attention.value_length", head_size);
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-6));
    if (matches!(model_type, "mistral" | "mixtral") || config.flag("use_sliding_window")? == Some(true))
        && let Some(window) = config.count("sliding_window")?
    {
        model.set("attention.sliding_window", window);
    }
    rope_hf::settings(model, head_size)
}
