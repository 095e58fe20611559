//! Brings a point that overflows a device back within its room, in a few long moves.

use super::{Found, Goal, Search};
use crate::Result;
use crate::plan::space::{Offload, Point, Strategy};

/// How often a point that overflows is corrected, before the search proper takes over.
const REPAIRS: usize = 6;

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

    /// The point at which the fullest device has handed its overflow to the emptiest, if there is such a move.
    fn relieved(&self, found: &Found) -> Result<Option<Point>> {
        let (layout, candidate) = (&found.strategy.layout, &found.candidate);
        let needs = match found.score.0 {
            _ if self.space.pinned_shares(layout).is_some() => return Ok(None),
            [known, ..] if known > 0.0 => self.least_needs(layout, candidate),
            [_, whole, ..] if whole > 0.0 => candidate.needs(self.problem)?,
            _ => return Ok(None),
        };
        let need = |at: usize| needs[layout.devices[at]] as f64;
        let spare = |at: usize| {
            self.problem.rooms[layout.devices[at]].map_or(f64::INFINITY, |room| room as f64) - need(at)
        };
        let mut order: Vec<_> = (0..layout.devices.len()).collect();
        order.sort_by(|&a, &b| spare(a).total_cmp(&spare(b)));
        let (fullest, emptiest) = (order[0], order[order.len() - 1]);
        if spare(fullest) >= 0.0 || spare(emptiest) <= 0.0 {
            return Ok(None);
        }
        let mut point = found.point.clone();
        let units = point.units[fullest];
        let moved = ((-spare(fullest) / need(fullest) * units as f64).ceil() as usize).min(units - 1);
        point.units[fullest] -= moved;
        point.units[emptiest] += moved;
        Ok(Some(point))
    }
}
