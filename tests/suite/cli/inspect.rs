//! `piebald inspect`.

use std::fs;

use piebald::DType;
use serde_json::json;

use crate::support::{command::piebald, scratch, tiny::Contents};

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/files/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn json_holds_every_value_and_tensor() {
    let listing = piebald("inspect --json").option("--", fixture("values.gguf")).succeeds().json();
    for (key, value) in [("u64", json!(u64::MAX)), ("f64", json!(0.1)), ("nested", json!([[1, 2], [3]]))] {
        assert_eq!(listing["metadata"][key], value);
    }
    let second = json!({"name": "t1", "type": "f32", "shape": [17, 3], "bytes": 204, "supported": true});
    assert_eq!(listing["tensors"][1], second);

    let shards = piebald("inspect --json").model(fixture("sharded-00002-of-00003.gguf")).succeeds().json();
    assert_eq!((&shards["tensors"], shards["files"].as_array().unwrap().len()), (&listing["tensors"], 3));
}

#[test]
fn converted_types_are_listed_as_such() {
    let text = piebald("inspect").model(fixture("types.gguf")).succeeds().stdout;
    let summary = |name: &str| text.lines().rfind(|line| line.trim_start().starts_with(name)).unwrap();
    assert!(summary("tq2_0 ").ends_with("2.06 bits each  (loaded as q2_k)"), "{text}");
    assert!(summary("q4_k ").ends_with("4.50 bits each"), "{text}");
}

#[test]
fn names_cannot_control_the_terminal() {
    let folder = scratch();
    let mut contents = Contents::new("llama", 1);
    contents.metadata.set("key\x1b]0;", "value\r\x1b[2J");
    contents.add("name\x1b[31m\n", DType::F32, &[2], 0.0, 1.0);
    let path = contents.write(folder.path().join("a.gguf"));
    let text = piebald("inspect").model(&path).succeeds().stdout;
    assert!(text.contains(r"name\u{1b}[31m\n") && !text.contains(['\x1b', '\r']), "{text}");
    assert_eq!(
        piebald("inspect --json").model(&path).succeeds().json()["tensors"][0]["name"],
        "name\x1b[31m\n"
    );
}

#[test]
fn a_cut_file_is_refused_unless_only_its_header_is_wanted() {
    let folder = scratch();
    let (path, bytes) = (folder.path().join("cut.gguf"), fs::read(fixture("values.gguf")).unwrap());
    fs::write(&path, &bytes[..bytes.len() - 100]).unwrap();
    piebald("inspect").model(&path).refuses(&["cut.gguf", "interrupted download"]);
    assert!(piebald("inspect --headers-only").model(&path).succeeds().stdout.contains("[17, 3]"));
    piebald("inspect").refuses(&["FILE"]);
}
