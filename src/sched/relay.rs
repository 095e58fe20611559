//! Lets devices that take turns, as in `layer` mode, work on successive runs at once.
//!
//! Within a run the schedule's own waits keep order. Between runs, a lane may touch a device's memory once every other
//! lane is done with it. So the first card starts on the next batch as soon as the second has fetched its result.

use std::collections::BTreeMap;

use super::{Action, Home, Machine, Schedule, Step};
use crate::DeviceId;

/// Step `next` of a run must wait for step `last` of the run before, which is on another lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handover {
    pub last: usize,
    pub next: usize,
}

/// Has a card fetch what another has finished with its earlier fetch, so that it doesn't hold the other up later. An
/// MTP block, for one, reads the embeddings after the last layer.
pub(super) fn fetch_early(schedule: &mut Schedule, machine: &Machine) {
    // By device: its latest step, and its latest fetch from another card.
    let mut latest = vec![None; machine.devices.len()];
    let mut fetches: Vec<Option<usize>> = latest.clone();
    // Each step's place is that of the fetch which it joins, or else its own.
    let mut places: Vec<_> = (0..schedule.steps.len()).collect();
    for (index, step) in schedule.steps.iter().enumerate() {
        let device = step.lane.device().0;
        if let Some(sender) = sender(schedule, machine, step) {
            let is_ready = |&fetch: &usize| {
                latest[sender.0] < Some(fetch)
                    && !schedule.steps[fetch..index].iter().any(|other| other.conflicts_with(step))
            };
            places[index] = fetches[device].filter(is_ready).unwrap_or(index);
            fetches[device] = Some(places[index]);
        }
        latest[device] = Some(index);
    }
    let mut steps: Vec<_> = places.into_iter().zip(std::mem::take(&mut schedule.steps)).collect();
    steps.sort_by_key(|&(place, _)| place);
    schedule.steps = steps.into_iter().map(|(_, step)| step).collect();
}

/// The card from whose scratch a step copies a whole value to another's.
fn sender(schedule: &Schedule, machine: &Machine, step: &Step) -> Option<DeviceId> {
    let Action::Transfer { to, from } = &step.action else { return None };
    let ends = [to, from].map(|end| schedule.buffer(end.buffer));
    let is_between_cards =
        ends.iter().all(|end| end.home == Home::Scratch && !machine.target(end.device).is_host());
    (is_between_cards && !schedule.is_split_backed(step)).then_some(ends[1].device)
}

/// What lets the next run start before this one has ended, or `None` if no device could gain by that.
pub(super) fn handovers(schedule: &Schedule) -> Option<Vec<Handover>> {
    // The first and last steps that compute on a device, and those with which a lane touches a device's memory.
    let mut tasks: BTreeMap<DeviceId, [usize; 2]> = BTreeMap::new();
    let mut uses: BTreeMap<(DeviceId, usize), [usize; 2]> = BTreeMap::new();
    for (index, step) in schedule.steps.iter().enumerate() {
        if step.task().is_some() {
            tasks.entry(step.lane.device()).or_insert([index; 2])[1] = index;
        }
        for (bytes, _) in step.accesses() {
            uses.entry((schedule.buffer(bytes.buffer).device, step.lane.0)).or_insert([index; 2])[1] = index;
        }
    }
    let take_turns = tasks.values().any(|[_, last]| tasks.values().any(|[first, _]| last < first));
    if !take_turns || schedule.last_lane.is_none() || schedule.exchanges.count > 0 {
        return None;
    }
    let mut handovers = Vec::new();
    for (&(device, lane), &[next, _]) in &uses {
        let others = uses.iter().filter(|(other, _)| other.0 == device && other.1 != lane);
        handovers.extend(others.map(|(_, &[_, last])| Handover { last, next }));
    }
    Some(handovers)
}
