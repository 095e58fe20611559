//! A delta net's states under what a server does to them, on both releases.

use super::driver::{Drive, RELEASES};
use crate::support::{Random, command::TWO_CARDS, logits::Logits, scratch, tiny::Tiny};

const SEQUENCES: usize = 4;
const SETTINGS: &str = "sequences=4 rollback=3 context=1024";

/// Batches of any of the sequences, drafts that are taken back, copies, and saves that are restored.
fn random_script(seed: u64, rounds: usize) -> String {
    let mut random = Random::new(seed);
    let mut script = String::from("d 2 0 18 1 4 ");
    for _ in 0..rounds {
        let (first, tokens) = (random.below(SEQUENCES), 1 + random.below(4));
        let batch: Vec<_> = (first..).take(1 + random.below(3)).map(|at| at % SEQUENCES).collect();
        script += &format!("d {} ", batch.len());
        batch.iter().for_each(|sequence| script += &format!("{sequence} {tokens} "));
        let other = (first + 1 + random.below(SEQUENCES - 1)) % SEQUENCES;
        match random.below(6) {
            0 => script += &format!("c {first} {other} "),
            1 => script += &format!("s {first} {other} "),
            2 => script += &format!("r {first} -1 "),
            // As after a round of speculation, the sequence goes on at once.
            _ if tokens > 1 => {
                script += &format!("r {first} {} d 1 {first} 4 ", 1 + random.below(tokens - 1))
            }
            _ => {}
        }
    }
    script
}

#[test]
fn random_edits_give_llama_cpps_logits() {
    let folder = scratch();
    let tiny = Tiny { layers: 4, width: 64, feed_forward: 256, ..Tiny::new("qwen35") };
    let model = &tiny.write(&folder);
    for (seed, release) in (1..).zip(RELEASES) {
        let drive = Drive { release, model, settings: SETTINGS, script: &random_script(seed, 30) };
        let base = drive.alone().logits().0;
        // One wrong state would hardly show in a mean.
        let check = |(logits, _): (Logits, _)| assert!(logits.largest_gap(&base) < 0.05, "{drive:?}");
        ["layer", "row", "tensor"].into_iter().for_each(|mode| check(drive.on_cpus(mode).logits()));
        check(drive.on_rig(TWO_CARDS, "tensor").logits());
    }
}

#[test]
fn snapshots_leave_a_deep_model_in_three_graphs_and_cost_no_kernel() {
    let folder = scratch();
    let tiny = Tiny {
        layers: 64,
        width: 32,
        feed_forward: 32,
        head_size: 32,
        delta_head_size: 16,
        ..Tiny::new("qwen35")
    };
    let (deep, shallow) =
        (&tiny.build().write(folder.path().join("deep.gguf")), &Tiny::new("qwen35").write(&folder));
    for release in RELEASES {
        let drive = Drive { release, model: deep, settings: "rollback=3", script: "d 1 0 4 r 0 2 d 1 0 4" };
        let ran = drive.agrees(drive.on_cpus("layer"), &drive.alone().logits().0, 1e-3);
        assert_eq!(ran.graph_splits(), 3.0, "{release:?}");

        let [plain, drafting] = ["", "rollback=3"].map(|settings| {
            let drive = Drive { release, model: shallow, settings, script: "d 1 0 4 d 1 0 4" };
            drive.on_rig(TWO_CARDS, "tensor").succeeds()
        });
        assert_eq!(drafting.count("/devices/0/kernels"), plain.count("/devices/0/kernels"), "{release:?}");
        assert_eq!(drafting.kernels(0, |name| name == "delta_net"), 2);
    }
}
