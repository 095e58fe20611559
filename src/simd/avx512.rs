//! 512-bit x86 vectors: AVX-512, with or without VNNI. A vector holds a block of each of two rows.

use std::{
    arch::{asm, x86_64::*},
    marker::PhantomData,
};

use super::{
    Address, Blocks, Dots, Floats,
    avx2::{Avx2, Multiplier, Ymm, gather_shorts, six_bits},
};

/// 512-bit vectors, with the integer multiplies of `M`.
pub(crate) struct Zmm<M>(PhantomData<M>);

/// What differs between the 512-bit instruction sets.
pub(crate) trait Extension: 'static {
    /// The same multiplies at 256 bits.
    type Half: Multiplier;
    const VNNI: bool = Self::Half::VNNI;

    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R;
}

pub(crate) struct Avx512Bw;

impl Extension for Avx512Bw {
    type Half = Avx2;

    enter_with!("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq");
}

pub(crate) struct Avx512Vnni;

impl Extension for Avx512Vnni {
    type Half = Self;

    enter_with!("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni");
}

impl Multiplier for Avx512Vnni {
    const VNNI: bool = true;

    #[inline(always)]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the same contract.
        unsafe { <Self as Extension>::enter(kernel) }
    }

    intrinsics! {
        fn dot_bytes(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
            _mm256_dpbusd_epi32(sums, codes, activations)
        }
    }
}

/// For work on half a vector that multiplies no integers.
type Plain = Ymm<Avx2>;

impl<M: Extension> Zmm<M> {
    intrinsics! {
        // `Dots::dot_bytes`, in whatever order the compiler likes.
        fn add_products(sums: __m512i, codes: __m512i, activations: __m512i) -> __m512i {
            match M::VNNI {
                true => _mm512_dpbusd_epi32(sums, codes, activations),
                false => _mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, activations)),
            }
        }
    }
}

impl<M: Extension> Floats for Zmm<M> {
    type F = __m512;
    const LANES: usize = 16;
    const READ_AHEAD: usize = 2048;

    #[inline(always)]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the same contract.
        unsafe { M::enter(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        fn load_f16(from: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_bf16(from: *const u16) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        fn store(to: *mut f32, a: __m512) { _mm512_storeu_ps(to, a) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn sum4(a: [__m512; 4]) -> [f32; 4] { Plain::sum4([fold(a[0]), fold(a[1]), fold(a[2]), fold(a[3])]) }
        fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            Plain::transpose(from, from_stride, to, to_stride)
        }
        fn prefetch(at: *const u8) { Plain::prefetch(at) }
    }
}

impl<M: Extension> Dots for Zmm<M> {
    type I = __m512i;
    type Narrow = Ymm<M::Half>;

    intrinsics! {
        fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn load_words(from: *const u32) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn store_words(to: *mut u32, a: __m512i) { _mm512_storeu_si512(to.cast(), a) }
        fn dot_bytes(sums: __m512i, codes: __m512i, activations: __m512i) -> __m512i {
            let sums = Self::add_products(sums, codes, activations);
            if M::VNNI { sums } else { settle_sums(sums) }
        }
        fn negate_byte_sums(sums: __m512i) -> __m512i {
            let zero = _mm512_setzero_si512();
            if M::VNNI { _mm512_sub_epi32(zero, sums) } else { _mm512_sub_epi16(zero, sums) }
        }
        fn byte_sums(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(if M::VNNI { sums } else { join_halves(sums) }) }
        fn dot_shorts(sums: __m512i, codes: __m512i, activations: __m512i) -> __m512i {
            settle_sums(_mm512_add_epi32(sums, _mm512_madd_epi16(codes, activations)))
        }
        fn short_sums(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }
    }
}

/// The same place in two rows.
#[derive(Clone, Copy)]
pub(crate) struct Two(*const u8, *const u8);

impl Address for Two {
    #[inline(always)]
    fn of(rows: &[*const u8]) -> Self {
        Self(rows[0], rows[1])
    }

    #[inline(always)]
    fn row(self, index: usize) -> *const u8 {
        [self.0, self.1][index]
    }

    #[inline(always)]
    unsafe fn add(self, bytes: usize) -> Self {
        // SAFETY: the same contract, for both rows.
        unsafe { Self(self.0.add(bytes), self.1.add(bytes)) }
    }
}

impl<M: Extension> Blocks for Zmm<M> {
    type B = __m512i;
    type At = Two;
    const WIDENS: bool = !M::VNNI;
    const BIASES: bool = M::VNNI;
    const IN_FOURS: bool = true;

    intrinsics! {
        fn load_bytes(from: Two) -> __m512i {
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(Plain::load_bytes(from.0)), Plain::load_bytes(from.1))
        }
        fn load_nibbles(from: Two) -> __m512i {
            let shifted = _mm512_srlv_epi64(load_twice(from), _mm512_setr_epi64(0, 0, 4, 4, 0, 0, 4, 4));
            _mm512_and_si512(shifted, _mm512_set1_epi8(15))
        }
        fn load_fifth_bits(from: Two) -> __m512i {
            let bits = |row: *const u8| u64::from(row.cast::<u32>().read_unaligned());
            _mm512_maskz_set1_epi8(bits(from.0) | bits(from.1) << 32, 16)
        }
        fn field(a: __m512i, from: usize, width: usize, to: usize) -> __m512i {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from > to { _mm512_srl_epi16(a, distance) } else { _mm512_sll_epi16(a, distance) };
            _mm512_and_si512(moved, _mm512_set1_epi8((((1 << width) - 1) << to) as i8))
        }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn add_to_bytes(a: __m512i, bias: u8) -> __m512i { _mm512_add_epi8(a, _mm512_set1_epi8(bias as i8)) }
        fn look_up(table: &[i8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn read_signed(at: Two, read: impl Fn(*const u8) -> ([u8; 32], u32)) -> __m512i {
            let (first, second) = (read(at.0), read(at.1));
            let (magnitudes, signs) = (bytemuck::cast([first.0, second.0]), u64::from(first.1) | u64::from(second.1) << 32);
            _mm512_mask_sub_epi8(magnitudes, signs, _mm512_setzero_si512(), magnitudes)
        }

        fn read_i8(at: Two, read: impl Fn(*const u8) -> u64) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_set_epi64x(read(at.1) as i64, read(at.0) as i64)))
        }
        fn read_f32(at: Two, read: impl Fn(*const u8) -> [f32; 8]) -> __m512 { bytemuck::cast([read(at.0), read(at.1)]) }
        fn splat_f16(from: Two) -> __m512 { Self::gather_f16(from, 0) }
        fn gather_f16(from: Two, stride: usize) -> __m512 {
            _mm512_cvtph_ps(_mm256_setr_m128i(gather_shorts(from.0, stride), gather_shorts(from.1, stride)))
        }
        fn six_bit_scales(header: Two) -> [__m512; 2] {
            let bytes = _mm512_shuffle_epi8(load_twice(header), bytemuck::cast([six_bits::SOURCES; 2]));
            let bits = _mm512_and_si512(bytes, bytemuck::cast([six_bits::MASKS; 2]));
            let both = _mm512_maddubs_epi16(bits, bytemuck::cast([six_bits::MULTIPLIERS; 2]));
            let scales = _mm512_cvtepi32_ps(_mm512_and_si512(both, _mm512_set1_epi32(0xffff)));
            let mins = _mm512_cvtepi32_ps(_mm512_srli_epi32::<16>(both));
            let first_word = |row: *const u8| _mm_set1_epi32(row.cast::<i32>().read_unaligned());
            let d_and_dmin = _mm512_cvtph_ps(_mm256_setr_m128i(first_word(header.0), first_word(header.1)));
            let factors = _mm512_mul_ps(d_and_dmin, bytemuck::cast([six_bits::FACTORS; 8]));
            [_mm512_mul_ps(scales, _mm512_moveldup_ps(factors)), _mm512_mul_ps(mins, _mm512_movehdup_ps(factors))]
        }
        fn splat_one(stored: *const f32, index: usize) -> __m512 { Self::pick(Self::load(stored), [index as i32; 8]) }
        fn arrange_pairs(a: __m512) -> __m512 { a }
        fn splat_pair(arranged: *const f32, pair: usize) -> __m512 {
            Self::pick(Self::load(arranged), bytemuck::cast([[2 * pair as i32; 4], [2 * pair as i32 + 1; 4]]))
        }

        fn repeat_bytes(from: *const u8) -> __m512i { _mm512_broadcast_i64x4(Plain::load_bytes(from)) }
        fn repeat_floats(from: *const f32) -> __m512 { _mm512_broadcast_f32x8(Plain::load(from)) }
        fn dot(codes: __m512i, activations: __m512i) -> __m512 {
            Self::byte_sums(Self::add_products(_mm512_setzero_si512(), codes, activations))
        }
        fn interleave(codes: [__m512i; 4]) -> [__m512i; 4] {
            let [a, b, c, d] = codes;
            let (early_ab, early_cd) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
            let (late_ab, late_cd) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(early_ab, early_cd),
                _mm512_unpackhi_epi64(early_ab, early_cd),
                _mm512_unpacklo_epi64(late_ab, late_cd),
                _mm512_unpackhi_epi64(late_ab, late_cd),
            ]
        }
        fn load_interleaved(from: Two) -> [__m512i; 4] {
            let ([early, late], [next_early, next_late]) = (transpose_quads(from.0), transpose_quads(from.1));
            [
                _mm512_shuffle_i64x2::<0x44>(early, next_early),
                _mm512_shuffle_i64x2::<0xee>(early, next_early),
                _mm512_shuffle_i64x2::<0x44>(late, next_late),
                _mm512_shuffle_i64x2::<0xee>(late, next_late),
            ]
        }
        fn dot_four(codes: [__m512i; 4], activations: *const u8, has_six_bits: bool) -> __m512 {
            let in_pairs = has_six_bits && !M::VNNI;
            let mut sums = [_mm512_setzero_si512(); 2];
            for (index, codes) in codes.into_iter().enumerate() {
                let sums = &mut sums[if in_pairs { index / 2 } else { 0 }];
                *sums = Self::add_products(*sums, codes, Self::repeat_bytes(activations.add(32 * index)));
            }
            match in_pairs {
                true => _mm512_cvtepi32_ps(_mm512_add_epi32(join_halves(sums[0]), join_halves(sums[1]))),
                false => Self::byte_sums(sums[0]),
            }
        }
        fn pick(a: __m512, lanes: [i32; 8]) -> __m512 {
            let second_row = _mm512_maskz_set1_epi32(0xff00, 8);
            _mm512_permutexvar_ps(_mm512_add_epi32(bytemuck::cast([lanes; 2]), second_row), a)
        }
        fn row_sums(a: [__m512; 4]) -> [f32; 4] { Plain::sum4(bytemuck::cast([a[0], a[1]])) }
    }
}

intrinsics! {
    fn fold(a: __m512) -> __m256 { _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)) }
    fn join_halves(sums: __m512i) -> __m512i { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) }
    // The transpose of 4×4 values of 64 bits.
    fn transpose_quads(from: *const u8) -> [__m512i; 2] {
        let (first, last) = (_mm512_loadu_si512(from.cast()), _mm512_loadu_si512(from.add(64).cast()));
        [
            _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 4, 8, 12, 1, 5, 9, 13), last),
            _mm512_permutex2var_epi64(first, _mm512_setr_epi64(2, 6, 10, 14, 3, 7, 11, 15), last),
        ]
    }
    // 16 bytes of each row, in both halves of its share.
    fn load_twice(from: Two) -> __m512i {
        let first = _mm512_broadcast_i32x4(_mm_loadu_si128(from.0.cast()));
        _mm512_mask_broadcast_i32x4(first, 0xff00, _mm_loadu_si128(from.1.cast()))
    }
}

/// Left alone, the compiler reorders a long run of additions until it spills.
#[inline]
#[target_feature(enable = "avx512f")]
fn settle_sums(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nostack, preserves_flags)) };
    sums
}
