//! Compiles `kernels/` with nvcc and writes the table of embedded modules, `modules.rs`.
//!
//! Without nvcc the table is empty and says why, and the crate works on the CPU alone.

#[path = "build/cache.rs"]
mod cache;
#[path = "build/nvcc.rs"]
mod nvcc;
#[path = "build/release.rs"]
mod release;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Mutex,
    thread,
};

use cache::Cache;
use nvcc::Nvcc;

/// Each file in `kernels/`, with the compute capabilities at which its code changes. Slowest first.
const FAMILIES: &[(&str, &[u32])] = &[
    ("matmul_int8", &[75, 80]),
    ("matmul_fast", &[80]),
    ("matmul_fast_narrow", &[75, 80]),
    ("matvec_int8_4", &[75]),
    ("matvec_int8_3", &[75]),
    ("matvec_int8_2", &[75]),
    ("matvec_int8_1", &[75]),
    ("matvec_experts", &[75]),
    ("matmul_float", &[75, 80, 89]),
    ("attention_prefill", &[75, 80]),
    ("attention", &[75, 80]),
    ("matvec_float", &[75, 89]),
    ("matvec_batch_float", &[75, 89]),
    ("matmul_plain", &[75]),
    ("activations", &[75]),
    ("attention_plain", &[75]),
    ("copy", &[75]),
    ("delta_net", &[75]),
    ("delta_prompt", &[75]),
    ("delta_scan", &[75, 80]),
    ("elementwise", &[75]),
    ("exchange", &[75]),
    ("experts", &[75]),
    ("recurrent", &[75]),
    ("reduce", &[75]),
    ("rope", &[75]),
    ("rounded", &[75]),
];

/// One compiled file.
struct Module {
    family: &'static str,
    capability: u32,
    machine_code: bool,
    path: PathBuf,
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}\n\nSet PIEBALD_NVCC=none to build without the CUDA kernels.");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), String> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=build");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let (modules, toolkit) = match Nvcc::find(&out)? {
        Ok(nvcc) => (compile_all(&nvcc, &out)?, Ok(nvcc.release()?)),
        Err(reason) => (Vec::new(), Err(reason)),
    };
    let mut table = format!("const TOOLKIT: Result<(i32, i32), &str> = {toolkit:?};\n");
    table += "static IMAGES: &[Image] = &[\n";
    for Module { family, capability, machine_code, path } in modules {
        let bytes = match machine_code {
            true => format!("include_bytes!({path:?})"),
            false => format!("concat!(include_str!({path:?}), \"\\0\").as_bytes()"),
        };
        table += &format!(
            "    Image {{ family: {family:?}, capability: {capability}, machine_code: {machine_code}, bytes: {bytes} }},\n"
        );
    }
    table += "];\n";
    fs::write(out.join("modules.rs"), table).map_err(|error| format!("can't write modules.rs: {error}"))
}

fn compile_all(nvcc: &Nvcc, out: &Path) -> Result<Vec<Module>, String> {
    println!("cargo::rerun-if-changed=kernels");
    let cache = Cache::open(out)?;
    // tools/kernel_report.py reads all the PTX here, so none may be left from a family that is gone.
    for path in fs::read_dir(out).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.extension().is_some_and(|extension| extension == "ptx") {
            fs::remove_file(&path).map_err(|error| format!("can't remove {}: {error}", path.display()))?;
        }
    }
    let cards = nvcc.machine_code_targets()?;
    let jobs =
        FAMILIES.iter().flat_map(|&(family, targets)| targets.iter().map(move |&t| (family, targets, t)));
    let jobs = Mutex::new(jobs);
    let work = || -> Result<Vec<Module>, String> {
        let mut modules = Vec::new();
        while let Some((family, targets, target)) = jobs.lock().ok().and_then(|mut jobs| jobs.next()) {
            let source = Path::new("kernels").join(format!("{family}.cu"));
            let ptx = cache.compile(nvcc, &source, "ptx", &format!("compute_{target}"), family)?;
            // Machine code is assembled from the PTX that the card would otherwise be given.
            for &card in cards.iter().filter(|&&card| targets.iter().rfind(|&&t| t <= card) == Some(&target))
            {
                let path = cache.compile(nvcc, &ptx, "cubin", &format!("sm_{card}"), family)?;
                modules.push(Module { family, capability: card, machine_code: true, path });
            }
            modules.push(Module { family, capability: target, machine_code: false, path: ptx });
        }
        Ok(modules)
    };
    let threads = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let mut modules = Vec::new();
    thread::scope(|scope| {
        for worker in (0..threads).map(|_| scope.spawn(work)).collect::<Vec<_>>() {
            modules.extend(worker.join().map_err(|_| "a compiler thread panicked")??);
        }
        Ok::<(), String>(())
    })?;
    modules.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(modules)
}
