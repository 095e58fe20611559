//! Writes a [`Form`] as a grammar in llguidance's dialect of Lark.
//!
//! The grammar is of text, in which a mark is its spelling, whichever tokens the model spells it with. Names in
//! capitals are regular expressions. The lexer takes the longest match and never goes back, so whatever may begin
//! alike, such as the whitespace before two marks, is inside them.

use serde_json::{Value, json};

use super::form::{Choice, Form, Tool};
use super::style::{Calls, Thinking, bare_heads};

const COMMON: &str = r#"
ANY: /(?s:.*)/
SPACE: /\s*/
WS: /[ \t\r\n]{1,8}/
ID: /[a-zA-Z0-9]{9}/
"#;

/// Keywords that narrow a string, which can't be held to where strings have no quotes.
const STRING_RULES: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];

/// `None` if any answer will do. An error names what can't be enforced.
pub fn write(form: &Form) -> Result<Option<String>, String> {
    if form.choice == Choice::Absent && form.schema.is_none() {
        return Ok(None);
    }
    let mut rules = vec![COMMON.to_owned()];
    let calls = form.calls.filter(|&calls| form.choice != Choice::Absent || calls == Calls::Channels);
    let mut text = vec!["ANY".to_owned()];
    let before = match (form.thinking, calls) {
        (_, Some(Calls::Channels)) => {
            // What the commentary channel says to nobody is text.
            let channels = if form.schema.is_some() { "/analysis/" } else { "/analysis|commentary/" };
            rules.push(format!(r#"aside[lazy]: "<|channel|>" {channels} "<|message|>" ANY "<|end|>""#));
            rules.push(
                r#"FINAL: "<|channel|>final" (" "? "<|constrain|>" /json|JSON/)? "<|message|>""#.into(),
            );
            r#"(aside "<|start|>assistant")*"#
        }
        (Thinking::Never, _) => "",
        (Thinking::Maybe([open, close]), _) => {
            rules.push(format!("thought[lazy]: WS? {} ANY {}", quote(open), quote(close)));
            text.push(format!("~(SPACE {} ANY)", quote(open)));
            "thought?"
        }
        (Thinking::Begun(close), _) => {
            rules.push(format!("thought[lazy]: ANY {}", quote(close)));
            "thought"
        }
    };
    text.extend(calls.map(|calls| match calls {
        Calls::Bare => {
            let heads: Vec<_> = form.tools.iter().map(|tool| head(calls, &tool.name)).collect();
            format!("~(SPACE ({} | {}) ANY)", any_of(calls.openings()), heads.join(" | "))
        }
        _ => format!("~(ANY {} ANY)", any_of(calls.openings())),
    }));
    rules.push(format!("TEXT: {}", text.join(" & ")));

    let mut endings = Vec::new();
    if form.choice != Choice::Required {
        rules.extend(form.schema.as_ref().map(|schema| format!("json: {}", json_rule(schema, true))));
        let header = if calls == Some(Calls::Channels) { "FINAL" } else { "" };
        let space = if before.starts_with("thought") { "WS?" } else { "" };
        endings.push(if form.schema.is_some() {
            format!("{header} {space} json")
        } else {
            format!("{header} TEXT")
        });
    }
    if let Some(calls) = calls.filter(|_| form.may_call()) {
        write_calls(form, calls, &mut rules)?;
        endings.push("calls".into());
    }
    rules.push(format!("start: {before} ({})", endings.join(" | ")));
    Ok(Some(rules.join("\n")))
}

/// Adds the rule `calls`.
fn write_calls(form: &Form, calls: Calls, rules: &mut Vec<String>) -> Result<(), String> {
    let lead = if form.choice == Choice::Auto && form.schema.is_none() { "TEXT" } else { "WS?" };
    let opening = any_of(calls.openings());
    let (close, next, last) = match calls {
        Calls::Tagged => (r#"WS? "}" WS? "</tool_call>" WS?"#, Some(&*opening), ""),
        Calls::Nested => (r#""</function>" WS? "</tool_call>" WS?"#, Some(&*opening), ""),
        Calls::Listed(_) => {
            (r#"("," WS? "\"id\":" WS? "\"" ID "\"")? WS? "}" WS?"#, Some(r#"",""#), r#""]""#)
        }
        Calls::Named => ("WS?", Some(&*opening), ""),
        Calls::Bare => (r#"WS? "}""#, None, ""),
        Calls::Channels => ("WS?", None, ""),
    };
    let first = match calls {
        Calls::Bare | Calls::Channels => "",
        _ => {
            let bracket = if matches!(calls, Calls::Listed(_)) { r#"WS? "[""# } else { "" };
            rules.push(format!("FIRST: {lead} {opening} {bracket}"));
            "FIRST"
        }
    };
    let next = next.filter(|_| form.allows_several_calls);
    rules.extend(next.map(|next| format!("NEXT: {close} {next}")));
    rules.push(format!("LAST: {close} {last}"));
    rules.push(format!("calls: {first} call {} LAST", if next.is_some() { "(NEXT call)*" } else { "" }));

    if calls == Calls::Nested {
        rules.push(r#"words[lazy]: ANY "</parameter>" WS"#.into());
        rules.push(r#"KEY: "<parameter=" /[^<>\n]+/ ">\n""#.into());
        rules.push(r#"VALUE_END: "\n</parameter>\n""#.into());
        rules.push("any_arguments: (KEY words)*".into());
    } else {
        rules.push(format!("any_arguments: {}", json_rule(&json!({"type": "object"}), true)));
    }
    let mut each = Vec::new();
    for (at, tool) in form.tools.iter().enumerate() {
        let lead = if calls == Calls::Bare { format!("WS? {opening}?") } else { String::new() };
        let space = if calls == Calls::Nested { "" } else { "WS?" };
        rules.push(format!("HEAD_{at}: {lead} {} {space}", head(calls, &tool.name)));
        // A schema fixes the order of the parameters, so a model that writes them in another would lose some.
        let arguments = match calls {
            _ if !tool.is_strict && form.choice == Choice::Auto => "any_arguments".into(),
            Calls::Nested => nested_arguments(tool)?,
            _ => json_rule(&tool.parameters, tool.is_strict),
        };
        rules.push(format!("call_{at}: HEAD_{at} {arguments}"));
        each.push(format!("call_{at}"));
    }
    rules.push(format!("call: {}", each.join(" | ")));
    Ok(())
}

/// What lies between the opening of a call and its arguments.
fn head(calls: Calls, name: &str) -> String {
    match calls {
        Calls::Tagged | Calls::Listed(_) => {
            format!(r#"WS? "{{" WS? "\"name\":" WS? "\"{name}\"," WS? "\"arguments\":""#)
        }
        Calls::Nested => format!(r#"WS? "<function={name}>\n""#),
        Calls::Bare => any_of(bare_heads(name)),
        Calls::Named => format!(r#"WS? "{name}" ("[CALL_ID]" ID)? "[ARGS]""#),
        Calls::Channels => {
            let (channel, to) =
                (r#""<|channel|>" /commentary|analysis/"#, format!(r#"" to=functions.{name}""#));
            format!(r#"({channel} {to} | {to} {channel}) (/ | ?<\|constrain\|>/ /json|code/)? "<|message|>""#)
        }
    }
}

/// A tool's parameters in tags, in the order of its schema.
fn nested_arguments(tool: &Tool) -> Result<String, String> {
    let mut rule = String::new();
    for key in tool.parameters["properties"].as_object().into_iter().flat_map(|properties| properties.keys())
    {
        let values = tool.alternatives(key).into_iter().map(|schema| nested_value(tool, schema));
        let values = values.collect::<Result<Vec<_>, _>>()?.join(" | ");
        let is_required =
            tool.parameters["required"].as_array().is_some_and(|keys| keys.iter().any(|own| own == key));
        let tag = quote(&format!("<parameter={key}>\n"));
        rule += &format!(" ({tag} ({values})){}", if is_required { "" } else { "?" });
    }
    Ok(rule)
}

fn nested_value(tool: &Tool, mut schema: Value) -> Result<String, String> {
    if let Some(values) =
        schema["enum"].as_array().cloned().or(schema.get("const").map(|only| vec![only.clone()]))
    {
        let spell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        return Ok(any_of(values.iter().map(|value| spell(value) + "\n</parameter>\n")));
    }
    match schema["type"].as_str() {
        Some("string") => {
            match STRING_RULES.into_iter().find(|&rule| tool.is_strict && !schema[rule].is_null()) {
                Some(rule) => {
                    Err(format!("this model can't be held to the {rule} of a parameter of {}", tool.name))
                }
                None => Ok("words".into()),
            }
        }
        Some("boolean") => Ok("/[Tt]rue|[Ff]alse/ VALUE_END".into()),
        Some("null") => Ok("/null|None/ VALUE_END".into()),
        Some(_) => {
            for shared in ["$defs", "definitions"].into_iter().filter(|&key| !tool.parameters[key].is_null())
            {
                schema[shared] = tool.parameters[shared].clone();
            }
            Ok(format!("{} VALUE_END", json_rule(&schema, tool.is_strict)))
        }
        None => Ok("words".into()),
    }
}

/// `schema` must be an object. Unless it `is_strict`, keywords that can't be enforced are passed over.
fn json_rule(schema: &Value, is_strict: bool) -> String {
    let mut schema = schema.clone();
    // With no bound, a model may write whitespace for ever.
    schema["x-guidance"] = json!({
        "whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,40}",
        "json_allow_general_unicode_escapes": true,
        "lenient": !is_strict,
    });
    format!("%json {schema}")
}

fn any_of(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let each: Vec<_> = texts.into_iter().map(|text| quote(text.as_ref())).collect();
    format!("({})", each.join(" | "))
}

/// Lark's strings are JSON's.
fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
