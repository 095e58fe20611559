//! Reads the tokenizer of a Hugging Face folder: `tokenizer.json`, and the settings in the files beside it.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{DecoderWrapper, Encoding, Token};

use super::{
    Roles, Spelling, Tokenizer,
    settings::{self, read_if_present},
    template::{DEFAULT, TOOL_USE, Templates},
};
use crate::{Error, Result, io};

impl Tokenizer {
    /// The tokenizer in `folder`, for embeddings of so many `rows`.
    pub(in crate::model) fn from_folder(folder: &Path, rows: usize) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        if !path.exists() {
            let reason =
                "it has no tokenizer.json; saving the tokenizer again with `transformers` writes one";
            return Err(Error::format(folder, reason));
        }
        let mut pipeline = read_pipeline(&path)?;
        let spelling = pipeline.get_decoder().and_then(spelling).ok_or_else(|| {
            Error::format(
                &path,
                "unknown kind of decoder; the kinds are ByteLevel, and Metaspace or ByteFallback",
            )
        })?;
        let malformed = |error: tokenizers::Error| Error::format(&path, error.to_string());
        let settings = settings::read(folder)?;
        settings::place_spaces(&mut pipeline, spelling, &settings).map_err(malformed)?;
        settings::add_tokens(&mut pipeline, &settings, rows, folder)?;
        let model = Value::from(read_if_present(&folder.join("config.json"))?);
        let generation = Value::from(read_if_present(&folder.join("generation_config.json"))?);
        // A multimodal model keeps these among the settings of its text model.
        let model_ids = |key: &str| ids(&model[key]).chain(ids(&model["text_config"][key]));

        // A token is named by its spelling, or else by its id in config.json.
        let token = |role: &str| {
            let spelling = settings::spelling(&settings[format!("{role}_token")]);
            let id = spelling.and_then(|spelling| pipeline.token_to_id(spelling));
            id.or_else(|| model_ids(&format!("{role}_token_id")).next())
        };
        let (opening, closing) = frame(&pipeline).map_err(malformed)?;
        let bos = token("bos").or(opening.first().copied());
        if !closing.is_empty() || settings["add_eos_token"] == true {
            super::warn_of_closing_token();
        }
        if !opening.is_empty() && opening != bos.as_slice() {
            tracing::warn!(
                "tokenizer.json opens each text with the tokens {opening:?}, which is not supported; they are left out"
            );
        }
        // Gemma 4 needs its opening token, which its tokenizer may leave to the chat template.
        let needs_bos = model["model_type"].as_str().is_some_and(|name| name.starts_with("gemma4"));
        let roles = Roles {
            bos,
            eos: token("eos"),
            add_bos: needs_bos
                || settings["add_bos_token"].as_bool().unwrap_or(opening.first() == bos.as_ref()),
            stops: model_ids("eos_token_id").chain(ids(&generation["eos_token_id"])).collect(),
        };
        let mut tokenizer = Self::new(pipeline, spelling, roles).map_err(malformed)?;
        for (name, token) in settings::named_tokens(&settings) {
            tokenizer.templates.tokens.insert(name.to_owned(), settings::spelling(token).into());
        }
        read_templates(folder, &settings, &mut tokenizer.templates)?;
        Ok(tokenizer)
    }
}

fn read_pipeline(path: &Path) -> Result<tokenizers::Tokenizer> {
    let text = io::read_text(path)?;
    check_merges(&text).map_err(|reason| Error::format(path, reason))?;
    let mut pipeline: tokenizers::Tokenizer =
        text.parse().map_err(|error: tokenizers::Error| Error::format(path, error.to_string()))?;
    // These are left over from training, and would hide the token that opens a sequence.
    pipeline
        .with_padding(None)
        .with_truncation(None)
        .map_err(|error| Error::format(path, error.to_string()))?;
    Ok(pipeline)
}

/// The tokens that the pipeline puts before a text, and after it.
fn frame(pipeline: &tokenizers::Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let framed = pipeline.post_process(text, None, true)?;
    let mut sides = framed.get_ids().split(|&token| token == TEXT).map(<[u32]>::to_vec);
    Ok((sides.next().unwrap_or_default(), sides.next().unwrap_or_default()))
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

/// The token ids in a setting that holds none, one or a list.
fn ids(setting: &Value) -> impl Iterator<Item = u32> {
    let list = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
    list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok())
}

/// A template's own file counts for more than the settings, and those for more than a processor's `chat_template.json`.
fn read_templates(folder: &Path, settings: &Value, templates: &mut Templates) -> Result<()> {
    let processor = read_if_present(&folder.join("chat_template.json"))?.into();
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
