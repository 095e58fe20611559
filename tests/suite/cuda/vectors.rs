//! The matmul kernels for a few vectors: which of them run, their bits, and their machine instructions per weight.

use std::{path::Path, process::Command};

use piebald::{
    CompileOptions, Context, DType, GluOp, Graph, NodeId, Result, Role, Shape, TensorSet, TensorSpec,
};
use tempfile::TempDir;

use crate::support::{Random, command::simulated, logits::token_list, on_rig::OnRig, scratch, tiny::Tiny};

/// For each of the rig's cards, the kernels that multiply or prepare to in a pass of `tokens`, with their launches.
fn matmul_launches(folder: &TempDir, model: &Path, tokens: &[u32], options: &str) -> [Vec<(String, u64)>; 2] {
    let run = simulated("5060ti-3060", &format!("logits {options}")).model(model);
    let run = run.option("--tokens", token_list(tokens)).option("-o", folder.path().join("out.npy"));
    let stats = run.succeeds().stats;
    [0, 1].map(|card| {
        let kernels = stats["devices"][card]["by_kernel"].as_object().cloned().unwrap_or_default();
        let matmuls =
            kernels.into_iter().filter(|(name, _)| name.starts_with("mat") || name.starts_with("to_"));
        matmuls.map(|(name, count)| (name, count["in_graphs"].as_u64().unwrap())).collect()
    })
}

#[test]
fn matrices_of_one_input_share_a_launch_at_every_batch() {
    let folder = scratch();
    for (dtype, tokens, kernels) in [
        (DType::Q4_K, 1, &["matvec_int8_1"][..]),
        (DType::Q4_K, 8, &["matmul_q4_k", "to_int8"]),
        (DType::F16, 8, &["matmul_f16", "to_scaled_f16"]),
        (DType::F16, 1, &["matvec_float_1"]),
        (DType::F16, 4, &["matvec_float_4"]),
    ] {
        let tiny = Tiny { dtype, ..Tiny::new("llama") };
        let [launches, _] =
            matmul_launches(&folder, &tiny.write(&folder), &tiny.tokens(tokens), "--devices cuda:0");
        // Q, K and V share a launch, as do gate and up. The head is the ninth.
        let expected: Vec<_> = kernels.iter().map(|&kernel| (kernel.to_owned(), 9)).collect();
        assert_eq!(launches, expected, "{tokens} tokens in {dtype}");
    }
}

#[test]
fn a_layer_of_mixed_types_takes_four_matmul_launches_on_each_card() {
    let folder = scratch();
    for architecture in ["llama", "qwen35"] {
        let tiny = Tiny { dtype: DType::Q4_K, heads: 8, ..Tiny::new(architecture) };
        let mut contents = tiny.build();
        for tensor in &mut contents.tensors {
            tensor.dtype = match tensor.name.split('.').nth(2) {
                Some("attn_v" | "ffn_up") => DType::Q6_K,
                Some("attn_qkv") => DType::Q5_K,
                Some("ssm_alpha") => DType::F32,
                Some("ssm_beta") => DType::BF16,
                _ => tensor.dtype,
            };
        }
        let model = contents.write(folder.path().join("mixed.gguf"));
        for tokens in 1..=4 {
            let options = "--devices cuda:0,cuda:1 --split-mode tensor --tensor-split 1,1";
            for launches in matmul_launches(&folder, &model, &tiny.tokens(tokens), options) {
                assert_eq!(launches, [(format!("matvec_int8_{tokens}"), 9)], "{architecture}");
            }
        }
    }
}

/// Matmuls of one normed input: a gate and an up matrix, or any number with a bias and, if it fits, a residual.
struct Block {
    len: usize,
    matrices: &'static [(DType, usize)],
    is_gated: bool,
}

const fn plain(len: usize, matrices: &'static [(DType, usize)]) -> Block {
    Block { len, matrices, is_gated: false }
}

const fn gated(len: usize, matrices: &'static [(DType, usize)]) -> Block {
    Block { len, matrices, is_gated: true }
}

/// The rows are those of a 27B model, whole and as `tensor` mode cuts them.
const BLOCKS: &[Block] = {
    use DType::*;
    &[
        plain(5120, &[(Q5_K, 41), (Q4_K, 24), (F32, 5), (BF16, 5), (Q6_K, 7), (F16, 3), (Q8_0, 2)]),
        plain(6144, &[(Q4_0, 3), (Q4_1, 3), (Q5_0, 3), (Q5_1, 3), (Q2_K, 3), (Q3_K, 3)]),
        plain(3456, &[(IQ4_NL, 3), (MXFP4, 3)]),
        plain(9728, &[(IQ4_XS, 3)]),
        plain(17408, &[(Q6_K, 9), (F16, 2)]),
        gated(5120, &[(Q4_K, 13), (Q4_K, 13)]),
        gated(5120, &[(Q4_K, 13), (Q6_K, 13)]),
        gated(5120, &[(F16, 13), (Q8_0, 13)]),
        // As floats, some numbers of these vectors fit in shared memory and others don't.
        plain(6144, &[(F16, 9), (BF16, 5), (F32, 3), (FP8, 5), (FP8_UE8M0, 3)]),
        plain(17408, &[(F16, 5)]),
        gated(5120, &[(BF16, 13), (BF16, 13)]),
        // Rows enough for teams of half a warp, which take more turns with several vectors than with one.
        plain(2560, &[(Q8_0, 5301)]),
    ]
};

impl Block {
    /// The graph for `tokens` vectors, with its input and results.
    fn graph(&self, tokens: usize) -> Result<(Graph, NodeId, Vec<NodeId>)> {
        fn stored(graph: &mut Graph, role: Role, dtype: DType, shape: impl Into<Shape>) -> Result<NodeId> {
            graph.tensor(TensorSpec::new(format!("t{}", graph.tensors().len()), dtype, shape).with_role(role))
        }
        let mut graph = Graph::new();
        let x = graph.input("x", DType::F32, [self.len, tokens])?;
        let (gain, normed) =
            (stored(&mut graph, Role::Weight, DType::F32, [self.len])?, graph.rms_norm(x, 1e-5)?);
        let normed = graph.mul(normed, gain)?;
        let mut results = Vec::new();
        for &(dtype, rows) in self.matrices {
            let w = stored(&mut graph, Role::Matrix, dtype, [self.len, rows])?;
            let mut result = graph.mul_mat(w, normed)?;
            if !self.is_gated {
                let bias = stored(&mut graph, Role::Weight, DType::F32, [rows])?;
                result = graph.add(result, bias)?;
            }
            if !self.is_gated && rows <= self.len {
                let residual = graph.narrow(x, 0, 0..rows)?;
                result = graph.add(result, residual)?;
            }
            results.push(result);
        }
        if self.is_gated {
            results = vec![graph.glu(GluOp::SwiGlu, results[0], results[1])?];
        }
        results.iter().try_for_each(|&result| graph.output(result).map(drop))?;
        Ok((graph, x, results))
    }

    /// For each vector in `x`, the bits of all its results.
    fn run(&self, context: &Context, tensors: &TensorSet, x: &[f32]) -> Result<Vec<Vec<u32>>> {
        let tokens = x.len() / self.len;
        let (graph, input, results) = self.graph(tokens)?;
        let mut executable = context.compile(&graph, tensors, &CompileOptions::default())?;
        executable.set_input(input, x)?;
        executable.run()?;
        let mut bits = vec![Vec::new(); tokens];
        for result in results {
            let values = executable.output::<f32>(result)?;
            assert!(values.iter().all(|value| value.is_finite()));
            for (bits, column) in bits.iter_mut().zip(values.chunks(values.len() / tokens)) {
                bits.extend(column.iter().map(|value| value.to_bits()));
            }
        }
        Ok(bits)
    }
}

#[test]
fn a_vector_has_the_same_bits_alone_and_with_up_to_three_others() {
    let body = OnRig::new(|device| {
        let (context, mut random) = (Context::open(device).unwrap(), Random::new(5));
        let mut values = |len: usize| (0..len).map(|_| random.normal()).collect::<Vec<_>>();
        for block in BLOCKS {
            let tensors = context.allocate(block.graph(1).unwrap().0.tensors()).unwrap();
            for tensor in tensors.iter() {
                tensor.write_values(&values(tensor.spec().shape.dims().iter().product())).unwrap();
            }
            let x = values(4 * block.len);
            let run = |x| block.run(&context, &tensors, x).unwrap();
            let alone: Vec<_> = x.chunks(block.len).flat_map(run).collect();
            assert_ne!(alone[0], alone[1]);
            for tokens in 2..=4 {
                let is_same = run(&x[..tokens * block.len]) == alone[..tokens];
                assert!(is_same, "{tokens} vectors of {} times {:?}", block.len, block.matrices);
            }
        }
    });
    // These cards have 64 and 99 KiB of shared memory for a block.
    for card in [0, 2] {
        let stats = body.run("2080ti-3090-4070", &format!("cuda:{card}"), &[]).passed();
        let kernels = stats["devices"][card]["by_kernel"].as_object().unwrap();
        let decoding =
            ["float", "int8"].map(|kind| [1, 2, 3, 4].map(|vectors| format!("matvec_{kind}_{vectors}")));
        assert!(kernels.keys().eq(decoding.as_flattened()), "{kernels:?}");
        // Each of a block's seven runs is one kernel, with all its fusions.
        assert_eq!(stats["devices"][card]["kernels"], 7 * BLOCKS.len());
    }
}

/// Runs the kernel report's check on the PTX in a folder, and gives its tables, or else its complaints.
fn kernel_report(ptx: impl AsRef<Path>, targets: &str, families: &str) -> Result<String, String> {
    let report = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/kernel_report.py"))
        .args(format!("--check --targets {targets} --families {families} --ptx").split(' '))
        .arg(ptx.as_ref())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if report.status.success() { Ok(text(&report.stdout)) } else { Err(text(&report.stderr)) }
}

const INT8_FAMILIES: &str = "matvec_int8_1 matvec_int8_2 matvec_int8_3 matvec_int8_4";

/// The report on all kernels and targets takes minutes, so this has the hot ones on sm_86.
#[test]
fn machine_code_keeps_to_its_budgets_and_uses_tensor_cores() {
    let families = format!(
        "{INT8_FAMILIES} matvec_float matvec_experts experts matmul_int8 matmul_float attention \
         attention_prefill delta_scan"
    );
    let tables = kernel_report(env!("OUT_DIR"), "86", &families).unwrap();
    for text in ["| matvec_int8_1 | sm_86 | q4_k |", "| matvec_int8_4 | sm_86 | q6_k |", "IMMA", "HMMA"] {
        assert!(tables.contains(text), "no {text} in\n{tables}");
    }
}

#[test]
fn the_fast_kernels_keep_to_their_budgets_and_dont_spill() {
    let kernels = "matmul_fast --kernels matmul_fast_q4_k matmul_fast_q5_k matmul_fast_q6_k";
    let tables = kernel_report(env!("OUT_DIR"), "86 120", kernels).unwrap();
    assert!(tables.contains("| matmul_fast_q4_k | sm_120 | 7."), "{tables}");
}

/// They use every register that they can have, so a small change may tip them over.
#[test]
fn decode_kernels_spill_on_neither_the_oldest_card_nor_the_newest() {
    let tables =
        kernel_report(env!("OUT_DIR"), "75 120", &format!("{INT8_FAMILIES} matvec_experts")).unwrap();
    assert!(tables.contains("| matvec_int8_4 | sm_120 |"), "{tables}");
}

#[test]
fn the_report_notices_a_costly_loop_and_a_missing_one() {
    let (folder, name) = (scratch(), "matvec_int8_1.compute_75.ptx");
    let ptx = std::fs::read_to_string(Path::new(env!("OUT_DIR")).join(name)).unwrap();
    // By the kernels' numbers for types, the loop of q4_k is called q8_0's, and iq4_xs's is called q6_k's.
    let renamed = [(13, 3), (16, 13), (18, 4), (20, 18)].into_iter().fold(ptx, |ptx, (from, to)| {
        ptx.replace(&format!("// loop of type {from}\n"), &format!("// loop of type {to}\n"))
    });
    std::fs::write(folder.path().join(name), renamed).unwrap();
    let complaints = kernel_report(&folder, "86", "matvec_int8_1").unwrap_err();
    for text in ["has no loop for q4_k", "of q8_0, where 0.8 are allowed", "of q6_k, where 1.4 are allowed"] {
        assert!(complaints.contains(text), "no {text} in\n{complaints}");
    }
}
