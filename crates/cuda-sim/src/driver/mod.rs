//! The driver's state and rules: contexts, memory, streams, events, modules and graphs.
//!
//! Work is queued, and runs only when the host waits for something or a queue is full. Handles are numbers
//! that are never used twice, so a stale one is always noticed.

mod allocate;
mod arithmetic;
mod clock;
mod context;
mod copy;
mod graph;
mod launch;
mod module;
mod queue;
mod running;
mod schedule;
mod stats;
mod stream;
pub mod threads;

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

pub use copy::{Area, Destination, Ownership, Source};
pub use graph::CaptureMode;
pub use launch::{DEFAULT_SHARED_LIMIT, MAX_BLOCK, MAX_GRID, MAX_THREADS};

use crate::error::{Code, Error, Result, finding};
use crate::exec::Block;
use crate::memory::{Memory, VectorClock};
use crate::rig::{Card, Rig};

pub type Handle = u64;

/// Live objects of one kind.
pub struct Table<T> {
    kind: &'static str,
    items: BTreeMap<Handle, T>,
}

impl<T> Table<T> {
    fn new(kind: &'static str) -> Self {
        Self { kind, items: BTreeMap::new() }
    }

    fn stale(kind: &str, handle: Handle) -> Error {
        finding!(InvalidHandle, "{handle} is not a live {kind}")
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.items.get(&handle).ok_or_else(|| Self::stale(self.kind, handle))
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.items.get_mut(&handle).ok_or_else(|| Self::stale(self.kind, handle))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.items.remove(&handle).ok_or_else(|| Self::stale(self.kind, handle))
    }
}

#[derive(Default)]
struct Device {
    used_bytes: u64,
    requested_bytes: u64,
    /// The primary context and how often it is retained.
    primary: Option<(Handle, u32)>,
}

pub struct Driver {
    pub rig: Rig,
    seed: u64,
    random: u64,
    last_handle: Handle,
    devices: Vec<Device>,
    pub memory: Memory,
    allocation_attempts: u64,
    pub contexts: Table<context::Context>,
    pub streams: Table<stream::Stream>,
    events: Table<stream::Event>,
    modules: Table<module::Loaded>,
    pub functions: Table<module::Function>,
    captures: Table<graph::Capture>,
    pub graphs: Table<Arc<graph::Graph>>,
    executables: Table<graph::Executable>,
    images: Vec<Arc<module::Image>>,
    timelines: Vec<queue::Timeline>,
    /// What the host has waited for, and so what all later work is ordered after.
    host_knows: VectorClock,
    /// The bytes of pageable memory held for copies that have not run.
    staged_bytes: usize,
    host_functions_run: u64,
    clock: clock::Clock,
    threads: threads::Threads,
    /// Counts whatever could end a kernel's wait.
    changes: u64,
    spare_blocks: Vec<Block>,
    stats: stats::Stats,
}

/// Prints a finding. One write, so that lines from several processes do not mix.
pub fn print_finding(finding: &str) {
    // There is nowhere else to report that stderr is closed.
    let _ = std::io::stderr().write_all(format!("cuda-sim: error: {finding}\n").as_bytes());
}

impl Driver {
    fn from_environment() -> Result<Self, String> {
        let rig = Rig::from_environment()?;
        let seed =
            std::env::var_os("CUDA_SIM_SEED").filter(|seed| !seed.is_empty()).map_or(Ok(0), |seed| {
                seed.to_string_lossy()
                    .parse()
                    .map_err(|_| format!("CUDA_SIM_SEED is {seed:?}, not a whole number"))
            })?;
        Ok(Self::new(rig, seed))
    }

    fn new(rig: Rig, seed: u64) -> Self {
        Self {
            seed,
            random: seed,
            // 0, 1 and 2 name default streams.
            last_handle: 9,
            devices: rig.cards.iter().map(|_| Device::default()).collect(),
            memory: Memory::default(),
            allocation_attempts: 0,
            contexts: Table::new("context"),
            streams: Table::new("stream"),
            events: Table::new("event"),
            modules: Table::new("module"),
            functions: Table::new("function"),
            captures: Table::new("capture"),
            graphs: Table::new("graph"),
            executables: Table::new("executable graph"),
            images: Vec::new(),
            timelines: Vec::new(),
            host_knows: VectorClock::default(),
            staged_bytes: 0,
            host_functions_run: 0,
            clock: clock::Clock::new(&rig),
            threads: threads::Threads::default(),
            changes: 0,
            spare_blocks: Vec::new(),
            stats: stats::Stats::new(&rig),
            rig,
        }
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    /// A seeded number, by SplitMix64.
    fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        crate::hash::mix(self.random)
    }

    fn random_below(&mut self, bound: usize) -> usize {
        self.random() as usize % bound
    }

    pub fn device(&self, ordinal: i32) -> Result<usize> {
        usize::try_from(ordinal)
            .ok()
            .filter(|&device| device < self.devices.len())
            .ok_or(Code::InvalidDevice.into())
    }

    pub fn card(&self, ordinal: i32) -> Result<&Card> {
        Ok(&self.rig.cards[self.device(ordinal)?])
    }

    fn is_lost(&self, device: usize) -> bool {
        let faults = &self.rig.faults;
        faults.lose_device == Some(device) && self.stats.devices[device].kernels >= faults.lose_after_kernels
    }

    /// Prints and counts an error's finding, if it has one.
    pub fn report(&mut self, error: Error) -> Code {
        if let Some(finding) = &error.finding {
            print_finding(finding);
            self.stats.errors += 1;
        }
        error.code
    }

    /// Runs what is still queued, so that its faults are found too, and writes the counters.
    pub fn finish(&mut self) {
        self.threads.dismiss_others();
        while self.advance_or_wait() {}
        self.write_stats();
    }
}
