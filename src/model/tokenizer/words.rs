//! Cuts text into words as a pipeline's pre-tokenizer does.
//!
//! The patterns are run here, since `tokenizers` stops at a regex's first error and takes the rest for one word.

use fancy_regex::Regex;
use tokenizers::{
    Offsets, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, Result, SplitDelimiterBehavior,
    pattern::{Invert, Pattern},
    pre_tokenizers::split::SplitPattern,
};

use super::word_rules::GPT2_WORDS;

/// How nearly every pattern ends: a run of white space leaves its last character to the word after it.
const SPACES: &str = r"|\s+(?!\S)|\s+";

pub(super) struct Words(Vec<Step>);

enum Step {
    Split { pattern: WordPattern, behavior: SplitDelimiterBehavior, invert: bool },
    SpaceFirst,
    Other(PreTokenizerWrapper),
}

impl Words {
    pub fn new(pre_tokenizer: Option<&PreTokenizerWrapper>) -> Result<Self> {
        let mut words = Self(Vec::new());
        pre_tokenizer.into_iter().try_for_each(|step| words.add(step))?;
        Ok(words)
    }

    fn add(&mut self, step: &PreTokenizerWrapper) -> Result<()> {
        match step {
            PreTokenizerWrapper::Sequence(steps) => {
                steps.as_ref().iter().try_for_each(|step| self.add(step))?
            }
            PreTokenizerWrapper::Split(split) if let SplitPattern::Regex(pattern) = &split.pattern => {
                let pattern = WordPattern::new(pattern)?;
                self.0.push(Step::Split { pattern, behavior: split.behavior, invert: split.invert });
            }
            PreTokenizerWrapper::ByteLevel(bytes) if bytes.use_regex => {
                let (pattern, behavior) = (WordPattern::new(GPT2_WORDS)?, SplitDelimiterBehavior::Isolated);
                self.0.extend(bytes.add_prefix_space.then_some(Step::SpaceFirst));
                self.0.push(Step::Split { pattern, behavior, invert: false });
                self.0.push(Step::Other(bytes.add_prefix_space(false).use_regex(false).into()));
            }
            other => self.0.push(Step::Other(other.clone())),
        }
        Ok(())
    }

    pub fn cut(&self, pieces: &mut PreTokenizedString) -> Result<()> {
        self.0.iter().try_for_each(|step| match step {
            Step::Split { pattern, behavior, invert } => pieces.split(|_, piece| match invert {
                true => piece.split(Invert(pattern), *behavior),
                false => piece.split(pattern, *behavior),
            }),
            Step::SpaceFirst => pieces.normalize(|piece| {
                if !piece.get().starts_with(' ') {
                    piece.prepend(" ");
                }
                Ok(())
            }),
            Step::Other(step) => step.pre_tokenize(pieces),
        })
    }
}

struct WordPattern {
    regex: Regex,
    /// Whether its last group stands for [`SPACES`], whose look-ahead needs a stack as deep as the run is long.
    has_spaces: bool,
}

impl WordPattern {
    fn new(pattern: &str) -> Result<Self> {
        let plain = pattern.strip_suffix(SPACES).map(|start| format!(r"{start}|(\s+)"));
        Ok(Self { regex: Regex::new(plain.as_deref().unwrap_or(pattern))?, has_spaces: plain.is_some() })
    }

    /// Where the word that the regex found at `start..end` really ends.
    fn end(&self, text: &str, start: usize, end: usize) -> Result<usize> {
        let last = text[start..end].char_indices().next_back().map_or(0, |(last, _)| last);
        if !self.has_spaces || last == 0 || end == text.len() || !text[start..end].trim_start().is_empty() {
            return Ok(end);
        }
        let groups = self.regex.captures_from_pos(text, start)?;
        Ok(if groups.is_some_and(|groups| groups.get(groups.len() - 1).is_some()) {
            start + last
        } else {
            end
        })
    }
}

impl Pattern for &WordPattern {
    fn find_matches(&self, text: &str) -> Result<Vec<(Offsets, bool)>> {
        let (mut parts, mut done, mut from) = (Vec::new(), 0, 0);
        while let Some(found) = self.regex.find_from_pos(text, from)? {
            let (start, end) = (found.start(), self.end(text, found.start(), found.end())?);
            parts.extend((done < start).then_some(((done, start), false)));
            parts.push(((start, end), true));
            done = end;
            // An empty match, as of a bare look-ahead, would be found again.
            from = if start == end { text.ceil_char_boundary((end + 1).min(text.len())) } else { end };
            if end == text.len() {
                break;
            }
        }
        parts.extend((done < text.len() || parts.is_empty()).then_some(((done, text.len()), false)));
        Ok(parts)
    }
}
