//! The sequences that finished jobs have left behind, and the choice of one for a new job to start from.

use super::core::shared_len;
use super::{Engine, SequenceId};
use crate::Result;

/// A sequence, and where later prompts are likely to part from it.
pub(super) struct Held {
    pub sequence: SequenceId,
    pub marks: Vec<usize>,
    /// The likeliest: the start of its last answer's turn.
    pub turn: usize,
}

/// The sequences that no job has. The least recently used is first.
#[derive(Default)]
pub(super) struct Prefixes(pub Vec<Held>);

impl Prefixes {
    /// A sequence with as many of `tokens` as any can give. It is an idle one itself if that loses nothing of its
    /// conversation, or if there is no room for a copy. One of the engine's sequences must be idle or not yet made.
    pub fn start(&mut self, engine: &mut Engine, tokens: &[u32]) -> Result<SequenceId> {
        let longest = engine.longest_prefix(tokens);
        let len = longest.map_or(0, |(_, len)| len);
        let mut source = longest.map(|(sequence, _)| sequence);
        let mut taken = None;
        for (at, held) in self.0.iter().enumerate().filter(|_| len > 0) {
            let shared = shared_len(engine.tokens(held.sequence)?, tokens);
            if engine.reusable(held.sequence, shared)? == len && taken.is_none() {
                (source, taken) = (Some(held.sequence), (shared >= held.turn).then_some(at));
            }
        }
        while taken.is_none() && !self.0.is_empty() {
            let has_place = engine.sequences.iter().count() < engine.options.cache.sequences;
            if has_place && engine.room() >= len {
                break;
            } else if source == Some(self.0[0].sequence) {
                taken = Some(0);
            } else {
                engine.remove(self.0.remove(0).sequence)?;
            }
        }
        match (taken.map(|at| self.0.remove(at).sequence), source) {
            (Some(sequence), _) => engine.truncate(sequence, len).map(|()| sequence),
            (None, Some(source)) => engine.fork_at(source, len),
            (None, None) => engine.add(),
        }
    }

    /// Cuts the ends off the oldest until there is room for `tokens`, or none is left.
    pub fn make_room(&mut self, engine: &mut Engine, tokens: usize) -> Result<()> {
        // In a pool with no rows to spare, every new token would move the other sequences.
        let spare = engine.options.cache.context / 32;
        if engine.room() >= tokens + spare {
            return Ok(());
        }
        while let Some(&Held { sequence, .. }) = self.0.first()
            && let lacking @ 1.. = (tokens + 2 * spare).saturating_sub(engine.room())
        {
            match engine.reusable(sequence, engine.tokens(sequence)?.len().saturating_sub(lacking))? {
                0 => engine.remove(self.0.remove(0).sequence)?,
                len => engine.truncate(sequence, len)?,
            }
        }
        Ok(())
    }
}
