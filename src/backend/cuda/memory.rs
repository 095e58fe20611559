//! Memory on a card, and page-locked host memory that a card copies without blocking the host.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::Context;
use super::driver::hold_cards;
use super::stream::CudaStream;
use super::sys;
use crate::Result;
use crate::backend::Stream;
use crate::buffer::{Memory, Space, Span};

/// The size of a [`Detour`]. A copy of this much takes about as long as issuing it.
const DETOUR_BYTES: usize = 2 << 20;

/// A card's memory through which bytes pass when they move by less than its size. It is allocated at the first need.
pub(super) type Detour = Arc<Mutex<Option<DeviceMemory>>>;

pub(super) struct DeviceMemory {
    stream: CudaStream,
    detour: Detour,
    address: u64,
    len: usize,
}

impl DeviceMemory {
    /// Its reads and writes go through `stream`.
    pub fn new(stream: &CudaStream, detour: Detour, len: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it writes one address.
        stream.context().allocate(len, || unsafe { sys::cuMemAlloc_v2(&mut address, len) })?;
        Ok(Self { stream: stream.clone(), detour, address, len })
    }

    /// Waits even after a failure, since the driver may still be using the host's bytes.
    fn finish(&self, queued: Result<()>) -> Result<()> {
        queued.and(self.stream.synchronize())
    }
}

impl Memory for DeviceMemory {
    fn span(&self) -> Span {
        Span::new(self.stream.context().space(), self.address, self.len)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let from = Span::new(Space::Host, bytes.as_ptr() as u64, bytes.len());
        self.finish(self.stream.copy(self.span().part(offset, bytes.len())?, from))
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let to = Span::new(Space::Host, bytes.as_mut_ptr() as u64, bytes.len());
        self.finish(self.stream.copy(to, self.span().part(offset, bytes.len())?))
    }

    fn zero(&mut self, offset: usize, len: usize) -> Result<()> {
        self.finish(self.stream.zero(self.span().part(offset, len)?))
    }

    /// The driver's copies can't overlap, so bytes go in pieces, starting at the end that they move towards.
    fn copy_within(&mut self, from: Range<usize>, to: usize) -> Result<()> {
        let (len, distance) = (from.len(), from.start.abs_diff(to));
        let (source, target) = (self.span().part(from.start, len)?, self.span().part(to, len)?);
        if len == 0 || distance == 0 {
            return Ok(());
        }
        let (mut detour, mut through) = (self.detour.lock(), None);
        // A detour takes two copies, so it saves nothing on two pieces.
        if distance < DETOUR_BYTES.min(len.div_ceil(2)) {
            if detour.is_none() {
                *detour = Some(Self::new(&self.stream, Detour::default(), DETOUR_BYTES)?);
            }
            through = detour.as_ref().map(Memory::span);
        }
        let piece_bytes = through.map_or(distance, Span::len);
        self.finish((0..len).step_by(piece_bytes).try_for_each(|done| {
            let bytes = piece_bytes.min(len - done);
            let start = if to < from.start { done } else { len - done - bytes };
            let mut piece = source.part(start, bytes)?;
            if let Some(through) = through {
                let stop = through.part(0, bytes)?;
                self.stream.copy(stop, std::mem::replace(&mut piece, stop))?;
            }
            self.stream.copy(target.part(start, bytes)?, piece)
        }))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let _held = hold_cards();
        // SAFETY: the address came from `cuMemAlloc`, and its owner has waited for all work on it.
        self.stream.context().status_of(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

pub(super) struct PinnedMemory {
    context: Arc<Context>,
    address: u64,
    len: usize,
}

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut pointer = null_mut();
        // SAFETY: it writes one pointer.
        context.allocate(len, || unsafe { sys::cuMemAllocHost_v2(&mut pointer, len) })?;
        let mut memory = Self { context: context.clone(), address: pointer as u64, len };
        memory.zero(0, len)?;
        Ok(memory)
    }
}

impl Memory for PinnedMemory {
    fn span(&self) -> Span {
        Span::new(Space::Host, self.address, self.len)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let _held = hold_cards();
        // SAFETY: the pointer came from `cuMemAllocHost`, and its owner has waited for all copies.
        self.context.status_of(|| unsafe { sys::cuMemFreeHost(self.address as *mut _) });
    }
}
