//! The vector operations that kernels are written in, and one implementation of them for each instruction set.
//!
//! The CPU backend's kernels use the traits directly. The quantisers use [`Lanes`], a safe wrapper of [`Exact`].
//!
//! Every function of the traits is unsafe for the same two reasons: the processor must have the implementor's
//! instructions, and a pointer must be valid for the values that are read or written through it. None needs alignment.

/// Defines trait functions whose bodies are bare intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "which intrinsics count as safe depends on the target's baseline")]
        unsafe fn $name($($arg: $type),*) $(-> $result)? {
            // SAFETY: the caller vouches for the instructions and the pointers, as the module's contract says.
            unsafe { $body }
        }
    )*};
}

/// Defines [`Floats::enter`] for a list of target features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! enter_with {
    ($features:literal) => {
        #[inline(always)]
        unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            unsafe fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            // SAFETY: the caller vouches for the features.
            unsafe { with_features(kernel) }
        }
    };
}

/// Compiles a block for the instructions of `$simd`. Everything that it calls must be `#[inline(always)]`.
macro_rules! vectorized {
    ($simd:ty, $body:expr) => {
        <$simd>::enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod lanes;
mod level;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

pub(crate) use lanes::{Kernel, LANES, Lanes, Level};
pub use level::SimdLevel;

/// Vectors of `f32`.
pub(crate) trait Floats: 'static {
    type F: Copy;
    const LANES: usize;
    /// Whether `f32::mul_add` is one instruction.
    const HAS_FMA: bool = true;
    /// How far ahead of a stream of weights to prefetch, or 0 to leave that to the processor. It gains a Zen 5 up to
    /// a quarter, but only gets in the way on a Zen 3.
    const READ_AHEAD: usize = 0;

    /// Calls `kernel` from a function that is compiled for these instructions.
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn splat(value: f32) -> Self::F;
    unsafe fn load(from: *const f32) -> Self::F;
    unsafe fn load_f16(from: *const u16) -> Self::F;
    unsafe fn load_bf16(from: *const u16) -> Self::F;
    unsafe fn store(to: *mut f32, a: Self::F);
    unsafe fn add(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn mul(a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    unsafe fn mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The sum of each of four vectors.
    unsafe fn sum4(a: [Self::F; 4]) -> [f32; 4];

    intrinsics! {
        // Transposes 8×8 words of any content. Strides count words.
        fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            for row in 0..8 {
                for column in 0..8 {
                    let word = from.add(row * from_stride + column).cast::<u32>().read_unaligned();
                    to.add(column * to_stride + row).cast::<u32>().write_unaligned(word);
                }
            }
        }
        // Makes the compiler finish `a` before it starts on later loads, where hoisting them would spill registers.
        fn settle(a: Self::F) -> Self::F { a }
        // A hint, so the address needn't be valid.
        fn prefetch(_at: *const u8) {}
        // Called for each run of `bytes` that a stream of weights is about to read.
        fn read_ahead(at: *const u8, bytes: usize) {
            for line in 0..if Self::READ_AHEAD > 0 { bytes.div_ceil(64) } else { 0 } {
                Self::prefetch(at.wrapping_add(Self::READ_AHEAD + 64 * line));
            }
        }
    }
}

/// Vectors of eight `f32`, with further operations that give the same bits on every instruction set. They are those of
/// [`Lanes`], which describes them.
trait Exact: Floats {
    unsafe fn sub(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn div(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn and(a: Self::F, mask: u32) -> Self::F;
    unsafe fn if_less(a: Self::F, limit: Self::F, then: Self::F, otherwise: Self::F) -> Self::F;
    unsafe fn look_up_floats(indices: Self::F, table: Self::F) -> Self::F;
    unsafe fn look_up_bytes(indices: [u8; 32], table: [i8; 16]) -> [u8; 32];
    unsafe fn transposed(rows: [Self::F; LANES]) -> [Self::F; LANES];
    unsafe fn to_bytes(a: Self::F) -> [u8; LANES];
    unsafe fn from_signed_bytes(bytes: [u8; LANES]) -> Self::F;
    unsafe fn from_halves(halves: [[u8; 2]; LANES]) -> Self::F;
    unsafe fn to_halves(a: Self::F) -> [[u8; 2]; LANES];

    intrinsics! {
        fn min(a: Self::F, b: Self::F) -> Self::F { Self::if_less(a, b, a, b) }
        fn max(a: Self::F, b: Self::F) -> Self::F { Self::if_less(b, a, a, b) }
    }
}

/// Integer dot products within 32-bit lanes, for matrix-matrix kernels.
pub(crate) trait Dots: Blocks {
    type I: Copy;
    /// The same instruction set at the width of a block.
    type Narrow: Bytes;

    unsafe fn splat_word(word: u32) -> Self::I;
    unsafe fn load_words(from: *const u32) -> Self::I;
    unsafe fn store_words(to: *mut u32, a: Self::I);
    /// Adds each lane's four products to its sum. A sum may be held as two wrapping halves, of the first and the
    /// last two products, so each of those must fit 16 bits by the time of [`byte_sums`](Self::byte_sums).
    unsafe fn dot_bytes(sums: Self::I, codes: Self::I, activations: Self::I) -> Self::I;
    unsafe fn negate_byte_sums(sums: Self::I) -> Self::I;
    unsafe fn byte_sums(sums: Self::I) -> Self::F;

    /// Adds each lane's two 16-bit products to its sum.
    unsafe fn dot_shorts(_sums: Self::I, _codes: Self::I, _activations: Self::I) -> Self::I {
        unreachable!("{NEVER_WIDENS}")
    }
    unsafe fn short_sums(_sums: Self::I) -> Self::F {
        unreachable!("{NEVER_WIDENS}")
    }
}

/// The same place in each of the rows that share a vector.
pub(crate) trait Address: Copy {
    /// The starts of the first of some rows.
    fn of(rows: &[*const u8]) -> Self;
    fn row(self, index: usize) -> *const u8;
    unsafe fn add(self, bytes: usize) -> Self;
}

impl Address for *const u8 {
    #[inline(always)]
    fn of(rows: &[*const u8]) -> Self {
        rows[0]
    }

    #[inline(always)]
    fn row(self, _: usize) -> *const u8 {
        self
    }

    #[inline(always)]
    unsafe fn add(self, bytes: usize) -> Self {
        // SAFETY: the same contract.
        unsafe { <*const u8>::add(self, bytes) }
    }
}

/// Unpacking blocks, and multiplying them by one token. A vector holds 32 bytes, or 8 floats, for each of its rows.
pub(crate) trait Blocks: Floats {
    type B: Copy;
    type At: Address;
    const ROWS: usize = Self::LANES / 8;
    /// Whether weights that take all eight bits are widened to 16, along with their activations, because pairs of
    /// byte products would saturate.
    const WIDENS: bool = false;
    /// Whether such weights have a bias added instead, because one side of a product must be unsigned.
    const BIASES: bool = false;
    /// Whether it has the functions from [`interleave`](Self::interleave) to [`pick`](Self::pick), with which four
    /// vectors' products share one conversion to floats. Only with one row does it need `repeat_four`.
    const IN_FOURS: bool = false;

    unsafe fn load_bytes(from: Self::At) -> Self::B;
    /// The low nibbles of 16 bytes, then the high ones.
    unsafe fn load_nibbles(from: Self::At) -> Self::B;
    /// For each of 32 bits, 16 if it is set.
    unsafe fn load_fifth_bits(from: Self::At) -> Self::B;
    /// Moves `width` bits of each byte from position `from` to position `to`, and clears the rest.
    unsafe fn field(a: Self::B, from: usize, width: usize, to: usize) -> Self::B;
    unsafe fn or(a: Self::B, b: Self::B) -> Self::B;
    /// It wraps.
    unsafe fn add_to_bytes(a: Self::B, bias: u8) -> Self::B;
    unsafe fn look_up(table: &[i8; 16], indices: Self::B) -> Self::B;
    /// The 32 magnitudes that `read` finds in each row, negated where it finds their bit set.
    unsafe fn read_signed(at: Self::At, read: impl Fn(*const u8) -> ([u8; 32], u32)) -> Self::B;

    /// The eight signed bytes, lowest first, that `read` finds in each row.
    unsafe fn read_i8(at: Self::At, read: impl Fn(*const u8) -> u64) -> Self::F;
    unsafe fn read_f32(at: Self::At, read: impl Fn(*const u8) -> [f32; 8]) -> Self::F;
    unsafe fn splat_f16(from: Self::At) -> Self::F;
    /// Eight `f16` that lie `stride` bytes apart.
    unsafe fn gather_f16(from: Self::At, stride: usize) -> Self::F;
    /// `d * scale` and `-dmin * min` for each group, from the 16 bytes that `q4_k` and `q5_k` blocks begin with.
    unsafe fn six_bit_scales(header: Self::At) -> [Self::F; 2];
    /// Each row's value `index`, from a stored vector, in all its lanes.
    unsafe fn splat_one(stored: *const f32, index: usize) -> Self::F;
    /// Orders four pairs of values for [`splat_pair`](Self::splat_pair).
    unsafe fn arrange_pairs(a: Self::F) -> Self::F;
    /// Four lanes of a pair's first value, then four of its second.
    unsafe fn splat_pair(arranged: *const f32, pair: usize) -> Self::F;

    /// The same 32 bytes for every row.
    unsafe fn repeat_bytes(from: *const u8) -> Self::B;
    /// The same 8 floats for every row.
    unsafe fn repeat_floats(from: *const f32) -> Self::F;
    /// The products with 32 `i8`, summed by fours. Codes are unsigned with [`BIASES`](Self::BIASES), from 0 to
    /// 127 with [`WIDENS`](Self::WIDENS), and otherwise signed.
    unsafe fn dot(codes: Self::B, activations: Self::B) -> Self::F;
    /// Partial sums of the products of signed codes with 32 `i16`. With `in_halves`, the first four lanes have those
    /// of the first 16 codes. Only [`Dots::Narrow`] is asked for them.
    unsafe fn dot_widened(_codes: Self::B, _activations: [Self::B; 2], _in_halves: bool) -> Self::F {
        unreachable!("{NEVER_WIDENS}")
    }

    /// Within each 16 bytes, word `i` of vector `k` changes places with word `k` of vector `i`.
    unsafe fn interleave(_codes: [Self::B; 4]) -> [Self::B; 4] {
        unreachable!("{NEVER_IN_FOURS}")
    }
    /// Four vectors from 128 bytes, where the eight bytes `i` of vector `k` change places with the eight bytes `k` of
    /// vector `i`.
    unsafe fn load_interleaved(_from: Self::At) -> [Self::B; 4] {
        unreachable!("{NEVER_IN_FOURS}")
    }
    /// The sum of four [`dot`](Self::dot)s, with the 128 `i8` at `activations`. Where weights are widened, codes
    /// are below 32, or below 64 with `has_six_bits`: eight products of five bits by 127 fit 16 bits, but only four
    /// of six.
    unsafe fn dot_four(_codes: [Self::B; 4], _activations: *const u8, _has_six_bits: bool) -> Self::F {
        unreachable!("{NEVER_IN_FOURS}")
    }
    /// Four floats, twice.
    unsafe fn repeat_four(_from: *const f32) -> Self::F {
        unreachable!("{NEVER_IN_FOURS}")
    }
    /// These of each row's eight lanes.
    unsafe fn pick(_a: Self::F, _lanes: [i32; 8]) -> Self::F {
        unreachable!("{NEVER_IN_FOURS}")
    }

    intrinsics! {
        // The sum of each of the first four rows.
        fn row_sums(a: [Self::F; 4]) -> [f32; 4] { Self::sum4(a) }
    }
}

/// One row to a vector, and the means to store it. For rounding activations, and for unpacking a panel.
pub(crate) trait Bytes: Blocks<At = *const u8> {
    unsafe fn store_bytes(to: *mut u8, a: Self::B);
    /// The greater of `peak` and `|a|`.
    unsafe fn max_magnitude(peak: Self::F, a: Self::F) -> Self::F;
    /// The greatest lane of each of four vectors.
    unsafe fn max4(a: [Self::F; 4]) -> [f32; 4];
    unsafe fn round(a: Self::F) -> Self::F;
    /// Stores 32 whole numbers as `i8`.
    unsafe fn store_i8(to: *mut u8, values: [Self::F; 4]);

    /// Stores 32 whole numbers as `i16`.
    unsafe fn store_i16(_to: *mut u8, _values: [Self::F; 4]) {
        unreachable!("{NEVER_WIDENS}")
    }
    /// Stores signed bytes as 32 `i16`.
    unsafe fn store_widened(_to: *mut u8, _a: Self::B) {
        unreachable!("{NEVER_WIDENS}")
    }
}

/// The eight scales and eight mins of `q4_k` and `q5_k` from their 12 bytes, as [`Blocks::six_bit_scales`] finds them.
#[inline(always)]
pub(crate) fn six_bit_fields(bytes: [u8; 12]) -> ([u8; 8], [u8; 8]) {
    let [scales, mins, low] = bytemuck::cast::<_, [[u8; 4]; 3]>(bytes).map(u32::from_le_bytes);
    let widen = |first: u32, low: u32| {
        let last = low & 0x0f0f_0f0f | (first >> 2) & 0x3030_3030;
        (u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32).to_le_bytes()
    };
    (widen(scales, low), widen(mins, low >> 4))
}

const NEVER_WIDENS: &str = "kernels use 16-bit codes only where `Blocks::WIDENS` is set";
const NEVER_IN_FOURS: &str = "kernels interleave only where `Blocks::IN_FOURS` is set";
