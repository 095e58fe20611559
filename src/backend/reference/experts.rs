//! The ops of a mixture of experts.

use super::ops::{dot, row_named, top_k};
use super::view::View;
use crate::Result;
use crate::graph::{MulMatId, Routing};

pub(super) fn top_k_indices(x: &View, count: usize, out: &View) -> Result<()> {
    x.rows().try_for_each(|at| {
        let pairs = top_k(&x.row(at)?, count, 0, false);
        let indices: Vec<i32> = pairs.chunks(2).map(|pair| pair[1] as i32).collect();
        out.set_bytes(at, bytemuck::cast_slice(&indices))
    })
}

pub(super) fn shares(routing: Routing, logits: &View, indices: &View, out: &View) -> Result<()> {
    logits.rows().try_for_each(|at| {
        let all = logits.row(at)?;
        let chosen: Vec<f64> = indices.integers(at)?.into_iter().map(|index| all[index as usize]).collect();
        let among = match routing {
            Routing::AmongChosen => &chosen,
            Routing::AmongAll => &all,
        };
        let power = |logit: &f64| (logit - chosen[0]).exp();
        let sum: f64 = among.iter().map(power).sum();
        out.set_row(at, chosen.iter().map(|logit| power(logit) / sum))
    })
}

pub(super) fn mul_mat_id(op: MulMatId, sources: &[View], out: &View) -> Result<()> {
    let (w, x, indices, bias) =
        (&sources[0], &sources[1], &sources[2], sources.last().filter(|_| op.has_bias));
    let rows = w.shape[1];
    for [token, ..] in indices.rows() {
        let mut mix = vec![0.0; rows];
        for (slot, index) in indices.integers([token, 0, 0])?.into_iter().enumerate() {
            let mut product = vec![0.0; rows];
            if let Some(held) = row_named(index, op.first, w.shape[2]) {
                let vector = x.row(x.repeated([slot, token, 0]))?;
                if let Some(bias) = bias {
                    product = bias.row([op.first + held, 0, 0])?;
                }
                for (row, value) in product.iter_mut().enumerate() {
                    *value += dot(&w.row([row, held, 0])?, &vector);
                }
                if op.mixes {
                    let share = sources[3].row([token, 0, 0])?[slot];
                    mix.iter_mut().zip(&product).for_each(|(sum, value)| *sum += share * value);
                }
            }
            if !op.mixes {
                out.set_row([slot, token, 0], product)?;
            }
        }
        if op.mixes {
            out.set_row([token, 0, 0], mix)?;
        }
    }
    Ok(())
}
