//! The probe's results on disk, and probing when a plan needs figures that aren't there yet.

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use piebald::{Context, DeviceInfo, Error, Result, io, plan::Measurements};

use crate::console;

fn path() -> Option<PathBuf> {
    io::cache_folder_from_env().map(|folder| folder.join("devices.toml"))
}

/// What has been measured on this machine. A file that can't be used counts as empty, with a warning.
pub fn load() -> Measurements {
    let Some(path) = path().filter(|path| path.exists()) else { return Measurements::default() };
    let parse = |text: String| text.parse().map_err(|error: Error| Error::format(&path, error.to_string()));
    io::read_text(&path).and_then(parse).unwrap_or_else(|error| {
        console::warn(format_args!("ignoring the cached device figures: {error}"));
        Measurements::default()
    })
}

/// Measures the listed devices, and adds them to the cache. A quick probe leaves out the cards' arithmetic.
pub fn probe(context: &Context, is_quick: bool) -> Result<Measurements> {
    let mut fresh = Measurements::probe(context)?;
    if !is_quick {
        fresh.merge(Measurements::probe_arithmetic(context)?);
    }
    let mut all = load();
    all.merge(fresh);
    let saved = path().map_or(Ok(()), |path| {
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|cause| Error::io(&path, cause))?;
        io::write_atomic(&path, all.to_string().as_bytes())
    });
    saved.unwrap_or_else(|error| console::warn(format_args!("can't cache the device figures: {error}")));
    Ok(all)
}

/// Figures for `devices`, which are probed first if the cache lacks any.
///
/// The probe runs as a process of its own. Its buffers and kernels are then gone for certain before the plan
/// looks at free memory, and if it fails, the model still loads.
pub fn covering(devices: &[DeviceInfo]) -> Measurements {
    let cached = load();
    if cached.covers(devices) {
        return cached;
    }
    let list = devices.iter().map(|device| device.id.as_str()).collect::<Vec<_>>().join(",");
    console::note(format_args!("measuring {list} for the plan; `piebald devices --probe` does that again"));
    probe_apart(&list).unwrap_or_else(|reason| {
        console::warn(format_args!("the probe failed, so the plan assumes typical speeds: {reason}"));
        cached
    })
}

fn probe_apart(list: &str) -> Result<Measurements, String> {
    let mut command = Command::new(env::current_exe().map_err(|error| error.to_string())?);
    command.args(["devices", "--probe", "--quick", "--toml", "--devices", list]).stdin(Stdio::null());
    let output = command.output().map_err(|error| error.to_string())?;
    let messages = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        let reason = messages.lines().next_back().map(|line| line.trim_start_matches("error: ").to_owned());
        return Err(reason.unwrap_or_else(|| output.status.to_string()));
    }
    // This process gives every other warning itself.
    messages.lines().filter(|line| line.contains("can't cache")).for_each(console::note);
    String::from_utf8_lossy(&output.stdout).parse().map_err(|error: Error| error.to_string())
}
