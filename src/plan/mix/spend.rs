//! Gives out bytes where they cut the error most.

use std::collections::BinaryHeap;

use super::Errors;
use crate::{DType, TensorSpec};

/// The size of `q8_0`. Spare bytes take no matrix past its first type that is this large.
pub(super) const FINE_BITS: f64 = 8.5;
/// Costs that were measured on one text hold only roughly for another. Making some matrices coarser to pay for others must
/// promise to leave at most this much of the error.
const CLEAR_GAIN: f64 = 0.8;

/// A piece in one type.
#[derive(Clone, Copy)]
struct Offer {
    dtype: DType,
    bytes: f64,
    cost: f64,
}

/// A matrix or a slice, with the types that it may have.
pub(in crate::plan) struct Piece {
    /// The position of the budget that it is paid from.
    pub purse: usize,
    pub values: f64,
    /// What multiplies its costs, where it has more or less than its share of what matters in the matrix.
    pub emphasis: f64,
    is_measured: bool,
    /// Each has more bytes and less cost than the one before.
    offers: Vec<Offer>,
}

impl Piece {
    /// Some `values` of a tensor, in rows of each of these lengths.
    pub fn new(
        errors: &Errors,
        (tensor, spec): (usize, &TensorSpec),
        row_lens: &[usize],
        values: f64,
        allowed: &[DType],
    ) -> Self {
        let offer = |wanted: DType| {
            let dtype = row_lens.iter().fold(wanted, |dtype, &len| dtype.fitting(len));
            let cost = values * errors.priority(tensor) * errors.of(tensor, dtype);
            Offer { dtype, bytes: values * dtype.bits_per_value() / 8.0, cost }
        };
        let kept = offer(spec.dtype);
        let is_fixed = spec.dtype.is_integer() || spec.buffer.is_some();
        let narrower = allowed.iter().copied().map(offer).filter(|it| !is_fixed && it.bytes < kept.bytes);
        let mut narrower: Vec<_> = narrower.collect();
        narrower.sort_by(|a, b| a.bytes.total_cmp(&b.bytes).then(a.cost.total_cmp(&b.cost)));

        // Rounding again eats the gain of a type that is close to the source's: from `q4_k`, `iq4_xs` adds more error for
        // each byte that it saves than `q3_k` does.
        let price = |offer: &Offer| (offer.cost - kept.cost) / (kept.bytes - offer.bytes);
        let mut offers: Vec<Offer> = Vec::new();
        for offer in narrower {
            if offers.last().is_none_or(|coarser| offer.cost < coarser.cost && price(&offer) < price(coarser))
            {
                offers.push(offer);
            }
        }
        offers.push(kept);
        Self { purse: 0, values, emphasis: 1.0, is_measured: errors.is_measured(tensor), offers }
    }

    /// The position of its finest offer of at most `bits`, or else of its smallest.
    fn within(&self, bits: f64) -> usize {
        self.offers.iter().rposition(|offer| offer.dtype.bits_per_value() <= bits).unwrap_or(0)
    }

    /// Of the offers that `spare` bytes more than at `from` can buy: the one that gains most for each, with that gain.
    fn best_step(&self, from: usize, spare: f64, most_bits: f64) -> Option<(f64, usize)> {
        let (own, last) = (self.offers[from], self.offers.len() - 1);
        let top =
            self.offers.iter().position(|offer| offer.dtype.bits_per_value() >= most_bits).unwrap_or(last);
        let steps =
            (from + 1..=top).map(|to| (self.offers[to], to)).filter(|it| it.0.bytes - own.bytes <= spare);
        let gains = steps
            .map(|(offer, to)| (self.emphasis * (own.cost - offer.cost) / (offer.bytes - own.bytes), to));
        gains.filter(|it| it.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
    }
}

/// A type for each piece. Those of one purse take at most its budget of bytes, unless even their smallest types are more.
pub(in crate::plan) fn spend(pieces: &[Piece], budgets: &[f64]) -> Vec<DType> {
    let floors: Vec<_> =
        budgets.iter().enumerate().map(|(purse, &bytes)| floor_bits(pieces, purse, bytes)).collect();
    let upgraded = |start: &dyn Fn(&Piece) -> usize| {
        upgrade(pieces, pieces.iter().map(start).collect(), budgets, &floors)
    };
    let cost = |chosen: &[usize]| -> f64 {
        pieces.iter().zip(chosen).map(|(piece, &at)| piece.emphasis * piece.offers[at].cost).sum()
    };
    let mut chosen = upgraded(&|piece| piece.within(floors[piece.purse]));
    if pieces.iter().any(|piece| piece.is_measured) {
        let free = upgraded(&|piece| if piece.is_measured { 0 } else { piece.within(floors[piece.purse]) });
        if cost(&free) <= CLEAR_GAIN * cost(&chosen) {
            chosen = free;
        }
    }
    pieces.iter().zip(chosen).map(|(piece, at)| piece.offers[at].dtype).collect()
}

/// The size of the finest type that all the pieces of a purse can have, or 0.
fn floor_bits(pieces: &[Piece], purse: usize, budget: f64) -> f64 {
    let own: Vec<_> = pieces.iter().filter(|piece| piece.purse == purse).collect();
    let mut sizes: Vec<_> =
        own.iter().flat_map(|piece| &piece.offers).map(|offer| offer.dtype.bits_per_value()).collect();
    sizes.sort_by(|a, b| b.total_cmp(a));
    sizes.dedup();
    let bytes = |bits: f64| own.iter().map(|piece| piece.offers[piece.within(bits)].bytes).sum::<f64>();
    sizes.into_iter().find(|&bits| bytes(bits) <= budget).unwrap_or(0.0)
}

/// Takes the step that gains most for each byte, again and again, while the budgets last.
fn upgrade(pieces: &[Piece], mut chosen: Vec<usize>, budgets: &[f64], floors: &[f64]) -> Vec<usize> {
    let mut spare = budgets.to_vec();
    pieces.iter().zip(&chosen).for_each(|(piece, &at)| spare[piece.purse] -= piece.offers[at].bytes);
    let step = |at: usize, from: usize, spare: &[f64]| {
        let piece = &pieces[at];
        let most_bits = if floors[piece.purse] < FINE_BITS { FINE_BITS } else { f64::INFINITY };
        // Positive floats are in the order of their bits. The last few differ between slices of one matrix, by rounding.
        let (gain, to) = piece.best_step(from, spare[piece.purse], most_bits)?;
        Some(((gain as f32).to_bits(), std::cmp::Reverse(at), to))
    };
    let mut steps: BinaryHeap<_> = (0..pieces.len()).filter_map(|at| step(at, chosen[at], &spare)).collect();
    while let Some((_, std::cmp::Reverse(at), to)) = steps.pop() {
        let piece = &pieces[at];
        let bytes = piece.offers[to].bytes - piece.offers[chosen[at]].bytes;
        if bytes <= spare[piece.purse] {
            spare[piece.purse] -= bytes;
            chosen[at] = to;
        }
        steps.extend(step(at, chosen[at], &spare));
    }
    chosen
}
