//! The loop that reads a prompt and then writes tokens.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::{Batch, Engine, Sampler, SequenceId};
use crate::{Error, Result};

/// When an answer ends. By default only a full context ends it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to write.
    pub limit: Option<usize>,
    /// The tokens that end it.
    pub end_tokens: Vec<u32>,
}

/// What has just happened. Answering any of them with [`ControlFlow::Break`] cancels the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// This many of the prompt's tokens have been read, and more passes of it are to come. In `layer` mode the cards may
    /// still be at work on the last few passes.
    Read(usize),
    /// The model wrote this token.
    Token(u32),
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model wrote this end token.
    End(u32),
    /// It reached the limit.
    Limit,
    /// The context is full.
    Context,
    /// The caller cancelled it.
    Cancelled,
}

/// An answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// What the model wrote, without the token that ended it.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub stop: Stop,
    /// The time from the start to the first token, if there was one.
    pub prompt_time: Option<Duration>,
    /// The passes of the model after the prompt's. One that checks drafts may give several tokens.
    pub passes: usize,
    /// Their time.
    pub decode_time: Duration,
    /// The tokens that were drafted for those passes.
    pub drafted: usize,
    /// Those of them that the sampler picked too.
    pub accepted: usize,
}

impl Generated {
    /// The tokens per second after the first, an end token included. It is `None` if there were none.
    pub fn decode_tps(&self) -> Option<f64> {
        let picked = self.tokens.len() + usize::from(matches!(self.stop, Stop::End(_)));
        (picked > 1).then(|| (picked - 1) as f64 / self.decode_time.as_secs_f64())
    }

    /// Takes a token that was picked, and gives the reason to stop, if there is one.
    fn add(
        &mut self,
        token: u32,
        options: &GenerateOptions,
        observe: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Option<Stop> {
        if options.end_tokens.contains(&token) {
            return Some(Stop::End(token));
        }
        self.tokens.push(token);
        if observe(Event::Token(token)).is_break() {
            return Some(Stop::Cancelled);
        }
        (Some(self.tokens.len()) == options.limit).then_some(Stop::Limit)
    }
}

impl Engine {
    /// Adds `prompt` to a sequence, and then what the model writes. `observe` is called after every pass of the
    /// prompt, and for every token.
    ///
    /// The last token that is picked is not added, so passing it as the next prompt carries on from there. With a
    /// limit of 0 nothing is read, and a prompt that is cancelled stays as far as it was read.
    ///
    /// It [speculates](super::Speculation) as the engine's options say. The sampler still picks every token from the
    /// model's own logits, with the same draws, so the text is that of an engine which doesn't.
    pub fn generate(
        &mut self,
        sequence: SequenceId,
        prompt: &[u32],
        sampler: &mut Sampler,
        options: &GenerateOptions,
        observe: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Generated> {
        if prompt.is_empty() {
            return Err(Error::Invalid("a prompt needs at least one token".into()));
        }
        self.model().config().check_tokens(prompt)?;
        let answer = Generated {
            tokens: Vec::new(),
            stop: Stop::Limit,
            prompt_time: None,
            passes: 0,
            decode_time: Duration::ZERO,
            drafted: 0,
            accepted: 0,
        };
        let mut writer = Writer { engine: self, sequence, sampler, options, observe, answer };
        let mut stop = writer.read_prompt(prompt)?;
        loop {
            match stop {
                Some(stop) => return Ok(Generated { stop, ..writer.answer }),
                None => stop = writer.write()?,
            }
        }
    }
}

/// An answer that is being written. Its methods give the reason to stop, if there is one.
struct Writer<'a> {
    engine: &'a mut Engine,
    sequence: SequenceId,
    sampler: &'a mut Sampler,
    options: &'a GenerateOptions,
    observe: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
    answer: Generated,
}

impl Writer<'_> {
    /// Reads the prompt, and picks the first token.
    fn read_prompt(&mut self, prompt: &[u32]) -> Result<Option<Stop>> {
        if self.options.limit == Some(0) {
            return Ok(Some(Stop::Limit));
        }
        if prompt.len() > self.engine.room() {
            return Ok(Some(Stop::Context));
        }
        let (start, mut batch) = (Instant::now(), Batch::new(self.sampler.readout()));
        let mut watch = |read| (self.observe)(Event::Read(read));
        let Some(outputs) = self.engine.step_watched(batch.push(self.sequence, prompt), &mut watch)? else {
            return Ok(Some(Stop::Cancelled));
        };
        self.engine.update_draft_model(self.sequence)?;
        let token = self.sampler.sample_readout(outputs.readout(0))?;
        self.answer.prompt_time = Some(start.elapsed());
        Ok(self.answer.add(token, self.options, self.observe))
    }

    /// Reads the last token with any drafts, and picks what follows.
    fn write(&mut self) -> Result<Option<Stop>> {
        let (Some(&last), Some(room)) = (self.answer.tokens.last(), self.engine.room().checked_sub(1)) else {
            return Ok(Some(Stop::Context));
        };
        let wanted = self.options.limit.map_or(usize::MAX, |limit| limit - self.answer.tokens.len());
        let (most, readout, mut stop) = (room.min(wanted - 1), self.sampler.readout(), None);
        let written = self.engine.write(self.sequence, last, most, readout, &mut |row| {
            let start = Instant::now();
            let token = self.sampler.sample_readout(row)?;
            self.answer.decode_time += start.elapsed();
            stop = self.answer.add(token, self.options, self.observe);
            Ok(if stop.is_some() { ControlFlow::Break(token) } else { ControlFlow::Continue(token) })
        })?;
        self.answer.passes += 1;
        self.answer.drafted += written.drafted;
        self.answer.accepted += written.accepted;
        self.answer.decode_time += written.time;
        Ok(stop)
    }
}
