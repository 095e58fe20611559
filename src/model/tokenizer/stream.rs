//! Turns tokens back into text as they arrive.

use super::Tokenizer;

/// How a vocabulary writes bytes in its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Spelling {
    /// GPT-2's: every byte has a printable character.
    ByteLevel,
    /// SentencePiece's: `▁` is a space, and `<0x0A>` is a byte.
    SentencePiece,
}

impl Spelling {
    /// Appends the bytes that `token` stands for.
    pub fn append(self, token: &str, bytes: &mut Vec<u8>) {
        match self {
            Self::ByteLevel => match token.chars().map(byte_level_byte).collect::<Option<Vec<_>>>() {
                Some(decoded) => bytes.extend(decoded),
                None => bytes.extend(token.bytes()),
            },
            Self::SentencePiece => match sentencepiece_byte(token) {
                Some(byte) => bytes.push(byte),
                None => bytes.extend(token.replace('▁', " ").bytes()),
            },
        }
    }
}

/// Printable Latin-1 characters stand for themselves. The other 68 bytes follow from U+0100, in order.
fn byte_level_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100.. => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(code as usize - 0x100),
        _ => None,
    }
}

/// The byte that a token such as `<0x0A>` stands for.
pub(super) fn sentencepiece_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Decodes one token at a time, holding back the bytes of a character until it is complete.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    pending: Vec<u8>,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, pending: Vec::new() }
    }

    /// The text that `token` completes. Most control tokens have none. Bytes that can't be UTF-8 become U+FFFD.
    pub fn push(&mut self, token: u32) -> String {
        self.tokenizer.append_bytes(token, &mut self.pending);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete = self.pending.len() - if may_continue { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.pending[..complete]).into_owned();
        self.pending.drain(..complete);
        text
    }

    /// U+FFFD if the tokens ended inside a character, and otherwise nothing.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}
