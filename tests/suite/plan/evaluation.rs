//! `piebald eval`, and the figures behind it.

use std::fs;

use piebald::model::Evaluation;

use super::{importance::write_text, *};
use crate::support::{command::piebald, logits::Logits, tiny::Tiny};

#[test]
fn the_figures_match_a_case_worked_by_hand() {
    let rows =
        |probabilities: [f32; 4], shift: f32| probabilities.map(|probability| probability.ln() + shift);
    let (own, base) = (rows([0.25, 0.75, 0.8, 0.2], 90.0), rows([0.6, 0.4, 1.0, 0.0], -3.0));
    let mut evaluation = Evaluation::default();
    evaluation.add(&own, &base, &[1, 0]).unwrap();

    let divergences = [0.6 * (0.6f64 / 0.25).ln() + 0.4 * (0.4f64 / 0.75).ln(), (1.0f64 / 0.8).ln()];
    for (found, expected) in [
        (evaluation.kl().value, divergences[0].midpoint(divergences[1])),
        (evaluation.kl().error, (divergences[0] - divergences[1]).abs() / 2.0),
        (evaluation.kl_quantile(0.5), divergences[0].midpoint(divergences[1])),
        (evaluation.kl_quantile(0.99), 0.99 * divergences[0] + 0.01 * divergences[1]),
        (evaluation.perplexity().value, (0.75f64 * 0.8).powf(-0.5)),
        (evaluation.base_perplexity().value, 0.4f64.powf(-0.5)),
        (evaluation.top1_agreement().value, 0.5),
        (evaluation.top1_agreement().error, 0.5),
    ] {
        assert!((found - expected).abs() < 1e-4, "{found} should be {expected}");
    }
    assert!(
        evaluation.add(&own, &base, &[1, 2]).is_err() && evaluation.add(&own, &base[1..], &[1, 0]).is_err()
    );
    assert_eq!((evaluation.tokens(), evaluation.tokens_behind_half_the_kl()), (2, 1));
    assert!(Evaluation::default().kl_quantile(0.5).is_nan());
}

#[test]
fn a_token_that_swamps_the_mean_is_pointed_out_and_can_be_skipped() {
    let (folder, tiny) = (scratch(), Tiny { layers: 1, ..Tiny::new("llama") });
    let (model, text) = (tiny.write(&folder), folder.path().join("text.txt"));
    write_text(&text, 2, 240);
    fs::write(&text, format!("7{}", fs::read_to_string(&text).unwrap())).unwrap();
    let tokenizer = Model::open(&model, Access::Map).unwrap().tokenizer().unwrap();
    let tokens = tokenizer.encode(&fs::read_to_string(&text).unwrap()).unwrap();
    let eval =
        |flags: &str| piebald("eval --json --quant q4_k").words(flags).model(&model).option("-f", &text);
    let even = eval("").succeeds();
    assert!(!even.stderr.contains("median"), "{}", even.stderr);

    let rest = |line| Logits(piebald(line).model(&model).logits(&tokens[..tokens.len() - 1]).0.split_off(32));
    let (expected, skipping) =
        (rest("logits --quant q4_k").mean_kl(&rest("logits")), eval("--skip 32").succeeds().json());
    let [mean, median, p99] = ["kl", "kl_median", "kl_p99"].map(|key| skipping[key].as_f64().unwrap());
    assert!(
        (mean / expected - 1.0).abs() < 1e-3 && 0.0 < median && median < p99,
        "{skipping} against {expected}"
    );
    assert_eq!(skipping["tokens"], tokens.len() - 33);
    eval("-c 8 --skip 7").refuses(&["--skip 7", "7 positions"]);

    // Beside such embeddings the layer adds next to nothing, so only the first token shows its conversion.
    let mut contents = tiny.build();
    let table = contents.tensors.iter_mut().find(|tensor| tensor.name == "token_embd.weight").unwrap();
    let others =
        table.values.chunks_mut(tiny.width).enumerate().filter(|&(row, _)| row != tokens[0] as usize);
    others.flat_map(|(_, values)| values).for_each(|value| *value *= 1000.0);
    contents.write(model.clone());
    let warning = eval("").succeeds().stderr;
    assert!(warning.contains("comes from 1 of the") && warning.contains("--skip 32"), "{warning}");
    assert!(!eval("--skip 1").succeeds().stderr.contains("median"));
}

#[test]
fn eval_scores_a_conversion_against_the_unconverted_model_and_can_be_a_gate() {
    let folder = scratch();
    let (model, text) = (Tiny::new("llama").write(&folder), folder.path().join("text.txt"));
    write_text(&text, 2, 60);
    let eval = |flags: &str| piebald("eval").words(flags).model(&model).option("-f", &text);
    let figure = |report: &serde_json::Value, key: &str| report[key].as_f64().unwrap();

    let same = eval("--json --max-kl 0").succeeds().json();
    assert!(
        same["kl"] == 0.0 && same["top1_agreement"] == 1.0 && same["perplexity"] == same["base_perplexity"]
    );

    // The variable must not convert the base as well.
    let mixed =
        eval("--json --devices cpu,cpu").env("LLAMA_ARG_SPLIT_ROW_QUANT", "q3_k,q3_k").succeeds().json();
    assert!((figure(&mixed, "base_perplexity") / figure(&same, "perplexity") - 1.0).abs() < 1e-3, "{mixed}");
    let converted = eval("--json --quant q4_k").succeeds().json();
    assert!(figure(&mixed, "kl") > 2.0 * figure(&converted, "kl"), "{mixed} {converted}");
    let saved = figure(&same, "weight_bytes") - figure(&converted, "weight_bytes");
    assert_eq!(saved, (2 * 256 * (768 + 3 * 512)) as f64 * (16.0 - 4.5) / 8.0);

    let tokenizer = Model::open(&model, Access::Map).unwrap().tokenizer().unwrap();
    let tokens = tokenizer.encode(&fs::read_to_string(&text).unwrap()).unwrap();
    let logits = |line| piebald(line).model(&model).logits(&tokens[..tokens.len() - 1]);
    let expected = logits("logits --quant q4_k").mean_kl(&logits("logits"));
    assert!((figure(&converted, "kl") / expected - 1.0).abs() < 1e-3, "{converted} against {expected}");
    assert_eq!(converted["tokens"], tokens.len() - 1);

    assert!(eval(&format!("--quant q4_k --max-kl {}", 1.01 * expected)).succeeds().stdout.contains(" ± "));
    let gate = eval(&format!("--json --quant q4_k --max-kl {}", 0.99 * expected)).fails();
    assert!(gate.json() == converted && gate.stderr.contains("above --max-kl"), "{}", gate.stderr);
    assert_eq!(eval("--json -c 8 --chunks 3").succeeds().json()["tokens"], 3 * 7);

    eval("--max-kl -1").refuses(&["--max-kl", "from 0"]);
    eval("-c 1").refuses(&["at least 2"]);
    fs::write(&text, "").unwrap();
    eval("").refuses(&["text.txt", "too little text"]);
}
