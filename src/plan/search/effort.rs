//! How much work the search may do. Work is counted and not timed, so that a plan is the same on any machine.

use crate::plan::{problem::Problem, space::FEW_DEVICES};

/// Graphs of up to this many nodes in all are so cheap to schedule that the search can be thorough.
const SMALL_GRAPH: usize = 256;
/// The nodes times the devices beyond which a problem is large: 20 layers on eight cards.
const USUAL_SIZE: usize = 6500;

/// A schedule takes about as long as this many placements.
pub(super) const SCHEDULE_WORK: usize = 8;

/// How far the search trusts its estimates. Work is in placements.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    /// How much better than its estimate a strategy may turn out.
    pub slack: f64,
    /// How much is taken as certain of the least scratch, and of the least time beyond its roofline, that a layout
    /// has been seen to need.
    pub trust: f64,
    /// Whether moves of every length are tried, or only a few short ones.
    pub all_moves: bool,
    /// The work after which no further strategy is started, once one has been acceptable.
    pub start_work: usize,
    /// The work after which no further strategy is searched beyond its start.
    pub phase_work: usize,
    /// The work that the search of one strategy may take.
    pub work: usize,
    /// How many coarser plans are worked out, to see whether the finest is worth its time.
    pub rivals: usize,
}

const THOROUGH: Effort = Effort {
    slack: 0.3,
    trust: 0.0,
    all_moves: true,
    start_work: usize::MAX,
    phase_work: 4000,
    work: usize::MAX,
    rivals: usize::MAX,
};
const QUICK: Effort = Effort {
    slack: 0.01,
    trust: 0.9,
    all_moves: false,
    start_work: 320,
    phase_work: 240,
    work: 160,
    rivals: 3,
};

const LARGE: Effort = Effort { start_work: 40, phase_work: 20, work: 12, rivals: 1, ..QUICK };

fn nodes(problem: &Problem) -> usize {
    problem.members.iter().map(|member| member.workload.decode.nodes.len()).sum()
}

/// Whether it is a large model on many devices.
pub(super) fn is_large(problem: &Problem) -> bool {
    problem.rig.listed > FEW_DEVICES && nodes(problem) * problem.rig.listed > USUAL_SIZE
}

impl Effort {
    pub fn of(problem: &Problem) -> Self {
        if nodes(problem) <= SMALL_GRAPH && problem.rig.listed <= 2 {
            return THOROUGH;
        }
        if is_large(problem) { LARGE } else { QUICK }
    }

    /// For a plan that is only shown beside the chosen one: a short search of one strategy.
    pub fn brief(self) -> Self {
        let quarter = |own: usize, quick: usize| own.min(quick) / 4;
        let start_work = quarter(self.start_work, QUICK.start_work);
        Self { start_work, phase_work: 1, work: quarter(self.work, QUICK.work), ..QUICK }
    }
}
