//! Chooses a type for each matrix, or for each device's slice of it, so that some bytes give the least error.
//!
//! `errors` says what each type costs a matrix, and `spend` where the bytes go.

mod errors;
mod spend;
mod summary;

use std::collections::{BTreeMap, HashMap};

pub(super) use errors::Errors;
pub use errors::Sensitivity;
pub(super) use spend::{Piece, spend};
pub use summary::{RoleTypes, TypeSummary};

use crate::{DType, Error, Result, Role, TensorSpec};

/// Each size that the planner tries is about this many times the one below.
const LEVEL_STEP: f64 = 1.025;

/// The type of each of the layers' matrices among `specs`, by name, such that their mean bits are at most `bits`.
///
/// It starts from the finest one type that is small enough, and gives the bytes that are left to the matrices that
/// gain most by them. Only measured costs can make one matrix coarser than that to pay for another. No matrix gets more
/// bits than it has.
///
/// # Errors
/// If the narrowest of the `allowed` types is still too large.
pub fn choose_types(
    specs: &[TensorSpec],
    sensitivities: &HashMap<String, Sensitivity>,
    allowed: &[DType],
    bits: f64,
) -> Result<BTreeMap<String, DType>> {
    check_allowed(allowed)?;
    let errors = Errors::new(specs, sensitivities);
    check_bits("the model", specs, &errors, allowed, bits)?;
    let types = specs.iter().zip(whole_types(specs, &errors, allowed, bits));
    Ok(types
        .filter(|(spec, _)| spec.role == Role::Matrix)
        .map(|(spec, dtype)| (spec.name.clone(), dtype))
        .collect())
}

pub(super) fn check_allowed(allowed: &[DType]) -> Result<()> {
    if let Some(dtype) = allowed.iter().find(|dtype| dtype.is_integer()) {
        return Err(Error::Invalid(format!("{dtype} can't hold weights, so it can't be an allowed type")));
    }
    allowed.iter().try_for_each(|dtype| dtype.check_quantizer())
}

/// Refuses a mean size that the model can't be brought down to.
pub(super) fn check_bits(
    name: &str,
    specs: &[TensorSpec],
    errors: &Errors,
    allowed: &[DType],
    bits: f64,
) -> Result<()> {
    let least = mean_bits(specs, &whole_types(specs, errors, allowed, 0.0));
    if bits >= least {
        return Ok(());
    }
    let remedy = if allowed.contains(&DType::Q2_K) { "" } else { "; --allow-types can name narrower ones" };
    Err(Error::Invalid(format!(
        "{name} can't be made {bits} bits a weight: it takes {:.2} in the narrowest allowed types that hold its rows{remedy}",
        (100.0 * least).ceil() / 100.0
    )))
}

/// By tensor: its type if matrices are converted whole, to a mean of `bits` or as near as they can come.
pub(super) fn whole_types(specs: &[TensorSpec], errors: &Errors, allowed: &[DType], bits: f64) -> Vec<DType> {
    let matrices: Vec<_> = (0..specs.len()).filter(|&tensor| specs[tensor].role == Role::Matrix).collect();
    let piece = |&tensor: &usize| {
        let spec = &specs[tensor];
        Piece::new(errors, (tensor, spec), &[spec.shape[0]], spec.shape.elements() as f64, allowed)
    };
    let pieces: Vec<_> = matrices.iter().map(piece).collect();
    let budget = bits / 8.0 * pieces.iter().map(|piece| piece.values).sum::<f64>();
    let mut types: Vec<_> = specs.iter().map(|spec| spec.dtype).collect();
    matrices.into_iter().zip(spend(&pieces, &[budget])).for_each(|(tensor, dtype)| types[tensor] = dtype);
    types
}

/// The mean bits of the matrices' values, if each tensor has its one of `types`.
pub(super) fn mean_bits(specs: &[TensorSpec], types: &[DType]) -> f64 {
    let (mut bits, mut values) = (0.0, 0.0);
    for (spec, dtype) in specs.iter().zip(types).filter(|(spec, _)| spec.role == Role::Matrix) {
        bits += spec.shape.elements() as f64 * dtype.bits_per_value();
        values += spec.shape.elements() as f64;
    }
    bits / f64::max(values, 1.0)
}

/// The size past which further bytes gain nothing that can be measured: that of `q8_0`, or of the next allowed type.
pub(super) fn enough_bits(allowed: &[DType]) -> f64 {
    let sizes = allowed.iter().map(|dtype| dtype.bits_per_value());
    sizes.filter(|&bits| bits >= spend::FINE_BITS).fold(DType::F16.bits_per_value(), f64::min)
}

/// The mean sizes that the planner tries, the largest first: each allowed type's, and small steps between them.
pub(super) fn levels(allowed: &[DType]) -> Vec<f64> {
    let (mut sizes, enough): (Vec<_>, _) =
        (allowed.iter().map(|dtype| dtype.bits_per_value()).collect(), enough_bits(allowed));
    sizes.sort_by(|a, b| b.total_cmp(a));
    sizes.dedup();
    let (mut levels, mut above) = (Vec::new(), enough);
    for size in sizes {
        let steps = (above / size).log(LEVEL_STEP).round() as i32;
        levels.extend((1..steps).map(|step| above * (size / above).powf(f64::from(step) / f64::from(steps))));
        levels.push(size);
        above = size.min(enough);
    }
    levels
}
