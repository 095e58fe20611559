//! The patterns that give a GPU several matmuls, and the norm before them, in one launch.

use super::{Flow, Proposal};
use crate::graph::NormKind;
use crate::sched::{Fused, Kernel, Products};

/// Matmuls of one input, such as Q, K and V.
pub(super) fn sibling_products(flow: &Flow, index: usize) -> Option<Proposal> {
    let later = Products::of(flow.task(index)?)?;
    flow.earlier_users(&later.x, index).find_map(|(at, task)| {
        let mut merged = Products::of(task)?;
        // Pieces of one result were cut apart on purpose, to overlap them with transfers.
        let is_piece = merged.parts[0].out.buffer == later.parts[0].out.buffer;
        if is_piece || (merged.x, merged.norm, merged.glu) != (later.x, later.norm, later.glu) {
            return None;
        }
        merged.parts.extend_from_slice(&later.parts);
        Some(Proposal::new(vec![at, index], merged.task()?))
    })
}

/// `rms_norm(x) * weight` as the input of matmuls.
pub(super) fn normed_products(flow: &Flow, index: usize) -> Option<Proposal> {
    let (at, products) = norm_before(flow, Products::of(flow.task(index)?)?, index)?;
    Some(Proposal::new(vec![at, index], products.task()?))
}

/// The step that norms the input of the `products` at `index`, and those products with that norm as their own.
pub(super) fn norm_before(flow: &Flow, products: Products, index: usize) -> Option<(usize, Products)> {
    let (at, norm) = flow.producer(&products.x, index).filter(|_| products.norm.is_none())?;
    let (Kernel::Fused(Fused::NormAffine { kind: NormKind::Rms, eps }), &[x, weight]) =
        (norm.kernel, &norm.sources[..])
    else {
        return None;
    };
    Some((at, Products { x, norm: Some((weight, eps)), ..products }))
}
