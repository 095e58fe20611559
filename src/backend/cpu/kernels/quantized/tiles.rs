//! The matrix-matrix kernels. Each token has a vector lane and weights are broadcast, so weights are only ever
//! unpacked, a span at a time, and never transposed.

use std::hint::black_box;

use super::{EXTRAS, SCALES, STARTS, Span, TILE_WORDS, Tile, codes, is_wide};
use crate::backend::cpu::kernels::formats::Format;
use crate::backend::cpu::kernels::{SPAN, TILE_ROWS};
use crate::simd::{Bytes, Dots, vectorized};

pub(super) unsafe fn unpack<S: Bytes, W: Format>(
    first: *const u8,
    stride: usize,
    len: usize,
    panel: &mut [Span],
) {
    assert!(len <= SPAN);
    // SAFETY: the caller vouches for the instructions, and for `len` values in each row.
    unsafe {
        vectorized!(S, {
            for (row, span) in panel.iter_mut().enumerate() {
                unpack_span::<S, W>(first.add(row * stride), len, span);
            }
        })
    }
}

#[inline(always)]
unsafe fn unpack_span<S: Bytes, W: Format>(at: *const u8, len: usize, span: &mut Span) {
    let block_bytes = size_of::<W>();
    let span_bytes = SPAN / W::LEN * block_bytes;
    // SAFETY: the caller vouches for the instructions and for `len` values at `at`, at most a span's.
    unsafe {
        for line in 0..span_bytes.div_ceil(64) {
            S::prefetch(at.wrapping_add(span_bytes + 63 + 64 * line));
        }
        if W::LEN == SPAN || len == SPAN {
            let scales = W::scales::<S>(at, block_bytes);
            for part in 0..32 / W::GROUP {
                store_scales::<S, W>(span, 8 * part, scales.scale[part], scales.base[part]);
            }
            unrolled!(index => { store_codes::<S, W>(span, index, codes::<S, W>(at, index)) });
        } else {
            for index in 0..len / 32 {
                // All lanes are alike, and the next block overwrites the spare ones.
                let scales = W::scales::<S>(at.add(index * block_bytes), 0);
                store_scales::<S, W>(span, index, scales.scale[0], scales.base[0]);
                store_codes::<S, W>(span, index, codes::<S, W>(at, index));
            }
        }
    }
}

#[inline(always)]
unsafe fn store_scales<S: Bytes, W: Format>(span: &mut Span, group: usize, scale: S::F, base: S::F) {
    // SAFETY: the caller vouches for the instructions, and `group` is at most 8 of 16.
    unsafe {
        S::store(span.scales.as_mut_ptr().add(group), scale);
        if W::AFFINE {
            // Dot products in a tile are centred, so the base gives that back.
            S::store(
                span.extras.as_mut_ptr().add(group),
                S::mul_add(scale, S::splat(W::CENTER.into()), base),
            );
        }
    }
}

#[inline(always)]
unsafe fn store_codes<S: Bytes, W: Format>(span: &mut Span, index: usize, codes: S::B) {
    let to = span.codes.as_mut_ptr().cast::<u8>();
    // SAFETY: the caller vouches for the instructions, and `index` is below 8.
    unsafe {
        if is_wide::<S, W>() {
            S::store_widened(to.add(64 * index), codes);
        } else {
            S::store_bytes(to.add(32 * index), codes);
        }
    }
}

pub(super) unsafe fn pack<S: Dots>(
    spans: &[Span],
    len: usize,
    tile: &mut [f32],
    group: usize,
    wide: bool,
    center: u8,
) {
    let tokens = 2 * S::LANES;
    assert!(spans.len() == tokens && tile.len() >= TILE_WORDS * tokens && len <= SPAN);
    let (from, to) = (spans.as_ptr().cast::<f32>(), tile.as_mut_ptr());
    let code_words = if wide { len / 2 } else { len / 4 };
    // SAFETY: the caller vouches for the instructions, and the sizes were just checked.
    unsafe {
        vectorized!(S, {
            for word in (0..code_words).step_by(8).chain((SCALES..STARTS).step_by(8)) {
                for token in (0..tokens).step_by(8) {
                    S::transpose(
                        from.add(token * STARTS + word),
                        STARTS,
                        to.add(word * tokens + token),
                        tokens,
                    );
                }
            }
            if wide {
                return;
            }
            let center = S::splat_word(u32::from_ne_bytes([center; 4]));
            for index in 0..len / group {
                for token in [0, S::LANES] {
                    let mut sums = S::splat_word(0);
                    for word in index * group / 4..(index + 1) * group / 4 {
                        sums =
                            S::dot_bytes(sums, center, S::load_words(to.add(word * tokens + token).cast()));
                    }
                    S::store_words(
                        to.add((STARTS + index) * tokens + token).cast(),
                        S::negate_byte_sums(sums),
                    );
                }
            }
        })
    }
}

/// Unless it is `CENTERED`, dot products start from zero, which saves an addition where that is apart from the multiply.
pub(super) unsafe fn multiply<
    S: Dots,
    const GROUP: usize,
    const WIDE: bool,
    const AFFINE: bool,
    const CENTERED: bool,
>(
    panel: &[Span],
    Tile { words: tile, len, tokens: used }: Tile,
    ahead: &[u8],
    sums: &mut [f32],
) {
    let tokens = 2 * S::LANES;
    assert!(tile.len() >= TILE_WORDS * tokens && sums.len() >= panel.len() * tokens && len <= SPAN);
    // SAFETY: the caller vouches for the instructions, and the sizes were just checked.
    unsafe {
        vectorized!(S, {
            let (blocks, _) = panel.as_chunks::<TILE_ROWS>();
            let mut ahead = ahead.chunks(ahead.len().div_ceil(blocks.len()).max(1));
            for (rows, sums) in blocks.iter().zip(sums.chunks_exact_mut(TILE_ROWS * tokens)) {
                for line in ahead.next().unwrap_or_default().chunks(64) {
                    S::prefetch(line.as_ptr());
                }
                for group in 0..len / GROUP {
                    // Hidden from the compiler, which would keep a second copy of the sums on the stack.
                    let sums = black_box(sums.as_mut_ptr());
                    match used <= S::LANES {
                        true => multiply_group::<S, GROUP, WIDE, AFFINE, CENTERED, 1>(
                            rows,
                            tile.as_ptr(),
                            group,
                            sums,
                        ),
                        false => multiply_group::<S, GROUP, WIDE, AFFINE, CENTERED, 2>(
                            rows,
                            tile.as_ptr(),
                            group,
                            sums,
                        ),
                    }
                }
            }
        })
    }
}

/// The integer sums fill the registers, so the `f32` sums live in the first-level cache.
#[inline(always)]
unsafe fn multiply_group<
    S: Dots,
    const GROUP: usize,
    const WIDE: bool,
    const AFFINE: bool,
    const CENTERED: bool,
    const HALVES: usize,
>(
    rows: &[Span; TILE_ROWS],
    tile: *const f32,
    group: usize,
    sums: *mut f32,
) {
    let words = const { if WIDE { GROUP / 2 } else { GROUP / 4 } };
    let lanes = |word: usize, half: usize| tile.wrapping_add((2 * word + half) * S::LANES);
    // SAFETY: the caller vouches for the instructions, the tile, the sums, and that a span has this group.
    unsafe {
        let mut dots = [[S::splat_word(0); HALVES]; TILE_ROWS];
        if CENTERED {
            dots = [tile_words::<S, HALVES>(tile, STARTS + group); TILE_ROWS];
        }
        // Too long for the compiler to unroll, but counting the steps would take a tenth of the instructions.
        unrolled!(step => {
            if step < words {
                multiply_word::<S, WIDE, HALVES>(rows, tile, group * words + step, &mut dots);
            }
        }, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (index, (row, dots)) in rows.iter().zip(dots).enumerate() {
            let scale = S::splat(*row.scales.get_unchecked(group));
            for (half, dot) in dots.into_iter().enumerate() {
                let at = sums.add((2 * index + half) * S::LANES);
                let dot = if WIDE { S::short_sums(dot) } else { S::byte_sums(dot) };
                let mut sum =
                    S::mul_add(S::mul(dot, scale), S::load(lanes(SCALES + group, half)), S::load(at));
                if AFFINE {
                    let base = S::splat(*row.extras.get_unchecked(group));
                    sum = S::mul_add(base, S::load(lanes(EXTRAS + group, half)), sum);
                }
                S::store(at, sum);
            }
        }
    }
}

/// Adds the products of one word of each row's codes with that word of every token's.
#[inline(always)]
unsafe fn multiply_word<S: Dots, const WIDE: bool, const HALVES: usize>(
    rows: &[Span; TILE_ROWS],
    tile: *const f32,
    word: usize,
    dots: &mut [[S::I; HALVES]; TILE_ROWS],
) {
    // SAFETY: the caller vouches for the instructions and the tile, and that a span has this word.
    unsafe {
        let x = tile_words::<S, HALVES>(tile, word);
        for (row, dots) in rows.iter().zip(dots) {
            let codes = S::splat_word(*row.codes.get_unchecked(word));
            for (dot, x) in dots.iter_mut().zip(x) {
                *dot = if WIDE { S::dot_shorts(*dot, codes, x) } else { S::dot_bytes(*dot, codes, x) };
            }
        }
    }
}

/// One word of each token in the first one or two halves of a tile.
#[inline(always)]
unsafe fn tile_words<S: Dots, const HALVES: usize>(tile: *const f32, word: usize) -> [S::I; HALVES] {
    // SAFETY: the caller vouches for the instructions and the tile, and that it has this word.
    unsafe {
        let at = tile.add(2 * word * S::LANES).cast::<u32>();
        let mut words = [S::load_words(at); HALVES];
        words[HALVES - 1] = S::load_words(at.add((HALVES - 1) * S::LANES));
        words
    }
}
