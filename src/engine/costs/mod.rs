//! Measures what converting each matrix costs: the KL divergence that it causes when it alone is rounded.
//!
//! The model stays loaded. A stand-in takes a matrix's place, and only the layers from there on run again. Matrices
//! that read one input, such as Q, K and V, are rounded together, and share the divergence by how far each alone
//! moves its layer's result.

mod divergence;
mod rounding;

use super::Session;
use crate::io::Importance;
use crate::model::excerpt::{End, ExcerptGraph, Siblings};
use crate::model::{Cache, Config, Model, Weight};
use crate::{BufferType, DType, Error, Result, Slice, Split, Tensor, TensorSet};
use divergence::{Distribution, relative_change};
use rounding::Rounding;

/// A stand-in holds its rounded values in this type, which suits any cut and leaves the inputs as they are.
const STAND_IN: DType = DType::BF16;
/// The first of this many parts of a sample isn't scored, as one token there can swamp all the others.
const UNSCORED_PART: usize = 8;
/// Taking away the noise leaves at least this much of a divergence.
const LEAST_LEFT: f64 = 0.1;

/// The most that stand-ins take at once.
pub(super) fn stand_in_bytes(model: &Model, cache: Cache) -> Result<usize> {
    let values = |name: &String| model.weight(name).map_or(0, |weight| weight.shape().iter().product());
    let all = model.excerpt(cache, 1, 0, End::Logits(1))?.siblings;
    let most = all.iter().map(|siblings| siblings.names.iter().map(values).sum::<usize>()).max();
    Ok(most.unwrap_or(0) * STAND_IN.block_bytes())
}

impl Session {
    /// Adds each matrix's [`costs`](Importance::costs) to `importance`, which the quantisers go by meanwhile.
    ///
    /// The session must have the model's own types, and be planned for [`Output::Costs`](crate::model::Output::Costs).
    /// The samples are equally long, and each is one pass. `progress` is called with the work done so far, and its total.
    pub fn measure_costs(
        &mut self,
        samples: &[&[u32]],
        importance: &mut Importance,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let len = samples.first().map_or(0, |sample| sample.len());
        if len == 0 || samples.iter().any(|sample| sample.len() != len) {
            return Err(Error::Invalid("costs need one or more samples of text, all equally long".into()));
        }
        samples.iter().try_for_each(|sample| self.model().config().check_tokens(sample))?;
        let model = self.model().clone();
        let all = model.excerpt(self.options().cache, 1, 0, End::Logits(1))?.siblings;
        let mut trials = Trials::new(self, samples)?;

        let work =
            |siblings: &Siblings| (model.config().layers - siblings.layer + siblings.names.len()) as u64;
        let (mut done, total) = (0, all.iter().map(work).sum());
        for of_layer in all.chunk_by(|a, b| a.layer == b.layer) {
            let noise = trials.noise(&of_layer[0])?;
            for siblings in of_layer {
                progress(done, total);
                trials.measure(siblings, noise, importance)?;
                done += work(siblings);
            }
        }
        progress(total, total);
        Ok(())
    }
}

/// The samples, and what the model makes of them as it is.
struct Trials<'a> {
    session: &'a mut Session,
    model: Model,
    samples: &'a [&'a [u32]],
    /// How many of each sample's last tokens are scored.
    scored: usize,
    /// By layer: its result for each token of each sample.
    results: Vec<Vec<f32>>,
    /// By scored token.
    expected: Vec<Distribution>,
}

impl<'a> Trials<'a> {
    fn new(session: &'a mut Session, samples: &'a [&'a [u32]]) -> Result<Self> {
        let (model, len) = (session.model().clone(), samples[0].len());
        let &Config { layers, vocabulary, .. } = model.config();
        let scored = len - len / UNSCORED_PART;
        let mut trials = Self { session, model, samples, scored, results: Vec::new(), expected: Vec::new() };
        for layer in 0..layers {
            let result = trials.layer_result(layer, &[])?;
            trials.results.push(result);
        }
        let mut expected = Vec::new();
        trials.run(layers - 1, End::Logits(scored), &[], |logits| {
            expected.extend(logits.chunks(vocabulary).map(Distribution::new));
        })?;
        Ok(Self { expected, ..trials })
    }

    fn measure(&mut self, siblings: &Siblings, noise: f64, importance: &mut Importance) -> Result<()> {
        let (mut roundings, mut stand_ins) = (Vec::new(), Vec::new());
        for name in &siblings.names {
            let Some(rounding) = Rounding::new(self.weight(name)?, importance)? else { continue };
            stand_ins.push(self.stand_in(name, rounding.dtype, &rounding.bytes)?);
            roundings.push((name, rounding.relative_errors));
        }
        if stand_ins.is_empty() {
            return Ok(());
        }
        let mut shares = vec![1.0; stand_ins.len()];
        for (share, stand_in) in shares.iter_mut().zip(stand_ins.chunks(1)).filter(|_| stand_ins.len() > 1) {
            let result = self.layer_result(siblings.layer, stand_in)?;
            let change = relative_change(&self.results[siblings.layer], &result, self.model.config().width);
            *share = change.max(f64::MIN_POSITIVE);
        }
        let divergence = self.divergence(siblings.layer, &stand_ins)?;
        let divergence = (divergence - noise).max(LEAST_LEFT * divergence);
        for ((name, errors), share) in roundings.into_iter().zip(&shares) {
            let own = divergence * share / shares.iter().sum::<f64>();
            let costs = errors.into_iter().map(|(dtype, error)| (dtype, (own * error) as f32));
            importance.set_costs(name, costs.collect())?;
        }
        Ok(())
    }

    /// The divergence of a stand-in that isn't rounded. Quantised matrices round their inputs, and the least change
    /// makes all the later ones round differently.
    fn noise(&mut self, siblings: &Siblings) -> Result<f64> {
        let name = &siblings.names[0];
        let weight = self.weight(name)?;
        if !weight.dtype()?.is_quantized() {
            return Ok(0.0);
        }
        let stand_in = self.stand_in(name, weight.dtype()?, &weight.data()?)?;
        self.divergence(siblings.layer, &[stand_in])
    }

    fn weight(&self, name: &str) -> Result<&Weight> {
        self.model.weight(name).ok_or_else(|| Error::Invalid(format!("the model has no weight {name:?}")))
    }

    /// A tensor that lies where the matrix `name` does, with other contents.
    fn stand_in(&self, name: &str, dtype: DType, bytes: &[u8]) -> Result<Tensor> {
        let mut spec = self.session.tensors().get(name)?.spec().clone();
        spec.dtype = STAND_IN;
        spec.buffer = spec.buffer.map(|buffer| match buffer {
            BufferType::Mapped => BufferType::Host,
            BufferType::Split(split) => {
                let slices =
                    split.slices().iter().map(|own| Slice::new(own.device, own.range.clone(), STAND_IN));
                let alike = Split::new(split.axis(), slices).in_sections(split.sections());
                BufferType::Split(if split.is_tensor_parallel() { alike.tensor_parallel() } else { alike })
            }
            whole => whole,
        });
        let tensor = self.session.engine.weights.0.context.allocate(&[spec])?.get(name)?.clone();
        tensor.write(dtype, bytes).map(|()| tensor)
    }

    fn layer_result(&mut self, layer: usize, stand_ins: &[Tensor]) -> Result<Vec<f32>> {
        let mut result = Vec::new();
        self.run(layer, End::Layer, stand_ins, |rows| result.extend_from_slice(rows))?;
        Ok(result)
    }

    /// The mean over the scored tokens.
    fn divergence(&mut self, layer: usize, stand_ins: &[Tensor]) -> Result<f64> {
        let (expected, vocabulary) = (std::mem::take(&mut self.expected), self.model.config().vocabulary);
        let (mut tokens, mut sum) = (expected.iter(), 0.0);
        self.run(layer, End::Logits(self.scored), stand_ins, |logits| {
            let rows = logits.chunks(vocabulary).zip(&mut tokens);
            sum += rows.map(|(row, expected)| expected.divergence(row)).sum::<f64>();
        })?;
        self.expected = expected;
        if !sum.is_finite() {
            return Err(Error::Invalid("some of the logits are not finite numbers".into()));
        }
        Ok(sum.max(0.0) / self.expected.len() as f64)
    }

    /// Runs each sample from `layer` to `end`, and shows `take` what it gives.
    fn run(
        &mut self,
        layer: usize,
        end: End,
        stand_ins: &[Tensor],
        mut take: impl FnMut(&[f32]),
    ) -> Result<()> {
        let (len, options) = (self.samples[0].len(), self.session.options());
        let ExcerptGraph { graph, tokens, positions, start, output, .. } =
            self.model.excerpt(options.cache, len, layer, end)?;
        let mut tensors = TensorSet::default();
        for own in self.session.tensors() {
            let stand_in = stand_ins.iter().find(|other| other.spec().name == own.spec().name);
            tensors.insert(stand_in.unwrap_or(own).clone())?;
        }
        let mut executable =
            self.session.engine.weights.0.context.compile(&graph, &tensors, &options.compile)?;
        let values = len * self.model.config().width;
        for (at, sample) in self.samples.iter().enumerate() {
            self.session.clear()?;
            executable.set_input::<i32>(tokens, bytemuck::cast_slice(sample))?;
            executable.set_input(positions, &Vec::from_iter(0..len as i32))?;
            if let Some((first, input)) = start {
                executable.set_input(input, &self.results[first - 1][at * values..][..values])?;
            }
            executable.run()?;
            take(executable.output(output)?);
        }
        Ok(())
    }
}
