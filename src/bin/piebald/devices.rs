//! `piebald devices`: the cards and the CPU, with their speeds once probed, or why there are no cards.

use indicatif::HumanBytes;
use piebald::{
    Context, DeviceInfo, Result,
    plan::{Arithmetic, ExchangeTimes, Link, Measurements, Speeds},
};
use serde_json::{Value, json};

use crate::{console, profiles, values};

#[derive(clap::Args)]
pub struct Args {
    /// Measure each device's bandwidth and arithmetic, each link and each exchange, and keep them for plans
    #[arg(long)]
    probe: bool,
    /// Leave out the cards' arithmetic, as a plan's own probe does
    #[arg(long, requires = "probe")]
    quick: bool,
    /// Measure only these
    #[arg(long, value_name = "LIST", requires = "probe")]
    devices: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print the measurements as they are cached
    #[arg(long, requires = "probe", conflicts_with = "json")]
    toml: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (mut devices, problem) = match piebald::cuda_devices() {
            Ok(cards) => (cards, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        devices.push(piebald::cpu_device());
        let measured = if self.probe { self.measure(&devices)? } else { profiles::load() };
        let pairs = devices.iter().flat_map(|from| devices.iter().map(move |to| (from, to)));
        let exchanges = pairs.clone().filter(|(a, b)| a.id < b.id);
        let exchanges = exchanges.filter_map(|(a, b)| Some(([&a.id, &b.id], measured.exchange(a, b)?)));
        let links = pairs.filter_map(|(from, to)| Some((&from.id, &to.id, measured.link(from, to)?)));
        if self.toml {
            console::print(&measured)?;
        } else if self.json {
            let listed: Vec<_> = devices.iter().map(|device| as_json(device, &measured)).collect();
            let links = links.map(|(from, to, link)| json!({"from": from, "to": to, "gbs": link.gbs, "latency_us": link.latency_us}));
            let exchanges = exchanges
                .map(|(cards, times)| json!({"cards": cards, "kernel_us": times.kernel_us, "copy_us": times.copy_us}));
            console::print_line(json!({
                "devices": listed,
                "links": links.collect::<Value>(),
                "exchanges": exchanges.collect::<Value>(),
                "cuda_error": problem,
            }))?;
        } else {
            devices
                .iter()
                .try_for_each(|device| console::print_line(as_line(device, measured.speeds(device))))?;
            for (id, rates) in devices.iter().filter_map(|card| Some((&card.id, measured.arithmetic(card)?)))
            {
                let Arithmetic { giga_instructions, int8_tops, f16_tflops, .. } = rates;
                console::print_line(format_args!(
                    "{id:<7} keeps up {int8_tops:.1} int8 TOPS, {f16_tflops:.1} f16 TFLOPS and \
                     {giga_instructions:.0} billion warp instructions a second"
                ))?;
            }
            for (from, to, Link { gbs, latency_us, .. }) in links {
                console::print_line(format_args!(
                    "{from:<7} to {to:<7} {gbs:>6.1} GB/s {latency_us:>6.1} µs"
                ))?;
            }
            for ([a, b], ExchangeTimes { kernel_us, copy_us, .. }) in exchanges {
                let by_kernel =
                    kernel_us.map_or(String::new(), |micros| format!("{micros:.1} µs in a kernel, "));
                console::print_line(format_args!(
                    "{a:<7} and {b:<6} exchange in {by_kernel}{copy_us:.1} µs by copies"
                ))?;
            }
        }
        problem.iter().for_each(|problem| console::note(format_args!("no CUDA devices: {problem}")));
        Ok(())
    }

    fn measure(&self, all: &[DeviceInfo]) -> Result<Measurements> {
        let every = all.iter().map(|device| device.id.as_str()).collect::<Vec<_>>().join(",");
        profiles::probe(
            &Context::open(&values::device_list(self.devices.as_deref().or(Some(&every))))?,
            self.quick,
        )
    }
}

fn compute_capability(device: &DeviceInfo) -> Option<String> {
    device.compute_capability.map(|(major, minor)| format!("{major}.{minor}"))
}

fn as_json(device: &DeviceInfo, measured: &Measurements) -> Value {
    let mut object = json!({
        "id": device.id,
        "name": device.name,
        "memory_bytes": device.memory_bytes,
        "compute_capability": compute_capability(device),
        "multiprocessors": device.multiprocessors,
        "bus_id": device.bus_id,
        "uuid": device.uuid,
    });
    if let Some(speeds) = measured.speeds(device) {
        object["bandwidth_gbs"] = speeds.bandwidth_gbs.into();
        object["launch_latency_us"] = speeds.launch_latency_us.into();
    }
    if let Some(rates) = measured.arithmetic(device) {
        object["arithmetic"] = json!(rates);
    }
    object
}

fn as_line(device: &DeviceInfo, speeds: Option<Speeds>) -> String {
    let memory = HumanBytes(device.memory_bytes).to_string();
    let mut columns = vec![format!("{:<7} {:<24} {memory:>10}", device.id, device.name)];
    columns.extend(speeds.map(|speeds| format!("{:>6.1} GB/s", speeds.bandwidth_gbs)));
    columns.extend(compute_capability(device).map(|version| format!("compute {version:>4}")));
    columns.extend(device.bus_id.iter().chain(&device.uuid).cloned());
    columns.join("  ")
}
