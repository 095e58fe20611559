//! The sizes that every architecture has.

use super::Experts;
use super::checkpoint::{Checkpoint, MAX_COUNT};
use crate::{Error, Result};

/// The longest context that any model may be given, in tokens.
pub const MAX_CONTEXT: usize = 1 << 22;

/// The context of a model that could take more, unless the user asks for more.
const DEFAULT_CONTEXT: usize = 4096;

/// A model's sizes. Where its layers differ, each is the greatest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The architecture's name in GGUF.
    pub architecture: String,
    /// The number of layers.
    pub layers: usize,
    /// The length of a token's embedding.
    pub width: usize,
    /// The neurons in a feed-forward block. A mixture whose file gives no such number has those of one expert.
    pub feed_forward: usize,
    /// The experts, unless the model is dense.
    pub experts: Option<Experts>,
    /// The query heads.
    pub heads: usize,
    /// The key and value heads.
    pub kv_heads: usize,
    /// The length of one head.
    pub head_size: usize,
    /// The rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub trained_context: usize,
    /// The longest context that gives right answers here.
    pub max_context: usize,
    /// How many keys a token sees in a sliding window, unless the architecture knows that only some layers have it.
    pub(super) window: Option<usize>,
    /// What sets `max_context`, to follow "because".
    pub(super) context_limit: &'static str,
}

impl Config {
    pub(super) fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let width = checkpoint.count("embedding_length")?;
        let heads = checkpoint.count("attention.head_count")?;
        let most = |setting| match checkpoint.layer_counts(setting)? {
            Some(counts) => Ok(counts.into_iter().max()),
            None => checkpoint.optional_count(setting),
        };
        let kv_heads = most("attention.head_count_kv")?.unwrap_or(heads);
        let head_size = checkpoint.optional_count("attention.key_length")?.unwrap_or(width / heads);
        let value_size = checkpoint.optional_count("attention.value_length")?.unwrap_or(head_size);
        if head_size == 0 || !heads.is_multiple_of(kv_heads) {
            let reason =
                format!("a width of {width} can't have {heads} heads that share {kv_heads} KV heads");
            return Err(checkpoint.fault(reason));
        }
        if value_size != head_size {
            let reason = format!("keys of {head_size} with values of {value_size} are not supported");
            return Err(checkpoint.fault(reason));
        }
        let experts = Experts::read(checkpoint)?;
        let feed_forward = most("feed_forward_length")?.or(experts.map(|experts| experts.neurons));
        let feed_forward = feed_forward.map_or_else(|| checkpoint.count("feed_forward_length"), Ok)?;

        let vocabulary = match checkpoint.weight("token_embd.weight")?.shape() {
            &[_, rows @ 1..=MAX_COUNT] => rows,
            shape => {
                return Err(checkpoint.fault(format!("an embedding table can't have the shape {shape:?}")));
            }
        };

        Ok(Self {
            architecture: checkpoint.architecture.clone(),
            layers: checkpoint.count("block_count")?,
            width,
            feed_forward,
            experts,
            heads,
            kv_heads,
            head_size,
            vocabulary,
            trained_context: checkpoint.count("context_length")?,
            max_context: MAX_CONTEXT,
            window: checkpoint.optional_count("attention.sliding_window")?,
            context_limit: "that is the limit for any model",
        })
    }

    pub(super) fn limit_context(&mut self, tokens: usize, because: &'static str) {
        if tokens < self.max_context {
            (self.max_context, self.context_limit) = (tokens, because);
        }
    }

    /// The context to use when none is asked for: 4096 tokens, or less if the model or its window has less.
    pub fn default_context(&self) -> usize {
        DEFAULT_CONTEXT.min(self.trained_context).min(self.max_context).min(self.window.unwrap_or(usize::MAX))
    }

    /// Refuses a token that has no row in the embedding table.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => Err(Error::Invalid(format!(
                "there is no token {token}; the ids are 0 to {}",
                self.vocabulary - 1
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn check_context(&self, tokens: usize) -> Result<()> {
        if (1..=self.max_context).contains(&tokens) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "a context of {tokens} tokens is not possible: this model takes 1 to {}, because {}",
            self.max_context, self.context_limit
        )))
    }
}
