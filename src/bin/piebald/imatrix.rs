//! `piebald imatrix`: measures how strongly a text drives each column of each matrix, for `--imatrix`.

use std::path::PathBuf;

use piebald::{
    Error, Result,
    io::Importance,
    model::{DraftHead, MAX_CONTEXT, Model, Output},
};
use serde_json::json;

use crate::{
    console,
    corpus::Corpus,
    options::{LoadOptions, ModelOptions},
    output, values,
};

/// Costs are measured on samples of the text of this many tokens.
const SAMPLE_TOKENS: usize = 256;
/// With fewer tokens than this, chance decides much of each cost.
const ENOUGH_TOKENS: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    corpus: Corpus,
    /// The importance file to write, in llama.cpp's GGUF form
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Also measure what converting each matrix costs, on this many tokens of the text [default: 512]
    #[arg(long, value_name = "TOKENS", num_args = 0..=1, default_missing_value = "512")]
    #[arg(allow_negative_numbers = true, value_parser = values::count_in(2..=MAX_CONTEXT))]
    measure: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if self.measure.is_some() && self.model.loading.converts() {
            let reason = "--measure needs the model as it is: leave out --bits, --quant and --slice-types";
            return Err(Error::Invalid(reason.into()));
        }
        let text = self.corpus.text()?;
        let model = self.model.open()?;
        output::check("-o", &self.output, self.model.inputs(&model).iter().chain([&self.corpus.file]))?;

        let chunks = self.corpus.chunks(text, &model, &self.model.loading)?;
        let mut loading = self.model.loading.clone();
        // Importance describes the model as it is, so the planner is not to convert it.
        if loading.bits.is_none() {
            loading.fit.keep_types();
        }
        // Reordered neurons would be measured under the wrong columns.
        loading.fit.no_reorder = true;
        // An MTP block is measured with the rest, if it is whole.
        let whole = model.with_mtp(DraftHead::Exact).unwrap_or_else(|_| model.clone());
        let mut session = loading.load(Output::InputSquares, &whole, chunks[0].len())?;
        let bar = console::step_bar("measuring", chunks.len() as u64);
        let mut importance = session.measure_importance(&chunks, &mut || bar.inc(1))?;
        drop((bar, session));
        importance
            .datasets
            .extend(self.corpus.file.file_name().map(|name| name.to_string_lossy().into_owned()));
        if let Some(tokens) = self.measure {
            add_costs(&mut importance, &model, loading, &samples(&chunks, tokens))?;
        }
        importance.save(&self.output)?;

        let costs = importance.iter().filter(|(name, _)| !importance.costs(name).is_empty()).count();
        let (matrices, tokens) = (importance.iter().len(), chunks.iter().map(Vec::len).sum::<usize>());
        if self.json {
            return console::print_line(
                json!({"matrices": matrices, "tokens": tokens, "chunks": chunks.len(), "costs": costs}),
            );
        }
        let costs = if costs > 0 { format!(", and the costs of {costs}") } else { String::new() };
        console::note(format_args!(
            "wrote {}: {matrices} matrices, over {tokens} tokens{costs}",
            self.output.display()
        ));
        Ok(())
    }
}

/// The starts of chunks from all over the text. They are equally long, and have about `tokens` in all.
fn samples(chunks: &[Vec<u32>], tokens: usize) -> Vec<&[u32]> {
    let len = chunks[0].len().min(SAMPLE_TOKENS).min(tokens);
    let all: Vec<_> = chunks.iter().filter_map(|chunk| chunk.get(..len)).collect();
    let count = tokens.div_ceil(len).min(all.len());
    (0..count).map(|at| all[(2 * at + 1) * all.len() / (2 * count)]).collect()
}

fn add_costs(
    importance: &mut Importance,
    model: &Model,
    mut loading: LoadOptions,
    samples: &[&[u32]],
) -> Result<()> {
    let (len, tokens) = (samples[0].len(), samples.concat().len());
    if tokens < ENOUGH_TOKENS {
        console::warn(format_args!(
            "costs from {tokens} tokens are partly chance: they need {ENOUGH_TOKENS}, from two chunks or more"
        ));
    }
    loading.read_at_once(len);
    let mut session = loading.load(Output::Costs, model, len)?;
    console::note(format_args!("measuring each matrix's cost on {tokens} tokens"));
    let mut progress = console::long_progress("costs");
    session.measure_costs(samples, importance, &mut progress)
}
