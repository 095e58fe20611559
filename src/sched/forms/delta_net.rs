//! All of a delta net between its input matrices and its output matrix.

use crate::DType;
use crate::sched::{Fused, Kernel, Operand, Task};

/// ```text
/// q, k, v = silu(causal_conv(x, kernel, history))
/// decay   = softplus(step + step_bias) * rate
/// mixed   = delta_rule(smooth_l2_norm(q), smooth_l2_norm(k), v, decay, sigmoid(beta), state)
/// out     = silu(gate) * rms_norm(mixed) * gain
/// ```
#[derive(Clone, Debug)]
pub(crate) struct DeltaNet {
    pub form: DeltaNetForm,
    /// `[channels, tokens, batch]`. The channels are the heads of `q`, then of `k`, then of `v`, all of one length.
    pub x: Operand,
    pub kernel: Operand,
    /// `[1, heads, tokens, batch]`, as is `beta`.
    pub step: Operand,
    pub beta: Operand,
    /// `[heads]`, as is `rate`. There is none if the matmul before has added it.
    pub step_bias: Option<Operand>,
    pub rate: Operand,
    /// `[length]`
    pub gain: Operand,
    /// `[length, heads, tokens, batch]`, as is `out`.
    pub gate: Operand,
    pub out: Operand,
    /// Those of both the convolution and the rule, whose states then have equally many.
    pub slots: Option<Operand>,
    pub history: Operand,
    pub state: Operand,
}

/// The outputs are the result, the history and the state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNetForm {
    /// The rule's.
    pub scale: f32,
    /// For the norms of `q` and `k`: the epsilon of `smooth_l2_norm`, or that of `l2_norm` in its place. One is zero.
    pub key_eps: f32,
    pub key_floor: f32,
    /// For the norm of the result.
    pub eps: f32,
}

impl DeltaNet {
    pub fn of(task: &Task) -> Option<Self> {
        let Kernel::Fused(Fused::DeltaNet(form)) = task.kernel else { return None };
        let (&[x, kernel, step, beta, rate, gain, gate], rest) = task.sources.split_first_chunk()?;
        let &[out, history, state] = task.outputs.first_chunk()?;
        // The two optional sources differ in type.
        let [step_bias, slots] =
            [DType::F32, DType::I32].map(|dtype| rest.iter().copied().find(|source| source.dtype == dtype));
        Some(Self { form, x, kernel, step, beta, step_bias, rate, gain, gate, out, slots, history, state })
    }

    pub fn task(&self) -> Task {
        let Self { form, x, kernel, step, beta, step_bias, rate, gain, gate, out, slots, history, state } =
            *self;
        let sources =
            [x, kernel, step, beta, rate, gain, gate].into_iter().chain(step_bias).chain(slots).collect();
        Task::new(Kernel::Fused(Fused::DeltaNet(form)), sources, vec![out, history, state])
    }

    pub fn key_heads(&self) -> usize {
        let [len, heads, ..] = self.out.shape;
        (self.x.shape[0] / len - heads) / 2
    }
}
