//! The types of ggml that no kernel reads. Each is rewritten as a type that runs, and that holds its values.
//!
//! Nothing is searched for: a block's codes and scales are only put into another layout.

use std::array::from_fn;

use bytemuck::{Pod, cast, cast_slice_mut};
use half::f16;
use rayon::prelude::*;

use super::{DType, blocks::*, fp8::e4m3_to_f32};

/// A type that is converted when it is read.
#[derive(Debug)]
pub(crate) struct Foreign {
    pub id: u32,
    pub name: &'static str,
    pub block_len: usize,
    pub block_bytes: usize,
    /// Its blocks are no longer than this type's, so it holds the same rows.
    pub target: DType,
    /// Converts whole blocks into aligned bytes of `target`.
    pub convert: fn(&[u8], &mut [u8]),
}

impl Foreign {
    /// Whether converting gave an infinite scale, as the `f32` ones of `q8_k` and `nvfp4` may in `q8_0`.
    pub fn has_overflowed(&self, converted: &[u8]) -> bool {
        self.target == DType::Q8_0
            && converted.chunks(size_of::<BlockQ8_0>()).any(|block| half(block, 0).is_infinite())
    }
}

impl PartialEq for Foreign {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Foreign {}

macro_rules! foreign {
    ($($id:literal $name:ident, $len:literal / $bytes:literal => $target:ident by $convert:expr;)*) => {
        &[$(Foreign {
            id: $id,
            name: stringify!($name),
            block_len: $len,
            block_bytes: $bytes,
            target: DType::$target,
            convert: |bytes, out| each_block::<$bytes, _>(bytes, out, $convert),
        }),*]
    };
}

/// ggml's number, the name, and the values and bytes of a block.
pub(crate) const FOREIGN: &[Foreign] = foreign! {
    9 q8_1, 32 / 36 => Q8_0 by q8_1;
    15 q8_k, 256 / 292 => Q8_0 by q8_k;
    19 iq1_s, 256 / 50 => Q4_K by iq1_s;
    28 f64, 1 / 8 => F32 by |bytes| f64::from_le_bytes(*bytes) as f32;
    29 iq1_m, 256 / 56 => Q6_K by iq1_m;
    34 tq1_0, 256 / 54 => Q2_K by tq1_0;
    35 tq2_0, 256 / 66 => Q2_K by tq2_0;
    40 nvfp4, 64 / 36 => Q8_0 by |block| nvfp4(block, 1.0);
    41 q1_0, 128 / 18 => Q4_0 by q1_0;
    42 q2_0, 64 / 18 => Q4_0 by q2_0;
};

/// Converts blocks of `nvfp4`, whose values are all multiplied by `factor`.
pub(crate) fn convert_nvfp4(bytes: &[u8], factor: f32, out: &mut [u8]) {
    each_block(bytes, out, |block| nvfp4(block, factor));
}

fn each_block<const BYTES: usize, T: Pod + Send>(
    bytes: &[u8],
    out: &mut [u8],
    convert: impl Fn(&[u8; BYTES]) -> T + Sync,
) {
    let pairs = cast_slice_mut::<_, T>(out).par_iter_mut().zip(bytes.as_chunks().0);
    pairs.with_min_len(1024).for_each(|(out, block)| *out = convert(block));
}

/// The `N` bytes from `start` on.
fn field<const N: usize>(block: &[u8], start: usize) -> [u8; N] {
    from_fn(|i| block[start + i])
}

fn short(block: &[u8], start: usize) -> u16 {
    u16::from_le_bytes(field(block, start))
}

fn half(block: &[u8], start: usize) -> f32 {
    f16::from_bits(short(block, start)).to_f32()
}

/// `d`, a sum that only dot products use, and the codes.
fn q8_1(block: &[u8; 36]) -> BlockQ8_0 {
    BlockQ8_0 { d: Half(field(block, 0)), qs: cast(field::<32>(block, 4)) }
}

/// `d` as an `f32`, the codes, and sums.
fn q8_k(block: &[u8; 292]) -> [BlockQ8_0; 8] {
    let d = Half::new(f32::from_le_bytes(field(block, 0)));
    from_fn(|part| BlockQ8_0 { d, qs: cast(field::<32>(block, 4 + 32 * part)) })
}

/// `d`, and a bit for each value, which is `d` if it is set and otherwise `-d`.
fn q1_0(block: &[u8; 18]) -> [BlockQ4_0; 4] {
    let codes = unpack::<1, 1, 128>(&block[2..], 1, [0; _]).map(|code| code + 7);
    from_fn(|part| BlockQ4_0::new(half(block, 0), &codes[32 * part..]))
}

/// `d`, and two bits for each value, which is `d * (code - 1)`.
fn q2_0(block: &[u8; 18]) -> [BlockQ4_0; 2] {
    let codes = unpack::<2, 1, 64>(&block[2..], 0, [0; _]).map(|code| code + 7);
    from_fn(|part| BlockQ4_0::new(half(block, 0), &codes[32 * part..]))
}

/// The values `d * (code - 1)`.
fn ternary(d: f32, codes: &[u8; 256]) -> BlockQ2K {
    BlockQ2K::new(d, [1; _], d, [1; _], codes)
}

/// Runs of 32, 16 and 4 bytes, and `d`. A byte is a fraction of 256, whose first five digits in base 3 are codes: four
/// in the last run. A run holds the first digit of each of its bytes, then the second, and so on.
fn tq1_0(block: &[u8; 54]) -> BlockQ2K {
    let mut codes = [0; 256];
    for (bytes, places) in [(0..32, 0..160), (32..48, 160..240), (48..52, 240..256)] {
        for (digit, codes) in (0..).zip(codes[places].chunks_exact_mut(bytes.len())) {
            for (code, byte) in codes.iter_mut().zip(&block[bytes.clone()]) {
                *code = ((3 * u16::from(byte.wrapping_mul(3_u8.pow(digit)))) >> 8) as u8;
            }
        }
    }
    ternary(half(block, 52), &codes)
}

/// Codes as `q2_k` has them, and `d`.
fn tq2_0(block: &[u8; 66]) -> BlockQ2K {
    ternary(half(block, 64), &unpack::<2, 32, _>(block, 0, [0; _]))
}

/// The points of `iq1_s` and `iq1_m`, with -1, 0 and 1 as 0, 4 and 8. A value is `d * (2 * scale + 1)` times one of
/// those, moved up or down by an eighth.
static IQ1_POINTS: Points<8, 2048> = points!("iq1_s", [0, 4, 8]);

/// A point as `4 * value + 4.5`, from the low byte of its index and the three bits above.
fn iq1_point(low: u8, high: u16, is_moved_down: bool) -> [u8; 8] {
    IQ1_POINTS.0[usize::from(low) | usize::from(high & 7) << 8].map(|code| code + u8::from(!is_moved_down))
}

fn iq1_scale(bits: u16) -> u8 {
    2 * (bits & 7) as u8 + 1
}

/// `d`, 32 low bytes, and for each four points 16 bits: their high bits, their scale, and whether they move down.
fn iq1_s(block: &[u8; 50]) -> BlockQ4K {
    let (d, rest): (_, [_; 8]) = (half(block, 0), from_fn(|group| short(block, 34 + 2 * group)));
    let point = |at: usize| iq1_point(block[2 + at], rest[at / 4] >> (at % 4 * 3), rest[at / 4] >> 15 == 1);
    let scales = rest.map(|rest| iq1_scale(rest >> 12));
    BlockQ4K::new(d / 4.0, d * 1.125, ScalesAndMins::new(scales, scales), &cast::<[_; 32], _>(from_fn(point)))
}

/// 32 low bytes, a nibble for each point with its high bits and whether it moves down, and four times 16 bits: four
/// scales, each for two points, below a nibble of `d`.
fn iq1_m(block: &[u8; 56]) -> BlockQ6K {
    let nibbles = unpack::<4, 1, 32>(&block[32..], 0, [0; _]);
    let points: [_; 32] = from_fn(|at| iq1_point(block[at], nibbles[at].into(), nibbles[at] >= 8));
    let rest: [_; 4] = from_fn(|part| short(block, 48 + 2 * part));
    let d = f16::from_bits(rest.iter().rfold(0, |bits, rest| bits << 4 | rest >> 12)).to_f32();
    let scales = from_fn(|group| iq1_scale(rest[group / 4] >> (group % 4 * 3)) as i8);
    // Eight times a value, with the 32 that `q6_k` subtracts.
    BlockQ6K::new(d / 8.0, scales, &cast::<_, [u8; 256]>(points).map(|code| 2 * code + 23))
}

/// An e4m3 scale for each 16 values, and e2m1 codes. The two scales in a block of `q8_0` have no common unit, so its
/// values are rounded.
fn nvfp4(block: &[u8; 36], factor: f32) -> [BlockQ8_0; 2] {
    // ggml ignores a scale's sign, and reads NaN as 0. The levels are twice the e2m1 values.
    let scales = field::<4>(block, 0).map(|code| e4m3_to_f32(code & 0x7f).max(0.0) / 2.0);
    let codes = unpack::<4, 8, 64>(&block[4..], 0, [0; _]);
    from_fn(|part| {
        // The largest level, 12, becomes 120, so the half with the greater scale keeps its values.
        let unit = scales[2 * part].max(scales[2 * part + 1]).max(f32::MIN_POSITIVE) / 10.0;
        let levels = [0, 1].map(|half| {
            let ratio = scales[2 * part + half] / unit;
            MXFP4_LEVELS.map(|level| (f32::from(level) * ratio + 128.5) as u8 ^ 0x80)
        });
        let qs: [u8; 32] = from_fn(|i| levels[i / 16][usize::from(codes[32 * part + i])]);
        BlockQ8_0 { d: Half::new(unit * factor), qs: cast(qs) }
    })
}
