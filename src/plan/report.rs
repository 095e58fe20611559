//! A finished plan: where everything goes, what each device needs, and how fast it should run.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::candidate::{Candidate, Placed};
use super::print::Size;
use super::problem::{PAGE, Problem};
use super::search::Found;
use super::{Basis, TypeSummary, Workload, quality};
use crate::{DType, DeviceId, Error, Exchange, PlaceOptions, Placement, Result, Role, SplitMode};

/// A split that reads a prompt more slowly than this, against its baseline, earns a warning.
const PREFILL_TOLERANCE: f64 = 0.95;

/// How some models fit on a rig together. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The split mode.
    pub mode: SplitMode,
    /// What to [compile](crate::CompileOptions::exchange) with: what was asked for, except that
    /// [`Auto`](Exchange::Auto) becomes [`Copy`](Exchange::Copy) where copies are faster, or are all
    /// that works.
    pub exchange: Exchange,
    /// The listed devices, then the CPU if it is not among them and gets layers or experts.
    pub devices: Vec<DeviceBudget>,
    /// One for each workload, in their order.
    pub models: Vec<ModelPlan>,
    /// The speed of taking one token, or one batch, from each model in turn.
    pub prediction: Prediction,
    /// The expected mean squared error of the layers' matrices, relative to their variance, and weighted by their
    /// measured costs if they have any. It ranks plans, and is no measure of a model's quality.
    pub weight_error: f64,
    /// False if no plan reaches the target. This one is then the fastest there is.
    pub reaches_target: bool,
    /// What the user should know, beyond the warnings of each model's placement.
    pub warnings: Vec<String>,
    /// The best plan in each other mode that fits, if they were asked for.
    pub alternatives: Vec<Plan>,
}

/// What a plan puts on one device, in bytes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceBudget {
    /// How device lists name it.
    pub id: String,
    /// The product's name.
    pub name: String,
    /// The fraction of the values of the layers' matrices that it has.
    pub share: f64,
    /// Their types, the one with the most bytes first.
    pub types: Vec<DType>,
    /// Weights, at their stored sizes. A shared tensor counts once.
    pub weight_bytes: u64,
    /// KV caches and other state.
    pub state_bytes: u64,
    /// The scratch of every graph.
    pub scratch_bytes: u64,
    /// The card's context, and on an open card whatever else was using it.
    pub overhead_bytes: u64,
    /// The most that will be in use: the four above, with allocations rounded up as the device does.
    pub total_bytes: u64,
    /// What the plan had to leave free.
    pub reserve_bytes: u64,
    /// What the device has.
    pub memory_bytes: u64,
    /// The weights that it reads for each token.
    pub read_bytes: u64,
    /// The bandwidth that was planned with, in GB/s.
    pub bandwidth_gbs: f64,
    /// Where that figure comes from.
    pub basis: Basis,
}

/// Why a model's matrices have the types that they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TypeReason {
    /// They are the file's, or the user's.
    Declared,
    /// The planner chose them for this model: narrower to fit or to reach the target, or wider on request.
    Fitted,
    /// The model would have other types if it were alone.
    Forced,
}

impl TypeReason {
    /// The lower-case name, as JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Declared => "declared",
            Self::Fitted => "fitted",
            Self::Forced => "forced",
        }
    }
}

/// One model's part of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelPlan {
    /// The workload's name.
    pub name: String,
    /// The choices behind the placement.
    pub options: PlaceOptions,
    /// Where its tensors go.
    pub placement: Placement,
    /// Why its matrices have their types.
    pub reason: TypeReason,
    /// The tensors that are stored once for it and other models, each as its name and another model's position.
    pub shared: Vec<(String, usize)>,
    /// Its speed while the other models are idle.
    pub prediction: Prediction,
    /// The mean bits of a value of its matrices.
    pub bits: f64,
    /// Their types by role, and what those cost, if the planner chose them matrix by matrix.
    pub summary: Option<TypeSummary>,
    weight_error: f64,
}

/// Speeds in tokens per second, from a model of the costs: none is measured. Counts are per decoded token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The speed if reading weights were the only cost.
    pub roofline_tps: f64,
    /// The decode speed with the context half full, which is the average over a whole one.
    pub decode_tps: f64,
    /// The speed of reading the first batch of a prompt.
    pub prefill_tps: f64,
    /// The speed of such batches one after another. It is higher where cards work on successive batches at once.
    pub pipelined_prefill_tps: f64,
    /// For how many seconds of a batch the link carries copies, for the card that works longest.
    pub prefill_link_seconds: f64,
    /// The part of those in which that card works too.
    pub prefill_link_hidden_seconds: f64,
    /// Kernels, on all devices.
    pub kernels: usize,
    /// Calls that start a graph or a kernel on a card.
    pub launches: usize,
    /// The times that a device gets values from others: by a copy, or in its side of an exchange inside a kernel.
    pub exchanges: usize,
}

impl Prediction {
    /// The figures of running each of `parts` in turn.
    fn in_turn(parts: &[Self]) -> Self {
        let speed = |of: fn(&Self) -> f64| parts.iter().map(|part| of(part).recip()).sum::<f64>().recip();
        let time = |of: fn(&Self) -> f64| parts.iter().map(of).sum();
        let count = |of: fn(&Self) -> usize| parts.iter().map(of).sum();
        Self {
            roofline_tps: speed(|part| part.roofline_tps),
            decode_tps: speed(|part| part.decode_tps),
            prefill_tps: speed(|part| part.prefill_tps),
            pipelined_prefill_tps: speed(|part| part.pipelined_prefill_tps),
            prefill_link_seconds: time(|part| part.prefill_link_seconds),
            prefill_link_hidden_seconds: time(|part| part.prefill_link_hidden_seconds),
            kernels: count(|part| part.kernels),
            launches: count(|part| part.launches),
            exchanges: count(|part| part.exchanges),
        }
    }
}

impl ModelPlan {
    /// The types of its matrices on any listed device, in the order of [`DType`].
    pub fn types(&self) -> Vec<DType> {
        let mut types: Vec<_> = self.placement.loads().iter().flat_map(|load| load.types.clone()).collect();
        types.sort_unstable();
        types.dedup();
        types
    }

    /// The names of its [shared](Self::shared) tensors.
    pub fn shared_names(&self) -> BTreeSet<&str> {
        self.shared.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Whether it gives up no more than `other`, a plan of the same model: it has no more whole layers on the CPU, is
    /// converted only if that is, and has about the same error.
    pub fn is_as_fine_as(&self, other: &Self) -> bool {
        self.is_within(1.0, other)
    }

    /// The same, but that its error may be this many `times` as great, if the planner has narrowed `other` too.
    pub fn is_within(&self, times: f64, other: &Self) -> bool {
        let conversions = |Self { options, .. }: &Self| {
            let used = (0..options.devices.len()).filter(|&at| options.shares.get(at) != Some(&0.0));
            used.map(|at| options.slice_types.get(at).copied().flatten()).collect::<BTreeSet<_>>()
        };
        let most_error = quality::tolerated(other.weight_error);
        let is_fine = if other.reason != TypeReason::Declared && other.summary.is_some() {
            self.weight_error <= times * most_error
        } else {
            conversions(self) == conversions(other)
                && (conversions(self).len() == 1 || self.weight_error <= most_error)
        };
        is_fine && self.options.host_layers <= other.options.host_layers
    }

    /// Whether its matrices are as large as those of `other`, a plan of the same model, to within a hundredth.
    pub(super) fn has_size_of(&self, other: &Self) -> bool {
        (self.bits - other.bits).abs() <= 0.01 * other.bits
    }

    fn new(problem: &Problem, candidate: &Candidate, index: usize) -> Result<Self> {
        let (placed, workload) = (&candidate.models[index], problem.members[index].workload);
        let decode = &candidate.decode(problem)?[index];
        let prefill = candidate.prefill(problem)?[index].as_ref().zip(workload.prefill.as_ref());
        let decode_tps = decode.timing.seconds.recip();
        let [prefill_link_seconds, prefill_link_hidden_seconds] =
            prefill.map(|(pass, _)| pass.timing.link_seconds).unwrap_or_default();
        let is_converted =
            !problem.options.pins_types() && placed.options.slice_types.iter().any(Option::is_some);
        let reason = if is_converted { TypeReason::Fitted } else { TypeReason::Declared };
        Ok(Self {
            name: workload.name.clone(),
            options: placed.options.clone(),
            placement: placed.placement.clone(),
            reason: workload.settled.as_ref().map_or(reason, |settled| settled.reason),
            shared: shared_tensors(problem, index),
            weight_error: placed.error,
            bits: placed.bits,
            summary: match &workload.settled {
                Some(settled) => settled.summary.clone(),
                None if placed.options.matrix_types.is_empty() => None,
                None => Some(TypeSummary::new(problem, &problem.members[index], placed)),
            },
            prediction: Prediction {
                roofline_tps: placed.roofline_seconds.recip(),
                decode_tps,
                prefill_tps: prefill
                    .map_or(decode_tps, |(pass, (_, tokens))| *tokens as f64 / pass.timing.seconds),
                pipelined_prefill_tps: prefill
                    .map_or(decode_tps, |(pass, (_, tokens))| *tokens as f64 / pass.timing.period),
                prefill_link_seconds,
                prefill_link_hidden_seconds,
                kernels: decode.timing.kernels,
                launches: decode.timing.launches,
                exchanges: decode.counts.peer_copies + decode.counts.exchange_tasks,
            },
        })
    }
}

/// Each tensor of member `index` that another member has too, once for each such member.
fn shared_tensors(problem: &Problem, index: usize) -> Vec<(String, usize)> {
    let identities = |member: usize| {
        let originals = problem.members[member].originals.iter().enumerate();
        originals.map(move |(tensor, original)| original.unwrap_or((member, tensor)))
    };
    let own: HashSet<_> = identities(index).collect();
    let others = (0..problem.members.len()).filter(|&other| other != index);
    let shared = others.flat_map(|other| {
        let specs = problem.members[other].workload.decode.tensors().iter().zip(identities(other));
        specs.filter(|(_, identity)| own.contains(identity)).map(move |(spec, _)| (spec.name.clone(), other))
    });
    shared.collect()
}

impl Plan {
    pub(super) fn new(problem: &Problem, found: &Found) -> Result<Self> {
        let candidate = &*found.candidate;
        let models = (0..candidate.models.len()).map(|index| ModelPlan::new(problem, candidate, index));
        let models = models.collect::<Result<Vec<_>>>()?;
        let predictions: Vec<_> = models.iter().map(|model| model.prediction).collect();
        let prediction = Prediction::in_turn(&predictions);
        let seconds = candidate.seconds(problem)?;
        Ok(Self {
            mode: models[0].options.mode,
            exchange: problem.compile.exchange,
            devices: budgets(problem, candidate)?,
            warnings: problem
                .members
                .iter()
                .zip(&models)
                .filter_map(|(member, model)| conversion_warning(problem, member.workload, model))
                .chain(exchange_warning(problem, models[0].options.mode))
                .collect(),
            models,
            prediction,
            weight_error: candidate.error,
            reaches_target: problem.options.target_tps.is_none_or(|target| seconds <= target.recip()),
            alternatives: Vec::new(),
        })
    }

    /// Says what a plan that was passed over would gain and lose, and how to get it.
    pub(super) fn point_out(&mut self, other: &Self) {
        let used: Vec<_> =
            other.devices.iter().filter(|it| it.share > 0.0 && it.id != "cpu").map(|it| &*it.id).collect();
        let (bits, is_finer) = (other.models[0].bits, other.weight_error < self.weight_error);
        let (own, theirs) = (self.prediction, other.prediction);
        // Filling the cards may have left this plan the finer one too.
        if !is_finer && theirs.decode_tps <= own.decode_tps && theirs.prefill_tps <= own.prefill_tps {
            return;
        }
        // A pinned mode gives its finest plan, which a coarser one may not be.
        let size = if is_finer || used.len() < 2 { String::new() } else { format!(" --bits {bits:.2}") };
        let ratio = other.weight_error / self.weight_error.max(f64::MIN_POSITIVE);
        let error = match ratio {
            ..0.01 => "under a hundredth of".into(),
            100.0.. => "over a hundred times".into(),
            _ => format!("{ratio:.2} times"),
        };
        let mode = if used.len() > 1 { format!(" --split-mode {}", other.mode) } else { String::new() };
        self.warnings.push(format!(
            "a {} plan was passed over: --devices {}{mode}{size} gives {bits:.2} bits a weight, with {error} \
             the weight error, and a predicted {:.1} tokens/s and {:.0} in prefill, against {:.1} and {:.0}",
            if is_finer { "finer but slower" } else { "faster but coarser" },
            used.join(","),
            theirs.decode_tps,
            theirs.prefill_tps,
            own.decode_tps,
            own.prefill_tps,
        ));
    }

    pub(super) fn compare_prefill(&mut self, baseline: &Self) {
        let (own, theirs) = (self.prediction.prefill_tps, baseline.prediction.prefill_tps);
        if own >= PREFILL_TOLERANCE * theirs {
            return;
        }
        let rival = match baseline.devices.iter().find(|device| device.share > 0.0) {
            Some(device) if baseline.mode == SplitMode::None => format!("{} alone", device.id),
            _ => format!("{} mode", baseline.mode),
        };
        self.warnings.push(format!(
            "this split slows prefill by {:.0}%: a predicted {own:.0} tokens/s, against {theirs:.0} for {rival}",
            100.0 * (1.0 - own / theirs)
        ));
    }
}

fn exchange_warning(problem: &Problem, mode: SplitMode) -> Option<String> {
    let is_unasked = mode == SplitMode::Tensor && problem.options.compile.exchange == Exchange::Auto;
    (is_unasked && problem.rig.exchanges.has_failed).then(|| {
        "the probe found that the cards' kernels can't exchange, so they use copies; probe again for the cause".into()
    })
}

/// Says why the planner narrowed a model, or left layers on the CPU.
fn conversion_warning(problem: &Problem, workload: &Workload, model: &ModelPlan) -> Option<String> {
    let name = &workload.name;
    if model.options.host_layers > problem.pinned_host_layers() {
        let what = if problem.options.pins_types() { "the types asked for" } else { "any allowed type" };
        let is_idle = |device: &DeviceId| model.options.shares.get(device.0) == Some(&0.0);
        let spares_a_card = problem.options.usable(problem.rig.listed).iter().any(is_idle);
        let cards = if spares_a_card { " the cards that are worth using" } else { "" };
        return Some(format!(
            "{name} doesn't fit{cards} in {what}, so some of its layers go to the CPU, which is slow"
        ));
    }
    if let Some(bits) = problem.options.bits.filter(|_| workload.settled.is_none() && model.summary.is_none())
    {
        return Some(format!(
            "{name} has {:.2} bits a weight, so --bits {bits} leaves it as it is",
            model.bits
        ));
    }
    let why = if problem.options.target_tps.is_some() { "fit and approach the target" } else { "fit" };
    (model.reason == TypeReason::Fitted && model.summary.is_some()).then(|| {
        format!(
            "to make {name} {why}, matrices are converted to {:.2} bits a weight, which costs quality",
            model.bits
        )
    })
}

fn budgets(problem: &Problem, candidate: &Candidate) -> Result<Vec<DeviceBudget>> {
    let (rig, scratch) = (problem.rig, candidate.scratch(problem)?);
    let values = |placed: &Placed| {
        let matrices = placed.placement.tensors().iter().filter(|spec| spec.role == Role::Matrix);
        matrices.map(|spec| spec.shape.elements() as f64).sum::<f64>()
    };
    let all_values = candidate.models.iter().map(values).sum::<f64>().max(1.0);
    let budget = |device: usize| {
        let profile = &rig.profiles[device];
        let holdings = || candidate.models.iter().map(|placed| placed.holdings[device]);
        let sum = |bytes: &mut dyn Iterator<Item = u64>| bytes.fold(0, u64::saturating_add);
        let (weight_bytes, state_bytes) =
            (sum(&mut holdings().map(|held| held.weights)), sum(&mut holdings().map(|held| held.state)));
        let (share, types) = matrices_on(problem, candidate, DeviceId(device));
        // Opening several cards tests peer access, with a small allocation on each, used or not.
        let least = if rig.listed > 1 && !rig.is_host(device) { PAGE } else { 0 };
        let stored = candidate.stored[device].max(weight_bytes.saturating_add(state_bytes)).max(least);
        DeviceBudget {
            id: profile.info.id.clone(),
            name: profile.info.name.clone(),
            share: share / all_values,
            types,
            weight_bytes,
            state_bytes,
            scratch_bytes: scratch[device],
            overhead_bytes: profile.overhead_bytes,
            total_bytes: stored.saturating_add(scratch[device] + profile.overhead_bytes),
            reserve_bytes: problem.reserves[device],
            memory_bytes: profile.info.memory_bytes,
            read_bytes: sum(&mut holdings().map(|held| held.read)),
            bandwidth_gbs: profile.speeds.bandwidth_gbs,
            basis: profile.basis,
        }
    };
    let budgets = (0..rig.profiles.len()).map(budget).enumerate();
    Ok(budgets
        .filter(|(device, budget)| *device < rig.listed || budget.weight_bytes > 0)
        .map(|pair| pair.1)
        .collect())
}

/// The values of the layers' matrices on a device, and their types, the one with the most bytes first.
fn matrices_on(problem: &Problem, candidate: &Candidate, device: DeviceId) -> (f64, Vec<DType>) {
    let specs = candidate.models.iter().flat_map(|placed| placed.placement.tensors());
    let parts =
        specs.filter(|spec| spec.role == Role::Matrix).flat_map(|spec| problem.rig.machine.parts(spec));
    let (mut values, mut bytes) = (0.0, BTreeMap::<DType, f64>::new());
    for part in parts.filter(|part| part.device == device) {
        values += part.shape.elements() as f64;
        *bytes.entry(part.dtype).or_default() += part.bytes() as f64;
    }
    let mut types: Vec<_> = bytes.keys().copied().collect();
    types.sort_by(|a, b| bytes[b].total_cmp(&bytes[a]));
    (values, types)
}

/// The refusal for models that don't fit, from the candidate that comes closest.
pub(super) fn shortfall(problem: &Problem, closest: &Candidate) -> Result<Error> {
    let needs = closest.needs(problem)?;
    let overflows = problem.overflows(&needs);
    let shortfalls = problem.rig.profiles.iter().zip(overflows).zip(&problem.rooms);
    let shortfalls = shortfalls
        .filter(|((_, over), _)| *over > 0)
        .map(|((profile, over), room)| (profile.info.id.clone(), over, room.unwrap_or(0)));
    let shortfalls: Vec<_> = shortfalls.collect();
    let lines = shortfalls
        .iter()
        .map(|(id, over, room)| format!("{id} is {} short, with {} free to use", Size(*over), Size(*room)));
    let subject = match &problem.members[..] {
        [only] => format!("{} doesn't fit", only.workload.name),
        _ => "the models don't fit together".into(),
    };
    let effort = if problem.members.iter().any(|member| member.shares_tensors) {
        "in any allowed type, and models that share tensors can't have layers on the CPU"
    } else if problem.members.iter().any(|member| member.workload.settled.is_some()) {
        "as it was planned earlier"
    } else {
        "even with layers on the CPU"
    };
    let is_on_cards = (0..problem.rig.listed).any(|device| !problem.rig.is_host(device));
    let remedy =
        if is_on_cards { ". Try a shorter context, or the CPU alone with --devices cpu" } else { "" };
    Ok(Error::DoesNotFit {
        reason: format!("{subject} {effort}: {}{remedy}", lines.collect::<Vec<_>>().join("; ")),
        shortfalls: shortfalls.into_iter().map(|(id, over, _)| (id, over)).collect(),
    })
}
