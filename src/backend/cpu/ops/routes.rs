//! Choosing each token's experts, and their shares.

use super::top_k::{Pair, select};
use crate::backend::cpu::crew::{Crew, Need, take};
use crate::backend::cpu::view::View;
use crate::graph::Routing;

/// Choosing costs about as much as this many additions for each logit.
const COST: usize = 16;

/// Room for the candidates, and for the chosen.
pub(super) fn need(count: usize) -> Need {
    Need::new(&[], &[4 * count, 2 * count])
}

/// Writes the indices, and the shares too if there is a place for them.
pub(super) fn choose(logits: &View, indices: &View, shares: Option<(Routing, &View)>, crew: &mut Crew) {
    crew.rows(indices, COST * logits.shape[0], |at, indices: &mut [i32], mut scratch| {
        let (row, count) = (logits.row(at), indices.len());
        let [pile, best] = [2 * count, count].map(|len| take::<Pair>(&mut scratch, len));
        // An index travels as its bits, which sort as it does and lose nothing.
        select(row.iter().zip(0..).map(|(&logit, index)| [logit, f32::from_bits(index)]), pile, best);
        indices.iter_mut().zip(best).for_each(|(index, [_, bits])| *index = bits.to_bits().cast_signed());
        if let Some((routing, shares)) = shares {
            // SAFETY: each row is visited once.
            share_out(routing, row, indices, unsafe { shares.row_mut(at, 0..count) });
        }
    });
}

pub(super) fn shares(routing: Routing, logits: &View, indices: &View, out: &View, crew: &mut Crew) {
    crew.rows(out, COST * logits.shape[0], |at, out, _| {
        share_out(routing, logits.row(at), bytemuck::cast_slice(indices.bytes(at)), out);
    });
}

fn share_out(routing: Routing, logits: &[f32], indices: &[i32], shares: &mut [f32]) {
    let logit = |index: i32| logits.get(index as usize).copied().unwrap_or(f32::NAN);
    let greatest = logit(indices[0]);
    shares.iter_mut().zip(indices).for_each(|(share, &index)| *share = (logit(index) - greatest).exp());
    let sum: f32 = match routing {
        Routing::AmongChosen => shares.iter().sum(),
        Routing::AmongAll => logits.iter().map(|logit| (logit - greatest).exp()).sum(),
    };
    shares.iter_mut().for_each(|share| *share /= sum);
}
