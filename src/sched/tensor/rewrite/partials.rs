//! Nodes that exist as partial results of full size, one for each slice, which add up to the node's value.

use std::ops::Range;

use super::Rewrite;
use super::pieces::{Cut, Piece, Share};
use crate::graph::{Class, Op};
use crate::{BinaryOp, DeviceId, NodeId, Result};

#[derive(Clone)]
pub(super) struct Partials {
    pub terms: Vec<(DeviceId, NodeId)>,
    dealt: Option<Dealing>,
}

/// Whole experts that are dealt out. Each element of a product with them is zero in all terms but one.
#[derive(Clone, PartialEq)]
struct Dealing {
    /// The old node of the chosen experts.
    indices: NodeId,
    /// For each term: where it is, and of which experts.
    hands: Vec<(DeviceId, Range<usize>)>,
}

impl Rewrite<'_> {
    /// Whether a node's only reader might do its work on partial results, so that their sum can wait.
    pub(super) fn may_stay_partial(&self, id: NodeId, partials: &Partials) -> bool {
        match self.only_readers[id.0].and_then(|reader| self.old.at(reader).op()) {
            Some(Op::Binary(BinaryOp::Add)) => true,
            Some(Op::Glu(_) | Op::MulMatId(_)) => partials.dealt.is_some(),
            _ => false,
        }
    }

    /// A node's partial results, if it can be made from those of its sources with no exchange.
    pub(super) fn continued_partials(&mut self, id: NodeId) -> Result<Option<Partials>> {
        let node = self.old.at(id);
        let (Some(op), &[a, b, ..]) = (node.op(), &node.sources[..]) else { return Ok(None) };
        let is_alike = self.old.at(a).shape() == self.old.at(b).shape();
        Ok(match (op, self.waiting[a.0].clone(), self.waiting[b.0].clone()) {
            // Such as routed experts and a shared one.
            (Op::Binary(BinaryOp::Add), Some(a), Some(b)) if is_alike => {
                Some(Partials { terms: [a.terms, b.terms].concat(), dealt: None })
            }
            // Every GLU makes zero of two zeros.
            (Op::Glu(_), Some(gate), Some(up)) if gate.dealt.is_some() && gate.dealt == up.dealt => {
                let terms = gate.terms.iter().zip(up.terms).map(|(&(device, gate), (_, up))| {
                    Ok((device, self.repeat(id, &[gate, up], node.shape(), Some(device))?))
                });
                Some(Partials { terms: terms.collect::<Result<_>>()?, dealt: gate.dealt })
            }
            (Op::MulMatId(_), None, Some(x)) if x.dealt.is_some() && x.dealt == self.dealing(id) => {
                self.dealt_products(id, Some(&x))?
            }
            _ => None,
        })
    }

    /// The partial results of a matrix cut by columns, a table cut by rows, or experts that are dealt out whole.
    pub(super) fn partials(&mut self, id: NodeId) -> Result<Option<Partials>> {
        let node = self.old.at(id);
        let Some(op) = node.op() else { return Ok(None) };
        let (cut, table) = match op.class() {
            Class::Product if self.dealing(id).is_some() => return self.dealt_products(id, None),
            Class::Product => (self.cut_along(node.sources[0], 0), None),
            Class::Gather(table) => {
                let cut = self.cut_along(node.sources[0], 1);
                (cut.filter(|cut| cut.sections == 1 && !node.dtype.is_integer()), Some(table))
            }
            Class::Elementwise | Class::Scatter(_) | Class::Recurrent | Class::Copy | Class::General => {
                return Ok(None);
            }
        };
        let Some(Cut { sections, pieces, .. }) = cut.cloned() else { return Ok(None) };
        let mut terms = Vec::new();
        for piece in pieces {
            let (device, range) = (piece.device, piece.range.clone());
            let (op, other) = match table {
                Some(table) => (table.op_from(range.start), Some(self.whole(node.sources[1], device)?)),
                None => (
                    op.on_slice(0, range.start),
                    self.part(node.sources[1], &Share { axis: 0, sections, range }, device)?,
                ),
            };
            let Some(other) = other else { return Ok(None) };
            terms.push((device, self.term(id, op, &piece, other)?));
        }
        Ok(Some(Partials { terms, dealt: None }))
    }

    /// How a product's experts are dealt out, if they are.
    fn dealing(&self, id: NodeId) -> Option<Dealing> {
        let node = self.old.at(id);
        let cut =
            self.cut_along(node.sources[0], 2).filter(|_| matches!(node.op(), Some(Op::MulMatId(_))))?;
        let hands = cut.pieces.iter().map(|piece| (piece.device, piece.range.clone())).collect();
        Some(Dealing { indices: node.sources[2], hands })
    }

    /// Has each device multiply by the experts that it has: its own term of `x`, or else all of the second source.
    fn dealt_products(&mut self, id: NodeId, x: Option<&Partials>) -> Result<Option<Partials>> {
        let node = self.old.at(id);
        let (Some(op @ Op::MulMatId(form)), Some(cut)) = (node.op(), self.cuts[node.sources[0].0].clone())
        else {
            return Ok(None);
        };
        let mut terms = Vec::new();
        for (at, piece) in cut.pieces.iter().enumerate() {
            let x = x.map_or_else(|| self.whole(node.sources[1], piece.device), |x| Ok(x.terms[at].1))?;
            terms.push((piece.device, self.term(id, op.on_slice(2, piece.range.start), piece, x)?));
        }
        Ok(Some(Partials { terms, dealt: self.dealing(id).filter(|_| !form.mixes) }))
    }

    /// `op`, in the place of the node's own, on a slice and what it is to meet.
    fn term(&mut self, id: NodeId, op: Op, slice: &Piece, other: NodeId) -> Result<NodeId> {
        let mut sources = vec![slice.node, other];
        for &further in op.further(&self.old.at(id).sources) {
            sources.push(self.whole(further, slice.device)?);
        }
        let term = self.new.add_op(op, &sources, None)?;
        self.settle(term, id, Some(slice.device));
        Ok(term)
    }
}
