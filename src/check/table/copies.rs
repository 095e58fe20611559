//! Cases for the ops that move and convert values.

use super::layers::{gain, weighted_rms_norm};
use super::{SOME_SLICE_TYPES, Table, fitted, real_types};
use crate::check::source::{Home, Source, Strides, floats, positions, source};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{DType, Graph, NodeId, Result, Rope, RopeMode, Shape, SplitAxis};

const AXES: [SplitAxis; 2] = [SplitAxis::Rows, SplitAxis::Columns];

fn indices(dtype: DType, shape: impl Into<Shape>, rows: i32) -> Source {
    source(dtype, shape).values(Values::Indices(0, rows)).home(Home::Input)
}

/// Indices that aren't an input can't be refused, so some of these are outside a table of 11 rows.
fn stray_indices() -> Source {
    source(DType::I32, [14]).values(Values::Indices(-2, 13))
}

/// Decoding a block takes a product and a sum, which a device may round once or twice.
fn tolerance(from: DType, to: DType) -> Tolerance {
    match (from.is_quantized(), to.is_quantized()) {
        _ if from == to => Tolerance::EXACT,
        (_, true) => Tolerance::QUANTIZER,
        (true, false) if to == DType::F32 => Tolerance::F32,
        (true, false) => Tolerance::F16,
        (false, false) => Tolerance::EXACT,
    }
}

pub(super) fn get_rows(table: &mut Table) {
    let mut add = |rows: Source, at: Source| {
        let is_decoded = rows.dtype.is_quantized() || rows.slices().is_some();
        let tolerance = if is_decoded { Tolerance::F32 } else { Tolerance::EXACT };
        table.add([rows, at], tolerance, |graph, nodes| graph.get_rows(nodes[0], nodes[1]));
    };
    for &dtype in DType::ALL {
        let (short, long) = (fitted(dtype, 37), fitted(dtype, 1100));
        add(source(dtype, [long, 11]).home(Home::Weight), indices(DType::I32, [3], 11));
        add(source(dtype, [short, 11]).home(Home::Weight), stray_indices());
        add(source(dtype, [short, 11]), indices(DType::I64, [1], 11));
        add(
            source(dtype, [short, 11, 3, 2]).strides(Strides::Misaligned),
            indices(DType::I32, [4, 3, 2], 11),
        );
    }
    for strides in Strides::UNUSUAL {
        add(floats([8, 11, 3, 2]).strides(strides), indices(DType::I64, [4, 3, 2], 11).strides(strides));
    }
    for axis in AXES {
        let all: Vec<_> = real_types().collect();
        for types in all.chunks(2).chain(all.chunks(3)) {
            add(floats([768, 11]).split(axis, types), indices(DType::I32, [9], 11));
        }
    }
}

pub(super) fn set_rows(table: &mut Table) {
    let mut add = |rows: Source, values: Source, at: Source| {
        let tolerance = tolerance(DType::F32, rows.slices().map_or(rows.dtype, |cut| cut.types[0]));
        table.add_in_place([rows.written(), values, at], tolerance, |graph, nodes| {
            graph.set_rows(nodes[0], nodes[1], nodes[2])
        });
    };
    for dtype in real_types().filter(|dtype| dtype.has_quantizer()) {
        let len = fitted(dtype, 37);
        add(source(dtype, [len, 11]), floats([len, 3]), indices(DType::I32, [3], 11));
    }
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::Q8_0, DType::Q4_0] {
        let (short, long) = (fitted(dtype, 37), fitted(dtype, 1100));
        add(source(dtype, [long, 5]), floats([long]), indices(DType::I64, [1], 5));
        add(source(dtype, [short, 11]), floats([short, 14]), stray_indices());
        for strides in [Strides::Padded, Strides::Misaligned, Strides::Permuted] {
            let (rows, values) = (source(dtype, [short, 11, 4, 2]), floats([short, 3, 4, 2]));
            add(rows.strides(strides), values.strides(strides), indices(DType::I32, [3, 2], 11));
        }
        for (axis, count) in AXES.into_iter().flat_map(|axis| [(axis, 2), (axis, 3)]) {
            let rows = floats([128, 11]).split(axis, &[dtype; 3][..count]);
            add(rows, floats([128, 7]), indices(DType::I32, [7], 11));
        }
    }
}

/// Rows of a table of 11 for five tokens, of which two are padding.
fn padded_indices() -> Source {
    indices(DType::I32, [5], 11)
        .values(Values::Pattern("padded", |_, column, _| [4.0, -1.0, 0.0, 10.0, -1.0][column]))
}

pub(super) fn set_some_rows(table: &mut Table) {
    let caches = [DType::F16, DType::Q8_0, DType::Q4_0].map(|dtype| source(dtype, [128, 11]));
    for rows in caches.into_iter().chain(AXES.map(|axis| floats([128, 11]).split(axis, &[DType::F16; 2]))) {
        let tolerance = tolerance(DType::F32, rows.dtype);
        let sources = [rows.written(), floats([128, 5]), padded_indices()];
        table.add_in_place(sources, tolerance, |graph, nodes| {
            graph.set_some_rows(nodes[0], nodes[1], nodes[2])
        });
    }
}

pub(super) fn hadamard(table: &mut Table) {
    let mut add = |x: Source, block: usize| {
        table.add([x], Tolerance::F32, move |graph, nodes| graph.hadamard(nodes[0], block));
        table.note(format_args!("by {block}"));
    };
    for block in (1..=8).map(|power| 1 << power) {
        add(floats([block, 3, 2]), block);
        add(floats([5 * block, 2]), block);
    }
    add(floats([64, 40, 33]), 64);
    for strides in Strides::UNUSUAL {
        add(floats([128, 3, 4, 2]).strides(strides), 64);
    }
    add(source(DType::F16, [64, 3]), 32);
    for axis in AXES {
        add(floats([256, 5]).split(axis, &[DType::F32; 2]), 64);
    }
    add(floats([64, 5, 3]).parallel(SplitAxis::Rows, &[DType::F32; 2], 1), 64);
}

/// The sources are Q, K, V, the gain of the first two, the positions, the rows to write, and the two caches. It
/// gives Q as attention reads it.
fn rotate_and_store(graph: &mut Graph, nodes: &[NodeId], block: usize, has_rope: bool) -> Result<NodeId> {
    let [q, k, v, gain, positions, rows, keys, values] = std::array::from_fn(|at| nodes[at]);
    let [len, kv_heads, tokens, _] = graph.shape(k)?.dims();
    let mut heads = [q, k, v];
    for x in heads.iter_mut().take(if has_rope { 2 } else { 0 }) {
        let normed = weighted_rms_norm(graph, *x, gain)?;
        *x = graph.rope(normed, positions, None, Rope::new(RopeMode::Neox, len / 2, 1e4))?;
    }
    for (x, cache) in [(heads[1], keys), (heads[2], values)] {
        let rotated = graph.hadamard(x, block)?;
        let rotated = graph.reshape(rotated, [len * kv_heads, tokens])?;
        graph.set_some_rows(cache, rotated, rows)?;
    }
    graph.hadamard(heads[0], block)
}

pub(super) fn rotated_cache(table: &mut Table) {
    for (len, block) in
        [(32, 32), (96, 32), (64, 64), (192, 64), (128, 128), (256, 64), (256, 256), (512, 256)]
    {
        for (has_rope, types) in [(true, [DType::Q8_0, DType::Q4_0]), (false, [DType::Q4_0, DType::F32])] {
            let [q, k, v] = [4, 2, 2].map(|heads| floats([len, heads, 5]));
            let [keys, values] = types.map(|dtype| source(dtype, [2 * len, 11]).written());
            let sources = [q, k, v, gain(len), positions(3, 5), padded_indices(), keys, values];
            table.add(sources, Tolerance::QUANTIZER, move |graph, nodes| {
                rotate_and_store(graph, nodes, block, has_rope)
            });
            table.note(format_args!("by {block}{}", if has_rope { " after a rope" } else { "" }));
        }
    }
}

fn copy_into(graph: &mut Graph, nodes: &[NodeId]) -> Result<NodeId> {
    graph.copy(nodes[0], nodes[1])
}

pub(super) fn copy(table: &mut Table) {
    let mut cast = |x: Source, to: DType| {
        let tolerance = tolerance(x.dtype, to);
        table.add([x], tolerance, move |graph, nodes| graph.cast(nodes[0], to)).note(format_args!("to {to}"));
    };
    let plain = || DType::ALL.iter().copied().filter(|dtype| !dtype.is_quantized());
    for from in plain() {
        plain().for_each(|to| cast(source(from, [37, 3]).values(Values::Uneven(1000.0)), to));
    }
    for dtype in real_types().filter(|dtype| dtype.is_quantized()) {
        let shape = [fitted(dtype, 300), 3, 2];
        cast(source(dtype, shape).home(Home::Weight), DType::F32);
        cast(source(dtype, shape).strides(Strides::Misaligned), DType::F32);
        cast(source(dtype, shape), DType::F16);
        cast(source(dtype, shape).strides(Strides::Permuted), dtype);
        if dtype.has_quantizer() {
            cast(floats(shape), dtype);
        }
    }
    // Past the range of `f16` at both ends.
    let extreme = Values::Pattern("extreme", |normal, column, _| normal * [1e-7, 1e-4, 1.0, 1e5][column % 4]);
    for to in [DType::F16, DType::BF16] {
        cast(floats([64, 3]).values(extreme), to);
    }
    let zero_blocks =
        Values::Pattern("zero-blocks", |normal, column, _| if column < 32 { 0.0 } else { normal });
    for to in [DType::Q8_0, DType::Q4_0] {
        cast(floats([64, 3]).values(zero_blocks), to);
    }

    let pairs = [DType::F32, DType::F16, DType::I8, DType::I64].map(|dtype| (dtype, dtype));
    for (from, to) in pairs.into_iter().chain([(DType::F32, DType::F16), (DType::BF16, DType::F32)]) {
        for strides in Strides::UNUSUAL {
            let [x, destination] = [from, to].map(|dtype| source(dtype, [48, 18, 3, 2]));
            let destination = destination.written();
            table.add_in_place(
                [x.clone().strides(strides), destination.clone()],
                Tolerance::EXACT,
                copy_into,
            );
            table.add_in_place([x, destination.strides(strides)], Tolerance::EXACT, copy_into);
        }
    }
    let reshaped = [floats([6, 10, 4]).strides(Strides::Permuted), source(DType::F16, [15, 16]).written()];
    table.add_in_place(reshaped, Tolerance::EXACT, copy_into);
    for axis in AXES {
        for types in SOME_SLICE_TYPES {
            let sources =
                [floats([768, 5]).split(axis, types), floats([768, 5]).strides(Strides::Padded).written()];
            table.add_in_place(sources, Tolerance::F32, copy_into);
        }
        let destination = floats([70, 5]).split(axis, &[DType::F16; 2]).written();
        table.add_in_place([floats([70, 5]), destination], Tolerance::EXACT, copy_into);
    }
}

pub(super) fn concat(table: &mut Table) {
    let mut add = |parts: Vec<Source>, axis: usize| {
        table.add(parts, Tolerance::F32, move |graph, nodes| graph.concat(nodes, axis));
        table.note(format_args!("along {axis}"));
    };
    let mixes = [[DType::F32; 3], [DType::F16; 3], [DType::I32; 3], [DType::F32, DType::BF16, DType::F16]];
    for axis in 0..4 {
        for types in mixes {
            let part = |(dtype, len)| {
                let mut dims = [9, 4, 3, 2];
                dims[axis] = len;
                source(dtype, dims).strides(if len == 5 { Strides::Misaligned } else { Strides::Dense })
            };
            add(types.into_iter().zip([2, 5, 1]).map(part).collect(), axis);
        }
    }
    for (axis, types) in AXES.into_iter().zip(&SOME_SLICE_TYPES[1..]) {
        add(vec![floats([768, 5]).split(axis, types), source(DType::Q8_0, [768, 2]).home(Home::Weight)], 1);
    }
}
