//! Mixtures of experts: choosing a few for each token, and products with the chosen ones' matrices.

use smallvec::smallvec;

use super::definition::*;
use crate::{DType, Graph, NodeId, Result};

/// Which logits a token's shares are the softmax of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Routing {
    /// Those of the chosen experts, so that the shares add up to 1.
    #[default]
    AmongChosen,
    /// Those of all the experts.
    AmongAll,
}

/// The experts that each token goes to. Both nodes are `[chosen, tokens]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Their `i32` indices.
    pub experts: NodeId,
    /// What each one's result is multiplied by.
    pub shares: NodeId,
}

impl Graph {
    /// The `i32` indices of the `count` greatest elements of each row, in the order of [`top_k`](Self::top_k).
    pub fn top_k_indices(&mut self, x: NodeId, count: usize) -> Result<NodeId> {
        self.add_op(Op::TopKIndices { count }, &[x], None)
    }

    /// Chooses for each token the `count` experts with the greatest `logits` `[experts, tokens]`. Of equal logits the
    /// first is chosen. NaN is greater than any number, and makes the token's shares NaN.
    pub fn route(&mut self, logits: NodeId, count: usize, routing: Routing) -> Result<Route> {
        let experts = self.top_k_indices(logits, count)?;
        Ok(Route { experts, shares: self.add_op(Op::ExpertShares(routing), &[logits, experts], None)? })
    }

    /// Multiplies each token by the matrices that it chose. `w` `[k, m, all]`, `x` `[k, 1 or chosen, tokens]` and the
    /// `i32` `experts` `[chosen, tokens]` give `[m, chosen, tokens]`. `bias` `[m, all]` has a row for each expert.
    ///
    /// Only the chosen matrices are read. An index that names none gives zeros.
    pub fn mul_mat_id(
        &mut self,
        w: NodeId,
        x: NodeId,
        experts: NodeId,
        bias: Option<NodeId>,
    ) -> Result<NodeId> {
        let form = MulMatId { first: 0, all: self.shape(w)?[2], mixes: false, has_bias: bias.is_some() };
        let sources: Vec<_> = [w, x, experts].into_iter().chain(bias).collect();
        self.add_op(Op::MulMatId(form), &sources, None)
    }

    /// As [`mul_mat_id`](Self::mul_mat_id), with each token's results multiplied by their shares and added up, which
    /// gives `[m, tokens]`. In `tensor` mode that sum is all that the devices exchange.
    pub fn mix_experts(
        &mut self,
        w: NodeId,
        x: NodeId,
        route: Route,
        bias: Option<NodeId>,
    ) -> Result<NodeId> {
        let form = MulMatId { first: 0, all: self.shape(w)?[2], mixes: true, has_bias: bias.is_some() };
        let sources: Vec<_> = [w, x, route.experts, route.shares].into_iter().chain(bias).collect();
        self.add_op(Op::MulMatId(form), &sources, None)
    }
}

pub(super) struct TopKIndices {
    pub count: usize,
}

impl Definition for TopKIndices {
    fn properties(&self) -> Properties {
        Properties { name: "top_k_indices", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let x = real(operands[0])?;
        need(x[0] <= i32::MAX as usize, "rows must hold at most 2^31 - 1 elements")?;
        need((1..=x[0]).contains(&self.count), "the count must be from 1 to the length of a row")?;
        Ok((DType::I32, x.with(0, self.count)))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}

impl Definition for Routing {
    fn properties(&self) -> Properties {
        Properties { name: "expert_shares", class: Class::General, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        Ok((DType::F32, operands[1].1))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.whole_rows()
    }
}

/// The sources are `w`, `x`, the experts' indices, their shares if it `mixes`, and the bias if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MulMatId {
    /// The index of the expert that `w` starts with. The bias has every expert's row in any case.
    pub first: usize,
    /// How many experts there are, on all devices together.
    pub all: usize,
    pub mixes: bool,
    pub has_bias: bool,
}

impl Op {
    /// A product for the slice of its weight that starts at `start` along `axis`. Of the slices of columns only the
    /// first adds the bias, and a slice of experts goes by their own indices.
    pub fn on_slice(self, axis: usize, start: usize) -> Self {
        match (self, axis) {
            (Self::MulMatId(op), 0) => Self::MulMatId(MulMatId { has_bias: op.has_bias && start == 0, ..op }),
            (Self::MulMatId(op), 2) => Self::MulMatId(MulMatId { first: op.first + start, ..op }),
            _ => self,
        }
    }

    /// Whether its last source is a bias, whose columns go with the rows of its weight.
    pub fn has_bias(self) -> bool {
        matches!(self, Self::MulMatId(op) if op.has_bias)
    }

    /// The sources after the second that it reads, of those of the op that it is [a slice](Self::on_slice) of.
    pub fn further<T>(self, sources: &[T]) -> &[T] {
        match self {
            Self::MulMatId(op) => &sources[2..3 + usize::from(op.mixes) + usize::from(op.has_bias)],
            _ => &sources[2..],
        }
    }
}

impl Definition for MulMatId {
    fn properties(&self) -> Properties {
        let name = if self.mixes { "mix_experts" } else { "mul_mat_id" };
        Properties { name, class: Class::Product, cost: Cost::Products }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let (w, x, (index_type, experts)) = (real(operands[0])?, real(operands[1])?, operands[2]);
        let [chosen, tokens, ..] = experts.dims();
        need(w[0] == x[0] && w[0] > 0, "the rows of the first two must have one length, above 0")?;
        need(w[2] > 0 && w[3] == 1, "the matrices must be [k, m, experts], with one or more experts")?;
        need(
            index_type == DType::I32 && chosen > 0 && experts == [chosen, tokens].into(),
            "the indices must be i32 [chosen, tokens], with one or more chosen",
        )?;
        need(
            [1, chosen].into_iter().any(|rows| x == [x[0], rows, tokens].into()),
            "the second must be [k, 1 or chosen, tokens]",
        )?;
        need(!self.mixes || real(operands[3])? == experts, "there must be a share for each index")?;
        if self.has_bias {
            let bias = real(operands[operands.len() - 1])?;
            need(
                bias == [w[1], self.all].into(),
                "the bias must have a row of the result's length for each expert",
            )?;
        }
        Ok((DType::F32, if self.mixes { [w[1], tokens].into() } else { [w[1], chosen, tokens].into() }))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        let mut axes: OperandAxes = smallvec![Some(1), None, None];
        axes.extend(self.mixes.then_some(None));
        axes.extend(self.has_bias.then_some(Some(0)));
        (cut.axis == 0).then_some(axes)
    }
}
