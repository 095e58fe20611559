//! Turns shares into ranges.

use std::ops::Range;

/// Cuts `0..len` in proportion to `shares`, at multiples of `grain`.
///
/// The ranges cover it exactly once, and a zero share gets an empty one. At least one share is above zero.
pub(super) fn cut(len: usize, grain: usize, shares: &[f64]) -> Vec<Range<usize>> {
    let total: f64 = shares.iter().sum();
    let last = shares.iter().rposition(|&share| share > 0.0).unwrap_or(0);
    let (mut start, mut covered) = (0, 0.0);
    let ranges = shares.iter().enumerate().map(|(index, share)| {
        covered += share;
        let nearest = (len as f64 * (covered / total) / grain as f64).round() as usize * grain;
        let end = if index >= last { len } else { nearest.clamp(start, len) };
        std::mem::replace(&mut start, end)..end
    });
    ranges.collect()
}

/// For each of some things in a row, of these sizes: the position of the share that its middle falls in.
pub(super) fn deal(sizes: &[f64], shares: &[f64]) -> Vec<usize> {
    let (len, total): (f64, f64) = (sizes.iter().sum(), shares.iter().sum());
    let last = shares.iter().rposition(|&share| share > 0.0).unwrap_or(0);
    let (mut start, mut at, mut covered) = (0.0, 0, shares[0]);
    let holders = sizes.iter().map(|size| {
        while at < last && (shares[at] == 0.0 || len * (covered / total) < start + size / 2.0) {
            at += 1;
            covered += shares[at];
        }
        start += size;
        at
    });
    holders.collect()
}
