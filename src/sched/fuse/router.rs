//! The patterns that give a GPU a router's norm, matmul and route in one launch.

use super::products::norm_before;
use super::{Flow, Proposal};
use crate::sched::{Fused, Kernel, Products, Router};

/// The route at `index` with the matmuls that give its logits, and the step of those.
fn router_at(flow: &Flow, index: usize) -> Option<(usize, Router)> {
    let task = flow.task(index)?;
    let (Kernel::Fused(Fused::Route(routing)), &[logits], &[indices, shares]) =
        (task.kernel, &task.sources[..], &task.outputs[..])
    else {
        return None;
    };
    let (at, producer) = flow.producer(&logits, index)?;
    let mut products = Products::of(producer)?;
    let part = products.parts.iter().position(|part| part.out == logits)?;
    products.parts.swap(0, part);
    Some((at, Router { products, normed: None, routing, indices, shares }))
}

/// The norm's result is still written, since the experts read it.
pub(super) fn normed_router(flow: &Flow, index: usize) -> Option<Proposal> {
    let (at, router) = router_at(flow, index)?;
    let normed = router.products.x;
    let (norm_at, products) = norm_before(flow, router.products, at)?;
    let task = Router { products, normed: Some(normed), ..router }.task()?;
    (flow.task(norm_at)?.outputs == [normed]).then(|| Proposal::new(vec![norm_at, at, index], task))
}

pub(super) fn router(flow: &Flow, index: usize) -> Option<Proposal> {
    let (at, router) = router_at(flow, index)?;
    Some(Proposal::new(vec![at, index], router.task()?))
}
