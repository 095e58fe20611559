//! The pattern that gives a GPU all of a delta net between its matrices in one launch. [`DeltaNet`] spells it out.

use super::heads::weighted_rms_norm;
use super::views::{is_heads_of, reshaped};
use super::{Flow, Proposal};
use crate::graph::{NormKind, Op};
use crate::sched::{DeltaNet, DeltaNetForm, Kernel, Operand, Task};
use crate::{BinaryOp, GluOp, UnaryOp};

/// Looks back from the gate at the end.
pub(super) fn delta_net(flow: &Flow, index: usize) -> Option<Proposal> {
    let glu = flow.task(index).filter(|task| task.kernel == Kernel::Op(Op::Glu(GluOp::SwiGlu)))?;
    let (norm_at, norm) = flow.whole_producer(&glu.sources[1], index)?;
    let (mixed, gain, eps) = weighted_rms_norm(norm)?;
    let (rule_at, rule) = flow.whole_producer(&mixed, norm_at)?;
    let (Kernel::Op(Op::DeltaRule { scale }), &[q, k, v, decay, beta, ref slots @ ..]) =
        (rule.kernel, &rule.sources[..])
    else {
        return None;
    };
    if mixed.shape[0] != v.shape[0] {
        return None;
    }

    let mut members = vec![index, norm_at, rule_at];
    let (convolution, [key_eps, key_floor]) = convolved_heads(flow, [q, k, v], rule_at, &mut members)?;
    let (history, state) = (convolution.outputs[1], rule.outputs[1]);
    if convolution.sources[2..] != *slots || history.shape[2] != state.shape[3] {
        return None;
    }
    let (step, step_bias, rate) = log_decay(flow, &decay, rule_at, &mut members)?;
    let (sigmoid_at, raw_beta) = flow.sources_of(Op::Unary(UnaryOp::Sigmoid), &beta, rule_at)?;
    members.push(sigmoid_at);
    let net = DeltaNet {
        form: DeltaNetForm { scale, key_eps, key_floor, eps },
        x: convolution.sources[0],
        kernel: convolution.sources[1],
        step: reshaped(&step, decay.shape)?,
        beta: reshaped(&raw_beta[0], beta.shape)?,
        step_bias,
        rate,
        gain,
        gate: reshaped(&glu.sources[0], v.shape)?,
        out: reshaped(&glu.outputs[0], v.shape)?,
        slots: slots.first().copied(),
        history,
        state,
    };
    Some(Proposal { follows_views: true, ..Proposal::new(members, net.task()) })
}

/// The convolution whose channels are the heads of `q`, `k` and `v` in that order, and the norm that the first
/// two pass through, as [`DeltaNetForm`] has it.
fn convolved_heads<'a>(
    flow: &'a Flow,
    [q, k, v]: [Operand; 3],
    reader: usize,
    members: &mut Vec<usize>,
) -> Option<(&'a Task, [f32; 2])> {
    let ((norm_at, norm), (at, convolution)) = (flow.producer(&q, reader)?, flow.producer(&v, reader)?);
    let epsilons = match norm.kernel {
        Kernel::Op(Op::Norm { kind: NormKind::SmoothL2, eps }) => [eps, 0.0],
        Kernel::Op(Op::Norm { kind: NormKind::L2, eps }) => [0.0, eps],
        _ => return None,
    };
    let ([len, key_heads, tokens, batch], convolved) = (q.shape, &convolution.outputs[0]);
    let (first_value, heads) = (2 * key_heads, 2 * key_heads + v.shape[1]);
    let by_head = reshaped(convolved, [len, heads, tokens, batch])?;
    let matches = convolution.kernel == Kernel::Op(Op::CausalConv { activation: Some(UnaryOp::Silu) })
        && at < norm_at
        && convolved.shape == [len * heads, tokens, batch, 1]
        && is_heads_of(&norm.sources[0], &by_head, 0..first_value)
        && is_heads_of(&v, &by_head, first_value..heads)
        && is_heads_of(&q, &norm.outputs[0], 0..key_heads)
        && is_heads_of(&k, &norm.outputs[0], key_heads..first_value);
    members.extend([at, norm_at]);
    matches.then_some((convolution, epsilons))
}

/// The step, the bias and the rate in `decay = softplus(step + bias) * rate`.
fn log_decay(
    flow: &Flow,
    decay: &Operand,
    reader: usize,
    members: &mut Vec<usize>,
) -> Option<(Operand, Option<Operand>, Operand)> {
    let heads = decay.shape[1];
    // The op's first source, and a second that has one value for each head.
    let with_row = |op, result: &Operand, reader| {
        let (at, &[x, row]) = flow.sources_of(Op::Binary(op), result, reader)? else { return None };
        (x.shape[0] == heads && row.shape == [heads, 1, 1, 1]).then_some((at, x, row))
    };
    let (mul_at, positive, rate) = with_row(BinaryOp::Mul, decay, reader)?;
    let (softplus_at, step) = flow.sources_of(Op::Unary(UnaryOp::Softplus), &positive, mul_at)?;
    members.extend([mul_at, softplus_at]);
    let Some((add_at, unbiased, bias)) = with_row(BinaryOp::Add, &step[0], softplus_at) else {
        return Some((step[0], None, rate));
    };
    members.push(add_at);
    Some((unbiased, Some(bias), rate))
}
