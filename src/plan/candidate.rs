//! One choice, worked out exactly: its placement and sizes at once, and its schedules only when asked.

use std::cell::OnceCell;
use std::{collections::HashMap, hash::Hash};

use super::problem::{Member, Problem};
use super::replay::{Timing, replay};
use super::work::{Filled, HALF_FULL};
use super::{Rig, roofline};
use crate::buffer::ALIGNMENT;
use crate::sched;
use crate::{
    BufferType, DeviceId, Graph, PlaceOptions, Placement, Result, Role, Schedule, ScheduleCounts, TensorSpec,
    place,
};

/// A request is taken to read this many tokens for each that it writes: 512 and 256.
const PROMPT_TOKENS: f64 = 2.0;

/// The bytes that one model has on one device.
#[derive(Clone, Copy, Default)]
pub(super) struct Holding {
    /// Without those that an earlier model has already.
    pub weights: u64,
    pub state: u64,
    /// The weights that each token reads.
    pub read: u64,
    /// Those of them that are experts'.
    pub experts_read: u64,
}

/// One model under a choice.
pub(super) struct Placed {
    pub options: PlaceOptions,
    pub placement: Placement,
    /// By device.
    pub holdings: Vec<Holding>,
    pub roofline_seconds: f64,
    /// The mean error of the matrices that no earlier model has.
    pub error: f64,
    /// Their mean bits.
    pub bits: f64,
}

/// One graph's schedule, boiled down.
pub(super) struct Pass {
    pub timing: Timing,
    pub counts: ScheduleCounts,
    /// By device, as allocated.
    pub scratch: Vec<u64>,
}

/// Every model under a choice.
pub(super) struct Candidate {
    pub models: Vec<Placed>,
    /// By device: the stored tensors that count against its room, as allocated.
    pub stored: Vec<u64>,
    /// The mean error of the layers' matrices.
    pub error: f64,
    /// Their mean bits, without any padding.
    pub bits: f64,
    /// Equal for choices that place every tensor alike.
    pub signature: u128,
    decode: OnceCell<Vec<Pass>>,
    prefill: OnceCell<Vec<Option<Pass>>>,
}

/// The sums over every tensor of a candidate.
struct Totals {
    stored: Vec<u64>,
    values: f64,
    error: f64,
    bits: f64,
    hasher: xxhash_rust::xxh3::Xxh3,
}

impl Candidate {
    /// `options` are by model.
    pub fn new(problem: &Problem, options: Vec<PlaceOptions>) -> Result<Self> {
        let stored = vec![0; problem.rig.profiles.len()];
        let mut totals = Totals { stored, values: 0.0, error: 0.0, bits: 0.0, hasher: Default::default() };
        let mut models: Vec<Placed> = Vec::new();
        for (member, options) in problem.members.iter().zip(options) {
            (options.mode, options.host_layers, options.host_experts).hash(&mut totals.hasher);
            let mut placement = place(&member.workload.decode, &options)?;
            let adopted = member.originals.iter().enumerate().filter_map(|(tensor, original)| {
                original.map(|(owner, own)| (tensor, models[owner].placement.tensors()[own].clone()))
            });
            placement = placement.replacing(adopted);
            let before = [totals.error, totals.bits, totals.values];
            let holdings = totals.add(problem, member, placement.tensors());
            let roofline_seconds = roofline_seconds(problem.rig, &options, &holdings);
            let [error, bits] = [totals.error - before[0], totals.bits - before[1]]
                .map(|sum| sum / (totals.values - before[2]).max(1.0));
            models.push(Placed { options, placement, holdings, roofline_seconds, error, bits });
        }
        Ok(Self {
            models,
            stored: totals.stored,
            error: totals.error / totals.values.max(1.0),
            bits: totals.bits / totals.values.max(1.0),
            signature: totals.hasher.digest128(),
            decode: OnceCell::new(),
            prefill: OnceCell::new(),
        })
    }

    pub fn roofline_seconds(&self) -> f64 {
        self.models.iter().map(|model| model.roofline_seconds).sum()
    }

    /// How many of its two kinds of graph have been scheduled.
    pub fn schedules(&self) -> usize {
        usize::from(self.decode.get().is_some()) + usize::from(self.prefill.get().is_some())
    }

    /// The predicted time of one token from each model.
    pub fn seconds(&self, problem: &Problem) -> Result<f64> {
        Ok(self.decode(problem)?.iter().map(|pass| pass.timing.seconds).sum())
    }

    /// The predicted time of the prompt that goes with such a token.
    pub fn prompt_seconds(&self, problem: &Problem) -> Result<f64> {
        let per_token = |(member, pass): (&Member, &Option<Pass>)| {
            Some(pass.as_ref()?.timing.seconds / member.workload.prefill.as_ref()?.1 as f64)
        };
        Ok(PROMPT_TOKENS
            * problem.members.iter().zip(self.prefill(problem)?).filter_map(per_token).sum::<f64>())
    }

    /// By model.
    pub fn decode(&self, problem: &Problem) -> Result<&[Pass]> {
        self.passes(&self.decode, problem, |member, placed| {
            placed.pass(problem, member, &member.workload.decode, HALF_FULL)
        })
    }

    /// By model.
    pub fn prefill(&self, problem: &Problem) -> Result<&[Option<Pass>]> {
        self.passes(&self.prefill, problem, |member, placed| {
            let prefill = member.workload.prefill.as_ref();
            prefill
                .map(|(graph, tokens)| placed.pass(problem, member, graph, Filled::Keys(*tokens)))
                .transpose()
        })
    }

    fn passes<'a, T>(
        &self,
        cell: &'a OnceCell<Vec<T>>,
        problem: &Problem,
        make: impl Fn(&Member, &Placed) -> Result<T>,
    ) -> Result<&'a [T]> {
        if let Some(passes) = cell.get() {
            return Ok(passes);
        }
        let passes = problem.members.iter().zip(&self.models).map(|(member, placed)| make(member, placed));
        let passes = passes.collect::<Result<_>>()?;
        Ok(cell.get_or_init(|| passes))
    }

    /// By device: the scratch of every model, as allocated.
    pub fn scratch(&self, problem: &Problem) -> Result<Vec<u64>> {
        let (decode, prefill) = (self.decode(problem)?, self.prefill(problem)?);
        let on = |device: usize| {
            let of = |(model, member): (usize, &Member)| {
                let prefill = prefill[model].as_ref().map_or(0, |pass| pass.scratch[device]);
                member.workload.scratch(decode[model].scratch[device], prefill)
            };
            problem.members.iter().enumerate().map(of).sum()
        };
        Ok((0..self.stored.len()).map(on).collect())
    }

    /// By device: all that counts against its room.
    pub fn needs(&self, problem: &Problem) -> Result<Vec<u64>> {
        let scratch = self.scratch(problem)?;
        Ok(self.stored.iter().zip(scratch).map(|(stored, scratch)| stored.saturating_add(scratch)).collect())
    }
}

impl Totals {
    /// Counts one model, as `Context::allocate` lays it out: a block of weights and one of state per device.
    fn add(&mut self, problem: &Problem, member: &Member, specs: &[TensorSpec]) -> Vec<Holding> {
        let mut holdings = vec![Holding::default(); self.stored.len()];
        let mut blocks = vec![[0u64; 2]; self.stored.len()];
        let emphases: HashMap<_, _> = member.blocks.iter().flat_map(|block| block.as_placed(specs)).collect();
        for (tensor, spec) in specs.iter().enumerate() {
            for part in problem.rig.machine.parts(spec) {
                (part.device, part.dtype, &part.rows, &part.columns, &part.matrices).hash(&mut self.hasher);
                let (holding, bytes) = (&mut holdings[part.device.0], part.bytes() as u64);
                let is_state = spec.role == Role::State;
                let read = (member.reads[tensor] * bytes as f64) as u64;
                holding.read = holding.read.saturating_add(read);
                if member.is_experts[tensor] {
                    holding.experts_read = holding.experts_read.saturating_add(read);
                }
                if member.originals[tensor].is_some() {
                    continue;
                }
                let held = if is_state { &mut holding.state } else { &mut holding.weights };
                *held = held.saturating_add(bytes);
                // Layers on the CPU are what didn't fit, so no room limits them.
                if !matches!(spec.buffer, Some(BufferType::Host | BufferType::Mapped)) {
                    let block = &mut blocks[part.device.0][usize::from(is_state)];
                    *block = block.saturating_add(bytes.next_multiple_of(ALIGNMENT as u64));
                }
                if spec.role == Role::Matrix {
                    let values = part.shape.elements() as f64;
                    self.values += values;
                    self.bits += values * part.dtype.bits_per_value();
                    let emphasis = emphases.get(&(tensor, part.device)).unwrap_or(&1.0)
                        * member.errors.of_experts(tensor, part.matrices.clone());
                    self.error += values * emphasis * member.errors.of(tensor, part.dtype);
                }
            }
        }
        for (device, [weights, state]) in blocks.into_iter().enumerate() {
            // Shared tensors go into the block of whichever model is loaded first, which shifts the rounding.
            let slack = u64::from(member.shares_tensors && holdings[device].read > 0);
            let sizes = [weights, state, slack].map(|bytes| problem.allocated(device, bytes));
            self.stored[device] = sizes.into_iter().fold(self.stored[device], u64::saturating_add);
        }
        holdings
    }
}

fn roofline_seconds(rig: &Rig, options: &PlaceOptions, holdings: &[Holding]) -> f64 {
    // The time of the listed devices, and that of an unlisted CPU.
    let seconds = |bytes: fn(&Holding) -> u64| {
        let mut pools = vec![0.0; holdings.len()];
        for (device, holding) in holdings.iter().enumerate() {
            pools[rig.pool(device)] += bytes(holding) as f64 / rig.bandwidth(device);
        }
        let (listed, host) = pools.split_at(rig.listed);
        (roofline::combine(options.mode, listed.iter().copied()), host.iter().sum())
    };
    let (devices, host) = seconds(|holding| holding.read);
    roofline::with_host(devices, host, options.expert_host.map(|_| seconds(|holding| holding.experts_read).0))
}

impl Placed {
    fn schedule(&self, problem: &Problem, graph: &Graph) -> Result<Schedule> {
        sched::schedule(graph, self.placement.tensors(), &problem.rig.machine, &problem.compile)
    }

    fn pass(&self, problem: &Problem, member: &Member, graph: &Graph, filled: Filled) -> Result<Pass> {
        let schedule = self.schedule(problem, graph)?;
        let scratch = |device: usize| match schedule.scratch_bytes(DeviceId(device)) {
            0 => 0,
            bytes => problem.allocated(device, bytes.saturating_add(member.workload.scratch_margin) as u64),
        };
        Ok(Pass {
            timing: replay(&schedule, self.placement.tensors(), problem.rig, filled),
            counts: schedule.counts(),
            scratch: (0..self.holdings.len()).map(scratch).collect(),
        })
    }
}
