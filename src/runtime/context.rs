//! A set of open devices, on which tensors are stored and graphs compiled.

use std::collections::BTreeMap;
use std::{fmt, sync::Arc};

use super::exchange::Routes;
use super::tensor::{Arena, Holder};
use super::{Executable, Scratch, Tensor, TensorSet, devices};
use crate::backend::Device;
use crate::buffer::ALIGNMENT;
use crate::sched::{self, Machine};
use crate::{
    BufferType, CompileOptions, DeviceId, DeviceInfo, Error, Exchange, Graph, MappedBytes, Result, Role,
    Schedule, SimdLevel, TensorSpec,
};

const FAILED_TEST: &str = "the cards failed the test of their exchange, so they use copies";

/// How to open devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextOptions {
    /// The CPU backend's threads. The default is one per core.
    pub threads: Option<usize>,
    /// The CPU backend's instruction set. The default is the best that the machine has.
    pub simd: Option<SimdLevel>,
}

/// Open devices. Clones share them, and what is made from a context may outlive it.
#[derive(Clone)]
pub struct Context(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub devices: Vec<Arc<dyn Device>>,
    pub machine: Machine,
    pub routes: Routes,
    pub listed: usize,
}

impl Context {
    /// Opens a comma-separated list of devices, which become `DeviceId(0)`, `DeviceId(1)` and so on.
    ///
    /// A device is `cuda:N` or `CUDAN`, a card's UUID or bus id, `cpu`, or `ref` for the slow reference. One may be
    /// listed twice. The list `auto` means the cards of [`cuda_devices`](crate::cuda_devices). If there is none it
    /// means the CPU, and the reason is logged.
    pub fn open(list: &str) -> Result<Self> {
        Self::open_with(list, &ContextOptions::default())
    }

    /// As [`open`](Self::open), with options.
    pub fn open_with(list: &str, options: &ContextOptions) -> Result<Self> {
        let (devices, listed) = devices::open(list, options)?;
        let targets: Vec<_> =
            devices.iter().map(|device| (device.info().id.clone(), device.target())).collect();
        let host = DeviceId(targets.iter().position(|(_, target)| target.is_host()).unwrap_or(0));
        let machine = Machine { devices: targets, host };
        Ok(Self(Arc::new(Shared { devices, machine, routes: Routes::default(), listed })))
    }

    /// The listed devices.
    pub fn devices(&self) -> Vec<DeviceId> {
        (0..self.0.listed).map(DeviceId).collect()
    }

    /// The device that computes on [`BufferType::Host`] and [`BufferType::Mapped`], and takes the ops
    /// that others lack: the first listed `cpu` or `ref`, or else a `cpu` that follows the listed devices.
    pub fn host(&self) -> DeviceId {
        self.0.machine.host
    }

    /// What a device is.
    pub fn info(&self, device: DeviceId) -> Result<&DeviceInfo> {
        Ok(self.device(device)?.info())
    }

    /// The memory that is free on a device now, if that is known.
    pub fn free_bytes(&self, device: DeviceId) -> Result<Option<u64>> {
        self.device(device)?.free_bytes()
    }

    pub(crate) fn machine(&self) -> &Machine {
        &self.0.machine
    }

    pub(crate) fn device(&self, device: DeviceId) -> Result<&Arc<dyn Device>> {
        self.0.machine.check(&BufferType::Device(device))?;
        Ok(&self.0.devices[device.0])
    }

    /// Makes room for tensors, in one block per device for weights and one for state.
    ///
    /// State starts as zeros. Weights must be [written](Tensor::write) before a graph that reads them runs.
    pub fn allocate(&self, specs: &[TensorSpec]) -> Result<TensorSet> {
        let mut sizes: BTreeMap<(DeviceId, bool), usize> = BTreeMap::new();
        let mut plans = Vec::new();
        for spec in specs {
            let spec = self.checked(spec.clone(), BufferType::Device(DeviceId(0)))?;
            if spec.buffer == Some(BufferType::Mapped) {
                return Err(Error::Invalid(format!(
                    "tensor {:?} is mapped, so make it with `map`",
                    spec.name
                )));
            }
            let parts = self.0.machine.parts(&spec).into_iter().map(|part| {
                let key = (part.device, spec.role == Role::State);
                let size = sizes.entry(key).or_default();
                let offset =
                    std::mem::replace(size, size.saturating_add(part.bytes().next_multiple_of(ALIGNMENT)));
                (part, key, offset)
            });
            plans.push((parts.collect::<Vec<_>>(), spec));
        }

        let mut arenas = BTreeMap::new();
        for (key @ (device, is_state), bytes) in sizes {
            let mut memory = self.0.devices[device.0].allocate(bytes.max(1))?;
            // Main memory is zero already, and leaving it untouched keeps an unused cache free.
            if is_state && bytes > 0 && !self.0.machine.target(device).is_host() {
                memory.zero(0, bytes)?;
            }
            arenas.insert(key, Arc::new(Arena::new(memory)));
        }
        let mut set = TensorSet::default();
        for (parts, spec) in plans {
            let holders = parts
                .into_iter()
                .map(|(part, key, offset)| (part, Holder::Arena(arenas[&key].clone(), offset)));
            set.insert(Tensor::new(self, spec, holders))?;
        }
        Ok(set)
    }

    /// A read-only tensor that borrows `bytes`, which the CPU computes from without a copy.
    pub fn map(&self, spec: TensorSpec, bytes: MappedBytes) -> Result<Tensor> {
        let spec = self.checked(spec.with_buffer(BufferType::Mapped), BufferType::Mapped)?;
        let parts = self.0.machine.parts(&spec);
        let (name, dtype, needed) = (&spec.name, spec.dtype, parts[0].bytes());
        if bytes.len() != needed {
            let reason =
                format!("tensor {name:?}: {dtype} {} takes {needed} bytes, not {}", spec.shape, bytes.len());
            return Err(Error::Invalid(reason));
        }
        let alignment = if dtype.is_quantized() { 1 } else { dtype.block_bytes() };
        if needed > 0 && !(bytes.as_ptr() as usize).is_multiple_of(alignment) {
            return Err(Error::Invalid(format!(
                "tensor {name:?}: mapped {dtype} must be aligned to {alignment} bytes"
            )));
        }
        Ok(Tensor::new(self, spec, parts.into_iter().map(|part| (part, Holder::Mapped(bytes.clone())))))
    }

    fn checked(&self, mut spec: TensorSpec, default: BufferType) -> Result<TensorSpec> {
        self.0.machine.check(spec.buffer.get_or_insert(default))?;
        spec.check()?;
        Ok(spec)
    }

    /// Schedules a graph for tensors placed as `specs` say, without allocating or running anything.
    pub fn schedule(
        &self,
        graph: &Graph,
        specs: &[TensorSpec],
        options: &CompileOptions,
    ) -> Result<Schedule> {
        sched::schedule(graph, specs, &self.0.machine, options)
    }

    /// The schedule that compiling gives, which is what a [`scratch`](Self::scratch) must hold.
    ///
    /// The first graph that has some cards [exchange](Exchange) inside a kernel tests that on them, with real data.
    /// If they fail, there is a warning, and they use copies from then on. Otherwise this is
    /// [`schedule`](Self::schedule).
    pub fn final_schedule(
        &self,
        graph: &Graph,
        specs: &[TensorSpec],
        options: &CompileOptions,
    ) -> Result<Schedule> {
        let mut schedule = self.schedule(graph, specs, options)?;
        if schedule.exchanges.count > 0 && self.route(&schedule.exchanging_cards())?.is_none() {
            let by_copies = CompileOptions { exchange: Exchange::Copy, ..*options };
            schedule = self.schedule(graph, specs, &by_copies)?;
            schedule.warnings.push(FAILED_TEST.into());
        }
        Ok(schedule)
    }

    /// Makes a graph's [`final_schedule`](Self::final_schedule) over stored tensors, and gets everything ready to
    /// run it many times, in a scratch of its own.
    pub fn compile(
        &self,
        graph: &Graph,
        tensors: &TensorSet,
        options: &CompileOptions,
    ) -> Result<Executable> {
        let schedule = self.schedule_to_compile(graph, tensors, options)?;
        let scratch = self.scratch(&[&schedule])?;
        Executable::new(self, schedule, tensors, scratch)
    }

    /// As [`compile`](Self::compile), in a scratch that [holds](Scratch::holds) the graph's schedule. The executable
    /// still has inputs and outputs of its own.
    pub fn compile_in(
        &self,
        graph: &Graph,
        tensors: &TensorSet,
        options: &CompileOptions,
        scratch: &Scratch,
    ) -> Result<Executable> {
        Executable::new(self, self.schedule_to_compile(graph, tensors, options)?, tensors, scratch.clone())
    }

    fn schedule_to_compile(
        &self,
        graph: &Graph,
        tensors: &TensorSet,
        options: &CompileOptions,
    ) -> Result<Schedule> {
        let used = graph.tensors().iter().filter_map(|spec| tensors.get(&spec.name).ok());
        if let Some(foreign) = used.clone().find(|tensor| !tensor.belongs_to(self)) {
            return Err(Error::Invalid(format!(
                "tensor {:?} belongs to another context",
                foreign.spec().name
            )));
        }
        let specs: Vec<_> = used.map(|tensor| tensor.spec().clone()).collect();
        let schedule = self.final_schedule(graph, &specs, options)?;
        // The test has given its own warning, once.
        for warning in schedule.warnings().iter().filter(|warning| *warning != FAILED_TEST) {
            tracing::warn!("{warning}");
        }
        Ok(schedule)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.devices.iter().map(|device| &device.info().id)).finish()
    }
}
