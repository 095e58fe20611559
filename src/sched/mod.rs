//! The passes from a graph to a [`Schedule`]. None of them needs a device.
//!
//! [`place`] comes first, before weights are uploaded, and decides where each one lives. [`schedule`]
//! then runs the rest in order.

mod assign;
mod experts;
mod forms;
mod fuse;
mod halves;
mod live;
mod lower;
mod machine;
mod options;
mod order;
mod overlap;
mod place;
mod print;
mod regions;
mod relay;
mod schedule;
mod scratch;
mod task;
mod tensor;
mod verify;

use std::collections::HashMap;

pub(crate) use experts::expert_uses;
pub(crate) use forms::*;
pub(crate) use live::live_nodes;
pub(crate) use machine::Machine;
pub use options::{CompileOptions, Exchange};
pub use place::{DeviceLoad, PlaceOptions, Placement, SplitMode, place};
pub(crate) use relay::Handover;
pub(crate) use schedule::{Action, Buffer, Bytes, Home, IndexLimit, Lane, Port, Region, Step};
pub use schedule::{Schedule, ScheduleCounts};
pub(crate) use task::{BufferId, Effort, Fused, Kernel, Operand, Target, Task};

use crate::{Graph, Result, TensorSpec};

/// Schedules a graph over tensors that are stored as `specs` say.
pub(crate) fn schedule(
    graph: &Graph,
    specs: &[TensorSpec],
    machine: &Machine,
    options: &CompileOptions,
) -> Result<Schedule> {
    specs.iter().try_for_each(TensorSpec::check)?;
    let by_name: HashMap<_, _> = specs.iter().map(|spec| (spec.name.as_str(), spec)).collect();
    let mut graph = graph.clone();
    graph.adopt(|name| by_name.get(name).copied())?;
    let graph = &graph;
    graph.nodes.iter().flat_map(|node| &node.buffer).try_for_each(|buffer| machine.check(buffer))?;
    let uploads = experts::Uploads::of(graph, machine, options.upload_experts);
    let rewritten = tensor::rewrite(graph, machine, &uploads)?;
    let work = rewritten.as_ref().unwrap_or(graph);
    let live = live_nodes(work);
    let devices = assign::assign_devices(work, &live, machine, &uploads);
    let mut schedule = lower::lower(graph, work, &live, &devices, machine, options)?;
    if options.overlap {
        relay::fetch_early(&mut schedule, machine);
        overlap::overlap_gathers(&mut schedule, machine);
    }
    if options.fusion {
        fuse::fuse(&mut schedule, machine);
    }
    if options.overlap {
        halves::overlap_exchanges(&mut schedule, machine);
    }
    for step in &mut schedule.steps {
        if let Action::Compute(task) = &mut step.action {
            task.is_exact = options.exact_products;
        }
    }
    let clocks = order::Clocks::of(&schedule, machine);
    scratch::assign_scratch(&mut schedule, &clocks, machine);
    clocks.insert_waits(&mut schedule);
    regions::mark_regions(&mut schedule, machine, options.graphs);
    schedule.handovers = options.overlap.then(|| relay::handovers(&schedule)).flatten();
    Ok(schedule)
}
