//! Cases for the ops that work on each element or each row.

use super::{SOME_SLICE_TYPES, Table, fitted, real_types};
use crate::check::source::{Home, Source, Strides, floats, source};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{DType, GluOp, Graph, NodeId, Result, SplitAxis};

type Unary = fn(&mut Graph, NodeId) -> Result<NodeId>;
type Binary = fn(&mut Graph, NodeId, NodeId) -> Result<NodeId>;

/// Row lengths around a vector, a warp and a block of threads, and every way of storing a source.
fn sources() -> Vec<Source> {
    let lengths = [3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 4100];
    let mut sources: Vec<_> = lengths.map(|len| floats([len, 3])).into();
    sources.extend([
        floats([1, 37]),
        floats([5, 300]),
        floats([7, 4, 3, 2]),
        floats([70, 3]).home(Home::Input),
    ]);
    sources.extend(Strides::UNUSUAL.map(|strides| floats([36, 5, 3, 2]).strides(strides)));
    sources.extend(real_types().map(|dtype| source(dtype, [fitted(dtype, 37), 3]).home(Home::Weight)));
    // Large enough to overflow a careless `exp`.
    sources.push(floats([100, 3]).values(Values::Uneven(100.0)));
    for axis in [SplitAxis::Rows, SplitAxis::Columns] {
        sources.extend(SOME_SLICE_TYPES.map(|types| floats([768, 4]).split(axis, types)));
    }
    sources
}

fn unary_within(table: &mut Table, tolerance: Tolerance, op: Unary) {
    for x in sources() {
        table.add([x], tolerance, move |graph, nodes| op(graph, nodes[0]));
    }
}

pub(super) fn unary(table: &mut Table, op: Unary) {
    unary_within(table, Tolerance::F32, op);
}

/// Every other value of the first row is one that arithmetic treats specially.
const SPECIAL: Values = Values::Pattern("special", |normal, column, row| {
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];
    if row == 0 && column % 2 == 0 { special[column / 2 % special.len()] } else { normal }
});

/// A function of each element that is also checked at zero, the infinities and NaN.
pub(super) fn of_any_value(table: &mut Table, op: Unary) {
    unary(table, op);
    table.add([floats([37, 2]).values(SPECIAL)], Tolerance::F32, move |graph, nodes| op(graph, nodes[0]));
}

pub(super) fn clamped_swiglu(table: &mut Table) {
    let op: Binary = |graph, gate, up| graph.glu(GluOp::ClampedSwiGlu, gate, up);
    binary(table, op);
    let past_the_limits = Values::Uneven(7.0);
    for values in [[past_the_limits; 2], [SPECIAL, past_the_limits], [past_the_limits, SPECIAL]] {
        let sources = values.map(|values| floats([100, 3]).values(values));
        table.add(sources, Tolerance::F32, move |graph, nodes| op(graph, nodes[0], nodes[1]));
    }
}

pub(super) fn pad(table: &mut Table) {
    let mut add = |x: Source, before: [usize; 4], after: [usize; 4]| {
        table.add([x], Tolerance::F32, move |graph, nodes| graph.pad(nodes[0], before, after));
        table.note(format_args!("{before:?} {after:?}"));
    };
    for x in sources().into_iter().filter(|x| x.shape[1] > 3 || x.dtype != DType::F32) {
        add(x, [2, 0, 0, 0], [3, 1, 0, 0]);
    }
    for x in [floats([7, 4, 3, 2]).values(SPECIAL), source(DType::I32, [7, 4, 3, 2])] {
        add(x.clone(), [1, 2, 3, 1], [2, 0, 1, 1]);
        add(x, [0; 4], [0; 4]);
    }
}

/// The second source is positive, so that it may divide.
fn add_binary(table: &mut Table, a: Source, b: Source, op: Binary) {
    table.add([a, b.values(Values::POSITIVE)], Tolerance::F32, move |graph, nodes| {
        op(graph, nodes[0], nodes[1])
    });
}

pub(super) fn binary(table: &mut Table, op: Binary) {
    for x in sources() {
        add_binary(table, x.clone(), floats(x.shape), op);
        if x.strides != Strides::Dense || x.slices().is_some() || x.dtype == DType::F16 {
            add_binary(table, floats(x.shape), x, op);
        }
    }
}

pub(super) fn broadcasting(table: &mut Table, op: Binary) {
    binary(table, op);
    let repeating =
        [[1, 1, 1, 1], [24, 1, 1, 1], [1, 6, 1, 1], [24, 1, 4, 1], [1, 1, 1, 2], [8, 3, 2, 1], [3, 6, 4, 2]];
    for shape in repeating {
        for strides in [Strides::Dense, Strides::Misaligned] {
            add_binary(table, floats([24, 6, 4, 2]), floats(shape).strides(strides), op);
        }
    }
}

pub(super) fn norm(table: &mut Table, op: fn(&mut Graph, NodeId, f32) -> Result<NodeId>) {
    let awkward = [
        Values::Pattern("zeros", |_, _, _| 0.0),
        // Here epsilon outweighs the variance.
        Values::Pattern("tiny", |normal, _, _| normal * 1e-3),
        // Subtracting the squared mean from the mean square would lose the variance.
        Values::Pattern("off-centre", |normal, _, _| normal + 30.0),
    ];
    for x in sources().into_iter().chain(awkward.map(|values| floats([300, 3]).values(values))) {
        table.add([x], Tolerance::F32, move |graph, nodes| op(graph, nodes[0], 1e-5));
    }
}

/// Values whose order is easy to get wrong.
const HARD_TO_RANK: [Values; 6] = [
    Values::Uneven(1.0),
    Values::Counting(0),
    Values::MASKED_OUT,
    Values::Pattern("ties", |normal, _, _| normal.round().min(2.0)),
    Values::Pattern("negative", |normal, _, _| -1.0 - normal.abs()),
    Values::Pattern(
        "NaNs",
        |normal, column, row| if column % 3 == 0 || row == 1 { f32::NAN } else { normal },
    ),
];

fn rows_to_rank() -> impl Iterator<Item = Source> {
    let long_rows = HARD_TO_RANK[..2].iter().map(|&values| floats([32001]).values(values));
    HARD_TO_RANK.iter().map(|&values| floats([2500, 3]).values(values)).chain(long_rows)
}

pub(super) fn argmax(table: &mut Table) {
    unary_within(table, Tolerance::EXACT, Graph::argmax);
    for x in rows_to_rank() {
        table.add([x], Tolerance::EXACT, |graph, nodes| graph.argmax(nodes[0]));
    }
}

pub(super) fn top_k(table: &mut Table) {
    let mut add = |x: Source, count: usize| {
        table.add([x], Tolerance::EXACT, move |graph, nodes| graph.top_k(nodes[0], count)).note(count);
    };
    // A short row is ranked whole.
    sources().into_iter().for_each(|x| add(x.clone(), x.shape[0].min(8)));
    rows_to_rank().for_each(|x| add(x, 40));
    for types in [&[DType::F32; 2][..], &[DType::F32; 3]] {
        for (values, count) in HARD_TO_RANK.into_iter().zip([1, 40, 7, 40, 2, 3]) {
            add(floats([1500, 2]).values(values).parallel(SplitAxis::Columns, types, 100), count);
        }
    }
}

pub(super) fn soft_max(table: &mut Table) {
    unary(table, |graph, x| graph.soft_max(x, None, 0.5));
    let masks = [
        floats([37, 6]).values(Values::MASK),
        floats([37, 6]).values(Values::MASKED_OUT),
        floats([37, 6, 2, 1]).values(Values::MASK).strides(Strides::Misaligned),
        floats([1100, 6]).values(Values::MASK),
        floats([37, 6, 4, 2]).values(Values::MASK),
    ];
    for mask in masks {
        for dtype in [DType::F32, DType::F16] {
            let sources = [floats([mask.shape[0], 6, 4, 2]), Source { dtype, ..mask.clone() }];
            table.add(sources, Tolerance::F32, |graph, nodes| graph.soft_max(nodes[0], Some(nodes[1]), 0.7));
        }
    }
}
