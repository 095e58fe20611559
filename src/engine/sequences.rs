//! The record of each sequence: its tokens, and how much of them the layers still remember. It touches no device.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::model::{Cache, Model};
use crate::{Error, Result};

/// A sequence of one [`Engine`](super::Engine). Any other engine refuses it, and so does that one
/// once the sequence is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId {
    /// Which ring it has, too.
    pub(super) place: usize,
    serial: u64,
}

/// A slot that holds the recurrent state after a sequence's first `len` tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    pub len: usize,
    pub slot: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Sequence {
    serial: u64,
    pub tokens: Vec<u32>,
    /// How many of the tokens the layers have taken in. The next step reads the rest first.
    pub read: usize,
    /// Where its rows start in the shared caches.
    pub first_row: usize,
    /// The longest that it has been since its ring was empty, which tells what has been overwritten there.
    pub reached: usize,
    /// The states after its last few tokens, oldest first.
    recent: VecDeque<State>,
    /// Each with the time at which it was made.
    checkpoints: Vec<(State, u64)>,
}

/// Slots are never copied: a fork or a checkpoint is one more reference, and a pass stores only into a slot with none.
pub(super) struct Sequences {
    cache: Cache,
    is_recurrent: bool,
    /// The window and the rows of a ring, if the windowed layers have rings.
    pub ring: Option<(usize, usize)>,
    /// By place.
    places: Vec<Option<Sequence>>,
}

impl Sequences {
    pub fn new(model: &Model, cache: Cache) -> Self {
        let is_recurrent = model.is_recurrent();
        let ring = model.window().and_then(|window| Some((window, cache.ring(window)?)));
        Self { cache, is_recurrent, ring, places: vec![None; cache.sequences] }
    }

    pub fn iter(&self) -> impl Iterator<Item = (SequenceId, &Sequence)> {
        let places = self.places.iter().enumerate();
        places.filter_map(|(place, own)| {
            own.as_ref().map(|own| (SequenceId { place, serial: own.serial }, own))
        })
    }

    pub fn get(&self, id: SequenceId) -> Result<&Sequence> {
        let found = self.places.get(id.place).and_then(Option::as_ref);
        found.filter(|own| own.serial == id.serial).ok_or_else(unknown)
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Result<&mut Sequence> {
        let found = self.places.get_mut(id.place).and_then(Option::as_mut);
        found.filter(|own| own.serial == id.serial).ok_or_else(unknown)
    }

    /// How many more tokens the pool holds.
    pub fn room(&self) -> usize {
        self.cache.context - self.iter().map(|(_, own)| own.tokens.len()).sum::<usize>()
    }

    /// Gives `sequence` a place and an id.
    pub fn insert(&mut self, sequence: Sequence) -> Result<SequenceId> {
        let full = || Error::Invalid(format!("the cache holds {} sequences at most", self.cache.sequences));
        let place = self.places.iter().position(Option::is_none).ok_or_else(full)?;
        let serial = tick();
        self.places[place] = Some(Sequence { serial, ..sequence });
        Ok(SequenceId { place, serial })
    }

    pub fn remove(&mut self, id: SequenceId) -> Result<()> {
        self.get(id)?;
        self.places[id.place] = None;
        Ok(())
    }

    /// The most of a sequence's first `len` tokens that the layers could go on from.
    pub fn resumable(&self, sequence: &Sequence, len: usize) -> usize {
        let mut len = len.min(sequence.read);
        if self.is_recurrent {
            len = sequence.state_within(len).map_or(0, |state| state.len);
        }
        // The next token sees the `window - 1` keys before it, and a ring has the last `rows` that were written.
        let is_overwritten = |(window, rows)| (len + 1).saturating_sub(window) + rows < sequence.reached;
        if self.ring.is_some_and(is_overwritten) { 0 } else { len }
    }

    /// Makes the layers forget all but a sequence's first `len` tokens, or more if they can't go back to there.
    pub fn forget_after(&mut self, id: SequenceId, len: usize) -> Result<()> {
        let len = self.resumable(self.get(id)?, len);
        let sequence = self.get_mut(id)?;
        let last = sequence.state_within(len);
        sequence.recent.retain(|state| state.len < len);
        sequence.recent.extend(last);
        sequence.checkpoints.retain(|(state, _)| state.len <= len);
        sequence.read = len;
        sequence.reached = if len == 0 { 0 } else { sequence.reached };
        Ok(())
    }

    /// Keeps a sequence's present state. Past the cache's limit, the checkpoint of least `worth` goes, and of equals
    /// the oldest. That is told a checkpoint's sequence, and the tokens that lie between it and the one before.
    pub fn checkpoint(
        &mut self,
        id: SequenceId,
        worth: impl Fn(SequenceId, Range<usize>) -> usize,
    ) -> Result<()> {
        let (time, sequence) = (tick(), self.get_mut(id)?);
        let Some(&state) = sequence.recent.back() else { return Ok(()) };
        sequence.checkpoints.retain(|(older, _)| older.len != state.len);
        sequence.checkpoints.push((state, time));

        // Forks share the checkpoints that they were made with.
        let mut worths = BTreeMap::new();
        for (id, own) in self.iter() {
            let mut before = 0;
            for &(State { len, .. }, time) in &own.checkpoints {
                let known = worths.entry(time).or_default();
                *known = worth(id, std::mem::replace(&mut before, len)..len).max(*known);
            }
        }
        let is_over = worths.len() > self.cache.checkpoints;
        let dropped = worths.into_iter().min_by_key(|&(_, worth)| worth).filter(|_| is_over);
        for sequence in self.places.iter_mut().flatten() {
            sequence.checkpoints.retain(|&(_, time)| dropped.is_none_or(|dropped| dropped.0 != time));
        }
        Ok(())
    }

    /// Records that a pass reads a sequence's next `count` tokens. It gives the slot that the first loads, if any, and
    /// those that the last few store.
    ///
    /// No earlier sequence of the pass can store into the slot that this one loads, since this one still refers to it.
    pub fn advance(&mut self, id: SequenceId, count: usize) -> Result<(Option<usize>, Vec<usize>)> {
        let (kept, is_recurrent) = (self.cache.rollback + 1, self.is_recurrent);
        let sequence = self.get_mut(id)?;
        sequence.read += count;
        sequence.reached = sequence.reached.max(sequence.read);
        if !is_recurrent {
            return Ok((None, Vec::new()));
        }
        let (load, stored) = (sequence.slot(), count.min(kept));
        sequence.recent.drain(..(sequence.recent.len() + stored).saturating_sub(kept));

        let mut is_used = vec![false; self.cache.slots()];
        self.iter().flat_map(|(_, own)| own.states()).for_each(|state| is_used[state.slot] = true);
        let stores: Vec<_> = (0..is_used.len()).filter(|&slot| !is_used[slot]).take(stored).collect();
        let sequence = self.get_mut(id)?;
        let lens = sequence.read + 1 - stored..;
        sequence.recent.extend(stores.iter().zip(lens).map(|(&slot, len)| State { len, slot }));
        Ok((load, stores))
    }

    /// Records that the first rows and slot have been filled with what a sequence's `tokens` leave behind.
    pub fn restore(&mut self, id: SequenceId, tokens: &[u32], reached: usize) -> Result<()> {
        let (len, is_recurrent, sequence) = (tokens.len(), self.is_recurrent, self.get_mut(id)?);
        let recent = (is_recurrent && len > 0).then_some(State { len, slot: 0 }).into_iter().collect();
        let (tokens, serial) = (tokens.to_vec(), sequence.serial);
        *sequence = Sequence { serial, tokens, read: len, reached, recent, ..Sequence::default() };
        Ok(())
    }
}

impl Sequence {
    /// The slot with the state after the tokens that it has read, if there is one.
    pub fn slot(&self) -> Option<usize> {
        self.recent.back().map(|state| state.slot)
    }

    fn states(&self) -> impl Iterator<Item = State> {
        self.recent.iter().copied().chain(self.checkpoints.iter().map(|checkpoint| checkpoint.0))
    }

    /// The latest state that has taken in at most `len` tokens.
    fn state_within(&self, len: usize) -> Option<State> {
        self.states().filter(|state| state.len <= len).max_by_key(|state| state.len)
    }
}

/// A number that is greater than any before it, in any engine.
fn tick() -> u64 {
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    CLOCK.fetch_add(1, Ordering::Relaxed)
}

fn unknown() -> Error {
    Error::Invalid("the engine has no such sequence; it may have been removed".into())
}
