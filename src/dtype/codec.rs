//! Rows of any type to and from `f32`, on one thread.

use super::{
    DType,
    blocks::Block,
    fp8, match_type,
    plain::{self, DecodeF16, EncodeF16, read, write},
    quantize::{self, Importance, Quantize},
};
use crate::simd::{Kernel, Lanes, Level};
use crate::{Error, Result};

/// Decodes whole rows of `row_len` values. `bytes` may have any alignment.
///
/// Block formats give exactly the values that ggml gives, and integers convert as `as` does.
///
/// # Errors
/// If `dtype` can't hold such rows, or `bytes` and `out` don't hold the same whole number of them.
pub fn decode(dtype: DType, bytes: &[u8], row_len: usize, out: &mut [f32]) -> Result<()> {
    if same_rows((dtype, bytes.len()), (DType::F32, size_of_val(out)), row_len)? > 0 {
        decode_with(Level::best(), dtype, bytes, row_len, out);
    }
    Ok(())
}

/// Encodes whole rows of `row_len` values, on the calling thread. Every processor gives the same bytes.
///
/// `importance` has one weight per column, such as the mean square of the activations that the
/// column meets; the squared errors are weighted by it. Plain numbers, `q8_0` and the FP8 types
/// round to nearest and ignore it. Integers convert as `as` does. The FP8 types share their scales
/// within each group of 128 rows, counted from the first row given.
///
/// Values aren't checked, as they are by [`convert`](super::convert). In `q8_0` and the FP8 types, the
/// block of a NaN or infinite value decodes to values that aren't finite; in the other quantised
/// types that block is unspecified.
///
/// # Errors
/// If `dtype` [has no quantiser](DType::has_quantizer) or can't hold such rows, if `values` and `out`
/// don't hold the same whole number of them, or if `importance` has the wrong length or a weight that
/// is negative or not finite.
pub fn encode(
    dtype: DType,
    values: &[f32],
    row_len: usize,
    importance: Option<&[f32]>,
    out: &mut [u8],
) -> Result<()> {
    dtype.check_quantizer()?;
    if same_rows((DType::F32, size_of_val(values)), (dtype, out.len()), row_len)? > 0 {
        let importance = Importance::new(importance, row_len)?;
        encode_with(Level::best(), dtype, values, row_len, &importance, 0, out);
    }
    Ok(())
}

/// The number of rows in `bytes` bytes.
pub(super) fn count_rows(dtype: DType, bytes: usize, row_len: usize) -> Result<usize> {
    let row_bytes = dtype.row_bytes(row_len).ok_or_else(|| {
        Error::Invalid(if row_len.is_multiple_of(dtype.block_len()) || dtype.is_fp8() {
            format!("a row of {row_len} {dtype} values is too long to address")
        } else {
            let (block, fitting) = (dtype.block_len(), dtype.fitting(row_len));
            format!(
                "{dtype} needs rows of a multiple of {block} values, not {row_len}; {fitting} can hold them"
            )
        })
    })?;
    if !bytes.is_multiple_of(row_bytes) {
        return Err(Error::Invalid(format!(
            "{bytes} bytes aren't whole rows of {row_len} {dtype} values, which take {row_bytes} bytes each"
        )));
    }
    Ok(bytes.checked_div(row_bytes).unwrap_or(0))
}

/// The number of rows in an input and an output, each given as its type and its size in bytes.
pub(super) fn same_rows(input: (DType, usize), output: (DType, usize), row_len: usize) -> Result<usize> {
    let (rows, room) = (count_rows(input.0, input.1, row_len)?, count_rows(output.0, output.1, row_len)?);
    if rows != room {
        return Err(Error::Invalid(format!(
            "the {} input has {rows} rows of {row_len} values, but the {} output has {room}",
            input.0, output.0
        )));
    }
    Ok(rows)
}

/// Decodes after the sizes have been checked. Only the FP8 types need whole rows.
pub(super) fn decode_with(level: Level, dtype: DType, bytes: &[u8], row_len: usize, out: &mut [f32]) {
    match_type! { dtype,
        B => level.run(DecodeBlocks::<B>(bytemuck::cast_slice(bytes), out)),
        DType::F32 => read(bytes, out, f32::from_le_bytes),
        DType::F16 => level.run(DecodeF16(bytes, out)),
        DType::BF16 => plain::decode_bf16(level, bytes, out),
        DType::I8 => read(bytes, out, |bytes| i8::from_le_bytes(bytes).into()),
        DType::I16 => read(bytes, out, |bytes| i16::from_le_bytes(bytes).into()),
        DType::I32 => read(bytes, out, |bytes| i32::from_le_bytes(bytes) as f32),
        DType::I64 => read(bytes, out, |bytes| i64::from_le_bytes(bytes) as f32),
        DType::FP8 => fp8::decode(level, fp8::ScaleFormat::F32, bytes, row_len, out),
        DType::FP8_UE8M0 => fp8::decode(level, fp8::ScaleFormat::Ue8m0, bytes, row_len, out),
    }
}

struct DecodeBlocks<'a, B>(&'a [B], &'a mut [f32]);

impl<B: Block> Kernel for DecodeBlocks<'_, B> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (block, out) in self.0.iter().zip(self.1.chunks_exact_mut(B::LEN)) {
            block.decode_on::<V>(out);
        }
    }
}

/// Encodes after the sizes have been checked. Only the FP8 types need whole rows: for the others,
/// `values` may begin at any block, `start` values into the matrix.
pub(super) fn encode_with(
    level: Level,
    dtype: DType,
    values: &[f32],
    row_len: usize,
    importance: &Importance,
    start: usize,
    out: &mut [u8],
) {
    let job = quantize::Job { level, values, importance, start };
    match_type! { dtype,
        B => B::quantize(job, out),
        DType::F32 => write(values, out, f32::to_le_bytes),
        DType::F16 => level.run(EncodeF16(values, out)),
        DType::BF16 => plain::encode_bf16(level, values, out),
        DType::I8 => write(values, out, |value| (value as i8).to_le_bytes()),
        DType::I16 => write(values, out, |value| (value as i16).to_le_bytes()),
        DType::I32 => write(values, out, |value| (value as i32).to_le_bytes()),
        DType::I64 => write(values, out, |value| (value as i64).to_le_bytes()),
        DType::FP8 => fp8::encode(level, fp8::ScaleFormat::F32, values, row_len, out),
        DType::FP8_UE8M0 => fp8::encode(level, fp8::ScaleFormat::Ue8m0, values, row_len, out),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_gives_the_same_bytes() {
        let row_len = 512;
        let noise = |index: usize| xxhash_rust::xxh3::xxh3_64(&index.to_le_bytes()) as i16 as f32 / 1024.0;
        // Each row has its own size, from subnormal to past the range of `f16`; some are full of ties.
        let value = |index: usize| match index / row_len {
            row @ 0..60 => noise(index).powi(3) * 10f32.powi(row as i32 - 48),
            _ => (noise(index) / 2.0).round() / 2.0,
        };
        let values: Vec<_> = (0..64 * row_len).map(value).collect();
        let weights: Vec<_> = (0..row_len).map(|column| noise(column).powi(2)).collect();
        for &dtype in DType::ALL.iter().filter(|dtype| dtype.has_quantizer()) {
            for weights in [None, Some(&weights[..])] {
                let importance = Importance::new(weights, row_len).unwrap();
                let [portable, best] = [Level::PORTABLE, Level::best()].map(|level| {
                    let mut bytes = vec![0; 64 * dtype.row_bytes(row_len).unwrap()];
                    encode_with(level, dtype, &values, row_len, &importance, 0, &mut bytes);
                    let mut decoded = vec![0.0; values.len()];
                    decode_with(level, dtype, &bytes, row_len, &mut decoded);
                    let numbers = decoded.iter().map(|value| (!value.is_nan()).then(|| value.to_bits()));
                    (bytes, numbers.collect::<Vec<_>>())
                });
                assert!(portable == best, "{dtype}");
            }
        }
    }
}
