//! Text to tokens and back, for vocabularies from `tokenizer.json` or from a GGUF file's metadata.

mod chat;
mod ends;
mod export;
mod gguf;
mod jinja;
mod json;
mod long;
mod sentencepiece;
mod settings;
mod shield;
mod stream;
mod template;
mod word_rules;
mod words;

use tokenizers::{Model as _, OffsetReferential, OffsetType, Token};

pub use chat::{Conversation, Message};
pub use stream::TextStream;

use crate::{Error, Result};
use sentencepiece::SentencePiece;
use shield::{Controls, Cover, Shield};
use stream::Spelling;
use template::Templates;
use words::Words;

/// Control tokens that part an answer's reasoning and tool calls from its text. They are printed, since without them
/// the parts would run together.
const SECTION_MARKS: &[&str] = &[
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "[THINK]",
    "[/THINK]",
];

/// A model's vocabulary, with its chat template.
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    /// Takes the place of the pipeline's pre-tokenizer.
    words: Words,
    /// Takes the place of the pipeline's model when the vocabulary has scores and no merges.
    sentencepiece: Option<SentencePiece>,
    spelling: Spelling,
    roles: Roles,
    /// The tokens that end an answer, in order.
    ends: Vec<u32>,
    controls: Controls,
    templates: Templates,
}

/// The tokens with a job.
#[derive(Default)]
struct Roles {
    bos: Option<u32>,
    eos: Option<u32>,
    /// Whether every sequence starts with `bos`.
    add_bos: bool,
    /// Other tokens that the file says end an answer.
    stops: Vec<u32>,
}

impl Tokenizer {
    /// A tokenizer with no chat template yet.
    fn new(
        mut pipeline: tokenizers::Tokenizer,
        spelling: Spelling,
        roles: Roles,
    ) -> tokenizers::Result<Self> {
        let ends = ends::settle(&mut pipeline, roles.stops.iter().copied().chain(roles.eos))?;
        let controls = Controls::new(&pipeline);
        let (words, templates) = (Words::new(pipeline.get_pre_tokenizer())?, Templates::default());
        let mut tokenizer =
            Self { pipeline, words, sentencepiece: None, spelling, roles, ends, controls, templates };
        tokenizer.name_token("bos_token", tokenizer.roles.bos);
        tokenizer.name_token("eos_token", tokenizer.roles.eos);
        Ok(tokenizer)
    }

    /// Gives templates a variable with the spelling of `token`.
    fn name_token(&mut self, variable: &str, token: Option<u32>) {
        let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder();
        // The pipeline may know an added token by its normalised spelling.
        let spelling =
            token.and_then(|id| added.get(&id).map(|added| added.content.clone()).or(self.piece(id)));
        self.templates.tokens.extend(spelling.map(|spelling| (variable.to_owned(), spelling.into())));
    }

    /// The tokens of a whole prompt in the model's own format: the spelling of a control token becomes that
    /// token. It starts with the beginning-of-sequence token if the model wants one.
    pub fn encode_raw(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(self.begun(self.encode_pieces(prompt, None)?))
    }

    /// The tokens of a document, in which everything is text. It starts with the beginning-of-sequence
    /// token if the model wants one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut shield = Shield::new(&self.controls, [text]);
        let covered = shield.cover(text, Cover::Spellings, false)?;
        Ok(self.begun(self.encode_pieces(&covered, Some(&shield))?))
    }

    /// The token that begins a sequence, if the model has one.
    pub fn bos(&self) -> Option<u32> {
        self.roles.bos
    }

    /// Whether `token` ends an answer or a document.
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// Every token that ends an answer or a document, in order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    /// The text of `tokens`, without control tokens, except those that part an answer into sections.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut stream = self.stream();
        let text: String = tokens.iter().map(|&token| stream.push(token)).collect();
        text + &stream.finish()
    }

    /// How the vocabulary spells a token, if it has one with this id.
    pub(super) fn piece(&self, token: u32) -> Option<String> {
        self.pipeline.id_to_token(token)
    }

    /// A decoder for tokens that arrive one at a time.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream::new(self)
    }

    /// The bytes that `token` adds to the text, which need not be whole characters.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_bytes(token, &mut bytes);
        bytes
    }

    /// Appends the bytes of `token`. Ids that only pad the output head have none.
    fn append_bytes(&self, token: u32, bytes: &mut Vec<u8>) {
        match self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token) {
            Some(added)
                if added.special
                    && (self.is_end(token) || !SECTION_MARKS.contains(&added.content.as_str())) => {}
            // Gemma's runs of spaces are added tokens.
            Some(added) if self.spelling == Spelling::SentencePiece => {
                self.spelling.append(&added.content, bytes)
            }
            Some(added) => bytes.extend(added.content.bytes()),
            None => self.spelling.append(&self.pipeline.id_to_token(token).unwrap_or_default(), bytes),
        }
    }

    fn begun(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.roles.bos.filter(|bos| self.roles.add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    fn encode_pieces(&self, text: &str, shield: Option<&Shield>) -> Result<Vec<u32>> {
        long::in_stretches(text, |stretch| self.encode_stretch(stretch, shield))
    }

    /// The pipeline's own steps, with the `shield` taken away once the control tokens have been cut out.
    fn encode_stretch(&self, text: &str, shield: Option<&Shield>) -> Result<Vec<u32>> {
        let encode = || -> tokenizers::Result<Vec<u32>> {
            let added = self.pipeline.get_added_vocabulary();
            let mut pieces = added.extract_and_normalize(self.pipeline.get_normalizer(), text);
            let shield = shield.filter(|shield| !shield.originals.is_empty());
            if let Some(shield) = shield {
                pieces.normalize(|piece| {
                    piece.map(|character| shield.uncover(character));
                    Ok(())
                })?;
            }
            self.words.cut(&mut pieces)?;
            pieces.tokenize(|word| match shield {
                Some(_) => self.encode_text_word(word.get()),
                None => self.encode_word(word.get()),
            })?;
            let words = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
            Ok(words.into_iter().flat_map(|(_, _, tokens)| tokens).flatten().map(|token| token.id).collect())
        };
        encode().map_err(|error| Error::Invalid(format!("can't tokenize the text: {error}")))
    }

    /// Where merges lead to a control token, as they may in a vocabulary that doesn't cut text into words, its first
    /// character is encoded apart.
    fn encode_text_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in self.encode_word(word)? {
            let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token.id);
            // The unknown token is a control token too, but is not there for its spelling.
            let spelled = added
                .map(|added| added.content.as_str())
                .filter(|&spelling| self.controls.contains(spelling) && word.contains(spelling));
            match spelled.and_then(|spelling| Some(spelling.split_at(spelling.char_indices().nth(1)?.0))) {
                Some((first, rest)) => {
                    tokens.extend([self.encode_word(first)?, self.encode_word(rest)?].concat())
                }
                None => tokens.push(token),
            }
        }
        Ok(tokens)
    }

    fn encode_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let Some(sentencepiece) = &self.sentencepiece else {
            return self.pipeline.get_model().tokenize(word);
        };
        Ok(sentencepiece.encode(word)?.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect())
    }
}

/// A prompt that ended with the end of a document would not be continued.
fn warn_of_closing_token() {
    tracing::warn!(
        "the tokenizer asks for a token after each text; it is left out, since the text is to be continued"
    );
}
