//! A plan as a table.

use std::fmt::{self, Display, Formatter};

use super::{DeviceBudget, ModelPlan, Plan, Prediction, RoleTypes, TypeSummary};
use crate::{DType, Exchange, SplitMode};

const BAR_WIDTH: usize = 50;

/// A number of bytes, in the unit that suits it.
pub(super) struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bytes = self.0 as f64;
        f.pad(&match self.0.checked_ilog2().unwrap_or(0) {
            30.. => format!("{:.2} GiB", bytes / f64::from(1 << 30)),
            20.. => format!("{:.1} MiB", bytes / f64::from(1 << 20)),
            _ => format!("{} KiB", self.0.div_ceil(1 << 10)),
        })
    }
}

fn type_list(types: &[DType]) -> String {
    if types.is_empty() {
        "-".into()
    } else {
        types.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join("+")
    }
}

/// A name from a file or a driver, which must not move the terminal's cursor.
fn printable(name: &str) -> String {
    name.chars().map(|character| if character.is_control() { '?' } else { character }).collect()
}

impl DeviceBudget {
    /// The device's memory from left to right, with the reserve at the far end.
    fn bar(&self) -> String {
        let cells = |bytes: u64| {
            let fraction = bytes as f64 / self.memory_bytes.max(self.total_bytes).max(1) as f64;
            ((fraction * BAR_WIDTH as f64).round() as usize).min(BAR_WIDTH)
        };
        let stored = self.weight_bytes.saturating_add(self.state_bytes);
        let ends = [
            ('#', self.weight_bytes),
            ('=', stored),
            ('+', self.total_bytes - self.overhead_bytes),
            ('o', self.total_bytes),
            ('.', self.memory_bytes.saturating_sub(self.reserve_bytes)),
            ('r', u64::MAX),
        ];
        let mut bar = String::new();
        for (symbol, end) in ends {
            bar.extend(std::iter::repeat_n(symbol, cells(end).saturating_sub(bar.len())));
        }
        bar
    }
}

impl Plan {
    fn print_devices(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = self.devices.iter().map(|device| device.name.chars().count()).max().unwrap_or(0).max(4);
        let types =
            self.devices.iter().map(|device| type_list(&device.types).len()).max().unwrap_or(0).max(5);
        writeln!(
            f,
            "{:<7} {:<name$}  share  {:<types$} {:>10} {:>10} {:>10} {:>10}  bandwidth",
            "device", "name", "types", "weights", "cache", "scratch", "context"
        )?;
        for device in &self.devices {
            writeln!(
                f,
                "{:<7} {:<name$} {:>5.1}%  {:<types$} {:>10} {:>10} {:>10} {:>10}  {:.0} GB/s, {}",
                device.id,
                printable(&device.name),
                100.0 * device.share,
                type_list(&device.types),
                Size(device.weight_bytes),
                Size(device.state_bytes),
                Size(device.scratch_bytes),
                Size(device.overhead_bytes),
                device.bandwidth_gbs,
                device.basis.name(),
            )?;
        }
        writeln!(f)?;
        for device in &self.devices {
            let (total, memory) = (Size(device.total_bytes), Size(device.memory_bytes));
            writeln!(f, "{:<7} [{}] {total} of {memory}", device.id, device.bar())?;
        }
        writeln!(f, "{:<7}  # weights  = cache  + scratch  o context  . free  r reserve", "")
    }

    fn print_alternatives(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{:<12} {:>9} {:>9}  shares and types", "alternatives", "decode", "prefill")?;
        for plan in &self.alternatives {
            let used = plan.devices.iter().filter(|device| device.share > 0.0);
            let used = used.map(|device| {
                format!("{} {:.0}% {}", device.id, 100.0 * device.share, type_list(&device.types))
            });
            let Prediction { decode_tps, prefill_tps, .. } = plan.prediction;
            writeln!(
                f,
                "{:<12} {decode_tps:>9.1} {prefill_tps:>9.0}  {}",
                plan.mode,
                used.collect::<Vec<_>>().join(", ")
            )?;
        }
        Ok(())
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let by_copies = self.mode == SplitMode::Tensor && self.exchange == Exchange::Copy;
        writeln!(f, "split mode: {}{}\n", self.mode, if by_copies { ", exchanging by copies" } else { "" })?;
        self.print_devices(f)?;
        self.models.iter().try_for_each(|model| print_model(f, model))?;
        if self.alternatives.is_empty() { Ok(()) } else { self.print_alternatives(f) }
    }
}

fn print_model(f: &mut Formatter<'_>, model: &ModelPlan) -> fmt::Result {
    let Prediction {
        roofline_tps,
        decode_tps,
        prefill_tps,
        pipelined_prefill_tps,
        kernels,
        launches,
        exchanges,
        ..
    } = model.prediction;
    write!(f, "\n{}: {}, {}", printable(&model.name), type_list(&model.types()), model.reason.name())?;
    if model.options.host_layers > 0 {
        write!(f, "; layers on the CPU: {}", model.options.host_layers)?;
    }
    if !model.shared.is_empty() {
        write!(f, "; shared tensors: {}", model.shared_names().len())?;
    }
    writeln!(f, "\n  roofline {roofline_tps:>9.1} tokens/s")?;
    let efficiency = 100.0 * decode_tps / roofline_tps;
    writeln!(
        f,
        "  decode   {decode_tps:>9.1} tokens/s predicted at half the context, {efficiency:.0}% of the roofline"
    )?;
    write!(f, "  prefill  {prefill_tps:>9.0} tokens/s predicted")?;
    if pipelined_prefill_tps > prefill_tps {
        write!(f, ", and up to {pipelined_prefill_tps:.0} over several batches")?;
    }
    writeln!(f)?;
    writeln!(f, "  per token: kernels {kernels}, launches {launches}, exchanges {exchanges}")?;
    model.summary.as_ref().map_or(Ok(()), |summary| print_types(f, summary, model.bits))
}

fn print_types(f: &mut Formatter<'_>, summary: &TypeSummary, bits: f64) -> fmt::Result {
    let width = summary.roles.iter().map(|own| own.role.chars().count()).max().unwrap_or(0);
    writeln!(f, "\n  types, at a mean of {bits:.2} bits a weight:")?;
    for RoleTypes { role, device, types } in &summary.roles {
        let types: Vec<_> =
            types.iter().map(|(dtype, part)| format!("{:.0}% {dtype}", 100.0 * part)).collect();
        writeln!(f, "    {:<width$}  {device:<7} {}", printable(role), types.join(", "))?;
    }
    let what = if summary.is_measured {
        "KL divergence, from measured costs"
    } else {
        "weight error, with no measured costs"
    };
    write!(f, "  estimated {what}: {:.2e}", summary.cost)?;
    match summary.uniform {
        Some((dtype, cost)) => {
            writeln!(f, ", against {cost:.2e} for {dtype}, the finest one type in these bytes")
        }
        None => writeln!(f),
    }
}
