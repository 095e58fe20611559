use piebald::{DType, GluOp, NodeId, Route, Routing, SimdLevel};

use super::{Case, bits, cpu};

const ALL: usize = 7;
const CHOSEN: usize = 3;
const WIDTH: usize = 256;

/// The expert in one slot of one token.
type Choice = fn(usize, usize) -> i32;

/// The first experts get many tokens, and the last get few.
const UNEVEN: Choice = |token, slot| if slot < 2 { slot as i32 } else { 2 + (token + 1).ilog2() as i32 % 5 };
const ONE_EXPERT: Choice = |_, _| 4;
const SOME_ABSENT: Choice = |token, slot| ((3 * token + 5 * slot) % (ALL + 2)) as i32 - 1;

/// A whole feed-forward block with biases and a residual. A token's inputs don't depend on how many there are.
fn block(types: [DType; 3], tokens: usize, choice: Choice) -> (Case, NodeId) {
    let mut case = Case::new();
    let [gate, up] = [types[0], types[1]].map(|dtype| case.normal(dtype, [WIDTH, WIDTH, ALL]));
    let down = case.normal(types[2], [WIDTH, 53, ALL]);
    let biases = [WIDTH, WIDTH, 53].map(|rows| Some(case.normal(DType::F32, [rows, ALL])));
    let x = case.input(DType::F32, [WIDTH, 1, tokens], |i| 0.1 * ((i * i % 1009) as f32).sin());
    let route = Route {
        experts: case.input(DType::I32, [CHOSEN, tokens], |i| choice(i / CHOSEN, i % CHOSEN) as f32),
        shares: case.input(DType::F32, [CHOSEN, tokens], |i| 0.1 + 0.05 * (i % 5) as f32),
    };
    let residual = case.normal(DType::F32, [53, tokens]);
    let graph = &mut case.graph;
    let gate = graph.mul_mat_id(gate, x, route.experts, biases[0]).unwrap();
    let up = graph.mul_mat_id(up, x, route.experts, biases[1]).unwrap();
    let neurons = graph.glu(GluOp::SwiGlu, gate, up).unwrap();
    let mix = graph.mix_experts(down, neurons, route, biases[2]).unwrap();
    let out = graph.add(mix, residual).unwrap();
    (case, out)
}

#[test]
fn a_block_of_experts_matches_the_reference_however_the_tokens_choose() {
    for (name, choice) in [("uneven", UNEVEN), ("one expert", ONE_EXPERT), ("some absent", SOME_ABSENT)] {
        for tokens in [1, 5, 7, 41] {
            let (case, out) = block([DType::Q4_K, DType::Q4_K, DType::Q8_0], tokens, choice);
            case.check(out, 3e-4, &format!("{tokens} tokens, {name}"));
        }
    }
    for types in [[DType::F32; 3], [DType::F16, DType::BF16, DType::F16]] {
        let (case, out) = block(types, 19, UNEVEN);
        case.check(out, 1e-11, &format!("{types:?}"));
    }
}

/// One product of small matrices: mixed and added to a residual, or as it is.
fn product(dtype: DType, [all, tokens]: [usize; 2], mixes: bool, choice: Choice) -> (Case, NodeId) {
    let mut case = Case::new();
    let len = dtype.block_len().max(32);
    let (w, x) = (case.normal(dtype, [len, 5, all]), case.normal(DType::F32, [len, CHOSEN, tokens]));
    let experts = case.input(DType::I32, [CHOSEN, tokens], |i| choice(i / CHOSEN, i % CHOSEN) as f32);
    let (shares, residual) =
        (case.normal(DType::F32, [CHOSEN, tokens]), case.normal(DType::F32, [5, tokens]));
    let graph = &mut case.graph;
    let out = match mixes {
        true => {
            graph.mix_experts(w, x, Route { experts, shares }, None).and_then(|mix| graph.add(mix, residual))
        }
        false => graph.mul_mat_id(w, x, experts, None),
    };
    (case, out.unwrap())
}

#[test]
fn batches_of_several_passes_count_each_choice_and_addend_once() {
    let few_each: Choice = |token, slot| ((token * CHOSEN + slot) * 7 % 500) as i32;
    for (all, choice) in
        [(ALL, UNEVEN), (ALL, ONE_EXPERT), (ALL, SOME_ABSENT), (500, few_each), (150, few_each)]
    {
        for mixes in [false, true] {
            let (case, out) = product(DType::Q4_0, [all, 900], mixes, choice);
            case.check(out, 1e-4, &format!("{all} experts, mixed: {mixes}"));
        }
    }
}

#[test]
fn a_mix_of_absent_experts_is_its_residual() {
    for tokens in [1, 20] {
        let (case, out) = product(DType::Q8_0, [ALL, tokens], true, |_, _| ALL as i32);
        case.check(out, 0.0, "no expert");
    }
}

#[test]
fn the_bits_do_not_depend_on_the_number_of_threads() {
    for tokens in [1, 4, 400] {
        let (case, out) = block([DType::Q4_0; 3], tokens, UNEVEN);
        let alone = bits(&case.run(&cpu(1, None), out));
        for threads in [2, 5, 32] {
            assert_eq!(
                bits(&case.run(&cpu(threads, None), out)),
                alone,
                "{threads} threads, {tokens} tokens"
            );
        }
    }
}

#[test]
fn a_token_has_the_same_bits_alone_as_with_three_others() {
    for types in [[DType::Q4_0, DType::Q4_0, DType::Q8_0], [DType::F16; 3]] {
        for choice in [UNEVEN, ONE_EXPERT] {
            let cases = [1, 2, 3, 4].map(|tokens| block(types, tokens, choice));
            for level in SimdLevel::available() {
                let results = cases.each_ref().map(|(case, out)| bits(&case.run(&cpu(2, Some(level)), *out)));
                assert!(results.iter().all(|fewer| results[3].starts_with(fewer)), "{types:?} on {level}");
            }
        }
    }
}

#[test]
fn routes_break_ties_and_treat_infinities_and_nan_as_the_reference_does() {
    for routing in [Routing::AmongChosen, Routing::AmongAll] {
        let mut case = Case::new();
        let logits = case.input(DType::F32, [70, 6], |i| match (i / 70, i % 70) {
            (0, _) => 0.0,
            (1, expert) => (expert % 9) as f32,
            (2, 40) => f32::NAN,
            (3, 69) => f32::INFINITY,
            (4, 2..) => f32::NEG_INFINITY,
            (_, expert) => 30.0 * (expert as f32).sin(),
        });
        let route = case.graph.route(logits, 8, routing).unwrap();
        let indices = case.graph.cast(route.experts, DType::F32).unwrap();
        case.check_each(indices, 0.0, 0.0, "indices");
        case.check_each(route.shares, 2e-6, 0.0, "shares");
    }
}
