//! The nodes whose parts on several devices become one value on all of them.

use super::Rewrite;
use crate::graph::{Combine, Kind, Op};
use crate::{BufferType, DeviceId, NodeId, Result};

impl Rewrite<'_> {
    /// Adds partial results on every device, in one order so that all get the same bits.
    pub(super) fn sum_everywhere(
        &mut self,
        id: NodeId,
        partials: &[(DeviceId, NodeId)],
    ) -> Result<Vec<NodeId>> {
        // The results of a guest, which has only experts, are added last on the first device that has any of its own.
        let devices = if self.has_only_guests { vec![partials[0].0] } else { self.devices.clone() };
        let is_guest = |device| !devices.contains(device);
        let home =
            partials.iter().map(|(device, _)| device).find(|device| !is_guest(device)).unwrap_or(&devices[0]);
        let mut parts = Vec::new();
        for &device in &devices {
            let guests = partials.iter().filter(|(other, _)| device == *home && is_guest(other));
            let mut own =
                partials.iter().filter(|partial| partial.0 == device).chain(guests).map(|partial| partial.1);
            let Some(mut sum) = own.next() else { continue };
            for term in own {
                sum = self.new.add(sum, term)?;
                self.settle(sum, id, Some(device));
            }
            if self.new.at(sum).buffer != Some(BufferType::Device(device)) {
                sum = self.new.contiguous(sum)?;
                self.settle(sum, id, Some(device));
            }
            parts.push(sum);
        }
        Ok(vec![self.exchange(id, Combine::Sum, &parts)?; self.devices.len()])
    }

    /// The greatest of a row that is in pieces are among the greatest of each piece, so only those travel.
    /// `None` for any other node, and where a device has several pieces or one that is too short.
    pub(super) fn top_k_everywhere(&mut self, id: NodeId) -> Result<Option<Vec<NodeId>>> {
        let node = self.old.at(id);
        let Kind::Op(Op::TopK { count, first, of_pairs: false }) = node.kind else { return Ok(None) };
        let Some(cut) = self.cut_along(node.sources[0], 0).filter(|cut| cut.sections == 1) else {
            return Ok(None);
        };
        let piece_on = |device: &DeviceId| cut.pieces.iter().find(|piece| piece.device == *device).cloned();
        let pieces: Vec<_> = self.devices.iter().filter_map(piece_on).collect();
        if pieces.len() < cut.pieces.len() || pieces.iter().any(|piece| piece.range.len() < count) {
            return Ok(None);
        }
        let mut parts = Vec::new();
        for piece in pieces {
            let op = Op::TopK { count, first: first + piece.range.start, of_pairs: false };
            parts.push(self.op_on(id, op, piece.node, piece.device)?);
        }
        let candidates = self.exchange(id, Combine::Join, &parts)?;
        let op = Op::TopK { count, first: 0, of_pairs: true };
        let copies = self.devices.clone().into_iter().map(|device| self.op_on(id, op, candidates, device));
        copies.collect::<Result<_>>().map(Some)
    }

    fn op_on(&mut self, id: NodeId, op: Op, source: NodeId, device: DeviceId) -> Result<NodeId> {
        let new = self.new.add_op(op, &[source], None)?;
        self.settle(new, id, Some(device));
        Ok(new)
    }

    fn exchange(&mut self, id: NodeId, combine: Combine, parts: &[NodeId]) -> Result<NodeId> {
        if self.devices.len() == 1 {
            return Ok(parts[0]);
        }
        let new = self.new.exchange(combine, parts, &self.devices)?;
        self.new.nodes[new.0].name = self.old.at(id).name.clone();
        Ok(new)
    }
}
