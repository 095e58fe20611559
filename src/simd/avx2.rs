//! 256-bit x86 vectors: AVX2, alone or with either encoding of the VNNI dot products.

use std::{
    arch::{asm, x86_64::*},
    marker::PhantomData,
};

use super::{Blocks, Bytes, Dots, Exact, Floats};

/// 256-bit vectors, with the integer multiplies of `M`.
pub(crate) struct Ymm<M>(PhantomData<M>);

/// What differs between the 256-bit instruction sets. The functions are those of [`Floats`] and [`Dots`].
pub(crate) trait Multiplier: 'static {
    const VNNI: bool;

    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn dot_bytes(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i;
}

pub(crate) struct Avx2;

impl Multiplier for Avx2 {
    const VNNI: bool = false;

    enter_with!("avx2,fma,f16c");
    intrinsics! {
        fn dot_bytes(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, activations))
        }
    }
}

pub(crate) struct AvxVnni;

impl Multiplier for AvxVnni {
    const VNNI: bool = true;

    enter_with!("avx2,fma,f16c,avxvnni");
    intrinsics! {
        fn dot_bytes(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sums, codes, activations)
        }
    }
}

/// Reduces each of four vectors to one lane, given an operation at both widths.
macro_rules! reduce4 {
    ($a:ident, $wide:ident, $narrow:ident) => {{
        let first = $wide(_mm256_unpacklo_ps($a[0], $a[1]), _mm256_unpackhi_ps($a[0], $a[1]));
        let last = $wide(_mm256_unpacklo_ps($a[2], $a[3]), _mm256_unpackhi_ps($a[2], $a[3]));
        let all = $wide(_mm256_shuffle_ps::<0x44>(first, last), _mm256_shuffle_ps::<0xee>(first, last));
        bytemuck::cast($narrow(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
    }};
}

impl<M: Multiplier> Floats for Ymm<M> {
    type F = __m256;
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the same contract.
        unsafe { M::enter(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        fn load_f16(from: *const u16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        fn load_bf16(from: *const u16) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        fn store(to: *mut f32, a: __m256) { _mm256_storeu_ps(to, a) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn sum4(a: [__m256; 4]) -> [f32; 4] { reduce4!(a, _mm256_add_ps, _mm_add_ps) }
        fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            for column in [0, 4] {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (row, pair) in rows.iter_mut().enumerate() {
                    let upper = from.add(row * from_stride + column);
                    *pair = _mm256_loadu2_m128(upper.add(4 * from_stride), upper);
                }
                let low = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
                let high = [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
                let to = to.add(column * to_stride);
                _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(low[0], low[1]));
                _mm256_storeu_ps(to.add(to_stride), _mm256_shuffle_ps::<0xee>(low[0], low[1]));
                _mm256_storeu_ps(to.add(2 * to_stride), _mm256_shuffle_ps::<0x44>(high[0], high[1]));
                _mm256_storeu_ps(to.add(3 * to_stride), _mm256_shuffle_ps::<0xee>(high[0], high[1]));
            }
        }
        fn settle(a: __m256) -> __m256 { settle(a) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
    }
}

impl Exact for Ymm<Avx2> {
    intrinsics! {
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn and(a: __m256, mask: u32) -> __m256 { _mm256_and_ps(a, _mm256_castsi256_ps(Self::splat_word(mask))) }
        fn if_less(a: __m256, limit: __m256, then: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, limit))
        }
        fn look_up_floats(indices: __m256, table: __m256) -> __m256 {
            _mm256_permutevar8x32_ps(table, _mm256_cvttps_epi32(indices))
        }
        fn look_up_bytes(indices: [u8; 32], table: [i8; 16]) -> [u8; 32] {
            bytemuck::cast(Self::look_up(&table, bytemuck::cast(indices)))
        }
        fn transposed(rows: [__m256; 8]) -> [__m256; 8] {
            let [a, b, c, d, e, f, g, h] = rows;
            let ([a, e], [b, f]) = (swap_halves(a, e), swap_halves(b, f));
            let ([c, g], [d, h]) = (swap_halves(c, g), swap_halves(d, h));
            let ([a, b, c, d], [e, f, g, h]) = (transpose_squares([a, b, c, d]), transpose_squares([e, f, g, h]));
            [a, b, c, d, e, f, g, h]
        }
        fn to_bytes(a: __m256) -> [u8; 8] {
            let whole = _mm256_cvttps_epi32(a);
            let words = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256::<1>(whole));
            _mm_cvtsi128_si64(_mm_packus_epi16(words, words)).to_le_bytes()
        }
        fn from_signed_bytes(bytes: [u8; 8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytemuck::cast(bytes))))
        }
        fn from_halves(halves: [[u8; 2]; 8]) -> __m256 { _mm256_cvtph_ps(bytemuck::cast(halves)) }
        fn to_halves(a: __m256) -> [[u8; 2]; 8] { bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
    }
}

impl<M: Multiplier> Dots for Ymm<M> {
    type I = __m256i;
    type Narrow = Self;

    intrinsics! {
        fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn load_words(from: *const u32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn store_words(to: *mut u32, a: __m256i) { _mm256_storeu_si256(to.cast(), a) }
        fn dot_bytes(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
            let sums = M::dot_bytes(sums, codes, activations);
            if M::VNNI { sums } else { settle_sums(sums) }
        }
        fn negate_byte_sums(sums: __m256i) -> __m256i {
            let zero = _mm256_setzero_si256();
            if M::VNNI { _mm256_sub_epi32(zero, sums) } else { _mm256_sub_epi16(zero, sums) }
        }
        fn byte_sums(sums: __m256i) -> __m256 {
            _mm256_cvtepi32_ps(if M::VNNI { sums } else { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) })
        }
        fn dot_shorts(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
            settle_sums(_mm256_add_epi32(sums, _mm256_madd_epi16(codes, activations)))
        }
        fn short_sums(sums: __m256i) -> __m256 { _mm256_cvtepi32_ps(sums) }
    }
}

impl<M: Multiplier> Blocks for Ymm<M> {
    type B = __m256i;
    type At = *const u8;
    const WIDENS: bool = !M::VNNI;
    const BIASES: bool = M::VNNI;
    const IN_FOURS: bool = !M::VNNI;

    intrinsics! {
        fn load_bytes(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn load_nibbles(from: *const u8) -> __m256i {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            let shifted = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4));
            _mm256_and_si256(shifted, _mm256_set1_epi8(15))
        }
        fn load_fifth_bits(from: *const u8) -> __m256i {
            _mm256_and_si256(byte_masks(from.cast::<u32>().read_unaligned()), _mm256_set1_epi8(16))
        }
        fn field(a: __m256i, from: usize, width: usize, to: usize) -> __m256i {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from > to { _mm256_srl_epi16(a, distance) } else { _mm256_sll_epi16(a, distance) };
            _mm256_and_si256(moved, _mm256_set1_epi8((((1 << width) - 1) << to) as i8))
        }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn add_to_bytes(a: __m256i, bias: u8) -> __m256i { _mm256_add_epi8(a, _mm256_set1_epi8(bias as i8)) }
        fn look_up(table: &[i8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn read_signed(at: *const u8, read: impl Fn(*const u8) -> ([u8; 32], u32)) -> __m256i {
            let (magnitudes, signs) = read(at);
            let negative = byte_masks(signs);
            _mm256_sub_epi8(_mm256_xor_si256(bytemuck::cast(magnitudes), negative), negative)
        }

        fn read_i8(at: *const u8, read: impl Fn(*const u8) -> u64) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read(at) as i64)))
        }
        fn read_f32(at: *const u8, read: impl Fn(*const u8) -> [f32; 8]) -> __m256 { Self::load(read(at).as_ptr()) }
        fn splat_f16(from: *const u8) -> __m256 {
            _mm256_cvtph_ps(_mm_set1_epi16(from.cast::<i16>().read_unaligned()))
        }
        fn gather_f16(from: *const u8, stride: usize) -> __m256 { _mm256_cvtph_ps(gather_shorts(from, stride)) }
        fn six_bit_scales(header: *const u8) -> [__m256; 2] {
            let bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128(header.cast()));
            let bytes = _mm256_shuffle_epi8(bytes, bytemuck::cast(six_bits::SOURCES));
            let bits = _mm256_and_si256(bytes, bytemuck::cast(six_bits::MASKS));
            let both = _mm256_maddubs_epi16(bits, bytemuck::cast(six_bits::MULTIPLIERS));
            let scales = _mm256_cvtepi32_ps(_mm256_and_si256(both, _mm256_set1_epi32(0xffff)));
            let mins = _mm256_cvtepi32_ps(_mm256_srli_epi32::<16>(both));
            let d_and_dmin = _mm256_cvtph_ps(_mm_set1_epi32(header.cast::<i32>().read_unaligned()));
            let factors = _mm256_mul_ps(d_and_dmin, bytemuck::cast([six_bits::FACTORS; 4]));
            [_mm256_mul_ps(scales, _mm256_moveldup_ps(factors)), _mm256_mul_ps(mins, _mm256_movehdup_ps(factors))]
        }
        fn splat_one(stored: *const f32, index: usize) -> __m256 { Self::splat(*stored.add(index)) }
        fn arrange_pairs(a: __m256) -> __m256 { _mm256_permutevar8x32_ps(a, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7)) }
        fn splat_pair(arranged: *const f32, pair: usize) -> __m256 {
            _mm256_permutevar_ps(_mm256_loadu_ps(arranged), _mm256_set1_epi32(pair as i32))
        }

        fn repeat_bytes(from: *const u8) -> __m256i { Self::load_bytes(from) }
        fn repeat_floats(from: *const f32) -> __m256 { Self::load(from) }
        fn dot(codes: __m256i, activations: __m256i) -> __m256 {
            Self::byte_sums(M::dot_bytes(_mm256_setzero_si256(), codes, activations))
        }
        fn dot_widened(codes: __m256i, activations: [__m256i; 2], in_halves: bool) -> __m256 {
            let [first, second] = widen(codes);
            let (first, second) = (_mm256_madd_epi16(first, activations[0]), _mm256_madd_epi16(second, activations[1]));
            _mm256_cvtepi32_ps(match in_halves {
                true => _mm256_add_epi32(
                    _mm256_blend_epi32::<0xf0>(first, second),
                    _mm256_permute2x128_si256::<0x21>(first, second),
                ),
                false => _mm256_add_epi32(first, second),
            })
        }

        fn interleave(codes: [__m256i; 4]) -> [__m256i; 4] { bytemuck::cast(transpose_squares(bytemuck::cast(codes))) }
        fn load_interleaved(from: *const u8) -> [__m256i; 4] {
            let mut vectors = [_mm256_setzero_si256(); 4];
            for (half, pair) in vectors.as_chunks_mut().0.iter_mut().enumerate() {
                let from = from.cast::<__m128i>().add(half);
                let (even, odd) = (_mm256_loadu2_m128i(from.add(4), from), _mm256_loadu2_m128i(from.add(6), from.add(2)));
                *pair = [_mm256_unpacklo_epi64(even, odd), _mm256_unpackhi_epi64(even, odd)];
            }
            vectors
        }
        fn dot_four(codes: [__m256i; 4], activations: *const u8, has_six_bits: bool) -> __m256 {
            let mut pairs = codes;
            for (at, pair) in pairs.iter_mut().enumerate() {
                *pair = _mm256_maddubs_epi16(*pair, Self::load_bytes(activations.add(32 * at)));
            }
            let (first, last) = (_mm256_add_epi16(pairs[0], pairs[1]), _mm256_add_epi16(pairs[2], pairs[3]));
            let ones = _mm256_set1_epi16(1);
            _mm256_cvtepi32_ps(match has_six_bits {
                true => _mm256_add_epi32(_mm256_madd_epi16(first, ones), _mm256_madd_epi16(last, ones)),
                false => _mm256_madd_epi16(_mm256_add_epi16(first, last), ones),
            })
        }
        fn repeat_four(from: *const f32) -> __m256 { _mm256_loadu2_m128(from, from) }
        fn pick(a: __m256, lanes: [i32; 8]) -> __m256 { _mm256_permutevar8x32_ps(a, bytemuck::cast(lanes)) }
    }
}

impl<M: Multiplier> Bytes for Ymm<M> {
    intrinsics! {
        fn store_bytes(to: *mut u8, a: __m256i) { _mm256_storeu_si256(to.cast(), a) }
        fn store_widened(to: *mut u8, a: __m256i) {
            let [first, second] = widen(a);
            Self::store_bytes(to, first);
            Self::store_bytes(to.add(32), second);
        }
        fn max_magnitude(peak: __m256, a: __m256) -> __m256 {
            _mm256_max_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0), a), peak)
        }
        fn max4(a: [__m256; 4]) -> [f32; 4] { reduce4!(a, _mm256_max_ps, _mm_max_ps) }
        fn round(a: __m256) -> __m256 { _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a) }
        fn store_i8(to: *mut u8, values: [__m256; 4]) {
            let bytes = _mm256_packs_epi16(pack(values[0], values[1]), pack(values[2], values[3]));
            Self::store_bytes(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn store_i16(to: *mut u8, values: [__m256; 4]) {
            Self::store_bytes(to, _mm256_permute4x64_epi64::<0xd8>(pack(values[0], values[1])));
            Self::store_bytes(to.add(32), _mm256_permute4x64_epi64::<0xd8>(pack(values[2], values[3])));
        }
    }
}

/// Unpacking the scales and mins of `q4_k` and `q5_k`. Each group's lane gets the low and the high bits of its scale,
/// then those of its min. One multiply then joins them where they lie, which leaves 4 times the scale and 16 times
/// the min.
pub(super) mod six_bits {
    pub const SOURCES: [[u8; 16]; 2] = [
        [4, 0, 8, 0, 5, 0, 9, 0, 6, 0, 10, 0, 7, 0, 11, 0],
        [12, 4, 12, 8, 13, 5, 13, 9, 14, 6, 14, 10, 15, 7, 15, 11],
    ];
    pub const MASKS: [[u32; 4]; 2] = [[0x003f_003f; 4], [0xc0f0_c00f; 4]];
    pub const MULTIPLIERS: [[u32; 4]; 2] = [[0x0010_0004; 4], [0x0401_0104; 4]];
    pub const FACTORS: [f32; 2] = [0.25, -0.0625];
}

/// Eight 16-bit values that lie `stride` bytes apart.
#[inline(always)]
pub(super) unsafe fn gather_shorts(from: *const u8, stride: usize) -> __m128i {
    // SAFETY: the caller vouches for the eight values.
    unsafe {
        let at = |index: usize| from.add(index * stride).cast::<i16>().read_unaligned();
        _mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7))
    }
}

intrinsics! {
    // All ones in each byte whose bit is set.
    fn byte_masks(word: u32) -> __m256i {
        const ONES: i64 = 0x0101_0101_0101_0101;
        let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(word as i32), _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES));
        let bits = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
        _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bits), bits)
    }
    fn widen(bytes: __m256i) -> [__m256i; 2] {
        let (first, second) = (_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
        [_mm256_cvtepi8_epi16(first), _mm256_cvtepi8_epi16(second)]
    }
    fn interleave(a: __m256, b: __m256) -> [__m256; 2] { [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)] }
    // Both lower halves, then both upper halves.
    fn swap_halves(a: __m256, b: __m256) -> [__m256; 2] {
        [_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)]
    }
    // Transposes the lower and the upper 4×4 square separately.
    fn transpose_squares(rows: [__m256; 4]) -> [__m256; 4] {
        let (even, odd) = (interleave(rows[0], rows[2]), interleave(rows[1], rows[3]));
        let ([first, second], [third, fourth]) = (interleave(even[0], odd[0]), interleave(even[1], odd[1]));
        [first, second, third, fourth]
    }
    // Left alone, the compiler reorders a long run of additions until it spills.
    fn settle_sums(sums: __m256i) -> __m256i { _mm256_castps_si256(settle(_mm256_castsi256_ps(sums))) }
    // To `i16`, with the two inputs alternating by fours.
    fn pack(a: __m256, b: __m256) -> __m256i { _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)) }
}

#[inline]
#[target_feature(enable = "avx")]
fn settle(mut value: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}
