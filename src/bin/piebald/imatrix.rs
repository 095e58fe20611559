//! `piebald imatrix`: measures how strongly a text drives each column of each matrix, for `--imatrix`.

use std::path::PathBuf;

use piebald::{
    Result,
    model::{DraftHead, Output},
};
use serde_json::json;

use crate::{console, corpus::Corpus, options::ModelOptions, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    corpus: Corpus,
    /// The importance file to write, in llama.cpp's GGUF form
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let text = self.corpus.text()?;
        let model = self.model.open()?;
        output::check("-o", &self.output, self.model.inputs(&model).iter().chain([&self.corpus.file]))?;

        let chunks = self.corpus.chunks(text, &model, &self.model.loading)?;
        let mut loading = self.model.loading.clone();
        // Importance describes the model as it is, so the planner is not to convert it.
        loading.fit.keep_types();
        // Reordered neurons would be measured under the wrong columns.
        loading.fit.no_reorder = true;
        // An MTP block is measured with the rest, if it is whole.
        let model = model.with_mtp(DraftHead::Exact).unwrap_or(model);
        let mut session = loading.load(Output::InputSquares, &model, chunks[0].len())?;
        let bar = console::step_bar("measuring", chunks.len() as u64);
        let mut importance = session.measure_importance(&chunks, &mut || bar.inc(1))?;
        drop(bar);
        importance
            .datasets
            .extend(self.corpus.file.file_name().map(|name| name.to_string_lossy().into_owned()));
        importance.save(&self.output)?;

        let (matrices, tokens) = (importance.iter().len(), chunks.iter().map(Vec::len).sum::<usize>());
        if self.json {
            return console::print_line(
                json!({"matrices": matrices, "tokens": tokens, "chunks": chunks.len()}),
            );
        }
        console::note(format_args!(
            "wrote {}: {matrices} matrices, over {tokens} tokens",
            self.output.display()
        ));
        Ok(())
    }
}
