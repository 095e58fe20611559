//! The launches of the decode kernels, for one to four vectors: which matrices they take, and what a block keeps in
//! shared memory.
//!
//! A vector's result must have the same bits alone as with up to three others. So which matrices share a launch
//! may not follow from how many of those there are.

use super::warps::Residency;
use super::{Matmul, has_integer_blocks, matrices};
use crate::backend::cuda::launch::{Card, Plan, Route, is_aligned, params};
use crate::sched::{Operand, Product, Router};

pub(super) const MOST_VECTORS: usize = params::MATVEC_VECTORS as usize;
/// By the number of vectors. Each family has one kernel, of its own name.
const INT8_FAMILIES: [&str; MOST_VECTORS] =
    ["matvec_int8_1", "matvec_int8_2", "matvec_int8_3", "matvec_int8_4"];

impl Card {
    /// The shared memory that one block can have, once its kernel has opted in.
    pub(super) fn shared_bytes(self) -> usize {
        let kib = match self.capability {
            ..80 => 64,
            80 | 87 => 163,
            90..=110 => 227,
            _ => 99,
        };
        kib << 10
    }
}

pub(super) fn is_packed_blocks(w: &Operand) -> bool {
    w.packed && has_integer_blocks(w.dtype)
}

/// Whether it is a matrix of floats or FP8 that can be read in whole and aligned loads.
pub(super) fn has_whole_pieces(w: &Operand) -> bool {
    let is_whole = match w.dtype.is_fp8() {
        true => w.packed && w.shape[0].is_multiple_of(16),
        false => w.dtype.is_float() && w.shape[0].is_multiple_of(8),
    };
    is_whole && is_aligned(w, 16)
}

impl Plan<'_> {
    /// Only `matvec_float_N` can go on to a route.
    pub(in crate::backend::cuda::launch) fn router(&mut self, router: &Router) -> Option<()> {
        let Router { products, normed, routing, indices, shares } = router;
        let route = Route { routing: *routing, logits: &products.parts[0].out, indices, shares };
        let params = params::Router {
            route: self.route_params(route),
            normed: self.optional_rows(*normed),
            counters: self.counters(1)?,
        };
        let mut matmul = Matmul::new(self, products);
        matmul.params.router = params;
        products.parts.iter().flat_map(matrices).all(|w| matmul.takes_floats(w)).then_some(())?;
        matmul.decode(products.parts.iter().collect())?.is_empty().then_some(())
    }
}

impl<'a> Matmul<'a, '_> {
    /// Launches the parts that a decode kernel can take, and returns the others.
    pub(super) fn decode(&mut self, mut parts: Vec<&'a Product>) -> Option<Vec<&'a Product>> {
        if self.columns > MOST_VECTORS || self.batch > 1 || !self.fits(0, MOST_VECTORS) {
            return Some(parts);
        }
        let (quantised, others): (Vec<_>, Vec<_>) = parts.iter().copied().partition(|part| {
            matrices(part).all(|w| is_packed_blocks(w) || (w.dtype.is_float() && self.takes_floats(w)))
        });
        if quantised.iter().any(|part| matrices(part).any(is_packed_blocks))
            && let Some(vectors) = self.int8_vectors_per_block()
        {
            self.select(quantised)?;
            let family = INT8_FAMILIES[vectors - 1];
            let threads = if vectors == 1 { params::MATVEC_THREADS } else { params::VECTORS_THREADS };
            self.launch_decode((family, family), threads, vectors, self.int8_bytes(vectors))?;
            parts = others;
        }

        let (floats, others): (Vec<_>, Vec<_>) =
            parts.iter().copied().partition(|part| matrices(part).all(|w| self.takes_floats(w)));
        if !floats.is_empty() {
            self.select(floats)?;
            let vectors = self.columns;
            let bytes = self.strips() * vectors * params::FLOAT_STRIP_BYTES as usize;
            let kept_bytes = if self.fits(bytes, vectors) { bytes } else { 0 };
            let kernel = format!("matvec_float_{vectors}");
            self.launch_decode(("matvec_float", &kernel), params::VECTORS_THREADS, vectors, kept_bytes)?;
        }
        Some(others)
    }

    /// A matrix of floats or FP8 may meet the vectors where they are, so those must be aligned too.
    fn takes_floats(&self, w: &Operand) -> bool {
        let norm_weight = self.products.norm.iter().map(|(weight, _)| weight);
        has_whole_pieces(w)
            && [&self.products.x].into_iter().chain(norm_weight).all(|operand| is_aligned(operand, 16))
    }

    fn strips(&self) -> usize {
        self.len.div_ceil(params::STRIP_LEN as usize)
    }

    fn int8_bytes(&self, vectors: usize) -> usize {
        self.strips() * ((vectors * params::STRIP_BYTES as usize) | params::STRIP_PADDING as usize)
    }

    /// The kept vectors are followed by their sums of squares.
    fn shared_bytes(&self, kept_bytes: usize, vectors: usize) -> usize {
        kept_bytes + self.strips() * vectors * size_of::<f32>()
    }

    fn fits(&self, kept_bytes: usize, vectors: usize) -> bool {
        self.shared_bytes(kept_bytes, vectors) <= self.plan.card.shared_bytes()
    }

    /// Vectors that don't fit together go to different blocks: in 64 KiB, four of 17,408 values go two and two.
    /// Those blocks take the same rows at the same time, so that the cache can serve all but one.
    fn int8_vectors_per_block(&self) -> Option<usize> {
        let mut shares = (1..=self.columns).map(|blocks| self.columns.div_ceil(blocks));
        shares.find(|&vectors| self.fits(self.int8_bytes(vectors), vectors))
    }

    fn launch_decode(
        &mut self,
        kernel: (&'static str, &str),
        threads: u32,
        vectors: usize,
        kept_bytes: usize,
    ) -> Option<()> {
        self.params.kept_bytes = kept_bytes as u32;
        let shared_bytes = self.shared_bytes(kept_bytes, vectors) as u32;
        // A warp that has no rows still helps to fill shared memory, a strip at a time.
        let residency = Residency { threads, per_multiprocessor: 1, vectors, wanted_warps: self.strips() };
        self.matvec(kernel, residency)?.shared_bytes = shared_bytes;
        Some(())
    }
}
