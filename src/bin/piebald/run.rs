//! `piebald run`: answers a prompt, streaming the text as it is generated.

use std::{ops::ControlFlow, path::PathBuf};

use piebald::{
    Error, Result,
    engine::{Event, GenerateOptions, Generated, Sampler, SamplerOptions, Session, Stop},
    io,
    model::{Message, Output, Tokenizer},
};
use serde_json::json;

use crate::{
    console, interrupt,
    options::ModelOptions,
    output,
    speculation::SpeculationOptions,
    state::{self, StateOptions},
    values,
};

#[derive(clap::Args)]
pub struct Args {
    /// The prompt
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// The system message, in place of the chat template's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system_prompt: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate; -1 goes on until the answer ends or the context is full
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N", default_value_t = 256)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-2..))]
    predict: i64,
    /// Go on past the end of the answer
    #[arg(long)]
    ignore_eos: bool,
    /// Print one JSON object when done, instead of streaming the text
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sampling")]
    sampling: Sampling,
    #[command(flatten, next_help_heading = "Saved state")]
    state: StateOptions,
    #[command(flatten)]
    speculation: SpeculationOptions,
    #[command(flatten)]
    model: ModelOptions,
}

#[derive(clap::Args)]
struct Sampling {
    /// The temperature [default: 0, which always picks the likeliest token]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temp: Option<f32>,
    /// Draw from the K likeliest tokens, or from all if 0 [default: 40]
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = values::count_or_off(usize::MAX))]
    top_k: Option<usize>,
    /// Of those, draw from the fewest whose probabilities add up to P [default: 0.95]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// The seed of the draws [default: -1, a random one]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, value_parser = values::seed)]
    seed: Option<u64>,
}

impl Sampling {
    /// `saved`, or else a new sampler, with the options that were given.
    fn sampler(&self, saved: Option<&Sampler>) -> Result<Sampler> {
        let mut fresh = SamplerOptions::default();
        fresh.seed = values::random_seed();
        let mut options = saved.map_or(fresh, Sampler::options);
        options.temperature = self.temp.unwrap_or(options.temperature);
        options.top_k = self.top_k.unwrap_or(options.top_k);
        options.top_p = self.top_p.unwrap_or(options.top_p);
        options.seed = self.seed.unwrap_or(options.seed);
        Sampler::resume(options, saved.map_or(0, Sampler::draws))
    }

    fn warn_if_unused(&self, sampler: &Sampler) {
        let is_given = self.top_k.is_some() || self.top_p.is_some() || self.seed.is_some();
        if is_given && self.temp.is_none() && sampler.options().temperature == 0.0 {
            console::warn("--top-k, --top-p and --seed have no effect without a --temp above 0");
        }
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut sampler = self.sampling.sampler(None)?;
        let text = self.prompt_text()?;
        let model = self.model.open()?;
        let drafting = self.speculation.open(self.model.access())?;
        if let Some(path) = &self.state.save_state {
            let draft_files = drafting.draft.iter().flat_map(output::files_of);
            let inputs: Vec<_> = self.model.inputs(&model).into_iter().chain(draft_files).collect();
            output::check("--save-state", path, inputs.iter().chain(&self.file))?;
        }
        let tokenizer = model.tokenizer()?;
        let saved = self.state.open(&model, self.model.loading.cache_types())?;
        let prompt = match &saved {
            Some(saved) => {
                sampler = self.sampling.sampler(Some(saved.sampler()))?;
                state::continued(&tokenizer, saved.tokens(), &text, self.raw)?
            }
            None => self.encode(&tokenizer, text)?,
        };
        self.sampling.warn_if_unused(&sampler);

        let config = model.config();
        let wanted = prompt.len().saturating_add(self.limit().unwrap_or(config.default_context()));
        let context =
            wanted.min(config.trained_context).min(config.max_context).max(config.default_context());
        let (loading, sizes) = (&self.model.loading, [prompt.len(), context]);
        let mut session =
            loading.place(loading.open_devices()?, Output::LastLogits, &model, &drafting, sizes)?.load()?;
        saved.iter().try_for_each(|saved| session.restore(saved))?;
        self.state.check_save(&session, &sampler)?;
        if self.state.save_state.is_some() {
            interrupt::defer();
        }

        let unread = &prompt[session.history().len()..];
        // All that a restored session has left to read may be the end of its answer.
        let has_ended = matches!(*unread, [last] if !session.history().is_empty() && tokenizer.is_end(last));
        // A failure to print is reported once the state has been saved.
        let mut shown = Ok(());
        let answer = if unread.is_empty() || (has_ended && !self.ignore_eos) {
            console::note("the saved answer is complete; give a prompt for the next turn");
            shown = self.show("\n");
            None
        } else {
            let answer = self.generate(&mut session, &tokenizer, &mut sampler, unread, &mut shown)?;
            summarize(unread, &answer);
            Some(answer)
        };
        let [drafted, accepted, passes] =
            answer.as_ref().map_or([0; 3], |own| [own.drafted, own.accepted, own.passes]);
        let (tokens, stop) = answer.map_or((Vec::new(), None), |own| (own.tokens, Some(own.stop)));
        let end = if let Some(Stop::End(token)) = stop { Some(token) } else { None };
        let kept = self.state.save(&mut session, &[&prompt, &tokens, end.as_slice()].concat(), &sampler);
        if !self.json {
            return kept.and(shown);
        }
        // A state that can't be saved doesn't cost the answer too.
        kept.and(console::print_line(json!({
            "text": tokenizer.decode(&tokens),
            "prompt_tokens": prompt,
            "tokens": tokens,
            "stop": match stop {
                Some(Stop::Limit) => "limit",
                Some(Stop::Context) => "context",
                Some(Stop::Cancelled) => "interrupted",
                _ => "end",
            },
            "seed": (!sampler.is_greedy()).then(|| sampler.options().seed),
            "drafted": drafted,
            "accepted": accepted,
            "passes": passes,
        })))
    }

    fn limit(&self) -> Option<usize> {
        usize::try_from(self.predict).ok()
    }

    fn prompt_text(&self) -> Result<String> {
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(text.clone()),
            (None, Some(path)) => match io::read_text(path)? {
                text if text.is_empty() => Err(Error::format(path, "the file holds no text")),
                // Editors end the last line, and that is no part of what the user wrote.
                text => Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned()),
            },
            (None, None) if self.state.load_state.is_some() => Ok(String::new()),
            (None, None) => {
                Err(Error::Invalid("there is no prompt; give one with -p TEXT or -f FILE".into()))
            }
        }
    }

    fn encode(&self, tokenizer: &Tokenizer, text: String) -> Result<Vec<u32>> {
        let tokens = if self.raw {
            tokenizer.encode_raw(&text)?
        } else if tokenizer.has_chat_template() || self.system_prompt.is_some() {
            let system = self.system_prompt.iter().map(Message::system);
            tokenizer.encode_chat(&system.chain([Message::user(text)]).collect::<Vec<_>>())?
        } else {
            console::warn("the model has no chat template, so it continues the prompt; --raw asks for that");
            tokenizer.encode(&text)?
        };
        if !tokens.is_empty() {
            return Ok(tokens);
        }
        let opening = tokenizer.bos().map(|bos| vec![bos]);
        opening.ok_or_else(|| {
            Error::Invalid("the prompt is empty, and the model has no token to begin with".into())
        })
    }

    fn generate(
        &self,
        session: &mut Session,
        tokenizer: &Tokenizer,
        sampler: &mut Sampler,
        prompt: &[u32],
        shown: &mut Result<()>,
    ) -> Result<Generated> {
        let mut options = GenerateOptions::default();
        options.limit = self.limit();
        let vocabulary = 0..session.model().config().vocabulary as u32;
        options.end_tokens =
            vocabulary.filter(|&token| !self.ignore_eos && tokenizer.is_end(token)).collect();
        let mut stream = tokenizer.stream();
        // A saved answer may have stopped inside a character.
        session.history().iter().chain(prompt).for_each(|&token| drop(stream.push(token)));

        let is_long = prompt.len() > session.options().batch;
        let mut bar = is_long.then(|| console::step_bar("reading the prompt", prompt.len() as u64));
        let answer = session.generate(prompt, sampler, &options, &mut |event| {
            match event {
                Event::Read(tokens) => bar.iter().for_each(|bar| bar.set_position(tokens as u64)),
                Event::Token(token) => {
                    bar = None;
                    *shown = self.show(&stream.push(token));
                }
                _ => {}
            }
            let is_over = shown.is_err() || console::is_closed() || interrupt::is_pending();
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if shown.is_ok() {
            *shown = self.show(&(stream.finish() + "\n"));
        }
        Ok(answer)
    }

    fn show(&self, text: &str) -> Result<()> {
        if self.json { Ok(()) } else { console::print(text) }
    }
}

fn summarize(prompt: &[u32], answer: &Generated) {
    let Some(prompt_time) = answer.prompt_time else { return };
    let Generated { passes, drafted, accepted, .. } = *answer;
    let decode_speed = answer.decode_tps().map_or(String::new(), |speed| format!(" at {speed:.1} tokens/s"));
    let drafts = match drafted {
        0 => String::new(),
        _ => format!(" in {passes} passes, with {accepted} of {drafted} drafts accepted"),
    };
    let ending = match answer.stop {
        Stop::Limit => ", stopped by -n",
        Stop::Context => ", stopped because the context (-c) is full",
        Stop::Cancelled => ", interrupted",
        _ => "",
    };
    console::note(format_args!(
        "read {} tokens at {:.1} tokens/s; wrote {}{decode_speed}{drafts}{ending}",
        prompt.len(),
        prompt.len() as f64 / prompt_time.as_secs_f64(),
        answer.tokens.len()
    ));
}
