//! Chooses the device that computes each node. Activations travel, and weights stay where they are, but for
//! [`Uploads`].

use super::Machine;
use super::experts::Uploads;
use crate::graph::Op;
use crate::{BufferType, DeviceId, Graph, NodeId};

/// The device of each node. Entries for nodes that compute nothing mean nothing.
pub(super) fn assign_devices(
    graph: &Graph,
    live: &[bool],
    machine: &Machine,
    uploads: &Uploads,
) -> Vec<DeviceId> {
    let mut pass = Assignment { graph, machine, uploads, devices: vec![None; graph.nodes.len()] };
    let computing: Vec<_> = graph.ids().filter(|&id| live[id.0] && graph.at(id).computes()).collect();
    for &id in &computing {
        pass.devices[id.0] = pass.anchor(id).or_else(|| pass.newest_source(id));
    }

    // Going backwards, free nodes join their readers.
    let mut readers = vec![Readers::None; graph.nodes.len()];
    for &id in computing.iter().rev() {
        let device = match (pass.devices[id.0], readers[id.0]) {
            (Some(_), Readers::AllOn(device)) if pass.is_cheap_to_move(id) => device,
            (Some(device), _) | (None, Readers::AllOn(device) | Readers::FirstOn(device)) => device,
            (None, Readers::None) => pass.any_holder(id),
        };
        pass.devices[id.0] = Some(device);
        for operand in graph.at(id).operands() {
            let readers = &mut readers[graph.at(operand).root.0];
            *readers = match *readers {
                Readers::None => Readers::AllOn(device),
                Readers::AllOn(others) if others == device => Readers::AllOn(device),
                _ => Readers::FirstOn(device),
            };
        }
    }
    pass.devices.into_iter().map(Option::unwrap_or_default).collect()
}

#[derive(Clone, Copy)]
enum Readers {
    None,
    AllOn(DeviceId),
    FirstOn(DeviceId),
}

struct Assignment<'a> {
    graph: &'a Graph,
    machine: &'a Machine,
    uploads: &'a Uploads,
    devices: Vec<Option<DeviceId>>,
}

impl Assignment<'_> {
    /// The one device that holds a node's bytes, if that is known and there is only one.
    fn home(&self, id: NodeId) -> Option<DeviceId> {
        let storage = self.graph.storage(id);
        match self.graph.at(storage).buffer {
            Some(BufferType::Host | BufferType::Mapped) => Some(self.machine.host),
            Some(BufferType::Device(device)) => Some(device),
            Some(BufferType::Mirrored(_) | BufferType::Split(_)) => None,
            None if self.graph.spec(storage).is_some() => Some(DeviceId(0)),
            None => self.devices[storage.0],
        }
    }

    fn is_stored(&self, id: NodeId) -> bool {
        self.graph.spec(self.graph.storage(id)).is_some()
    }

    /// The device that a node is tied to by a stored matrix or state, its own storage, or a stored source.
    fn anchor(&self, id: NodeId) -> Option<DeviceId> {
        let node = self.graph.at(id);
        let stored = || node.sources.iter().copied().filter(|&source| self.is_stored(source));
        let reads_matrix = node.op().is_some_and(Op::has_weight);
        let matrix = node.sources.first().filter(|&&source| reads_matrix && self.is_stored(source));
        let is_placed = node.buffer.is_some() || node.binding.is_some() || node.destination.is_some();
        // Experts that travel go to the card that the node is pinned to, or else to where its vectors are.
        let uploader = matrix.filter(|&&matrix| self.uploads.has(self.graph, matrix)).and_then(|&matrix| {
            let card = self.home(if is_placed { id } else { node.sources[1] })?;
            let is_host = |device| self.machine.target(device).is_host();
            (self.home(matrix).is_some_and(is_host) && !is_host(card)).then_some(card)
        });
        uploader
            .or_else(|| self.home(matrix.copied().or(node.state())?))
            .or_else(|| self.home(id).filter(|_| is_placed))
            .or_else(|| {
                let homes = stored().filter_map(|source| {
                    Some((self.graph.at(source).shape().elements(), self.home(source)?))
                });
                homes.max().map(|(_, device)| device)
            })
    }

    /// Where the most recently computed source is, as the older ones have probably been sent there.
    fn newest_source(&self, id: NodeId) -> Option<DeviceId> {
        let sources = self.graph.at(id).sources.iter();
        let home = |source| self.router_of(source).or_else(|| self.home(source));
        let homes = sources.filter_map(|&source| Some((self.graph.at(source).root, home(source)?)));
        homes.max().map(|(_, device)| device)
    }

    /// For a mix of experts: where they were chosen. Their layer goes on there, even if they are in main memory.
    fn router_of(&self, id: NodeId) -> Option<DeviceId> {
        let node = self.graph.root(id);
        matches!(node.op(), Some(Op::MulMatId(op)) if op.mixes).then(|| self.home(node.sources[2]))?
    }

    /// Whether sending its one source costs no more than sending its result. A layer's opening norm
    /// then runs on that layer's device, where it shares the residual's copy.
    fn is_cheap_to_move(&self, id: NodeId) -> bool {
        let node = self.graph.at(id);
        let elements = |id| self.graph.at(id).shape().elements();
        self.anchor(id).is_none() && matches!(node.sources[..], [source] if elements(source) <= elements(id))
    }

    /// A device that holds some of a node's operands, so that an idle one stays idle.
    fn any_holder(&self, id: NodeId) -> DeviceId {
        let buffers =
            self.graph.at(id).operands().chain([id]).filter_map(|id| self.graph.root(id).buffer.as_ref());
        buffers.flat_map(BufferType::devices).next().unwrap_or_default()
    }
}
