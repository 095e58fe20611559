//! A kernel from its start to its end. Most take one turn. One that polls takes many, between other work.

use std::sync::Arc;

use super::clock::Mail;
use super::launch::Launch;
use super::{Driver, Handle};
use crate::error::{Result, finding};
use crate::exec::{Execution, Global, Ledger, Viewer};
use crate::hash::mix;
use crate::memory::{Actor, Sender, VectorClock};

/// `%globaltimer` when the modelled clock starts. A card's counts from long ago, so it never fits 32 bits.
const TIMER_ORIGIN: u64 = 1 << 60;
/// A waiting kernel's time leaps by this part of what it has waited, and by at least so many seconds.
const LEAP_SHARE: f64 = 1.0 / 16.0;
const LEAST_LEAP: f64 = 1e-6;

pub struct Running {
    pub launch: Arc<Launch>,
    pub sender: Sender,
    pub actor: Actor,
    in_graph: bool,
    execution: Execution,
    ledger: Ledger,
    /// Whether it has had a turn.
    pub begun: bool,
    /// Once begun, it lets all other work go as far ahead as that can.
    pub lags: bool,
    /// [`Driver::changes`] at the time of its last turn, if that got nowhere.
    pub stuck_at: Option<u64>,
    /// The seconds by which its time has leapt.
    pub waited: f64,
    /// What `waited` was when the time itself last ended a wait.
    timed_out_after: Option<f64>,
    deliveries: u32,
}

impl Running {
    pub fn has_mail_to_deliver(&self) -> bool {
        !self.ledger.outbox.is_empty()
    }

    pub fn unstarted_blocks(&self) -> u64 {
        self.execution.unstarted_blocks(&self.launch.grid)
    }

    pub fn has_blocks_to_run(&self) -> bool {
        self.execution.resident_blocks() > 0 || self.unstarted_blocks() > 0
    }

    fn waited_after_leap(&self) -> f64 {
        self.waited + LEAST_LEAP.max(self.waited * LEAP_SHARE)
    }

    /// The next time on the modelled clock at which it does something of its own accord.
    pub fn next_time(&self) -> f64 {
        self.sender.start + if self.begun { self.waited_after_leap() } else { 0.0 }
    }

    /// What it read from kernels on other cards, or from those that ran beside it. `clock` is its own.
    fn mail(&self, clock: &VectorClock) -> Mail {
        let (mut mail, own) = (Mail::default(), &self.sender);
        for (sender, len) in self.ledger.received.values() {
            if sender.device != own.device || sender.tick > clock.get(sender.timeline) {
                mail.bytes += len;
                mail.sent = mail.sent.max(sender.start);
                mail.shares_card |= sender.device == own.device && sender.context != own.context;
            }
        }
        mail
    }
}

impl Driver {
    pub(super) fn start_kernel(
        &mut self,
        launch: &Arc<Launch>,
        context: Handle,
        in_graph: bool,
        actor: Actor,
        ready: f64,
    ) -> Result<Box<Running>> {
        self.modules
            .get(launch.module)
            .map_err(|_| finding!(LaunchFailed, "{actor} is of a module that was unloaded"))?;
        let device = self.contexts.get(context)?.device;
        let (faults, kernels) = (&mut self.rig.faults, self.stats.devices[device].kernels);
        let stalls =
            faults.stall_device.take_if(|late| *late == device && kernels >= faults.stall_after_kernels);
        let start = self.clock.start(ready, in_graph) + stalls.map_or(0.0, |_| faults.stall_seconds);
        let shuffle = if self.seed == 0 { 0 } else { self.random() };
        Ok(Box::new(Running {
            launch: launch.clone(),
            sender: Sender { device, context, timeline: actor.timeline, tick: actor.tick, start },
            actor,
            in_graph,
            execution: Execution::new(&launch.grid, shuffle),
            ledger: Ledger::default(),
            begun: false,
            lags: launch.program.signals && self.random_below(2) == 1,
            stuck_at: None,
            waited: 0.0,
            timed_out_after: None,
            deliveries: 0,
        }))
    }

    /// How many of a kernel's blocks fit on its card, beside those of its context's other kernels.
    fn room_for(&self, kernel: &Running) -> usize {
        let others = self.running().filter(|other| other.sender.context == kernel.sender.context);
        let taken: f64 = others
            .map(|other| other.execution.resident_blocks() as f64 / f64::from(other.launch.occupancy))
            .sum();
        let free = f64::from(self.rig.cards[kernel.sender.device].multiprocessors) - taken;
        // The shares are fractions, whose sum may be a hair too large.
        (free * f64::from(kernel.launch.occupancy) + 1e-6) as usize
    }

    /// Runs a kernel, which is out of its timeline, until each of its blocks has ended, polls or lacks room.
    pub(super) fn take_turn(&mut self, kernel: &mut Running) -> Result<()> {
        let (room, sender, faults) = (self.room_for(kernel), kernel.sender, &self.rig.faults);
        let Launch { name, image, program, grid, .. } = &*kernel.launch;
        let viewer = Viewer {
            kernel: sender,
            peers: &self.contexts.get(sender.context)?.peers,
            signals: program.signals,
            nanoseconds: TIMER_ORIGIN + ((sender.start + kernel.waited) * 1e9) as u64,
            drop_peer_stores: faults.drop_peer_writes || faults.drop_peer_stores,
            drop_mapped_writes: faults.drops_mapped_writes(self.stats.devices[sender.device].kernels),
        };
        kernel.ledger.progressed = !std::mem::replace(&mut kernel.begun, true);
        let (spare, quote) = (&mut self.spare_blocks, |at| image.module.quote(at));
        Global::new(&mut self.memory, viewer, &mut kernel.ledger)
            .and_then(|mut global| {
                kernel.execution.take_turn(program, grid, &mut global, room, spare, &quote)
            })
            .map_err(|error| error.within(format_args!("kernel {name} on device {}", sender.device)))?;
        self.changes += u64::from(kernel.ledger.progressed);
        kernel.stuck_at = (!kernel.ledger.progressed).then_some(self.changes);
        Ok(())
    }

    /// Lets time pass for a kernel that is stuck, and gives it a turn.
    pub(super) fn leap(&mut self, kernel: &mut Running) -> Result<()> {
        kernel.waited = kernel.waited_after_leap();
        self.take_turn(kernel)?;
        if kernel.ledger.progressed && kernel.ledger.read_time {
            kernel.timed_out_after = Some(kernel.waited);
        }
        Ok(())
    }

    /// Delivers half of a kernel's stores, or after the first time perhaps all that are left.
    pub(super) fn deliver(&mut self, kernel: &mut Running) -> Result<()> {
        let all = kernel.deliveries > 0 && self.random_below(2) == 1;
        // Pinned addresses differ from run to run, but not their offsets in a page.
        let salt = self.random();
        let chosen = |address: u64| all || mix(salt ^ (address % 4096)) % 2 == 1;
        kernel.deliveries += 1;
        self.changes += 1;
        kernel.ledger.outbox.deliver(&mut self.memory, kernel.sender, chosen)
    }

    /// Counts a kernel whose last turn had `outcome`, checks it for races, and returns when it ends.
    pub(super) fn end_kernel(
        &mut self,
        kernel: &mut Running,
        clock: &VectorClock,
        outcome: Result<()>,
    ) -> Result<f64> {
        let (footprints, mail) = (kernel.ledger.take_footprints(), kernel.mail(clock));
        let Running { launch, sender, actor, in_graph, ledger, timed_out_after, .. } = &*kernel;
        let bytes: usize = footprints.iter().map(|(_, footprint)| footprint.bytes()).sum();
        // The instructions of a kernel that waits are mostly polls, whose number depends on the seed.
        let waits = mail.bytes > 0 || ledger.polled;
        let arithmetic = if waits { 0.0 } else { self.clock.arithmetic(sender.device, &ledger.efforts) };
        let stats = &mut self.stats.devices[sender.device];
        stats.count_kernel(&launch.name, *in_graph, ledger, bytes as u64, arithmetic);
        stats.global_bytes_read += ledger.bytes_read;
        stats.mailbox_bytes_sent += ledger.outbox.bytes_sent;
        stats.mailbox_bytes_received += mail.bytes as u64;
        stats.exchanges += u64::from(mail.bytes > 0);
        stats.timeouts += u64::from(timed_out_after.is_some());
        // A race comes first: a fault such as an uninitialised read is then only its symptom.
        for (base, footprint) in footprints {
            self.memory.record(base, actor, clock, footprint)?;
        }
        outcome?;
        let waited = timed_out_after.unwrap_or(0.0);
        Ok(self.clock.finish_kernel(sender.device, sender.start, waited, mail, bytes, arithmetic))
    }
}
