//! Rig files, which describe hardware that need not be there.

use serde::Deserialize;

use super::arithmetic::DataSheet;
use super::exchange::{ASSUMED_LATENCY_US, ExchangeCosts};
use super::measurements::{check_latency, from_toml};
use super::rig::{ASSUMED_CPU, Profile};
use super::{Basis, Link, Measurements, Rig, Speeds};
use crate::backend::{cpu, cuda};
use crate::sched::Machine;
use crate::{DeviceId, DeviceInfo, Error, Result};

const DEFAULT_CONTEXT_MIB: u32 = 128;
const MAX_DEVICES: usize = 64;
/// A kernel in a graph needs no call from the host, and takes about this much of the time of one.
const KERNEL_SHARE_OF_LAUNCH: f64 = 0.2;

/// Other keys are ignored, since other programs read the same files. Peer access shows in the link's figures.
#[derive(Deserialize)]
struct File {
    link_gbs: f64,
    link_latency_us: f64,
    launch_latency_us: f64,
    exchange_latency_us: Option<f64>,
    #[serde(default, rename = "device")]
    cards: Vec<Card>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Card {
    name: String,
    compute_capability: String,
    memory_mib: u32,
    bandwidth_gbs: f64,
    multiprocessors: u32,
    context_mib: Option<u32>,
    clock_mhz: Option<f64>,
    int8_tops: Option<f64>,
    f16_tflops: Option<f64>,
}

impl Rig {
    /// Reads the text of a rig file. Its cards are `cuda:0`, `cuda:1` and so on, beside this machine's CPU.
    ///
    /// `list` picks among them as in [`Context::open`](crate::Context::open); `auto` means every card that is
    /// new enough.
    pub fn parse(text: &str, list: &str) -> Result<Self> {
        let file: File = from_toml(text)?;
        if !(1..=MAX_DEVICES).contains(&file.cards.len()) {
            let count = file.cards.len();
            return Err(Error::Invalid(format!(
                "it has {count} [[device]] tables; it needs 1 to {MAX_DEVICES}"
            )));
        }
        let link = Link { gbs: file.link_gbs, latency_us: file.link_latency_us };
        link.check()?;
        let exchange_latency_us = file.exchange_latency_us.unwrap_or(ASSUMED_LATENCY_US);
        check_latency("exchange_latency_us", exchange_latency_us)?;
        let cards = file.cards.iter().enumerate().map(|(ordinal, card)| card.profile(ordinal, &file));
        let cards = cards.collect::<Result<Vec<_>>>()?;
        let host = Profile {
            info: cpu::info(),
            speeds: ASSUMED_CPU,
            basis: Basis::Assumed,
            arithmetic: None,
            overhead_bytes: 0,
        };

        let mut profiles = select(cards, &host, list)?;
        let listed = profiles.len();
        let host = profiles.iter().position(|profile| profile.info.id == host.info.id).unwrap_or_else(|| {
            profiles.push(host);
            listed
        });
        let target = |Profile { info, .. }: &Profile| {
            let is_card = info.compute_capability.is_some();
            Ok((info.id.clone(), if is_card { cuda::target(info)? } else { cpu::open(None, None)?.target() }))
        };
        let devices = profiles.iter().map(target).collect::<Result<_>>()?;
        let links_from = |from| profiles.iter().map(|to| link.between(from, to)).collect();
        let links = profiles.iter().map(links_from).collect();
        let machine = Machine { devices, host: DeviceId(host) };
        let mut rig = Self { profiles, listed, links, machine, exchanges: ExchangeCosts::default() };
        rig.exchanges = ExchangeCosts::of(&rig, exchange_latency_us, &Measurements::default());
        Ok(rig)
    }
}

fn select(cards: Vec<Profile>, host: &Profile, list: &str) -> Result<Vec<Profile>> {
    if list.trim().eq_ignore_ascii_case("auto") {
        return cuda::usable(cards.into_iter().map(Ok), |card| &card.info);
    }
    if list.split(',').count() > MAX_DEVICES {
        return Err(Error::Invalid(format!("more than {MAX_DEVICES} devices are listed")));
    }
    let known = || cards.iter().chain([host]);
    let find = |name: &str| {
        known().find(|profile| profile.info.is_named(name.trim())).cloned().ok_or_else(|| {
            let ids: Vec<_> = known().map(|profile| profile.info.id.as_str()).collect();
            Error::Invalid(format!("there is no device {name:?}; the devices are {}", ids.join(", ")))
        })
    };
    list.split(',').map(find).collect()
}

impl Card {
    fn profile(&self, ordinal: usize, file: &File) -> Result<Profile> {
        let version = &self.compute_capability;
        let parsed = version.split_once('.').and_then(|(major, minor)| {
            Some((major.parse::<u8>().ok()?.into(), minor.parse::<u8>().ok().filter(|&n| n < 10)?.into()))
        });
        if parsed.is_none() {
            return Err(Error::Invalid(format!("compute_capability is {version:?}; write it as \"8.6\"")));
        }
        if self.multiprocessors == 0 || self.memory_mib == 0 {
            return Err(Error::Invalid(format!(
                "{:?} needs memory_mib and multiprocessors above 0",
                self.name
            )));
        }
        let speeds = Speeds {
            bandwidth_gbs: self.bandwidth_gbs,
            launch_latency_us: file.launch_latency_us,
            kernel_latency_us: KERNEL_SHARE_OF_LAUNCH * file.launch_latency_us,
        };
        speeds.check()?;
        let sheet =
            DataSheet { clock_mhz: self.clock_mhz, int8_tops: self.int8_tops, f16_tflops: self.f16_tflops };
        sheet.check()?;
        let info = DeviceInfo {
            id: format!("cuda:{ordinal}"),
            name: self.name.clone(),
            memory_bytes: u64::from(self.memory_mib) << 20,
            compute_capability: parsed,
            multiprocessors: Some(self.multiprocessors),
            ..DeviceInfo::default()
        };
        let overhead_bytes = u64::from(self.context_mib.unwrap_or(DEFAULT_CONTEXT_MIB)) << 20;
        Ok(Profile { arithmetic: sheet.sustained(&info), info, speeds, basis: Basis::Given, overhead_bytes })
    }
}
