//! Hugging Face checkpoints of gpt-oss. The experts' gate and up rows take turns in one tensor. Their matrices are in
//! MXFP4, or else in floats and transposed.

use std::convert::identity;

use serde_json::json;

use super::{experts_hf, gpt_oss, layer_types_hf, llama_hf, rope_hf};
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation, Weight};
use crate::{DType, Result, io::FileTensor};

pub(super) const GPT_OSS: ModelType = ModelType { name: "gpt_oss", section: None, naming: &NAMING, settings };

const NAMING: Naming = Naming {
    inner: &[
        llama_hf::ATTENTION,
        &[("self_attn.sinks", "attn_sinks.weight"), ("post_attention_layernorm", "post_attention_norm")],
    ],
    experts: &[
        ("mlp.router", "ffn_gate_inp"),
        ("mlp.experts.gate_up_proj", "ffn_gate_up_pairs.weight"),
        ("mlp.experts.gate_up_proj_blocks", "ffn_gate_up_pairs.weight"),
        ("mlp.experts.gate_up_proj_bias", "ffn_gate_up_pairs.bias"),
        ("mlp.experts.down_proj", "ffn_down_exps.weight"),
        ("mlp.experts.down_proj_blocks", "ffn_down_exps.weight"),
        ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ],
    arrange,
    ..llama_hf::NAMING
};

fn arrange(_: &ConfigJson, name: String, tensor: &FileTensor) -> Result<Weight> {
    match tensor.shape() {
        [_, _] if name.ends_with(".bias") => Weight::derived(name, tensor, identity),
        [_, _, _] if tensor.dtype()? != DType::MXFP4 => Weight::transposed(name, tensor),
        _ => Ok(Weight::stored(name, tensor)),
    }
}

/// The defaults are those of the configuration class in `transformers`.
fn settings(model: &mut Translation) -> Result<()> {
    let config = model.config();
    config.allow_only("swiglu_limit", &[json!(7)])?;
    config.allow_only("swiglu_alpha", &[json!(1.702)])?;
    model.copy_count("max_position_embeddings", "context_length")?;
    model.copy_count("hidden_size", "embedding_length")?;
    model.copy_count("intermediate_size", "feed_forward_length")?;
    model.copy_count("intermediate_size", "expert_feed_forward_length")?;
    model.copy_count("num_attention_heads", "attention.head_count")?;
    model.copy_count_or("num_key_value_heads", "attention.head_count_kv", 8)?;
    let head_size = model.copy_count_or("head_dim", "attention.key_length", 64)?;
    model.set("attention.value_length", head_size);
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-5));
    let layers = model.copy_count("num_hidden_layers", "block_count")?;
    layer_types_hf::windows(model, layers, 128, gpt_oss::INTERVAL)?;
    experts_hf::counts(model)?;
    rope_hf::required_scaling(config)?;
    rope_hf::settings_with_base(model, head_size, 150_000.0)
}
