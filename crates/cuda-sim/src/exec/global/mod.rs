//! A kernel's view of global memory: checks each access, and gathers what the kernel touched.

mod handover;
mod signals;

use std::ops::Range;

pub use handover::{Handover, Threads};

use super::{Spread, Strength};
use crate::error::{Result, finding};
use crate::hash::NumberMap;
use crate::memory::{Allocation, Footprint, Label, Memory, Outbox, Sender};

/// Up to this extent, looking at all of a spread's shadow is quicker than looking at each of its runs.
const NEAR: usize = 16 << 10;

/// What an access says about how it sees others, and how they see it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Plain,
    /// `ld.global.nc`
    ReadOnly,
    /// `ld.cg` and `ld.cv`, which go past the multiprocessor's own cache.
    Uncached,
    /// Also relaxed, acquiring and releasing loads and stores.
    Volatile,
    Atomic,
}

impl Manner {
    pub fn strength(self) -> Strength {
        if matches!(self, Self::Volatile | Self::Atomic) { Strength::Strong } else { Strength::Weak }
    }
}

/// For whom a fence orders accesses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Block,
    Card,
    System,
}

/// Whose kernel is running.
pub struct Viewer<'a> {
    pub kernel: Sender,
    /// The contexts whose memory it has been given access to.
    pub peers: &'a [u64],
    /// See [`super::Program::signals`].
    pub signals: bool,
    /// The time, which stands still during a turn.
    pub nanoseconds: u64,
    pub drop_peer_stores: bool,
    pub drop_mapped_writes: bool,
}

impl Viewer<'_> {
    /// Whether stores to an allocation cross the link.
    fn is_remote(&self, label: &Label) -> bool {
        label.on_host() || label.context != self.kernel.context
    }

    #[inline(always)]
    fn loses_stores_to(&self, label: &Label) -> bool {
        if label.on_host() { self.drop_mapped_writes } else { self.drop_peer_stores && self.is_remote(label) }
    }
}

/// What a kernel has done, over all of its turns.
#[derive(Default)]
pub struct Ledger {
    pub instructions: u64,
    pub efforts: super::Efforts,
    /// Whether a warp has had to wait for memory to change or time to pass.
    pub polled: bool,
    /// The bytes that threads asked for, however often the same ones.
    pub bytes_read: u64,
    pub outbox: Outbox,
    /// By address: who had stored what a volatile load last read there, and how many bytes it read.
    pub received: NumberMap<u64, (Sender, usize)>,
    /// Set when a block ends, or the kernel sees or changes something that could end a wait.
    pub progressed: bool,
    pub read_time: bool,
    /// Whether there has been an atomic or volatile write, by which blocks may take turns at the same bytes.
    blocks_may_signal: bool,
    /// Between turns, while other kernels use the allocations: each one's [`Allocation::marks`].
    parked: Vec<(Label, [Vec<Range<usize>>; 6])>,
}

impl Ledger {
    /// Takes out the address of each allocation, with what was touched in it.
    pub fn take_footprints(&mut self) -> Vec<(u64, Footprint)> {
        let footprints =
            self.parked.drain(..).map(|(label, [reads, writes, strong_reads, strong_writes, ..])| {
                (label.base, Footprint { reads, writes, strong_reads, strong_writes })
            });
        footprints.collect()
    }
}

/// Memory for the length of one turn. Dropping it hands the allocations back.
pub struct Global<'a> {
    memory: &'a mut Memory,
    pub(super) viewer: Viewer<'a>,
    pub(super) ledger: &'a mut Ledger,
    /// The allocations used so far, borrowed from `memory`. They are few, so a search is quick.
    #[expect(clippy::vec_box, reason = "they move in and out of `Memory`, which keeps them boxed")]
    open: Vec<Box<Allocation>>,
    /// What the running block has written, by index in `open`, in a kernel that doesn't signal.
    block_writes: Vec<(usize, Range<usize>)>,
}

impl Drop for Global<'_> {
    fn drop(&mut self) {
        self.park();
    }
}

impl<'a> Global<'a> {
    /// Takes up where the ledger's last turn left off. Allocations keep their index in `open`.
    pub fn new(memory: &'a mut Memory, viewer: Viewer<'a>, ledger: &'a mut Ledger) -> Result<Self> {
        let mut global = Self { memory, viewer, ledger, open: Vec::new(), block_writes: Vec::new() };
        for (label, parked) in std::mem::take(&mut global.ledger.parked) {
            if global.memory.label(label.base).is_none_or(|live| live.number != label.number) {
                return Err(finding!(IllegalAddress, "use after free: {label} was freed while it ran"));
            }
            let mut allocation = global.memory.borrow(label.base);
            for (marks, ranges) in allocation.marks().into_iter().zip(parked) {
                ranges.into_iter().for_each(|range| marks.mark(range));
            }
            global.open.push(allocation);
        }
        Ok(global)
    }

    fn park(&mut self) {
        for mut allocation in self.open.drain(..) {
            self.ledger.parked.push((allocation.label, allocation.marks().map(|marks| marks.drain())));
            self.memory.restore(allocation);
        }
    }

    pub(super) fn end_block(&mut self, handover: &mut Handover) {
        for (index, range) in self.block_writes.drain(..) {
            self.open[index].written_earlier.mark(range);
        }
        handover.end_block(&mut self.open);
        self.ledger.progressed = true;
    }

    /// An allocation that is already in use and holds all of these bytes, with their offset.
    #[inline(always)]
    fn find(&self, address: u64, len: usize) -> Option<(usize, usize)> {
        let mut open = self.open.iter().enumerate();
        open.find_map(|(index, allocation)| Some((index, allocation.label.offset_of(address, len)?)))
    }

    #[inline(always)]
    fn locate(&mut self, address: u64, len: usize) -> Result<(usize, usize)> {
        let (index, offset) = match self.find(address, len) {
            Some(found) => found,
            None => self.open_allocation(address, len)?,
        };
        if address & (len as u64 - 1) != 0 {
            let label = self.open[index].label;
            return Err(finding!(
                MisalignedAddress,
                "misaligned access: {len} bytes at offset {offset} of {label}"
            ));
        }
        Ok((index, offset))
    }

    #[cold]
    fn open_allocation(&mut self, address: u64, len: usize) -> Result<(usize, usize)> {
        let Ok((&mut Allocation { label, .. }, offset)) = self.memory.locate(address, len) else {
            // The explanation may lie with an allocation that is open, and the kernel ends here anyway.
            self.park();
            return Err(self.memory.stray(address, len));
        };
        let Viewer { kernel: Sender { context, .. }, peers, .. } = self.viewer;
        if !label.on_host() && label.context != context && !peers.contains(&label.context) {
            return Err(finding!(IllegalAddress, "context {context} has no peer access to {label}"));
        }
        self.open.push(self.memory.borrow(label.base));
        Ok((self.open.len() - 1, offset))
    }

    /// Reads an aligned power of two of bytes.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        address: u64,
        len: usize,
        manner: Manner,
        handover: &mut Handover,
    ) -> Result<&[u8]> {
        let (index, offset) = self.locate(address, len)?;
        let (allocation, range) = (&mut *self.open[index], offset..offset + len);
        allocation.check_initialised(range.clone())?;
        if manner == Manner::ReadOnly && allocation.kernel_wrote(range.clone()) {
            let label = allocation.label;
            return Err(finding!(
                IllegalAddress,
                "non-coherent load of what this kernel wrote at offset {offset} of {label}"
            ));
        }
        if self.viewer.signals {
            self.read_beside_others(index, range.clone(), manner, handover)?;
        } else {
            allocation.read.mark(range.clone());
        }
        self.ledger.bytes_read += len as u64;
        Ok(&self.open[index].bytes()[range])
    }

    /// A write by a kernel that doesn't signal.
    #[inline(always)]
    pub(super) fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        let (index, offset) = self.locate(address, bytes.len())?;
        let range = offset..offset + bytes.len();
        self.note_write(index, range.clone());
        let allocation = &mut *self.open[index];
        if !self.viewer.loses_stores_to(&allocation.label) {
            check_other_blocks(allocation, offset, bytes)?;
            allocation.bytes()[range].copy_from_slice(bytes);
        }
        Ok(())
    }

    #[inline(always)]
    fn note_write(&mut self, index: usize, range: Range<usize>) {
        let allocation = &mut *self.open[index];
        // Bytes that the kernel has written before have been noted before.
        if allocation.written.bits.find(range.clone(), false).is_some() {
            allocation.set_initialised(range.clone(), true);
            allocation.written.mark(range.clone());
            self.block_writes.push((index, range));
        }
    }

    /// Checks and notes a whole warp's weak read, and returns its extent. With `None`, the lanes must go one by one.
    #[inline(always)]
    pub fn read_spread(&mut self, spread: &Spread, read_only: bool) -> Option<&[u8]> {
        let (index, offset) = self.find(spread.start, spread.extent)?;
        let (allocation, extent) = (&mut *self.open[index], offset..offset + spread.extent);
        if self.viewer.signals
            && allocation.kernel_wrote(extent.clone())
            && spread.runs(offset).any(|run| allocation.kernel_wrote(run))
        {
            return None;
        }
        let watch_writes = read_only && allocation.written.may_have(extent.clone());
        let regular = !watch_writes && spread.extent <= NEAR;
        if regular && allocation.read.bits.find(extent.clone(), false).is_none() {
            // Bytes that the kernel has read before have been checked before.
        } else if regular && allocation.first_hole(extent.clone()).is_none() {
            allocation.read.list_pages(extent.clone());
            for run in spread.runs(offset) {
                allocation.read.bits.fill(run, true);
            }
        } else {
            for run in spread.runs(offset) {
                let rewritten = watch_writes && allocation.written.bits.find(run.clone(), true).is_some();
                if rewritten || allocation.first_hole(run.clone()).is_some() {
                    return None;
                }
                allocation.read.mark(run);
            }
        }
        self.ledger.bytes_read += u64::from(spread.mask.count_ones()) * spread.len as u64;
        Some(&allocation.bytes()[extent])
    }

    /// As `read_spread`, for a write by a kernel that doesn't signal.
    #[inline(always)]
    pub(super) fn write_spread(&mut self, spread: &Spread) -> Option<&mut [u8]> {
        let (index, offset) = self.find(spread.start, spread.extent)?;
        if self.viewer.loses_stores_to(&self.open[index].label) {
            return None;
        }
        for run in spread.runs(offset) {
            if self.open[index].written_earlier.bits.find(run.clone(), true).is_some() {
                return None;
            }
            self.note_write(index, run);
        }
        Some(&mut self.open[index].bytes()[offset..][..spread.extent])
    }
}

/// Refuses a write that changes what another block wrote, since blocks run in no order.
#[inline(always)]
fn check_other_blocks(allocation: &mut Allocation, offset: usize, bytes: &[u8]) -> Result<()> {
    let mut rest = offset..offset + bytes.len();
    while let Some(at) = allocation.written_earlier.bits.find(rest.clone(), true) {
        if allocation.bytes()[at] != bytes[at - offset] {
            let label = allocation.label;
            return Err(finding!(
                LaunchFailed,
                "race between blocks: another block wrote a different value at offset {at} of {label}"
            ));
        }
        rest.start = at + 1;
    }
    Ok(())
}
