//! Merges steps into fused kernels. The rules propose; this module decides what is safe.

mod attention;
mod delta_net;
mod experts;
mod heads;
mod products;
mod router;
mod rules;
mod sums;
mod views;

use super::{Action, Bytes, Home, Kernel, Machine, Operand, Schedule, Step, Task};

/// Steps further apart than this are left alone, which keeps the pass linear.
const REACH: usize = 256;

const NO_KERNEL: &str = "the device has no such kernel";

type Rule = fn(&Flow, usize) -> Option<Proposal>;

/// Each pass goes over all the steps, so that a later one sees finished groups. Only some devices have
/// the kernels of the passes after the first, so the lack of one isn't worth reporting.
const PASSES: [&[Rule]; 4] = [
    &[
        rules::norm_affine,
        experts::route,
        experts::gated_experts,
        experts::mix_add,
        rules::mul_mat_add,
        rules::mul_mat_glu,
    ],
    &[delta_net::delta_net, attention::rotated_attention, attention::gated_attention],
    &[products::sibling_products, heads::chained_head_writes, sums::exchange_add, sums::chained_sum],
    &[
        products::normed_products,
        router::normed_router,
        router::router,
        heads::normed_rope,
        heads::neighbouring_head_writes,
    ],
];

/// Steps that one task could replace.
struct Proposal {
    members: Vec<usize>,
    task: Task,
    /// The rule has itself checked how the members read one another's results.
    follows_views: bool,
}

impl Proposal {
    fn new(members: Vec<usize>, task: Task) -> Self {
        Self { members, task, follows_views: false }
    }
}

/// The steps as they are being fused, with who touches each buffer.
struct Flow<'a> {
    schedule: &'a Schedule,
    /// A step that has been merged into another leaves a hole.
    steps: Vec<Option<Step>>,
    /// By buffer, in no order. Holes are left in.
    users: Vec<Vec<usize>>,
}

pub(super) fn fuse(schedule: &mut Schedule, machine: &Machine) {
    let steps = std::mem::take(&mut schedule.steps);
    let mut flow =
        Flow { users: vec![Vec::new(); schedule.buffers.len()], steps: vec![None; steps.len()], schedule };
    for (index, step) in steps.into_iter().enumerate() {
        flow.put(index, step);
    }
    for (pass, rules) in PASSES.iter().enumerate() {
        for index in 0..flow.steps.len() {
            for rule in *rules {
                let Some(proposal) = rule(&flow, index) else { continue };
                match flow.place_for(&proposal, machine) {
                    Ok(place) => flow.accept(proposal, place),
                    Err(NO_KERNEL) if pass > 0 => {}
                    Err(reason) => flow.steps[index].iter_mut().for_each(|step| step.unfused = Some(reason)),
                }
            }
        }
    }
    schedule.steps = flow.steps.into_iter().flatten().collect();
}

impl Flow<'_> {
    fn put(&mut self, index: usize, step: Step) {
        step.accesses().iter().for_each(|(bytes, _)| self.users[bytes.buffer.0].push(index));
        self.steps[index] = Some(step);
    }

    fn task(&self, index: usize) -> Option<&Task> {
        self.steps[index].as_ref()?.task()
    }

    /// The tasks before step `reader` that touch an operand's buffer.
    fn earlier_users(&self, operand: &Operand, reader: usize) -> impl Iterator<Item = (usize, &Task)> {
        let earlier = self.users[operand.buffer.0].iter().take(REACH).filter(move |&&index| index < reader);
        earlier.filter_map(|&index| Some((index, self.task(index)?)))
    }

    /// The first task that writes the scratch buffer of an operand that step `reader` reads.
    fn producer(&self, operand: &Operand, reader: usize) -> Option<(usize, &Task)> {
        if self.schedule.buffer(operand.buffer).home != Home::Scratch {
            return None;
        }
        let writes_it = |task: &Task| task.outputs.iter().any(|output| output.buffer == operand.buffer);
        self.earlier_users(operand, reader).find(|(_, task)| writes_it(task))
    }

    /// The member whose place the task can take, the last or else the first, or why it must be turned down.
    fn place_for(&self, proposal: &Proposal, machine: &Machine) -> Result<usize, &'static str> {
        let Proposal { members, task, .. } = proposal;
        let steps: Vec<&Step> = members.iter().filter_map(|&index| self.steps[index].as_ref()).collect();
        let (first, last) =
            members.iter().fold((usize::MAX, 0), |(a, b), &index| (a.min(index), b.max(index)));
        if steps.iter().any(|step| self.schedule.is_split_backed(step)) {
            return Err("a source is split-backed");
        }
        if steps.iter().any(|step| step.lane != steps[0].lane) {
            return Err("the steps are on different devices");
        }
        if !machine.target(steps[0].lane.device()).supports(task) {
            return Err(NO_KERNEL);
        }
        self.check_dropped_results(proposal, &steps)?;
        if last - first > REACH {
            return Err("the steps are too far apart");
        }
        let is_reachable = |&place: &usize| {
            members.iter().zip(&steps).all(|(&member, step)| {
                let passed = (member.min(place)..member.max(place)).filter(|index| !members.contains(index));
                !passed.filter_map(|index| self.steps[index].as_ref()).any(|other| other.conflicts_with(step))
            })
        };
        let races = task.outputs.iter().enumerate().any(|(index, output)| {
            task.sources
                .iter()
                .chain(&task.outputs[..index])
                .any(|other| Bytes::from(other).overlaps(&output.into()))
        });
        // The cards' sides of an exchange stay together: a step between them might wait for one to end.
        let is_exchange = matches!(task.kernel, Kernel::Exchange(_));
        [if is_exchange { first } else { last }, first]
            .into_iter()
            .find(is_reachable)
            .filter(|_| !races)
            .ok_or("it would reorder overlapping accesses")
    }

    /// Checks that nothing else needs the results that the fused task no longer writes.
    fn check_dropped_results(&self, proposal: &Proposal, steps: &[&Step]) -> Result<(), &'static str> {
        let Proposal { members, task, follows_views } = proposal;
        let tasks = || steps.iter().filter_map(|step| step.task());
        let is_kept = |output: &Operand| task.outputs.iter().any(|kept| Bytes::from(kept) == output.into());
        for dropped in tasks().flat_map(|member| &member.outputs).filter(|output| !is_kept(output)) {
            let mut users = self.users[dropped.buffer.0].iter().filter(|&&index| self.steps[index].is_some());
            let is_private = self.schedule.buffer(dropped.buffer).home == Home::Scratch
                && users.all(|index| members.contains(index))
                && task.sources.iter().chain(&task.outputs).all(|kept| kept.buffer != dropped.buffer);
            if !is_private {
                return Err("an intermediate result is used elsewhere");
            }
            let mut reads = tasks().flat_map(|member| &member.sources);
            if !follows_views && reads.any(|read| read.buffer == dropped.buffer && read != dropped) {
                return Err("an intermediate result is read through a view");
            }
        }
        Ok(())
    }

    fn accept(&mut self, Proposal { mut members, task, .. }: Proposal, place: usize) {
        members.sort_unstable();
        let merged: Vec<Step> = members.iter().filter_map(|&index| self.steps[index].take()).collect();
        let nodes: Vec<_> = merged.iter().flat_map(|step| step.nodes.iter().copied()).collect();
        if let Some(step) = merged.first() {
            self.put(place, Step::new(step.lane, Action::Compute(task), &nodes));
        }
    }
}
