//! Rewrites a graph into one subgraph per device, over slices that are ordinary device tensors.
//!
//! A node is computed in one of four ways:
//! - in pieces, each beside the slices that it reads;
//! - as partial results, which are added up once something needs the whole;
//! - on every device, if it follows a sum of partial results, so that the sum is the only exchange;
//! - once, as it was written. If it reads a split tensor, that is `row` mode.
//!
//! Copies that nothing reads are dropped later, with the other dead nodes.

mod exchanges;
mod partials;
mod pieces;

use std::collections::HashMap;

use self::partials::Partials;
use self::pieces::Cut;
use crate::graph::{Binding, Kind, Op, View};
use crate::sched::{Machine, expert_uses, experts::Uploads};
use crate::{BufferType, DeviceId, Graph, NodeId, Result, Shape, Split};

/// `None` if no tensor asks for `tensor` mode.
pub(in crate::sched) fn rewrite(old: &Graph, machine: &Machine, uploads: &Uploads) -> Result<Option<Graph>> {
    let Some(first) = old.tensors.iter().find_map(|spec| parallel_split(&spec.buffer)?.slices().first())
    else {
        return Ok(None);
    };
    let devices = participants(old);
    let mut pass = Rewrite {
        old,
        new: Graph::new(),
        machine,
        uploads,
        has_only_guests: devices.is_empty(),
        devices: if devices.is_empty() { vec![first.device] } else { devices },
        only_readers: only_readers(old),
        waiting: vec![None; old.nodes.len()],
        wholes: vec![Vec::new(); old.nodes.len()],
        cuts: vec![None; old.nodes.len()],
        views: HashMap::new(),
        is_written: vec![false; old.nodes.len()],
    };
    pass.new.tensors = old.tensors.clone();
    for written in old.nodes.iter().filter_map(|node| node.written()) {
        pass.is_written[old.at(written).root.0] = true;
    }
    // Tensors go first, as a node may be bound to one that was added after it.
    let (tensors, rest): (Vec<_>, Vec<_>) = old.ids().partition(|&id| old.spec(id).is_some());
    tensors.into_iter().chain(rest).try_for_each(|id| pass.visit(id))?;
    for &output in &old.outputs {
        let output = pass.whole(output, pass.devices[0])?;
        pass.new.outputs.push(output);
    }
    Ok(Some(pass.new))
}

fn parallel_split(buffer: &Option<BufferType>) -> Option<&Split> {
    match buffer {
        Some(BufferType::Split(split)) if split.is_tensor_parallel() => Some(split),
        _ => None,
    }
}

/// By node: the one node that reads it, once, if it is no output.
fn only_readers(graph: &Graph) -> Vec<Option<NodeId>> {
    let mut readers = vec![(0, None); graph.nodes.len()];
    let reads = graph.ids().flat_map(|id| graph.at(id).operands().map(move |operand| (operand, Some(id))));
    for (read, reader) in reads.chain(graph.outputs.iter().map(|&output| (output, None))) {
        readers[read.0] = (readers[read.0].0 + 1, reader);
    }
    readers.into_iter().map(|(count, reader)| reader.filter(|_| count == 1)).collect()
}

/// The devices that hold slices of more than experts. The first is the main one: the one that mirrors list first.
fn participants(graph: &Graph) -> Vec<DeviceId> {
    let dense = graph.tensors.iter().zip(expert_uses(graph)).filter(|(_, experts)| experts.is_none());
    let splits = dense.filter_map(|(spec, _)| parallel_split(&spec.buffer));
    let mut devices: Vec<_> = splits.flat_map(|split| split.slices()).map(|slice| slice.device).collect();
    let main = graph.tensors.iter().find_map(|spec| match &spec.buffer {
        Some(BufferType::Mirrored(mirrors)) => mirrors.first().copied(),
        _ => None,
    });
    devices.sort_by_key(|&device| (Some(device) != main, device));
    devices.dedup();
    devices
}

struct Rewrite<'a> {
    old: &'a Graph,
    new: Graph,
    machine: &'a Machine,
    uploads: &'a Uploads,
    /// Whether only experts are cut, as when the CPU shares those of a model that is in `layer` mode. Nothing is
    /// repeated or exchanged then, and `devices` has just one.
    has_only_guests: bool,
    devices: Vec<DeviceId>,
    /// By old node.
    only_readers: Vec<Option<NodeId>>,
    /// By old node: partial results whose sum waits for its only reader.
    waiting: Vec<Option<Partials>>,
    /// By old root: one whole copy, one for each of `devices`, or none while it exists only in pieces.
    wholes: Vec<Vec<NodeId>>,
    /// By old node.
    cuts: Vec<Option<Cut>>,
    /// By old view and new root.
    views: HashMap<(NodeId, NodeId), NodeId>,
    /// By old root: whether something writes into it in place.
    is_written: Vec<bool>,
}

impl Rewrite<'_> {
    fn visit(&mut self, id: NodeId) -> Result<()> {
        let node = self.old.at(id);
        if self.is_movable(id)
            && let Some(partials) = self.continued_partials(id)?
        {
            return self.keep_partials(id, partials);
        }
        for operand in node.operands() {
            if let Some(Partials { terms, .. }) = self.waiting[operand.0].take() {
                self.wholes[operand.0] = self.sum_everywhere(operand, &terms)?;
            }
        }
        match node.kind {
            Kind::Tensor(tensor) => {
                self.copy_once(id)?;
                self.cuts[id.0] =
                    parallel_split(&node.buffer).map(|split| self.slices(id, tensor, split)).transpose()?;
            }
            Kind::View(View::Narrow { axis, ref range })
                if self.cut_along(node.sources[0], axis).is_some() =>
            {
                self.cuts[id.0] = self.narrow_pieces(node.sources[0], axis, range)?;
            }
            Kind::View(_) => self.cuts[id.0] = self.in_pieces(id)?,
            Kind::Op(_) | Kind::Concat { .. } if self.is_movable(id) => {
                if let Some(partials) = self.partials(id)? {
                    self.keep_partials(id, partials)?;
                } else if let Some(copies) = self.top_k_everywhere(id)? {
                    self.wholes[id.0] = copies;
                } else if let Some(cut) = self.in_pieces(id)? {
                    self.cuts[id.0] = Some(cut);
                } else if self.belongs_everywhere(id) {
                    self.copy_everywhere(id)?;
                } else {
                    self.copy_once(id)?;
                }
            }
            _ if self.scatter_into_mirrors(id)? => {}
            _ => self.copy_once(id)?,
        }
        if let Some(destination) = node.destination {
            self.cuts[id.0] = self.cuts[destination.0].clone();
        }
        Ok(())
    }

    fn keep_partials(&mut self, id: NodeId, partials: Partials) -> Result<()> {
        if self.may_stay_partial(id, &partials) {
            self.waiting[id.0] = Some(partials);
        } else {
            self.wholes[id.0] = self.sum_everywhere(id, &partials.terms)?;
        }
        Ok(())
    }

    /// Whether a node may be cut or repeated: its storage isn't the frontend's choice, or written twice.
    fn is_movable(&self, id: NodeId) -> bool {
        let node = self.old.at(id);
        let is_free = node.buffer.is_none() && node.binding.is_none() && !self.is_written[id.0];
        is_free && node.written().is_none_or(|written| self.cuts[written.0].is_some())
    }

    fn is_stored(&self, id: NodeId) -> bool {
        self.old.spec(self.old.storage(id)).is_some()
    }

    /// Names a new node after an old one, and pins it if it owns its storage.
    fn settle(&mut self, new: NodeId, old: NodeId, device: Option<DeviceId>) {
        let node = &mut self.new.nodes[new.0];
        node.name = self.old.at(old).name.clone();
        if node.root == new {
            node.buffer = device.map(BufferType::Device).or_else(|| self.old.at(old).buffer.clone());
        }
    }

    /// Adds a node that does what `id` does, to other operands.
    fn repeat(
        &mut self,
        id: NodeId,
        operands: &[NodeId],
        shape: Shape,
        device: Option<DeviceId>,
    ) -> Result<NodeId> {
        let node = self.old.at(id);
        let new = match (&node.kind, operands) {
            (Kind::View(View::Reshape(_)), _) => self.new.reshape(operands[0], shape)?,
            (Kind::View(view), _) => self.new.add_view(operands[0], view.clone())?,
            (&Kind::Op(op), [sources @ .., to]) if node.destination.is_some() => {
                self.new.add_op(op, sources, Some(*to))?
            }
            (Kind::Op(Op::Copy), _) => self.new.cast(operands[0], node.dtype)?,
            (kind, _) => self.new.push(kind.clone(), operands, node.dtype, shape)?,
        };
        self.settle(new, id, device);
        Ok(new)
    }

    fn repeat_whole(&mut self, id: NodeId, device: Option<DeviceId>) -> Result<NodeId> {
        let (node, near) = (self.old.at(id), device.unwrap_or(self.devices[0]));
        let operands =
            node.operands().map(|operand| self.whole(operand, near)).collect::<Result<Vec<_>>>()?;
        self.repeat(id, &operands, node.shape(), device)
    }

    fn copy_once(&mut self, id: NodeId) -> Result<()> {
        let new = self.repeat_whole(id, None)?;
        let moved = |binding: Binding| Binding { storage: self.wholes[binding.storage.0][0], ..binding };
        self.new.nodes[new.0].binding = self.old.at(id).binding.map(moved);
        self.wholes[id.0].push(new);
        Ok(())
    }

    fn copy_everywhere(&mut self, id: NodeId) -> Result<()> {
        let copies = self.devices.clone().into_iter().map(|device| self.repeat_whole(id, Some(device)));
        self.wholes[id.0] = copies.collect::<Result<_>>()?;
        Ok(())
    }

    /// Has each device write the rows that it has into its own copy of a mirrored table, so that nothing travels.
    /// It gives whether the node is such a write.
    fn scatter_into_mirrors(&mut self, id: NodeId) -> Result<bool> {
        let (node, table) = (self.old.at(id), self.old.root(id));
        let (true, &Kind::Tensor(tensor), Some(BufferType::Mirrored(mirrors))) =
            (node.op().is_some_and(Op::keeps_destination), &table.kind, &table.buffer)
        else {
            return Ok(false);
        };
        if self.wholes[self.old.at(node.sources[0]).root.0].len() < 2 {
            return Ok(false);
        }
        for (slice, &device) in mirrors.iter().enumerate() {
            let copy = self.new.push(Kind::Slice { tensor, slice }, &[], table.dtype, table.shape())?;
            self.settle(copy, node.root, Some(device));
            let sources = node.sources.iter().map(|&source| self.whole(source, device));
            let mut operands = sources.collect::<Result<Vec<_>>>()?;
            operands.push(self.new.add_view(copy, View::Strided(node.layout))?);
            self.repeat(id, &operands, node.shape(), Some(device))?;
        }
        Ok(true)
    }

    /// Whether every device has a node's stored sources, and it follows from something that they all have.
    fn belongs_everywhere(&self, id: NodeId) -> bool {
        let node = self.old.at(id);
        let roots = || node.sources.iter().map(|&source| self.old.at(source).root);
        let is_mirrored = |root: NodeId| matches!(self.old.at(root).buffer, Some(BufferType::Mirrored(_)));
        !self.has_only_guests
            && node.written().is_none()
            && roots().all(|root| is_mirrored(root) || !self.is_stored(root))
            && (roots().any(|root| is_mirrored(root) || self.wholes[root.0].len() > 1)
                || roots().all(|root| self.old.at(root).kind == Kind::Input))
    }

    /// All of an old node: the copy on `device` if there is one, its pieces joined if need be.
    fn whole(&mut self, id: NodeId, device: DeviceId) -> Result<NodeId> {
        let (node, root) = (self.old.at(id), self.old.at(id).root);
        if let Some(cut) = self.cuts[root.0].clone().filter(|_| self.wholes[root.0].is_empty()) {
            let joined = self.join(root, &cut)?;
            self.wholes[root.0].push(joined);
        }
        let copies = &self.wholes[root.0];
        let own = self.devices.iter().position(|&own| own == device).and_then(|at| copies.get(at));
        let copy = *own.unwrap_or(&copies[0]);
        if id == root {
            return Ok(copy);
        }
        if let Some(&view) = self.views.get(&(id, copy)) {
            return Ok(view);
        }
        let view = self.new.add_view(copy, View::Strided(node.layout))?;
        self.views.insert((id, copy), view);
        Ok(view)
    }
}
