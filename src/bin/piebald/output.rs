//! Checks a file that a command will write, before the work that goes into it.

use std::path::{Path, PathBuf};

use piebald::{
    Error, Result,
    io::{AtomicFile, Format},
    model::Model,
};

/// What a Hugging Face folder may have beside its shards. One that isn't there would be read if it were.
const FOLDER_FILES: &[&str] = &[
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

/// The files that make up a model.
pub fn files_of(model: &Model) -> Vec<PathBuf> {
    let file = model.file();
    let beside = if file.format() == Format::Gguf { &[] } else { FOLDER_FILES };
    file.paths().iter().cloned().chain(beside.iter().map(|name| file.path().with_file_name(name))).collect()
}

/// Refuses a `path` that can't be written, or that would replace one of the `inputs`.
pub fn check<'a>(flag: &str, path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    // Opening a pipe just to try it would end its reader's input.
    if path.exists() && !path.is_file() && !path.is_dir() {
        return Ok(());
    }
    if inputs.into_iter().any(|input| is_same(input, path)) {
        return Err(Error::format(path, format!("it is an input; give {flag} another name")));
    }
    AtomicFile::create(path).map(drop)
}

/// Whether two paths lead to one place, through any links, whether or not a file is there.
pub fn is_same(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| {
        let in_real_folder =
            || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_real_folder)
    };
    real(a).is_some_and(|a| Some(a) == real(b))
}
