//! The virtual clock, in seconds. docs/simulator.md gives the formula, and `arithmetic` has the rest of it.

use super::arithmetic::Rates;
use crate::exec::Efforts;
use crate::rig::Rig;

/// The part of the launch latency that a device also spends, on work launched directly and in a graph.
const DEVICE_SHARE_DIRECT: f64 = 0.4;
const DEVICE_SHARE_IN_GRAPH: f64 = 0.2;
/// For how long a context keeps a card before another gets its turn.
const TIME_SLICE: f64 = 2e-3;

/// What a kernel has read from mailboxes.
#[derive(Clone, Copy, Default)]
pub struct Mail {
    pub bytes: usize,
    /// When the last of the kernels that wrote it started.
    pub sent: f64,
    /// Whether one of them is of another context on the reader's card.
    pub shares_card: bool,
}

/// What an operation other than a kernel uses, which sets how long it takes.
#[derive(Clone, Copy)]
pub enum Cost {
    Nothing,
    /// A memset or copy within a device, by the distinct bytes that it reads plus those it writes.
    Memory {
        device: usize,
        bytes: usize,
    },
    Upload {
        device: usize,
        bytes: usize,
    },
    Download {
        device: usize,
        bytes: usize,
    },
    Peer {
        to: usize,
        bytes: usize,
    },
}

/// Something that serves one operation at a time.
#[derive(Default)]
struct Resource {
    /// The stretches for which it is taken, in order.
    taken: Vec<(f64, f64)>,
    /// Those that no new operation can meet any more.
    past: Vec<(f64, f64)>,
}

/// For how long any of `resources` was taken.
fn time_taken(resources: &[&Resource]) -> f64 {
    let mut stretches: Vec<_> = resources.iter().flat_map(|one| one.past.iter().chain(&one.taken)).collect();
    stretches.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut total, mut covered) = (0.0, 0.0);
    for &(start, end) in stretches {
        total += (end - start.max(covered)).max(0.0);
        covered = end.max(covered);
    }
    total
}

impl Resource {
    /// Takes `duration` out of the free time from `ready` on, and returns when that ends. Operations are not
    /// simulated in the order of their times, so one may fill the gaps between others.
    fn reserve(&mut self, ready: f64, mut duration: f64) -> f64 {
        let first = self.taken.partition_point(|&(_, end)| end < ready);
        let (mut next, mut start, mut now) = (first, ready, ready);
        while let Some(&(taken, end)) = self.taken.get(next).filter(|&&(taken, _)| taken < now + duration) {
            duration -= (taken - now).max(0.0);
            (next, start, now) = (next + 1, start.min(taken), end);
        }
        self.taken.splice(first..next, [(start, now + duration)]);
        now + duration
    }
}

#[derive(Default)]
struct Card {
    bytes_per_second: f64,
    rates: Rates,
    /// Its memory and multiprocessors.
    work: Resource,
    inbound: Resource,
    outbound: Resource,
}

pub struct Clock {
    /// What the host spends on a call that queues a kernel, graph, copy or memset.
    pub launch_latency: f64,
    exchange_latency: f64,
    link_latency: f64,
    link_bytes_per_second: f64,
    cards: Vec<Card>,
}

impl Clock {
    pub fn new(rig: &Rig) -> Self {
        let card = |card: &crate::rig::Card| Card {
            bytes_per_second: card.bandwidth_gbs * 1e9,
            rates: Rates::new(card),
            ..Card::default()
        };
        Self {
            launch_latency: rig.launch_latency_us * 1e-6,
            exchange_latency: rig.exchange_latency_us * 1e-6,
            link_latency: rig.link_latency_us * 1e-6,
            link_bytes_per_second: rig.link_gbs * 1e9,
            cards: rig.cards.iter().map(card).collect(),
        }
    }

    /// When a card begins work in its own memory that is `ready`.
    pub fn start(&self, ready: f64, in_graph: bool) -> f64 {
        ready + self.launch_latency * if in_graph { DEVICE_SHARE_IN_GRAPH } else { DEVICE_SHARE_DIRECT }
    }

    /// The seconds of a kernel's arithmetic, less what the delay before any kernel covers.
    pub fn arithmetic(&self, device: usize, efforts: &Efforts) -> f64 {
        (self.cards[device].rates.seconds(efforts) - self.launch_latency * DEVICE_SHARE_IN_GRAPH).max(0.0)
    }

    fn work(&mut self, device: usize, start: f64, bytes: usize, arithmetic: f64) -> f64 {
        let card = &mut self.cards[device];
        card.work.reserve(start, arithmetic.max(bytes as f64 / card.bytes_per_second))
    }

    /// When a kernel ends. `waited` is for how long it waited on the timer, and `bytes` include the mail's.
    pub fn finish_kernel(
        &mut self,
        device: usize,
        start: f64,
        waited: f64,
        mail: Mail,
        bytes: usize,
        arithmetic: f64,
    ) -> f64 {
        let mut served = start;
        if mail.bytes > 0 {
            let latency = self.exchange_latency + if mail.shares_card { TIME_SLICE } else { 0.0 };
            served = start.max(mail.sent) + latency + mail.bytes as f64 / self.link_bytes_per_second;
        }
        self.work(device, served.max(start + waited), bytes.saturating_sub(mail.bytes), arithmetic)
    }

    /// When another operation ends that could start at `ready`.
    pub fn finish(&mut self, ready: f64, cost: Cost, in_graph: bool) -> f64 {
        let crossing = |bytes: usize| bytes as f64 / self.link_bytes_per_second;
        match cost {
            Cost::Nothing => ready,
            Cost::Memory { device, bytes } => self.work(device, self.start(ready, in_graph), bytes, 0.0),
            // The rig's latency is from card to card, which is two hops.
            Cost::Upload { device, bytes } => {
                self.cards[device].inbound.reserve(ready + self.link_latency / 2.0, crossing(bytes))
            }
            Cost::Download { device, bytes } => {
                self.cards[device].outbound.reserve(ready + self.link_latency / 2.0, crossing(bytes))
            }
            Cost::Peer { to, bytes } => {
                self.cards[to].inbound.reserve(ready + self.link_latency, crossing(bytes))
            }
        }
    }

    /// For how long a card has worked, its link has carried copies in either direction, and both at once.
    pub fn busy_seconds(&self, device: usize) -> [f64; 3] {
        let Card { work, inbound, outbound, .. } = &self.cards[device];
        let (card, link) = (time_taken(&[work]), time_taken(&[inbound, outbound]));
        [card, link, (card + link - time_taken(&[work, inbound, outbound])).max(0.0)]
    }

    /// Sets aside what ended by `time`, before which nothing will start any more.
    pub fn forget(&mut self, time: f64) {
        for card in &mut self.cards {
            for Resource { taken, past } in [&mut card.work, &mut card.inbound, &mut card.outbound] {
                past.extend(taken.drain(..taken.partition_point(|&(_, end)| end <= time)));
            }
        }
    }
}
