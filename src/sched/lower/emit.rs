//! Appends steps to a schedule, adding the casts, transfers and CPU fallbacks that a task needs.

use std::collections::{HashMap, VecDeque};

use super::value::{Value, plain_bytes};
use crate::graph::{Layout, Op};
use crate::sched::{
    Action, Buffer, BufferId, Bytes, Home, Kernel, Lane, Machine, Operand, Schedule, Step, Task,
};
use crate::{BinaryOp, DType, DeviceId, Error, NodeId, Result, Shape};

/// A card takes uploaded experts in this many buffers in turn: one each for gate, up and down. A layer's then arrive
/// while the layer before is still at work.
const LANDINGS: usize = 3;

pub(super) struct Emitter<'a> {
    pub machine: &'a Machine,
    pub schedule: Schedule,
    /// The nodes that the steps being added serve.
    pub nodes: Vec<NodeId>,
    /// By buffer: how many steps have written it, which tells a fresh copy from a stale one.
    versions: Vec<usize>,
    /// Contiguous copies, by source, its version, and the copy's device and type.
    copies: HashMap<(Value, usize, DeviceId, DType), Value>,
    /// By card: the buffers for uploaded experts, the next to be used first.
    landings: HashMap<DeviceId, VecDeque<Landing>>,
}

/// A buffer, with the source and version of what it holds.
type Landing = (BufferId, (Value, usize));

impl<'a> Emitter<'a> {
    pub fn new(machine: &'a Machine, schedule: Schedule) -> Self {
        Self {
            machine,
            schedule,
            nodes: Vec::new(),
            versions: Vec::new(),
            copies: HashMap::new(),
            landings: HashMap::new(),
        }
    }

    pub fn buffer(&mut self, device: DeviceId, home: Home, bytes: usize) -> BufferId {
        self.schedule.buffers.push(Buffer { device, home, bytes, offset: 0 });
        self.versions.push(0);
        BufferId(self.versions.len() - 1)
    }

    pub fn scratch(&mut self, device: DeviceId, dtype: DType, shape: Shape) -> Value {
        Value::new(device, self.buffer(device, Home::Scratch, plain_bytes(dtype, shape)), dtype, shape)
    }

    pub fn warn(&mut self, warning: String) {
        if !self.schedule.warnings.contains(&warning) {
            self.schedule.warnings.push(warning);
        }
    }

    fn label(&self) -> &str {
        self.nodes.first().map_or("an output", |node| &self.schedule.origins[node.0].label)
    }

    pub fn operand(&self, value: Value) -> Result<Operand> {
        value.operand().ok_or_else(|| {
            let (label, dtype, shape) = (self.label(), value.dtype, value.shape());
            Error::Unsupported(format!("{label}: the view {shape} cuts through blocks of {dtype}"))
        })
    }

    pub fn push(&mut self, device: DeviceId, action: Action) {
        self.push_on(Lane::compute(device), action);
    }

    fn push_on(&mut self, lane: Lane, action: Action) {
        let step = Step::new(lane, action, &self.nodes);
        step.accesses()
            .iter()
            .for_each(|(bytes, writes)| self.versions[bytes.buffer.0] += usize::from(*writes));
        self.schedule.steps.push(step);
    }

    /// Queues on `device` a copy of raw bytes.
    pub fn transfer(&mut self, device: DeviceId, to: Bytes, from: Bytes) {
        self.push(device, Action::Transfer { to, from });
    }

    /// Brings experts from main memory to a card, beside its kernels. Any others stay as they are.
    pub fn upload(&mut self, experts: Value, card: DeviceId) -> Value {
        let is_host = |device| self.machine.target(device).is_host();
        let Some(from) =
            experts.operand().filter(|_| is_host(experts.device) && !is_host(card) && experts.is_portable())
        else {
            return experts;
        };
        let mut landings = self.landings.remove(&card).unwrap_or_default();
        let contents = (experts, self.versions[experts.buffer.0]);
        let buffer = landings.iter().find(|(_, held)| *held == contents).map(|(buffer, _)| *buffer);
        let buffer = buffer.unwrap_or_else(|| {
            let oldest = if landings.len() == LANDINGS { landings.pop_front() } else { None };
            let buffer = oldest.map_or_else(|| self.buffer(card, Home::Scratch, 0), |(buffer, _)| buffer);
            landings.push_back((buffer, contents));
            let bytes = &mut self.schedule.buffers[buffer.0].bytes;
            *bytes = from.extent.max(*bytes);
            let to = Bytes { buffer, range: 0..from.extent };
            self.push_on(Lane::side(card), Action::Transfer { to, from: (&from).into() });
            buffer
        });
        self.landings.insert(card, landings);
        Value::new(card, buffer, experts.dtype, experts.shape())
    }

    /// The same values in a view that kernels can address, which may mean decoding all that is behind it.
    pub fn addressable(&mut self, value: Value) -> Result<Value> {
        if value.operand().is_some() {
            return Ok(value);
        }
        self.warn(format!(
            "a view that cuts through blocks of {} is decoded to f32 on every run",
            value.dtype
        ));
        let whole = value.viewed(Layout::contiguous(value.whole));
        Ok(self.copy_on(whole, value.device, DType::F32)?.viewed(value.layout))
    }

    /// A contiguous copy for one user.
    pub fn snapshot(&mut self, value: Value, device: DeviceId, dtype: DType) -> Result<Value> {
        let copy = self.scratch(device, dtype, value.shape());
        self.store(value, copy)?;
        Ok(copy)
    }

    /// A contiguous copy, shared with earlier readers while the source is unchanged.
    pub fn copy_on(&mut self, value: Value, device: DeviceId, dtype: DType) -> Result<Value> {
        let key = (value, self.versions[value.buffer.0], device, dtype);
        if let Some(&copy) = self.copies.get(&key) {
            return Ok(copy);
        }
        let copy = self.snapshot(value, device, dtype)?;
        self.copies.insert(key, copy);
        Ok(copy)
    }

    /// The same values, where `device` can read them.
    pub fn fetch(&mut self, value: Value, device: DeviceId) -> Result<Value> {
        let value = self.addressable(value)?;
        if value.device == device {
            return Ok(value);
        }
        // A packed layout means nothing to another device.
        let dtype = if value.packed.is_some() { DType::F32 } else { value.dtype };
        let portable = if value.is_portable() { value } else { self.copy_on(value, value.device, dtype)? };
        self.copy_on(portable, device, dtype)
    }

    /// Writes `value` over `to`, across devices and types.
    pub fn store(&mut self, value: Value, to: Value) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let value = self.addressable(value)?;
        if value.device != to.device && value.dtype == to.dtype && value.is_portable() && to.is_portable() {
            let (from, into) = (self.operand(value)?, self.operand(to)?);
            self.transfer(to.device, (&into).into(), (&from).into());
            return Ok(());
        }
        self.compute(Op::Copy, &[value], to)
    }

    /// Writes `parts` over `to`, side by side along `axis`.
    pub fn concat(&mut self, parts: &[Value], axis: usize, to: Value) -> Result<()> {
        let mut start = 0;
        parts.iter().try_for_each(|part| {
            let range = start..start + part.shape()[axis];
            start = range.end;
            self.store(*part, to.narrow(axis, range))
        })
    }

    /// Writes the sum of `terms`, from left to right, over `to`.
    pub fn sum(&mut self, terms: &[Value], to: Value) -> Result<()> {
        let mut sum = terms[0];
        for (index, &term) in terms.iter().enumerate().skip(1) {
            let is_last = index + 1 == terms.len();
            let next = if is_last { to } else { self.scratch(to.device, DType::F32, to.shape()) };
            self.compute(Op::Binary(BinaryOp::Add), &[sum, term], next)?;
            sum = next;
        }
        if sum == to { Ok(()) } else { self.store(sum, to) }
    }

    /// Runs `op` on the device that holds `to`, or on the CPU if that device lacks it.
    pub fn compute(&mut self, op: Op, sources: &[Value], to: Value) -> Result<()> {
        self.compute_all(op, sources, &[to])
    }

    /// As [`compute`](Self::compute), with the op's state after its result.
    pub fn compute_all(&mut self, op: Op, sources: &[Value], results: &[Value]) -> Result<()> {
        if sources.iter().chain(results).any(Value::is_empty) {
            return Ok(());
        }
        let device = results[0].device;
        let outputs = results.iter().map(|&result| self.operand(result)).collect::<Result<Vec<_>>>()?;
        let overlaps = |a: &Operand, b: &Operand| Bytes::from(a).overlaps(&b.into());
        let is_usable = |value: &Value| op == Op::Copy || value.layout.has_contiguous_rows();
        // ggml keeps each channel's history together, and its cache is updated where it lies.
        let in_rows = if matches!(op, Op::CausalConv { .. }) { &results[..1] } else { results };
        if results.iter().any(|result| result.device != device)
            || !in_rows.iter().all(is_usable)
            || outputs[1..].iter().any(|state| overlaps(state, &outputs[0]))
        {
            return self.compute_aside(op, sources, results, device);
        }
        let mut operands = Vec::with_capacity(sources.len());
        for (index, &source) in sources.iter().enumerate() {
            let mut source = self.fetch(source, device)?;
            let wanted = if op.takes(index, source.dtype) { source.dtype } else { DType::F32 };
            let operand = self.operand(source)?;
            if wanted != source.dtype
                || !is_usable(&source)
                || outputs.iter().any(|output| overlaps(output, &operand))
            {
                source = self.snapshot(source, device, wanted)?;
            }
            operands.push(self.operand(source)?);
        }

        let task = Task::new(Kernel::Op(op), operands, outputs);
        if op != Op::Copy || task.sources[0].packed || task.sources[0].dtype != results[0].dtype {
            results[0]
                .dtype
                .check_quantizer()
                .map_err(|error| Error::Invalid(format!("{}: {error}", self.label())))?;
        }
        if self.machine.target(device).supports(&task) {
            self.push(device, Action::Compute(task));
            return Ok(());
        }
        let (types, to) = (task.sources.iter().map(|source| source.dtype.name()), results[0].dtype);
        let lack = format!(
            "{} has no {op} of {} into {to}",
            self.machine.name(device),
            types.collect::<Vec<_>>().join(", ")
        );
        // Falling back takes these very copies.
        let is_basic =
            op == Op::Copy && (to == DType::F32 || (to == task.sources[0].dtype && !task.sources[0].packed));
        if device == self.machine.host || is_basic {
            return Err(Error::Unsupported(format!("{}: {lack}", self.label())));
        }
        self.warn(format!("{lack} at these sizes, so it runs on the CPU"));
        self.compute_aside(op, sources, results, self.machine.host)
    }

    /// Computes into contiguous scratch on `device`, then writes that over the results, state first.
    fn compute_aside(
        &mut self,
        op: Op,
        sources: &[Value],
        results: &[Value],
        device: DeviceId,
    ) -> Result<()> {
        let mut asides = Vec::new();
        for (index, &to) in results.iter().enumerate() {
            asides.push(match index > 0 || op.keeps_destination() {
                true => self.snapshot(to, device, to.dtype)?,
                false => self.scratch(device, to.dtype, to.shape()),
            });
        }
        self.compute_all(op, sources, &asides)?;
        asides.iter().zip(results).rev().try_for_each(|(&aside, &to)| self.store(aside, to))
    }
}
