//! The matrix-vector kernel, which reads blocks in place and unpacks them once for up to four tokens.
//!
//! Each token has sums of its own, taken in one order, so its result doesn't depend on how many others there are.

use std::hint::black_box;

use super::{Span, center, codes, in_fours, is_wide};
use crate::backend::cpu::kernels::formats::Format;
use crate::backend::cpu::kernels::{Rows, SPAN, STREAMS, Streams};
use crate::simd::{Address, Blocks, vectorized};

/// How far ahead several tokens prefetch where one doesn't. Their arithmetic for a span fills the processor's window, so
/// it no longer reaches the next span's loads by itself.
const SEVERAL_TOKENS_AHEAD: usize = 512;

/// `x` has the spans of each token, and `out` the products of one token after another.
pub(super) unsafe fn matvec<S: Blocks, W: Format, const TOKENS: usize>(
    streams: &Streams,
    x: &[&[Span]],
    out: &mut [f32],
) {
    let Rows { len, count, .. } = Rows::alike(streams);
    let (whole, spans) = (len / SPAN, len.div_ceil(SPAN));
    let x: [_; TOKENS] = std::array::from_fn(|token| &x[token][..spans]);
    let mut factors = [[[0.0; _]; STREAMS]; TOKENS];
    // SAFETY: the caller vouches for the instructions and the format, and each row has the values that `x` has.
    unsafe {
        vectorized!(S, {
            for row in 0..count {
                let at = streams.each_ref().map(|rows| rows.first().add(row * rows.stride));
                let at: [_; STREAMS] =
                    std::array::from_fn(|vector| S::At::of(&at[vector * S::ROWS % STREAMS..]));
                let mut dots = RowDots::<S, TOKENS> { at, sums: [[S::splat(0.0); STREAMS]; TOKENS] };
                // Each place is found afresh. Stepped pointers end up in a vector register, and are slow to get out.
                let places = |span: usize| at.map(|at| at.add(SPAN / W::LEN * span * size_of::<W>()));
                for span in 0..whole {
                    dots.at = places(span);
                    let x = x.map(|x| x.get_unchecked(span));
                    if in_fours::<S, W>() && S::ROWS > 1 {
                        dots.add_span_in_fours::<W>(x);
                    } else {
                        dots.add_span::<W>(x, &mut factors);
                    }
                }
                if W::LEN < SPAN && whole < spans {
                    dots.at = places(whole);
                    dots.add_blocks::<W>(x.map(|x| &x[whole]), len % SPAN / 32);
                }
                for (token, sums) in dots.sums.into_iter().enumerate() {
                    for (stream, sum) in S::row_sums(sums).into_iter().enumerate() {
                        out[(token * STREAMS + stream) * count + row] = sum;
                    }
                }
            }
        })
    }
}

/// Puts a whole span of activations in the order that [`four_vectors`] gives the weights.
pub(super) fn interleave<W: Format>(span: &mut Span) {
    let plain = span.codes;
    for (four, vectors) in span.codes[..SPAN / 4].as_chunks_mut::<32>().0.iter_mut().enumerate() {
        *vectors = std::array::from_fn(|word| {
            let (vector, lane) = (word / 8, word % 8);
            match W::PAIRED_NIBBLES {
                Some(_) => plain[8 * (lane / 2 * 2 + four) + 2 * vector + lane % 2],
                None => plain[8 * (4 * four + lane % 4) + lane / 4 * 4 + vector],
            }
        });
    }
}

/// For each vector, each group's scale times that of one token's activations.
type Factors = [[f32; 32]; STREAMS];

/// The products of one row of each stream with each token's activations, part of the way along.
struct RowDots<S: Blocks, const TOKENS: usize> {
    at: [S::At; STREAMS],
    sums: [[S::F; STREAMS]; TOKENS],
}

impl<S: Blocks, const TOKENS: usize> RowDots<S, TOKENS> {
    /// How many of the places are in use.
    const VECTORS: usize = STREAMS / S::ROWS;

    #[inline(always)]
    unsafe fn add_span<W: Format>(&mut self, x: [&Span; TOKENS], factors: &mut [Factors; TOKENS]) {
        let span_bytes = SPAN / W::LEN * size_of::<W>();
        // SAFETY: the caller vouches for the instructions, and for a whole span in each row.
        unsafe {
            self.read_ahead(span_bytes);
            for (vector, &at) in self.at[..Self::VECTORS].iter().enumerate() {
                let scales = W::scales::<S>(at, size_of::<W>());
                for ((x, sums), factors) in x.iter().zip(&mut self.sums).zip(&mut *factors) {
                    for part in 0..32 / W::GROUP {
                        let factor =
                            S::mul(scales.scale[part], S::repeat_floats(x.scales.as_ptr().add(8 * part)));
                        let factor = if W::GROUP == 16 { S::arrange_pairs(factor) } else { factor };
                        S::store(factors[vector].as_mut_ptr().add(S::LANES * part), factor);
                        let extras = S::repeat_floats(x.extras.as_ptr().add(8 * part));
                        sums[vector] = add_bases::<S, W>(sums[vector], scales.base[part], extras);
                    }
                }
            }
            // A broadcast from memory is only a load; from a register it would compete with the arithmetic.
            if S::ROWS == 1 {
                black_box(&mut *factors);
            }
            if in_fours::<S, W>() {
                unrolled!(vector => { self.add_fours::<W>(x, vector, factors) }, 0 1 2 3);
            } else if W::LEN == SPAN || S::ROWS > 1 {
                unrolled!(first => { self.add_two::<W>(x, first, factors) }, 0 2 4 6);
            } else {
                for two in 0..4 {
                    self.add_two::<W>(x, 2 * two, factors);
                }
            }
        }
    }

    /// Adds one row's span [in fours](four_vectors), with factors from memory.
    #[inline(always)]
    unsafe fn add_fours<W: Format>(
        &mut self,
        x: [&Span; TOKENS],
        vector: usize,
        factors: &[Factors; TOKENS],
    ) {
        // SAFETY: the caller vouches for the instructions, and for a whole span in the row.
        unsafe {
            let codes = [four_vectors::<S, W>(self.at[vector], 0), four_vectors::<S, W>(self.at[vector], 1)];
            for ((x, sums), factors) in x.iter().zip(&mut self.sums).zip(factors) {
                let (mut sum, factors) = (sums[vector], factors[vector].as_ptr());
                unrolled!(four => {
                    let factor = match W::GROUP {
                        _ if W::PAIRED_NIBBLES.is_some() => S::pick(S::load(factors), PAIRED_GROUPS[four]),
                        32 => S::repeat_four(factors.add(4 * four)),
                        _ => S::load(factors.add(8 * four)),
                    };
                    sum = S::settle(S::mul_add(dot_four::<S, W>(codes[four], x, four), factor, sum));
                }, 0 1);
                sums[vector] = sum;
            }
        }
    }

    /// As [`add_span`](Self::add_span) [in fours](four_vectors), where there are registers enough for the factors.
    #[inline(always)]
    unsafe fn add_span_in_fours<W: Format>(&mut self, x: [&Span; TOKENS]) {
        let span_bytes = SPAN / W::LEN * size_of::<W>();
        // SAFETY: the caller vouches for the instructions, and for a whole span in each row.
        unsafe {
            self.read_ahead(span_bytes);
            for (vector, &at) in self.at[..Self::VECTORS].iter().enumerate() {
                let scales = W::scales::<S>(at, size_of::<W>());
                unrolled!(four => {
                    let codes = four_vectors::<S, W>(at, four);
                    let (part, groups) = match (W::GROUP, four) {
                        _ if W::PAIRED_NIBBLES.is_some() => (0, PAIRED_GROUPS[four]),
                        (32, 0) => (0, [0, 1, 2, 3, 0, 1, 2, 3]),
                        (32, _) => (0, [4, 5, 6, 7, 4, 5, 6, 7]),
                        _ => (four, [0, 2, 4, 6, 1, 3, 5, 7]),
                    };
                    for (x, sums) in x.iter().zip(&mut self.sums) {
                        if part == four {
                            let extras = S::repeat_floats(x.extras.as_ptr().add(8 * part));
                            sums[vector] = add_bases::<S, W>(sums[vector], scales.base[part], extras);
                        }
                        let factors = S::mul(scales.scale[part], S::repeat_floats(x.scales.as_ptr().add(8 * part)));
                        let products = dot_four::<S, W>(codes, x, four);
                        sums[vector] = S::mul_add(products, S::pick(factors, groups), sums[vector]);
                    }
                }, 0 1);
            }
        }
    }

    #[inline(always)]
    unsafe fn read_ahead(&self, bytes: usize) {
        for at in &self.at[..Self::VECTORS] {
            for row in 0..S::ROWS {
                // SAFETY: the caller vouches for the instructions.
                unsafe {
                    S::read_ahead(at.row(row), bytes);
                    for line in 0..if S::READ_AHEAD == 0 && TOKENS > 1 { bytes.div_ceil(64) } else { 0 } {
                        S::prefetch(at.row(row).wrapping_add(SEVERAL_TOKENS_AHEAD + 64 * line));
                    }
                }
            }
        }
    }

    /// Adds two vectors of each row. In most large blocks they come from the same bytes.
    #[inline(always)]
    unsafe fn add_two<W: Format>(&mut self, x: [&Span; TOKENS], first: usize, factors: &[Factors; TOKENS]) {
        // SAFETY: the caller vouches for the instructions, and that each row's span has these vectors.
        unsafe {
            // Every row uses these, and the compiler won't keep a load across `settle`.
            let mut loaded = [[activations::<S, W>(x[0], first); 2]; TOKENS];
            for (loaded, x) in loaded.iter_mut().zip(x) {
                *loaded = [activations::<S, W>(x, first), activations::<S, W>(x, first + 1)];
            }
            for (vector, &at) in self.at[..Self::VECTORS].iter().enumerate() {
                let codes = [codes::<S, W>(at, first), codes::<S, W>(at, first + 1)];
                for ((x, sums), factors) in loaded.iter().zip(&mut self.sums).zip(factors) {
                    let (sum, factors) = (&mut sums[vector], factors[vector].as_ptr());
                    for (offset, codes) in codes.into_iter().enumerate() {
                        let index = first + offset;
                        let factor = match W::GROUP {
                            32 => S::splat_one(factors, index),
                            _ => S::splat_pair(factors.add(index / 4 * S::LANES), index % 4),
                        };
                        *sum = S::mul_add(dot::<S, W>(codes, x[offset]), factor, *sum);
                    }
                    *sum = S::settle(*sum);
                }
            }
        }
    }

    /// Adds the small blocks that follow the last whole span.
    #[inline(always)]
    unsafe fn add_blocks<W: Format>(&mut self, x: [&Span; TOKENS], blocks: usize) {
        // SAFETY: the caller vouches for the instructions, and for that many blocks in each row.
        unsafe {
            self.read_ahead(blocks * size_of::<W>());
            for index in 0..blocks {
                for (vector, &at) in self.at[..Self::VECTORS].iter().enumerate() {
                    let scales = W::scales::<S>(at.add(index * size_of::<W>()), 0);
                    let codes = codes::<S, W>(at, index);
                    for (x, sums) in x.iter().zip(&mut self.sums) {
                        // All eight lanes will add the base.
                        let (scale, extra) = (S::splat(x.scales[index]), S::splat(x.extras[index] / 8.0));
                        let sum = add_bases::<S, W>(sums[vector], scales.base[0], extra);
                        sums[vector] = S::mul_add(
                            dot::<S, W>(codes, activations::<S, W>(x, index)),
                            S::mul(scales.scale[0], scale),
                            sum,
                        );
                    }
                }
            }
        }
    }
}

/// With [`Format::PAIRED_NIBBLES`], the vector that each lane of [`four_vectors`] holds a half of.
const PAIRED_GROUPS: [[i32; 8]; 2] = [[0, 0, 2, 2, 4, 4, 6, 6], [1, 1, 3, 3, 5, 5, 7, 7]];

/// The first or the last four vectors of a span, interleaved. Lane `i` then holds the first half of vector `i` in all
/// four, and lane `4 + i` its second half, so their products add up as integers.
///
/// Paired nibbles are interleaved before they are parted, in half the shuffles. Their fours are the even vectors and
/// the odd ones.
#[inline(always)]
unsafe fn four_vectors<S: Blocks, W: Format>(at: S::At, four: usize) -> [S::B; 4] {
    // SAFETY: the caller vouches for the instructions and the span. A closure here might be compiled without them.
    unsafe {
        if let Some(offset) = W::PAIRED_NIBBLES {
            let mut vectors = S::load_interleaved(at.add(offset));
            unrolled!(index => { vectors[index] = S::field(vectors[index], 4 * four, 4, 0) }, 0 1 2 3);
            return vectors;
        }
        let mut vectors = [codes::<S, W>(at, 4 * four); 4];
        unrolled!(index => { vectors[index] = codes::<S, W>(at, 4 * four + index) }, 1 2 3);
        S::interleave(vectors)
    }
}

/// The products of those with their activations.
#[inline(always)]
unsafe fn dot_four<S: Blocks, W: Format>(codes: [S::B; 4], x: &Span, four: usize) -> S::F {
    // SAFETY: the caller vouches for the instructions, and `four` is 0 or 1.
    unsafe { S::dot_four(codes, x.codes.as_ptr().cast::<u8>().add(128 * four), W::CENTER > 16) }
}

/// Adds what a product of plain codes leaves out, given the sums of the groups' activations.
#[inline(always)]
unsafe fn add_bases<S: Blocks, W: Format>(sum: S::F, bases: S::F, sums: S::F) -> S::F {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        match center::<S, W>() {
            _ if W::AFFINE => S::mul_add(bases, sums, sum),
            0 => sum,
            center => S::mul_add(bases, S::mul(sums, S::splat(-f32::from(center))), sum),
        }
    }
}

/// The codes of vector `index`, which fill both registers only if they are widened.
#[inline(always)]
unsafe fn activations<S: Blocks, W: Format>(x: &Span, index: usize) -> [S::B; 2] {
    let codes = x.codes.as_ptr().cast::<u8>();
    // SAFETY: the caller vouches for the instructions, and `index` is below 8.
    unsafe {
        if is_wide::<S, W>() {
            [S::repeat_bytes(codes.add(64 * index)), S::repeat_bytes(codes.add(64 * index + 32))]
        } else {
            [S::repeat_bytes(codes.add(32 * index)); 2]
        }
    }
}

/// The products of a vector of weights with its activations.
#[inline(always)]
unsafe fn dot<S: Blocks, W: Format>(codes: S::B, x: [S::B; 2]) -> S::F {
    // SAFETY: the caller vouches for the instructions.
    unsafe { if is_wide::<S, W>() { S::dot_widened(codes, x, W::GROUP == 16) } else { S::dot(codes, x[0]) } }
}
