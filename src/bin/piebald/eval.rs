//! `piebald eval`: what a conversion costs, against the same model unconverted.
//!
//! The two take turns on the devices, so neither has to leave room for the other.

use indicatif::HumanBytes;
use piebald::{
    Error, Result,
    model::{Evaluation, Model, Output},
};
use serde_json::json;

use crate::{
    console,
    corpus::Corpus,
    options::{LoadOptions, ModelOptions},
    speculation::Drafting,
    values,
};

/// The most logits of the base that are held in main memory. A longer text takes several turns.
const HELD_BYTES: usize = 4 << 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    corpus: Corpus,
    /// Fail if the mean KL divergence is above X
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = values::non_negative)]
    max_kl: Option<f64>,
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
        let chunks = self.corpus.chunks(text, &model, &self.model.loading)?;
        let (evaluation, weight_bytes) = evaluate(&model, &self.model.loading, &chunks)?;
        self.print(&evaluation, weight_bytes)?;
        let kl = evaluation.kl().value;
        match self.max_kl {
            _ if !kl.is_finite() => Err(Error::Invalid("some of the logits are not finite numbers".into())),
            Some(limit) if kl > limit => {
                Err(Error::Invalid(format!("the KL divergence is {kl:.3e}, which is above --max-kl {limit}")))
            }
            _ => Ok(()),
        }
    }

    fn print(&self, evaluation: &Evaluation, weight_bytes: u64) -> Result<()> {
        let (own, base) = (evaluation.perplexity(), evaluation.base_perplexity());
        let (kl, top1) = (evaluation.kl(), evaluation.top1_agreement());
        if self.json {
            return console::print_line(json!({
                "perplexity": own.value,
                "perplexity_error": own.error,
                "base_perplexity": base.value,
                "base_perplexity_error": base.error,
                "kl": kl.value,
                "kl_error": kl.error,
                "top1_agreement": top1.value,
                "top1_agreement_error": top1.error,
                "weight_bytes": weight_bytes,
                "tokens": evaluation.tokens(),
            }));
        }
        [
            format!(
                "perplexity       {:.3} ± {:.3}, against {:.3} unconverted",
                own.value, own.error, base.value
            ),
            format!("KL divergence    {:.5} ± {:.5}", kl.value, kl.error),
            format!("top-1 agreement  {:.1}% ± {:.1}%", 100.0 * top1.value, 100.0 * top1.error),
            format!("weights          {}", HumanBytes(weight_bytes)),
            format!("tokens scored    {}", evaluation.tokens()),
        ]
        .iter()
        .try_for_each(console::print_line)
    }
}

/// Scores every token but the first of each chunk. Gives the bytes of the converted model's weights too.
fn evaluate(model: &Model, loading: &LoadOptions, chunks: &[Vec<u32>]) -> Result<(Evaluation, u64)> {
    // The last token of a chunk is only predicted, never read.
    let len = chunks[0].len() - 1;
    let converted =
        loading.place(loading.open_devices()?, Output::AllLogits, model, &Drafting::NONE, [len; 2])?;
    console::note("the base, unconverted:");
    let base = loading.unconverted().place(
        converted.context.clone(),
        Output::AllLogits,
        model,
        &Drafting::NONE,
        [len; 2],
    )?;

    let mut evaluation = Evaluation::default();
    let bar = console::step_bar("evaluating", 2 * chunks.len() as u64);
    let chunk_bytes = len * model.config().vocabulary * size_of::<f32>();
    for turn in chunks.chunks((HELD_BYTES / chunk_bytes).max(1)) {
        let mut expected = Vec::new();
        let mut session = base.load()?;
        for chunk in turn {
            session.clear()?;
            expected.push(session.all_logits(&chunk[..chunk.len() - 1])?);
            bar.inc(1);
        }
        drop(session);
        let mut session = converted.load()?;
        for (chunk, expected) in turn.iter().zip(expected) {
            session.clear()?;
            evaluation.add(&session.all_logits(&chunk[..chunk.len() - 1])?, &expected, &chunk[1..])?;
            bar.inc(1);
        }
    }
    Ok((evaluation, converted.setup.plan.devices.iter().map(|device| device.weight_bytes).sum()))
}
