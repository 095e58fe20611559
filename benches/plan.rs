//! How long planning takes, from opening the header of a model with an MTP block to the printed plan. The models
//! are the 27B `qwen35` and the 35B `qwen35moe`.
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

fn main() -> Result<()> {
    let dense = |dtype| ("27b", Header { architecture: "qwen35", dtype, ..LARGE });
    let cases = [
        ("fits as it is", dense(DType::Q5_K), REFERENCE, "auto", None),
        ("must be narrowed", dense(DType::Q8_0), REFERENCE, "auto", None),
        ("must reach 40 tokens/s", dense(DType::Q5_K), REFERENCE, "auto", Some(40.0)),
        ("can't reach 100 tokens/s", dense(DType::Q8_0), REFERENCE, "auto", Some(100.0)),
        ("must be offloaded", dense(DType::Q5_K), REFERENCE, "cuda:1", None),
        ("must be narrowed on three cards", dense(DType::F16), THREE_CARDS, "auto", None),
        ("must move experts", ("35b", LARGE_MIXTURE), REFERENCE, "auto", None),
    ];
    println!("{:<32} {:>8} {:>20}", "the model", "seconds", "with alternatives");
    for (case, (name, header), rig, devices, target_tps) in cases {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}.gguf", header.dtype));
        Header { mtp: true, ..header }.write(&path);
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
