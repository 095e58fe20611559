//! A real mixture of experts. Its 2.7 GB keep these checks out of `tools/test`.

use std::{path::PathBuf, sync::LazyLock};

use piebald::{io::Access, model::Model};

use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    downloaded, llama_cpp,
};

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const QUESTION: &str = "What is the capital of France?";
const ANSWER: &str = "The capital of France is Paris";
/// Half of its 24 layers' experts are in main memory.
const SPLIT: &str = "--split-mode tensor --tensor-split 38,27 --slice-types q6_k,q4_k --n-cpu-moe 12";

/// The model as a GGUF file of this type.
fn quantized(dtype: &str) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("granite-{dtype}.gguf"));
    piebald(&format!("quantize --quant {dtype}")).model(downloaded(GRANITE)).option("-o", &path).succeeds();
    path
}

static FINE: LazyLock<PathBuf> = LazyLock::new(|| quantized("q8_0"));

#[test]
#[ignore = "a large model"]
fn granite_answers_on_the_cpu_and_on_two_cards_with_half_its_experts_in_main_memory() {
    let on_cpu = piebald("run").model(downloaded(GRANITE)).option("-p", QUESTION).succeeds();
    assert!(on_cpu.stdout.starts_with(ANSWER), "{}", on_cpu.stdout);
    for mode in ["layers", "shared"] {
        let line = format!("run -n 8 {SPLIT} --cpu-moe-mode {mode}");
        let split = simulated(TWO_CARDS, &line).model(&*FINE).option("-p", QUESTION).succeeds();
        println!("{}{}", split.stdout, split.stderr);
        assert!(split.stdout.starts_with(ANSWER));
        let line = |device| split.stderr.lines().find(|line| line.starts_with(device)).unwrap();
        assert!(
            line("cuda:0").contains("q6_k")
                && line("cuda:1").contains("q4_k")
                && line("cpu").contains("q8_0")
        );
    }
}

#[test]
#[ignore = "a large model"]
fn granite_agrees_with_llama_cpp_on_the_same_file() {
    for model in [&*FINE, &quantized("q4_k")] {
        let tokenizer = Model::open(model, Access::Map).unwrap().tokenizer().unwrap();
        let text = include_str!("../../../tools/quality/evaluation.txt");
        let tokens = &tokenizer.encode_raw(text).unwrap()[..256];
        let theirs = llama_cpp::logits(model, tokens);
        let split = simulated(TWO_CARDS, "logits --split-mode tensor --tensor-split 38,27 --n-cpu-moe 12");
        for (place, command) in [("the CPU", piebald("logits")), ("two cards", split)] {
            let kl = command.model(model).logits(tokens).mean_kl(&theirs);
            println!("{} on {place}: mean KL {kl:.4}", model.display());
            assert!(kl < 0.03);
        }
    }
}
