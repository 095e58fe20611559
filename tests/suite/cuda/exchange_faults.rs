//! Cards, routes and kernels that go wrong in an exchange end in a fallback or an error, never in a wrong token.

use std::{fs, path::PathBuf, process::Command};

use piebald::model::{Cache, Model, Session, SessionOptions};
use piebald::{Context, Error, PlaceOptions, SplitMode, io::Access};
use tempfile::TempDir;

use super::exchange::{DRAWS, smallest, tokens};
use crate::support::{
    command::{PEERS, THREE_CARDS, TWO_CARDS, simulated},
    on_rig::OnRig,
    scratch,
    tiny::Tiny,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// More kernels than the test of the route runs on a card, and fewer than the four tokens take.
const MIDWAY: usize = 30;

#[test]
fn a_route_that_loses_writes_is_given_up_with_a_warning() {
    let folder = scratch();
    let model = smallest("llama").write(&folder);
    for (rig, fault, warnings, instead) in [
        (TWO_CARDS, "drop_mapped_writes=true", 1, "so they use copies"),
        (PEERS, "drop_peer_stores=true", 1, "so they use host memory"),
        // The parts arrive, but the host would never hear of a failure.
        (PEERS, "drop_mapped_writes=true", 2, "so they use copies"),
    ] {
        let finished = simulated(rig, DRAWS).env("CUDA_SIM_FAULTS", fault).model(&model).succeeds();
        let stderr = &finished.stderr;
        assert!(stderr.matches("can't exchange").count() == warnings && stderr.contains(instead), "{stderr}");
        assert_eq!(finished.json()["tokens"].to_string(), tokens(simulated(rig, DRAWS), &model));
    }
}

#[test]
fn a_probe_that_found_no_route_is_not_kept_silent() {
    let (folder, line) = (scratch(), DRAWS.replace(" --tensor-split 3,2", ""));
    let model = smallest("llama").write(&folder);
    let run = || simulated(TWO_CARDS, &line).env("PIEBALD_CACHE_DIR", folder.path()).model(&model);
    for fault in ["drop_mapped_writes=true", ""] {
        let stderr = run().env("CUDA_SIM_FAULTS", fault).succeeds().stderr;
        assert!(stderr.contains("the probe found that the cards' kernels can't exchange"), "{stderr}");
    }
    assert_eq!(run().words("--exchange kernel").succeeds().count("/peer_copies"), 0);
}

#[test]
fn a_card_may_be_seconds_late() {
    let folder = scratch();
    let model = smallest("llama").write(&folder);
    let expected = tokens(simulated(TWO_CARDS, DRAWS), &model);
    for card in [0, 1] {
        let fault = format!("stall_device={card},stall_after_kernels={MIDWAY},stall_seconds=15.0");
        assert_eq!(tokens(simulated(TWO_CARDS, DRAWS).env("CUDA_SIM_FAULTS", fault), &model), expected);
    }
}

#[test]
fn a_card_that_is_lost_or_stuck_is_named_in_an_error() {
    let folder = scratch();
    let model = smallest("llama").write(&folder);
    for (rig, shares, card) in [(TWO_CARDS, "3,2", 0), (TWO_CARDS, "3,2", 1), (THREE_CARDS, "1,1,1", 1)] {
        let run = |fault: String| {
            simulated(rig, &DRAWS.replace("3,2", shares)).env("CUDA_SIM_FAULTS", fault).model(&model)
        };
        let name = format!("error: cuda:{card}: ");
        run(format!("lose_device={card},lose_after_kernels={}", MIDWAY + 3)).refuses(&[&name]);
        run(format!("stall_device={card},stall_after_kernels={MIDWAY},stall_seconds=100.0")).refuses(&[
            &name,
            "didn't reach cuda:",
            "within 20 s",
        ]);
    }
    // After each kernel of a token.
    for kernels in MIDWAY..MIDWAY + 13 {
        let fault = format!("lose_device=1,lose_after_kernels={kernels}");
        simulated(TWO_CARDS, DRAWS).env("CUDA_SIM_FAULTS", fault).model(&model).refuses(&["error: cuda:1: "]);
    }
    let other = scratch();
    let two_layers = Tiny { layers: 2, ..smallest("llama") }.write(&other);
    // Without receipts, every card that has waited for the lost one fails just as that does.
    for flags in ["tensor --exchange copy", "row", "layer"] {
        for (card, kernels) in [(0, 9), (1, 4), (1, 9), (1, 14)] {
            let fault = format!("lose_device={card},lose_after_kernels={kernels}");
            let line = DRAWS.replace("tensor --", &format!("{flags} --"));
            let run = simulated(TWO_CARDS, &line).env("CUDA_SIM_FAULTS", fault).model(&two_layers);
            run.refuses(&[&format!("error: cuda:{card}: ")]);
        }
    }
    let fault = format!("drop_mapped_writes_after_kernels={}", 2 * MIDWAY);
    simulated(TWO_CARDS, DRAWS).env("CUDA_SIM_FAULTS", fault).model(&model).refuses(&["error: cuda:"]);
}

#[test]
fn a_session_goes_on_after_a_failed_exchange() {
    let body = OnRig::new(|architecture| {
        let (folder, context, cache) = (scratch(), Context::open("auto").unwrap(), Cache::new(16));
        let tiny = smallest(if architecture == "llama" { "llama" } else { "qwen35" });
        let model = Model::open(tiny.write(&folder), Access::Map).unwrap();
        let placement = model.place(cache, &PlaceOptions::new(SplitMode::Tensor, context.devices())).unwrap();
        let options = SessionOptions::new(cache);
        let mut session =
            Session::load(&model, &context, placement.tensors(), options, &mut |_, _| {}).unwrap();
        let mut next = |token| session.last_logits(&[token]).map(<[f32]>::to_vec);

        let (failed, error) = (0..9).find_map(|token| Some((token, next(token).err()?))).unwrap();
        assert!(
            failed > 0 && matches!(&error, Error::Device { device, .. } if device == "cuda:1"),
            "{error}"
        );
        let retried = next(failed).unwrap();
        session.clear().unwrap();
        let afresh: Vec<_> =
            (0..=failed).map(|token| session.last_logits(&[token]).unwrap().to_vec()).collect();
        assert!(afresh.last() == Some(&retried));
    });
    let fault = format!("stall_device=1,stall_after_kernels={MIDWAY},stall_seconds=100.0");
    for architecture in ["llama", "qwen35"] {
        body.run(TWO_CARDS, architecture, &[("CUDA_SIM_FAULTS", &fault)]).passed();
    }
}

/// The exchange's kernel as PTX, from a source that has `wrong` for `right`.
fn with_planted_fault(folder: &TempDir, right: &str, wrong: &str) -> PathBuf {
    let source = fs::read_to_string(format!("{ROOT}/kernels/exchange.cu")).unwrap();
    assert_eq!(source.matches(right).count(), 1, "{right}");
    let path = folder.path().join("exchange.cu");
    fs::write(&path, source.replace(right, wrong)).unwrap();
    let compile =
        r#". "$0/tools/env.sh" && nvcc -std=c++17 -ptx -arch=compute_75 -I "$0/kernels" "$1" -o "$1.ptx""#;
    assert!(Command::new("bash").args(["-c", compile, ROOT]).arg(&path).status().unwrap().success());
    path.with_extension("cu.ptx")
}

#[test]
fn each_planted_fault_is_caught() {
    let folder = scratch();
    let model = smallest("llama").write(&folder);
    let expected = tokens(simulated(TWO_CARDS, DRAWS), &model);
    // A run shows a fault by a finding, an error, a warning that the route is given up, or other tokens.
    let is_caught = |kernel: &PathBuf| {
        (0..20).any(|seed| {
            let mut run = simulated(TWO_CARDS, DRAWS).env("CUDA_SIM_SUBSTITUTE", kernel).model(&model);
            let output = run.command.env("CUDA_SIM_SEED", seed.to_string()).output().unwrap();
            !String::from_utf8_lossy(&output.stdout).contains(&expected)
                || String::from_utf8_lossy(&output.stderr).contains("can't exchange")
        })
    };
    let tags = "got.x >> 32 == number && got.y >> 32 == number";
    assert!(!is_caught(&with_planted_fault(&folder, tags, tags)));
    for (fault, right, wrong) in [
        ("no tag check", tags, "true"),
        ("one tag for 16 bytes", tags, "got.x >> 32 == number"),
        ("one mailbox", "number % 2", "0"),
        ("the number as an argument", "post.numbers[blockIdx.x] + 1", "p.is_last + 1"),
    ] {
        assert!(is_caught(&with_planted_fault(&folder, right, wrong)), "{fault}");
    }
}
