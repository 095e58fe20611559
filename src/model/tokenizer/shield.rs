//! Keeps a user's text from becoming a control token.
//!
//! The first character of each spelling of one is swapped for a stand-in while the template runs and the control
//! tokens are cut out, and swapped back before the rest is encoded. The template still sees the text, so it can trim
//! it, and words still merge across its edges as they did in training.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Bound::{Included, Unbounded},
};

use crate::{Error, Result};

/// Templates look these up and compare them, and some make a token of one on purpose, as in `'<|' + role + '|>'`.
const FIELD_WORDS: &str = "system developer user assistant tool ipython observation role content reasoning \
    reasoning_content thinking tools tool_calls tool_call_id id type text function name description arguments \
    parameters response properties required items enum nullable default object array string number integer boolean null";

/// The spellings that a text must not turn into tokens.
pub(super) struct Controls {
    /// Whether each is special. The others are tags such as Qwen's `<tool_call>`, which steer the model too, and go
    /// unmarked only so that they are printed.
    spellings: BTreeMap<String, bool>,
    initials: HashSet<char>,
    /// The spellings that start with punctuation, without that around them: `im_end` for `<|im_end|>`.
    names: HashSet<String>,
    longest: usize,
}

impl Controls {
    pub fn new(pipeline: &tokenizers::Tokenizer) -> Self {
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder().values();
        let spellings: BTreeMap<_, _> = added
            .filter(|token| token.special || (token.content.starts_with('<') && token.content.ends_with('>')))
            .map(|token| (token.content.clone(), token.special))
            .collect();
        let bracketed = spellings.keys().filter(|spelling| spelling.starts_with(is_punctuation));
        Self {
            initials: spellings.keys().filter_map(|spelling| spelling.chars().next()).collect(),
            names: bracketed.map(|spelling| spelling.trim_matches(is_punctuation).to_owned()).collect(),
            longest: spellings.keys().map(String::len).max().unwrap_or(0),
            spellings,
        }
    }

    pub fn contains(&self, spelling: &str) -> bool {
        self.spellings.contains_key(spelling)
    }

    /// Every spelling in `text`, in order.
    pub fn found_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let initials = text.char_indices().filter(|(_, character)| self.initials.contains(character));
        initials.flat_map(|(offset, _)| self.at_start(&text[offset..]).map(|(spelling, _)| spelling))
    }

    /// The spellings that `text` starts with, and whether each is special.
    fn at_start<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (&'a str, bool)> {
        let starts = text.char_indices().map(|(offset, character)| &text[..offset + character.len_utf8()]);
        let nearest = starts.map_while(|start| {
            let (spelling, &special) = self.spellings.range::<str, _>((Included(start), Unbounded)).next()?;
            spelling.starts_with(start).then(|| (spelling == start).then_some((start, special)))
        });
        nearest.flatten()
    }

    /// Where a name starts, if `text` opens with one, so that brackets around the text would make a token of it.
    fn opening_name(&self, text: &str) -> Option<usize> {
        let rest = text.trim_start_matches(is_punctuation);
        let ends = rest.match_indices(is_punctuation).map(|(end, _)| end).chain([rest.len()]);
        let mut words = ends.take_while(|&end| end <= self.longest).map(|end| &rest[..end]);
        words.any(|word| self.names.contains(word)).then_some(text.len() - rest.len())
    }
}

fn is_punctuation(character: char) -> bool {
    !character.is_alphanumeric()
}

/// How much of a text is covered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cover {
    /// Whole spellings.
    Spellings,
    /// Also whatever a template could complete to a spelling, by joining texts, cutting from one or bracketing it.
    Fragments,
}

pub(super) struct Shield<'a> {
    controls: &'a Controls,
    unused: Box<dyn Iterator<Item = char>>,
    stand_ins: HashMap<char, char>,
    /// The character that each stand-in hides.
    pub originals: HashMap<char, char>,
}

impl<'a> Shield<'a> {
    /// A shield whose stand-ins occur in none of `texts`.
    pub fn new<'t>(controls: &'a Controls, texts: impl IntoIterator<Item = &'t str>) -> Self {
        // Rare ideographs come before the private-use planes, since a template that prints a list escapes those.
        let candidates = ('\u{20000}'..='\u{2A6D6}').chain('\u{F0000}'..='\u{10FFFD}');
        let taken: HashSet<char> =
            texts.into_iter().flat_map(str::chars).filter(|&character| character >= '\u{20000}').collect();
        let unused = Box::new(candidates.filter(move |character| !taken.contains(character)));
        Self { controls, unused, stand_ins: HashMap::new(), originals: HashMap::new() }
    }

    /// `text` with stand-ins. In an answer, which the model wrote, tags stay tags, since templates look for them.
    pub fn cover(&mut self, text: &str, cover: Cover, is_answer: bool) -> Result<String> {
        let controls = self.controls;
        let fragments = cover == Cover::Fragments && !FIELD_WORDS.split(' ').any(|word| word == text);
        let name = controls.opening_name(text).filter(|_| fragments && !is_answer);
        let is_covered = |offset: usize, character: char| {
            if !controls.initials.contains(&character) {
                return false;
            }
            match controls.at_start(&text[offset..]).map(|(_, special)| special).max() {
                Some(special) => special || !is_answer,
                None => fragments && is_punctuation(character) && !character.is_whitespace(),
            }
        };
        text.char_indices()
            .map(|(offset, character)| match name == Some(offset) || is_covered(offset, character) {
                true => self.stand_in(character),
                false => Ok(character),
            })
            .collect()
    }

    fn stand_in(&mut self, character: char) -> Result<char> {
        if let Some(&stand_in) = self.stand_ins.get(&character) {
            return Ok(stand_in);
        }
        let stand_in = self.unused.next();
        let stand_in = stand_in
            .ok_or_else(|| Error::Invalid("the text uses nearly every private-use character".into()))?;
        self.stand_ins.insert(character, stand_in);
        self.originals.insert(stand_in, character);
        Ok(stand_in)
    }

    /// The character that `character` stands in for, or itself.
    pub fn uncover(&self, character: char) -> char {
        self.originals.get(&character).copied().unwrap_or(character)
    }
}
