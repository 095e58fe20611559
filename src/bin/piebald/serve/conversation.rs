//! The messages and tools of a chat request, and their way through the model's template.

use piebald::model::{Conversation, Tokenizer};
use serde_json::{Map, Value, json};

use super::failure::Failure;
use super::fields::Fields;
use super::form::{Choice, Form, Tool};
use super::parser::is_of_name;
use super::request::{check_bytes, check_schema};
use super::service::Service;
use super::style::{Calls, Thinking};

const MAX_TOOLS: usize = 512;
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Takes a conversation's fields, and tells `form` of its tools.
pub fn read(fields: &mut Fields, form: &mut Form) -> Result<Conversation, Failure> {
    let mut conversation = Conversation::new(fields.require("messages")?);
    if conversation.messages.is_empty() {
        return Err(fields.mistake("messages", "must have at least one message"));
    }
    for (at, message) in conversation.messages.iter().enumerate() {
        if !ROLES.iter().any(|role| message["role"] == *role) {
            let reason = format_args!("must be one of {}", ROLES.join(", "));
            return Err(Failure::field(&format!("messages[{at}].role"), reason));
        }
        if let Some(name) = ["audio", "images", "function_call"].iter().find(|name| !message[name].is_null())
        {
            return Err(Failure::field(&format!("messages[{at}].{name}"), "is not supported"));
        }
    }
    conversation.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    // gpt-oss has three efforts, and others only a switch.
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        conversation.variables.entry("enable_thinking").or_insert((effort != "none").into());
        let effort = if matches!(&*effort, "none" | "minimal") { "low" } else { &effort };
        conversation.variables.entry("reasoning_effort").or_insert(effort.into());
    }

    conversation.tools = fields.take("tools")?.unwrap_or_default();
    if conversation.tools.len() > MAX_TOOLS {
        return Err(fields.mistake("tools", format_args!("has more than {MAX_TOOLS} tools")));
    }
    for (at, tool) in conversation.tools.iter().enumerate() {
        let tool = read_tool(Fields::new(&format!("tools[{at}]"), tool.clone())?)?;
        if form.tools.iter().any(|earlier| earlier.name == tool.name) {
            return Err(fields.mistake("tools", format_args!("has {} twice", tool.name)));
        }
        form.tools.push(tool);
    }
    form.allows_several_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    read_choice(fields.take("tool_choice")?.unwrap_or(json!("auto")), form)?;
    Ok(conversation)
}

fn read_tool(mut tool: Fields) -> Result<Tool, Failure> {
    if tool.require::<String>("type")? != "function" {
        return Err(tool.mistake("type", "must be function"));
    }
    let mut function = tool.object("function")?;
    let name: String = function.require("name")?;
    if !(1..=128).contains(&name.len()) || !name.chars().all(|character| is_of_name(&character)) {
        return Err(
            function.mistake("name", "must be 1 to 128 letters, digits, underscores, dashes and dots")
        );
    }
    let none = || Map::from_iter([("additionalProperties".into(), false.into())]);
    let mut parameters = function.take("parameters")?.unwrap_or_else(none);
    if *parameters.entry("type").or_insert("object".into()) != "object" {
        return Err(function.mistake("parameters", "must be the schema of an object"));
    }
    let parameters = parameters.into();
    check_schema(&parameters).map_err(|reason| function.mistake("parameters", reason))?;
    Ok(Tool { name, parameters, is_strict: function.take("strict")?.unwrap_or(false) })
}

fn read_choice(choice: Value, form: &mut Form) -> Result<(), Failure> {
    let mistake = |reason| Err(Failure::field("tool_choice", reason));
    form.choice = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto" | "none"), _) if form.tools.is_empty() => Choice::Absent,
        (Some("none"), _) => Choice::None,
        (Some("auto"), _) => Choice::Auto,
        (Some("required"), _) => Choice::Required,
        (None, Some(name)) => {
            form.tools.retain(|tool| tool.name == name);
            form.allows_several_calls = false;
            Choice::Required
        }
        _ => return mistake("must be none, auto, required or a function by name"),
    };
    if form.choice == Choice::Required && form.tools.is_empty() {
        return mistake("asks for a tool that isn't among the tools");
    }
    Ok(())
}

/// The prompt, and its [`marks`]. `form` learns how the model will mark its answer.
pub fn encode(
    service: &Service,
    mut conversation: Conversation,
    form: &mut Form,
) -> Result<(Vec<u32>, Vec<usize>), Failure> {
    let (tokenizer, has_tools) = (&service.vocabulary.tokenizer, !conversation.tools.is_empty());
    let template = tokenizer.chat_template(has_tools).unwrap_or_default();
    form.calls = Calls::of(template);
    if has_tools && form.calls.is_none() {
        return Err(Failure::field(
            "tools",
            "can't be used: the model's chat template has no way to call them that is known here",
        ));
    }
    if form.calls == Some(Calls::Bare) && form.choice == Choice::Auto && form.schema.is_some() {
        return Err(Failure::field(
            "response_format",
            "can't go with tools here, as this model's calls are plain JSON too",
        ));
    }
    if !template.contains("tool_calls") {
        let opening = form.calls.and_then(|calls| calls.openings().last()).unwrap_or(&"");
        conversation.messages.iter_mut().for_each(|message| write_calls_as_text(message, opening));
    }
    let unusable = |error| Failure::field("messages", format_args!("can't be used: {error}"));
    // The template may leave much out, such as old thinking.
    let size = json!([conversation.messages, conversation.tools, conversation.variables]).to_string().len();
    if check_bytes(service, "messages", size).is_err() {
        check_bytes(
            service,
            "messages",
            tokenizer.render_conversation(&conversation).map_err(unusable)?.len(),
        )?;
    }
    let prompt = tokenizer.encode_conversation(&conversation).map_err(unusable)?;
    form.thinking = Thinking::of(template, &service.vocabulary.end_of(&prompt));
    let marks = marks(tokenizer, &conversation.messages, &prompt);
    Ok((prompt, marks))
}

/// The ends of three messages. Other conversations share the first. The next turn shares the last, but often not what
/// follows it. And after the user's next question, templates drop the thinking that came since the latest one.
fn marks(tokenizer: &Tokenizer, messages: &[Value], prompt: &[u32]) -> Vec<usize> {
    let ends = || (1..=prompt.len()).filter(|&len| tokenizer.is_end(prompt[len - 1]));
    // Several tools' results make one turn.
    let turns = messages.chunk_by(|a, b| a["role"] == b["role"]);
    let since_question = turns.rev().take_while(|turn| turn[0]["role"] != "user").count();
    [ends().next(), ends().nth_back(since_question), ends().next_back()].into_iter().flatten().collect()
}

/// Some templates, such as Granite 3's, show only a message's text. The model would not see what a result answers.
fn write_calls_as_text(message: &mut Value, opening: &str) {
    let Some(calls) = message["tool_calls"].as_array().filter(|calls| !calls.is_empty()) else { return };
    let each = calls.iter().map(|call| {
        let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
        format!(r#"{{"name": {name}, "arguments": {arguments}}}"#)
    });
    let list = format!("{opening}[{}]", each.collect::<Vec<_>>().join(", "));
    match &mut message["content"] {
        Value::Array(parts) => parts.push(json!({"type": "text", "text": list})),
        text => *text = format!("{}{list}", text.as_str().unwrap_or_default()).into(),
    }
}
