//! A type for each matrix: how bytes are spent, and how full that leaves the cards.

use std::collections::{BTreeMap, HashMap};

use piebald::{
    BufferType, DType, Role, SplitMode, TensorSpec,
    plan::{Sensitivity, TypeReason, choose_types},
};

use super::*;
use crate::support::{
    Random,
    command::{TWO_CARDS, piebald, simulated},
    header::{LARGE, LARGE_MIXTURE},
    tiny::Tiny,
};

const MEDIUM: Header = Header { layers: 8, vocabulary: 32_000, dtype: DType::Q8_0, ..LARGE };
const TYPES: &[DType] = PlanOptions::DEFAULT_TYPES;

fn matrices(dtype: DType, rows: impl IntoIterator<Item = usize>) -> Vec<TensorSpec> {
    let matrix = |(at, rows)| TensorSpec::new(format!("{at:02}"), dtype, [512, rows]).with_role(Role::Matrix);
    rows.into_iter().enumerate().map(matrix).collect()
}

/// Each matrix's cost is its weight, times a quarter for each further bit.
fn measured(weights: impl IntoIterator<Item = f64>) -> HashMap<String, Sensitivity> {
    let sensitivity = |(at, weight): (usize, f64)| {
        let mut own = Sensitivity::default();
        own.costs =
            TYPES[1..].iter().map(|&dtype| (dtype, weight * 0.25f64.powf(dtype.bits_per_value()))).collect();
        (format!("{at:02}"), own)
    };
    weights.into_iter().enumerate().map(sensitivity).collect()
}

fn chosen(specs: &[TensorSpec], known: &HashMap<String, Sensitivity>, bits: f64) -> Vec<DType> {
    choose_types(specs, known, TYPES, bits).unwrap().into_values().collect()
}

#[test]
fn a_size_is_kept_to_and_used_up_and_a_prior_only_spends_what_is_spare() {
    for seed in 0..seeds(40) {
        let mut random = Random::new(seed);
        let specs = matrices(DType::BF16, (0..60).map(|_| 64 << random.below(3)).collect::<Vec<_>>());
        let bits = [3.44 + random.below(500) as f64 / 100.0, 4.5, 5.5][random.below(3)];
        let mut known = measured((0..60).map(|_| f64::from(random.normal()).exp()).collect::<Vec<_>>());
        let mean = |types: &[DType]| {
            let sizes =
                specs.iter().zip(types).map(|(spec, dtype)| spec.shape[1] as f64 * dtype.bits_per_value());
            sizes.sum::<f64>() / specs.iter().map(|spec| spec.shape[1] as f64).sum::<f64>()
        };
        let by_costs = chosen(&specs, &known, bits);
        known.values_mut().for_each(|own| own.prior = std::mem::take(&mut own.costs)[0].1);
        let by_prior = chosen(&specs, &known, bits);
        for types in [&by_costs, &by_prior] {
            assert!((bits - 0.03..=bits).contains(&mean(types)), "seed {seed}: {} for {bits}", mean(types));
        }
        let floor = TYPES.iter().map(|dtype| dtype.bits_per_value()).find(|&own| own <= bits).unwrap();
        assert!(by_prior.iter().all(|dtype| (floor..=8.5).contains(&dtype.bits_per_value())), "seed {seed}");
    }
}

#[test]
fn one_matrix_pays_for_another_only_if_the_gain_is_clear() {
    use DType::{Q4_K, Q5_K, Q6_K};
    let specs = matrices(DType::F16, [256; 2]);
    // Of the error in q5_k, the trade leaves 0.86 in the first case, and 0.27 in the second.
    assert_eq!(chosen(&specs, &measured([1.0, 5.0]), 5.54), [Q5_K; 2]);
    assert_eq!(chosen(&specs, &measured([1.0, 100.0]), 5.54), [Q4_K, Q6_K]);
    assert_eq!(chosen(&specs, &measured([1.5, 1.0]), 5.0), [Q5_K, Q4_K]);
}

#[test]
fn nothing_is_widened_nor_rounded_again_for_a_gain_that_this_would_eat() {
    use DType::{IQ3_S, Q3_K, Q4_K, Q6_K};
    let unknown = HashMap::new();
    // All four in iq4_xs would fit too, at more than twice the error.
    assert_eq!(chosen(&matrices(Q4_K, [256; 4]), &unknown, 4.25), [Q4_K, Q4_K, Q4_K, Q3_K]);
    let mut specs = matrices(Q6_K, [256; 2]);
    specs[0].dtype = IQ3_S;
    assert_eq!(chosen(&specs, &unknown, 12.0), [IQ3_S, Q6_K]);
    assert_eq!(chosen(&specs, &unknown, 4.0), [IQ3_S, Q4_K]);
}

#[test]
fn the_27b_in_q8_0_fills_the_card_that_limits_it() {
    let header = Header { architecture: "qwen35", dtype: DType::Q8_0, ..LARGE };
    for context in [4096, 32_768, 131_072] {
        let plan = planned(&workload(header, context), &reference_rig(), |_| ());
        let filled = plan.devices.iter().map(|card| {
            let usable = card.memory_bytes - card.reserve_bytes - card.overhead_bytes;
            (card.total_bytes - card.overhead_bytes) as f64 / usable as f64
        });
        let filled: Vec<_> = filled.collect();
        println!("{context} tokens: {filled:.4?} at {:.2} bits", plan.models[0].bits);
        assert!(plan.mode == SplitMode::Tensor && filled.iter().all(|&part| part >= 0.97), "{plan}");
        let summary = plan.models[0].summary.as_ref().unwrap();
        assert!(summary.cost < summary.uniform.unwrap().1, "{plan}");
        let finest =
            |role| summary.roles.iter().find(|own| own.role == role).unwrap().types[0].0.bits_per_value();
        assert!(context == 4096 || finest("attn_v") > finest("attn_q"), "{plan}");
    }
}

#[test]
fn a_slow_card_is_filled_no_further_than_keeps_pace() {
    let (model, rig) = (workload(MEDIUM, 1024), rig(&[card(2200, 900.0), card(800, 130.0)]));
    let (plan, finest) =
        (planned(&model, &rig, |_| ()), planned(&model, &rig, |it| it.mode = Some(SplitMode::Tensor)));
    let seconds = |at: usize| plan.devices[at].read_bytes as f64 / plan.devices[at].bandwidth_gbs;
    assert!(plan.mode == SplitMode::Tensor && (0.8..1.25).contains(&(seconds(1) / seconds(0))), "{plan}");
    assert!(finest.models[0].bits > plan.models[0].bits + 0.5, "{plan}{finest}");
    assert!(finest.prediction.decode_tps < 0.7 * plan.prediction.decode_tps, "{plan}{finest}");
}

#[test]
fn a_pinned_size_holds_in_every_mode_and_in_main_memory() {
    let model = workload(MEDIUM, 1024);
    let cramped = rig(&[card(700, 427.0), card(600, 345.0)]);
    let cases = SplitMode::ALL.iter().map(|&mode| (Some(mode), reference_rig())).chain([(None, cramped)]);
    for (mode, rig) in cases {
        let plan = planned(&model, &rig, |options| (options.mode, options.bits) = (mode, Some(4.9)));
        let own = &plan.models[0];
        assert!((4.88..=4.9).contains(&own.bits) && own.reason == TypeReason::Declared, "{plan}");
        assert_eq!(own.options.host_layers > 0, mode.is_none(), "{plan}");
    }
}

#[test]
fn the_neurons_that_matter_get_a_finer_slice_if_that_is_worth_the_wait() {
    let mut model = workload(MEDIUM, 1024);
    for (steepness, is_worth_it) in [(1.1, false), (100.0, true)] {
        for (_, own) in model.sensitivities.iter_mut().filter(|(name, _)| name.contains("ffn_down")) {
            own.columns =
                (0..MEDIUM.feed_forward).map(|at| if at % 3 == 0 { steepness } else { 1.0 }).collect();
        }
        let plan = planned(&model, &reference_rig(), |options| options.bits = Some(5.0));
        let mut finer = BTreeMap::<_, usize>::new();
        for spec in plan.models[0].placement.tensors().iter().filter(|spec| spec.name.contains("ffn_down")) {
            let Some(BufferType::Split(split)) = &spec.buffer else { panic!("{plan}") };
            let [first, second] = [0, 1].map(|at| split.slices()[at].dtype.bits_per_value());
            *finer.entry(first.total_cmp(&second)).or_default() += 1;
        }
        let alike = finer.remove(&std::cmp::Ordering::Equal).unwrap_or(0);
        assert!(if is_worth_it { alike == 0 && finer.len() == 2 } else { alike >= 7 }, "{plan}");
    }
}

#[test]
fn experts_that_are_chosen_more_often_get_the_finer_type() {
    // Three cards can't cut 512 neurons between them, so each has whole experts.
    let (mut model, rig) =
        (workload(Header { layers: 4, ..LARGE_MIXTURE }, 256), rig(&[card(4000, 400.0); 3]));
    for (_, own) in model.sensitivities.iter_mut().filter(|(name, _)| name.contains("_exps")) {
        own.experts = (0..256).map(|expert| if expert < 200 { 1.0 } else { 50.0 }).collect();
    }
    let plan =
        planned(&model, &rig, |options| (options.mode, options.bits) = (Some(SplitMode::Tensor), Some(4.9)));
    let roles = &plan.models[0].summary.as_ref().unwrap().roles;
    let ups: Vec<_> =
        roles.iter().filter(|own| own.role == "ffn_up_exps").map(|own| own.types[0].0).collect();
    assert!(ups[..2] == [DType::Q4_K; 2] && ups[2].bits_per_value() >= 5.5, "{plan}");
}

#[test]
fn cards_agree_with_ref_on_a_type_for_each_matrix() {
    let folder = scratch();
    let mixture = Tiny { width: 256, feed_forward: 256, experts: 4, layers: 1, ..Tiny::mixture("qwen3moe") };
    for (tiny, limit) in [(Tiny::new("llama"), 0.01), (Tiny::new("qwen35"), 0.01), (mixture, 0.03)] {
        // A pass of 16 tokens and one of 2, which have different kernels.
        let (model, line) = (tiny.write(&folder), "logits --bits 5 -sm tensor -ts 1,1 -b 16");
        let [own, expected] = [simulated(TWO_CARDS, line), piebald(line).words("--devices ref,ref")]
            .map(|command| command.model(&model).logits(&tiny.tokens(18)));
        assert!(own.mean_kl(&expected) < limit, "{}: {}", tiny.architecture, own.mean_kl(&expected));
    }
}

#[test]
fn the_commands_show_the_types_and_name_what_is_wrong_with_a_size() {
    let folder = scratch();
    let (model, output) = (Tiny::new("llama").write(&folder), folder.path().join("out.gguf"));
    let plan = |flags: &str| piebald("plan --devices cpu,cpu").words(flags).model(&model);
    let table = plan("--bits 5").succeeds().stdout;
    for phrase in ["attn_q       cpu     100% q4_k", "no measured costs", "for q4_k, the finest one type"] {
        assert!(table.contains(phrase), "no {phrase:?} in\n{table}");
    }
    assert!(plan("--bits 20").succeeds().stderr.contains("--bits 20 leaves it as it is"));
    let own = plan("--json --bits 3 --allow-types q2_k,q3_k").succeeds().json()["models"][0].clone();
    assert!(own["types"][0] == "q2_k" && number(&own["bits"]) <= 3.0, "{own}");

    for (flags, phrases) in [
        ("--bits 0", ["--bits", "above 0"]),
        ("--bits nan", ["--bits", "above 0"]),
        ("--bits -4", ["--bits", "above 0"]),
        ("--bits 33", ["--bits", "at most 32"]),
        ("--bits 3", ["3.44", "--allow-types"]),
        ("--bits 5 --allow-types none", ["16.00", "--allow-types"]),
        ("--bits 5 --quant q4_k", ["--bits", "--quant"]),
    ] {
        plan(flags).refuses(&phrases);
        piebald("quantize").words(flags).model(&model).option("-o", &output).refuses(&phrases);
    }
    plan("--bits 5 --slice-types q4_k,q4_k").refuses(&["--bits", "--slice-types"]);
    assert!(!output.exists());
}
