//! A Hugging Face checkpoint gives what llama.cpp gives for the GGUF file that it converts to.

use std::{f32::consts::TAU, fs, path::Path};

use piebald::DType;
use serde_json::{Value, json};

use crate::support::{
    checkpoint::{self, Stored},
    command::piebald,
    llama_cpp, scratch,
    tiny::{Contents, Tiny, Values},
};

const NAMES: &[(&str, &str)] = &[
    ("blk.", "model.layers."),
    ("token_embd.", "model.embed_tokens."),
    ("output_norm.", "model.norm."),
    (".attn_norm.", ".input_layernorm."),
    (".attn_q.", ".self_attn.q_proj."),
    (".attn_k.", ".self_attn.k_proj."),
    (".attn_v.", ".self_attn.v_proj."),
    (".attn_q_norm.", ".self_attn.q_norm."),
    (".attn_k_norm.", ".self_attn.k_norm."),
    (".attn_output.", ".self_attn.o_proj."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".ffn_gate.", ".mlp.gate_proj."),
    (".ffn_up.", ".mlp.up_proj."),
    (".ffn_down.", ".mlp.down_proj."),
    ("output.", "lm_head."),
];

fn tiny(architecture: &'static str) -> Tiny {
    Tiny { dtype: DType::F32, width: 128, feed_forward: 128, head_size: 32, ..Tiny::new(architecture) }
}

/// Undoes the conversion to GGUF, which interleaves the halves of each head of a `llama`'s Q and K.
pub fn as_published(tiny: &Tiny, tensor: &Values) -> Stored {
    let name =
        NAMES.iter().fold(tensor.name.clone(), |name, (gguf, published)| name.replace(gguf, published));
    let mut values = tensor.values.clone();
    if !tiny.architecture.starts_with("qwen") && (name.contains("q_proj") || name.contains("k_proj")) {
        let rows: Vec<_> = tensor.values.chunks(tiny.width).collect();
        let heads = rows.chunks(tiny.head_size);
        let halves = heads.flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
        values = halves.flat_map(|row| row.iter().copied()).collect();
    }
    Stored::f32(name, tensor.shape.iter().rev().copied().collect(), &values)
}

/// The configuration of `tiny`, with `settings` added.
pub fn config(tiny: &Tiny, settings: &Value) -> Value {
    let mut config = json!({
        "model_type": tiny.architecture,
        "hidden_act": "silu",
        "hidden_size": tiny.width,
        "intermediate_size": tiny.feed_forward,
        "num_hidden_layers": tiny.layers,
        "num_attention_heads": tiny.heads,
        "num_key_value_heads": tiny.kv_heads,
        "head_dim": tiny.head_size,
        "max_position_embeddings": tiny.context,
        "rms_norm_eps": 1e-5,
        "rope_scaling": null,
        "tie_word_embeddings": tiny.tied,
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    config
}

/// Writes `tiny` as a checkpoint with these `settings`.
pub fn publish(folder: &Path, tiny: &Tiny, settings: &Value) {
    let mut tensors: Vec<_> = tiny.build().tensors.iter().map(|tensor| as_published(tiny, tensor)).collect();
    tensors.push(Stored::f32("model.layers.0.self_attn.rotary_emb.inv_freq", vec![2], &[1.0, 0.1]));
    checkpoint::write(folder, &config(tiny, settings), &tensors);
}

#[track_caller]
fn assert_equivalent(tiny: &Tiny, settings: Value, in_gguf: impl FnOnce(&mut Contents)) {
    let (folder, elsewhere) = (scratch(), scratch());
    publish(folder.path(), tiny, &settings);
    let mut contents = tiny.build();
    in_gguf(&mut contents);
    let tokens = tiny.tokens(48);
    let theirs = llama_cpp::logits(&contents.write(elsewhere.path().join("model.gguf")), &tokens);
    let gap = piebald("logits --devices cpu").model(&folder).logits(&tokens).largest_gap(&theirs);
    assert!(gap < 0.05, "{} with {settings} is {gap} from llama.cpp", tiny.architecture);
}

#[test]
fn each_model_type_loads() {
    assert_equivalent(&Tiny { tied: true, ..tiny("llama") }, json!({"head_dim": null}), |_| {});
    assert_equivalent(&tiny("llama"), json!({"model_type": "mistral", "sliding_window": 48}), |_| {});
    assert_equivalent(&tiny("qwen2"), json!({"sliding_window": 8, "use_sliding_window": false}), |_| {});
    assert_equivalent(&Tiny { head_size: 64, ..tiny("qwen3") }, json!({}), |_| {});
}

#[test]
fn rope_settings_are_read_from_old_and_new_configurations() {
    let base = |model: &mut Contents| model.set("rope.freq_base", 1e6f32);
    assert_equivalent(&tiny("qwen2"), json!({"rope_theta": 1_000_000}), base);
    assert_equivalent(
        &tiny("qwen2"),
        json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        base,
    );
    for kind in ["linear", "yarn"] {
        let scaling = json!({"type": kind, "factor": 4.0, "original_max_position_embeddings": 64});
        assert_equivalent(&tiny("qwen3"), json!({"rope_scaling": scaling}), |model| {
            model.set("rope.scaling.type", kind);
            model.set("rope.scaling.factor", 4f32);
            model.set("rope.scaling.original_context_length", 64u32);
        });
    }
}

#[test]
fn llama_3_scales_rope_by_wavelength() {
    let divisor = |pair: u8| match TAU * 10_000f32.powf(f32::from(pair) / 16.0) {
        ..16.0 => 1.0,
        64.0.. => 8.0,
        wavelength => {
            let smooth = (64.0 / wavelength - 1.0) / (4.0 - 1.0);
            1.0 / ((1.0 - smooth) / 8.0 + smooth)
        }
    };
    let scaling = json!({
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    assert_equivalent(&tiny("llama"), json!({"rope_scaling": scaling}), |model| {
        let (name, values) = ("rope_freqs.weight".into(), (0..16).map(divisor).collect());
        model.tensors.push(Values { name, dtype: DType::F32, shape: vec![16], values });
    });
}

#[test]
fn a_configuration_saved_on_windows_reads_the_same() {
    let (folder, tiny) = (scratch(), tiny("llama"));
    publish(folder.path(), &tiny, &json!({}));
    let logits = || piebald("logits").model(&folder).logits(&[1, 2, 3]);
    let before = logits();
    let path = folder.path().join("config.json");
    fs::write(&path, format!("\u{FEFF}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n")))
        .unwrap();
    assert_eq!(logits(), before);
}

#[test]
fn settings_that_are_not_understood_are_refused_by_name() {
    let cases: &[(Value, &[&str])] = &[
        (json!({"model_type": "gemma2"}), &["config.json", "\"gemma2\"", "mistral", "qwen3"]),
        (json!({"hidden_act": "gelu"}), &["hidden_act", "gelu", "silu"]),
        (json!({"hidden_size": "128"}), &["hidden_size", "whole number"]),
        (json!({"num_hidden_layers": null}), &["num_hidden_layers is missing"]),
        (json!({"num_hidden_layers": 3}), &["model.layers.2.input_layernorm.weight is missing"]),
        (json!({"intermediate_size": 96}), &["model.layers.0.mlp.gate_proj.weight", "[128, 96]"]),
        (json!({"tie_word_embeddings": false}), &["lm_head.weight"]),
        (json!({"partial_rotary_factor": 0.5}), &["partial_rotary_factor"]),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), &["\"dynamic\"", "llama3"]),
        (json!({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}), &["rope_scaling.mscale"]),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), &["rope_scaling.factor is missing"]),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true, "sliding_window": 2}),
            &["1 to 2", "sliding window"],
        ),
        (json!({"quantization_config": {"quant_method": "awq"}}), &["awq", "fp8"]),
    ];
    let folder = scratch();
    for (settings, phrases) in cases {
        publish(folder.path(), &Tiny { tied: true, ..tiny("llama") }, settings);
        piebald("logits --tokens 1,2,3").model(&folder).refuses(phrases);
    }
}
