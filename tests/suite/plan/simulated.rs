//! Plans against what then happens on simulated cards.

use std::fs;

use piebald::DType;

use super::*;
use crate::support::{
    Random,
    command::{TWO_CARDS, piebald, simulated},
    tiny::Tiny,
};

const CONTEXT: usize = 8;
const BATCH: usize = 2;

/// A model, a rig's text, and the flags that pin something.
fn random_case(seed: u64) -> (Tiny, String, String) {
    let mut random = Random::new(seed);
    let mut tiny = Tiny::new(["llama", "gpt2", "qwen35"][random.below(3)]);
    (tiny.layers, tiny.feed_forward, tiny.seed) = (2 + random.below(3), 256 * (2 + random.below(4)), seed);
    // The planner is left to itself on the tight rigs. On the others it would always take one card.
    let (pins, is_tight) = match seed % 6 {
        0 => ("--split-mode tensor", false),
        1 => ("--split-mode row", false),
        2 => ("--split-mode layer --no-graphs", false),
        3 => ("--cache-type q8_0", false),
        _ => ("", true),
    };
    tiny.dtype = if is_tight { DType::F32 } else { [DType::F16, DType::Q8_0, DType::Q4_K][random.below(3)] };
    let cards = (0..2 + random.below(2)).map(|_| Card {
        free_mib: if is_tight { 10 + random.below(4) } else { 20 + random.below(20) } as u64,
        bandwidth_gbs: 20.0 + random.below(500) as f64,
        capability: ["7.5", "8.6", "8.9", "12.0"][random.below(4)],
    });
    let cards: Vec<_> = cards.collect();
    let links = [4 + random.below(20), 5 + random.below(20), 3 + random.below(5)].map(|figure| figure as f64);
    let text = rig_text(&cards, links).replace("false", ["false", "true"][random.below(2)]);
    (tiny, text, format!("-c {CONTEXT} -b {BATCH} {pins}"))
}

#[test]
fn accepted_plans_run_to_full_context_in_the_memory_and_time_that_they_predict() {
    for seed in 0..seeds(6) {
        let (folder, (tiny, rig, flags)) = (scratch(), random_case(seed));
        let (model, rig_file) = (tiny.write(&folder), folder.path().join("rig.toml"));
        fs::write(&rig_file, &rig).unwrap();
        let plan =
            piebald("plan --json").words(&flags).option("--rig", &rig_file).model(&model).succeeds().json();

        // These runs know nothing of the file: they probe the cards, and plan for themselves. Both must load alike.
        let run = |tokens: usize| {
            let line = format!("bench -p {BATCH} -n {tokens} -r 1 --no-cache {flags}");
            simulated(&rig_file, &line).env("PIEBALD_CACHE_DIR", folder.path()).model(&model).succeeds().stats
        };
        let (short, full) = (run(2), run(CONTEXT - BATCH));
        let case = format!("seed {seed}, {flags}, {tiny:?}\n{rig}\n{plan:#}\n{full}");
        assert_eq!(plan["models"][0]["cpu_layers"], 0, "{case}");

        let devices = plan["devices"].as_array().unwrap().iter().zip(full["devices"].as_array().unwrap());
        let ratios: Vec<_> = devices
            .map(|(planned, used)| number(&planned["total_bytes"]) / number(&used["peak_bytes"]))
            .collect();
        let seconds = number(&full["modelled_seconds"]) - number(&short["modelled_seconds"]);
        let speed = number(&plan["predicted_tps"]) * seconds / (CONTEXT - BATCH - 2) as f64;
        println!(
            "seed {seed}: {} {}, memory {ratios:.3?}, speed {speed:.3}",
            plan["mode"], plan["models"][0]["types"]
        );
        assert!(ratios.iter().all(|ratio| (1.0..=1.03).contains(ratio)), "{ratios:?} for {case}");
        assert!((0.9..=1.1).contains(&speed), "{speed} for {case}");
    }
}

/// A token writes one row of each cache, however long that is, and reads only the rows in use.
#[test]
fn a_long_context_adds_only_the_reading_of_its_keys_and_values_to_the_prediction() {
    const LONG: usize = 32768;
    const GBS: f64 = 20.0;
    let folder = scratch();
    let rig_file = folder.path().join("rig.toml");
    fs::write(&rig_file, rig_text(&[card(200, GBS)], USUAL_LINKS)).unwrap();
    for (architecture, attention_layers) in [("llama", 2), ("qwen35", 1)] {
        let tiny = Tiny { dtype: DType::Q8_0, context: LONG, ..Tiny::new(architecture) };
        let (model, flags) = (tiny.write(&folder), format!("-c {LONG} -b {BATCH} --allow-types none"));
        let plan =
            piebald("plan --json").words(&flags).option("--rig", &rig_file).model(&model).succeeds().json();
        let [short, long] = [2, 3].map(|tokens| {
            let run = simulated(&rig_file, &format!("bench -p {BATCH} -n {tokens} -r 1 {flags}"));
            number(&run.env("PIEBALD_CACHE_DIR", folder.path()).model(&model).succeeds().stats["modelled_seconds"])
        });
        // The plan is for a context that is half full, and the run's is all but empty.
        let bytes = attention_layers * 2 * tiny.kv_heads * tiny.head_size * size_of::<u16>() * LONG / 2;
        let without_cache = 1.0 / number(&plan["predicted_tps"]) - bytes as f64 / (GBS * 1e9);
        let ratio = without_cache / (long - short);
        assert!((0.97..=1.03).contains(&ratio), "{ratio} for {architecture}\n{plan:#}");
    }
}

#[test]
fn layers_that_do_not_fit_run_on_the_cpu_with_a_warning() {
    let folder = scratch();
    let tiny = Tiny { layers: 4, dtype: DType::F32, ..Tiny::new("llama") };
    let (model, rig_file, tokens) = (tiny.write(&folder), folder.path().join("rig.toml"), tiny.tokens(3));
    fs::write(&rig_file, rig_text(&[card(13, 300.0)], USUAL_LINKS)).unwrap();
    let on_the_card = |line| simulated(&rig_file, line).words("--allow-types none").model(&model);
    let stderr = on_the_card("run -p a -n 2 -c 16 --raw").succeeds().stderr;
    assert!(stderr.contains("go to the CPU") && !stderr.contains("measuring"), "{stderr}");
    let expected = piebald("logits").model(&model).logits(&tokens);
    assert!(on_the_card("logits").logits(&tokens).largest_gap(&expected) < 0.05);
}

#[test]
fn the_probe_finds_the_rigs_figures_and_is_cached() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let on_two_cards = |line| simulated(TWO_CARDS, line).env("PIEBALD_CACHE_DIR", folder.path());
    let cache = folder.path().join("devices.toml");

    on_two_cards("run -p a -n 0 --devices cuda:1").model(&model).succeeds();
    on_two_cards("run -p a -n 0 --split-mode row --tensor-split 1,1").model(&model).succeeds();
    assert!(!cache.exists(), "neither plan depends on speeds");

    let report = on_two_cards("devices --probe --quick --json --devices cuda:0,cuda:1").succeeds().json();
    let link = report["links"]
        .as_array()
        .unwrap()
        .iter()
        .find(|link| link["from"] == "cuda:0" && link["to"] == "cuda:1");
    for (found, given) in [
        (&report["devices"][0]["bandwidth_gbs"], 427.0),
        (&report["devices"][1]["bandwidth_gbs"], 345.0),
        (&report["devices"][1]["launch_latency_us"], 5.0),
        (&link.unwrap()["gbs"], 8.0),
        (&link.unwrap()["latency_us"], 15.0),
        // The kernel, the latency, 32 KiB over the link, and 48 KiB of the slower card's memory.
        (&report["exchanges"][0]["kernel_us"], 1.0 + 5.0 + 4.1 + 0.14),
        // The host makes four calls.
        (&report["exchanges"][0]["copy_us"], 4.0 * 5.0),
    ] {
        assert!((number(found) / given - 1.0).abs() < 0.01, "{given} was measured as {found}");
    }

    // A plan goes by the cache, as it shows when that is changed.
    let measured = format!("{}", number(&report["devices"][0]["bandwidth_gbs"]));
    let text = fs::read_to_string(&cache).unwrap();
    let line = text.lines().find(|line| line.contains(&measured[..measured.len().min(8)])).unwrap();
    fs::write(&cache, text.replace(line, "bandwidth_gbs = 100.0")).unwrap();
    let finished = on_two_cards("plan --json").model(&model).succeeds();
    let devices = &finished.json()["devices"];
    assert!(devices[0]["bandwidth_gbs"] == 100.0 && devices[0]["weight_bytes"] == 0, "{devices:#}");
    assert!(devices[1]["basis"] == "measured" && !finished.stderr.contains("measuring"));
    assert_eq!(finished.count("/devices/1/allocations"), 0);

    for damage in ["version = 9", "version = 1\n[devices.x]\nbandwidth_gbs = nan", "\0"] {
        fs::write(&cache, damage).unwrap();
        let stderr =
            on_two_cards("run -p a -n 0 --devices cuda:1 --target-tps 1").model(&model).succeeds().stderr;
        assert!(stderr.contains("ignoring the cached") && stderr.contains("measuring"), "{stderr}");
        assert!(fs::read_to_string(&cache).unwrap().contains("RTX 3060"));
    }
}

#[test]
fn the_faster_way_to_exchange_is_found_from_a_rig_file_and_by_the_probe() {
    let folder = scratch();
    let (model, rig_file) = (Tiny::new("llama").write(&folder), folder.path().join("rig.toml"));
    for (latency_us, way) in [(2, "auto"), (60, "copy")] {
        fs::write(&rig_file, format!("exchange_latency_us = {latency_us}\n{REFERENCE}")).unwrap();
        let plan = |pins| {
            let line = piebald("plan --json --split-mode tensor -c 8").words(pins);
            line.option("--rig", &rig_file).model(&model).succeeds().json()
        };
        let [own, by_kernel, by_copies] = ["", "--exchange kernel", "--exchange copy"].map(plan);
        assert_eq!(own["exchange"], way);
        let fastest = number(&by_kernel["predicted_tps"]).max(number(&by_copies["predicted_tps"]));
        assert_eq!(number(&own["predicted_tps"]), fastest);

        let cache = scratch();
        let run = simulated(&rig_file, "run --raw -p a -n 1 --split-mode tensor").model(&model);
        let copies = run.env("PIEBALD_CACHE_DIR", cache.path()).succeeds().count("/peer_copies");
        assert_eq!(copies > 0, way == "copy");
    }
}
