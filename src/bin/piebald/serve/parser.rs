//! Takes an answer apart into thinking, text and tool calls as it arrives. Where its pieces end makes no difference.

use serde_json::Value;

use super::form::Form;
use super::style::{Calls, Thinking, bare_heads};

/// An answer, or what one token adds to it.
#[derive(Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

#[derive(Debug, PartialEq)]
pub struct Call {
    /// Its place among the answer's calls.
    pub index: usize,
    /// Only a call's first piece has it.
    pub name: Option<String>,
    /// JSON text.
    pub arguments: String,
}

impl Parts {
    pub fn append(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.content += &next.content;
        next.calls.into_iter().for_each(|call| self.append_call(call));
    }

    fn append_call(&mut self, call: Call) {
        match self.calls.last_mut() {
            Some(last) if last.index == call.index => last.arguments += &call.arguments,
            _ => self.calls.push(call),
        }
    }
}

enum State {
    /// Thinking may open here, with the first of these marks.
    Opening([&'static str; 2]),
    /// Until this mark.
    Thinking(&'static str),
    /// Where the text or the first call begins.
    Start,
    Text,
    /// All from the end of one call's arguments to the start of the next one's, or a channel's header.
    Head,
    Json {
        depth: usize,
        is_in_string: bool,
        is_escaped: bool,
    },
    /// Between nested tags' parameters.
    Parameters {
        is_first: bool,
    },
    /// A parameter that can only be a string, which is passed on as it comes.
    String,
    /// Any other, with the types that it may have.
    Value(Vec<Value>),
}

/// It counts on the [grammar](super::grammar) for what follows the opening of a call.
pub struct Parser {
    form: Form,
    state: State,
    /// What can't be told apart yet.
    held: String,
    /// Whether whitespace is being dropped, as it is on either side of thinking.
    is_trimming: bool,
    names: Vec<String>,
    parts: Parts,
}

impl Parser {
    pub fn new(form: Form) -> Self {
        let state = match form.thinking {
            _ if form.calls == Some(Calls::Channels) => State::Head,
            Thinking::Never => State::Start,
            Thinking::Maybe(marks) => State::Opening(marks),
            Thinking::Begun(close) => State::Thinking(close),
        };
        let is_trimming = matches!(state, State::Thinking(_));
        Self { form, state, held: String::new(), is_trimming, names: Vec::new(), parts: Parts::default() }
    }

    pub fn has_called(&self) -> bool {
        !self.names.is_empty()
    }

    pub fn push(&mut self, text: &str) -> Parts {
        self.held += text;
        while let Some(state) = self.advance() {
            self.state = state;
        }
        std::mem::take(&mut self.parts)
    }

    /// What was held back, now that nothing follows. A call that was cut short stays so.
    pub fn finish(&mut self) -> Parts {
        let rest = std::mem::take(&mut self.held);
        match self.state {
            State::Opening(_) | State::Start | State::Text => self.parts.content += &rest,
            State::Thinking(_) => self.parts.reasoning += rest.trim_end(),
            _ => {}
        }
        std::mem::take(&mut self.parts)
    }

    /// Takes what it can of the held text, and gives the next state if this one is over.
    fn advance(&mut self) -> Option<State> {
        if self.is_trimming {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
            self.is_trimming = self.held.is_empty();
        }
        let calls = self.form.calls.filter(|&calls| self.form.may_call() || calls == Calls::Channels);
        match self.state {
            State::Opening([open, close]) => {
                if !self.starts_with(&[open.to_owned()])? {
                    return Some(State::Start);
                }
                self.take_through(open);
                self.is_trimming = true;
                Some(State::Thinking(close))
            }
            State::Thinking(close) => {
                let (text, is_closed) = self.take_until(&[close], true);
                self.parts.reasoning += &text;
                self.is_trimming |= is_closed;
                is_closed.then_some(if calls == Some(Calls::Channels) { State::Head } else { State::Start })
            }
            State::Start => {
                let mut heads: Vec<_> =
                    calls.iter().flat_map(|calls| calls.openings()).map(|&mark| mark.into()).collect();
                if calls == Some(Calls::Bare) {
                    heads.extend(self.form.tools.iter().flat_map(|tool| bare_heads(&tool.name)));
                }
                Some(if self.starts_with(&heads)? { State::Head } else { State::Text })
            }
            State::Text => {
                // In JSON, a mark is a part of some string.
                let calls = calls.filter(|&calls| calls != Calls::Bare && self.form.schema.is_none());
                let (text, is_over) = self.take_until(calls.map_or(&[], Calls::openings), calls.is_some());
                self.parts.content += &text;
                is_over.then_some(State::Head)
            }
            State::Head => self.head(calls?),
            State::Json { .. } => self.json(),
            State::Parameters { is_first } => self.parameter(is_first),
            State::String => {
                let (text, is_over) = self.take_until(&["\n</parameter>", "</parameter>"], false);
                let quoted = Value::from(text).to_string();
                self.add_arguments(&quoted[1..quoted.len() - usize::from(!is_over)]);
                is_over.then_some(State::Parameters { is_first: false })
            }
            State::Value(ref types) => {
                let (types, text) = (types.clone(), self.take_through("</parameter>")?);
                self.add_arguments(&typed(text.strip_suffix('\n').unwrap_or(&text), &types).to_string());
                Some(State::Parameters { is_first: false })
            }
        }
    }

    fn head(&mut self, calls: Calls) -> Option<State> {
        let (before_name, end) = match calls {
            Calls::Tagged | Calls::Listed(_) => ("\"name\":", "\"arguments\":"),
            Calls::Bare => ("\"name\":", "\"parameters\":"),
            Calls::Nested => ("<function=", ">\n"),
            Calls::Named => ("[TOOL_CALLS]", "[ARGS]"),
            Calls::Channels => ("to=functions.", "<|message|>"),
        };
        let head = self.take_through(end)?;
        let name = match (head.rsplit_once(before_name).filter(|_| self.form.may_call()), calls) {
            (Some((_, name)), _) => name,
            (None, Calls::Channels) if head.contains("analysis") => return Some(State::Thinking("<|end|>")),
            (None, Calls::Channels) => return Some(State::Text),
            // The text has taken the opening.
            (None, Calls::Named) => &head,
            (None, _) => return Some(State::Head),
        };
        let name: String = name.trim_start().trim_start_matches('"').chars().take_while(is_of_name).collect();
        let index = self.names.len();
        self.parts.calls.push(Call { index, name: Some(name.clone()), arguments: String::new() });
        self.names.push(name);
        self.is_trimming = true;
        Some(match calls {
            Calls::Nested => State::Parameters { is_first: true },
            _ => State::Json { depth: 0, is_in_string: false, is_escaped: false },
        })
    }

    /// Passes on a call's arguments, up to the brace that closes them.
    fn json(&mut self) -> Option<State> {
        let State::Json { depth, is_in_string, is_escaped } = &mut self.state else { return None };
        let end = self.held.bytes().position(|byte| {
            match byte {
                _ if std::mem::take(is_escaped) => {}
                b'\\' => *is_escaped = true,
                b'"' => *is_in_string ^= true,
                b'{' if !*is_in_string => *depth += 1,
                b'}' if !*is_in_string => *depth = depth.saturating_sub(1),
                _ => {}
            }
            *depth == 0
        });
        let text: String = self.held.drain(..end.map_or(self.held.len(), |end| end + 1)).collect();
        self.add_arguments(&text);
        end.map(|_| State::Head)
    }

    fn parameter(&mut self, is_first: bool) -> Option<State> {
        if self.starts_with(&["</function>".to_owned()])? {
            self.add_arguments(if is_first { "{}" } else { "}" });
            return Some(State::Head);
        }
        let tag = self.take_through(">\n")?;
        let key = tag.split_once('=').map_or("", |(_, key)| key);
        let tool = self.form.tools.iter().find(|tool| Some(&tool.name) == self.names.last());
        let types: Vec<_> = tool.iter().flat_map(|tool| tool.alternatives(key)).flat_map(types_of).collect();
        let is_string = !types.is_empty() && types.iter().all(|kind| kind == "string");
        let (before, quote) = (if is_first { "{" } else { ", " }, if is_string { "\"" } else { "" });
        self.add_arguments(&format!("{before}{}: {quote}", Value::from(key)));
        Some(if is_string { State::String } else { State::Value(types) })
    }

    fn add_arguments(&mut self, text: &str) {
        if !text.is_empty() {
            self.parts.append_call(Call { index: self.names.len() - 1, name: None, arguments: text.into() });
        }
    }

    /// Whether one of `marks` is next but for whitespace, once that can be told.
    fn starts_with(&self, marks: &[String]) -> Option<bool> {
        let text = self.held.trim_start();
        let is_found = marks.iter().any(|mark| text.starts_with(mark));
        (is_found || !marks.iter().any(|mark| mark.starts_with(text))).then_some(is_found)
    }

    /// Once `mark` has come, takes it and gives what was before it.
    fn take_through(&mut self, mark: &str) -> Option<String> {
        let (before, after) =
            self.held.split_once(mark).map(|(before, after)| (before.into(), after.into()))?;
        self.held = after;
        Some(before)
    }

    /// Takes the text that is surely before any of `marks`, and says whether it has taken a mark too. With `trims`,
    /// whitespace before a mark is a part of the mark.
    fn take_until(&mut self, marks: &[&str], trims: bool) -> (String, bool) {
        let found = marks.iter().filter_map(|mark| Some((self.held.find(mark)?, mark.len()))).min();
        let start = found.map_or_else(|| start_of_any(&self.held, marks), |(start, _)| start);
        let text = if trims { self.held[..start].trim_end() } else { &self.held[..start] }.to_owned();
        self.held.drain(..found.map_or(text.len(), |(start, len)| start + len));
        (text, found.is_some())
    }
}

pub fn is_of_name(character: &char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(*character)
}

/// Where the end of `text` begins to spell one of `marks`, or its length if it doesn't.
pub fn start_of_any(text: &str, marks: &[impl AsRef<str>]) -> usize {
    let longest = marks.iter().map(|mark| mark.as_ref().len()).max().unwrap_or(0);
    let mut starts = text.len().saturating_sub(longest)..text.len();
    let spells = |rest| marks.iter().any(|mark| mark.as_ref().starts_with(rest));
    starts.find(|&start| text.get(start..).is_some_and(spells)).unwrap_or(text.len())
}

/// The types that a plain schema allows. Null stands for any.
fn types_of(schema: Value) -> Vec<Value> {
    match schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref)) {
        Some(values) => values.iter().map(|value| type_of(value).into()).collect(),
        None if schema["type"] == "integer" => vec!["number".into()],
        None => vec![schema["type"].clone()],
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// What a parameter's text means. Strings have no quotes there, so `1` is a string only if it can't be a number.
fn typed(text: &str, types: &[Value]) -> Value {
    // Templates write these as Python does.
    let python = [("True", "true"), ("False", "false"), ("None", "null")];
    let json = python.into_iter().find(|(word, _)| *word == text.trim()).map_or(text, |(_, json)| json);
    let may_be = |kind: &str| types.iter().any(|own| own == kind);
    let fits = |value: &Value| !value.is_string() && (may_be(type_of(value)) || !may_be("string"));
    serde_json::from_str(json).ok().filter(fits).unwrap_or_else(|| text.into())
}
