//! Feed-forward neurons, which can be put in any order so that the important ones land in the finer slice.

use std::collections::{HashMap, HashSet};

use super::{Workload, quality};
use crate::graph::{Class, Kind, Op};
use crate::{BufferType, DeviceId, Graph, NodeId, Role, Slice, SplitAxis, TensorSpec};

/// The most important neuron in this many counts as the next. Some fire hugely at a text's first position, and nowhere else.
const OUTLIERS: usize = 20;
/// A down matrix with fewer bits loses too much by being rounded again to be reordered for the other matrices' sake.
const REORDERABLE_BITS: f64 = 8.0;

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

/// The slices of a down matrix, if its neurons can be put in any order. A slice of a type with no quantiser must keep its
/// blocks, so it rules that out.
fn column_slices(down: &TensorSpec) -> Option<&[Slice]> {
    let Some(BufferType::Split(split)) = &down.buffer else { return None };
    let is_free = split.slices().iter().all(|slice| slice.dtype.has_quantizer());
    (split.axis() == SplitAxis::Columns && split.sections() == 1 && is_free).then(|| split.slices())
}

/// Those slices, the one whose neurons have the least error in `down` and `others` first. `None` if all are alike.
fn finest_first(down: &TensorSpec, others: &[&TensorSpec]) -> Option<Vec<Slice>> {
    let others = others.iter().filter(|_| down.dtype.bits_per_value() >= REORDERABLE_BITS);
    let error = |own: &Slice| {
        let alike = others.clone().filter_map(|other| match &other.buffer {
            Some(BufferType::Split(split)) => split.slices().iter().find(|slice| slice.range == own.range),
            _ => None,
        });
        alike.chain([own]).map(|slice| quality::squared_error(slice.dtype)).sum::<f64>()
    };
    let mut slices = column_slices(down)?.to_vec();
    slices.sort_by(|a, b| error(a).total_cmp(&error(b)));
    (error(slices.first()?) < error(slices.last()?)).then_some(slices)
}

impl NeuronGroup {
    /// Whether the order matters once `down` is placed like this: it is cut by columns, into unequal types.
    /// A slice of a type with no quantiser must keep its blocks, so it rules out any other order.
    pub fn is_mixed(down: &TensorSpec) -> bool {
        Self::is_mixed_with(down, &[])
    }

    /// The same, where the types of the group's other [`matrices`](Self::matrices) count too.
    pub fn is_mixed_with(down: &TensorSpec, matrices: &[&TensorSpec]) -> bool {
        finest_first(down, matrices).is_some()
    }

    /// The order that gives the neurons with the highest `scores` to the finest slices of `down`, as
    /// [`WriteOptions`](crate::WriteOptions) takes it. Within a slice they stay in the order they had.
    ///
    /// `None` unless `down` [is mixed](Self::is_mixed) and has a column for each score.
    pub fn order(down: &TensorSpec, scores: &[f32]) -> Option<Vec<usize>> {
        Self::order_with(down, &[], scores)
    }

    /// The same, where the types of the group's other [`matrices`](Self::matrices) count too.
    pub fn order_with(down: &TensorSpec, matrices: &[&TensorSpec], scores: &[f32]) -> Option<Vec<usize>> {
        if scores.len() != down.shape[0] || down.check().is_err() {
            return None;
        }
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let (mut order, mut rest) = (vec![0; scores.len()], ranked.as_slice());
        for slice in finest_first(down, matrices)? {
            let own = &mut order[slice.range];
            own.copy_from_slice(rest.split_off(..own.len())?);
            own.sort_unstable();
        }
        Some(order)
    }
}

/// For a tensor and a device: how much its neurons there matter, against 1 for the block's mean.
type Emphasis = ((usize, DeviceId), f64);

/// A group whose neurons' importance is known.
pub(super) struct Block {
    down: usize,
    others: Vec<usize>,
    /// For each count of the most important neurons, from none to all: their part of the importance.
    covered: Vec<f32>,
}

impl Block {
    pub fn all(workload: &Workload) -> Vec<Self> {
        if workload.sensitivities.values().all(|own| own.columns.is_empty()) {
            return Vec::new();
        }
        let specs = workload.decode.tensors();
        let positions: HashMap<_, _> = specs.iter().enumerate().map(|(at, spec)| (&spec.name, at)).collect();
        let block = |group: NeuronGroup| {
            let (down, mut columns) =
                (positions[&group.down], workload.sensitivities.get(&group.down)?.columns.clone());
            columns.sort_by(|a, b| b.total_cmp(a));
            let most = *columns.get(columns.len() / OUTLIERS)?;
            let total: f32 = columns.iter().map(|column| column.min(most)).sum();
            let covered = columns.iter().scan(0.0, |sum, column| {
                *sum += column.min(most) / total;
                Some(*sum)
            });
            let others = group.matrices.iter().map(|name| positions[name]).collect();
            let is_usable = columns.len() == specs[down].shape[0] && total.is_normal();
            is_usable.then(|| Self { down, others, covered: [0.0].into_iter().chain(covered).collect() })
        };
        neuron_groups(&workload.decode).into_iter().filter_map(block).collect()
    }

    /// What loading will make of the block, if its tensors are placed as `specs` say.
    pub fn as_placed(&self, specs: &[TensorSpec]) -> Vec<Emphasis> {
        let others: Vec<_> = self.others.iter().map(|&tensor| &specs[tensor]).collect();
        self.emphases(finest_first(&specs[self.down], &others).unwrap_or_default())
    }

    /// The same if the devices get its most important neurons in their order, starting with one whose `turn` it is.
    pub fn favouring(&self, specs: &[TensorSpec], turn: usize) -> Vec<Emphasis> {
        let is_reorderable = |down: &&TensorSpec| down.dtype.bits_per_value() >= REORDERABLE_BITS;
        let mut slices = Some(&specs[self.down])
            .filter(is_reorderable)
            .and_then(column_slices)
            .unwrap_or_default()
            .to_vec();
        let first = turn % slices.len().max(1);
        slices.rotate_left(first);
        self.emphases(slices)
    }

    fn emphases(&self, best_first: Vec<Slice>) -> Vec<Emphasis> {
        let (mut emphases, mut start, neurons) = (Vec::new(), 0, self.covered.len() - 1);
        for Slice { device, range, .. } in best_first {
            let part = f64::from(self.covered[start + range.len()] - self.covered[start]);
            let emphasis = part * neurons as f64 / range.len() as f64;
            emphases
                .extend(self.others.iter().chain([&self.down]).map(|&tensor| ((tensor, device), emphasis)));
            start += range.len();
        }
        emphases
    }
}
