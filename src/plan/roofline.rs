//! The speed that memory bandwidth alone allows.

use crate::SplitMode;

/// The decode speed in tokens per second if reading weights were the only cost.
///
/// Each device is given as the bytes that it reads per token and its bandwidth in GB/s. In `row` and `tensor`
/// mode they read at the same time, so the slowest decides. Otherwise they take turns.
pub fn roofline_tps(mode: SplitMode, devices: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    1.0 / combine(mode, devices.into_iter().map(|(bytes, gbs)| bytes / (gbs * 1e9)))
}

/// The time of a token, from the time that each device works on it.
pub(super) fn combine(mode: SplitMode, seconds: impl Iterator<Item = f64>) -> f64 {
    match mode {
        SplitMode::None | SplitMode::Layer => seconds.sum(),
        SplitMode::Row | SplitMode::Tensor => seconds.fold(0.0, f64::max),
    }
}

/// The time of a token, with that of an unlisted CPU. It takes its turn whatever the mode. But if it has a share of
/// every layer's experts, it works `beside` the devices for as long as they read theirs.
pub(super) fn with_host(devices: f64, host: f64, beside: Option<f64>) -> f64 {
    devices + (host - beside.unwrap_or(0.0)).max(0.0)
}
