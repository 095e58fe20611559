//! Finds nvcc and runs it.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use crate::release;

const OLDEST_CAPABILITY: u32 = 75;

pub struct Nvcc {
    path: PathBuf,
    host_compiler: PathBuf,
    identity: String,
}

impl Nvcc {
    /// The compiler, or the reason for building without one. Fails if the one chosen doesn't work, or all are too old.
    pub fn find(out: &Path) -> Result<Result<Self, String>, String> {
        let compilers = match watched_variable("PIEBALD_NVCC") {
            Some(value) if value == "none" => {
                return Ok(Err("PIEBALD_NVCC was `none`; unset it and build again".to_owned()));
            }
            Some(value) => vec![PathBuf::from(value)],
            None => {
                let candidates = candidates();
                let found: Vec<_> = candidates.iter().filter(|path| path.is_file()).cloned().collect();
                if found.is_empty() {
                    rerun_when_one_appears(&candidates, out);
                    let reason = "nvcc was not found; run `tools/setup cuda`, or install the CUDA toolkit or name \
                                  its nvcc in PIEBALD_NVCC, and build again";
                    println!("cargo::warning=building for the CPU alone: {reason}");
                    return Ok(Err(reason.to_owned()));
                }
                found
            }
        };
        let (path, mut identity) =
            release::first_usable(&compilers, |path| output(Command::new(path).arg("--version")))?;
        if path.is_file() {
            println!("cargo::rerun-if-changed={}", path.display());
        }
        for name in ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"] {
            identity += &watched_variable(name).unwrap_or_default().to_string_lossy();
        }
        let host_compiler = match watched_variable("NVCC_CCBIN") {
            Some(compiler) => compiler.into(),
            None => {
                let compiler = cc::Build::new().cpp(true).cargo_metadata(false).try_get_compiler();
                compiler.map_err(|error| format!("nvcc needs a C++ compiler: {error}"))?.path().to_owned()
            }
        };
        Ok(Ok(Self { path, host_compiler, identity }))
    }

    /// All that makes this compiler's output differ from another's.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The major and minor version of CUDA.
    pub fn release(&self) -> Result<(i32, i32), String> {
        release::parse(&self.identity)
            .ok_or_else(|| format!("{} gives no release: {}", self.path.display(), self.identity))
    }

    pub fn compile(&self, flags: &[String], source: &Path, target: &Path) -> Result<(), String> {
        let mut command = Command::new(&self.path);
        command.args(flags).arg("-ccbin").arg(&self.host_compiler).arg(source).arg("-o").arg(target);
        output(&mut command).map(drop)
    }

    /// The compute capabilities to embed machine code for: those in `PIEBALD_CUDA_ARCHS`, or else those
    /// of this machine's cards.
    pub fn machine_code_targets(&self) -> Result<Vec<u32>, String> {
        let known: Vec<u32> = output(Command::new(&self.path).arg("--list-gpu-code"))?
            .lines()
            .filter_map(|line| capability(line.trim()))
            .filter(|&code| code >= OLDEST_CAPABILITY)
            .collect();
        let usable = |text: &str| capability(text).filter(|code| known.contains(code));
        let mut targets: Vec<u32> = match watched_variable("PIEBALD_CUDA_ARCHS") {
            Some(list) if list == "none" => Vec::new(),
            Some(list) => list
                .to_string_lossy()
                .split([',', ';', ' '])
                .filter(|item| !item.is_empty())
                .map(|item| {
                    usable(item)
                        .ok_or(format!("PIEBALD_CUDA_ARCHS has {item:?}; give `none` or some of {known:?}"))
                })
                .collect::<Result<_, _>>()?,
            None => {
                let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
                let cards = output(Command::new("nvidia-smi").args(query)).unwrap_or_default();
                cards.lines().filter_map(|line| usable(line.trim())).collect()
            }
        };
        targets.sort_unstable();
        targets.dedup();
        Ok(targets)
    }
}

/// Reads `86`, `8.6` or `sm_86`.
fn capability(text: &str) -> Option<u32> {
    text.trim_start_matches("sm_").replace('.', "").parse().ok()
}

/// The value of a variable unless it is empty. The script runs again when it changes.
fn watched_variable(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Where nvcc may be, in order of preference.
fn candidates() -> Vec<PathBuf> {
    let cache = watched_variable("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| env::home_dir().map(|home| home.join(".cache")));
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].into_iter().filter_map(watched_variable);
    let mut folders = Vec::from_iter(cache.map(|cache| cache.join("piebald/cuda-13.0/nvidia/cu13/bin")));
    folders.extend(toolkits.map(|root| Path::new(&root).join("bin")));
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    folders.extend(["/usr/local/cuda/bin", "/opt/cuda/bin"].map(PathBuf::from));
    folders.iter().map(|folder| folder.join(format!("nvcc{}", env::consts::EXE_SUFFIX))).collect()
}

/// Watching a missing file would rebuild the crate every time. So this watches a folder of dangling
/// links, which cargo passes over until their targets exist.
fn rerun_when_one_appears(candidates: &[PathBuf], out: &Path) {
    println!("cargo::rerun-if-env-changed=PATH");
    let folder = out.join("nvcc-candidates");
    let link_all = || -> std::io::Result<()> {
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        std::fs::create_dir(&folder)?;
        #[cfg(unix)]
        for (index, candidate) in candidates.iter().enumerate() {
            std::os::unix::fs::symlink(candidate, folder.join(index.to_string()))?;
        }
        std::fs::File::open(&folder)?.set_modified(std::time::UNIX_EPOCH)
    };
    match link_all() {
        Ok(()) => println!("cargo::rerun-if-changed={}", folder.display()),
        Err(_) => println!("cargo::warning=after installing nvcc, run `cargo clean -p piebald`"),
    }
}

fn output(command: &mut Command) -> Result<String, String> {
    let result =
        command.output().map_err(|error| format!("can't run {:?}: {error}", command.get_program()))?;
    let stdout = String::from_utf8_lossy(&result.stdout);
    match result.status.success() {
        true => Ok(stdout.into_owned()),
        false => Err(format!("{command:?} failed:\n{stdout}{}", String::from_utf8_lossy(&result.stderr))),
    }
}
