//! Picks the next token from a row of logits.

use serde::{Deserialize, Serialize};

use crate::model::Readout;
use crate::{Error, Result};

/// How a [`Sampler`] picks. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SamplerOptions {
    /// What the logits are divided by. Zero always picks the likeliest token.
    pub temperature: f32,
    /// How many of the likeliest tokens stay in the draw. Zero keeps all.
    pub top_k: usize,
    /// Of those, the fewest whose probabilities add up to this stay.
    pub top_p: f32,
    /// The start of the random sequence.
    pub seed: u64,
}

impl Default for SamplerOptions {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 40, top_p: 0.95, seed: 0 }
    }
}

/// A device ranks this many logits in less time than it takes to send the host them all.
const MOST_CANDIDATES: usize = 256;

/// A seeded sampler. Its options and its count of draws are its whole state, so
/// [`resume`](Self::resume) continues a saved sequence exactly.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampler {
    options: SamplerOptions,
    draws: u64,
}

impl Sampler {
    /// A sampler at the start of its sequence.
    pub fn new(options: SamplerOptions) -> Result<Self> {
        Self::resume(options, 0)
    }

    /// A sampler that has already made `draws` random draws.
    pub fn resume(options: SamplerOptions, draws: u64) -> Result<Self> {
        let SamplerOptions { temperature, top_p, .. } = options;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Invalid(format!("the temperature must be 0 or more, not {temperature}")));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return Err(Error::Invalid(format!("top-p must be from 0 to 1, not {top_p}")));
        }
        Ok(Self { options, draws })
    }

    /// The options that it was made with.
    pub fn options(&self) -> SamplerOptions {
        self.options
    }

    /// How many random draws it has made.
    pub fn draws(&self) -> u64 {
        self.draws
    }

    /// Whether it always picks the likeliest token, which a device can do without sending the logits.
    pub fn is_greedy(&self) -> bool {
        self.options.temperature == 0.0 || self.options.top_k == 1
    }

    /// What it needs of a pass: only the likeliest logits, if it picks among few enough for a device to rank them.
    pub fn readout(&self) -> Readout {
        match self.kept() {
            count @ 1..=MOST_CANDIDATES => Readout::Likeliest(count),
            _ => Readout::Logits,
        }
    }

    fn kept(&self) -> usize {
        if self.is_greedy() { 1 } else { self.options.top_k }
    }

    /// Picks a token. Of equally likely ones, the lowest id ranks first.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.sample_among((0..).zip(logits.iter().copied()))
    }

    /// Picks the token that [`sample`](Self::sample) would, from a row of its [`readout`](Self::readout).
    pub fn sample_readout(&mut self, row: &[f32]) -> Result<u32> {
        if self.readout() == Readout::Logits {
            return self.sample(row);
        }
        self.sample_among(row.as_chunks().0.iter().map(|&[logit, token]| (token as u32, logit)))
    }

    /// Picks from some tokens with their logits, in any order. One with a logit of minus infinity is never picked.
    pub fn sample_among(&mut self, logits: impl Iterator<Item = (u32, f32)> + Clone) -> Result<u32> {
        if let Some((token, logit)) =
            logits.clone().find(|&(_, logit)| logit.is_nan() || logit == f32::INFINITY)
        {
            let reason = format!(
                "the model gave token {token} a logit of {logit}; its weights may be damaged, or its keys and values too large for any cache but f32"
            );
            return Err(Error::Invalid(reason));
        }
        let ranked = likeliest(logits, self.kept());
        let Some(&(best, highest)) = ranked.first() else {
            return Err(Error::Invalid("the model gave no token a chance".into()));
        };
        if self.is_greedy() {
            return Ok(best);
        }

        let temperature = f64::from(self.options.temperature);
        let mut total = 0.0;
        let mut cumulative = Vec::with_capacity(ranked.len());
        for &(_, logit) in &ranked {
            total += ((f64::from(logit) - f64::from(highest)) / temperature).exp();
            cumulative.push(total);
        }
        let last = cumulative.partition_point(|&sum| sum < total * f64::from(self.options.top_p));
        let point = self.draw() * cumulative[last];
        Ok(ranked[cumulative[..last].partition_point(|&sum| sum <= point)].0)
    }

    /// The next number in `[0, 1)`. SplitMix64 is a function of the seed and a counter, and is
    /// written out here because saved states need the same sequence from every release.
    fn draw(&mut self) -> f64 {
        self.draws = self.draws.wrapping_add(1);
        let mut bits = self.options.seed.wrapping_add(self.draws.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^= bits >> 31;
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// The `count` likeliest possible tokens (all if zero) with their logits, best first.
fn likeliest(logits: impl Iterator<Item = (u32, f32)>, count: usize) -> Vec<(u32, f32)> {
    // Adding zero makes the two zeros equal.
    let by_rank = |a: &(u32, f32), b: &(u32, f32)| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0));
    let count = if count == 0 { usize::MAX } else { count };
    let (mut ranked, mut floor) = (Vec::new(), f32::MIN);
    // Once the floor has risen, nearly all of a large vocabulary costs one comparison.
    for entry in logits {
        if entry.1 >= floor {
            ranked.push(entry);
            if ranked.len() / 2 > count {
                floor = ranked.select_nth_unstable_by(count, by_rank).1.1;
                ranked.truncate(count);
            }
        }
    }
    ranked.sort_unstable_by(by_rank);
    ranked.truncate(count);
    ranked
}
