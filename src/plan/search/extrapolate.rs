//! On many devices a schedule is dear, so a layout's first candidate stands for its others until one is chosen.

use super::{Found, Goal, Search};
use crate::Result;
use crate::plan::candidate::Candidate;
use crate::plan::space::Layout;

/// Other shares may need this many times the scratch.
const SCRATCH_MARGIN: f64 = 1.05;

/// What schedules give.
pub(super) struct Figures {
    /// The time of a token.
    pub seconds: f64,
    /// That of its part of the prompt.
    pub prompt: f64,
    /// By device.
    pub needs: Vec<u64>,
}

impl Search<'_> {
    /// A candidate's figures, if they take no further schedule: its own, or else its layout's if those are to stand in.
    pub(super) fn known_figures(&self, layout: &Layout, candidate: &Candidate) -> Result<Option<Figures>> {
        if candidate.schedules() == 2 {
            return self.exact_figures(candidate).map(Some);
        }
        let need = |(stored, scratch): (&u64, &u64)| {
            stored.saturating_add((SCRATCH_MARGIN * *scratch as f64) as u64)
        };
        Ok(self.seen.get(layout).filter(|_| self.extrapolates).and_then(|seen| {
            Some(Figures {
                seconds: candidate.roofline_seconds() + seen.overhead,
                prompt: seen.prompt?,
                needs: candidate.stored.iter().zip(&seen.scratch).map(need).collect(),
            })
        }))
    }

    fn exact_figures(&self, candidate: &Candidate) -> Result<Figures> {
        let problem = self.problem;
        Ok(Figures {
            seconds: candidate.seconds(problem)?,
            prompt: candidate.prompt_seconds(problem)?,
            needs: candidate.needs(problem)?,
        })
    }

    pub(super) fn figures(&self, Found { strategy, candidate, .. }: &Found) -> Result<Figures> {
        self.known_figures(&strategy.layout, candidate)?.map_or_else(|| self.exact_figures(candidate), Ok)
    }

    /// Holds a chosen plan to its own schedules, and repairs it if it overflows. `None` if that fails.
    pub(super) fn confirmed(&mut self, found: Found) -> Result<Option<Found>> {
        if !self.extrapolates {
            return Ok(Some(found));
        }
        self.extrapolates = false;
        let exact = self.repaired(&found.strategy, found.point, Goal::ANY_FIT)?;
        self.extrapolates = true;
        Ok(exact.score.is_acceptable().then_some(exact))
    }
}
