//! Cases for the patterns that backends fuse, and for whole blocks of a model in each split mode.

use super::matmul::{BATCHES, KERNEL_FAMILIES, WIDE_BATCH, short_row};
use super::{Table, fitted, real_types, slice_types};
use crate::check::source::{Home, Source, Strides, floats, matrix, positions, widest_block};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{AttentionOptions, DType, GluOp, Graph, NodeId, Result, Rope, RopeMode, SplitAxis, UnaryOp};

const EPS: f32 = 1e-5;

/// A norm's weight or a bias.
pub(super) fn vector(len: usize) -> Source {
    floats([len]).home(Home::Mirrored)
}

pub(super) fn gain(len: usize) -> Source {
    vector(len).values(Values::POSITIVE)
}

pub(super) fn weighted_rms_norm(graph: &mut Graph, x: NodeId, weight: NodeId) -> Result<NodeId> {
    let normed = graph.rms_norm(x, EPS)?;
    graph.mul(normed, weight)
}

/// Every type once with each family of kernels. The options are varied for some, as they know nothing of types.
fn each_type_and_batch(table: &mut Table, add: impl Fn(&mut Table, DType, usize)) {
    for dtype in real_types() {
        for n in BATCHES {
            add(table, dtype, n);
            if dtype == DType::F16 || dtype == DType::Q4_0 {
                table.with_every_option();
            }
        }
    }
}

/// Each type before and after three others, which pairs floats and blocks in all four ways.
fn mixed_types() -> impl Iterator<Item = [DType; 2]> {
    let after = |steps| real_types().zip(real_types().cycle().skip(steps)).map(<[DType; 2]>::from);
    [1, 2, 7].into_iter().flat_map(after)
}

/// A short row that all of the types can hold.
fn row_for_all(types: &[DType]) -> usize {
    let longest = types.iter().map(|&dtype| short_row(dtype)).max().unwrap_or(1);
    types.iter().fold(longest, |len, &dtype| fitted(dtype, len))
}

pub(super) fn add_chain(table: &mut Table) {
    for (terms, len) in [(3, 1030), (4, 33), (5, 64), (8, 7)] {
        let mut sources = vec![floats([len, 3, 2]); terms];
        sources[1].strides = Strides::Misaligned;
        table.add(sources, Tolerance::F32, |graph, nodes| {
            nodes[1..].iter().try_fold(nodes[0], |sum, &term| graph.add(sum, term))
        });
        table.with_every_option();
    }
}

pub(super) fn norm_affine(table: &mut Table) {
    let inputs =
        [floats([33]), floats([576, 3]), floats([1030, 2]), floats([36, 3, 2]).strides(Strides::Misaligned)];
    for x in inputs {
        let len = x.shape[0];
        table.add([x.clone(), gain(len)], Tolerance::F32, |graph, nodes| {
            weighted_rms_norm(graph, nodes[0], nodes[1])
        });
        table.note("rms").with_every_option();
        table.add([x, gain(len), vector(len)], Tolerance::F32, |graph, nodes| {
            let normed = graph.norm(nodes[0], EPS)?;
            let weighted = graph.mul(normed, nodes[1])?;
            graph.add(weighted, nodes[2])
        });
        table.note("layer").with_every_option();
    }
}

pub(super) fn mul_mat_add(table: &mut Table) {
    fn add(table: &mut Table, dtype: DType, n: usize, addends: &[Source]) {
        let k = short_row(dtype);
        let sources = [&[matrix(dtype, [k, 19]), floats([k, n])], addends].concat();
        table.add(sources, Tolerance::of_product(&[dtype]), |graph, nodes| {
            let product = graph.mul_mat(nodes[0], nodes[1])?;
            nodes[2..].iter().try_fold(product, |sum, &addend| graph.add(sum, addend))
        });
    }
    each_type_and_batch(table, |table, dtype, n| add(table, dtype, n, &[vector(19), floats([19, n])]));
    for dtype in KERNEL_FAMILIES {
        for n in BATCHES {
            add(table, dtype, n, &[floats([19, n]).strides(Strides::Misaligned)]);
        }
        for n in [2, 3, 4, WIDE_BATCH] {
            add(table, dtype, n, &[vector(19), floats([19, n])]);
        }
    }
}

pub(super) fn mul_mat_glu(table: &mut Table) {
    fn add(table: &mut Table, op: GluOp, types: [DType; 2], [m, n]: [usize; 2]) {
        let k = row_for_all(&types);
        let sources = [matrix(types[0], [k, m]), matrix(types[1], [k, m]), floats([k, n])];
        // Two products, and the gate is up to twice as steep as a line.
        table.add(sources, Tolerance::of_product(&types).times(3), move |graph, nodes| {
            let (gate, up) = (graph.mul_mat(nodes[0], nodes[2])?, graph.mul_mat(nodes[1], nodes[2])?);
            graph.glu(op, gate, up)
        });
    }
    each_type_and_batch(table, |table, dtype, n| add(table, GluOp::SwiGlu, [dtype; 2], [37, n]));
    for (index, types) in mixed_types().enumerate() {
        add(table, GluOp::SwiGlu, types, [37, index % 5 + 1]);
    }
    for dtype in KERNEL_FAMILIES {
        // A tile holds half as many gated rows.
        for size in [[65, 1], [33, 2], [33, 3], [33, 4], [33, 8], [63, 9], [64, 9], [65, 9], [65, WIDE_BATCH]]
        {
            add(table, GluOp::GeGlu, [dtype; 2], size);
            table.note("gelu");
        }
        for (op, name) in [(GluOp::GeGluErf, "gelu_erf"), (GluOp::ClampedSwiGlu, "clamped")] {
            for tokens in [1, 3, 8, 9] {
                add(table, op, [dtype; 2], [33, tokens]);
                table.note(name);
            }
        }
    }
}

/// Matrices of unlike heights that share a norm and its input, as Q, K and V do.
pub(super) fn projections(table: &mut Table) {
    fn add(table: &mut Table, types: &[DType], n: usize) {
        add_of_len(table, types, row_for_all(types), n);
    }
    fn add_of_len(table: &mut Table, types: &[DType], k: usize, n: usize) {
        let mut sources = vec![floats([k, n]), gain(k)];
        for (&dtype, rows) in types.iter().zip([37, 9, 20, 5, 2, 1, 8, 3, 6]) {
            sources.extend([matrix(dtype, [k, rows]), vector(rows)]);
        }
        table.add(sources, Tolerance::of_product(types), |graph, nodes| {
            let x = weighted_rms_norm(graph, nodes[0], nodes[1])?;
            let biased = nodes[2..].chunks(2).map(|pair| {
                let product = graph.mul_mat(pair[0], x)?;
                graph.add(product, pair[1])
            });
            let biased = biased.collect::<Result<Vec<_>>>()?;
            graph.concat(&biased, 0)
        });
    }
    each_type_and_batch(table, |table, dtype, n| add(table, &[dtype; 3], n));
    for (index, types) in mixed_types().enumerate() {
        add(table, &types, index % 4 + 1);
    }
    for n in [1, 2, 3, 4, 5, 17, WIDE_BATCH] {
        add(table, &[DType::Q4_K, DType::Q4_K, DType::Q6_K], n);
        add(table, &[DType::Q8_0, DType::F16, DType::Q8_0], n);
        add(table, &[DType::Q5_K, DType::Q4_0, DType::F32, DType::BF16, DType::FP8, DType::Q6_K], n);
        // A CUDA launch takes eight.
        add(table, &[DType::Q4_0; 8], n);
        add(table, &[DType::Q4_0; 9], n);
    }
    // Long rows: a delta net's inputs, and vectors of floats that don't fit in shared memory.
    for n in [1, 4] {
        add_of_len(table, &[DType::Q5_K, DType::Q4_K, DType::F32, DType::F16], 5120, n);
        add_of_len(table, &[DType::F16, DType::BF16, DType::F32], 22784 / n, n);
        add_of_len(table, &[DType::FP8, DType::FP8_UE8M0], 22784 / n, n);
    }
}

/// How a block's matrices are stored.
#[derive(Clone, Copy)]
enum Weights<'a> {
    Whole(DType),
    RowMode(&'a [DType]),
    TensorMode(&'a [DType]),
}

impl Weights<'_> {
    fn types(&self) -> &[DType] {
        match self {
            Self::Whole(dtype) => std::slice::from_ref(dtype),
            Self::RowMode(types) | Self::TensorMode(types) => types,
        }
    }

    /// A matrix that `tensor` mode cuts along `axis`, at multiples of `grain`.
    fn matrix(self, shape: [usize; 2], axis: SplitAxis, grain: usize) -> Source {
        match self {
            Self::Whole(dtype) => matrix(dtype, shape),
            Self::RowMode(types) => matrix(DType::F32, shape).split(SplitAxis::Rows, types),
            Self::TensorMode(types) => matrix(DType::F32, shape).parallel(axis, types, grain),
        }
    }
}

const MIXES: [&[DType]; 2] = [&[DType::Q8_0, DType::Q4_0], &[DType::F16, DType::Q5_1, DType::IQ4_NL]];

fn both_modes() -> impl Iterator<Item = Weights<'static>> {
    MIXES.into_iter().flat_map(|types| [Weights::RowMode(types), Weights::TensorMode(types)])
}

/// A norm, a gated pair of products, the product back down, and the residual.
fn add_gated_block<'a>(table: &'a mut Table, weights: Weights, n: usize) -> &'a mut Table {
    let grain = widest_block(weights.types()).max(32);
    let (width, hidden) = (grain, grain * if let Weights::Whole(_) = weights { 1 } else { 4 });
    let inward = weights.matrix([width, hidden], SplitAxis::Rows, grain);
    let down = weights.matrix([hidden, width], SplitAxis::Columns, grain);
    let sources = [floats([width, n]).home(Home::Input), gain(width), inward.clone(), inward, down];
    table.add(sources, Tolerance::of_product(weights.types()).times(4), |graph, nodes| {
        let x = weighted_rms_norm(graph, nodes[0], nodes[1])?;
        let (gate, up) = (graph.mul_mat(nodes[2], x)?, graph.mul_mat(nodes[3], x)?);
        let hidden = graph.glu(GluOp::SwiGlu, gate, up)?;
        let down = graph.mul_mat(nodes[4], hidden)?;
        graph.add(down, nodes[0])
    })
}

pub(super) fn feed_forward(table: &mut Table) {
    for dtype in real_types() {
        add_gated_block(table, Weights::Whole(dtype), 1);
    }
    for weights in both_modes().chain([DType::F16, DType::Q4_0].map(Weights::Whole)) {
        for n in [1, 8, 9] {
            add_gated_block(table, weights, n).with_every_option();
        }
        add_gated_block(table, weights, 65);
    }
    // The least that has a cut by rows feed a cut by columns, for every pair of types.
    for (index, types) in slice_types().iter().enumerate() {
        let (n, grain) = ([1, 1, 1, 2, 1][index % 5], widest_block(types).max(32));
        let (weights, hidden) = (Weights::TensorMode(types), grain * types.len());
        let up = weights.matrix([grain, hidden], SplitAxis::Rows, grain);
        let down = weights.matrix([hidden, 21], SplitAxis::Columns, grain);
        let sources = [floats([grain, n]).home(Home::Input), up, down];
        table.add(sources, Tolerance::of_product(types).times(2), |graph, nodes| {
            let up = graph.mul_mat(nodes[1], nodes[0])?;
            let hidden = graph.unary(UnaryOp::Gelu, up)?;
            graph.mul_mat(nodes[2], hidden)
        });
    }
}

/// Two blocks on a batch so long that cards round their parts, and take the tokens in two halves.
pub(super) fn prompt_sums(table: &mut Table) {
    let (weights, width, grain) = (Weights::TensorMode(&[DType::F32; 2]), 1024, 8);
    let up = weights.matrix([width, 2 * grain], SplitAxis::Rows, grain);
    let down = weights.matrix([2 * grain, width], SplitAxis::Columns, grain);
    table.add([floats([width, 260]).home(Home::Input), up, down], Tolerance::F16, |graph, nodes| {
        (0..2).try_fold(nodes[0], |x, _| {
            let hidden = graph.mul_mat(nodes[1], x)?;
            let sum = graph.mul_mat(nodes[2], hidden)?;
            graph.add(sum, x)
        })
    });
}

const HEAD: usize = 32;
const KV_HEADS: usize = 4;
const GROUP: usize = 2;
const WIDTH: usize = 64;
/// The tokens that are in the cache already.
const PAST: usize = 13;

/// A norm, the three projections with their biases, rope, the cache writes, attention and the way out.
fn attention_block(graph: &mut Graph, nodes: &[NodeId], mode: RopeMode) -> Result<NodeId> {
    let (x, positions, tokens) = (nodes[0], nodes[1], graph.shape(nodes[0])?[1]);
    let normed = weighted_rms_norm(graph, x, nodes[2])?;
    let mut project = |at: usize, heads: usize, rotates: bool| {
        let product = graph.mul_mat(nodes[at], normed)?;
        let biased = graph.add(product, nodes[at + 1])?;
        let heads = graph.reshape(biased, [HEAD, heads, tokens])?;
        if rotates { graph.rope(heads, positions, None, Rope::new(mode, HEAD, 10000.0)) } else { Ok(heads) }
    };
    let (q, k, v) =
        (project(3, GROUP * KV_HEADS, true)?, project(5, KV_HEADS, true)?, project(7, KV_HEADS, false)?);
    let mut remember = |cache: NodeId, heads: NodeId| {
        let rows = graph.reshape(heads, [HEAD * KV_HEADS, tokens])?;
        let cache = graph.set_rows(cache, rows, positions)?;
        let by_key = graph.reshape(cache, [HEAD, KV_HEADS, graph.shape(cache)?[1]])?;
        graph.permute(by_key, [0, 2, 1, 3])
    };
    let (k, v) = (remember(nodes[9], k)?, remember(nodes[10], v)?);
    let q = graph.permute(q, [0, 2, 1, 3])?;
    let mixed = graph.attention(q, k, v, AttentionOptions::causal(positions))?;
    let joined = graph.reshape(mixed, [HEAD * GROUP * KV_HEADS, tokens])?;
    let out = graph.mul_mat(nodes[11], joined)?;
    graph.add(out, x)
}

fn add_attention_block<'a>(
    table: &'a mut Table,
    weights: Weights,
    cache_type: DType,
    n: usize,
) -> &'a mut Table {
    let mut sources = vec![floats([WIDTH, n]).home(Home::Input), positions(PAST, n), gain(WIDTH)];
    for grain in [HEAD * GROUP, HEAD, HEAD] {
        let rows = grain * KV_HEADS;
        sources.extend([weights.matrix([WIDTH, rows], SplitAxis::Rows, grain), vector(rows)]);
    }
    let cache = floats([HEAD * KV_HEADS, PAST + n + 3]).written();
    let cache = match weights {
        Weights::TensorMode(types) => {
            cache.parallel(SplitAxis::Columns, &vec![cache_type; types.len()], HEAD)
        }
        _ => Source { dtype: cache_type, ..cache },
    };
    let out = weights.matrix([HEAD * GROUP * KV_HEADS, WIDTH], SplitAxis::Columns, HEAD * GROUP);
    sources.extend([cache.clone(), cache, out]);
    // The least difference in a key can tip its rounding, so the cache counts as one more product.
    let tolerance = Tolerance::of_product(weights.types()).or(Tolerance::of_product(&[cache_type])).times(5);
    let mode = if cache_type == DType::F16 { RopeMode::Normal } else { RopeMode::Neox };
    table.add(sources, tolerance, move |graph, nodes| attention_block(graph, nodes, mode))
}

pub(super) fn self_attention(table: &mut Table) {
    for weights in both_modes().chain([DType::F16, DType::Q4_0].map(Weights::Whole)) {
        for (cache_type, n) in [(DType::F16, 1), (DType::Q8_0, 9)] {
            add_attention_block(table, weights, cache_type, n).with_every_option();
        }
        for (cache_type, n) in [(DType::Q8_0, 1), (DType::F16, 4), (DType::F16, 17)] {
            add_attention_block(table, weights, cache_type, n);
        }
    }
    for dtype in [DType::F32, DType::BF16, DType::Q8_0, DType::FP8] {
        for n in [1, 9] {
            add_attention_block(table, Weights::Whole(dtype), DType::F16, n);
        }
    }
}
