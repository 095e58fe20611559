//! Mixtures of experts agree with llama.cpp, wherever their experts are.

mod folders;
mod importance;
mod merged;

use std::path::{Path, PathBuf};

use piebald::DType;
use tempfile::TempDir;

use crate::support::{
    command::piebald,
    llama_cpp,
    logits::Logits,
    mixture::MIXTURES,
    modes::assert_agrees_in,
    scratch,
    tiny::{Contents, Tiny},
};

const MODES: [&str; 6] = [
    "--split-mode none",
    "--split-mode layer",
    "--split-mode row",
    "--split-mode tensor",
    "--split-mode tensor --n-cpu-moe 1 --cpu-moe-mode layers",
    "--split-mode tensor --n-cpu-moe 1 --cpu-moe-mode shared",
];
/// The limit on the KL divergence for unconverted weights. It leaves room for a close call in a router to differ.
const KL: f64 = 2e-3;

fn tokens(count: usize) -> Vec<u32> {
    Tiny::mixture("llama").tokens(count)
}

fn written(folder: &TempDir, name: &str, contents: &Contents) -> PathBuf {
    contents.write(folder.path().join(format!("{name}.gguf")))
}

fn on_cpu(model: &Path) -> Logits {
    piebald("logits --devices cpu").model(model).logits(&tokens(24))
}

/// `expected` is for 101 tokens.
fn assert_in_modes(model: &Path, expected: &Logits, modes: &[&str]) {
    assert_agrees_in(modes, model, &tokens(101), expected, KL);
}

#[test]
fn each_family_agrees_with_llama_cpp_in_every_mode() {
    let folder = scratch();
    for architecture in MIXTURES {
        let model = Tiny::mixture(architecture).write(&folder);
        assert_in_modes(&model, &llama_cpp::logits(&model, &tokens(101)), &MODES);
    }
}

/// llama.cpp ignores a `llama`'s window.
#[test]
fn mixtral_agrees_with_ref_past_the_end_of_its_window() {
    let (folder, mut contents) = (scratch(), Tiny::mixture("llama").build());
    let without = on_cpu(&written(&folder, "without", &contents));
    contents.set("attention.sliding_window", 4u32);
    let model = written(&folder, "with", &contents);
    assert!(on_cpu(&model).mean_kl(&without) > 10.0 * KL);
    assert_in_modes(
        &model,
        &piebald("logits --devices ref").model(&model).logits(&tokens(101)),
        &MODES[3..4],
    );
}

/// Every token likes expert 5 best, and all the others equally, unless one is to be its `second`.
fn lopsided(architecture: &'static str, second: Option<usize>) -> Contents {
    let tiny = Tiny::mixture(architecture);
    let mut contents = tiny.build();
    contents.tensor("token_embd.weight").values.iter_mut().step_by(tiny.width).for_each(|first| *first = 1.5);
    for layer in 0..tiny.layers {
        let router = &mut contents.tensor(&format!("blk.{layer}.ffn_gate_inp.weight")).values;
        router.fill(0.0);
        router[5 * tiny.width] = 0.05;
        second.into_iter().for_each(|second| router[second * tiny.width] = 1e-4);
    }
    contents
}

#[test]
fn all_tokens_may_choose_one_expert_and_the_first_of_equals_wins() {
    let folder = scratch();
    for architecture in ["granitemoe", "qwen3moe"] {
        let [first, last] = [0, 7].map(|second| {
            llama_cpp::logits(
                &written(&folder, "untied", &lopsided(architecture, Some(second))),
                &tokens(101),
            )
        });
        assert!(last.mean_kl(&first) > 5.0 * KL, "{}", last.mean_kl(&first));
        assert_in_modes(
            &written(&folder, "tied", &lopsided(architecture, None)),
            &first,
            &[MODES[0], MODES[5]],
        );
    }
}

#[test]
fn llama_cpp_reads_what_quantize_writes_and_eval_scores_it() {
    let folder = scratch();
    let (converted, text) = (folder.path().join("converted.gguf"), folder.path().join("text"));
    std::fs::write(&text, "The quick brown fox jumps over the lazy dog.").unwrap();
    for architecture in MIXTURES {
        let model = Tiny { width: 256, ..Tiny::mixture(architecture) }.write(&folder);
        piebald("quantize --quant q5_k_m").model(&model).option("-o", &converted).succeeds();
        let kl = on_cpu(&converted).mean_kl(&llama_cpp::logits(&converted, &tokens(24)));
        assert!(kl < 0.03, "{architecture} has a KL divergence of {kl} from llama.cpp");
        let report = piebald("eval --json --quant q4_0").model(&model).option("-f", &text).succeeds().json();
        assert!((1e-4..0.5).contains(&report["kl"].as_f64().unwrap()), "{architecture}: {report}");
    }
}

#[test]
fn a_file_that_would_be_computed_wrongly_is_refused() {
    type Edit = fn(&mut Contents);
    let cases: &[(&str, Edit, &str)] = &[
        ("llama", |model| model.set("expert_used_count", 9u32), "9 of 8 experts"),
        ("llama", |model| model.set("expert_count", 4u32), "blk.0.ffn_gate_inp.weight"),
        ("qwen3moe", |model| model.set("expert_group_count", 2u32), "expert_group_count"),
        ("qwen3moe", |model| model.add("blk.0.exp_probs_b.bias", DType::F32, &[8], 0.0, 1.0), "exp_probs_b"),
        (
            "qwen35moe",
            |model| model.tensors.retain(|one| !one.name.contains("inp_shexp")),
            "ffn_gate_inp_shexp",
        ),
        ("granitemoe", |model| model.set("rope.scaling.finetuned", false), "finetuned"),
        ("granitemoe", |model| model.metadata.retain(|key| !key.ends_with("logit_scale")), "logit_scale"),
    ];
    let folder = scratch();
    for (architecture, edit, phrase) in cases {
        let mut contents = Tiny::mixture(architecture).build();
        edit(&mut contents);
        piebald("logits --tokens 1").model(written(&folder, "model", &contents)).refuses(&[phrase]);
    }
}

#[test]
fn keys_that_llama_cpp_ignores_in_these_families_are_ignored() {
    let (folder, mut contents) = (scratch(), Tiny::mixture("qwen3moe").build());
    contents.set("expert_weights_scale", 2.5f32);
    contents.set("expert_weights_norm", false);
    contents.set("expert_gating_func", 2u32);
    let model = written(&folder, "model", &contents);
    assert!(on_cpu(&model).mean_kl(&llama_cpp::logits(&model, &tokens(24))) < KL);
}
