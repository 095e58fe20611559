//! The methods of Python's strings, lists and dictionaries that `minijinja_contrib` lacks or takes fewer arguments for.

use minijinja::{Error, State, Value, value::ValueKind};

use super::{bind, invalid};

pub(super) fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let own = match (value.as_str(), value.kind(), method, arguments) {
        (Some(text), ..) => of_string(state, text, method, arguments)?,
        (_, ValueKind::Seq | ValueKind::Map, "copy", []) => Some(value.clone()),
        (_, ValueKind::Seq, "index", [wanted]) => {
            let index = value.try_iter()?.position(|item| item == *wanted);
            Some(index.ok_or_else(|| invalid(format!("{wanted} is not in the list")))?.into())
        }
        _ => None,
    };
    own.map_or_else(
        || minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
        Ok,
    )
}

fn of_string(
    state: &mut State,
    text: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Option<Value>, Error> {
    let only_string = || bind(arguments, ["text"]).and_then(|[given]| string(&given).map(str::to_owned));
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [characters] = bind(arguments, ["chars"])?;
            let is_cut = |c| characters.as_str().map_or(is_space(c), |listed| listed.contains(c));
            let text = if method == "rstrip" { text } else { text.trim_start_matches(is_cut) };
            if method == "lstrip" { text } else { text.trim_end_matches(is_cut) }.into()
        }
        "removeprefix" => text.strip_prefix(&only_string()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(&only_string()?).unwrap_or(text).into(),
        "split" | "rsplit" => {
            let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
            let count = most.as_usize().map_or(usize::MAX, |most| most.saturating_add(1));
            split(text, separator.as_str(), count, method == "rsplit")?.into_iter().collect()
        }
        "splitlines" => {
            let [keeps_ends] = bind(arguments, ["keepends"])?;
            lines(text)
                .map(|(line, end)| if keeps_ends.is_true() { [line, end].concat() } else { line.into() })
                .collect()
        }
        "partition" | "rpartition" => {
            let separator = only_string()?;
            let (found, missing) = match method {
                "partition" => (text.split_once(&separator), (text, "", "")),
                _ => (text.rsplit_once(&separator), ("", "", text)),
            };
            found.map_or(missing, |(before, after)| (before, separator.as_str(), after)).into()
        }
        "index" | "rindex" => match call(state, &text.into(), &method.replace("index", "find"), arguments)? {
            place if place.as_usize().is_none() => return Err(invalid("substring not found")),
            place => place,
        },
        "find" | "rfind" | "count" | "startswith" | "endswith" if arguments.len() > 1 => {
            let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
            let len = text.chars().count() as i64;
            let place =
                |given: Value, usual| given.as_i64().map_or(usual, |at| if at < 0 { at + len } else { at });
            let [start, end] = [place(start, 0), place(end, len)].map(|at| at.clamp(0, len) as usize);
            let part: String = text.chars().take(end).skip(start).collect();
            let found = call(state, &part.into(), method, &[wanted])?;
            found.as_usize().filter(|_| method.ends_with("find")).map_or(found, |at| (at + start).into())
        }
        "center" | "ljust" | "rjust" | "zfill" => {
            let [width, filler] = bind(arguments, ["width", "fillchar"])?;
            let width = i64::try_from(width)?.max(0) as usize;
            state.consume_fuel(width as u64 / 64)?;
            let gap = width.saturating_sub(text.chars().count());
            let (sign, filler, before) = match (method, filler.as_str().unwrap_or(" ")) {
                ("zfill", _) => (usize::from(text.starts_with(['+', '-'])), "0", gap),
                (_, filler) if filler.chars().count() != 1 => {
                    return Err(invalid("a filler is one character"));
                }
                ("center", filler) => (0, filler, gap / 2 + (gap & width & 1)),
                (_, filler) => (0, filler, if method == "rjust" { gap } else { 0 }),
            };
            [&text[..sign], &filler.repeat(before), &text[sign..], &filler.repeat(gap - before)]
                .concat()
                .into()
        }
        "title" => titled(text).into(),
        "istitle" => (text.chars().any(is_cased) && titled(text) == text).into(),
        "swapcase" => text.chars().map(|c| in_case(c, c.is_lowercase())).collect::<String>().into(),
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "isdecimal" => (!text.is_empty() && text.chars().all(|c| c.is_ascii_digit())).into(),
        _ => return Ok(None),
    }))
}

fn string(value: &Value) -> Result<&str, Error> {
    value.as_str().ok_or_else(|| invalid(format!("a string is needed, not {}", value.kind())))
}

/// Python counts ASCII's four separators as white space.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// At most `count` parts. Without a separator, runs of white space part them, and none is empty.
fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    count: usize,
    from_end: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut parts = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => {
            let (mut parts, mut rest) = (Vec::new(), text);
            loop {
                rest = if from_end {
                    rest.trim_end_matches(is_space)
                } else {
                    rest.trim_start_matches(is_space)
                };
                let cut = match from_end {
                    true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
                    false => rest.split_once(is_space),
                };
                let Some((word, remainder)) = cut.filter(|_| parts.len() + 1 < count) else { break };
                parts.push(word);
                rest = remainder;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
            parts
        }
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// Each line, and what ends it.
pub(super) fn lines(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    const ENDS: [char; 10] =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    std::iter::from_fn(move || {
        let (line, rest) = text.split_at(text.find(ENDS).unwrap_or(text.len()));
        let end = if rest.starts_with("\r\n") { 2 } else { rest.chars().next().map_or(0, char::len_utf8) };
        text = &rest[end..];
        (line.len() + end > 0).then_some((line, &rest[..end]))
    })
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

fn in_case(character: char, upper: bool) -> String {
    if upper { character.to_uppercase().collect() } else { character.to_lowercase().collect() }
}

/// Unlike the filter `title`, the method starts a word after anything but a letter: `It'S`.
fn titled(text: &str) -> String {
    let before = [' '].into_iter().chain(text.chars());
    text.chars().zip(before).map(|(character, before)| in_case(character, !is_cased(before))).collect()
}
