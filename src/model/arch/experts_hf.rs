//! Hugging Face checkpoints of the mixtures of experts that have Llama's layers.
//!
//! Depending on the version of `transformers` that saved it, a checkpoint has a tensor for each expert, or one for all
//! of them with each gate joined to its up matrix.

use serde_json::json;

use super::llama_hf::{self, LLAMA, NAMING};
use crate::Result;
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation};

pub(super) const MIXTRAL: ModelType =
    ModelType { name: "mixtral", naming: &MIXTRAL_NAMING, settings: mixtral, ..LLAMA };
pub(super) const QWEN3: ModelType = ModelType {
    name: "qwen3_moe",
    naming: &Naming { experts: QWEN_NAMES, ..NAMING },
    settings: qwen3,
    ..LLAMA
};
pub(super) const GRANITE: ModelType =
    ModelType { name: "granitemoe", naming: &GRANITE_NAMING, settings: granite, ..LLAMA };
pub(super) const GRANITE_SHARED: ModelType = ModelType { name: "granitemoeshared", ..GRANITE };

const MIXTRAL_NAMING: Naming = Naming {
    experts: &[
        ("block_sparse_moe.gate", "ffn_gate_inp"),
        ("block_sparse_moe.experts.*.w1", "ffn_gate_exps"),
        ("block_sparse_moe.experts.*.w3", "ffn_up_exps"),
        ("block_sparse_moe.experts.*.w2", "ffn_down_exps"),
        ("mlp.gate", "ffn_gate_inp"),
        ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
        ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ],
    ..NAMING
};

pub(super) const QWEN_NAMES: &[(&str, &str)] = &[
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.*.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.*.up_proj", "ffn_up_exps"),
    ("mlp.experts.*.down_proj", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

const GRANITE_NAMING: Naming = Naming {
    experts: &[
        ("block_sparse_moe.router.layer", "ffn_gate_inp"),
        ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
        ("block_sparse_moe.output_linear", "ffn_down_exps"),
        ("block_sparse_moe.router", "ffn_gate_inp"),
        ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
        ("block_sparse_moe.experts.down_proj", "ffn_down_exps.weight"),
        ("shared_mlp.input_linear", "ffn_gate_up_shexp"),
        ("shared_mlp.output_linear", "ffn_down_shexp"),
    ],
    ..NAMING
};

/// Translates how many experts there are, and how many of them a token goes to.
pub(super) fn counts(model: &mut Translation) -> Result<()> {
    let key =
        if model.config().count("num_experts")?.is_some() { "num_experts" } else { "num_local_experts" };
    model.copy_count(key, "expert_count")?;
    model.copy_count("num_experts_per_tok", "expert_used_count").map(drop)
}

fn mixtral(model: &mut Translation) -> Result<()> {
    let config = model.config();
    llama_hf::settings(model)?;
    // These two defaults are not Llama's.
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-5));
    let base = super::rope_hf::setting(config, "rope_theta", ConfigJson::number)?;
    model.set("rope.freq_base", base.unwrap_or(1e6));
    counts(model)
}

fn qwen3(model: &mut Translation) -> Result<()> {
    let config = model.config();
    config.allow_only("mlp_only_layers", &[json!([])])?;
    config.allow_only("decoder_sparse_step", &[json!(1)])?;
    llama_hf::settings(model)?;
    model.copy_count("moe_intermediate_size", "expert_feed_forward_length")?;
    model.set("expert_weights_norm", config.flag("norm_topk_prob")?.unwrap_or(false));
    counts(model)
}

fn granite(model: &mut Translation) -> Result<()> {
    let config = model.config();
    llama_hf::settings(model)?;
    for (key, setting) in [
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("attention_multiplier", "attention.scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        model.set(setting, config.number(key)?.unwrap_or(1.0));
    }
    if let Some(neurons) = config.unless_zero("shared_intermediate_size", ConfigJson::count)? {
        model.set("expert_shared_feed_forward_length", neurons);
    }
    counts(model)
}
