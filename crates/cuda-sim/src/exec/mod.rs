//! Runs a kernel, block after block. A block that polls is set aside, and goes on in the kernel's next turn.

mod barrier;
mod block;
mod bypass;
mod effort;
mod flow;
mod global;
mod inline;
mod poll;
mod program;
mod shared;
mod warp;

pub use block::Block;
pub use effort::{Effort, Efforts, Products};
pub use global::{Global, Ledger, Manner, Scope, Viewer};
use global::{Handover, Threads};
pub use inline::Inline;
pub use program::*;
pub use shared::{Shared, Strength};
pub use warp::*;

use crate::error::{Error, Result, finding};

/// The shape and arguments of one launch.
pub struct Grid {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub dynamic_shared: usize,
    pub parameters: Vec<u8>,
    /// The address of each of the module's variables.
    pub variables: std::sync::Arc<[u64]>,
}

impl Grid {
    pub fn block_threads(&self) -> usize {
        self.threads.iter().product::<u32>() as usize
    }

    fn block_count(&self) -> u64 {
        self.blocks.iter().map(|&size| u64::from(size)).product()
    }
}

/// Everything outside a warp that its instructions can reach.
pub struct Machine<'block, 'turn> {
    pub global: &'block mut Global<'turn>,
    pub shared: &'block mut Shared,
    handover: &'block mut Handover,
    pub parameters: &'block [u8],
    /// Those that the block has run.
    instructions: u64,
    effort: &'block mut Effort,
}

impl Machine<'_, '_> {
    pub fn read_global(&mut self, address: u64, len: usize, manner: Manner) -> Result<&[u8]> {
        self.global.read(address, len, manner, self.handover)
    }

    pub fn write_global(&mut self, thread: usize, address: u64, bytes: &[u8], manner: Manner) -> Result<()> {
        if self.global.viewer.signals {
            self.global.write_beside_others(thread, address, bytes, manner, self.handover, &self.shared.order)
        } else {
            self.global.write(address, bytes)
        }
    }

    /// The extent of a whole warp's weak write, which is noted. With `None`, the lanes must go one by one.
    #[inline(always)]
    pub fn write_global_spread(&mut self, warp: usize, spread: &Spread) -> Option<&mut [u8]> {
        if self.global.viewer.signals {
            self.global.write_spread_beside_others(warp, spread, self.handover, &self.shared.order)
        } else {
            self.global.write_spread(spread)
        }
    }

    /// Notes what a volatile load or an atomic gave a lane.
    pub fn note_poll(&mut self, warp: &mut Warp, lane: usize, address: u64, value: u128) {
        self.global.ledger.progressed |= warp.watch.note_read(lane, address, value);
    }

    /// `%globaltimer`
    pub fn read_time(&mut self, warp: &mut Warp) -> u64 {
        warp.watch.note_time();
        self.global.ledger.read_time = true;
        self.global.viewer.nanoseconds
    }

    /// A fence in the executing lanes.
    pub fn fence(&mut self, warp: &Warp, scope: Scope) {
        if scope != Scope::Block {
            self.handover.fence(Threads { warp: warp.index, mask: warp.mask() }, &self.shared.order);
        }
        if scope == Scope::System {
            self.global.deliver(0..u64::MAX);
        }
    }
}

/// A finding in one lane of the running warp.
pub struct Fault {
    lane: usize,
    error: Error,
}

pub type Outcome<T = ()> = Result<T, Box<Fault>>;

impl Error {
    #[cold]
    pub fn in_lane(self, lane: usize) -> Box<Fault> {
        Box::new(Fault { lane, error: self })
    }
}

/// Checks an access to one of the small state spaces, whose addresses have 32 bits, and returns its bytes.
#[inline(always)]
pub fn within(address: u64, len: usize, size: usize, space: &str) -> Result<std::ops::Range<usize>> {
    let start = address as usize;
    if start + len > size {
        return Err(finding!(
            IllegalAddress,
            "out of bounds: {len} bytes at offset {} of {size} bytes of {space}",
            start as i32
        ));
    }
    if start & (len - 1) != 0 {
        return Err(finding!(
            MisalignedAddress,
            "misaligned access: {len} bytes at offset {start} of {space}"
        ));
    }
    Ok(start..start + len)
}

/// How far a launch has got.
pub struct Execution {
    /// Blocks start in order from this one, wrapping round.
    first: u64,
    backwards: bool,
    started: u64,
    /// The blocks that poll, and so keep their place on the card.
    resident: Vec<Block>,
}

impl Execution {
    /// `shuffle` picks the order of the blocks. With 0 it is that of their numbers.
    pub fn new(grid: &Grid, shuffle: u64) -> Self {
        let (first, backwards) = (shuffle / 2 % grid.block_count(), shuffle % 2 == 1);
        Self { first, backwards, started: 0, resident: Vec::new() }
    }

    pub fn resident_blocks(&self) -> usize {
        self.resident.len()
    }

    pub fn unstarted_blocks(&self, grid: &Grid) -> u64 {
        grid.block_count() - self.started
    }

    /// Runs the resident blocks as far as they go, and then new ones while fewer than `room` are resident.
    /// Their storage comes from `spare` and goes back there. `quote` gives the instruction at a text offset.
    pub fn take_turn(
        &mut self,
        program: &Program,
        grid: &Grid,
        global: &mut Global,
        room: usize,
        spare: &mut Vec<Block>,
        quote: &dyn Fn(usize) -> String,
    ) -> Result<()> {
        for mut block in std::mem::take(&mut self.resident) {
            let ended = block.run(program, grid, global, quote)?;
            if ended { &mut *spare } else { &mut self.resident }.push(block);
        }
        let count = grid.block_count();
        while self.started < count && self.resident.len() < room {
            let mut block = spare.pop().unwrap_or_default();
            block.prepare(program, grid);
            let mut ended = true;
            while ended && self.started < count {
                let index = (self.first + self.started) % count;
                block.start(program, grid, if self.backwards { count - 1 - index } else { index });
                self.started += 1;
                ended = block.run(program, grid, global, quote)?;
            }
            if ended { &mut *spare } else { &mut self.resident }.push(block);
        }
        Ok(())
    }
}
