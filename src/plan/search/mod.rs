//! Finds the best candidate: first the least error that fits, then the fastest with about that error. `rivals`
//! then sees whether a coarser one is so much faster as to be the better choice, and `fill` uses up the room that
//! the winner has left.
//!
//! Strategies are taken in the order of their estimates, and dropped once an estimate can't beat the best so far.
//! Within one, the search moves shares between devices for as long as that helps. A candidate is placed
//! before it is scheduled, and scheduled only if its placement leaves it a chance.

mod comparisons;
mod effort;
mod extrapolate;
mod fill;
mod repair;
mod rivals;
mod starts;

use std::cmp::Ordering;
use std::collections::HashMap;
use std::rc::Rc;

use super::candidate::Candidate;
use super::estimate::{Aim, Estimator, Limits};
use super::problem::{Conversion, PAGE, Problem};
use super::quality;
use super::space::{Layout, Offload, Point, Space, Strategy};
use crate::{Result, SplitMode};
use effort::{Effort, SCHEDULE_WORK};
pub(super) use rivals::Outcome;

/// A strategy that overflows by less than this in its estimate is still placed, to be sure.
const FIT_SLACK: f64 = 0.05;
/// Figures closer than this are equal. It keeps rounding from choosing between equal plans.
const EPSILON: f64 = 1e-9;

#[derive(Clone, Copy)]
struct Goal {
    aim: Aim,
    most_error: f64,
    /// For a token alone.
    most_seconds: f64,
    /// Whether speed is that of a whole request, and not of decoding alone.
    counts_prompt: bool,
}

impl Goal {
    const ANY_FIT: Self = Self {
        aim: Aim::Balance,
        most_error: f64::INFINITY,
        most_seconds: f64::INFINITY,
        counts_prompt: false,
    };

    /// The score of some figures. `aim` is the one that is aimed at.
    fn score(self, [least_overflow, overflow]: [f64; 2], error: f64, seconds: f64, aim: f64) -> Score {
        let [error, time] = [error - self.most_error, seconds - self.most_seconds].map(|by| by.max(0.0));
        Score([least_overflow, overflow, error, time, aim])
    }
}

/// Lower is better, and earlier entries come first: the overflow that is known without a schedule, the overflow of
/// everything, error beyond the goal's, time beyond the goal's, and what is aimed at.
#[derive(Clone, Copy)]
struct Score([f64; 5]);

impl Score {
    const WORST: Self = Self([f64::INFINITY; 5]);

    fn beats(self, other: Self) -> bool {
        let difference = self.0.into_iter().zip(other.0).find(|&(a, b)| is_less(a, b) || is_less(b, a));
        difference.is_some_and(|(own, theirs)| own < theirs)
    }

    fn overflows(self) -> bool {
        self.0[..2].iter().any(|&excess| excess > 0.0)
    }

    fn is_acceptable(self) -> bool {
        self.0[..4].iter().all(|&excess| excess == 0.0)
    }
}

fn is_less(a: f64, b: f64) -> bool {
    a < b * (1.0 - EPSILON)
}

#[derive(Clone)]
pub(super) struct Found {
    pub strategy: Strategy,
    pub point: Point,
    pub candidate: Rc<Candidate>,
    score: Score,
}

/// The least that any candidate of a layout has needed.
struct Seen {
    /// The time beyond its roofline.
    overhead: f64,
    /// The time of a token's part of the prompt.
    prompt: Option<f64>,
    /// By device, or empty.
    scratch: Vec<u64>,
}

pub(super) struct Search<'a> {
    problem: &'a Problem<'a>,
    space: Space<'a>,
    estimator: Estimator<'a>,
    effort: Effort,
    /// Whether a layout is scheduled only once. See `extrapolate`.
    extrapolates: bool,
    candidates: HashMap<(Strategy, Point), Rc<Candidate>>,
    by_signature: HashMap<u128, Rc<Candidate>>,
    /// Where each strategy's latest search ended.
    ends: HashMap<Strategy, Point>,
    seen: HashMap<Layout, Seen>,
    /// The least time that a token's part of the prompt has taken.
    prompts: HashMap<Strategy, f64>,
    /// The work done on the current strategy, or on the current round of starts.
    work: usize,
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Self {
        let space = Space::new(problem);
        let conversions: Vec<_> =
            space.allowed_conversions().into_iter().chain([Conversion::Widen]).collect();
        Self {
            problem,
            estimator: Estimator::new(problem, &conversions),
            effort: Effort::of(problem),
            extrapolates: effort::is_large(problem) && problem.options.target_tps.is_none(),
            space,
            candidates: HashMap::new(),
            by_signature: HashMap::new(),
            ends: HashMap::new(),
            seen: HashMap::new(),
            prompts: HashMap::new(),
            work: 0,
        }
    }

    /// The best plan, or the fastest if none reaches the target. `None` if nothing fits.
    pub fn solve(&mut self) -> Result<Option<Outcome>> {
        let layouts = self.space.layouts();
        let outcome = match self.solve_among(&layouts, self.first_offload())? {
            Some(finest) => {
                let Outcome { found, finer, faster } = self.weigh(finest, &layouts)?;
                Some(Outcome { found: self.without_slow_cards(found, &layouts)?, finer, faster })
            }
            None if self.may_offload() => self.solve_among(&layouts, Offload::Layers)?.map(Outcome::from),
            None => None,
        };
        let Some(outcome) = outcome else {
            // Extrapolation overrates scratch a little, so the closest may fit after all.
            let closest = self.extrapolates.then(|| self.closest()).transpose()?;
            return Ok(closest.map(|it| self.confirmed(it)).transpose()?.flatten().map(Outcome::from));
        };
        let found = match self.filled(&outcome.found)? {
            None => self.confirmed(outcome.found.clone())?,
            filled => filled,
        };
        match found {
            Some(found) => Ok(Some(Outcome { found, ..outcome })),
            None => {
                self.extrapolates = false;
                self.solve()
            }
        }
    }

    /// The best plan in one mode with no layer on the CPU, if the pins allow that mode.
    pub fn solve_in(&mut self, mode: SplitMode) -> Result<Option<Found>> {
        let mut layouts = self.space.layouts();
        layouts.retain(|layout| layout.mode == mode);
        self.effort = Effort::of(self.problem).brief();
        self.solve_among(&layouts, self.first_offload())?.map_or(Ok(None), |found| self.confirmed(found))
    }

    /// A token reads few of the experts, so they go to main memory before any type is narrowed.
    fn first_offload(&self) -> Offload {
        let is_free = self.problem.options.host_experts.is_none() && self.may_offload();
        if is_free && self.space.has_experts() { Offload::Experts } else { Offload::Nothing }
    }

    fn may_offload(&self) -> bool {
        self.problem.members.iter().any(|member| !member.shares_tensors && member.workload.settled.is_none())
    }

    fn goal(&self) -> Goal {
        Goal {
            aim: if self.space.must_split() { Aim::Balance } else { Aim::Speed },
            most_error: f64::INFINITY,
            most_seconds: self.problem.options.target_tps.map_or(f64::INFINITY, f64::recip),
            counts_prompt: true,
        }
    }

    fn solve_among(&mut self, layouts: &[Layout], offload: Offload) -> Result<Option<Found>> {
        let goal = self.goal();
        let widens = self.problem.options.upcast && self.problem.changes_a_model(Conversion::Widen);
        let tries = [
            (widens && offload != Offload::Layers, Conversion::Widen, Offload::Nothing),
            (offload == Offload::Experts, Conversion::Keep, Offload::Nothing),
            (true, Conversion::Keep, offload),
        ];
        for (_, conversion, offload) in tries.into_iter().filter(|(is_tried, ..)| *is_tried) {
            if let Some(found) =
                self.best(&self.space.strategies(layouts, &[conversion], offload), goal, None)?
            {
                return Ok(Some(found));
            }
        }
        let mut strategies = self.space.strategies(layouts, &self.space.allowed_conversions(), offload);
        let all = strategies.clone();
        strategies.retain(|strategy| !strategy.keeps_types());
        match self.best(&strategies, Goal { aim: Aim::Quality, ..goal }, None)? {
            Some(finest) => {
                let goal = Goal { most_error: quality::tolerated(finest.candidate.error), ..goal };
                // The finer ones have had their chance.
                strategies.retain(|strategy| strategy.conversion >= finest.strategy.conversion);
                self.best(&strategies, goal, Some(finest))
            }
            None if goal.most_seconds.is_finite() => {
                self.best(&all, Goal { most_seconds: f64::INFINITY, counts_prompt: false, ..goal }, None)
            }
            None => Ok(None),
        }
    }

    /// The best acceptable candidate of any of `strategies`, or `best` if none beats that.
    fn best(
        &mut self,
        strategies: &[Strategy],
        goal: Goal,
        mut best: Option<Found>,
    ) -> Result<Option<Found>> {
        let mut starts = self.starts(strategies, goal, &mut best)?;
        match &best {
            Some(best) => starts.sort_by_key(|start| start.strategy != best.strategy),
            None => starts.sort_by(|a, b| a.score.0.partial_cmp(&b.score.0).unwrap_or(Ordering::Equal)),
        }
        let mut spent = 0;
        for start in starts {
            // Every device has the same types, so shares alone gain no quality.
            let is_done = goal.aim == Aim::Quality
                && start.strategy.offload == Offload::Nothing
                && start.score.is_acceptable();
            if is_done {
                self.ends.insert(start.strategy, start.point);
            } else if spent < self.effort.phase_work
                && self.has_a_chance(&start.strategy, goal, best.as_ref())?
            {
                let found = self.descend(start, goal)?;
                self.challenge(&mut best, &found, goal)?;
                spent += self.work;
            }
        }
        Ok(best)
    }

    fn has_a_chance(&self, strategy: &Strategy, goal: Goal, best: Option<&Found>) -> Result<bool> {
        let to_beat = best.map_or(Ok(f64::INFINITY), |best| self.merit(best, goal))?;
        Ok(self.bound(strategy, goal).is_some_and(|bound| bound <= to_beat))
    }

    /// Makes `found` the best if it is acceptable, and better or else as good with fewer devices.
    fn challenge(&self, best: &mut Option<Found>, found: &Found, goal: Goal) -> Result<()> {
        if !found.score.is_acceptable() {
            return Ok(());
        }
        if let Some(best) = best {
            let (own, theirs) = (self.merit(found, goal)?, self.merit(best, goal)?);
            let is_simpler = found.strategy.layout.devices.len() < best.strategy.layout.devices.len();
            if is_less(theirs, own) || !(is_less(own, theirs) || is_simpler) {
                return Ok(());
            }
        }
        *best = Some(found.clone());
        Ok(())
    }

    /// What decides between strategies.
    fn merit(&self, found: &Found, goal: Goal) -> Result<f64> {
        if goal.aim == Aim::Quality {
            return Ok(found.candidate.error);
        }
        let figures = self.figures(found)?;
        Ok(figures.seconds + if goal.counts_prompt { figures.prompt } else { 0.0 })
    }

    /// The time that a token's part of the prompt is sure to take. Other types may read a prompt four times as fast.
    fn least_prompt(&self, strategy: &Strategy, goal: Goal) -> f64 {
        let by_layout = || Some(self.seen.get(&strategy.layout)?.prompt? / 4.0);
        let least = self.prompts.get(strategy).copied().or_else(by_layout);
        self.effort.trust * least.filter(|_| goal.counts_prompt).unwrap_or(0.0)
    }

    /// The scratch that a layout's devices are likely to need, going by the layout that is most like it. 0 if none is known.
    fn likely_scratch(&self, layout: &Layout) -> f64 {
        let known = self.seen.iter().filter_map(|(other, seen)| {
            let most = *seen.scratch.get(..self.problem.rig.listed)?.iter().max()?;
            let distance = other.devices.len().abs_diff(layout.devices.len());
            Some((other != layout, other.mode != layout.mode, distance, most))
        });
        known.min().map_or(0.0, |nearest| nearest.3 as f64)
    }

    fn overhead(&self, layout: &Layout) -> f64 {
        self.seen.get(layout).map_or(0.0, |seen| self.effort.trust * seen.overhead)
    }

    /// The best merit that a strategy could have, or `None` if it can't meet the goal.
    fn bound(&self, strategy: &Strategy, goal: Goal) -> Option<f64> {
        let (slack, overhead) = (self.effort.slack, self.overhead(&strategy.layout));
        let seconds = (goal.most_seconds - overhead) * (1.0 + slack);
        let estimate = |aim, stretch| {
            self.estimator.estimate(&self.space, strategy, aim, Limits { stretch, scratch: 0.0, seconds })
        };
        if !estimate(Aim::Speed, 1.0 + slack.max(FIT_SLACK)).fits {
            return None;
        }
        let least_error = estimate(Aim::Quality, 1.0 + slack).error * (1.0 - slack);
        let least_seconds = estimate(Aim::Speed, 1.0 + slack).seconds * (1.0 - slack) + overhead;
        let is_possible = least_error <= goal.most_error && least_seconds <= goal.most_seconds;
        is_possible.then_some(if goal.aim == Aim::Quality {
            least_error
        } else {
            least_seconds + self.least_prompt(strategy, goal)
        })
    }

    fn assess(&mut self, strategy: &Strategy, point: Point, goal: Goal) -> Result<Found> {
        let candidate = self.candidate(strategy, &point)?;
        let score = self.score(strategy, &point, &candidate, goal, Score::WORST)?;
        Ok(Found { strategy: strategy.clone(), point, candidate, score })
    }

    /// Moves to better neighbours until there is none.
    fn descend(&mut self, mut best: Found, goal: Goal) -> Result<Found> {
        self.work = 0;
        while self.bring_back_experts(&mut best, goal)? {}
        let longest = self.space.longest_step(&best.strategy);
        if self.effort.all_moves {
            let steps: Vec<_> = (1..=longest).collect();
            while self.improve(&mut best, &steps, goal)? {}
        } else {
            // From about a twentieth of the way, down to single units.
            for step in (0..=(longest / 16).max(1).ilog2()).rev().map(|power| 1 << power) {
                while self.improve(&mut best, &[step], goal)? {}
            }
        }
        self.ends.insert(best.strategy.clone(), best.point.clone());
        Ok(best)
    }

    /// Replaces `best` with its best neighbour at any of `steps`, if that is better.
    fn improve(&mut self, best: &mut Found, steps: &[usize], goal: Goal) -> Result<bool> {
        let (strategy, origin) = (best.strategy.clone(), best.clone());
        for &step in steps {
            for point in self.moves(&origin, step, goal)? {
                if self.work >= self.effort.work {
                    return Ok(false);
                }
                // Balance is known without a placement, so most moves from a good point cost nothing.
                let is_settled = goal.aim == Aim::Balance && best.score.is_acceptable();
                if is_settled && !is_less(self.imbalance(&strategy, &point), best.score.0[4]) {
                    continue;
                }
                let candidate = self.candidate(&strategy, &point)?;
                let score = self.score(&strategy, &point, &candidate, goal, best.score)?;
                if score.beats(best.score) {
                    (best.point, best.candidate, best.score) = (point, candidate, score);
                }
            }
        }
        Ok(best.point != origin.point)
    }

    /// The time of the device that reads for longest, and of the CPU's layers.
    fn imbalance(&self, strategy: &Strategy, point: &Point) -> f64 {
        let shares = self.space.shares(&strategy.layout, point);
        self.estimator.seconds(&self.space, strategy, &shares, point.offloaded, SplitMode::Tensor)
    }

    fn candidate(&mut self, strategy: &Strategy, point: &Point) -> Result<Rc<Candidate>> {
        let key = (strategy.clone(), point.clone());
        if let Some(candidate) = self.candidates.get(&key) {
            return Ok(candidate.clone());
        }
        self.work += 1;
        let (problem, choice) = (self.problem, self.space.choice(strategy, point));
        let options = problem.members.iter().map(|member| problem.place_options(member, &choice));
        let candidate = Candidate::new(problem, options.collect())?;
        let candidate =
            self.by_signature.entry(candidate.signature).or_insert_with(|| Rc::new(candidate)).clone();
        self.candidates.insert(key, candidate.clone());
        Ok(candidate)
    }

    /// A candidate's score. It is exact if it beats `rival`; otherwise it may flatter, to save scheduling.
    fn score(
        &mut self,
        strategy: &Strategy,
        point: &Point,
        candidate: &Candidate,
        goal: Goal,
        rival: Score,
    ) -> Result<Score> {
        let problem = self.problem;
        let overflow =
            |needs: &[u64]| problem.overflows(needs).into_iter().map(|bytes| bytes as f64).sum::<f64>();
        let imbalance = self.imbalance(strategy, point);
        let least_overflow = overflow(&self.least_needs(&strategy.layout, candidate));
        let with = |seconds: f64, prompt: f64, whole_overflow: f64| {
            let aim = match goal.aim {
                Aim::Quality => candidate.error,
                Aim::Speed => seconds + if goal.counts_prompt { prompt } else { 0.0 },
                Aim::Balance => imbalance,
            };
            goal.score([least_overflow, whole_overflow], candidate.error, seconds, aim)
        };
        let roofline = candidate.roofline_seconds();
        let least_prompt = self.least_prompt(strategy, goal);
        let hopeful = with(roofline + self.overhead(&strategy.layout), least_prompt, 0.0);
        if hopeful.0[0] > 0.0 || !hopeful.beats(rival) {
            return Ok(hopeful);
        }
        if let Some(figures) = self.known_figures(&strategy.layout, candidate)? {
            return Ok(with(figures.seconds, figures.prompt, overflow(&figures.needs)));
        }
        let scheduled = candidate.schedules();
        let seconds = candidate.seconds(problem)?;
        let seen = self.seen.entry(strategy.layout.clone()).or_insert(Seen {
            overhead: f64::INFINITY,
            prompt: None,
            scratch: Vec::new(),
        });
        seen.overhead = seen.overhead.min((seconds - roofline).max(0.0));
        let mut score = with(seconds, least_prompt, 0.0);
        if score.beats(rival) {
            let scratch = candidate.scratch(problem)?;
            seen.scratch.resize(scratch.len(), u64::MAX);
            seen.scratch.iter_mut().zip(scratch).for_each(|(least, bytes)| *least = bytes.min(*least));
            let prompt = candidate.prompt_seconds(problem)?;
            seen.prompt = Some(prompt.min(seen.prompt.unwrap_or(prompt)));
            self.prompts
                .entry(strategy.clone())
                .and_modify(|least| *least = prompt.min(*least))
                .or_insert(prompt);
            score = with(seconds, prompt, overflow(&candidate.needs(problem)?));
        }
        self.work += SCHEDULE_WORK * (candidate.schedules() - scheduled);
        Ok(score)
    }

    /// By device: the stored tensors, and the scratch that the layout is sure to need.
    fn least_needs(&self, layout: &Layout, candidate: &Candidate) -> Vec<u64> {
        let scratch =
            |device| self.seen.get(layout).and_then(|seen| seen.scratch.get(device)).copied().unwrap_or(0);
        // Scratch follows the share more than time does, so it is trusted less. But a card with matrices
        // can't do with less than a page for each scratch.
        let pages = |device: usize| {
            let members = self.problem.members.iter().zip(&candidate.models);
            let busy = members.filter(|(_, placed)| {
                placed.placement.loads().get(device).is_some_and(|load| load.share > 0.0)
            });
            let bytes: u64 = busy.map(|(member, _)| member.workload.scratch(PAGE, PAGE)).sum();
            if self.problem.rig.is_host(device) { 0 } else { bytes }
        };
        let certain = |device| pages(device).max((self.effort.trust.powi(2) * scratch(device) as f64) as u64);
        candidate
            .stored
            .iter()
            .enumerate()
            .map(|(device, stored)| stored.saturating_add(certain(device)))
            .collect()
    }
}
