//! A folder's tokenizer has the rules of all its files, and keeps them in GGUF or says that it can't.

use std::fs;

use piebald::model::{Conversation, Tokenizer};
use serde_json::{Value, json};

use super::tokenizer_json::{tokenizer_in, with_byte_fallback};
use super::{assert_refused, smallest};
use crate::cli::huggingface::publish;
use crate::support::{command::piebald, scratch};

const SETTINGS: &str = "tokenizer_config.json";
// Ids in `with_byte_fallback`, and the first after them.
const A: u32 = 260;
const SPACE_A: u32 = 264;
const NEW: u32 = 266;

/// A small model with the vocabulary of `with_byte_fallback`, unless `files` has another.
fn folder(files: &Value) -> tempfile::TempDir {
    let folder = scratch();
    publish(folder.path(), &smallest(), &json!({}));
    fs::write(folder.path().join("tokenizer.json"), with_byte_fallback().to_string()).unwrap();
    for (name, contents) in files.as_object().unwrap() {
        fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    folder
}

fn tokenizer(files: &Value) -> Tokenizer {
    tokenizer_in(folder(files).path()).unwrap()
}

fn stripping() -> Value {
    json!({"added_tokens_decoder": {"266": {"content": "<x>", "special": true, "rstrip": true}}})
}

/// The tokens are those of `transformers` 5.
#[test]
fn tokens_and_spaces_come_from_any_file() {
    let whole: &[u32] = &[1, SPACE_A, NEW, SPACE_A, 2, A];
    let spelled: &[u32] = &[1, SPACE_A, 63, 123, 65, SPACE_A, 2, A];
    let llama = |key: &str, value| json!({SETTINGS: {"tokenizer_class": "LlamaTokenizer", key: value}});
    for (files, tokens) in [
        (json!({}), spelled),
        (json!({SETTINGS: stripping()}), &[1, SPACE_A, NEW, A, 2, A]),
        (json!({"added_tokens.json": {"<x>": 266}}), whole),
        (json!({"added_tokens.json": {"<x>": 266}, SETTINGS: {"added_tokens_decoder": {}}}), spelled),
        (json!({"special_tokens_map.json": {"eos_token": {"content": "<x>"}}}), whole),
        (json!({SETTINGS: {"additional_special_tokens": ["<x>"]}}), whole),
        (json!({SETTINGS: {"extra_special_tokens": {"boi_token": "<x>"}}}), whole),
        (llama("add_prefix_space", false), &[1, A, 63, 123, 65, SPACE_A, 2, A]),
        (llama("legacy", true), &[1, SPACE_A, 63, 123, 65, SPACE_A, 2, SPACE_A]),
    ] {
        let tokenizer = tokenizer(&files);
        assert_eq!(tokenizer.encode_raw("a<x> a</s>a").unwrap(), tokens, "{files}");
        assert!(!tokenizer.encode("<x>").unwrap().contains(&NEW), "{files}");
    }
    assert!(tokenizer(&json!({"special_tokens_map.json": {"eos_token": "<x>"}})).is_end(NEW));
}

#[test]
fn templates_come_from_any_file_and_know_every_named_token() {
    let source = "{{ pad_token }}{{ boi_token }}{{ unk_token is defined }}";
    let files = json!({"chat_template.json": {"chat_template": source},
        SETTINGS: {"pad_token": "<x>", "boi_token": {"content": "<y>"}, "chat_template": ""}});
    assert_eq!(tokenizer(&files).render_conversation(&Conversation::default()).unwrap(), "<x><y>False");
}

#[test]
fn gguf_keeps_ends_names_and_templates_and_says_what_it_loses() {
    let templates =
        json!([{"name": "default", "template": "{{ pad_token }}"}, {"name": "tool_use", "template": "t"}]);
    let mut kept = with_byte_fallback();
    kept["pre_tokenizer"]["prepend_scheme"] = "never".into();
    let (mut closing, elsewhere) = (kept.clone(), scratch());
    closing["post_processor"]["single"].as_array_mut().unwrap().reverse();
    let (ends, converted) = (json!({"eos_token_id": [7, 8, 9, 10]}), elsewhere.path().join("model.gguf"));
    for (files, warning) in [
        (json!({"tokenizer.json": kept, SETTINGS: {"pad_token": "<x>", "chat_template": templates}}), None),
        (
            json!({"tokenizer.json": kept, "generation_config.json": ends}),
            Some("may not stop at the tokens [7, 8]"),
        ),
        (json!({"tokenizer.json": kept, SETTINGS: stripping()}), Some("rules: \"a <x> a\"")),
        (json!({"tokenizer.json": closing}), Some("a token after each text")),
        (json!({}), Some("can't hold all the tokenizer's rules")),
    ] {
        let folder = folder(&files);
        let said = piebald("quantize").model(&folder).option("-o", &converted).succeeds().stderr;
        assert!(
            warning.map_or(!said.contains("warning"), |warning| said.contains(warning)),
            "{warning:?}: {said}"
        );
        let [before, after] = [folder.path(), &converted].map(|path| {
            let tokenizer = tokenizer_in(path).unwrap();
            let prompt = tokenizer.render_conversation(&Conversation::default()).ok();
            (tokenizer.end_tokens().to_vec(), tokenizer.chat_template(true).map(str::to_owned), prompt)
        });
        assert_eq!(before, after);
    }
}

#[test]
fn a_pattern_that_gives_up_is_an_error() {
    let mut file = with_byte_fallback();
    file["pre_tokenizer"] = json!({"type": "Split", "pattern": {"Regex": "(?:a|aa)+(?=e)|t"}, "behavior": "Isolated", "invert": false});
    let tokenizer = tokenizer(&json!({"tokenizer.json": file}));
    assert_eq!(tokenizer.encode("aaet").unwrap(), [1, A, A, 261, 262]);
    assert_refused(tokenizer.encode(&("a".repeat(60) + "t")), &["can't tokenize"]);
}
