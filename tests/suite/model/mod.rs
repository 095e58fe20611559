//! The bundled frontend, through the library.

mod chat;
mod conversation;
mod damage;
mod jinja;
mod keys;
mod sampler;
mod session;
mod tokenizer;
mod tokenizer_json;
mod tokenizer_settings;

use piebald::{
    Result,
    io::{Access, Metadata},
    model::{Model, Tokenizer},
};

use crate::support::{scratch, tiny::Tiny};

/// The tokenizer of a small model whose metadata `edit` has changed.
fn tokenizer_with(edit: impl FnOnce(&mut Metadata)) -> Result<Tokenizer> {
    let folder = scratch();
    let mut contents = smallest().build();
    edit(&mut contents.metadata);
    Model::open(contents.write(folder.path().join("model.gguf")), Access::Map)?.tokenizer()
}

fn smallest() -> Tiny {
    Tiny { layers: 1, width: 32, feed_forward: 32, head_size: 8, ..Tiny::new("llama") }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, phrases: &[&str]) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message:?} lacks one of {phrases:?}");
}
