//! Adds computing nodes to a graph: an op, once its rules hold, and the nodes that lowering turns into several tasks.

use std::fmt;

use super::{BufferType, DeviceId, Graph, Kind, NodeId, Op, Role};
use crate::{DType, Result};

/// How the parts that several devices hold become one value on each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Combine {
    /// Added in the order of the devices.
    Sum,
    /// Each row is that row of every part, in the order of the devices.
    Join,
}

impl fmt::Display for Combine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "sum",
            Self::Join => "join",
        })
    }
}

impl Graph {
    /// Joins `parts` along `axis`. The result has their type if they share a plain one, or else `f32`.
    pub fn concat(&mut self, parts: &[NodeId], axis: usize) -> Result<NodeId> {
        parts.iter().try_for_each(|&part| self.node(part).map(drop))?;
        let Some(first) = parts.first().map(|&part| self.at(part)).filter(|_| axis < 4) else {
            return Err(self.next_error("concat", "it needs one or more parts, and an axis from 0 to 3"));
        };
        let nodes = || parts.iter().map(|&part| self.at(part));
        if nodes().any(|part| part.shape().with(axis, 0) != first.shape().with(axis, 0)) {
            return Err(self.rule_error(
                "concat",
                &format!("the parts may differ only along axis {axis}"),
                parts,
            ));
        }
        let one_type = nodes().all(|part| part.dtype == first.dtype);
        if !one_type && nodes().any(|part| part.dtype.is_integer()) {
            return Err(self.rule_error("concat", "integers join only with their own type", parts));
        }
        let dtype = if one_type && !first.dtype.is_quantized() { first.dtype } else { DType::F32 };
        let len = nodes().fold(0, |len: usize, part| len.saturating_add(part.shape()[axis]));
        self.push(Kind::Concat { axis }, parts, dtype, first.shape().with(axis, len))
    }

    /// The sum of `parts` on each of `devices`, with the same bits on all. It is the exchange of `tensor` mode, for a
    /// frontend that cuts its own model.
    ///
    /// The parts are contiguous `f32` nodes of one shape. Each is [pinned](Self::pin) to its own one of the devices,
    /// or is a view of such a node, and they are in the devices' order. A device may have none.
    pub fn all_reduce(&mut self, parts: &[NodeId], devices: &[DeviceId]) -> Result<NodeId> {
        let nodes = parts.iter().map(|&part| self.node(part)).collect::<Result<Vec<_>>>()?;
        let refuse = |rule: &str| Err(self.rule_error("all_reduce", rule, parts));
        let Some(shape) = nodes.first().map(|first| first.shape()) else {
            return refuse("it needs one or more parts");
        };
        if !nodes.iter().all(|it| it.dtype == DType::F32 && it.shape() == shape && it.layout.is_contiguous())
        {
            return refuse("the parts must be contiguous f32 of one shape");
        }
        if let Err(reason) = BufferType::Mirrored(devices.to_vec()).check(DType::F32, shape) {
            return refuse(&reason);
        }
        let mut homes = devices.iter().map(|&device| Some(BufferType::Device(device)));
        if !parts.iter().all(|&part| homes.any(|home| home == self.root(part).buffer)) {
            return refuse("each part must be pinned to its own one of the devices, in their order");
        }
        self.exchange(Combine::Sum, parts, devices)
    }

    /// Combines `parts` on each of `devices`. They are `f32` nodes of one shape, each pinned to its own one of those
    /// devices, and in their order.
    pub(crate) fn exchange(
        &mut self,
        combine: Combine,
        parts: &[NodeId],
        devices: &[DeviceId],
    ) -> Result<NodeId> {
        let part = self.at(parts[0]).shape();
        let shape = if combine == Combine::Join { part.with(0, part[0] * parts.len()) } else { part };
        let id = self.push(Kind::Exchange(combine), parts, DType::F32, shape)?;
        self.nodes[id.0].buffer = Some(BufferType::Mirrored(devices.to_vec()));
        Ok(id)
    }

    pub(crate) fn add_op(
        &mut self,
        op: Op,
        sources: &[NodeId],
        destination: Option<NodeId>,
    ) -> Result<NodeId> {
        let signature = |id: NodeId| self.node(id).map(|node| (node.dtype, node.shape()));
        let operands = || sources.iter().copied().chain(destination);
        let signatures = operands().map(signature).collect::<Result<Vec<_>>>()?;
        let written = destination.or(sources.last().copied().filter(|_| op.updates_state()));
        let (dtype, shape) = op
            .result(&signatures)
            .and_then(|result| written.map_or(Ok(()), |id| self.check_writable(id)).map(|()| result))
            .map_err(|rule| self.rule_error(&op.to_string(), rule, &operands().collect::<Vec<_>>()))?;
        let id = self.push(Kind::Op(op), sources, dtype, shape)?;
        if let Some(destination) = destination {
            let (root, layout) = (self.at(destination).root, self.at(destination).layout);
            let node = &mut self.nodes[id.0];
            (node.destination, node.root, node.layout) = (Some(destination), root, layout);
        }
        Ok(id)
    }

    fn check_writable(&self, destination: NodeId) -> Result<(), &'static str> {
        let node = self.at(destination);
        if self.at(node.root).kind == Kind::Input {
            Err("an input is read-only")
        } else if self.spec(node.root).is_some_and(|spec| spec.role != Role::State) {
            Err("a weight is read-only; give the destination the role State")
        } else if !node.layout.is_injective() {
            Err("the destination's strides make its elements overlap")
        } else {
            Ok(())
        }
    }
}
