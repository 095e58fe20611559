//! Checks the body of a request, and makes of it all that an answer needs.

use std::collections::{BTreeMap, HashSet};

use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::conversation;
use super::failure::Failure;
use super::fields::Fields;
use super::form::{Choice, Form};
use super::grammar;
use super::picker::{Picker, Sampling};
use super::service::Service;

const MAX_NESTING: usize = 64;
const MAX_SCHEMA_KIB: usize = 128;
/// For the depths of all that a schema refers to, added up.
const MAX_REFERRED_NESTING: usize = 2048;
/// Of one object. The time to compile them grows with the square.
pub(super) const MAX_PROPERTIES: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_RIVALS: usize = 20;

/// Fields that can't change an answer. There is one model, whatever name a request has for it.
const LABELS: &[&str] = &[
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "cache_prompt",
    "timings_per_token",
];

/// Fields that aren't supported, each with the value at which it asks for nothing.
fn neutral(name: &str) -> Option<Value> {
    Some(match name {
        "n" | "best_of" | "typical_p" | "tfs_z" => json!(1),
        "mirostat" | "top_a" | "dry_multiplier" | "xtc_probability" | "dynatemp_range" | "min_tokens" => {
            json!(0)
        }
        "echo" => json!(false),
        "suffix" | "grammar" => json!(""),
        "modalities" => json!(["text"]),
        "verbosity" => json!("medium"),
        _ => return None,
    })
}

/// How the answer is to be sent.
#[derive(Clone, Copy)]
pub struct Manner {
    pub is_chat: bool,
    pub is_streamed: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
}

pub struct Request {
    pub prompt: Vec<u32>,
    /// Where later prompts are likely to part from it.
    pub marks: Vec<usize>,
    /// The most tokens of the answer.
    pub limit: usize,
    /// How many rivals each token is reported with.
    pub logprobs: Option<usize>,
    pub ignores_end: bool,
    pub picker: Picker,
    pub form: Form,
    pub stops: Vec<String>,
    pub manner: Manner,
}

impl Request {
    pub fn read(service: &'static Service, body: Value, is_chat: bool) -> Result<Self, Failure> {
        if nesting(&body) > MAX_NESTING {
            return Err(Failure::field("the body", format_args!("is nested more than {MAX_NESTING} deep")));
        }
        let mut fields = Fields::new("", body)?;
        let sampling = read_sampling(&mut fields, service)?;
        let (stops, logprobs) = (read_stops(&mut fields)?, read_logprobs(&mut fields, is_chat)?);
        let limit = read_limit(&mut fields)?;
        let ignores_end = fields.take("ignore_eos")?.unwrap_or(false);
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let streams_usage =
            fields.take::<Value>("stream_options")?.is_some_and(|own| own["include_usage"] == true);
        let manner = Manner { is_chat, is_streamed, streams_usage, has_logprobs: logprobs.is_some() };

        let mut form = Form { schema: read_schema(&mut fields)?, ..Form::PLAIN };
        let is_harmless = |name: &str, value: &Value| {
            let is_same = |neutral: Value| {
                *value == neutral || (value.is_number() && value.as_f64() == neutral.as_f64())
            };
            LABELS.contains(&name) || neutral(name).is_some_and(is_same)
        };
        let (name, (prompt, marks)) = if is_chat {
            let conversation = conversation::read(&mut fields, &mut form)?;
            fields.finish(is_harmless)?;
            ("messages", conversation::encode(service, conversation, &mut form)?)
        } else {
            let (prompt, parses_special) = (fields.require("prompt")?, fields.take("parse_special")?);
            fields.finish(is_harmless)?;
            ("prompt", (encode_prompt(service, prompt, parses_special.unwrap_or(true))?, Vec::new()))
        };
        let room = match service.context.saturating_sub(prompt.len()) {
            _ if prompt.is_empty() => return Err(Failure::field(name, "must have at least one token")),
            0 => return Err(too_long(service, name, format_args!("{} tokens", prompt.len()))),
            room => room,
        };

        let constrained = if form.choice == Choice::Absent { "response_format" } else { "tools" };
        let constraint = grammar::write(&form)
            .and_then(|grammar| grammar.map(|grammar| service.vocabulary.constrain(grammar)).transpose())
            .map_err(|reason| Failure::field(constrained, format_args!("can't be enforced: {reason}")))?;
        if ignores_end && constraint.is_some() {
            return Err(Failure::field("ignore_eos", format_args!("can't go with {constrained}")));
        }
        let picker = Picker::new(sampling, &prompt, constraint);
        let picker = picker.map_err(|error| Failure::new(StatusCode::BAD_REQUEST, error))?;
        Ok(Self { prompt, marks, limit: limit.min(room), logprobs, ignores_end, picker, form, stops, manner })
    }
}

fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

fn read_sampling(fields: &mut Fields, service: &Service) -> Result<Sampling, Failure> {
    let mut own = service.sampling.clone();
    for (name, setting, range) in [
        ("temperature", &mut own.sampler.temperature, 0.0..=100.0),
        ("top_p", &mut own.sampler.top_p, 0.0..=1.0),
        ("min_p", &mut own.min_p, 0.0..=1.0),
        ("presence_penalty", &mut own.presence_penalty, -2.0..=2.0),
        ("frequency_penalty", &mut own.frequency_penalty, -2.0..=2.0),
        ("repetition_penalty", &mut own.repeat_penalty, 0.01..=100.0),
    ] {
        *setting = fields.within(name, range)?.unwrap_or(*setting);
    }
    // Under llama.cpp's name, it has llama.cpp's reach.
    if let Some(penalty) = fields.within("repeat_penalty", 0.01..=100.0)? {
        (own.repeat_penalty, own.repeat_last_n) = (penalty, 64);
    }
    // In both, -1 is no limit.
    let mut count = |name| fields.within(name, -1..=i64::from(i32::MAX)).map(|own| own.map(usize::try_from));
    own.repeat_last_n =
        count("repeat_last_n")?.map_or(own.repeat_last_n, |count| count.unwrap_or(usize::MAX));
    own.sampler.top_k = count("top_k")?.map_or(own.sampler.top_k, |count| count.unwrap_or(0));
    let seed = fields.take::<i128>("seed")?.filter(|&seed| seed != -1);
    own.sampler.seed = seed.map_or_else(super::random, |seed| seed as u64);

    for (token, bias) in fields.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default() {
        let tokens = service.vocabulary.pieces.len();
        if token as usize >= tokens || bias.abs() > 100.0 {
            let reason =
                format!("takes tokens below {tokens} and biases from -100 to 100, not {token}: {bias}");
            return Err(fields.mistake("logit_bias", reason));
        }
        own.bias.push((token, bias));
    }
    Ok(own)
}

fn read_limit(fields: &mut Fields) -> Result<usize, Failure> {
    let mut limit = usize::MAX;
    for name in ["max_tokens", "max_completion_tokens"] {
        match fields.take::<i64>(name)? {
            None | Some(-1) => {}
            Some(count @ 1..) => limit = limit.min(count as usize),
            Some(count) => return Err(fields.mistake(name, format_args!("must be 1 or more, not {count}"))),
        }
    }
    Ok(limit)
}

fn read_stops(fields: &mut Fields) -> Result<Vec<String>, Failure> {
    let list = fields.take("stop")?.map(|stop: Value| if stop.is_string() { json!([stop]) } else { stop });
    match list.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<String>>) {
        Ok(stops) if stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES) => {
            Ok(stops.into_iter().filter(|stop| !stop.is_empty()).collect())
        }
        _ => Err(fields.mistake(
            "stop",
            format_args!("must be up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes"),
        )),
    }
}

fn read_logprobs(fields: &mut Fields, is_chat: bool) -> Result<Option<usize>, Failure> {
    if !is_chat {
        return fields.within("logprobs", 0..=MAX_RIVALS);
    }
    match (fields.take("logprobs")?, fields.within("top_logprobs", 0..=MAX_RIVALS)?.unwrap_or(0)) {
        (Some(true), rivals) => Ok(Some(rivals)),
        (_, 0) => Ok(None),
        _ => Err(fields.mistake("top_logprobs", "needs logprobs to be true")),
    }
}

fn read_schema(fields: &mut Fields) -> Result<Option<Value>, Failure> {
    let Some(format) = fields.take("response_format")? else { return Ok(None) };
    let mut format = Fields::new("response_format", format)?;
    let schema: Option<Map<_, _>> = match format.require::<String>("type")?.as_str() {
        "text" => return Ok(None),
        // llama.cpp takes a schema here too.
        "json_object" => format.take("schema")?,
        "json_schema" => Some(format.object("json_schema")?.require("schema")?),
        other => {
            return Err(
                format.mistake("type", format_args!("is {other:?}, not text, json_object or json_schema"))
            );
        }
    };
    let schema = schema.map_or(json!({"type": "object"}), Value::Object);
    check_schema(&schema).map_err(|reason| fields.mistake("response_format", reason))?;
    Ok(Some(schema))
}

/// A schema is compiled by recursion, which follows its references. A long chain of those would overflow the stack.
pub fn check_schema(schema: &Value) -> Result<(), String> {
    if schema.to_string().len() > MAX_SCHEMA_KIB << 10 {
        return Err(format!("has a schema of over {MAX_SCHEMA_KIB} KiB"));
    }
    let (mut left, mut paths) = (vec![schema], HashSet::new());
    while let Some(value) = left.pop() {
        let counts =
            [value["properties"].as_object().map(Map::len), value["required"].as_array().map(Vec::len)];
        if counts.iter().any(|&count| count > Some(MAX_PROPERTIES)) {
            return Err(format!("has a schema with over {MAX_PROPERTIES} properties in one object"));
        }
        paths.extend(value["$ref"].as_str());
        left.extend(value.as_array().into_iter().flatten());
        left.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
    }
    let depth = |path: &str| {
        path.strip_prefix('#').and_then(|path| schema.pointer(path)).map_or(MAX_NESTING, nesting)
    };
    if paths.into_iter().map(depth).sum::<usize>() > MAX_REFERRED_NESTING {
        return Err(format!("has a schema whose references lead through over {MAX_REFERRED_NESTING} levels"));
    }
    Ok(())
}

/// A completion's prompt: a string or a list of tokens, or a list of one of those.
fn encode_prompt(service: &Service, prompt: Value, parses_special: bool) -> Result<Vec<u32>, Failure> {
    let (tokenizer, tokens) = (&service.vocabulary.tokenizer, service.vocabulary.pieces.len());
    let only =
        prompt.as_array().and_then(|list| list.first().filter(|first| list.len() == 1 && !first.is_number()));
    let prompt = only.unwrap_or(&prompt);
    if let Some(text) = prompt.as_str() {
        check_bytes(service, "prompt", text.len())?;
        let encoded = if parses_special { tokenizer.encode_raw(text) } else { tokenizer.encode(text) };
        return encoded.map_err(|error| Failure::field("prompt", format_args!("can't be read: {error}")));
    }
    let id = |item: &Value| item.as_u64().filter(|&id| id < tokens as u64).map(|id| id as u32);
    let ids = prompt.as_array().and_then(|list| list.iter().map(id).collect());
    ids.ok_or_else(|| {
        Failure::field("prompt", format_args!("must be one string, or one list of tokens below {tokens}"))
    })
}

/// Refuses text that can't fit the context whatever its tokens are, without the time and memory that finding them takes.
pub fn check_bytes(service: &Service, name: &str, bytes: usize) -> Result<(), Failure> {
    /// The longest spelling of a control token.
    const CONTROL_BYTES: usize = 32;
    let longest = service.vocabulary.pieces.iter().map(Vec::len).fold(CONTROL_BYTES, usize::max);
    if bytes / longest > service.context {
        Err(too_long(service, name, format_args!("{bytes} bytes")))
    } else {
        Ok(())
    }
}

/// Agents look for these words, and then shorten their conversation.
fn too_long(service: &Service, name: &str, size: std::fmt::Arguments) -> Failure {
    let reason = format!(
        "would take {size}, but the maximum context length is {} tokens, answer included (-c)",
        service.context
    );
    Failure::field(name, reason).with_code(Failure::TOO_LONG)
}
