//! Reads the tokenizer of a Hugging Face folder: `tokenizer.json`, and the settings in the files beside it.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::DecoderWrapper;

use super::{
    Roles, Spelling, Tokenizer,
    template::{DEFAULT, TOOL_USE, Templates},
};
use crate::{Error, Result, io};

impl Tokenizer {
    /// The tokenizer in `folder`.
    pub(in crate::model) fn from_folder(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        if !path.exists() {
            let reason =
                "it has no tokenizer.json; saving the tokenizer again with `transformers` writes one";
            return Err(Error::format(folder, reason));
        }
        let pipeline = read_pipeline(&path)?;
        let spelling = pipeline.get_decoder().and_then(spelling).ok_or_else(|| {
            Error::format(
                &path,
                "unknown kind of decoder; the kinds are ByteLevel, and Metaspace or ByteFallback",
            )
        })?;
        let settings = read_if_present(&folder.join("tokenizer_config.json"))?;
        let model = read_if_present(&folder.join("config.json"))?;
        let generation = read_if_present(&folder.join("generation_config.json"))?;
        // A multimodal model keeps these among the settings of its text model.
        let model_ids = |key: &str| ids(&model[key]).chain(ids(&model["text_config"][key]));

        // A token is named by its spelling, alone or in an object, or else by its id in config.json.
        let token = |role: &str| {
            let named = &settings[format!("{role}_token")];
            let spelling = named.as_str().or(named["content"].as_str());
            let id = spelling.and_then(|spelling| pipeline.token_to_id(spelling));
            id.or_else(|| model_ids(&format!("{role}_token_id")).next())
        };
        let bos = token("bos");
        let opening =
            pipeline.encode_fast("", true).map_err(|error| Error::format(&path, error.to_string()))?;
        // Gemma 4 needs its opening token, which its tokenizer may leave to the chat template.
        let needs_bos = model["model_type"].as_str().is_some_and(|name| name.starts_with("gemma4"));
        let roles = Roles {
            bos,
            eos: token("eos"),
            add_bos: needs_bos
                || settings["add_bos_token"].as_bool().unwrap_or(opening.get_ids().first() == bos.as_ref()),
            stops: model_ids("eos_token_id").chain(ids(&generation["eos_token_id"])).collect(),
        };
        let mut tokenizer =
            Self::new(pipeline, spelling, roles).map_err(|error| Error::format(&path, error.to_string()))?;
        read_templates(folder, &settings, &mut tokenizer.templates)?;
        Ok(tokenizer)
    }
}

fn read_pipeline(path: &Path) -> Result<tokenizers::Tokenizer> {
    let text = io::read_text(path)?;
    check_merges(&text).map_err(|reason| Error::format(path, reason))?;
    let mut pipeline: tokenizers::Tokenizer =
        text.parse().map_err(|error: tokenizers::Error| Error::format(path, error.to_string()))?;
    // Padding is a setting left over from training, and would hide the token that opens a sequence.
    pipeline.with_padding(None);
    Ok(pipeline)
}

/// Refuses a merge that is longer than every token, on which `tokenizers` would panic.
fn check_merges(text: &str) -> Result<(), String> {
    #[derive(Deserialize)]
    struct File {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        #[serde(default)]
        vocab: Value,
        #[serde(default)]
        merges: Vec<Merge>,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Merge {
        Line(String),
        Pair(String, String),
    }

    let File { model } = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let longest = model.vocab.as_object().and_then(|vocab| vocab.keys().map(String::len).max()).unwrap_or(0);
    for merge in model.merges {
        let joined = match merge {
            Merge::Line(line) if line.starts_with("#version") => continue,
            Merge::Line(line) => line.replacen(' ', "", 1),
            Merge::Pair(left, right) => left + &right,
        };
        if joined.len() > longest {
            return Err(format!("a merge makes {joined:?}, which is not a token"));
        }
    }
    Ok(())
}

fn spelling(decoder: &DecoderWrapper) -> Option<Spelling> {
    match decoder {
        DecoderWrapper::ByteLevel(_) => Some(Spelling::ByteLevel),
        DecoderWrapper::Metaspace(_) | DecoderWrapper::ByteFallback(_) => Some(Spelling::SentencePiece),
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().find_map(spelling),
        _ => None,
    }
}

fn read_if_present(path: &Path) -> Result<Value> {
    if path.exists() { io::read_json(path) } else { Ok(Value::Null) }
}

/// The token ids in a setting that holds none, one or a list.
fn ids(setting: &Value) -> impl Iterator<Item = u32> {
    let list = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
    list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok())
}

/// A template's own file counts for more than the settings, and those for more than a processor's `chat_template.json`.
fn read_templates(folder: &Path, settings: &Value, templates: &mut Templates) -> Result<()> {
    let processor = read_if_present(&folder.join("chat_template.json"))?;
    for (file, settings) in [("chat_template.json", &processor), ("tokenizer_config.json", settings)] {
        let named: Vec<_> = match &settings["chat_template"] {
            Value::Null => Vec::new(),
            Value::Array(list) => {
                list.iter().map(|entry| (entry["name"].as_str(), &entry["template"])).collect()
            }
            Value::Object(map) => map.iter().map(|(name, source)| (Some(name.as_str()), source)).collect(),
            source => vec![(Some(DEFAULT), source)],
        };
        for (name, source) in named {
            let (name, source) = name.zip(source.as_str()).ok_or_else(|| {
                Error::format(
                    folder.join(file),
                    "chat_template must be a text, or a list of names and templates",
                )
            })?;
            templates.insert(name, source, folder.join(file));
        }
    }
    for (name, file) in
        [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")]
    {
        let path = folder.join(file);
        if path.exists() {
            templates.insert(name, &io::read_text(&path)?, path);
        }
    }
    Ok(())
}
