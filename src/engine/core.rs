//! The engine, and all that it does to sequences besides running them.

use std::fmt;

use super::draft_model::DraftModel;
use super::pacing::Pacing;
use super::passes::Passes;
use super::pool::{self, Claim};
use super::sequences::{Sequence, Sequences};
use super::{EngineOptions, SequenceId, Weights, weights::state_of};
use crate::model::{Memory, Model};
use crate::{Context, Error, Result, Role, Tensor, TensorSet, TensorSpec};

/// Sequences of tokens on one model, which share its caches and its passes.
///
/// Whatever is done to a sequence, its next logits are those of reading its tokens alone. Where the layers can't go
/// back far enough, or a pass has failed, the next step reads the lost tokens again.
pub struct Engine {
    pub(super) weights: Weights,
    pub(super) options: EngineOptions,
    /// The weights and the state.
    pub(super) tensors: TensorSet,
    pub(super) sequences: Sequences,
    pub(super) passes: Passes,
    pub(super) draft: Option<Box<DraftModel>>,
    pub(super) pacing: Pacing,
}

/// How the rows of a state tensor are shared out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    /// Each sequence has a run of rows, one for each token.
    Pool,
    /// Each sequence has a ring of rows.
    Rings,
    /// It has slots.
    Slots,
}

impl Engine {
    /// Stores the model's tensors as `placed` says, which comes from [`Model::place`]. `progress` is called with
    /// the number of weight values written so far, and their total.
    pub fn load(
        model: &Model,
        context: &Context,
        placed: &[TensorSpec],
        options: EngineOptions,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        // The state comes first, so that a model which doesn't fit fails before minutes of conversion.
        let state = allocate(model, context, &state_of(model, placed), &options)?;
        Self::with_state(Weights::load(model, context, placed, &options, progress)?, state, options)
    }

    /// Another engine on weights that are loaded, with caches of its own. They must be as large as those that the
    /// weights were placed for. Engines may run on different threads.
    pub fn new(weights: &Weights, options: EngineOptions) -> Result<Self> {
        let state = allocate(weights.model(), &weights.0.context, &weights.0.state, &options)?;
        Self::with_state(weights.clone(), state, options)
    }

    fn with_state(weights: Weights, mut tensors: TensorSet, options: EngineOptions) -> Result<Self> {
        weights.0.tensors.iter().try_for_each(|tensor| tensors.insert(tensor.clone()))?;
        let sequences = Sequences::new(weights.model(), options.cache);
        let draft = weights
            .0
            .draft
            .as_ref()
            .map(|draft| DraftModel::new(draft, &options).map(Box::new))
            .transpose()?;
        Ok(Self {
            weights,
            options,
            tensors,
            sequences,
            passes: Passes::default(),
            draft,
            pacing: Pacing::default(),
        })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        self.weights.model()
    }

    /// The weights, which other engines can share.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The options that it was made with.
    pub fn options(&self) -> &EngineOptions {
        &self.options
    }

    /// How many more tokens fit, in all the sequences together.
    pub fn room(&self) -> usize {
        self.sequences.room()
    }

    /// A sequence's tokens.
    pub fn tokens(&self, sequence: SequenceId) -> Result<&[u32]> {
        Ok(&self.sequences.get(sequence)?.tokens)
    }

    /// How many of a sequence's last tokens its next step must read again, before the new ones.
    pub fn unread(&self, sequence: SequenceId) -> Result<usize> {
        self.sequences.get(sequence).map(|own| own.tokens.len() - own.read)
    }

    /// Adds an empty sequence.
    pub fn add(&mut self) -> Result<SequenceId> {
        self.sequences.insert(Sequence::default())
    }

    /// Adds a copy of a sequence. Its keys and values are copied on their devices, and recurrent state is shared.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.fork_at(sequence, usize::MAX)
    }

    /// As [`fork`](Self::fork), with only the first `len` tokens, which are all that it needs room for.
    pub fn fork_at(&mut self, sequence: SequenceId, len: usize) -> Result<SequenceId> {
        let original = self.sequences.get(sequence)?.clone();
        let len = len.min(original.tokens.len());
        self.check_room(len)?;
        let copy = self.sequences.insert(original)?;
        let copied = self.truncate(copy, len).and_then(|()| self.copy_rows(sequence, copy));
        copied.map(|()| copy).inspect_err(|_| drop(self.sequences.remove(copy)))
    }

    fn copy_rows(&mut self, original: SequenceId, copy: SequenceId) -> Result<()> {
        // It gets its place as a sequence that has no rows yet.
        let read = std::mem::take(&mut self.sequences.get_mut(copy)?.read);
        self.arrange_pool()?;
        self.sequences.get_mut(copy)?.read = read;
        let (from, to) = (self.sequences.get(original)?.first_row, self.sequences.get(copy)?);
        self.state(Sharing::Pool).try_for_each(|cache| cache.copy_rows(from..from + read, to.first_row))?;
        let Some((_, ring)) = self.sequences.ring else { return Ok(()) };
        let rows = original.place * ring..original.place * ring + to.reached.min(ring);
        self.state(Sharing::Rings).try_for_each(|cache| cache.copy_rows(rows.clone(), copy.place * ring))
    }

    /// Drops all but a sequence's first `len` tokens. That copies nothing, and nothing need be read again if the layers
    /// can go back that far: see [`reusable`](Self::reusable).
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        self.sequences.get_mut(sequence)?.tokens.truncate(len);
        self.sequences.forget_after(sequence, len)
    }

    /// Drops a sequence.
    pub fn remove(&mut self, sequence: SequenceId) -> Result<()> {
        self.sequences.remove(sequence)
    }

    /// Keeps a sequence's recurrent state as it is now, so that it can go back to here from any distance. It copies
    /// nothing. Past the cache's [`checkpoints`](crate::model::Cache::checkpoints), the oldest is given up.
    pub fn checkpoint(&mut self, sequence: SequenceId) -> Result<()> {
        self.sequences.checkpoint(sequence, |_, _| 0)
    }

    /// How many of a sequence's first `len` tokens would not be read again if it were cut there.
    pub fn reusable(&self, sequence: SequenceId, len: usize) -> Result<usize> {
        Ok(self.sequences.resumable(self.sequences.get(sequence)?, len))
    }

    /// The sequence that would save the most reading as the start of `tokens`, and how many of them it would save.
    pub fn longest_prefix(&self, tokens: &[u32]) -> Option<(SequenceId, usize)> {
        let saved = self
            .sequences
            .iter()
            .map(|(id, own)| (id, self.sequences.resumable(own, shared_len(&own.tokens, tokens))));
        saved.filter(|&(_, len)| len > 0).max_by_key(|&(_, len)| len)
    }

    pub(super) fn check_room(&self, tokens: usize) -> Result<()> {
        match self.room() {
            room if room >= tokens => Ok(()),
            room => {
                Err(Error::Invalid(format!("can't read {tokens} tokens: the context has room for {room}")))
            }
        }
    }

    /// The state tensors whose rows are shared out in this way.
    pub(super) fn state(&self, sharing: Sharing) -> impl Iterator<Item = &Tensor> {
        let sharing_of = |spec| match self.model().memory_of(spec) {
            Memory::Recurrent => Sharing::Slots,
            Memory::Window(_) if self.sequences.ring.is_some() => Sharing::Rings,
            _ => Sharing::Pool,
        };
        let state = self.tensors.iter().filter(|tensor| tensor.spec().role == Role::State);
        state.filter(move |tensor| sharing_of(tensor.spec()) == sharing)
    }

    /// Gives every sequence a row for each of its tokens, moving those that are in another's way.
    pub(super) fn arrange_pool(&mut self) -> Result<()> {
        let claim =
            |own: &Sequence| Claim { first: (own.read > 0).then_some(own.first_row), rows: own.tokens.len() };
        let (ids, claims): (Vec<_>, Vec<_>) = self.sequences.iter().map(|(id, own)| (id, claim(own))).unzip();
        let firsts = pool::arrange(&claims, self.options.cache.context);
        let mut moves = Vec::new();
        for ((id, claim), first) in ids.into_iter().zip(claims).zip(firsts) {
            match claim.first {
                Some(old) => moves.extend((old != first).then_some((old, first, id))),
                None => self.sequences.get_mut(id)?.first_row = first,
            }
        }
        pool::safe_order(&mut moves);
        for (from, to, id) in moves {
            let rows = from..from + self.sequences.get(id)?.read;
            let moved = self.state(Sharing::Pool).try_for_each(|cache| cache.copy_rows(rows.clone(), to));
            self.sequences.get_mut(id)?.first_row = to;
            moved.inspect_err(|_| drop(self.sequences.forget_after(id, 0)))?;
        }
        Ok(())
    }
}

/// How many tokens two lists start with alike.
pub(super) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Fills a state tensor with zero bytes, which mean zero in every type.
pub(super) fn zero(state: &Tensor) -> Result<()> {
    let mut parts = state.parts().iter().enumerate();
    parts.try_for_each(|(index, part)| state.write_part(index, &vec![0; part.bytes()]))
}

fn allocate(
    model: &Model,
    context: &Context,
    state: &[TensorSpec],
    options: &EngineOptions,
) -> Result<TensorSet> {
    if options.batch == 0 {
        return Err(Error::Invalid("a batch must hold at least one token".into()));
    }
    options.cache.check(model.config())?;
    options.speculation.check_engine(model, options.cache)?;
    context.allocate(state)
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.sequences.iter().map(|(id, own)| (id, own.tokens.len()))).finish()
    }
}
