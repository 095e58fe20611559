//! Weighs the finest plan against those of other layouts or with other shares, which may be a little coarser and much faster.

use super::{FIT_SLACK, Found, Goal, Search};
use crate::plan::estimate::{Aim, Limits};
use crate::plan::problem::Conversion;
use crate::plan::quality;
use crate::plan::space::{Layout, Offload, Strategy};
use crate::{Result, SplitMode};

/// A choice is close if a plan that was passed over costs at most this many times as much.
const CLOSE: f64 = 1.15;
/// A plan that is this many times as fast, or as fine, is pointed out whatever it costs.
const MUCH_BETTER: f64 = 1.8;
/// The CPU is considered in place of a card that has less than this many times its bandwidth.
const SLOW_CARD: f64 = 2.0;

/// The chosen plan, and others that the user should hear of.
pub(in crate::plan) struct Outcome {
    pub found: Found,
    /// One with less error, that was too slow.
    pub finer: Option<Found>,
    /// A coarser one that is much faster, or that lost narrowly.
    pub faster: Option<Found>,
}

impl From<Found> for Outcome {
    fn from(found: Found) -> Self {
        Self { found, finer: None, faster: None }
    }
}

impl Search<'_> {
    /// `found`, or a plan that is as fine and faster, with experts or layers in main memory in place of a slow card.
    pub(super) fn without_slow_cards(&mut self, found: Found, layouts: &[Layout]) -> Result<Found> {
        let (rig, first) = (self.problem.rig, self.first_offload());
        let is_slow = |&device: &usize| {
            !rig.is_host(device) && rig.bandwidth(device) < SLOW_CARD * rig.bandwidth(rig.machine.host.0)
        };
        let slow: Vec<_> = found.strategy.layout.devices.iter().copied().filter(is_slow).collect();
        if self.space.must_split() || !self.may_offload() || slow.is_empty() {
            return Ok(found);
        }
        let lacks_one = |layout: &&Layout| slow.iter().any(|card| !layout.devices.contains(card));
        let others: Vec<_> = layouts.iter().filter(lacks_one).cloned().collect();
        let offload = if first == Offload::Experts { first } else { Offload::Layers };
        let strategies = self.space.strategies(&others, &[Conversion::Keep], offload);
        let goal = Goal { most_error: quality::tolerated(found.candidate.error), ..self.goal() };
        Ok(self.best(&strategies, goal, Some(found.clone()))?.unwrap_or(found))
    }

    /// Of `finest` and the finest plans of other layouts, takes the one of least [`quality::cost`].
    pub(super) fn weigh(&mut self, mut finest: Found, layouts: &[Layout]) -> Result<Outcome> {
        let options = self.problem.options;
        // Pinned shares still leave the mode to choose.
        let is_open = !self.space.must_split() || (options.mode.is_none() && !options.shares.is_empty());
        if options.target_tps.is_some() || options.upcast || !is_open {
            return Ok(finest.into());
        }
        let mut rivals = Vec::from_iter(self.balanced(&finest)?);
        for layout in self.promising(&finest, layouts)? {
            let Some(rival) = self.solve_among(&[layout], self.first_offload())? else { continue };
            rivals.extend(self.balanced(&rival)?.into_iter().chain([rival]));
        }
        rivals.retain(|it| it.candidate.error > quality::tolerated(finest.candidate.error));
        // Such shares may leave gigabytes empty on one card, so what filling gains differs much from mode to mode.
        for found in rivals.iter_mut().chain([&mut finest]).filter(|_| !options.shares.is_empty()) {
            *found = self.filled(found)?.unwrap_or_else(|| found.clone());
        }

        let mut outcome = Outcome::from(finest.clone());
        for rival in &rivals {
            if self.cost(rival)? < self.cost(&outcome.found)? {
                (outcome.found, outcome.finer) = (rival.clone(), Some(finest.clone()));
            }
        }
        if outcome.finer.is_some() {
            let is_close = self.cost(&finest)? <= CLOSE * self.cost(&outcome.found)?;
            let is_much_finer = MUCH_BETTER * finest.candidate.error <= outcome.found.candidate.error;
            outcome.finer.take_if(|_| !is_close && !is_much_finer);
        }
        for rival in rivals {
            let [own, theirs] = [&outcome.found, &rival].map(|it| self.times(it));
            let ([decode, request], [their_decode, their_request]) = (own?, theirs?);
            let speedup = (decode / their_decode).max(request / their_request);
            let is_close = speedup >= CLOSE && self.cost(&rival)? <= CLOSE * self.cost(&outcome.found)?;
            let is_finest =
                outcome.faster.as_ref().is_none_or(|it| rival.candidate.error < it.candidate.error);
            if is_finest && (is_close || speedup >= MUCH_BETTER) {
                outcome.faster = Some(rival);
            }
        }
        Ok(outcome)
    }

    /// A coarser plan of the same layout, if `fine` needs so much of a slow device's memory that one looks better.
    fn balanced(&mut self, fine: &Found) -> Result<Option<Found>> {
        let Strategy { layout, conversion, offload } = &fine.strategy;
        let limits = Limits { stretch: 1.0, scratch: self.likely_scratch(layout), seconds: f64::INFINITY };
        let rest = self.times(fine)?[1] - fine.candidate.roofline_seconds();
        let cost = |conversion| {
            let strategy = Strategy { conversion, ..fine.strategy.clone() };
            let estimate = self.estimator.estimate(&self.space, &strategy, Aim::Speed, limits);
            (quality::cost(estimate.seconds + rest, estimate.bits, estimate.error), strategy)
        };
        let coarser = self.space.allowed_conversions().into_iter().filter(|other| other > conversion);
        let best =
            coarser.filter(|_| *offload == Offload::Nothing).map(cost).min_by(|a, b| a.0.total_cmp(&b.0));
        let best = best.filter(|best| best.0 < cost(*conversion).0);
        best.map_or(Ok(None), |(_, strategy)| self.best(&[strategy], self.goal(), None))
    }

    /// The time of a token, alone and with its part of the prompt.
    fn times(&self, found: &Found) -> Result<[f64; 2]> {
        self.figures(found).map(|figures| [figures.seconds, figures.seconds + figures.prompt])
    }

    fn cost(&self, found: &Found) -> Result<f64> {
        Ok(quality::cost(self.times(found)?[1], found.candidate.bits, found.candidate.error))
    }

    /// The other layouts whose finest plans might matter, by their estimates: the fastest one, and those of least cost.
    fn promising(&self, finest: &Found, layouts: &[Layout]) -> Result<Vec<Layout>> {
        let (request, own_cost) = (self.times(finest)?[1], self.cost(finest)?);
        let mut hopefuls = Vec::new();
        for layout in layouts.iter().filter(|&layout| *layout != finest.strategy.layout) {
            let Some([seconds, cost]) = self.hope(layout, finest.strategy.keeps_types()) else { continue };
            let is_much_faster = MUCH_BETTER * seconds <= request;
            if seconds < request && (is_much_faster || cost <= CLOSE * own_cost) {
                hopefuls.push((
                    layout.clone(),
                    seconds + self.guess(layout),
                    cost * (1.0 + self.guess(layout) / seconds),
                ));
            }
        }
        // The finest plan's own devices hold the most, and so come first if they are faster in `tensor` mode.
        let together = Layout { mode: SplitMode::Tensor, ..finest.strategy.layout.clone() };
        hopefuls.sort_by(|a, b| (a.0 != together).cmp(&(b.0 != together)).then(a.2.total_cmp(&b.2)));
        let fastest = hopefuls.iter().enumerate().min_by(|a, b| a.1.1.total_cmp(&b.1.1));
        let fastest = fastest.filter(|it| MUCH_BETTER * it.1.1 <= request).map(|it| it.0);
        let is_taken = |at: usize| at < self.effort.rivals || Some(at) == fastest;
        Ok(hopefuls.into_iter().enumerate().filter(|it| is_taken(it.0)).map(|it| it.1.0).collect())
    }

    /// The least time and cost that a layout's plans are likely to have, whether its rooms prove a little larger or
    /// smaller than they seem. `None` if nothing fits, or if it keeps the types and so has had its chance.
    fn hope(&self, layout: &Layout, may_keep_types: bool) -> Option<[f64; 2]> {
        let (slack, allowed) = (self.effort.slack, self.space.allowed_conversions());
        let all = self.space.strategies(std::slice::from_ref(layout), &allowed, self.first_offload());
        let (keeping, narrowing): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.keeps_types());
        let scratch = self.likely_scratch(layout);
        let estimate = |strategy, aim, stretch| {
            self.estimator.estimate(
                &self.space,
                strategy,
                aim,
                Limits { stretch, scratch, seconds: f64::INFINITY },
            )
        };
        let [tight, roomy] = [1.0 - FIT_SLACK.max(slack), 1.0 + FIT_SLACK.max(slack)];
        if may_keep_types && keeping.iter().any(|&strategy| estimate(strategy, Aim::Speed, tight).fits) {
            return None;
        }
        let least = |a: [f64; 2], b: [f64; 2]| [a[0].min(b[0]), a[1].min(b[1])];
        let best_with = |stretch| {
            let fitting = narrowing.iter().map(|&it| estimate(it, Aim::Speed, stretch)).filter(|it| it.fits);
            let figures = fitting.map(|it| {
                let seconds = it.seconds * (1.0 - slack) + self.overhead(layout);
                [seconds, quality::cost(seconds, it.bits, it.error * (1.0 - slack))]
            });
            figures.min_by(|a, b| a[1].total_cmp(&b[1]))
        };
        [tight, roomy].into_iter().filter_map(best_with).reduce(least)
    }
}
