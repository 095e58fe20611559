//! Ops on each value, and reductions along rows.

use bytemuck::Pod;

use super::{GRID_LIMIT, Plan, WARP, extent, params};
use crate::graph::NormKind;
use crate::sched::Operand;
use crate::{BinaryOp, GluOp, UnaryOp};

const THREADS: usize = 256;

pub(super) fn binary(op: BinaryOp) -> u32 {
    match op {
        BinaryOp::Add => params::FUNCTION_ADD,
        BinaryOp::Sub => params::FUNCTION_SUB,
        BinaryOp::Mul => params::FUNCTION_MUL,
        BinaryOp::Div => params::FUNCTION_DIV,
    }
}

pub(super) fn unary(op: UnaryOp) -> u32 {
    match op {
        UnaryOp::Silu => params::FUNCTION_SILU,
        UnaryOp::Gelu => params::FUNCTION_GELU,
        UnaryOp::Relu => params::FUNCTION_RELU,
        UnaryOp::Sigmoid => params::FUNCTION_SIGMOID,
        UnaryOp::Tanh => params::FUNCTION_TANH,
        UnaryOp::Softplus => params::FUNCTION_SOFTPLUS,
        UnaryOp::Exp => params::FUNCTION_EXP,
        UnaryOp::Log => params::FUNCTION_LOG,
        UnaryOp::Sqrt => params::FUNCTION_SQRT,
        UnaryOp::GeluErf => params::FUNCTION_GELU_ERF,
    }
}

/// The `kind` that the kernels' `glu` takes.
pub(super) fn glu(op: GluOp) -> u32 {
    match op {
        GluOp::SwiGlu => params::FUNCTION_SILU,
        GluOp::GeGlu => params::FUNCTION_GELU,
        GluOp::GeGluErf => params::FUNCTION_GELU_ERF,
        GluOp::ClampedSwiGlu => params::FUNCTION_CLAMPED_SWIGLU,
    }
}

impl Plan<'_> {
    /// Launches a kernel that walks an extent with `my_row` and `EACH_VALUE`.
    pub(super) fn each_value(
        &mut self,
        kernel: (&'static str, &str),
        extent: params::Extent,
        params: &impl Pod,
    ) -> Option<()> {
        let (len, rows) = (extent.len as usize, extent.rows as usize);
        let width = len.next_power_of_two().min(THREADS);
        let height = (THREADS / width).min(rows);
        // Once the card is full, a thread takes several values, which share the cost of finding their row.
        let each = (len * rows / (2048 * self.card.multiprocessors)).clamp(1, 8);
        let grid = [rows.div_ceil(height), len.div_ceil(width * each).min(GRID_LIMIT), 1];
        self.launch(kernel, grid, [width, height], params).map(drop)
    }

    pub(super) fn elementwise(
        &mut self,
        function: u32,
        [scale, bias]: [f32; 2],
        sources: &[Operand],
        out: &Operand,
    ) -> Option<()> {
        let params = params::ElementwiseParams {
            extent: extent(out),
            a: self.rows(&sources[0]),
            b: sources.get(1).map(|b| self.tensor(b)).unwrap_or_default(),
            out: self.rows(out),
            function,
            scale,
            bias,
            unused: 0,
        };
        self.each_value(("elementwise", "elementwise"), params.extent, &params)
    }

    pub(super) fn sum(&mut self, terms: &[Operand], out: &Operand) -> Option<()> {
        if terms.len() > params::MAX_TERMS as usize {
            return None;
        }
        let mut params = params::SumParams { extent: extent(out), out: self.rows(out), ..Default::default() };
        for (slot, term) in params.terms.iter_mut().zip(terms) {
            *slot = self.rows(term);
        }
        self.each_value(("elementwise", "sum_terms"), params.extent, &params)
    }

    pub(super) fn reduce(
        &mut self,
        kernel: &str,
        x: &Operand,
        out: &Operand,
        rest: params::ReduceParams,
    ) -> Option<()> {
        let params = params::ReduceParams { extent: extent(x), x: self.rows(x), out: self.rows(out), ..rest };
        // The count follows the row's length alone, so that a row's sum doesn't depend on the batch.
        let threads = x.shape[0].div_ceil(4).next_multiple_of(WARP).min(1024);
        self.launch(("reduce", kernel), [x.rows(), 1, 1], [threads, 1], &params).map(drop)
    }

    /// A result of integers gets only the indices.
    pub(super) fn top_params(&self, count: usize, x: &Operand, out: &Operand) -> params::TopParams {
        params::TopParams {
            extent: extent(x),
            x: self.rows(x),
            out: self.rows(out),
            count: count as u32,
            indices_only: out.dtype.is_integer().into(),
            ..Default::default()
        }
    }

    pub(super) fn top_k(
        &mut self,
        count: usize,
        first: usize,
        of_pairs: bool,
        x: &Operand,
        out: &Operand,
    ) -> Option<()> {
        let mut params = self.top_params(count, x, out);
        (params.first, params.of_pairs) = (first as u32, of_pairs.into());
        params.extent.len >>= params.of_pairs;
        // A warp reads one thread's values again in each round, which takes one load if there are 32 of them.
        let threads = (params.extent.len as usize).div_ceil(WARP).next_multiple_of(WARP).min(1024);
        self.launch(("reduce", "top_k"), [x.rows(), 1, 1], [threads, 1], &params).map(drop)
    }

    pub(super) fn norm(
        &mut self,
        kind: NormKind,
        eps: f32,
        sources: &[Operand],
        out: &Operand,
    ) -> Option<()> {
        let (weight, bias) = (self.optional(sources.get(1)), self.optional(sources.get(2)));
        let (centred, by_length) = ((kind == NormKind::Layer).into(), (kind == NormKind::L2).into());
        // A smooth L2 norm is an RMS norm, scaled.
        let len = if kind == NormKind::SmoothL2 { out.shape[0] as f32 } else { 1.0 };
        let (scale, eps) = (len.sqrt().recip(), eps / len);
        self.reduce(
            "normalize",
            &sources[0],
            out,
            params::ReduceParams { weight, bias, scale, eps, centred, by_length, ..Default::default() },
        )
    }

    pub(super) fn soft_max(&mut self, scale: f32, sources: &[Operand], out: &Operand) -> Option<()> {
        let mask = sources.get(1).map(|mask| self.tensor(mask)).unwrap_or_default();
        self.reduce("soft_max", &sources[0], out, params::ReduceParams { mask, scale, ..Default::default() })
    }
}
