//! The engine: several sequences, its kept passes, and generation.

mod generate;
mod passes;
mod random_edits;
mod relay;
mod scheduler;
mod sequences;

use piebald::engine::{Engine, EngineOptions};
use piebald::model::{Cache, Model};
use piebald::{Context, DType, PlaceOptions, SplitMode, io::Access};

use crate::support::{scratch, tiny::Tiny};

const WINDOW: usize = 5;

/// `llama`, `qwen35`, `gpt2`, or `mistral` for a llama with a window.
fn model(kind: &str) -> Model {
    let architecture = ["qwen35", "gpt2"].into_iter().find(|&known| known == kind).unwrap_or("llama");
    let (width, heads) = (64, 2);
    let tiny =
        Tiny { width, heads, kv_heads: heads, head_size: 32, feed_forward: 64, ..Tiny::new(architecture) };
    let mut contents = Tiny { dtype: DType::F32, vocabulary: 260, ..tiny }.build();
    if kind == "mistral" {
        contents.set("attention.sliding_window", WINDOW as u32);
    }
    let folder = scratch();
    Model::open(contents.write(folder.path().join("model.gguf")), Access::Map).unwrap()
}

fn engine(model: &Model, devices: &str, mode: SplitMode, cache: Cache, batch: usize) -> Engine {
    let context = Context::open(devices).unwrap();
    let placement = model.place(cache, &PlaceOptions::new(mode, context.devices())).unwrap();
    let mut options = EngineOptions::new(cache);
    options.batch = batch;
    Engine::load(model, &context, placement.tensors(), options, &mut |_, _| {}).unwrap()
}

fn on_cpu(model: &Model, cache: Cache) -> Engine {
    engine(model, "cpu", SplitMode::None, cache, 16)
}

fn cache_for(sequences: usize, context: usize) -> Cache {
    let mut cache = Cache::new(context);
    cache.sequences = sequences;
    cache
}
