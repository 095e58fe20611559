//! Plans that a user would choose: fast for a whole request, and with no great loss of speed for a little quality.

use piebald::{DType, SplitMode};

use super::*;
use crate::support::{Random, header::LARGE};

/// A quarter of Llama 3's 8B.
const SMALL: Header = Header {
    layers: 8,
    width: 4096,
    feed_forward: 14336,
    heads: 32,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 32_000,
    dtype: DType::Q8_0,
    ..LARGE
};

fn warns(plan: &Plan, phrase: &str) -> bool {
    plan.warnings.iter().any(|warning| warning.contains(phrase))
}

#[test]
fn a_second_card_that_costs_the_prompt_more_than_it_gains_is_left_idle() {
    let old = Card { capability: "7.5", ..card(5800, 300.0) };
    let text =
        rig_text(&[card(23_900, 850.0), old], USUAL_LINKS).replacen("= 28", "= 82", 1).replace("= 28", "= 6");
    let (model, rig) =
        (workload(Header { dtype: DType::Q4_0, ..SMALL }, 4096), Rig::parse(&text, "auto").unwrap());
    let (plan, split) =
        (planned(&model, &rig, |_| ()), planned(&model, &rig, |it| it.mode = Some(SplitMode::Tensor)));
    assert!(
        plan.mode == SplitMode::None && request_seconds(&plan) < request_seconds(&split),
        "{plan}{split}"
    );
    assert!(split.prediction.decode_tps > plan.prediction.decode_tps, "{plan}{split}");
}

#[test]
fn a_very_slow_card_is_not_worth_a_finer_type() {
    let (model, rig) = (workload(SMALL, 4096), rig(&[card(2050, 450.0), card(500, 15.0)]));
    let plan = planned(&model, &rig, |_| ());
    assert!(plan.mode == SplitMode::None && plan.models[0].types() == [DType::Q8_0, DType::Q6_K], "{plan}");
    assert!(
        warns(&plan, "finer but slower plan was passed over: --devices cuda:0,cuda:1 --split-mode"),
        "{:?}",
        plan.warnings
    );
    let kept = planned(&model, &rig, |options| options.allowed_types.clear());
    assert!(
        kept.models[0].types() == [DType::Q8_0] && request_seconds(&kept) > 2.0 * request_seconds(&plan),
        "{kept}"
    );
}

#[test]
fn a_far_finer_plan_is_not_said_to_have_no_error() {
    let model = workload(Header { dtype: DType::F16, ..SMALL }, 4096);
    let plan = planned(&model, &rig(&[card(2800, 450.0), card(1800, 15.0)]), |_| ());
    assert!(warns(&plan, "16.00 bits a weight, with under a hundredth of the"), "{:?}", plan.warnings);
}

#[test]
fn a_long_context_does_not_cost_tensor_mode() {
    let model = workload(
        Header { architecture: "qwen35", dtype: DType::Q8_0, layers: 16, vocabulary: 62_080, ..LARGE },
        262_144,
    );
    let plan = planned(&model, &rig(&[card(4200, 427.0), card(3400, 345.0)]), |_| ());
    assert_eq!(plan.mode, SplitMode::Tensor, "{plan}");
}

#[test]
fn pinned_shares_do_not_cost_tensor_mode() {
    for context in [4096, 20_480, 65_536] {
        let model = workload(Header { architecture: "qwen35", dtype: DType::Q8_0, ..LARGE }, context);
        let plan = planned(&model, &reference_rig(), |options| options.shares = vec![1.0, 1.0]);
        let points_to_row =
            warns(&plan, "coarser plan was passed over: --devices cuda:0,cuda:1 --split-mode row");
        assert!(plan.mode == SplitMode::Tensor && !points_to_row, "{plan}{:?}", plan.warnings);
    }
}

#[test]
fn the_cpu_stands_in_for_a_card_that_is_slower() {
    let model = workload(Header { dtype: DType::Q3_K, feed_forward: 28_672, ..SMALL }, 256);
    let plan = planned(&model, &rig(&[card(1400, 450.0), card(800, 2.0)]), |_| ());
    assert!(plan.devices[1].weight_bytes == 0 && warns(&plan, "cards that are worth using"), "{plan}");
}

#[test]
fn adding_a_card_never_loses_both_ways_nor_half_the_speed_in_silence() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..seeds(12) {
        let mut random = Random::new(seed);
        let dtype = [DType::F16, DType::Q8_0, DType::Q5_K][random.below(3)];
        let model = workload(Header { layers: 4, dtype, ..SMALL }, [1024, 16_384][random.below(2)]);
        let links = [1 + random.below(20), 5 + random.below(20), 5].map(|figure| figure as f64);
        let cards: Vec<_> = (0..2 + random.below(3))
            .map(|_| card(350 + random.below(700) as u64, 12.0 * 1.5f64.powi(random.below(12) as i32)))
            .collect();
        let plan_of = |count: usize| {
            let rig = Rig::parse(&rig_text(&cards[..count], links), "auto").unwrap();
            plan(std::slice::from_ref(&model), &rig, &PlanOptions::default()).ok()
        };
        let plans: Vec<_> = (1..=cards.len()).filter_map(plan_of).collect();
        for pair in plans.windows(2) {
            let [before, after] = [&pair[0], &pair[1]];
            let case = format!("seed {seed}:\n{before}\n{after}{:?}", after.warnings);
            let slowdown = request_seconds(after) / request_seconds(before);
            // The search stops short of the very best, by up to 1%.
            let is_slower = slowdown > 1.01;
            assert!(!is_slower || after.weight_error < before.weight_error, "{case}");
            let is_halved = slowdown.max(before.prediction.decode_tps / after.prediction.decode_tps) >= 2.0;
            assert!(!is_halved || warns(after, "faster but coarser"), "{case}");
            outcomes.insert((is_slower, is_halved));
        }
    }
    assert!(outcomes.contains(&(false, false)) && outcomes.contains(&(true, true)), "{outcomes:?}");
}
