//! `piebald chat`: a conversation in the terminal.

use std::io::{self, IsTerminal};

use piebald::{Error, Result, io::escape};
use rustyline::{DefaultEditor, error::ReadlineError};
use serde_json::{Value, json};

use crate::console;
use crate::serve::answer::{Ending, Event};
use crate::serve::failure::Failure;
use crate::serve::parser::Parts;
use crate::serve::service::{Service, ServiceOptions};
use crate::serve::{reply, signalled, start_runtime};
use crate::{interrupt, values};

const HELP: &str =
    "Ctrl-C stops an answer, and Ctrl-D or /exit leaves. /clear starts afresh. End a line with \\ to go on.";

#[derive(clap::Args)]
pub struct Args {
    /// The system message, in place of the chat template's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// The most tokens of an answer; -1 has no limit but the context, which is 16384 without -c
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N", default_value_t = -1)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    predict: i64,
    /// The temperature [default: the model's, or 0.8]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = values::non_negative)]
    temp: Option<f64>,
    /// Draw from the K likeliest tokens, or from all if 0 [default: the model's, or 40]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<u32>,
    /// Of those, draw from the fewest whose probabilities add up to P [default: the model's, or 0.95]
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = values::probability)]
    top_p: Option<f64>,
    /// The seed of each answer's draws [default: random]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    seed: Option<i64>,
    #[command(flatten)]
    service: ServiceOptions,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let service = Service::start(&self.service, 1, true)?;
        let talked = self.talk(service);
        talked.and(service.stop())
    }

    fn talk(&self, service: &'static Service) -> Result<()> {
        let (runtime, mut editor) = (start_runtime()?, DefaultEditor::new().map_err(unreadable)?);
        let system = self.system_prompt.iter().map(|text| json!({"role": "system", "content": text}));
        let mut messages: Vec<_> = system.collect();
        let start = messages.len();
        console::note(HELP);
        while !console::is_closed()
            && let Some(text) = read_message(&mut editor)?
        {
            match text.trim() {
                "" => {}
                "/exit" => break,
                "/clear" => messages.truncate(start),
                _ => {
                    messages.push(json!({"role": "user", "content": text}));
                    interrupt::defer();
                    let answer = runtime.block_on(self.answer(service, &messages))?;
                    if !interrupt::is_ctrl_c() {
                        interrupt::end_if_pending();
                    }
                    interrupt::dismiss();
                    match answer {
                        Some(answer) => messages.push(answer),
                        None => drop(messages.pop()),
                    }
                }
            }
        }
        Ok(())
    }

    /// Shows the model's answer, and gives it as a message unless it has no text.
    async fn answer(&self, service: &'static Service, messages: &[Value]) -> Result<Option<Value>> {
        let Self { predict, temp, top_k, top_p, seed, .. } = self;
        let request = json!({
            "messages": messages, "max_tokens": predict, "temperature": temp, "top_k": top_k, "top_p": top_p, "seed": seed,
        });
        let mut events = match service.ask(request, true) {
            Ok((events, _)) => events,
            Err(failure) if failure.code == Some(Failure::TOO_LONG) => {
                console::warn(format_args!("{}; /clear starts afresh", failure.message));
                return Ok(None);
            }
            Err(failure) => return Err(Error::Invalid(failure.message)),
        };

        let (mut all, mut signal) = (Parts::default(), std::pin::pin!(signalled()));
        let ending = loop {
            match tokio::select! { biased; () = &mut signal => break None, event = events.next() => event } {
                Event::Token(..) if console::is_closed() => break None,
                Event::Token(parts, _) => {
                    show(&parts, all.content.is_empty() && !all.reasoning.is_empty())?;
                    all.append(parts);
                }
                Event::End(ending) => break Some(ending.map_err(|failure| Error::Invalid(failure.message))?),
            }
        };
        console::print("\n")?;
        console::note(ending.map_or("stopped".into(), summary));
        Ok((!all.content.is_empty()).then(|| reply::message(all, false)))
    }
}

/// `None` at the end of the input. Ctrl-C drops what has been typed.
fn read_message(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut text = String::new();
    loop {
        match editor.readline(if text.is_empty() { "> " } else { ". " }) {
            Ok(line) => text += line.trim_start_matches('\u{FEFF}'),
            Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
            Err(ReadlineError::Eof) => return Ok((!text.is_empty()).then_some(text)),
            Err(error) => return Err(unreadable(error)),
        }
        let Some(start) = text.strip_suffix('\\') else { break };
        text = format!("{start}\n");
    }
    editor.add_history_entry(&text).map_err(unreadable)?;
    Ok(Some(text))
}

/// Only a terminal shows the thinking, and dimly. There the model's control characters are spelled out.
fn show(Parts { reasoning, content, .. }: &Parts, follows_thinking: bool) -> Result<()> {
    if !io::stdout().is_terminal() {
        return console::print(content);
    }
    let safe = |text: &str| -> String {
        let pieces = text
            .split_inclusive(['\n', '\t'])
            .map(|piece| piece.split_at(piece.trim_end_matches(['\n', '\t']).len()));
        pieces.map(|(text, space)| format!("{}{space}", escape(text))).collect()
    };
    let dim = if reasoning.is_empty() { String::new() } else { format!("\x1b[2m{}\x1b[0m", safe(reasoning)) };
    let gap = if follows_thinking && !content.is_empty() { "\n\n" } else { "" };
    console::print(format_args!("{dim}{gap}{}", safe(content)))
}

fn summary(Ending { reason, prompt_tokens, tokens, report, wait, writing }: Ending) -> String {
    let speed = match tokens {
        ..2 => String::new(),
        _ => format!(" at {:.1} tokens/s", (tokens - 1) as f64 / writing.as_secs_f64()),
    };
    let ending = if reason == "length" { ", stopped by -n or a full context" } else { "" };
    format!(
        "read {} tokens in {:.2} s; wrote {tokens}{speed}{ending}",
        prompt_tokens - report.cached,
        wait.as_secs_f64()
    )
}

fn unreadable(error: ReadlineError) -> Error {
    Error::Invalid(format!("can't read standard input: {error}"))
}
