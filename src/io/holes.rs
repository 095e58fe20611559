//! Finds the zeros that an interrupted download leaves in a file whose space was reserved beforehand.
//!
//! Models do have rows, columns and whole matrices of zeros, so zeros alone prove nothing. An intact tensor costs one
//! look at its last bytes.

use super::{FileTensor, TensorFile, cursor::INTERRUPTED, tensor::Source};
use crate::Result;

/// So many bytes of real weights are never all zero.
const SAMPLE: usize = 256;

impl TensorFile {
    /// Fails if a download seems to have left part of the file unwritten. `is_gain` says which tensors, being the gains
    /// of norms, can't be zero. A hole that lies within one tensor goes unnoticed, as does any if only headers were read.
    pub fn check_complete(&self, is_gain: impl Fn(&str) -> bool) -> Result<()> {
        let (mut blank_gain, mut blank_matrices, mut blanks) = (None, 0, 0);
        for tensor in self.tensors() {
            let tensor = match &tensor.source {
                Source::Absent => continue,
                Source::Scaled(scaled) => &scaled.codes,
                Source::Mxfp4(halves) => &halves.codes,
                Source::Multiplied(multiplied) => &multiplied.blocks,
                Source::Window(_) | Source::Streamed(_) => tensor,
            };
            let last = tensor.part(tensor.len.saturating_sub(SAMPLE)..tensor.len);
            if !last.is_ok_and(|last| !last.is_empty() && is_zero(&last)) {
                continue;
            }
            let bytes = &tensor.window()?;
            if let Some(offset) = tear(tensor, bytes) {
                let reason = format!(
                    "its values stop in the middle of a row, and from byte {offset} it has only zeros"
                );
                return Err(tensor.error(format!("{reason}; {INTERRUPTED}")));
            }
            if bytes
                .chunks(bytes.len().div_ceil(64).max(SAMPLE))
                .all(|part| is_zero(&part[..part.len().min(SAMPLE)]))
            {
                blanks += 1;
                blank_matrices += usize::from(tensor.shape.len() > 1);
                blank_gain = blank_gain.or(is_gain(&tensor.name).then_some(tensor));
            }
        }
        match blank_gain {
            // A file with nothing but zeros was made so, to stand in for a model of its size.
            Some(gain) if blank_matrices > 0 && blanks < self.tensors().len() => Err(gain
                .error(format!("it has only zeros, as {blank_matrices} of the matrices do; {INTERRUPTED}"))),
            None if blank_matrices == 0 => Ok(()),
            _ => {
                tracing::warn!(
                    "some of the tensors in {} have only zeros; unless the model was made so, {INTERRUPTED}",
                    self.path().display()
                );
                Ok(())
            }
        }
    }
}

/// Where the zeros at the end of a matrix start, if that is in the middle of a row like the one before it. Padding starts
/// with a row, or in the same column of each.
fn tear(tensor: &FileTensor, bytes: &[u8]) -> Option<usize> {
    let row = bytes.len() / tensor.shape.iter().skip(1).product::<usize>().max(1);
    let sample = |index: usize| &bytes[index * SAMPLE..bytes.len().min((index + 1) * SAMPLE)];
    let (mut written, mut blank) = (0, bytes.len().div_ceil(SAMPLE));
    while blank - written > 1 {
        let middle = written.midpoint(blank);
        *(if is_zero(sample(middle)) { &mut blank } else { &mut written }) = middle;
    }
    let end = written * SAMPLE + sample(written).iter().rposition(|&byte| byte != 0)? + 1;
    let row_end = end.next_multiple_of(row);
    // `f32` that was widened from `bf16` has zeros in half of its bytes.
    let is_dense =
        |part: &[u8]| part.len() >= 16 && 3 * part.iter().filter(|&&byte| byte != 0).count() > part.len();
    let is_torn = is_dense(&bytes[end.checked_sub(row)?..row_end - row])
        && is_dense(&bytes[end.checked_sub(SAMPLE)?..end])
        && is_zero(bytes.get(end..row_end + row.max(SAMPLE))?);
    is_torn.then_some(end)
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}
