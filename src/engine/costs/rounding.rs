//! A matrix rounded to one type, and how its error in the other types compares.

use crate::DType::{IQ4_NL, Q2_K, Q3_K, Q4_0, Q4_K};
use crate::{DType, Error, Result, dtype, io::Importance, model::Weight};

/// About how many of a matrix's values are rounded to every type.
const SAMPLED_VALUES: usize = 1 << 17;
/// When errors are compared, the greatest importance in this many counts as the next. A few huge inputs at a text's
/// first position would otherwise be all that is seen.
const OUTLIERS: usize = 100;

pub(super) struct Rounding {
    pub dtype: DType,
    pub bytes: Vec<u8>,
    /// For each type that holds the matrix's rows: its squared error over that of `dtype`.
    pub relative_errors: Vec<(DType, f64)>,
}

impl Rounding {
    /// `None` if no quantised type holds the weight's rows.
    pub fn new(weight: &Weight, importance: &Importance) -> Result<Option<Self>> {
        let (source, row_len, data) = (weight.dtype()?, weight.shape()[0], weight.data()?);
        let suits = |dtype: &DType| *dtype != source && dtype.row_bytes(row_len).is_some();
        // A coarser type stands out better from the noise of a quantised model.
        let choices = if source.is_quantized() { &[Q3_K, Q2_K, IQ4_NL, Q4_0][..] } else { &[Q4_K, IQ4_NL] };
        let Some(dtype) = choices.iter().copied().find(suits) else { return Ok(None) };
        let lacking = || Error::Invalid(format!("the importance has no entry for {:?}", weight.name()));
        let columns = weight.importance(importance)?.ok_or_else(lacking)?;

        let counts = importance.counts(weight.name());
        let experts = columns.len() / row_len;
        let matrices = data.chunks(data.len() / experts).zip(columns.chunks(row_len));
        let is_tried = |dtype: &DType| dtype.is_quantized() && dtype.has_quantizer() && suits(dtype);
        let mut errors: Vec<_> =
            DType::ALL.iter().copied().filter(is_tried).map(|dtype| (dtype, 0.0)).collect();
        let mut bytes = Vec::new();
        for (expert, (matrix, columns)) in matrices.enumerate() {
            bytes.extend(converted(source, matrix, dtype, columns)?);
            let sample = sample(source, matrix, row_len, SAMPLED_VALUES / experts)?;
            let (weights, uses) =
                (without_outliers(columns), counts.get(expert).map_or(1.0, |&it| f64::from(it)));
            for (dtype, error) in &mut errors {
                *error += uses * squared_error(&sample, *dtype, columns, &weights)?;
            }
        }
        let own = errors.iter().find(|it| it.0 == dtype).map_or(0.0, |it| it.1);
        errors.iter_mut().for_each(|(_, error)| *error = if own > 0.0 { *error / own } else { 0.0 });
        Ok(Some(Self { dtype, bytes, relative_errors: errors }))
    }
}

/// Whole rows, each with a value for each of `columns`.
fn converted(from: DType, bytes: &[u8], to: DType, columns: &[f32]) -> Result<Vec<u8>> {
    let [before, after] = [from, to].map(|dtype| dtype.row_bytes(columns.len()).unwrap_or(1));
    let mut out = vec![0; bytes.len() / before * after];
    dtype::convert(from, bytes, to, columns.len(), Some(columns), &mut out).map(|()| out)
}

/// Rows from all over a matrix, with about this many values.
fn sample(dtype: DType, matrix: &[u8], row_len: usize, values: usize) -> Result<Vec<f32>> {
    let rows = matrix.chunks(dtype.row_bytes(row_len).unwrap_or(1));
    // An odd step meets every place in a head.
    let step = (rows.len() * row_len / values.max(row_len)) | 1;
    let rows: Vec<_> = rows.step_by(step).collect();
    let mut sample = vec![0.0; rows.len() * row_len];
    dtype::decode(dtype, &rows.concat(), row_len, &mut sample).map(|()| sample)
}

fn without_outliers(columns: &[f32]) -> Vec<f32> {
    let mut sorted = columns.to_vec();
    let most = *sorted.select_nth_unstable_by(columns.len() / OUTLIERS, |a, b| b.total_cmp(a)).1;
    columns.iter().map(|column| column.min(most)).collect()
}

/// The error of rounding `values` with the importance of `columns`, weighted by column.
fn squared_error(values: &[f32], dtype: DType, columns: &[f32], weights: &[f32]) -> Result<f64> {
    let bytes = converted(DType::F32, bytemuck::cast_slice(values), dtype, columns)?;
    let mut rounded = vec![0.0; values.len()];
    dtype::decode(dtype, &bytes, columns.len(), &mut rounded)?;
    let errors = values.iter().zip(rounded).zip(weights.iter().cycle());
    Ok(errors.map(|((value, rounded), weight)| f64::from(weight * (value - rounded).powi(2))).sum())
}
