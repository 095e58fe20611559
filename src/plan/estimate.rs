//! Rough arithmetic on a strategy, as if shares were continuous and launches free.
//!
//! It costs microseconds, so it serves to rank thousands of strategies, to rule most of them out, and to give
//! the search a place to start in the others. It decides nothing by itself.

use std::collections::HashMap;

use super::problem::{Conversion, Problem};
use super::roofline;
use super::space::{Offload, Space, Strategy, normalized};
use crate::{DType, Role, SplitMode, TensorSpec};

/// What to prefer when the devices have more room than is needed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    /// The least error.
    Quality,
    /// The least time per token.
    Speed,
    /// The same time on every device.
    Balance,
}

/// A strategy at the shares that suit an aim.
pub(super) struct Estimate {
    /// By the layout's devices, adding up to 1.
    pub shares: Vec<f64>,
    pub offloaded: usize,
    pub fits: bool,
    pub error: f64,
    pub seconds: f64,
    /// The mean bits of the matrices.
    pub bits: f64,
}

/// What limits an estimate.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// Multiplies every device's room. Above 1, it makes up for the roughness in a strategy's favour.
    pub stretch: f64,
    /// The bytes that each device needs for scratch.
    pub scratch: f64,
    /// The longest that a device may read for a token.
    pub seconds: f64,
}

/// The fractions of the layers, and of their experts, that are not in main memory.
#[derive(Clone, Copy)]
struct Resident {
    layers: f64,
    experts: f64,
}

impl Resident {
    const ALL: Self = Self { layers: 1.0, experts: 1.0 };

    fn of(space: &Space, strategy: &Strategy, offloaded: usize) -> Self {
        let on_host = space.on_host(strategy.offload, offloaded);
        let left = |gone: usize| (1.0 - gone as f64 / space.layers.max(1) as f64).max(0.0);
        Self { layers: left(on_host.layers), experts: left(on_host.layers.saturating_add(on_host.experts)) }
    }

    /// That much of the dense matrices and of the experts.
    fn part(self, [dense, experts]: [Matrices; 2]) -> Matrices {
        let sum = |of: fn(Matrices) -> f64| self.layers * of(dense) + self.experts * of(experts);
        Matrices { held: sum(|own| own.held), read: sum(|own| own.read), error: sum(|own| own.error) }
    }
}

/// Some of the layers' matrices under one conversion. The error is their part of the mean over all.
#[derive(Clone, Copy, Default)]
struct Matrices {
    held: f64,
    read: f64,
    error: f64,
}

/// The sizes of the models, summed once, from which estimates follow.
pub(super) struct Estimator<'a> {
    problem: &'a Problem<'a>,
    /// By conversion and device: the dense ones, and the experts. Devices differ only by their pinned types.
    matrices: HashMap<Conversion, Vec<[Matrices; 2]>>,
    /// Those matrices' values.
    values: f64,
    state: f64,
    embeddings: f64,
    heads: f64,
}

impl<'a> Estimator<'a> {
    pub fn new(problem: &'a Problem<'a>, conversions: &[Conversion]) -> Self {
        let mut estimator =
            Self { problem, matrices: HashMap::new(), values: 0.0, state: 0.0, embeddings: 0.0, heads: 0.0 };
        for member in problem.members.iter().filter(|member| member.workload.settled.is_none()) {
            let specs = member.workload.decode.tensors().iter().zip(&member.originals);
            for (spec, _) in specs.filter(|(_, original)| original.is_none()) {
                match spec.role {
                    Role::State => estimator.state += stored(spec, None).1,
                    Role::Embedding | Role::CoarseOutput => estimator.embeddings += stored(spec, None).1,
                    Role::Output => estimator.heads += stored(spec, problem.options.output_type).1,
                    Role::Matrix => estimator.values += spec.shape.elements() as f64,
                    Role::Weight => {}
                }
            }
        }
        let devices = 0..problem.options.slice_types.len().max(1);
        let on_each =
            |&it: &Conversion| (it, devices.clone().map(|device| matrices(problem, device, it)).collect());
        estimator.matrices = conversions.iter().map(on_each).collect();
        estimator
    }

    fn on(&self, strategy: &Strategy, at: usize, resident: Resident) -> Matrices {
        resident.part(self.converted(strategy.layout.devices[at], strategy.conversion))
    }

    fn converted(&self, device: usize, conversion: Conversion) -> [Matrices; 2] {
        self.matrices.get(&conversion).map(|all| all[device.min(all.len() - 1)]).unwrap_or_default()
    }

    /// The strategy's best shares for `aim`, with as little in main memory as will do.
    pub fn estimate(&self, space: &Space, strategy: &Strategy, aim: Aim, limits: Limits) -> Estimate {
        let pinned = space.pinned_shares(&strategy.layout);
        let hold = |caps: &[f64]| match &pinned {
            Some(shares) => shares.iter().zip(caps).all(|(share, cap)| share <= cap),
            None => caps.iter().sum::<f64>() >= 1.0 && caps.iter().all(|&cap| cap > 0.0),
        };
        let caps = |offloaded| self.caps(strategy, Resident::of(space, strategy, offloaded), limits);
        let most = if strategy.offload == Offload::Nothing { 0 } else { space.layers };
        let offloaded = (0..most).find(|&offloaded| hold(&caps(offloaded))).unwrap_or(most);
        let caps = caps(offloaded);
        let fits = hold(&caps);
        let time = |shares: &[f64]| self.seconds(space, strategy, shares, offloaded, strategy.layout.mode);
        let shares = pinned.unwrap_or_else(|| {
            // Where devices take turns, no cap holds the sum of their times, so give way towards the fastest.
            let (wanted, fastest) = (self.fill(strategy, aim, &caps), self.fill(strategy, Aim::Speed, &caps));
            let (excess, slower_by) = (time(&wanted) - limits.seconds, time(&wanted) - time(&fastest));
            let part = if excess > 0.0 && slower_by > 0.0 { (excess / slower_by).min(1.0) } else { 0.0 };
            wanted.iter().zip(fastest).map(|(wanted, fastest)| wanted + part * (fastest - wanted)).collect()
        });

        let resident = Resident::of(space, strategy, offloaded);
        let error = self.error(space, strategy, &shares, offloaded);
        let seconds = time(&shares);
        let held = shares.iter().enumerate().map(|(at, share)| share * self.on(strategy, at, resident).held);
        let bits = 8.0 * (held.sum::<f64>() + self.on_host(resident).held) / self.values.max(1.0);
        Estimate { shares, offloaded, fits, error, seconds, bits }
    }

    pub fn error(&self, space: &Space, strategy: &Strategy, shares: &[f64], offloaded: usize) -> f64 {
        let resident = Resident::of(space, strategy, offloaded);
        let errors =
            shares.iter().enumerate().map(|(at, share)| share * self.on(strategy, at, resident).error);
        errors.sum::<f64>() + self.on_host(resident).error
    }

    fn on_host(&self, Resident { layers, experts }: Resident) -> Matrices {
        Resident { layers: 1.0 - layers, experts: 1.0 - experts }.part(self.converted(0, Conversion::Keep))
    }

    /// The time that reading takes, if the devices take turns or work together as they do in `mode`.
    pub fn seconds(
        &self,
        space: &Space,
        strategy: &Strategy,
        shares: &[f64],
        offloaded: usize,
        mode: SplitMode,
    ) -> f64 {
        let (rig, resident) = (self.problem.rig, Resident::of(space, strategy, offloaded));
        let times = shares.iter().enumerate().map(|(at, share)| share / self.rate(strategy, at, resident));
        let host = self.on_host(resident).read / rig.bandwidth(rig.machine.host.0);
        let experts = shares.iter().enumerate().map(|(at, share)| {
            let read = self.on(strategy, at, Resident { layers: 0.0, ..resident }).read;
            share * read / rig.bandwidth(strategy.layout.devices[at])
        });
        let beside = strategy.layout.spreads_experts.then(|| roofline::combine(mode, experts));
        roofline::with_host(roofline::combine(mode, times), host, beside)
    }

    /// The tokens per second of a device that has the whole share.
    fn rate(&self, strategy: &Strategy, at: usize, resident: Resident) -> f64 {
        let bytes = self.on(strategy, at, resident).read + self.heads;
        self.problem.rig.bandwidth(strategy.layout.devices[at]) / bytes.max(1.0)
    }

    /// The greatest share that each device can take.
    fn caps(&self, strategy: &Strategy, resident: Resident, limits: Limits) -> Vec<f64> {
        let (problem, devices) = (self.problem, &strategy.layout.devices);
        let main = problem.options.main.filter(|main| devices.contains(main)).unwrap_or(devices[0]);
        let (state, outer) = (resident.layers * self.state, self.embeddings + self.heads);
        let only_if = |condition: bool, bytes: f64| if condition { bytes } else { 0.0 };
        let cap = |(at, &device): (usize, &usize)| {
            let (fixed, shared) = match strategy.layout.mode {
                SplitMode::None | SplitMode::Layer => {
                    (only_if(at == 0, self.embeddings) + only_if(at + 1 == devices.len(), self.heads), state)
                }
                SplitMode::Row => (only_if(device == main, state), outer),
                SplitMode::Tensor => (0.0, state + outer),
            };
            let room = problem.rooms[device].map_or(f64::INFINITY, |room| room as f64 * limits.stretch);
            let by_memory =
                (room - limits.scratch - fixed) / (self.on(strategy, at, resident).held + shared).max(1.0);
            by_memory.min(limits.seconds * self.rate(strategy, at, resident)).clamp(0.0, 1.0)
        };
        devices.iter().enumerate().map(cap).collect()
    }

    /// Shares within `caps`: the devices that suit `aim` best are filled first, and equals in step with their speed.
    fn fill(&self, strategy: &Strategy, aim: Aim, caps: &[f64]) -> Vec<f64> {
        let rates: Vec<_> = (0..caps.len()).map(|at| self.rate(strategy, at, Resident::ALL)).collect();
        let fastest_first = aim == Aim::Speed && strategy.layout.mode == SplitMode::Layer;
        let rank = |at: usize| if fastest_first { -rates[at] } else { 0.0 };
        let ranks: Vec<_> = (0..caps.len()).map(rank).collect();
        // The first to reach its cap goes first, so that the others can take up what it leaves.
        let mut order: Vec<_> = (0..caps.len()).collect();
        order.sort_by(|&a, &b| {
            ranks[a].total_cmp(&ranks[b]).then((caps[a] / rates[a]).total_cmp(&(caps[b] / rates[b])))
        });
        let (mut shares, mut left) = (vec![0.0; caps.len()], 1.0);
        for (position, &at) in order.iter().enumerate() {
            let equals = order[position..].iter().filter(|&&other| ranks[other] == ranks[at]);
            shares[at] = caps[at].min(left * rates[at] / equals.map(|&other| rates[other]).sum::<f64>());
            left -= shares[at];
        }
        normalized(shares.iter().map(|share| share.max(f64::EPSILON)))
    }
}

/// The type and bytes of a whole tensor that is asked to be of `wanted`.
fn stored(spec: &TensorSpec, wanted: Option<DType>) -> (DType, f64) {
    let dtype = wanted.unwrap_or(spec.dtype).fitting(spec.shape[0]);
    (dtype, spec.shape.elements() as f64 * dtype.bits_per_value() / 8.0)
}

fn matrices(problem: &Problem, device: usize, conversion: Conversion) -> [Matrices; 2] {
    let (mut kinds, mut values) = ([Matrices::default(); 2], 0.0);
    for member in &problem.members {
        let specs = member.workload.decode.tensors().iter().enumerate();
        for (tensor, spec) in specs.filter(|(_, spec)| spec.role == Role::Matrix) {
            // A settled model doesn't follow the shares, so it is left out, in every strategy's favour.
            if member.workload.settled.is_some() {
                values += spec.shape.elements() as f64;
                continue;
            }
            let (dtype, bytes) = stored(spec, Some(problem.matrix_type(member, tensor, device, conversion)));
            let sums = &mut kinds[usize::from(member.is_experts[tensor])];
            sums.read += member.reads[tensor] * bytes;
            if member.originals[tensor].is_none() {
                sums.held += bytes;
                sums.error += spec.shape.elements() as f64 * member.errors.of(tensor, dtype);
                values += spec.shape.elements() as f64;
            }
        }
    }
    kinds.map(|sums| Matrices { error: sums.error / values.max(1.0), ..sums })
}
