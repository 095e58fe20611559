//! Feed-forward neurons, which can be put in any order so that the important ones land in the finer slice.

use std::collections::{HashMap, HashSet};

use super::quality;
use crate::graph::{Class, Kind, Op};
use crate::{BufferType, Graph, NodeId, Role, SplitAxis, TensorSpec};

/// Tensors that have one row, column or element for each of the same neurons. Reordering all of them alike
/// changes no result, beyond rounding.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NeuronGroup {
    /// The matrix that reads the neurons, with a column for each.
    pub down: String,
    /// The matrices that make them, with a row for each.
    pub matrices: Vec<String>,
    /// The biases and gains, with an element for each.
    pub vectors: Vec<String>,
}

/// The groups of a graph: wherever only element-wise ops lie between some matrices and another, and nothing else
/// reads those tensors or the values in between.
pub fn neuron_groups(graph: &Graph) -> Vec<NeuronGroup> {
    let mut readers = vec![0; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|node| node.operands());
    operands.chain(graph.outputs.iter().copied()).for_each(|id| readers[id.0] += 1);
    let matmuls = graph.nodes.iter().filter(|node| node.op().is_some_and(is_dense_product));
    matmuls.filter_map(|node| trace(graph, &readers, node.sources[0], node.sources[1])).collect()
}

/// Experts keep their order.
fn is_dense_product(op: Op) -> bool {
    op.is_product() && !matches!(op, Op::MulMatId(_))
}

fn matrix_name(graph: &Graph, id: NodeId) -> Option<String> {
    let spec = graph.spec(id).filter(|spec| spec.role == Role::Matrix && spec.shape.rows() == spec.shape[1]);
    spec.map(|spec| spec.name.clone())
}

/// Follows the neurons `x`, which `down` reads, back to the tensors that make them.
fn trace(graph: &Graph, readers: &[usize], down: NodeId, x: NodeId) -> Option<NeuronGroup> {
    let mut group =
        NeuronGroup { down: matrix_name(graph, down)?, matrices: Vec::new(), vectors: Vec::new() };
    let neurons = graph.at(x).shape()[0];
    // By node: how many of its readers are inside the group.
    let mut inside = HashMap::from([(down, 1)]);
    let (mut pending, mut seen) = (vec![x], HashSet::new());
    while let Some(id) = pending.pop() {
        *inside.entry(id).or_default() += 1;
        let node = graph.at(id);
        if !seen.insert(id) {
            continue;
        }
        match node.kind {
            _ if node.binding.is_some() || node.destination.is_some() || node.shape()[0] != neurons => {
                return None;
            }
            Kind::Op(op) if matches!(op.class(), Class::Elementwise) => {
                // A source with rows of one value is the same for every neuron.
                pending.extend(node.sources.iter().filter(|&&source| graph.at(source).shape()[0] > 1));
            }
            Kind::Op(op) if is_dense_product(op) && !inside.contains_key(&node.sources[0]) => {
                group.matrices.push(matrix_name(graph, node.sources[0])?);
                inside.insert(node.sources[0], 1);
            }
            Kind::Tensor(tensor) if graph.tensors[tensor].role == Role::Weight => {
                group.vectors.push(graph.tensors[tensor].name.clone());
            }
            _ => return None,
        }
    }
    let is_private = inside.iter().all(|(id, &count)| readers[id.0] == count);
    (is_private && !group.matrices.is_empty()).then_some(group)
}

impl NeuronGroup {
    /// Whether the order matters once `down` is placed like this: it is cut by columns, into unequal types.
    /// A slice of a type with no quantiser must keep its blocks, so it rules out any other order.
    pub fn is_mixed(down: &TensorSpec) -> bool {
        let Some(BufferType::Split(split)) = &down.buffer else { return false };
        split.axis() == SplitAxis::Columns
            && split.sections() == 1
            && split.slices().iter().all(|slice| slice.dtype.has_quantizer())
            && split.slices().windows(2).any(|pair| pair[0].dtype != pair[1].dtype)
    }

    /// The order that gives the neurons with the highest `scores` to the finest slices of `down`, as
    /// [`WriteOptions`](crate::WriteOptions) takes it. Within a slice they stay in the order they had.
    ///
    /// `None` unless `down` [is mixed](Self::is_mixed) and has a column for each score.
    pub fn order(down: &TensorSpec, scores: &[f32]) -> Option<Vec<usize>> {
        let Some(BufferType::Split(split)) = &down.buffer else { return None };
        if !Self::is_mixed(down) || scores.len() != down.shape[0] || down.check().is_err() {
            return None;
        }
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut slices = split.slices().to_vec();
        slices.sort_by(|a, b| quality::squared_error(a.dtype).total_cmp(&quality::squared_error(b.dtype)));
        let (mut order, mut rest) = (vec![0; scores.len()], ranked.as_slice());
        for slice in slices {
            let own = &mut order[slice.range];
            own.copy_from_slice(rest.split_off(..own.len())?);
            own.sort_unstable();
        }
        Some(order)
    }
}
