//! Single-threaded kernels, written once and compiled for each instruction set.

mod cache;
mod floats;
mod formats;
mod math;
mod quantized;
mod recurrent;

use std::{marker::PhantomData, ops::Range};

pub(super) use cache::{Heads, slot_of, slots};
pub(super) use quantized::{Quantized, Span, TILE_WORDS, Tile};
pub(super) use recurrent::DeltaToken;

use crate::DType;
use crate::graph::{BinaryOp, GluOp, NormKind, RopeMode, UnaryOp};
use crate::simd::{Dots, Floats, portable::Portable, vectorized};

/// The columns that matmul kernels take at a time.
pub(super) const SPAN: usize = 256;
/// The rows whose sums with a tile of tokens fit the registers.
pub(super) const TILE_ROWS: usize = 6;
/// The runs of rows that a matrix-vector kernel reads side by side. One core draws about half as much again from
/// memory with four sequential streams as with one.
pub(super) const STREAMS: usize = 4;

/// Runs of rows of one type and size.
pub(super) type Streams<'a> = [Rows<'a>; STREAMS];

/// Evenly spaced rows of one type, known to lie inside their bytes.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    dtype: DType,
    bytes: &'a [u8],
    len: usize,
    stride: usize,
    count: usize,
    row_bytes: usize,
}

impl<'a> Rows<'a> {
    /// `count` rows of `len` values, `stride` bytes apart.
    pub fn new(dtype: DType, bytes: &'a [u8], len: usize, stride: usize, count: usize) -> Self {
        let row_bytes = dtype.row_bytes(len).expect("operands have whole blocks");
        assert!(count > 0 && (count - 1) * stride + row_bytes <= bytes.len());
        Self { dtype, bytes, len, stride, count, row_bytes }
    }

    pub fn part(self, rows: Range<usize>) -> Self {
        assert!(!rows.is_empty() && rows.end <= self.count);
        Self { bytes: &self.bytes[rows.start * self.stride..], count: rows.len(), ..self }
    }

    pub fn count(self) -> usize {
        self.count
    }

    /// The bytes that these rows would have if they lay `skipped` rows further on, as far as there are any. There
    /// are none if rows have gaps between them.
    pub fn run_after(self, skipped: usize) -> &'a [u8] {
        let rest = self.bytes.get(skipped * self.stride..).filter(|_| self.stride == self.row_bytes);
        rest.map_or(&[], |rest| &rest[..rest.len().min(self.count * self.stride)])
    }

    /// The first of some streams, having checked that the others have its type and size.
    fn alike(streams: &Streams<'a>) -> Self {
        let key = |rows: &Self| (rows.dtype, rows.len, rows.count);
        assert!(streams.iter().all(|rows| key(rows) == key(&streams[0])));
        streams[0]
    }

    fn first(self) -> *const u8 {
        self.bytes.as_ptr()
    }

    fn row(self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.stride..][..self.row_bytes]
    }
}

/// An instruction set that the processor has.
struct Compiled<S> {
    quantized: unsafe fn(DType) -> Option<Quantized>,
    simd: PhantomData<fn() -> S>,
}

/// Kernels that run anywhere. They have no integer arithmetic, so blocks are decoded to `f32`.
pub(super) fn portable() -> &'static dyn Kernels {
    &Compiled::<Portable> { quantized: |_| None, simd: PhantomData }
}

/// The float kernels of `F` and the integer kernels of `I`. Levels that differ only in their dot products share `F`,
/// so that it is compiled once.
///
/// # Safety
/// The processor must have the instructions of both.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) unsafe fn compiled_for<F: Floats, I: Dots<F = F::F>>() -> &'static dyn Kernels {
    &Compiled::<F> { quantized: Quantized::find::<I>, simd: PhantomData }
}

/// Makes each generic function a method of [`Kernels`].
macro_rules! kernels {
    ($($(#[$doc:meta])* fn $module:ident::$name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// The kernels of one instruction set. A tile holds a value for each of several tokens, side by side.
        pub(super) trait Kernels: Sync {
            /// The tokens in a tile.
            fn tile_tokens(&self) -> usize;
            /// The integer kernels for a type, if there are any.
            fn quantized(&self, dtype: DType) -> Option<Quantized>;
            $($(#[$doc])* fn $name(&self, $($arg: $type),*) $(-> $result)?;)*
        }

        impl<S: Floats> Kernels for Compiled<S> {
            fn tile_tokens(&self) -> usize {
                2 * S::LANES
            }

            fn quantized(&self, dtype: DType) -> Option<Quantized> {
                // SAFETY: this value exists only where the processor has the instructions.
                unsafe { (self.quantized)(dtype) }
            }

            $(fn $name(&self, $($arg: $type),*) $(-> $result)? {
                // SAFETY: as above, and that is all that these functions ask.
                unsafe { vectorized!(S, $module::$name::<S>($($arg),*)) }
            })*
        }
    };
}

kernels! {
    /// The product of each row, of any real type, with each of `x`: by that, then stream, then row.
    fn floats::matvecs(streams: &Streams, x: &[&[f32]], out: &mut [f32]);
    /// Decodes some columns of each row into rows that are `stride` apart. They start at a multiple of [`SPAN`].
    fn floats::widen(rows: Rows, columns: Range<usize>, out: &mut [f32], stride: usize);
    /// Adds `a[row * strides[0] + step * strides[1]] * tile[step][token]` to `sums[row][token]`, for every step.
    fn floats::multiply(a: &[f32], strides: [usize; 2], tile: &[f32], sums: &mut [f32]);
    /// Transposes `[rows, columns]`, both multiples of 8.
    fn floats::transpose(from: &[f32], from_stride: usize, size: [usize; 2], to: &mut [f32], to_stride: usize);

    /// The products of dense query heads, which are left as they are, with their keys: [`slots`] for each head.
    /// `buffer` holds four keys.
    fn cache::score(keys: Heads, queries: &mut [f32], scores: &mut [f32], buffer: &mut [f32]);
    /// Adds the values, times weights that are laid out as scores are, to each query head's sums.
    fn cache::mix(values: Heads, sums: &mut [f32], weights: &mut [f32], buffer: &mut [f32]);

    /// `out += a * b`
    fn recurrent::add_product(a: &[f32], b: &[f32], out: &mut [f32]);
    /// One token of the delta rule for dense rows of a head's state. `out` gets each row's product with `q`.
    fn recurrent::delta_step(rows: &mut [f32], token: DeltaToken, out: &mut [f32]);

    fn math::binary(op: BinaryOp, a: &[f32], b: &[f32], out: &mut [f32]);
    /// `out += x * factor`
    fn math::add(x: &[f32], factor: f32, out: &mut [f32]);
    /// `x = x * scale + bias`
    fn math::scale(x: &mut [f32], scale: f32, bias: f32);
    fn math::unary(op: UnaryOp, x: &[f32], out: &mut [f32]);
    fn math::gated(op: GluOp, gate: &[f32], up: &[f32], out: &mut [f32]);
    fn math::norm(kind: NormKind, eps: f32, x: &[f32], weight: Option<&[f32]>, out: &mut [f32]);
    fn math::sum(x: &[f32]) -> f64;
    /// The greatest value that isn't NaN, or minus infinity.
    fn math::max(x: &[f32]) -> f32;
    /// Replaces each score by `exp(score - greatest)`, and returns their sum. Minus infinity always gives 0.
    fn math::exponentiate(scores: &mut [f32], greatest: f32) -> f32;
    /// One step of an online softmax in each lane of a tile: turns `scores` into weights, and rescales the running
    /// `totals` and `sums` to the new `greatest`.
    fn math::soften_tile(scores: &mut [f32], greatest: &mut [f32], totals: &mut [f32], sums: &mut [f32]);
    /// The sines and cosines of `position * turns / factors` whole turns, times `magnitude`.
    fn math::sin_cos(position: f64, turns: &[f64], factors: &[f32], magnitude: f32, out: [&mut [f32]; 2]);
    fn math::rotate(mode: RopeMode, sin: &[f32], cos: &[f32], x: &[f32], out: &mut [f32]);
}
