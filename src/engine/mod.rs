//! Runs several sequences on one model. `docs/engine.md` explains how they share its memory.
//!
//! ```no_run
//! use piebald::engine::{Batch, Engine, EngineOptions};
//! use piebald::model::{Cache, Model, Readout};
//! use piebald::{Context, PlaceOptions, SplitMode, io::Access};
//!
//! let (model, context) = (Model::open("model.gguf", Access::Map)?, Context::open("cuda:0,cuda:1")?);
//! let mut cache = Cache::new(4096);
//! cache.sequences = 2;
//! let placement = model.place(cache, &PlaceOptions::new(SplitMode::Tensor, context.devices()))?;
//! let options = EngineOptions::new(cache);
//! let mut engine = Engine::load(&model, &context, placement.tensors(), options, &mut |_, _| {})?;
//!
//! let first = engine.add()?;
//! engine.step(Batch::new(Readout::Likeliest(1)).push(first, &[1, 2, 3]))?;
//! let second = engine.fork(first)?;
//! engine.truncate(second, 2)?;
//! let outputs = engine.step(Batch::new(Readout::Logits).push(first, &[4]).push(second, &[5, 6]))?;
//! assert_eq!(outputs.readout(1).len(), model.config().vocabulary);
//! # Ok::<(), piebald::Error>(())
//! ```
//!
//! This module uses only the crate's public API.

mod batch;
mod core;
mod costs;
mod draft_model;
mod generate;
mod importance;
mod ngram;
mod options;
mod pacing;
mod passes;
mod pool;
mod prefixes;
mod round;
mod sampler;
mod scheduler;
mod sequences;
mod session;
mod setup;
mod speculation;
mod state;
mod step;
mod weights;

pub use self::core::Engine;
pub use batch::{Batch, Outputs};
pub use generate::{Event, GenerateOptions, Generated, Stop};
pub use options::EngineOptions;
pub use round::Round;
pub use sampler::{Sampler, SamplerOptions};
pub use scheduler::{Job, Load, Report, Scheduler};
pub use sequences::SequenceId;
pub use session::Session;
pub use setup::{Setup, SpeculativeSpeed};
pub use speculation::{DraftKind, Speculation};
pub use state::SavedState;
pub use weights::Weights;
