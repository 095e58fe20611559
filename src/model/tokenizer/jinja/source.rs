//! Rewrites the parts of Jinja2's syntax that MiniJinja lacks or reads differently.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// In these patterns the end of the source closes anything, so that no search reads to there twice.
const STRING: &str = r#"'(?:[^'\\]|\\.)*(?:'|\\?\z)|"(?:[^"\\]|\\.)*(?:"|\\?\z)"#;

fn regex(pattern: &str) -> Regex {
    Regex::new(&pattern.replace("STRING", STRING)).expect("the patterns of this file are valid")
}

/// A comment, a raw block or a tag. Only these are changed, so that text and strings which look like them are not.
static PIECES: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r"(?s)\{#.*?(?:#\}|\z)|(?<opening>\{%[-+]?\s*raw\s*-?%\})(?<raw>.*?(?:\{%[-+]?\s*endraw|\z))",
        r#"|(?<tag>\{%(?:STRING|[^'"])*?(?:%\}|\z)|\{\{(?:STRING|[^'"])*?(?:\}\}|\z))"#
    ))
});
static TRAINING_MARK: LazyLock<Regex> = LazyLock::new(|| regex(r"^(\{%[-+]?\s*(?:end)?)generation\b"));
/// A string, perhaps with `%` and an operand: a number, a name or brackets, with any subscripts, calls and filters.
static STRINGS: LazyLock<Regex> = LazyLock::new(|| {
    let inner = r#"STRING|[^'"()\[\]{}]"#;
    let brackets = (0..3).fold(format!(r"[(\[{{](?:{inner})*[)\]}}]"), |nested, _| {
        format!(r"[(\[{{](?:{inner}|{nested})*[)\]}}]")
    });
    regex(&format!(r"(?s)(STRING)(?:\s*%\s*((?:STRING|[0-9A-Za-z_.]|\s*\|\s*|{brackets})+))?"))
});
static ESCAPES: LazyLock<Regex> = LazyLock::new(|| regex(r"\\(?:U([0-9a-fA-F]{8})|.)"));

pub(super) fn rewrite(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewritten =
        PIECES.replace_all(&source, |found: &Captures| match (found.name("raw"), found.name("tag")) {
            // Jinja2 keeps a new line after `{% raw %}`.
            (Some(raw), _) if raw.as_str().starts_with('\n') => {
                [&found["opening"], "\n", raw.as_str()].concat()
            }
            (_, Some(tag)) => rewrite_tag(tag.as_str()),
            _ => found[0].to_owned(),
        });
    rewritten.into_owned()
}

fn rewrite_tag(tag: &str) -> String {
    // `{% generation %}` marks the text that training scores, and renders as its contents.
    let tag = TRAINING_MARK.replace(tag, "${1}with");
    if !tag.trim_matches(['{', '%', '}']).contains('%') && !tag.contains(r"\U") {
        return tag.into_owned();
    }
    let rewritten = STRINGS.replace_all(&tag, |found: &Captures| {
        let string = ESCAPES.replace_all(&found[1], |escape: &Captures| {
            let code = escape.get(1).and_then(|digits| u32::from_str_radix(digits.as_str(), 16).ok());
            code.and_then(char::from_u32).filter(|c| !c.is_ascii()).map_or(escape[0].to_owned(), String::from)
        });
        match found.get(2) {
            Some(operand) => format!("({string} | percent({}))", operand.as_str()),
            None => string.into_owned(),
        }
    });
    rewritten.into_owned()
}
