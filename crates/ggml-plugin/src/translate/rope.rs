//! ggml's rotary embedding, with its many parameters.

use std::f32::consts::TAU;

use piebald::{NodeId, Result, Rope, RopeMode, RopeSections};

use super::ops::{check_known, check_param};
use super::{Translator, unsupported};
use crate::snapshot::Step;

impl Translator<'_> {
    pub(super) fn rope(&mut self, step: &Step) -> Result<NodeId> {
        check_known(step, 3, 16).and(check_param(step, 0, &[0])).and(check_param(step, 3, &[0, 1]))?;
        let counts = std::array::from_fn(|at| u16::try_from(step.params[11 + at]).unwrap_or(u16::MAX));
        let (mode, sections) = match step.params[2] {
            0 => (RopeMode::Normal, None),
            2 => (RopeMode::Neox, None),
            8 => (RopeMode::Neox, Some(RopeSections::Consecutive(counts))),
            40 => (RopeMode::Neox, Some(RopeSections::Interleaved(counts))),
            other => return Err(unsupported(format!("piebald has no rope of mode {other}"))),
        };
        let [x, mut positions] = self.required()?;
        let (len, [dims, start]) =
            (step.result.shape[0], [1, 15].map(|at| step.params[at].cast_unsigned() as usize));
        // llama.cpp asks about such a rope to see where its factors can live.
        if dims == 0 {
            return self.graph.contiguous(x);
        }
        if start + dims > len {
            return Err(unsupported("it rotates more than a head"));
        }
        if sections.is_some() {
            positions = self.graph.reshape(positions, [step.result.shape[2], 4])?;
        }
        let mut rope = Rope::new(mode, dims, step.float_param(5));
        (rope.freq_scale, rope.magnitude) = (step.float_param(6), step.float_param(8));
        rope.sections = sections;
        let factors = self.optional(2)?;
        let mut factors = factors.map(|all| self.graph.narrow(all, 0, 0..rope.dims / 2)).transpose()?;
        if step.float_param(7) != 0.0 {
            let yarn = self.constant("YaRN factors", &yarn_factors(step, &rope))?;
            factors = Some(factors.map_or(Ok(yarn), |own| self.graph.mul(own, yarn))?);
            rope.magnitude *= 1.0 - 0.1 * rope.freq_scale.ln();
            rope.freq_scale = 1.0;
        }
        if start == 0 {
            return self.graph.rope(x, positions, factors, rope);
        }
        let (before, rest) = (self.graph.narrow(x, 0, 0..start)?, self.graph.narrow(x, 0, start..len)?);
        let rest = self.graph.rope(rest, positions, factors, rope)?;
        self.graph.concat(&[before, rest], 0)
    }
}

/// YaRN scales slow pairs fully and fast ones not at all, which is a divisor for each frequency.
fn yarn_factors(step: &Step, rope: &Rope) -> Vec<f32> {
    let (trained_context, strength, dims) = (step.params[4] as f32, step.float_param(7), rope.dims as f32);
    // The pair that makes this many turns over the context that the model was trained on.
    let pair_with = |turns: f32| dims * (trained_context / (turns * TAU)).ln() / (2.0 * rope.base.ln());
    let (mut first, mut last) = (pair_with(step.float_param(9)), pair_with(step.float_param(10)));
    if step.params[3] == 0 {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(dims - 1.0));
    let factor = |pair: usize| {
        let progress = ((pair as f32 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
        let unscaled = (1.0 - progress) * strength;
        1.0 / (unscaled + rope.freq_scale * (1.0 - unscaled))
    };
    (0..rope.dims / 2).map(factor).collect()
}
