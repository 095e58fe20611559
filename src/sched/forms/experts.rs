//! Products with the experts that each token chose.

use std::fmt;

use crate::graph::{GluOp, MulMatId, Op};
use crate::sched::{Fused, Kernel, Operand, Task};

/// [`Op::MulMatId`], the GLU of two of them, or one that mixes and has addends.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    /// `[k, 1 or chosen, tokens]`
    pub x: Operand,
    /// `i32` `[chosen, tokens]`. An index outside `first..first + held` counts as a matrix and a bias of zeros. Its row
    /// of `x` and its share don't matter.
    pub indices: Operand,
    pub first: usize,
    /// How many experts there are, on all devices together.
    pub all: usize,
    pub bank: Bank,
    /// With it, `bank` is the gate. The two have one shape, and any two types. It never goes with `shares`.
    pub up: Option<(Bank, GluOp)>,
    /// `[chosen, tokens]`
    pub shares: Option<Operand>,
    /// Added to a mix in order. Each has the result's shape.
    pub addends: Vec<Operand>,
    /// `[m, chosen, tokens]`, or `[m, tokens]` with `shares`.
    pub out: Operand,
}

/// One matrix of each expert that a device holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bank {
    /// `[k, m, held]`
    pub w: Operand,
    /// `[m, all]`: expert `e` has row `e`, whatever the first one held is.
    pub bias: Option<Operand>,
}

/// The sources are those of `op`, the up matrices with their bias, and the addends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertsForm {
    op: MulMatId,
    /// With whether the up matrices have a bias.
    glu: Option<(GluOp, bool)>,
}

impl Experts {
    /// The matrices that it multiplies by, and then any up matrices.
    pub fn banks(&self) -> impl Iterator<Item = &Bank> {
        [&self.bank].into_iter().chain(self.up.as_ref().map(|(up, _)| up))
    }

    /// If tokens choose at random: the choices that fall to this device, and how many of its experts they use.
    ///
    /// Where whole experts are dealt out, all wait for the device that got more than its share. For two devices that is
    /// 0.8 standard deviations more, which is included.
    pub fn expected_use(&self) -> [f64; 2] {
        let ([chosen, tokens, ..], held) = (self.indices.shape, self.bank.w.shape[2] as f64);
        let (picks, all) = ((chosen * tokens) as f64, self.all as f64);
        let share = held / all;
        let own_picks = picks * share + 0.8 * (picks * share * (1.0 - share)).sqrt();
        let distinct = all * (1.0 - (1.0 - chosen as f64 / all).max(0.0).powf(tokens as f64));
        [own_picks, (distinct * own_picks / picks).min(held)]
    }

    pub fn of(task: &Task) -> Option<Self> {
        let ExpertsForm { op, glu } = match task.kernel {
            Kernel::Op(Op::MulMatId(op)) => ExpertsForm { op, glu: None },
            Kernel::Fused(Fused::Experts(form)) => form,
            _ => return None,
        };
        let (&[w, x, indices], rest) = task.sources.split_first_chunk()?;
        let mut rest = rest.iter().copied();
        let mut next_if = |is_there: bool| is_there.then(|| rest.next()).flatten();
        let (shares, bank) = (next_if(op.mixes), Bank { w, bias: next_if(op.has_bias) });
        let up =
            glu.and_then(|(glu, has_bias)| Some((Bank { w: next_if(true)?, bias: next_if(has_bias) }, glu)));
        Some(Self {
            x,
            indices,
            first: op.first,
            all: op.all,
            bank,
            up,
            shares,
            addends: rest.collect(),
            out: task.outputs[0],
        })
    }

    pub fn task(&self) -> Task {
        let op = MulMatId {
            first: self.first,
            all: self.all,
            mixes: self.shares.is_some(),
            has_bias: self.bank.bias.is_some(),
        };
        let form = ExpertsForm { op, glu: self.up.map(|(up, glu)| (glu, up.bias.is_some())) };
        let mut sources = vec![self.bank.w, self.x, self.indices];
        sources.extend(self.shares.into_iter().chain(self.bank.bias));
        sources.extend(self.up.iter().flat_map(|(up, _)| [up.w].into_iter().chain(up.bias)));
        sources.extend(&self.addends);
        Task::new(Kernel::Fused(Fused::Experts(form)), sources, vec![self.out])
    }
}

impl fmt::Display for ExpertsForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.glu {
            Some((glu, _)) => write!(f, "experts' {}", Kernel::Fused(Fused::MulMatGlu(glu))),
            None => write!(f, "{}+add", Op::MulMatId(self.op)),
        }
    }
}
