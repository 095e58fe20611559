//! Predicts how long a schedule takes, by playing its calls against a clock for the host and one for each lane.
//!
//! The host pays for each launch and runs ahead. A kernel takes a fixed gap, plus its bytes over the bandwidth
//! or its arithmetic over the device's rate, whichever is more. A copy takes the link's latency and rate. An
//! exchange inside a kernel waits until every card has started it, and then takes its latency and its bytes.

use std::ops::Range;

use super::Rig;
use super::busy::Busy;
use super::exchange::mailbox_seconds;
use super::work::{Filled, Work};
use crate::sched::{Action, Bytes, ExchangeTask, Home, Lane, Region};
use crate::{Schedule, TensorSpec};

/// A kernel that is launched by itself keeps a card waiting about this many times as long as one in a graph.
const DIRECT_GAP: f64 = 2.0;

/// The cost of one run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Timing {
    pub seconds: f64,
    /// The time from one run to the next, which is less where devices work on successive runs at once.
    pub period: f64,
    pub kernels: usize,
    /// Calls that start a graph or a kernel on a card.
    pub launches: usize,
    /// For a prompt: how long the busiest card's link carries copies, and for how much of that the card works too.
    pub link_seconds: [f64; 2],
}

pub(super) fn replay(schedule: &Schedule, specs: &[TensorSpec], rig: &Rig, filled: Filled) -> Timing {
    let mut replay = Replay {
        schedule,
        rig,
        work: Work::new(schedule, specs, rig, filled),
        host: 0.0,
        lanes: vec![0.0; schedule.lane_count()],
        events: Vec::new(),
        memory_free: vec![0.0; rig.profiles.len()],
        link_free: vec![0.0; rig.profiles.len()],
        busy: vec![Busy::default(); rig.profiles.len()],
        waiting: Vec::new(),
        timing: Timing::default(),
    };
    let mut regions = schedule.regions.iter().peekable();
    for (index, step) in schedule.steps.iter().enumerate() {
        match &step.action {
            Action::Compute(_) => {
                if let Some(region) = regions.next_if(|region| region.steps.start == index) {
                    replay.compute(step.lane, region);
                }
            }
            Action::Transfer { to, from } => replay.transfer(step.lane, to, from),
            Action::Record(event) => replay.record(step.lane, *event),
            Action::Wait(event) => replay.wait(step.lane, *event),
        }
    }
    if matches!(filled, Filled::Keys(_)) {
        let busiest = replay.busy.iter().max_by(|a, b| a.working_seconds().total_cmp(&b.working_seconds()));
        replay.timing.link_seconds = busiest.map(Busy::link_seconds).unwrap_or_default();
    }
    let seconds = replay.lanes.iter().copied().fold(replay.host, f64::max);
    let longest_turn = || replay.busy.iter().map(Busy::turn_seconds).fold(replay.host, f64::max);
    let period = if schedule.handovers.is_some() { longest_turn() } else { seconds };
    Timing { seconds, period, ..replay.timing }
}

struct Replay<'a> {
    schedule: &'a Schedule,
    rig: &'a Rig,
    work: Work<'a>,
    /// When the host makes its next call.
    host: f64,
    /// When each lane's work so far ends.
    lanes: Vec<f64>,
    events: Vec<f64>,
    /// By pool: when its memory, and the link into it, are next free.
    memory_free: Vec<f64>,
    link_free: Vec<f64>,
    busy: Vec<Busy>,
    waiting: Vec<Waiting>,
    timing: Timing,
}

/// A lane that has started an exchange which some other card has yet to be given.
struct Waiting {
    lane: Lane,
    /// The rest of its region, from the exchange on.
    steps: Range<usize>,
    /// The events that follow the region.
    events: Vec<usize>,
}

impl Replay<'_> {
    fn compute(&mut self, lane: Lane, region: &Region) {
        let is_captured = region.direct.is_none();
        if is_captured {
            self.launch(lane);
            self.timing.launches += 1;
        }
        self.play(lane, region.steps.clone(), is_captured);
        while !self.waiting.is_empty() && self.waiting.len() == self.schedule.exchanges.posts.len() {
            self.exchange();
        }
    }

    /// Plays steps up to the start of the first exchange among them.
    fn play(&mut self, lane: Lane, steps: Range<usize>, is_captured: bool) {
        let (rig, device) = (self.rig, lane.device().0);
        let gap = rig.profiles[device].speeds.kernel_latency_us * 1e-6;
        for (index, step) in steps.clone().zip(&self.schedule.steps[steps.clone()]) {
            let Some(task) = step.task() else { continue };
            let is_exchange = step.exchange().is_some();
            let (kernels, seconds) = self.work.kernels_and_seconds(task, device);
            let seconds = if is_exchange { 0.0 } else { seconds };
            self.timing.kernels += kernels;
            if rig.is_host(device) {
                self.host += gap + seconds;
            } else if is_captured {
                self.occupy(lane, kernels as f64 * gap, seconds);
            } else {
                // A task's later kernels do most of its work, but their order makes little difference.
                for _ in 0..kernels {
                    self.launch(lane);
                    self.occupy(lane, DIRECT_GAP * gap, seconds / kernels as f64);
                }
                self.timing.launches += kernels;
            }
            if is_exchange {
                return self.waiting.push(Waiting { lane, steps: index..steps.end, events: Vec::new() });
            }
        }
    }

    /// Ends the exchange that every card has started, and plays on. Only a graph has steps after an exchange.
    fn exchange(&mut self) {
        let (schedule, rig, sides) = (self.schedule, self.rig, std::mem::take(&mut self.waiting));
        let start = sides.iter().map(|side| self.lanes[side.lane.0]).fold(0.0, f64::max);
        for Waiting { lane, steps, events } in sides {
            let (device, task) = (lane.device().0, schedule.steps[steps.start].task());
            let Some((task, side)) = task.and_then(|task| Some((task, ExchangeTask::of(task)?))) else {
                continue;
            };
            let posts = schedule.exchanges.posts.iter().enumerate();
            let senders = posts.filter(|&(card, _)| card != side.form.card && side.form.sends(card));
            let values = side.part_shape().iter().product();
            let crossing: f64 = senders
                .map(|(_, &post)| mailbox_seconds(rig, schedule.buffer(post).device.0, device, values))
                .sum();
            self.lanes[lane.0] = start
                + rig.exchanges.latency_us * 1e-6
                + crossing
                + self.work.kernels_and_seconds(task, device).1;
            self.play(lane, steps.start + 1..steps.end, true);
            events.into_iter().for_each(|event| self.record(lane, event));
        }
    }

    /// The host queues something on a card's lane, which can't start before that.
    fn launch(&mut self, lane: Lane) {
        self.host += self.rig.profiles[lane.device().0].speeds.launch_latency_us * 1e-6;
        self.lanes[lane.0] = self.lanes[lane.0].max(self.host);
    }

    /// After a gap, a lane has its card's memory to itself for a while.
    fn occupy(&mut self, lane: Lane, gap: f64, seconds: f64) {
        let pool = self.rig.pool(lane.device().0);
        let free = &mut self.memory_free[pool];
        *free = free.max(self.lanes[lane.0] + gap) + seconds;
        self.busy[pool].working.push(*free - seconds..*free);
        self.lanes[lane.0] = *free;
    }

    fn transfer(&mut self, lane: Lane, to: &Bytes, from: &Bytes) {
        let (rig, bytes) = (self.rig, to.range.len() as f64);
        let [to, from] = [to, from].map(|end| match self.schedule.buffer(end.buffer) {
            buffer if buffer.home == Home::Staging => rig.machine.host.0,
            buffer => buffer.device.0,
        });
        let link = rig.links[from][to];
        let (latency, crossing) = (link.latency_us * 1e-6, bytes / (link.gbs * 1e9));
        if rig.is_host(to) && rig.is_host(from) {
            self.host += 2.0 * bytes / rig.bandwidth(to);
        } else if rig.is_host(lane.device().0) {
            // The card makes the copy while the host waits.
            self.host += rig.profiles[from].speeds.launch_latency_us * 1e-6 + latency + crossing;
            self.busy[rig.pool(from)].copying.push(self.host - crossing..self.host);
        } else if rig.pool(to) == rig.pool(from) {
            self.launch(lane);
            let gap = DIRECT_GAP * rig.profiles[to].speeds.kernel_latency_us * 1e-6;
            self.occupy(lane, gap, 2.0 * bytes / rig.bandwidth(to));
        } else {
            self.launch(lane);
            let free = &mut self.link_free[rig.pool(to)];
            *free = free.max(self.lanes[lane.0] + latency) + crossing;
            self.busy[rig.pool(lane.device().0)].copying.push(*free - crossing..*free);
            if !rig.is_host(to) && !rig.is_host(from) {
                for card in [to, from] {
                    self.busy[rig.pool(card)].handing_over.push(*free - crossing - latency..*free);
                }
            }
            self.lanes[lane.0] = *free;
        }
    }

    fn record(&mut self, lane: Lane, event: usize) {
        if let Some(side) = self.waiting.iter_mut().find(|side| side.lane == lane) {
            return side.events.push(event);
        }
        self.events.resize(self.events.len().max(event + 1), 0.0);
        self.events[event] = self.lanes[lane.0].max(self.host);
    }

    fn wait(&mut self, lane: Lane, event: usize) {
        let clock = if self.rig.is_host(lane.device().0) { &mut self.host } else { &mut self.lanes[lane.0] };
        *clock = clock.max(self.events[event]);
    }
}
