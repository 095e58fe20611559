//! A step: a batch's tokens, dealt into passes and run.

use std::ops::{ControlFlow, Range};

use super::passes::{Passes, Results, shape_for};
use super::{Batch, Engine, Outputs, SequenceId};
use crate::model::{PassInputs, PassShape, Readout};
use crate::{Error, Result};

/// What a token's pair of slots says in place of one.
const CARRY_ON: i32 = -1;
const FROM_ZEROS: i32 = -2;
const NOWHERE: i32 = -1;

/// One entry of a batch, in positions of its sequence.
struct Job {
    sequence: SequenceId,
    /// The length of the sequence before the step.
    start: usize,
    wanted: Range<usize>,
}

/// The tokens that are dealt into one pass.
struct Deal {
    runs: Vec<(SequenceId, Range<usize>)>,
    /// The places in the pass of the tokens that give rows.
    wanted: Vec<usize>,
    /// Whether nobody wants its results.
    is_idle: bool,
    shape: PassShape,
}

impl Deal {
    /// Adds the wanted rows of its pass to `outputs`.
    fn collect(&self, Results { readout, hidden, .. }: Results, outputs: &mut Outputs) {
        let shape = self.shape;
        if shape.readout == Readout::InputSquares {
            return outputs.readout.extend_from_slice(readout);
        }
        for (place, &token) in self.wanted.iter().enumerate() {
            let row = if shape.rows == shape.tokens { token } else { place };
            for (from, to) in [(readout, &mut outputs.readout), (hidden, &mut outputs.hidden)] {
                let len = from.len() / shape.rows;
                to.extend_from_slice(&from[row * len..][..len]);
            }
        }
    }
}

/// Is told how many of a step's tokens the passes so far have taken, before each further pass. It may end the step.
pub(super) type Watch<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

impl Engine {
    /// Adds each entry's tokens to its sequence and reads them, in as few passes as the batch size allows.
    ///
    /// If it fails, every sequence has the tokens that it had before.
    pub fn step(&mut self, batch: &Batch) -> Result<Outputs> {
        self.step_watched(batch, &mut |_| ControlFlow::Continue(())).map(Option::unwrap_or_default)
    }

    /// As [`step`](Self::step). If `watch` ends it there are no outputs, and the sequences stay as far as they were read.
    pub(super) fn step_watched(&mut self, batch: &Batch, watch: Watch) -> Result<Option<Outputs>> {
        self.check(batch)?;
        let mut outputs = self.outputs_for(batch)?;
        let mut jobs = Vec::new();
        for entry in &batch.entries {
            let tokens = &mut self.sequences.get_mut(entry.sequence)?.tokens;
            let start = tokens.len();
            tokens.extend_from_slice(entry.tokens);
            jobs.push(Job {
                sequence: entry.sequence,
                start,
                wanted: start + entry.wanted.start..start + entry.wanted.end,
            });
        }
        let flow = self.arrange_pool().and_then(|()| self.run_passes(batch, &jobs, &mut outputs, watch));
        match flow
            .inspect_err(|_| jobs.iter().for_each(|job| drop(self.truncate(job.sequence, job.start))))?
        {
            ControlFlow::Continue(()) => Ok(Some(outputs)),
            ControlFlow::Break(()) => {
                for job in &jobs {
                    self.truncate(job.sequence, job.start + self.taken(job))?;
                }
                Ok(None)
            }
        }
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        for (at, entry) in batch.entries.iter().enumerate() {
            let (len, wanted) = (entry.tokens.len(), &entry.wanted);
            self.sequences.get(entry.sequence)?;
            if batch.entries[..at].iter().any(|earlier| earlier.sequence == entry.sequence) {
                return Err(Error::Invalid("a sequence is in the batch twice".into()));
            }
            if wanted.start > wanted.end || wanted.end > len {
                return Err(Error::Invalid(format!(
                    "the tokens {wanted:?} are wanted, of an entry of {len}"
                )));
            }
        }
        self.check_room(batch.entries.iter().map(|entry| entry.tokens.len()).sum())?;
        batch.entries.iter().try_for_each(|entry| self.model().config().check_tokens(entry.tokens))
    }

    /// Empty outputs with room for every row.
    fn outputs_for(&self, batch: &Batch) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        let mut rows = 0;
        for entry in &batch.entries {
            outputs.rows.push(rows..rows + entry.wanted.len());
            rows += entry.wanted.len();
        }
        let len = if batch.readout == Readout::Logits { rows * self.model().config().vocabulary } else { 0 };
        let reserved = outputs.readout.try_reserve_exact(len);
        reserved.map(|()| outputs).map_err(|_| Error::Invalid(format!("{len} logits don't fit in memory")))
    }

    /// How many of a job's own tokens are in passes by now.
    fn taken(&self, job: &Job) -> usize {
        self.sequences.get(job.sequence).map_or(0, |own| own.read.saturating_sub(job.start))
    }

    fn run_passes(
        &mut self,
        batch: &Batch,
        jobs: &[Job],
        outputs: &mut Outputs,
        watch: Watch,
    ) -> Result<ControlFlow<()>> {
        let mut flow = ControlFlow::Continue(());
        let mut deal_on = |engine: &Self| {
            let deal = engine.deal(batch, jobs)?;
            if deal.is_some() {
                flow = watch(jobs.iter().map(|job| engine.taken(job)).sum());
            }
            Ok(deal.filter(|_| flow.is_continue()))
        };
        let mut next = self.deal(batch, jobs)?;
        while let Some(deal) = next {
            self.prepare(deal.shape)?;
            let reads = jobs.iter().map(|job| Ok((job.sequence, self.sequences.get(job.sequence)?.read)));
            let reads = reads.collect::<Result<Vec<_>>>()?;
            let mut passes = std::mem::take(&mut self.passes);
            let ran = self.run_alike(&mut passes, deal, &mut deal_on, outputs);
            self.passes = passes;
            next = ran.inspect_err(|_| {
                // What the passes stored may be anything.
                reads.iter().for_each(|&(sequence, read)| drop(self.sequences.forget_after(sequence, read)));
            })?;
        }
        Ok(flow)
    }

    /// Runs a deal in the prepared pass, and gives the first that is left. Nothing waits for the results of an idle
    /// one, so the next follows while it is still under way, if that has the same shape.
    fn run_alike(
        &mut self,
        passes: &mut Passes,
        mut deal: Deal,
        mut deal_on: impl FnMut(&Self) -> Result<Option<Deal>>,
        outputs: &mut Outputs,
    ) -> Result<Option<Deal>> {
        let inputs = self.inputs_for(&deal)?;
        if !deal.is_idle {
            deal.collect(passes.run(&[inputs])?, outputs);
            return deal_on(self);
        }
        let (mut first, mut left) = (Some(inputs), None);
        let results = passes.run_each(|| {
            if first.is_some() || !deal.is_idle {
                return Ok(first.take());
            }
            left = deal_on(self)?;
            let Some(alike) = left.take_if(|next| next.shape == deal.shape) else { return Ok(None) };
            deal = alike;
            self.inputs_for(&deal).map(Some)
        })?;
        deal.collect(results, outputs);
        if deal.is_idle { Ok(left) } else { deal_on(self) }
    }

    /// The next pass's worth of the jobs' unread tokens, if there are any.
    fn deal(&self, batch: &Batch, jobs: &[Job]) -> Result<Option<Deal>> {
        let longest = self.options.longest_pass();
        let most_of_one = self.options.longest_run(self.model());
        let mut runs = Vec::new();
        let mut len = 0;
        for job in jobs {
            let (read, unread) = (self.sequences.get(job.sequence)?.read, self.unread(job.sequence)?);
            let count = unread.min(longest - len).min(most_of_one);
            runs.extend((count > 0).then_some((job, read..read + count)));
            len += count;
            // Rows come out in the order of the entries.
            if count < unread {
                break;
            }
        }
        if len == 0 {
            return Ok(None);
        }

        let wanted =
            runs.iter().flat_map(|(job, run)| run.clone().map(|position| job.wanted.contains(&position)));
        let wanted: Vec<usize> =
            wanted.enumerate().filter_map(|(at, is_wanted)| is_wanted.then_some(at)).collect();
        // Of a pass that nobody wants a row of, as little as can be comes back.
        let is_idle = wanted.is_empty() && batch.readout != Readout::InputSquares;
        let readout = if is_idle { Readout::Likeliest(1) } else { batch.readout };
        let mut shape = shape_for(len, wanted.len(), readout, longest);
        shape.hidden = batch.hidden && !is_idle;
        let runs = runs.into_iter().map(|(job, run)| (job.sequence, run)).collect();
        Ok(Some(Deal { runs, wanted, is_idle, shape }))
    }

    /// Records a deal's tokens as read, and gives the inputs of their pass.
    fn inputs_for(&mut self, deal: &Deal) -> Result<PassInputs<Vec<i32>>> {
        let mut inputs = PassInputs::<Vec<i32>>::default();
        for (sequence, run) in &deal.runs {
            self.add_run(&mut inputs, *sequence, run.clone())?;
        }
        (inputs.tokens.len()..deal.shape.tokens).for_each(|_| self.add_padding(&mut inputs));
        inputs.wanted = deal.wanted.iter().map(|&at| at as i32).collect();
        inputs.wanted.resize(deal.shape.rows, 0);
        Ok(inputs)
    }

    /// Makes the pass of this shape the next to run.
    pub(super) fn prepare(&mut self, shape: PassShape) -> Result<()> {
        let tensors = self.tensors.iter().chain(self.draft.iter().flat_map(|draft| &draft.engine.tensors));
        self.passes.prepare(shape, &self.weights, tensors, &self.options)
    }

    /// Adds a sequence's next tokens to a pass, and records them as read.
    pub(super) fn add_run(
        &mut self,
        inputs: &mut PassInputs<Vec<i32>>,
        id: SequenceId,
        run: Range<usize>,
    ) -> Result<()> {
        let (load, stores) = self.sequences.advance(id, run.len())?;
        let (sequence, ring) = (self.sequences.get(id)?, self.sequences.ring.map_or(1, |(_, rows)| rows));
        let (first, ring_start) = (sequence.first_row, id.place * ring);
        let zeros = self.options.cache.slots();
        for position in run.clone() {
            let previous =
                if position > run.start { zeros + inputs.tokens.len() } else { load.unwrap_or(zeros) };
            inputs.previous.push(previous as i32);
            inputs.tokens.push(sequence.tokens[position] as i32);
            inputs.positions.push(position as i32);
            inputs.rows.push((first + position) as i32);
            inputs.ranges.extend([first as i32, position as i32 + 1]);
            inputs.ring_rows.push((ring_start + position % ring) as i32);
            inputs.ring_ranges.extend([ring_start as i32, position as i32 + 1]);
            let load =
                if position > run.start { CARRY_ON } else { load.map_or(FROM_ZEROS, |slot| slot as i32) };
            let store =
                (position + stores.len()).checked_sub(run.end).map_or(NOWHERE, |at| stores[at] as i32);
            inputs.slots.extend([load, store]);
            inputs.stores.push(store);
        }
        Ok(())
    }

    /// Adds a token that sees nothing and leaves nothing behind.
    pub(super) fn add_padding(&self, inputs: &mut PassInputs<Vec<i32>>) {
        // All of a pass's padding is one sequence, since a delta net pays for a whole chunk wherever one begins.
        let follows_padding = inputs.rows.last() == Some(&NOWHERE);
        inputs.previous.push(self.options.cache.slots() as i32);
        inputs.stores.push(NOWHERE);
        inputs.tokens.push(0);
        inputs.positions.push(0);
        inputs.rows.push(NOWHERE);
        inputs.ranges.extend([0, 0]);
        inputs.ring_rows.push(NOWHERE);
        inputs.ring_ranges.extend([0, 0]);
        inputs.slots.extend([if follows_padding { CARRY_ON } else { FROM_ZEROS }, NOWHERE]);
    }
}
