//! What storing weights in a type costs, as far as headers can tell.

use crate::DType;

/// Errors within this factor of one another count as equal, and speed decides between them. An evaluation of a
/// few thousand tokens can't tell them apart.
const TOLERANCE: f64 = 1.05;

/// What a bit of precision, which quarters the error, may cost in time beyond that of reading it.
const SLOWDOWN_FOR_A_BIT: f64 = 1.5;

/// The mean squared error that rounding to `dtype` adds to standard normal weights.
pub(super) fn squared_error(dtype: DType) -> f64 {
    let rms = dtype.rounding_error();
    rms * rms
}

/// The greatest error that counts as equal to `error`. Far below that of `q8_0`, ratios mean nothing.
pub(super) fn tolerated(error: f64) -> f64 {
    TOLERANCE * error + (TOLERANCE - 1.0) * squared_error(DType::Q8_0)
}

/// What decides between a finer plan and a faster one: the time for each bit that is read, weighted by the error.
///
/// For example, `q5_k` has 1.22 times the bits of `q4_k` and a quarter of its error, so it may take 1.22 × 1.5 times as long.
pub(super) fn cost(seconds: f64, bits: f64, error: f64) -> f64 {
    seconds / bits.max(1.0) * SLOWDOWN_FOR_A_BIT.powf((error + squared_error(DType::Q8_0)).log(4.0))
}
