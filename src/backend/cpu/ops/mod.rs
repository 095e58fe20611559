//! Each task as kernel calls shared among threads.
//!
//! Which thread does which part never changes a result: no sum is split by the number of threads.

mod attention;
mod copy;
mod experts;
mod matmul;
mod multiplier;
mod recurrent;
mod rope;
mod routes;
mod rows;
mod top_k;

use super::crew::{Crew, Need};
use super::kernels::Kernels;
use super::view::View;
use crate::Result;
use crate::backend::Buffers;
use crate::graph::Op;
use crate::sched::{Experts, Fused, Kernel, Task};

/// A task with its operands bound. It is given the shared part of its workspace.
pub(super) type Call = Box<dyn Fn(&mut Crew, &mut [f32]) + Send>;

/// The fusions that only save launches are left to GPUs.
pub(super) fn supports(task: &Task) -> bool {
    match task.kernel {
        Kernel::Op(_)
        | Kernel::Fused(
            Fused::NormAffine { .. } | Fused::MulMatAdd | Fused::MulMatGlu(_) | Fused::Route(_),
        ) => true,
        _ => Experts::of(task).is_some_and(|task| experts::supports(&task)),
    }
}

pub(super) fn need(task: &Task, kernels: &'static dyn Kernels) -> Need {
    let (sources, out) = (&task.sources[..], &task.outputs[0]);
    match task.kernel {
        Kernel::Op(Op::MulMat) | Kernel::Fused(Fused::MulMatAdd) => {
            matmul::need(&sources[0], &sources[1], kernels)
        }
        Kernel::Fused(Fused::MulMatGlu(_)) => matmul::need(&sources[0], &sources[2], kernels),
        Kernel::Op(Op::MulMatId(_)) | Kernel::Fused(Fused::Experts(_)) => {
            Experts::of(task).map(|task| experts::need(&task, kernels)).unwrap_or_default()
        }
        Kernel::Op(Op::TopKIndices { .. }) | Kernel::Fused(Fused::Route(_)) => routes::need(out.shape[0]),
        Kernel::Op(Op::Attention(form)) => attention::need(form, sources, kernels),
        Kernel::Op(Op::Copy) => copy::need(&sources[0], out),
        Kernel::Op(Op::Rope(rope)) => rope::need(rope),
        Kernel::Op(Op::CausalConv { .. }) => recurrent::convolution_need(&sources[1]),
        Kernel::Op(Op::DeltaRule { .. }) => recurrent::delta_need(&sources[0]),
        Kernel::Op(Op::SoftMax { .. }) => Need::new(&[], &[out.shape[0]]),
        Kernel::Op(Op::TopK { count, .. }) => top_k::need(count),
        Kernel::Op(
            Op::GetRows { .. }
            | Op::SetRows { .. }
            | Op::Binary(_)
            | Op::Scale { .. }
            | Op::Clamp { .. }
            | Op::Unary(_)
            | Op::Glu(_)
            | Op::Norm { .. }
            | Op::Hadamard { .. }
            | Op::SumRows
            | Op::Argmax
            | Op::ExpertShares(_),
        )
        | Kernel::Fused(_)
        | Kernel::Exchange(_)
        | Kernel::RoundPart
        | Kernel::SumRounded => Need::default(),
    }
}

pub(super) fn bind(task: &Task, buffers: &Buffers) -> Result<Call> {
    if let Some(task) = Experts::of(task) {
        let mixture = experts::Mixture::bind(task, buffers)?;
        return Ok(Box::new(move |crew, shared| mixture.run(crew, shared)));
    }
    // An op's state comes last among the sources, as it does in the graph.
    let sources: Vec<_> = task
        .sources
        .iter()
        .chain(&task.outputs[1..])
        .map(|source| View::new(source, buffers))
        .collect::<Result<_>>()?;
    let out = View::new(&task.outputs[0], buffers)?;
    let kernel = task.kernel;
    let turns = match kernel {
        Kernel::Op(Op::Rope(rope)) => rope::turns_per_position(rope),
        _ => Vec::new(),
    };
    Ok(Box::new(move |crew, shared| run(kernel, &sources, &out, &turns, crew, shared)))
}

fn run(kernel: Kernel, sources: &[View], out: &View, turns: &[f64], crew: &mut Crew, shared: &mut [f32]) {
    let x = &sources[0];
    match kernel {
        Kernel::Op(Op::MulMat) | Kernel::Fused(Fused::MulMatAdd) => {
            matmul::Matmul { w: x, up: None, x: &sources[1], addends: &sources[2..], out }.run(crew, shared)
        }
        Kernel::Fused(Fused::MulMatGlu(op)) => {
            matmul::Matmul { w: x, up: Some((op, &sources[1])), x: &sources[2], addends: &[], out }
                .run(crew, shared)
        }
        Kernel::Op(Op::Attention(form)) => attention::run(form, sources, out, crew, shared),
        Kernel::Op(Op::GetRows { first_row }) => copy::get_rows(x, &sources[1], first_row, out, crew),
        Kernel::Op(Op::SetRows { first_row, .. }) => copy::set_rows(x, &sources[1], first_row, out, crew),
        Kernel::Op(Op::Copy) => copy::copy(x, out, crew),
        Kernel::Op(Op::Rope(rope)) => rope::run(rope, turns, sources, out, crew),
        Kernel::Op(Op::CausalConv { activation }) => recurrent::convolve(activation, sources, out, crew),
        Kernel::Op(Op::DeltaRule { scale }) => recurrent::delta_rule(scale, sources, out, crew),
        Kernel::Op(Op::Binary(op)) => rows::binary(op, x, &sources[1], out, crew),
        Kernel::Op(Op::Scale { scale, bias }) => rows::scale(scale, bias, x, out, crew),
        Kernel::Op(Op::Clamp { min, max }) => rows::clamp(min, max, x, out, crew),
        Kernel::Op(Op::Unary(op)) => rows::unary(op, x, out, crew),
        Kernel::Op(Op::Glu(op)) => rows::glu(op, x, &sources[1], out, crew),
        Kernel::Op(Op::Norm { kind, eps }) | Kernel::Fused(Fused::NormAffine { kind, eps }) => {
            rows::norm(kind, eps, sources, out, crew)
        }
        Kernel::Op(Op::SoftMax { scale }) => rows::soft_max(scale, x, sources.get(1), out, crew),
        Kernel::Op(Op::Hadamard { block }) => rows::hadamard(block, x, out, crew),
        Kernel::Op(Op::SumRows) => rows::sum(x, out, crew),
        Kernel::Op(Op::Argmax) => rows::argmax(x, out, crew),
        Kernel::Op(Op::TopK { count, first, of_pairs }) => top_k::run(count, first, of_pairs, x, out, crew),
        Kernel::Op(Op::TopKIndices { .. }) => routes::choose(x, out, None, crew),
        Kernel::Fused(Fused::Route(routing)) => routes::choose(x, out, Some((routing, &sources[1])), crew),
        Kernel::Op(Op::ExpertShares(routing)) => routes::shares(routing, x, &sources[1], out, crew),
        Kernel::Op(Op::MulMatId(_)) => unreachable!("it is bound as a mixture"),
        Kernel::Fused(_) | Kernel::Exchange(_) | Kernel::RoundPart | Kernel::SumRounded => {
            unreachable!("`supports` refuses it")
        }
    }
}
