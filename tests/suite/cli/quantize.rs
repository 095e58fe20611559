//! `piebald quantize` writes files that llama.cpp reads as we do.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use piebald::{
    DType, dtype,
    io::{Access, Importance, TensorFile},
    model::{Message, Model},
};
use serde_json::{Value, json};

use super::{huggingface::publish, real_models::reference};
use crate::support::{
    GPT2, SMOLLM2, command::piebald, downloaded, llama_cpp, scratch, tiny::Tiny, vocabulary::spell,
};

const TEXTS: &[&str] =
    &["Hello, world! It's 2024;  they paid $12345.67\n\n for naïve 日本語 🦀", "a<|endoftext|>b"];

/// Writes `out.gguf` in `folder`, and gives it with what was printed.
fn quantize(model: &Path, folder: &Path, flags: &str) -> (PathBuf, String) {
    let output = folder.join("out.gguf");
    let stderr = piebald("quantize").words(flags).model(model).option("-o", &output).succeeds().stderr;
    (output, stderr)
}

fn open(path: &Path) -> TensorFile {
    TensorFile::open(path, Access::Map).unwrap()
}

fn types<const N: usize>(path: &Path, modules: [&str; N]) -> [String; N] {
    let file = open(path);
    modules.map(|module| file.tensor(&format!("{module}.weight")).unwrap().type_name().to_owned())
}

#[test]
fn real_checkpoints_keep_their_predictions_tokenizer_and_template() {
    for name in [SMOLLM2, GPT2] {
        let (folder, source) = (scratch(), downloaded(name));
        let (path, _) = quantize(&source, folder.path(), "--quant f16 --output-type f16");
        let theirs = llama_cpp::logits(&path, &reference::<Vec<u32>>(name, "tokens")).log_probabilities();
        let (ids, expected): (Vec<Vec<usize>>, Vec<Vec<f64>>) =
            (reference(name, "top_ids"), reference(name, "top_logprobs"));
        for ((row, ids), expected) in theirs.iter().zip(ids).zip(expected) {
            assert!(
                ids.iter().zip(expected).all(|(&id, expected)| (row[id] - expected).abs() < 0.05),
                "{name}"
            );
        }

        let [before, after] =
            [&source, &path].map(|path| Model::open(path, Access::Map).unwrap().tokenizer().unwrap());
        let expected: Vec<_> = TEXTS.iter().map(|text| before.encode_raw(text).unwrap()).collect();
        assert_eq!(llama_cpp::tokenize(&path, TEXTS), expected, "{name}");
        let chat = [Message::user(TEXTS[0])];
        assert_eq!(after.encode_chat(&chat).ok(), before.encode_chat(&chat).ok());
        assert_eq!(after.has_chat_template(), name == SMOLLM2);
    }
}

#[test]
fn a_checkpoint_gives_the_bytes_that_its_gguf_form_gives() {
    for architecture in ["llama", "qwen2", "qwen3"] {
        let tiny = Tiny { dtype: DType::F32, layers: 1, ..Tiny::new(architecture) };
        let (published, converted) = (scratch(), scratch());
        publish(published.path(), &tiny, &json!({}));
        let (ours, stderr) = quantize(published.path(), published.path(), "--quant q4_k_m");
        assert!(stderr.contains("token ids and not text"), "{stderr}");
        let (expected, _) = quantize(&tiny.write(&converted), converted.path(), "--quant Q4_K_M -t 1");
        assert_eq!(
            open(&ours).fingerprint().unwrap(),
            open(&expected).fingerprint().unwrap(),
            "{architecture}"
        );

        let tokens = tiny.tokens(32);
        let kl = piebald("logits --devices cpu")
            .model(&ours)
            .logits(&tokens)
            .mean_kl(&llama_cpp::logits(&ours, &tokens));
        assert!(kl < 0.01, "{architecture}: {kl}");
    }
}

#[test]
fn a_checkpoints_advice_on_sampling_is_kept() {
    let folder = scratch();
    publish(folder.path(), &Tiny { layers: 1, ..Tiny::new("llama") }, &json!({}));
    for (advice, expected) in [
        (json!({"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}), json!([0.5, 20, null, 1.25])),
        (json!({"do_sample": false, "temperature": 0.5, "top_p": 0.75}), json!([0.0, null, 0.75, null])),
    ] {
        fs::write(folder.path().join("generation_config.json"), advice.to_string()).unwrap();
        let file = open(&quantize(folder.path(), folder.path(), "").0);
        let keys = ["temp", "top_k", "top_p", "penalty_repeat"];
        assert_eq!(json!(keys.map(|key| file.metadata().get(&format!("general.sampling.{key}")))), expected);
    }
}

#[test]
fn a_plain_type_gives_what_converting_on_loading_gives() {
    let (folder, tiny) = (scratch(), Tiny { feed_forward: 96, ..Tiny::new("llama") });
    let source = tiny.write(&folder);
    let (path, stderr) = quantize(&source, folder.path(), "--quant q4_k --output-type q8_0");
    let modules = ["blk.1.attn_v", "blk.1.ffn_down", "blk.1.ffn_norm", "token_embd", "output"];
    assert_eq!(types(&path, modules), ["q4_k", "q5_0", "f32", "f16", "q8_0"]);
    assert!(stderr.contains("q4_k can't hold the rows of blk.0.ffn_down.weight and 1 more"), "{stderr}");
    let logits =
        |model, flags| piebald("logits --devices ref").words(flags).model(model).logits(&tiny.tokens(2));
    assert_eq!(logits(&path, ""), logits(&source, "--quant q4_k --output-type q8_0"));

    // The output may be the input.
    let (_, stderr) = quantize(&path, folder.path(), "--quant q6_k --token-embedding-type q4_0");
    assert_eq!(types(&path, modules), ["q6_k", "q8_0", "f32", "q4_0", "q8_0"]);
    assert!(stderr.contains("from q4_k to q6_k gains nothing"), "{stderr}");
}

#[test]
fn importance_from_llama_cpp_lowers_the_error_that_it_weighs() {
    let (folder, tiny) = (scratch(), Tiny { layers: 1, ..Tiny::new("llama") });
    let (source, text) = (tiny.write(&folder), folder.path().join("text"));
    fs::write(&text, TEXTS[0].repeat(2)).unwrap();
    let [newer, older] = ["gguf", "dat"].map(|format| {
        let path = folder.path().join(format!("importance.{format}"));
        let mut command = Command::new(llama_cpp::prefix().join("bin/llama-imatrix"));
        command.args(["-c", "32", "-b", "32", "-t", "1", "--no-ppl", "--output-format", format]);
        let output =
            command.arg("-m").arg(&source).arg("-f").arg(&text).arg("-o").arg(&path).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        (Importance::open(&path).unwrap(), path)
    });
    assert_eq!((newer.0.iter().len(), older.0.iter().len()), (7, 7));
    for ((name, newer), (_, older)) in newer.0.iter().zip(older.0.iter()) {
        assert!(newer.iter().zip(older).all(|(a, b)| (a - b).abs() <= 1e-5 * a), "{name}");
    }

    let name = "blk.0.ffn_down.weight";
    let values = |path: &Path| {
        let (tensor, mut values) = (open(path).tensor(name).unwrap().clone(), vec![0.0; 512 * 256]);
        dtype::decode(tensor.dtype().unwrap(), &tensor.data().unwrap(), 512, &mut values).unwrap();
        values
    };
    let error = |flags: &str| -> f32 {
        let pairs = values(&source).into_iter().zip(values(&quantize(&source, folder.path(), flags).0));
        pairs
            .zip(newer.0.get(name).unwrap().iter().cycle())
            .map(|((a, b), weight)| weight * (a - b).powi(2))
            .sum()
    };
    let (plain, weighted) =
        (error("--quant q3_k"), error(&format!("--quant q3_k --imatrix {}", older.1.display())));
    assert!(weighted < 0.98 * plain, "{weighted} against {plain}");

    let other = Tiny { feed_forward: 256, ..Tiny::new("qwen3") }.write(&folder);
    let command =
        piebald("quantize").model(other).option("--imatrix", newer.1).option("-o", folder.path().join("x"));
    command.refuses(&[name, "another model"]);
}

/// A `tokenizer.json` with these steps and added tokens, and merges that spell "hello".
fn tokenizer_json(mut tokens: Vec<String>, space: &str, steps: Value, added: &[(&str, bool)]) -> Value {
    let merges =
        [["l", "o"], ["h", "e"], ["e", "l"], ["he", "l"], ["hel", "lo"], [space, "hello"], ["1", "2"]];
    tokens.extend(merges.iter().map(|pair| pair.concat()));
    let added = added.iter().map(|&(content, special)| {
        let id = tokens.iter().position(|token| token == content).unwrap();
        json!({"id": id, "content": content, "special": special, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    let vocabulary: serde_json::Map<_, _> =
        tokens.iter().cloned().zip((0..).map(|id: u32| json!(id))).collect();
    let mut file = steps;
    file["added_tokens"] = added.collect();
    file["model"] =
        json!({"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": space == "▁"});
    file
}

fn write_checkpoint(folder: &Path, tokenizer: &Value) {
    let tiny = Tiny {
        dtype: DType::F32,
        layers: 1,
        width: 32,
        feed_forward: 32,
        head_size: 8,
        ..Tiny::new("llama")
    };
    publish(folder, &tiny, &json!({"bos_token_id": 1, "eos_token_id": 2}));
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

#[track_caller]
fn assert_tokenized_alike(tokenizer: &Value, kind: [&str; 2]) {
    let folder = scratch();
    write_checkpoint(folder.path(), tokenizer);
    let (path, _) = quantize(folder.path(), folder.path(), "");
    let file = open(&path);
    assert_eq!(
        ["model", "pre"]
            .map(|key| file.metadata().required::<&str>(&format!("tokenizer.ggml.{key}")).unwrap()),
        kind
    );
    let texts = ["hello hello  helo el 1212 é", "<s>hello</s>he<think>lo"];
    let ours = |path: &Path| {
        let tokenizer = Model::open(path, Access::Map).unwrap().tokenizer().unwrap();
        texts.map(|text| tokenizer.encode_raw(text).unwrap()).to_vec()
    };
    assert_eq!(ours(&path), ours(folder.path()));
    assert_eq!(llama_cpp::tokenize(&path, &texts), ours(folder.path()));
}

#[test]
fn sentencepiece_and_qwen_tokenizers_carry_over_and_others_are_refused() {
    let controls = ["<unk>", "<s>", "</s>", "<think>"];
    let added = controls.map(|token| (token, token != "<think>"));
    let with_controls = |rest: Vec<String>| controls.map(String::from).into_iter().chain(rest).collect();

    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = with_controls(bytes.chain("▁helo12".chars().map(String::from)).collect());
    let normalizers = json!([{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]);
    let steps = json!({"normalizer": {"type": "Sequence", "normalizers": normalizers}, "decoder": {"type": "ByteFallback"}});
    assert_tokenized_alike(&tokenizer_json(pieces, "▁", steps, &added), ["llama", "default"]);

    let byte_pairs = |words: &str| {
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split =
            json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
        let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": [split, level]});
        let steps = json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer, "decoder": level});
        tokenizer_json(with_controls((0..=255).map(|byte| spell(&[byte])).collect()), "Ġ", steps, &added)
    };
    let qwen = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    assert_tokenized_alike(&byte_pairs(qwen), ["gpt2", "qwen2"]);

    let folder = scratch();
    write_checkpoint(folder.path(), &byte_pairs(r"\w+"));
    piebald("quantize")
        .model(&folder)
        .option("-o", folder.path().join("x"))
        .refuses(&["pre-tokenizer", "qwen2"]);
}

#[test]
fn mistakes_leave_no_file() {
    let folder = scratch();
    let mut contents = Tiny::new("llama").build();
    contents.tensors.last_mut().unwrap().values[700] = f32::NAN;
    let source = contents.write(folder.path().join("model.gguf"));
    let command =
        |flags| piebald("quantize").words(flags).model(&source).option("-o", folder.path().join("out"));
    command("--quant q4_k_x").refuses(&["q4_k_x", "q8_0", "q4_k_m"]);
    command("--quant fp8").refuses(&["can't hold weights of fp8", "q8_0"]);
    command("--output-type i32").refuses(&["i32", "q8_0"]);
    command("--quant q8_0").refuses(&["blk.1.ffn_down.weight", "NaN"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
