//! Each of ggml's block formats: its byte layout, its decoder, and the search that quantises it, if any.
//!
//! Field names are ggml's. Every block has alignment 1, so any bytes may be viewed as blocks.

use bytemuck::{Pod, Zeroable};
use half::f16;

pub(crate) use self::{codebooks::*, k_quants::*, small::*, tables::*};
use super::{DType, quantize::*};
use crate::simd::{LANES, Lanes};

/// The greatest scale that an `f16` holds.
pub(super) const HALF_MAX: f32 = f16::MAX.to_f32_const();

/// A little-endian `f16` at any address.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Half(pub [u8; 2]);

impl Half {
    #[inline(always)]
    pub(crate) fn new(value: f32) -> Self {
        Self(f16::from_f32_const(value).to_le_bytes())
    }

    #[inline(always)]
    fn splat<V: Lanes>(self) -> V {
        V::from_halves([self.0; LANES])
    }
}

/// A run of values that share their scales.
pub(crate) trait Block: Pod {
    const DTYPE: DType;
    /// The values in one block.
    const LEN: usize = Self::DTYPE.block_len();

    /// Writes the block's `LEN` values, exactly as ggml computes them.
    fn decode_on<V: Lanes>(&self, out: &mut [f32]);
}

macro_rules! block {
    ($(#[$doc:meta])* $name:ident: $dtype:ident { $($field:ident: $type:ty),* } => |$block:ident, $out:ident| $decode:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            $(pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == DType::$dtype.block_bytes() && align_of::<$name>() == 1);

        impl Block for $name {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn decode_on<V: Lanes>(&self, out: &mut [f32]) {
                let ($block, $out) = (self, &mut out[..Self::LEN]);
                $decode
            }
        }
    };
}

mod codebooks;
mod k_quants;
mod small;
mod tables;

/// Fills blocks of 32 from their numbers and their codes.
fn fill<B>(out: &mut [B], codes: &[u8; SPAN], block: impl Fn(usize, &[u8; 32]) -> B) {
    for (index, (out, codes)) in out.iter_mut().zip(codes.as_chunks().0).enumerate() {
        *out = block(index, codes);
    }
}

/// Stores `BITS` bits of each code, from bit `shift` up.
///
/// All formats interleave in the same way: `RUN` bytes hold `RUN` consecutive codes in their lowest
/// bits, the next `RUN` codes in the bits above, and so on until the bytes are full.
#[inline(always)]
pub(crate) fn pack<const BITS: usize, const RUN: usize, const BYTES: usize>(
    codes: &[u8],
    shift: u8,
) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    for (run, codes) in codes[..BYTES * 8 / BITS].as_chunks::<RUN>().0.iter().enumerate() {
        let (start, position) = (run * BITS / 8 * RUN, run * BITS % 8);
        for (byte, code) in bytes[start..start + RUN].iter_mut().zip(codes) {
            *byte |= (code >> shift & ((1 << BITS) - 1)) << position;
        }
    }
    bytes
}

/// Adds to `codes` the bits that [`pack`] stored.
#[inline(always)]
pub(crate) fn unpack<const BITS: usize, const RUN: usize, const LEN: usize>(
    bytes: &[u8],
    shift: u8,
    mut codes: [u8; LEN],
) -> [u8; LEN] {
    for (run, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let (start, position) = (run * BITS / 8 * RUN, run * BITS % 8);
        for (code, byte) in codes.iter_mut().zip(&bytes[start..start + RUN]) {
            *code |= (byte >> position & ((1 << BITS) - 1)) << shift;
        }
    }
    codes
}

/// The 4-bit codes of a block of 32.
#[inline(always)]
pub(crate) fn nibbles(qs: &[u8; 16]) -> [u8; 32] {
    unpack::<4, 16, _>(qs, 0, [0; _])
}

#[inline(always)]
fn centred<V: Lanes>(codes: &[u8], zero: u8, scale: V, out: &mut [f32]) {
    for (out, codes) in out.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
        *out = (scale * (V::from_signed_bytes(*codes) - V::splat(zero.into()))).to_array();
    }
}

#[inline(always)]
fn shifted<V: Lanes>(codes: &[u8], scale: V, offset: V, out: &mut [f32]) {
    for (out, codes) in out.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
        *out = (scale * V::from_signed_bytes(*codes) + offset).to_array();
    }
}
