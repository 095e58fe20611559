//! `piebald logits`: the model's prediction after each of some tokens. It needs no tokenizer.

use std::path::PathBuf;

use piebald::{Error, Result, io, model::Output};
use serde_json::json;

use crate::{console, options::ModelOptions, output, values};

/// How many tokens are printed for each position.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The token ids
    #[arg(long, value_name = "1,2,3", allow_hyphen_values = true)]
    tokens: String,
    /// Write all logits as float32, tokens × vocabulary, instead of printing the likeliest tokens
    #[arg(short, long, value_name = "OUT.npy")]
    output: Option<PathBuf>,
    /// Print the likeliest tokens as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let tokens = parse_tokens(&self.tokens)?;
        let model = self.model.open()?;
        model.config().check_tokens(&tokens)?;
        self.output.iter().try_for_each(|path| output::check("-o", path, &self.model.inputs(&model)))?;
        let logits = self.model.loading.load(Output::AllLogits, &model, tokens.len())?.all_logits(&tokens)?;

        if !logits.iter().all(|logit| logit.is_finite()) {
            console::warn("some of the logits are not finite numbers; the model's weights may be damaged");
        }

        let vocabulary = model.config().vocabulary;
        if let Some(path) = &self.output {
            io::write_npy(path, &[tokens.len(), vocabulary], &logits)?;
        }
        let rows = logits.chunks(vocabulary).map(likeliest);
        if self.json {
            let (ids, log_probabilities): (Vec<_>, Vec<_>) = rows.unzip();
            console::print_line(
                json!({"tokens": tokens, "top_ids": ids, "top_logprobs": log_probabilities}),
            )?;
        } else if self.output.is_none() {
            for (token, (ids, log_probabilities)) in tokens.iter().zip(rows) {
                let cells: String = ids
                    .iter()
                    .zip(log_probabilities)
                    .map(|(id, value)| format!("{id:>8} {value:<7.3}"))
                    .collect();
                console::print_line(format_args!("{token:>6} ->{}", cells.trim_end()))?;
            }
        }
        Ok(())
    }
}

/// Ids separated by commas or spaces, perhaps in the brackets of a list copied from JSON.
fn parse_tokens(list: &str) -> Result<Vec<u32>> {
    let words = values::items(list.trim().trim_start_matches('[').trim_end_matches(']'));
    let wrong = |word| Error::Invalid(format!("--tokens takes token ids such as 1,2,3, not {word:?}"));
    let tokens: Vec<u32> = words.map(|word| word.parse().map_err(|_| wrong(word))).collect::<Result<_>>()?;
    if tokens.is_empty() { Err(wrong(list)) } else { Ok(tokens) }
}

/// The likeliest tokens of a row, and their log-probabilities.
fn likeliest(logits: &[f32]) -> (Vec<usize>, Vec<f64>) {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ids.truncate(SHOWN);
    let relative = |logit: f32| f64::from(logit) - f64::from(logits[ids[0]]);
    let log_total = logits.iter().map(|&logit| relative(logit).exp()).sum::<f64>().ln();
    let log_probabilities = ids.iter().map(|&id| relative(logits[id]) - log_total).collect();
    (ids, log_probabilities)
}
