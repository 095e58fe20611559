//! Moves shares with an eye on each device's room: out of a device that overflows, or to where they are likely to fit.

use std::cmp::Ordering;

use super::{Found, Goal, Search};
use crate::plan::estimate::Aim;
use crate::plan::space::{FEW_DEVICES, Offload, Point, Strategy};
use crate::{Result, SplitMode};

/// How often a point that overflows is corrected, before the search proper takes over.
const REPAIRS: usize = 6;
/// How many moves of one length are tried among many devices.
const MOVES: usize = 3;

impl Search<'_> {
    /// A point, with its shares moved for as long as that lessens its overflow. Where no share can, another layer's
    /// experts go to main memory, if the strategy allows.
    pub(super) fn repaired(&mut self, strategy: &Strategy, point: Point, goal: Goal) -> Result<Found> {
        let mut found = self.assess(strategy, point, goal)?;
        for _ in 0..REPAIRS {
            let moved = self.relieved(&found)?.map(|point| self.assess(strategy, point, goal)).transpose()?;
            let offloaded = found.point.offloaded + 1;
            let may_offload = strategy.offload == Offload::Experts && offloaded <= self.space.layers;
            found = match moved.filter(|moved| moved.score.beats(found.score)) {
                Some(moved) => moved,
                None if may_offload && found.score.overflows() => {
                    self.assess(strategy, Point { offloaded, ..found.point }, goal)?
                }
                None => break,
            };
        }
        Ok(found)
    }

    /// Gives the devices one more layer's experts, if that is better. They fit only if the shares follow the room that
    /// is left, which no single move does.
    pub(super) fn bring_back_experts(&mut self, best: &mut Found, goal: Goal) -> Result<bool> {
        let fewer = best.point.offloaded.checked_sub(1).filter(|_| best.strategy.offload == Offload::Experts);
        let Some(offloaded) = fewer else { return Ok(false) };
        let found = self.repaired(&best.strategy, Point { offloaded, ..best.point.clone() }, goal)?;
        let is_better = found.point.offloaded == offloaded && found.score.beats(best.score);
        if is_better {
            *best = found;
        }
        Ok(is_better)
    }

    /// The neighbours to try. Many devices have too many, so they get the best of those that look as if they fit.
    pub(super) fn moves(&self, from: &Found, step: usize, goal: Goal) -> Result<Vec<Point>> {
        let Found { strategy, point: origin, .. } = from;
        let points = self.space.neighbours(strategy, origin, step);
        if origin.units.len() <= FEW_DEVICES {
            return Ok(points);
        }
        let [spare, unit_bytes] = self.room_left(from)?;
        let outlook = |point: &Point| {
            let added = |at: usize| (point.units[at] as f64 - origin.units[at] as f64) * unit_bytes[at];
            let overflow = (0..spare.len()).map(|at| (added(at) - spare[at]).max(0.0)).sum::<f64>();
            let shares = self.space.shares(&strategy.layout, point);
            let error = self.estimator.error(&self.space, strategy, &shares, point.offloaded);
            let mode = if goal.aim == Aim::Balance { SplitMode::Tensor } else { strategy.layout.mode };
            let seconds = self.estimator.seconds(&self.space, strategy, &shares, point.offloaded, mode);
            let aim = if goal.aim == Aim::Quality { error } else { seconds };
            goal.score([0.0, overflow], error, seconds, aim)
        };
        let own = outlook(origin);
        let rated = points.into_iter().map(|point| (outlook(&point), point));
        let (mut moved, offloading): (Vec<_>, Vec<_>) =
            rated.partition(|it| it.1.offloaded == origin.offloaded);
        moved.retain(|it| it.0.beats(own));
        moved.sort_by(|a, b| a.0.0.partial_cmp(&b.0.0).unwrap_or(Ordering::Equal));
        Ok(moved.into_iter().take(MOVES).chain(offloading).map(|it| it.1).collect())
    }

    /// For each of a layout's devices: the bytes that it has to spare, and those that one of its units takes.
    fn room_left(&self, found: &Found) -> Result<[Vec<f64>; 2]> {
        let (layout, candidate) = (&found.strategy.layout, &found.candidate);
        let needs = self.known_figures(layout, candidate)?.map(|figures| figures.needs);
        let (least, scratch) = (self.least_needs(layout, candidate), self.likely_scratch(layout));
        let own = layout.devices.iter().zip(&found.point.units).map(|(&device, &units)| {
            let likely =
                (least[device] as f64).max(candidate.stored[device] as f64 + self.effort.trust * scratch);
            let need = needs.as_ref().map_or(likely, |needs| needs[device] as f64);
            (self.problem.rooms[device].map_or(f64::INFINITY, |room| room as f64) - need, need / units as f64)
        });
        Ok(own.unzip().into())
    }

    /// The point at which the devices have handed their overflows to the emptiest, if there is such a move.
    fn relieved(&self, found: &Found) -> Result<Option<Point>> {
        if !found.score.overflows() || self.space.pinned_shares(&found.strategy.layout).is_some() {
            return Ok(None);
        }
        let (mut point, [mut spare, unit_bytes]) = (found.point.clone(), self.room_left(found)?);
        let (givers, takers): (Vec<_>, Vec<_>) = (0..spare.len()).partition(|&at| spare[at] < 0.0);
        for giver in givers {
            while spare[giver] < 0.0 && point.units[giver] > 1 {
                let left = |at: usize| spare[at] - unit_bytes[at];
                let Some(&taker) = takers.iter().max_by(|&&a, &&b| left(a).total_cmp(&left(b))) else {
                    return Ok(None);
                };
                (spare[giver], spare[taker]) = (spare[giver] + unit_bytes[giver], left(taker));
                point.units[giver] -= 1;
                point.units[taker] += 1;
            }
        }
        Ok((point != found.point).then_some(point))
    }
}
