//! In `layer` mode, cards work on successive batches of a prompt at once.

use std::ops::ControlFlow;

use piebald::engine::{EngineOptions, Event, GenerateOptions, Sampler, SamplerOptions, Session, Stop};
use piebald::model::{Cache, Model};
use piebald::{Context, DType, Error, PlaceOptions, SplitMode, io::Access};

use crate::support::{
    command::{THREE_CARDS, TWO_CARDS},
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
