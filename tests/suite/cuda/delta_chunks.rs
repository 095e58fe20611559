//! A delta net's prompt in chunks: what it costs, and that a model takes it. The table of cases checks its kernels.

use piebald::{BufferType, CompileOptions, Context, DType, Graph, Result, Role, TensorSpec};

use crate::support::{
    Random,
    command::{THREE_CARDS, TWO_CARDS, piebald, simulated},
    logits::token_list,
    on_rig::OnRig,
    scratch,
    tiny::Tiny,
};

/// One of the 27B `qwen35`'s 16 key heads, with its value heads.
const HEADS: usize = 3;
const LEN: usize = 128;
const TOKENS: usize = 512;
/// The warp instructions for each token and value head of a kernel that takes token after token: `delta_rule_128` at
/// commit aa25c51, on the same simulator and sizes.
const TOKEN_BY_TOKEN: f64 = 8264.0;

fn run_rule(context: &Context) -> Result<()> {
    let (mut graph, place) = (Graph::new(), BufferType::Device(context.devices()[0]));
    let mut stored = |name, shape: [usize; 3]| {
        graph.tensor(
            TensorSpec::new(name, DType::F32, shape).with_role(Role::State).with_buffer(place.clone()),
        )
    };
    let qkv =
        [stored("q", [LEN, 1, TOKENS])?, stored("k", [LEN, 1, TOKENS])?, stored("v", [LEN, HEADS, TOKENS])?];
    let (gate, beta) = (stored("gate", [1, HEADS, TOKENS])?, stored("beta", [1, HEADS, TOKENS])?);
    let state = stored("state", [LEN, LEN, HEADS])?;
    let result = graph.delta_rule(qkv, gate, beta, state)?;
    graph.output(result)?;

    let (tensors, mut random) = (context.allocate(graph.tensors())?, Random::new(0));
    for tensor in tensors.iter() {
        let size = if tensor.spec().name == "gate" { -0.05 } else { 0.05 };
        let values = (0..tensor.spec().shape.elements()).map(|_| size * random.normal().abs());
        tensor.write_values(&values.collect::<Vec<_>>())?;
    }
    let mut executable = context.compile(&graph, &tensors, &CompileOptions::default())?;
    executable.run()?;
    assert!(executable.output::<f32>(result)?.iter().all(|value| value.is_finite()));
    Ok(())
}

#[test]
fn the_rule_takes_a_prompt_in_a_tenth_of_the_instructions_of_token_by_token() {
    let body = OnRig::new(|_| {
        ["cuda:0", "cuda:1"].iter().for_each(|card| run_rule(&Context::open(card).unwrap()).unwrap());
    });
    let stats = body.run(THREE_CARDS, "", &[]).passed();
    // These have compute capability 7.5 and 8.6.
    for card in 0..2 {
        let card = &stats["devices"][card];
        let each = card["warp_instructions"].as_f64().unwrap() / (TOKENS * HEADS) as f64;
        assert!(each > 0.0 && each <= TOKEN_BY_TOKEN / 10.0, "{each} for each token and head:\n{card}");
    }
}

fn tiny() -> Tiny {
    Tiny { layers: 1, width: 64, feed_forward: 64, kv_heads: 1, delta_head_size: LEN, ..Tiny::new("qwen35") }
}

const HALVES: &str = "--split-mode tensor --tensor-split 1,1";

#[test]
fn a_model_agrees_with_ref_over_padded_passes() {
    let (folder, tokens) = (scratch(), tiny().tokens(45));
    let model = tiny().write(&folder);
    let expected = piebald("logits --devices ref").model(&model).logits(&tokens);
    // Two passes in chunks, and then the kernel for a few tokens.
    let logits = simulated(TWO_CARDS, "logits -b 21").words(HALVES).model(&model).logits(&tokens);
    assert!(logits.largest_gap(&expected) < 0.01, "{}", logits.largest_gap(&expected));
}

#[test]
fn a_layer_takes_three_kernels_and_its_padding_at_most_one_more_run() {
    let folder = scratch();
    let model = tiny().write(&folder);
    // Both are passes of 48 tokens: three chunks.
    let [full, padded] = [48, 41].map(|tokens| {
        let run = simulated(TWO_CARDS, "logits").words(HALVES).model(&model);
        let run = run.option("--tokens", token_list(&tiny().tokens(tokens)));
        run.option("-o", folder.path().join("out.npy")).succeeds()
    });
    for card in 0..2 {
        let kernels = full.stats["devices"][card]["by_kernel"].as_object().unwrap().keys();
        let kernels: Vec<_> =
            kernels.filter(|name| name.starts_with("delta") || *name == "causal_conv").collect();
        assert_eq!(kernels, ["delta_net_finish", "delta_net_prepare", "delta_scan"]);
        let [full, padded] = [&full, &padded]
            .map(|run| run.count(&format!("/devices/{card}/by_kernel/delta_scan/warp_instructions")));
        assert!(3 * padded <= 4 * full, "{padded} instructions with padding, and {full} without");
    }
}
