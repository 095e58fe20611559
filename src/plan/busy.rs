//! When cards and their links are busy during a replay, and how much of a link's time is hidden behind work.

use std::ops::Range;

/// One card's stretches of time, in seconds.
#[derive(Clone, Default)]
pub(super) struct Busy {
    pub working: Vec<Range<f64>>,
    /// For copies, in either direction.
    pub copying: Vec<Range<f64>>,
    /// For copies between it and another card, whichever makes them.
    pub handing_over: Vec<Range<f64>>,
}

impl Busy {
    /// For how long a run holds the card's memory, from fetching another card's result to having its own fetched.
    pub fn turn_seconds(&self) -> f64 {
        let all = || self.working.iter().chain(&self.handing_over);
        let start = all().map(|stretch| stretch.start).fold(f64::INFINITY, f64::min);
        all().map(|stretch| stretch.end - start).fold(0.0, f64::max)
    }

    pub fn working_seconds(&self) -> f64 {
        covered(self.working.iter())
    }

    /// For how long the link carries copies, and for how much of that the card works too.
    pub fn link_seconds(&self) -> [f64; 2] {
        let link = covered(self.copying.iter());
        let both = link + self.working_seconds() - covered(self.copying.iter().chain(&self.working));
        [link, both.clamp(0.0, link)]
    }
}

/// The time that lies in at least one of `stretches`.
fn covered<'a>(stretches: impl Iterator<Item = &'a Range<f64>>) -> f64 {
    let mut stretches: Vec<_> = stretches.collect();
    stretches.sort_by(|a, b| a.start.total_cmp(&b.start));
    let add = |(total, reached): (f64, f64), next: &Range<f64>| {
        (total + (next.end - next.start.max(reached)).max(0.0), reached.max(next.end))
    };
    stretches.into_iter().fold((0.0, 0.0), add).0
}
