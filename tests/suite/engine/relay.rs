//! In `layer` mode, cards work on successive batches of a prompt at once.

use std::ops::ControlFlow;

use piebald::engine::{EngineOptions, Event, GenerateOptions, Sampler, SamplerOptions, Session, Stop};
use piebald::model::{Cache, Model};
use piebald::{Context, DType, Error, PlaceOptions, SplitMode, io::Access};

use crate::plan::REFERENCE;
use crate::support::{
    command::{THREE_CARDS, TWO_CARDS, simulated},
    mtp::{OFTEN_RIGHT, with_mtp},
    on_rig::OnRig,
    scratch,
    tiny::Tiny,
};

const BATCH: usize = 3;

/// A hybrid, so that a batch which is read twice, out of turn or with another's inputs shows in every later logit.
fn tiny() -> Tiny {
    Tiny { layers: 4, width: 64, feed_forward: 64, head_size: 32, dtype: DType::Q8_0, ..Tiny::new("qwen35") }
}

fn session(overlap: bool, host_layers: usize) -> Session {
    let (folder, context, cache) = (scratch(), Context::open("auto").unwrap(), Cache::new(64));
    let model = Model::open(tiny().write(&folder), Access::Map).unwrap();
    let mut placing = PlaceOptions::new(SplitMode::Layer, context.devices());
    placing.host_layers = host_layers;
    let mut options = EngineOptions::new(cache);
    (options.batch, options.compile.overlap) = (BATCH, overlap);
    Session::load(&model, &context, model.place(cache, &placing).unwrap().tensors(), options, &mut |_, _| {})
        .unwrap()
}

#[test]
fn logits_are_those_of_one_batch_at_a_time_in_any_stream_order() {
    let body = OnRig::new(|host_layers| {
        let prompt = tiny().tokens(7 * BATCH + 1);
        let [one_by_one, at_once] = [false, true].map(|overlap| {
            let mut session = session(overlap, host_layers.parse().unwrap());
            [(); 2].map(|()| session.last_logits(&prompt).unwrap().to_vec())
        });
        assert!(one_by_one == at_once);
    });
    for seed in 0..6 {
        let (rig, host_layers) = ([TWO_CARDS, THREE_CARDS][seed % 2], if seed < 4 { "0" } else { "1" });
        body.run(rig, host_layers, &[("CUDA_SIM_SEED", &seed.to_string())]).passed();
    }
}

#[test]
fn a_prompt_that_is_cancelled_stays_as_far_as_was_reported() {
    let body = OnRig::new(|_| {
        let (mut session, prompt) = (session(true, 0), tiny().tokens(6 * BATCH));
        let expected = session.last_logits(&prompt).unwrap().to_vec();
        session.clear().unwrap();
        let mut greedy = Sampler::new(SamplerOptions::default()).unwrap();
        let mut observe = |event| {
            if event == Event::Read(4 * BATCH) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let answer =
            session.generate(&prompt, &mut greedy, &GenerateOptions::default(), &mut observe).unwrap();
        assert_eq!((answer.stop, session.history()), (Stop::Cancelled, &prompt[..4 * BATCH]));
        assert!(session.last_logits(&prompt[4 * BATCH..]).unwrap() == expected);
    });
    body.run(TWO_CARDS, "", &[("CUDA_SIM_SEED", "1")]).passed();
}

#[test]
fn a_card_that_is_lost_among_the_batches_is_named_and_no_token_is_added() {
    let body = OnRig::new(|card| {
        let mut session = session(true, 0);
        let error = session.feed(&tiny().tokens(20 * BATCH)).unwrap_err();
        assert!(matches!(error, Error::Device { .. }) && error.to_string().contains(card), "{error}");
        assert_eq!(session.history(), [0; 0]);
    });
    for card in 0..2 {
        let fault = format!("lose_device={card},lose_after_kernels=100");
        body.run(TWO_CARDS, &format!("cuda:{card}"), &[("CUDA_SIM_FAULTS", &fault)]).passed();
    }
}

/// One card's layers take `t` for a batch. Eight batches then take `9t` on two such cards, not `16t`.
#[test]
fn by_the_modelled_clock_two_cards_read_a_prompt_in_little_over_half_the_time() {
    let folder = scratch();
    let rig = folder.path().join("rig.toml");
    std::fs::write(&rig, REFERENCE.replace("427.0", "2.0").replace("345.0", "2.0")).unwrap();
    let tiny = Tiny { dtype: DType::Q8_0, ..Tiny::new("qwen35") };
    let plain = Tiny { architecture: "llama", ..tiny.clone() }.write(&folder);
    // The MTP block gives the second card more work, and reads the first card's embeddings after the last layer.
    let drafting = with_mtp(&tiny, OFTEN_RIGHT).write(folder.path().join("mtp.gguf"));
    for (model, speculation, least) in [(plain, "none", 1.55), (drafting, "draft-mtp", 1.3)] {
        let [one_by_one, at_once] = ["--no-overlap", ""].map(|switch| {
            let [once, twice] = [1, 2].map(|repeats| {
                let line = format!("bench -p 16 -b 2 -n 0 -r {repeats} -c 32 -sm layer -ts 1,1 {switch}");
                let run = simulated(&rig, &line).option("--spec-type", speculation).model(&model).succeeds();
                run.stats["modelled_seconds"].as_f64().unwrap()
            });
            twice - once
        });
        assert!(one_by_one > least * at_once, "{one_by_one} against {at_once} with {speculation}");
    }
}
