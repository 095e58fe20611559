//! Cards that are full.

use super::driver::{Drive, Release};
use super::{Llama, SLICE_TYPES, changed_rig};
use crate::support::{command::TWO_CARDS, scratch, tiny::Tiny};

/// The simulator gives 128 MiB of each card to its context.
fn cards_of(mib: usize, folder: &tempfile::TempDir) -> std::path::PathBuf {
    changed_rig(folder, &[("15712", &mib.to_string()), ("11798", &mib.to_string())])
}

#[test]
fn each_allocation_may_fail() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let complete = |faults: &str| {
        let llama = Llama::on_rig(TWO_CARDS, "completion", &model).words("-sm row -ts 1,1");
        llama.env("CUDA_SIM_FAULTS", faults).completing("x", 1)
    };
    let good = complete("").succeeds();
    let counters = ["/devices/0/allocations", "/devices/1/allocations", "/pinned_allocations"];
    let allocations: u64 = counters.into_iter().map(|counter| good.count(counter)).sum();
    let (mut on_loading, mut on_running) = (0, 0);
    for failing in 1..=allocations {
        let ran = complete(&format!("fail_allocation={failing}")).run();
        if ran.status.success() {
            assert_eq!(ran.stdout, good.stdout);
            on_running += usize::from(ran.log.contains("runs unfused"));
            continue;
        }
        assert_eq!(ran.status.code(), Some(1), "allocation {failing}: {}\n{}", ran.status, ran.log);
        ran.says("out of memory on cuda:");
        on_loading += usize::from(ran.log.contains("unable to allocate"));
    }
    assert!(on_loading > 0 && on_running > 0, "{on_loading} and {on_running} of {allocations}");
}

#[test]
fn a_compute_buffer_that_does_not_fit_stops_the_start() {
    let folder = scratch();
    let model = Tiny { context: 4096, ..Tiny::new("llama") }.write(&folder);
    let llama = Llama::on_rig(cards_of(150, &folder), "completion", &model).env(SLICE_TYPES, "q6_k,q4_k");
    let ran = llama.completing("x", 1).words("-c 4096 -ub 4096 -b 4096").run();
    assert_eq!(ran.status.code(), Some(1), "{}", ran.log);
    ran.says("piebald: error: out of memory on cuda:0");
    ran.says("failed to allocate compute");
}

#[test]
fn weights_need_fit_only_once_they_are_converted() {
    let folder = scratch();
    let model = Tiny { layers: 1, feed_forward: 8192, dtype: piebald::DType::F32, ..Tiny::new("llama") }
        .write(&folder);
    let complete = || {
        let llama = Llama::on_rig(cards_of(150, &folder), "completion", &model);
        llama.words("-b 8").completing("x", 1)
    };
    complete().run().says("out of memory on cuda:0");
    complete().env(SLICE_TYPES, "q4_0,q4_0").succeeds();
}

/// With more and more memory, a prompt goes from being refused to running in ggml's buffer to running as usual.
#[test]
fn a_graph_runs_where_ggml_has_reserved_room_if_no_scratch_fits() {
    let folder = scratch();
    let model = &Tiny { layers: 1, width: 32, feed_forward: 8192, ..Tiny::new("llama") }.write(&folder);
    let drive = Drive { release: Release::Current, model, settings: "batch=192", script: "d 1 0 192" };
    let base = drive.alone().logits().0;
    let mut stages = Vec::new();
    for mib in (148..200).step_by(2) {
        let llama = || drive.on_rig(cards_of(mib, &folder), "layer");
        let ran = llama().run();
        assert!(
            ran.status.success()
                || ran.status.code() == Some(1) && ran.log.contains("out of memory on cuda:"),
            "{}",
            ran.log
        );
        stages.push(match (ran.status.success(), ran.log.contains("runs unfused")) {
            (false, false) => "not loaded",
            (false, true) => "no room to run",
            (true, true) => "unfused",
            (true, false) => break,
        });
        if stages.last() == Some(&"unfused") {
            drive.agrees(llama(), &base, 1e-4);
            break;
        }
    }
    stages.dedup();
    assert_eq!(stages, ["not loaded", "no room to run", "unfused"]);
}
