//! Jinja2's filters, tests and globals, where MiniJinja has none or another.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use minijinja::{
    Environment, Error, ErrorKind, State, Value, filters, functions,
    value::{Kwargs, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs},
};
use minijinja_contrib::{filters as extra, globals};

use super::{DEEPEST, bind, invalid, json::float, methods};

type Arguments = Rest<ValueOrKwargs>;

pub(super) fn add_to(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    take_arguments_either_way(environment);
    add_text_filters(environment);

    // What is no number gives a default even if none is named.
    environment.add_filter("int", |state: &mut State, value: &Value, arguments: Arguments| {
        let [default, base] = bind(&arguments.into_values(), ["default", "base"])?;
        Value::from_function(filters::int).call(state, &[trimmed(value), or(default, 0), base])
    });
    environment.add_filter("float", |state: &mut State, value: &Value, arguments: Arguments| {
        let [default] = bind(&arguments.into_values(), ["default"])?;
        Value::from_function(filters::float).call(state, &[trimmed(value), or(default, 0.0)])
    });

    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    // Functions are plain objects, and a macro looks like a map.
    environment.add_test("callable", |value: &Value| {
        value.kind() == ValueKind::Plain
            || (value.kind() == ValueKind::Map && value.to_string().starts_with("<macro "))
    });

    environment.add_function("namespace", |state: &mut State, arguments: Arguments| {
        let fields = Value::from_function(functions::dict).call(state, &arguments.into_values())?;
        Value::from_function(functions::namespace).call(state, &[fields])
    });
    environment.add_function("cycler", |items: Rest<Value>| {
        Value::from_object(Cycler { items: items.0, turns: 0.into() })
    });
    environment.add_function("lipsum", |state: &mut State, arguments: Arguments| {
        let [count, html, min, max] = bind(&arguments.into_values(), ["n", "html", "min", "max"])?;
        let options = [("html", or(html, true)), ("min", or(min, 20)), ("max", or(max, 100))];
        globals::lipsum(state, or(count, 5).as_usize(), options.into_iter().collect())
    });
}

/// In Jinja2 any argument may come by position or by keyword. MiniJinja wants the first so many by position, and the
/// rest by keyword.
fn take_arguments_either_way(environment: &mut Environment) {
    fn adapt<const N: usize>(
        environment: &mut Environment,
        name: &'static str,
        filter: Value,
        names: [&'static str; N],
        positional: usize,
    ) {
        environment.add_filter(name, move |state: &mut State, value: Value, arguments: Arguments| {
            let bound = bind(&arguments.into_values(), names)?;
            let given = bound[..positional]
                .iter()
                .rposition(|value| !value.is_undefined())
                .map_or(0, |last| last + 1);
            let mut arguments = [&[value], &bound[..given]].concat();
            let keywords =
                names.into_iter().zip(bound).skip(positional).filter(|(_, value)| !value.is_undefined());
            let keywords: Kwargs = keywords.collect();
            if keywords.args().next().is_some() {
                arguments.push(keywords.into());
            }
            filter.call(state, &arguments)
        });
    }
    macro_rules! adapt {
        ($($name:literal, $filter:path, $names:expr, $positional:literal;)*) => {
            $(adapt(environment, $name, Value::from_function($filter), $names, $positional);)*
        };
    }
    adapt! {
        "batch", filters::batch, ["linecount", "fill_with"], 2;
        "d", filters::default, ["default_value", "boolean"], 2;
        "default", filters::default, ["default_value", "boolean"], 2;
        "dictsort", filters::dictsort, ["case_sensitive", "by", "reverse"], 0;
        "filesizeformat", extra::filesizeformat, ["binary"], 1;
        "slice", filters::slice, ["slices", "fill_with"], 2;
        "sort", filters::sort, ["reverse", "case_sensitive", "attribute"], 0;
        "truncate", extra::truncate, ["length", "killwords", "end", "leeway"], 0;
        "unique", filters::unique, ["case_sensitive", "attribute"], 0;
        "wordwrap", extra::wordwrap, ["width", "break_long_words", "wrapstring", "break_on_hyphens"], 0;
    }
}

fn add_text_filters(environment: &mut Environment) {
    environment.set_formatter(|out, state, value| {
        minijinja::escape_formatter(out, state, &printable(state, value)?)
    });
    environment.add_filter("string", |state: &mut State, value: &Value| text(state, value));
    environment.add_filter("trim", |state: &mut State, value: &Value, arguments: Arguments| {
        let text = text(state, value)?.into();
        methods::call(state, &text, "strip", &arguments.into_values())
    });
    environment.add_filter("center", |state: &mut State, value: &Value, arguments: Arguments| {
        let ([width], text) = (bind(&arguments.into_values(), ["width"])?, text(state, value)?.into());
        methods::call(state, &text, "center", &[or(width, 80)])
    });
    environment.add_filter("replace", |state: &mut State, value: &Value, arguments: Arguments| {
        let [old, new, count] = bind(&arguments.into_values(), ["old", "new", "count"])?;
        let (whole, old, new) =
            (text(state, value)?.into(), text(state, &old)?.into(), text(state, &new)?.into());
        methods::call(state, &whole, "replace", &[old, new, count])
    });
    environment.add_filter("indent", indent);
    // `'%s' % x` is rewritten to this.
    environment.add_filter("percent", |state: &mut State, format: Value, operand: Value| {
        let arguments = if operand.is_tuple() { operand.try_iter()?.collect() } else { vec![operand] };
        state.apply_filter("format", &[vec![format], arguments].concat())
    });
    for name in ["e", "escape", "forceescape"] {
        environment.add_filter(name, move |state: &mut State, value: &Value| match value.is_safe() {
            true if name != "forceescape" => Ok(value.clone()),
            _ => text(state, value).map(|text| Value::from_safe_string(escaped(&text))),
        });
    }
    environment.add_filter("xmlattr", |state: &mut State, fields: &Value| {
        let mut attributes = String::new();
        for key in fields.try_iter()? {
            let value = fields.get_item(&key)?;
            if !value.is_none() && !value.is_undefined() {
                attributes +=
                    &format!(" {}=\"{}\"", escaped(&key.to_string()), escaped(&text(state, &value)?));
            }
        }
        Ok::<_, Error>(attributes)
    });
    environment.add_filter("urlencode", |state: &mut State, value: &Value| {
        let encoded =
            Value::from_function(filters::urlencode).call(state, std::slice::from_ref(value))?.to_string();
        Ok::<_, Error>(if value.kind() == ValueKind::Map { encoded.replace("%20", "+") } else { encoded })
    });
}

fn indent(state: &mut State, text: &str, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let margin = match width.as_str() {
        Some(margin) => margin.to_owned(),
        None => methods::call(state, &"".into(), "ljust", &[or(width, 4)])?.to_string(),
    };
    let mut indented = String::new();
    for (index, (line, _)) in methods::lines(&format!("{text}\n")).enumerate() {
        state.consume_fuel(margin.len() as u64 / 64)?;
        let has_margin = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        indented.extend([if index == 0 { "" } else { "\n" }, if has_margin { &margin } else { "" }, line]);
    }
    Ok(indented)
}

fn or(given: Value, default: impl Into<Value>) -> Value {
    if given.is_undefined() { default.into() } else { given }
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or(value.clone(), |text| text.trim().into())
}

fn escaped(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities.iter().fold(text.to_owned(), |text, (character, entity)| text.replace(*character, entity))
}

fn text(state: &mut State, value: &Value) -> Result<String, Error> {
    Ok(printable(state, value)?.to_string())
}

/// That of `minijinja_contrib` has neither `current` nor `reset`.
#[derive(Debug)]
struct Cycler {
    items: Vec<Value>,
    turns: AtomicUsize,
}

impl Cycler {
    fn at(&self, turn: usize) -> Value {
        turn.checked_rem(self.items.len()).map(|index| self.items[index].clone()).unwrap_or_default()
    }
}

impl Object for Cycler {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        (key.as_str() == Some("current")).then(|| self.at(self.turns.load(Relaxed)))
    }

    fn call_method(self: &Arc<Self>, _: &mut State, method: &str, _: &[Value]) -> Result<Value, Error> {
        match method {
            "next" => Ok(self.at(self.turns.fetch_add(1, Relaxed))),
            "reset" => {
                self.turns.store(0, Relaxed);
                Ok(().into())
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

/// A float, which prints as in Python.
#[derive(Debug)]
struct Float(f64);

impl Object for Float {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&float(self.0))
    }
}

/// `value`, with a [`Float`] for each float in it.
fn printable(state: &State, value: &Value) -> Result<Value, Error> {
    fn within(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
        state.consume_fuel(1)?;
        let inner = |item: &Value| within(state, item, depth + 1);
        match value.kind() {
            _ if depth > DEEPEST => Err(invalid("a value is too deep to print")),
            ValueKind::Number if !value.is_integer() => {
                Ok(Value::from_object(Float(value.clone().try_into()?)))
            }
            ValueKind::Seq if !value.is_tuple() => value.try_iter()?.map(|item| inner(&item)).collect(),
            ValueKind::Map => {
                let pairs = value.try_iter()?.map(|key| Ok((key.clone(), inner(&value.get_item(&key)?)?)));
                Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
            }
            _ => Ok(value.clone()),
        }
    }
    within(state, value, 0)
}
