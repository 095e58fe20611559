//! Describes a tokenizer from `tokenizer.json` in GGUF's `tokenizer.*` keys.
//!
//! GGUF names a tokenizer's rules instead of stating them, so one whose rules have no name is refused.

use std::{collections::HashMap, path::Path};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use super::{
    Spelling, Tokenizer, ends,
    gguf::{
        ALL_ENDS, CONTROL, NAMED_TEMPLATE, NAMED_TOKENS, NORMAL, TEMPLATE, UNKNOWN, USER_DEFINED, token_key,
    },
    stream::sentencepiece_byte,
    template::DEFAULT,
    word_rules::{GPT2_WORDS, WORD_RULES},
};
use crate::{Error, Result, io::Metadata};

// Further values of `tokenizer.ggml.token_type`.
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// Texts on which a tokenizer is compared with what GGUF makes of it.
const SAMPLES: &[&str] =
    &["It's 2024, isn't it?\n\n\tf(a_b) {    return  1.5; }  ", "naïve 日本語 🦀", " a", "  a  b"];

/// The parts of `tokenizer.json` that matter here.
#[derive(Deserialize)]
struct Description {
    normalizer: Value,
    pre_tokenizer: Value,
    model: BytePairs,
}

#[derive(Deserialize)]
struct BytePairs {
    merges: Vec<(String, String)>,
    unk_token: Option<String>,
    ignore_merges: bool,
}

impl Tokenizer {
    /// Sets the keys, for a model whose embeddings have `vocabulary` rows.
    pub(in crate::model) fn export(&self, vocabulary: usize, metadata: &mut Metadata) -> Result<()> {
        let description = serde_json::to_value(&self.pipeline).and_then(Description::deserialize);
        let description = description.map_err(|_| refuse("its model is not BPE"))?;
        let unknown =
            description.model.unk_token.as_deref().and_then(|token| self.pipeline.token_to_id(token));
        let (tokens, kinds) = self.token_table(vocabulary, unknown)?;
        match self.spelling {
            Spelling::ByteLevel => description.export_byte_pairs(metadata)?,
            Spelling::SentencePiece => description.export_sentencepiece(&tokens, metadata)?,
        }
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", kinds);

        let mut stops = self.roles.stops.clone();
        stops.sort_unstable();
        stops.dedup();
        stops.retain(|&stop| Some(stop) != self.roles.eos);
        stops.retain(|&stop| (stop as usize) < vocabulary);
        if stops.len() > 2 {
            metadata.set(
                ALL_ENDS,
                stops.iter().chain(&self.roles.eos).map(|&stop| stop as i32).collect::<Vec<_>>(),
            );
        }
        // llama.cpp finds the others by itself, so its two keys go to those that it wouldn't.
        stops.sort_by_key(|&stop| !self.piece(stop).is_some_and(|spelling| ends::is_known(&spelling)));
        let (eot, eom) = (stops.pop(), stops.pop());
        if stops.last().and_then(|&stop| self.piece(stop)).is_some_and(|spelling| !ends::is_known(&spelling))
        {
            tracing::warn!(
                "llama.cpp has keys for three end tokens, so it may not stop at the tokens {stops:?}"
            );
        }
        let named = NAMED_TOKENS.map(|(variable, role)| {
            let spelling = self.templates.tokens.get(variable).and_then(Value::as_str);
            (role, spelling.and_then(|spelling| self.pipeline.token_to_id(spelling)))
        });
        let roles = [
            ("bos", self.roles.bos),
            ("eos", self.roles.eos),
            ("eot", eot),
            ("eom", eom),
            ("unknown", unknown),
        ];
        for (role, id) in named.into_iter().chain(roles) {
            if let Some(id) = id.filter(|&id| (id as usize) < vocabulary) {
                metadata.set(token_key(role), id);
            }
        }
        metadata.set("tokenizer.ggml.add_bos_token", self.roles.add_bos && self.roles.bos.is_some());
        for (name, source) in self.templates.iter() {
            metadata
                .set(if name == DEFAULT { TEMPLATE.into() } else { [NAMED_TEMPLATE, name].concat() }, source);
        }
        self.compare(&Self::from_gguf(metadata, Path::new("the new file"))?)
    }

    /// Warns if the `written` tokenizer gives other tokens. GGUF has no keys for some rules, such as a token that takes the
    /// spaces around it, or a space that is put before the text but not after each control token.
    fn compare(&self, written: &Self) -> Result<()> {
        let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let mut added: Vec<_> = added.iter().filter(|&(&id, _)| written.piece(id).is_some()).collect();
        added.sort_by_key(|&(id, _)| id);
        // One token stands for all that have its flags.
        added.dedup_by_key(|(_, token)| {
            [token.special, token.normalized, token.lstrip, token.rstrip, token.single_word]
        });
        let around = added
            .into_iter()
            .flat_map(|(_, AddedToken { content, .. })| [format!("a{content}a"), format!("a {content} a")]);
        for text in SAMPLES.iter().map(|&text| text.to_owned()).chain(around) {
            let (own, other) = (self.encode_raw(&text).ok(), written.encode_raw(&text).ok());
            if own != other {
                let (own, other) = (own.unwrap_or_default(), other.unwrap_or_default());
                tracing::warn!(
                    "GGUF can't hold all the tokenizer's rules: {text:?} has the tokens {own:?}, and will have {other:?}"
                );
                break;
            }
        }
        Ok(())
    }

    /// Each id's spelling and type. llama.cpp needs one for every row of the embeddings.
    fn token_table(&self, vocabulary: usize, unknown: Option<u32>) -> Result<(Vec<String>, Vec<i32>)> {
        let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder();
        // Gemma 3's text models have no row for the image token, which the whole family's tokenizer has.
        let is_needed = |id: &u32| added.get(id).is_none_or(|added| added.content != "<image_soft_token>");
        let highest = self.pipeline.get_vocab(true).into_values().filter(is_needed).max().unwrap_or(0);
        if highest as usize >= vocabulary {
            return Err(refuse(format!(
                "it has a token {highest}, but the embeddings have {vocabulary} rows"
            )));
        }
        let is_sentencepiece = self.spelling == Spelling::SentencePiece;
        let entry = |id: u32| {
            let Some(token) = self.pipeline.id_to_token(id) else { return (format!("[PAD{id}]"), UNUSED) };
            let kind = match added.get(&id) {
                _ if is_sentencepiece && Some(id) == unknown => UNKNOWN,
                Some(added) if added.special => CONTROL,
                // llama.cpp would print it as it is spelled. Merges lead to it in any case.
                Some(added) if is_sentencepiece && added.content.contains('▁') => NORMAL,
                Some(_) => USER_DEFINED,
                None if is_sentencepiece && sentencepiece_byte(&token).is_some() => BYTE,
                None => NORMAL,
            };
            // The pipeline may know an added token by its normalised spelling.
            (added.get(&id).map_or(token, |added| added.content.clone()), kind)
        };
        Ok((0..vocabulary as u32).map(entry).unzip())
    }
}

impl Description {
    fn export_byte_pairs(&self, metadata: &mut Metadata) -> Result<()> {
        match steps(&self.normalizer)[..] {
            [] => {}
            [step] if step["type"] == "NFC" => {
                tracing::warn!("GGUF can't ask for NFC, so decomposed accents will be tokenized as they are");
            }
            _ => return Err(refuse(format!("it has the normalizer {}", self.normalizer))),
        }
        let patterns = word_patterns(&self.pre_tokenizer);
        let whole_words = self.model.ignore_merges;
        let rule = WORD_RULES
            .iter()
            .find(|rule| patterns.as_deref() == Some(rule.patterns) && rule.whole_words == whole_words);
        let rule = rule.ok_or_else(|| {
            let names: Vec<_> = WORD_RULES.iter().map(|rule| rule.names[0]).collect();
            refuse(format!("its pre-tokenizer is none of {}: {}", names.join(", "), self.pre_tokenizer))
        })?;
        let merges = self.model.merges.iter().map(|(left, right)| format!("{left} {right}"));
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", rule.names[0]);
        metadata.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
        Ok(())
    }

    /// SentencePiece merges the pair whose piece scores highest, so the order of the merges gives scores.
    fn export_sentencepiece(&self, tokens: &[String], metadata: &mut Metadata) -> Result<()> {
        let mut space_first = false;
        let mut has_spaces = true;
        for step in [steps(&self.normalizer), steps(&self.pre_tokenizer)].concat() {
            match step["type"].as_str() {
                Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => {
                    has_spaces = false
                }
                Some("Split")
                    if step["pattern"]["String"] == " " && step["invert"] == false && !has_spaces => {}
                Some("Prepend") if step["prepend"] == "▁" => space_first = true,
                Some("Metaspace") if step["replacement"] == "▁" => {
                    space_first |= step["prepend_scheme"] != "never"
                }
                _ => return Err(refuse(format!("it has the step {step}"))),
            }
        }
        let mut ranks = HashMap::new();
        for (left, right) in &self.model.merges {
            let next = ranks.len();
            ranks.entry(format!("{left}{right}")).or_insert(next);
        }
        let scores = tokens.iter().map(|token| -(ranks.get(token).copied().unwrap_or(ranks.len()) as f32));
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", scores.collect::<Vec<_>>());
        metadata.set("tokenizer.ggml.add_space_prefix", space_first);
        Ok(())
    }
}

/// The steps of a normalizer or pre-tokenizer, with sequences flattened.
fn steps(stage: &Value) -> Vec<&Value> {
    match stage["normalizers"].as_array().or(stage["pretokenizers"].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

/// The patterns that a pre-tokenizer cuts words with, in turn, if it does nothing else.
fn word_patterns(pre_tokenizer: &Value) -> Option<Vec<&str>> {
    let mut patterns = Vec::new();
    for step in steps(pre_tokenizer) {
        match step["type"].as_str()? {
            "Digits" if step["individual_digits"] == true => patterns.push(r"\p{N}"),
            "Split" if step["behavior"] == "Isolated" && step["invert"] == false => {
                patterns.push(step["pattern"]["Regex"].as_str()?)
            }
            "ByteLevel" if step["add_prefix_space"] == false => {
                patterns.extend((step["use_regex"] == true).then_some(GPT2_WORDS));
            }
            _ => return None,
        }
    }
    Some(patterns)
}

fn refuse(reason: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("the tokenizer can't be written to GGUF: {reason}"))
}
