//! Plans for mixtures of experts.

use piebald::{BufferType, DType, SplitMode, plan::Plan};
use serde_json::Value;

use super::{card, planned, reference_rig, rig, workload};
use crate::support::{
    command::piebald,
    header::{Experts, Header, LARGE, LARGE_MIXTURE},
    scratch,
};

const RIG: &str = "crates/cuda-sim/rigs/5060ti-3060.toml";

/// Mixtral 8x7B.
const WIDE_EXPERTS: Header = Header {
    layers: 32,
    width: 4096,
    feed_forward: 14336,
    heads: 32,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 32000,
    dtype: DType::Q5_K,
    experts: Some(Experts { count: 8, chosen: 2 }),
    ..LARGE
};

/// The names of the tensors that are in main memory, whole or in part.
fn in_main_memory(plan: &Plan) -> Vec<&str> {
    let cards = plan.models[0].options.devices.len();
    let specs = plan.models[0].placement.tensors().iter().filter(|spec| match &spec.buffer {
        Some(BufferType::Split(split)) => split.slices().iter().any(|slice| slice.device.0 >= cards),
        other => *other == Some(BufferType::Host),
    });
    specs.map(|spec| spec.name.as_str()).collect()
}

#[test]
fn a_mixture_that_does_not_fit_keeps_its_types_and_moves_only_experts() {
    let (model, rig) = (workload(LARGE_MIXTURE, 32768), reference_rig());
    let plan = planned(&model, &rig, |_| {});
    assert!(plan.devices.iter().all(|device| device.types == [DType::Q6_K]), "{plan}");
    let (options, moved) = (&plan.models[0].options, in_main_memory(&plan));
    assert!(options.host_layers == 0 && (1..=8).contains(&options.host_experts), "{plan}");
    assert!(!moved.is_empty() && moved.iter().all(|name| name.ends_with("_exps.weight")), "{moved:?}");

    // With one layer's more or fewer, the speed or the types would have to give.
    for count in [options.host_experts - 1, options.host_experts + 1] {
        let other = planned(&model, &rig, |pins| pins.host_experts = Some(count));
        let is_slower = other.prediction.decode_tps < plan.prediction.decode_tps;
        assert!(is_slower || other.weight_error > plan.weight_error, "{other}");
    }
    assert_eq!(in_main_memory(&planned(&model, &rig, |pins| pins.host_experts = Some(0))), [""; 0]);
}

#[test]
fn a_token_is_charged_for_its_chosen_experts_alone() {
    let plan = planned(&workload(LARGE_MIXTURE, 512), &rig(&[card(40_000, 400.0)]), |_| {});
    let [device] = &plan.devices[..] else { panic!("{plan}") };
    let bytes = |values: u64| values * 210 / 256;
    let (experts, embeddings) = (bytes(40 * 256 * 3 * 2048 * 512), bytes(2048 * 248_320));
    // The card pads rows of 512 from 420 bytes to 432.
    let experts = experts + 40 * 256 * 2048 * 12;
    let expected = device.weight_bytes - embeddings - experts + experts * 8 / 256;
    assert!(device.read_bytes.abs_diff(expected) < 1000, "{} against {expected}", device.read_bytes);
    let of_roofline = plan.prediction.decode_tps / plan.prediction.roofline_tps;
    assert!((0.7..1.0).contains(&of_roofline), "{plan}");
}

#[test]
fn the_cpu_shares_every_layer_where_that_is_faster_than_whole_layers() {
    let rig = reference_rig();
    for (header, is_shared) in [(WIDE_EXPERTS, true), (LARGE_MIXTURE, false)] {
        let model = workload(header, 4096);
        let plan = planned(&model, &rig, |pins| pins.mode = Some(SplitMode::Tensor));
        assert_eq!(plan.models[0].options.expert_host.is_some(), is_shared, "{plan}");
        let other = planned(&model, &rig, |pins| {
            (pins.mode, pins.spreads_experts) = (Some(SplitMode::Tensor), Some(!is_shared));
        });
        assert!(other.prediction.decode_tps < plan.prediction.decode_tps, "{plan}\n{other}");
    }
}

#[test]
fn whole_layers_go_only_when_all_experts_have_and_no_type_fits() {
    let model = workload(LARGE_MIXTURE, 512);
    let plan = planned(&model, &rig(&[card(1500, 400.0)]), |pins| pins.allowed_types.clear());
    let options = &plan.models[0].options;
    assert!(options.host_layers > 0 && options.host_layers + options.host_experts == 40, "{plan}");
}

#[test]
fn a_drafter_moves_more_experts_only_if_that_gains_or_it_is_asked_for() {
    let folder = scratch();
    let path = folder.path().join("header.gguf");
    Header { mtp: true, ..LARGE_MIXTURE }.write(&path);
    let [plain, auto, asked] = ["none", "auto", "draft-mtp"].map(|kind| {
        let line = format!("plan --json -sm tensor -c 32768 --spec-type {kind} --rig {RIG}");
        piebald(&line).model(&path).succeeds().json()
    });
    let moved = |plan: &Value| plan["models"][0]["n_cpu_moe"].as_u64().unwrap();
    let speed = |plan: &Value| plan["predicted_speculative_tps"].as_f64().or(plan["predicted_tps"].as_f64());
    assert!(moved(&asked) > moved(&plain) && asked["speculation"]["type"] == "draft-mtp", "{asked}");
    assert!(speed(&auto) >= speed(&plain), "{auto}\n{plain}");
}

#[test]
fn the_command_pins_the_experts_as_llama_cpp_does() {
    let folder = scratch();
    let plan = |header: Header, flags: &str| {
        let path = folder.path().join("header.gguf");
        Header { layers: 8, ..header }.write(&path);
        piebald(&format!("plan --json -sm tensor --rig {RIG} {flags}")).model(path).succeeds()
    };
    for (flags, layers, mode) in [
        ("", 0, "layers"),
        ("-ncmoe 3 --cpu-moe-mode layers", 3, "layers"),
        ("--n-cpu-moe 3 --cpu-moe-mode shared", 3, "shared"),
        ("-cmoe", 8, "layers"),
        ("--n-cpu-moe 999", 8, "layers"),
    ] {
        let json = plan(LARGE_MIXTURE, flags).json();
        assert_eq!(
            [&json["models"][0]["n_cpu_moe"], &json["models"][0]["cpu_moe_mode"]],
            [&layers.into(), &mode.into()] as [&Value; 2]
        );
        let on_cpu = json["devices"][2]["weight_bytes"].as_f64().unwrap_or(0.0);
        assert!(
            (on_cpu / (3.0 * 256.0 * 2048.0 * 420.0) - f64::from(layers)).abs() < 0.01,
            "{flags}: {json}"
        );
    }
    assert!(plan(LARGE, "--n-cpu-moe 3").stderr.contains("there are no experts to keep in main memory"));
    piebald("plan --n-cpu-moe -1").refuses(&["--n-cpu-moe", "-1"]);
}
