//! Measures devices and links, by timing copies, runs of tiny kernels and matmuls.
//!
//! Cards are timed by their own events. Each figure is the difference between a large and a small piece of
//! work, so the cost of starting and stopping the timer drops out.

use std::time::Instant;

use rayon::prelude::*;

use super::rig::ASSUMED_CPU;
use super::{Arithmetic, ExchangeTimes, Link, Measurements, Speeds};
use crate::backend::{Buffers, Device, Stream};
use crate::buffer::{ALIGNMENT, Memory, Span};
use crate::graph::Op;
use crate::sched::{BufferId, Effort, Kernel, Operand, Task};
use crate::{Context, DType, DeviceId, Error, Exchange, Result};

/// The bytes that a bandwidth test touches: well beyond the largest caches.
const BANDWIDTH_BYTES: usize = 256 << 20;
const LINK_BYTES: usize = 16 << 20;
const SMALL_BYTES: usize = 256;
/// With less free memory than this, a card's figures would mean nothing.
const LEAST_BYTES: usize = 1 << 20;
/// How many small pieces of work are timed together.
const RUN: usize = 64;
/// An idle card takes a moment to raise its clocks, so timings repeat until two in a row agree this well.
const AGREEMENT: f64 = 0.01;
const MOST_ATTEMPTS: usize = 12;
/// The matmuls that are timed have weights of these types. The first is bound by int8 products, the second by its
/// instructions, and the third by f16 products.
const MATMUL_TYPES: [DType; 3] = [DType::Q4_K, DType::Q8_0, DType::F16];
const MATMUL_LEN: usize = 4096;
/// So many tokens meet so many rows for each multiprocessor, which gives each all the tiles that it can work on
/// at once.
const MATMUL_TOKENS: usize = 256;
const MATMUL_ROWS: usize = 128;

impl Measurements {
    /// Measures the listed devices of `context`, the links and exchanges between its cards, and their links to
    /// the host.
    ///
    /// It takes a fraction of a second and up to 256 MiB on each device, and gives low figures if they are busy.
    pub fn probe(context: &Context) -> Result<Self> {
        let mut measured = Self::default();
        let mut cards = Vec::new();
        for id in context.devices() {
            let device = &**context.device(id)?;
            if measured.speeds(device.info()).is_some() {
                continue;
            }
            if device.target().is_host() {
                measured
                    .set_speeds(device.info(), Speeds { bandwidth_gbs: host_bandwidth()?, ..ASSUMED_CPU });
            } else {
                let card = Card::new(id, device)?;
                measured.set_speeds(device.info(), card.speeds()?);
                cards.push(card);
            }
        }

        let host = context.info(context.host())?;
        for (index, card) in cards.iter().enumerate() {
            let (own, info) = (card.memory.span(), card.device.info());
            let mut staging = card.device.allocate_staging(LINK_BYTES)?;
            staging.zero(0, LINK_BYTES)?;
            measured.set_link(host, info, card.link(own, staging.span())?);
            measured.set_link(info, host, card.link(staging.span(), own)?);
            // As in a schedule, the card that receives makes the copy.
            for (_, sender) in cards.iter().enumerate().filter(|(other, _)| *other != index) {
                measured.set_link(sender.device.info(), info, card.link(own, sender.memory.span())?);
            }
        }
        let ids: Vec<_> = cards.into_iter().map(|card| card.id).collect();
        for (index, &a) in ids.iter().enumerate() {
            for &b in &ids[index + 1..] {
                measured.set_exchange(context.info(a)?, context.info(b)?, exchange_times(context, [a, b])?);
            }
        }
        measured.checked()
    }

    /// Measures the [arithmetic](Self::arithmetic) of the listed cards of `context`, by timing the matmuls of a prompt.
    ///
    /// A card that has too little free memory for them is left out, with a warning.
    pub fn probe_arithmetic(context: &Context) -> Result<Self> {
        let mut measured = Self::default();
        for id in context.devices() {
            let device = &**context.device(id)?;
            let info = device.info();
            let Some(multiprocessors) = info.multiprocessors else { continue };
            let rows = MATMUL_ROWS * multiprocessors as usize;
            match MATMUL_TYPES
                .iter()
                .map(|&dtype| time_wave(id, device, dtype, rows))
                .collect::<Result<Vec<_>>>()
            {
                Ok(timed) => measured.set_arithmetic(info, Arithmetic::shown_by(&timed)),
                Err(error @ Error::OutOfMemory { .. }) => {
                    tracing::warn!("the arithmetic of {} was not measured: {error}", info.id);
                }
                Err(error) => return Err(error),
            }
        }
        measured.checked()
    }

    fn checked(self) -> Result<Self> {
        self.check()
            .map_err(|error| Error::Device { device: "the probe".into(), reason: error.to_string() })?;
        Ok(self)
    }
}

/// What `rows` more rows of weights add to a matmul: the effort, and the seconds.
fn time_wave(id: DeviceId, device: &dyn Device, dtype: DType, rows: usize) -> Result<(Effort, f64)> {
    let (more, more_seconds) = time_matmul(id, device, dtype, 2 * rows)?;
    let (less, less_seconds) = time_matmul(id, device, dtype, rows)?;
    let added = Effort {
        instructions: more.instructions - less.instructions,
        int8_products: more.int8_products - less.int8_products,
        f16_products: more.f16_products - less.f16_products,
        own_bytes: None,
    };
    Ok((added, more_seconds - less_seconds))
}

/// The effort of a matmul's main kernel, and the seconds of the whole matmul. Its operands are zeros.
fn time_matmul(id: DeviceId, device: &dyn Device, dtype: DType, rows: usize) -> Result<(Effort, f64)> {
    let target = device.target();
    let packed_bytes = target.packed_row_bytes(dtype, MATMUL_LEN);
    let weights = matrix(0, dtype, [MATMUL_LEN, rows], packed_bytes);
    let x = matrix(end(&weights), DType::F32, [MATMUL_LEN, MATMUL_TOKENS], None);
    let out = matrix(end(&x), DType::F32, [rows, MATMUL_TOKENS], None);
    let task = Task::new(Kernel::Op(Op::MulMat), vec![weights, x], vec![out]);
    let workspace = target.workspace(&task);
    let card = Card::with_bytes(id, device, end(&out) + workspace)?;
    let seconds = card.time_tasks(&[&task], card.memory.span().part(end(&out), workspace)?, true)?;
    Ok((target.efforts(&task, 0.0).pop().unwrap_or_default(), seconds))
}

/// A matrix at `offset` in a card's memory. With `packed_bytes`, its rows are in the card's layout and have that size.
fn matrix(offset: usize, dtype: DType, [len, rows]: [usize; 2], packed_bytes: Option<usize>) -> Operand {
    let row_bytes = packed_bytes.unwrap_or(len / dtype.block_len() * dtype.block_bytes());
    let extent = rows * row_bytes;
    Operand {
        buffer: BufferId(0),
        offset,
        dtype,
        shape: [len, rows, 1, 1],
        strides: [dtype.block_bytes(), row_bytes, extent, extent],
        packed: packed_bytes.is_some(),
        extent,
    }
}

/// Where the next operand can start.
fn end(operand: &Operand) -> usize {
    operand.bytes().end.next_multiple_of(ALIGNMENT)
}

fn exchange_times(context: &Context, cards: [DeviceId; 2]) -> Result<ExchangeTimes> {
    let micros = |way| Ok(context.time_exchange(&cards, way, ExchangeTimes::VALUES)?.as_secs_f64() * 1e6);
    let has_kernel = context.route(&cards)?.is_some();
    let kernel_us = has_kernel.then(|| micros(Exchange::Kernel)).transpose()?;
    Ok(ExchangeTimes { kernel_us, copy_us: micros(Exchange::Copy)? })
}

/// The least of some timings, taken until they settle.
fn settled(mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let (mut least, mut last) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..MOST_ATTEMPTS {
        let seconds = time()?;
        least = least.min(seconds);
        if (seconds - last).abs() <= AGREEMENT * seconds {
            break;
        }
        last = seconds;
    }
    Ok(least)
}

/// The rate at which all cores read main memory, in GB/s.
fn host_bandwidth() -> Result<f64> {
    const PIECE: usize = 1 << 17;
    let mut words: Vec<u64> = bytemuck::try_zeroed_vec(BANDWIDTH_BYTES / size_of::<u64>())
        .map_err(|()| Error::OutOfMemory { device: "cpu".into(), bytes: BANDWIDTH_BYTES as u64 })?;
    // Pages that were never written are all one page.
    words.par_chunks_mut(PIECE).for_each(|piece| piece.fill(1));
    let seconds = settled(|| {
        let start = Instant::now();
        let pieces = std::hint::black_box(&words).par_chunks(PIECE);
        std::hint::black_box(pieces.map(|piece| piece.iter().fold(0, |all, word| all | word)).max());
        Ok(start.elapsed().as_secs_f64())
    })?;
    Ok(BANDWIDTH_BYTES as f64 / seconds / 1e9)
}

struct Card<'a> {
    id: DeviceId,
    device: &'a dyn Device,
    stream: Box<dyn Stream>,
    memory: Box<dyn Memory>,
}

impl<'a> Card<'a> {
    fn new(id: DeviceId, device: &'a dyn Device) -> Result<Self> {
        let free =
            device.free_bytes()?.map_or(usize::MAX, |free| usize::try_from(free).unwrap_or(usize::MAX));
        Self::with_bytes(
            id,
            device,
            (free / 2).clamp(LEAST_BYTES, BANDWIDTH_BYTES) / LEAST_BYTES * LEAST_BYTES,
        )
    }

    fn with_bytes(id: DeviceId, device: &'a dyn Device, bytes: usize) -> Result<Self> {
        let mut memory = device.allocate(bytes)?;
        memory.zero(0, bytes)?;
        Ok(Self { id, device, stream: device.stream()?, memory })
    }

    /// The seconds that the card takes for what `queue` gives its stream.
    fn time(&self, mut queue: impl FnMut() -> Result<()>) -> Result<f64> {
        let (start, end) = (self.stream.timer()?, self.stream.timer()?);
        settled(|| {
            let queued = start.record().and_then(|()| queue()).and_then(|()| end.record());
            // The memory must outlive what was queued, even after an error.
            queued.and(self.stream.synchronize())?;
            end.seconds_since(&*start)
        })
    }

    /// The seconds that `count` copies of `len` bytes take, one after the other.
    fn time_copies(&self, to: Span, from: Span, len: usize, count: usize) -> Result<f64> {
        let (to, from) = (to.part(0, len)?, from.part(0, len)?);
        self.time(|| (0..count).try_for_each(|_| self.stream.copy(to, from)))
    }

    /// In GB/s.
    fn copy_rate(&self, to: Span, from: Span, len: usize) -> Result<f64> {
        let seconds = self.time_copies(to, from, len, 1)? - self.time_copies(to, from, SMALL_BYTES, 1)?;
        Ok((len - SMALL_BYTES) as f64 / seconds / 1e9)
    }

    fn link(&self, to: Span, from: Span) -> Result<Link> {
        let gbs = self.copy_rate(to, from, LINK_BYTES.min(to.len()).min(from.len()))?;
        let latency_us = micros_each(|count| self.time_copies(to, from, SMALL_BYTES, count))?;
        Ok(Link { gbs, latency_us })
    }

    fn speeds(&self) -> Result<Speeds> {
        let (span, half) = (self.memory.span(), self.memory.span().len() / 2);
        Ok(Speeds {
            // A copy reads each byte and writes it.
            bandwidth_gbs: 2.0 * self.copy_rate(span.part(half, half)?, span, half)?,
            launch_latency_us: micros_each(|count| self.time_kernels(count, false))?,
            kernel_latency_us: micros_each(|count| self.time_kernels(count, true))?,
        })
    }

    /// The seconds that `count` kernels take which do next to nothing.
    fn time_kernels(&self, count: usize, capture: bool) -> Result<f64> {
        let value = |offset| matrix(offset, DType::F32, [1, 1], None);
        let kernel = Kernel::Op(Op::Scale { scale: 1.0, bias: 0.0 });
        let task = Task::new(kernel, vec![value(0)], vec![value(ALIGNMENT)]);
        self.time_tasks(&vec![&task; count], self.memory.span().part(0, 0)?, capture)
    }

    fn time_tasks(&self, tasks: &[&Task], workspace: Span, capture: bool) -> Result<f64> {
        let mut program =
            self.stream.prepare(tasks, &Buffers(vec![self.memory.span()]), workspace, capture)?;
        self.time(|| program.launch())
    }
}

/// The microseconds that each further piece of work adds, from the time of a number of them.
fn micros_each(time: impl Fn(usize) -> Result<f64>) -> Result<f64> {
    Ok(((time(1 + RUN)? - time(1)?) / RUN as f64 * 1e6).max(0.0))
}
