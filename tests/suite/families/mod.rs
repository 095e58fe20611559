//! Gemma 3 and 4, Ministral 3 and gpt-oss agree with llama.cpp on random weights.

pub mod folders;
pub mod models;

use std::{fs, path::PathBuf};

use piebald::{
    DType,
    io::Access,
    model::{Cache, Model},
};
use tempfile::TempDir;

use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    llama_cpp,
    logits::Logits,
    modes::assert_agrees_in,
    scratch,
    tiny::{Contents, Tiny},
    vocabulary,
};
use models::{model, tiny};

const FAMILIES: [&str; 4] = ["gemma3", "mistral3", "gpt-oss", "gemma4"];

fn tokens(count: usize) -> Vec<u32> {
    tiny("llama").tokens(count)
}

fn written(contents: &Contents) -> (TempDir, PathBuf) {
    let folder = scratch();
    let path = contents.write(folder.path().join("model.gguf"));
    (folder, path)
}

/// The limit on the KL divergence. With experts it leaves room for a close call in a router to differ.
fn limit(model: &Contents) -> f64 {
    if model.tensors.iter().any(|tensor| tensor.name.contains("exps")) { 2e-3 } else { 1e-4 }
}

#[track_caller]
fn assert_agrees(label: &str, model: &Contents, ours: &Logits, theirs: &Logits) {
    let kl = ours.mean_kl(theirs);
    println!("{label}: KL {kl:.7}");
    assert!(kl < limit(model), "{label} has a KL divergence of {kl}");
}

fn on_cpu(contents: &Contents) -> Logits {
    let (_folder, path) = written(contents);
    piebald("logits --devices cpu").model(path).logits(&tokens(24))
}

/// Even the shortest of these passes the end of a window, and `mistral3`'s original context.
#[test]
fn each_family_agrees_with_llama_cpp_in_every_mode() {
    // The exact kernels round activations as llama.cpp does, and so choose the same experts.
    let modes = ["none", "layer", "row", "tensor"].map(|mode| format!("--exact-prefill --split-mode {mode}"));
    for architecture in FAMILIES {
        let (contents, tokens) = (model(architecture), tokens(110));
        let (_folder, path) = written(&contents);
        let theirs = llama_cpp::logits(&path, &tokens);
        assert_agrees_in(&modes.each_ref().map(String::as_str), &path, &tokens, &theirs, limit(&contents));
        // The fast ones take its mxfp4 experts. One token then chooses another, which alone gives a mean of 0.002.
        if architecture == "gpt-oss" {
            assert_agrees_in(&["--split-mode tensor"], &path, &tokens, &theirs, 0.03);
        }
    }
}

/// Gemma 4's experts and its dense block each have a norm of their own, which takes a third.
#[test]
fn tensor_mode_has_two_exchanges_a_layer_and_keeps_to_the_cards() {
    let mut without_experts = model("gemma4");
    models::remove(&mut without_experts, |name| {
        ["gate_inp", "exps", "norm_1", "norm_2"].iter().any(|part| name.contains(part))
    });
    // The others are for each table of embeddings, and for the likeliest token.
    for (contents, exchanges) in [
        (model("gemma3"), 2 * 2 + 2),
        (model("mistral3"), 2 * 2 + 2),
        (model("gpt-oss"), 2 * 2 + 2),
        (without_experts, 2 * 4 + 3),
        (model("gemma4"), 3 * 4 + 3),
    ] {
        let (_folder, path) = written(&contents);
        let graph = simulated(TWO_CARDS, "graph --split-mode tensor --tensor-split 1,1").model(path);
        let schedule = graph.succeeds().stdout;
        assert_eq!(schedule.matches("= exchange ").count(), 2 * exchanges, "{schedule}");
        assert_eq!(schedule.matches(" in 1 graphs), 0 peer copies").count(), 2, "{schedule}");
    }
}

#[test]
fn the_other_sizes_agree_with_llama_cpp() {
    let mut without_windows = model("gemma3");
    without_windows.metadata.retain(|key| !key.contains("sliding_window") && !key.contains("softcapping"));
    let mut with_spare_keys = model("gemma4");
    with_spare_keys.matrix("blk.2.attn_k", DType::F16, [64, 128], 1.0);
    for (label, contents) in [
        ("the usual interval", models::gemma3(&Tiny { layers: 7, tied: false, ..tiny("gemma3") }, None)),
        ("the 27B's scores", models::gemma3(&Tiny { layers: 62, feed_forward: 32, ..tiny("gemma3") }, None)),
        ("no windows", without_windows),
        ("a dense gemma4", models::gemma4(&tiny("gemma4"), false)),
        ("unread keys", with_spare_keys),
    ] {
        let (_folder, path) = written(&contents);
        assert_agrees(label, &contents, &on_cpu(&contents), &llama_cpp::logits(&path, &tokens(24)));
    }
}

#[test]
fn each_setting_changes_these_models_by_more_than_the_limit() {
    for (architecture, setting) in [
        ("gemma3", "attention.sliding_window"),
        ("gemma3", "rope.freq_base_swa"),
        ("gemma3", "rope.scaling.factor"),
        ("gemma3", "final_logit_softcapping"),
        ("mistral3", "attention.temperature_scale"),
        ("mistral3", "rope.scaling.yarn_beta_fast"),
        ("mistral3", "rope.scaling.yarn_beta_slow"),
        ("mistral3", "rope.scaling.yarn_log_multiplier"),
    ] {
        let mut contents = model(architecture);
        let with = on_cpu(&contents);
        contents.metadata.retain(|key| !key.ends_with(setting));
        let kl = on_cpu(&contents).mean_kl(&with);
        assert!(kl > 10.0 * limit(&contents), "without {setting}, the KL divergence is only {kl}");
    }
}

#[test]
fn gpt_oss_leaves_yarns_ramp_unrounded_unless_its_file_says_otherwise() {
    let mut contents = model("gpt-oss");
    let rounded = on_cpu(&contents);
    contents.set("rope.scaling.yarn_truncate", false);
    let unrounded = on_cpu(&contents);
    contents.metadata.retain(|key| !key.ends_with("yarn_truncate"));
    assert!(on_cpu(&contents) == unrounded && unrounded.mean_kl(&rounded) > 1e-4);
}

#[test]
fn a_saved_conversation_goes_on_where_the_template_closes_answers_as_it_does_sections() {
    let (mut contents, [start, end]) = (model("gpt-oss"), [259, 260]);
    let marks = ["<|start|>", "<|end|>"].map(|mark| (mark.to_owned(), vocabulary::CONTROL));
    vocabulary::byte_pairs(&mut contents.metadata, &[], &marks);
    let template = "{% for message in messages %}<|start|>{{ message.content }}<|end|>{% endfor %}<|start|>";
    contents.metadata.set("tokenizer.chat_template", template);
    let (_folder, path) = written(&contents);
    let run = |line, flag| piebald(line).model(&path).option(flag, path.with_extension("state")).succeeds();
    run("run -p a -n 9 --ignore-eos", "--save-state");
    let answer = run("run -p c -n 1 --json", "--load-state").json();
    let prompt = answer["prompt_tokens"].as_array().unwrap();
    assert_eq!(prompt[prompt.len() - 4..], [start, u32::from(b'c'), end, start]);
}

#[test]
fn the_last_row_alone_is_as_it_is_among_all() {
    let (_folder, path) = written(&model("gemma4"));
    let answer = piebald("run --raw -p abcdefghijklmnopqrstuvwxyz -n 12 --ignore-eos --json")
        .model(&path)
        .succeeds()
        .json();
    let [prompt, answer] = ["prompt_tokens", "tokens"]
        .map(|key| serde_json::from_value::<Vec<u32>>(answer[key].clone()).unwrap());
    let theirs = llama_cpp::logits(&path, &[&prompt[..], &answer[..]].concat());
    for (row, &token) in theirs.0[prompt.len() - 1..].iter().zip(&answer) {
        assert!(row.iter().all(|&logit| logit < row[token as usize] + 0.05), "{answer:?}");
    }
}

#[test]
fn a_window_in_some_layers_limits_neither_the_context_nor_its_default() {
    for architecture in ["gemma3", "gpt-oss", "gemma4"] {
        let (_folder, path) = written(&model(architecture));
        let model = Model::open(path, Access::HeadersOnly).unwrap();
        assert_eq!((model.config().default_context(), model.window()), (256, Some(models::WINDOW as usize)));
        Cache::new(1 << 20).check(model.config()).unwrap();
    }
}

#[test]
fn each_family_is_measured_quantised_and_scored() {
    for architecture in FAMILIES {
        let (_folder, path) = written(&model(architecture));
        let [text, importance, converted] =
            ["txt", "imatrix", "q4.gguf"].map(|kind| path.with_extension(kind));
        fs::write(&text, "The quick brown fox jumps over the lazy dog. ".repeat(2)).unwrap();
        piebald("imatrix").model(&path).option("-f", &text).option("-o", &importance).succeeds();
        let quantize = piebald("quantize --quant q5_k_m").option("--imatrix", &importance);
        quantize.model(&path).option("-o", &converted).succeeds();
        let ours = piebald("logits --devices cpu").model(&converted).logits(&tokens(48));
        let kl = ours.mean_kl(&llama_cpp::logits(&converted, &tokens(48)));
        assert!(kl < 0.01, "{architecture} has a KL divergence of {kl} from llama.cpp");
        let report = piebald("eval --json --quant q4_0").model(&path).option("-f", &text).succeeds().json();
        assert!((1e-4..0.5).contains(&report["kl"].as_f64().unwrap()), "{architecture}: {report}");
    }
}

#[test]
fn a_file_that_would_be_computed_wrongly_is_refused() {
    type Edit = fn(&mut Contents);
    let cases: &[(&str, Edit, &str)] = &[
        (
            "gemma3",
            |model| model.set("attention.sliding_window_pattern", vec![true]),
            "1 entries for 2 layers",
        ),
        ("gemma3", |model| model.set("feed_forward_length", vec![128i32, 256]), "blk.0.ffn_gate.weight"),
        ("gemma4", |model| model.set("attention.causal", false), "attention.causal"),
        ("mistral3", |model| model.set("rope.scaling.yarn_attn_factor", 2f32), "yarn_attn_factor"),
        ("gpt-oss", |model| model.set("rope.freq_base_swa", 7f32), "freq_base_swa"),
        ("gpt-oss", |model| models::remove(model, |name| name.contains("sinks")), "attn_sinks"),
        ("gemma4", |model| model.set("attention.shared_kv_layers", 3u32), "none for layer 1"),
        ("gemma4", |model| model.set("attention.head_count_kv", vec![4i32, 0, 4, 2]), "head_count_kv has 0"),
        ("gemma4", |model| model.set("attention.value_length_swa", 16u32), "values of 16"),
        ("gemma4", |model| models::remove(model, |name| name.contains("rope_freqs")), "rope_freqs"),
    ];
    for (architecture, edit, phrase) in cases {
        let mut contents = model(architecture);
        edit(&mut contents);
        let (_folder, path) = written(&contents);
        piebald("logits --tokens 1").model(path).refuses(&[phrase]);
    }
}
