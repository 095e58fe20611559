//! Speculation: the MTP block, draft models and n-grams.

mod block;
mod command;
mod distribution;
mod plans;
mod rounds;
mod same_text;

use std::ops::ControlFlow;

use piebald::engine::{
    DraftKind, Engine, EngineOptions, GenerateOptions, Generated, Sampler, SamplerOptions, SequenceId,
};
use piebald::model::{Cache, DraftHead, Model};
use piebald::{Context, DType, PlaceOptions, SplitMode, io::Access};

use crate::support::mtp::{OFTEN_RIGHT, with_mtp};
use crate::support::{
    Random, scratch,
    tiny::{Contents, Tiny},
};

const CONTEXT: usize = 64;

fn tiny(architecture: &'static str) -> Tiny {
    let sizes =
        Tiny { width: 64, heads: 2, kv_heads: 2, head_size: 32, feed_forward: 64, ..Tiny::new(architecture) };
    Tiny { dtype: DType::Q8_0, vocabulary: 288, ..sizes }
}

fn open(contents: &Contents) -> Model {
    Model::open(contents.write(scratch().path().join("model.gguf")), Access::Read).unwrap()
}

/// The same model with a little noise in its head, which makes a drafter that is often right.
fn with_noise(mut contents: Contents) -> Contents {
    let (tensor, mut random) = (contents.tensor("output.weight"), Random::new(9));
    tensor.values.iter_mut().for_each(|value| *value *= 1.0 + 0.25 * random.normal());
    contents
}

/// A model alone, and with the drafter that `case` names. `ngram` has none.
fn models(case: &str) -> [Model; 2] {
    let hybrid = || with_mtp(&tiny("qwen35"), OFTEN_RIGHT);
    let untied = || Tiny { tied: false, ..tiny("gpt2") };
    let windowed = || {
        let mut contents = tiny("llama").build();
        contents.set("attention.sliding_window", 6u32);
        contents
    };
    let (name, head) =
        case.strip_suffix(" coarse").map_or((case, DraftHead::Exact), |name| (name, DraftHead::Coarse));
    let model = open(&match name {
        "llama draft" => tiny("llama").build(),
        "gpt2 draft" => untied().build(),
        "mistral draft" => windowed(),
        // With weak attention it answers alike wherever it meets the same few tokens.
        "ngram" => {
            let mut contents = hybrid();
            contents.tensor("blk.1.attn_output.weight").values.iter_mut().for_each(|value| *value *= 0.05);
            contents
        }
        "mtp of experts" => with_mtp(&Tiny { experts: 4, ..tiny("qwen35moe") }, OFTEN_RIGHT),
        _ => hybrid(),
    });
    let draft = |contents| model.with_draft(&open(&with_noise(contents)), head).unwrap();
    let drafting = match name {
        "mtp" | "mtp of experts" => model.with_mtp(head).unwrap(),
        "ngram" => model.clone(),
        "qwen35 draft" => draft(hybrid()),
        "llama draft" => draft(tiny("llama").build()),
        "gpt2 draft" => draft(untied().build()),
        "mistral draft" => draft(windowed()),
        _ => panic!("no case {case}"),
    };
    [model, drafting]
}

fn options(kind: DraftKind, drafts: Option<usize>) -> EngineOptions {
    let mut cache = Cache::new(CONTEXT);
    (cache.rollback, cache.window_batch) = (drafts.unwrap_or(3), 16);
    let mut options = EngineOptions::new(cache);
    (options.batch, options.speculation.kind, options.speculation.drafts) = (16, kind, drafts);
    options
}

fn load(model: &Model, (devices, mode): (&str, SplitMode), options: EngineOptions) -> (Engine, SequenceId) {
    let context = Context::open(devices).unwrap();
    let placement = model.place(options.cache, &PlaceOptions::new(mode, context.devices())).unwrap();
    let mut engine = Engine::load(model, &context, placement.tensors(), options, &mut |_, _| {}).unwrap();
    let sequence = engine.add().unwrap();
    (engine, sequence)
}

const CPU: (&str, SplitMode) = ("cpu", SplitMode::None);

fn greedy() -> Sampler {
    Sampler::new(SamplerOptions::default()).unwrap()
}

/// The answer to `prompt` in an emptied sequence.
fn answer(
    (engine, sequence): &mut (Engine, SequenceId),
    prompt: &[u32],
    sampler: &mut Sampler,
    (limit, end): (Option<usize>, Option<u32>),
) -> Generated {
    let mut options = GenerateOptions::default();
    (options.limit, options.end_tokens) = (limit, end.into_iter().collect());
    engine.truncate(*sequence, 0).unwrap();
    engine.generate(*sequence, prompt, sampler, &options, &mut |_| ControlFlow::Continue(())).unwrap()
}
