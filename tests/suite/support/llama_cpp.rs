//! The llama.cpp that `tools/setup llama` installs, as a second opinion and a maker of files.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use super::{logits::Logits, scratch};

const PANGRAM: &str = "The quick brown fox jumps over the lazy dog. ";

/// The folder with its `bin`, `include` and `lib`.
pub fn prefix() -> PathBuf {
    installed("llama.cpp")
}

/// One of the releases that `tools/setup` installs.
pub fn installed(folder: &str) -> PathBuf {
    let home_cache = || env::home_dir().unwrap().join(".cache");
    let prefix =
        env::var_os("XDG_CACHE_HOME").map_or_else(home_cache, PathBuf::from).join("piebald").join(folder);
    assert!(prefix.join("include/llama.h").exists(), "{folder} is not installed; run tools/test");
    prefix
}

/// Its logits after each of `tokens`.
pub fn logits(model: &Path, tokens: &[u32]) -> Logits {
    Logits::from_bytes(&ask("logits", model, bytemuck::cast_slice(tokens)), tokens.len())
}

/// As [`logits`], with a `q4_0` cache.
pub fn logits_with_q4_0_cache(model: &Path, tokens: &[u32]) -> Logits {
    Logits::from_bytes(&ask("q4_0", model, bytemuck::cast_slice(tokens)), tokens.len())
}

/// Its tokens for each of `texts`, with control tokens recognised.
pub fn tokenize(model: &Path, texts: &[&str]) -> Vec<Vec<u32>> {
    let input: String = texts.iter().map(|text| format!("{text}\0")).collect();
    let lines = String::from_utf8(ask("tokenize", model, input.as_bytes())).unwrap();
    lines.lines().map(|line| line.split_whitespace().map(|id| id.parse().unwrap()).collect()).collect()
}

/// Converts `model` with a preset such as `Q4_K_M`, into a file beside it.
pub fn quantize(model: &Path, preset: &str) -> PathBuf {
    let converted = model.with_extension(format!("{preset}.gguf"));
    let mut command = Command::new(prefix().join("bin/llama-quantize"));
    // This preset insists on importance.
    if preset == "Q2_K_S" {
        command.arg("--imatrix").arg(importance(model, &PANGRAM.repeat(4)));
    }
    output(command.arg(model).arg(&converted).args([preset, "1"]));
    converted
}

/// Converts the layers' matrices of `model` to one of ggml's types, and the rest to `q8_0`, into a file beside it.
pub fn quantize_layers(model: &Path, type_name: &str) -> PathBuf {
    let converted = model.with_extension(format!("{type_name}.gguf"));
    let mut command = Command::new(prefix().join("bin/llama-quantize"));
    command
        .arg("--imatrix")
        .arg(importance(model, &PANGRAM.repeat(4)))
        .arg("--tensor-type")
        .arg(format!("blk={type_name}"));
    output(command.arg(model).arg(&converted).args(["Q8_0", "1"]));
    converted
}

/// Measures `model` on `words`, in chunks of 32 tokens, into a file beside it.
pub fn importance(model: &Path, words: &str) -> PathBuf {
    let (text, importance) = (model.with_extension("txt"), model.with_extension("imatrix.gguf"));
    fs::write(&text, words).unwrap();
    let mut command = Command::new(prefix().join("bin/llama-imatrix"));
    command.args(["-c", "32", "-b", "32", "-t", "1", "-m"]).arg(model);
    output(command.arg("-f").arg(text).arg("-o").arg(&importance));
    importance
}

fn ask(question: &str, model: &Path, input: &[u8]) -> Vec<u8> {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("support/llama_cpp.c", &prefix()));
    let folder = scratch();
    let path = folder.path().join("input");
    fs::write(&path, input).unwrap();
    output(Command::new(&*PROGRAM).arg(question).arg(model).stdin(File::open(path).unwrap()))
}

/// Builds a C file of the suite against the release at `prefix`.
pub fn compile(source: &str, prefix: &Path) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite").join(source);
    let name = format!("{}-{}", source.file_stem().unwrap().display(), prefix.file_name().unwrap().display());
    let (program, lib) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), prefix.join("lib"));
    let mut compiler = Command::new("cc");
    compiler.arg(source).arg("-I").arg(prefix.join("include")).arg("-L").arg(&lib);
    // The older kind of path also serves the libraries that these need.
    compiler.arg(format!("-Wl,--disable-new-dtags,-rpath,{}", lib.display()));
    output(
        compiler
            .args(["-lllama", "-lggml", "-lggml-base", "-Wl,--allow-shlib-undefined", "-o"])
            .arg(&program),
    );
    program
}

fn output(command: &mut Command) -> Vec<u8> {
    let output = command.env("OMP_NUM_THREADS", "1").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
