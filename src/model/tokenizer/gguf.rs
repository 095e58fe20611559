//! Builds a tokenizer from the `tokenizer.*` keys of a GGUF file.

use std::{collections::HashMap, path::Path};

use tokenizers::{
    AddedToken, SplitDelimiterBehavior,
    models::bpe::{BPE, BpeBuilder, Vocab},
    normalizers::{self, Prepend, Replace},
    pre_tokenizers::{
        self,
        byte_level::ByteLevel,
        split::{Split, SplitPattern},
    },
};

use super::{
    Roles, SentencePiece, Spelling, Tokenizer,
    stream::sentencepiece_byte,
    template::DEFAULT,
    word_rules::{GUESS, WORD_RULES, WordRule},
};
use crate::{
    Error, Result,
    io::{Metadata, Value},
};

// The values of `tokenizer.ggml.token_type`.
pub(super) const NORMAL: i32 = 1;
pub(super) const UNKNOWN: i32 = 2;
pub(super) const CONTROL: i32 = 3;
pub(super) const USER_DEFINED: i32 = 4;

/// Ollama's key for the tokens that end an answer, of which llama.cpp's keys hold three.
pub(super) const ALL_ENDS: &str = "tokenizer.ggml.eos_token_ids";

pub(super) const TEMPLATE: &str = "tokenizer.chat_template";
/// Starts the key of each other template.
pub(super) const NAMED_TEMPLATE: &str = "tokenizer.chat_template.";

/// What templates call a token, and what GGUF does, misspelling included.
pub(super) const NAMED_TOKENS: [(&str, &str); 4] =
    [("unk_token", "unknown"), ("pad_token", "padding"), ("sep_token", "seperator"), ("mask_token", "mask")];

pub(super) fn token_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

impl Tokenizer {
    /// The tokenizer that `metadata`, from the file at `path`, describes.
    pub(in crate::model) fn from_gguf(metadata: &Metadata, path: &Path) -> Result<Self> {
        let kind = metadata.optional::<&str>("tokenizer.ggml.model")?;
        let mut tokenizer = match kind {
            Some("gpt2") => Vocabulary::read(metadata, path)?.byte_pairs(),
            Some("llama") => Vocabulary::read(metadata, path)?.sentencepiece(),
            Some("gemma4") => Vocabulary::read(metadata, path)?.character_pairs(),
            None | Some("none" | "no_vocab") => Err(Error::format(path, "the file has no tokenizer")),
            Some(other) => Err(Error::format(
                path,
                format!(
                    "unknown tokenizer {other:?}; the tokenizers are gpt2 and gemma4 (BPE), and llama (SentencePiece)"
                ),
            )),
        }?;
        if metadata.optional("tokenizer.ggml.add_eos_token")? == Some(true) {
            super::warn_of_closing_token();
        }
        for (variable, role) in NAMED_TOKENS {
            tokenizer.name_token(variable, metadata.get(&token_key(role)).and_then(Value::to));
        }
        for (key, _) in metadata.iter() {
            let name = if key == TEMPLATE { Some(DEFAULT) } else { key.strip_prefix(NAMED_TEMPLATE) };
            if let Some(name) = name {
                tokenizer.templates.insert(name, metadata.required(key)?, path);
            }
        }
        Ok(tokenizer)
    }
}

/// Has `pipeline` spell spaces as SentencePiece does.
fn mark_spaces(pipeline: &mut tokenizers::Tokenizer, space_first: bool) -> tokenizers::Result<()> {
    let mut steps = vec![Replace::new(" ", "▁")?.into()];
    steps.extend(space_first.then(|| Prepend::new("▁".into()).into()));
    pipeline.with_normalizer(Some(normalizers::Sequence::new(steps))).map(drop)
}

/// What every kind of vocabulary stores.
struct Vocabulary<'a> {
    metadata: &'a Metadata,
    path: &'a Path,
    tokens: Vec<&'a str>,
    kinds: Vec<i32>,
}

impl<'a> Vocabulary<'a> {
    fn read(metadata: &'a Metadata, path: &'a Path) -> Result<Self> {
        let tokens: Vec<&str> = metadata.required("tokenizer.ggml.tokens")?;
        let kinds =
            metadata.optional("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
        let vocabulary = Self { metadata, path, tokens, kinds };
        vocabulary.check_length("token_type", vocabulary.kinds.len())?;
        Ok(vocabulary)
    }

    /// The tokens with their merges.
    fn merging(&self) -> Result<BpeBuilder> {
        let ids = self.ids();
        let mut merges = Vec::new();
        for merge in self.metadata.required::<Vec<&str>>("tokenizer.ggml.merges")? {
            let (left, right) = merge
                .split_once(' ')
                .filter(|&(left, right)| {
                    [left, right, &[left, right].concat()].iter().all(|&part| ids.contains_key(part))
                })
                .ok_or_else(|| {
                    self.fault(format!("the merge {merge:?} doesn't join two tokens into a third"))
                })?;
            merges.push((left.to_owned(), right.to_owned()));
        }
        Ok(BPE::builder().vocab_and_merges(ids, merges))
    }

    /// Gemma 4's: merges over the whole text in SentencePiece's spelling. The model always needs its opening token.
    fn character_pairs(&self) -> Result<Tokenizer> {
        let pipeline =
            self.pipeline(self.merging()?.byte_fallback(true), |pipeline| mark_spaces(pipeline, false))?;
        self.tokenizer(
            pipeline,
            Spelling::SentencePiece,
            Roles { add_bos: true, ..self.roles(Roles::default())? },
        )
    }

    fn byte_pairs(&self) -> Result<Tokenizer> {
        let rule = self.word_rule()?;
        let pipeline = self.pipeline(self.merging()?.ignore_merges(rule.whole_words), |pipeline| {
            let mut steps = Vec::new();
            for &pattern in rule.patterns {
                steps.push(
                    Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)?
                        .into(),
                );
            }
            steps.push(ByteLevel::default().add_prefix_space(false).use_regex(false).into());
            pipeline.with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(steps)));
            Ok(())
        })?;
        let roles = self.roles(Roles { add_bos: rule.add_bos, ..Roles::default() })?;
        self.tokenizer(pipeline, Spelling::ByteLevel, roles)
    }

    fn word_rule(&self) -> Result<&'static WordRule> {
        let name = self.metadata.optional::<&str>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| {
            tracing::warn!(
                "tokenizer.ggml.pre is missing, so text is cut into words by llama.cpp's guess and answers may be worse; \
                 convert the model again with a current converter"
            );
            GUESS
        });
        WORD_RULES.iter().find(|rule| rule.names.contains(&name)).ok_or_else(|| {
            let names: Vec<_> = WORD_RULES.iter().flat_map(|rule| rule.names).copied().collect();
            self.fault(format!("unknown pre-tokenizer {name:?}; the pre-tokenizers are {}", names.join(", ")))
        })
    }

    fn sentencepiece(&self) -> Result<Tokenizer> {
        let scores: Vec<f32> = self.metadata.required("tokenizer.ggml.scores")?;
        self.check_length("scores", scores.len())?;
        let mut pieces = HashMap::new();
        let mut bytes = vec![self.token("unknown")?; 256];
        for (id, ((&token, &kind), &score)) in (0..).zip(self.tokens.iter().zip(&self.kinds).zip(&scores)) {
            if let Some(byte) = sentencepiece_byte(token) {
                bytes[usize::from(byte)] = Some(id);
            } else if matches!(kind, NORMAL | USER_DEFINED) {
                pieces.insert(token.to_owned(), (id, score));
            }
        }
        let space_first = self.metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let pipeline = self
            .pipeline(BPE::builder().vocab_and_merges(self.ids(), Vec::new()), |pipeline| {
                mark_spaces(pipeline, space_first)
            })?;
        let roles = self.roles(Roles { bos: Some(1), eos: Some(2), add_bos: true, stops: Vec::new() })?;
        let tokenizer = self.tokenizer(pipeline, Spelling::SentencePiece, roles)?;
        Ok(Tokenizer { sentencepiece: Some(SentencePiece { pieces, bytes }), ..tokenizer })
    }

    /// A pipeline around `model`, with the steps of `prepare`, that cuts out the control tokens first.
    fn pipeline(
        &self,
        model: BpeBuilder,
        prepare: impl FnOnce(&mut tokenizers::Tokenizer) -> tokenizers::Result<()>,
    ) -> Result<tokenizers::Tokenizer> {
        let tokens = self.tokens.iter().copied().zip(self.kinds.iter().copied());
        let added = tokens
            .filter(|&(_, kind)| matches!(kind, UNKNOWN | CONTROL | USER_DEFINED))
            .map(|(token, kind)| AddedToken::from(token, kind != USER_DEFINED).normalized(false));
        let build = || -> tokenizers::Result<_> {
            let mut pipeline = tokenizers::Tokenizer::new(model.build()?);
            prepare(&mut pipeline)?;
            pipeline.add_tokens(added)?;
            Ok(pipeline)
        };
        build().map_err(|error| self.malformed(error))
    }

    fn tokenizer(
        &self,
        pipeline: tokenizers::Tokenizer,
        spelling: Spelling,
        roles: Roles,
    ) -> Result<Tokenizer> {
        Tokenizer::new(pipeline, spelling, roles).map_err(|error| self.malformed(error))
    }

    fn malformed(&self, error: tokenizers::Error) -> Error {
        self.fault(format!("the tokenizer is malformed: {error}"))
    }

    fn ids(&self) -> Vocab {
        self.tokens.iter().map(|&token| token.to_owned()).zip(0..).collect()
    }

    fn roles(&self, defaults: Roles) -> Result<Roles> {
        let stops = ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"].map(|role| self.token(role).transpose());
        let mut stops: Vec<_> = stops.into_iter().flatten().collect::<Result<_>>()?;
        stops.extend(self.metadata.optional::<Vec<u32>>(ALL_ENDS)?.unwrap_or_default());
        Ok(Roles {
            bos: self.token("bos")?.or(defaults.bos),
            eos: self.token("eos")?.or(defaults.eos),
            add_bos: self.metadata.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(defaults.add_bos),
            stops,
        })
    }

    fn token(&self, role: &str) -> Result<Option<u32>> {
        let key = token_key(role);
        match self.metadata.optional::<u32>(&key)? {
            Some(id) if id as usize >= self.tokens.len() => {
                Err(self.fault(format!("{key} is {id}, but there are {} tokens", self.tokens.len())))
            }
            id => Ok(id),
        }
    }

    fn check_length(&self, key: &str, length: usize) -> Result<()> {
        if length == self.tokens.len() {
            return Ok(());
        }
        Err(self.fault(format!("tokenizer.ggml.{key} has {length} entries for {} tokens", self.tokens.len())))
    }

    fn fault(&self, reason: impl Into<String>) -> Error {
        Error::format(self.path, reason)
    }
}
