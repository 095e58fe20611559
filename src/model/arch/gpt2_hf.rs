//! Hugging Face checkpoints of GPT-2.

use serde_json::json;

use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation, Weight};
use crate::{Result, io::FileTensor};

pub(super) const GPT2: ModelType = ModelType { name: "gpt2", section: None, naming: &NAMING, settings };

const NAMING: Naming = Naming {
    wrappers: &["transformer."],
    outer: &[("wte", "token_embd"), ("wpe", "position_embd"), ("ln_f", "output_norm"), ("lm_head", "output")],
    layers: "h.",
    inner: &[&[
        ("ln_1", "attn_norm"),
        ("attn.c_attn", "attn_qkv"),
        ("attn.c_proj", "attn_output"),
        ("ln_2", "ffn_norm"),
        ("mlp.c_fc", "ffn_up"),
        ("mlp.c_proj", "ffn_down"),
    ]],
    experts: &[],
    predictor: &[],
    ignored: &[],
    buffers: &[".attn.bias", ".attn.masked_bias"],
    tied_by_default: true,
    arrange,
};

/// The layers' matrices are `Conv1D`s, which are stored transposed.
fn arrange(_: &ConfigJson, name: String, tensor: &FileTensor) -> Result<Weight> {
    if name.starts_with("blk.") && tensor.shape().len() > 1 {
        Weight::transposed(name, tensor)
    } else {
        Ok(Weight::stored(name, tensor))
    }
}

fn settings(model: &mut Translation) -> Result<()> {
    let config = model.config();
    config.allow_only("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh")])?;
    config.allow_only("scale_attn_weights", &[json!(true)])?;
    config.allow_only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    model.copy_count("n_positions", "context_length")?;
    model.copy_count("n_layer", "block_count")?;
    model.copy_count("n_head", "attention.head_count")?;
    let width = model.copy_count("n_embd", "embedding_length")?;
    model.set("feed_forward_length", config.count("n_inner")?.unwrap_or(4 * width));
    model.set("attention.layer_norm_epsilon", config.number("layer_norm_epsilon")?.unwrap_or(1e-5));
    Ok(())
}
