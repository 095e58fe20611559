//! `piebald plan`: what it prints, and how it takes mistakes.

use std::fs;

use super::*;
use crate::support::{
    command::{Piebald, piebald},
    header::LARGE,
};

/// Runs `test` with a way to plan a header on a rig that is given as text.
fn with_header(test: impl FnOnce(&dyn Fn(&str, &str) -> Piebald)) {
    let folder = scratch();
    let (model, rig_file) = (folder.path().join("header.gguf"), folder.path().join("rig.toml"));
    Header { layers: 8, vocabulary: 32_000, ..LARGE }.write(&model);
    test(&|rig, flags| {
        fs::write(&rig_file, rig).unwrap();
        piebald("plan").words(flags).model(&model).option("--rig", &rig_file)
    });
}

#[test]
fn a_plan_prints_as_a_table_and_as_json() {
    with_header(|plan| {
        let table = plan(REFERENCE, "").succeeds().stdout;
        for phrase in [
            "split mode: tensor",
            "RTX 3060",
            "q5_k, declared",
            "roofline",
            "predicted",
            "exchanges",
            "alternatives",
        ] {
            assert!(table.contains(phrase), "no {phrase:?} in\n{table}");
        }
        assert_eq!(
            table.lines().filter(|line| line.contains(" [###") && line.contains("r] ")).count(),
            2,
            "{table}"
        );

        let json = plan(REFERENCE, "--json --devices cuda:1,cuda:0 --reserve 100,200 --tensor-split 27,38")
            .succeeds()
            .json();
        let speed = |key: &str| json[key].as_f64().unwrap();
        assert!(
            speed("predicted_tps") < speed("roofline_tps")
                && speed("roofline_tps") < speed("predicted_prefill_tps")
        );
        let first = &json["devices"][0];
        assert!(
            first["id"] == "cuda:1" && first["types"][0] == "q5_k" && first["reserve_bytes"] == 100 * MIB,
            "{first}"
        );
        assert!(first["weight_bytes"].as_u64() < first["total_bytes"].as_u64());

        let no_go = plan(REFERENCE, "--json --target-tps 5000").fails();
        let best = format!("{:.1}", no_go.json()["predicted_tps"].as_f64().unwrap());
        assert!(no_go.stderr.contains("no-go") && no_go.stderr.contains(&best), "{}", no_go.stderr);
    });
}

#[test]
fn a_file_that_is_listed_twice_is_stored_once() {
    let folder = scratch();
    let model = folder.path().join("header.gguf");
    Header { layers: 2, vocabulary: 32_000, ..LARGE }.write(&model);
    // Through the link, which is where scripts look for the rigs.
    let rig_file = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/cuda-sim/rigs/h100.toml");
    let line = || piebald("plan --json").option("--rig", rig_file).model(&model);
    let [once, twice] =
        [line(), line().model(&model)].map(|command| command.succeeds().json()["devices"][0].clone());
    assert_eq!(once["weight_bytes"], twice["weight_bytes"]);
    assert_eq!(twice["state_bytes"], 2 * once["state_bytes"].as_u64().unwrap());
}

#[test]
fn mistakes_are_named() {
    with_header(|plan| {
        for (flags, phrases) in [
            ("--reserve -1", ["--reserve", "MiB"]),
            ("--reserve 1,2,3", ["--reserve", "2 devices"]),
            ("--reserve 99999", ["doesn't fit", "short"]),
            ("--target-tps nan", ["--target-tps", "above 0"]),
            ("--target-tps 0", ["--target-tps", "above 0"]),
            ("--allow-types q4", ["--allow-types", "q4_k"]),
            ("--devices cuda:2", ["cuda:2", "cuda:1"]),
            ("--tensor-split 0,0", ["shares", "above zero"]),
        ] {
            plan(REFERENCE, flags).refuses(&phrases);
        }
        for (from, to, phrase) in [
            ("427.0", "0.0", "bandwidth_gbs"),
            ("427.0", "nan", "bandwidth_gbs"),
            ("= 15.0", "= -1.0", "link_latency_us"),
            ("15712", "-5", "line"),
            ("\"8.6\"", "\"86\"", "compute_capability"),
            ("capability = ", "capability = \"6.1\" # ", "7.5"),
            ("multiprocessors = 28", "multiprocesors = 28", "multiprocesors"),
            ("multiprocessors = 28", "multiprocessors = 28\nint8_tops = 0.0", "int8_tops"),
            ("link_gbs", "link", "link_gbs"),
            ("[[device]]", "[[card]]", "[[device]]"),
        ] {
            plan(&REFERENCE.replace(from, to), "").refuses(&["rig.toml", phrase]);
        }
    });
}
