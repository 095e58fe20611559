//! Plans with a drafter: their memory, their speed, and what happens when it doesn't fit.

use std::{fs, path::PathBuf};

use piebald::DType;
use serde_json::Value;

use crate::support::command::{TWO_CARDS, piebald, simulated};
use crate::support::header::{Header, LARGE};
use crate::support::mtp::{OFTEN_RIGHT, with_mtp};
use crate::support::{scratch, tiny::Tiny};

const REFERENCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/cuda-sim/rigs/5060ti-3060.toml");
const QWEN: Header = Header { architecture: "qwen35", mtp: true, ..LARGE };

fn number(object: &Value, path: &str) -> f64 {
    object.pointer(path).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {path} in {object:#}"))
}

fn total(plan: &Value, key: &str) -> f64 {
    (0..2).map(|device| number(plan, &format!("/devices/{device}/{key}"))).sum()
}

fn written(header: Header, folder: &tempfile::TempDir) -> PathBuf {
    let path = folder.path().join(format!("{}.gguf", header.layers));
    header.write(&path);
    path
}

fn plan(model: &PathBuf, flags: &str) -> Value {
    piebald("plan --json -c 32768").words(flags).option("--rig", REFERENCE).model(model).succeeds().json()
}

#[test]
fn the_reference_rig_is_predicted_to_reach_70_tokens_a_second() {
    let folder = scratch();
    let model = written(QWEN, &folder);
    let [plain, drafting] = ["--spec-type none", ""].map(|flags| plan(&model, flags));
    assert_eq!(
        (&drafting["speculation"]["type"], &drafting["speculation"]["drafts"]),
        (&"draft-mtp".into(), &3.into())
    );
    assert!(number(&drafting, "/speculation/round_cost") <= 1.25, "{drafting:#}");
    assert!(number(&drafting, "/predicted_speculative_tps") >= 70.0, "{drafting:#}");
    assert!(plain["predicted_speculative_tps"].is_null());
    for key in ["/predicted_tps", "/models/0/tensor_split/0"] {
        assert!((number(&drafting, key) / number(&plain, key) - 1.0).abs() < 1e-6, "{key}");
    }

    // The block's matrices in q5_k and a head in q2_k; its cache, and three more states of 48 delta nets.
    let weights = 424_673_280.0 * 5.5 / 8.0 + 5120.0 * 248_320.0 * 2.625 / 8.0;
    let state = 32768.0 * 4096.0 + 3.0 * 48.0 * 4.0 * (48.0 * 128.0 * 128.0 + 3.0 * 10240.0);
    for (key, added) in [("weight_bytes", weights), ("state_bytes", state)] {
        let ratio = (total(&drafting, key) - total(&plain, key)) / added;
        assert!((1.0..1.001).contains(&ratio), "{key}: {ratio}");
    }
    let never = plan(&model, "--acceptance 0");
    assert!(
        never["speculation"]["drafts"] == 0 && number(&never, "/speculation/round_cost") < 1.01,
        "{never:#}"
    );
}

#[test]
fn the_checking_pass_is_charged_for_its_arithmetic() {
    let folder = scratch();
    let (model, rig) = (written(QWEN, &folder), folder.path().join("rig.toml"));
    let cost = |multiprocessors: &str| {
        fs::write(&rig, fs::read_to_string(REFERENCE).unwrap().replace("= 28", multiprocessors)).unwrap();
        let line = piebald("plan --json --spec-draft-n-max 3 --split-mode tensor").option("--rig", &rig);
        number(&line.model(&model).succeeds().json(), "/speculation/round_cost")
    };
    let (usual, weak) = (cost("= 28"), cost("= 7"));
    assert!(usual < 1.25 && weak > 2.0, "{usual} {weak}");
}

#[test]
fn what_does_not_fit_is_left_out_by_name_and_nothing_is_converted_for_it() {
    let folder = scratch();
    let model = written(Header { layers: 8, ..QWEN }, &folder);
    let free = |flags| {
        let plan = plan(&model, &format!("--devices cuda:1 {flags}"));
        (number(&plan, "/devices/0/memory_bytes") - number(&plan, "/devices/0/total_bytes")) as u64 >> 20
    };
    let [whole, ngrams, plain] = ["", "--spec-type ngram", "--spec-type none"].map(free);
    for (reserve, kind, warning) in [
        (whole, "draft-mtp".into(), None),
        (whole + 1, "draft-mtp".into(), Some("no room for a coarse head")),
        (ngrams, "ngram".into(), Some("no room for the MTP block")),
        (plain, Value::Null, Some("nor for the states")),
    ] {
        let plan = plan(&model, &format!("--devices cuda:1 --reserve {reserve}"));
        let own = &plan["models"][0];
        assert!(
            plan["speculation"]["type"] == kind && own["reason"] == "declared" && own["cpu_layers"] == 0,
            "{plan:#}"
        );
        let warnings = plan["warnings"].to_string();
        assert!(warning.map_or(warnings == "[]", |warning| warnings.contains(warning)), "{warnings}");
    }
}

#[test]
fn a_narrowed_model_gives_up_under_a_bit_for_its_drafter_and_no_layer_to_the_cpu() {
    let folder = scratch();
    for (dtype, flags) in
        [(DType::Q8_0, ""), (DType::Q5_K, "--devices cuda:1"), (DType::Q5_K, "--target-tps 40")]
    {
        let model = written(Header { dtype, ..QWEN }, &folder);
        let [plain, drafting] = ["--spec-type none", ""].map(|own| plan(&model, &format!("{flags} {own}")));
        assert_eq!(plain["models"][0]["cpu_layers"], drafting["models"][0]["cpu_layers"], "{flags}");
        let warnings = drafting["warnings"].to_string();
        let lost = number(&plain, "/models/0/bits") - number(&drafting, "/models/0/bits");
        assert!(
            lost < 1.0 && (lost > 0.05) == warnings.contains("where --spec-type none gives"),
            "{flags}: {warnings}"
        );
        assert!(
            dtype != DType::Q8_0 || (lost > 0.05 && drafting["speculation"]["type"] == "draft-mtp"),
            "{warnings}"
        );
        let is_alike = plain["models"][0]["tensor_split"] == drafting["models"][0]["tensor_split"];
        assert!(is_alike || warnings.contains("to make room for speculation"), "{flags}: {warnings}");
        assert_eq!(
            drafting["speculation"]["type"] != "draft-mtp",
            warnings.contains("no room for the MTP block")
        );
        assert!(lost > 0.05 || drafting["warnings"][0] == plain["warnings"][0], "{flags}: {warnings}");
    }
}

#[test]
fn a_draft_model_is_planned_in_its_targets_group() {
    let folder = scratch();
    let model = written(Header { mtp: false, ..QWEN }, &folder);
    let draft = written(Header { layers: 12, width: 1024, feed_forward: 3584, heads: 8, ..LARGE }, &folder);
    let (alone, pair) =
        (plan(&model, "--spec-type ngram"), plan(&model, &format!("-md {}", draft.display())));
    assert!(
        pair["speculation"]["type"] == "draft" && pair["models"][1]["model"] == "the draft model",
        "{pair:#}"
    );
    assert!(
        pair["models"][1]["tensor_split"] == alone["models"][0]["tensor_split"] || pair["mode"] != "tensor"
    );
    assert_eq!(total(&pair, "state_bytes") - total(&alone, "state_bytes"), 12.0 * 32768.0 * 4096.0);
    assert!(number(&pair, "/speculation/round_cost") > number(&alone, "/speculation/round_cost"));
    piebald("plan --spec-type ngram").model(&model).model(&draft).refuses(&["one -m", "-md"]);
}

#[test]
fn rounds_take_the_memory_and_time_that_are_predicted() {
    let folder = scratch();
    let tiny = Tiny { dtype: DType::Q4_K, ..Tiny::new("qwen35") };
    let model = with_mtp(&tiny, OFTEN_RIGHT).write(folder.path().join("model.gguf"));
    let flags =
        "--json -c 32 -b 4 --spec-draft-n-max 3 --spec-type draft-mtp --split-mode tensor --tensor-split 1,1";
    let plan = piebald("plan").words(flags).option("--rig", REFERENCE).model(&model).succeeds().json();

    let run = |limit: usize| {
        let line = simulated(TWO_CARDS, &format!("run --raw -p ab --ignore-eos -n {limit} {flags}"));
        line.model(&model).succeeds()
    };
    // A limit shortens the last rounds, unless the very last accepts all three drafts.
    let is_whole = |run: &Value| number(run, "/drafted") == 3.0 * number(run, "/passes");
    let mut whole_runs = (5..28).map(run).filter(|run| is_whole(&run.json()));
    let (short, long) = (whole_runs.next().unwrap(), whole_runs.next().unwrap());
    let rounds = number(&long.json(), "/passes") - number(&short.json(), "/passes");
    let seconds =
        (number(&long.stats, "/modelled_seconds") - number(&short.stats, "/modelled_seconds")) / rounds;
    let ratio = seconds * number(&plan, "/predicted_tps") / number(&plan, "/speculation/round_cost");
    assert!((0.95..=1.05).contains(&ratio), "{ratio}");
    for device in 0..2 {
        let planned = number(&plan, &format!("/devices/{device}/total_bytes"));
        assert!(
            (1.0..=1.03).contains(&(planned / number(&long.stats, &format!("/devices/{device}/peak_bytes"))))
        );
    }
}
