//! Text to tokens and back, for vocabularies from `tokenizer.json` or from a GGUF file's metadata.

mod chat;
mod export;
mod gguf;
mod json;
mod sentencepiece;
mod shield;
mod stream;

use tokenizers::{Model as _, OffsetReferential, OffsetType, PreTokenizer, Token};

pub use chat::Message;
pub use stream::TextStream;

use crate::{Error, Result};
use sentencepiece::SentencePiece;
use shield::Shield;
use stream::Spelling;

/// Tokens that end a turn in the supported families. Files often declare only the end of a document.
const TURN_ENDS: &[&str] = &[
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
];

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
    /// Takes the place of the pipeline's model when the vocabulary has scores and no merges.
    sentencepiece: Option<SentencePiece>,
    spelling: Spelling,
    roles: Roles,
    chat_template: Option<String>,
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
    /// The tokens of a whole prompt in the model's own format: the spelling of a control token becomes that
    /// token. It starts with the beginning-of-sequence token if the model wants one.
    pub fn encode_raw(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(self.begun(self.encode_pieces(prompt, |character| character)?))
    }

    /// The tokens of a document, in which everything is text. It starts with the beginning-of-sequence
    /// token if the model wants one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let shield = Shield::new(&self.pipeline, [text])?;
        Ok(self.begun(self.encode_pieces(&shield.cover(text), |character| shield.uncover(character))?))
    }

    /// The tokens of a conversation in the model's chat template, up to the start of its answer. The
    /// messages stay text: they are not evaluated, and can't spell a control token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self
            .chat_template
            .as_deref()
            .ok_or_else(|| Error::Invalid("the model has no chat template".into()))?;
        let texts = messages.iter().map(|message| message.content.as_str());
        let shield = Shield::new(&self.pipeline, texts.chain([template]))?;
        let cover = |Message { role, content }: &Message| {
            let content =
                if *role == "assistant" { shield.cover_answer(content) } else { shield.cover(content) };
            Message { role, content }
        };
        let covered: Vec<_> = messages.iter().map(cover).collect();
        let spell =
            |token: Option<u32>| token.and_then(|id| self.pipeline.id_to_token(id)).unwrap_or_default();
        let prompt = chat::render(template, &covered, &spell(self.roles.bos), &spell(self.roles.eos))?;
        Ok(self.begun(self.encode_pieces(&prompt, |character| shield.uncover(character))?))
    }

    /// Whether [`encode_chat`](Self::encode_chat) has a template to use.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    /// The token that begins a sequence, if the model has one.
    pub fn bos(&self) -> Option<u32> {
        self.roles.bos
    }

    /// Whether `token` ends an answer or a document.
    pub fn is_end(&self, token: u32) -> bool {
        let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token);
        self.roles.eos == Some(token)
            || self.roles.stops.contains(&token)
            || added.is_some_and(|added| TURN_ENDS.contains(&added.content.as_str()))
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

    /// Appends the bytes of `token`. Ids that only pad the output head have none.
    fn append_bytes(&self, token: u32, bytes: &mut Vec<u8>) {
        match self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token) {
            Some(added) if added.special && !SECTION_MARKS.contains(&added.content.as_str()) => {}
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

    /// The pipeline's own steps, with `uncover` applied once the control tokens have been cut out.
    fn encode_pieces(&self, text: &str, uncover: impl Fn(char) -> char) -> Result<Vec<u32>> {
        let encode = || -> tokenizers::Result<Vec<u32>> {
            let added = self.pipeline.get_added_vocabulary();
            let mut pieces = added.extract_and_normalize(self.pipeline.get_normalizer(), text);
            pieces.normalize(|piece| {
                piece.map(&uncover);
                Ok(())
            })?;
            if let Some(pre_tokenizer) = self.pipeline.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|word| self.encode_word(word.get()))?;
            let words = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
            Ok(words.into_iter().flat_map(|(_, _, tokens)| tokens).flatten().map(|token| token.id).collect())
        };
        encode().map_err(|error| Error::Invalid(format!("can't tokenize the text: {error}")))
    }

    fn encode_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let Some(sentencepiece) = &self.sentencepiece else {
            return self.pipeline.get_model().tokenize(word);
        };
        Ok(sentencepiece.encode(word)?.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect())
    }
}
