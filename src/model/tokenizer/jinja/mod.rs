//! Runs a template as Jinja2 does in the environment that `transformers` gives it.
//!
//! MiniJinja is the engine. What is here is where it differs from Jinja2, or from Python underneath.

mod filters;
mod json;
mod methods;
mod source;

use std::{collections::HashMap, fmt::Write};

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    syntax::SyntaxConfig,
    value::{Rest, ValueOrKwargs},
};

/// What a template may spend beside its variables, in instructions or 64-byte allocations. A template comes with
/// a downloaded model, so it must not be able to loop for ever. Real ones spend a few thousand.
const FUEL: usize = 1_000_000;

/// How deep a value may be to be printed, which is deeper than `serde_json` reads. A namespace can hold itself.
const DEEPEST: usize = 200;

/// `source` with the fields of `variables`, which are values: only `source` is evaluated. Each key of `originals`
/// stands in for its value.
pub(super) fn render(
    source: &str,
    variables: &serde_json::Value,
    originals: &HashMap<char, char>,
) -> Result<String, Error> {
    // Some templates look through all the messages for each one, or add each to the whole prompt so far.
    let messages = variables["messages"].as_array().map_or(0, Vec::len);
    let bytes = variables.to_string().len();
    let fuel = FUEL + 16 * bytes + messages * (1000 + 100 * messages + bytes / 32);
    let mut environment = Environment::new();
    environment.set_fuel(Some(fuel as u64));
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(methods::call);
    filters::add_to(&mut environment);
    let originals = originals.clone();
    environment.add_filter(
        "tojson",
        move |state: &mut State, value: &Value, arguments: Rest<ValueOrKwargs>| {
            json::dumps(state, value, &arguments.into_values(), &originals)
        },
    );
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        // `transformers` takes the time without its zone, and Python has six digits of a second.
        let pythons = |part: &str| part.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
        let (parts, mut text): (Vec<_>, _) = (format.split("%%").map(pythons).collect(), String::new());
        let written = write!(text, "{}", chrono::Local::now().format(&parts.join("%%")));
        written.map(|()| text).map_err(|_| invalid(format!("{format:?} is not a format of strftime")))
    });
    environment.render_str(&source::rewrite(source), json::to_value(variables))
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

/// The arguments of a call in the order of their `names`, whether they came by position or by keyword. One that is
/// absent is undefined.
fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (keywords, positional) = match arguments.split_last() {
        Some((last, rest)) if last.is_kwargs() => (Some(last), rest),
        _ => (None, arguments),
    };
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned().unwrap_or_default());
    if let Some(keywords) = keywords {
        for key in keywords.try_iter()? {
            let index = names.iter().position(|&name| key.as_str() == Some(name));
            bound[index.ok_or_else(|| invalid(format!("unknown keyword argument {key}")))?] =
                keywords.get_item(&key)?;
        }
    }
    Ok(bound)
}
