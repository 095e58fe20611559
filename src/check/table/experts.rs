//! Routing, and products with the chosen experts.

use super::{Table, fitted, real_types};
use crate::check::source::{Home, Source, Strides, floats, matrix, source, widest_block};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{DType, GluOp, Route, Routing, SplitAxis};

const EXPERTS: usize = 5;
const CHOSEN: usize = 2;
const ANY: Values = Values::Indices(0, EXPERTS as i32);
/// The fourth expert gets every token, and the first gets the rest of their choices.
const CROWDED: Values = Values::Pattern("crowded", |_, slot, _| [3.0, 0.0][slot]);
/// From below the first expert to beyond the last.
const STRAYING: Values = Values::Indices(-1, EXPERTS as i32 + 2);
const TIED: Values = Values::Pattern("tied", |normal, _, _| normal.round());
const MIXES: [&[DType]; 3] =
    [&[DType::Q8_0, DType::Q4_0], &[DType::Q6_K, DType::Q4_K], &[DType::F16, DType::MXFP4, DType::Q5_1]];

fn indices(tokens: usize, values: Values) -> Source {
    source(DType::I32, [CHOSEN, tokens]).values(values)
}

/// Logits, each with how many to choose.
fn choices() -> impl Iterator<Item = (Source, usize)> {
    let sizes =
        [(1, 1, 1), (8, 2, 3), (32, 8, 1), (33, 33, 2), (128, 4, 9), (256, 8, 4), (512, 10, 2), (1500, 3, 2)];
    let sized = sizes.into_iter().flat_map(|(experts, count, tokens)| {
        [Values::Gaussian, TIED].map(|values| (floats([experts, tokens]).values(values), count))
    });
    let with_nan =
        Values::Pattern("with a NaN", |normal, at, row| if (at, row) == (5, 1) { f32::NAN } else { normal });
    let strided = Strides::UNUSUAL.map(|strides| floats([40, 3, 2]).strides(strides));
    let odd = [floats([40, 3]).values(with_nan), floats([40, 3]).values(Values::Uneven(100.0))];
    sized.chain(strided.into_iter().chain(odd).map(|logits| (logits, 4)))
}

pub(super) fn top_k_indices(table: &mut Table) {
    for (x, count) in choices() {
        table
            .add([x], Tolerance::EXACT, move |graph, nodes| graph.top_k_indices(nodes[0], count))
            .note(count);
    }
}

pub(super) fn route(table: &mut Table) {
    for routing in [Routing::AmongChosen, Routing::AmongAll] {
        for (logits, count) in choices() {
            let (is_typical, note) = (count == 8, format!("{count} {routing:?}"));
            table.add([logits], Tolerance::F32, move |graph, nodes| {
                let Route { experts, shares } = graph.route(nodes[0], count, routing)?;
                // A share that is beside the wrong index shows in their product.
                let experts = graph.cast(experts, DType::F32)?;
                let numbers = graph.scale(experts, 1.0, 1.0)?;
                graph.mul(shares, numbers)
            });
            table.note(note);
            if is_typical {
                table.with_every_option();
            }
        }
    }
}

pub(super) fn mul_mat_id(table: &mut Table) {
    products(table, false);
}

pub(super) fn mix_experts(table: &mut Table) {
    products(table, true);
}

fn products(table: &mut Table, mixes: bool) {
    // `x` has a row for each token, or one for each of its choices.
    let mut add = |w: Source, vectors: usize, tokens: usize, chosen: Values, has_bias: bool| {
        let types = w.slices().map_or(vec![w.dtype], |cut| cut.types.clone());
        let (x, bias) = (floats([w.shape[0], vectors, tokens]), floats([w.shape[1], EXPERTS]));
        let mut sources = vec![w, x, indices(tokens, chosen)];
        sources.extend(mixes.then(|| floats([CHOSEN, tokens]).values(Values::POSITIVE)));
        sources.extend(has_bias.then_some(bias));
        table.add(sources, Tolerance::of_product(&types), move |graph, nodes| {
            let bias = nodes.last().copied().filter(|_| has_bias);
            match mixes {
                true => {
                    graph.mix_experts(nodes[0], nodes[1], Route { experts: nodes[2], shares: nodes[3] }, bias)
                }
                false => graph.mul_mat_id(nodes[0], nodes[1], nodes[2], bias),
            }
        });
    };
    let usual = if mixes { CHOSEN } else { 1 };
    for dtype in real_types() {
        let w = matrix(dtype, [fitted(dtype, 96), 19, EXPERTS]);
        add(w.clone(), usual, 1, ANY, false);
        add(w.clone(), usual, 21, ANY, true);
        // In ggml's layout, as experts are that come from main memory.
        add(w.home(Home::State), usual, 21, ANY, false);
    }
    for dtype in [DType::Q4_0, DType::F16] {
        let w = matrix(dtype, [160, 70, EXPERTS]);
        for tokens in [1, 4, 5, 9, 65] {
            add(w.clone(), usual, tokens, CROWDED, false);
            add(w.clone(), 1 + CHOSEN - usual, tokens, STRAYING, true);
        }
    }
    for types in MIXES {
        let grain = widest_block(types).max(32);
        let w = matrix(DType::F32, [grain * types.len(), 11, EXPERTS]);
        for axis in [SplitAxis::Columns, SplitAxis::Rows, SplitAxis::Matrices] {
            let grain = if axis == SplitAxis::Columns { grain } else { 1 };
            add(w.clone().split(axis, types), usual, 3, ANY, true);
            add(w.clone().parallel(axis, types, grain), usual, 3, ANY, true);
        }
    }
}

/// Gate, up and the mix with a residual, whole and in each way of sharing them out.
pub(super) fn expert_block(table: &mut Table) {
    let mut add = |[gate, up, down]: [Source; 3], types: &[DType], tokens: usize, has_bias: bool| {
        let x = floats([gate.shape[0], 1, tokens]).home(Home::Input);
        let biases = [&gate, &up, &down].map(|w| floats([w.shape[1], EXPERTS]).home(Home::Mirrored));
        let shares = floats([CHOSEN, tokens]).values(Values::POSITIVE).home(Home::Input);
        let mut sources = vec![x, indices(tokens, ANY).home(Home::Input), shares, gate, up, down];
        sources.extend(biases.into_iter().filter(|_| has_bias));
        table.add(sources, Tolerance::of_product(types).times(4), move |graph, nodes| {
            let (x, route) = (nodes[0], Route { experts: nodes[1], shares: nodes[2] });
            let bias = |at: usize| nodes.get(6 + at).copied();
            let gate = graph.mul_mat_id(nodes[3], x, route.experts, bias(0))?;
            let up = graph.mul_mat_id(nodes[4], x, route.experts, bias(1))?;
            let neurons = graph.glu(if has_bias { GluOp::GeGlu } else { GluOp::SwiGlu }, gate, up)?;
            let mix = graph.mix_experts(nodes[5], neurons, route, bias(2))?;
            let residual = graph.reshape(x, graph.shape(mix)?)?;
            graph.add(mix, residual)
        });
        if tokens == 1 {
            table.with_every_option();
        }
    };
    let pairs = [[DType::Q4_0; 2], [DType::Q4_K, DType::Q6_K], [DType::F16, DType::Q8_0], [DType::BF16; 2]];
    for types in pairs.into_iter().chain([[DType::FP8; 2], [DType::F32; 2]]) {
        let len = widest_block(&types).max(64);
        for tokens in [1, 4, 12, 30] {
            add([0, 1, 0].map(|at| matrix(types[at], [len, len, EXPERTS])), &types, tokens, tokens != 4);
        }
    }
    for types in [MIXES[0], MIXES[2]] {
        let (width, neurons) = (32, 32 * types.len());
        let [inward, down] =
            [[width, neurons], [neurons, width]].map(|[k, m]| matrix(DType::F32, [k, m, EXPERTS]));
        let by_neuron = [SplitAxis::Rows, SplitAxis::Rows, SplitAxis::Columns].map(|axis| (axis, 32));
        for cuts in [by_neuron, [(SplitAxis::Matrices, 1); 3]] {
            let cut =
                |at: usize| [&inward, &inward, &down][at].clone().parallel(cuts[at].0, types, cuts[at].1);
            for tokens in [1, 12] {
                add([0, 1, 2].map(cut), types, tokens, tokens == 1);
            }
        }
    }
}
