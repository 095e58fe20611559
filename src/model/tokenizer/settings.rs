//! What the files beside `tokenizer.json` change in its rules, as `transformers` applies them.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use serde_json::{Map, Value};
use tokenizers::{
    AddedToken, NormalizerWrapper, PreTokenizerWrapper,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use super::Spelling;
use crate::{Error, Result, io};

/// `tokenizer_config.json`, with what older folders keep in `special_tokens_map.json` and `added_tokens.json`.
pub(super) fn read(folder: &Path) -> Result<Value> {
    let mut settings = read_if_present(&folder.join("tokenizer_config.json"))?;
    if !settings.contains_key("added_tokens_decoder") {
        settings.extend(read_if_present(&folder.join("special_tokens_map.json"))?);
        let added = read_if_present(&folder.join("added_tokens.json"))?;
        let by_id = added.into_iter().map(|(spelling, id)| (id.to_string(), Value::from(spelling)));
        settings.insert("added_tokens_decoder".into(), by_id.collect());
    }
    Ok(settings.into())
}

pub(super) fn read_if_present(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { io::read_json(path) } else { Ok(Map::new()) }
}

/// A token is given by its spelling, alone or in an object.
pub(super) fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|spelling| !spelling.is_empty())
}

/// The tokens that have names, such as `pad_token`, in the order in which `transformers` adds them.
pub(super) fn named_tokens(settings: &Value) -> Vec<(&str, &Value)> {
    const USUAL: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
    let places = [settings, &settings["extra_special_tokens"], &settings["model_specific_special_tokens"]];
    let all =
        places.into_iter().filter_map(Value::as_object).flatten().map(|(name, token)| (name.as_str(), token));
    let mut named: Vec<_> =
        all.filter(|(name, token)| name.ends_with("_token") && spelling(token).is_some()).collect();
    named.sort_by_key(|(name, _)| {
        USUAL.iter().position(|usual| name.strip_prefix(usual) == Some("_token")).unwrap_or(USUAL.len())
    });
    named
}

/// Adds the tokens that the settings declare, as far as the embeddings have `rows` for them.
pub(super) fn add_tokens(
    pipeline: &mut tokenizers::Tokenizer,
    settings: &Value,
    rows: usize,
    folder: &Path,
) -> Result<()> {
    let mut declared = Vec::new();
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let found = id.parse::<u32>().ok().filter(|_| spelling(token).is_some());
        let id = found.ok_or_else(|| {
            Error::format(folder, format!("the added token {token} needs a spelling and an id, not {id:?}"))
        })?;
        declared.push((Some(id), token));
    }
    declared.sort_by_key(|&(id, _)| id);
    let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| settings[key].as_array());
    let special = named_tokens(settings)
        .into_iter()
        .map(|(_, token)| token)
        .chain(lists.into_iter().flatten().flatten());

    let added = pipeline.get_added_vocabulary();
    let mut next = pipeline.get_vocab_size(true) as u32;
    let mut changes = BTreeMap::<u32, AddedToken>::new();
    let mut new_ids = HashMap::new();
    for (declared_id, token) in declared.into_iter().chain(special.map(|token| (None, token))) {
        let Some(content) = spelling(token) else { continue };
        let id = pipeline.token_to_id(content).unwrap_or_else(|| {
            *new_ids.entry(content).or_insert_with(|| {
                next += 1;
                next - 1
            })
        });
        if let Some(declared_id) = declared_id.filter(|&declared_id| declared_id != id) {
            tracing::warn!(
                "the tokenizer's settings give {content:?} the id {declared_id}, but its vocabulary makes that {id}"
            );
        }
        let known = changes.get(&id).or(added.get_added_tokens_decoder().get(&id)).cloned();
        let is_special = declared_id.is_none() || token["special"] == true;
        let wanted = match known {
            Some(known) if declared_id.is_none() || token.is_string() => {
                AddedToken { special: known.special || is_special, ..known }
            }
            _ => AddedToken {
                content: content.to_owned(),
                single_word: token["single_word"] == true,
                lstrip: token["lstrip"] == true,
                rstrip: token["rstrip"] == true,
                normalized: token["normalized"].as_bool().unwrap_or(!is_special),
                special: is_special,
            },
        };
        changes.insert(id, wanted);
    }
    changes.retain(|&id, token| {
        (id as usize) < rows && added.get_added_tokens_decoder().get(&id) != Some(token)
    });
    if !changes.is_empty() {
        pipeline
            .add_tokens(changes.into_values())
            .map_err(|error| Error::format(folder, error.to_string()))?;
    }
    Ok(())
}

/// Llama's and GPT-2's classes of tokenizer take from the settings where a space is put before the text.
pub(super) fn place_spaces(
    pipeline: &mut tokenizers::Tokenizer,
    spelling: Spelling,
    settings: &Value,
) -> tokenizers::Result<()> {
    let class = settings["tokenizer_class"].as_str().unwrap_or_default();
    let (space_first, legacy) = (settings["add_prefix_space"].as_bool(), settings["legacy"].as_bool());
    if class.starts_with("LlamaTokenizer") && spelling == Spelling::SentencePiece {
        let scheme = match (space_first, legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            (_, Some(false)) => PrependScheme::First,
            (_, None) => return Ok(()),
        };
        pipeline.with_normalizer(None::<NormalizerWrapper>)?;
        pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    } else if let (Some(&PreTokenizerWrapper::ByteLevel(bytes)), Some(space_first)) =
        (pipeline.get_pre_tokenizer(), space_first)
        && class.starts_with("GPT2Tokenizer")
    {
        pipeline.with_pre_tokenizer(Some(bytes.add_prefix_space(space_first)));
    }
    Ok(())
}
