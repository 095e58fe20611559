//! Weights of any type for tests and timings, whether or not it has a quantiser.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    DType,
    blocks::{HALF_MAX, Half},
    codec::{decode_with, encode, same_rows},
};
use crate::{Result, simd::Level};

/// As [`encode`], but a type [without a quantiser](DType::has_quantizer) gets random blocks. Each is seeded by the
/// values that it stands in for, and has their RMS. It is meant for tests and timings.
///
/// # Errors
/// If `dtype` can't hold such rows, or `values` and `out` don't hold the same whole number of them.
pub fn encode_or_imitate(dtype: DType, values: &[f32], row_len: usize, out: &mut [u8]) -> Result<()> {
    if dtype.has_quantizer() {
        return encode(dtype, values, row_len, None, out);
    }
    same_rows((DType::F32, size_of_val(values)), (dtype, out.len()), row_len)?;
    let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let mut decoded = vec![0.0; dtype.block_len()];
    for (values, block) in values.chunks(dtype.block_len()).zip(out.chunks_mut(dtype.block_bytes())) {
        let seed = xxh3_64(bytemuck::cast_slice(values));
        for (at, byte) in (0_u16..).zip(&mut *block) {
            *byte = xxh3_64_with_seed(&at.to_le_bytes(), seed) as u8;
        }
        // All such blocks begin with their factor.
        block[..2].copy_from_slice(&Half::new(1.0).0);
        decode_with(Level::best(), dtype, block, row_len, &mut decoded);
        block[..2].copy_from_slice(&Half::new((norm(values) / norm(&decoded)).min(HALF_MAX)).0);
    }
    Ok(())
}
