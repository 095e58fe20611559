//! Templates give the text that Jinja2 itself gives.

use std::{fs, process::Command};

use piebald::model::Conversation;
use serde_json::{Value, json};

use super::{assert_refused, tokenizer_with};
use crate::support::{llama_cpp, scratch};

fn variables() -> Value {
    json!({
        "text": "Éé bAb b",
        "list": [3, 1, 2],
        "map": {"z": 1.5, "n": null, "a": ["é", {"b": true}]},
        "people": [{"name": "Bo", "age": 3, "pet": {"kind": "cat"}}, {"name": "Al", "age": 3}, {"name": "Cy", "age": 1}],
    })
}

fn ours(template: &str) -> piebald::Result<String> {
    let mut conversation = Conversation::default();
    conversation.variables = serde_json::from_value(variables()).unwrap();
    tokenizer_with(|metadata| metadata.set("tokenizer.chat_template", template))?
        .render_conversation(&conversation)
}

fn jinja2(templates: &[String]) -> Vec<Option<String>> {
    let mut variables = variables();
    let usual = json!({"tools": null, "documents": null, "add_generation_prompt": true,
        "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"});
    variables.as_object_mut().unwrap().extend(usual.as_object().unwrap().clone());
    let folder = scratch();
    let request = folder.path().join("request.json");
    fs::write(&request, json!({"templates": templates, "variables": variables}).to_string()).unwrap();
    let output = Command::new(llama_cpp::prefix().with_file_name("venv").join("bin/python"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/model/jinja2_render.py"))
        .stdin(fs::File::open(request).unwrap())
        .output()
        .expect("Python is not installed; run tools/test");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn every_case_renders_as_in_jinja2() {
    let lines =
        include_str!("jinja_cases.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let templates: Vec<_> = lines
        .map(|line| {
            if line.contains("{%") || line.starts_with("{{") {
                line.into()
            } else {
                format!("{{{{ {line} }}}}")
            }
        })
        .map(|template| template.replace('⏎', "\n").replace('␍', "\r"))
        .collect();
    for (template, theirs) in templates.iter().zip(jinja2(&templates)) {
        let ours = ours(template).unwrap_or_else(|error| panic!("{template}: {error}"));
        // The date may have changed since Jinja2 read it.
        let theirs = theirs
            .filter(|theirs| *theirs == ours)
            .or_else(|| jinja2(std::slice::from_ref(template)).remove(0));
        assert_eq!(Some(ours), theirs, "{template}");
    }
}

#[test]
fn no_filter_or_method_outgrows_the_budget() {
    let doubled =
        "{% set n = namespace(a=[1.5]) %}{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}";
    for template in [
        format!("{doubled}{{{{ n.a }}}}"),
        format!("{doubled}{{{{ n.a | tojson }}}}"),
        "{{ 'a'.center(10 ** 15) }}".into(),
        "{{ ('a\n' * 99999) | indent(999999) }}".into(),
        "{{ ('a' * 999999) | replace('a', 'a' * 999999) }}".into(),
    ] {
        assert_refused(ours(&template), &["fuel"]);
    }
    assert_refused(ours("{{ strftime_now('%Q') }}"), &["%Q"]);
}
