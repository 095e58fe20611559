//! A comparison of one instruction set's matrix kernels with the portable ones, run before it is first used.
//!
//! Our test machines lack some of the instruction sets, and a wrong answer is worse than a slow one.

use bytemuck::Zeroable;
use half::f16;

use super::kernels::{
    self, Heads, Kernels, Quantized, Rows, SPAN, STREAMS, Span, Streams, TILE_ROWS, TILE_WORDS, Tile,
};
use crate::dtype::{self, DType};

/// What `kernels` gets wrong, if anything.
pub(super) fn first_fault(kernels: &dyn Kernels) -> Option<String> {
    let wrong = DType::ALL.iter().find(|&&dtype| !dtype.is_integer() && !multiplies(kernels, dtype));
    wrong.map(|dtype| format!("{dtype} matmul")).or_else(|| (!attends(kernels)).then(|| "attention".into()))
}

/// Whole numbers that 8-bit activations hold exactly: every block of 32 peaks at 127.
fn numbers(len: usize, seed: usize) -> Vec<f32> {
    let scrambled = |index: usize| {
        ((index + seed) as u32).wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b)
    };
    (0..len)
        .map(|index| if index % 32 == 5 { 127.0 } else { ((scrambled(index) >> 16) % 255) as f32 - 127.0 })
        .collect()
}

fn agree(got: &[f32], wanted: &[f32]) -> bool {
    let limit = 1e-4 * wanted.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
    got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() <= limit)
}

fn streams(rows: Rows) -> Streams {
    std::array::from_fn(|row| rows.part(row..row + 1))
}

fn multiplies(kernels: &dyn Kernels, dtype: DType) -> bool {
    // A whole span, and a part of one if the type allows.
    let len = SPAN + dtype.block_len().max(96).next_multiple_of(dtype.block_len());
    let (lanes, row_bytes) = (kernels.tile_tokens(), dtype.row_bytes(len).expect("whole blocks"));
    let mut bytes = vec![0; TILE_ROWS * row_bytes];
    dtype::encode_or_imitate(dtype, &numbers(TILE_ROWS * len, 1), len, &mut bytes).expect("whole rows");
    let rows = Rows::new(dtype, &bytes, len, row_bytes, TILE_ROWS);
    let mut decoded = vec![0.0; TILE_ROWS * len];
    kernels::portable().widen(rows, 0..len, &mut decoded, len);

    let x = numbers(lanes * len, 1 << 20);
    let mut wanted = vec![0.0; TILE_ROWS * lanes];
    for (row, wanted) in decoded.chunks(len).zip(wanted.chunks_mut(lanes)) {
        for (wanted, x) in wanted.iter_mut().zip(x.chunks(len)) {
            *wanted = row.iter().zip(x).map(|(w, x)| w * x).sum();
        }
    }
    let (mut first, mut all) = ([0.0; STREAMS], vec![0.0; TILE_ROWS * lanes]);
    if let Some(quantized) = kernels.quantized(dtype) {
        multiply_blocks(quantized, rows, &x, len, &mut first, &mut all);
    } else {
        let mut tile = vec![0.0; len * lanes];
        kernels.matvecs(&streams(rows), &[&x[..len]], &mut first);
        kernels.widen(rows, 0..len, &mut decoded, len);
        kernels.transpose(&x, len, [lanes, len], &mut tile, lanes);
        kernels.multiply(&decoded, [len, 1], &tile, &mut all);
    }
    agree(&all, &wanted) && agree(&first, &wanted.iter().copied().step_by(lanes).collect::<Vec<_>>())
}

/// The products of `rows` with the first token of `x`, and with all of them.
fn multiply_blocks(
    quantized: Quantized,
    rows: Rows,
    x: &[f32],
    len: usize,
    first: &mut [f32],
    all: &mut [f32],
) {
    let mut spans = vec![Span::zeroed(); x.len() / len];
    let mut tile = vec![0.0; TILE_WORDS * spans.len()];
    let (mut panel, mut first_token) = ([Span::zeroed(); TILE_ROWS], Vec::new());
    for columns in [0..SPAN, SPAN..len] {
        quantized.round_for_matvec(&x[columns.clone()], &mut spans[0]);
        first_token.push(spans[0]);
        x.chunks(len).zip(&mut spans).for_each(|(x, span)| quantized.round(&x[columns.clone()], span));
        quantized.pack(&spans, columns.len(), &mut tile);
        quantized.unpack(rows, columns.clone(), &mut panel);
        quantized.multiply(
            &panel,
            Tile { words: &tile, len: columns.len(), tokens: x.len() / len },
            &[],
            all,
        );
    }
    quantized.matvec(&streams(rows), &[&first_token], first);
}

fn attends(kernels: &dyn Kernels) -> bool {
    const LEN: usize = 96;
    let keys: Vec<_> = numbers(8 * LEN, 1 << 20).into_iter().map(f16::from_f32).collect();
    let keys = Heads::new(Rows::new(DType::F16, bytemuck::cast_slice(&keys), LEN, 2 * LEN, 8), 0, 1);
    let [got, wanted] = [kernels, kernels::portable()].map(|kernels| {
        let (mut scores, mut mixed, mut buffer) = ([0.0; 8], [0.0; LEN], [0.0; 4 * LEN]);
        kernels.score(keys, &mut numbers(LEN, 2), &mut scores, &mut buffer);
        kernels.mix(keys, &mut mixed, &mut scores, &mut buffer);
        mixed
    });
    agree(&got, &wanted)
}
