//! A decoded kernel: what `isa` makes and `exec` runs.

use super::{Inline, Machine, Outcome, Predicate, Products, RowId, Slot, Warp};
use crate::ptx::{Layout, Special};

/// Executes one instruction in the lanes of `Warp::mask`.
pub type Step = Box<dyn Fn(&mut Warp, &mut Machine) -> Outcome + Send + Sync>;

pub struct Program {
    pub code: Vec<Instruction>,
    /// Where each instruction is in the module's text.
    pub offsets: Vec<usize>,
    pub layout: Layout,
    pub rows: usize,
    pub predicates: usize,
    /// Rows that hold immediates, addresses and special registers, so that every operand is a row.
    pub presets: Vec<(RowId, Preset)>,
    /// The rows for `%ctaid`, with their axes.
    pub block_ids: Vec<(RowId, usize)>,
    /// The narrowest store that can reach shared memory. Races are exact at this granularity.
    pub shared_granule: usize,
    /// Whether it has volatile accesses or atomics, or reads the time. No other kernel can wait or be waited for.
    pub signals: bool,
}

impl Program {
    /// The instruction at `at`, which is a barrier.
    pub fn barrier(&self, at: usize) -> &Barrier {
        match &self.code[at].action {
            Action::Control(control) if let Control::Barrier(barrier) = &**control => barrier,
            _ => unreachable!("warps stop only at barriers"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Word(u32),
    Special(Special),
    /// One half of the address of a module's variable.
    Variable {
        index: usize,
        offset: u64,
        shift: u32,
    },
}

pub struct Instruction {
    pub guard: Predicate,
    /// How many instructions it stands for. The ones after the first are never visited.
    pub length: usize,
    /// How many of those a card would run.
    pub issued: usize,
    pub products: Option<Box<Products>>,
    pub action: Action,
}

impl Instruction {
    /// Whether all of a block's threads must pass this very instruction together.
    pub fn is_full_barrier(&self) -> bool {
        let Action::Control(control) = &self.action else { return false };
        let Control::Barrier(barrier) = &**control else { return false };
        barrier.aligned && barrier.waits && barrier.threads.is_none() && self.guard == Predicate::TRUE
    }

    /// Adds the instructions that can come after this one, which is at `at`.
    pub fn successors(&self, at: usize, found: &mut Vec<usize>) {
        let targets = match &self.action {
            Action::Branch(target) => Some(std::slice::from_ref(target)),
            Action::Control(control) => match &**control {
                Control::IndexedBranch { targets, .. } => Some(&targets[..]),
                Control::Exit => Some(&[][..]),
                _ => None,
            },
            _ => None,
        };
        found.extend(targets.unwrap_or_default());
        if targets.is_none() || self.guard != Predicate::TRUE {
            found.push(at + self.length);
        }
    }
}

pub enum Action {
    Inline(Vec<Inline>),
    Step(Step),
    Branch(usize),
    Control(Box<Control>),
}

pub enum Control {
    /// A step that waits until the lanes named in `members` have all come to it.
    Collective {
        members: RowId,
        step: Step,
    },
    /// A step that all 32 lanes must execute together.
    Aligned(Step),
    WarpBarrier {
        members: RowId,
    },
    Barrier(Barrier),
    IndexedBranch {
        index: RowId,
        targets: Vec<usize>,
    },
    Exit,
}

pub struct Barrier {
    pub id: RowId,
    /// How many threads take part, if not the whole block.
    pub threads: Option<RowId>,
    /// Whether all threads must use this very instruction.
    pub aligned: bool,
    /// False for `bar.arrive`.
    pub waits: bool,
    pub reduction: Option<(Reduction, Predicate)>,
    /// Whether nothing stores to shared memory from here to the next barrier.
    pub quiet_after: bool,
}

#[derive(Clone, Copy)]
pub enum Reduction {
    Count(Slot),
    All(Predicate),
    Any(Predicate),
}
