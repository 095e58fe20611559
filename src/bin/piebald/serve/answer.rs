//! One request's answer, as the scheduler's job: it picks tokens, and sends what they mean to whoever asked.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use piebald::engine::{Job, Report};
use piebald::model::{Readout, TextStream};
use piebald::{Error, Result};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::failure::Failure;
use super::parser::{Parser, Parts};
use super::picker::{Logprobs, Picker};
use super::request::Request;
use super::service::Service;
use super::stops::Stops;

pub enum Event {
    Token(Parts, Option<Logprobs>),
    /// The last event.
    End(Result<Ending, Failure>),
}

pub struct Ending {
    /// OpenAI's `finish_reason`.
    pub reason: &'static str,
    pub prompt_tokens: usize,
    /// With the one that ended it.
    pub tokens: usize,
    pub report: Report,
    /// From the request to the first token.
    pub wait: Duration,
    /// From there to the end.
    pub writing: Duration,
}

/// An answer's events. Dropping this cancels it. The context bounds how many a slow reader can leave waiting.
pub struct Events(UnboundedReceiver<Event>);

impl Events {
    pub async fn next(&mut self) -> Event {
        self.0.recv().await.unwrap_or_else(|| Event::End(Err(Failure::unavailable("the engine has stopped"))))
    }
}

pub struct Answer {
    service: &'static Service,
    events: UnboundedSender<Event>,
    prompt: Vec<u32>,
    marks: Vec<usize>,
    limit: usize,
    logprobs: Option<usize>,
    ignores_end: bool,
    is_chat: bool,
    picker: Picker,
    text: TextStream<'static>,
    parser: Parser,
    stops: Stops,
    tokens: usize,
    /// Why it is over, once it is.
    reason: Option<&'static str>,
    asked: Instant,
    first_token: Option<Instant>,
}

impl Answer {
    pub fn new(service: &'static Service, request: Request, asked: Instant) -> (Self, Events) {
        let (events, receiver) = unbounded_channel();
        let answer = Self {
            service,
            events,
            prompt: request.prompt,
            marks: request.marks,
            limit: request.limit,
            logprobs: request.logprobs,
            ignores_end: request.ignores_end,
            is_chat: request.manner.is_chat,
            picker: request.picker,
            text: service.vocabulary.tokenizer.stream(),
            parser: Parser::new(request.form),
            stops: Stops::new(request.stops),
            tokens: 0,
            reason: None,
            asked,
            first_token: None,
        };
        (answer, Events(receiver))
    }

    /// Sends what `text` adds, and with an `ending` all that was held back.
    fn send(&mut self, text: &str, logprobs: Option<Logprobs>, ending: Option<&'static str>) {
        let mut parts = self.parser.push(text);
        if ending.is_some() {
            let stream = std::mem::replace(&mut self.text, self.service.vocabulary.tokenizer.stream());
            parts.append(self.parser.push(&stream.finish()));
            parts.append(self.parser.finish());
        }
        let has_called = self.parser.has_called();
        self.reason = ending.map(|reason| if reason == "stop" && has_called { "tool_calls" } else { reason });
        // No text follows a call.
        if self.stops.filter(&mut parts.content, ending.is_some() || has_called) {
            (self.reason, parts.calls) = (Some("stop"), Vec::new());
        }
        if parts != Parts::default() || logprobs.is_some() {
            self.events.send(Event::Token(parts, logprobs)).ok();
        }
    }
}

impl Job for Answer {
    fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    fn marks(&self) -> Vec<usize> {
        self.marks.clone()
    }

    fn readout(&self) -> Readout {
        if self.logprobs.is_some() { Readout::Logits } else { self.picker.readout() }
    }

    fn pick(&mut self, row: &[f32], readout: Readout) -> Result<ControlFlow<u32, u32>> {
        let (vocabulary, token) = (&self.service.vocabulary, self.picker.pick(row, readout)?);
        self.first_token.get_or_insert_with(Instant::now);
        self.tokens += 1;
        if vocabulary.tokenizer.is_end(token) && !self.ignores_end {
            self.send("", None, Some("stop"));
        } else {
            let mut text = self.text.push(token);
            text.extend(vocabulary.marks.get(&token).copied().filter(|_| self.is_chat));
            let ending = self
                .picker
                .is_complete()
                .then_some("stop")
                .or((self.tokens == self.limit).then_some("length"));
            self.send(&text, self.logprobs.map(|rivals| Logprobs::new(row, token, rivals)), ending);
        }
        Ok(if self.reason.is_some() { ControlFlow::Break(token) } else { ControlFlow::Continue(token) })
    }

    fn is_cancelled(&self) -> bool {
        self.events.is_closed() || self.service.is_stopping()
    }

    fn finish(self, report: Report, error: Option<&Error>) {
        let first_token = self.first_token.unwrap_or_else(Instant::now);
        let ending = Ending {
            reason: self.reason.unwrap_or(if error.is_some() { "error" } else { "cancelled" }),
            prompt_tokens: self.prompt.len(),
            tokens: self.tokens,
            report,
            wait: first_token - self.asked,
            writing: first_token.elapsed(),
        };
        self.service.metrics.lock().count(&ending);
        let outcome = match (error, self.reason) {
            (Some(error @ Error::Device { .. }), _) => {
                // `/health` knows before the client does. The first failure is the cause of those that follow.
                Err(Failure::unavailable(self.service.fault.lock().get_or_insert_with(|| error.to_string())))
            }
            (Some(error), _) => Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error)),
            (None, None) => Err(Failure::unavailable("the server is stopping")),
            (None, Some(_)) => Ok(ending),
        };
        self.events.send(Event::End(outcome)).ok();
    }
}
