//! One pass with drafts: where they come from, and the rows that check them.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::pacing::{Offer, Pace, Source};
use super::{Batch, Engine, SequenceId, ngram};
use crate::model::{PassInputs, PassShape, Readout};
use crate::{Error, Result};

/// A token's drafts, and the model's rows for checking them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Round {
    /// The guesses at the tokens after it.
    pub drafts: Vec<u32>,
    /// The probability that the drafter gave each, among its few candidates. Drafts from n-grams have none.
    pub probabilities: Vec<f32>,
    rows: Vec<f32>,
    row_len: usize,
}

impl Round {
    /// The readout after the token and its first `drafts` drafts. It is empty past the last.
    pub fn row(&self, drafts: usize) -> &[f32] {
        self.rows.chunks(self.row_len).nth(drafts).unwrap_or_default()
    }
}

/// What came of [`Engine::write`].
pub(super) struct Written {
    pub drafted: usize,
    pub accepted: usize,
    /// That of the pass alone.
    pub time: Duration,
}

/// Picks a token from a row, and says whether more are wanted.
pub(super) type Pick<'a> = &'a mut dyn FnMut(&[f32]) -> Result<ControlFlow<u32, u32>>;

impl Engine {
    /// Has the model's [drafter](crate::model::Model::has_drafter) guess `drafts` tokens after `token`, and adds them
    /// all to the sequence. The guesses and the pass that checks them are one graph.
    ///
    /// Then pick from each [row](Round::row) in turn until the pick is not the next draft, and
    /// [truncate](Self::truncate) the drafts that are left. If it fails, the sequence has the tokens that it had before.
    pub fn round(
        &mut self,
        sequence: SequenceId,
        token: u32,
        drafts: usize,
        readout: Readout,
    ) -> Result<Round> {
        let shape = PassShape::round(drafts, readout);
        let longest = self.options.longest_run(self.model());
        if drafts == 0 || shape.tokens > longest || readout == Readout::InputSquares {
            return Err(Error::Invalid(format!(
                "a round takes 1 to {} drafts, and gives logits",
                longest - 1
            )));
        }
        self.check_room(shape.tokens)?;
        self.model().config().check_tokens(&[token])?;
        if self.unread(sequence)? > 0 {
            self.step(Batch::new(readout).push(sequence, &[]))?;
        }
        self.prepare(shape)?;

        let tokens = &mut self.sequences.get_mut(sequence)?.tokens;
        let start = tokens.len();
        // Until they are known, the drafts are stand-ins that no graph reads.
        tokens.resize(start + shape.tokens, token);
        self.run_round(sequence, start, shape).inspect_err(|_| {
            drop(self.truncate(sequence, start));
            self.draft.iter_mut().for_each(|draft| drop(draft.forget()));
        })
    }

    fn run_round(&mut self, sequence: SequenceId, start: usize, shape: PassShape) -> Result<Round> {
        self.arrange_pool()?;
        let mut inputs = vec![PassInputs::default()];
        if let Some(draft) = &mut self.draft {
            draft.follow(&self.sequences, sequence, start + 1)?;
            inputs.extend(draft.steps(
                sequence,
                &self.sequences.get(sequence)?.tokens[..=start],
                shape.drafts,
            )?);
        }
        self.add_run(&mut inputs[0], sequence, start..start + shape.tokens)?;
        inputs[0].wanted = (0..shape.rows as i32).collect();

        let vocabulary = self.model().config().vocabulary;
        let results = self.passes.run(&inputs)?;
        let mut drafts: Vec<u32> = bytemuck::cast_slice(&results.tokens[1..]).to_vec();
        if let Some(draft) = &mut self.draft {
            draft.record(sequence, &drafts)?;
        }
        // A draft model may have more rows of padding in its head.
        drafts.truncate(drafts.iter().take_while(|&&draft| (draft as usize) < vocabulary).count());
        let scores = results.scores.chunks(results.scores.len() / shape.drafts);
        let probabilities = scores.take(drafts.len()).map(greatest_probability).collect();
        let (rows, row_len) = (results.readout.to_vec(), results.readout.len() / shape.rows);

        self.truncate(sequence, start + 1 + drafts.len())?;
        self.sequences.get_mut(sequence)?.tokens[start + 1..].copy_from_slice(&drafts);
        Ok(Round { drafts, probabilities, rows, row_len })
    }

    /// Reads `token` with up to `most` drafts, and picks a token after each until one is not the next draft. The
    /// sequence keeps `token` and all that was picked but the newest.
    pub(super) fn write(
        &mut self,
        sequence: SequenceId,
        token: u32,
        most: usize,
        readout: Readout,
        pick: Pick,
    ) -> Result<Written> {
        let (start, len) = (Instant::now(), self.tokens(sequence)?.len());
        let (pace, round) = self.speculate(sequence, token, most, readout)?;
        let mut written = Written { drafted: round.drafts.len(), accepted: 0, time: start.elapsed() };
        let mut picked = Vec::new();
        let outcome = loop {
            let flow = match pick(round.row(picked.len())) {
                Ok(flow) => flow,
                Err(error) => break Err(error),
            };
            let (ControlFlow::Continue(token) | ControlFlow::Break(token)) = flow;
            let is_accepted = round.drafts.get(picked.len()) == Some(&token);
            written.accepted += usize::from(is_accepted);
            picked.push(token);
            if flow.is_break() || !is_accepted {
                break Ok(());
            }
        };
        self.truncate(sequence, len + picked.len().max(1))?;
        let seconds = (!self.passes.was_new()).then_some(written.time.as_secs_f64());
        self.pacing.learn(&pace, &round.drafts, &picked, seconds);
        outcome.map(|()| written)
    }

    /// Adds `token` to a sequence, with up to `most` drafts from whichever source promises most.
    fn speculate(
        &mut self,
        sequence: SequenceId,
        token: u32,
        most: usize,
        readout: Readout,
    ) -> Result<(Pace, Round)> {
        let (speculation, history) = (self.options.speculation, self.tokens(sequence)?);
        let most = most.min(self.options.most_drafts(self.model()));
        let pace = self.pacing.choose(Offer {
            guess: (most > 0 && speculation.uses_ngrams())
                .then(|| ngram::guess(history, token, most))
                .flatten(),
            drafter: if speculation.uses_drafter() && self.model().has_drafter() { most } else { 0 },
            is_pinned: speculation.drafts.is_some(),
        });
        if pace.source == Source::Drafter {
            let mut round = self.round(sequence, token, pace.drafts, readout)?;
            let sure = round.probabilities.iter().take_while(|&&own| own >= speculation.min_probability);
            round.drafts.truncate(sure.count());
            return Ok((pace, round));
        }
        let drafts = pace.guess.as_ref().map_or(&[][..], |guess| &guess.tokens[..pace.drafts]).to_vec();
        let tokens = [&[token], &drafts[..]].concat();
        let rows = self.step(Batch::new(readout).push_wanting(sequence, &tokens, 0..tokens.len()))?.all();
        Ok((pace, Round { drafts, probabilities: Vec::new(), row_len: rows.len() / tokens.len(), rows }))
    }
}

/// The greatest value of the softmax of `logits`.
fn greatest_probability(logits: &[f32]) -> f32 {
    let greatest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().map(|logit| (logit - greatest).exp()).sum::<f32>().recip()
}
