//! How long planning takes, from opening the header of a model to the printed plan. The models are the 27B `qwen35` and
//! the 35B `qwen35moe`, each with an MTP block, and Llama 3's 70B and 405B.
//!
//! The headers stay in `target/tmp`, so that `piebald plan` can be tried on them.

#[path = "../tests/suite/support/header.rs"]
mod header;

use std::{path::Path, time::Instant};

use header::{Header, LARGE, LARGE_MIXTURE};
use piebald::{
    DType, Result,
    engine::{EngineOptions, Setup},
    io::Access,
    model::{Cache, Model, Output},
    plan::{PlanOptions, Rig},
};

const REFERENCE: &str = include_str!("../crates/cuda-sim/rigs/5060ti-3060.toml");
const THREE_CARDS: &str = include_str!("../crates/cuda-sim/rigs/2080ti-3090-4070.toml");

/// Cards that all differ, the smallest with `mib` of memory.
fn unequal_cards(count: usize, mib: usize) -> String {
    let card = |at: usize| {
        let (memory, bandwidth, multiprocessors) =
            (mib + mib * at / 10, 300 + 37 * (at * 3 % count), 28 + 4 * at);
        format!(
            "[[device]]\nname = \"card\"\ncompute_capability = \"8.6\"\nmemory_mib = {memory}\n\
             bandwidth_gbs = {bandwidth}.0\nmultiprocessors = {multiprocessors}\n"
        )
    };
    let cards: String = (0..count).map(card).collect();
    format!("link_gbs = 8.0\nlink_latency_us = 15.0\nlaunch_latency_us = 5.0\n{cards}")
}

fn main() -> Result<()> {
    let dense = |dtype| ("27b", Header { architecture: "qwen35", dtype, ..LARGE });
    let llama = Header { kv_heads: 8, head_size: 128, vocabulary: 128_256, dtype: DType::Q8_0, ..LARGE };
    let large = ("70b", Header { layers: 80, width: 8192, feed_forward: 28_672, heads: 64, ..llama });
    let huge = ("405b", Header { layers: 126, width: 16_384, feed_forward: 53_248, heads: 128, ..llama });
    let rigs =
        [(8, 16_000), (8, 6000), (16, 24_000), (16, 11_000)].map(|(count, mib)| unequal_cards(count, mib));
    let cases = [
        ("fits as it is", dense(DType::Q5_K), REFERENCE, "auto", None),
        ("must be narrowed", dense(DType::Q8_0), REFERENCE, "auto", None),
        ("must reach 40 tokens/s", dense(DType::Q5_K), REFERENCE, "auto", Some(40.0)),
        ("can't reach 100 tokens/s", dense(DType::Q8_0), REFERENCE, "auto", Some(100.0)),
        ("must be offloaded", dense(DType::Q5_K), REFERENCE, "cuda:1", None),
        ("must be narrowed on three cards", dense(DType::F16), THREE_CARDS, "auto", None),
        ("must move experts", ("35b", LARGE_MIXTURE), REFERENCE, "auto", None),
        ("70B fits 8 cards", large, &rigs[0], "auto", None),
        ("70B is narrowed for 8 cards", large, &rigs[1], "auto", None),
        ("405B fits 16 cards", huge, &rigs[2], "auto", None),
        ("405B is narrowed for 16 cards", huge, &rigs[3], "auto", None),
    ];
    println!("{:<32} {:>8} {:>20}", "the model", "seconds", "with alternatives");
    for (case, (name, header), rig, devices, target_tps) in cases {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}.gguf", header.dtype));
        Header { mtp: header.architecture != "llama", ..header }.write(&path);
        let time = |alternatives| -> Result<f64> {
            let start = Instant::now();
            let model = Model::open(&path, Access::HeadersOnly)?;
            let (options, mut pins) = (EngineOptions::new(Cache::new(4096)), PlanOptions::default());
            (pins.target_tps, pins.alternatives) = (target_tps, alternatives);
            let rig = Rig::parse(rig, devices)?;
            let setup = Setup::plan(case, &model, None, &options, Output::LastLogits, (&rig, &pins))?;
            std::hint::black_box(setup.plan.to_string());
            Ok(start.elapsed().as_secs_f64())
        };
        let best = |alternatives| {
            (0..3).try_fold(f64::INFINITY, |least, _| time(alternatives).map(|time| time.min(least)))
        };
        println!("{case:<32} {:>8.2} {:>20.2}", best(false)?, best(true)?);
    }
    Ok(())
}
