//! Layers of experts on a card: their values at the edges of tiles and teams, their bits, and what they launch and read.

use std::hash::{DefaultHasher, Hash, Hasher};

use piebald::{
    BufferType, CompileOptions, Context, DType, GluOp, Graph, NodeId, Result, Role, Routing, Shape,
    TensorSet, TensorSpec,
};
use serde_json::Value;

use crate::support::{
    Random,
    command::{THREE_CARDS, TWO_CARDS},
    on_rig::OnRig,
};

/// A norm, a router, gate and up, and the mix with a residual.
#[derive(Clone, Copy, Debug)]
struct Layer {
    width: usize,
    neurons: usize,
    experts: usize,
    chosen: usize,
    /// Of gate, up and down.
    types: [DType; 3],
    has_biases: bool,
    /// State keeps ggml's layout, as experts do that come from main memory.
    role: Role,
    /// With a router of zeros all logits tie, and every token goes to the first experts.
    is_tied: bool,
}

const fn layer([width, neurons]: [usize; 2], [experts, chosen]: [usize; 2], types: [DType; 3]) -> Layer {
    Layer { width, neurons, experts, chosen, types, has_biases: false, role: Role::Matrix, is_tied: false }
}

const fn biased(sizes: [usize; 2], counts: [usize; 2], types: [DType; 3]) -> Layer {
    Layer { has_biases: true, ..layer(sizes, counts, types) }
}

/// For each token: its experts, and the layer's result without the residual.
type Outcome = Vec<(Vec<i32>, Vec<f32>)>;

impl Layer {
    /// With its input, the experts' indices and the result.
    fn graph(&self, context: &Context, tokens: usize) -> Result<(Graph, [NodeId; 3])> {
        let (Self { width, neurons, experts, .. }, mut graph) = (*self, Graph::new());
        let place = BufferType::Device(context.devices()[0]);
        let stored = |graph: &mut Graph, name: &str, role, dtype, shape: Shape| {
            graph.tensor(TensorSpec::new(name, dtype, shape).with_role(role).with_buffer(place.clone()))
        };
        let weight =
            |graph: &mut Graph, name: &str, shape| stored(graph, name, Role::Weight, DType::F32, shape);
        let bank = |graph: &mut Graph, at: usize, [len, rows]: [usize; 2]| -> Result<_> {
            let w = stored(graph, &format!("w{at}"), self.role, self.types[at], [len, rows, experts].into())?;
            let bias = self.has_biases.then(|| weight(graph, &format!("b{at}"), [rows, experts].into()));
            Ok((w, bias.transpose()?))
        };

        let x = graph.input("x", DType::F32, [width, tokens])?;
        graph.pin(x, place.clone())?;
        let (gain, normed) = (weight(&mut graph, "gain", [width].into())?, graph.rms_norm(x, 1e-5)?);
        let normed = graph.mul(normed, gain)?;
        let router = weight(&mut graph, "router", [width, experts].into())?;
        let mut logits = graph.mul_mat(router, normed)?;
        if self.has_biases {
            let bias = weight(&mut graph, "router bias", [experts].into())?;
            logits = graph.add(logits, bias)?;
        }
        let routing = if self.has_biases { Routing::AmongChosen } else { Routing::AmongAll };
        let route = graph.route(logits, self.chosen, routing)?;

        let normed = graph.reshape(normed, [width, 1, tokens])?;
        let mut product = |at| {
            let (w, bias) = bank(&mut graph, at, [width, neurons])?;
            graph.mul_mat_id(w, normed, route.experts, bias)
        };
        let (gate, up) = (product(0)?, product(1)?);
        let glu = if self.has_biases { GluOp::ClampedSwiGlu } else { GluOp::SwiGlu };
        let hidden = graph.glu(glu, gate, up)?;
        let (down, bias) = bank(&mut graph, 2, [neurons, width])?;
        let mix = graph.mix_experts(down, hidden, route, bias)?;
        let result = graph.add(mix, x)?;
        graph.output(route.experts)?;
        graph.output(result)?;
        Ok((graph, [x, route.experts, result]))
    }

    fn allocate(&self, context: &Context) -> TensorSet {
        context.allocate(self.graph(context, 1).unwrap().0.tensors()).unwrap()
    }

    /// Random weights, the same on every device. The matrices keep their results near 1.
    fn weights(&self, context: &Context) -> TensorSet {
        let (tensors, mut random) = (self.allocate(context), Random::new(7));
        for tensor in tensors.iter() {
            let TensorSpec { name, shape, .. } = tensor.spec();
            let scale = match name {
                _ if name.starts_with("router") && self.is_tied => 0.0,
                _ if name == "router" || name.starts_with('w') => (shape[0] as f32).sqrt().recip(),
                _ => 1.0,
            };
            let values: Vec<_> =
                (0..shape.dims().iter().product()).map(|_: usize| scale * random.normal()).collect();
            tensor.write_values(&values).unwrap();
        }
        tensors
    }

    fn input(&self, tokens: usize) -> Vec<f32> {
        let mut random = Random::new(11);
        (0..self.width * tokens).map(|_| random.normal()).collect()
    }

    fn run(&self, context: &Context, tensors: &TensorSet, x: &[f32]) -> Outcome {
        let (graph, [input, experts, result]) = self.graph(context, x.len() / self.width).unwrap();
        let mut executable = context.compile(&graph, tensors, &CompileOptions::default()).unwrap();
        executable.set_input(input, x).unwrap();
        executable.run().unwrap();
        let experts = executable.output::<i32>(experts).unwrap();
        let mix: Vec<_> =
            executable.output::<f32>(result).unwrap().iter().zip(x).map(|(sum, x)| sum - x).collect();
        let tokens = experts.chunks(self.chosen).zip(mix.chunks(self.width));
        tokens.map(|(experts, mix)| (experts.to_vec(), mix.to_vec())).collect()
    }

    /// Holds each token to the reference by itself, so that one in the wrong place can't hide among the rest.
    fn check(&self, card: &Context, batches: &[usize]) {
        let (reference, x) = (Context::open("ref").unwrap(), self.input(batches[batches.len() - 1]));
        let (expected, tensors) = (self.run(&reference, &self.weights(&reference), &x), self.weights(card));
        // Activations are rounded to e4m3, int8 or at worst f16, before each of three products.
        let tolerance = match self.types {
            types if types.iter().any(|dtype| matches!(*dtype, DType::FP8 | DType::FP8_UE8M0)) => 1e-2,
            types if types.iter().any(|dtype| dtype.is_quantized()) => 1e-3,
            _ => 1e-5,
        };
        for &tokens in batches {
            let got = self.run(card, &tensors, &x[..tokens * self.width]);
            for (token, (got, expected)) in got.iter().zip(&expected).enumerate() {
                assert_eq!(got.0, expected.0, "token {token} of {tokens} in {self:?}");
                let error: f32 = got.1.iter().zip(&expected.1).map(|(a, b)| (a - b).powi(2)).sum();
                let error = error / expected.1.iter().map(|b| b * b).sum::<f32>();
                assert!(error < tolerance, "{error} for token {token} of {tokens} in {self:?}");
            }
        }
    }
}

fn bits(outcome: &Outcome) -> Vec<Vec<u32>> {
    outcome.iter().map(|(_, mix)| mix.iter().map(|value| value.to_bits()).collect()).collect()
}

fn kernels(stats: &Value, card: usize) -> Vec<&str> {
    stats["devices"][card]["by_kernel"].as_object().unwrap().keys().map(String::as_str).collect()
}

/// Between them they have teams of every size, rows that end within a strip, and every way to pair a gate with an up.
const LAYERS: &[Layer] = {
    use DType::*;
    &[
        biased([2880, 32], [4, 2], [MXFP4; 3]),
        layer([256, 256], [4, 3], [Q4_K, Q6_K, Q5_K]),
        biased([96, 160], [5, 2], [F16, Q8_0, Q4_1]),
        layer([128, 64], [3, 1], [Q5_0, Q5_0, IQ4_NL]),
        biased([32, 32], [512, 10], [Q4_0; 3]),
        biased([520, 8], [4, 2], [F32, F32, BF16]),
        layer([144, 48], [4, 2], [FP8, FP8_UE8M0, FP8]),
    ]
};

#[test]
fn layers_agree_with_the_reference_in_decode_and_in_small_batches() {
    let body = OnRig::new(|device| {
        let card = Context::open(device).unwrap();
        LAYERS.iter().for_each(|layer| layer.check(&card, &[1, 4, 5, 30]));
        // Rows that the decode kernel can't read, and rows that are too long for it to keep their vector.
        biased([37, 21], [3, 2], [DType::F16, DType::F32, DType::BF16]).check(&card, &[1, 9]);
        layer([8, 22536], [2, 1], [DType::F16; 3]).check(&card, &[1]);
    });
    body.run(THREE_CARDS, "cuda:0", &[]).passed();
    body.run(TWO_CARDS, "cuda:0", &[]).passed();
}

#[test]
fn tied_tokens_all_go_to_the_first_experts_and_fill_their_tiles() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:1").unwrap();
        for dtype in [DType::Q8_0, DType::F16, DType::BF16, DType::FP8, DType::F32] {
            let layer = Layer { is_tied: true, ..biased([160, 96], [3, 2], [dtype; 3]) };
            layer.check(&card, &[1, 63, 64, 65, 127, 128, 129]);
            assert_eq!(layer.run(&card, &layer.weights(&card), &layer.input(1))[0].0, [0, 1]);
        }
    });
    let stats = body.run(TWO_CARDS, "", &[]).passed();
    for kernel in ["matmul_q8_0", "matmul_f16", "matmul_bf16", "matmul_fp8", "group_pairs", "mix_slots"] {
        assert!(kernels(&stats, 1).contains(&kernel), "no {kernel} in {:?}", kernels(&stats, 1));
    }
}

#[test]
fn experts_in_ggmls_layout_go_to_the_tensor_cores() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:1").unwrap();
        for types in [[DType::Q4_K; 3], [DType::Q6_K, DType::MXFP4, DType::Q2_K]] {
            Layer { role: Role::State, ..biased([256, 256], [3, 2], types) }.check(&card, &[2, 70]);
        }
    });
    let stats = body.run(TWO_CARDS, "", &[]).passed();
    assert_eq!(stats["devices"][1]["by_kernel"]["matmul_unpacked"]["in_graphs"], 2 * (2 + 3));
}

#[test]
fn a_token_has_the_same_bits_alone_and_with_up_to_three_others() {
    let body = OnRig::new(|_| {
        let card = Context::open("cuda:0").unwrap();
        for layer in LAYERS {
            let (tensors, x) = (layer.weights(&card), layer.input(4));
            let run = |x| bits(&layer.run(&card, &tensors, x));
            let alone: Vec<_> = x.chunks(layer.width).flat_map(run).collect();
            assert_ne!(alone[0], alone[1]);
            for tokens in 2..=4 {
                assert!(run(&x[..tokens * layer.width]) == alone[..tokens], "{tokens} tokens in {layer:?}");
            }
        }
    });
    body.run(TWO_CARDS, "", &[]).passed();
}

#[test]
fn the_order_of_blocks_changes_no_bit() {
    const MARK: &str = "hash of the bits: ";
    let body = OnRig::new(|_| {
        let (card, mut hasher) = (Context::open("cuda:1").unwrap(), DefaultHasher::new());
        let layer = biased([256, 64], [40, 6], [DType::Q4_K, DType::Q4_K, DType::Q8_0]);
        let tensors = layer.weights(&card);
        for tokens in [3, 100] {
            bits(&layer.run(&card, &tensors, &layer.input(tokens))).hash(&mut hasher);
        }
        println!("{MARK}{}", hasher.finish());
    });
    let hashes = ["0", "1", "2", "3"].map(|seed| {
        let outcome = body.run(TWO_CARDS, "", &[("CUDA_SIM_SEED", seed)]);
        let hash = outcome.output.split(MARK).nth(1).and_then(|rest| rest.lines().next()).map(str::to_owned);
        outcome.passed();
        hash.unwrap()
    });
    assert!(hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
}

/// Granite, a card's half of it, Qwen3.5-35B, and gpt-oss with fewer experts.
const REAL_LAYERS: [Layer; 4] = [
    layer([1024, 512], [32, 8], [DType::Q8_0; 3]),
    layer([1024, 256], [32, 8], [DType::Q8_0; 3]),
    layer([2048, 512], [256, 8], [DType::Q4_0; 3]),
    biased([2880, 2880], [6, 4], [DType::MXFP4; 3]),
];

#[test]
fn a_token_takes_three_kernels_and_reads_little_but_its_experts() {
    let bytes = |dtype: DType, values: usize| values / dtype.block_len() * dtype.block_bytes();
    let body = OnRig::new(|index| {
        let (card, layer) = (Context::open("cuda:0").unwrap(), REAL_LAYERS[index.parse::<usize>().unwrap()]);
        let tensors = layer.allocate(&card);
        for tensor in tensors.iter() {
            let TensorSpec { dtype, shape, .. } = tensor.spec();
            tensor.write(*dtype, &vec![0; bytes(*dtype, shape.dims().iter().product())]).unwrap();
        }
        layer.run(&card, &tensors, &layer.input(1));
    });
    for (index, layer) in REAL_LAYERS.iter().enumerate() {
        let stats = body.run(TWO_CARDS, &index.to_string(), &[]).passed();
        // One more copies the input to where it is pinned.
        assert_eq!(kernels(&stats, 0), ["copy_bytes", "matvec_experts", "matvec_float_1"]);
        assert_eq!(stats["devices"][0]["kernels"], 1 + 3);
        let weights = 3 * bytes(layer.types[0], layer.chosen * layer.width * layer.neurons)
            + bytes(DType::F32, layer.width * layer.experts);
        let ratio = stats["devices"][0]["global_bytes_read"].as_f64().unwrap() / weights as f64;
        assert!((1.0..1.07).contains(&ratio), "{ratio} times the weights in {layer:?}");
    }
}

#[test]
fn an_index_that_names_no_expert_gives_zeros_and_reads_no_weight() {
    const SIDE: usize = 512;
    let body = OnRig::new(|tokens| {
        let (card, tokens) = (Context::open("cuda:0").unwrap(), tokens.parse().unwrap());
        let mut graph = Graph::new();
        let w =
            graph.tensor(TensorSpec::new("w", DType::Q8_0, [SIDE, SIDE, 2]).with_role(Role::Matrix)).unwrap();
        let x = graph.input("x", DType::F32, [SIDE, 1, tokens]).unwrap();
        let experts = graph.input("experts", DType::I32, [2, tokens]).unwrap();
        let result = graph.mul_mat_id(w, x, experts, None).unwrap();
        graph.output(result).unwrap();
        let tensors = card.allocate(graph.tensors()).unwrap();
        tensors.iter().for_each(|w| w.write_values(&vec![1.0f32; 2 * SIDE * SIDE]).unwrap());
        let mut executable = card.compile(&graph, &tensors, &CompileOptions::default()).unwrap();
        executable.set_input(x, &vec![1.0f32; SIDE * tokens]).unwrap();
        executable.set_input(experts, &[-1i32, 2].repeat(tokens)).unwrap();
        executable.run().unwrap();
        assert!(executable.output::<f32>(result).unwrap().iter().all(|&value| value == 0.0));
    });
    for (tokens, kernel) in [("1", "matvec_experts"), ("5", "matmul_q8_0")] {
        let stats = body.run(TWO_CARDS, tokens, &[]).passed();
        let read = stats["devices"][0]["global_bytes_read"].as_u64().unwrap() as usize;
        assert!(
            kernels(&stats, 0).contains(&kernel) && read < SIDE * SIDE,
            "{read} bytes for {tokens} tokens"
        );
    }
}
