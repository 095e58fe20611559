//! Hugging Face checkpoints of Qwen3.5: the text model, alone or beside a vision encoder.
//!
//! Several value heads of a delta net share a key head. A checkpoint has those side by side, while in GGUF
//! the key heads take turns, so every tensor with a part per value head is reordered.

use serde_json::json;

use super::{experts_hf, layer_types_hf, llama_hf, rope_hf};
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Regroup, Translation, Weight};
use crate::{Result, RopeSections, io::FileTensor};

pub(super) const MULTIMODAL: ModelType =
    ModelType { name: "qwen3_5", section: Some("text_config"), naming: &NAMING, settings: dense };
pub(super) const TEXT: ModelType = ModelType { name: "qwen3_5_text", ..MULTIMODAL };
pub(super) const MULTIMODAL_EXPERTS: ModelType =
    ModelType { name: "qwen3_5_moe", settings: experts, ..MULTIMODAL };
pub(super) const TEXT_EXPERTS: ModelType = ModelType { name: "qwen3_5_moe_text", ..MULTIMODAL_EXPERTS };

const NAMING: Naming = Naming {
    wrappers: &["model.", "language_model."],
    outer: &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")],
    layers: "layers.",
    inner: &[
        llama_hf::ATTENTION,
        llama_hf::FEED_FORWARD,
        &[
            ("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"),
            ("linear_attn.in_proj_z.weight", "attn_gate.weight"),
            ("linear_attn.in_proj_a.weight", "ssm_alpha.weight"),
            ("linear_attn.in_proj_b.weight", "ssm_beta.weight"),
            ("linear_attn.conv1d.weight", "ssm_conv1d.weight"),
            ("linear_attn.dt_bias", "ssm_dt.bias"),
            ("linear_attn.A_log", "ssm_a"),
            ("linear_attn.norm.weight", "ssm_norm.weight"),
            ("linear_attn.out_proj.weight", "ssm_out.weight"),
            ("post_attention_layernorm", "post_attention_norm"),
        ],
    ],
    experts: experts_hf::QWEN_NAMES,
    predictor: &[
        ("fc", "nextn.eh_proj"),
        ("pre_fc_norm_embedding", "nextn.enorm"),
        ("pre_fc_norm_hidden", "nextn.hnorm"),
        ("norm", "nextn.shared_head_norm"),
    ],
    ignored: &["visual."],
    buffers: &["rotary_emb.inv_freq"],
    tied_by_default: false,
    arrange,
};

/// The default of `mrope_section`. Every pair follows one of the three positions, whatever the head size.
const SECTIONS: [u16; 3] = [11, 11, 10];

fn arrange(config: &ConfigJson, name: String, tensor: &FileTensor) -> Result<Weight> {
    let (key_heads, value_heads) = delta_heads(config)?;
    let (groups, members) = (key_heads as usize, (value_heads / key_heads) as usize);
    let rows = Regroup { dimension: 1, in_place: 0, groups, members };
    let columns = Regroup { dimension: 0, ..rows };
    let after_queries_and_keys = Regroup { in_place: 2 * groups, ..rows };
    match name.splitn(3, '.').last().unwrap_or_default() {
        "attn_qkv.weight" => Weight::stored(name, tensor).regrouped(after_queries_and_keys),
        "attn_gate.weight" | "ssm_alpha.weight" | "ssm_beta.weight" => {
            Weight::stored(name, tensor).regrouped(rows)
        }
        "ssm_conv1d.weight" => Weight::depthwise_kernel(name, tensor)?.regrouped(after_queries_and_keys),
        "ssm_dt.bias" | "ssm_out.weight" => Weight::stored(name, tensor).regrouped(columns),
        "ssm_a" => Weight::derived(name, tensor, |logarithm| -logarithm.exp())?.regrouped(columns),
        "ssm_norm.weight" => Ok(Weight::stored(name, tensor)),
        // Every other norm stores how far its gain is from 1.
        _ if name.ends_with("norm.weight") => Weight::derived(name, tensor, |offset| 1.0 + offset),
        _ => Ok(Weight::stored(name, tensor)),
    }
}

fn dense(model: &mut Translation) -> Result<()> {
    settings(model, 4)?;
    model.copy_count("intermediate_size", "feed_forward_length").map(drop)
}

fn experts(model: &mut Translation) -> Result<()> {
    settings(model, 2)?;
    model.copy_count("moe_intermediate_size", "expert_feed_forward_length")?;
    model.copy_count("shared_expert_intermediate_size", "expert_shared_feed_forward_length")?;
    experts_hf::counts(model)
}

/// The defaults are those of the configuration classes in `transformers`, which differ in their `kv_heads`.
fn settings(model: &mut Translation, kv_heads: u32) -> Result<()> {
    let config = model.config();
    for key in ["hidden_act", "output_gate_type"] {
        config.allow_only(key, &[json!("silu"), json!("swish")])?;
    }
    config.allow_only("attn_output_gate", &[json!(true)])?;
    model.copy_count("max_position_embeddings", "context_length")?;
    model.copy_count("hidden_size", "embedding_length")?;
    model.copy_count("num_attention_heads", "attention.head_count")?;
    let layers = model.copy_count("num_hidden_layers", "block_count")?;
    let interval = layer_types_hf::interval(config, layers, "linear_attention")?;
    model.set("full_attention_interval", interval.or(config.count("full_attention_interval")?).unwrap_or(4));

    let head_size = config.count("head_dim")?.unwrap_or(256);
    model.set("attention.head_count_kv", config.count("num_key_value_heads")?.unwrap_or(kv_heads));
    model.set("attention.key_length", head_size);
    model.set("attention.value_length", head_size);
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-6));
    let rotated = rope_hf::partial_settings(model, head_size, 0.25)?;
    model.set("rope.dimension_sections", sections(config, rotated)?.map(i32::from).to_vec());
    delta_settings(model)
}

fn delta_settings(model: &mut Translation) -> Result<()> {
    let config = model.config();
    let size = config.count("linear_key_head_dim")?.unwrap_or(128);
    let value_size = config.count("linear_value_head_dim")?.unwrap_or(128);
    if value_size != size {
        return Err(config.fault(format!(
            "linear_key_head_dim is {size} and linear_value_head_dim is {value_size}; only equal sizes are supported"
        )));
    }
    let (key_heads, value_heads) = delta_heads(config)?;
    model.set("ssm.conv_kernel", config.count("linear_conv_kernel_dim")?.unwrap_or(4));
    model.set("ssm.state_size", size);
    model.set("ssm.group_count", key_heads);
    model.set("ssm.time_step_rank", value_heads);
    model.set("ssm.inner_size", size.saturating_mul(value_heads));
    Ok(())
}

/// A delta net's key heads and value heads.
fn delta_heads(config: &ConfigJson) -> Result<(u32, u32)> {
    let keys = config.count("linear_num_key_heads")?.unwrap_or(16);
    let values = config.count("linear_num_value_heads")?.unwrap_or(32);
    if !values.is_multiple_of(keys) {
        return Err(config.fault(format!(
            "linear_num_value_heads is {values}; it must be a multiple of linear_num_key_heads, which is {keys}"
        )));
    }
    Ok((keys, values))
}

/// A text token's three positions are equal, so `transformers` turns every pair alike whatever the sections.
/// GGUF holds still the pairs that its sections leave out, so such sections give way to the default.
fn sections(config: &ConfigJson, rotated: u32) -> Result<[u16; 4]> {
    let with_fourth = |[time, height, width]: [u16; 3]| [time, height, width, 0];
    let turns_all = |&sections: &[u16; 4]| {
        (0..rotated as usize / 2).all(|pair| RopeSections::Interleaved(sections).position_of(pair) < 3)
    };
    let listed = rope_hf::setting(config, "mrope_section", ConfigJson::small_counts)?.unwrap_or_default();
    Ok(listed.first_chunk().copied().map(with_fourth).filter(turns_all).unwrap_or(with_fourth(SECTIONS)))
}
