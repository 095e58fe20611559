//! Tokenizers built from GGUF metadata agree with llama.cpp's, and decode what they encode.

use std::collections::BTreeSet;

use piebald::{
    io::{Access, Metadata},
    model::{Model, Tokenizer},
};

use super::{assert_refused, smallest, tokenizer_with};
use crate::support::{
    Random, llama_cpp, scratch,
    vocabulary::{self, CONTROL, NORMAL, USER_DEFINED, spell},
};

pub const TEXTS: &[&str] = &[
    "Hello, world! It's 2024; they'VE paid $1234567.89 for camelCaseWords and HTTPServer.",
    "  two spaces,   three,\ttab\n\nnew lines \n \r\n and a trailing run    ",
    "fn main() {\n    println!(\"{}\", a/b);\n}\n//\n/path",
    "naïve café Ελληνικά 日本語のテキスト 한국어 🦀👩‍👩‍👧 ½ ٣٤٥",
    "unmergeable",
    "a<|im_start|>b <|im_end|> c<think>d<s> e</s>f",
    " ",
    "",
];

/// Text whose combining marks only some families keep with their letters.
const MARKS: &str = "e\u{301}cole नमस्ते";

/// The names of one rule.
const GPT4O: [&str; 4] = ["gpt-4o", "llama4", "kanana2", "minimax-m2"];

fn corpus() -> Vec<&'static str> {
    TEXTS.iter().copied().chain([MARKS]).collect()
}

/// Every run of up to five bytes in the texts merges, so any misplaced word boundary changes the tokens.
fn eager_byte_pairs(metadata: &mut Metadata, pre_tokenizer: &str) {
    let mut merges = Vec::new();
    // This llama.cpp merges even a word that is a token under `gpt-4o`, which is the same only for two bytes.
    for len in 2..=if GPT4O.contains(&pre_tokenizer) { 2 } else { 5 } {
        let runs: BTreeSet<_> = corpus().into_iter().flat_map(|text| text.as_bytes().windows(len)).collect();
        // llama.cpp takes any token spelled `</s>` for a control token.
        let runs = runs.into_iter().filter(|run| !run.windows(2).any(|pair| pair == b"/s"));
        merges.extend(runs.map(|run| (spell(&run[..len / 2]), spell(&run[len / 2..]))));
    }
    vocabulary::byte_pairs(
        metadata,
        &merges,
        &[("unmergeable".into(), NORMAL), ("<think>".into(), USER_DEFINED)],
    );
    metadata.set("tokenizer.ggml.pre", pre_tokenizer);
}

/// Pieces for the texts' ASCII, with many equal scores. Everything else falls back to bytes.
pub fn sentencepiece(metadata: &mut Metadata) {
    const UNKNOWN: i32 = 2;
    const BYTE: i32 = 6;
    let mut tokens = vec![("<unk>".to_owned(), UNKNOWN), ("<s>".into(), CONTROL), ("</s>".into(), CONTROL)];
    tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), BYTE)));
    tokens.push(("<think>".into(), USER_DEFINED));
    let runs = (1..=4).flat_map(|len| TEXTS.iter().flat_map(move |text| text.as_bytes().windows(len)));
    let pieces: BTreeSet<_> = runs
        .filter(|run| run.iter().all(|byte| matches!(byte, b' '..=b'~') && *byte != b'>'))
        .map(|run| String::from_utf8_lossy(run).replace(' ', "▁"))
        .collect();
    tokens.extend(pieces.into_iter().map(|piece| (piece, NORMAL)));

    let mut random = Random::new(3);
    let scores: Vec<f32> = tokens.iter().map(|_| -1.0 - random.below(6) as f32).collect();
    let (tokens, kinds): (Vec<String>, Vec<i32>) = tokens.into_iter().unzip();
    metadata.retain(|key| !key.starts_with("tokenizer."));
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.scores", scores);
}

/// Our tokens for the corpus, once they have been checked against llama.cpp's.
#[track_caller]
fn checked_tokens(label: &str, edit: impl FnOnce(&mut Metadata)) -> Vec<Vec<u32>> {
    let folder = scratch();
    let mut contents = smallest().build();
    edit(&mut contents.metadata);
    let path = contents.write(folder.path().join("model.gguf"));
    let tokenizer = Model::open(&path, Access::Map).unwrap().tokenizer().unwrap();
    let ours: Vec<_> = corpus().into_iter().map(|text| tokenizer.encode_raw(text).unwrap()).collect();
    let theirs = llama_cpp::tokenize(&path, &corpus());
    let label = if GPT4O.contains(&label) { "gpt-4o" } else { label };
    for (index, text) in corpus().into_iter().enumerate() {
        // This llama.cpp approximates two patterns without their marks, and merges every word under `gpt-4o`. Ours
        // are the publishers' own rules.
        if !matches!((label, text), ("tekken" | "gpt-4o", MARKS) | ("gpt-4o", "unmergeable")) {
            assert_eq!(ours[index], theirs[index], "{label}: {text:?}");
        }
    }
    ours
}

#[test]
fn every_pre_tokenizer_agrees_with_llama_cpp() {
    let check = |name: &str| checked_tokens(name, |metadata| eager_byte_pairs(metadata, name));
    let families =
        ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "tekken", "qwen2", "qwen35", "gpt-4o"].map(check);
    assert_eq!(
        BTreeSet::from_iter(&families).len(),
        families.len(),
        "the texts must tell the families apart"
    );
    // The refusal of an unknown name lists the known ones. A file with an empty name has none.
    let refusal =
        tokenizer_with(|metadata| metadata.set("tokenizer.ggml.pre", "?")).err().unwrap().to_string();
    let names: Vec<_> = refusal.split_once("pre-tokenizers are ").unwrap().1.split(", ").collect();
    assert!(["pixtral", "falcon3"].iter().all(|name| names.contains(name)), "{names:?}");
    names.into_iter().chain([""]).for_each(|name| drop(check(name)));
}

#[test]
fn sentencepiece_agrees_with_llama_cpp() {
    let plain = checked_tokens("defaults", sentencepiece);
    let bare = checked_tokens("no prefix", |metadata| {
        sentencepiece(metadata);
        metadata.set("tokenizer.ggml.add_space_prefix", false);
        metadata.set("tokenizer.ggml.add_bos_token", false);
    });
    assert_eq!((plain[0][0], bare[0].contains(&1)), (1, false));
}

/// Gemma 4's kind of vocabulary: the pieces of [`sentencepiece`], with merges in place of scores.
fn character_pairs(metadata: &mut Metadata) {
    sentencepiece(metadata);
    let mut tokens: Vec<String> = metadata.required("tokenizer.ggml.tokens").unwrap();
    let mut kinds: Vec<i32> = metadata.required("tokenizer.ggml.token_type").unwrap();
    tokens.extend(["\n", "\n\n"].map(String::from));
    kinds.resize(tokens.len(), NORMAL);
    let pieces = tokens.iter().zip(&kinds).filter(|(_, kind)| **kind == NORMAL);
    let merges = pieces.filter_map(|(piece, _)| {
        let (middle, _) = piece.char_indices().nth(piece.chars().count() / 2).filter(|&(at, _)| at > 0)?;
        Some(format!("{} {}", &piece[..middle], &piece[middle..]))
    });
    metadata.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    metadata.retain(|key| key != "tokenizer.ggml.scores");
    metadata.set("tokenizer.ggml.model", "gemma4");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.bos_token_id", 1u32);
    metadata.set("tokenizer.ggml.add_bos_token", false);
}

#[test]
fn gemma4s_merges_agree_with_llama_cpp_and_always_open_the_text() {
    let tokens = checked_tokens("gemma4", character_pairs);
    assert!(tokens.iter().all(|tokens| tokens[0] == 1));
    let tokenizer = tokenizer_with(character_pairs).unwrap();
    assert_eq!([1, 3].map(|text| tokenizer.decode(&tokens[text])), [TEXTS[1], TEXTS[3]]);
}

fn streamed(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    let mut stream = tokenizer.stream();
    let mut pieces: Vec<_> = tokens.iter().map(|&token| stream.push(token)).collect();
    pieces.push(stream.finish());
    pieces
}

#[test]
fn streaming_gives_back_the_text_in_whole_characters() {
    let byte_pairs = tokenizer_with(|metadata| eager_byte_pairs(metadata, "qwen2")).unwrap();
    let sentencepiece = tokenizer_with(sentencepiece).unwrap();
    for text in corpus().into_iter().filter(|text| !text.is_empty()) {
        assert_eq!(streamed(&byte_pairs, &byte_pairs.encode(text).unwrap()).concat(), text);
        assert_eq!(
            streamed(&sentencepiece, &sentencepiece.encode(text).unwrap()).concat(),
            format!(" {text}")
        );
    }
}

#[test]
fn streaming_holds_back_only_what_may_still_become_a_character() {
    let tokenizer = tokenizer_with(|_| {}).unwrap();
    assert_eq!(streamed(&tokenizer, &[0xF0, 0x9F, 0xA6, 0x80]), ["", "", "", "🦀", ""]);
    assert_eq!(
        streamed(&tokenizer, &[0xFF, 0xE6, 0x41, 0xE6, 0x97]),
        ["\u{FFFD}", "", "\u{FFFD}A", "", "", "\u{FFFD}"]
    );
    assert_eq!(tokenizer.decode(&[0x41, vocabulary::TURN_START, 1_000_000, 0x42]), "AB");
}

#[test]
fn an_answer_ends_at_the_end_of_a_turn_or_of_a_document() {
    let tokenizer = tokenizer_with(|_| {}).unwrap();
    let ends: Vec<_> = (0..384).filter(|&token| tokenizer.is_end(token)).collect();
    assert_eq!(ends, [vocabulary::END_OF_TEXT, vocabulary::TURN_END]);
}

/// llama.cpp's ends are known by their spellings, whatever their type, or by a key.
#[test]
fn an_answer_ends_where_llama_cpp_ends_it() {
    let spellings =
        ["<|end|>", "<EOT>", "<｜end▁of▁sentence｜>", "<|file_sep|>", "<|eot_id|>", "<|fim_pad|>"];
    for kind in [NORMAL, CONTROL, USER_DEFINED] {
        let extra: Vec<_> =
            spellings.iter().chain(&["<a>", "<b>", "<c>"]).map(|&token| (token.to_owned(), kind)).collect();
        let tokenizer = tokenizer_with(|metadata| {
            vocabulary::byte_pairs(metadata, &[], &extra);
            metadata.set("tokenizer.ggml.fim_rep_token_id", 265u32);
            metadata.set("tokenizer.ggml.eos_token_ids", vec![266i32]);
        })
        .unwrap();
        assert_eq!(tokenizer.end_tokens(), [256, 258, 259, 260, 261, 262, 263, 264, 265, 266]);
        assert_eq!(tokenizer.encode_raw("<|end|>").unwrap(), [259]);
        assert_eq!(tokenizer.decode(&[259]), "");
    }
    for (kind, ends) in [(CONTROL, true), (NORMAL, false), (USER_DEFINED, false)] {
        let html = tokenizer_with(|metadata| vocabulary::byte_pairs(metadata, &[], &[("</s>".into(), kind)]));
        assert_eq!(html.unwrap().is_end(259), ends);
    }
}

#[test]
fn words_are_still_cut_after_a_million_spaces() {
    let merges = [("Ġ".to_owned(), "Ġ".to_owned())];
    let tokenizer = tokenizer_with(|metadata| vocabulary::byte_pairs(metadata, &merges, &[])).unwrap();
    let tokens = tokenizer.encode(&(" ".repeat(1_000_010) + "x  y")).unwrap();
    assert_eq!(tokens[500_003..], [259, 32, 32, 120, 32, 32, 121]);
}

#[test]
fn the_marks_between_an_answers_sections_are_printed_and_do_not_end_it() {
    let controls = ["<|channel|>", "<|end|>", "<channel|>", "<|return|>", "<|call|>", "<turn|>"];
    let extra = controls.map(|token| (token.to_owned(), CONTROL));
    let tokenizer = tokenizer_with(|metadata| vocabulary::byte_pairs(metadata, &[], &extra)).unwrap();
    let tokens: Vec<_> = (259..265).collect();
    assert_eq!(tokenizer.decode(&tokens), controls[..3].concat());
    assert!(tokens.iter().all(|&token| tokenizer.is_end(token) == (token >= 262)));
    assert!(tokenizer.encode(&controls.concat()).unwrap().iter().all(|&token| token < 256));
}

#[test]
fn an_unknown_or_damaged_vocabulary_is_an_error() {
    let with = |key: &str, value: piebald::io::Value| tokenizer_with(|metadata| metadata.set(key, value));
    assert_refused(with("tokenizer.ggml.pre", "falcon".into()), &["\"falcon\"", "llama-bpe", "qwen2"]);
    assert_refused(with("tokenizer.ggml.model", "bert".into()), &["\"bert\"", "gpt2", "llama"]);
    assert_refused(with("tokenizer.ggml.merges", vec!["a 🦀".to_owned()].into()), &["a 🦀"]);
    assert_refused(with("tokenizer.ggml.token_type", vec![1i32].into()), &["token_type", "384"]);
    assert_refused(with("tokenizer.ggml.eos_token_id", 384u32.into()), &["eos_token_id", "384"]);
    let without = |prefix: &str| tokenizer_with(|metadata| metadata.retain(|key| !key.starts_with(prefix)));
    assert_refused(without("tokenizer."), &["no tokenizer"]);
}

/// Such a text is encoded in stretches. Its one long word leaves no place to cut for a while.
#[test]
fn a_long_text_has_the_tokens_that_llama_cpp_gives_it_whole() {
    let mut random = Random::new(5);
    let mut mixed = |count| (0..count).map(|_| TEXTS[random.below(TEXTS.len())]).collect::<String>();
    let text = [mixed(4000), "7".repeat(500), "unmergeable".repeat(7000), mixed(4000)].concat();
    assert!(text.len() > 400_000);
    for family in ["gpt-2", "llama-bpe", "sentencepiece"] {
        let (folder, mut contents) = (scratch(), smallest().build());
        match family {
            "sentencepiece" => sentencepiece(&mut contents.metadata),
            _ => eager_byte_pairs(&mut contents.metadata, family),
        }
        let path = contents.write(folder.path().join("model.gguf"));
        let tokenizer = Model::open(&path, Access::Map).unwrap().tokenizer().unwrap();
        let (ours, theirs) =
            (tokenizer.encode_raw(&text).unwrap(), llama_cpp::tokenize(&path, &[&text]).remove(0));
        let same = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
        let around = |tokens: &[u32]| {
            tokens[same.saturating_sub(5)..]
                .iter()
                .take(10)
                .map(|&token| tokenizer.decode(&[token]))
                .collect::<Vec<_>>()
        };
        assert!(ours == theirs, "{family}, token {same}: {:?} for {:?}", around(&ours), around(&theirs));
    }
}
