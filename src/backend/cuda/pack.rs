//! Rearranges each row of a quantised weight so that a warp reads it in aligned 16-byte loads.
//!
//! A packed row is a run of planes, each holding one field of every block, widest first. No bit is added or
//! lost, and the row is padded to a multiple of 16 bytes. `kernels/formats` reads these layouts.

use std::array::from_fn;

use bytemuck::{Pod, bytes_of, cast, pod_read_unaligned};

use crate::DType;
use crate::dtype::blocks::{self, *};
use crate::dtype::match_type;

const ROW_ALIGNMENT: usize = 16;

/// The size of a packed row, or `None` for a type that isn't packed.
pub(super) fn row_bytes(dtype: DType, row_len: usize) -> Option<usize> {
    let plain = dtype.row_bytes(row_len).filter(|_| dtype.is_quantized())?;
    let code_padding = if dtype.is_fp8() { row_len.next_multiple_of(ROW_ALIGNMENT) - row_len } else { 0 };
    (plain + code_padding).checked_next_multiple_of(ROW_ALIGNMENT)
}

/// Calls `$function::<Block>(..)` for the type's block, or `$fp8(..)`.
macro_rules! by_format {
    ($dtype:expr, $function:ident($($argument:expr),*), $fp8:expr) => {
        match_type! { $dtype,
            B => $function::<B>($($argument),*),
            DType::FP8 | DType::FP8_UE8M0 => $fp8,
            DType::F32 | DType::F16 | DType::BF16 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => {}
        }
    };
}

fn sizes(dtype: DType, row_len: usize) -> Option<(usize, usize)> {
    dtype.row_bytes(row_len).zip(row_bytes(dtype, row_len)).filter(|_| row_len > 0)
}

pub(super) fn pack_rows(dtype: DType, row_len: usize, plain: &[u8], packed: &mut [u8]) {
    let Some((plain_bytes, packed_bytes)) = sizes(dtype, row_len) else { return };
    for (plain, packed) in plain.chunks_exact(plain_bytes).zip(packed.chunks_exact_mut(packed_bytes)) {
        packed.fill(0);
        by_format!(dtype, pack_row(plain, packed), {
            let (codes, scales) = plain.split_at(row_len);
            packed[..row_len].copy_from_slice(codes);
            packed[row_len.next_multiple_of(ROW_ALIGNMENT)..][..scales.len()].copy_from_slice(scales);
        });
    }
}

pub(super) fn unpack_rows(dtype: DType, row_len: usize, packed: &[u8], plain: &mut [u8]) {
    let Some((plain_bytes, packed_bytes)) = sizes(dtype, row_len) else { return };
    for (plain, packed) in plain.chunks_exact_mut(plain_bytes).zip(packed.chunks_exact(packed_bytes)) {
        by_format!(dtype, unpack_row(packed, plain), {
            let (codes, scales) = plain.split_at_mut(row_len);
            codes.copy_from_slice(&packed[..row_len]);
            scales.copy_from_slice(&packed[row_len.next_multiple_of(ROW_ALIGNMENT)..][..scales.len()]);
        });
    }
}

fn pack_row<B: Packed>(plain: &[u8], packed: &mut [u8]) {
    let blocks: &[B] = bytemuck::cast_slice(plain);
    for (index, block) in blocks.iter().enumerate() {
        block.pack(Planes { rest: &mut *packed, index, blocks: blocks.len() });
    }
}

fn unpack_row<B: Packed>(packed: &[u8], plain: &mut [u8]) {
    let blocks: &mut [B] = bytemuck::cast_slice_mut(plain);
    let count = blocks.len();
    for (index, block) in blocks.iter_mut().enumerate() {
        *block = B::unpack(&mut Planes { rest: packed, index, blocks: count });
    }
}

/// One block's place in each of the planes that are left.
struct Planes<Bytes> {
    rest: Bytes,
    index: usize,
    blocks: usize,
}

impl Planes<&mut [u8]> {
    #[inline(always)]
    fn put<T: Pod>(self, field: T) -> Self {
        let (plane, rest) = self.rest.split_at_mut(self.blocks * size_of::<T>());
        plane[self.index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytes_of(&field));
        Self { rest, ..self }
    }

    /// The 16 bytes of each of eight groups, as a plane of the even groups and one of the odd.
    #[inline(always)]
    fn put_nibbles(self, nibbles: [u8; 128]) -> Self {
        let units: [[[u8; 16]; 2]; 4] = cast(nibbles);
        self.put(units.map(|unit| unit[0])).put(units.map(|unit| unit[1]))
    }
}

impl Planes<&[u8]> {
    #[inline(always)]
    fn take<T: Pod>(&mut self) -> T {
        let plane;
        (plane, self.rest) = self.rest.split_at(self.blocks * size_of::<T>());
        pod_read_unaligned(&plane[self.index * size_of::<T>()..][..size_of::<T>()])
    }

    fn take_nibbles(&mut self) -> [u8; 128] {
        let (even, odd): ([[u8; 16]; 4], [[u8; 16]; 4]) = (self.take(), self.take());
        cast::<[_; 4], _>(from_fn(|unit| [even[unit], odd[unit]]))
    }
}

/// `unpack` takes the fields in the order that `pack` puts them.
trait Packed: Pod {
    fn pack(&self, planes: Planes<&mut [u8]>);
    fn unpack(planes: &mut Planes<&[u8]>) -> Self;
}

impl Packed for BlockQ4_0 {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        Self { qs: planes.take(), d: planes.take() }
    }
}

impl Packed for BlockQ4_1 {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put([self.d, self.m]);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let (qs, [d, m]) = (planes.take(), planes.take::<[Half; 2]>());
        Self { d, m, qs }
    }
}

/// Bit `4w + b` becomes bit `w` of byte `b`, where one shift and one mask bring four codes their bits.
fn bits_by_word(bits: [u8; 4]) -> [u8; 4] {
    let bits = u32::from_le_bytes(bits);
    let spread = |word: u32| (((bits >> (4 * word) & 15) * 0x0020_4081) & 0x0101_0101) << word;
    (0..8).map(spread).sum::<u32>().to_le_bytes()
}

fn bits_in_order(bits: [u8; 4]) -> [u8; 4] {
    (0..32).map(|i| u32::from(bits[i % 4] >> (i / 4) & 1) << i).sum::<u32>().to_le_bytes()
}

impl Packed for BlockQ5_0 {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put(bits_by_word(self.qh)).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        Self { qs: planes.take(), qh: bits_in_order(planes.take()), d: planes.take() }
    }
}

impl Packed for BlockQ5_1 {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put(bits_by_word(self.qh)).put([self.d, self.m]);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let (qs, qh, [d, m]) = (planes.take(), bits_in_order(planes.take()), planes.take::<[Half; 2]>());
        Self { d, m, qh, qs }
    }
}

impl Packed for BlockQ8_0 {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        let [low, high]: [[i8; 16]; 2] = cast(self.qs);
        planes.put(low).put(high).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        Self { qs: cast::<[[i8; 16]; 2], _>([planes.take(), planes.take()]), d: planes.take() }
    }
}

impl Packed for BlockMxfp4 {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put(self.e);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        Self { qs: planes.take(), e: planes.take() }
    }
}

impl Packed for BlockIq4Nl {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        Self { qs: planes.take(), d: planes.take() }
    }
}

impl Packed for BlockIq4Xs {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put_nibbles(self.qs).put(pod_read_unaligned::<[u8; 8]>(&bytes_of(self)[..8]));
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let (qs, [d0, d1, h0, h1, scales_l @ ..]) = (planes.take_nibbles(), planes.take::<[u8; 8]>());
        Self { d: Half([d0, d1]), scales_h: [h0, h1], scales_l, qs }
    }
}

impl Packed for BlockQ2K {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(blocks::pack::<2, 16, 64>(&self.codes(), 0)).put(self.scales).put([self.d, self.dmin]);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let codes = blocks::unpack::<2, 16, _>(&planes.take::<[u8; 64]>(), 0, [0; _]);
        let (scales, [d, dmin]) = (planes.take(), planes.take::<[Half; 2]>());
        Self { scales, d, dmin, ..Self::new(0.0, [0; _], 0.0, [0; _], &codes) }
    }
}

impl Packed for BlockQ3K {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        let (codes, scales) = (self.codes(), self.group_scales().map(|scale| (scale + 32) as u8));
        planes
            .put(blocks::pack::<2, 16, 64>(&codes, 0))
            .put(blocks::pack::<1, 4, 32>(&codes, 2))
            .put(blocks::pack::<4, 1, 8>(&scales, 0))
            .put(self.d)
            .put(blocks::pack::<2, 1, 4>(&scales, 4));
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let codes = blocks::unpack::<2, 16, _>(&planes.take::<[u8; 64]>(), 0, [0; _]);
        let codes = blocks::unpack::<1, 4, _>(&planes.take::<[u8; 32]>(), 2, codes);
        let (scales, d) = (blocks::unpack::<4, 1, 16>(&planes.take::<[u8; 8]>(), 0, [0; _]), planes.take());
        let scales = blocks::unpack::<2, 1, _>(&planes.take::<[u8; 4]>(), 4, scales);
        Self { d, ..Self::new(0.0, scales.map(|biased| biased as i8 - 32), &codes) }
    }
}

/// The header of `q4_k` and `q5_k`, as `k_header.cuh` describes it.
fn pack_header(d: Half, dmin: Half, scales: ScalesAndMins) -> [u32; 4] {
    let (scales, mins) = scales.get();
    let group = |g: usize| u32::from(scales[g]) | u32::from(mins[g]) << 6;
    let unit = |unit: usize| group(2 * unit) | group(2 * unit + 1) << 12;
    let word = |i: usize| unit(i) | unit(3) >> (8 * i) << 24;
    [cast([d, dmin]), word(0), word(1), word(2)]
}

fn unpack_header([factors, words @ ..]: [u32; 4]) -> (Half, Half, ScalesAndMins) {
    let last = words[0] >> 24 | words[1] >> 24 << 8 | words[2] >> 24 << 16;
    let field =
        |g: usize, shift: usize| (words.get(g / 2).unwrap_or(&last) >> (g % 2 * 12 + shift) & 63) as u8;
    let [d, dmin]: [Half; 2] = cast(factors);
    (d, dmin, ScalesAndMins::new(from_fn(|g| field(g, 0)), from_fn(|g| field(g, 6))))
}

impl Packed for BlockQ4K {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put_nibbles(blocks::pack::<4, 16, _>(&self.codes(), 0)).put(pack_header(
            self.d,
            self.dmin,
            self.scales,
        ));
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let codes = blocks::unpack::<4, 16, _>(&planes.take_nibbles(), 0, [0; _]);
        let (d, dmin, scales) = unpack_header(planes.take());
        Self { d, dmin, ..Self::new(0.0, 0.0, scales, &codes) }
    }
}

impl Packed for BlockQ5K {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        let codes = self.codes();
        planes
            .put_nibbles(blocks::pack::<4, 16, _>(&codes, 0))
            .put(pack_header(self.d, self.dmin, self.scales))
            .put(blocks::pack::<1, 4, 32>(&codes, 4));
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let codes = blocks::unpack::<4, 16, _>(&planes.take_nibbles(), 0, [0; _]);
        let (d, dmin, scales) = unpack_header(planes.take());
        let codes = blocks::unpack::<1, 4, _>(&planes.take::<[u8; 32]>(), 4, codes);
        Self { d, dmin, ..Self::new(0.0, 0.0, scales, &codes) }
    }
}

/// Flipping the top bit of four 6-bit codes takes them between `code - 32` and two's complement.
const SIGNS: u32 = 0x2020_2020;
const LOW_PAIRS: u32 = 0x0303_0303;

impl Packed for BlockQ6K {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        let sixteens: [[u32; 4]; 16] = cast(self.codes());
        let plane = |i: usize| {
            sixteens.map(|words| (words[i] ^ SIGNS) << 2 | (words[3] ^ SIGNS) >> (4 - 2 * i) & LOW_PAIRS)
        };
        planes.put(plane(0)).put(plane(1)).put(plane(2)).put(self.scales).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let words: [[u32; 16]; 3] = [planes.take(), planes.take(), planes.take()];
        let sixteens: [[u32; 4]; 16] = from_fn(|i| {
            let [a, b, c] = words.map(|plane| plane[i] >> 2 & 0x3f3f_3f3f);
            let spread = words.iter().fold(0, |spread, plane| spread << 2 | plane[i] & LOW_PAIRS);
            [a, b, c, spread].map(|word| word ^ SIGNS)
        });
        let (scales, d) = (planes.take(), planes.take());
        Self { d, ..Self::new(0.0, scales, &cast(sixteens)) }
    }
}

/// Four runs of `bits` signs, which start `stride` bits apart, in the word that `codebook.cuh` describes.
fn pack_signs(runs: u64, bits: usize, stride: usize) -> u32 {
    let spread = |k: usize| {
        let run = (runs >> (k * stride)) as u32 & ((1 << bits) - 1);
        let fours = (run | run << 12) & 0x000f_000f;
        let twos = (fours | fours << 6) & 0x0303_0303;
        ((twos | twos << 3) & 0x1111_1111) << k
    };
    (0..4).map(spread).sum()
}

fn unpack_signs(signs: u32, bits: usize, stride: usize) -> u64 {
    (0..4 * bits).map(|bit| u64::from(signs >> bit & 1) << (bit % 4 * stride + bit / 4)).sum()
}

/// Packs a word that begins with four runs of `bits` signs, and keeps the bits that follow them.
fn signs_by_nibble(word: [u8; 4], bits: usize) -> [u8; 4] {
    let word = u32::from_le_bytes(word);
    (pack_signs(word.into(), bits, bits) | word & u32::MAX.unbounded_shl(4 * bits as u32)).to_le_bytes()
}

fn signs_in_order(word: [u8; 4], bits: usize) -> [u8; 4] {
    let word = u32::from_le_bytes(word);
    (unpack_signs(word, bits, bits) as u32 | word & u32::MAX.unbounded_shl(4 * bits as u32)).to_le_bytes()
}

impl Packed for BlockIq2Xxs {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs.map(|[indices, signs]| [indices, signs_by_nibble(signs, 7)])).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let groups: [[[u8; 4]; 2]; 8] = planes.take();
        Self { qs: groups.map(|[indices, signs]| [indices, signs_in_order(signs, 7)]), d: planes.take() }
    }
}

impl Packed for BlockIq2Xs {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        let group = |pairs: [[u8; 2]; 4]| {
            let runs = u64::from_le_bytes(cast(pairs));
            let signs = pack_signs(runs >> 9, 7, 16) | pack_signs(runs >> 8, 1, 16) << 28;
            [pairs.map(|[low, _]| low), signs.to_le_bytes()]
        };
        planes.put(self.qs.map(group)).put(self.scales).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let group = |[low, signs]: [[u8; 4]; 2]| {
            let signs = u32::from_le_bytes(signs);
            let high = (unpack_signs(signs, 7, 8) << 1 | unpack_signs(signs >> 28, 1, 8)).to_le_bytes();
            from_fn(|k| [low[k], high[k]])
        };
        Self { qs: planes.take::<[_; 8]>().map(group), scales: planes.take(), d: planes.take() }
    }
}

impl Packed for BlockIq2S {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes
            .put::<[_; 8]>(from_fn(|g| [self.qs[g], signs_by_nibble(self.signs[g], 8)]))
            .put::<[_; 8]>(from_fn(|g| [self.qh[g], self.scales[g]]))
            .put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let (words, bytes): ([[[u8; 4]; 2]; 8], [[u8; 2]; 8]) = (planes.take(), planes.take());
        let (qs, signs) = (words.map(|[low, _]| low), words.map(|[_, signs]| signs_in_order(signs, 8)));
        Self {
            qs,
            signs,
            qh: bytes.map(|[high, _]| high),
            scales: bytes.map(|[_, both]| both),
            d: planes.take(),
        }
    }
}

impl Packed for BlockIq3Xxs {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        planes.put(self.qs).put(self.signs.map(|signs| signs_by_nibble(signs, 7))).put(self.d);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let (qs, signs) = (planes.take(), planes.take::<[_; 8]>().map(|signs| signs_in_order(signs, 7)));
        Self { qs, signs, d: planes.take() }
    }
}

impl Packed for BlockIq3S {
    fn pack(&self, planes: Planes<&mut [u8]>) {
        let signs = self.signs.map(|signs| signs_by_nibble(signs, 8));
        planes.put(self.qs).put(signs).put(self.qh).put(self.d).put(self.scales);
    }

    fn unpack(planes: &mut Planes<&[u8]>) -> Self {
        let (qs, signs) = (planes.take(), planes.take::<[_; 8]>().map(|signs| signs_in_order(signs, 8)));
        Self { qs, signs, qh: planes.take(), d: planes.take(), scales: planes.take() }
    }
}
