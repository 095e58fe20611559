//! Nodes that exist as pieces on several devices, and how ops are computed piece by piece.

use std::ops::Range;

use super::Rewrite;
use crate::graph::Kind;
use crate::sched::tensor::cuts::{operand_axes, repeats, rescale};
use crate::{BufferType, DeviceId, NodeId, Result, Split};

/// A node as pieces along one axis, in order. As in a [`Split`], the axis is one or more sections that
/// are cut alike, and a piece has its range of each.
#[derive(Clone)]
pub(super) struct Cut {
    axis: usize,
    pub sections: usize,
    pub pieces: Vec<Piece>,
}

#[derive(Clone)]
pub(super) struct Piece {
    /// Where it is computed on, which for uploaded experts is not where it is stored.
    pub device: DeviceId,
    pub range: Range<usize>,
    pub node: NodeId,
}

/// What one piece needs of an operand.
pub(super) struct Share {
    pub axis: usize,
    pub sections: usize,
    pub range: Range<usize>,
}

impl Rewrite<'_> {
    pub(super) fn cut_along(&self, id: NodeId, axis: usize) -> Option<&Cut> {
        self.cuts[id.0].as_ref().filter(|cut| cut.axis == axis)
    }

    pub(super) fn slices(&mut self, id: NodeId, tensor: usize, split: &Split) -> Result<Cut> {
        let is_card = |&device: &DeviceId| !self.machine.target(device).is_host();
        let holders = split.slices().iter().map(|slice| slice.device).chain(self.devices.iter().copied());
        let uploader = holders.into_iter().find(is_card).filter(|_| self.uploads.has(self.old, id));
        let mut pieces = Vec::new();
        for (index, slice) in split.slices().iter().enumerate() {
            let shape = split.slice_shape(self.old.at(id).shape(), slice);
            let node = self.new.push(Kind::Slice { tensor, slice: index }, &[], slice.dtype, shape)?;
            self.settle(node, id, Some(slice.device));
            let device = uploader.filter(|_| slice.device == self.machine.host).unwrap_or(slice.device);
            pieces.push(Piece { device, range: slice.range.clone(), node });
        }
        Ok(Cut { axis: split.axis().index(), sections: split.sections(), pieces })
    }

    /// Puts an old node's pieces together on the main device.
    pub(super) fn join(&mut self, id: NodeId, cut: &Cut) -> Result<NodeId> {
        let mut parts = Vec::new();
        for section in 0..cut.sections {
            for Piece { range, node, .. } in &cut.pieces {
                parts.push(self.narrow(
                    *node,
                    cut.axis,
                    section * range.len()..(section + 1) * range.len(),
                )?);
            }
        }
        let (dtype, shape) = (self.old.at(id).dtype, self.old.at(id).shape());
        let joined = self.new.push(Kind::Concat { axis: cut.axis }, &parts, dtype, shape)?;
        self.settle(joined, id, Some(self.devices[0]));
        Ok(joined)
    }

    fn narrow(&mut self, new: NodeId, axis: usize, range: Range<usize>) -> Result<NodeId> {
        if range.len() == self.new.at(new).shape()[axis] {
            Ok(new)
        } else {
            self.new.narrow(new, axis, range)
        }
    }

    /// A share of an old node for `device` to read. `None` if that would move part of a split tensor.
    pub(super) fn part(&mut self, id: NodeId, share: &Share, device: DeviceId) -> Result<Option<NodeId>> {
        let Share { axis, sections, ref range } = *share;
        let is_split = matches!(self.old.root(id).buffer, Some(BufferType::Split(_)));
        let cut = self.cut_along(id, axis).filter(|cut| cut.sections == sections);
        let holder = cut.into_iter().flat_map(|cut| &cut.pieces).find(|piece| {
            piece.range.start <= range.start
                && range.end <= piece.range.end
                && (piece.device == device || !is_split)
        });
        let (from, held) = match holder {
            Some(piece) => (piece.node, piece.range.clone()),
            None if is_split => return Ok(None),
            None => (self.whole(id, device)?, 0..self.old.at(id).shape()[axis] / sections),
        };
        if held == *range {
            return Ok(Some(from));
        }
        let starts = (0..sections).map(|section| section * held.len() + range.start - held.start);
        let parts = starts
            .map(|start| self.narrow(from, axis, start..start + range.len()))
            .collect::<Result<Vec<_>>>()?;
        if let [only] = parts[..] {
            return Ok(Some(only));
        }
        let joined = self.new.concat(&parts, axis)?;
        self.settle(joined, id, Some(device));
        Ok(Some(joined))
    }

    /// The pieces of a range along the very axis that `source` is cut on.
    pub(super) fn narrow_pieces(
        &mut self,
        source: NodeId,
        axis: usize,
        kept: &Range<usize>,
    ) -> Result<Option<Cut>> {
        let Some(cut) = self.cut_along(source, axis).cloned().filter(|_| !kept.is_empty()) else {
            return Ok(None);
        };
        // What is kept must be whole sections, or lie within one.
        let len = self.old.at(source).shape()[axis] / cut.sections;
        let sections = kept.start / len..kept.end.div_ceil(len);
        let within = kept.start % len..kept.end - (sections.end - 1) * len;
        if sections.len() > 1 && within != (0..len) {
            return Ok(None);
        }
        let mut pieces = Vec::new();
        for Piece { device, range, node } in cut.pieces {
            let shared = range.start.max(within.start)..range.end.min(within.end);
            if !shared.is_empty() {
                let start = sections.start * range.len() + shared.start - range.start;
                let node = self.narrow(node, axis, start..start + sections.len() * shared.len())?;
                pieces.push(Piece {
                    device,
                    range: shared.start - within.start..shared.end - within.start,
                    node,
                });
            }
        }
        Ok(Some(Cut { axis, sections: sections.len(), pieces }))
    }

    /// Computes a node piece by piece, following the cut of one of its operands.
    pub(super) fn in_pieces(&mut self, id: NodeId) -> Result<Option<Cut>> {
        let node = self.old.at(id);
        let operands: Vec<_> = node.operands().collect();
        // One piece might overwrite what the next is to read.
        let shares_storage = |written| {
            operands.iter().filter(|&&other| self.old.at(other).root == self.old.at(written).root).count() > 1
        };
        if node.written().is_some_and(shares_storage) {
            return Ok(None);
        }
        // What is written or stored can't move, so it leads.
        let cuts = operands
            .iter()
            .enumerate()
            .filter_map(|(index, operand)| Some((index, self.cuts[operand.0].as_ref()?)));
        let Some((lead, leading)) = cuts.max_by_key(|&(index, _)| (self.is_stored(operands[index]), index))
        else {
            return Ok(None);
        };
        let mut candidates = (0..4).filter_map(|axis| Some((axis, operand_axes(self.old, id, axis)?)));
        let Some((axis, axes)) = candidates.find(|(_, axes)| axes[lead] == Some(leading.axis)) else {
            return Ok(None);
        };

        let (old, leading) = (self.old, leading.clone());
        let (sections, lead_len) =
            (leading.sections, old.at(operands[lead]).shape()[leading.axis] / leading.sections);
        let share = |piece: &Piece, of: NodeId, axis: usize, repeats: usize| {
            let (len, own) = (old.at(of).shape()[axis], sections / repeats);
            if !sections.is_multiple_of(repeats) || len == 0 || !len.is_multiple_of(own) {
                return None;
            }
            Some(Share { axis, sections: own, range: rescale(&piece.range, lead_len, len / own)? })
        };
        let mut plans = Vec::new();
        for piece in &leading.pieces {
            let mut parts = Vec::new();
            for (index, (&operand, cut)) in operands.iter().zip(&axes).enumerate() {
                let part = match cut.map(|cut| share(piece, operand, cut, repeats(old, id, index))) {
                    None => Some(self.whole(operand, piece.device)?),
                    Some(Some(share)) => self.part(operand, &share, piece.device)?,
                    Some(None) => None,
                };
                let Some(part) = part else { return Ok(None) };
                parts.push(part);
            }
            let Some(own) = share(piece, id, axis, 1) else { return Ok(None) };
            plans.push((piece.device, own.range, parts));
        }
        // A view or cast is refused if a piece's strides or blocks don't allow what the whole allowed.
        let pieces = plans.into_iter().map(|(device, range, parts)| {
            let shape = node.shape().with(axis, range.len() * sections);
            Some(Piece { device, range, node: self.repeat(id, &parts, shape, Some(device)).ok()? })
        });
        Ok(pieces.collect::<Option<_>>().map(|pieces| Cut { axis, sections, pieces }))
    }
}
