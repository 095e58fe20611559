//! Compares a model's predictions with those of a base model, and with the text itself.

use rayon::prelude::*;

use crate::{Error, Result};

/// A figure with its standard error, which takes the tokens as independent.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The figure.
    pub value: f64,
    /// Its standard error. It is zero until there are two tokens.
    pub error: f64,
}

/// Welford's running mean and variance.
#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.count += 1.0;
        let step = value - self.mean;
        self.mean += step / self.count;
        self.squares += step * (value - self.mean);
    }

    fn estimate(self) -> Estimate {
        Estimate {
            value: self.mean,
            error: (self.squares / (self.count * (self.count - 1.0)).max(1.0)).sqrt(),
        }
    }

    fn exponential(self) -> Estimate {
        let Estimate { value, error } = self.estimate();
        Estimate { value: value.exp(), error: error * value.exp() }
    }
}

/// The scores of the tokens seen so far. Logits that aren't numbers make the figures NaN.
#[derive(Clone, Debug, Default)]
pub struct Evaluation {
    surprise: Mean,
    base_surprise: Mean,
    kl: Mean,
    /// Each token's, the least first.
    divergences: Vec<f32>,
    agreement: Mean,
}

impl Evaluation {
    /// Scores some tokens. `logits` and `base` each have one row for every token of `next`: the one that
    /// predicts it.
    pub fn add(&mut self, logits: &[f32], base: &[f32], next: &[u32]) -> Result<()> {
        let vocabulary = logits.len() / next.len().max(1);
        let are_rows =
            vocabulary > 0 && logits.len() == vocabulary * next.len() && base.len() == logits.len();
        if !are_rows || next.iter().any(|&token| token as usize >= vocabulary) {
            return Err(Error::Invalid(format!(
                "{} and {} logits are not rows that predict these {} tokens",
                logits.len(),
                base.len(),
                next.len()
            )));
        }
        let rows = logits.par_chunks(vocabulary).zip(base.par_chunks(vocabulary)).zip(next);
        let scores: Vec<_> = rows.map(|((own, base), &token)| score(own, base, token as usize)).collect();
        for [surprise, base_surprise, kl, agreement] in scores {
            self.surprise.add(surprise);
            self.base_surprise.add(base_surprise);
            self.kl.add(kl);
            self.divergences.push(kl as f32);
            self.agreement.add(agreement);
        }
        // This sort merges the new ones into the run that is in order already.
        self.divergences.sort_by(f32::total_cmp);
        Ok(())
    }

    /// How many tokens have been scored.
    pub fn tokens(&self) -> usize {
        self.kl.count as usize
    }

    /// The model's perplexity on the text.
    pub fn perplexity(&self) -> Estimate {
        self.surprise.exponential()
    }

    /// The base's perplexity on the text.
    pub fn base_perplexity(&self) -> Estimate {
        self.base_surprise.exponential()
    }

    /// The mean KL divergence from the base's distribution to the model's, in nats.
    pub fn kl(&self) -> Estimate {
        self.kl.estimate()
    }

    /// The KL divergence that `fraction` of the tokens stay within: 0.5 gives the median. It lies between two
    /// tokens' where it must, and is NaN if there are none.
    pub fn kl_quantile(&self, fraction: f64) -> f64 {
        let sorted = &self.divergences;
        let Some(last) = sorted.len().checked_sub(1).filter(|_| !self.kl.mean.is_nan()) else {
            return f64::NAN;
        };
        let place = fraction.clamp(0.0, 1.0) * last as f64;
        let [below, above] = [place.floor(), place.ceil()].map(|at| f64::from(sorted[at as usize]));
        below + place.fract() * (above - below)
    }

    /// The fewest tokens that make up more than half of the mean KL divergence. It is 0 if there is no divergence.
    pub fn tokens_behind_half_the_kl(&self) -> usize {
        let mut left = self.kl.mean * self.kl.count / 2.0;
        let is_needed = |&divergence: &f32| {
            left -= f64::from(divergence);
            divergence > 0.0 && left + f64::from(divergence) >= 0.0
        };
        self.divergences.iter().copied().rev().take_while(is_needed).count()
    }

    /// The fraction of positions at which both find the same token likeliest.
    pub fn top1_agreement(&self) -> Estimate {
        self.agreement.estimate()
    }
}

/// The surprise of the model and of the base at `token`, their KL divergence, and 1 if they agree.
fn score(own: &[f32], base: &[f32], token: usize) -> [f64; 4] {
    let likeliest =
        |row: &[f32]| (1..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best });
    let (own_top, base_top) = (likeliest(own), likeliest(base));
    let (own_peak, base_peak) = (f64::from(own[own_top]), f64::from(base[base_top]));
    let (mut own_total, mut base_total, mut weighted_gap) = (0.0, 0.0, 0.0);
    for (&own, &base) in own.iter().zip(base) {
        let (own, base) = (f64::from(own) - own_peak, f64::from(base) - base_peak);
        let weight = base.exp();
        own_total += own.exp();
        base_total += weight;
        // A token that the base rules out adds nothing, whatever the gap.
        weighted_gap += if weight == 0.0 { 0.0 } else { weight * (base - own) };
    }
    [
        own_total.ln() + own_peak - f64::from(own[token]),
        base_total.ln() + base_peak - f64::from(base[token]),
        weighted_gap / base_total + own_total.ln() - base_total.ln(),
        f64::from(own_top == base_top),
    ]
}
