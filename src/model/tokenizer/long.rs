//! Encodes a long text a stretch at a time, since the pipeline takes about 100 bytes for each that it is given.
//!
//! No rule says where every tokenizer may be cut, so each cut is tried out. The tokens are those of the whole text.

use crate::Result;

const STRETCH_BYTES: usize = 1 << 16;
/// How much of the text on either side of a cut is encoded with it.
const MARGIN_BYTES: usize = 512;
/// The places that are tried before a stretch is made longer instead.
const TRIES: usize = 16;

/// What `encode` would give for all of `text`.
pub(super) fn in_stretches(text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
    let before = |at: usize| text.floor_char_boundary(at.saturating_sub(MARGIN_BYTES));
    let after = |at: usize| text.ceil_char_boundary((at + MARGIN_BYTES).min(text.len()));
    // The tokens that follow `cut`, if none spans it.
    let following = |cut: usize| {
        let (left, both) = (encode(&text[before(cut)..cut])?, encode(&text[before(cut)..after(cut)])?);
        Ok(both.strip_prefix(&left[..]).map(|rest| (cut, left.len(), rest.to_vec())))
    };
    // A stretch is encoded from a margin before its start, so that it gets nothing that opens a text, such as
    // SentencePiece's space. `lead` counts that margin's tokens.
    let (mut tokens, mut start, mut lead, mut len) = (Vec::new(), 0, 0, STRETCH_BYTES);
    while text.len() - start > 2 * len {
        let tried = word_ends(text, start + len).take(TRIES).find_map(|cut| following(cut).transpose());
        let found: Result<_> = tried.transpose();
        if let Some((cut, next_lead, rest)) = found?
            && let stretch = encode(&text[before(start)..after(cut)])?
            && let Some(own) = stretch.strip_suffix(&rest[..]).and_then(|own| own.get(lead..))
        {
            tokens.extend_from_slice(own);
            (start, lead, len) = (cut, next_lead, STRETCH_BYTES);
        } else {
            len *= 2;
        }
    }
    tokens.extend(encode(&text[before(start)..])?.into_iter().skip(lead));
    Ok(tokens)
}

/// The places in the stretch after `from` where a run of letters, of digits or of signs ends.
fn word_ends(text: &str, from: usize) -> impl Iterator<Item = usize> {
    let from = text.ceil_char_boundary(from);
    let rest = &text[from..text.floor_char_boundary(from + STRETCH_BYTES)];
    let ends = |last: char, next: char| match last {
        _ if last.is_alphabetic() => !next.is_alphabetic(),
        _ if last.is_numeric() => !next.is_alphanumeric(),
        _ => !last.is_whitespace() && next.is_whitespace(),
    };
    let pairs = rest.chars().zip(rest.char_indices().skip(1));
    pairs.filter(move |&(last, (_, next))| ends(last, next)).map(move |(_, (at, _))| from + at)
}
