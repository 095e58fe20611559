//! What is being solved: the models, each device's room, and what a choice means for each model.

use std::collections::{BTreeMap, HashMap};
use std::{cell::OnceCell, sync::Arc};

use super::mix::{self, Errors};
use super::neurons::Block;
use super::{PlanOptions, Rig, Workload};
use crate::graph::Kind;
use crate::{CompileOptions, DType, Error, Graph, PlaceOptions, Result, Role, SplitMode, sched};

/// Cards hand out memory in pages of this size.
pub(super) const PAGE: u64 = 2 << 20;
/// The default reserve is this part of a card, up to a limit. It covers what the driver takes as it goes, for
/// kernels' code and captured graphs.
const RESERVE_DIVISOR: u64 = 50;
const RESERVE_LIMIT: u64 = 256 << 20;

/// What happens to the layers' matrices, unless the user has pinned that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(super) enum Conversion {
    Keep,
    /// To this one of the problem's `levels`, for the models that have more bits.
    Narrow(usize),
    /// For FP8 models.
    Widen,
}

/// All that the planner decides. The models of a group go by one choice.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Choice {
    pub mode: SplitMode,
    /// By listed device.
    pub shares: Vec<f64>,
    pub conversion: Conversion,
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
    pub errors: Errors,
    /// The feed-forward blocks whose neurons are known to differ in how much they matter.
    pub blocks: Vec<Block>,
    /// By level.
    mixes: Vec<OnceCell<Mix>>,
    /// By tensor: the earlier member and its tensor that this one duplicates, and so isn't stored again.
    pub originals: Vec<Option<(usize, usize)>>,
    pub shares_tensors: bool,
    /// By tensor: the fraction of it that a token reads. An embedding table gives it only a row, experts the chosen
    /// ones, and what drafts use none.
    pub reads: Vec<f64>,
    /// By tensor.
    pub is_experts: Vec<bool>,
}

/// A model's types at one mean size.
struct Mix {
    by_tensor: Vec<DType>,
    by_name: OnceCell<Arc<BTreeMap<String, Vec<DType>>>>,
}

/// The checked arguments of a plan.
pub(super) struct Problem<'a> {
    pub members: Vec<Member<'a>>,
    pub rig: &'a Rig,
    pub options: &'a PlanOptions,
    /// The options' own, with the way to exchange that suits the rig.
    pub compile: CompileOptions,
    /// The mean sizes that matrices may be narrowed to, in bits, the largest first. A pinned one is the only one.
    pub levels: Vec<f64>,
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
        let levels = options.bits.map_or_else(|| mix::levels(&options.allowed_types), |bits| vec![bits]);
        let members = members(workloads, levels.len());
        if let Some(bits) = options.bits {
            for Member { workload, errors, .. } in members.iter().filter(|it| it.workload.settled.is_none()) {
                let specs = workload.decode.tensors();
                mix::check_bits(&workload.name, specs, errors, &options.allowed_types, bits)?;
            }
        }
        let mut problem = Self { members, rig, options, compile, levels, reserves, rooms: Vec::new() };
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

    /// The level that a conversion or a pinned size brings a member down to, if it does.
    fn level(&self, member: &Member, conversion: Conversion) -> Option<usize> {
        let level = if let Conversion::Narrow(level) = conversion {
            Some(level)
        } else {
            self.options.bits.map(|_| 0)
        };
        level.filter(|&level| member.workload.settled.is_none() && self.levels[level] < member.bits)
    }

    fn mix<'m>(&self, member: &'m Member, level: usize) -> &'m Mix {
        member.mixes[level].get_or_init(|| {
            let (specs, allowed) = (member.workload.decode.tensors(), &self.options.allowed_types);
            let by_tensor = mix::whole_types(specs, &member.errors, allowed, self.levels[level]);
            Mix { by_tensor, by_name: OnceCell::new() }
        })
    }

    /// Whether a conversion that the planner is free to choose makes a difference to any model.
    pub fn changes_a_model(&self, conversion: Conversion) -> bool {
        let changes =
            |member: &Member| self.level(member, conversion).is_some() || member.is_widened(conversion);
        !self.options.pins_types() && self.members.iter().any(changes)
    }

    /// The type that a conversion wants for a member's matrix on a device. The member is not settled.
    pub fn matrix_type(
        &self,
        member: &Member,
        tensor: usize,
        device: usize,
        conversion: Conversion,
    ) -> DType {
        match self.level(member, conversion) {
            Some(level) => self.mix(member, level).by_tensor[tensor],
            None if member.is_widened(conversion) => DType::BF16,
            None => {
                let pinned = self.options.slice_types.get(device).copied().flatten().or(self.options.quant);
                pinned.unwrap_or(member.workload.decode.tensors()[tensor].dtype)
            }
        }
    }

    /// Has `options` narrow a member. Main memory is left alone, unless the size is pinned.
    fn narrow(&self, member: &Member, level: usize, options: &mut PlaceOptions) {
        let (mix, listed) = (self.mix(member, level), self.rig.listed);
        let by_name = mix.by_name.get_or_init(|| {
            let holders = listed + usize::from(self.options.bits.is_some());
            let types = member.workload.decode.tensors().iter().zip(&mix.by_tensor);
            let matrices = types.filter(|(spec, _)| spec.role == Role::Matrix);
            Arc::new(matrices.map(|(spec, &dtype)| (spec.name.clone(), vec![dtype; holders])).collect())
        });
        options.matrix_types = by_name.clone();
        // The cuts go by the nearest allowed type below, as does a drafter that is added to this plan.
        let distance = |dtype: &&DType| {
            let below = self.levels[level] - dtype.bits_per_value();
            (below < 0.0, (1024.0 * below.abs()) as u64)
        };
        options.slice_types = vec![self.options.allowed_types.iter().min_by_key(distance).copied(); listed];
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
        if let Some(level) = self.level(member, choice.conversion) {
            self.narrow(member, level, &mut options);
        } else if options.quant.is_none() && options.slice_types.is_empty() {
            options.slice_types =
                vec![member.is_widened(choice.conversion).then_some(DType::BF16); self.rig.listed];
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

    fn is_widened(&self, conversion: Conversion) -> bool {
        conversion == Conversion::Widen && self.is_fp8 && self.workload.settled.is_none()
    }

    /// The mean error of its matrices' values, if each tensor has its one of `types`.
    pub fn mean_error(&self, types: &[DType]) -> f64 {
        let (mut error, mut values) = (0.0, 0.0);
        for (tensor, spec) in self.workload.decode.tensors().iter().enumerate() {
            let own = if spec.role == Role::Matrix { spec.shape.elements() as f64 } else { 0.0 };
            (error, values) = (error + own * self.errors.of(tensor, types[tensor]), values + own);
        }
        error / f64::max(values, 1.0)
    }
}

fn members(workloads: &[Workload], levels: usize) -> Vec<Member<'_>> {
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

        let sources: Vec<_> = specs.iter().map(|spec| spec.dtype).collect();
        let mut layers: Vec<_> = specs.iter().filter_map(|spec| spec.layer).collect();
        layers.sort_unstable();
        layers.dedup();
        members.push(Member {
            workload,
            layers: layers.len(),
            bits: mix::mean_bits(specs, &sources),
            is_fp8: specs.iter().any(|spec| spec.role == Role::Matrix && spec.dtype.is_fp8()),
            errors: Errors::new(specs, &workload.sensitivities),
            blocks: Block::all(workload),
            mixes: (0..levels).map(|_| OnceCell::new()).collect(),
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
