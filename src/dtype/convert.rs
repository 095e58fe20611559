//! Rows of one type to another, in small pieces on all cores.

use rayon::prelude::*;

use super::{
    DType,
    codec::{decode_with, encode_with, same_rows},
    fp8::{self, ScaleFormat},
    match_type, plain,
    quantize::{Importance, Quantize},
};
use crate::simd::Level;
use crate::{Error, Result};

/// The values in one piece of work: few enough to stay in a core's cache, and whole blocks of every type.
const PIECE: usize = 1 << 14;

/// Converts whole rows of `row_len` values from one type to another, on all of rayon's threads.
///
/// The bytes are those that [`decode`](super::decode) and then [`encode`](super::encode) would give,
/// whatever the number of threads, but the matrix is never held as `f32`. Equal types are copied,
/// and integers become integers as with `as`, without passing through a float.
///
/// # Errors
/// As for [`encode`](super::encode); if `to` is quantised and a value is NaN, infinite or too large for its
/// scales; and if a finite value would become an infinite `f16` or `bf16`. The error names the first such value, and `out` is then unspecified.
pub fn convert(
    from: DType,
    bytes: &[u8],
    to: DType,
    row_len: usize,
    importance: Option<&[f32]>,
    out: &mut [u8],
) -> Result<()> {
    if same_rows((from, bytes.len()), (to, out.len()), row_len)? == 0 {
        return Ok(());
    }
    let importance = Importance::new(importance, row_len)?;
    if from == to {
        out.copy_from_slice(bytes);
        return Ok(());
    }
    to.check_quantizer()?;
    let job = Conversion { level: Level::best(), from, to, row_len, importance };
    let piece = job.piece_len();
    let pieces = bytes.par_chunks(job.size(from, piece)).zip(out.par_chunks_mut(job.size(to, piece)));
    let outcomes = pieces
        .enumerate()
        .map_init(Vec::new, |buffer, (index, (bytes, out))| job.convert(bytes, index * piece, buffer, out));
    outcomes.find_first(Result::is_err).unwrap_or(Ok(()))
}

/// A conversion whose sizes have been checked.
struct Conversion {
    level: Level,
    from: DType,
    to: DType,
    row_len: usize,
    importance: Importance,
}

impl Conversion {
    /// The values in each piece but the last. Only FP8 cares where rows end.
    fn piece_len(&self) -> usize {
        if self.to.is_fp8() {
            self.row_len * fp8::TILE
        } else if self.from.is_fp8() {
            PIECE.next_multiple_of(self.row_len)
        } else {
            PIECE
        }
    }

    /// The shortest run of `dtype` that stands alone, as its values and its bytes.
    fn unit(&self, dtype: DType) -> (usize, usize) {
        match ScaleFormat::of(dtype) {
            Some(format) => (self.row_len, format.row_bytes(self.row_len)),
            None => (dtype.block_len(), dtype.block_bytes()),
        }
    }

    fn size(&self, dtype: DType, values: usize) -> usize {
        let (len, bytes) = self.unit(dtype);
        values / len * bytes
    }

    /// Converts the piece that begins `start` values into the matrix.
    fn convert(&self, bytes: &[u8], start: usize, buffer: &mut Vec<f32>, out: &mut [u8]) -> Result<()> {
        if self.from.is_integer() && self.to.is_integer() {
            plain::resize_integers(self.from, bytes, self.to, out);
        } else if let Some(format) = ScaleFormat::of(self.to) {
            self.convert_tiles(format, bytes, start, buffer, out)?;
        } else {
            let values = self.decode(bytes, start, buffer)?;
            encode_with(self.level, self.to, values, self.row_len, &self.importance, start, out);
        }
        Ok(())
    }

    /// Decodes each row twice, for the scales and then for the codes, to hold one row rather than 128.
    fn convert_tiles(
        &self,
        format: ScaleFormat,
        bytes: &[u8],
        start: usize,
        buffer: &mut Vec<f32>,
        out: &mut [u8],
    ) -> Result<()> {
        let rows = bytes.chunks(self.size(self.from, self.row_len)).zip((start..).step_by(self.row_len));
        let mut tiles = fp8::Tiles::new(self.level, format, self.row_len);
        for (row, start) in rows.clone() {
            tiles.cover(self.decode(row, start, buffer)?);
        }
        for ((row, start), out) in rows.zip(out.chunks_mut(format.row_bytes(self.row_len))) {
            tiles.encode_row(self.decode(row, start, buffer)?, out);
        }
        Ok(())
    }

    /// Decodes into `buffer`, and refuses what the target type can't hold.
    fn decode<'a>(&self, bytes: &[u8], start: usize, buffer: &'a mut Vec<f32>) -> Result<&'a [f32]> {
        let (unit_len, unit_bytes) = self.unit(self.from);
        let len = bytes.len() / unit_bytes * unit_len;
        buffer
            .try_reserve(len.saturating_sub(buffer.len()))
            .map_err(|_| Error::OutOfMemory { device: "cpu".into(), bytes: 4 * len as u64 })?;
        buffer.resize(len, 0.0);
        decode_with(self.level, self.from, bytes, self.row_len, buffer);
        if let Some(limit) = largest_value(self.to) {
            self.check(buffer, start, limit)?;
        }
        Ok(buffer)
    }

    fn check(&self, values: &[f32], start: usize, limit: f32) -> Result<()> {
        let peak = self.level.vectorize(
            #[inline(always)]
            || plain::peak(values),
        );
        if peak <= limit {
            return Ok(());
        }
        // A float holds NaN and infinity as they are.
        let is_refused =
            |value: &f32| if value.is_finite() { value.abs() > limit } else { !self.to.is_float() };
        let Some(index) = values.iter().position(is_refused) else { return Ok(()) };
        let (row, column) = ((start + index) / self.row_len, (start + index) % self.row_len);
        Err(Error::Invalid(format!(
            "can't {} to {}: the value in row {row}, column {column} is {:e}, and it holds only \
             finite values up to {limit:e}",
            if self.to.is_float() { "convert" } else { "quantise" },
            self.to,
            values[index]
        )))
    }
}

/// Makes NaN of what `bytes`, the encoding of `values`, couldn't hold. Otherwise `q4_0` would have its greatest value
/// there, and `f16` and `q8_0` an infinity, which attention may take for a hidden key. No cache has another type
/// that could overflow.
pub(crate) fn mark_overflow(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    let Some(limit) =
        largest_value(dtype).filter(|_| matches!(dtype, DType::F16 | DType::Q8_0 | DType::Q4_0))
    else {
        return;
    };
    if plain::peak(values) <= limit {
        return;
    }
    let is_held = |value: &f32| value.abs() <= limit || (dtype == DType::F16 && value.is_infinite());
    for (values, block) in values.chunks(dtype.block_len()).zip(bytes.chunks_mut(dtype.block_bytes())) {
        if !values.iter().all(is_held) {
            block[..2].copy_from_slice(&half::f16::NAN.to_le_bytes());
        }
    }
}

/// A magnitude that a type holds with either sign, unless it holds every `f32` or is an integer.
fn largest_value(dtype: DType) -> Option<f32> {
    match_type! { dtype,
        B => Some(<B as Quantize>::LARGEST),
        DType::FP8 | DType::FP8_UE8M0 => Some(1e38),
        // The greatest values that round to finite ones.
        DType::F16 => Some(65_520_f32.next_down()),
        DType::BF16 => Some(f32::from_bits(0x7f7f_7fff)),
        DType::F32 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => None,
    }
}
