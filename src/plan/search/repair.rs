//! Brings a point that overflows a device back within its room, in a few long moves.

use super::{Found, Goal, Search};
use crate::Result;
use crate::plan::space::{Offload, Point, Strategy};

/// How often a point that overflows is corrected, before the search proper takes over.
const REPAIRS: usize = 4;

impl Search<'_> {
    /// A point, with its shares moved for as long as that lessens its overflow.
    pub(super) fn repaired(&mut self, strategy: &Strategy, point: Point, goal: Goal) -> Result<Found> {
        let mut found = self.assess(strategy, point, goal)?;
        for _ in 0..REPAIRS {
            let Some(point) = self.relieved(&found)? else { break };
            let repaired = self.assess(strategy, point, goal)?;
            if !repaired.score.beats(found.score) {
                break;
            }
            found = repaired;
        }
        Ok(found)
    }

    /// The point at which the fullest device has handed its overflow to the emptiest, if there is such a move. If
    /// that can't be enough, it is the one with another layer's experts in main memory.
    fn relieved(&self, found: &Found) -> Result<Option<Point>> {
        let (layout, candidate) = (&found.strategy.layout, &found.candidate);
        let needs = match found.score.0 {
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
        let (mut point, is_pinned) = (found.point.clone(), self.space.pinned_shares(layout).is_some());
        let has_more = found.strategy.offload == Offload::Experts && point.offloaded < self.space.layers;
        if has_more && (is_pinned || order.iter().map(|&at| spare(at)).sum::<f64>() < 0.0) {
            point.offloaded += 1;
            return Ok(Some(point));
        }
        if is_pinned || spare(fullest) >= 0.0 || spare(emptiest) <= 0.0 {
            return Ok(None);
        }
        let units = point.units[fullest];
        let moved = ((-spare(fullest) / need(fullest) * units as f64).ceil() as usize).min(units - 1);
        point.units[fullest] -= moved;
        point.units[emptiest] += moved;
        Ok(Some(point))
    }
}
