//! Faults that other engines shipped, each with the input that brought it out.

mod kernels;
mod sequences;
mod splitting;
mod transport;

use piebald::{CompileOptions, Context, DType, PlaceOptions, SplitMode};

use crate::schedule::transformer::Transformer;
use crate::support::{command::THREE_CARDS, on_rig::Outcome};

const MODES: [SplitMode; 3] = [SplitMode::Layer, SplitMode::Row, SplitMode::Tensor];

const MODEL: Transformer = Transformer {
    layers: 2,
    width: 64,
    heads: 4,
    kv_heads: 2,
    neurons: 96,
    vocabulary: 41,
    context: 16,
    joined: false,
    experts: 0,
};

/// Equal shares in `q8_0`, whose blocks are the same wherever the cuts fall.
fn shared(context: &Context, mode: SplitMode) -> PlaceOptions {
    let mut options = PlaceOptions::new(mode, context.devices());
    options.quant = Some(DType::Q8_0);
    options
}

/// The logits of a prompt and of two tokens after it.
fn logits(model: Transformer, context: &Context, options: &PlaceOptions, batch: usize) -> Vec<f32> {
    model.logits(context, &model.load(context, options), &CompileOptions::default(), batch, 2)
}

/// Prints the bits of a result, for [`digests`] to find.
fn print_digest(values: &[f32]) {
    assert!(values.iter().all(|value| value.is_finite()));
    println!("digest {:x}", xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(values)));
}

fn digests(outcome: Outcome) -> Vec<String> {
    let found: Vec<_> =
        outcome.output.lines().filter_map(|line| Some(line.split_once("digest ")?.1.to_owned())).collect();
    outcome.passed();
    assert!(!found.is_empty());
    found
}
