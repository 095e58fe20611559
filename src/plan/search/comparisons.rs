//! Candidates that are not chosen, but that a refusal or a warning speaks of.

use super::{Found, Goal, Search};
use crate::plan::space::{Layout, Offload, Strategy};
use crate::{Error, Result, SplitMode};

impl Search<'_> {
    /// When nothing fits: the candidate that overflows least, with every device and the narrowest type.
    pub fn closest(&mut self) -> Result<Found> {
        let mut layouts = self.space.layouts();
        let most = layouts.iter().map(|layout| layout.devices.len()).max();
        layouts.retain(|layout| Some(layout.devices.len()) == most);
        let allowed = self.space.allowed_conversions();
        let goal = Goal::ANY_FIT;
        let mut closest: Option<Found> = None;
        let offload = if self.may_offload() { Offload::Layers } else { Offload::Nothing };
        for strategy in self.space.strategies(&layouts, &allowed[allowed.len() - 1..], offload) {
            let start = self.start(&strategy, goal)?;
            let found = self.descend(start, goal)?;
            if closest.as_ref().is_none_or(|closest| found.score.beats(closest.score)) {
                closest = Some(found);
            }
        }
        closest.ok_or_else(|| Error::Invalid("there is no device to plan for".into()))
    }

    /// What a split's prefill speed is held against: one of its devices alone, or else whole layers on them all,
    /// if either fits with the same types.
    pub fn prefill_baseline(&mut self, split: &Found) -> Result<Option<Found>> {
        let (rig, &Strategy { ref layout, conversion, .. }) = (self.problem.rig, &split.strategy);
        let cards = layout.devices.iter().filter(|&&device| !rig.is_host(device));
        if cards.count() < 2 || split.point.offloaded > 0 {
            return Ok(None);
        }
        let mut order = layout.devices.clone();
        order.sort_by_key(|&device| std::cmp::Reverse(rig.profiles[device].info.multiprocessors));
        let alone = order.into_iter().map(|device| (SplitMode::None, vec![device], vec![1.0]));
        let by_layer = (SplitMode::Layer, layout.devices.clone(), self.space.shares(layout, &split.point));
        let goal = Goal::ANY_FIT;
        for (mode, devices, shares) in alone.chain([by_layer]).filter(|other| other.0 != layout.mode) {
            let strategy = Strategy {
                layout: Layout { mode, devices, ..*layout },
                conversion,
                offload: Offload::Nothing,
            };
            let found = self.assess(&strategy, self.space.nearest(&strategy, &shares, 0), goal)?;
            if found.score.is_acceptable() {
                return self.confirmed(found);
            }
        }
        Ok(None)
    }
}
