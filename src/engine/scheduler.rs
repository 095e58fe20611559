//! Answers that come and go, and share the engine's passes. `docs/engine.md` has the rules.

use std::fmt;
use std::ops::ControlFlow;

use super::core::shared_len;
use super::prefixes::{Held, Prefixes};
use super::{Batch, Engine, SequenceId};
use crate::model::Readout;
use crate::{Error, Result};

/// Reusing fewer tokens than this isn't worth a wait, or a checkpoint.
const WORTH_SHARING: usize = 32;
/// A prompt that has sat out this many steps counts as half as long, and so on.
const PATIENCE: usize = 4;

/// An answer for a [`Scheduler`] to write.
pub trait Job {
    /// What the answer follows.
    fn prompt(&self) -> &[u32];

    /// The lengths at which later prompts are likely to part from this one, such as the ends of its first and last
    /// messages. A recurrent model keeps its state there. The greatest is taken for the start of the answer's turn.
    fn marks(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The least that [`pick`](Self::pick) needs of a row.
    fn readout(&self) -> Readout;

    /// Picks the next token, and breaks if it is the last. `readout` tells what the row is, which may be more than the
    /// job asked for. An error ends this job alone.
    fn pick(&mut self, row: &[f32], readout: Readout) -> Result<ControlFlow<u32, u32>>;

    /// Whether nobody wants the answer any more.
    fn is_cancelled(&self) -> bool;

    /// Called once, when the job has picked its last token, filled the context, been cancelled or failed.
    fn finish(self, report: Report, error: Option<&Error>);
}

/// The work that went into a [`Job`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The tokens of its prompt that were in the cache already.
    pub cached: usize,
    /// The tokens that were drafted for it.
    pub drafted: usize,
    /// Those of them that it picked.
    pub accepted: usize,
}

/// What a [`Scheduler`] has in hand, and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// The jobs that have a sequence.
    pub running: usize,
    /// The others.
    pub waiting: usize,
    /// The tokens in the cache, those of finished jobs included.
    pub held_tokens: usize,
    /// The steps so far that ran the model.
    pub steps: u64,
    /// The tokens that those read, without drafts.
    pub read_tokens: u64,
    /// The times that a job had to give up its place, since the context was full.
    pub pauses: u64,
}

/// Runs [jobs](Job) on an engine, several in each pass, each from the longest prefix that the cache has.
///
/// [`submit`](Self::submit) them at any time, and call [`step`](Self::step) until it [is idle](Self::is_idle).
pub struct Scheduler<J> {
    engine: Engine,
    parallel: usize,
    /// In the order in which they came. Only the first `parallel` may have a sequence.
    tasks: Vec<Task<J>>,
    prefixes: Prefixes,
    load: Load,
}

struct Task<J> {
    job: J,
    /// The prompt and all that has been picked. Its sequence has fewer.
    tokens: Vec<u32>,
    sequence: Option<SequenceId>,
    /// The lengths at which to keep recurrent state.
    marks: Vec<usize>,
    turn: usize,
    /// The steps since it was last in one.
    skipped: usize,
    has_started: bool,
    report: Report,
    outcome: Option<Result<()>>,
}

/// A task's part in a step.
struct Share {
    task: usize,
    sequence: SequenceId,
    read: usize,
    count: usize,
}

impl<J: Job> Scheduler<J> {
    /// A scheduler that runs up to `parallel` jobs at once. The engine must have no sequences yet. Any that its cache
    /// holds beyond `parallel` keep the prefixes of finished jobs.
    pub fn new(engine: Engine, parallel: usize) -> Result<Self> {
        let sequences = engine.options.cache.sequences;
        if !(1..=sequences).contains(&parallel) || engine.sequences.iter().next().is_some() {
            return Err(Error::Invalid(format!(
                "a scheduler needs an engine without sequences, and runs 1 to {sequences} jobs at once on this one"
            )));
        }
        Ok(Self { engine, parallel, tasks: Vec::new(), prefixes: Prefixes::default(), load: Load::default() })
    }

    /// Queues a job. One whose prompt is empty, too long for the context or not of this vocabulary fails at once.
    pub fn submit(&mut self, job: J) {
        let (tokens, context) = (job.prompt().to_vec(), self.engine.options.cache.context);
        let checked = match tokens.len() {
            len if (1..=context).contains(&len) => self.engine.model().config().check_tokens(&tokens),
            len => Err(Error::Invalid(format!("a prompt has 1 to {context} tokens, not {len}"))),
        };
        if let Err(error) = checked {
            return job.finish(Report::default(), Some(&error));
        }
        let mut marks = job.marks();
        marks.retain(|&mark| mark < tokens.len());
        // The last token is always read again, for its logits.
        let turn = marks.iter().copied().max().unwrap_or(tokens.len() - 1);
        marks.push(turn);
        let (sequence, skipped, has_started, report, outcome) = Default::default();
        self.tasks.push(Task { job, tokens, sequence, marks, turn, skipped, has_started, report, outcome });
    }

    /// Whether it has no job.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// What it has in hand, and has done.
    pub fn load(&self) -> Load {
        let running = self.tasks.iter().filter(|task| task.sequence.is_some()).count();
        let held_tokens = self.engine.options.cache.context - self.engine.room();
        Load { running, waiting: self.tasks.len() - running, held_tokens, ..self.load }
    }

    /// Gives every job that is writing its next token, and reads a part of the prompts.
    ///
    /// A job that runs alone speculates, and has its whole prompt read in one step. That step ends after any pass
    /// once `has_news` says that the caller has something else to do.
    ///
    /// If it fails, so have the jobs that were running, and the cache is empty. The others still wait.
    pub fn step(&mut self, has_news: &dyn Fn() -> bool) -> Result<()> {
        self.retire();
        let stepped = self.admit().and_then(|()| self.run(has_news));
        self.retire();
        stepped.inspect_err(|error| {
            for task in self.tasks.extract_if(.., |task| task.sequence.is_some()) {
                task.job.finish(task.report, Some(error));
            }
            let sequences: Vec<_> = self.engine.sequences.iter().map(|(id, _)| id).collect();
            sequences.into_iter().for_each(|sequence| drop(self.engine.remove(sequence)));
            self.prefixes.0.clear();
        })
    }

    /// Finishes the jobs that are over, and keeps their sequences.
    fn retire(&mut self) {
        for task in self.tasks.extract_if(.., |task| task.outcome.is_some() || task.job.is_cancelled()) {
            self.prefixes.0.extend(task.held());
            task.job.finish(task.report, task.outcome.and_then(Result::err).as_ref());
        }
    }

    /// Decides which tasks have a sequence, so that the context holds all their tokens.
    fn admit(&mut self) -> Result<()> {
        let context = self.engine.options.cache.context;
        let running = self.tasks.iter().filter(|task| task.sequence.is_some());
        let mut claimed: usize = running.map(|task| task.tokens.len()).sum();
        for task in self.tasks.iter_mut().rev().filter(|task| task.sequence.is_some()) {
            if claimed > context {
                claimed -= task.tokens.len();
                self.prefixes.0.extend(task.held());
                task.sequence = None;
                self.load.pauses += 1;
            }
        }
        for at in 0..self.parallel.min(self.tasks.len()) {
            let len = self.tasks[at].tokens.len();
            if self.tasks[at].sequence.is_some() {
                continue;
            }
            // Without room to grow, it would be paused again at once. Later ones mustn't take the room that it waits for.
            if claimed > 0 && claimed + len + context / 16 > context {
                break;
            }
            if !self.waits_for_prefix(at)? {
                self.start(at)?;
                claimed += len;
            }
        }
        Ok(())
    }

    /// Whether another task is about to read much of this one's prompt.
    fn waits_for_prefix(&mut self, at: usize) -> Result<bool> {
        let wanted = self.tasks[at].reusable();
        let mut best = (self.engine.longest_prefix(wanted).map_or(0, |(_, len)| len) + WORTH_SHARING, None);
        for (other, task) in self.tasks.iter().enumerate() {
            let Some(sequence) = task.sequence else { continue };
            let shared = shared_len(task.reusable(), wanted);
            if shared > best.0.max(self.engine.tokens(sequence)?.len()) {
                best = (shared, Some(other));
            }
        }
        let (shared, Some(other)) = best else { return Ok(false) };
        let marks = &mut self.tasks[other].marks;
        marks.extend((!marks.contains(&shared)).then_some(shared));
        Ok(true)
    }

    fn start(&mut self, at: usize) -> Result<()> {
        let task = &mut self.tasks[at];
        let sequences = self.engine.sequences.iter();
        let shared = sequences.map(|(_, own)| shared_len(&own.tokens, task.reusable())).max().unwrap_or(0);
        let sequence = self.prefixes.start(&mut self.engine, task.reusable());
        // A copy that failed has left a place. With that the task counts as running, and so fails too.
        let sequence = sequence.inspect_err(|_| task.sequence = self.engine.add().ok())?;
        let cached = self.engine.tokens(sequence)?.len();
        // Where two prompts have parted, a third may.
        task.marks.extend((shared >= cached + WORTH_SHARING).then_some(shared));
        task.sequence = Some(sequence);
        if !std::mem::replace(&mut task.has_started, true) {
            task.report.cached = cached;
        }
        Ok(())
    }

    /// The parts of the next step: a token for each writer, and then the shortest prompts.
    fn share_out(&mut self) -> Result<Vec<Share>> {
        let mut shares = Vec::new();
        for (at, task) in self.tasks.iter_mut().enumerate() {
            let Some(sequence) = task.sequence else { continue };
            let read = self.engine.tokens(sequence)?.len();
            shares.push(Share { task: at, sequence, read, count: task.tokens.len() - read });
            task.skipped += 1;
        }
        shares.sort_by_key(|share| share.count / (1 + self.tasks[share.task].skipped / PATIENCE));
        let writers = shares.iter().filter(|share| share.count == 1).count();
        let batch = self.engine.options.longest_pass();
        let mut budget = match (shares.len(), writers) {
            (1, _) => usize::MAX,
            (_, 0) => batch,
            _ => (batch / 2).saturating_sub(writers).max(batch.div_ceil(4)),
        };
        let keeps_states = self.keeps_states();
        for share in shares.iter_mut().filter(|share| share.count > 1) {
            let marks =
                self.tasks[share.task].marks.iter().filter(|&&mark| keeps_states && mark > share.read);
            share.count = marks.map(|mark| mark - share.read).fold(share.count.min(budget), usize::min);
            budget -= share.count;
        }
        shares.retain(|share| share.count > 0);
        shares.iter().for_each(|share| self.tasks[share.task].skipped = 0);
        Ok(shares)
    }

    fn run(&mut self, has_news: &dyn Fn() -> bool) -> Result<()> {
        let shares = self.share_out()?;
        if shares.is_empty() {
            return Ok(());
        }
        self.prefixes.make_room(&mut self.engine, shares.iter().map(|share| share.count).sum())?;
        match &shares[..] {
            [only] if only.read + 1 == self.tasks[only.task].tokens.len() => self.write_alone(only)?,
            _ => self.run_together(&shares, has_news)?,
        }
        self.load.steps += 1;
        for share in &shares {
            let (task, len) = (&self.tasks[share.task], self.engine.tokens(share.sequence)?.len());
            self.load.read_tokens += (len - share.read).min(share.count) as u64;
            // An answer may come back with other tokens for the same text, from anywhere on.
            let batches = |len: usize| len.saturating_sub(task.turn) / self.engine.options.longest_pass();
            if self.keeps_states() && (task.marks.contains(&len) || batches(len) > batches(share.read)) {
                self.checkpoint(share.sequence)?;
            }
        }
        Ok(())
    }

    fn write_alone(&mut self, share: &Share) -> Result<()> {
        let (task, context) = (&mut self.tasks[share.task], self.engine.options.cache.context);
        let (last, readout) = (task.tokens[share.read], task.job.readout());
        let most = self.engine.room() - 1;
        let mut pick = |row: &[f32]| Ok(task.pick(row, readout, context));
        let written = self.engine.write(share.sequence, last, most, readout, &mut pick)?;
        task.report.drafted += written.drafted;
        task.report.accepted += written.accepted;
        Ok(())
    }

    fn run_together(&mut self, shares: &[Share], has_news: &dyn Fn() -> bool) -> Result<()> {
        let wants_row = |share: &&Share| share.read + share.count == self.tasks[share.task].tokens.len();
        let readouts = shares.iter().filter(wants_row).map(|share| self.tasks[share.task].job.readout());
        let readout = readouts.fold(Readout::Likeliest(1), |most, own| match (most, own) {
            (Readout::Likeliest(most), Readout::Likeliest(own)) => Readout::Likeliest(most.max(own)),
            _ => Readout::Logits,
        });
        let mut batch = Batch::new(readout);
        for share @ &Share { task, sequence, read, count } in shares {
            let wanted = count - usize::from(wants_row(&share))..count;
            batch.push_wanting(sequence, &self.tasks[task].tokens[read..read + count], wanted);
        }
        let mut watch = |_| match shares {
            [only] if has_news() || self.tasks[only.task].job.is_cancelled() => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        let Some(outputs) = self.engine.step_watched(&batch, &mut watch)? else { return Ok(()) };
        for (entry, share) in
            shares.iter().enumerate().filter(|(entry, _)| !outputs.readout(*entry).is_empty())
        {
            let context = self.engine.options.cache.context;
            let _ = self.tasks[share.task].pick(outputs.readout(entry), readout, context);
        }
        Ok(())
    }

    fn keeps_states(&self) -> bool {
        self.engine.options.cache.checkpoints > 0 && self.engine.model().is_recurrent()
    }

    /// A checkpoint is worth the tokens that it saves reading. But those of a conversation's latest turn come before
    /// older ones, and the one at its start before all.
    fn checkpoint(&mut self, sequence: SequenceId) -> Result<()> {
        let running: Vec<_> = self.tasks.iter().filter_map(Task::held).collect();
        let context = self.engine.options.cache.context;
        self.engine.sequences.checkpoint(sequence, |id, saved| {
            match running.iter().chain(&self.prefixes.0).find(|held| held.sequence == id) {
                Some(held) if saved.end == held.turn => usize::MAX,
                Some(held) if saved.end > held.turn || held.marks.contains(&saved.end) => {
                    context + saved.len()
                }
                _ => saved.len(),
            }
        })
    }
}

impl<J: Job> Task<J> {
    /// The tokens that the cache may stand in for.
    fn reusable(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    fn held(&self) -> Option<Held> {
        self.sequence.map(|sequence| Held { sequence, marks: self.marks.clone(), turn: self.turn })
    }

    /// Has the job pick, and notes if that was its end.
    fn pick(&mut self, row: &[f32], readout: Readout, context: usize) -> ControlFlow<u32, u32> {
        let (token, outcome) = match self.job.pick(row, readout) {
            Ok(ControlFlow::Continue(token)) if self.tokens.len() < context => {
                self.tokens.push(token);
                return ControlFlow::Continue(token);
            }
            Ok(ControlFlow::Continue(token) | ControlFlow::Break(token)) => (token, Ok(())),
            Err(error) => (u32::MAX, Err(error)),
        };
        self.outcome = Some(outcome);
        ControlFlow::Break(token)
    }
}

impl<J: Job> fmt::Debug for Scheduler<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load().fmt(f)
    }
}
