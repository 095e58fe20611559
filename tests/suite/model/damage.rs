//! Zeros that a download left, logits that aren't numbers, and values past the range of `f16` give no answer.

use std::fs;

use piebald::{DType, dtype, io::Access, model::Model};
use serde_json::json;

use super::{assert_refused, smallest};
use crate::cli::huggingface::publish;
use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    scratch,
    tiny::{Contents, Tiny},
};

fn values<'a>(model: &'a mut Contents, name: &str) -> &'a mut [f32] {
    &mut model.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap().values
}

#[test]
fn a_download_that_stopped_anywhere_is_refused() {
    let (folder, tiny) = (scratch(), Tiny::new("llama"));
    publish(folder.path(), &tiny, &json!({}));
    let quantised =
        Tiny { dtype: DType::Q8_0, ..tiny.clone() }.build().write(folder.path().join("q8_0.gguf"));
    for path in [tiny.write(&folder), quantised, folder.path().join("model.safetensors")] {
        let whole = fs::read(&path).unwrap();
        let page = |percent: usize| (whole.len() * percent / 100).next_multiple_of(4096).min(whole.len());
        for (start, end) in [(50, 100), (10, 100), (98, 100), (30, 60)] {
            let mut bytes = whole.clone();
            bytes[page(start)..page(end)].fill(0);
            fs::write(&path, bytes).unwrap();
            for access in [Access::Map, Access::Stream] {
                assert_refused(Model::open(&path, access), &["only zeros", "interrupted download"]);
            }
        }
    }
}

#[test]
fn zeros_that_a_model_has_by_design_are_taken() {
    let (folder, mut model) = (scratch(), smallest().build());
    values(&mut model, "output.weight")[32 * 300..].fill(0.0);
    values(&mut model, "token_embd.weight").chunks_mut(32).for_each(|row| row[20..].fill(0.0));
    values(&mut model, "token_embd.weight")[32 * 300..].fill(0.0);
    let run =
        |model: &Contents| piebald("logits --tokens 1").model(model.write(folder.path().join("model.gguf")));
    assert!(!run(&model).succeeds().stderr.contains("zeros"));
    values(&mut model, "blk.0.ffn_down.weight").fill(0.0);
    assert!(run(&model).succeeds().stderr.contains("only zeros"));
    values(&mut model, "blk.0.ffn_norm.weight").fill(0.0);
    run(&model).refuses(&["blk.0.ffn_norm.weight", "interrupted download"]);
}

#[test]
fn one_logit_that_is_not_a_number_stops_greedy_decoding() {
    let (folder, mut model) = (scratch(), smallest().build());
    values(&mut model, "output.weight")[32 * 77] = f32::NAN;
    let (path, line) = (model.write(folder.path().join("model.gguf")), "run --raw -p ab -n 2 --temp 0");
    for command in
        [piebald(line).words("--devices cpu"), simulated(TWO_CARDS, line).words("--devices cuda:0")]
    {
        command.model(&path).refuses(&["token 77 a logit of NaN"]);
    }
    assert!(piebald("logits --tokens 1").model(&path).succeeds().stderr.contains("not finite"));
}

#[test]
fn a_weight_too_large_for_f16_is_named() {
    let (folder, mut model) = (scratch(), Tiny { dtype: DType::F32, ..smallest() }.build());
    values(&mut model, "blk.0.ffn_down.weight")[3 * 32 + 5] = -1e5;
    let path = model.write(folder.path().join("model.gguf"));
    let quantize = piebald("quantize").option("-o", folder.path().join("half.gguf"));
    for command in [quantize, piebald("logits --tokens 1")] {
        command.words("--quant f16").model(&path).refuses(&[
            "blk.0.ffn_down.weight",
            "row 3, column 5",
            "f16",
        ]);
    }
    let convert = |value: f32, to| dtype::convert(DType::F32, &value.to_le_bytes(), to, 1, None, &mut [0; 2]);
    assert!(
        [65_519.0, f32::NEG_INFINITY, f32::NAN].into_iter().all(|value| convert(value, DType::F16).is_ok())
    );
    assert!(convert(65_520.0, DType::F16).is_err() && convert(f32::MAX, DType::BF16).is_err());
}

/// Every query has the sign that makes an infinite key's score minus infinity, in a pair that rope hardly turns.
#[test]
fn a_key_too_large_for_its_cache_is_an_error() {
    let tiny = Tiny { architecture: "qwen2", heads: 1, kv_heads: 1, head_size: 64, ..smallest() };
    let (folder, mut model) = (scratch(), tiny.build());
    values(&mut model, "blk.0.attn_q.bias")[63] = -20.0;
    for (cache, key) in [("f16", 1e5), ("q4_0", 1e7), ("q8_0", 1e9)] {
        values(&mut model, "blk.0.attn_k.bias")[63] = key;
        let path = model.write(folder.path().join("model.gguf"));
        let line = "run --raw -p ab -n 2";
        piebald(line).words("--devices cpu --cache-type f32").model(&path).succeeds();
        let on_cpu = ["ref", "cpu"].map(|device| piebald(line).option("--devices", device));
        let on_card =
            ["", "--no-fusion"].map(|flag| simulated(TWO_CARDS, line).words("--devices cuda:0").words(flag));
        for command in on_cpu.into_iter().chain(on_card) {
            command.option("--cache-type", cache).model(&path).refuses(&["NaN", "f32"]);
        }
    }
    // A card widens blocks to `f16`. Rotation makes this key an eighth as large.
    values(&mut model, "blk.0.attn_k.bias")[63] = 1e6;
    let path = model.write(folder.path().join("model.gguf"));
    for cache in ["q8_0", "q4_0"] {
        let line = format!("run --raw -p ab -n 2 --cache-type {cache}");
        piebald(&line).words("--devices cpu").model(&path).succeeds();
        simulated(TWO_CARDS, &line).words("--devices cuda:0").model(&path).refuses(&["NaN", "f32"]);
    }
}
