//! A Hugging Face checkpoint of Qwen3.5 is the model that its GGUF form is.

use std::{collections::BTreeMap, fs, path::Path};

use piebald::{
    DType, dtype,
    io::Access,
    model::{Model, Weight},
};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{
    checkpoint::{self, Stored},
    command::piebald,
    llama_cpp, scratch,
    tiny::{Contents, Tiny, Values},
    vocabulary::spell,
};

const WRAPPED: &str = "model.language_model.";
/// The delta nets of [`tiny`].
const KEY_HEADS: usize = 4;
const VALUE_HEADS: usize = 12;
const HEAD_SIZE: usize = 64;

const NAMES: &[(&str, &str)] = &[
    ("blk.4.nextn.eh_proj.", "mtp.fc."),
    ("blk.4.nextn.enorm.", "mtp.pre_fc_norm_embedding."),
    ("blk.4.nextn.hnorm.", "mtp.pre_fc_norm_hidden."),
    ("blk.4.nextn.shared_head_norm.", "mtp.norm."),
    ("blk.4.", "mtp.layers.0."),
    ("blk.", "BODY.layers."),
    ("token_embd.", "BODY.embed_tokens."),
    ("output_norm.", "BODY.norm."),
    (".attn_norm.", ".input_layernorm."),
    (".attn_q.", ".self_attn.q_proj."),
    (".attn_k.", ".self_attn.k_proj."),
    (".attn_v.", ".self_attn.v_proj."),
    (".attn_q_norm.", ".self_attn.q_norm."),
    (".attn_k_norm.", ".self_attn.k_norm."),
    (".attn_output.", ".self_attn.o_proj."),
    (".attn_qkv.", ".linear_attn.in_proj_qkv."),
    (".attn_gate.", ".linear_attn.in_proj_z."),
    (".ssm_alpha.", ".linear_attn.in_proj_a."),
    (".ssm_beta.", ".linear_attn.in_proj_b."),
    (".ssm_conv1d.", ".linear_attn.conv1d."),
    (".ssm_dt.bias", ".linear_attn.dt_bias"),
    (".ssm_a", ".linear_attn.A_log"),
    (".ssm_norm.", ".linear_attn.norm."),
    (".ssm_out.", ".linear_attn.out_proj."),
    (".post_attention_norm.", ".post_attention_layernorm."),
    (".ffn_gate.", ".mlp.gate_proj."),
    (".ffn_up.", ".mlp.up_proj."),
    (".ffn_down.", ".mlp.down_proj."),
    ("output.", "lm_head."),
];

pub(super) fn tiny() -> Tiny {
    Tiny { dtype: DType::F32, layers: 4, width: 128, feed_forward: 128, ..Tiny::new("qwen35") }
}

/// Puts the value heads that end `values`, of `len` values each, beside those with the same key head.
fn group(values: &mut [f32], len: usize) {
    let start = values.len() - VALUE_HEADS * len;
    let mut heads: Vec<_> = values[start..].chunks(len).map(<[f32]>::to_vec).enumerate().collect();
    heads.sort_by_key(|(head, _)| head % KEY_HEADS);
    values[start..].copy_from_slice(&heads.into_iter().flat_map(|(_, head)| head).collect::<Vec<_>>());
}

/// Undoes the conversion to GGUF.
pub(super) fn as_published(tensor: &Values, body: &str, dtype: DType) -> Stored {
    let name =
        NAMES.iter().fold(tensor.name.clone(), |name, (gguf, published)| name.replace(gguf, published));
    let (mut values, row_len) = (tensor.values.clone(), tensor.shape[0]);
    let mut shape: Vec<_> = tensor.shape.iter().rev().copied().collect();
    match name.split_once("linear_attn.").map(|(_, rest)| rest.trim_end_matches(".weight")) {
        Some("in_proj_qkv" | "in_proj_z" | "conv1d") => group(&mut values, HEAD_SIZE * row_len),
        Some("in_proj_a" | "in_proj_b") => group(&mut values, row_len),
        Some("dt_bias" | "A_log") => group(&mut values, 1),
        Some("out_proj") => values.chunks_mut(row_len).for_each(|row| group(row, row_len / VALUE_HEADS)),
        None if name.contains("norm") => values.iter_mut().for_each(|gain| *gain -= 1.0),
        _ => {}
    }
    if name.ends_with("A_log") {
        values.iter_mut().for_each(|rate| *rate = (-*rate).ln());
    } else if name.contains("conv1d") {
        shape.insert(1, 1);
    }
    let bytes = Values { name: String::new(), dtype, shape: tensor.shape.clone(), values }.bytes();
    let dtype = match dtype {
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        _ => Dtype::F32,
    };
    Stored { name: name.replace("BODY.", body), dtype, shape, bytes }
}

fn tensors(contents: &Contents, body: &str, dtype: DType) -> Vec<Stored> {
    contents.tensors.iter().map(|tensor| as_published(tensor, body, dtype)).collect()
}

/// The settings of [`tiny`] as a text model, with `changes`.
pub(super) fn text_config(changes: Value) -> Value {
    let tiny = tiny();
    let mut config = json!({
        "model_type": "qwen3_5_text",
        "attn_output_gate": true,
        "hidden_act": "silu",
        "hidden_size": tiny.width,
        "intermediate_size": tiny.feed_forward,
        "num_hidden_layers": tiny.layers,
        "num_attention_heads": tiny.heads,
        "num_key_value_heads": tiny.kv_heads,
        "head_dim": tiny.head_size,
        "max_position_embeddings": tiny.context,
        "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": HEAD_SIZE,
        "linear_value_head_dim": HEAD_SIZE,
        "linear_num_key_heads": KEY_HEADS,
        "linear_num_value_heads": VALUE_HEADS,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "mrope_interleaved": true, "mrope_section": [3, 3, 2]},
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn multimodal(changes: Value) -> Value {
    json!({"model_type": "qwen3_5", "text_config": text_config(changes), "vision_config": {"hidden_size": 8}})
}

fn open(folder: &Path) -> Model {
    Model::open(folder, Access::Map).unwrap()
}

fn decoded(weight: &Weight) -> Vec<f32> {
    let mut values = vec![0.0; weight.shape().iter().product()];
    dtype::decode(weight.dtype().unwrap(), &weight.data().unwrap(), weight.shape()[0], &mut values).unwrap();
    values
}

/// Checks that `model` has exactly the tensors of `expected`, each value to within `tolerance`.
#[track_caller]
fn assert_weights(model: &Model, expected: &Contents, tolerance: f32) {
    let weights: BTreeMap<_, _> = model.weights().iter().map(|weight| (weight.name(), weight)).collect();
    assert_eq!(weights.len(), expected.tensors.len(), "{:?}", weights.keys());
    for Values { name, shape, values, .. } in &expected.tensors {
        let weight = weights[name.as_str()];
        assert_eq!(weight.shape(), shape, "{name}");
        let is_close = |(ours, theirs): (&f32, &f32)| (ours - theirs).abs() <= tolerance;
        assert!(decoded(weight).iter().zip(values).all(is_close), "{name}");
        if shape.len() == 1 || name.contains("conv1d") {
            assert_eq!(weight.dtype().unwrap(), DType::F32, "{name}");
        }
    }
}

#[track_caller]
fn assert_equivalent(contents: &Contents, config: &Value, tensors: &[Stored]) {
    let (folder, elsewhere, tokens) = (scratch(), scratch(), tiny().tokens(40));
    checkpoint::write(folder.path(), config, tensors);
    let theirs = llama_cpp::logits(&contents.write(elsewhere.path().join("model.gguf")), &tokens);
    let gap = piebald("logits --devices cpu").model(&folder).logits(&tokens).largest_gap(&theirs);
    assert!(gap < 0.05, "{config} is {gap} from llama.cpp");
}

#[test]
fn both_model_types_give_the_logits_of_the_gguf_form() {
    let (untied, tied) = (tiny().build(), Tiny { tied: true, ..tiny() }.build());
    let mut with_vision = tensors(&untied, WRAPPED, DType::F32);
    with_vision.push(Stored::f32("model.visual.patch_embed.proj.weight", vec![2, 1, 2, 1, 1], &[1.0; 4]));
    assert_equivalent(&untied, &multimodal(json!({})), &with_vision);
    let ties = json!({"tie_word_embeddings": true});
    assert_equivalent(&tied, &multimodal(ties.clone()), &tensors(&tied, WRAPPED, DType::F32));
    assert_equivalent(&tied, &text_config(ties), &tensors(&tied, "model.", DType::F32));
}

#[test]
fn rope_and_the_order_of_layers_are_read_from_each_spelling() {
    let mut contents = tiny().build();
    let published = tensors(&contents, "model.", DType::F32);
    // In GGUF, these sections would hold two pairs of three still.
    let changes = json!({"layer_types": null, "full_attention_interval": 2, "rope_parameters": {"mrope_section": [8, 0, 0, 0]}});
    assert_equivalent(&contents, &text_config(changes), &published);

    contents.set("rope.freq_base", 1e3f32);
    contents.set("rope.dimension_count", 32u32);
    let mut rope = json!({"rope_theta": 1000, "partial_rotary_factor": 0.5});
    assert_equivalent(&contents, &text_config(rope.clone()), &published);

    contents.set("rope.scaling.type", "yarn");
    contents.set("rope.scaling.factor", 4f32);
    contents.set("rope.scaling.original_context_length", 64u32);
    rope["rope_type"] = json!("yarn");
    rope["factor"] = json!(4);
    rope["original_max_position_embeddings"] = json!(64);
    assert_equivalent(&contents, &text_config(json!({"rope_parameters": rope})), &published);
}

#[test]
fn each_float_type_and_each_nesting_of_names_gives_the_same_weights() {
    let (folder, contents) = (scratch(), tiny().build());
    for (body, dtype, tolerance) in [
        (WRAPPED, DType::BF16, 1e-2),
        ("model.", DType::F16, 2e-3),
        ("model.language_model.language_model.language_model.", DType::F32, 1e-6),
    ] {
        let mut tensors = tensors(&contents, body, dtype);
        tensors.push(Stored::f32(format!("{body}visual.merger.norm.weight"), vec![2], &[1.0; 2]));
        checkpoint::write(folder.path(), &text_config(json!({})), &tensors);
        assert_weights(&open(folder.path()), &contents, tolerance);
    }
}

#[test]
fn a_prediction_block_follows_the_layers_if_its_tensors_are_there() {
    let (folder, tiny) = (scratch(), tiny());
    let mut contents = tiny.build();
    let counts = |contents: &Contents, declared: u32| {
        let config = multimodal(json!({"mtp_num_hidden_layers": declared}));
        checkpoint::write(folder.path(), &config, &tensors(contents, WRAPPED, DType::F32));
        let model = open(folder.path());
        assert_weights(&model, contents, 1e-6);
        assert_eq!(model.config().layers, 4);
        ["block_count", "nextn_predict_layers"]
            .map(|key| model.metadata().optional::<u32>(&format!("qwen35.{key}")).unwrap())
    };
    assert_eq!(counts(&contents, 1), [Some(4), None]);

    let attention = Tiny { seed: 2, ..tiny }.build().tensors.into_iter().filter_map(|tensor| {
        Some(Values { name: format!("blk.4.{}", tensor.name.strip_prefix("blk.1.")?), ..tensor })
    });
    contents.tensors.extend(attention);
    contents.matrix("blk.4.nextn.eh_proj", DType::F32, [2 * tiny.width, tiny.width], 1.0);
    for norm in ["enorm", "hnorm", "shared_head_norm"] {
        contents.gain(&format!("blk.4.nextn.{norm}"), tiny.width);
    }
    for declared in [0, 1] {
        assert_eq!(counts(&contents, declared), [Some(5), Some(1)]);
    }

    let file = folder.path().join("converted.gguf");
    piebald("quantize").model(folder.path()).option("-o", &file).succeeds();
    assert_weights(&open(&file), &contents, 1e-6);
    for model in [folder.path(), &file] {
        piebald("bench -p 2 -n 4 -r 1 --spec-type draft-mtp").model(model).succeeds();
    }
}

/// Writes a model whose one delta net has heads of `size` and FP8 matrices. Gives the values of those.
fn write_fp8(folder: &Path, size: usize) -> BTreeMap<&'static str, Vec<f32>> {
    let tiny = Tiny { layers: 2, ..tiny() };
    let (inner, channels) = (size * VALUE_HEADS, size * (2 * KEY_HEADS + VALUE_HEADS));
    let mut contents = tiny.build();
    let resized = ["attn_qkv", "attn_gate", "ssm_out", "ssm_conv1d", "ssm_norm"];
    contents.tensors.retain(|tensor| !resized.iter().any(|module| tensor.name.contains(module)));
    contents.matrix("blk.0.ssm_conv1d", DType::F32, [4, channels], 1.0);
    contents.gain("blk.0.ssm_norm", size);
    let (mut tensors, mut matrices) = (tensors(&contents, WRAPPED, DType::BF16), BTreeMap::new());
    for (module, [rows, columns]) in [
        ("in_proj_qkv", [channels, tiny.width]),
        ("in_proj_z", [inner, tiny.width]),
        ("out_proj", [tiny.width, inner]),
    ] {
        let (name, grid) = (format!("{WRAPPED}layers.0.linear_attn.{module}.weight"), columns / 128);
        let codes: Vec<u8> =
            (0..rows * columns).map(|at| (at % 113) as u8 | ((at % 3 / 2) << 7) as u8).collect();
        let scales: Vec<f32> = (0..rows / 128 * grid).map(|tile| (20 + tile) as f32 * 1e-4).collect();
        let scale = |at: usize| scales[at / columns / 128 * grid + at % columns / 128];
        let values = codes.iter().enumerate().map(|(at, &code)| dtype::fp8::e4m3_to_f32(code) * scale(at));
        matrices.insert(module, values.collect());
        tensors.push(Stored::f32(format!("{name}_scale_inv"), vec![rows / 128, grid], &scales));
        tensors.push(Stored { name, dtype: Dtype::F8_E4M3, shape: vec![rows, columns], bytes: codes });
    }
    let mut config = multimodal(json!({
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }));
    config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    checkpoint::write(folder, &config, &tensors);
    matrices
}

#[test]
fn fp8_heads_move_with_their_scales_or_are_refused() {
    let folder = scratch();
    let published = write_fp8(folder.path(), 128);
    let model = open(folder.path());
    for (gguf, module) in [("attn_qkv", "in_proj_qkv"), ("attn_gate", "in_proj_z"), ("ssm_out", "out_proj")] {
        let weight = model.weight(&format!("blk.0.{gguf}.weight")).unwrap();
        let (mut values, row_len) = (decoded(weight), weight.shape()[0]);
        match module {
            "out_proj" => values.chunks_mut(row_len).for_each(|row| group(row, 128)),
            _ => group(&mut values, 128 * row_len),
        }
        assert!(weight.dtype().unwrap() == DType::FP8 && values == published[module], "{module}");
    }

    write_fp8(folder.path(), 64);
    piebald("logits --tokens 1").model(&folder).refuses(&["out_proj", "64 columns", "share a scale"]);
}

#[test]
fn llama_cpp_reads_what_quantize_writes() {
    let (folder, elsewhere, tokens) = (scratch(), scratch(), tiny().tokens(40));
    let config = multimodal(json!({"eos_token_id": 257}));
    checkpoint::write(folder.path(), &config, &tensors(&tiny().build(), WRAPPED, DType::BF16));
    // The merge joins a letter to the first byte of a combining mark, which only Qwen3.5's words allow.
    let merge = [spell(b"x"), spell(b"\xCC")];
    let spellings = (0..=255).map(|byte| spell(&[byte])).chain([merge.concat(), "<|endoftext|>".into()]);
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split =
        json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let level =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let tokenizer = json!({
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, level]},
        "decoder": level,
        "model": {"type": "BPE", "vocab": spellings.zip(0..).collect::<BTreeMap<_, u32>>(), "merges": [merge]},
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();

    let (ours, file) = (piebald("logits").model(&folder).logits(&tokens), elsewhere.path().join("out.gguf"));
    piebald("quantize --quant f16 --output-type f16").model(&folder).option("-o", &file).succeeds();
    let gap = ours.largest_gap(&llama_cpp::logits(&file, &tokens));
    assert!(gap < 0.05, "{gap}");

    let written = open(&file);
    let metadata = written.metadata();
    assert_eq!(metadata.required::<&str>("tokenizer.ggml.pre").unwrap(), "qwen35");
    assert_eq!(metadata.required::<u32>("tokenizer.ggml.eos_token_id").unwrap(), 257);
    assert_eq!(metadata.required::<Vec<i32>>("qwen35.rope.dimension_sections").unwrap(), [3, 3, 2, 0]);
    let text = "It's 12 x\u{301}";
    let expected = open(folder.path()).tokenizer().unwrap().encode_raw(text).unwrap();
    assert!(expected.contains(&256));
    assert_eq!(llama_cpp::tokenize(&file, &[text]), [expected]);
}

#[test]
fn settings_that_would_be_computed_wrongly_are_refused_by_name() {
    let [linear, full] = ["linear_attention", "full_attention"];
    let cases: &[(Value, &[&str])] = &[
        (json!({"hidden_size": null}), &["text_config.hidden_size is missing"]),
        (json!({"output_gate_type": "sigmoid"}), &["output_gate_type", "sigmoid", "swish"]),
        (json!({"attn_output_gate": false}), &["attn_output_gate"]),
        (json!({"layer_types": [linear, full]}), &["layer_types has 2", "is 4"]),
        (json!({"layer_types": [linear, full, full, linear]}), &["layer_types", "layer 2"]),
        (json!({"layer_types": [linear, "sliding_attention", linear, full]}), &["sliding_attention"]),
        (json!({"linear_value_head_dim": 32}), &["linear_value_head_dim is 32"]),
        (json!({"linear_num_value_heads": 10}), &["linear_num_value_heads is 10", "multiple"]),
        (json!({"linear_num_value_heads": 8}), &["linear_attn.", "shape"]),
        (json!({"partial_rotary_factor": 0.001}), &["partial_rotary_factor", "even"]),
        (json!({"rope_parameters": {"mrope_section": [1, -1, 1]}}), &["rope_parameters.mrope_section"]),
    ];
    let (folder, tensors) = (scratch(), tensors(&tiny().build(), WRAPPED, DType::BF16));
    for (changes, phrases) in cases {
        checkpoint::write(folder.path(), &multimodal(changes.clone()), &tensors);
        piebald("logits --tokens 1").model(&folder).refuses(phrases);
    }
}

#[test]
fn tensors_that_would_be_misread_are_refused_by_name() {
    let (folder, contents) = (scratch(), tiny().build());
    let refuses = |module: &str, change: fn(&mut Stored), phrases: &[&str]| {
        let mut tensors = tensors(&contents, "model.", DType::F32);
        change(tensors.iter_mut().find(|tensor| tensor.name.contains(module)).unwrap());
        checkpoint::write(folder.path(), &text_config(json!({})), &tensors);
        piebald("logits --tokens 1").model(&folder).refuses(phrases);
    };
    refuses("conv1d", |tensor| tensor.shape.swap(1, 2), &["layers.0.linear_attn.conv1d", "MLX"]);
    refuses("A_log", |tensor| tensor.dtype = Dtype::I32, &["A_log", "not i32"]);
    refuses("A_log", |tensor| tensor.name.push('s'), &["model.layers.0.linear_attn.A_log is missing"]);
    refuses("lm_head", |tensor| tensor.name.push('s'), &["tie_word_embeddings", "lm_head.weight"]);
    refuses("dt_bias", |tensor| tensor.name = "norm.weight".into(), &["\"model.norm.weight\"", "both"]);
}
