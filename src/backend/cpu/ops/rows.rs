//! The ops that make each row of their result from the same row of their sources.

use std::ops::Range;

use crate::backend::cpu::crew::{Crew, take};
use crate::backend::cpu::view::{At, View};
use crate::graph::{BinaryOp, GluOp, NormKind, UnaryOp};
use crate::{DType, dtype};

/// An exponential takes about as long as this many additions.
const EXP_COST: usize = 4;

pub(super) fn binary(op: BinaryOp, a: &View, b: &View, out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    crew.rows(out, a.shape[0], |at, out, _| kernels.binary(op, a.row(at), b.row(b.repeated(at)), out));
}

pub(super) fn scale(scale: f32, bias: f32, x: &View, out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    crew.rows(out, x.shape[0], |at, out, _| {
        out.copy_from_slice(x.row(at));
        kernels.scale(out, scale, bias);
    });
}

pub(super) fn clamp(min: f32, max: f32, x: &View, out: &View, crew: &mut Crew) {
    crew.rows(out, x.shape[0], |at, out, _| {
        out.iter_mut().zip(x.row(at)).for_each(|(out, x)| *out = x.clamp(min, max));
    });
}

pub(super) fn unary(op: UnaryOp, x: &View, out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    crew.rows(out, EXP_COST * x.shape[0], |at, out, _| kernels.unary(op, x.row(at), out));
}

pub(super) fn glu(op: GluOp, gate: &View, up: &View, out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    crew.rows(out, EXP_COST * up.shape[0], |at, out, _| kernels.gated(op, gate.row(at), up.row(at), out));
}

/// The sources are `x`, then optionally a weight, then optionally a bias.
pub(super) fn norm(kind: NormKind, eps: f32, sources: &[View], out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    let [weight, bias] = [1, 2].map(|index| sources.get(index).map(|source| source.row([0; 3])));
    crew.rows(out, 2 * out.shape[0], |at, out, _| {
        kernels.norm(kind, eps, sources[0].row(at), weight, out);
        if let Some(bias) = bias {
            kernels.add(bias, 1.0, out);
        }
    });
}

/// Replaces the values that lie `DISTANCE` apart with their sum and their difference. As a constant, the distance
/// lets the compiler vectorise even the short runs.
fn butterflies<const DISTANCE: usize>(row: &mut [f32]) {
    for (first, second) in row.chunks_exact_mut(2 * DISTANCE).map(|run| run.split_at_mut(DISTANCE)) {
        first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
    }
}

pub(super) fn hadamard(block: usize, x: &View, out: &View, crew: &mut Crew) {
    const ROUNDS: [fn(&mut [f32]); 8] = [
        butterflies::<1>,
        butterflies::<2>,
        butterflies::<4>,
        butterflies::<8>,
        butterflies::<16>,
        butterflies::<32>,
        butterflies::<64>,
        butterflies::<128>,
    ];
    let (kernels, rounds) = (crew.kernels, &ROUNDS[..block.ilog2() as usize]);
    crew.rows(out, rounds.len() * x.shape[0], |at, out, _| {
        out.copy_from_slice(x.row(at));
        rounds.iter().for_each(|round| round(out));
        kernels.scale(out, (block as f32).sqrt().recip(), 0.0);
    });
}

/// Some columns of the row of an `f32` or `f16` mask that applies at `at`.
pub(super) fn mask_row<'a>(
    mask: &'a View,
    at: At,
    columns: Range<usize>,
    buffer: &'a mut [f32],
) -> &'a [f32] {
    let at = mask.repeated(at);
    if mask.dtype == DType::F32 {
        return &mask.row(at)[columns];
    }
    let (size, buffer) = (mask.dtype.block_bytes(), &mut buffer[..columns.len()]);
    let bytes = &mask.bytes(at)[size * columns.start..size * columns.end];
    dtype::decode(mask.dtype, bytes, columns.len(), buffer).expect("the lengths agree");
    buffer
}

pub(super) fn soft_max(scale: f32, x: &View, mask: Option<&View>, out: &View, crew: &mut Crew) {
    let (kernels, len) = (crew.kernels, x.shape[0]);
    crew.rows(out, EXP_COST * len, |at, out, mut scratch| {
        out.copy_from_slice(x.row(at));
        kernels.scale(out, scale, 0.0);
        if let Some(mask) = mask {
            kernels.add(mask_row(mask, at, 0..len, take(&mut scratch, len)), 1.0, out);
        }
        let greatest = kernels.max(out);
        let total = kernels.exponentiate(out, greatest);
        if total != 0.0 {
            kernels.scale(out, total.recip(), 0.0);
        }
    });
}

pub(super) fn sum(x: &View, out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    crew.rows(out, x.shape[0], |at, out, _| out[0] = kernels.sum(x.row(at)) as f32);
}

pub(super) fn argmax(x: &View, out: &View, crew: &mut Crew) {
    let kernels = crew.kernels;
    crew.rows(out, x.shape[0], |at, out, _| {
        let row = x.row(at);
        let greatest = kernels.max(row);
        out[0] = row.iter().position(|&value| value == greatest).map_or(-1, |index| index as i32);
    });
}
