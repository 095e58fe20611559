//! `imatrix --measure`: what each matrix costs, against converting that matrix alone.

use std::{fs, path::Path, process::Command, sync::Arc};

use piebald::{
    Context, DType, PlaceOptions, SplitMode,
    io::Importance,
    model::{Evaluation, Session},
};

use super::{importance::write_text, *};
use crate::families;
use crate::support::{
    command::{Piebald, TWO_CARDS, piebald, simulated},
    llama_cpp,
    tiny::Tiny,
};

const SAMPLE: usize = 64;

/// Measures on the first `tokens` of a text, and gives the file's contents with what was printed.
fn measure(command: Piebald, model: &Path, tokens: usize) -> (Importance, String) {
    let (text, output) = (model.with_extension("txt"), model.with_extension("imatrix"));
    write_text(&text, 1, 4 * SAMPLE);
    let command = command.words(&format!("--measure -c {tokens} --chunks 1")).model(model);
    let stderr = command.option("-f", text).option("-o", &output).succeeds().stderr;
    (Importance::open(output).unwrap(), stderr)
}

fn cost(importance: &Importance, name: &str, dtype: DType) -> f64 {
    let found = importance.costs(name).iter().find(|cost| cost.0 == dtype);
    found.unwrap_or_else(|| panic!("{name} has no cost in {dtype}")).1.into()
}

/// The divergence on that chunk of really loading the model with one matrix in another type.
fn divergence(path: &Path, importance: &Importance, name: &str, dtype: DType) -> f64 {
    let (model, context) = (Model::open(path, Access::Map).unwrap(), Context::open("cpu").unwrap());
    let text = fs::read_to_string(path.with_extension("txt")).unwrap();
    let tokens = &model.tokenizer().unwrap().encode(&text).unwrap()[..SAMPLE];
    let [base, own] = [vec![], vec![dtype]].map(|types| {
        let (mut pins, mut options) =
            (PlaceOptions::new(SplitMode::None, context.devices()), SessionOptions::new(Cache::new(SAMPLE)));
        pins.matrix_types = Arc::new([(name.to_owned(), types)].into());
        options.importance = Some(Arc::new(importance.clone()));
        let placement = model.place(options.cache, &pins).unwrap();
        let mut session =
            Session::load(&model, &context, placement.tensors(), options, &mut |_, _| ()).unwrap();
        session.all_logits(tokens).unwrap().split_off(SAMPLE / 8 * model.config().vocabulary)
    });
    let mut evaluation = Evaluation::default();
    evaluation.add(&own, &base, &tokens[SAMPLE / 8..]).unwrap();
    evaluation.kl().value
}

#[test]
fn a_cost_is_the_divergence_of_converting_that_matrix_alone() {
    let folder = scratch();
    let llama = |dtype| Tiny { dtype, ..Tiny::new("llama") }.build();
    // The type that is tried is held closely. Other types, and matrices that are tried together, are inferred.
    let (tried, inferred) = (1.1, 1.5);
    let cases = [
        (llama(DType::F16), "0.ffn_down", DType::Q4_K, tried),
        (llama(DType::F16), "1.attn_output", DType::Q3_K, inferred),
        (llama(DType::F16), "0.attn_v", DType::Q4_K, inferred),
        (llama(DType::F16), "1.attn_q", DType::Q4_K, inferred),
        (llama(DType::Q8_0), "0.ffn_down", DType::Q3_K, tried),
        (Tiny::new("gpt2").build(), "1.attn_qkv", DType::Q4_K, tried),
        (Tiny::new("qwen35").build(), "0.ssm_out", DType::Q4_K, tried),
        (Tiny::mixture("qwen3moe").build(), "1.ffn_down_exps", DType::IQ4_NL, tried),
        // Its last layers read the caches of earlier ones.
        (families::models::model("gemma4"), "3.ffn_down", DType::IQ4_NL, tried),
    ];
    for (contents, module, dtype, most) in cases {
        let (path, name) = (contents.write(folder.path().join("model.gguf")), format!("blk.{module}.weight"));
        let importance = measure(piebald("imatrix --devices cpu"), &path, SAMPLE).0;
        assert!(importance.iter().all(|(name, _)| cost(&importance, name, DType::Q4_0) > 0.0), "{name}");
        let ratio = cost(&importance, &name, dtype) / divergence(&path, &importance, &name, dtype);
        assert!((1.0 / most..most).contains(&ratio), "{name} in {dtype}: {ratio}");
    }
}

#[test]
fn costs_are_the_same_on_any_device_and_llama_cpp_passes_over_them() {
    let folder = scratch();
    let model = Tiny { feed_forward: 256, ..Tiny::new("llama") }.write(&folder);
    let (alone, stderr) = measure(piebald("imatrix --devices cpu"), &model, 8);
    assert!(stderr.contains("costs: 100%") && stderr.contains("partly chance"), "{stderr}");
    let line = "imatrix --split-mode tensor --tensor-split 1,1";
    for command in [piebald("imatrix --devices cpu,cpu -sm row"), simulated(TWO_CARDS, line)] {
        let split = measure(command, &model, 8).0;
        for (name, _) in alone.iter() {
            let ratio = cost(&split, name, DType::Q5_K) / cost(&alone, name, DType::Q5_K);
            assert!((0.7..1.4).contains(&ratio), "{name}: {ratio}");
        }
    }

    let mut bare = alone.clone();
    alone.iter().for_each(|(name, _)| bare.set_costs(name, Vec::new()).unwrap());
    let (importance, output) = (model.with_extension("imatrix"), folder.path().join("out.gguf"));
    let [with, without] = [alone, bare].map(|contents| {
        contents.save(&importance).unwrap();
        let mut command = Command::new(llama_cpp::prefix().join("bin/llama-quantize"));
        let finished =
            command.arg("--imatrix").args([&importance, &model, &output]).args(["Q4_K_M", "1"]).output();
        assert!(finished.unwrap().status.success());
        fs::read(&output).unwrap()
    });
    assert!(with == without);
}

#[test]
fn measured_costs_beat_one_type_where_matrices_differ() {
    let folder = scratch();
    let (tiny, output) = (Tiny::new("llama"), folder.path().join("mixed.gguf"));
    let mut contents = tiny.build();
    // Then the first feed-forward block hardly matters.
    let down = contents.tensors.iter_mut().find(|tensor| tensor.name == "blk.0.ffn_down.weight").unwrap();
    down.values.iter_mut().for_each(|value| *value *= 0.02);
    let (model, tokens) = (contents.write(folder.path().join("model.gguf")), tiny.tokens(48));
    measure(piebald("imatrix --devices cpu"), &model, SAMPLE);
    let with_costs =
        |line: &str| piebald(line).model(&model).option("--imatrix", model.with_extension("imatrix"));
    let base = piebald("logits --devices cpu").model(&model).logits(&tokens);
    let uniform = with_costs("logits --devices cpu --quant q5_k").logits(&tokens).mean_kl(&base);
    let mixed = with_costs("logits --devices cpu,cpu --bits 5.5").logits(&tokens).mean_kl(&base);
    assert!(mixed < 0.7 * uniform, "{mixed} against {uniform}");

    let plan = with_costs("plan --json --devices cpu,cpu --bits 5.5").succeeds().json();
    let mix = &plan["models"][0]["mix"];
    assert!(mix["measured"] == true && mix["uniform_type"] == "q5_k", "{mix}");
    for (key, measured) in [("cost", mixed), ("uniform_cost", uniform)] {
        assert!((0.5..2.0).contains(&(number(&mix[key]) / measured)), "{mix}: {key} is {measured}");
    }

    with_costs("quantize --bits 5.5").option("-o", &output).succeeds();
    let written = piebald("logits --devices cpu").model(&output).logits(&tokens);
    assert_eq!(written, with_costs("logits --devices cpu --bits 5.5").logits(&tokens));
    assert!(llama_cpp::logits(&output, &tokens).mean_kl(&base) < 0.7 * uniform);

    let other = Tiny { feed_forward: 768, ..Tiny::new("qwen2") }.write(&folder);
    let importance = model.with_extension("imatrix");
    for command in [piebald("plan --bits 5"), piebald("quantize --bits 5").option("-o", &output)] {
        command.model(&other).option("--imatrix", &importance).refuses(&["ffn_down", "another model"]);
    }
    let text = model.with_extension("txt");
    piebald("imatrix --measure --bits 5")
        .model(&model)
        .option("-f", text)
        .option("-o", output)
        .refuses(&["--measure", "as it is"]);
}
