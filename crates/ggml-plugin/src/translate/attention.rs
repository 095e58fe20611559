//! Attention, whole or as its softmax. llama.cpp puts causality and windows in the mask.

use piebald::{AttentionOptions, NodeId, Result};

use super::flow::Read;
use super::ops::check_known;
use super::window::Window;
use super::{Translator, unsupported};
use crate::snapshot::Step;

impl Translator<'_> {
    pub(super) fn soft_max(&mut self, step: &Step) -> Result<NodeId> {
        check_known(step, 3, 2)?;
        if let Some(shares) = self.shares_among_chosen()? {
            return Ok(shares);
        }
        let ([x], [len, rows, heads, batch]) = (self.required()?, step.result.shape);
        let (scale, mask) = (step.float_param(0), self.mask(1, rows, heads, step.float_param(1))?);
        let Some(sinks) = self.optional(2)? else { return self.graph.soft_max(x, mask, scale) };
        // A sink is one more score, whose share is then left out.
        let scaled = self.graph.scale(x, scale, 0.0)?;
        let scores = mask.map_or(Ok(scaled), |mask| self.graph.add(scaled, mask))?;
        let sinks = self.graph.view(sinks, [1, rows, heads, batch], [0, 0, 1, 0], 0)?;
        let scores = self.graph.concat(&[scores, sinks], 0)?;
        let shares = self.graph.soft_max(scores, None, 1.0)?;
        let kept = self.graph.narrow(shares, 0, 0..len)?;
        self.graph.contiguous(kept)
    }

    pub(super) fn attention(&mut self, step: &Step) -> Result<NodeId> {
        // The last two parameters are a precision, and a bound on the keys that the mask shows to a query.
        check_known(step, 6, 5)?;
        let ([mut q, k, v], [_, heads, queries, _]) = (self.required()?, step.result.shape);
        let mut scale = step.float_param(0);
        if let Some((unscaled, factor)) = self.before_scaling(self.read(0)) {
            q = self.source_as(unscaled, Window::of(&self.operand(self.read(0))?)?)?;
            scale *= factor;
        }
        let mut options = AttentionOptions::default();
        options.scale = Some(scale);
        options.mask = self.mask(3, queries, heads, step.float_param(1))?;
        options.soft_cap = Some(step.float_param(2)).filter(|&cap| cap != 0.0);
        options.sinks = self.optional(4)?;
        // llama.cpp pads the list with -1, and masks those keys.
        options.rows = self.optional(5)?;
        self.graph.attention(q, k, v, options)
    }

    /// If a read is of a multiple of another whole tensor, as Gemma's queries are: that tensor and the factor.
    fn before_scaling(&self, read: Read) -> Option<(Read, f32)> {
        let at = self.flow.writer(read, "SCALE")?;
        let (step, unscaled) = (self.flow.steps[at], self.still(Read(at, 0))?);
        let is_multiple = step.float_param(0) > 0.0 && step.float_param(1) == 0.0;
        (is_multiple && self.flow.is_whole(unscaled)).then_some((unscaled, step.float_param(0)))
    }

    /// An optional mask, without the rows that pad it. With ALiBi's `bias`, each head has its own multiple of it.
    fn mask(&mut self, index: usize, rows: usize, heads: usize, bias: f32) -> Result<Option<NodeId>> {
        let Some(operand) = self.flow.operand(self.read(index)) else { return Ok(None) };
        let mut window = Window::of(operand)?;
        if window.shape[1] < rows || (bias > 0.0 && ![1, heads].contains(&window.shape[2])) {
            return Err(unsupported("its mask doesn't cover its scores"));
        }
        window.shape[1] = rows;
        if bias <= 0.0 {
            return self.source_as(self.read(index), window).map(Some);
        }
        window.shape[2] = heads;
        let mask = self.source_as(self.read(index), window)?;
        let slopes = self.constant("ALiBi slopes", &alibi_slopes(heads, bias))?;
        let slopes = self.graph.reshape(slopes, [1, 1, heads])?;
        self.graph.mul(mask, slopes).map(Some)
    }
}

/// They fall evenly to `2^-bias` over the greatest power of two of heads, and further heads go in between. For six
/// heads and a bias of 8, the exponents are -2, -4, -6, -8, -1 and -3.
fn alibi_slopes(heads: usize, bias: f32) -> Vec<f32> {
    let regular = 1 << heads.ilog2();
    let steps = |head: usize| if head < regular { head as f32 + 1.0 } else { (head - regular) as f32 + 0.5 };
    (0..heads).map(|head| (-bias * steps(head) / regular as f32).exp2()).collect()
}
