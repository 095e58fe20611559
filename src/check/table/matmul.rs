//! Cases for matrix products, around every size at which a backend changes kernel or starts another tile.

use super::{Table, fitted, real_types, slice_types};
use crate::check::source::{Home, Source, Strides, floats, matrix, widest_block};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{DType, SplitAxis};

/// One batch for each family of kernels: a vector, a few vectors, and tiles.
pub(super) const BATCHES: [usize; 3] = [1, 5, 17];

/// The CPU streams up to 6 tokens, then takes tiles of 16 or 32 in passes of 256. CUDA has kernels for
/// exactly 1 to 4, takes up to 8 floats at once, then tiles of 64, 128 or 256. Its fast kernels start at 17.
const BATCH_EDGES: [usize; 24] =
    [1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257];

/// The least for CUDA's widest tiles.
pub(super) const WIDE_BATCH: usize = 129;

/// The CPU takes 6 rows in panels of 24 to 96, or streams up to 256. CUDA's tiles have 64 or 128.
const ROW_EDGES: [usize; 18] = [5, 6, 7, 23, 24, 25, 63, 64, 65, 95, 96, 97, 127, 128, 129, 255, 256, 257];

/// Tiling is shared between formats, so these stand for the rest in the longest sweeps.
pub(super) const KERNEL_FAMILIES: [DType; 6] =
    [DType::F32, DType::F16, DType::BF16, DType::Q4_0, DType::Q6_K, DType::FP8];

/// A short row that takes the type's fast kernels.
pub(super) fn short_row(dtype: DType) -> usize {
    fitted(dtype, if dtype.is_fp8() { 144 } else { 96 })
}

fn add(table: &mut Table, w: Source, x: Source) -> &mut Table {
    let tolerance = Tolerance::of_product(w.slices().map_or(&[w.dtype][..], |cut| &cut.types[..]));
    table.add([w, x], tolerance, |graph, nodes| graph.mul_mat(nodes[0], nodes[1]))
}

pub(super) fn mul_mat(table: &mut Table) {
    for dtype in real_types() {
        sizes(table, dtype);
        layouts(table, dtype);
        extremes(table, dtype);
        steps(table, dtype);
    }
    giants(table);
    splits(table);
}

fn sizes(table: &mut Table, dtype: DType) {
    let mut sized = |k, m, n| {
        add(table, matrix(dtype, [k, m]), floats([k, n]));
    };
    let (k, is_family) = (short_row(dtype), KERNEL_FAMILIES.contains(&dtype));
    let batches: &[usize] = if is_family { &BATCH_EDGES } else { &[1, 2, 3, 4, 6, 7, 8, 9, 63, 64, 65] };
    batches.iter().for_each(|&n| sized(k, 19, n));
    for n in BATCHES {
        let rows: &[usize] = if is_family { &ROW_EDGES } else { &[129] };
        rows.iter().for_each(|&m| sized(k, m, n.max(if m < 8 { 3 } else { 1 })));
        [1, 37, 128, 320, 512, 1090].into_iter().for_each(|len| sized(fitted(dtype, len), 13, n));
    }
    // On CUDA a row has 8, 16 or 32 lanes, by how many loads it takes.
    if is_family {
        let load = if dtype.is_float() {
            16 / dtype.block_bytes()
        } else if dtype.is_fp8() {
            16
        } else {
            dtype.block_len().min(64)
        };
        for loads in [24, 25, 48, 49] {
            [1, 3].into_iter().for_each(|n| sized(fitted(dtype, loads * load), 13, n));
        }
    }
    sized(fitted(dtype, 4200), 13, 1);
    (2..=4).for_each(|n| sized(fitted(dtype, 4200), 7, n));
}

/// CUDA's tile kernels walk along the rows in steps of 128, which several blocks may share. The fast ones round each step's
/// weights to one scale, or for `q6_k` to two.
fn steps(table: &mut Table, dtype: DType) {
    const FADING: Values = Values::Pattern("fading", |normal, column, row| {
        normal * [1.0, 0.0, 1e-3, 30.0, 1e-2, 0.0, 0.0, 1.0][(column / 128 + row) % 8]
    });
    // Every scale is the greatest, with either sign.
    const TIED: Values = Values::Pattern("tied", |normal, column, row| match column % 16 {
        0 => [4.0, -4.0][(column / 16 + row) % 2],
        _ => normal.clamp(-3.0, 3.0),
    });
    const ONE_NAN: Values =
        Values::Pattern(
            "one-nan",
            |normal, column, row| if (column, row) == (70, 3) { f32::NAN } else { normal },
        );
    let mut add = |[k, m, n]: [usize; 3], w, x| {
        add(table, matrix(dtype, [fitted(dtype, k), m]).values(w), floats([fitted(dtype, k), n]).values(x));
    };
    let (weights, vectors) = (Values::Uneven(0.06), Values::Uneven(1.0));
    if !dtype.is_float() && !dtype.is_fp8() {
        add([544, 13, WIDE_BATCH], weights, vectors);
        add([256, 19, 17], weights, Values::Uneven(1e5));
    }
    if KERNEL_FAMILIES.contains(&dtype) {
        [5, 17, 70, 300]
            .into_iter()
            .for_each(|n| add([2080, if n == 17 { 130 } else { 5 }, n], weights, vectors));
    }
    if [DType::Q4_0, DType::Q4_K, DType::Q6_K].contains(&dtype) {
        add([96, 129, 193], weights, vectors);
        add([96, 13, 385], weights, vectors);
        for n in [17, WIDE_BATCH] {
            add([1024, 9, n], FADING, vectors);
            add([256, 9, n], TIED, vectors);
            add([256, 9, n], weights, ONE_NAN);
            add([256, 9, n], weights, Values::Pattern("70000", |normal, _, _| 7e4 * normal.signum()));
        }
    }
}

/// CUDA's matrix-vector blocks stay on the card and loop, and hold the vectors in shared memory.
fn giants(table: &mut Table) {
    for (dtype, [k, m], n) in [
        (DType::Q8_0, [32, 32001], 1),
        (DType::F16, [32, 32001], 1),
        (DType::Q4_0, [32, 20001], 2),
        (DType::Q4_0, [32, 20001], 5),
        // The longest rows for which 64 KiB holds the vectors, and the next.
        (DType::Q4_0, [51712, 5], 1),
        (DType::Q4_0, [51744, 5], 1),
        (DType::Q5_K, [12288, 5], 4),
        (DType::Q5_K, [12544, 5], 4),
        (DType::BF16, [3584, 5], 4),
        (DType::BF16, [3592, 5], 4),
        // The same for 99 KiB.
        (DType::Q6_K, [79872, 5], 1),
        (DType::Q6_K, [80128, 5], 1),
        (DType::Q4_K, [18944, 5], 4),
        (DType::Q4_K, [19200, 5], 4),
        (DType::F16, [5376, 5], 4),
        (DType::F16, [5384, 5], 4),
        // In 64 KiB, one block has two of these vectors, and another has one.
        (DType::Q4_K, [17408, 5], 3),
    ] {
        add(table, matrix(dtype, [k, m]), floats([k, n]));
    }
}

fn layouts(table: &mut Table, dtype: DType) {
    let k = short_row(dtype);
    let mut lay_out = |w: Source, x: Source| {
        add(table, w, x);
    };
    for n in BATCHES {
        // A weight may be repacked, but the same matrix as state is not.
        lay_out(matrix(dtype, [k, 19]).home(Home::State), floats([k, n]));
        lay_out(matrix(dtype, [k, 19]).strides(Strides::Padded), floats([k, n]).strides(Strides::Misaligned));
        lay_out(matrix(dtype, [k, 1, 3, 2]), floats([k, n, 6, 2]).strides(Strides::Permuted));
        if KERNEL_FAMILIES.contains(&dtype) {
            let state = matrix(dtype, [k, 19, 2]).home(Home::State);
            lay_out(state.clone().strides(Strides::Misaligned), floats([k, n, 2]).strides(Strides::Padded));
            lay_out(state.strides(Strides::Permuted), floats([k, n, 2, 2]));
            lay_out(matrix(dtype, [k, 19]), floats([k, n, 2]).strides(Strides::Transposed).home(Home::Input));
        }
    }
    for strides in [Strides::Padded, Strides::Misaligned] {
        lay_out(matrix(dtype, [k, 19]).strides(Strides::Padded), floats([k, 3]).strides(strides));
    }
    if dtype.is_float() {
        lay_out(matrix(dtype, [k, 19]).strides(Strides::Transposed), floats([k, 3]));
        lay_out(matrix(dtype, [k, 19]), Source { dtype, ..floats([k, 3]) });
    }
    // Short rows of small blocks end in the middle of a wide load.
    if dtype == DType::Q8_0 {
        for (k, n) in [(128, 8), (128, 9), (320, 8), (320, 9)] {
            lay_out(matrix(dtype, [k, 19]).home(Home::State).strides(Strides::Padded), floats([k, n]));
            lay_out(matrix(dtype, [k, 19]).strides(Strides::Padded), floats([k, n]).strides(Strides::Padded));
        }
    }
}

/// Values whose sums, or which themselves, are past the range of `f16`, and blocks with nothing to scale by.
fn extremes(table: &mut Table, dtype: DType) {
    const SPIKE: Values =
        Values::Pattern("32x2100", |normal, column, _| if column < 32 { 2100.0 } else { normal });
    const HIGH: Values = Values::Pattern("sum-70000", |normal, _, _| 280.0 + 50.0 * normal);
    const ONES: Values = Values::Pattern("ones", |normal, _, _| 1.0 + 0.2 * normal);
    const ZEROS: Values =
        Values::Pattern("zero-block", |normal, column, _| if column < 256 { 0.0 } else { normal });
    let ordinary = Values::Uneven(0.06);
    let pairs = [
        (256, ordinary, SPIKE),
        (256, ONES, HIGH),
        (256, ordinary, Values::Uneven(1e5)),
        (512, ZEROS, ZEROS),
    ];
    let batches: &[usize] = if dtype == DType::Q4_K { &[1, 4, 5, 9] } else { &[1, 9] };
    for (k, w, x) in pairs {
        for &n in batches {
            add(table, matrix(dtype, [k, 19]).values(w), floats([k, n]).values(x));
        }
    }
}

fn splits(table: &mut Table) {
    for (index, types) in slice_types().iter().enumerate() {
        // Five is prime to the number of types, so that each type meets each batch.
        let (n, block) = ([1, 1, 3, 1, 9][index % 5], widest_block(types).max(32));
        add(table, matrix(DType::F32, [block, 23]).split(SplitAxis::Rows, types), floats([block, n]));
        let k = block * (types.len() + 1);
        add(table, matrix(DType::F32, [k, 13]).split(SplitAxis::Columns, types), floats([k, n]));
    }
    // From 1 MiB, a result travels in chunks of 64 tokens or more while the next is computed.
    for n in [127, 128, 129, 193] {
        let w = matrix(DType::F32, [64, 2048]).split(SplitAxis::Columns, &[DType::Q8_0; 2]);
        add(table, w, floats([64, n]));
    }
    add(table, matrix(DType::F32, [32, 6200]).split(SplitAxis::Rows, &[DType::Q8_0; 2]), floats([32, 129]));
    for types in [&[DType::Q8_0, DType::F16][..], &[DType::Q4_0, DType::F32, DType::Q5_1]] {
        for axis in [SplitAxis::Rows, SplitAxis::Columns] {
            let w = matrix(DType::F32, [128, 21]).split(axis, types);
            for n in [1, 8, 9, 63, 64, 65, 127, 128, 129, 257] {
                add(table, w.clone(), floats([128, n]));
            }
            add(table, w.clone(), floats([128, 3, 2]).strides(Strides::Misaligned)).with_every_option();
            add(table, matrix(DType::F32, [128, 9, 2]).split(axis, types), floats([128, 3, 4]));
            add(table, matrix(DType::F32, [128, 9]), floats([128, 7]).split(axis, types));
            table.add([w, floats([128, 3])], Tolerance::INT8, |graph, nodes| {
                let window = graph.narrow(nodes[0], 1, 2..20)?;
                graph.mul_mat(window, nodes[1])
            });
            table.note("through a view");
        }
    }
}

pub(super) fn grouped(table: &mut Table) {
    let mut add = |w: Source, x: Source| {
        let tolerance = Tolerance::of_product(&[w.dtype]);
        table.add([w, x], tolerance, |graph, nodes| graph.mul_mat_grouped(nodes[0], nodes[1]));
    };
    for dtype in real_types() {
        let k = short_row(dtype);
        [1, 9].into_iter().for_each(|n| add(matrix(dtype, [k, 19, 3]), floats([k, 3, n])));
    }
    // Here the reference has the weights from before they were quantised, so the error is that of the format.
    const ZEROS: Values =
        Values::Pattern("zero-block", |normal, column, _| if column < 128 { 0.0 } else { normal });
    const HUGE: Values = Values::Pattern("1e4", |normal, _, _| 1e4 * normal);
    let gaussian = Values::Gaussian;
    for dtype in [DType::FP8, DType::FP8_UE8M0] {
        let mut against_f64 = |[r, d, h, b]: [usize; 4], w, x| {
            add(matrix(dtype, [r, d, h]).home(Home::Unrounded).values(w), floats([r, h, b]).values(x));
        };
        for b in [1, 4, 9, 33] {
            against_f64([256, 128, 2, b], gaussian, gaussian);
        }
        for b in [1, 9] {
            against_f64([200, 130, 2, b], gaussian, gaussian);
            against_f64([256, 128, 2, b], ZEROS, ZEROS);
            against_f64([256, 128, 2, b], gaussian, HUGE);
        }
    }
}
