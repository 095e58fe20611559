//! Graphs of some of a model's layers, so that a change to one matrix needn't run those before it again.

use std::ops::Range;

use super::{Cache, Model};
use crate::{DType, Graph, NodeId, Result};

/// Matrices that read the same input, such as a layer's Q, K and V.
pub(crate) struct Siblings {
    /// The first layer that they have an effect on.
    pub layer: usize,
    pub names: Vec<String>,
    input: NodeId,
}

/// The layers to build, and what building them has shown.
pub(super) struct Excerpt {
    layers: Range<usize>,
    input: Option<NodeId>,
    siblings: Vec<Siblings>,
}

impl Excerpt {
    /// The layers to build, and what the first of them reads. That is `embeddings` only for the model's first.
    pub fn enter(&mut self, graph: &mut Graph, embeddings: NodeId) -> Result<(Range<usize>, NodeId)> {
        if self.layers.start > 0 {
            self.input = Some(graph.input("residual", DType::F32, graph.shape(embeddings)?)?);
        }
        Ok((self.layers.clone(), self.input.unwrap_or(embeddings)))
    }

    /// Notes that a matrix reads `input`.
    pub fn observe(&mut self, layer: Option<usize>, input: NodeId, name: &str) {
        match self.siblings.iter_mut().find(|siblings| siblings.input == input) {
            Some(siblings) => siblings.names.push(name.into()),
            None => {
                self.siblings.push(Siblings { layer: layer.unwrap_or(0), names: vec![name.into()], input })
            }
        }
    }
}

/// Where an excerpt ends.
#[derive(Clone, Copy)]
pub(crate) enum End {
    /// With what its layer gives for each token.
    Layer,
    /// With the logits after this many of the last tokens.
    Logits(usize),
}

/// A graph as [`Model::graph`] makes them, that may begin and end at any layer.
pub(crate) struct ExcerptGraph {
    pub graph: Graph,
    pub tokens: NodeId,
    pub positions: NodeId,
    /// The first layer and the input for what it reads, unless that is the model's first.
    pub start: Option<(usize, NodeId)>,
    pub output: NodeId,
    pub siblings: Vec<Siblings>,
}

impl Model {
    /// The graph from `layer` to `end`. It begins earlier if it must.
    pub(crate) fn excerpt(
        &self,
        cache: Cache,
        tokens: usize,
        layer: usize,
        end: End,
    ) -> Result<ExcerptGraph> {
        let first = self.parts().architecture.first_needed(layer);
        let (layers, rows) = match end {
            End::Layer => (first..layer + 1, tokens),
            End::Logits(rows) => (first..self.config().layers, rows),
        };
        let mut graph = Graph::new();
        let mut net = self.simple_net(&mut graph, cache, tokens, rows)?;
        net.excerpt = Some(Excerpt { layers, input: None, siblings: Vec::new() });
        let logits = net.forward()?.logits;
        let output = net.every_row.filter(|_| matches!(end, End::Layer)).unwrap_or(logits);
        let (tokens, positions) = (net.tokens, net.positions);
        let (input, siblings) = net.excerpt.map(|own| (own.input, own.siblings)).unwrap_or_default();
        graph.output(output)?;
        Ok(ExcerptGraph {
            graph,
            tokens,
            positions,
            start: input.map(|input| (first, input)),
            output,
            siblings,
        })
    }
}
