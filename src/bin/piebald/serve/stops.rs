//! Ends a text at the first of a request's stop strings.

use super::parser::start_of_any;

pub struct Stops {
    strings: Vec<String>,
    /// The end of the text so far, which may be the start of one.
    held: String,
}

impl Stops {
    pub fn new(strings: Vec<String>) -> Self {
        Self { strings, held: String::new() }
    }

    /// Changes the next piece of the text into what can be passed on, and says whether a stop string has ended it.
    /// Nothing is held back from the last piece.
    pub fn filter(&mut self, piece: &mut String, is_last: bool) -> bool {
        self.held += piece;
        // The one that ends first counts, as it would if the text came a character at a time.
        let found =
            self.strings.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at)));
        let start = found.min().map(|(_, start)| start);
        let safe = if is_last { self.held.len() } else { start_of_any(&self.held, &self.strings) };
        *piece = self.held.drain(..start.unwrap_or(safe)).collect();
        start.is_some()
    }
}
