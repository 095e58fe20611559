//! The counters of `/metrics`.

use std::collections::BTreeMap;

use piebald::engine::Load;

use super::answer::Ending;

#[derive(Default)]
pub struct Metrics {
    pub load: Load,
    /// By how they ended.
    answers: BTreeMap<&'static str, u64>,
    /// By status.
    pub refusals: BTreeMap<u16, u64>,
    prompt_tokens: usize,
    cached_tokens: usize,
    tokens: usize,
    drafted: usize,
    accepted: usize,
    waiting_seconds: f64,
    writing_seconds: f64,
}

impl Metrics {
    pub fn count(&mut self, ending: &Ending) {
        *self.answers.entry(ending.reason).or_default() += 1;
        self.prompt_tokens += ending.prompt_tokens;
        self.cached_tokens += ending.report.cached;
        self.tokens += ending.tokens;
        self.drafted += ending.report.drafted;
        self.accepted += ending.report.accepted;
        self.waiting_seconds += ending.wait.as_secs_f64();
        self.writing_seconds += ending.writing.as_secs_f64();
    }

    /// In Prometheus's text format.
    pub fn text(&self) -> String {
        let Load { running, waiting, held_tokens, steps, read_tokens, pauses, .. } = self.load;
        let one = |value: &dyn ToString| vec![format!(" {}", value.to_string())];
        let answers = self.answers.iter().map(|(reason, count)| format!("{{reason=\"{reason}\"}} {count}"));
        let refusals = self.refusals.iter().map(|(status, count)| format!("{{status=\"{status}\"}} {count}"));
        let families = [
            ("requests_running", "Requests that are in the passes.", one(&running)),
            ("requests_waiting", "Requests in the queue.", one(&waiting)),
            ("cache_tokens", "Tokens in the cache.", one(&held_tokens)),
            ("answers_total", "Answers, by how they ended.", answers.collect()),
            ("errors_total", "Responses with an error's status.", refusals.collect()),
            ("prompt_tokens_total", "Tokens of their prompts.", one(&self.prompt_tokens)),
            ("cached_tokens_total", "Tokens of prompts that were in the cache.", one(&self.cached_tokens)),
            ("completion_tokens_total", "Tokens of answers.", one(&self.tokens)),
            ("drafted_tokens_total", "Drafts that were checked.", one(&self.drafted)),
            ("accepted_tokens_total", "Drafts that were right.", one(&self.accepted)),
            ("read_tokens_total", "Tokens that the model has read, without drafts.", one(&read_tokens)),
            ("steps_total", "Steps of the engine.", one(&steps)),
            ("pauses_total", "Times that a full context made an answer wait.", one(&pauses)),
            (
                "waiting_seconds_total",
                "Time from requests to their first tokens.",
                one(&self.waiting_seconds),
            ),
            ("writing_seconds_total", "Time from first tokens to last ones.", one(&self.writing_seconds)),
        ];
        let mut text = String::new();
        for (name, help, samples) in families {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP piebald_{name} {help}\n# TYPE piebald_{name} {kind}\n");
            text.extend(samples.iter().map(|sample| format!("piebald_{name}{sample}\n")));
        }
        text
    }
}
