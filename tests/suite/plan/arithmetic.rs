//! The planner's instruction counts and rates of arithmetic, against the simulator's.

use std::fs;
use std::path::{Path, PathBuf};

use piebald::{
    BufferType, CompileOptions, DType, DeviceId, Graph, Role, TensorSpec,
    plan::{Prediction, predict_seconds},
};

use super::*;
use crate::support::{
    command::{Piebald, piebald, simulated},
    header::LARGE,
    tiny::Tiny,
};

const BATCH: usize = 256;

/// A rig of `cards` like this one, whose `keys` are added to each.
fn small_rig(cards: &[Card], links: [f64; 3], multiprocessors: usize, keys: &str) -> String {
    rig_text(cards, links)
        .replace("multiprocessors = 28", &format!("multiprocessors = {multiprocessors}\n{keys}"))
}

/// A card on which nothing takes time but instructions, at a nanosecond each.
fn counting_rig(capability: &'static str) -> String {
    let card = Card { capability, ..card(500, 1e8) };
    small_rig(&[card], [1e8, 0.0, 0.0], 1, "clock_mhz = 500.0\nint8_tops = 1e8\nf16_tflops = 1e8")
}

fn written(folder: impl AsRef<Path>, rig: &str) -> PathBuf {
    let path = folder.as_ref().join("rig.toml");
    fs::write(&path, rig).unwrap();
    path
}

#[track_caller]
fn assert_within(margin: f64, ratios: &[(String, f64)]) {
    let lines: Vec<_> = ratios.iter().map(|(case, ratio)| format!("{case}: {ratio:.3}")).collect();
    println!("{}", lines.join("\n"));
    assert!(ratios.iter().all(|(_, ratio)| (ratio - 1.0).abs() <= margin), "{lines:#?}");
}

fn predicted_matmul(rig: &str, dtype: DType, [len, rows, batch]: [usize; 3]) -> f64 {
    let mut graph = Graph::new();
    let on_card = |spec: TensorSpec| spec.with_buffer(BufferType::Device(DeviceId(0)));
    let weights = graph.tensor(on_card(TensorSpec::new("weights", dtype, [len, rows]))).unwrap();
    let x =
        graph.tensor(on_card(TensorSpec::new("x", DType::F32, [len, batch]).with_role(Role::State))).unwrap();
    let product = graph.mul_mat(weights, x).unwrap();
    graph.output(product).unwrap();
    predict_seconds(&graph, graph.tensors(), &Rig::parse(rig, "auto").unwrap(), &CompileOptions::default())
        .unwrap()
}

/// If this fails after a change to a kernel, fit its counts in `src/backend/cuda/launch/effort/` again.
#[test]
fn each_types_matmul_is_charged_the_instructions_that_the_simulator_counts() {
    let all: Vec<_> =
        DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized() || dtype.is_float()).collect();
    let some = [DType::Q4_K, DType::Q6_K, DType::Q8_0, DType::F16, DType::FP8];
    let (folder, mut ratios) = (scratch(), Vec::new());
    for (capability, batch, types) in [("8.6", 16, &all[..]), ("7.5", 32, &all), ("12.0", 256, &some)] {
        let rig = counting_rig(capability);
        for &dtype in types {
            let line =
                format!("kernels --types {dtype} --shapes 512x256 --batches {batch} --working-set 0 -r 1");
            let stats = simulated(written(&folder, &rig), &line).succeeds().stats;
            let card = &stats["devices"][0];
            let kernels = card["by_kernel"].as_object().unwrap();
            let (_, matmul) = kernels.iter().find(|(name, _)| name.starts_with("matmul")).unwrap();
            let launches = number(&matmul["direct"]) + number(&matmul["in_graphs"]);
            let counted = number(&card["issued_instructions"]) / launches;
            let predicted = 1e9 * predicted_matmul(&rig, dtype, [512, 256, batch]);
            ratios.push((format!("{dtype} by {batch} on {capability}"), predicted / counted));
        }
    }
    assert_within(0.15, &ratios);
}

/// A plan for batches of `BATCH`, and a function that gives the counters after so many prompts of so many batches.
fn plan_and_runs(
    folder: &Path,
    tiny: &Tiny,
    rig: &str,
    pins: &str,
) -> (Value, impl Fn(usize, usize) -> Value + use<>) {
    let (model, rig) = (tiny.write(folder), written(folder, rig));
    let flags = format!("-c {} -b {BATCH} --allow-types none {pins}", tiny.context);
    let plan = piebald("plan --json").words(&flags).option("--rig", &rig).model(&model).succeeds().json();
    let run = move |prompts: usize, batches: usize| {
        // The first prompt is the one that warms up.
        let line = format!("bench -p {} -n 0 -r {} {flags}", batches * BATCH, prompts - 1);
        simulated(&rig, &line).model(&model).succeeds().stats
    };
    (plan, run)
}

fn model(architecture: &'static str, dtype: DType) -> Tiny {
    Tiny { dtype, context: 1024, ..Tiny::new(architecture) }
}

#[test]
fn a_prompt_takes_the_predicted_time_on_the_simulators_clock() {
    let hybrid =
        Tiny { head_size: 256, heads: 6, kv_heads: 1, delta_head_size: 128, ..model("qwen35", DType::Q5_K) };
    let mixture = Tiny { experts: 8, feed_forward: 256, ..model("qwen3moe", DType::Q4_K) };
    let mut ratios = Vec::new();
    for (tiny, capability, pins) in [
        (hybrid, "12.0", ""),
        (model("qwen35", DType::Q8_0), "8.6", "--cache-type q8_0"),
        (model("llama", DType::F16), "7.5", ""),
        (mixture, "8.9", ""),
    ] {
        // A seventh of an RTX 3060, which these models fill.
        let rig = small_rig(&[Card { capability, ..card(200, 50.0) }], USUAL_LINKS, 4, "");
        let folder = scratch();
        let (plan, run) = plan_and_runs(folder.path(), &tiny, &rig, pins);
        let seconds = number(&run(3, 1)["modelled_seconds"]) - number(&run(2, 1)["modelled_seconds"]);
        let case = format!("{} in {} on {capability}", tiny.architecture, tiny.dtype);
        ratios.push((case, number(&plan["predicted_prefill_tps"]) * seconds / BATCH as f64));
    }
    assert_within(0.15, &ratios);
}

fn two_small_cards() -> String {
    small_rig(&[Card { capability: "12.0", ..card(200, 60.0) }, card(200, 50.0)], [4.0, 15.0, 5.0], 4, "")
}

#[test]
fn the_link_is_busy_beside_the_cards_for_the_predicted_time() {
    let tiny = Tiny { width: 1024, ..model("llama", DType::Q4_K) };
    let folder = scratch();
    let (plan, run) =
        plan_and_runs(folder.path(), &tiny, &two_small_cards(), "--split-mode tensor --tensor-split 1,1");
    let (fewer, more) = (run(2, 1), run(3, 1));
    let added = |pointer| number(more.pointer(pointer).unwrap()) - number(fewer.pointer(pointer).unwrap());
    let speed =
        ("speed".into(), number(&plan["predicted_prefill_tps"]) * added("/modelled_seconds") / BATCH as f64);
    let link = |key: &str, pointer| (key.into(), number(&plan[key]) / added(pointer));
    assert_within(
        0.15,
        &[
            speed,
            link("prefill_link_seconds", "/devices/1/link_seconds"),
            link("prefill_link_hidden_seconds", "/devices/1/link_hidden_seconds"),
        ],
    );
}

#[test]
fn later_batches_come_at_the_slowest_cards_pace_in_layer_mode() {
    // Later batches' attention takes longer than the pace allows for, so there is little of it.
    let tiny = Tiny { layers: 3, feed_forward: 2048, heads: 1, kv_heads: 1, ..model("llama", DType::Q4_K) };
    let folder = scratch();
    let (plan, run) =
        plan_and_runs(folder.path(), &tiny, &two_small_cards(), "--split-mode layer --tensor-split 1,2");
    let pipelined = number(&plan["predicted_pipelined_prefill_tps"]);
    assert!(pipelined > 1.3 * number(&plan["predicted_prefill_tps"]), "{plan:#}");
    let seconds = number(&run(2, 2)["modelled_seconds"]) - number(&run(2, 1)["modelled_seconds"]);
    assert_within(0.25, &[("a second batch".into(), pipelined * seconds / (2 * BATCH) as f64)]);
}

#[test]
fn the_27b_qwen35_is_predicted_to_prefill_at_1800_tokens_a_second_with_its_link_busy_beside_the_cards() {
    let model = workload(Header { architecture: "qwen35", ..LARGE }, 32_768);
    let plan = planned(&model, &reference_rig(), |_| ());
    let Prediction { prefill_tps, prefill_link_seconds, prefill_link_hidden_seconds, .. } = plan.prediction;
    assert!(prefill_tps >= 1800.0, "{plan}");
    assert!(prefill_link_hidden_seconds > 0.9 * prefill_link_seconds, "{:?}", plan.prediction);
}

#[test]
fn the_probe_finds_a_cards_rates_of_arithmetic_and_plans_follow_them() {
    let folder = scratch();
    let keys = "clock_mhz = 1000.0\nint8_tops = 1.5\nf16_tflops = 0.4";
    let rig = written(&folder, &small_rig(&[card(100, 100.0)], USUAL_LINKS, 1, keys));
    let model = Tiny { dtype: DType::Q4_K, ..Tiny::new("llama") }.write(&folder);
    let on_card = |line| simulated(&rig, line).env("PIEBALD_CACHE_DIR", folder.path());
    let prefill = |line: Piebald| number(&line.model(&model).succeeds().json()["predicted_prefill_tps"]);

    let given = prefill(piebald("plan --json").option("--rig", &rig));
    let assumed = prefill(on_card("plan --json"));
    let rates =
        &on_card("devices --probe --json --devices cuda:0").succeeds().json()["devices"][0]["arithmetic"];
    let ratio = |key: &str, sustained: f64| (key.to_string(), number(&rates[key]) / sustained);
    assert_within(
        0.05,
        &[ratio("giga_instructions", 2.0), ratio("int8_tops", 0.7 * 1.5), ratio("f16_tflops", 0.7 * 0.4)],
    );
    // A quick probe keeps them.
    on_card("devices --probe --quick --devices cuda:0").succeeds();
    assert_within(0.05, &[("prefill".into(), prefill(on_card("plan --json")) / given)]);
    assert!(assumed > 1.5 * given, "{assumed} against {given}");
}
