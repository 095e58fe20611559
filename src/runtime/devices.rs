//! Lists devices, and opens the ones that a list such as `cuda:0,cuda:1` names.

use std::sync::Arc;

use super::ContextOptions;
use crate::backend::{Device, cpu, cuda, reference};
use crate::{DeviceInfo, Error, Result};

/// The CUDA cards that can be used. Listing them creates no context on any.
///
/// A card that is too old, or doesn't answer, is left out with a warning, and the others keep their ids. The error
/// says why no card can be used, and how to fix that.
pub fn cuda_devices() -> Result<Vec<DeviceInfo>> {
    cuda::usable(cuda::list()?, |card| card)
}

/// The CPU.
pub fn cpu_device() -> DeviceInfo {
    cpu::info()
}

/// More than this is surely a mistake, and schedules grow with the square of the count.
const MAX_DEVICES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Cpu,
    Reference,
    Card(usize),
}

/// Opens the listed devices, then the CPU if no host device is among them. Gives the listed count too.
pub(super) fn open(list: &str, options: &ContextOptions) -> Result<(Vec<Arc<dyn Device>>, usize)> {
    let mut choices = parse(list)?;
    let listed = choices.len();
    let ordinal = |choice: &Choice| if let Choice::Card(ordinal) = choice { Some(*ordinal) } else { None };
    let ordinals: Vec<_> = choices.iter().filter_map(ordinal).collect();
    if ordinals.len() == listed {
        choices.push(Choice::Cpu);
    }
    let cpu = cpu::open(options.threads, options.simd)?;
    let mut cards = if ordinals.is_empty() { Vec::new() } else { cuda::open(&ordinals)? }.into_iter();
    let devices = choices.iter().filter_map(|choice| match choice {
        Choice::Cpu => Some(cpu.clone()),
        Choice::Reference => Some(reference::open()),
        Choice::Card(_) => cards.next(),
    });
    Ok((devices.collect(), listed))
}

fn parse(list: &str) -> Result<Vec<Choice>> {
    if list.trim().eq_ignore_ascii_case("auto") {
        return automatic();
    }
    if list.split(',').count() > MAX_DEVICES {
        return Err(Error::Invalid(format!("more than {MAX_DEVICES} devices are listed")));
    }
    list.split(',').map(|name| parse_one(name.trim())).collect()
}

/// Every card that can be used, or else the CPU, with the reason.
fn automatic() -> Result<Vec<Choice>> {
    match cuda_devices() {
        Ok(cards) if !cards.is_empty() => return cards.iter().map(|card| parse_one(&card.id)).collect(),
        Ok(_) => tracing::info!(
            "running on the CPU: the driver lists no card; see nvidia-smi and CUDA_VISIBLE_DEVICES"
        ),
        Err(reason) if cuda::has_driver() => tracing::warn!("running on the CPU: {reason}"),
        Err(reason) => tracing::info!("running on the CPU: {reason}"),
    }
    Ok(vec![Choice::Cpu])
}

fn parse_one(name: &str) -> Result<Choice> {
    let is = |known: &str| known.eq_ignore_ascii_case(name);
    if is("cpu") {
        return Ok(Choice::Cpu);
    }
    if is("ref") {
        return Ok(Choice::Reference);
    }
    let cards = cuda::list();
    let known =
        || cards.iter().flatten().enumerate().filter_map(|(at, card)| Some((at, card.as_ref().ok()?)));
    if let Some((ordinal, _)) = known().find(|(_, card)| card.is_named(name)) {
        return Ok(Choice::Card(ordinal));
    }
    let valid: Vec<_> = known().map(|(_, card)| card.id.as_str()).chain(["cpu", "ref"]).collect();
    let failures = cards.iter().flatten().filter_map(|card| card.as_ref().err()).chain(cards.as_ref().err());
    let why: String = failures.map(|error| format!(" ({error})")).collect();
    Err(Error::Invalid(format!("there is no device {name:?}; the devices are {}{why}", valid.join(", "))))
}
