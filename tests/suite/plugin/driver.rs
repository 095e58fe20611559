//! Runs `driver.c`, which has the settings and the script's commands, on either release of llama.cpp.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use super::{Llama, Ran, library, under_simulator};
use crate::support::{llama_cpp, logits::Logits};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    /// Build 9222, with ggml 0.12.
    Old,
    /// That of llama-cpp-python 0.3.38, with ggml 1.0.
    Current,
}

pub const RELEASES: [Release; 2] = [Release::Old, Release::Current];

impl Release {
    pub fn program(self) -> &'static Path {
        static PROGRAMS: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
            ["llama.cpp", "llama.cpp-1"]
                .map(|name| llama_cpp::compile("plugin/driver.c", &llama_cpp::installed(name)))
        });
        &PROGRAMS[self as usize]
    }
}

/// What to do with a model.
#[derive(Clone, Copy, Debug)]
pub struct Drive<'a> {
    pub release: Release,
    pub model: &'a Path,
    pub settings: &'a str,
    pub script: &'a str,
}

impl Drive<'_> {
    /// On llama.cpp's own CPU backend.
    pub fn alone(self) -> Llama {
        self.given_to(Command::new(self.release.program()))
    }

    pub fn on_cpus(self, mode: &str) -> Llama {
        self.alone().env("GGML_BACKEND_PATH", library()).env("PIEBALD_DEVICES", "cpu,cpu").mode(mode)
    }

    pub fn on_rig(self, rig: impl AsRef<Path>, mode: &str) -> Llama {
        let llama = self.given_to(under_simulator(rig.as_ref(), self.release.program()));
        llama.env("GGML_BACKEND_PATH", library()).mode(mode)
    }

    fn given_to(self, mut command: Command) -> Llama {
        command.arg(self.model).arg(format!("script={}", self.script));
        let mut llama = Llama::bare(command).words(self.settings);
        let logits = format!("logits={}", llama.folder.path().join("logits").display());
        llama.command.arg(logits);
        llama
    }

    /// Checks that the plug-in takes every op, and that its logits are within a mean KL divergence of `base`.
    #[track_caller]
    pub fn agrees(self, llama: Llama, base: &Logits, limit: f64) -> Ran {
        let line = format!("{:?}", llama.command);
        let (logits, ran) = llama.logits();
        let divergence = logits.mean_kl(base);
        println!("{:?} {} {}: KL {divergence:.2e}", self.release, self.model.display(), self.settings);
        assert!(divergence < limit, "{line}: the divergence is {divergence}");
        assert!(!ran.log.contains("left to ggml"), "{line}:\n{}", ran.log);
        ran
    }
}

impl Llama {
    fn mode(self, mode: &str) -> Self {
        self.words(&format!("mode={mode}"))
    }

    /// Runs the driver, and checks that it succeeds.
    #[track_caller]
    pub fn logits(mut self) -> (Logits, Ran) {
        let ran = self.checked_run();
        let bytes = fs::read(self.folder.path().join("logits")).unwrap();
        let rows = bytes.len() / size_of::<f32>() / ran.figure("driver: vocabulary of") as usize;
        (Logits::from_bytes(&bytes, rows), ran)
    }
}
