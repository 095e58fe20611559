//! Chooses where a pass's drafts come from and how many there are, for the most tokens in a second.
//!
//! It goes by how often drafts have been right, and by how long passes have taken. What it has not seen for a while
//! drifts back to a hopeful guess, so a source that was dropped is tried again.

use std::collections::{BTreeMap, VecDeque};

use super::ngram::{Guess, LONGEST};

/// The chance that a drafter is right, before any has been seen.
pub(super) const DRAFTER_CHANCE: f64 = 0.7;
/// The same for a match of 2 to 3 tokens, of 4 to 7, and so on.
const NGRAM_CHANCES: [f64; LONGEST.ilog2() as usize] = [0.3, 0.5, 0.7, 0.85, 0.95];
/// Those guesses count as this many drafts.
const GUESS_WEIGHT: f64 = 4.0;
/// What is left of a count after a pass.
const FADING: f64 = 0.985;
/// The time that a draft adds to a pass, in plain passes, before any has been timed.
const HOPED_COST: f64 = 0.15;
/// The passes after which half of what was learnt about a cost is forgotten, and any newer timing counts for more.
const HALF_LIFE: usize = 256;
/// Drafts must promise this much more speed than none.
const MARGIN: f64 = 1.03;
/// The passes that draft before there is the time of a plain one to compare with.
const UNTIMED_PASSES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Ngram,
    Drafter,
}

/// What there is to choose from.
pub(super) struct Offer {
    pub guess: Option<Guess>,
    /// The most drafts that the drafter is to give, which is none without one.
    pub drafter: usize,
    /// Whether a source gives all that it offers, whatever that costs.
    pub is_pinned: bool,
}

/// A choice.
#[derive(Debug)]
pub(super) struct Pace {
    pub source: Source,
    pub drafts: usize,
    /// It is judged even if it isn't used, since that costs nothing.
    pub guess: Option<Guess>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    right: f64,
    all: f64,
}

impl Tally {
    fn chance(self, guess: f64) -> f64 {
        (self.right + GUESS_WEIGHT * guess) / (self.all + GUESS_WEIGHT)
    }

    fn add(&mut self, is_right: bool) {
        (self.right, self.all) = (self.right + f64::from(is_right), self.all + 1.0);
    }
}

/// The last few values of a timing. Their median shrugs off a busy moment.
#[derive(Default)]
struct Recent(VecDeque<f64>);

impl Recent {
    const KEPT: usize = 5;

    fn median(&self) -> Option<f64> {
        let mut sorted = Vec::from(self.0.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied()
    }

    fn add(&mut self, value: f64) {
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front(value);
    }
}

#[derive(Default)]
pub(super) struct Pacing {
    drafter: Tally,
    ngrams: [Tally; NGRAM_CHANCES.len()],
    /// The seconds of a plain pass.
    plain: Recent,
    /// By source and drafts: what each draft adds, in plain passes, and the pass in which that was last timed.
    costs: BTreeMap<(Source, usize), (Recent, usize)>,
    passes: usize,
    /// The source and the drafts of the latest pass.
    latest: Option<(Source, usize)>,
    /// How many drafts the drafter was sure enough of in its latest round, if that was not all.
    sure: Option<usize>,
}

impl Pacing {
    pub fn choose(&self, Offer { guess, drafter, is_pinned }: Offer) -> Pace {
        let drafter = drafter.min(self.sure.map_or(usize::MAX, |sure| sure + 1));
        let offered =
            [(Source::Drafter, drafter), (Source::Ngram, guess.as_ref().map_or(0, |own| own.tokens.len()))];
        let needs_timing = self.plain.median().is_none() && self.passes >= UNTIMED_PASSES;
        let (mut best, mut speed) = ((Source::Ngram, 0), if is_pinned { 0.0 } else { MARGIN });
        for (source, most) in offered.into_iter().filter(|_| is_pinned || !needs_timing) {
            let (mut all_right, mut tokens) = (1.0, 1.0);
            for drafts in 1..=most {
                all_right *= match (source, &guess) {
                    (Source::Ngram, Some(guess)) => {
                        let bucket = bucket(guess.matched + drafts - 1);
                        self.ngrams[bucket].chance(NGRAM_CHANCES[bucket])
                    }
                    _ => self.drafter.chance(DRAFTER_CHANCE),
                };
                tokens += all_right;
                let own = if is_pinned { tokens } else { tokens / self.cost(source, drafts) };
                if own > speed && (drafts == most || !is_pinned) {
                    (best, speed) = ((source, drafts), own);
                }
            }
        }
        Pace { source: best.0, drafts: best.1, guess }
    }

    /// Takes in how a pass went: its `drafts`, what the sampler `picked`, and its time if that is known.
    pub fn learn(&mut self, pace: &Pace, drafts: &[u32], picked: &[u32], seconds: Option<f64>) {
        self.passes += 1;
        for tally in self.ngrams.iter_mut().chain([&mut self.drafter]) {
            (tally.right, tally.all) = (FADING * tally.right, FADING * tally.all);
        }
        if let Some(guess) = &pace.guess {
            for (at, is_right) in verdicts(&guess.tokens, picked).enumerate() {
                self.ngrams[bucket(guess.matched + at)].add(is_right);
            }
        }
        if pace.source == Source::Drafter {
            verdicts(drafts, picked).for_each(|is_right| self.drafter.add(is_right));
            // Drafts that it wasn't sure of were paid for all the same.
            self.sure = (drafts.len() < pace.drafts).then_some(drafts.len());
            if self.sure.is_some() && picked.len() > drafts.len() {
                self.drafter.add(false);
            }
        }
        let is_repeated = self.latest.replace((pace.source, pace.drafts)) == Some((pace.source, pace.drafts));
        seconds.into_iter().for_each(|seconds| self.time(pace, seconds, is_repeated));
    }

    /// Passes slow down as the context fills, and machines get busy. So a change of time between two alike is a change
    /// in all of them, and only one between two kinds tells what drafts cost.
    fn time(&mut self, pace: &Pace, seconds: f64, is_repeated: bool) {
        if pace.drafts == 0 {
            return self.plain.add(seconds);
        }
        let Some(plain) = self.plain.median() else { return };
        let cost = self.cost(pace.source, pace.drafts);
        let (costs, timed_in) = self.costs.entry((pace.source, pace.drafts)).or_default();
        if self.passes - std::mem::replace(timed_in, self.passes) > HALF_LIFE {
            costs.0.clear();
        }
        if is_repeated && costs.0.len() == Recent::KEPT {
            self.plain.add(seconds / cost);
        } else {
            costs.add((seconds / plain - 1.0).max(0.0) / pace.drafts as f64);
        }
    }

    /// The time of a pass with these drafts, in plain passes. A number that hasn't been timed lately goes by the
    /// nearest that has.
    fn cost(&self, source: Source, drafts: usize) -> f64 {
        let timed = self.costs.range((source, 0)..(source, usize::MAX));
        let is_old = |timed_in: usize| self.passes - timed_in > HALF_LIFE;
        let nearest = timed.min_by_key(|((_, own), (_, timed_in))| (is_old(*timed_in), own.abs_diff(drafts)));
        let each = nearest.and_then(|(_, (costs, timed_in))| {
            let (learnt, age) = (costs.median()?, (self.passes - timed_in) as f64);
            Some(learnt - (1.0 - 0.5f64.powf(age / HALF_LIFE as f64)) * (learnt - HOPED_COST).max(0.0))
        });
        1.0 + drafts as f64 * each.unwrap_or(HOPED_COST)
    }
}

fn bucket(matched: usize) -> usize {
    matched.min(LONGEST).ilog2() as usize - 1
}

/// Whether each draft was right, up to the first that wasn't.
fn verdicts<'a>(drafts: &'a [u32], picked: &'a [u32]) -> impl Iterator<Item = bool> + 'a {
    let right = drafts.iter().zip(picked).take_while(|(draft, token)| draft == token).count();
    (0..drafts.len().min(picked.len()).min(right + 1)).map(move |at| at < right)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs passes in which each draft adds `cost`, and every `period`th is wrong. It gives the speed against plain
    /// passes, and the drafts of the last.
    fn run(pacing: &mut Pacing, passes: usize, cost: f64, period: usize) -> (f64, usize) {
        let (mut tokens, mut time, mut drafted, mut last) = (0, 0.0, 0, 0);
        for _ in 0..passes {
            let pace = pacing.choose(Offer { guess: None, drafter: 3, is_pinned: false });
            let right = (0..pace.drafts).take_while(|_| (drafted += 1, drafted % period != 0).1).count();
            let (picked, seconds) = ([vec![1; right], vec![0]].concat(), 1.0 + cost * pace.drafts as f64);
            pacing.learn(&pace, &vec![1; pace.drafts], &picked, Some(seconds));
            (tokens, time, last) = (tokens + picked.len(), time + seconds, pace.drafts);
        }
        (tokens as f64 / time, last)
    }

    #[test]
    fn the_length_follows_acceptance_and_cost_down_to_none_and_back() {
        let mut pacing = Pacing::default();
        let (speed, drafts) = run(&mut pacing, 200, 0.08, 5);
        assert!(speed > 1.95 && drafts == 3, "{speed} {drafts}");
        // Never right, and then right but too dear.
        for (cost, period) in [(0.4, 1), (1.2, 5)] {
            let mut pacing = Pacing::default();
            let (speed, _) = run(&mut pacing, 1000, cost, period);
            assert!((0.97..=1.0).contains(&speed), "{cost} {period}: {speed}");
            let (speed, drafts) = (run(&mut pacing, 600, 0.08, 5), run(&mut pacing, 100, 0.08, 5)).1;
            assert!(speed > 1.95 && drafts == 3, "{cost} {period}: {speed} {drafts}");
        }
    }
}
