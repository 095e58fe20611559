//! A model's chat templates, and the check that one is really a template.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
};

use serde_json::{Map, Value, json};

use super::jinja;
use crate::{Error, Result, io};

/// The name of the template for ordinary conversations, and of that for ones with tools.
pub(super) const DEFAULT: &str = "default";
pub(super) const TOOL_USE: &str = "tool_use";

/// What llama.cpp means by a template that is the word `chatml`.
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Default)]
pub(super) struct Templates {
    /// Each name's source, and the file that it came from.
    named: BTreeMap<String, (String, PathBuf)>,
    /// The spellings of the tokens with a job, under names such as `bos_token`.
    pub tokens: Map<String, Value>,
}

/// A template that has been tried on a made-up question.
pub(super) struct Template<'a> {
    pub source: &'a str,
    tokens: &'a Map<String, Value>,
    /// Whether a message's content may be a string, and whether it may be a list of parts.
    pub takes_strings: bool,
    pub takes_parts: bool,
}

impl Templates {
    /// Adds a template, or replaces that of this name. A blank one counts as absent.
    pub fn insert(&mut self, name: &str, source: &str, origin: impl Into<PathBuf>) {
        let source = match source.trim() {
            "" => return,
            "chatml" => CHATML,
            _ => source,
        };
        self.named.insert(name.to_owned(), (source.to_owned(), origin.into()));
    }

    /// Each name with its source.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.named.iter().map(|(name, (source, _))| (name.as_str(), source.as_str()))
    }

    pub fn source(&self, with_tools: bool) -> Option<&str> {
        self.entry(with_tools).map(|(source, _)| source.as_str())
    }

    fn entry(&self, with_tools: bool) -> Option<&(String, PathBuf)> {
        self.named.get(TOOL_USE).filter(|_| with_tools).or(self.named.get(DEFAULT))
    }

    /// The template for a conversation. If there is a question in it, the template must show it to the model.
    pub fn choose(&self, with_tools: bool, has_question: bool) -> Result<Template<'_>> {
        let (source, origin) =
            self.entry(with_tools).ok_or_else(|| Error::Invalid("the model has no chat template".into()))?;
        let unusable =
            |reason: &str| Error::format(origin, format!("the chat template is unusable: {reason}"));
        if let Some(reason) = io::placeholder(source.as_bytes()) {
            return Err(unusable(reason));
        }
        let template = Template { source, tokens: &self.tokens, takes_strings: true, takes_parts: false };
        // A template that fails on a made-up question may still take the real conversation, or say why not.
        const QUESTION: &str = "7304958162";
        let ask = |content: Value| {
            let messages = json!([{"role": "user", "content": content}]);
            template.render(&Map::from_iter([("messages".into(), messages)]), &HashMap::new()).ok()
        };
        let (string, parts) = (ask(QUESTION.into()), ask(json!([{"type": "text", "text": QUESTION}])));
        let shows = |prompt: &Option<String>| prompt.as_ref().is_some_and(|prompt| prompt.contains(QUESTION));
        if has_question && string.is_some() && !shows(&string) && !shows(&parts) {
            let start: String = source.chars().take(40).collect();
            return Err(unusable(&format!("it leaves out what the user says; it starts {start:?}")));
        }
        Ok(Template {
            takes_strings: shows(&string) || !shows(&parts),
            takes_parts: parts == string,
            ..template
        })
    }
}

impl Template<'_> {
    /// The prompt, from `values` and the defaults that `transformers` gives. `originals` has the shield's stand-ins.
    pub fn render(&self, values: &Map<String, Value>, originals: &HashMap<char, char>) -> Result<String> {
        let mut variables = self.tokens.clone();
        variables.extend(
            [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", true.into())]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        variables.extend(values.clone());
        jinja::render(self.source, &variables.into(), originals).map_err(|error| {
            // The message may quote the conversation.
            let message = error.to_string();
            let message: String = message.chars().map(|c| *originals.get(&c).unwrap_or(&c)).collect();
            Error::Invalid(format!("the model's chat template failed: {message}"))
        })
    }
}
