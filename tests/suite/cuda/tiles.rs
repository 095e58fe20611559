//! The matmul kernels for many vectors: which of them run, what they cost, and how they round.

use piebald::{CompileOptions, Context, DType, Graph, TensorSpec};
use serde_json::Value;

use crate::support::{Random, command::simulated, on_rig::OnRig};

/// The matmul kernel that `piebald kernels` runs, with the simulator's counts for it.
fn kernel_of(card: usize, options: &str) -> (String, Value) {
    let command = format!("kernels --device cuda:{card} --working-set 0 -r 1 {options}");
    let stats = simulated("2080ti-3090-4070", &command).succeeds().stats;
    let kernels = stats["devices"][card]["by_kernel"].as_object().cloned().unwrap_or_default();
    let matmuls: Vec<_> = kernels.into_iter().filter(|(name, _)| name.starts_with("mat")).collect();
    assert_eq!(matmuls.len(), 1, "{matmuls:?}");
    matmuls[0].clone()
}

#[test]
fn five_vectors_or_more_take_tensor_cores_and_the_fast_kernels_start_at_seventeen() {
    for (card, options, expected) in [
        (0, "q4_k --batches 5", "matmul_q4_k"),
        (1, "q4_k --batches 16", "matmul_q4_k"),
        (1, "f16 --batches 5", "matmul_f16"),
        (1, "q4_k --batches 17", "matmul_fast_narrow_q4_k"),
        (0, "q6_k --batches 129", "matmul_fast_narrow_q6_k"),
        (1, "q6_k --batches 129", "matmul_fast_q6_k"),
        (1, "q6_k --batches 129 --exact-prefill", "matmul_q6_k"),
        (1, "q8_0 --batches 129", "matmul_q8_0"),
    ] {
        let (kernel, counts) = kernel_of(card, &format!("--shapes 256x8 --types {options}"));
        assert_eq!(kernel, expected, "{options}");
        let products = counts["tensor_products"].as_object().unwrap();
        assert!(products.values().any(|count| count.as_f64().unwrap() > 0.0), "{options}: {products:?}");
    }
}

/// The squared error that `exact_products` saves, as a share of what quantising the weights cost.
fn added_error(context: &Context, dtype: DType, tokens: usize) -> f64 {
    const LEN: usize = 512;
    const ROWS: usize = 128;
    let mut random = Random::new(17);
    let [w, x] = [ROWS, tokens].map(|rows| (0..rows * LEN).map(|_| random.normal()).collect::<Vec<_>>());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let truth: Vec<_> = x.chunks(LEN).flat_map(|x| w.chunks(LEN).map(|row| dot(row, x))).collect();

    let mut graph = Graph::new();
    let matrix = graph.tensor(TensorSpec::new("w", dtype, [LEN, ROWS])).unwrap();
    let input = graph.input("x", DType::F32, [LEN, tokens]).unwrap();
    let product = graph.mul_mat(matrix, input).unwrap();
    graph.output(product).unwrap();
    let tensors = context.allocate(graph.tensors()).unwrap();
    tensors.get("w").unwrap().write_values(&w).unwrap();
    let [exact, fast] = [true, false].map(|is_exact| {
        let mut options = CompileOptions::default();
        options.exact_products = is_exact;
        let mut executable = context.compile(&graph, &tensors, &options).unwrap();
        executable.set_input(input, &x).unwrap();
        executable.run().unwrap();
        executable.output::<f32>(product).unwrap().iter().map(|&value| f64::from(value)).collect::<Vec<_>>()
    });
    let distance = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
    distance(&fast, &exact) / distance(&exact, &truth)
}

#[test]
fn the_fast_kernels_add_little_to_the_error_of_the_weights() {
    let body = OnRig::new(|device| {
        let context = Context::open(device).unwrap();
        for (dtype, limit) in
            [(DType::MXFP4, 0.006), (DType::Q4_K, 0.02), (DType::Q5_K, 0.06), (DType::Q6_K, 0.10)]
        {
            for tokens in [64, 130] {
                let added = added_error(&context, dtype, tokens);
                assert!(added > 0.0 && added < limit, "{tokens} vectors times {dtype}: {added}");
            }
        }
    });
    body.run("5060ti-3060", "cuda:1", &[]).passed();
}
