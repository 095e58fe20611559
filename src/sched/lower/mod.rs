//! Turns nodes into steps on single devices: tasks, and the transfers between them.

mod emit;
mod exchange;
mod ports;
mod split;
mod storage;
mod value;

use std::collections::HashMap;

use self::emit::Emitter;
use self::storage::Storage;
use self::value::Value;
use super::schedule::Origin;
use super::{BufferId, CompileOptions, Machine, Schedule};
use crate::graph::{Class, Combine, Kind, Layout, Op};
use crate::{DType, DeviceId, Graph, NodeId, Result};

/// Lowers `graph`, which is the frontend's `original` or a rewrite of it with the same inputs and outputs.
pub(super) fn lower(
    original: &Graph,
    graph: &Graph,
    live: &[bool],
    devices: &[DeviceId],
    machine: &Machine,
    options: &CompileOptions,
) -> Result<Schedule> {
    let origin = |id| Origin {
        label: graph.label(id),
        is_named: graph.at(id).name.is_some(),
        has_split_source: graph.has_split_source(id),
        summed_rows: (graph.at(id).kind == Kind::Exchange(Combine::Sum)).then(|| graph.at(id).shape().rows()),
    };
    let schedule = Schedule {
        device_names: machine.devices.iter().map(|(name, _)| name.clone()).collect(),
        origins: graph.ids().map(origin).collect(),
        ..Schedule::default()
    };
    let mut pass = Lowering {
        graph,
        out: Emitter::new(machine, schedule),
        storage: vec![None; graph.nodes.len()],
        stored_buffers: HashMap::new(),
        staged: ports::StagedInputs::default(),
    };
    let mut groups = split::matmuls_sharing_an_input(graph, live, devices);
    let readers = exchange::readers(graph, live, devices);
    for id in graph.ids().filter(|id| live[id.0]) {
        pass.out.nodes = vec![id];
        match (&graph.at(id).kind, groups.remove(&id)) {
            (_, Some(group)) => pass.lower_row_matmuls(&group, devices[id.0])?,
            (&Kind::Op(op), None) => pass.lower_op(id, op, devices[id.0])?,
            (&Kind::Concat { axis }, None) => pass.lower_concat(id, axis, devices[id.0])?,
            (&Kind::Exchange(combine), None) => pass.lower_exchange(id, combine, options, &readers[id.0])?,
            (Kind::Input, None) => pass.lower_input(id)?,
            (Kind::Tensor(_) | Kind::Slice { .. } | Kind::Alias | Kind::View(_), None) => {}
        }
    }
    exchange::mark_last(&mut pass.out.schedule);
    pass.finish(original)
}

struct Lowering<'a> {
    graph: &'a Graph,
    out: Emitter<'a>,
    /// By root node, once it has been used.
    storage: Vec<Option<Storage>>,
    /// By tensor and part, so that a slice and its whole tensor are seen to overlap.
    stored_buffers: HashMap<(usize, usize), BufferId>,
    staged: ports::StagedInputs,
}

impl Lowering<'_> {
    fn lower_op(&mut self, id: NodeId, op: Op, device: DeviceId) -> Result<()> {
        let node = self.graph.at(id);
        let first = node.sources[0];
        match op.class() {
            Class::Scatter(table) => return self.lower_scatter(id, table, device),
            Class::Recurrent => return self.lower_update(id, op, device),
            Class::Copy => {
                let value = self.read(first, device)?;
                return self.write(id, node.layout, value, device);
            }
            Class::Product => match self.slices(first, device)? {
                Some(slices) if slices.axis == 1 => return self.lower_row_matmuls(&[(id, op)], device),
                Some(slices) if slices.axis == 0 || matches!(op, Op::MulMatId(_)) => {
                    return self.lower_summed_matmul(id, op, &slices, device);
                }
                _ => self.warn_if_gathered(first, device)?,
            },
            Class::Gather(table) => {
                if let Some(slices) = self.slices(first, device)?.filter(|_| !node.dtype.is_integer()) {
                    return self.lower_split_gather(id, table, &slices, device);
                }
            }
            Class::Elementwise | Class::General => {}
        }
        let mut sources = self.read_all(&node.sources, device)?;
        if matches!(op, Op::MulMatId(_)) {
            sources[0] = self.out.upload(sources[0], device);
        }
        self.produce(id, device, |pass, to| pass.out.compute(op, &sources, to))
    }

    fn warn_if_gathered(&mut self, matrix: NodeId, device: DeviceId) -> Result<()> {
        let tensor = self.graph.storage(matrix);
        if matches!(self.storage(matrix, device)?, Storage::Split(_)) && self.graph.spec(tensor).is_some() {
            let name = self.graph.label(tensor);
            self.out.warn(format!(
                "{name} is multiplied through a view that crosses its slices, so it is gathered on every run"
            ));
        }
        Ok(())
    }

    /// An op that rewrites a state. If that has no single address, or isn't `f32`, it is gathered and then put back.
    fn lower_update(&mut self, id: NodeId, op: Op, device: DeviceId) -> Result<()> {
        let mut sources = self.read_all(&self.graph.at(id).sources, device)?;
        let Some((mut value, state)) = sources.pop().zip(self.graph.at(id).state()) else { return Ok(()) };
        let is_in_place = matches!(self.storage(state, device)?, Storage::Copies(copies) if copies.len() == 1)
            && value.dtype == DType::F32;
        if !is_in_place {
            value = self.out.snapshot(value, device, DType::F32)?;
        }
        let result = self.result_on(id, device)?;
        self.out.compute_all(op, &sources, &[result, value])?;
        if !is_in_place {
            self.write(state, self.graph.at(state).layout, value, device)?;
        }
        self.deliver(id, result)
    }

    fn lower_concat(&mut self, id: NodeId, axis: usize, device: DeviceId) -> Result<()> {
        let mut parts = self.read_all(&self.graph.at(id).sources, device)?;
        if self.graph.at(id).binding.is_some() {
            // Writing one part might overwrite the next.
            for part in &mut parts {
                let addressable = self.out.addressable(*part)?;
                *part = self.out.copy_on(addressable, device, self.graph.at(id).dtype)?;
            }
        }
        self.produce(id, device, |pass, to| pass.out.concat(&parts, axis, to))
    }

    fn read_all(&mut self, nodes: &[NodeId], device: DeviceId) -> Result<Vec<Value>> {
        nodes.iter().map(|&node| self.read(node, device)).collect()
    }

    /// Has `fill` write a node's result on `device`, then sees that it reaches the node's storage.
    fn produce(
        &mut self,
        id: NodeId,
        device: DeviceId,
        fill: impl FnOnce(&mut Self, Value) -> Result<()>,
    ) -> Result<()> {
        let to = self.result_on(id, device)?;
        fill(self, to)?;
        self.deliver(id, to)
    }

    /// A node's own storage if that is on `device` alone, or else scratch there.
    fn result_on(&mut self, id: NodeId, device: DeviceId) -> Result<Value> {
        let node = self.graph.at(id);
        Ok(match self.storage(id, device)? {
            // A bound result that is made in several steps could overwrite what the later ones read.
            Storage::Copies(copies)
                if matches!(copies[..], [only] if only.device == device) && !self.is_bound_and_split(id) =>
            {
                copies[0]
            }
            _ => self.out.scratch(device, node.dtype, node.shape()),
        })
    }

    fn is_bound_and_split(&self, id: NodeId) -> bool {
        self.graph.at(id).binding.is_some() && self.graph.has_split_source(id)
    }

    /// Moves what was written to [`result_on`](Self::result_on) into the node's storage, if it isn't there.
    fn deliver(&mut self, id: NodeId, result: Value) -> Result<()> {
        match self.storage(id, result.device)? {
            Storage::Copies(copies) if copies[..] == [result] => Ok(()),
            _ => self.write(id, Layout::contiguous(result.shape()), result, result.device),
        }
    }
}
