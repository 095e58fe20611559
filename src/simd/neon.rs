//! NEON with the dot-product extension. Registers go in pairs, so kernels see the same widths as on AVX2.

use std::arch::{aarch64::*, asm};

use super::{Blocks, Bytes, Dots, Floats, six_bit_fields};

pub(crate) struct Neon;

type F = [float32x4_t; 2];
type I = [int32x4_t; 2];
type B = [uint8x16_t; 2];

/// Applies an intrinsic to the first registers of some pairs, then to the second ones.
macro_rules! both {
    ($op:ident($($pair:expr),*)) => { [$op($($pair[0]),*), $op($($pair[1]),*)] };
}

/// Reduces each of four vectors to one lane, given an operation and its pairwise form.
macro_rules! reduce4 {
    ($a:ident, $op:ident, $pairwise:ident) => {{
        let [a, b, c, d] = $a.map(|pair| $op(pair[0], pair[1]));
        std::mem::transmute::<float32x4_t, [f32; 4]>($pairwise($pairwise(a, b), $pairwise(c, d)))
    }};
}

impl Floats for Neon {
    type F = F;
    const LANES: usize = 8;

    enter_with!("neon,dotprod");
    intrinsics! {
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 2] }
        fn load(from: *const f32) -> F { from.cast::<F>().read_unaligned() }
        fn load_f16(from: *const u16) -> F {
            let halves = from.cast::<[uint16x4_t; 2]>().read_unaligned();
            both!(from_f16(halves))
        }
        fn load_bf16(from: *const u16) -> F {
            let halves = from.cast::<uint16x8_t>().read_unaligned();
            let words = [vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves)];
            both!(vreinterpretq_f32_u32(words))
        }
        fn store(to: *mut f32, a: F) { to.cast::<F>().write_unaligned(a) }
        fn add(a: F, b: F) -> F { both!(vaddq_f32(a, b)) }
        fn mul(a: F, b: F) -> F { both!(vmulq_f32(a, b)) }
        fn mul_add(a: F, b: F, c: F) -> F { both!(vfmaq_f32(c, a, b)) }
        fn sum4(a: [F; 4]) -> [f32; 4] { reduce4!(a, vaddq_f32, vpaddq_f32) }
        fn prefetch(at: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags)) }
    }
}

impl Dots for Neon {
    type I = I;
    type Narrow = Self;

    intrinsics! {
        fn splat_word(word: u32) -> I { [vdupq_n_s32(word as i32); 2] }
        fn load_words(from: *const u32) -> I { from.cast::<I>().read_unaligned() }
        fn store_words(to: *mut u32, a: I) { to.cast::<I>().write_unaligned(a) }
        fn dot_bytes(sums: I, codes: I, activations: I) -> I { both!(signed_dot(sums, codes, activations)) }
        fn negate_byte_sums(sums: I) -> I { both!(vnegq_s32(sums)) }
        fn byte_sums(sums: I) -> F { both!(vcvtq_f32_s32(sums)) }
    }
}

impl Blocks for Neon {
    type B = B;
    type At = *const u8;

    intrinsics! {
        fn load_bytes(from: *const u8) -> B { from.cast::<B>().read_unaligned() }
        fn load_nibbles(from: *const u8) -> B {
            let bytes = vld1q_u8(from);
            [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)]
        }
        fn load_fifth_bits(from: *const u8) -> B {
            let bits = [vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201)); 2];
            let byte = |index: usize| vld1_dup_u8(from.add(index));
            let bytes = [vcombine_u8(byte(0), byte(1)), vcombine_u8(byte(2), byte(3))];
            let set = both!(vtstq_u8(bytes, bits));
            both!(vandq_u8(set, [vdupq_n_u8(16); 2]))
        }
        fn field(a: B, from: usize, width: usize, to: usize) -> B {
            let moved = both!(vshlq_u8(a, [vdupq_n_s8(to as i8 - from as i8); 2]));
            both!(vandq_u8(moved, [vdupq_n_u8(((1 << width) - 1) << to); 2]))
        }
        fn or(a: B, b: B) -> B { both!(vorrq_u8(a, b)) }
        fn add_to_bytes(a: B, bias: u8) -> B { both!(vaddq_u8(a, [vdupq_n_u8(bias); 2])) }
        fn look_up(table: &[i8; 16], indices: B) -> B { both!(vqtbl1q_u8([vld1q_u8(table.as_ptr().cast()); 2], indices)) }
        fn read_signed(at: *const u8, read: impl Fn(*const u8) -> ([u8; 32], u32)) -> B {
            let (magnitudes, signs) = read(at);
            let set = Self::load_fifth_bits(signs.to_le_bytes().as_ptr());
            let (magnitudes, negative) = (Self::load_bytes(magnitudes.as_ptr()), both!(vtstq_u8(set, set)));
            let flipped = both!(veorq_u8(magnitudes, negative));
            both!(vsubq_u8(flipped, negative))
        }

        fn read_i8(at: *const u8, read: impl Fn(*const u8) -> u64) -> F {
            let shorts = vmovl_s8(vcreate_s8(read(at)));
            Self::byte_sums([vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)])
        }
        fn read_f32(at: *const u8, read: impl Fn(*const u8) -> [f32; 8]) -> F { Self::load(read(at).as_ptr()) }
        fn splat_f16(from: *const u8) -> F { [from_f16(vdup_n_u16(from.cast::<u16>().read_unaligned())); 2] }
        fn gather_f16(from: *const u8, stride: usize) -> F {
            let halves: [u16; 8] = std::array::from_fn(|index| from.add(index * stride).cast::<u16>().read_unaligned());
            Self::load_f16(halves.as_ptr())
        }
        fn six_bit_scales(header: *const u8) -> [F; 2] {
            let (scales, mins) = six_bit_fields(header.add(4).cast::<[u8; 12]>().read());
            let (d, dmin) = (Self::splat_f16(header), Self::splat_f16(header.add(2)));
            let [scales, mins] = [scales, mins].map(|bytes| Self::read_i8(header, |_| u64::from_le_bytes(bytes)));
            [Self::mul(scales, d), Self::mul(mins, both!(vnegq_f32(dmin)))]
        }
        fn splat_one(stored: *const f32, index: usize) -> F { Self::splat(*stored.add(index)) }
        fn arrange_pairs(a: F) -> F { a }
        fn splat_pair(arranged: *const f32, pair: usize) -> F {
            [vld1q_dup_f32(arranged.add(2 * pair)), vld1q_dup_f32(arranged.add(2 * pair + 1))]
        }

        fn repeat_bytes(from: *const u8) -> B { Self::load_bytes(from) }
        fn repeat_floats(from: *const f32) -> F { Self::load(from) }
        fn dot(codes: B, activations: B) -> F {
            let (codes, activations) = (both!(vreinterpretq_s32_u8(codes)), both!(vreinterpretq_s32_u8(activations)));
            Self::byte_sums(Self::dot_bytes(Self::splat_word(0), codes, activations))
        }
    }
}

impl Bytes for Neon {
    intrinsics! {
        fn store_bytes(to: *mut u8, a: B) { to.cast::<B>().write_unaligned(a) }
        fn max_magnitude(peak: F, a: F) -> F {
            let magnitude = both!(vabsq_f32(a));
            both!(vmaxnmq_f32(peak, magnitude))
        }
        fn max4(a: [F; 4]) -> [f32; 4] { reduce4!(a, vmaxq_f32, vpmaxq_f32) }
        fn round(a: F) -> F { both!(vrndnq_f32(a)) }
        fn store_i8(to: *mut u8, values: [F; 4]) {
            for (index, value) in values.into_iter().enumerate() {
                let words = both!(vcvtq_s32_f32(value));
                vst1_s8(to.add(8 * index).cast(), vmovn_s16(vmovn_high_s32(vmovn_s32(words[0]), words[1])));
            }
        }
    }
}

intrinsics! {
    fn from_f16(halves: uint16x4_t) -> float32x4_t {
        let floats;
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
        floats
    }
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only its registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}
