//! Integer kernels for block formats.
//!
//! Activations are rounded to 8 bits (16 where the weights are widened), with an `f32` scale for every 32 values.
//! Products are summed as integers within a group, and groups as `f32`.

/// Repeats a block for some numbers, by default those of a span's vectors, so that shifts become constants.
macro_rules! unrolled {
    ($index:ident => $body:block) => { unrolled!($index => $body, 0 1 2 3 4 5 6 7) };
    ($index:ident => $body:block, $($value:literal)*) => {$({
        let $index: usize = $value;
        $body
    })*};
}

mod matvec;
mod round;
mod tiles;

use std::{mem::offset_of, ops::Range};

use bytemuck::{Pod, Zeroable};

use self::{
    matvec::{interleave, matvec},
    round::round,
    tiles::{multiply, pack, unpack},
};
use super::{Rows, SPAN, Streams, formats::Format};
use crate::{
    DType,
    dtype::match_type,
    simd::{Address, Blocks, Dots},
};

/// Up to 256 unpacked weights or rounded activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(in crate::backend::cpu) struct Span {
    /// Bytes, or `i16` if widened.
    codes: [u32; SPAN / 2],
    /// One for each group.
    scales: [f32; 16],
    /// Each group's base for weights, and its sum for activations. Their product is what the codes leave out.
    extras: [f32; 16],
}

// A tile is the transpose of several tokens' spans, and then the sums that each group's dot products start from.
const SCALES: usize = offset_of!(Span, scales) / 4;
const EXTRAS: usize = offset_of!(Span, extras) / 4;
const STARTS: usize = size_of::<Span>() / 4;
/// The words that a tile takes for each token.
pub(in crate::backend::cpu) const TILE_WORDS: usize = STARTS + 16;

/// What [`Quantized::pack`] made of `len` values of each token.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Tile<'a> {
    pub words: &'a [f32],
    pub len: usize,
    /// If the lanes after these are half or more, they are left out.
    pub tokens: usize,
}

type Matvec = unsafe fn(&Streams, &[&[Span]], &mut [f32]);

/// The kernels for one format, on an instruction set that the processor has. Every `len` counts values.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Quantized {
    dtype: DType,
    round: unsafe fn(&[f32], &mut Span),
    /// For 1 to 4 tokens.
    matvecs: [Matvec; 4],
    interleave: Option<fn(&mut Span)>,
    unpack: unsafe fn(*const u8, usize, usize, &mut [Span]),
    pack: unsafe fn(&[Span], usize, &mut [f32]),
    multiply: unsafe fn(&[Span], Tile, &[u8], &mut [f32]),
}

impl Quantized {
    /// Rounds up to a span of activations.
    pub fn round(&self, values: &[f32], span: &mut Span) {
        // SAFETY: `find` was told that the processor has the instructions.
        unsafe { (self.round)(values, span) }
    }

    /// As [`round`](Self::round), in the order that [`matvec`](Self::matvec) takes.
    pub fn round_for_matvec(&self, values: &[f32], span: &mut Span) {
        self.round(values, span);
        if let Some(interleave) = self.interleave.filter(|_| values.len() == SPAN) {
            interleave(span);
        }
    }

    /// As [`Kernels::matvecs`](super::Kernels::matvecs), with the rounded activations of each token.
    pub fn matvec(&self, streams: &Streams, x: &[&[Span]], out: &mut [f32]) {
        assert!(streams[0].dtype == self.dtype);
        let (most, products) = (self.matvecs.len(), streams.len() * streams[0].count);
        for (x, out) in x.chunks(most).zip(out.chunks_mut(most * products)) {
            // SAFETY: as above, and the rows have this format.
            unsafe { self.matvecs[x.len() - 1](streams, x, out) };
        }
    }

    /// Unpacks the same span of each row.
    pub fn unpack(&self, rows: Rows, columns: Range<usize>, panel: &mut [Span]) {
        assert!(rows.dtype == self.dtype && columns.start.is_multiple_of(SPAN));
        assert!(!columns.is_empty() && columns.end <= rows.len);
        let first =
            rows.first().wrapping_add(columns.start / self.dtype.block_len() * self.dtype.block_bytes());
        // SAFETY: as above, and every row has these columns.
        unsafe { (self.unpack)(first, rows.stride, columns.len(), &mut panel[..rows.count]) }
    }

    /// Makes a tile from one span for each of its tokens.
    pub fn pack(&self, spans: &[Span], len: usize, tile: &mut [f32]) {
        // SAFETY: as above.
        unsafe { (self.pack)(spans, len, tile) }
    }

    /// Adds the products of a multiple of [`TILE_ROWS`](super::TILE_ROWS) spans with a tile to `sums`, by row and then token.
    /// Meanwhile it prefetches `ahead`.
    pub fn multiply(&self, panel: &[Span], tile: Tile, ahead: &[u8], sums: &mut [f32]) {
        // SAFETY: as above.
        unsafe { (self.multiply)(panel, tile, ahead, sums) }
    }

    /// # Safety
    /// The processor must have the instructions of `S`.
    pub(super) unsafe fn find<S: Dots>(dtype: DType) -> Option<Self> {
        // As a constant, it compiles only the kernels that it chooses.
        match_type!(dtype, B => Some(const { Self::of::<S, B>() }), _ => None)
    }

    const fn of<S: Dots, W: Format>() -> Self {
        let wide = is_wide::<S, W>();
        Self {
            dtype: W::DTYPE,
            round: match (wide, W::GROUP) {
                (true, 32) => round::<S::Narrow, 32, true>,
                (true, _) => round::<S::Narrow, 16, true>,
                (_, 32) => round::<S::Narrow, 32, false>,
                _ => round::<S::Narrow, 16, false>,
            },
            // Widened codes gain nothing from two rows to a vector: joining the rows costs what it saves.
            matvecs: if wide { matvecs::<S::Narrow, W>() } else { matvecs::<S, W>() },
            interleave: if in_fours::<S, W>() { Some(interleave::<W>) } else { None },
            unpack: unpack::<S::Narrow, W>,
            pack: |spans, len, tile| {
                // SAFETY: `find` was told that the processor has the instructions.
                unsafe { pack::<S>(spans, len, tile, W::GROUP, is_wide::<S, W>(), center::<S, W>()) }
            },
            multiply: match (wide, W::GROUP, W::AFFINE, center::<S, W>()) {
                (true, 32, ..) => multiply::<S, 32, true, false, false>,
                (true, ..) => multiply::<S, 16, true, false, false>,
                (_, 32, false, _) => multiply::<S, 32, false, false, true>,
                (_, 32, true, 0) => multiply::<S, 32, false, true, false>,
                (_, 32, true, _) => multiply::<S, 32, false, true, true>,
                (.., false, _) => multiply::<S, 16, false, false, true>,
                (.., true, 0) => multiply::<S, 16, false, true, false>,
                (.., true, _) => multiply::<S, 16, false, true, true>,
            },
        }
    }
}

const fn matvecs<S: Blocks, W: Format>() -> [Matvec; 4] {
    [matvec::<S, W, 1>, matvec::<S, W, 2>, matvec::<S, W, 3>, matvec::<S, W, 4>]
}

const fn is_wide<S: Blocks, W: Format>() -> bool {
    W::FULL && S::WIDENS
}

const fn in_fours<S: Blocks, W: Format>() -> bool {
    S::IN_FOURS && !is_wide::<S, W>()
}

/// [`Format::CENTER`] for the codes that [`codes`] returns.
const fn center<S: Blocks, W: Format>() -> u8 {
    if W::FULL && S::BIASES { W::BIAS } else { W::CENTER }
}

/// Vector `index` of the span at `at`, as this instruction set multiplies it.
#[inline(always)]
unsafe fn codes<S: Blocks, W: Format>(at: S::At, index: usize) -> S::B {
    // SAFETY: the caller vouches for the instructions, and that the span has such a vector.
    unsafe {
        let codes = match W::LEN {
            32 => W::codes::<S>(at.add(index * size_of::<W>()), 0),
            _ => W::codes::<S>(at, index),
        };
        if W::FULL && S::BIASES { S::add_to_bytes(codes, W::BIAS) } else { codes }
    }
}
