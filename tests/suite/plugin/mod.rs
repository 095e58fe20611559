//! The ggml plug-in, under llama.cpp's own programs, and under the libraries of two of its releases.

mod agreement;
mod driver;
mod failures;
mod families;
mod memory;
mod raw_bytes;
mod real_model;
mod rpc;
mod server;
mod simulated;
mod states;

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    sync::LazyLock,
};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Random, llama_cpp, scratch};

const SLICE_TYPES: &str = "LLAMA_ARG_SPLIT_ROW_QUANT";

/// The plug-in that tools/test has built, or else one that is brought up to date here.
fn library() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(built) = std::env::var_os("PIEBALD_TEST_PLUGIN") {
            return built.into();
        }
        // Naming both packages gives piebald the features that it has already been built with.
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args("build --quiet --release --lib -p piebald -p ggml-piebald".split(' '));
        assert!(cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
        Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release").join("libggml_piebald.so")
    });
    &LIBRARY
}

/// llama.cpp's programs exit without waiting for the thread that prints their log and their results. This,
/// preloaded, waits for it.
fn log_drain() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| compile("drain_log", "-shared"));
    &LIBRARY
}

/// Builds one of the C files in this folder.
fn compile(name: &str, flag: &str) -> PathBuf {
    let source = format!("{}/tests/suite/plugin/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut compiler = Command::new("cc");
    assert!(compiler.args([&source, flag, "-fPIC", "-ldl", "-o"]).arg(&built).status().unwrap().success());
    built
}

fn under_simulator(rig: impl AsRef<OsStr>, program: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/sim"));
    command.arg(rig).arg(program).env_remove("CUDA_VISIBLE_DEVICES");
    command
}

/// The reference rig with some of its file replaced.
fn changed_rig(folder: &TempDir, changes: &[(&str, &str)]) -> PathBuf {
    let text = include_str!("../../../crates/cuda-sim/rigs/5060ti-3060.toml").to_owned();
    let path = folder.path().join("rig.toml");
    fs::write(&path, changes.iter().fold(text, |text, (old, new)| text.replace(old, new))).unwrap();
    path
}

/// A command line of one of llama.cpp's programs.
struct Llama {
    command: Command,
    folder: TempDir,
}

/// What a program did.
struct Ran {
    status: ExitStatus,
    stdout: String,
    /// Its stdout, then its stderr.
    log: String,
    /// The simulator's totals, if it was used.
    stats: Value,
}

impl Llama {
    /// On llama.cpp's own CPU backend.
    fn alone(program: &str, model: &Path) -> Self {
        Self::new(Command::new(Self::path(program)), model).words("-dev none")
    }

    /// On these devices, which are all `cpu`.
    fn on(devices: &str, program: &str, model: &Path) -> Self {
        let llama = Self::new(Command::new(Self::path(program)), model);
        llama.env("PIEBALD_DEVICES", devices).plugged_in(devices.split(',').count())
    }

    /// On a simulated rig of two cards.
    fn on_rig(rig: impl AsRef<OsStr>, program: &str, model: &Path) -> Self {
        Self::new(under_simulator(rig, &Self::path(program)), model).plugged_in(2)
    }

    fn path(program: &str) -> PathBuf {
        llama_cpp::prefix().join(format!("bin/llama-{program}"))
    }

    fn new(command: Command, model: &Path) -> Self {
        Self::bare(command).env("LD_PRELOAD", log_drain()).option("-m", model).words("-t 1 -v -fit off")
    }

    /// With no arguments, and nothing of the machine's settings.
    fn bare(mut command: Command) -> Self {
        let folder = scratch();
        for name in ["GGML_BACKEND_PATH", "PIEBALD_DEVICES", SLICE_TYPES] {
            command.env_remove(name);
        }
        command.envs(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PIEBALD_THREADS"].map(|name| (name, "1")));
        command.env("GGML_NO_BACKTRACE", "1").env("PIEBALD_CACHE_DIR", folder.path());
        command.env("CUDA_SIM_STATS", folder.path().join("stats.json")).stdin(Stdio::null());
        Self { command, folder }
    }

    fn plugged_in(self, devices: usize) -> Self {
        let names: Vec<_> = (0..devices).map(|index| format!("PIEBALD{index}")).collect();
        self.env("GGML_BACKEND_PATH", library()).option("-dev", names.join(",")).words("-ngl 99")
    }

    fn words(mut self, line: &str) -> Self {
        self.command.args(line.split_whitespace());
        self
    }

    fn option(mut self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.arg(flag).arg(value);
        self
    }

    fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Finishes a `completion` command line, for `count` greedy tokens.
    fn completing(self, prompt: &str, count: usize) -> Self {
        self.option("-p", prompt)
            .words(&format!("-n {count} -c 256 -no-cnv --no-warmup --temp 0 --ignore-eos"))
    }

    #[track_caller]
    fn run(&mut self) -> Ran {
        let output = self.command.output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let log = format!("{stdout}\n{}", String::from_utf8_lossy(&output.stderr));
        assert!(!log.contains("cuda-sim: error:") && !log.contains("panicked"), "{:?}:\n{log}", self.command);
        let stats = fs::read(self.folder.path().join("stats.json"));
        let stats = stats.map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap());
        Ran { status: output.status, stdout, log, stats }
    }

    /// Runs it, and checks that it succeeds, with the plug-in doing work if it was given.
    #[track_caller]
    fn succeeds(mut self) -> Ran {
        self.checked_run()
    }

    #[track_caller]
    fn checked_run(&mut self) -> Ran {
        let ran = self.run();
        let is_plugged_in =
            self.command.get_envs().any(|(name, value)| name == "GGML_BACKEND_PATH" && value.is_some());
        let is_good = ran.status.success()
            && ran.log.contains("piebald: compiled") == is_plugged_in
            && !ran.log.contains("piebald: error:");
        assert!(is_good, "{:?} ended with {}:\n{}", self.command, ran.status, ran.log);
        ran
    }
}

impl Ran {
    /// The number after the last `label` in the log.
    #[track_caller]
    fn figure(&self, label: &str) -> f64 {
        let (_, rest) =
            self.log.rsplit_once(label).unwrap_or_else(|| panic!("no {label:?} in:\n{}", self.log));
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Into how many graphs ggml cut the model's, for a prompt.
    #[track_caller]
    fn graph_splits(&self) -> f64 {
        let (_, rest) = self.log.rsplit_once("splits = ").unwrap();
        rest.split([' ', ',', '\n']).next().unwrap().parse().unwrap()
    }

    /// The mean KL divergence, from the last row of the table that `perplexity` prints.
    #[track_caller]
    fn divergence(&self) -> f64 {
        let row = self.stdout.lines().rfind(|line| line.contains('±')).unwrap();
        let (before, _) = row.match_indices('±').nth(2).unwrap();
        row[..before].split_whitespace().next_back().unwrap().parse().unwrap()
    }

    /// One of the simulator's counters, by a path such as `/devices/1/kernels`.
    #[track_caller]
    fn count(&self, pointer: &str) -> u64 {
        self.stats.pointer(pointer).and_then(Value::as_u64).unwrap()
    }

    /// How many kernels of some names a simulated card ran.
    fn kernels(&self, device: usize, is_counted: impl Fn(&str) -> bool) -> u64 {
        let kernels = self.stats["devices"][device]["by_kernel"].as_object().unwrap();
        let counts = kernels.iter().filter(|(name, _)| is_counted(name));
        counts
            .map(|(_, count)| count["direct"].as_u64().unwrap() + count["in_graphs"].as_u64().unwrap())
            .sum()
    }

    #[track_caller]
    fn says(&self, phrase: &str) {
        assert!(self.log.contains(phrase), "no {phrase:?} in:\n{}", self.log);
    }
}

/// Writes random letters beside a small model, enough for a few chunks of 32 tokens.
fn random_text(model: &Path) -> PathBuf {
    let mut random = Random::new(7);
    let letters: Vec<u8> = (0..300).map(|_| b'a' + random.below(26) as u8).collect();
    let path = model.with_extension("txt");
    fs::write(&path, letters).unwrap();
    path
}

/// A small model's logits on llama.cpp's CPU, for `llama-perplexity` to compare with.
struct Baseline {
    logits: PathBuf,
    options: String,
}

impl Baseline {
    /// `options` are for both sides.
    fn new(model: &Path, options: &str) -> Self {
        let options = format!("-c 32 -b 32 --chunks 1 --no-warmup {options}");
        let baseline = Self { logits: model.with_extension("logits"), options };
        baseline.given_to(Llama::alone("perplexity", model).option("-f", random_text(model))).succeeds();
        baseline
    }

    fn given_to(&self, llama: Llama) -> Llama {
        llama.words(&self.options).option("--kl-divergence-base", &self.logits)
    }

    /// Runs a `perplexity` command, and checks its mean KL divergence from the baseline.
    #[track_caller]
    fn is_within(&self, limit: f64, llama: Llama) -> Ran {
        let llama = self.given_to(llama).words("--kl-divergence");
        let line = format!("{:?}", llama.command);
        let ran = llama.succeeds();
        let divergence = ran.divergence();
        assert!(divergence.abs() < limit, "{line}: the divergence is {divergence}");
        ran
    }
}
