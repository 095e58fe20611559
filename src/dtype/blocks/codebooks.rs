//! The i-quants, whose codes are indices of points: runs of four or eight magnitudes, which then get a sign each.
//!
//! They have no quantiser. Any bytes after a finite `d` are a valid block.

use std::array::from_fn;

use bytemuck::cast;

use super::*;

/// The points of a type, from the digits that `tools/fixtures/codebooks.py` describes. The kernels read the same files.
macro_rules! points {
    ($name:literal, $levels:expr) => {
        crate::dtype::blocks::Points::new(
            include!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/formats/codebooks/", $name, ".inc")),
            &$levels,
        )
    };
}
pub(in crate::dtype) use points;

/// Aligned, so that no point straddles two cache lines.
#[repr(align(8))]
pub(in crate::dtype) struct Points<const LEN: usize, const COUNT: usize>(pub [[u8; LEN]; COUNT]);

impl<const LEN: usize, const COUNT: usize> Points<LEN, COUNT> {
    pub const fn new(digits: &str, levels: &[u8]) -> Self {
        assert!(digits.len() == 4 * COUNT);
        let (mut points, mut at) = ([[0; LEN]; COUNT], 0);
        while at < LEN * COUNT {
            let digit = (digits.as_bytes()[at * 4 / LEN] - b'0') as usize;
            let rank = if LEN == 4 { digit } else { [digit % 3, digit / 3][at % 2] };
            points[at / LEN][at % LEN] = levels[rank];
            at += 1;
        }
        Self(points)
    }

    /// The points `index(0)`, `index(1)` and so on, side by side. In a large kernel `array::map` would stay a call.
    #[inline(always)]
    fn row(&self, index: impl Fn(usize) -> usize) -> [u8; 32] {
        let mut row = [0; 32];
        for k in 0..32 / LEN {
            row[k * LEN..][..LEN].copy_from_slice(&self.0[index(k)]);
        }
        row
    }
}

const IQ2_LEVELS: [u8; 3] = [8, 25, 43];
static IQ2_XXS_POINTS: Points<8, 256> = points!("iq2_xxs", IQ2_LEVELS);
static IQ2_XS_POINTS: Points<8, 512> = points!("iq2_xs", IQ2_LEVELS);
static IQ2_S_POINTS: Points<8, 1024> = points!("iq2_s", IQ2_LEVELS);
static IQ3_XXS_POINTS: Points<4, 256> = points!("iq3_xxs", [4, 12, 20, 28, 36, 44, 52, 62]);
static IQ3_S_POINTS: Points<4, 512> = points!("iq3_s", [1, 3, 5, 7, 9, 11, 13, 15]);

/// A block of eight vectors of 32 values, which begins with `d`. A value is `d * UNIT * (2 * scale + 1)` times its
/// magnitude and sign.
pub(crate) trait Codebook: Block {
    /// The values under one scale: 32 or 16.
    const SCALE_LEN: usize = 32;
    const UNIT: f32;
    /// No magnitude is greater.
    const BOUND: u8 = 64;

    /// The first eight 4-bit scales, or the second.
    fn eight_scales(&self, part: usize) -> [u8; 8];
    fn magnitudes(&self, vector: usize) -> [u8; 32];
    /// Bit `i` is set if value `i` is negative.
    fn signs(&self, vector: usize) -> u32;
}

macro_rules! codebook {
    ($(#[$doc:meta])* $name:ident: $dtype:ident $fields:tt $(const $key:ident: $type:ty = $value:expr;)* $(fn $method:ident $arguments:tt -> $result:ty $body:block)*) => {
        block! { $(#[$doc])* $name: $dtype $fields => |block, out| decode::<V, _>(block, block.d, out) }

        impl Codebook for $name {
            $(const $key: $type = $value;)*
            $(#[inline(always)] fn $method $arguments -> $result $body)*
        }

        impl Quantize for $name {
            const LARGEST: f32 = 0.0;

            fn quantize(_: Job, _: &mut [u8]) {
                unreachable!("`encode` and `convert` refuse a type that has no quantiser")
            }
        }
    };
}

codebook! {
    /// Each vector has four indices, and then a word of [signs](with_eighth_signs) below its scale.
    BlockIq2Xxs: IQ2_XXS { d: Half, qs: [[[u8; 4]; 2]; 8] }
    const UNIT: f32 = 0.125;
    fn eight_scales(&self, _: usize) -> [u8; 8] { from_fn(|vector| self.qs[vector][1][3] >> 4) }
    fn magnitudes(&self, vector: usize) -> [u8; 32] { IQ2_XXS_POINTS.row(|k| self.qs[vector][0][k].into()) }
    fn signs(&self, vector: usize) -> u32 { with_eighth_signs(u32::from_le_bytes(self.qs[vector][1]).into(), 7) }
}

codebook! {
    /// Each pair of bytes in `qs` has an index of nine bits below seven [signs](with_eighth_signs).
    BlockIq2Xs: IQ2_XS { d: Half, qs: [[[u8; 2]; 4]; 8], scales: [u8; 8] }
    const SCALE_LEN: usize = 16;
    const UNIT: f32 = 0.125;
    fn eight_scales(&self, part: usize) -> [u8; 8] { unpack::<4, 1, _>(&self.scales[4 * part..], 0, [0; _]) }
    fn magnitudes(&self, vector: usize) -> [u8; 32] {
        IQ2_XS_POINTS.row(|k| usize::from(u16::from_le_bytes(self.qs[vector][k]) & 511))
    }
    fn signs(&self, vector: usize) -> u32 { with_eighth_signs(u64::from_le_bytes(cast(self.qs[vector])) >> 9, 16) }
}

codebook! {
    /// `qh` has two more bits of each index.
    BlockIq2S: IQ2_S { d: Half, qs: [[u8; 4]; 8], signs: [[u8; 4]; 8], qh: [u8; 8], scales: [u8; 8] }
    const SCALE_LEN: usize = 16;
    const UNIT: f32 = 0.125;
    fn eight_scales(&self, part: usize) -> [u8; 8] { unpack::<4, 1, _>(&self.scales[4 * part..], 0, [0; _]) }
    fn magnitudes(&self, vector: usize) -> [u8; 32] {
        let high = usize::from(self.qh[vector]);
        IQ2_S_POINTS.row(|k| usize::from(self.qs[vector][k]) | (high >> (2 * k) & 3) << 8)
    }
    fn signs(&self, vector: usize) -> u32 { u32::from_le_bytes(self.signs[vector]) }
}

codebook! {
    /// Each word of `signs` has a vector's [signs](with_eighth_signs) below its scale.
    BlockIq3Xxs: IQ3_XXS { d: Half, qs: [[u8; 8]; 8], signs: [[u8; 4]; 8] }
    const UNIT: f32 = 0.25;
    fn eight_scales(&self, _: usize) -> [u8; 8] { from_fn(|vector| self.signs[vector][3] >> 4) }
    fn magnitudes(&self, vector: usize) -> [u8; 32] { IQ3_XXS_POINTS.row(|k| self.qs[vector][k].into()) }
    fn signs(&self, vector: usize) -> u32 { with_eighth_signs(u32::from_le_bytes(self.signs[vector]).into(), 7) }
}

codebook! {
    /// `qh` has the ninth bit of each index.
    BlockIq3S: IQ3_S { d: Half, qs: [[u8; 8]; 8], qh: [u8; 8], signs: [[u8; 4]; 8], scales: [u8; 4] }
    const BOUND: u8 = 16;
    const UNIT: f32 = 1.0;
    fn eight_scales(&self, _: usize) -> [u8; 8] { unpack::<4, 1, _>(&self.scales, 0, [0; _]) }
    fn magnitudes(&self, vector: usize) -> [u8; 32] {
        let high = usize::from(self.qh[vector]);
        IQ3_S_POINTS.row(|k| usize::from(self.qs[vector][k]) | (high >> k & 1) << 8)
    }
    fn signs(&self, vector: usize) -> u32 { u32::from_le_bytes(self.signs[vector]) }
}

/// The signs of 32 values from four runs of seven, which start `stride` bits apart. An eighth sign makes the number of
/// negative values in its run even.
#[inline(always)]
fn with_eighth_signs(runs: u64, stride: usize) -> u32 {
    static EIGHT: [u8; 128] = {
        let (mut signs, mut seven) = ([0; 128], 0_u8);
        while seven < 128 {
            signs[seven as usize] = seven | (seven.count_ones() as u8 % 2) << 7;
            seven += 1;
        }
        signs
    };
    let mut signs = 0;
    for k in 0..4 {
        signs |= u32::from(EIGHT[(runs >> (k * stride)) as usize % 128]) << (8 * k);
    }
    signs
}

#[inline(always)]
fn decode<V: Lanes, B: Codebook>(block: &B, d: Half, out: &mut [f32]) {
    let unit = d.splat::<V>() * V::splat(B::UNIT);
    let scales = [block.eight_scales(0), block.eight_scales(32 / B::SCALE_LEN - 1)];
    for (vector, out) in out.chunks_exact_mut(32).enumerate() {
        let (mut codes, signs) = (block.magnitudes(vector), block.signs(vector).to_le_bytes());
        for (i, code) in codes.iter_mut().enumerate() {
            *code = if signs[i / 8] & 1 << (i % 8) == 0 { *code } else { code.wrapping_neg() };
        }
        for start in (0..32).step_by(B::SCALE_LEN) {
            let scale = scales.as_flattened()[(32 * vector + start) / B::SCALE_LEN];
            centred(
                &codes[start..][..B::SCALE_LEN],
                0,
                unit * V::splat((2 * scale + 1).into()),
                &mut out[start..],
            );
        }
    }
}
