//! Chooses the split mode, the shares and the slice types, from graphs and hardware figures alone.
//!
//! A [`Rig`] describes the devices, whether they are open or only written down. A [`Workload`] is one model's
//! graphs. [`plan`] fits any number of workloads on a rig together, and reads no weights.
//!
//! Inside, a strategy is a mode, its devices and a mean size of the matrices, with the shares left open. `mix` says
//! which types make up such a size. `space` lists the strategies, `estimate` ranks them with rough arithmetic, and
//! `search` moves the shares of the promising ones, and then fills each device of the best. Every figure that decides
//! or is reported comes from a `candidate`: a real placement, with real schedules that `replay` times.

mod arithmetic;
mod busy;
mod candidate;
mod estimate;
mod exchange;
mod measurements;
mod mix;
mod neurons;
mod print;
mod probe;
mod problem;
mod quality;
mod replay;
mod report;
mod request;
mod rig;
mod rig_file;
mod roofline;
mod search;
mod space;
mod work;

pub use arithmetic::Arithmetic;
pub use measurements::{ExchangeTimes, Link, Measurements, Speeds};
pub use mix::{RoleTypes, Sensitivity, TypeSummary, choose_types};
pub use neurons::{NeuronGroup, neuron_groups};
pub use report::{DeviceBudget, ModelPlan, Plan, Prediction, TypeReason};
pub use request::{PlanOptions, Workload};
pub use rig::{Basis, Rig};
pub use roofline::roofline_tps;

use crate::{CompileOptions, Graph, Result, SplitMode, TensorSpec, sched};
use problem::Problem;
use search::{Outcome, Search};

/// Plans models that will be resident on `rig` together.
///
/// It keeps their types if they fit, with experts in main memory if need be, and otherwise gives up the least quality
/// that does, unless a little less quality is much faster. Among equals it takes the fastest for a whole request, which
/// may be one card. Layers go to the CPU only if no allowed type fits the cards that are faster than it.
///
/// # Errors
/// [`Error::DoesNotFit`](crate::Error::DoesNotFit), with each device's shortfall, if nothing fits. A missed
/// target is no error: see [`Plan::reaches_target`].
pub fn plan(workloads: &[Workload], rig: &Rig, options: &PlanOptions) -> Result<Plan> {
    let problem = Problem::new(workloads, rig, options)?;
    let mut search = Search::new(&problem);
    let Some(Outcome { found, finer, faster }) = search.solve()? else {
        return Err(report::shortfall(&problem, &search.closest()?.candidate)?);
    };
    let mut plan = Plan::new(&problem, &found)?;
    for other in finer.iter().chain(&faster) {
        plan.point_out(&Plan::new(&problem, other)?);
    }
    if let Some(baseline) = search.prefill_baseline(&found)? {
        plan.compare_prefill(&Plan::new(&problem, &baseline)?);
    }
    if options.alternatives {
        for &mode in SplitMode::ALL.iter().filter(|&&mode| mode != plan.mode) {
            if let Some(other) = search.solve_in(mode)? {
                plan.alternatives.push(Plan::new(&problem, &other)?);
            }
        }
    }
    if workloads.len() > 1 {
        mark_forced(&mut plan, workloads, rig, options)?;
    }
    Ok(plan)
}

/// The predicted seconds of one run of a graph over tensors that are placed as `specs` say, with its caches half full.
pub fn predict_seconds(
    graph: &Graph,
    specs: &[TensorSpec],
    rig: &Rig,
    options: &CompileOptions,
) -> Result<f64> {
    let schedule = sched::schedule(graph, specs, &rig.machine, options)?;
    Ok(replay::replay(&schedule, specs, rig, work::HALF_FULL).seconds)
}

/// Marks the models whose types would be different if they had the rig to themselves.
fn mark_forced(plan: &mut Plan, workloads: &[Workload], rig: &Rig, options: &PlanOptions) -> Result<()> {
    let alone = PlanOptions { alternatives: false, ..options.clone() };
    for (model, workload) in plan.models.iter_mut().zip(workloads) {
        if model.reason == TypeReason::Declared && !options.upcast {
            continue;
        }
        let unforced = self::plan(std::slice::from_ref(workload), rig, &alone)?;
        if !model.has_size_of(&unforced.models[0]) {
            model.reason = TypeReason::Forced;
        }
    }
    Ok(())
}
