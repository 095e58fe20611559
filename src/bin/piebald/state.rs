//! The part of `piebald run` that saves a conversation and carries one on.

use std::path::PathBuf;

use piebald::{
    DType, Error, Result,
    io::SnapshotWriter,
    model::{Message, Model, Sampler, SavedState, Session, Tokenizer},
};

use crate::{console, interrupt, values};

#[derive(clap::Args)]
pub struct StateOptions {
    /// Save the KV cache, tokens and sampler when the run ends, or is interrupted
    #[arg(long, value_name = "FILE")]
    pub save_state: Option<PathBuf>,
    /// Carry on from a saved state; a prompt, if given, is the next turn
    #[arg(long, value_name = "FILE", conflicts_with = "system_prompt")]
    pub load_state: Option<PathBuf>,
    /// Save these integer fields, such as tokens, in fewer bytes where their values fit
    #[arg(long, value_name = "NAME,...", requires = "save_state")]
    narrow: Option<String>,
}

impl StateOptions {
    /// The state to load, if any, checked before the model's weights are.
    pub fn open(&self, model: &Model, cache_types: [DType; 2]) -> Result<Option<SavedState>> {
        let Some(path) = &self.load_state else { return Ok(None) };
        let saved = SavedState::open(path, model)?;
        let (kind, flags) = match saved.cache_types() {
            types if types == cache_types => return Ok(Some(saved)),
            [keys, values] if keys == values => (keys.to_string(), format!("--cache-type {keys}")),
            [keys, values] => (format!("{keys} and {values}"), format!("-ctk {keys} -ctv {values}")),
        };
        Err(Error::format(path, format!("its KV cache is {kind}, unlike this run's; add {flags}")))
    }

    /// Finds now what would stop [`save`](Self::save), so that a long answer isn't generated in vain.
    pub fn check_save(&self, session: &Session, sampler: &Sampler) -> Result<()> {
        if self.save_state.is_some() {
            self.snapshot(session, &[], sampler)?;
        }
        Ok(())
    }

    /// Saves the session, if that was asked for. `tokens` start with its history.
    pub fn save(&self, session: &mut Session, tokens: &[u32], sampler: &Sampler) -> Result<()> {
        let Some(path) = &self.save_state else { return Ok(()) };
        if interrupt::is_pending() {
            console::note(format_args!("saving {}; a second Ctrl-C gives that up", path.display()));
            return self.snapshot(session, &tokens[session.history().len()..], sampler)?.save(path);
        }
        // With -n 0 the prompt is unread. Its last batch stays so, since rounding depends on where a
        // batch ends, and that one must end where an uninterrupted run's would.
        let (unread, batch) = (&tokens[session.history().len()..], session.options().batch);
        let (early, last) = unread.split_at(unread.len().saturating_sub(1) / batch * batch);
        if !early.is_empty() {
            session.feed(early)?;
        }
        self.snapshot(session, last, sampler)?.save(path)
    }

    fn snapshot(&self, session: &Session, unread: &[u32], sampler: &Sampler) -> Result<SnapshotWriter> {
        let mut writer = session.snapshot(unread, sampler)?;
        for name in self.narrow.iter().flat_map(|list| values::items(list)) {
            writer.narrow(name)?;
        }
        Ok(writer)
    }
}

/// The saved tokens, followed by `text` as the user's next turn, or as it is if `raw`.
pub fn continued(tokenizer: &Tokenizer, saved: &[u32], text: &str, raw: bool) -> Result<Vec<u32>> {
    let without_opening = |tokens: Vec<u32>| Ok(tokens[tokenizer.encode_raw("")?.len()..].to_vec());
    let added: Result<_> = match text {
        "" => Ok(Vec::new()),
        _ if raw => without_opening(tokenizer.encode_raw(text)?),
        _ if !tokenizer.has_chat_template() => without_opening(tokenizer.encode(text)?),
        _ => next_turn(tokenizer, text, saved.last().is_some_and(|&last| tokenizer.is_end(last))),
    };
    Ok([saved, &added?].concat())
}

/// What the chat template puts between the last word of an answer and the first of the next. It is cut
/// from a made-up exchange, since a template can only render a conversation from its start.
fn next_turn(tokenizer: &Tokenizer, text: &str, has_ended: bool) -> Result<Vec<u32>> {
    let messages = [Message::user("a"), Message::assistant("b"), Message::user(text)];
    let (opening, whole) = (tokenizer.encode_chat(&messages[..1])?, tokenizer.encode_chat(&messages)?);
    let answer = opening.iter().zip(&whole).take_while(|(a, b)| a == b).count();
    // gpt-oss closes its past answers with the token that otherwise ends only a section.
    let closes = |&token: &u32| tokenizer.is_end(token) || tokenizer.decode(&[token]) == "<|end|>";
    let end = whole[answer..].iter().position(closes).ok_or_else(|| {
        Error::Unsupported(
            "the chat template has no token that ends an answer; add the next turn with --raw".into(),
        )
    })?;
    Ok(whole[answer + end + usize::from(has_ended)..].to_vec())
}
