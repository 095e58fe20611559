//! The patterns that every fusing backend has. Each rule looks back from one step.

use super::{Flow, Proposal};
use crate::BinaryOp;
use crate::graph::Op;
use crate::sched::{Fused, Kernel, Operand, Product, Products, Task};

const ADD: Kernel = Kernel::Op(Op::Binary(BinaryOp::Add));
const MUL: Kernel = Kernel::Op(Op::Binary(BinaryOp::Mul));
const MUL_MAT: Kernel = Kernel::Op(Op::MulMat);

fn is_one_row_of(operand: &Operand, result: &Operand) -> bool {
    operand.shape == [result.shape[0], 1, 1, 1]
}

/// `producer`, given one more source, doing the work of the step at `index` too.
fn extended(
    flow: &Flow,
    (at, producer): (usize, &Task),
    index: usize,
    fused: Fused,
    extra: Operand,
) -> Option<Proposal> {
    let sources = producer.sources.iter().copied().chain([extra]).collect();
    let task = Task::new(Kernel::Fused(fused), sources, flow.task(index)?.outputs.clone());
    Some(Proposal::new(vec![at, index], task))
}

/// `norm(x) * weight`, and then `+ bias`.
pub(super) fn norm_affine(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index)?;
    let &[normed, row] = &task.sources[..] else { return None };
    let producer = flow.producer(&normed, index).filter(|_| is_one_row_of(&row, &normed))?;
    let fused = match (producer.1.kernel, producer.1.sources.len(), task.kernel) {
        (Kernel::Op(Op::Norm { kind, eps }), _, MUL) => Fused::NormAffine { kind, eps },
        (Kernel::Fused(fused @ Fused::NormAffine { .. }), 2, ADD) => fused,
        _ => return None,
    };
    extended(flow, producer, index, fused, row)
}

/// `mul_mat(w, x)` plus a bias, a residual, or both.
pub(super) fn mul_mat_add(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index).filter(|task| task.kernel == ADD)?;
    let (a, b, sum) = (task.sources[0], task.sources[1], task.outputs[0]);
    let candidates = [(a, b), (b, a)].into_iter().filter_map(|(product, addend)| {
        let producer = flow.producer(&product, index)?;
        let has_room = producer.1.kernel == MUL_MAT
            || (producer.1.kernel == Kernel::Fused(Fused::MulMatAdd) && producer.1.sources.len() == 3);
        let fits = product.shape == sum.shape && (addend.shape == sum.shape || is_one_row_of(&addend, &sum));
        (has_room && fits).then_some((producer, addend))
    });
    // Of two products, the older one is usually a residual that others read too.
    let (producer, addend) = candidates.max_by_key(|((at, _), _)| *at)?;
    extended(flow, producer, index, Fused::MulMatAdd, addend)
}

/// `glu(mul_mat(gate, x), mul_mat(up, x))`. Only a GPU has it for matrices of two types.
pub(super) fn mul_mat_glu(flow: &Flow, index: usize) -> Option<Proposal> {
    let task = flow.task(index)?;
    let Kernel::Op(Op::Glu(glu)) = task.kernel else { return None };
    let product = |operand| flow.producer(operand, index).filter(|(_, task)| task.kernel == MUL_MAT);
    let ((gate_at, gate), (up_at, up)) = (product(&task.sources[0])?, product(&task.sources[1])?);
    let (gate_w, up_w, x) = (gate.sources[0], up.sources[0], gate.sources[1]);
    if gate_at == up_at || up.sources[1] != x || gate_w.shape != up_w.shape {
        return None;
    }
    let task = if gate_w.dtype == up_w.dtype {
        let kernel = Kernel::Fused(Fused::MulMatGlu(glu));
        Task::new(kernel, vec![gate_w, up_w, x], task.outputs.clone())
    } else {
        let part = Product { w: gate_w, up: Some(up_w), addends: Vec::new(), out: task.outputs[0] };
        Products { x, norm: None, glu: Some(glu), parts: vec![part] }.task()?
    };
    Some(Proposal::new(vec![gate_at, up_at, index], task))
}
