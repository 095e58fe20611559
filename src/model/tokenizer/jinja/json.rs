//! JSON into a template, and out of it as Python's `json.dumps` writes it, which is `tojson` in `transformers`.

use std::collections::HashMap;

use minijinja::{Error, State, Value, value::ValueKind};

use super::{DEEPEST, bind, invalid};

const WIDEST_INDENT: usize = 1024;

pub(super) fn to_value(json: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(whole), _) => whole.into(),
            (_, Some(whole)) => whole.into(),
            _ => number.as_f64().into(),
        },
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, value)| (key.as_str(), to_value(value))))
        }
    }
}

pub(super) fn dumps(
    state: &State,
    value: &Value,
    arguments: &[Value],
    originals: &HashMap<char, char>,
) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.kind() {
        ValueKind::Undefined | ValueKind::None => None,
        ValueKind::String if indent.len() <= Some(WIDEST_INDENT) => Some(indent.to_string()),
        _ => match indent.as_usize() {
            Some(width @ ..=WIDEST_INDENT) => Some(" ".repeat(width)),
            _ => return Err(invalid(format!("an indent is from 0 to {WIDEST_INDENT}, not {indent}"))),
        },
    };
    let (comma, colon) = match separators.is_true() {
        true => (separators.get_item_by_index(0)?.to_string(), separators.get_item_by_index(1)?.to_string()),
        false => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.is_true(), sort_keys.is_true());
    let mut writer =
        Writer { ensure_ascii, indent, comma, colon, sort_keys, originals, text: String::new(), paid: 0 };
    writer.value(state, value, 0)?;
    Ok(writer.text)
}

struct Writer<'a> {
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    originals: &'a HashMap<char, char>,
    text: String,
    /// How much of the text has cost fuel.
    paid: usize,
}

impl Writer<'_> {
    fn value(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        // A list that holds another many times over is small, and its text is not.
        state.consume_fuel(1 + (self.text.len() - self.paid) as u64 / 64)?;
        self.paid = self.text.len();
        let is_map = match value.kind() {
            ValueKind::Map => true,
            ValueKind::Seq | ValueKind::Iterable => false,
            ValueKind::String => return self.string(&value.to_string()),
            _ => {
                self.text += &scalar(value)?;
                return Ok(());
            }
        };
        if depth > DEEPEST {
            return Err(invalid("tojson was given a value that is too deep"));
        }
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.as_str().map_or_else(|| scalar(item), |key| Ok(key.into()))?)?;
                self.text += &self.colon;
                self.value(state, &value.get_item(item)?, depth + 1)?;
            } else {
                self.value(state, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(|error| invalid(error.to_string()))?;
        for character in quoted.chars() {
            match *self.originals.get(&character).unwrap_or(&character) {
                original if self.ensure_ascii && original > '~' => {
                    for unit in original.encode_utf16(&mut [0; 2]) {
                        self.text += &format!("\\u{unit:04x}");
                    }
                }
                _ => self.text.push(character),
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => {
            Ok(float(f64::try_from(value.clone())?).replace("inf", "Infinity").replace("nan", "NaN"))
        }
        kind => Err(invalid(format!("a value that is {kind} has no JSON"))),
    }
}

/// A number as Python prints it. Rust turns to an exponent at the same sizes, but writes `1e-7` for `1e-07`.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
