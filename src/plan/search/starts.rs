//! Tries one point of each strategy that has a chance, the likeliest first.

use super::{Found, Goal, Search};
use crate::plan::estimate::{Aim, Limits};
use crate::plan::space::{Layout, Strategy};
use crate::{Result, SplitMode};

impl Search<'_> {
    /// A start is cheap, and shows what its layout costs beyond the roofline. Any that beats `best` replaces it.
    pub(super) fn starts(
        &mut self,
        strategies: &[Strategy],
        goal: Goal,
        best: &mut Option<Found>,
    ) -> Result<Vec<Found>> {
        let possible: Vec<_> =
            strategies.iter().filter(|strategy| self.bound(strategy, goal).is_some()).collect();
        let (mut waiting, mut starts) = (self.outlooks(possible, goal), Vec::new());
        self.work = 0;
        while best.is_none() || self.work < self.effort.start_work {
            let Some(strategy) = self.take_likeliest(&mut waiting, goal) else { break };
            if self.has_a_chance(strategy, goal, best.as_ref())? {
                let known = self.known_scratches();
                starts.push(self.start(strategy, goal)?);
                self.challenge(best, &starts[starts.len() - 1], goal)?;
                if self.known_scratches() > known {
                    waiting = self.outlooks(waiting.into_iter().map(|it| it.1).collect(), goal);
                }
            } else if let Some(best) = best {
                let to_beat = self.merit(best, goal)?;
                waiting.retain(|it| self.bound(it.1, goal).is_some_and(|bound| bound <= to_beat));
            }
        }
        Ok(starts)
    }

    /// In how many modes it has been seen what scratch takes, which changes every outlook.
    fn known_scratches(&self) -> usize {
        let is_known =
            |mode| self.seen.iter().any(|(layout, seen)| layout.mode == mode && !seen.scratch.is_empty());
        SplitMode::ALL.iter().filter(|&&mode| is_known(mode)).count()
    }

    /// Each strategy with whether it looks unacceptable, and the merit that it is likely to have.
    fn outlooks<'s>(&self, strategies: Vec<&'s Strategy>, goal: Goal) -> Vec<((bool, f64), &'s Strategy)> {
        let is_for_quality = goal.aim == Aim::Quality || goal.most_error.is_finite();
        let outlook = |strategy: &'s Strategy| {
            let scratch = self.likely_scratch(&strategy.layout);
            // Shares are whole units, so each device leaves about half of one unused.
            let unused =
                strategy.layout.devices.len() as f64 / self.space.longest_step(strategy).max(1) as f64 / 2.0;
            let limits = Limits { stretch: 1.0 - unused.min(0.1), scratch, seconds: goal.most_seconds };
            let aim = if is_for_quality { Aim::Quality } else { Aim::Speed };
            let estimate = self.estimator.estimate(&self.space, strategy, aim, limits);
            let merit = if goal.aim == Aim::Quality { estimate.error } else { estimate.seconds };
            ((!estimate.fits || estimate.error > goal.most_error, merit), strategy)
        };
        strategies.into_iter().map(outlook).collect()
    }

    fn take_likeliest<'s>(
        &self,
        waiting: &mut Vec<((bool, f64), &'s Strategy)>,
        goal: Goal,
    ) -> Option<&'s Strategy> {
        let rank = |&((is_doubtful, merit), strategy): &((bool, f64), &Strategy)| {
            (is_doubtful, merit + if goal.aim == Aim::Quality { 0.0 } else { self.guess(&strategy.layout) })
        };
        let ranks = waiting.iter().map(rank).enumerate();
        let (at, _) = ranks.min_by(|(_, a), (_, b)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
        Some(waiting.remove(at).1)
    }

    /// A layout's time beyond its roofline, going by the others in its mode and their numbers of devices. It is fit to
    /// order a search but not to cut it short, as a slow card may be what the others lose their time to.
    pub(super) fn guess(&self, layout: &Layout) -> f64 {
        let alike = self.seen.iter().filter(|(other, _)| other.mode == layout.mode);
        let per_device = alike
            .map(|(other, seen)| (seen.overhead + seen.prompt.unwrap_or(0.0)) / other.devices.len() as f64);
        per_device.reduce(f64::min).unwrap_or(0.0) * layout.devices.len() as f64
    }

    pub(super) fn start(&mut self, strategy: &Strategy, goal: Goal) -> Result<Found> {
        let is_limited = goal.most_error.is_finite();
        let point = self.ends.get(strategy).filter(|_| is_limited).cloned().unwrap_or_else(|| {
            let seconds = goal.most_seconds - self.overhead(&strategy.layout);
            let limits = Limits { stretch: 1.0, scratch: self.likely_scratch(&strategy.layout), seconds };
            let aim = if is_limited { Aim::Quality } else { goal.aim };
            let estimate = self.estimator.estimate(&self.space, strategy, aim, limits);
            self.space.nearest(strategy, &estimate.shares, estimate.offloaded)
        });
        // The estimate doesn't know that caches go by whole heads, so its shares may overflow by a long way.
        self.repaired(strategy, point, goal)
    }
}
