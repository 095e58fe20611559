//! The search against trying every candidate with one type on each card, one pinned plan at a time.

use piebald::{DType, PlaceOptions, SplitMode, place};

use super::*;
use crate::support::{Random, header::LARGE};

/// A candidate that fits.
#[derive(Clone, Copy, Debug)]
struct Candidate {
    keeps_types: bool,
    error: f64,
    speed: f64,
    request: f64,
    bits: f64,
    /// The mode, and whether the first card is used.
    layout: (SplitMode, bool),
}

/// Every mode, share and pair of types on two cards. Shares that place every tensor alike are tried once.
fn every_candidate(
    model: &Workload,
    layers: usize,
    rig: &Rig,
    free_mib: [u64; 2],
    types: &[DType],
) -> Vec<Candidate> {
    let choices = || types.iter().copied().map(Some).chain([None]);
    let pairs: Vec<_> =
        choices().flat_map(|first| choices().map(move |second| vec![first, second])).collect();
    let layouts = [(SplitMode::Layer, layers), (SplitMode::Row, 200), (SplitMode::Tensor, 200)];
    let mut candidates = Vec::new();
    for ((mode, grid), slice_types) in
        layouts.into_iter().flat_map(|layout| pairs.iter().map(move |pair| (layout, pair)))
    {
        let mut previous = Vec::new();
        for first in 0..=grid {
            let mut pins = PlaceOptions::new(mode, rig.devices());
            (pins.shares, pins.slice_types) =
                (vec![first as f64, (grid - first) as f64], slice_types.clone());
            let placement = place(&model.decode, &pins).unwrap();
            let is_too_large =
                placement.loads().iter().zip(free_mib).any(|(load, mib)| load.weight_bytes > mib * MIB);
            if is_too_large
                || std::mem::replace(&mut previous, placement.tensors().to_vec()) == placement.tensors()
            {
                continue;
            }
            let pinned = options(|options| {
                (options.mode, options.shares, options.slice_types) =
                    (Some(mode), pins.shares, pins.slice_types);
                options.reserve = vec![0; 2];
            });
            let plan = plan(std::slice::from_ref(model), rig, &pinned).ok();
            candidates.extend(plan.filter(|plan| plan.models[0].options.host_layers == 0).map(|plan| {
                Candidate {
                    keeps_types: slice_types.iter().all(Option::is_none),
                    error: plan.weight_error,
                    speed: plan.prediction.decode_tps,
                    request: request_seconds(&plan),
                    bits: plan.models[0].bits,
                    layout: (if first % grid == 0 { SplitMode::None } else { mode }, first > 0),
                }
            }));
        }
    }
    // Bytes beyond those of `q8_0` are spent only to keep the model as it is.
    candidates.retain(|candidate| candidate.keeps_types || candidate.bits <= 8.5);
    candidates.sort_by_key(|candidate| (candidate.layout.0 as u8, candidate.layout.1));
    candidates
}

const Q8_0_ERROR: f64 = 0.0054 * 0.0054;

fn cost(request: f64, bits: f64, error: f64) -> f64 {
    request / bits * 1.5f64.powf((error + Q8_0_ERROR).log(4.0))
}

/// The rule that docs/planning.md states.
fn best_of(candidates: &[Candidate], target: Option<f64>) -> Option<Candidate> {
    let finest = finest_of(candidates, target.unwrap_or(0.0))?;
    let rivals = candidates.chunk_by(|a, b| a.layout == b.layout).filter_map(|alike| finest_of(alike, 0.0));
    let rivals =
        rivals.filter(|rival| target.is_none() && rival.error > 1.05 * finest.error + 0.05 * Q8_0_ERROR);
    let cost = |it: &Candidate| cost(it.request, it.bits, it.error);
    rivals.chain([finest]).min_by(|a, b| cost(a).total_cmp(&cost(b)))
}

fn finest_of(candidates: &[Candidate], target: f64) -> Option<Candidate> {
    let mut pool: Vec<_> = candidates.iter().filter(|candidate| candidate.speed >= target).collect();
    if pool.iter().any(|candidate| candidate.keeps_types) {
        pool.retain(|candidate| candidate.keeps_types);
    } else {
        let least = pool.iter().map(|candidate| candidate.error).fold(f64::INFINITY, f64::min);
        pool.retain(|candidate| candidate.error <= 1.05 * least + 0.05 * Q8_0_ERROR);
    }
    let fastest = || candidates.iter().max_by(|a, b| a.speed.total_cmp(&b.speed));
    pool.into_iter().min_by(|a, b| a.request.total_cmp(&b.request)).or_else(fastest).copied()
}

/// Plans with no target, with one that only some candidates reach, and with one that none does. A plan that keeps its
/// types must be within `tolerance` of the best, and one that mixes them at least as good. Gives the plans.
fn compare(header: Header, cards: [Card; 2], links: [f64; 3], types: &[DType], tolerance: f64) -> Vec<Plan> {
    let (model, rig) = (workload(header, 16), Rig::parse(&rig_text(&cards, links), "auto").unwrap());
    let candidates = every_candidate(&model, header.layers, &rig, cards.map(|card| card.free_mib), types);
    let fastest = candidates.iter().map(|candidate| candidate.speed).fold(1.0, f64::max);
    let plans = [None, Some(0.9 * fastest), Some(1.1 * fastest)].map(|target| {
        let plan = planned(&model, &rig, |options| {
            (options.allowed_types, options.reserve, options.target_tps) = (types.into(), vec![0; 2], target);
        });
        println!("{} with {:?}", plan.mode, plan.models[0].types());
        let case = format!("{header:?} on {cards:?} with {links:?}, aiming at {target:?}:\n{plan}");
        let Some(best) = best_of(&candidates, target) else {
            assert!(plan.models[0].options.host_layers > 0, "{case}");
            return plan;
        };
        assert_eq!(plan.models[0].options.host_layers, 0, "{case}");
        assert_eq!(plan.reaches_target, best.speed >= target.unwrap_or(0.0), "{case}");
        let (request, own) = (request_seconds(&plan), &plan.models[0]);
        let is_good = match target {
            _ if !plan.reaches_target => (plan.prediction.decode_tps / best.speed - 1.0).abs() <= tolerance,
            _ if own.summary.is_none() => {
                best.keeps_types && (request / best.request - 1.0).abs() <= tolerance
            }
            Some(_) => !best.keeps_types && plan.weight_error <= 1.05 * best.error,
            None => {
                cost(request, own.bits, plan.weight_error) <= 1.01 * cost(best.request, best.bits, best.error)
            }
        };
        assert!(is_good, "{best:?} is best for {case}");
        plan
    });
    plans.into()
}

#[test]
fn small_plans_are_as_good_as_an_exhaustive_search() {
    let mut plans = Vec::new();
    for seed in 0..seeds(4) {
        let mut random = Random::new(seed);
        let (width, head_size) = ([512, 768, 1024][random.below(3)], 64);
        let (heads, layers) = (width / head_size, 2 + random.below(2));
        let feed_forward = 256 * (3 + random.below(6));
        let kv_heads = heads / [1, 2, 4][random.below(3)];
        let header = Header {
            layers,
            width,
            feed_forward,
            heads,
            kv_heads,
            head_size,
            vocabulary: 256,
            dtype: DType::F16,
            ..LARGE
        };
        let f16_mib = ((2 * layers * width * (3 * feed_forward + 3 * width)) >> 20) as u64;
        let scarcity = [100, 50, 30, 22][seed as usize % 4];
        let cards = [0, 1].map(|_| {
            card(
                8 + f16_mib * (scarcity / 2 + random.below(scarcity)) as u64 / 100,
                40.0 + random.below(400) as f64,
            )
        });
        let links =
            [2 + random.below(20), 1 + random.below(20), 1 + random.below(6)].map(|figure| figure as f64);
        plans.extend(compare(header, cards, links, &[DType::Q8_0, DType::Q4_K], 1e-9));
    }
    // The cases are worth little unless they differ.
    assert!(plans.iter().any(|plan| plan.mode != plans[0].mode), "every case chose {}", plans[0].mode);
    assert!(plans.iter().any(|plan| plan.mode != SplitMode::None && plan.models[0].types().len() > 1));
}

#[test]
fn the_quick_search_of_a_larger_model_comes_close() {
    let header = Header { layers: 8, vocabulary: 32_000, ..LARGE };
    compare(header, [card(1200, 427.0), card(850, 345.0)], USUAL_LINKS, &[DType::Q4_K], 0.01);
}
