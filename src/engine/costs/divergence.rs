//! How far a result has moved from the one that was expected.

/// A token whose logit is this far below the greatest is too unlikely to count.
const UNLIKELY: f32 = 16.0;

/// The tokens that may follow one position. It is compared with hundreds of others, so it keeps only the likely ones.
pub(super) struct Distribution {
    /// Each token, its logit, and its probability over that of the likeliest.
    likely: Vec<(u32, f32, f32)>,
}

impl Distribution {
    pub fn new(logits: &[f32]) -> Self {
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let likely = (0..).zip(logits).filter(|(_, logit)| **logit > peak - UNLIKELY);
        Self { likely: likely.map(|(token, &logit)| (token, logit, (logit - peak).exp())).collect() }
    }

    /// The KL divergence from this to the distribution of `logits`.
    pub fn divergence(&self, logits: &[f32]) -> f64 {
        let shift = |&(token, logit, _): &(u32, f32, f32)| logits[token as usize] - logit;
        // A shift of all the logits changes nothing, and taking it out keeps the sums small.
        let common = self.likely.first().map_or(0.0, shift);
        let (mut total, mut moved, mut mean) = (0.0, 0.0, 0.0);
        for entry in &self.likely {
            let (weight, shift) = (f64::from(entry.2), shift(entry) - common);
            total += weight;
            moved += weight * f64::from(shift.exp());
            mean += weight * f64::from(shift);
        }
        (moved / total).ln() - mean / total
    }
}

/// The sum over rows of `width` values of their squared change, each against its own squared length.
pub(super) fn relative_change(before: &[f32], after: &[f32], width: usize) -> f64 {
    let rows = before.chunks(width).zip(after.chunks(width)).map(|(before, after)| {
        let change: f32 = before.iter().zip(after).map(|(a, b)| (a - b).powi(2)).sum();
        f64::from(change / before.iter().map(|value| value * value).sum::<f32>().max(f32::MIN_POSITIVE))
    });
    rows.sum()
}
