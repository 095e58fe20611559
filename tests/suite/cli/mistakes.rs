//! A mistake on the command line gets an error that names it and the valid choices.

use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    scratch,
    tiny::Tiny,
};

#[test]
fn each_mistake_is_named_with_the_choices() {
    let cases: &[(&str, &[&str])] = &[
        ("run -p a --slice-type q4_k", &["--slice-type'", "--slice-types"]),
        ("logits --tokens 1 --colour", &["--colour", "--tokens", "--quant", "--no-fusion"]),
        ("run -p a --split-mode rows", &["rows", "none", "layer", "row", "tensor", "auto"]),
        ("run -p a --quant q4_z", &["q4_z", "q4_k", "fp8_ue8m0"]),
        ("run -p a --quant q4_k_m", &["q4_k_m", "q4_k"]),
        ("run -p a --quant i32", &["i32", "q4_k"]),
        ("run -p a --output-type half", &["half", "f16"]),
        ("run -p a --devices cpu,cpu --slice-types q6_k,q9", &["--slice-types", "q9", "q4_k", "default"]),
        ("run -p a --devices cpu,cpu --slice-types q6_k", &["--slice-types", "1", "2 devices"]),
        ("run -p a --devices cpu,cpu --tensor-split 1,2,3", &["--tensor-split", "3", "2 devices"]),
        ("run -p a --devices cpu,cpu --tensor-split 1,x", &["--tensor-split", "\"x\""]),
        ("run -p a --devices cpu,cpu --tensor-split -1,2", &["--tensor-split", "-1"]),
        ("run -p a --devices cpu,cpu --tensor-split 1,nan", &["--tensor-split", "nan"]),
        ("run -p a --devices cpu,cpu --tensor-split 0,0", &["share", "0"]),
        ("run -p a --devices cpu,cpu --main-gpu 2", &["--main-gpu", "2", "0 to 1"]),
        ("run -p a --devices tpu", &["tpu", "cpu", "ref"]),
        ("run -p a --devices cuda:0", &["cuda:0"]),
        ("run -p a -ctv q4_1", &["q4_1", "f16", "q8_0", "q4_0"]),
        ("run -p a -c -1", &["--ctx-size", "0 to 4194304"]),
        ("run -p a -c 99999999999999999999", &["--ctx-size", "0 to 4194304"]),
        ("run -p a -b 0", &["--batch-size", "1 to"]),
        ("run -p a -t -2", &["--threads", "0 to"]),
        ("run -p a -n -3", &["-3"]),
        ("run -p a --temp -1", &["temperature", "-1"]),
        ("run -p a --temp 1 --top-p 2", &["top-p", "0 to 1"]),
        ("run --raw -p 0123456789 -c 4", &["10 tokens", "-c", "4"]),
        ("run", &["-p TEXT", "-f FILE"]),
        ("run -f no-such-prompt.txt", &["no-such-prompt.txt"]),
        ("run -f /dev/null", &["/dev/null", "no text"]),
        ("logits --tokens 1,384", &["384", "0 to 383"]),
        ("logits --tokens 1,two", &["\"two\"", "1,2,3"]),
        ("logits --tokens ,", &["1,2,3"]),
        ("logits --tokens 1 -o no-such-folder/out.npy", &["no-such-folder"]),
        ("bench -p 0 -n 0", &["nothing to measure"]),
        ("bench -r 0", &["--repetitions", "1 to"]),
    ];
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    for (line, phrases) in cases {
        piebald(line).model(&model).refuses(phrases);
    }
    piebald("rnu").refuses(&["rnu", "run, logits"]);
    piebald("run -p a -m missing.gguf").refuses(&["missing.gguf", "owner/repo"]);
    simulated(TWO_CARDS, "run -p a --devices cuda:2").model(&model).refuses(&["cuda:2", "cuda:0", "cuda:1"]);
}

#[test]
fn what_the_model_cannot_do_is_named() {
    let folder = scratch();
    let gpt2 = Tiny::new("gpt2").write(&folder);
    piebald("run -p a -c 257").model(gpt2).refuses(&["257", "1 to 256", "positions"]);
    let narrow_heads = Tiny { head_size: 48, ..Tiny::new("llama") }.write(&folder);
    piebald("run -p a --cache-type q8_0").model(narrow_heads).refuses(&["q8_0", "48", "f16"]);
}

#[test]
fn no_result_replaces_an_input() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let [text, link] = ["text", "link"].map(|name| folder.path().join(name));
    std::fs::write(&text, "some text").unwrap();
    std::os::unix::fs::symlink(&model, &link).unwrap();
    let contents = || [&model, &text].map(|path| std::fs::read(path).unwrap());
    let before = contents();
    for input in [&model, &link] {
        piebald("logits --tokens 1").model(&model).option("-o", input).refuses(&["is an input", "-o"]);
    }
    for (line, flag) in [("run -n 1", "--save-state"), ("imatrix", "-o")] {
        for input in [&model, &link, &text] {
            piebald(line)
                .model(&model)
                .option("-f", &text)
                .option(flag, input)
                .refuses(&["is an input", flag]);
        }
    }
    assert!(contents() == before);
}
