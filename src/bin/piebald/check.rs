//! `piebald check`: every op on the chosen devices, against the reference.

use std::{collections::BTreeMap, fmt::Write};

use piebald::{
    Context, ContextOptions, Error, Result, SimdLevel,
    check::{self, Case, Outcome},
};
use serde_json::{Value, json};

use crate::{
    console,
    loading::open_devices,
    values::{self, count_in},
};

/// Past this many, the failures surely share a cause, and only `--json` names the rest.
const FAILURES_SHOWN: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// cuda:N, a card's UUID or bus id, cpu or ref, separated by commas; splits need two or three
    /// [default: the GPUs, else the CPU]
    #[arg(long, visible_alias = "device", value_name = "LIST")]
    devices: Option<String>,
    /// Check only these ops, in any letter case
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    op: Vec<String>,
    /// Check only the cases whose names hold this text; repeat it to narrow further
    #[arg(long = "case", value_name = "TEXT", allow_hyphen_values = true)]
    phrases: Vec<String>,
    /// Check only one case in N of each op
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count_in(1..=1_000_000))]
    every: usize,
    /// Print the cases' names, and run nothing
    #[arg(long, conflicts_with = "json")]
    list: bool,
    /// The CPU's instruction set [default: the best that it has]
    #[arg(long, value_name = "LEVEL")]
    simd: Option<SimdLevel>,
    /// The CPU's threads [default: one per core]
    #[arg(short, long, allow_negative_numbers = true, value_parser = values::threads)]
    threads: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    passed: usize,
    failed: usize,
    unsupported: usize,
    /// The greatest share of its tolerance that a passing case used.
    closest: f64,
}

#[derive(Default)]
struct Report {
    total: Tally,
    ops: BTreeMap<String, Tally>,
    /// Names, each with its reason.
    failures: Vec<(String, String)>,
    unsupported: Vec<(String, String)>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut context = self.open()?;
        let cases = self.select(check::cases(&context)?)?;
        if self.list {
            return cases.iter().try_for_each(console::print_line);
        }
        let (mut report, bar) = (Report::default(), console::step_bar("checking", cases.len() as u64));
        for case in &cases {
            // Printed first, so that a case that crashes or hangs has been named.
            tracing::debug!("case {case}");
            let outcome = case.run(&context);
            tracing::debug!("outcome {outcome:?}");
            report.add(case, &outcome);
            bar.inc(1);
            if matches!(outcome, Outcome::Failed(_)) {
                // A fault poisons a CUDA context, and the next case is not to blame for that.
                drop(context);
                context = match self.open() {
                    Ok(context) => context,
                    Err(error) => {
                        console::warn(format_args!("the remaining cases can't be run: {error}"));
                        break;
                    }
                };
            }
        }
        drop(bar);
        let printed = console::print_line(if self.json { report.json().to_string() } else { report.table() });
        match &report.failures[..] {
            [] => printed,
            all @ [(first, _), ..] => {
                Err(Error::Invalid(format!("{} of {} cases failed, first {first}", all.len(), cases.len())))
            }
        }
    }

    fn open(&self) -> Result<Context> {
        let mut options = ContextOptions::default();
        (options.threads, options.simd) = (self.threads.filter(|&count| count > 0), self.simd);
        open_devices(self.devices.as_deref(), &options)
    }

    fn select(&self, mut cases: Vec<Case>) -> Result<Vec<Case>> {
        let is_named = |op: &str, name: &str| op.eq_ignore_ascii_case(name.trim());
        let mut ops: Vec<_> = cases.iter().map(Case::op).collect();
        ops.dedup();
        if let Some(name) = self.op.iter().find(|name| !ops.iter().any(|op| is_named(op, name))) {
            return Err(Error::Invalid(format!("unknown op {name:?}; the ops are {}", ops.join(", "))));
        }
        cases.retain(|case| self.op.is_empty() || self.op.iter().any(|name| is_named(case.op(), name)));
        cases.retain(|case| self.phrases.iter().all(|phrase| case.to_string().contains(phrase)));
        if cases.is_empty() {
            let phrases = &self.phrases;
            return Err(Error::Invalid(format!("no case's name holds {phrases:?}; --list prints the names")));
        }
        // Counting by device too keeps an even N from skipping every case of the second one.
        let mut seen = BTreeMap::new();
        cases.retain(|case| {
            let count = seen.entry((case.op().to_owned(), case.devices().to_vec())).or_insert(0usize);
            *count += 1;
            (*count - 1).is_multiple_of(self.every)
        });
        Ok(cases)
    }
}

impl Tally {
    fn add(&mut self, outcome: &Outcome) {
        match *outcome {
            Outcome::Passed { error, tolerance, .. } => {
                self.passed += 1;
                self.closest = self.closest.max(if error == 0.0 { 0.0 } else { error / tolerance });
            }
            Outcome::Unsupported(_) => self.unsupported += 1,
            _ => self.failed += 1,
        }
    }

    fn json(&self) -> Value {
        json!({
            "passed": self.passed,
            "failed": self.failed,
            "unsupported": self.unsupported,
            "worst_share_of_tolerance": self.closest,
        })
    }
}

impl Report {
    fn add(&mut self, case: &Case, outcome: &Outcome) {
        self.total.add(outcome);
        self.ops.entry(case.op().to_owned()).or_default().add(outcome);
        match outcome {
            Outcome::Failed(reason) => {
                if self.failures.len() < FAILURES_SHOWN {
                    console::note(format_args!("failed: {case}\n  {reason}"));
                }
                self.failures.push((case.to_string(), reason.clone()));
            }
            Outcome::Unsupported(reason) => self.unsupported.push((case.to_string(), reason.clone())),
            _ => {}
        }
    }

    fn json(&self) -> Value {
        let listed = |cases: &[(String, String)]| {
            cases.iter().map(|(case, reason)| json!({"case": case, "reason": reason})).collect()
        };
        let mut report = self.total.json();
        report["ops"] = self.ops.iter().map(|(op, tally)| (op, tally.json())).collect();
        report["failures"] = listed(&self.failures);
        report["unsupported_cases"] = listed(&self.unsupported);
        report
    }

    fn table(&self) -> String {
        let mut text =
            String::from("op                passed  failed  unsupported  worst error / tolerance\n");
        for (op, Tally { passed, failed, unsupported, closest }) in &self.ops {
            let _ = writeln!(text, "{op:<16} {passed:>7} {failed:>7} {unsupported:>12} {closest:>24.3}");
        }
        let Tally { passed, failed, unsupported, .. } = self.total;
        format!("{text}{passed} passed, {failed} failed, {unsupported} unsupported")
    }
}
