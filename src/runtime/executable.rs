//! A compiled graph: a schedule bound to memory, with its inputs and outputs.

use std::collections::BTreeMap;
use std::{fmt, sync::Arc};

use smallvec::SmallVec;

use super::inputs::{check_type, find};
use super::queue::Queue;
use super::scratch::span_of;
use super::tensor::{Arena, Holder};
use super::{Context, Inputs, Scratch, Tensor, TensorSet};
use crate::backend::Buffers;
use crate::buffer::{Memory, Space};
use crate::sched::Home;
use crate::{Element, Error, NodeId, Result, Schedule};

/// A graph that is ready to run many times. A run allocates nothing on any device.
///
/// Executables may run on different threads at once. Those that write the same block of state, or share a
/// [`Scratch`], take turns.
pub struct Executable {
    // The queue goes first, so that it is dropped before the memory that it points into.
    queue: Queue,
    schedule: Schedule,
    /// By device.
    staging: Vec<Option<Box<dyn Memory>>>,
    scratch: Scratch,
    /// The parts of stored tensors that it uses.
    parts: Vec<(Tensor, usize)>,
    /// Their arenas, each with whether it is written, in the order that every executable locks them in.
    arenas: Vec<(Arc<Arena>, bool)>,
    /// By input.
    is_set: Vec<bool>,
    has_outputs: bool,
}

impl Executable {
    pub(crate) fn new(
        context: &Context,
        schedule: Schedule,
        tensors: &TensorSet,
        scratch: Scratch,
    ) -> Result<Self> {
        schedule.verify()?;
        scratch.check_holds(context, &schedule)?;
        let mut staging = Vec::new();
        for (device, arena) in context.0.devices.iter().zip(&schedule.arenas) {
            staging.push(
                (arena.staging_bytes > 0)
                    .then(|| device.allocate_staging(arena.staging_bytes))
                    .transpose()?,
            );
        }

        let mut is_written = vec![false; schedule.buffers.len()];
        for (bytes, writes) in schedule.steps.iter().flat_map(|step| step.accesses()) {
            is_written[bytes.buffer.0] |= writes;
        }
        let (mut spans, mut parts, mut arenas) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (buffer, is_written) in schedule.buffers.iter().zip(is_written) {
            spans.push(match buffer.home {
                Home::Scratch | Home::Post => scratch.span(&schedule, buffer)?,
                Home::Staging => span_of(&staging[buffer.device.0]).part(buffer.offset, buffer.bytes)?,
                Home::Stored { ref name, part } => {
                    let tensor = tensors.get(name)?;
                    if let Holder::Arena(arena, _) = &tensor.0.holders[part] {
                        arenas.entry(Arc::as_ptr(arena)).or_insert((arena.clone(), false)).1 |= is_written;
                    }
                    parts.push((tensor.clone(), part));
                    tensor.span(part)?
                }
            });
        }
        Ok(Self {
            queue: Queue::new(context, &schedule, &Buffers(spans), &scratch.workspaces(&schedule)?)?,
            is_set: vec![false; schedule.inputs.len()],
            schedule,
            staging,
            scratch,
            parts,
            arenas: arenas.into_values().collect(),
            has_outputs: false,
        })
    }

    /// What a run does.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Sets an input for this and later runs. The values are copied at once.
    pub fn set_input<T: Element>(&mut self, input: NodeId, values: &[T]) -> Result<()> {
        self.inputs().set(input, values)
    }

    /// As [`set_input`](Self::set_input), from bytes in the input's own type.
    pub fn set_input_bytes(&mut self, input: NodeId, bytes: &[u8]) -> Result<()> {
        self.inputs().set_bytes(input, bytes)
    }

    /// As [`set_input`](Self::set_input), for a caller that also feeds [`run_each`](Self::run_each).
    pub fn inputs(&mut self) -> Inputs<'_> {
        Inputs { schedule: &self.schedule, staging: &mut self.staging, is_set: &mut self.is_set }
    }

    /// Runs the graph, and returns when every device has finished.
    ///
    /// After an [`Error::Device`], the state that the graph writes may hold anything.
    pub fn run(&mut self) -> Result<()> {
        self.run_with(|queue, _| queue.run(None))
    }

    /// As [`run`](Self::run), giving the seconds that it took by a card's clock.
    pub(super) fn run_timed(&mut self) -> Result<f64> {
        let timers = self.queue.timers()?;
        self.run_with(|queue, _| queue.run(Some(&timers)))?;
        timers[1].seconds_since(&*timers[0])
    }

    /// Runs the graph for as long as `next` sets some inputs and gives `true`, and returns when every device has
    /// finished. The outputs are those of the last run, and all results are those of running it time after time.
    ///
    /// Where the devices take turns, as in `layer` mode, the first starts on a run while the others are still at work
    /// on earlier ones. `next` is then called ahead of them, and must not use this graph's state or scratch.
    pub fn run_each(&mut self, mut next: impl FnMut(&mut Inputs) -> Result<bool>) -> Result<()> {
        if self.schedule.handovers.is_none() {
            while next(&mut self.inputs())? {
                self.run()?;
            }
            return Ok(());
        }
        if !next(&mut self.inputs())? {
            return Ok(());
        }
        let context = self.scratch.context().clone();
        self.run_with(|queue, mut inputs| queue.run_each(&context, inputs.schedule, || next(&mut inputs)))
    }

    /// Has `run` run the queue, once all that it reads is there and nothing else uses what it writes.
    fn run_with(&mut self, run: impl FnOnce(&mut Queue, Inputs) -> Result<()>) -> Result<()> {
        let inputs =
            Inputs { schedule: &self.schedule, staging: &mut self.staging, is_set: &mut self.is_set };
        inputs.check_all_set()?;
        self.parts.iter().try_for_each(|(tensor, part)| tensor.check_written(*part))?;
        let locks = self.arenas.iter().map(|(arena, writes)| match writes {
            true => (None, Some(arena.memory.write())),
            false => (Some(arena.memory.read()), None),
        });
        let _held: SmallVec<[_; 8]> = locks.collect();
        self.has_outputs = false;
        self.scratch.run(&self.schedule, || run(&mut self.queue, inputs))?;
        self.has_outputs = true;
        Ok(())
    }

    /// An output of the latest run, contiguous.
    pub fn output<T: Element>(&self, output: NodeId) -> Result<&[T]> {
        check_type::<T>(find(&self.schedule.outputs, output, "output")?.1)?;
        let bytes = self.output_bytes(output)?;
        Ok(if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) })
    }

    /// As [`output`](Self::output), as bytes in the output's own type.
    pub fn output_bytes(&self, output: NodeId) -> Result<&[u8]> {
        let (_, port) = find(&self.schedule.outputs, output, "output")?;
        if !self.has_outputs {
            return Err(Error::Invalid(format!(
                "output {} has no value until a run has succeeded",
                port.label
            )));
        }
        let Some(place) = port.places.first() else { return Ok(&[]) };
        let buffer = self.schedule.buffer(place.buffer);
        let span = span_of(&self.staging[buffer.device.0]).part(buffer.offset, port.bytes)?;
        // SAFETY: the latest run filled this staging memory, which only `&mut self` methods write.
        Ok(unsafe { std::slice::from_raw_parts(span.address_in(Space::Host)? as *const u8, span.len()) })
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Executable").field(&self.schedule.counts()).finish()
    }
}
