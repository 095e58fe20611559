//! How each block format unpacks into vectors of codes and scales.
//!
//! Kernels walk a row in spans of 256 values: one large block, or eight small ones. A span is eight vectors of 32
//! codes, and its codes fall into groups that share a scale.

use std::mem::offset_of;

use crate::dtype::blocks::*;
use crate::simd::{Address, Blocks};

/// A span's scales and bases, one of each for every group. Only groups of 16 use the second vectors.
pub(super) struct Scales<S: Blocks> {
    pub scale: [S::F; 2],
    pub base: [S::F; 2],
}

impl<S: Blocks> Scales<S> {
    #[inline(always)]
    fn symmetric(scale: S::F) -> Self {
        Self::affine(scale, scale)
    }

    #[inline(always)]
    fn affine(scale: S::F, base: S::F) -> Self {
        Self { scale: [scale; 2], base: [base; 2] }
    }
}

/// A value is `scale * code + base` if the format is affine, and otherwise `scale * (code - CENTER)`.
///
/// A block holds 32 or 256 values.
pub(super) trait Format: Block {
    /// The values in a group: 32 or 16.
    const GROUP: usize = 32;
    const AFFINE: bool = false;
    /// Whether codes are signed and take all eight bits.
    const FULL: bool = false;
    /// What makes such codes unsigned. Taking it out of a sum again costs precision, so small codes have a small one.
    const BIAS: u8 = 128;
    /// Unless codes are full, half a group of `code - CENTER` must add up to at most 256 in magnitude, so that its
    /// products fit 16 bits.
    const CENTER: u8 = 0;
    /// Where the codes begin, if each 32 bytes hold one whole vector in their low nibbles and the next in their high.
    const PAIRED_NIBBLES: Option<usize> = None;

    /// The scales of the span at `at`. Small blocks are read `stride` bytes apart, so a stride of 0 reads just one.
    unsafe fn scales<S: Blocks>(at: S::At, stride: usize) -> Scales<S>;
    /// Vector `index` of the block at `at`.
    unsafe fn codes<S: Blocks>(at: S::At, index: usize) -> S::B;
}

/// Defines a format.
macro_rules! describe {
    (
        $block:ty { $(const $key:ident: $type:ty = $value:expr;)* }
        scales($scales_at:ident, $stride:pat) $scales:block
        codes($codes_at:ident, $index:pat) $codes:block
    ) => {
        impl Format for $block {
            $(const $key: $type = $value;)*

            #[inline(always)]
            unsafe fn scales<S: Blocks>($scales_at: S::At, $stride: usize) -> Scales<S> {
                // SAFETY: the caller vouches for the instructions and the blocks, and reads stay in their fields.
                unsafe { $scales }
            }

            #[inline(always)]
            unsafe fn codes<S: Blocks>($codes_at: S::At, $index: usize) -> S::B {
                // SAFETY: as above.
                unsafe { $codes }
            }
        }
    };
}

/// The address of a field of the block at `$at`.
macro_rules! field {
    ($at:ident.$field:ident) => {
        $at.add(offset_of!(Self, $field))
    };
}

describe! {
    BlockQ4_0 {
        const CENTER: u8 = 8;
    }
    scales(at, stride) { Scales::symmetric(S::gather_f16(field!(at.d), stride)) }
    codes(at, _) { S::load_nibbles(field!(at.qs)) }
}

describe! {
    BlockQ4_1 {
        const AFFINE: bool = true;
    }
    scales(at, stride) { Scales::affine(S::gather_f16(field!(at.d), stride), S::gather_f16(field!(at.m), stride)) }
    codes(at, _) { S::load_nibbles(field!(at.qs)) }
}

describe! {
    BlockQ5_0 {
        const CENTER: u8 = 16;
    }
    scales(at, stride) { Scales::symmetric(S::gather_f16(field!(at.d), stride)) }
    codes(at, _) { S::or(S::load_nibbles(field!(at.qs)), S::load_fifth_bits(field!(at.qh))) }
}

describe! {
    BlockQ5_1 {
        const AFFINE: bool = true;
        const CENTER: u8 = 16;
    }
    scales(at, stride) { Scales::affine(S::gather_f16(field!(at.d), stride), S::gather_f16(field!(at.m), stride)) }
    codes(at, _) { S::or(S::load_nibbles(field!(at.qs)), S::load_fifth_bits(field!(at.qh))) }
}

describe! {
    BlockQ8_0 {
        const FULL: bool = true;
    }
    scales(at, stride) { Scales::symmetric(S::gather_f16(field!(at.d), stride)) }
    codes(at, _) { S::load_bytes(field!(at.qs)) }
}

describe! {
    BlockIq4Nl {
        const FULL: bool = true;
    }
    scales(at, stride) { Scales::symmetric(S::gather_f16(field!(at.d), stride)) }
    codes(at, _) { S::look_up(&IQ4_LEVELS, S::load_nibbles(field!(at.qs))) }
}

describe! {
    BlockMxfp4 {
        const CENTER: u8 = 12;
    }
    scales(at, stride) {
        let read = |at: *const u8| std::array::from_fn(|block| BlockMxfp4::scale_of(*at.add(block * stride)));
        Scales::symmetric(S::read_f32(field!(at.e), read))
    }
    codes(at, _) { S::look_up(&const { raised(MXFP4_LEVELS, Self::CENTER) }, S::load_nibbles(field!(at.qs))) }
}

describe! {
    BlockQ2K {
        const GROUP: usize = 16;
        const AFFINE: bool = true;
    }
    scales(at, _) {
        let (d, minus_dmin) = (S::splat_f16(field!(at.d)), negated::<S>(field!(at.dmin)));
        let nibbles = |shift: usize| move |at: *const u8, half: usize| read::<u64>(at.add(8 * half)) >> shift & NIBBLES;
        let at = field!(at.scales);
        Scales { scale: sixteen::<S>(d, at, nibbles(0)), base: sixteen::<S>(minus_dmin, at, nibbles(4)) }
    }
    codes(at, index) { two_bits::<S>(field!(at.qs), index, 0) }
}

describe! {
    BlockQ3K {
        const GROUP: usize = 16;
        const CENTER: u8 = 4;
    }
    scales(at, _) {
        let scale = sixteen::<S>(S::splat_f16(field!(at.d)), field!(at.scales), |at, half| {
            let (low, high) = (read::<u64>(at), u64::from(read::<u32>(at.add(8))));
            let high = high | high >> 2 << 32;
            less_32(low >> (4 * half) & NIBBLES | high << (4 - 4 * half) & (0x30 * ONES))
        });
        Scales { scale, base: scale }
    }
    codes(at, index) {
        S::or(two_bits::<S>(field!(at.qs), index, 0), S::field(S::load_bytes(field!(at.hmask)), index, 1, 2))
    }
}

describe! {
    BlockQ4K {
        const AFFINE: bool = true;
        const PAIRED_NIBBLES: Option<usize> = Some(offset_of!(Self, qs));
    }
    scales(at, _) {
        let [scale, base] = S::six_bit_scales(field!(at.d));
        Scales::affine(scale, base)
    }
    codes(at, index) { S::field(S::load_bytes(field!(at.qs).add(index / 2 * 32)), index % 2 * 4, 4, 0) }
}

describe! {
    BlockQ5K {
        const AFFINE: bool = true;
        const CENTER: u8 = 16;
    }
    scales(at, _) {
        let [scale, base] = S::six_bit_scales(field!(at.d));
        Scales::affine(scale, base)
    }
    codes(at, index) {
        let low = S::field(S::load_bytes(field!(at.qs).add(index / 2 * 32)), index % 2 * 4, 4, 0);
        S::or(low, S::field(S::load_bytes(field!(at.qh)), index, 1, 4))
    }
}

describe! {
    BlockQ6K {
        const GROUP: usize = 16;
        const CENTER: u8 = 32;
    }
    scales(at, _) {
        let scale = sixteen::<S>(S::splat_f16(field!(at.d)), field!(at.scales), |at, half| read(at.add(8 * half)));
        Scales { scale, base: scale }
    }
    codes(at, index) {
        let low = S::load_bytes(field!(at.ql).add(index / 4 * 64 + index % 2 * 32));
        S::or(S::field(low, index / 2 % 2 * 4, 4, 0), two_bits::<S>(field!(at.qh), index, 4))
    }
}

describe! {
    BlockIq4Xs {
        const FULL: bool = true;
    }
    scales(at, _) {
        let codes = S::read_i8(at, |at| {
            let (low, high) = (read::<u32>(field!(at.scales_l)), read::<u16>(field!(at.scales_h)));
            less_32(spread(low.into(), 4) | spread(high.into(), 2) << 4)
        });
        Scales::symmetric(S::mul(S::splat_f16(field!(at.d)), codes))
    }
    codes(at, index) { S::look_up(&IQ4_LEVELS, S::load_nibbles(field!(at.qs).add(index * 16))) }
}

impl<B: Codebook> Format for B {
    const GROUP: usize = B::SCALE_LEN;
    const FULL: bool = true;
    const BIAS: u8 = B::BOUND;

    #[inline(always)]
    unsafe fn scales<S: Blocks>(at: S::At, _: usize) -> Scales<S> {
        // SAFETY: the caller vouches for the instructions and the blocks, which need no alignment and begin with `d`.
        unsafe {
            let odd = |at: *const u8, part: usize| {
                2 * u64::from_le_bytes((*at.cast::<B>()).eight_scales(part.min(32 / B::SCALE_LEN - 1))) + ONES
            };
            let scale = sixteen::<S>(S::mul(S::splat_f16(at), S::splat(B::UNIT)), at, odd);
            Scales { scale, base: scale }
        }
    }

    #[inline(always)]
    unsafe fn codes<S: Blocks>(at: S::At, index: usize) -> S::B {
        // SAFETY: as above.
        unsafe {
            S::read_signed(
                at,
                #[inline(always)]
                |at| ((*at.cast::<B>()).magnitudes(index), (*at.cast::<B>()).signs(index)),
            )
        }
    }
}

const ONES: u64 = 0x0101_0101_0101_0101;
const NIBBLES: u64 = 15 * ONES;

const fn raised(mut table: [i8; 16], by: u8) -> [i8; 16] {
    let mut index = 0;
    while index < 16 {
        table[index] += by as i8;
        index += 1;
    }
    table
}

/// Subtracts 32 from each of eight six-bit bytes.
#[inline(always)]
fn less_32(bytes: u64) -> u64 {
    (bytes + 96 * ONES) ^ (128 * ONES)
}

/// Gives each of eight packed fields of `width` bits its own byte.
#[inline(always)]
fn spread(fields: u64, width: usize) -> u64 {
    let mask = |fields: usize| (1 << (fields * width)) - 1;
    let fours = (fields | fields << (32 - 4 * width)) & (mask(4) * 0x1_0000_0001);
    let twos = (fours | fours << (16 - 2 * width)) & (mask(2) * 0x1_0001_0001_0001);
    (twos | twos << (8 - width)) & (mask(1) * ONES)
}

#[inline(always)]
unsafe fn read<T>(at: *const u8) -> T {
    // SAFETY: the caller points at a field that holds a `T`.
    unsafe { at.cast::<T>().read_unaligned() }
}

/// `factor` times each of 16 signed bytes, which `read` gives eight at a time.
#[inline(always)]
unsafe fn sixteen<S: Blocks>(factor: S::F, at: S::At, read: impl Fn(*const u8, usize) -> u64) -> [S::F; 2] {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        [S::mul(factor, S::read_i8(at, |at| read(at, 0))), S::mul(factor, S::read_i8(at, |at| read(at, 1)))]
    }
}

#[inline(always)]
unsafe fn negated<S: Blocks>(half: S::At) -> S::F {
    // SAFETY: the caller vouches for the instructions and the pointer.
    unsafe { S::mul(S::splat_f16(half), S::splat(-1.0)) }
}

/// Vector `index` of 64 bytes that hold four two-bit fields each, moved to bit `to`.
#[inline(always)]
unsafe fn two_bits<S: Blocks>(bytes: S::At, index: usize, to: usize) -> S::B {
    // SAFETY: the caller vouches for the instructions and the 64 bytes.
    unsafe { S::field(S::load_bytes(bytes.add(index / 4 * 32)), index % 4 * 2, 2, to) }
}
