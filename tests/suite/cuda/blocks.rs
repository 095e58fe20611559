//! The kernels between a block's input matrices and its output matrix: how many there are, that a token's bits don't
//! depend on its pass, and the graphs that must not get them.

use std::collections::{BTreeMap, HashMap};

use piebald::{
    AttentionOptions, BufferType, CompileOptions, Context, DType, GluOp, Graph, NodeId, Result, Role, Rope,
    RopeMode, Shape, TensorSpec, UnaryOp,
};

use crate::support::{
    Random,
    command::{TWO_CARDS, simulated},
    logits::token_list,
    on_rig::OnRig,
    scratch,
    tiny::Tiny,
};

const EPS: f32 = 1e-6;

/// How a schedule prints each fusion.
const DELTA_NET: &str = "causal_conv·delta_rule";
const NORMED_ROPE: &str = "rms_norm·mul·rope";
const GATED_ATTENTION: &str = "attention·sigmoid";

/// A graph under construction, for one pass.
struct Pass {
    graph: Graph,
    place: BufferType,
    tokens: usize,
    positions: NodeId,
    /// Each is `[length, tokens]`, and stands for the result of a matrix.
    inputs: Vec<NodeId>,
    /// The values that a fusion would leave unwritten, each with that fusion.
    inner: Vec<(NodeId, &'static str)>,
}

impl Pass {
    fn input(&mut self, len: usize) -> Result<NodeId> {
        let input = self.graph.input(&format!("x{}", self.inputs.len()), DType::F32, [len, self.tokens])?;
        self.graph.pin(input, self.place.clone())?;
        self.inputs.push(input);
        Ok(input)
    }

    fn stored(&mut self, name: &str, role: Role, dtype: DType, shape: impl Into<Shape>) -> Result<NodeId> {
        self.graph.tensor(TensorSpec::new(name, dtype, shape).with_role(role).with_buffer(self.place.clone()))
    }

    fn weight(&mut self, name: &str, shape: impl Into<Shape>) -> Result<NodeId> {
        self.stored(name, Role::Weight, DType::F32, shape)
    }

    fn inner(
        &mut self,
        fusion: &'static str,
        add: impl FnOnce(&mut Graph) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let node = add(&mut self.graph)?;
        self.inner.push((node, fusion));
        Ok(node)
    }

    fn rms_norm(&mut self, fusion: &'static str, name: &str, x: NodeId) -> Result<NodeId> {
        let gain = self.weight(name, [self.graph.shape(x)?[0]])?;
        let normed = self.inner(fusion, |graph| graph.rms_norm(x, EPS))?;
        self.inner(fusion, |graph| graph.mul(normed, gain))
    }
}

trait Block: std::fmt::Debug {
    /// Gives a result whose last axis is the tokens.
    fn build(&self, pass: &mut Pass) -> Result<NodeId>;
}

/// qwen35's, unless it has a twist.
#[derive(Clone, Copy, Debug)]
struct DeltaNet {
    len: usize,
    key_heads: usize,
    heads: usize,
    twist: Option<Twist>,
}

/// Each makes a delta net that the one kernel would get wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    ThreeTaps,
    NoSilu,
    KeysFirst,
    ValuesFirst,
    RmsNormOfKeys,
    L2NormOfKeys,
    SiluOfBeta,
    OneRate,
    RateByToken,
    NormOfAllHeads,
    GeGlu,
    ResultIsTheGate,
    GatesByToken,
}

impl Block for DeltaNet {
    fn build(&self, pass: &mut Pass) -> Result<NodeId> {
        let (Self { len, key_heads, heads, .. }, tokens) = (*self, pass.tokens);
        let has = |twist| self.twist == Some(twist);
        let (all_heads, taps) = (2 * key_heads + heads, if has(Twist::ThreeTaps) { 3 } else { 4 });
        let (x, gate) = (pass.input(len * all_heads)?, pass.input(len * heads)?);
        let (beta, step) = (pass.input(heads)?, pass.input(heads)?);

        let kernel = pass.weight("kernel", [taps, len * all_heads])?;
        let history = pass.stored("history", Role::State, DType::F32, [len * all_heads, taps - 1])?;
        let activation = (!has(Twist::NoSilu)).then_some(UnaryOp::Silu);
        let x = pass.inner(DELTA_NET, |graph| graph.causal_conv(x, kernel, history, activation))?;
        let x = pass.graph.reshape(x, [len, all_heads, tokens])?;
        let [qk, v] = match has(Twist::ValuesFirst) {
            true => [heads..all_heads, 0..heads],
            false => [0..2 * key_heads, 2 * key_heads..all_heads],
        };
        let (qk, v) = (pass.graph.narrow(x, 1, qk)?, pass.graph.narrow(x, 1, v)?);
        let norm = match self.twist {
            Some(Twist::RmsNormOfKeys) => Graph::rms_norm,
            Some(Twist::L2NormOfKeys) => Graph::l2_norm,
            _ => Graph::smooth_l2_norm,
        };
        let qk = pass.inner(DELTA_NET, |graph| norm(graph, qk, EPS))?;
        let (q, k) =
            (pass.graph.narrow(qk, 1, 0..key_heads)?, pass.graph.narrow(qk, 1, key_heads..2 * key_heads)?);
        let (q, k) = if has(Twist::KeysFirst) { (k, q) } else { (q, k) };

        let function = if has(Twist::SiluOfBeta) { UnaryOp::Silu } else { UnaryOp::Sigmoid };
        let beta = pass.inner(DELTA_NET, |graph| graph.unary(function, beta))?;
        let bias = pass.weight("bias", [heads])?;
        let rates =
            [if has(Twist::OneRate) { 1 } else { heads }, if has(Twist::RateByToken) { tokens } else { 1 }];
        let rate = pass.weight("rate", rates)?;
        let step = pass.inner(DELTA_NET, |graph| graph.add(step, bias))?;
        let step = pass.inner(DELTA_NET, |graph| graph.unary(UnaryOp::Softplus, step))?;
        let decay = pass.inner(DELTA_NET, |graph| graph.mul(step, rate))?;
        let mut by_head = |x| match has(Twist::GatesByToken) {
            true => {
                pass.graph.reshape(x, [1, tokens, heads]).and_then(|x| pass.graph.permute(x, [0, 2, 1, 3]))
            }
            false => pass.graph.reshape(x, [1, heads, tokens]),
        };
        let (decay, beta) = (by_head(decay)?, by_head(beta)?);

        let state = pass.stored("state", Role::State, DType::F32, [len, len, heads])?;
        let mut mixed = pass.inner(DELTA_NET, |graph| graph.delta_rule([q, k, v], decay, beta, state))?;
        if has(Twist::NormOfAllHeads) {
            mixed = pass.graph.reshape(mixed, [len * heads, tokens])?;
        }
        let mixed = pass.rms_norm(DELTA_NET, "gain", mixed)?;
        let mixed = pass.graph.reshape(mixed, [len * heads, tokens])?;
        let (gate, up) = if has(Twist::ResultIsTheGate) { (mixed, gate) } else { (gate, mixed) };
        pass.graph.glu(if has(Twist::GeGlu) { GluOp::GeGlu } else { GluOp::SwiGlu }, gate, up)
    }
}

/// qwen35's, with norms on the heads of Q and K, and a gate beside each query.
#[derive(Clone, Copy, Debug)]
struct Attention {
    len: usize,
    heads: usize,
    kv_heads: usize,
    cache: DType,
    context: usize,
}

impl Block for Attention {
    fn build(&self, pass: &mut Pass) -> Result<NodeId> {
        let (Self { len, heads, kv_heads, context, .. }, tokens, positions) =
            (*self, pass.tokens, pass.positions);
        let (both, k, v) =
            (pass.input(2 * len * heads)?, pass.input(len * kv_heads)?, pass.input(len * kv_heads)?);
        let both = pass.graph.reshape(both, [2 * len, heads, tokens])?;
        let (q, gate) = (pass.graph.narrow(both, 0, 0..len)?, pass.graph.narrow(both, 0, len..2 * len)?);
        let k = pass.graph.reshape(k, [len, kv_heads, tokens])?;
        let (q, k) = (pass.rms_norm(NORMED_ROPE, "q_gain", q)?, pass.rms_norm(NORMED_ROPE, "k_gain", k)?);
        let rope = Rope::new(RopeMode::Neox, len / 4, 1e4);
        let (q, k) = (pass.graph.rope(q, positions, None, rope)?, pass.graph.rope(k, positions, None, rope)?);
        let mut remember = |name, x| {
            let cache = pass.stored(name, Role::State, self.cache, [len * kv_heads, context])?;
            let rows = pass.graph.reshape(x, [len * kv_heads, tokens])?;
            let cache = pass.graph.set_rows(cache, rows, positions)?;
            let cache = pass.graph.reshape(cache, [len, kv_heads, context])?;
            pass.graph.permute(cache, [0, 2, 1, 3])
        };
        let (k, v) = (remember("keys", k)?, remember("values", v)?);
        let q = pass.graph.permute(q, [0, 2, 1, 3])?;
        let mixed = pass
            .inner(GATED_ATTENTION, |graph| graph.attention(q, k, v, AttentionOptions::causal(positions)))?;
        let gate = pass.inner(GATED_ATTENTION, |graph| graph.unary(UnaryOp::Sigmoid, gate))?;
        let mut joined = |x| pass.graph.reshape(x, [len * heads, tokens]);
        let (mixed, gate) = (joined(mixed)?, joined(gate)?);
        pass.graph.mul(mixed, gate)
    }
}

/// A block, and then a matrix whose kernel stages its input in the workspace.
#[derive(Debug)]
struct ThenWideProduct<B>(B);

impl<B: Block> Block for ThenWideProduct<B> {
    fn build(&self, pass: &mut Pass) -> Result<NodeId> {
        let result = self.0.build(pass)?;
        let columns = pass.graph.shape(result)?.elements() / 16;
        let (x, w) = (
            pass.graph.reshape(result, [16, columns])?,
            pass.stored("w", Role::Matrix, DType::F16, [16, 8])?,
        );
        pass.graph.mul_mat(w, x)
    }
}

/// Tokens that a block reads, from random state.
#[derive(Clone, Copy)]
struct Run<'a> {
    block: &'a dyn Block,
    first_position: usize,
    /// The tokens in each pass.
    passes: &'a [usize],
    /// One of [`Pass::inner`] that is an output too.
    wanted: Option<usize>,
}

struct Finished {
    /// Those of the last pass.
    schedule: String,
    inner: Vec<&'static str>,
    /// The outputs of each pass, and then each tensor of state.
    results: Vec<Vec<f32>>,
}

impl<'a> Run<'a> {
    fn new(block: &'a dyn Block, first_position: usize, passes: &'a [usize]) -> Self {
        Self { block, first_position, passes, wanted: None }
    }

    fn graph(&self, context: &Context, tokens: usize) -> Result<(Pass, Vec<NodeId>)> {
        let (mut graph, place) = (Graph::new(), BufferType::Device(context.devices()[0]));
        let positions = graph.input("positions", DType::I32, [tokens])?;
        let mut pass = Pass { graph, place, tokens, positions, inputs: Vec::new(), inner: Vec::new() };
        let mut outputs = vec![self.block.build(&mut pass)?];
        outputs.extend(self.wanted.map(|index| pass.inner[index].0));
        outputs.iter().try_for_each(|&output| pass.graph.output(output))?;
        Ok((pass, outputs))
    }

    fn on(&self, context: &Context) -> Result<Finished> {
        let normals = |seed: usize, count: usize| {
            let mut random = Random::new(seed as u64);
            (0..count).map(move |_| random.normal())
        };
        let (first, outputs) = self.graph(context, self.passes[0])?;
        let tensors = context.allocate(first.graph.tensors())?;
        for (index, tensor) in tensors.iter().enumerate() {
            let values = normals(index, tensor.spec().shape.elements());
            let is_rate = tensor.spec().name == "rate";
            tensor.write_values(
                &values.map(|x| if is_rate { -0.3 * x.abs() } else { x }).collect::<Vec<_>>(),
            )?;
        }

        let (mut compiled, mut position) = (HashMap::new(), self.first_position);
        let (mut results, mut schedule) = (vec![Vec::new(); outputs.len()], String::new());
        for &tokens in self.passes {
            let (executable, pass, outputs) = compiled.entry(tokens).or_insert_with(|| {
                let (pass, outputs) = self.graph(context, tokens).unwrap();
                (context.compile(&pass.graph, &tensors, &CompileOptions::default()).unwrap(), pass, outputs)
            });
            let positions = position..position + tokens;
            executable
                .set_input(pass.positions, &positions.clone().map(|at| at as i32).collect::<Vec<_>>())?;
            for (index, &input) in pass.inputs.iter().enumerate() {
                let len = pass.graph.shape(input)?[0];
                let values = positions.clone().flat_map(|at| normals(100 + 10 * at + index, len));
                executable.set_input(input, &values.collect::<Vec<_>>())?;
            }
            executable.run()?;
            for (all, &output) in results.iter_mut().zip(&*outputs) {
                all.extend_from_slice(executable.output::<f32>(output)?);
            }
            (position, schedule) = (positions.end, executable.schedule().to_string());
        }
        for tensor in tensors.iter().filter(|tensor| tensor.spec().role == Role::State) {
            results.push(tensor.read_values()?);
        }
        Ok(Finished { schedule, inner: first.inner.iter().map(|inner| inner.1).collect(), results })
    }

    /// Runs on the card, and checks every result against the reference's.
    #[track_caller]
    fn checked_on(&self, card: &Context) -> Finished {
        let (got, expected) = (self.on(card).unwrap(), self.on(&Context::open("ref").unwrap()).unwrap());
        for (index, (ours, theirs)) in got.results.iter().zip(&expected.results).enumerate() {
            let error: f32 = ours.iter().zip(theirs).map(|(a, b)| (a - b).powi(2)).sum();
            let error = error / theirs.iter().map(|b| b * b).sum::<f32>();
            assert!(error < 1e-5, "result {index} of {:?} is off by {error}:\n{}", self.block, got.schedule);
        }
        got
    }
}

impl Finished {
    fn count(&self, fusion: &str) -> usize {
        self.schedule.matches(fusion).count()
    }

    fn bits(&self) -> Vec<u32> {
        self.results.iter().flatten().map(|value| value.to_bits()).collect()
    }
}

/// Checks that eight tokens give the same fusions and bits however they are dealt to passes of up to four.
#[track_caller]
fn check_passes_agree(card: &Context, block: &dyn Block, first_position: usize, fusions: &[(&str, usize)]) {
    let alone = Run::new(block, first_position, &[1; 8]).checked_on(card);
    for passes in [&[4, 4][..], &[3, 3, 2], &[2, 3, 3]] {
        let together = Run::new(block, first_position, passes).on(card).unwrap();
        assert!(together.bits() == alone.bits(), "{block:?} from {first_position} in passes of {passes:?}");
        for finished in [&alone, &together] {
            let is_fused = fusions.iter().all(|&(fusion, count)| finished.count(fusion) == count);
            assert!(is_fused, "{block:?}:\n{}", finished.schedule);
        }
    }
}

const SMALL_NET: DeltaNet = DeltaNet { len: 32, key_heads: 2, heads: 6, twist: None };
const SMALL_ATTENTION: Attention =
    Attention { len: 64, heads: 4, kv_heads: 2, cache: DType::F16, context: 256 };

/// Another seed runs some grids backwards, so that another block is the last.
const SEEDS: [[(&str, &str); 1]; 2] = [[("CUDA_SIM_SEED", "0")], [("CUDA_SIM_SEED", "5")]];

#[test]
fn a_delta_net_gives_a_token_the_same_bits_in_any_short_pass() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:1").unwrap();
        for (len, key_heads, heads) in [(128, 8, 24), (64, 1, 1), (20, 2, 4)] {
            check_passes_agree(&card, &DeltaNet { len, key_heads, heads, twist: None }, 0, &[(DELTA_NET, 1)]);
        }
        let bits = |passes| Run::new(&SMALL_NET, 0, passes).on(&card).unwrap().bits();
        assert!(bits(&[8, 5]) == bits(&[1; 13]));
    });
    SEEDS.iter().for_each(|seed| _ = body.run(TWO_CARDS, "", seed).passed());
}

#[test]
fn attention_gives_a_token_the_same_bits_in_any_short_pass() {
    let body = OnRig::new(|device| {
        let card = Context::open(device).unwrap();
        let check = |attention, first_position| {
            check_passes_agree(&card, &attention, first_position, &[(NORMED_ROPE, 2), (GATED_ATTENTION, 1)]);
        };
        for cache in [DType::F16, DType::Q8_0, DType::F32] {
            // The passes straddle the end of a tile of 64 keys, so their later tokens have one more split at work.
            for (len, heads, kv_heads, first_position) in
                [(256, 12, 2, 61), (128, 8, 2, 126), (64, 3, 3, 0), (64, 20, 1, 190)]
            {
                check(Attention { len, heads, kv_heads, cache, context: 256 }, first_position);
            }
        }
        // With more tiles than splits, it matters how many splits there are. The second has over 32.
        for (cache, heads, kv_heads, first_position) in
            [(DType::Q8_0, 24, 4, 1213), (DType::F16, 6, 1, 4221), (DType::F32, 48, 1, 1021)]
        {
            check(
                Attention { len: 32, heads, kv_heads, cache, context: first_position + 99 },
                first_position,
            );
        }
    });
    // Compute capability 7.5 has other instructions.
    for (rig, device, seed) in [(TWO_CARDS, "cuda:1", SEEDS[1]), ("2080ti-3090-4070", "cuda:0", SEEDS[0])] {
        body.run(rig, device, &seed).passed();
    }
}

/// Attention over a rotated `q4_0` cache, whose result is rotated back in runs of `block`.
#[derive(Debug)]
struct RotatedAttention {
    block: usize,
    is_gated: bool,
}

impl Block for RotatedAttention {
    fn build(&self, pass: &mut Pass) -> Result<NodeId> {
        let (len, heads, tokens, positions) = (128, 3, pass.tokens, pass.positions);
        let (q, cache) =
            (pass.input(len * heads)?, pass.stored("cache", Role::State, DType::Q4_0, [len, 200])?);
        let q = pass.graph.reshape(q, [len, heads, tokens])?;
        let q = pass.graph.permute(q, [0, 2, 1, 3])?;
        let mixed = pass.graph.attention(q, cache, cache, AttentionOptions::causal(positions))?;
        let mixed = pass.graph.reshape(mixed, [len * heads, tokens])?;
        let rotated = pass.graph.hadamard(mixed, self.block)?;
        if !self.is_gated {
            return Ok(rotated);
        }
        let gate = pass.input(len * heads)?;
        let gate = pass.graph.unary(UnaryOp::Sigmoid, gate)?;
        pass.graph.mul(rotated, gate)
    }
}

#[test]
fn attention_rotates_its_result_as_it_stores_it() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:1").unwrap();
        for (block, is_gated) in [(32, false), (64, true), (128, true)] {
            let fusion = if is_gated { "attention·hadamard·sigmoid·mul" } else { "attention·hadamard" };
            check_passes_agree(&card, &RotatedAttention { block, is_gated }, 61, &[(fusion, 1)]);
        }
    });
    let stats = body.run(TWO_CARDS, "", &[]).passed();
    let kernels: Vec<_> = stats["devices"][1]["by_kernel"].as_object().unwrap().keys().collect();
    assert_eq!(kernels, ["attention_128", "copy_bytes"], "the copies are of the inputs");
}

#[test]
fn a_value_that_is_read_elsewhere_keeps_its_fusion_from_happening() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:1").unwrap();
        for block in [&SMALL_NET as &dyn Block, &SMALL_ATTENTION] {
            let run = Run::new(block, 70, &[2, 2]);
            let fused = run.checked_on(&card);
            for (index, fusion) in fused.inner.iter().enumerate() {
                let kept = Run { wanted: Some(index), ..run }.checked_on(&card);
                assert_eq!(kept.count(fusion) + 1, fused.count(fusion), "value {index}:\n{}", kept.schedule);
            }
        }
    });
    body.run(TWO_CARDS, "", &[]).passed();
}

#[test]
fn graphs_that_only_resemble_a_delta_net_stay_unfused() {
    let body = OnRig::new(|_| {
        use Twist::*;
        let card = Context::open("cuda:1").unwrap();
        let twists = [
            ThreeTaps,
            NoSilu,
            KeysFirst,
            ValuesFirst,
            RmsNormOfKeys,
            SiluOfBeta,
            OneRate,
            RateByToken,
            NormOfAllHeads,
            GeGlu,
            ResultIsTheGate,
            GatesByToken,
        ];
        let twisted = twists.map(|twist| (DeltaNet { twist: Some(twist), ..SMALL_NET }, 2));
        let too_large = [(SMALL_NET, 9), (DeltaNet { len: 132, ..SMALL_NET }, 1)];
        for (net, tokens) in twisted.into_iter().chain(too_large) {
            assert_eq!(Run::new(&net, 0, &[tokens; 2]).checked_on(&card).count(DELTA_NET), 0, "{net:?}");
        }
        // Older releases of llama.cpp build the real thing with this norm.
        let plain_norm = DeltaNet { twist: Some(L2NormOfKeys), ..SMALL_NET };
        assert_eq!(Run::new(&plain_norm, 0, &[2; 2]).checked_on(&card).count(DELTA_NET), 1);
    });
    body.run(TWO_CARDS, "", &[]).passed();
}

#[test]
fn other_users_of_the_workspace_leave_the_counters_at_zero() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:1").unwrap();
        for block in [&ThenWideProduct(SMALL_NET) as &dyn Block, &ThenWideProduct(SMALL_ATTENTION)] {
            Run::new(block, 140, &[1; 3]).checked_on(&card);
        }
    });
    let stats = body.run(TWO_CARDS, "", &[]).passed();
    for (kernel, count) in [("delta_net", 3), ("attention_64", 3), ("to_scaled_f16", 6)] {
        assert_eq!(stats["devices"][1]["by_kernel"][kernel]["in_graphs"], count, "{kernel}");
    }
}

/// By card: the kernels of one pass, but for those that multiply matrices and those that sum the cards' parts.
fn kernels_between_matrices(tiny: &Tiny, tokens: usize, options: &str) -> Vec<BTreeMap<String, u64>> {
    let folder = scratch();
    let run = simulated(TWO_CARDS, "logits").words(options).model(tiny.write(&folder));
    let run =
        run.option("--tokens", token_list(&tiny.tokens(tokens))).option("-o", folder.path().join("out.npy"));
    let stats = run.succeeds().stats;
    let of_card = |card: &serde_json::Value| {
        let kernels = card["by_kernel"].as_object().unwrap().iter();
        let kernels = kernels.map(|(name, counts)| (name.clone(), counts["in_graphs"].as_u64().unwrap()));
        let is_other =
            |name: &str| ["mat", "to_int8", "exchange", "sum_terms"].iter().any(|a| name.starts_with(a));
        kernels.filter(|(name, _)| !is_other(name)).collect()
    };
    stats["devices"].as_array().unwrap().iter().map(of_card).collect()
}

#[test]
fn a_layer_has_one_kernel_between_its_matrices_or_two_with_attention() {
    let two_attentions = [("attention_64", 2), ("rope", 2)];
    for (architecture, cache, of_two_layers) in [
        ("llama", "f16", &two_attentions[..]),
        ("qwen3", "q8_0", &two_attentions),
        ("qwen35", "f16", &[("attention_64", 1), ("delta_net", 1), ("rope", 1)]),
    ] {
        let tiny = Tiny { heads: 8, kv_heads: 4, feed_forward: 1024, ..Tiny::new(architecture) };
        let tiny = Tiny { dtype: DType::Q8_0, context: 32768, ..tiny };
        for (cards, devices) in [(1, "--devices cuda:0"), (2, "--split-mode tensor --tensor-split 3,1")] {
            for tokens in [1, 4] {
                let options = format!("-c 32768 --cache-type {cache} {devices}");
                let [two, four] = [2, 4].map(|layers| {
                    kernels_between_matrices(&Tiny { layers, ..tiny.clone() }, tokens, &options)
                });
                for (two, four) in two.iter().zip(&four).take(cards) {
                    let added =
                        four.iter().map(|(name, count)| (name.as_str(), count - two.get(name).unwrap_or(&0)));
                    let added: Vec<_> = added.filter(|&(_, count)| count > 0).collect();
                    assert_eq!(added, of_two_layers, "{architecture}, {tokens} tokens, {options}");
                }
            }
        }
    }
}

#[test]
fn a_model_gives_a_token_the_same_logits_in_any_short_pass() {
    let folder = scratch();
    for (architecture, options) in [
        ("qwen3", "--devices cuda:0 --cache-type q8_0"),
        ("qwen35", "--devices cuda:1"),
        ("qwen35", "--split-mode tensor --tensor-split 1,1 --slice-types q6_k,q4_k --cache-type q8_0"),
    ] {
        let tiny = Tiny { dtype: DType::Q5_K, ..Tiny::new(architecture) };
        // The last tokens are past the first tile of keys.
        let (model, tokens) = (tiny.write(&folder), tiny.tokens(70));
        let in_passes_of = |batch: usize| {
            simulated(TWO_CARDS, &format!("logits -c 128 -b {batch} {options}")).model(&model).logits(&tokens)
        };
        let alone = in_passes_of(1);
        // Four leaves a last pass of two.
        for batch in [3, 4] {
            assert!(in_passes_of(batch) == alone, "{architecture} with -b {batch} {options}");
        }
    }
}
