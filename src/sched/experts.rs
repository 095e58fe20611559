//! Which of a graph's tensors belong to experts, and which of those a long prompt takes to a card.

use super::Machine;
use crate::graph::{Kind, Op};
use crate::{Graph, NodeId};

/// An expert in main memory is uploaded if it has this many tokens for each bit of a weight. A desktop's CPU does
/// about 2e11 multiply-adds a second, and a link of 8 GB/s carries 6.4e10 bits.
const TOKENS_PER_BIT: f64 = 3.0;

/// How a graph reads a tensor that has a matrix, or a row of biases, for each expert.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertUse {
    pub is_bias: bool,
    /// The fraction of the experts that a token chooses.
    pub chosen: f64,
    pub tokens: usize,
}

/// By tensor.
pub(crate) fn expert_uses(graph: &Graph) -> Vec<Option<ExpertUse>> {
    let mut uses = vec![None; graph.tensors.len()];
    for node in &graph.nodes {
        let Some(Op::MulMatId(op)) = node.op() else { continue };
        let [chosen, tokens, ..] = graph.at(node.sources[2]).shape().dims();
        let bias = node.sources.last().filter(|_| op.has_bias);
        for (&source, is_bias) in [(&node.sources[0], false)].into_iter().chain(bias.map(|bias| (bias, true)))
        {
            let Some(tensor) = tensor_behind(graph, source) else { continue };
            let own = ExpertUse { is_bias, chosen: (chosen as f64 / op.all as f64).min(1.0), tokens };
            let known = uses[tensor].get_or_insert(own);
            known.tokens = known.tokens.max(tokens);
        }
    }
    uses
}

fn tensor_behind(graph: &Graph, id: NodeId) -> Option<usize> {
    match graph.root(id).kind {
        Kind::Tensor(tensor) | Kind::Slice { tensor, .. } => Some(tensor),
        _ => None,
    }
}

/// The experts' matrices whose parts in main memory are to be multiplied on a card. With so many tokens nearly every
/// expert is chosen, so all of them travel, and can start before the router has run.
pub(super) struct Uploads(Vec<bool>);

impl Uploads {
    pub fn of(graph: &Graph, machine: &Machine, is_allowed: bool) -> Self {
        let uses: Vec<_> = expert_uses(graph).into_iter().map(|own| own.filter(|own| !own.is_bias)).collect();
        // One figure serves all, so that a layer's matrices go together and its neurons needn't cross the link.
        let banks = graph.tensors.iter().zip(&uses).filter(|(_, own)| own.is_some());
        let parts =
            banks.flat_map(|(spec, _)| machine.parts(spec)).filter(|part| part.device == machine.host);
        let [bits, values] = parts.fold([0.0; 2], |[bits, values], part| {
            [bits + 8.0 * part.bytes() as f64, values + part.shape.elements() as f64]
        });
        let is_worth = |own: ExpertUse| own.chosen * own.tokens as f64 * values > TOKENS_PER_BIT * bits;
        Self(uses.into_iter().map(|own| is_allowed && own.is_some_and(is_worth)).collect())
    }

    /// Whether the tensor behind a node is one of them.
    pub fn has(&self, graph: &Graph, id: NodeId) -> bool {
        tensor_behind(graph, id).is_some_and(|tensor| self.0[tensor])
    }
}
