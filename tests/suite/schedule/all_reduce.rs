//! `Graph::all_reduce`, with which a frontend sums the parts that it has cut itself.

use piebald::{BufferType, CompileOptions, Context, DType, DeviceId, Graph, NodeId};

use super::refused;
use crate::support::{command::THREE_CARDS, on_rig::OnRig};

const LEN: usize = 40;

fn pinned(graph: &mut Graph, node: NodeId, device: usize) -> NodeId {
    graph.pin(node, BufferType::Device(DeviceId(device))).map(|()| node).unwrap()
}

/// Device `d` of `holders` contributes `d + 1` times the input, and each of `team` hands back the sum.
fn check_sum(context: &Context, holders: &[usize], team: &[usize]) {
    let mut graph = Graph::new();
    let input = graph.input("x", DType::F32, [LEN]).unwrap();
    let mut scaled = |node, factor: usize, device| {
        let product = graph.scale(node, factor as f32, 0.0).unwrap();
        pinned(&mut graph, product, device)
    };
    let parts: Vec<_> = holders.iter().map(|&device| scaled(input, device + 1, device)).collect();
    let sum = graph.all_reduce(&parts, &team.iter().copied().map(DeviceId).collect::<Vec<_>>()).unwrap();
    let read = |&device| {
        let negated = graph.scale(sum, -1.0, 0.0).unwrap();
        graph.output(negated).unwrap();
        pinned(&mut graph, negated, device)
    };
    let outputs: Vec<_> = team.iter().map(read).collect();

    let tensors = context.allocate(&[]).unwrap();
    let mut executable = context.compile(&graph, &tensors, &CompileOptions::default()).unwrap();
    let factor = holders.iter().map(|device| device + 1).sum::<usize>() as f32;
    for run in 1..3 {
        let values: Vec<_> = (0..LEN).map(|at| (run * at) as f32).collect();
        executable.set_input(input, &values).and_then(|()| executable.run()).unwrap();
        let expected: Vec<_> = values.iter().map(|value| -value * factor).collect();
        for &output in &outputs {
            assert_eq!(executable.output::<f32>(output).unwrap(), expected, "{holders:?} for {team:?}");
        }
    }
}

fn check_teams(devices: &str) {
    let context = Context::open(devices).unwrap();
    check_sum(&context, &[0, 1, 2], &[0, 1, 2]);
    check_sum(&context, &[0, 2], &[0, 1, 2]);
    check_sum(&context, &[1], &[0, 1]);
    check_sum(&context, &[2, 1], &[2, 1]);
}

#[test]
fn every_device_of_a_team_gets_the_sum_whichever_hold_parts() {
    let body = OnRig::new(check_teams);
    check_teams("cpu,cpu,cpu");
    body.run(THREE_CARDS, "auto", &[]).passed();
}

#[test]
fn parts_that_cannot_be_summed_are_refused() {
    let (mut graph, team) = (Graph::new(), [DeviceId(0), DeviceId(1)]);
    let [first, second, short] = [("a", LEN, 0), ("b", LEN, 1), ("c", 8, 1)].map(|(name, len, device)| {
        let input = graph.input(name, DType::F32, [len]).unwrap();
        let product = graph.scale(input, 2.0, 0.0).unwrap();
        pinned(&mut graph, product, device)
    });
    let loose = graph.scale(first, 2.0, 0.0).unwrap();
    refused(graph.all_reduce(&[], &team), &["one or more parts"]);
    refused(graph.all_reduce(&[first, short], &team), &["one shape"]);
    for parts in [[second, first], [first, first], [first, loose]] {
        refused(graph.all_reduce(&parts, &team), &["pinned to its own", "order"]);
    }
}
