//! What is being solved: the models, each device's room, and what a choice means for each model.

use std::collections::HashMap;

use super::{PlanOptions, Rig, Workload};
use crate::graph::Kind;
use crate::{CompileOptions, DType, Error, Graph, PlaceOptions, Result, Role, SplitMode, sched};

/// Cards hand out memory in pages of this size.
pub(super) const PAGE: u64 = 2 << 20;
/// The default reserve is this part of a card, up to a limit. It covers what the driver takes as it goes, for
/// kernels' code and captured graphs.
const RESERVE_DIVISOR: u64 = 50;
const RESERVE_LIMIT: u64 = 256 << 20;

/// What happens to the layers' matrices on one device, unless the user has pinned that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Conversion {
    Keep,
    /// For the models that have more bits than this type.
    Narrow(DType),
    /// For FP8 models.
    Widen,
}

/// All that the planner decides. The models of a group go by one choice.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Choice {
    pub mode: SplitMode,
    /// By listed device.
    pub shares: Vec<f64>,
    pub conversions: Vec<Conversion>,
    pub on_host: OnHost,
    /// Whether the CPU has its experts as a share of every layer.
    pub spreads_experts: bool,
}

/// How many layers are in main memory, and how many more have their experts there.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct OnHost {
    pub layers: usize,
    pub experts: usize,
}

/// A workload, with what the search keeps asking about it.
pub(super) struct Member<'a> {
    pub workload: &'a Workload,
    pub layers: usize,
    /// The mean bits of its matrices' values.
    bits: f64,
    is_fp8: bool,
    /// By tensor: the earlier member and its tensor that this one duplicates, and so isn't stored again.
    pub originals: Vec<Option<(usize, usize)>>,
    pub shares_tensors: bool,
    /// By tensor: the fraction of it that a token reads. An embedding table gives it only a row, experts the chosen
    /// ones, and what drafts use none.
    pub reads: Vec<f64>,
    /// By tensor.
    pub is_experts: Vec<bool>,
}

/// The checked arguments of a plan.
pub(super) struct Problem<'a> {
    pub members: Vec<Member<'a>>,
    pub rig: &'a Rig,
    pub options: &'a PlanOptions,
    /// The options' own, with the way to exchange that suits the rig.
    pub compile: CompileOptions,
    /// By device.
    pub reserves: Vec<u64>,
    /// By pool: the bytes that may be allocated. `None` is no limit.
    pub rooms: Vec<Option<u64>>,
}

impl<'a> Problem<'a> {
    pub fn new(workloads: &'a [Workload], rig: &'a Rig, options: &'a PlanOptions) -> Result<Self> {
        options.check(rig.listed)?;
        if workloads.is_empty() {
            return Err(Error::Invalid("there is no model to plan".into()));
        }
        let mut settled = workloads.iter().flat_map(|workload| &workload.settled);
        if let Some(earlier) = settled.find(|earlier| earlier.options.devices != rig.devices()) {
            return Err(Error::Invalid(format!("{} was settled for other devices than these", earlier.name)));
        }
        let reserve = |device: usize| match options.reserve.get(device) {
            Some(&bytes) => bytes,
            None if rig.is_host(device) => 0,
            None => (rig.profiles[device].info.memory_bytes / RESERVE_DIVISOR).min(RESERVE_LIMIT),
        };
        let reserves = (0..rig.profiles.len()).map(reserve).collect();
        let compile =
            CompileOptions { exchange: rig.exchanges.choose(options.compile.exchange), ..options.compile };
        let mut problem =
            Self { members: members(workloads), rig, options, compile, reserves, rooms: Vec::new() };
        problem.rooms = (0..rig.profiles.len()).map(|pool| problem.room(pool)).collect();
        Ok(problem)
    }

    fn room(&self, pool: usize) -> Option<u64> {
        let Self { rig, options, .. } = *self;
        // The CPU computes from the mapped file, so a lone model needn't fit in main memory.
        let is_plain = self.members.len() == 1 && options.reserve.is_empty() && !options.upcast;
        let total = rig.profiles[pool].info.memory_bytes;
        if pool >= rig.listed {
            // A share of the experts is copied out of the file, and so must leave the rest of the machine some room.
            return (total > 0).then_some(total / 4 * 3);
        }
        if total == 0 || (rig.is_host(pool) && is_plain) {
            return None;
        }
        let sharers = || (0..rig.listed).filter(|&device| rig.pool(device) == rig.pool(pool));
        let overhead: u64 = sharers().map(|device| rig.profiles[device].overhead_bytes).sum();
        let reserve = sharers().map(|device| self.reserves[device]).max().unwrap_or(0);
        Some(total.saturating_sub(overhead).saturating_sub(reserve))
    }

    /// By pool: the bytes by which `needs`, which are by device, pass its room.
    pub fn overflows(&self, needs: &[u64]) -> Vec<u64> {
        let mut pooled = vec![0u64; needs.len()];
        for (device, &need) in needs.iter().enumerate() {
            let pool = &mut pooled[self.rig.pool(device)];
            *pool = pool.saturating_add(need);
        }
        let over = |(need, room): (u64, &Option<u64>)| room.map_or(0, |room| need.saturating_sub(room));
        pooled.into_iter().zip(&self.rooms).map(over).collect()
    }

    /// What an allocation of `bytes` takes from a device.
    pub fn allocated(&self, device: usize, bytes: u64) -> u64 {
        if self.rig.is_host(device) { bytes } else { bytes.div_ceil(PAGE).saturating_mul(PAGE) }
    }

    /// The type that a conversion gives a member's matrices on a device, or `None` for their own.
    pub fn matrix_type(&self, member: &Member, device: usize, conversion: Conversion) -> Option<DType> {
        let pinned = |types: &[Option<DType>], quant| types.get(device).copied().flatten().or(quant);
        match (&member.workload.settled, conversion) {
            (Some(settled), _) => pinned(&settled.options.slice_types, settled.options.quant),
            (None, Conversion::Keep) => pinned(&self.options.slice_types, self.options.quant),
            (None, Conversion::Narrow(dtype)) => (dtype.bits_per_value() < member.bits).then_some(dtype),
            (None, Conversion::Widen) => member.is_fp8.then_some(DType::BF16),
        }
    }

    /// How a choice places a member.
    pub fn place_options(&self, member: &Member, choice: &Choice) -> PlaceOptions {
        if let Some(settled) = &member.workload.settled {
            return settled.options.clone();
        }
        let mut options = self.options.pinned(self.rig.listed);
        options.mode = choice.mode;
        options.shares.clone_from(&choice.shares);
        if choice.shares[options.main] == 0.0 {
            options.main = choice.shares.iter().position(|&share| share > 0.0).unwrap_or(0);
        }
        if !self.options.pins_types() {
            let types = choice
                .conversions
                .iter()
                .enumerate()
                .map(|(at, &conversion)| self.matrix_type(member, at, conversion));
            options.slice_types = types.collect();
        }
        if !member.shares_tensors {
            options.host_layers = choice.on_host.layers.min(member.layers);
        }
        // A pin that no model has a use for is passed on, so that placement says so.
        let is_wanted = member.has_experts() || !self.members.iter().any(Member::has_experts);
        if is_wanted && (!member.shares_tensors || self.options.host_experts.is_some()) {
            options.host_experts = choice.on_host.experts.min(member.layers - options.host_layers);
            // A CPU that has all the experts may as well read them from the file.
            let is_shared = choice.spreads_experts && (1..member.layers).contains(&options.host_experts);
            options.expert_host = is_shared.then_some(self.rig.machine.host);
        }
        options
    }

    /// The layers that the user keeps off the devices.
    pub fn pinned_host_layers(&self) -> usize {
        let layers = self.members.iter().map(|member| member.layers).max().unwrap_or(0);
        self.options.card_layers.map_or(0, |most| layers.saturating_sub(most))
    }
}

impl Member<'_> {
    pub fn has_experts(&self) -> bool {
        self.is_experts.contains(&true)
    }
}

fn members(workloads: &[Workload]) -> Vec<Member<'_>> {
    let mut known: HashMap<_, (usize, usize)> = HashMap::new();
    let mut members: Vec<Member> = Vec::new();
    for (index, workload) in workloads.iter().enumerate() {
        let specs = workload.decode.tensors();
        let originals = specs.iter().enumerate().map(|(tensor, spec)| {
            let origin = workload.origins.get(&spec.name).filter(|_| spec.role != Role::State)?;
            let key = (origin, &spec.name, spec.dtype, spec.shape, spec.role);
            Some(*known.entry(key).or_insert((index, tensor))).filter(|&(owner, _)| owner != index)
        });
        let originals: Vec<_> = originals.collect();
        originals.iter().flatten().for_each(|&(owner, _)| members[owner].shares_tensors = true);

        let matrices = || specs.iter().filter(|spec| spec.role == Role::Matrix);
        let values: f64 = matrices().map(|spec| spec.shape.elements() as f64).sum();
        let bits: f64 =
            matrices().map(|spec| spec.shape.elements() as f64 * spec.dtype.bits_per_value()).sum();
        let mut layers: Vec<_> = specs.iter().filter_map(|spec| spec.layer).collect();
        layers.sort_unstable();
        layers.dedup();
        members.push(Member {
            workload,
            layers: layers.len(),
            bits: bits / values.max(1.0),
            is_fp8: matrices().any(|spec| spec.dtype.is_fp8()),
            shares_tensors: originals.iter().any(Option::is_some),
            originals,
            reads: weights_read(&workload.decode),
            is_experts: sched::expert_uses(&workload.decode).iter().map(Option::is_some).collect(),
        });
    }
    members
}

fn weights_read(graph: &Graph) -> Vec<f64> {
    let (mut reads, experts) = (vec![0.0; graph.tensors.len()], sched::expert_uses(graph));
    for (node, is_live) in graph.nodes.iter().zip(sched::live_nodes(graph)) {
        if let Kind::Tensor(tensor) = node.kind
            && is_live
            && !matches!(graph.tensors[tensor].role, Role::State | Role::Embedding)
        {
            reads[tensor] = experts[tensor].map_or(1.0, |own| own.chosen);
        }
    }
    reads
}
