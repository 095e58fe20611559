//! The contract between the executor and a device, and the backends that keep it.

pub(crate) mod cpu;
pub(crate) mod cuda;
mod host;
pub(crate) mod reference;

use std::{any::Any, sync::Arc};

pub(crate) use host::{HostDevice, HostEngine};

use crate::buffer::{Memory, Span};
use crate::sched::{Operand, Target, Task};
use crate::{DType, Error, Result};

/// What a device is.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// How device lists name it: `cuda:0`, `cpu` or `ref`.
    pub id: String,
    /// The product's name.
    pub name: String,
    /// Its total memory, or 0 if that is unknown.
    pub memory_bytes: u64,
    /// A CUDA card's compute capability.
    pub compute_capability: Option<(u32, u32)>,
    /// A CUDA card's multiprocessors.
    pub multiprocessors: Option<u32>,
    /// A CUDA card's UUID, as `nvidia-smi -L` prints it.
    pub uuid: Option<String>,
    /// A CUDA card's PCI bus id.
    pub bus_id: Option<String>,
}

impl DeviceInfo {
    /// Whether an item of a device list means this device: `cuda:1`, llama.cpp's `CUDA1`, a UUID or a bus id.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        let is = |known: &str| known.eq_ignore_ascii_case(name);
        // `nvidia-smi` prints a bus id's domain with eight digits, the driver with four, and `lspci` not at all.
        let bus = |id: &str| id.trim_start_matches(['0', ':']).to_ascii_lowercase();
        is(&self.id)
            || is(&self.id.replace(':', ""))
            || self.uuid.as_deref().is_some_and(is)
            || self.bus_id.as_deref().is_some_and(|id| bus(id) == bus(name))
    }
}

/// An open device.
pub(crate) trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    fn target(&self) -> Arc<dyn Target>;

    /// The bytes that can still be allocated, if that is known.
    fn free_bytes(&self) -> Result<Option<u64>>;

    /// Device memory, uninitialised. `bytes` is above zero.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Host memory that this device's streams can copy to and from without blocking.
    fn allocate_staging(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    fn stream(&self) -> Result<Box<dyn Stream>>;

    /// Whether its kernels may address the memory of another device that was opened with it.
    fn reaches(&self, _other: &DeviceInfo) -> bool {
        false
    }

    /// Rewrites whole rows from ggml's layout to the one that [`Target::packed_row_bytes`] sizes.
    /// A device that packs nothing keeps the default.
    fn pack_rows(&self, _dtype: DType, _row_len: usize, plain: &[u8], packed: &mut [u8]) {
        packed.copy_from_slice(plain);
    }

    /// The exact inverse of [`pack_rows`](Self::pack_rows).
    fn unpack_rows(&self, _dtype: DType, _row_len: usize, packed: &[u8], plain: &mut [u8]) {
        plain.copy_from_slice(packed);
    }
}

/// An ordered queue of work on one device. Calls may return before the work is done.
///
/// The executor keeps every span alive, and free of conflicting use, until it has synchronised.
/// Streams, programs and events may be dropped in any order.
pub(crate) trait Stream: Send {
    /// Does all the choosing, loading and allocating that `tasks` need, so that launching does none.
    ///
    /// `workspace` has the most bytes that [`Target::workspace`] asked for any of them. Its
    /// [counters](Target::counter_bytes) start as zeros, and only tasks write them. With `capture`, a
    /// launch is one replay call.
    fn prepare(
        &self,
        tasks: &[&Task],
        buffers: &Buffers,
        workspace: Span,
        capture: bool,
    ) -> Result<Box<dyn Program>>;

    /// Queues a copy between spans of one length. One of them is this device's; the other may be the
    /// host's, or that of another device of the same backend.
    fn copy(&self, to: Span, from: Span) -> Result<()>;

    /// A new event that records on this stream.
    fn event(&self) -> Result<Box<dyn Event>>;

    /// As [`event`](Self::event), for one that notes when it is reached. Only cards have them.
    fn timer(&self) -> Result<Box<dyn Event>> {
        Err(Error::Unsupported("this device has no timers".into()))
    }

    /// Makes later work wait for an event's latest record. The event is of the same backend, or this
    /// is a host stream.
    fn wait(&self, event: &dyn Event) -> Result<()>;

    /// Blocks until all queued work is done, and reports any fault in it.
    fn synchronize(&self) -> Result<()>;

    /// Reports any fault in work that is known to be done, without blocking.
    fn check_done(&self) -> Result<()> {
        Ok(())
    }

    /// After a failure: whether the device itself is gone. One that only waited for a lost one fails alike.
    fn is_lost(&self) -> bool {
        false
    }
}

/// Prepared tasks.
pub(crate) trait Program: Send {
    /// Queues them on the stream that prepared them.
    fn launch(&mut self) -> Result<()>;
}

/// A point in a stream that others can wait for.
pub(crate) trait Event: Any + Send {
    /// Marks the work that its stream has been given so far.
    fn record(&self) -> Result<()>;

    /// Blocks until the marked work is done.
    fn synchronize(&self) -> Result<()>;

    /// The time between two [timers](Stream::timer) of one stream, both of which have been reached.
    fn seconds_since(&self, _earlier: &dyn Event) -> Result<f64> {
        Err(Error::Unsupported("this event is not a timer".into()))
    }
}

/// Where each of a schedule's buffers is.
pub(crate) struct Buffers(pub Vec<Span>);

impl Buffers {
    /// The bytes of an operand, checked against its buffer's bounds.
    pub fn span(&self, operand: &Operand) -> Result<Span> {
        let buffer = self.0.get(operand.buffer.0);
        buffer
            .ok_or_else(|| Error::Schedule("an unknown buffer".into()))?
            .part(operand.offset, operand.extent)
    }
}
