//! A tokenizer as answers need it: each token's bytes, marks included, and grammars over them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use piebald::model::{Model, Tokenizer};
use piebald::{Error, Result};

use super::style::HIDDEN_MARKS;

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// By token, for every row of the model's head. Most control tokens have none.
    pub pieces: Vec<Vec<u8>>,
    /// The control tokens that are spelled out for the parser.
    pub marks: HashMap<u32, &'static str>,
    /// It takes up to a second to make, so that waits until a request needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Vocabulary {
    pub fn new(model: &Model) -> Result<Self> {
        let tokenizer = model.tokenizer()?;
        let mut pieces: Vec<_> =
            (0..model.config().vocabulary as u32).map(|token| tokenizer.bytes(token)).collect();
        let mut marks = HashMap::new();
        for &mark in HIDDEN_MARKS {
            let mut tokens = tokenizer.encode_raw(mark)?;
            tokens.retain(|&token| Some(token) != tokenizer.bos());
            if let [token] = tokens[..]
                && let Some(piece) = pieces.get_mut(token as usize).filter(|piece| piece.is_empty())
            {
                *piece = mark.into();
                marks.insert(token, mark);
            }
        }
        Ok(Self { tokenizer, pieces, marks, factory: OnceLock::new() })
    }

    /// The last few tokens of a prompt as text, back to the nearest that has none.
    pub fn end_of(&self, prompt: &[u32]) -> String {
        let pieces = prompt.iter().rev().take(24).map_while(|&token| self.pieces.get(token as usize));
        let mut pieces: Vec<_> = pieces.take_while(|piece| !piece.is_empty()).cloned().collect();
        pieces.reverse();
        String::from_utf8_lossy(&pieces.concat()).into_owned()
    }

    /// The start of an answer that must follow a Lark grammar.
    pub fn constrain(&self, grammar: String) -> Result<Constraint<'_>, String> {
        let factory = self.factory.get_or_init(|| {
            // It wants a token for the end. That is one past the real ones, which `Constraint` handles itself.
            let mut words = self.pieces.clone();
            words.push(b"\xFF<end>".into());
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, self.pieces.len() as u32), &words);
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
            let limits = factory.quiet().limits_mut();
            // The parser holds about four items for each optional property that may come next.
            limits.max_items_in_row = 8 * super::request::MAX_PROPERTIES;
            (limits.step_max_items, limits.verbose_errors) = (64 * limits.max_items_in_row, false);
            Ok(factory)
        });
        let mut matcher = Matcher::new(factory.as_ref()?.create_parser(TopLevelGrammar::from_lark(grammar)));
        // The lines after the first quote the grammar, which the client has never seen.
        matcher.compute_mask().map_err(|error| error.to_string().lines().next().unwrap_or("").to_owned())?;
        Ok(Constraint { vocabulary: self, matcher })
    }
}

/// How far an answer has come in its grammar.
pub struct Constraint<'a> {
    vocabulary: &'a Vocabulary,
    matcher: Matcher,
}

impl Constraint<'_> {
    /// Moves past `token` if it may come next, and says whether it may.
    pub fn take(&mut self, token: u32) -> Result<bool> {
        if self.vocabulary.tokenizer.is_end(token) {
            return self.matcher.is_accepting().map_err(failed);
        }
        let has_text = !self.vocabulary.pieces[token as usize].is_empty();
        Ok(has_text && self.matcher.try_consume_tokens(&[token]).map_err(failed)? == 1)
    }

    /// Leaves no chance to the tokens that can't come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let may_end = self.matcher.is_accepting().map_err(failed)?;
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(failed)?;
        let ends = self.vocabulary.tokenizer.end_tokens().iter().map(|&token| token as usize);
        ends.filter(|&token| token < logits.len()).for_each(|token| allowed.set(token, may_end));
        for (_, logit) in (0..).zip(logits).filter(|&(token, _)| !allowed.is_allowed(token)) {
            *logit = f32::NEG_INFINITY;
        }
        Ok(())
    }

    /// Whether the answer is whole, and nothing can be added to it.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the answer can't be held to its schema: {error}"))
}
