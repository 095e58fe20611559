//! The planner, importance and evaluation.

mod arithmetic;
mod choices;
mod command;
mod costs;
mod evaluation;
mod experts;
mod group;
mod importance;
mod mix;
mod search;
mod simulated;
mod trades;

use piebald::{
    io::Access,
    model::{Cache, Model, Output, SessionOptions},
    plan::{Plan, PlanOptions, Rig, Workload, plan},
};
use serde_json::Value;

use crate::support::{header::Header, scratch};

pub const REFERENCE: &str = include_str!("../../../crates/cuda-sim/rigs/5060ti-3060.toml");
const MIB: u64 = 1 << 20;

/// A card of a rig file.
#[derive(Clone, Copy, Debug)]
struct Card {
    /// The memory beyond its context's.
    free_mib: u64,
    bandwidth_gbs: f64,
    capability: &'static str,
}

const CONTEXT_MIB: u64 = 100;

fn card(free_mib: u64, bandwidth_gbs: f64) -> Card {
    Card { free_mib, bandwidth_gbs, capability: "8.6" }
}

/// A rig file, with the link's rate, the link's latency and the launch latency.
fn rig_text(cards: &[Card], [link_gbs, link_us, launch_us]: [f64; 3]) -> String {
    let mut text = format!(
        "peer_access = false\nlink_gbs = {link_gbs:?}\nlink_latency_us = {link_us:?}\nlaunch_latency_us = {launch_us:?}\n"
    );
    for Card { free_mib, bandwidth_gbs, capability } in cards {
        text += &format!(
            "[[device]]\nname = \"card of {bandwidth_gbs} GB/s\"\ncompute_capability = \"{capability}\"\n\
             memory_mib = {}\ncontext_mib = {CONTEXT_MIB}\nbandwidth_gbs = {bandwidth_gbs:?}\nmultiprocessors = 28\n",
            free_mib + CONTEXT_MIB
        );
    }
    text
}

const USUAL_LINKS: [f64; 3] = [8.0, 15.0, 5.0];

fn rig(cards: &[Card]) -> Rig {
    Rig::parse(&rig_text(cards, USUAL_LINKS), "auto").unwrap()
}

fn reference_rig() -> Rig {
    Rig::parse(REFERENCE, "auto").unwrap()
}

fn workload(header: Header, context: usize) -> Workload {
    let folder = scratch();
    let path = folder.path().join("header.gguf");
    header.write(&path);
    let model = Model::open(path, Access::HeadersOnly).unwrap();
    model.workload("the model", &SessionOptions::new(Cache::new(context)), Output::LastLogits).unwrap()
}

fn options(change: impl FnOnce(&mut PlanOptions)) -> PlanOptions {
    let mut options = PlanOptions::default();
    change(&mut options);
    options
}

/// Plans one model, and checks that no card is over its limit.
#[track_caller]
fn planned(workload: &Workload, rig: &Rig, change: impl FnOnce(&mut PlanOptions)) -> Plan {
    let plan = plan(std::slice::from_ref(workload), rig, &options(change)).unwrap();
    for card in plan.devices.iter().filter(|device| device.id != "cpu" && device.weight_bytes > 0) {
        assert!(card.total_bytes + card.reserve_bytes <= card.memory_bytes, "{plan}");
    }
    plan
}

/// The predicted time to read 512 tokens and write 256.
fn request_seconds(plan: &Plan) -> f64 {
    512.0 / plan.prediction.prefill_tps + 256.0 / plan.prediction.decode_tps
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// How many random cases to try. `PIEBALD_TEST_SEEDS` asks for more.
fn seeds(usual: u64) -> u64 {
    std::env::var("PIEBALD_TEST_SEEDS").map_or(usual, |count| usual.max(count.parse().unwrap()))
}
