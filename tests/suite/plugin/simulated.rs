//! Small models on simulated cards: the results, and the work that a token takes.

use piebald::DType;

use super::{Baseline, Llama, Ran, SLICE_TYPES};
use crate::support::{command::TWO_CARDS, scratch, tiny::Tiny};

#[test]
fn repacked_weights_agree_in_every_mode() {
    let folder = scratch();
    let model = Tiny { dtype: DType::Q8_0, ..Tiny::new("llama") }.write(&folder);
    let baseline = Baseline::new(&model, "");
    for options in ["-sm layer", "-sm layer -fa off", "-sm row", "-sm tensor", "-sm tensor -ub 1"] {
        let llama = Llama::on_rig(TWO_CARDS, "perplexity", &model).words("-ub 29").words(options);
        let ran = baseline.is_within(2e-3, llama);
        assert!(!ran.log.contains("left to ggml"), "{}", ran.log);
        assert!(ran.count("/devices/0/kernels") > 0 && ran.count("/devices/1/kernels") > 0);
    }
}

#[test]
fn no_op_of_qwen35_is_left_to_ggml() {
    let folder = scratch();
    let model = Tiny { layers: 3, head_size: 256, ..Tiny::new("qwen35") }.write(&folder);
    let baseline = Baseline::new(&model, "");
    for (options, graphs) in [("-sm row -ub 20", 3.0), ("-sm tensor -ub 1", 2.0)] {
        let ran = baseline.is_within(1e-4, Llama::on_rig(TWO_CARDS, "perplexity", &model).words(options));
        assert!(!ran.log.contains("left to ggml"), "{}", ran.log);
        assert_eq!(ran.graph_splits(), graphs, "{options}");
    }
}

#[test]
fn a_token_in_tensor_mode_takes_one_launch_a_card_or_else_four_peer_copies_a_layer() {
    const LAYERS: u64 = 3;
    const MORE_TOKENS: u64 = 4;
    let folder = scratch();
    let model = Tiny { layers: LAYERS as usize, ..Tiny::new("llama") }.write(&folder);
    let texts = [("auto", 0, 1), ("copy", 4 * LAYERS, 2 * LAYERS + 1)].map(|(exchange, copies, launches)| {
        let [short, long] = [3, 3 + MORE_TOKENS as usize].map(|count| {
            let llama = Llama::on_rig(TWO_CARDS, "completion", &model).words("-sm tensor");
            llama
                .env(SLICE_TYPES, "q6_k,q4_k")
                .env("PIEBALD_EXCHANGE", exchange)
                .completing("xyz", count)
                .succeeds()
        });
        let added = |counter: &str| long.count(counter) - short.count(counter);
        assert_eq!(added("/peer_copies"), MORE_TOKENS * copies);
        for device in 0..2 {
            assert_eq!(added(&format!("/devices/{device}/graph_launches")), MORE_TOKENS * launches);
            assert_eq!(added(&format!("/devices/{device}/kernel_launches")), 0);
            assert_eq!(added(&format!("/devices/{device}/allocations")), 0);
            assert_eq!(long.count(&format!("/devices/{device}/live_allocations")), 0);
        }
        let compilations = |ran: &Ran| ran.log.matches("piebald: compiled").count();
        assert_eq!(compilations(&long), compilations(&short));
        long.stdout
    });
    assert_eq!(texts[0], texts[1]);
}
