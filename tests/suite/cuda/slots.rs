//! A delta-net layer whose pass holds several sequences, against the plain ops on one token at a time.

use piebald::{
    BufferType, CompileOptions, Context, DType, Executable, GluOp, Graph, NodeId, PlaceOptions, Result, Role,
    SplitMode, TensorSet, TensorSpec, UnaryOp, place,
    plan::{PlanOptions, Rig, Workload, plan},
};

use crate::schedule::nmse;
use crate::support::{Random, command::TWO_CARDS, on_rig::OnRig};

const WIDTH: usize = 32;
const LEN: usize = 16;
const KEY_HEADS: usize = 2;
const HEADS: usize = 4;
const CHANNELS: usize = LEN * (2 * KEY_HEADS + HEADS);
const SLOTS: usize = 5;
/// The names of the two states, and the values in a slot of each.
const STATES: [(&str, usize); 2] = [("history", CHANNELS * 3), ("state", LEN * LEN * HEADS)];

/// The last slot's sequence, which is given NaN, comes first. Slot 2 is never stored.
const SHORT_PASS: [[i32; 2]; 4] = [[4, 4], [1, 3], [-1, 1], [-2, 0]];
/// The same with NaN before zeros, and too long for the fused kernel.
const LONG_PASS: [[i32; 2]; 10] =
    [[4, -1], [-1, 4], [-2, -1], [-1, -1], [1, -1], [-1, 1], [2, -1], [-1, -1], [-1, 3], [-1, 0]];

fn normals(seed: usize, count: usize) -> Vec<f32> {
    let mut random = Random::new(seed as u64);
    (0..count).map(|_| random.normal()).collect()
}

/// As qwen35 builds it. Without `slots`, it has the plain ops. Each state is held `count` times.
fn build(g: &mut Graph, x: NodeId, slots: Option<NodeId>, count: usize) -> Result<NodeId> {
    let tokens = g.shape(x)?[1];
    let mut stored = |name, role, shape: [usize; 3]| {
        g.tensor(TensorSpec::new(name, DType::F32, shape).with_role(role).with_layer(0))
    };
    let mut matrix = |name, columns, rows| stored(name, Role::Matrix, [columns, rows, 1]);
    let (qkv, gate) = (matrix("qkv", WIDTH, CHANNELS)?, matrix("gate", WIDTH, LEN * HEADS)?);
    let (beta, step) = (matrix("beta", WIDTH, HEADS)?, matrix("step", WIDTH, HEADS)?);
    let out = matrix("out", LEN * HEADS, WIDTH)?;
    let kernel = stored("kernel", Role::Weight, [4, CHANNELS, 1])?;
    let (rate, gain) =
        (stored("rate", Role::Weight, [HEADS, 1, 1])?, stored("gain", Role::Weight, [LEN, 1, 1])?);
    let history = stored("history", Role::State, [CHANNELS, 3, count])?;
    let state = stored("state", Role::State, [LEN * LEN, HEADS, count])?;

    let (qkv, gate) = (g.mul_mat(qkv, x)?, g.mul_mat(gate, x)?);
    let (beta, step) = (g.mul_mat(beta, x)?, g.mul_mat(step, x)?);
    let qkv = match slots {
        Some(slots) => g.causal_conv_in_slots(qkv, kernel, history, slots, Some(UnaryOp::Silu))?,
        None => g.causal_conv(qkv, kernel, history, Some(UnaryOp::Silu))?,
    };
    let qkv = g.reshape(qkv, [LEN, CHANNELS / LEN, tokens])?;
    let (qk, v) = (g.narrow(qkv, 1, 0..2 * KEY_HEADS)?, g.narrow(qkv, 1, 2 * KEY_HEADS..CHANNELS / LEN)?);
    let qk = g.smooth_l2_norm(qk, 1e-6)?;
    let qkv = [g.narrow(qk, 1, 0..KEY_HEADS)?, g.narrow(qk, 1, KEY_HEADS..2 * KEY_HEADS)?, v];
    let (beta, step) = (g.unary(UnaryOp::Sigmoid, beta)?, g.unary(UnaryOp::Softplus, step)?);
    let decay = g.mul(step, rate)?;
    let (beta, decay) = (g.reshape(beta, [1, HEADS, tokens])?, g.reshape(decay, [1, HEADS, tokens])?);
    let state = g.reshape(state, [LEN, LEN, HEADS, count])?;
    let mixed = match slots {
        Some(slots) => g.delta_rule_in_slots(qkv, decay, beta, state, slots)?,
        None => g.delta_rule(qkv, decay, beta, state)?,
    };
    let normed = g.rms_norm(mixed, 1e-6)?;
    let normed = g.mul(normed, gain)?;
    let normed = g.reshape(normed, [LEN * HEADS, tokens])?;
    let gated = g.glu(GluOp::SwiGlu, gate, normed)?;
    g.mul_mat(out, gated)
}

struct Layer {
    executable: Executable,
    tensors: TensorSet,
    x: NodeId,
    result: NodeId,
}

impl Layer {
    /// With no `pairs`, the plain ops take one token.
    fn new(context: &Context, mode: SplitMode, pairs: Option<&[[i32; 2]]>) -> Result<Self> {
        let (mut g, tokens) = (Graph::new(), pairs.map_or(1, <[_]>::len));
        let x = g.input("x", DType::F32, [WIDTH, tokens])?;
        let slots = pairs.map(|_| g.input("slots", DType::I32, [2, tokens])).transpose()?;
        let result = build(&mut g, x, slots, if slots.is_some() { SLOTS } else { 1 })?;
        g.output(result)?;
        let placement = place(&g, &PlaceOptions::new(mode, context.devices()))?;
        assert!(placement.warnings().is_empty(), "{:?}", placement.warnings());
        let tensors = context.allocate(placement.tensors())?;
        for (index, tensor) in tensors.iter().enumerate() {
            let scale = |x: f32| if tensor.spec().name == "rate" { -0.3 * x.abs() } else { 0.3 * x };
            let values = normals(index, tensor.spec().shape.elements());
            tensor.write_values(&values.into_iter().map(scale).collect::<Vec<_>>())?;
        }
        let mut executable = context.compile(&g, &tensors, &CompileOptions::default())?;
        if let Some((slots, pairs)) = slots.zip(pairs) {
            executable.set_input(slots, pairs.as_flattened())?;
        }
        Ok(Self { executable, tensors, x, result })
    }

    /// Gives the result, and what the `states` become.
    fn run(&mut self, x: &[f32], states: &[Vec<f32>; 2]) -> (Vec<f32>, [Vec<f32>; 2]) {
        let tensors = STATES.map(|(name, _)| self.tensors.get(name).unwrap());
        tensors.iter().zip(states).for_each(|(tensor, values)| tensor.write_values(values).unwrap());
        self.executable.set_input(self.x, x).unwrap();
        self.executable.run().unwrap();
        let result = self.executable.output::<f32>(self.result).unwrap().to_vec();
        (result, tensors.map(|tensor| tensor.read_values().unwrap()))
    }
}

/// Does by hand what the `pairs` say, with a plain layer.
fn by_token(
    mut plain: Layer,
    pairs: &[[i32; 2]],
    x: &[f32],
    mut all: [Vec<f32>; 2],
) -> (Vec<f32>, [Vec<f32>; 2]) {
    let range =
        |state: usize, slot: i32| slot as usize * STATES[state].1..(slot as usize + 1) * STATES[state].1;
    let (mut results, mut running) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (&[load, store], x) in pairs.iter().zip(x.chunks(WIDTH)) {
        let before = match load {
            0.. => [0, 1].map(|state| all[state][range(state, load)].to_vec()),
            -1 => running,
            _ => STATES.map(|(_, len)| vec![0.0; len]),
        };
        let result;
        (result, running) = plain.run(x, &before);
        results.extend(result);
        for state in (0..2).filter(|_| store >= 0) {
            all[state][range(state, store)].copy_from_slice(&running[state]);
        }
    }
    (results, all)
}

/// Checks the pass against `oracle`, and that NaN stays in its sequence. Gives the layer and the greatest error.
fn check(context: &Context, oracle: &Context, mode: SplitMode, pairs: &[[i32; 2]]) -> (Layer, f64) {
    let (mut x, before) =
        (normals(50, WIDTH * pairs.len()), STATES.map(|(_, len)| normals(len, len * SLOTS)));
    x[0] = f32::NAN;
    let mut layer = Layer::new(context, mode, Some(pairs)).unwrap();
    let (result, after) = layer.run(&x, &before);
    let plain = Layer::new(oracle, mode, None).unwrap();
    let (expected, expected_after) = by_token(plain, pairs, &x, before.clone());

    let poisoned = WIDTH * (1 + pairs.iter().position(|pair| pair[1] == 4).unwrap());
    assert!(result[..poisoned].iter().all(|value| value.is_nan()));
    let mut errors = vec![nmse(&result[poisoned..], &expected[poisoned..])];
    for (index, (_, len)) in STATES.into_iter().enumerate() {
        assert!(after[index][4 * len..].iter().any(|value| value.is_nan()));
        assert!(after[index][2 * len..3 * len] == before[index][2 * len..3 * len]);
        errors.push(nmse(&after[index][..4 * len], &expected_after[index][..4 * len]));
    }
    assert!(errors.iter().all(|&error| error < 1e-6), "{mode}: {errors:?}\n{}", layer.executable.schedule());
    (layer, errors.into_iter().fold(0.0, f64::max))
}

/// Checks both passes in every mode, and that tensor mode cuts the states and leaves them where they lie.
fn check_every_mode(devices: &str) {
    let (context, reference) = (Context::open(devices).unwrap(), Context::open("ref").unwrap());
    for &mode in SplitMode::ALL {
        for pairs in [&SHORT_PASS[..], &LONG_PASS] {
            let (layer, _) = check(&context, &reference, mode, pairs);
            let schedule = layer.executable.schedule();
            for (name, _) in STATES {
                let is_cut =
                    matches!(layer.tensors.get(name).unwrap().spec().buffer, Some(BufferType::Split(_)));
                assert_eq!(is_cut, mode == SplitMode::Tensor, "{name} in {mode} mode");
            }
            let gathers = schedule.counts().split_tasks > 0;
            assert!(gathers == (mode == SplitMode::Row) && schedule.warnings().is_empty(), "{schedule}");
        }
    }
}

#[test]
fn sequences_share_a_pass_in_every_mode_on_cpus() {
    check_every_mode("cpu,cpu");
}

#[test]
fn sequences_share_a_pass_in_every_mode_on_cards() {
    OnRig::new(check_every_mode).run(TWO_CARDS, "cuda:0,cuda:1", &[]).passed();
}

#[test]
fn sequences_in_one_kernel_get_the_bits_that_they_would_alone() {
    let body = OnRig::new(|_| {
        let cards = Context::open("cuda:0,cuda:1").unwrap();
        assert_eq!(check(&cards, &cards, SplitMode::Tensor, &SHORT_PASS).1, 0.0);
    });
    // Another seed runs some grids backwards, so that another block rewrites the history.
    for seed in ["0", "5"] {
        let stats = body.run(TWO_CARDS, "", &[("CUDA_SIM_SEED", seed)]).passed();
        for card in 0..2 {
            // One for the pass, and one for each token alone.
            assert_eq!(stats["devices"][card]["by_kernel"]["delta_net"]["in_graphs"], 1 + SHORT_PASS.len());
        }
    }
}

#[test]
fn slots_that_a_pass_leaves_alone_cost_it_no_time_in_a_plan() {
    let rig = Rig::parse(include_str!("../../../crates/cuda-sim/rigs/5060ti-3060.toml"), "auto").unwrap();
    let speeds = |count| {
        // The longer pass takes a kernel for each op.
        let [decode, prefill] = [1, 16].map(|tokens| {
            let mut g = Graph::new();
            let x = g.input("x", DType::F32, [WIDTH, tokens]).unwrap();
            let slots = g.input("slots", DType::I32, [2, tokens]).unwrap();
            let result = build(&mut g, x, Some(slots), count).unwrap();
            g.output(result).unwrap();
            g
        });
        let (mut workload, mut options) = (Workload::new("layer", decode), PlanOptions::default());
        (workload.prefill, options.mode) = (Some((prefill, 16)), Some(SplitMode::None));
        let prediction = plan(&[workload], &rig, &options).unwrap().prediction;
        (prediction.decode_tps, prediction.prefill_tps)
    };
    assert_eq!(speeds(1), speeds(4096));
}
