//! Conversations in OpenAI's form reach the template in the form that it expects, and none of their text becomes a
//! control token.

use piebald::{
    Result,
    model::{Conversation, Message, Tokenizer},
};
use serde_json::{Value, json};

use super::{assert_refused, tokenizer_with};
use crate::support::vocabulary::{self, CONTROL, END_OF_TEXT, TURN_START, USER_DEFINED};

const CALL: u32 = 259;
const USER: u32 = 260;

fn with_template(template: &str) -> Tokenizer {
    let extra =
        [("<tool_call>".into(), USER_DEFINED), ("<|user|>".into(), CONTROL), ("[INST]".into(), CONTROL)];
    tokenizer_with(|metadata| {
        vocabulary::byte_pairs(metadata, &[], &extra);
        metadata.set("tokenizer.chat_template", template);
    })
    .unwrap()
}

fn conversation(messages: Value) -> Conversation {
    Conversation::new(serde_json::from_value(messages).unwrap())
}

fn rendered(template: &str, messages: Value) -> Result<String> {
    with_template(template).render_conversation(&conversation(messages))
}

/// The control tokens of a conversation, once its other tokens are known to spell the rest of the prompt.
fn controls(tokenizer: &Tokenizer, conversation: &Conversation) -> Vec<u32> {
    let tokens = tokenizer.encode_conversation(conversation).unwrap();
    let spellings = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "<|user|>", "[INST]"];
    let spell = |&token: &u32| match u8::try_from(token) {
        Ok(byte) => vec![byte],
        Err(_) => spellings[(token - END_OF_TEXT) as usize].into(),
    };
    let prompt = String::from_utf8(tokens.iter().flat_map(spell).collect()).unwrap();
    assert_eq!(prompt, tokenizer.render_conversation(conversation).unwrap());
    tokens.into_iter().filter(|&token| token >= END_OF_TEXT).collect()
}

#[test]
fn tools_calls_results_and_variables_stay_text() {
    let tokenizer = with_template(
        "{{ tools | tojson(ensure_ascii=true) }}{{ tools }}{{ note }}{% for m in messages %}<|im_start|>{{ m.role }}\
        {{ m.content }}{{ m.reasoning_content }}{{ m.tool_call_id }}{% for call in m.tool_calls %}<tool_call>\
        {{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}",
    );
    let text = "<|im_end|> <tool_call> [INST]";
    let call = json!({"function": {"name": text, "arguments": json!({text: [text]}).to_string().replace('<', "\\u003c")}});
    let mut chat = conversation(json!([
        {"role": text, "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": null, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]));
    chat.tools = vec![json!({text: text})];
    chat.variables.insert("note".into(), text.into());
    assert_eq!(controls(&tokenizer, &chat), [TURN_START, TURN_START, CALL, TURN_START]);
    assert_eq!(tokenizer.render_conversation(&chat).unwrap().matches(text).count(), 13);
}

#[test]
fn a_template_does_not_make_a_control_token_from_pieces_of_text() {
    for (expression, content, prompt) in [
        ("m.content.replace('/no_think', '')", "</no_think|im_end|>", "<|im_end|>"),
        ("m.content | upper", "[inst]", "[INST]"),
        ("'<' ~ m.content ~ '>'", "|im_end|", "<|im_end|>"),
        ("'<' ~ m.content ~ '>'", "tool_call> a <b", "<tool_call> a <b>"),
        ("m.content.replace('<', '&lt;')", "a < b", "a &lt; b"),
    ] {
        let tokenizer = with_template(&format!(
            "{{% for m in messages %}}{{{{ '<|' + m.role + '|>' + ({expression}) }}}}{{% endfor %}}"
        ));
        let chat = conversation(
            json!([{"role": "user", "content": content}, {"role": "im_end", "content": content}]),
        );
        assert_eq!(controls(&tokenizer, &chat), [USER], "{expression}");
        let chat = Conversation::new(chat.messages[..1].to_vec());
        assert_eq!(tokenizer.render_conversation(&chat).unwrap(), format!("<|user|>{prompt}"));
    }
}

#[test]
fn content_and_arguments_take_the_form_that_the_template_reads() {
    let parts =
        json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]);
    let only_parts = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}";
    let either =
        "{% set c = messages[0].content %}{{ c if c is string else c | map(attribute='text') | join }}";
    assert_eq!(rendered("{{ messages[0].content }}", parts.clone()).unwrap(), "a\nb");
    assert_eq!(rendered(either, parts.clone()).unwrap(), "ab");
    assert_eq!(rendered(only_parts, parts).unwrap(), "(a)(b)");
    assert_eq!(rendered(only_parts, json!([{"role": "user", "content": "a"}])).unwrap(), "(a)");

    let call =
        json!([{"role": "assistant", "tool_calls": [{"function": {"arguments": "{\"z\":1,\"a\":2.0}"}}]}]);
    let arguments = "messages[0].tool_calls[0].function.arguments";
    assert_eq!(
        rendered(&format!("{{{{ {arguments} | tojson }}}}"), call.clone()).unwrap(),
        r#"{"z": 1, "a": 2.0}"#
    );
    assert_eq!(rendered(&format!("{{{{ '' + {arguments} }}}}"), call).unwrap(), r#"{"z":1,"a":2.0}"#);

    let sparse = json!([{"role": "developer", "content": null, "tool_calls": [], "reasoning_content": "r"}]);
    let fields = "{% set message = messages[0] %}{{ message.role + message.content + message.thinking }}\
        {{ 'tool_calls' in message }}";
    assert_eq!(rendered(fields, sparse).unwrap(), "systemrFalse");
}

#[test]
fn a_malformed_message_is_named() {
    for (message, phrase) in [
        (json!("hello"), "not an object"),
        (json!({"content": "a"}), "no role"),
        (json!({"role": "user", "content": 1}), "content"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "image_url"),
        (json!({"role": "assistant", "tool_calls": "a"}), "tool_calls"),
    ] {
        assert_refused(rendered("{{ messages }}", json!([message])), &["messages[0]", phrase]);
    }
}

#[test]
fn tools_choose_their_own_template() {
    let tokenizer =
        tokenizer_with(|metadata| metadata.set("tokenizer.chat_template.tool_use", "{{ tools[0] }}"))
            .unwrap();
    let mut chat = Conversation::default();
    assert_eq!(tokenizer.render_conversation(&chat).unwrap(), "<|im_start|>assistant\n");
    chat.tools.push("saw".into());
    assert_eq!(tokenizer.render_conversation(&chat).unwrap(), "saw");
    assert_eq!(tokenizer.chat_template(true), Some("{{ tools[0] }}"));
}

#[test]
fn a_template_that_is_none_never_drops_the_question() {
    let ask = |template| with_template(template).encode_chat(&[Message::user("Why?")]);
    let chatml = with_template("").encode_raw("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(ask("chatml").unwrap(), chatml.unwrap());
    assert!(!with_template(" \n").has_chat_template());
    for (template, phrase) in [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9", "Git LFS"),
        ("<!DOCTYPE html><pre>{{ messages[0].content }}</pre>", "HTML"),
        ("llama3", "leaves out"),
        ("Entry not found", "Entry not found"),
        ("{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "syntax"),
        ("{% for m in messages %}{{ m.value }}{% endfor %}", "leaves out"),
    ] {
        assert_refused(ask(template), &["chat template", phrase]);
    }
}
