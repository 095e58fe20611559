//! Small models give llama.cpp's own results through the plug-in, on logical CPU devices.

use piebald::DType;

use super::{Baseline, Llama, SLICE_TYPES, random_text};
use crate::support::{llama_cpp, scratch, tiny::Tiny};

/// Both sides have the same f16 weights, and differ only in rounding.
const ROUNDING: f64 = 1e-4;

#[test]
fn every_architecture_agrees_in_every_mode_with_nothing_left_to_ggml() {
    let folder = scratch();
    for architecture in ["llama", "qwen2", "qwen3", "qwen35", "gpt2"] {
        let model = Tiny { layers: 3, ..Tiny::new(architecture) }.write(&folder);
        let baseline = Baseline::new(&model, "");
        // One graph looks up the embeddings on the CPU, and then each main device has one.
        for (mode, graphs) in [("layer", 3.0), ("row", 3.0), ("tensor", 2.0)] {
            let llama = || Llama::on("cpu,cpu", "perplexity", &model).option("-sm", mode);
            baseline.is_within(ROUNDING, llama().words("-ub 1"));
            let ran = baseline.is_within(ROUNDING, llama().words("-ub 12"));
            assert_eq!(ran.graph_splits(), graphs, "{architecture} in {mode} mode");
            assert!(!ran.log.contains("left to ggml"), "{}", ran.log);
        }
    }
}

#[test]
fn other_forms_of_attention_agree() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    for (options, limit) in [
        ("-fa off", ROUNDING),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64", ROUNDING),
        ("-b 64 --chunks 2", ROUNDING),
        ("-fa on -ctk q8_0 -ctv q8_0", 2e-3),
    ] {
        let llama = Llama::on("cpu,cpu", "perplexity", &model).words("-sm row");
        let ran = Baseline::new(&model, options).is_within(limit, llama);
        assert!(!ran.log.contains("left to ggml"), "{}", ran.log);
    }
}

#[test]
fn a_device_may_have_nothing_to_do() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let baseline = Baseline::new(&model, "");
    // Two KV heads leave one of three devices without any.
    for options in ["-sm tensor", "-sm row -ts 1,0,1", "-sm row -ts 0,0,1", "-sm row -ngl 2"] {
        baseline.is_within(ROUNDING, Llama::on("cpu,cpu,cpu", "perplexity", &model).words(options));
    }
}

#[test]
fn slice_types_apply_in_every_mode() {
    let folder = scratch();
    let model = Tiny { layers: 3, feed_forward: 1024, ..Tiny::new("llama") }.write(&folder);
    let baseline = Baseline::new(&model, "");
    for mode in ["layer", "row", "tensor"] {
        let llama = Llama::on("cpu,cpu", "perplexity", &model).option("-sm", mode);
        let ran = baseline.is_within(0.05, llama.env(SLICE_TYPES, "Q8_0, q5_k"));
        assert!(ran.divergence() > ROUNDING, "nothing was converted in {mode} mode");
        for (device, dtype) in [("PIEBALD0", "as q8_0"), ("PIEBALD1", "as q5_k")] {
            let reports = |line: &str| line.contains(&format!("piebald: {device} (")) && line.contains(dtype);
            assert!(ran.log.lines().any(reports), "{}", ran.log);
        }
    }
}

#[test]
fn a_second_start_converts_nothing_and_gives_the_same_results() {
    let folder = scratch();
    let model = Tiny { feed_forward: 1024, ..Tiny::new("llama") }.write(&folder);
    let baseline = Baseline::new(&model, "");
    for mode in ["layer", "row", "tensor"] {
        let cache = scratch();
        let start = |types: &str| {
            let llama =
                Llama::on("cpu,cpu", "perplexity", &model).option("-sm", mode).env(SLICE_TYPES, types);
            baseline.is_within(0.05, llama.env("PIEBALD_CACHE_DIR", cache.path()))
        };
        let [first, second, changed] = ["q8_0,q5_k", "q8_0,q5_k", "q4_k,q4_k"].map(start);
        let converted = first.figure("piebald: converted");
        assert!(converted >= 14.0, "{converted} in {mode} mode");
        second.says(&format!("converted 0 tensors, and found {converted} in the cache"));
        assert_eq!(first.divergence(), second.divergence());
        changed.says(&format!("converted {converted} tensors, and found 0 in the cache"));
    }
}

#[test]
fn shares_follow_the_order_of_the_device_list() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let llama =
        Llama::on("cpu,cpu", "completion", &model).words("-dev PIEBALD1,PIEBALD0 -sm row -ts 3,1 -fit on");
    let ran = llama.completing("a", 1).succeeds();
    let report = ran.log.lines().find(|line| line.contains("piebald: PIEBALD1 (")).unwrap();
    assert!(report.contains("holds 75% of the rows"), "{report}");
}

#[test]
fn an_op_that_piebald_lacks_runs_on_ggmls_cpu_between_ours() {
    let folder = scratch();
    let model = llama_cpp::quantize_layers(&Tiny::new("llama").write(&folder), "tq2_0");
    let llama = Llama::on("cpu,cpu", "perplexity", &model).words("-sm row");
    Baseline::new(&model, "").is_within(0.01, llama).says("MUL_MAT is left to ggml: piebald has no kernels");
}

#[test]
fn a_model_with_factors_for_its_rope_keeps_them_on_its_devices() {
    let folder = scratch();
    let mut contents = Tiny { layers: 3, ..Tiny::new("llama") }.build();
    contents.add("rope_freqs.weight", DType::F32, &[32], 4.0, 0.5);
    let model = contents.write(folder.path().join("factors.gguf"));
    let ran = Baseline::new(&model, "").is_within(ROUNDING, Llama::on("cpu,cpu", "perplexity", &model));
    assert_eq!(ran.graph_splits(), 3.0);
    assert!(!ran.log.contains("left to ggml"), "{}", ran.log);
}

#[test]
fn a_callback_sees_the_inputs_of_the_nodes_that_it_stops_at() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let importance = |llama: Llama, name: &str| {
        let path = folder.path().join(name);
        llama
            .words("-c 32 -b 32 --chunks 1")
            .option("-f", random_text(&model))
            .option("-o", &path)
            .succeeds();
        let file = piebald::io::TensorFile::open(&path, piebald::io::Access::Read).unwrap();
        let sums = file.tensor("blk.0.ffn_down.weight.in_sum2").unwrap().data().unwrap();
        bytemuck::pod_collect_to_vec::<u8, f32>(&sums)
    };
    let theirs = importance(Llama::alone("imatrix", &model), "theirs.gguf");
    let ours = importance(Llama::on("cpu", "imatrix", &model), "ours.gguf");
    assert_eq!(ours.len(), 512);
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert!((ours / theirs - 1.0).abs() < 0.02, "{ours} against {theirs}");
    }
}

#[test]
fn shifting_the_context_gives_the_same_text() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let text = |llama: Llama| llama.words("--context-shift").completing(&"z".repeat(248), 12).succeeds();
    let ours = text(Llama::on("cpu,cpu", "completion", &model).words("-sm row"));
    ours.says("context full");
    assert_eq!(ours.stdout, text(Llama::alone("completion", &model)).stdout);
}
