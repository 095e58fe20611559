//! The tokenizer of a Hugging Face folder gives what the `tokenizers` library gives for the same file.

use std::{fs, path::Path};

use piebald::{
    Result,
    io::Access,
    model::{Message, Model, Tokenizer},
};
use serde_json::{Value, json};

use super::{assert_refused, tokenizer::TEXTS};
use crate::families::folders::gemma3_with_vocabulary;
use crate::support::{GPT2, SMOLLM2, command::piebald, downloaded, llama_cpp, scratch};

pub fn tokenizer_in(folder: &Path) -> Result<Tokenizer> {
    Model::open(folder, Access::HeadersOnly)?.tokenizer()
}

#[track_caller]
fn checked(folder: &Path) -> Tokenizer {
    let ours = tokenizer_in(folder).unwrap();
    let theirs = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
    for &text in TEXTS {
        assert_eq!(ours.encode_raw(text).unwrap(), theirs.encode(text, true).unwrap().get_ids(), "{text:?}");
    }
    ours
}

/// A folder with SmolLM2's weights, and these files in place of its tokenizer's.
fn folder_with(files: &[(&str, String)]) -> tempfile::TempDir {
    let (source, folder) = (downloaded(SMOLLM2), scratch());
    for name in ["config.json", "model.safetensors"] {
        std::os::unix::fs::symlink(source.join(name), folder.path().join(name)).unwrap();
    }
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

/// A vocabulary laid out as Llama 2's and Mistral's are.
pub fn with_byte_fallback() -> Value {
    let controls = ["<unk>", "<s>", "</s>"];
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁", "a", "e", "t", "▁t", "▁a", "▁▁"];
    let tokens = controls.map(String::from).into_iter().chain(bytes).chain(pieces.map(String::from));
    let added = controls.iter().enumerate().map(|(id, content)| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false})
    });
    let opened =
        json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "single": opened, "pair": opened,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": tokens.zip(0..).collect::<Value>(),
            "merges": ["▁ t", "▁ a", "▁ ▁"]},
    })
}

#[test]
fn the_real_vocabularies_agree_and_round_trip() {
    for model in [SMOLLM2, GPT2] {
        let tokenizer = checked(&downloaded(model));
        for &text in TEXTS.iter().chain(&["<|endoftext|>"]) {
            assert_eq!(tokenizer.decode(&tokenizer.encode(text).unwrap()), text, "{model}");
        }
    }
}

#[test]
fn byte_fallback_agrees_and_settings_come_from_the_files_beside_it() {
    let settings = json!({
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}a"}],
    });
    let folder = folder_with(&[
        ("tokenizer.json", with_byte_fallback().to_string()),
        ("tokenizer_config.json", settings.to_string()),
        ("generation_config.json", json!({"eos_token_id": [7, 8]}).to_string()),
    ]);
    let tokenizer = checked(folder.path());
    assert_eq!(tokenizer.decode(&tokenizer.encode(TEXTS[3]).unwrap()), format!(" {}", TEXTS[3]));
    assert_eq!((0..300).filter(|&token| tokenizer.is_end(token)).collect::<Vec<_>>(), [2, 7, 8]);
    assert_eq!(tokenizer.encode_chat(&[]).unwrap(), [1, 260]);

    fs::write(folder.path().join("chat_template.jinja"), "\u{FEFF}{{ messages[0].content }}\r\n").unwrap();
    assert_eq!(tokenizer_in(folder.path()).unwrap().encode_chat(&[Message::user("t")]).unwrap(), [1, 263]);
}

/// Gemma 3's has a step that does nothing, a run of spaces among its added tokens, and a token past the embeddings.
#[test]
fn gemmas_vocabulary_decodes_its_spaces_and_is_written_to_gguf() {
    let mut vocabulary = with_byte_fallback();
    vocabulary["normalizer"] = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    vocabulary["pre_tokenizer"] = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let added = vocabulary["added_tokens"].as_array_mut().unwrap();
    for (id, content, special) in [(265, "▁▁", false), (266, "<image_soft_token>", true)] {
        let mut token = added[0].clone();
        (token["id"], token["content"], token["special"]) = (json!(id), json!(content), json!(special));
        added.push(token);
    }
    let (folder, files) = (scratch(), scratch());
    gemma3_with_vocabulary(folder.path(), 266);
    fs::write(folder.path().join("tokenizer.json"), vocabulary.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), json!({"bos_token": "<s>"}).to_string()).unwrap();
    let (tokenizer, converted) = (checked(folder.path()), files.path().join("model.gguf"));
    piebald("quantize").model(&folder).option("-o", &converted).succeeds();

    let tokens = tokenizer.encode(TEXTS[1]).unwrap();
    assert!(tokens.contains(&265));
    assert_eq!(llama_cpp::tokenize(&converted, &[TEXTS[1]]), [&tokens[..]]);
    for tokenizer in [tokenizer, tokenizer_in(&converted).unwrap()] {
        assert_eq!(tokenizer.decode(&tokens), TEXTS[1]);
    }
}

#[test]
fn a_missing_or_damaged_tokenizer_is_an_error() {
    assert_refused(tokenizer_in(folder_with(&[]).path()), &["no tokenizer.json"]);
    for (pointer, value, phrase) in [
        ("/model/merges", json!(["<0x00> <0x01>"]), "<0x00><0x01>"),
        ("/model/merges", json!(["a z"]), "`z`"),
        ("/decoder", json!({"type": "Fuse"}), "decoder"),
    ] {
        let mut damaged = with_byte_fallback();
        *damaged.pointer_mut(pointer).unwrap() = value;
        let folder = folder_with(&[("tokenizer.json", damaged.to_string())]);
        assert_refused(tokenizer_in(folder.path()), &["tokenizer.json", phrase]);
    }
}
