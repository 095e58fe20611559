//! `serve` and `chat`, as OpenAI's Python client and a terminal see them. The tests are in the Python files here.

use std::{path::Path, process::Command};

use piebald::DType;
use serde_json::json;

use crate::support::{
    command::TWO_CARDS,
    downloaded,
    mtp::{OFTEN_RIGHT, with_mtp},
    scratch,
    tiny::Tiny,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs Python's tests by name, with `llama.gguf`, `qwen35.gguf` and the `settings` that `harness.py` reads.
fn python(tests: &str, mut settings: serde_json::Value) {
    let folder = scratch();
    let tiny = |architecture| {
        let (width, head_size, delta_head_size, dtype) = (64, 32, 32, DType::F32);
        let narrow = Tiny { width, head_size, delta_head_size, dtype, ..Tiny::new(architecture) };
        Tiny { heads: 2, feed_forward: 64, context: 4096, ..narrow }
    };
    tiny("llama").write(&folder);
    with_mtp(&tiny("qwen35"), OFTEN_RIGHT).write(folder.path().join("qwen35.gguf"));
    (settings["piebald"], settings["folder"]) = (json!(env!("CARGO_BIN_EXE_piebald")), json!(folder.path()));
    let output = Command::new("bash")
        .args(["-c", &format!(". \"$0\"/tools/env.sh && exec python -B -W ignore -m unittest {tests}"), ROOT])
        .current_dir(Path::new(ROOT).join("tests/suite/serve"))
        .env("PIEBALD_TEST_SETTINGS", settings.to_string())
        .env("PIEBALD_CACHE_DIR", folder.path())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
    println!("{said}");
}

#[test]
fn openais_client_on_the_cpu() {
    python("answers calls", json!({"options": "--devices cpu -t 1"}));
}

#[test]
fn openais_client_on_the_reference_rig() {
    let options = "--split-mode tensor --tensor-split 1,1";
    python("answers calls lost_card", json!({"options": options, "rig": TWO_CARDS}));
}

#[test]
fn limits_keys_signals_and_the_terminal() {
    python("guards terminal", json!({"options": "--devices cpu -t 1"}));
}

#[test]
fn many_clients_get_the_answers_that_they_get_alone() {
    python("crowd", json!({"options": "--devices ref", "requests": 200}));
}

#[test]
#[ignore = "it measures memory"]
fn two_thousand_requests_leave_memory_flat() {
    python("crowd", json!({"options": "--devices ref", "requests": 2000, "measures_memory": true}));
}

#[test]
#[ignore = "a large model"]
fn granite_calls_a_tool_and_uses_its_result() {
    let granite = downloaded("ibm-granite/granite-3.1-1b-a400m-instruct");
    python("granite", json!({"options": "--devices cpu", "granite": granite}));
}
