//! Attention, with the rotation and the gate after it.

use crate::graph::{AttentionForm, AttentionSources, Op};
use crate::sched::{Fused, Kernel, Operand, Task};

/// The operands of [`Op::Attention`], by name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    pub form: AttentionForm,
    pub sources: AttentionSources<Operand>,
    /// The block of a Hadamard transform of the result. It divides a head.
    pub hadamard: Option<usize>,
    /// The result is then multiplied by its sigmoid. It has the result's shape.
    pub gate: Option<Operand>,
    pub out: Operand,
}

impl Attention {
    pub fn of(task: &Task) -> Option<Self> {
        let (form, hadamard) = match task.kernel {
            Kernel::Op(Op::Attention(form)) => (form, None),
            Kernel::Fused(Fused::Attention { form, hadamard, .. }) => (form, hadamard),
            _ => return None,
        };
        let mut rest = task.sources.iter().copied();
        Some(Self { form, sources: form.name(&mut rest), hadamard, gate: rest.next(), out: task.outputs[0] })
    }

    pub fn task(&self) -> Task {
        let kernel = match (self.hadamard, self.gate.is_some()) {
            (None, false) => Kernel::Op(Op::Attention(self.form)),
            (hadamard, is_gated) => Kernel::Fused(Fused::Attention { form: self.form, hadamard, is_gated }),
        };
        Task::new(kernel, self.sources.in_order().chain(self.gate).collect(), vec![self.out])
    }
}
