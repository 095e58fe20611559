//! The `qwen35` architecture: delta nets and gated attention, whole and split.

use piebald::model::{Cache, Model, Session, SessionOptions};
use piebald::{Context, PlaceOptions, SplitMode, io::Access};

use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    llama_cpp, scratch,
    tiny::Tiny,
};

fn tiny() -> Tiny {
    Tiny { layers: 3, head_size: 256, ..Tiny::new("qwen35") }
}

const MODES: [&str; 3] = ["--devices cuda:1", "--split-mode row", "--split-mode tensor"];

#[test]
fn agrees_with_llama_cpp_in_one_batch_and_token_by_token() {
    let (folder, tokens) = (scratch(), tiny().tokens(19));
    let model = tiny().write(&folder);
    let theirs = llama_cpp::logits(&model, &tokens);
    for batch in [512, 1] {
        let on_cpu = ["--devices ref", "--devices cpu", "--devices cpu,cpu,cpu --split-mode tensor"];
        let on_cpu = on_cpu.map(|options| (options, piebald("logits")));
        for (options, command) in
            on_cpu.into_iter().chain(MODES.map(|options| (options, simulated(TWO_CARDS, "logits"))))
        {
            let gap = command
                .words(&format!("{options} -b {batch}"))
                .model(&model)
                .logits(&tokens)
                .largest_gap(&theirs);
            assert!(gap < 0.05, "{options} -b {batch} is {gap} from llama.cpp");
        }
    }
}

#[test]
fn pairs_of_the_fourth_position_stay_still_and_an_incomplete_mtp_block_is_left_out() {
    let (folder, tokens) = (scratch(), tiny().tokens(24));
    let mut contents = tiny().build();
    contents.set("rope.dimension_sections", vec![4i32, 1, 1, 2]);
    let plain = contents.write(folder.path().join("plain.gguf"));
    let logits = piebald("logits").model(&plain).logits(&tokens);
    assert!(logits.largest_gap(&llama_cpp::logits(&plain, &tokens)) < 0.05);

    contents.set("block_count", 4u32);
    contents.set("nextn_predict_layers", 1u32);
    contents.gain("blk.3.nextn.enorm", 256);
    let with_head = contents.write(folder.path().join("with-head.gguf"));
    assert!(piebald("logits").model(&with_head).logits(&tokens) == logits);
    let warning = piebald("run --raw -p ab -n 2").model(&with_head).succeeds().stderr;
    assert!(warning.contains("the MTP block can't be used") && warning.contains("nextn.hnorm"), "{warning}");
    piebald("run --raw -p ab --spec-type draft-mtp").model(&with_head).refuses(&["nextn.hnorm"]);
}

/// llama.cpp 9222 stretches any query or key that is longer than epsilon to a length of one. In the model's own code,
/// one that is much shorter than epsilon's square root is as good as zero.
#[test]
fn faint_queries_and_keys_stay_faint() {
    let (folder, tiny) = (scratch(), Tiny { width: 64, feed_forward: 64, ..Tiny::new("qwen35") });
    let tokens = tiny.tokens(10);
    let [faint, silent] = [1e-6, 0.0].map(|factor| {
        let mut contents = tiny.build();
        let taps = &mut contents.tensor("blk.0.ssm_conv1d.weight").values[..4 * 64 * 8];
        taps.iter_mut().for_each(|tap| *tap *= factor);
        contents.write(folder.path().join(format!("{factor}.gguf")))
    });
    let expected = llama_cpp::logits(&silent, &tokens);
    assert!(llama_cpp::logits(&faint, &tokens).largest_gap(&expected) > 0.5);
    // Nine tokens take the separate kernels, and the last takes the fused one.
    for command in [piebald("logits -b 9"), simulated(TWO_CARDS, "logits -b 9 --devices cuda:1")] {
        assert!(command.model(&faint).logits(&tokens).largest_gap(&expected) < 0.05);
    }
}

#[test]
fn nothing_falls_back_and_tensor_mode_has_two_exchanges_per_layer() {
    let folder = scratch();
    let model = tiny().write(&folder);
    for options in MODES {
        let printed = simulated(TWO_CARDS, "graph").words(options).model(&model).succeeds();
        assert!(
            printed.stdout.contains("delta_rule") && !printed.stdout.contains("cpu"),
            "{}",
            printed.stdout
        );
        // Splitting so small a model is slower than not, and the plan rightly says so.
        let all = printed.stdout + &printed.stderr;
        assert!(all.lines().all(|line| !line.contains("warning") || line.contains("slows prefill")), "{all}");
    }
    let [short, long] = [2, 3].map(|tokens| {
        let line = format!("run --raw -p ab --ignore-eos -n {tokens} --split-mode tensor --tensor-split 1,1");
        simulated(TWO_CARDS, &line).model(&model).succeeds()
    });
    let per_token = |counter: &str| long.count(counter) - short.count(counter);
    assert_eq!(per_token("/peer_copies"), 0);
    assert_eq!(per_token("/devices/1/by_kernel/exchange/in_graphs"), 2 * 3 + 2);
    // Each device has one slice of each matrix and of the state, although value heads take turns.
    assert_eq!(per_token("/devices/0/by_kernel/delta_net/in_graphs"), 2);
    assert_eq!(per_token("/devices/1/by_kernel/delta_net/in_graphs"), 2);
}

#[test]
fn llama_cpp_reads_what_quantize_writes() {
    let (folder, tokens) = (scratch(), tiny().tokens(20));
    let file = folder.path().join("q5_k_m.gguf");
    piebald("quantize --quant q5_k_m").model(tiny().write(&folder)).option("-o", &file).succeeds();
    let kl = piebald("logits").model(&file).logits(&tokens).mean_kl(&llama_cpp::logits(&file, &tokens));
    assert!(kl < 0.01, "{kl}");
}

#[test]
fn mixed_slice_types_agree_with_ref_on_the_same_slices() {
    let (folder, tokens) = (scratch(), tiny().tokens(20));
    let model = tiny().write(&folder);
    for mode in ["row", "tensor"] {
        let line = format!("logits --split-mode {mode} --tensor-split 38,27 --slice-types q6_k,q4_k -b 17");
        let reference = piebald(&line).words("--devices ref,ref").model(&model).logits(&tokens);
        let kl = simulated(TWO_CARDS, &line).model(&model).logits(&tokens).mean_kl(&reference);
        assert!(kl < 0.01, "{mode}: {kl}");
    }
}

#[test]
fn a_saved_state_resumes_to_the_same_tokens_whole_or_split() {
    let folder = scratch();
    let (model, state) = (tiny().write(&folder), folder.path().join("state"));
    let run = |options: &str| {
        simulated(TWO_CARDS, "run --json --ignore-eos --split-mode tensor").words(options).model(&model)
    };
    let tokens =
        |finished: crate::support::command::Finished| finished.json()["tokens"].as_array().unwrap().clone();
    let mixed = "--slice-types q6_k,q4_k";
    for (saving, loading) in [(mixed, mixed), ("", "--devices cpu")] {
        let all = tokens(run(saving).words("--raw -p abcdef -n 8").succeeds());
        let first =
            tokens(run(saving).words("--raw -p abcdef -n 3").option("--save-state", &state).succeeds());
        let rest = tokens(run(loading).words("-n 5").option("--load-state", &state).succeeds());
        assert_eq!([first, rest].concat(), all);
    }
}

#[test]
fn clearing_a_session_forgets_the_recurrent_state() {
    let (folder, tokens) = (scratch(), tiny().tokens(5));
    let model = Model::open(tiny().write(&folder), Access::default()).unwrap();
    let (context, cache) = (Context::open("cpu,cpu").unwrap(), Cache::new(16));
    let placement = model.place(cache, &PlaceOptions::new(SplitMode::Tensor, context.devices())).unwrap();
    let mut session =
        Session::load(&model, &context, placement.tensors(), SessionOptions::new(cache), &mut |_, _| {})
            .unwrap();
    let first = session.all_logits(&tokens).unwrap();
    session.clear().unwrap();
    assert!(session.all_logits(&tokens).unwrap() == first);
}
