//! The families of models on simulated cards, under both releases: the results, and the work that they take.

use std::path::PathBuf;

use piebald::DType;
use tempfile::TempDir;

use super::driver::{Drive, RELEASES, Release};
use crate::families::models;
use crate::support::{
    command::{TWO_CARDS, simulated},
    llama_cpp, scratch,
    tiny::Tiny,
};

/// 256 tokens: a prompt, a short batch, and a few alone.
const TOKENS: &str = "d 1 0 240 d 1 0 13 d 1 0 1 d 1 0 1 d 1 0 1";

/// In q8_0, with as many heads and neurons as llama.cpp needs to give both cards some.
fn write(architecture: &'static str, folder: &TempDir) -> PathBuf {
    let tiny = Tiny { dtype: DType::Q8_0, width: 128, feed_forward: 256, ..Tiny::new(architecture) };
    let contents = match architecture {
        "qwen35moe" => Tiny { experts: 8, ..tiny }.build(),
        "gpt-oss" => models::gpt_oss(&tiny, DType::MXFP4),
        "gemma3" => models::gemma3(&Tiny { tied: true, ..tiny }, Some(2)),
        _ => tiny.build(),
    };
    contents.write(folder.path().join(format!("{architecture}.gguf")))
}

/// `limit` is the design's.
fn check_family(architecture: &'static str, limit: f64) {
    let folder = scratch();
    let model = &write(architecture, &folder);
    let own_kernels = |tokens: usize| {
        let line =
            format!("run --raw -p ab -n {tokens} --temp 0 --ignore-eos --spec-type none -sm tensor -ts 1,1");
        simulated(TWO_CARDS, &line).model(model).succeeds().count("/devices/0/kernels")
    };
    let own_kernels = own_kernels(4) - own_kernels(3);
    for release in RELEASES {
        let drive = Drive { release, model, settings: "batch=256", script: TOKENS };
        let (base, _) = drive.alone().logits();
        // One graph looks up the embeddings on the CPU, and then each main device has one.
        for (mode, graphs) in [("layer", 3.0), ("tensor", 2.0)] {
            let ran = drive.agrees(drive.on_rig(TWO_CARDS, mode), &base, limit);
            assert_eq!(ran.graph_splits(), graphs, "{release:?} in {mode} mode");
        }

        let [short, long] = [3, 4].map(|tokens| {
            Drive { script: &"d 1 0 1 ".repeat(tokens), ..drive }.on_rig(TWO_CARDS, "tensor").succeeds()
        });
        let added = |counter: &str| long.count(counter) - short.count(counter);
        assert_eq!(added("/peer_copies"), 0);
        for device in 0..2 {
            let [graphs, direct, kernels] = ["graph_launches", "kernel_launches", "kernels"]
                .map(|counter| added(&format!("/devices/{device}/{counter}")));
            println!("{release:?} {architecture}: {kernels} kernels for a token, against {own_kernels}");
            assert!(
                (graphs, direct) == (1, 0) && 4 * kernels <= 5 * own_kernels,
                "{release:?}: {graphs}, {direct}"
            );
        }
    }
}

#[test]
fn llama() {
    check_family("llama", 0.01);
}

#[test]
fn qwen35() {
    check_family("qwen35", 0.01);
}

#[test]
fn qwen35moe() {
    check_family("qwen35moe", 0.03);
}

#[test]
fn gpt_oss() {
    check_family("gpt-oss", 0.03);
}

#[test]
fn gemma3() {
    check_family("gemma3", 0.01);
}

#[test]
fn the_other_forms_of_experts_and_attention_agree() {
    let folder = scratch();
    let mut merged = Tiny { feed_forward: 256, ..Tiny::mixture("qwen35moe") }.build();
    merged.merge(&["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps");
    let gpt_oss = models::gpt_oss(&models::tiny("gpt-oss"), DType::F16);
    for (contents, settings, mode) in [
        (&merged, "", "tensor"),
        (&merged, "", "row"),
        (&Tiny::mixture("llama").build(), "", "layer"),
        (&models::model("gemma4"), "", "layer"),
        (&models::model("mistral3"), "", "tensor"),
        (&gpt_oss, "flash=0", "layer"),
    ] {
        let model = &contents.write(folder.path().join("model.gguf"));
        for release in RELEASES {
            let drive = Drive { release, model, settings, script: "d 1 0 12 d 1 0 1" };
            drive.agrees(drive.on_cpus(mode), &drive.alone().logits().0, 1e-4);
        }
    }
}

#[test]
fn a_model_in_an_i_quant_agrees_in_tensor_mode() {
    let folder = scratch();
    let model = &llama_cpp::quantize_layers(&Tiny { heads: 8, ..Tiny::new("llama") }.write(&folder), "iq3_s");
    for release in RELEASES {
        let drive = Drive { release, model, settings: "", script: "d 1 0 12 d 1 0 1" };
        let ran = drive.agrees(drive.on_rig(TWO_CARDS, "tensor"), &drive.alone().logits().0, 0.01);
        ran.says("as iq3_s");
    }
}

#[test]
fn a_q4_0_cache_costs_no_more_than_in_llama_cpp_and_adds_no_kernel() {
    let folder = scratch();
    let model = &write("qwen35", &folder);
    // The old release refuses a quantised cache in `-sm tensor`.
    for (release, mode) in [(Release::Old, "layer"), (Release::Current, "tensor")] {
        let plain = Drive { release, model, settings: "", script: "d 1 0 60 d 1 0 3 d 1 0 1" };
        let (quantized, base) = (Drive { settings: "cache=q4_0", ..plain }, plain.alone().logits().0);
        let limit = 1.1 * quantized.alone().logits().0.mean_kl(&base);
        let ran = quantized.agrees(quantized.on_rig(TWO_CARDS, mode), &base, limit);
        let kernels = |ran: &super::Ran| ran.count("/devices/0/kernels") + ran.count("/devices/1/kernels");
        assert_eq!(kernels(&ran), kernels(&plain.on_rig(TWO_CARDS, mode).succeeds()), "{release:?}");
    }
}

#[test]
fn a_long_prompt_gets_the_fast_kernels_and_rounded_sums_unless_they_are_turned_off() {
    let folder = scratch();
    let model = &Tiny { layers: 1, dtype: DType::Q4_0, ..Tiny::new("llama") }.write(&folder);
    let drive = Drive { release: Release::Current, model, settings: "batch=160", script: "d 1 0 160" };
    let base = drive.alone().logits().0;
    for is_exact in [false, true] {
        let switch = u8::from(is_exact).to_string();
        let llama = drive.on_rig(TWO_CARDS, "tensor").env("PIEBALD_EXACT_PREFILL", &switch);
        let ran = drive.agrees(llama.env("PIEBALD_EXACT_EXCHANGE", &switch), &base, 0.01);
        for kernel in ["matmul_fast", "sum_rounded"] {
            assert_eq!(ran.kernels(0, |name| name.starts_with(kernel)) == 0, is_exact, "{kernel}");
        }
    }
}

#[test]
fn experts_in_main_memory_are_multiplied_on_a_card_for_a_prompt_alone() {
    let folder = scratch();
    let model = &write("gpt-oss", &folder);
    for release in RELEASES {
        for (script, is_uploaded) in [("d 1 0 32", true), ("d 1 0 31 d 1 0 1", false)] {
            let drive = Drive { release, model, settings: "cpu=_exps", script };
            let ran = drive.agrees(drive.on_rig(TWO_CARDS, "layer"), &drive.alone().logits().0, 0.03);
            assert_eq!(ran.kernels(0, |name| name == "group_pairs") > 0, is_uploaded, "{release:?} {script}");
            ran.says("PIEBALD_Host compute buffer");
        }
    }
}
