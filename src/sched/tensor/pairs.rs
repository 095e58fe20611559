//! Finds the blocks that need no exchange inside: matrices cut by rows, whose results reach a matrix
//! cut by columns without ever mixing across the cut. Attention and feed-forward blocks are such.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::cuts::{operand_axes, repeats, rescale};
use crate::graph::{Kind, Op, View};
use crate::{Graph, NodeId, Role, SplitAxis};

/// Tensors that must be cut in the same proportions.
#[derive(Debug)]
pub(in crate::sched) struct Pair {
    /// The pieces that can't be cut further: KV groups, or single neurons.
    pub units: usize,
    /// The first is of the matrix that is cut by columns. A joined QKV matrix has three.
    pub segments: Vec<Segment>,
}

/// A range of a stored tensor that is shared out as a whole.
#[derive(Clone, Debug)]
pub(in crate::sched) struct Segment {
    pub tensor: usize,
    pub axis: SplitAxis,
    pub range: Range<usize>,
}

/// The pairs among the tensors that are `free` to be cut. No tensor is in two.
pub(in crate::sched) fn find_pairs(graph: &Graph, free: impl Fn(usize) -> bool) -> Vec<Pair> {
    let mut search = Search {
        graph,
        taken: (0..graph.tensors.len()).map(|i| !free(i)).collect(),
        writers: HashMap::new(),
        pairs: Vec::new(),
    };
    for id in graph.ids().filter(|&id| graph.at(id).destination.is_some()) {
        search.writers.entry(graph.at(id).root).or_default().push(id);
    }
    // Heads that share a key in turn make the cut repeat, so the columns may have to be taken in sections.
    let sections: BTreeSet<_> = graph.ids().map(|id| repeats(graph, id, 0)).collect();
    for node in graph.nodes.iter().filter(|node| node.op().is_some_and(Op::is_product)) {
        if let Some((pair, lender)) =
            sections.iter().find_map(|&count| search.trace(node.sources[0], node.sources[1], count))
        {
            pair.segments.iter().for_each(|segment| search.taken[segment.tensor] = true);
            match lender.map(|lender| &mut search.pairs[lender]) {
                Some(lender) => {
                    lender.units = gcd(lender.units, pair.units);
                    lender.segments.extend(pair.segments);
                }
                None => search.pairs.push(pair),
            }
        }
    }
    // Every device needs the whole of what is normalised. A matrix that gives that is a block by itself.
    let normalised = graph.nodes.iter().filter(|node| matches!(node.op(), Some(Op::Norm { .. })));
    for product in normalised.map(|norm| graph.at(norm.sources[0])) {
        if product.op().is_some_and(Op::is_product)
            && let Some(tensor) = search.free_matrix(product.sources[0])
        {
            let units = graph.tensors[tensor].shape[0];
            search.taken[tensor] = true;
            search.pairs.push(Pair {
                units,
                segments: vec![Segment { tensor, axis: SplitAxis::Columns, range: 0..units }],
            });
        }
    }
    search.pairs
}

struct Search<'a> {
    graph: &'a Graph,
    taken: Vec<bool>,
    /// By root: the nodes that write into it.
    writers: HashMap<NodeId, Vec<NodeId>>,
    pairs: Vec<Pair>,
}

impl Search<'_> {
    fn free_matrix(&self, id: NodeId) -> Option<usize> {
        let Kind::Tensor(tensor) = self.graph.at(id).kind else { return None };
        let spec = &self.graph.tensors[tensor];
        (!self.taken[tensor] && spec.role == Role::Matrix && spec.shape.elements() > 0).then_some(tensor)
    }

    /// Supposes that `w` is cut by columns, and follows that cut back from `x` to stored tensors. A block that reads
    /// an earlier one's cache must be cut as that is, so it comes with the index of that pair.
    fn trace(&self, w: NodeId, x: NodeId, sections: usize) -> Option<(Pair, Option<usize>)> {
        let graph = self.graph;
        let (tensor, columns) = (self.free_matrix(w)?, graph.at(w).shape()[0]);
        if !columns.is_multiple_of(sections) {
            return None;
        }
        let ranges =
            (0..sections).map(|section| section * columns / sections..(section + 1) * columns / sections);
        let segments = ranges.clone().map(|range| Segment { tensor, axis: SplitAxis::Columns, range });
        let mut pair = Pair { units: 0, segments: segments.collect() };
        let (mut pending, mut seen) = (ranges.map(|range| (x, 0, range)).collect::<Vec<_>>(), HashSet::new());
        let mut lender = None;
        while let Some((id, axis, range)) = pending.pop() {
            if !seen.insert((id, axis, range.clone())) {
                continue;
            }
            pair.units = gcd(pair.units, range.len());
            let node = graph.at(id);
            match node.kind {
                Kind::Input => {}
                Kind::Tensor(tensor) => {
                    let cut = match (graph.tensors[tensor].role, axis) {
                        (Role::Weight, _) if self.taken[tensor] || axis > 1 => continue,
                        _ if self.taken[tensor] => {
                            let owner = self.pair_with_state(tensor, axis, &range)?;
                            (*lender.get_or_insert(owner) == owner).then_some(())?;
                            continue;
                        }
                        (Role::Matrix | Role::State | Role::Weight, 1) => SplitAxis::Rows,
                        (Role::State | Role::Weight, 0) => SplitAxis::Columns,
                        _ => return None,
                    };
                    for &writer in self.writers.get(&id).into_iter().flatten() {
                        pending.push(self.writer_cut(writer, axis, &range)?);
                    }
                    pair.segments.push(Segment { tensor, axis: cut, range });
                }
                Kind::View(View::Narrow { axis: own, range: ref kept }) if own == axis => {
                    pending.push((node.sources[0], axis, kept.start + range.start..kept.start + range.end));
                }
                _ => {
                    for (index, (operand, cut)) in
                        node.operands().zip(operand_axes(graph, id, axis)?).enumerate()
                    {
                        let Some(cut) = cut else { continue };
                        let period = node.shape()[axis] / repeats(graph, id, index);
                        let start = range.start.checked_rem(period)?;
                        let within = start..start + range.len();
                        if within.end > period {
                            return None;
                        }
                        pending.push((
                            operand,
                            cut,
                            rescale(&within, period, graph.at(operand).shape()[cut])?,
                        ));
                    }
                }
            }
        }
        // Every device has the whole of a bias or norm and reads its own part, unless that part is scattered.
        let is_cut = |segment: &Segment| {
            let is_scattered =
                pair.segments.iter().filter(|other| other.tensor == segment.tensor).count() > 1;
            graph.tensors[segment.tensor].role != Role::Weight
                || (is_scattered && self.is_tiled(&pair, segment))
        };
        pair.segments = pair.segments.iter().filter(|segment| is_cut(segment)).cloned().collect();
        let has_rows = pair.segments[sections..]
            .iter()
            .any(|segment| graph.tensors[segment.tensor].role == Role::Matrix);
        (has_rows && pair.segments.iter().all(|segment| self.is_tiled(&pair, segment)))
            .then_some((pair, lender))
    }

    /// The index of the pair that keeps state and shares out this very range of a tensor.
    fn pair_with_state(&self, tensor: usize, axis: usize, range: &Range<usize>) -> Option<usize> {
        self.pairs.iter().position(|Pair { segments, .. }| {
            segments.iter().any(|own| (own.tensor, own.axis.index(), &own.range) == (tensor, axis, range))
                && segments.iter().any(|own| self.graph.tensors[own.tensor].role == Role::State)
        })
    }

    /// The cut in a writer's result that matches a cut in the stored tensor that it writes.
    fn writer_cut(
        &self,
        writer: NodeId,
        axis: usize,
        range: &Range<usize>,
    ) -> Option<(NodeId, usize, Range<usize>)> {
        let (graph, node) = (self.graph, self.graph.at(writer));
        let reaches = |mut own: usize| {
            let mut id = writer;
            while id != node.root {
                let Some(operand) = graph.at(id).operands().last() else { return false };
                let Some(Some(cut)) = operand_axes(graph, id, own).and_then(|axes| axes.last().copied())
                else {
                    return false;
                };
                (id, own) = (operand, cut);
            }
            own == axis
        };
        let own = (0..4).find(|&own| reaches(own))?;
        Some((writer, own, rescale(range, graph.root(writer).shape()[axis], node.shape()[own])?))
    }

    /// Whether the segments of this one's tensor cover one axis of it exactly once.
    fn is_tiled(&self, pair: &Pair, segment: &Segment) -> bool {
        let mut siblings: Vec<_> =
            pair.segments.iter().filter(|other| other.tensor == segment.tensor).collect();
        siblings.sort_by_key(|other| other.range.start);
        let follows = |end, other: &&Segment| {
            (other.axis == segment.axis && other.range.start == end).then_some(other.range.end)
        };
        siblings.iter().try_fold(0, follows)
            == Some(self.graph.tensors[segment.tensor].shape[segment.axis.index()])
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
