//! Text files, read alike whichever editor saved them, and text made safe for a terminal.

use std::{
    borrow::Cow,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use super::{limits, sniff};
use crate::{Error, Result};

/// Reads UTF-8 text, or UTF-16 that starts with a byte-order mark, from a file or a pipe.
///
/// The mark is dropped and Windows line ends become `\n`. Nothing else is changed.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(TextFile::open(path)?.start(usize::MAX)?.0)
}

/// A text of which only the start may be needed. It is read as by [`read_text`], and may be of any length.
#[derive(Debug)]
pub struct TextFile {
    path: PathBuf,
    file: File,
    /// All that has been read, as a pipe can't be read again.
    bytes: Vec<u8>,
}

impl TextFile {
    /// Opens a file or a pipe.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        Ok(Self { path: path.to_owned(), file, bytes: Vec::new() })
    }

    /// The text in about the first `len` bytes, and whether that is all of it.
    ///
    /// It fails if that takes more than [`limits::TEXT_BYTES`].
    pub fn start(&mut self, len: usize) -> Result<(String, bool)> {
        let (path, limit) = (&self.path, limits::TEXT_BYTES);
        let too_long = || {
            Error::format(path, format!("the text that is read of a file is limited to {} MiB", limit >> 20))
        };
        if len > limit && self.file.metadata().is_ok_and(|metadata| metadata.len() > limit as u64) {
            return Err(too_long());
        }
        // A byte more shows whether the text goes on.
        let wanted = len.min(limit) + 1;
        let mut more = (&self.file).take(wanted.saturating_sub(self.bytes.len()) as u64);
        more.read_to_end(&mut self.bytes).map_err(|cause| Error::io(path, cause))?;
        let is_whole = self.bytes.len() < wanted;
        if !is_whole && len > limit {
            return Err(too_long());
        }
        let mut text = decode(&self.bytes, is_whole).map_err(|reason| Error::format(path, reason))?;
        // It may be the first half of a line end.
        if !is_whole && text.ends_with('\r') {
            text.pop();
        }
        Ok((if text.contains("\r\n") { text.replace("\r\n", "\n") } else { text }, is_whole))
    }
}

/// Reads a JSON file, in any encoding that [`read_text`] accepts.
pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    let text = read_text(path)?;
    serde_json::from_str(&text).map_err(|error| match sniff::placeholder(text.as_bytes()) {
        Some(reason) => Error::format(path, reason),
        None if error.is_data() => Error::format(path, escape(&error.to_string())),
        None => Error::format(path, format!("not valid JSON: {error}")),
    })
}

/// `text` with the characters that would move a terminal's cursor, or reorder its line, spelled out.
pub fn escape(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Unless the text `is_whole`, its last character may be cut short, and is then left out.
fn decode(bytes: &[u8], is_whole: bool) -> Result<String, String> {
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => decode_utf16(rest, u16::from_le_bytes, is_whole)?,
        [0xFE, 0xFF, rest @ ..] => decode_utf16(rest, u16::from_be_bytes, is_whole)?,
        _ => decode_utf8(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes), is_whole)?,
    };
    if text.contains('\0') {
        return Err("it holds zero bytes, so it is binary, UTF-32, or UTF-16 without a byte-order mark; \
                    save the file as UTF-8"
            .into());
    }
    Ok(text)
}

fn decode_utf8(bytes: &[u8], is_whole: bool) -> Result<String, String> {
    str::from_utf8(bytes).map(String::from).or_else(|error| {
        let valid = &bytes[..error.valid_up_to()];
        if !is_whole && error.error_len().is_none() {
            return decode_utf8(valid, true);
        }
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        Err(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16, is_whole: bool) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks();
    let ends_in_half = !is_whole && pairs.last().is_some_and(|&pair| (0xD800..0xDC00).contains(&unit(pair)));
    let units = pairs[..pairs.len() - usize::from(ends_in_half)].iter().map(|&pair| unit(pair));
    let text = char::decode_utf16(units).collect::<Result<String, _>>().ok();
    text.filter(|_| odd.is_empty() || !is_whole)
        .ok_or_else(|| "it starts as UTF-16 but is not valid UTF-16".into())
}
