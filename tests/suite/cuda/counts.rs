//! Kernels per token on the simulator.

use std::path::Path;

use piebald::DType;

use crate::support::{
    command::{Finished, THREE_CARDS, TWO_CARDS, simulated},
    mixture::MIXTURES,
    scratch,
    tiny::Tiny,
};

const LAYERS: u64 = 3;

/// What one more decoded token adds to a counter.
fn per_token(model: &Path, options: &str) -> impl Fn(&str) -> u64 + use<> {
    per_token_on(TWO_CARDS, model, options)
}

fn per_token_on(rig: &str, model: &Path, options: &str) -> impl Fn(&str) -> u64 + use<> {
    let decode = |tokens: u32| -> Finished {
        let line = format!("run --raw -p a --ignore-eos -n {tokens} {options}");
        simulated(rig, &line).model(model).succeeds()
    };
    let (short, long) = (decode(2), decode(3));
    move |counter| long.count(counter) - short.count(counter)
}

#[track_caller]
fn assert_is_steady(count: &impl Fn(&str) -> u64) {
    assert_eq!(count("/devices/0/allocations") + count("/devices/1/allocations"), 0);
    assert_eq!(count("/host_syncs"), 1);
    assert!(count("/host_copies") <= 8, "{} copies to or from the host", count("/host_copies"));
}

#[test]
fn a_token_on_one_card_is_one_graph_of_six_kernels_a_layer() {
    let folder = scratch();
    for (architecture, dtype, cache, per_layer) in [
        ("llama", DType::Q4_K, "f16", 6),
        ("llama", DType::Q8_0, "q8_0", 6),
        ("qwen2", DType::Q5_0, "f16", 6),
        ("qwen3", DType::Q6_K, "f16", 6),
        ("llama", DType::F16, "f16", 6),
    ] {
        let model = Tiny { layers: LAYERS as usize, dtype, ..Tiny::new(architecture) }.write(&folder);
        let count = per_token(&model, &format!("--devices cuda:0 --cache-type {cache}"));
        assert_eq!((count("/devices/0/graph_launches"), count("/devices/0/kernel_launches")), (1, 0));
        assert_is_steady(&count);
        let kernels = count("/devices/0/kernels");
        assert!(kernels <= per_layer * LAYERS + 4, "{architecture} in {dtype} takes {kernels} kernels");
    }
}

#[test]
fn split_modes_keep_to_their_copies_launches_and_waits() {
    let folder = scratch();
    let model = Tiny { layers: LAYERS as usize, heads: 8, ..Tiny::new("llama") }.write(&folder);
    for (mode, peer_copies) in [("tensor", 4 * LAYERS + 4), ("row", 8 * LAYERS + 4), ("layer", 2)] {
        let split = format!("--split-mode {mode} --tensor-split 1,1 --slice-types q6_k,q4_k");
        let count = per_token(&model, &format!("--devices cuda:0,cuda:1 --exchange copy {split}"));
        assert!((1..=peer_copies).contains(&count("/peer_copies")), "{mode}: {}", count("/peer_copies"));
        assert_is_steady(&count);
        for device in (0..2).filter(|_| mode == "tensor") {
            let count = |counter| count(&format!("/devices/{device}/{counter}"));
            let (kernels, launches) = (count("kernels"), count("graph_launches") + count("kernel_launches"));
            // Each exchange of partial sums ends a graph, and adds one kernel to the six.
            assert!((8 * LAYERS..=8 * LAYERS + 8).contains(&kernels), "card {device} runs {kernels} kernels");
            assert!(launches <= 2 * LAYERS + 4, "card {device} is called {launches} times");
        }
    }
}

#[test]
fn a_token_in_tensor_mode_is_one_graph_on_each_card_and_no_peer_copy() {
    let folder = scratch();
    let model = Tiny { heads: 12, kv_heads: 3, feed_forward: 768, dtype: DType::Q8_0, ..Tiny::new("llama") };
    let model = model.write(&folder);
    for (rig, shares, sampling) in
        [(TWO_CARDS, "2,1", ""), (TWO_CARDS, "2,1", "--temp 0.8"), (THREE_CARDS, "1,1,1", "--temp 0.8")]
    {
        let count =
            per_token_on(rig, &model, &format!("--split-mode tensor --tensor-split {shares} {sampling}"));
        assert_is_steady(&count);
        assert_eq!(count("/peer_copies"), 0);
        for card in 0..shares.split(',').count() {
            let count = |counter| count(&format!("/devices/{card}/{counter}"));
            assert_eq!([count("graph_launches"), count("kernel_launches"), count("allocations")], [1, 0, 0]);
            // The embedding, two in each layer, and the likeliest logits.
            assert_eq!(count("by_kernel/exchange/in_graphs"), 6);
        }
    }
}

#[test]
fn a_layer_in_tensor_mode_takes_eight_kernels_on_a_card_or_seven_with_a_delta_net() {
    let folder = scratch();
    let kernels = |architecture, layers| {
        let tiny = Tiny { layers, heads: 8, dtype: DType::Q4_K, ..Tiny::new(architecture) };
        let options = "--split-mode tensor --tensor-split 1,1 --slice-types q8_0,q4_0 -c 32768";
        let count = per_token(&tiny.write(&folder), options);
        [0, 1].map(|card| count(&format!("/devices/{card}/kernels")))
    };
    let added = |fewer: [u64; 2], more: [u64; 2]| [more[0] - fewer[0], more[1] - fewer[1]];
    assert_eq!(added(kernels("llama", 1), kernels("llama", 2)), [8, 8]);
    // Every second layer of this model has attention.
    let [two, three, four] = [2, 3, 4].map(|layers| kernels("qwen35", layers));
    assert_eq!([added(two, three), added(three, four)], [[7, 7], [8, 8]]);
}

#[test]
fn a_token_of_a_mixture_is_one_graph_on_each_card_with_two_exchanges_a_layer() {
    let folder = scratch();
    for architecture in MIXTURES {
        let model = Tiny { dtype: DType::Q8_0, ..Tiny::mixture(architecture) }.write(&folder);
        let count = per_token(&model, "--split-mode tensor --tensor-split 1,1 --slice-types q8_0,q4_0");
        assert_is_steady(&count);
        assert_eq!(count("/peer_copies"), 0);
        for card in 0..2 {
            let count = |counter| count(&format!("/devices/{card}/{counter}"));
            assert_eq!([count("graph_launches"), count("kernel_launches")], [1, 0], "{architecture}");
            assert_eq!(count("by_kernel/exchange/in_graphs"), 6, "{architecture}");
            assert_eq!(count("by_kernel/matvec_experts/in_graphs"), 4, "{architecture}");
        }
    }
}
