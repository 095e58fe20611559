//! The same models as Hugging Face folders, laid out as the published ones are.

use std::path::Path;

use piebald::DType;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::models::{self, EXPERT_NEURONS, EXPERTS, LAYER_WIDTH, ORIGINAL_CONTEXT, WINDOW, model, tiny};
use super::{assert_agrees, tokens};
use crate::support::{
    checkpoint::{self, Stored},
    command::piebald,
    llama_cpp, scratch,
    tiny::{Contents, Values},
};

/// GGUF's name of a tensor or a module, and the checkpoints'.
const NAMES: &str = "token_embd embed_tokens, output_norm norm, attn_norm input_layernorm, attn_q self_attn.q_proj, \
    attn_k self_attn.k_proj, attn_v self_attn.v_proj, attn_output self_attn.o_proj, attn_q_norm self_attn.q_norm, \
    attn_k_norm self_attn.k_norm, post_attention_norm post_attention_layernorm, ffn_gate mlp.gate_proj, \
    ffn_up mlp.up_proj, ffn_down mlp.down_proj, post_ffw_norm post_feedforward_layernorm, \
    post_ffw_norm_1 post_feedforward_layernorm_1, post_ffw_norm_2 post_feedforward_layernorm_2, \
    pre_ffw_norm_2 pre_feedforward_layernorm_2, per_layer_token_embd embed_tokens_per_layer, \
    per_layer_model_proj per_layer_model_projection, per_layer_proj_norm per_layer_projection_norm, \
    inp_gate per_layer_input_gate, proj per_layer_projection, post_norm post_per_layer_input_norm, \
    layer_output_scale.weight layer_scalar, attn_sinks.weight self_attn.sinks";
const GEMMA_NAMES: &str = "ffn_norm pre_feedforward_layernorm, ffn_gate_inp.scale router.scale, \
    ffn_gate_inp router.proj, ffn_gate_up_exps.weight experts.gate_up_proj, ffn_down_exps.weight experts.down_proj, \
    ffn_down_exps.scale router.per_expert_scale";
const OTHER_NAMES: &str = "ffn_norm post_attention_layernorm, ffn_gate_inp mlp.router, \
    ffn_gate_exps.weight mlp.experts.gate_up_proj, ffn_gate_exps.bias mlp.experts.gate_up_proj_bias, \
    ffn_down_exps.weight mlp.experts.down_proj, ffn_down_exps.bias mlp.experts.down_proj_bias";

/// A tensor under its name in a checkpoint whose text model is at `body`.
fn stored(body: &str, own_names: &str, tensor: &Values) -> Stored {
    let (layer, name) = match tensor.name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        Some((layer, name)) => (format!("layers.{layer}."), name),
        None => (String::new(), tensor.name.as_str()),
    };
    let mut pairs = own_names.split(", ").chain(NAMES.split(", ")).map(|pair| pair.split_once(' ').unwrap());
    let name = match pairs.find(|(gguf, _)| name == *gguf || name.starts_with(&format!("{gguf}."))) {
        Some((gguf, own)) => format!("{body}{layer}{own}{}", &name[gguf.len()..]),
        None => name.replace("output.", "lm_head."),
    };
    let dtype = if tensor.dtype == DType::F32 { Dtype::F32 } else { Dtype::F16 };
    Stored { name, dtype, shape: tensor.shape.iter().rev().copied().collect(), bytes: tensor.bytes() }
}

/// The settings that all the small models have, and `own`.
fn config(architecture: &'static str, own: Value) -> Value {
    let tiny = tiny(architecture);
    let mut config = json!({
        "hidden_size": tiny.width, "intermediate_size": tiny.feed_forward, "num_hidden_layers": tiny.layers,
        "num_attention_heads": tiny.heads, "num_key_value_heads": tiny.kv_heads, "head_dim": tiny.head_size,
        "max_position_embeddings": tiny.context, "rms_norm_eps": 1e-5,
    });
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    config
}

struct Folder {
    /// What it is to compute.
    twin: Contents,
    config: Value,
    tensors: Vec<Stored>,
}

impl Folder {
    /// The same as the text model of a `model_type` with a vision encoder.
    fn wrapped(mut self, model_type: &str, encoder: &str) -> Self {
        self.config = json!({"model_type": model_type, "text_config": self.config});
        self.tensors.push(Stored::f32(encoder, vec![1], &[1.0]));
        self
    }

    fn write(&self, folder: &Path) {
        checkpoint::write(folder, &self.config, &self.tensors);
    }

    /// Checks the folder, and llama.cpp on what `quantize` makes of it, against llama.cpp on its twin.
    fn check(&self) {
        let (folder, files, tokens) = (scratch(), scratch(), tokens(24));
        let label = self.config["model_type"].to_string();
        self.write(folder.path());
        let expected = llama_cpp::logits(&self.twin.write(files.path().join("twin.gguf")), &tokens);
        assert_agrees(
            &label,
            &self.twin,
            &piebald("logits --devices cpu").model(&folder).logits(&tokens),
            &expected,
        );
        let converted = files.path().join("converted.gguf");
        piebald("quantize").model(&folder).option("-o", &converted).succeeds();
        assert_agrees(
            &format!("{label}, converted"),
            &self.twin,
            &llama_cpp::logits(&converted, &tokens),
            &expected,
        );
    }
}

fn gemma3(body: &str, own: Value) -> Folder {
    let mut contents = model("gemma3");
    for norm in contents.tensors.iter_mut().filter(|tensor| tensor.name.ends_with("norm.weight")) {
        norm.values.iter_mut().for_each(|gain| *gain -= 1.0);
    }
    let mut config = config("gemma3", own);
    config["model_type"] = json!("gemma3_text");
    (config["sliding_window"], config["final_logit_softcapping"]) = (json!(WINDOW), json!(5));
    config["query_pre_attn_scalar"] = config["head_dim"].clone();
    let tensors = contents.tensors.iter().map(|tensor| stored(body, GEMMA_NAMES, tensor)).collect();
    Folder { twin: model("gemma3"), config, tensors }
}

fn old_gemma3() -> Folder {
    let scaling = json!({"rope_type": "linear", "factor": 8.0});
    let own = json!({"sliding_window_pattern": 2, "rope_local_base_freq": 300, "rope_scaling": scaling});
    gemma3("language_model.model.", own)
}

/// Writes a Gemma 3 with so many tokens.
pub fn gemma3_with_vocabulary(path: &Path, tokens: usize) {
    let mut folder = old_gemma3();
    let table = &mut folder.tensors[0];
    table.bytes.truncate(table.bytes.len() / table.shape[0] * tokens);
    table.shape[0] = tokens;
    folder.write(path);
}

#[test]
fn gemma3_loads_with_settings_in_either_spelling() {
    old_gemma3().wrapped("gemma3", "vision_tower.vision_model.post_layernorm.bias").check();
    let own = json!({
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300},
        },
    });
    gemma3("model.", own).check();
}

/// Its down matrices are in FP8, with one scale each.
fn ministral3(body: &str) -> Folder {
    const SCALE: f32 = 1.0 / 64.0;
    let (mut twin, head_size) = (model("mistral3"), tiny("mistral3").head_size);
    let mut tensors = Vec::new();
    for tensor in &mut twin.tensors {
        let mut own = stored(body, OTHER_NAMES, tensor);
        if tensor.name.contains("attn_q") || tensor.name.contains("attn_k") {
            let rows: Vec<_> = own.bytes.chunks(own.bytes.len() / own.shape[0]).collect();
            let order = || (0..head_size).step_by(2).chain((1..head_size).step_by(2));
            own.bytes =
                rows.chunks(head_size).flat_map(|head| order().flat_map(|row| head[row])).copied().collect();
        } else if tensor.name.contains("ffn_down") {
            tensor.values.iter_mut().for_each(|value| *value = SCALE.copysign(*value));
            own.bytes = tensor.values.iter().map(|&value| if value < 0.0 { 0xB8 } else { 0x38 }).collect();
            own.dtype = Dtype::F8_E4M3;
            tensors.push(Stored::f32(format!("{}_scale_inv", own.name), vec![], &[SCALE]));
            tensors.push(Stored::f32(own.name.replace("weight", "activation_scale"), vec![], &[3.0]));
        }
        tensors.push(own);
    }
    let own = json!({
        "model_type": "ministral3",
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null},
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 16, "original_max_position_embeddings": ORIGINAL_CONTEXT,
            "beta_fast": 0.5, "beta_slow": 0.0625, "mscale": 1.0, "mscale_all_dim": 0.75, "llama_4_scaling_beta": 0.25,
        },
    });
    Folder { twin, config: config("mistral3", own), tensors }
}

#[test]
fn mistral3_loads_with_a_scale_for_each_fp8_matrix() {
    ministral3("model.").check();
    ministral3("language_model.model.").wrapped("mistral3", "multi_modal_projector.norm.weight").check();
}

/// An `[experts, rows, columns]` tensor in ggml's MXFP4, as a checkpoint's blocks and scales.
fn in_mxfp4_parts(Stored { name, shape, bytes, .. }: Stored) -> [Stored; 2] {
    let code = |block: &[u8], at: usize| block[1 + at % 16] >> (at / 16 * 4) & 15;
    let blocks = bytes.chunks(17);
    let codes = blocks
        .clone()
        .flat_map(|block| (0..16).map(move |at| code(block, 2 * at) | code(block, 2 * at + 1) << 4));
    let part = |suffix, shape: &[usize], bytes| Stored {
        name: format!("{name}_{suffix}"),
        dtype: Dtype::U8,
        shape: shape.into(),
        bytes,
    };
    let shape = [shape[0], shape[1], shape[2] / 32, 16];
    [
        part("blocks", &shape, codes.collect()),
        part("scales", &shape[..3], blocks.map(|block| block[0]).collect()),
    ]
}

/// Each expert's `f16` matrix, column by column.
fn transposed(Stored { name, dtype, shape, bytes }: Stored) -> Stored {
    let (values, [experts, rows, columns]) = (bytes.as_chunks::<2>().0, shape[..].try_into().unwrap());
    let from = |at: usize| at / (rows * columns) * rows * columns + at % rows * columns + at / rows % columns;
    let bytes = (0..values.len()).flat_map(|at| values[from(at)]).collect();
    Stored { name, dtype, shape: vec![experts, columns, rows], bytes }
}

fn gpt_oss(dtype: DType) -> Folder {
    let (twin, mut tensors) = (models::gpt_oss(&tiny("gpt-oss"), dtype), Vec::new());
    for tensor in twin.tensors.iter().filter(|tensor| !tensor.name.contains("ffn_up_exps")) {
        let mut own = stored("model.", OTHER_NAMES, tensor);
        if tensor.name.contains("ffn_gate_exps") {
            let name = tensor.name.replace("gate", "up");
            let up = twin.tensors.iter().find(|other| other.name == name).unwrap().bytes();
            let row = up.len() / (EXPERTS * EXPERT_NEURONS);
            own.bytes = own
                .bytes
                .chunks(row)
                .zip(up.chunks(row))
                .flat_map(|(gate, up)| [gate, up].concat())
                .collect();
            own.shape[1] *= 2;
        }
        match own.shape.len() {
            3 if dtype == DType::MXFP4 => tensors.extend(in_mxfp4_parts(own)),
            3 => tensors.push(transposed(own)),
            _ => tensors.push(own),
        }
    }
    let own = json!({
        "model_type": "gpt_oss", "intermediate_size": EXPERT_NEURONS, "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2, "sliding_window": WINDOW, "swiglu_limit": 7.0, "rope_theta": 1e4,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
        "quantization_config": (dtype == DType::MXFP4).then(|| json!({"quant_method": "mxfp4"})),
    });
    Folder { twin, config: config("gpt-oss", own), tensors }
}

#[test]
fn gpt_oss_loads_in_mxfp4_and_in_floats() {
    gpt_oss(DType::MXFP4).check();
    gpt_oss(DType::F16).check();
}

fn gemma4(body: &str, everything: bool) -> Folder {
    let (twin, head_size) = (models::gemma4(&tiny("gemma4"), everything), tiny("gemma4").head_size);
    let kept = twin.tensors.iter().filter(|tensor| tensor.name != "rope_freqs.weight");
    let tensors = kept.map(|tensor| stored(body, GEMMA_NAMES, tensor)).collect();
    let full = json!({"head_dim": 2 * head_size, "num_key_value_heads": 2});
    let mut own = if everything {
        json!({
            "global_head_dim": 2 * head_size, "num_global_key_value_heads": 2, "num_kv_shared_layers": 2,
            "use_double_wide_mlp": true, "hidden_size_per_layer_input": LAYER_WIDTH, "enable_moe_block": true,
            "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": EXPERT_NEURONS,
        })
    } else {
        json!({"per_layer_config": {"01": full, "03": full}, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
    };
    let common = json!({
        "model_type": "gemma4_text", "num_key_value_heads": 4, "attention_k_eq_v": true, "sliding_window": WINDOW,
        "final_logit_softcapping": 5, "use_bidirectional_attention": "vision",
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300},
        },
    });
    own.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    Folder { twin, config: config("gemma4", own), tensors }
}

#[test]
fn gemma4_loads_with_settings_in_either_spelling() {
    gemma4("model.language_model.", true).wrapped("gemma4", "model.audio_tower.output_proj.bias").check();
    gemma4("model.", false).check();
}

#[test]
fn a_folder_that_would_be_computed_wrongly_is_refused() {
    let refuses = |folder: &Folder, phrase: &str| {
        let path = scratch();
        folder.write(path.path());
        piebald("logits --tokens 1").model(&path).refuses(&[phrase]);
    };
    let (gemma4, gpt_oss) = (|| gemma4("model.", false), || gpt_oss(DType::MXFP4));
    for (mut folder, key, value) in [
        (old_gemma3(), "query_pre_attn_scalar", json!(144)),
        (old_gemma3(), "attn_logit_softcapping", json!(50)),
        (old_gemma3(), "use_bidirectional_attention", json!(true)),
        (old_gemma3(), "layer_types", json!(["full_attention", "sliding_attention"])),
        (ministral3("model."), "rope_parameters", Value::Null),
        (gpt_oss(), "swiglu_limit", json!(10)),
        (gemma4(), "per_layer_config", json!({"3": {"head_dim": 64}})),
        (gemma4(), "per_layer_config", json!({"3": {"sliding_window": 64}})),
        (gemma4(), "per_layer_config", json!({"4": {}})),
        (gemma4(), "rope_parameters", json!({"full_attention": {"rope_type": "yarn"}})),
    ] {
        folder.config[key] = value;
        refuses(&folder, key);
    }
    let mut folder = gpt_oss();
    let scales = folder.tensors.iter().position(|tensor| tensor.name.ends_with("_scales")).unwrap();
    folder.tensors[scales].shape.swap(0, 1);
    refuses(&folder, "16 bytes for each");
    let Stored { name, .. } = folder.tensors.remove(scales);
    refuses(&folder, &name);
}
