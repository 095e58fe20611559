//! The last step: with the cuts settled, each device's slices get types of their own, to use up its room.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{Found, Search, extrapolate::Figures};
use crate::plan::candidate::{Candidate, Holding};
use crate::plan::mix::{self, Piece};
use crate::plan::problem::{Conversion, PAGE};
use crate::plan::quality;
use crate::{BufferType, DeviceId, Part, Result, Role, SplitMode};

/// How often budgets are cut back, if the types that they buy overflow or miss the target.
const TRIES: usize = 8;
/// How much other types may add to a scratch, as a part of it.
const SCRATCH_MARGIN: f64 = 0.1;

/// What one device has of one matrix.
struct Holder {
    model: usize,
    tensor: usize,
    /// The device's position. Main memory follows the devices.
    position: usize,
    parts: Vec<Part>,
}

/// What there is to spend.
#[derive(Clone)]
enum Budget {
    /// By listed device: the bytes beyond those that its matrices take now.
    Spare(Vec<f64>),
    /// Each model's mean size.
    Bits(f64),
}

/// One way to choose the slices' types.
struct Way {
    budget: Budget,
    /// Whether one device has the neurons of a block that matter most.
    favours: bool,
}

impl Search<'_> {
    /// `found` with the best types that its devices have room for, or that its pinned size allows, unless it has them.
    ///
    /// Filling every device may leave the others waiting for one, and so may a finer type for the neurons that matter
    /// most. So each is tried both ways, and [`quality::cost`] decides.
    pub(super) fn filled(&self, found: &Found) -> Result<Option<Found>> {
        let (problem, options, own) = (self.problem, self.problem.options, &*found.candidate);
        let is_open = matches!(found.strategy.conversion, Conversion::Narrow(level)
            if problem.levels[level] < mix::enough_bits(&options.allowed_types));
        let figures = self.figures(found)?;
        let budgets = match options.bits {
            Some(bits) => vec![Budget::Bits(bits)],
            None if is_open && figures.seconds <= self.goal().most_seconds => {
                [false, true].map(|keeps_pace| Budget::Spare(self.spare(own, &figures, keeps_pace))).into()
            }
            None => return Ok(None),
        };
        let (holders, mut ways) = (self.holders(own), Vec::new());
        let may_favour = problem.members.iter().any(|member| !member.blocks.is_empty());
        // Only a schedule shows what favouring costs, and on many devices only the likeliest way gets one.
        for favours in [false].into_iter().chain((may_favour && !self.extrapolates).then_some(true)) {
            for budget in &budgets {
                let way = Way { budget: budget.clone(), favours };
                ways.push((self.retyped(own, &holders, &way)?, way));
            }
        }
        let request = figures.seconds + figures.prompt;
        let likely = |it: &Candidate| {
            quality::cost(request + it.roofline_seconds() - own.roofline_seconds(), it.bits, it.error)
        };
        ways.sort_by(|a, b| likely(&a.0).total_cmp(&likely(&b.0)));
        ways.dedup_by_key(|way| way.0.signature);
        ways.truncate(if self.extrapolates { 1 } else { usize::MAX });

        // Slices that have fallen back to wider types may have taken `found` past a pinned size.
        let is_rival = options.bits.is_some_and(|bits| own.bits <= bits);
        let (mut least, mut best) = (if is_rival { likely(own) } else { f64::INFINITY }, None);
        for way in ways.into_iter().filter(|way| way.0.signature != own.signature) {
            let Some(other) = self.cut_back((own, &figures), &holders, way)? else { continue };
            let request = other.seconds(problem)? + other.prompt_seconds(problem)?;
            let cost = quality::cost(request, other.bits, other.error);
            if cost < least && (!is_open || other.error < own.error) {
                (least, best) = (cost, Some(other));
            }
        }
        Ok(best.map(|best| Found { candidate: Rc::new(best), ..found.clone() }))
    }

    /// What a way has made of `own`, with smaller budgets if it overflows or misses the target.
    fn cut_back(
        &self,
        (own, figures): (&Candidate, &Figures),
        holders: &[Holder],
        (mut candidate, mut way): (Candidate, Way),
    ) -> Result<Option<Candidate>> {
        let problem = self.problem;
        let mut scratch: Vec<_> =
            figures.needs.iter().zip(&own.stored).map(|(need, stored)| need - stored).collect();
        let overflows = |candidate: &Candidate, scratch: &[u64]| {
            let needs: Vec<_> =
                candidate.stored.iter().zip(scratch).map(|(stored, scratch)| stored + scratch).collect();
            problem.overflows(&needs)
        };
        for _ in 0..TRIES {
            // Padding shows without a schedule.
            let mut is_late = false;
            if overflows(&candidate, &scratch).iter().all(|&bytes| bytes == 0) {
                scratch = candidate.scratch(problem)?;
                is_late = candidate.seconds(problem)? > self.goal().most_seconds.max(figures.seconds);
            }
            let overflows = overflows(&candidate, &scratch);
            if !is_late && overflows.iter().all(|&bytes| bytes == 0) {
                return Ok(Some(candidate));
            }
            let Budget::Spare(spare) = &mut way.budget else { break };
            for (device, spare) in spare.iter_mut().enumerate() {
                let over = overflows[problem.rig.pool(device)] as f64;
                *spare = if is_late { *spare / 2.0 } else { *spare - 1.5 * over };
            }
            candidate = self.retyped(own, holders, &way)?;
        }
        Ok(None)
    }

    /// By listed device: the further bytes that it has room and time for. If it `keeps_pace`, it is to read for no longer
    /// than the slowest does now.
    fn spare(&self, candidate: &Candidate, figures: &Figures, keeps_pace: bool) -> Vec<f64> {
        let (problem, rig) = (self.problem, self.problem.rig);
        // A second try would take another schedule, which on many devices is worth more than some room.
        let margin = if self.extrapolates { SCRATCH_MARGIN } else { 0.0 };
        let need = |device: usize| {
            figures.needs[device]
                + (margin * (figures.needs[device] - candidate.stored[device]) as f64) as u64
        };
        let sum = |device: usize, of: fn(&Holding) -> u64| {
            candidate.models.iter().map(|model| of(&model.holdings[device]) as f64).sum::<f64>()
        };
        let seconds = |device| sum(device, |own| own.read) / rig.bandwidth(device);
        let used: Vec<_> = (0..rig.listed).filter(|&device| seconds(device) > 0.0).collect();
        let slowest = used.iter().map(|&device| seconds(device)).fold(0.0, f64::max);
        let slack = self.goal().most_seconds - figures.seconds;
        let take_turns = candidate.models[0].options.mode == SplitMode::Layer;
        let spare = |device: usize| {
            let sharers: Vec<_> = used.iter().filter(|&&other| rig.pool(other) == rig.pool(device)).collect();
            let need: u64 = sharers.iter().map(|&&sharer| need(sharer)).sum();
            let room =
                problem.rooms[device].unwrap_or(u64::MAX).saturating_sub(need) / sharers.len().max(1) as u64;
            let time = match take_turns {
                true => slack / used.len() as f64,
                false => slowest - seconds(device) + slack,
            };
            let time = if keeps_pace { time.min(slowest - seconds(device)) } else { time };
            let held_for_each_read = sum(device, |own| own.weights) / sum(device, |own| own.read).max(1.0);
            f64::min((room / PAGE * PAGE) as f64, time * rig.bandwidth(device) * held_for_each_read)
        };
        (0..rig.listed).map(|device| if used.contains(&device) { spare(device) } else { 0.0 }).collect()
    }

    /// All that is open to conversion.
    fn holders(&self, candidate: &Candidate) -> Vec<Holder> {
        let (problem, listed) = (self.problem, self.problem.rig.listed);
        let mut all: BTreeMap<_, Vec<Part>> = BTreeMap::new();
        for (model, (member, placed)) in problem.members.iter().zip(&candidate.models).enumerate() {
            if member.workload.settled.is_some() || placed.options.matrix_types.is_empty() {
                continue;
            }
            let specs = placed.placement.tensors().iter().enumerate();
            for (tensor, spec) in
                specs.filter(|it| it.1.role == Role::Matrix && member.originals[it.0].is_none())
            {
                for part in problem.rig.machine.parts(spec) {
                    let has_share =
                        placed.options.shares.get(part.device.0).is_some_and(|&share| share > 0.0);
                    let position = if has_share && spec.buffer != Some(BufferType::Host) {
                        part.device.0
                    } else {
                        listed
                    };
                    if position < listed || problem.options.bits.is_some() {
                        all.entry((model, tensor, position)).or_default().push(part);
                    }
                }
            }
        }
        all.into_iter()
            .map(|((model, tensor, position), parts)| Holder { model, tensor, position, parts })
            .collect()
    }

    /// The candidate with the same cuts and new types.
    fn retyped(&self, candidate: &Candidate, holders: &[Holder], way: &Way) -> Result<Candidate> {
        let problem = self.problem;
        let (mut budgets, pinned) = match &way.budget {
            Budget::Spare(spare) => (spare.clone(), None),
            &Budget::Bits(bits) => (vec![0.0; problem.members.len()], Some(bits)),
        };
        let mut most = vec![0.0; budgets.len()];
        let emphases = problem.members.iter().zip(&candidate.models).map(|(member, placed)| {
            let blocks = member.blocks.iter().enumerate().filter(|_| way.favours);
            blocks.flat_map(|(turn, block)| block.favouring(placed.placement.tensors(), turn)).collect()
        });
        let emphases: Vec<BTreeMap<(usize, DeviceId), f64>> = emphases.collect();
        let mut pieces = Vec::new();
        for Holder { model, tensor, position, parts } in holders {
            let (member, allowed) = (&problem.members[*model], &problem.options.allowed_types);
            let values = |part: &Part| part.shape.elements() as f64;
            let row_lens: Vec<_> = parts.iter().map(|part| part.shape[0]).collect();
            let source = (*tensor, &member.workload.decode.tensors()[*tensor]);
            let mut piece =
                Piece::new(&member.errors, source, &row_lens, parts.iter().map(values).sum(), allowed);
            piece.purse = if pinned.is_some() { *model } else { *position };
            piece.emphasis = member.errors.of_experts(*tensor, parts[0].matrices.clone())
                * emphases[*model].get(&(*tensor, parts[0].device)).unwrap_or(&1.0);
            let bits = |part: &Part| pinned.unwrap_or(part.dtype.bits_per_value());
            budgets[piece.purse] += parts.iter().map(|part| values(part) * bits(part) / 8.0).sum::<f64>();
            most[piece.purse] += piece.values * pinned.unwrap_or(mix::enough_bits(allowed)) / 8.0;
            pieces.push(piece);
        }
        budgets.iter_mut().zip(most).for_each(|(budget, most)| *budget = budget.min(most));

        let mut options: Vec<_> = candidate.models.iter().map(|placed| placed.options.clone()).collect();
        for (holder, dtype) in holders.iter().zip(mix::spend(&pieces, &budgets)) {
            let name = &problem.members[holder.model].workload.decode.tensors()[holder.tensor].name;
            let types = Arc::make_mut(&mut options[holder.model].matrix_types).get_mut(name);
            types.and_then(|types| types.get_mut(holder.position)).into_iter().for_each(|own| *own = dtype);
        }
        Candidate::new(problem, options)
    }
}
