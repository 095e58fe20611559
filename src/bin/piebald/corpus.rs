//! The text that `imatrix` and `eval` read, cut into chunks that each start from an empty context.

use std::path::PathBuf;

use piebald::{
    Error, Result,
    io::TextFile,
    model::{MAX_CONTEXT, Model, Tokenizer},
};

use crate::{options::LoadOptions, values::count_in};

/// The tokens in a chunk, unless `-c` says otherwise.
const DEFAULT_CHUNK: usize = 512;

/// The bytes that are read at first.
const FIRST_BYTES: usize = 1 << 16;
/// The last tokens of a text's start, which might be others if it went on.
const UNSURE_TOKENS: usize = 1024;

#[derive(clap::Args)]
pub struct Corpus {
    /// The text to read, in chunks of 512 tokens or of -c
    #[arg(short, long, value_name = "TEXT")]
    pub file: PathBuf,
    /// Stop after this many chunks, and read no more of the text than they take
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = count_in(1..=MAX_CONTEXT))]
    chunks: Option<usize>,
}

impl Corpus {
    /// Opens the text. What is wrong with its start is found now, before a model is downloaded for it.
    pub fn text(&self) -> Result<TextFile> {
        let mut text = TextFile::open(&self.file)?;
        text.start(FIRST_BYTES).map(|_| text)
    }

    /// Chunks of two tokens or more, the longest first. Each opens as the model's own texts do.
    pub fn chunks(&self, text: TextFile, model: &Model, loading: &LoadOptions) -> Result<Vec<Vec<u32>>> {
        let (config, tokenizer) = (model.config(), model.tokenizer()?);
        let len = loading.context(config).unwrap_or(DEFAULT_CHUNK.min(config.default_context()));
        if len < 2 {
            return Err(Error::Invalid("a chunk (-c) needs at least 2 tokens".into()));
        }
        let tokens = first_tokens(text, &tokenizer, self.chunks.map(|chunks| chunks.saturating_mul(len)))?;
        config.check_tokens(&tokens)?;
        let (opening, body) =
            tokens.split_at(usize::from(!tokens.is_empty() && tokens.first() == tokenizer.bos().as_ref()));
        let chunks = body.chunks(len - opening.len()).map(|chunk| [opening, chunk].concat());
        let chunks: Vec<_> =
            chunks.filter(|chunk| chunk.len() > 1).take(self.chunks.unwrap_or(usize::MAX)).collect();
        if chunks.is_empty() {
            return Err(Error::format(&self.file, "it has too little text: at least 2 tokens are needed"));
        }
        Ok(chunks)
    }
}

/// At least `count` of the text's first tokens, or else all. Little more of it is read than they take.
fn first_tokens(mut text: TextFile, tokenizer: &Tokenizer, count: Option<usize>) -> Result<Vec<u32>> {
    let mut bytes = if count.is_some() { FIRST_BYTES } else { usize::MAX };
    loop {
        let (start, is_whole) = text.start(bytes)?;
        let mut tokens = tokenizer.encode(&start)?;
        if is_whole {
            return Ok(tokens);
        }
        tokens.truncate(tokens.len().saturating_sub(UNSURE_TOKENS));
        if count.is_some_and(|count| tokens.len() >= count) {
            return Ok(tokens);
        }
        bytes *= 2;
    }
}
