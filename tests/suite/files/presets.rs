//! The presets choose the types that llama.cpp's do.

use std::{collections::BTreeMap, path::Path, process::Command};

use piebald::{
    io::{Access, Importance, TensorFile},
    model::{Export, ExportOptions, Model},
};

use super::Scratch;
use crate::support::{llama_cpp, tiny::Tiny};

const PRESETS: [&str; 9] =
    ["q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "Q4_K_M", "q5_k_s", "q5_k_m", "mxfp4_moe"];

fn types(path: &Path) -> (u32, BTreeMap<String, String>) {
    let file = TensorFile::open(path, Access::Map).unwrap();
    let types = file.tensors().iter().map(|tensor| (tensor.name().into(), tensor.type_name().into()));
    (file.metadata().required("general.file_type").unwrap(), types.collect())
}

/// llama.cpp is given an importance file of our writing, since `q2_k_s` needs one.
fn assert_same_types(tiny: &Tiny, presets: &[&str]) {
    let scratch = Scratch::new();
    let mut contents = tiny.build();
    let mut importance = Importance::new();
    for tensor in &mut contents.tensors {
        // Zeros are the quickest to quantise.
        tensor.values.fill(0.0);
        let experts = *tensor.shape.get(2).unwrap_or(&1);
        importance
            .insert_experts(&tensor.name, vec![1.0; tensor.shape[0] * experts], &vec![1; experts])
            .unwrap();
    }
    let (source, ours, theirs) =
        (contents.write(scratch.path("f16")), scratch.path("ours"), scratch.path("theirs"));
    importance.save(scratch.path("imatrix")).unwrap();
    let model = Model::open(&source, Access::Map).unwrap();
    for preset in presets {
        let mut options = ExportOptions::default();
        options.recipe = Some(preset.parse().unwrap());
        Export::new(&model, &options).unwrap().write(&ours, |_| {}).unwrap();

        let mut command = Command::new(llama_cpp::prefix().join("bin/llama-quantize"));
        if *preset == "q2_k_s" {
            command.arg("--imatrix").arg(scratch.path("imatrix"));
        }
        let output = command.args([&source, &theirs]).args([preset, "1"]).output().unwrap();
        assert!(output.status.success(), "{preset}: {output:?}");
        let ((our_id, ours), (their_id, theirs)) = (types(&ours), types(&theirs));
        let differences: Vec<_> = ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs).collect();
        assert_eq!((our_id, ours.len(), differences), (their_id, theirs.len(), vec![]), "{preset}");
    }
}

#[test]
fn on_a_deep_model_with_grouped_heads() {
    let tiny = Tiny { layers: 16, feed_forward: 256, kv_heads: 1, ..Tiny::new("llama") };
    assert_same_types(&tiny, &PRESETS);
}

#[test]
fn on_joined_attention_and_tied_embeddings() {
    assert_same_types(&Tiny { layers: 3, feed_forward: 256, ..Tiny::new("gpt2") }, &PRESETS);
}

#[test]
fn on_rows_that_k_quants_do_not_fit() {
    assert_same_types(&Tiny { width: 96, tied: true, ..Tiny::new("qwen2") }, &["q4_k_m", "q5_k_m"]);
}

#[test]
fn on_experts() {
    let tiny = |architecture, experts| Tiny {
        experts,
        width: 256,
        head_size: 64,
        feed_forward: 256,
        ..Tiny::mixture(architecture)
    };
    assert_same_types(&Tiny { layers: 1, ..tiny("llama", 8) }, &PRESETS);
    assert_same_types(&Tiny { layers: 4, ..tiny("qwen35moe", 2) }, &["q3_k_l", "q4_k_m"]);
}

#[test]
fn on_delta_nets() {
    assert_same_types(&Tiny { layers: 6, feed_forward: 256, ..Tiny::new("qwen35") }, &["q3_k_m", "q4_k_m"]);
}
