//! A closed pipe or a signal loses no work and hides no failure, and no output replaces an input.

use std::{
    fs,
    io::{self, Read},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    thread,
    time::Duration,
};

use serde_json::Value;

use crate::support::{
    SMOLLM2,
    command::{Piebald, piebald},
    downloaded, scratch,
    tiny::Tiny,
};

const ENDLESS: &str = "run --raw -p abc --ignore-eos --temp 1 --seed 3 -t 1 -c 100000 -n -1";

fn small() -> Tiny {
    Tiny { layers: 1, width: 64, feed_forward: 64, head_size: 16, context: 100_000, ..Tiny::new("llama") }
}

fn with_closed_stdout(mut line: Piebald) -> Output {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    line.command.stdout(writer).output().unwrap()
}

fn send(signal: i32, child: &Child) {
    assert!(
        Command::new("sh")
            .arg("-c")
            .arg(format!("kill -{signal} {}", child.id()))
            .status()
            .unwrap()
            .success()
    );
}

/// The saved prompt and answer, and what follows them, are those of a run that nothing stopped.
#[track_caller]
fn assert_carries_on(model: &Path, state: &Path) {
    let all = |answer: Value| {
        [&answer["prompt_tokens"], &answer["tokens"]].map(|list| list.as_array().unwrap().clone()).concat()
    };
    let resumed = piebald("run --json --ignore-eos -n 4 -t 1").model(model).option("--load-state", state);
    let resumed = all(resumed.succeeds().json());
    let whole = |count| {
        all(piebald(&ENDLESS.replace("-1", &format!("{count} --json"))).model(model).succeeds().json())
    };
    let prompt = whole(0).len();
    assert!(resumed.len() > prompt + 4);
    assert_eq!(resumed, whole(resumed.len() - prompt));
}

#[test]
fn a_state_is_saved_when_stdout_is_closed_or_full() {
    let folder = scratch();
    let (model, state) = (small().write(&folder), folder.path().join("state"));
    let run = || piebald(ENDLESS).model(&model).option("--save-state", &state);
    assert_eq!(with_closed_stdout(run()).status.code(), Some(0));
    assert_carries_on(&model, &state);

    fs::remove_file(&state).unwrap();
    let mut line = run();
    line.command.stdout(fs::File::options().write(true).open("/dev/full").unwrap());
    line.refuses(&["standard output"]);
    assert_carries_on(&model, &state);
}

#[test]
fn an_answer_is_printed_though_its_state_cannot_be_saved() {
    let folder = scratch();
    let run = piebald("run --raw -p a -n 3 --ignore-eos --json --save-state /dev/full")
        .model(small().write(&folder));
    let finished = run.fails();
    assert_eq!(finished.json()["tokens"].as_array().unwrap().len(), 3);
    assert!(finished.stderr.contains("error: /dev/full"), "{}", finished.stderr);
}

#[test]
fn a_gate_fails_though_stdout_is_closed() {
    let folder = scratch();
    let (model, text) = (small().write(&folder), folder.path().join("text"));
    fs::write(&text, "some words to score").unwrap();
    for json in ["", "--json"] {
        let eval = piebald("eval --quant q4_0 --max-kl 0").option("-f", &text);
        let plan = piebald("plan --target-tps 1e12").option("--rig", "crates/cuda-sim/rigs/h100.toml");
        for (line, gate) in [(eval, "--max-kl"), (plan, "no-go")] {
            let output = with_closed_stdout(line.words(json).model(&model));
            assert!(
                output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(gate),
                "{output:?}"
            );
        }
    }
}

#[test]
fn a_signal_saves_the_state_and_then_ends_the_run() {
    let folder = scratch();
    let model = small().write(&folder);
    for (signal, saves) in [(2, true), (15, true), (2, false)] {
        let state = folder.path().join(format!("state-{signal}"));
        let mut line = piebald(ENDLESS).model(&model);
        line.command
            .args(saves.then_some(["--save-state".as_ref(), state.as_os_str()]).into_iter().flatten());
        let mut child = line.command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        send(signal, &child);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(signal), "{}", String::from_utf8_lossy(&output.stderr));
        if saves {
            assert_carries_on(&model, &state);
        }
    }
}

#[test]
fn an_interrupted_quantize_leaves_the_old_file_and_no_other() {
    let (folder, model) = (scratch(), downloaded(SMOLLM2));
    let output = folder.path().join("out.gguf");
    fs::write(&output, "old").unwrap();
    let sizes = || {
        fs::read_dir(&folder)
            .unwrap()
            .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()))
            .collect::<Vec<_>>()
    };
    let mut line = piebald("quantize --quant q4_k -t 1").model(&model).option("-o", &output);
    let mut child = line.command.stderr(Stdio::null()).spawn().unwrap();
    while sizes().iter().sum::<u64>() <= 3 && child.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    send(2, &child);
    assert_eq!((child.wait().unwrap().signal(), sizes()), (Some(2), vec![3]));
}

#[test]
fn no_file_of_a_folder_and_no_shard_is_replaced() {
    let folder = scratch();
    let original = downloaded(SMOLLM2);
    // As in the hub's cache, the folder's files are links. Nothing is written before the refusal.
    let (hf, blobs) = (folder.path().join("hf"), folder.path().join("blobs"));
    [&hf, &blobs].iter().for_each(|path| fs::create_dir(path).unwrap());
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(original.join(name), blobs.join(name)).unwrap();
        std::os::unix::fs::symlink(blobs.join(name), hf.join(name)).unwrap();
    }
    std::os::unix::fs::symlink(original.join("model.safetensors"), hf.join("model.safetensors")).unwrap();
    let gguf = small().write(&folder);
    let outputs =
        [hf.join("config.json"), blobs.join("tokenizer.json"), hf.join("../hf/chat_template.jinja")];
    for (output, line) in outputs.iter().flat_map(|output| {
        ["run -p a --save-state", "logits --tokens 1 -o", "quantize -o"].map(|line| (output, line))
    }) {
        let (line, flag) = line.rsplit_once(' ').unwrap();
        piebald(line).model(&hf).option(flag, output).refuses(&["is an input", flag]);
    }
    piebald("run -p a")
        .model(&gguf)
        .option("-md", &hf)
        .option("--save-state", &outputs[0])
        .refuses(&["is an input"]);

    let (text, importance) = (folder.path().join("text"), folder.path().join("importance.gguf"));
    fs::write(&text, "some words").unwrap();
    piebald("imatrix").model(&gguf).option("-f", &text).option("-o", &importance).succeeds();
    piebald("quantize")
        .model(&gguf)
        .option("--imatrix", &importance)
        .option("-o", &importance)
        .refuses(&["is an input"]);

    let split = Command::new("bash")
        .args(["-c", r#". tools/env.sh && llama-gguf-split --split-max-tensors 8 "$0" "$1""#])
        .args([&gguf, &folder.path().join("part")])
        .output();
    assert!(split.unwrap().status.success());
    let shards: [PathBuf; 2] =
        [1, 2].map(|number| folder.path().join(format!("part-0000{number}-of-00002.gguf")));
    for shard in &shards {
        piebald("quantize").model(&shards[0]).option("-o", shard).refuses(&["is an input"]);
    }
}
