//! An answer in OpenAI's JSON, whole or in chunks. The whole is the sum of the chunks.

use serde_json::{Value, json};

use super::answer::{Ending, Event, Events};
use super::failure::Failure;
use super::parser::{Call, Parts};
use super::picker::Logprobs;
use super::request::Manner;
use super::vocabulary::Vocabulary;

pub struct Reply {
    vocabulary: &'static Vocabulary,
    manner: Manner,
    /// The fields that every chunk has.
    heading: Value,
    /// The characters of the tokens whose log-probabilities have been sent.
    offset: usize,
}

impl Reply {
    pub fn new(vocabulary: &'static Vocabulary, model: &str, manner: Manner) -> Self {
        let (prefix, object) = match (manner.is_chat, manner.is_streamed) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}{}", identifier(), identifier());
        let heading = json!({"id": id, "object": object, "created": super::now(), "model": model});
        Self { vocabulary, manner, heading, offset: 0 }
    }

    pub async fn whole(mut self, mut events: Events) -> Result<Value, Failure> {
        let (mut all, mut logprobs) = (Parts::default(), Vec::new());
        let ending = loop {
            match events.next().await {
                Event::Token(parts, own) => (all.append(parts), logprobs.extend(own)).0,
                Event::End(ending) => break ending?,
            }
        };
        let mut reply = self.with_choice(all, &logprobs, Some(ending.reason));
        add_usage(&mut reply, &ending);
        Ok(reply)
    }

    /// What a stream begins with.
    pub fn opening(&mut self) -> Option<String> {
        let mut chunk = self.manner.is_chat.then(|| self.with_choice(Parts::default(), &[], None))?;
        chunk["choices"][0]["delta"] = json!({"role": "assistant", "content": ""});
        Some(chunk.to_string())
    }

    /// The data of the server-sent events for one of the answer's.
    pub fn chunks(&mut self, event: Event) -> Vec<String> {
        match event {
            Event::Token(parts, logprobs) => {
                vec![self.with_choice(parts, logprobs.as_slice(), None).to_string()]
            }
            Event::End(Err(failure)) => vec![failure.json().to_string()],
            Event::End(Ok(ending)) => {
                let mut chunks =
                    vec![self.with_choice(Parts::default(), &[], Some(ending.reason)).to_string()];
                if self.manner.streams_usage {
                    let mut last = self.heading.clone();
                    last["choices"] = json!([]);
                    add_usage(&mut last, &ending);
                    chunks.push(last.to_string());
                }
                chunks.push("[DONE]".into());
                chunks
            }
        }
    }

    fn with_choice(&mut self, parts: Parts, logprobs: &[Logprobs], reason: Option<&str>) -> Value {
        let (name, answer) = match (self.manner.is_chat, self.manner.is_streamed) {
            (true, true) => ("delta", message(parts, true)),
            (true, false) => ("message", message(parts, false)),
            (false, _) => ("text", parts.content.into()),
        };
        let logprobs = self.manner.has_logprobs.then(|| self.logprobs(logprobs));
        let mut reply = self.heading.clone();
        reply["choices"] = json!([{"index": 0, name: answer, "logprobs": logprobs, "finish_reason": reason}]);
        reply
    }

    fn logprobs(&mut self, tokens: &[Logprobs]) -> Value {
        let bytes = |token: u32| &self.vocabulary.pieces[token as usize];
        let text = |token| String::from_utf8_lossy(bytes(token)).into_owned();
        if self.manner.is_chat {
            let entry = |&(token, logprob): &(u32, f32)| json!({"token": text(token), "logprob": logprob, "bytes": bytes(token)});
            let each = tokens.iter().map(|Logprobs { own, top }| {
                let mut own = entry(own);
                own["top_logprobs"] = top.iter().map(entry).collect();
                own
            });
            return json!({"content": each.collect::<Value>()});
        }
        let mut columns: [Vec<Value>; 4] = Default::default();
        for &Logprobs { own: (token, logprob), ref top } in tokens {
            // Of rivals that have the same text, the likeliest stays.
            let top: Value = top.iter().rev().map(|&(token, logprob)| (text(token), logprob)).collect();
            let row = [text(token).into(), logprob.into(), top, self.offset.into()];
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            self.offset += bytes(token).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
        }
        ["tokens", "token_logprobs", "top_logprobs", "text_offset"].into_iter().zip(columns).collect()
    }
}

pub fn message(Parts { reasoning, content, calls }: Parts, is_delta: bool) -> Value {
    let mut message = if is_delta { json!({}) } else { json!({"role": "assistant", "content": null}) };
    if !content.is_empty() || (!is_delta && calls.is_empty()) {
        message["content"] = content.into();
    }
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    let call = |Call { index, name, arguments }| {
        let mut call = match name {
            Some(name) => {
                json!({"id": identifier(), "type": "function", "function": {"name": name, "arguments": arguments}})
            }
            None => json!({"function": {"arguments": arguments}}),
        };
        if is_delta {
            call["index"] = index.into();
        }
        call
    };
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(call).collect();
    }
    message
}

fn add_usage(reply: &mut Value, &Ending { prompt_tokens, tokens, report, .. }: &Ending) {
    reply["usage"] = json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": prompt_tokens + tokens,
        "prompt_tokens_details": {"cached_tokens": report.cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": report.accepted,
            "rejected_prediction_tokens": report.drafted - report.accepted,
        },
    });
}

/// Nine random letters and digits. Mistral's templates refuse any other id for a call.
fn identifier() -> String {
    let bits = super::random();
    (0..9).filter_map(|place| char::from_digit((bits / 36u64.pow(place) % 36) as u32, 36)).collect()
}
