//! The bundled frontend: language models on top of the crate's public API.
//!
//! [`Model`] reads headers, and gives the model's graphs and its [`Tokenizer`]. A [`Session`] holds its
//! weights on their devices, and runs one sequence on them. The [`engine`](crate::engine) runs several.
//!
//! ```no_run
//! use piebald::model::{Cache, Message, Model, Sampler, SamplerOptions, Session, SessionOptions};
//! use piebald::{Context, PlaceOptions, SplitMode, io::Access};
//!
//! let model = Model::open("model.gguf", Access::Map)?;
//! let context = Context::open("cuda:0,cuda:1")?;
//! let cache = Cache::new(4096);
//! let placement = model.place(cache, &PlaceOptions::new(SplitMode::Tensor, context.devices()))?;
//! let options = SessionOptions::new(cache);
//! let mut session = Session::load(&model, &context, placement.tensors(), options, &mut |_, _| {})?;
//!
//! let tokenizer = model.tokenizer()?;
//! let mut sampler = Sampler::new(SamplerOptions::default())?;
//! let mut text = tokenizer.stream();
//! let mut token = session.next_token(&tokenizer.encode_chat(&[Message::user("Hello")])?, &mut sampler)?;
//! while !tokenizer.is_end(token) && session.room() > 0 {
//!     print!("{}", text.push(token));
//!     token = session.next_token(&[token], &mut sampler)?;
//! }
//! # Ok::<(), piebald::Error>(())
//! ```

mod arch;
mod batch;
mod checkpoint;
mod config;
mod description;
mod drafter;
mod drafts;
mod evaluation;
pub(crate) mod excerpt;
mod experts;
mod export;
mod input_squares;
mod memory;
mod net;
mod remember;
mod sensitivity;
mod sharing;
mod tokenizer;

pub use batch::{DraftNodes, PassGraph, PassInputs, PassShape, Readout};
pub use checkpoint::Weight;
pub use config::{Config, MAX_CONTEXT};
pub use description::{Model, ModelGraph, Output};
pub use drafter::DraftHead;
pub use evaluation::{Estimate, Evaluation};
pub use experts::Experts;
pub use export::{Export, ExportOptions, Exported, Recipe};
pub use memory::{CACHE_TYPES, Cache, Memory};
pub use sharing::mark_shared;
pub use tokenizer::{Conversation, Message, TextStream, Tokenizer};

// Programs import these from here. Nothing in this module uses them.
pub use crate::engine::{EngineOptions as SessionOptions, Sampler, SamplerOptions, SavedState, Session};
