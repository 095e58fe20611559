//! Rehearses `tools/gpu-check` on the simulator.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use crate::support::scratch;

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools");

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into_owned()
}

fn in_tree() -> Command {
    let mut command = Command::new(format!("{TOOLS}/gpu-check"));
    command.args(["--piebald", env!("CARGO_BIN_EXE_piebald")]);
    command
}

/// Runs a command line on a simulated card, and gives whether it succeeded, with its report.
fn rehearse(line: &Command, folder: &Path, environment: &[(&str, &str)]) -> (bool, String) {
    let output = Command::new(format!("{TOOLS}/sim"))
        .args(["h100".as_ref(), line.get_program()])
        .args(line.get_args())
        .args(["--report".as_ref(), folder.join("report.md").as_os_str()])
        .env_remove("CUDA_VISIBLE_DEVICES")
        .envs(environment.iter().copied())
        .output()
        .unwrap();
    let report = fs::read_to_string(folder.join("report.md")).unwrap_or_else(|_| panic!("{}", text(&output)));
    (output.status.success(), report)
}

#[track_caller]
fn assert_holds(report: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(report.contains(phrase), "no {phrase:?} in:\n{report}"));
}

#[test]
fn a_bundle_runs_every_stage_and_gives_no_simulated_time() {
    let folder = scratch();
    let bundle = folder.path().join("a bundle");
    let packed = in_tree().args(["--sanitizer", "none", "--pack"]).arg(&bundle).output().unwrap();
    assert!(packed.status.success(), "{}", text(&packed));

    let mut line = Command::new(bundle.join("gpu-check"));
    let (succeeded, report) = rehearse(line.args(["--sanitizer", "none"]), folder.path(), &[]);
    assert!(succeeded, "{report}");
    assert_holds(
        &report,
        &["simulated GPUs", "| compute-sanitizer | not run |", "cuda:0,cuda:0", "Planned, MiB"],
    );
    for stage in [
        "ops",
        "splits",
        "exchange",
        "model",
        "qwen35",
        "experts",
        "passes",
        "copy",
        "kernels",
        "prefill",
        "decoding",
        "attention",
        "tokens",
    ] {
        assert_holds(&report, &[&format!("| {stage} | passed |")]);
    }
    let has_figure =
        |unit: &str| report.match_indices(unit).any(|(at, _)| report[..at].ends_with(char::is_numeric));
    assert!(![" GB/s", " TFLOP/s", " µs", " tokens/s", "%"].into_iter().any(has_figure), "{report}");
}

/// A stand-in for compute-sanitizer, in which each tool meets another fate.
const SANITIZER: &str = r#"
case "$*" in
*canary*) echo "========= Invalid __global__ write of size 4 bytes"; echo "========= ERROR SUMMARY: 1 error" ;;
*memcheck*) echo '{"passed": 5, "failed": 0, "unsupported": 0}'; echo "========= ERROR SUMMARY: 0 errors" ;;
*racecheck*) echo '{"passed": 5, "failed": 0, "unsupported": 0}'
    echo "========= RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)" ;;
*initcheck*) exec sleep 600 ;;
*synccheck*) echo '{"passed": 5, "failed": 0, "unsupported": 0}' ;;
esac
"#;

#[test]
fn a_hang_loses_only_its_stage_and_a_silent_sanitizer_is_no_pass() {
    let folder = scratch();
    let script = |name: &str, body: &str| {
        let path = folder.path().join(name);
        let write = r#"printf '#!/bin/sh\n%s' "$1" >"$0" && chmod +x "$0""#;
        assert!(Command::new("sh").args(["-c", write]).arg(&path).arg(body).status().unwrap().success());
        path
    };
    let mut line = in_tree();
    line.args(["--only", "compute-sanitizer,kernels", "--seconds", "30", "--sanitizer"])
        .arg(script("four", SANITIZER));
    let (succeeded, report) = rehearse(&line, folder.path(), &[]);
    assert!(!succeeded);
    assert_holds(&report, &["| memcheck | passed |", "| racecheck | failed |", "2 hazards"]);
    assert_holds(&report, &["| initcheck | timed out |", "| synccheck | failed |", "| kernels | passed |"]);

    let blind = script("blind", "echo '========= ERROR SUMMARY: 0 errors'");
    let (_, report) = rehearse(
        in_tree().args(["--only", "compute-sanitizer", "--sanitizer"]).arg(blind),
        folder.path(),
        &[],
    );
    assert_holds(&report, &["| compute-sanitizer | not run |", "missed a planted fault"]);
}

#[test]
fn a_lost_card_fails_the_report_and_no_card_is_an_error() {
    let folder = scratch();
    let fault = [("CUDA_SIM_FAULTS", "lose_device=0,lose_after_kernels=5")];
    let (succeeded, report) = rehearse(in_tree().args(["--only", "ops"]), folder.path(), &fault);
    assert!(!succeeded);
    assert_holds(&report, &["| ops | failed |", " on cuda:0"]);

    let output = in_tree().env("CUDA_VISIBLE_DEVICES", "").current_dir(folder.path()).output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output).contains("no GPU"), "{}", text(&output));
}
