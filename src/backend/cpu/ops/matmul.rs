//! Matrix products, with the additions or the gate that may follow them.

use std::ops::Range;

use super::multiplier::{Multiplier, Products, Weights};
use crate::backend::cpu::crew::{Crew, Need, piece, take};
use crate::backend::cpu::kernels::{Kernels, Span};
use crate::backend::cpu::view::{At, View};
use crate::graph::GluOp;
use crate::sched::Operand;

/// The rows of `x` that meet each matrix of `w`.
fn tokens(w: &Operand, x: &Operand) -> usize {
    x.rows() / (w.shape[2] * w.shape[3])
}

pub(super) fn need(w: &Operand, x: &Operand, kernels: &'static dyn Kernels) -> Need {
    let (multiplier, tokens) = (Multiplier::new(w, false, kernels), tokens(w, x));
    if multiplier.streams(tokens) {
        return Need::new(&[multiplier.rounded_words(tokens)], &[multiplier.stream_scratch(tokens)]);
    }
    let tiles = multiplier.batches(tokens).next().unwrap_or_default().len().div_ceil(kernels.tile_tokens());
    Need::new(&[tiles * multiplier.tile_words()], &[multiplier.panel_scratch(tokens)])
}

pub(super) struct Matmul<'a> {
    pub w: &'a View,
    /// If there is one, `w` is the gate.
    pub up: Option<(GluOp, &'a View)>,
    pub x: &'a View,
    pub addends: &'a [View],
    pub out: &'a View,
}

impl Matmul<'_> {
    pub fn run(&self, crew: &mut Crew, shared: &mut [f32]) {
        let (kernels, tokens) = (crew.kernels, tokens(self.w, self.x));
        let multiplier = Multiplier::new(self.w, self.up.is_some(), kernels);
        for b in 0..self.w.shape[3] {
            for a in 0..self.w.shape[2] {
                let weights = (self.w.matrix(a, b), self.up.map(|(_, up)| up.matrix(a, b)));
                let product = Product { task: self, kernels, multiplier, weights, matrix: [a, b] };
                if multiplier.streams(tokens) {
                    product.stream(tokens, crew, shared);
                } else {
                    multiplier.batches(tokens).for_each(|batch| product.tile(batch, crew, shared));
                }
            }
        }
    }
}

/// One matrix of weights, and all the tokens that meet it.
struct Product<'a> {
    task: &'a Matmul<'a>,
    kernels: &'static dyn Kernels,
    multiplier: Multiplier,
    weights: Weights<'a>,
    matrix: [usize; 2],
}

impl Product<'_> {
    /// The place of a token in `x` and in the result.
    fn at(&self, token: usize) -> At {
        let (w, x, [a, b]) = (&self.task.w.shape, &self.task.x.shape, self.matrix);
        if x[2] * x[3] == 1 {
            return [token, 0, 0];
        }
        let (shared, along_a, along_b) = (token / x[1], x[2] / w[2], x[3] / w[3]);
        [token % x[1], a * along_a + shared % along_a, b * along_b + shared / along_a]
    }

    fn x(&self, token: usize) -> &[f32] {
        self.task.x.row(self.at(token))
    }

    /// Writes the results of a token of the batch that starts at `first`.
    ///
    /// # Safety
    /// No other thread may finish the same rows at the same time.
    unsafe fn finish(&self, first: usize, Products { token, rows, values, up }: Products) {
        let at = self.at(first + token);
        // SAFETY: the caller has these rows, which are the result's columns, to itself.
        let out = unsafe { self.task.out.row_mut(at, rows.clone()) };
        match self.task.up {
            Some((op, _)) => self.kernels.gated(op, values, up, out),
            None => out.copy_from_slice(values),
        }
        for addend in self.task.addends {
            self.kernels.add(&addend.row(addend.repeated(at))[rows.clone()], 1.0, out);
        }
    }

    fn stream(&self, tokens: usize, crew: &mut Crew, mut shared: &mut [f32]) {
        let (multiplier, spans) = (&self.multiplier, self.multiplier.spans());
        let rounded = take::<Span>(&mut shared, tokens * spans);
        for (token, rounded) in rounded.chunks_exact_mut(spans).enumerate() {
            multiplier.round(self.x(token), rounded);
        }
        let items = multiplier.stream_items(1, crew.threads());
        crew.each(items.count(), |item, scratch| {
            let x = |token| (self.x(token), &rounded[token * spans..][..spans]);
            // SAFETY: only this item has these rows.
            let finish = |products: Products| unsafe { self.finish(0, products) };
            multiplier.stream(self.weights, items.rows(item), tokens, x, scratch, finish);
        });
    }

    fn tile(&self, tokens: Range<usize>, crew: &mut Crew, shared: &mut [f32]) {
        let (multiplier, lanes) = (&self.multiplier, self.kernels.tile_tokens());
        let packed = &mut shared[..tokens.len().div_ceil(lanes) * multiplier.tile_words()];
        crew.fill(packed, multiplier.tile_words(), |tile, packed, scratch| {
            multiplier.pack(
                piece(tile, lanes, tokens.len()),
                |token| self.x(tokens.start + token),
                packed,
                scratch,
            );
        });
        let items = multiplier.panel_items(1, crew.threads());
        crew.each(items.count(), |item, scratch| {
            // SAFETY: only this item has these rows.
            let finish = |products: Products| unsafe { self.finish(tokens.start, products) };
            multiplier.panel(self.weights, items.rows(item), tokens.len(), packed, scratch, finish);
        });
    }
}
