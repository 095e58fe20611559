//! Lets a delta net's state stay in llama.cpp's cache.
//!
//! llama.cpp gathers each sequence's row of a cache, gives the copy to an op that makes new states, and copies those
//! back. piebald's ops load and store *slots* of a state themselves, so here the cache's rows become the slots, and the
//! copies are left out.

use std::collections::{HashMap, HashSet};

use piebald::{DeviceId, NodeId, Result};

use super::Translator;
use super::flow::Read;
use super::recurrent::Slots;
use super::state_plan::StatePlan;
use super::window::Window;

#[derive(Default)]
pub struct Residents {
    /// By the step at which the op is to be added.
    by_step: HashMap<usize, Resident>,
    absorbed: HashSet<usize>,
    /// The states and steps of the [`StatePlan::old_copies`] that are still to be made.
    old_histories: Vec<(Read, usize)>,
    /// All layers share these. The node is that of the row to load, unless that is among the values.
    slots: HashMap<(DeviceId, Option<NodeId>, Vec<i32>), NodeId>,
}

#[derive(Clone)]
pub struct Resident {
    pub plan: StatePlan,
    pub slots: NodeId,
}

impl Residents {
    pub fn has_absorbed(&self, at: usize) -> bool {
        self.absorbed.contains(&at)
    }

    pub fn updates(&self, at: usize) -> bool {
        self.by_step.contains_key(&at)
    }

    pub fn get(&self, at: usize) -> Option<Resident> {
        self.by_step.get(&at).cloned()
    }
}

impl Translator<'_> {
    /// For a `GET_ROWS`: plans to leave the states in their cache, if they are a delta net's and nothing is in the way.
    pub(super) fn find_resident(&mut self) -> Result<()> {
        let Some(plan) = StatePlan::of(self.flow, self.now) else { return Ok(()) };
        let StatePlan { tokens, sequences, newest_row, ref stores, .. } = plan;
        let mut pairs = Slots { tokens, sequences, load: newest_row, stores }.pairs();
        let mut loaded = None;
        if plan.is_alone {
            loaded = Some(self.source(self.read(1))?);
            pairs.remove(0);
        }
        let key = (self.flow.steps[self.now].device, loaded, pairs);
        let slots = match self.residents.slots.get(&key) {
            Some(&slots) => slots,
            None => {
                let mut all = self.constant("slots", &key.2)?;
                if let Some(loaded) = loaded {
                    all = self.graph.concat(&[loaded, all], 0)?;
                    self.pin(all)?;
                }
                self.graph.reshape(all, [2, tokens * sequences])?
            }
        };
        self.residents.slots.insert(key, slots);
        self.residents.absorbed.extend(plan.writes.iter().chain((plan.op != plan.last).then_some(&plan.op)));
        self.residents.by_step.insert(plan.last, Resident { plan, slots });
        Ok(())
    }

    /// The whole cache, with each of its rows in this shape and ready to be loaded.
    pub(super) fn resident_state(&mut self, plan: &StatePlan, row: &[usize]) -> Result<NodeId> {
        let (cache, len) = (Read(plan.gather, 0), row.iter().product());
        if !plan.is_alone {
            // One sequence might load what another has stored, so each first moves to the row that it will end in.
            let rows = Window { offset: plan.newest_row * len, ..Window::dense([len, plan.sequences, 1, 1]) };
            let (states, rows) = (self.source(plan.states)?, self.source_as(cache, rows)?);
            self.graph.copy(states, rows)?;
        }
        self.residents.old_histories.extend(plan.old_copies.iter().map(|&copy| (plan.states, copy)));
        let mut shape = [1; 4];
        shape[..row.len()].copy_from_slice(row);
        shape[row.len()] = self.operand(cache)?.shape[1];
        self.source_as(cache, Window::dense(shape))
    }

    /// These come after all else, as a write to the cache would keep the convolution from being fused with the rule.
    pub(super) fn write_old_histories(&mut self) -> Result<()> {
        for (states, copy) in std::mem::take(&mut self.residents.old_histories) {
            let states = self.source(states)?;
            self.overwrite(copy, states)?;
        }
        Ok(())
    }
}
