//! `piebald eval`: what a conversion costs, against the same model unconverted.
//!
//! The two take turns on the devices, so neither has to leave room for the other.

use indicatif::HumanBytes;
use piebald::{
    Error, Result,
    model::{Evaluation, MAX_CONTEXT, Model, Output},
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
/// The mean is put in doubt if half of it comes from at most one token in this many.
const FEW_TOKENS: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    corpus: Corpus,
    /// Leave the first N positions of each chunk out of the scores
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true,
          value_parser = values::count_in(0..=MAX_CONTEXT))]
    skip: usize,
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
        let mut chunks = self.corpus.chunks(text, &model, &self.model.loading)?;
        let (skip, positions) = (self.skip, chunks[0].len() - 1);
        if skip >= positions {
            return Err(Error::Invalid(format!(
                "--skip {skip} leaves nothing to score, as the longest chunk has {positions} positions"
            )));
        }
        chunks.retain(|chunk| chunk.len() - 1 > skip);
        let (evaluation, weight_bytes) = evaluate(&model, &self.model.loading, &chunks, skip)?;
        self.print(&evaluation, weight_bytes)?;
        let (few, all) = (evaluation.tokens_behind_half_the_kl(), evaluation.tokens());
        if (1..=all / FEW_TOKENS).contains(&few) {
            let advice = if skip == 0 { ", or leave out each chunk's start with --skip 32" } else { "" };
            console::warn(format_args!(
                "most of the mean KL divergence comes from {few} of the {all} tokens: go by the median{advice}"
            ));
        }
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
        let [median, p99] = [0.5, 0.99].map(|fraction| evaluation.kl_quantile(fraction));
        if self.json {
            return console::print_line(json!({
                "perplexity": own.value,
                "perplexity_error": own.error,
                "base_perplexity": base.value,
                "base_perplexity_error": base.error,
                "kl": kl.value,
                "kl_error": kl.error,
                "kl_median": median,
                "kl_p99": p99,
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
            format!(
                "KL divergence    {:.5} ± {:.5}; median {median:.5}, 99th percentile {p99:.5}",
                kl.value, kl.error
            ),
            format!("top-1 agreement  {:.1}% ± {:.1}%", 100.0 * top1.value, 100.0 * top1.error),
            format!("weights          {}", HumanBytes(weight_bytes)),
            format!("tokens scored    {}", evaluation.tokens()),
        ]
        .iter()
        .try_for_each(console::print_line)
    }
}

/// Scores each chunk from position `skip` on. Gives the bytes of the converted model's weights too.
fn evaluate(
    model: &Model,
    loading: &LoadOptions,
    chunks: &[Vec<u32>],
    skip: usize,
) -> Result<(Evaluation, u64)> {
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
    let vocabulary = model.config().vocabulary;
    let (chunk_bytes, skipped) = (len * vocabulary * size_of::<f32>(), skip * vocabulary);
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
            let logits = session.all_logits(&chunk[..chunk.len() - 1])?;
            evaluation.add(&logits[skipped..], &expected[skipped..], &chunk[skip + 1..])?;
            bar.inc(1);
        }
    }
    Ok((evaluation, converted.setup.plan.devices.iter().map(|device| device.weight_bytes).sum()))
}
