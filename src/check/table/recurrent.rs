//! Cases for the ops that carry state. The state that they leave is compared too.

use super::Table;
use super::layers::{gain, vector, weighted_rms_norm};
use crate::check::source::{Home, Source, Strides, floats, source};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{DType, GluOp, Graph, NodeId, Result, SplitAxis, UnaryOp};

const AXES: [SplitAxis; 2] = [SplitAxis::Rows, SplitAxis::Columns];

/// How many slots the states of the cases with slots have.
pub(super) const SLOTS: usize = 7;

/// The ways in which a pass may use slots. In none does a token load what an earlier one stored.
pub(super) const SLOT_USES: [Values; 4] = [
    // One sequence whose every state is kept, round and round, so that later stores replace earlier ones.
    Values::Pattern("one-sequence", |_, column, token| match (column, token) {
        (0, 0) => 1.0,
        (0, _) => -1.0,
        _ => ((token + 1) % SLOTS) as f32,
    }),
    // Sequences of 2, 1, 2, 9, 18 and more tokens, with padding after the second. Slot 7 doesn't exist.
    Values::Pattern("sequences", |_, column, token| {
        let pair = match token {
            0 => [2, -1],
            1 => [-1, 2],
            2 => [0, 0],
            3 | 33 => [-2, -1],
            4 => [7, 3],
            5 => [-1, 7],
            6 => [4, -1],
            14 => [-1, 4],
            15 => [5, 1],
            16 => [-1, 5],
            32 => [-1, 0],
            34 => [-1, 6],
            _ => [-1, -1],
        };
        pair[column] as f32
    }),
    // Each token is a sequence, which leaves its state where the token before found its own.
    Values::Pattern("single-tokens", |_, column, token| token as f32 - column as f32),
    Values::Pattern("from-nothing", |_, column, token| if [column, token] == [1, 1] { 4.0 } else { -1.0 }),
];

fn slots(tokens: usize, uses: Values) -> Source {
    source(DType::I32, [2, tokens]).home(Home::Input).values(uses)
}

pub(super) fn causal_conv_in_slots(table: &mut Table) {
    let sources = |channels: usize, taps: usize, tokens: usize, uses| {
        let history = floats([channels, taps - 1, SLOTS]).written();
        [floats([channels, tokens]), floats([taps, channels]), history, slots(tokens, uses)]
    };
    let mut add = |sources: [Source; 4]| {
        table.add(sources, Tolerance::F32, |graph, nodes| {
            graph.causal_conv_in_slots(nodes[0], nodes[1], nodes[2], nodes[3], Some(UnaryOp::Silu))
        });
    };
    for uses in SLOT_USES {
        for (channels, taps, tokens) in [(37, 4, 1), (37, 4, 5), (513, 4, 40), (1, 2, 17), (20, 17, 36)] {
            add(sources(channels, taps, tokens, uses));
        }
    }
    for strides in Strides::UNUSUAL {
        add(sources(20, 4, 9, SLOT_USES[1]).map(|source| source.strides(strides)));
    }
    let ([x, kernel, history, slots], types) = (sources(64, 4, 9, SLOT_USES[1]), [DType::F32; 2]);
    for axis in AXES {
        add([x.clone(), kernel.clone(), history.clone().split(axis, &types), slots.clone()]);
    }
    add([x, kernel, history.parallel(SplitAxis::Columns, &types, 8), slots]);
}

pub(super) fn causal_conv(table: &mut Table) {
    let sources = |channels: usize, taps: usize, tokens: usize, batch: usize| {
        [
            floats([channels, tokens, batch]),
            floats([taps, channels]),
            floats([channels, taps - 1, batch]).written(),
        ]
    };
    let mut add = |sources: [Source; 3], activation| {
        table.add(sources, Tolerance::F32, move |graph, nodes| {
            graph.causal_conv(nodes[0], nodes[1], nodes[2], activation)
        });
        table.note(format_args!("{activation:?}"));
    };
    for tokens in [1, 2, 3, 4, 15, 16, 17, 40] {
        add(sources(37, 4, tokens, 2), Some(UnaryOp::Silu));
    }
    for (channels, taps) in [(1, 2), (128, 3), (129, 9), (513, 17)] {
        add(sources(channels, taps, 1, 1), None);
        add(sources(channels, taps, 19, 1), None);
    }
    for strides in Strides::UNUSUAL {
        add(sources(20, 4, 5, 3).map(|source| source.strides(strides)), None);
    }
    let [x, _, history] = sources(64, 4, 5, 1);
    add([x, source(DType::F16, [4, 64]).home(Home::Weight), history], None);
    for axis in AXES {
        add(sources(64, 4, 5, 1).map(|source| source.split(axis, &[DType::F32; 2])), None);
    }
}

/// The sources are `q`, `k`, `v`, the gate, beta, the state, and the slots if there are any.
///
/// The rule is stable only for unit keys, a decay below 1 and a beta between 0 and 1, as in a model.
pub(super) fn stable_rule(graph: &mut Graph, nodes: &[NodeId]) -> Result<NodeId> {
    let (k, beta) = (graph.l2_norm(nodes[1], 1e-6)?, graph.unary(UnaryOp::Sigmoid, nodes[4])?);
    let gate = graph.unary(UnaryOp::Softplus, nodes[3])?;
    let (qkv, gate) = ([nodes[0], k, nodes[2]], graph.scale(gate, -0.2, 0.0)?);
    match nodes.get(6) {
        Some(&slots) => graph.delta_rule_in_slots(qkv, gate, beta, nodes[5], slots),
        None => graph.delta_rule(qkv, gate, beta, nodes[5]),
    }
}

/// The sources of [`stable_rule`] without slots.
pub(super) fn rule_sources(
    [len, value_len]: [usize; 2],
    [key_heads, heads]: [usize; 2],
    tokens: usize,
    batch: usize,
) -> [Source; 6] {
    let (key, number) = (floats([len, key_heads, tokens, batch]), floats([1, heads, tokens, batch]));
    let (value, state) = (floats([value_len, heads, tokens, batch]), floats([len, value_len, heads, batch]));
    [key.clone(), key, value, number.clone(), number, state.written()]
}

/// The same with slots.
pub(super) fn rule_sources_in_slots(
    lens: [usize; 2],
    heads: [usize; 2],
    tokens: usize,
    uses: Values,
) -> [Source; 7] {
    let [q, k, v, gate, beta, _] = rule_sources(lens, heads, tokens, 1);
    [q, k, v, gate, beta, floats([lens[0], lens[1], heads[1], SLOTS]).written(), slots(tokens, uses)]
}

pub(super) fn delta_rule_in_slots(table: &mut Table) {
    let sources = |lens, tokens, uses| rule_sources_in_slots(lens, [2, 4], tokens, uses);
    let mut add = |sources: [Source; 7]| _ = table.add(sources, Tolerance::F32, stable_rule);
    for uses in SLOT_USES {
        for (lens, tokens) in [([16, 16], 1), ([128, 33], 5), ([6, 5], 9), ([16, 12], 40)] {
            add(sources(lens, tokens, uses));
        }
    }
    for strides in Strides::UNUSUAL {
        add(sources([16, 12], 9, SLOT_USES[1]).map(|source| source.strides(strides)));
    }
    for axis in AXES {
        let mut sources = sources([16, 12], 9, SLOT_USES[1]);
        sources[5] = sources[5].clone().split(axis, &[DType::F32; 2]);
        add(sources);
    }
}

pub(super) fn delta_rule(table: &mut Table) {
    let sources = rule_sources;
    let mut add = |sources: [Source; 6]| _ = table.add(sources, Tolerance::F32, stable_rule);
    for lens in [[1, 1], [6, 5], [32, 17], [100, 33], [128, 128], [132, 16], [256, 3]] {
        add(sources(lens, [1, 2], 1, 1));
        add(sources(lens, [2, 2], 3, 1));
    }
    add(sources([16, 16], [2, 6], 70, 2));
    for strides in Strides::UNUSUAL {
        add(sources([16, 12], [2, 4], 3, 2).map(|source| source.strides(strides)));
    }
    for axis in AXES {
        let [q, k, v, gate, beta, state] = sources([16, 12], [2, 4], 3, 1);
        let [q, v, state] = [q, v, state].map(|source| source.split(axis, &[DType::F32; 2]));
        add([q, k, v, gate, beta, state]);
    }
}

/// All of a delta net between its matrices. The last sources, as far as it has them, are the bias, the slots, and
/// other slots for the rule.
pub(super) fn delta_net_block(graph: &mut Graph, nodes: &[NodeId]) -> Result<NodeId> {
    delta_net_with(graph, nodes, |graph, qk| graph.smooth_l2_norm(qk, 1e-6))
}

/// The same with the norm that older releases of llama.cpp have. Its floor is about the length of faint keys.
pub(super) fn floored_delta_net_block(graph: &mut Graph, nodes: &[NodeId]) -> Result<NodeId> {
    delta_net_with(graph, nodes, |graph, qk| graph.l2_norm(qk, 1e-3))
}

fn delta_net_with(
    graph: &mut Graph,
    nodes: &[NodeId],
    key_norm: fn(&mut Graph, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    let [x, kernel, history, step, rate, beta, state, gain, gate] = std::array::from_fn(|at| nodes[at]);
    let ([channels, tokens, batch, _], [len, _, heads, _]) =
        (graph.shape(x)?.dims(), graph.shape(state)?.dims());
    let (all_heads, key_heads, slots) = (channels / len, (channels / len - heads) / 2, nodes.get(10));
    let x = match slots {
        Some(&slots) => graph.causal_conv_in_slots(x, kernel, history, slots, Some(UnaryOp::Silu))?,
        None => graph.causal_conv(x, kernel, history, Some(UnaryOp::Silu))?,
    };
    let x = graph.reshape(x, [len, all_heads, tokens, batch])?;
    let (qk, v) = (graph.narrow(x, 1, 0..2 * key_heads)?, graph.narrow(x, 1, 2 * key_heads..all_heads)?);
    let qk = key_norm(graph, qk)?;
    let (q, k) = (graph.narrow(qk, 1, 0..key_heads)?, graph.narrow(qk, 1, key_heads..2 * key_heads)?);

    let step = nodes.get(9).map_or(Ok(step), |&bias| graph.add(step, bias))?;
    let step = graph.unary(UnaryOp::Softplus, step)?;
    let (decay, beta) = (graph.mul(step, rate)?, graph.unary(UnaryOp::Sigmoid, beta)?);
    let per_head = [1, heads, tokens, batch];
    let (decay, beta) = (graph.reshape(decay, per_head)?, graph.reshape(beta, per_head)?);
    let mixed = match nodes.get(11).or(slots) {
        Some(&slots) => graph.delta_rule_in_slots([q, k, v], decay, beta, state, slots)?,
        None => graph.delta_rule([q, k, v], decay, beta, state)?,
    };

    let mixed = weighted_rms_norm(graph, mixed, gain)?;
    let mixed = graph.reshape(mixed, [len * heads, tokens, batch])?;
    graph.glu(GluOp::SwiGlu, gate, mixed)
}

/// The sources of [`delta_net_block`] with a bias, and without slots.
pub(super) fn net_sources(
    len: usize,
    [key_heads, heads]: [usize; 2],
    tokens: usize,
    batch: usize,
) -> Vec<Source> {
    const NEGATIVE: Values = Values::Pattern("negative", |normal, _, _| -0.3 * normal.abs());
    let (channels, per_head) = (len * (2 * key_heads + heads), floats([heads, tokens, batch]));
    vec![
        floats([channels, tokens, batch]),
        floats([4, channels]),
        floats([channels, 3, batch]).written(),
        per_head.clone(),
        vector(heads).values(NEGATIVE),
        per_head,
        floats([len, len, heads, batch]).written(),
        gain(len),
        floats([len * heads, tokens, batch]),
        vector(heads),
    ]
}

/// The same with slots for the convolution, and others for the rule if there are two `uses`.
pub(super) fn net_sources_in_slots(
    len: usize,
    heads: [usize; 2],
    tokens: usize,
    state_slots: usize,
    uses: &[Values],
) -> Vec<Source> {
    let mut sources = net_sources(len, heads, tokens, 1);
    sources[2] = floats([len * (2 * heads[0] + heads[1]), 3, SLOTS]).written();
    sources[6] = floats([len, len, heads[1], state_slots]).written();
    sources.extend(uses.iter().map(|&uses| slots(tokens, uses)));
    sources
}

/// Taps that give queries and keys no length, which only the epsilons keep finite, or about the epsilon's square root.
pub(super) const FAINT_TAPS: [Values; 2] =
    [Values::Pattern("zero", |_, _, _| 0.0), Values::Pattern("tiny", |normal, _, _| normal * 3e-4)];

pub(super) fn delta_net(table: &mut Table) {
    let sources = net_sources;
    fn add(table: &mut Table, sources: impl Into<Vec<Source>>) -> &mut Table {
        table.add(sources, Tolerance::F32.times(4), delta_net_block)
    }
    // CUDA has one kernel for up to eight tokens, and heads of up to 128 in multiples of four.
    for tokens in [1, 2, 4, 8, 9] {
        add(table, sources(128, [2, 6], tokens, 1));
        add(table, sources(32, [3, 3], tokens, 2)).with_every_option();
    }
    for len in [4, 30, 60, 64, 68, 124, 132] {
        add(table, sources(len, [1, 2], 2, 1));
    }
    add(table, sources(16, [16, 48], 3, 3));
    add(table, &sources(16, [2, 4], 2, 1)[..9]);
    for strides in Strides::UNUSUAL {
        let mut unusual = sources(16, [2, 4], 3, 2);
        let is_weight = |source: &Source| source.home == Home::Mirrored;
        unusual.iter_mut().filter(|source| !is_weight(source)).for_each(|source| source.strides = strides);
        add(table, unusual.clone());
        // The state alone has to be aligned.
        unusual[6].strides = Strides::Dense;
        add(table, unusual);
    }
    let in_slots = |len, tokens, state_slots, uses: &[Values]| {
        net_sources_in_slots(len, [2, 4], tokens, state_slots, uses)
    };
    for uses in SLOT_USES {
        for (len, tokens) in [(32, 1), (128, 3), (20, 8), (16, 9)] {
            add(table, in_slots(len, tokens, SLOTS, &[uses]));
        }
    }
    // One kernel can't serve a convolution and a rule that differ in their slots, or in how many they have.
    add(table, in_slots(16, 4, SLOTS, &SLOT_USES[..2]));
    add(table, in_slots(16, 4, 2, &SLOT_USES[..1]));
    for taps in FAINT_TAPS {
        let mut faint = sources(16, [2, 4], 2, 1);
        faint[1].values = taps;
        add(table, faint.clone());
        table.add(faint, Tolerance::F32.times(4), floored_delta_net_block).note("floored");
    }
}
