//! Matmuls that share an input.

use std::fmt;

use crate::graph::{GluOp, Op};
use crate::sched::{Fused, Kernel, Operand, Task};

/// The most results that one task has.
pub(crate) const MAX_PARTS: usize = 8;

/// Matmuls of one input. Their matrices may be of any types.
#[derive(Clone, Debug)]
pub(crate) struct Products {
    pub x: Operand,
    /// With a weight and an epsilon, `rms_norm(x) * weight` takes the place of `x`.
    pub norm: Option<(Operand, f32)>,
    pub glu: Option<GluOp>,
    pub parts: Vec<Product>,
}

/// `mul_mat(w, x)` plus the addends in order, or `glu(mul_mat(w, x), mul_mat(up, x))`.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub w: Operand,
    pub up: Option<Operand>,
    /// Each is one row, or has the result's shape.
    pub addends: Vec<Operand>,
    pub out: Operand,
}

/// The sources are `x`, the norm's weight, and for each output its `w`, `up` and addends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ProductsForm {
    norm_eps: Option<f32>,
    glu: Option<GluOp>,
    addends: [Option<u8>; MAX_PARTS],
}

impl Products {
    pub fn of(task: &Task) -> Option<Self> {
        let sources = &task.sources;
        let one = |x, glu, up, addends: &[Operand]| {
            let part = Product { w: sources[0], up, addends: addends.to_vec(), out: task.outputs[0] };
            Some(Self { x, norm: None, glu, parts: vec![part] })
        };
        let form = match task.kernel {
            Kernel::Op(Op::MulMat) | Kernel::Fused(Fused::MulMatAdd) => {
                return one(sources[1], None, None, &sources[2..]);
            }
            Kernel::Fused(Fused::MulMatGlu(glu)) => return one(sources[2], Some(glu), Some(sources[1]), &[]),
            Kernel::Fused(Fused::Products(form)) => form,
            _ => return None,
        };
        let mut sources = sources.iter().copied();
        let x = sources.next()?;
        let norm = form.norm_eps.and_then(|eps| Some((sources.next()?, eps)));
        let parts = task.outputs.iter().zip(form.addends).map(|(&out, addends)| {
            let (w, up) = (sources.next()?, form.glu.and_then(|_| sources.next()));
            Some(Product { w, up, addends: sources.by_ref().take(addends?.into()).collect(), out })
        });
        Some(Self { x, norm, glu: form.glu, parts: parts.collect::<Option<_>>()? })
    }

    /// `None` if there are too many parts.
    pub fn task(&self) -> Option<Task> {
        let addends = std::array::from_fn(|i| self.parts.get(i).map(|part| part.addends.len() as u8));
        let form = ProductsForm { norm_eps: self.norm.map(|(_, eps)| eps), glu: self.glu, addends };
        let mut sources = vec![self.x];
        sources.extend(self.norm.map(|(weight, _)| weight));
        for part in &self.parts {
            sources.extend([part.w].iter().chain(&part.up).chain(&part.addends));
        }
        let outputs = self.parts.iter().map(|part| part.out).collect();
        (self.parts.len() <= MAX_PARTS).then_some(Task::new(
            Kernel::Fused(Fused::Products(form)),
            sources,
            outputs,
        ))
    }
}

impl fmt::Display for ProductsForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |&addends: &u8| match self.glu {
            Some(glu) => Kernel::Fused(Fused::MulMatGlu(glu)).to_string(),
            None if addends > 0 => Kernel::Fused(Fused::MulMatAdd).to_string(),
            None => Op::MulMat.to_string(),
        };
        let parts: Vec<_> = self.addends.iter().flatten().map(name).collect();
        write!(f, "{}{}", if self.norm_eps.is_some() { "rms_norm·mul·" } else { "" }, parts.join(", "))
    }
}
