//! A conversation, and its way from OpenAI's form through the model's template to tokens.

use serde_json::{Map, Value, json};

use super::{
    Tokenizer,
    shield::{Cover, Shield},
    template::Template,
};
use crate::{Error, Result};

/// One turn of a conversation that has only text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    /// Instructions that precede the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system", content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user", content: content.into() }
    }

    /// What the model said earlier.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant", content: content.into() }
    }
}

/// A conversation in the JSON of OpenAI's chat completions.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// Objects with a `role`, and a `content` that is a string, null or a list of text parts. Other fields, such as
    /// `tool_calls`, `tool_call_id` and `reasoning_content`, reach the template too. A call's `arguments` may be an
    /// object or the JSON text of one.
    pub messages: Vec<Value>,
    /// The tools that the model may call, each as `{"type": "function", "function": {...}}`. A template that has no
    /// place for tools leaves them out.
    pub tools: Vec<Value>,
    /// More variables for the template, such as `enable_thinking`. `add_generation_prompt` is true unless it is here.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// These messages, with no tools and no variables.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl Tokenizer {
    /// The tokens of a conversation in the model's chat template, up to the start of its answer. The
    /// messages stay text: they are not evaluated, and can't spell a control token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let messages =
            messages.iter().map(|Message { role, content }| json!({"role": role, "content": content}));
        self.encode_conversation(&Conversation::new(messages.collect()))
    }

    /// As [`encode_chat`](Self::encode_chat), with tools, their calls and their results. Those stay text as well.
    pub fn encode_conversation(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let (prompt, shield) = self.shielded_prompt(conversation)?;
        Ok(self.begun(self.encode_pieces(&prompt, Some(&shield))?))
    }

    /// The text that [`encode_conversation`](Self::encode_conversation) encodes. It is for reading: control tokens
    /// and a user's spellings of them look alike in it, so [`encode_raw`](Self::encode_raw) would confuse them.
    pub fn render_conversation(&self, conversation: &Conversation) -> Result<String> {
        let (prompt, shield) = self.shielded_prompt(conversation)?;
        Ok(prompt.chars().map(|character| shield.uncover(character)).collect())
    }

    /// Whether [`encode_chat`](Self::encode_chat) has a template to use.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template(false).is_some()
    }

    /// The Jinja source of the chat template. Some models have another for conversations with tools.
    pub fn chat_template(&self, with_tools: bool) -> Option<&str> {
        self.templates.source(with_tools)
    }

    fn shielded_prompt(&self, conversation: &Conversation) -> Result<(String, Shield<'_>)> {
        let Conversation { messages, tools, variables } = conversation;
        if let Some(name) = ["messages", "tools"].into_iter().find(|&name| variables.contains_key(name)) {
            return Err(Error::Invalid(format!("{name} can't be given as a variable of the chat template")));
        }
        let has_question =
            messages.iter().any(|message| message["role"] == "user" && message["content"] != "");
        let template = self.templates.choose(!tools.is_empty(), has_question)?;
        let in_form = |parse_arguments| -> Result<Vec<_>> {
            let each = messages.iter().enumerate().map(|(index, message)| {
                for_template(message, &template, parse_arguments)
                    .map_err(|reason| Error::Invalid(format!("messages[{index}] {reason}")))
            });
            each.collect()
        };
        // Most templates want a call's arguments as an object. A few add them to a string, and fail on an object.
        let parsed = in_form(true)?;
        self.render(&template, &parsed, conversation).or_else(|error| match in_form(false)? {
            unparsed if unparsed == parsed => Err(error),
            unparsed => self.render(&template, &unparsed, conversation).or(Err(error)),
        })
    }

    fn render(
        &self,
        template: &Template,
        messages: &[Value],
        Conversation { tools, variables, .. }: &Conversation,
    ) -> Result<(String, Shield<'_>)> {
        let all_text = json!([messages, tools, variables]).to_string();
        let mut shield = Shield::new(&self.controls, [all_text.as_str(), template.source]);
        let mut covered = |cover| -> Result<Map<String, Value>> {
            // A variable's words are the template's to compare, or to make tokens of.
            let mut values = cover_object(&mut shield, variables, Cover::Spellings)?;
            let messages = messages.iter().map(|message| cover_message(&mut shield, message, cover));
            values.insert("messages".into(), messages.collect::<Result<_>>()?);
            if !tools.is_empty() {
                let tools = tools.iter().map(|tool| cover_value(&mut shield, tool, cover, false));
                values.insert("tools".into(), tools.collect::<Result<_>>()?);
            }
            Ok(values)
        };
        let (faithful, strict) = (covered(Cover::Spellings)?, covered(Cover::Fragments)?);
        let prompt = template.render(&faithful, &shield.originals)?;
        if strict == faithful {
            return Ok((prompt, shield));
        }
        // The strict cover hides more than a template should miss, such as every `<`. So its prompt is used only if
        // the other has different control tokens, which means that the template made some from pieces of the texts.
        let safe = template.render(&strict, &shield.originals)?;
        let is_harmless = self.controls.found_in(&prompt).eq(self.controls.found_in(&safe));
        Ok((if is_harmless { prompt } else { safe }, shield))
    }
}

/// A message as templates expect it, or the end of a sentence on what is wrong with it.
fn for_template(message: &Value, template: &Template, parse_arguments: bool) -> Result<Value, String> {
    let mut fields = message.as_object().ok_or("is not an object")?.clone();
    // Templates ask whether a message has a field, and clients send empty ones.
    fields.retain(|_, value| !value.is_null() && *value != json!([]));
    let role = message["role"].as_str().ok_or("has no role")?;
    if role == "developer" && !template.source.contains("developer") {
        fields["role"] = "system".into();
    }

    let texts = match &message["content"] {
        Value::Null => Vec::new(),
        Value::String(text) => vec![text.as_str()],
        Value::Array(parts) => parts.iter().map(part_text).collect::<Result<_, _>>()?,
        _ => return Err("has a content that is neither a string nor a list of parts".into()),
    };
    let content = match !template.takes_strings || (template.takes_parts && role == "user" && texts.len() > 1)
    {
        true => texts.iter().map(|text| json!({"type": "text", "text": text})).collect(),
        false => texts.join("\n").into(),
    };
    fields.insert("content".into(), content);

    if let Some(calls) = fields.get_mut("tool_calls") {
        for call in calls.as_array_mut().ok_or("has tool_calls that are not a list")? {
            let Some(arguments) = call.pointer_mut("/function/arguments") else { continue };
            *arguments = match arguments.take() {
                Value::String(text) if parse_arguments && text.trim().is_empty() => json!({}),
                Value::String(text) if parse_arguments => serde_json::from_str(&text).unwrap_or(text.into()),
                object @ Value::Object(_) if !parse_arguments => object.to_string().into(),
                other => other,
            };
        }
    }
    // gpt-oss's template calls it `thinking`, and refuses a call that has both that and content.
    let has_room = !fields.contains_key("tool_calls") || texts.concat().is_empty();
    if let Some(reasoning) = fields.get("reasoning_content").cloned()
        && has_room
        && !template.source.contains("reasoning_content")
    {
        let name = if template.source.contains("message.thinking") { "thinking" } else { "reasoning" };
        fields.entry(name).or_insert(reasoning);
    }
    Ok(fields.into())
}

fn part_text(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text"), None) => Err("has a text part without a text".into()),
        _ => Err(format!("has a part of type {}; only text is supported", part["type"])),
    }
}

fn cover_message(shield: &mut Shield, message: &Value, cover: Cover) -> Result<Value> {
    let mut covered = cover_value(shield, message, cover, false)?;
    if message["role"] == "assistant" {
        covered["content"] = cover_value(shield, &message["content"], cover, true)?;
    }
    Ok(covered)
}

fn cover_value(shield: &mut Shield, value: &Value, cover: Cover, is_answer: bool) -> Result<Value> {
    Ok(match value {
        Value::String(text) => shield.cover(text, cover, is_answer)?.into(),
        Value::Array(items) => {
            items.iter().map(|item| cover_value(shield, item, cover, is_answer)).collect::<Result<_>>()?
        }
        Value::Object(fields) => cover_object(shield, fields, cover)?.into(),
        other => other.clone(),
    })
}

fn cover_object(
    shield: &mut Shield,
    fields: &Map<String, Value>,
    cover: Cover,
) -> Result<Map<String, Value>> {
    let each = fields.iter().map(|(key, value)| {
        Ok((shield.cover(key, cover, false)?, cover_value(shield, value, cover, false)?))
    });
    each.collect()
}
