//! Picks an answer's tokens: the sampler, and all that a request may do to the logits before it.

use std::collections::HashMap;

use piebald::engine::{Sampler, SamplerOptions};
use piebald::model::{Model, Readout};
use piebald::{Error, Result, io};
use serde_json::Value;

use super::vocabulary::Constraint;

#[derive(Clone)]
pub struct Sampling {
    pub sampler: SamplerOptions,
    /// Tokens go that are less likely than this part of the likeliest.
    pub min_p: f32,
    /// Taken off the logit of each token that the answer has.
    pub presence_penalty: f32,
    /// The same, once for each time that it has it.
    pub frequency_penalty: f32,
    /// Divides the logits of the last `repeat_last_n` tokens of prompt and answer, or multiplies negative ones.
    pub repeat_penalty: f32,
    pub repeat_last_n: usize,
    pub bias: Vec<(u32, f32)>,
}

impl Sampling {
    /// What a model's makers advise, in `generation_config.json` or in GGUF's `general.sampling`.
    pub fn of(model: &Model) -> Result<Self> {
        let first = &model.file().paths()[0];
        let path = first.with_file_name("generation_config.json");
        let is_folder = first.extension().is_some_and(|extension| extension == "safetensors");
        let config: Value = if is_folder && path.exists() { io::read_json(&path)? } else { Value::Null };
        let setting = |name: &str, key: &str, default: f64| {
            let in_gguf = model
                .metadata()
                .get(&format!("general.sampling.{key}"))
                .map(|value| serde_json::json!(value));
            match in_gguf.as_ref().unwrap_or(&config[name]) {
                Value::Null => Ok(default),
                value => value
                    .as_f64()
                    .ok_or_else(|| Error::format(first, format!("its default {name} is {value}"))),
            }
        };
        let mut sampler = SamplerOptions::default();
        let is_greedy = config["do_sample"] == false;
        sampler.temperature = if is_greedy { 0.0 } else { setting("temperature", "temp", 0.8)? as f32 };
        sampler.top_k = setting("top_k", "top_k", 40.0)? as usize;
        sampler.top_p = setting("top_p", "top_p", 0.95)? as f32;
        Ok(Self {
            sampler,
            min_p: setting("min_p", "min_p", 0.0)? as f32,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_penalty: setting("repetition_penalty", "penalty_repeat", 1.0)? as f32,
            repeat_last_n: usize::MAX,
            bias: Vec::new(),
        })
    }
}

pub struct Picker {
    sampling: Sampling,
    sampler: Sampler,
    constraint: Option<Constraint<'static>>,
    /// The prompt and the answer.
    history: Vec<u32>,
    /// How often the answer has each token.
    counts: HashMap<u32, f32>,
}

impl Picker {
    pub fn new(sampling: Sampling, prompt: &[u32], constraint: Option<Constraint<'static>>) -> Result<Self> {
        let sampler = Sampler::new(sampling.sampler)?;
        Ok(Self { sampling, sampler, constraint, history: prompt.to_vec(), counts: HashMap::new() })
    }

    pub fn readout(&self) -> Readout {
        if self.changes_logits() { Readout::Logits } else { self.sampler.readout() }
    }

    fn changes_logits(&self) -> bool {
        let Sampling { presence_penalty, frequency_penalty, repeat_penalty, ref bias, .. } = self.sampling;
        let has_penalty = presence_penalty != 0.0 || frequency_penalty != 0.0 || repeat_penalty != 1.0;
        has_penalty || !bias.is_empty() || self.constraint.is_some()
    }

    /// Whether its grammar allows no more.
    pub fn is_complete(&self) -> bool {
        self.constraint.as_ref().is_some_and(Constraint::is_complete)
    }

    pub fn pick(&mut self, row: &[f32], readout: Readout) -> Result<u32> {
        let token = match readout {
            Readout::Logits if self.changes_logits() => self.pick_changed(row)?,
            Readout::Logits => self.draw((0..).zip(row.iter().copied()))?,
            _ => self.draw(row.as_chunks().0.iter().map(|&[logit, token]| (token as u32, logit)))?,
        };
        self.history.push(token);
        *self.counts.entry(token).or_default() += 1.0;
        Ok(token)
    }

    fn pick_changed(&mut self, row: &[f32]) -> Result<u32> {
        let Sampling { presence_penalty, frequency_penalty, repeat_penalty, repeat_last_n, .. } =
            self.sampling;
        let mut logits = row.to_vec();
        for &token in self.history.iter().rev().take(repeat_last_n) {
            let logit = row[token as usize];
            logits[token as usize] =
                if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
        }
        for (&token, count) in &self.counts {
            logits[token as usize] -= presence_penalty + frequency_penalty * count;
        }
        self.sampling.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);

        let token = self.draw((0..).zip(logits.iter().copied()))?;
        // Checking one token takes microseconds, and a mask up to milliseconds. A model mostly keeps to its grammar.
        let Some(constraint) = &mut self.constraint else { return Ok(token) };
        if constraint.take(token)? {
            return Ok(token);
        }
        constraint.mask(&mut logits)?;
        let token = self.draw((0..).zip(logits.iter().copied()))?;
        match self.constraint.as_mut().map(|constraint| constraint.take(token)).transpose()? {
            Some(true) => Ok(token),
            _ => Err(Error::Invalid(format!("the grammar both allows and refuses token {token}"))),
        }
    }

    fn draw(&mut self, logits: impl Iterator<Item = (u32, f32)> + Clone) -> Result<u32> {
        if self.sampling.min_p == 0.0 {
            return self.sampler.sample_among(logits);
        }
        let greatest = logits.clone().map(|(_, logit)| logit).fold(f32::NEG_INFINITY, f32::max);
        let least = greatest + self.sampling.sampler.temperature * self.sampling.min_p.ln();
        // The sampler reports a NaN.
        self.sampler.sample_among(logits.filter(|&(_, logit)| logit >= least || logit.is_nan()))
    }
}

/// The log-probabilities of a token and of its likeliest rivals, by the model's own logits.
pub struct Logprobs {
    pub own: (u32, f32),
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub fn new(logits: &[f32], token: u32, rivals: usize) -> Self {
        let greatest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum();
        let of = |token: u32| (token, logits[token as usize] - greatest - total.ln() as f32);
        let mut top: Vec<u32> = Vec::new();
        for (token, &logit) in (0..).zip(logits) {
            let place =
                top.iter().rposition(|&better| logits[better as usize] >= logit).map_or(0, |at| at + 1);
            top.insert(place, token);
            top.truncate(rivals);
        }
        Self { own: of(token), top: top.into_iter().map(of).collect() }
    }
}
