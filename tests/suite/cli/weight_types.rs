//! Models in the types that have no quantiser: the i-quants, which run as they are, and those that loading converts.

use std::path::Path;

use piebald::{
    DType,
    io::{Access, TensorFile},
};
use serde_json::{Value, json};

use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    llama_cpp, scratch,
    tiny::Tiny,
};

const TENSOR_MODE: &str = "--split-mode tensor --tensor-split 1,1";

/// Both halves of every pair are whole blocks of 256.
fn tiny(dtype: DType) -> Tiny {
    Tiny { dtype, layers: 1, head_size: 128, ..Tiny::new("llama") }
}

/// Eleven tokens go through the prefill kernels, and the last through the decode ones.
#[track_caller]
fn assert_agrees_with_llama_cpp(model: &Path, what: &str) {
    let tokens = tiny(DType::F16).tokens(12);
    let theirs = llama_cpp::logits(model, &tokens);
    for command in [piebald("logits --devices cpu"), simulated(TWO_CARDS, "logits").words(TENSOR_MODE)] {
        let kl = command.words("-b 11").model(model).logits(&tokens).mean_kl(&theirs);
        println!("{what}: KL {kl:.6}");
        assert!(kl < 0.01, "{what} has a KL divergence of {kl} from llama.cpp");
    }
}

/// The plan's devices, and what it warned of.
fn plan(model: &Path, flags: &str) -> (Vec<Value>, String) {
    let finished = simulated(TWO_CARDS, "plan --json").words(flags).model(model).succeeds();
    (finished.json()["devices"].as_array().unwrap().clone(), finished.stderr + &finished.stdout)
}

#[test]
fn i_quants_run_as_they_are_and_agree_with_llama_cpp() {
    let folder = scratch();
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.has_quantizer()) {
        let model = tiny(dtype).write(&folder);
        assert_agrees_with_llama_cpp(&model, dtype.name());
        for device in plan(&model, TENSOR_MODE).0 {
            assert_eq!(device["types"], json!([dtype.name()]));
        }
    }
}

#[test]
fn a_cut_through_their_blocks_falls_back() {
    let folder = scratch();
    let tiny = Tiny { head_size: 64, ..tiny(DType::IQ3_S) };
    let (model, tokens) = (tiny.write(&folder), tiny.tokens(8));
    let warnings = plan(&model, TENSOR_MODE).1;
    assert!(warnings.contains("iq3_s can't hold rows of 128, so it falls back to iq4_nl"), "{warnings}");
    let whole = piebald("logits --devices cpu").model(&model).logits(&tokens);
    let cut = piebald("logits --devices cpu,cpu").words(TENSOR_MODE).model(&model).logits(&tokens);
    assert!(cut.mean_kl(&whole) < 0.01);

    // The middle device's 256 columns of the attention's output begin in the middle of a block.
    let model = Tiny { head_size: 128, kv_heads: 4, ..tiny }.write(&folder);
    let line = "run --raw -p a -n 1 --devices cpu,cpu,cpu --split-mode tensor --tensor-split 1,2,1";
    let stderr = piebald(line).model(&model).succeeds().stderr;
    assert!(stderr.contains("falls back to iq4_nl"), "{stderr}");
}

#[test]
fn nothing_is_converted_to_an_i_quant_but_quantize_keeps_them() {
    let folder = scratch();
    let (model, output) = (tiny(DType::IQ2_S).write(&folder), folder.path().join("output.gguf"));
    let refusal = ["iq3_s has no quantiser"];
    for flags in ["--quant iq3_s", "--slice-types q4_k,iq3_s", "--output-type iq3_s", "--allow-types iq3_s"] {
        piebald("logits --tokens 1 --devices cpu,cpu").words(flags).model(&model).refuses(&refusal);
    }
    let quantize = |flags| piebald("quantize").words(flags).model(&model).option("-o", &output);
    quantize("--quant iq3_s").refuses(&refusal);

    quantize("--output-type q8_0").succeeds();
    let [before, after] = [&model, &output].map(|path| TensorFile::open(path, Access::Map).unwrap());
    let bytes = |file: &TensorFile| file.tensor("blk.0.ffn_up.weight").unwrap().data().unwrap().to_vec();
    assert!(bytes(&before) == bytes(&after));
    assert_eq!(after.tensor("output.weight").unwrap().type_name(), "q8_0");
}

#[test]
fn other_types_are_converted_on_loading_with_one_warning() {
    let folder = scratch();
    let (source, output) = (tiny(DType::F16).write(&folder), folder.path().join("output.gguf"));
    let text = folder.path().join("text");
    std::fs::write(&text, "A piebald horse has patches of two colours. ".repeat(3)).unwrap();
    for (name, target) in [
        ("iq1_s", "q4_k"),
        ("iq1_m", "q6_k"),
        ("tq1_0", "q2_k"),
        ("tq2_0", "q2_k"),
        ("q1_0", "q4_0"),
        ("nvfp4", "q8_0"),
    ] {
        let model = llama_cpp::quantize_layers(&source, name);
        assert_agrees_with_llama_cpp(&model, name);
        let warning = format!("7 of {name} to {target}");
        let stderr = piebald("run --raw -p a -n 1").model(&model).succeeds().stderr;
        assert_eq!(stderr.matches(&warning).count(), 1, "{stderr}");

        // The plan is that of a file which has the converted types.
        piebald("quantize").model(&model).option("-o", &output).succeeds();
        let written = TensorFile::open(&output, Access::HeadersOnly).unwrap();
        assert_eq!(written.tensor("blk.0.ffn_up.weight").unwrap().type_name(), target);
        assert_eq!(plan(&model, TENSOR_MODE).0, plan(&output, TENSOR_MODE).0);

        let eval = piebald("eval --json -c 32 --chunks 1 --quant q8_0").option("-f", &text);
        assert!(eval.model(&model).succeeds().json()["kl"].as_f64().unwrap() < 0.01, "{name}");
    }
}
