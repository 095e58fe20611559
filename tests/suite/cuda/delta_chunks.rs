//! What a delta net's prompt costs in chunks. The table of cases checks its results.

use piebald::{BufferType, CompileOptions, Context, DType, Graph, Result, Role, TensorSpec};

use crate::support::{Random, command::THREE_CARDS, on_rig::OnRig};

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
fn the_rule_takes_a_prompt_in_a_fraction_of_the_instructions_of_token_by_token() {
    let body = OnRig::new(|_| {
        ["cuda:0", "cuda:1"].iter().for_each(|card| run_rule(&Context::open(card).unwrap()).unwrap());
    });
    let stats = body.run(THREE_CARDS, "", &[]).passed();
    // These have compute capability 7.5 and 8.6.
    for card in 0..2 {
        let card = &stats["devices"][card];
        let each = card["warp_instructions"].as_f64().unwrap() / (TOKENS * HEADS) as f64;
        assert!(each > 0.0 && each <= TOKEN_BY_TOKEN / 6.0, "{each} for each token and head:\n{card}");
    }
}
