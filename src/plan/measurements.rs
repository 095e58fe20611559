//! What the probe found, in a form that can be kept between runs.

use std::collections::BTreeMap;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Arithmetic;
use crate::{DeviceInfo, Error, Result};

const VERSION: u32 = 1;

/// How fast one device is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Speeds {
    /// The bandwidth of its memory, in GB/s.
    pub bandwidth_gbs: f64,
    /// What it costs the host to launch a kernel, a graph or a copy on it, in microseconds.
    pub launch_latency_us: f64,
    /// The least time that a kernel takes inside a captured graph, in microseconds.
    pub kernel_latency_us: f64,
}

/// How fast bytes get from one device to another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The rate of a large copy, in GB/s.
    pub gbs: f64,
    /// The time of a small one, in microseconds.
    pub latency_us: f64,
}

/// What a sum of [`VALUES`](Self::VALUES) numbers on two cards adds to a pass, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExchangeTimes {
    /// Inside a kernel, or `None` if the cards can't do that.
    pub kernel_us: Option<f64>,
    /// By copies.
    pub copy_us: f64,
}

impl ExchangeTimes {
    /// The width of a typical model.
    pub const VALUES: usize = 4096;
}

/// Measured figures of devices and links. They print as TOML, and parse from it.
///
/// A card is known by its name and UUID, so the figures follow it whatever its number.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    #[serde(default)]
    devices: BTreeMap<String, Speeds>,
    #[serde(default)]
    links: BTreeMap<String, Link>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    exchanges: BTreeMap<String, ExchangeTimes>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    arithmetic: BTreeMap<String, Arithmetic>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

fn key(device: &DeviceInfo) -> String {
    device.uuid.as_ref().map_or_else(|| device.name.clone(), |uuid| format!("{} {uuid}", device.name))
}

fn link_key(from: &DeviceInfo, to: &DeviceInfo) -> String {
    format!("{} to {}", key(from), key(to))
}

fn pair_key(a: &DeviceInfo, b: &DeviceInfo) -> String {
    let mut keys = [key(a), key(b)];
    keys.sort();
    keys.join(" and ")
}

impl Measurements {
    /// A device's figures, if it has been measured.
    pub fn speeds(&self, device: &DeviceInfo) -> Option<Speeds> {
        self.devices.get(&key(device)).copied()
    }

    /// A card's rates of arithmetic, if they have been [measured](Self::probe_arithmetic).
    pub fn arithmetic(&self, card: &DeviceInfo) -> Option<Arithmetic> {
        self.arithmetic.get(&key(card)).copied()
    }

    /// A link's figures, if it has been measured.
    pub fn link(&self, from: &DeviceInfo, to: &DeviceInfo) -> Option<Link> {
        self.links.get(&link_key(from, to)).copied()
    }

    /// The times of an exchange between two cards, if they have been measured.
    pub fn exchange(&self, a: &DeviceInfo, b: &DeviceInfo) -> Option<ExchangeTimes> {
        self.exchanges.get(&pair_key(a, b)).copied()
    }

    /// Whether all these devices have been measured, and the links between those that are cards.
    pub fn covers(&self, devices: &[DeviceInfo]) -> bool {
        let cards = || devices.iter().filter(|device| device.compute_capability.is_some());
        devices.iter().all(|device| self.speeds(device).is_some())
            && cards().all(|from| cards().all(|to| from.id == to.id || self.link(from, to).is_some()))
    }

    /// Adds newer figures, which replace older ones for the same device or link.
    pub fn merge(&mut self, newer: Self) {
        self.devices.extend(newer.devices);
        self.links.extend(newer.links);
        self.exchanges.extend(newer.exchanges);
        self.arithmetic.extend(newer.arithmetic);
    }

    pub(super) fn set_speeds(&mut self, device: &DeviceInfo, speeds: Speeds) {
        self.devices.insert(key(device), speeds);
    }

    pub(super) fn set_arithmetic(&mut self, card: &DeviceInfo, rates: Arithmetic) {
        self.arithmetic.insert(key(card), rates);
    }

    pub(super) fn set_link(&mut self, from: &DeviceInfo, to: &DeviceInfo, link: Link) {
        self.links.insert(link_key(from, to), link);
    }

    pub(super) fn set_exchange(&mut self, a: &DeviceInfo, b: &DeviceInfo, times: ExchangeTimes) {
        self.exchanges.insert(pair_key(a, b), times);
    }

    pub(super) fn check(&self) -> Result<()> {
        self.devices.values().try_for_each(Speeds::check)?;
        self.arithmetic.values().try_for_each(Arithmetic::check)?;
        for times in self.exchanges.values() {
            check_latency("kernel_us", times.kernel_us.unwrap_or(0.0))?;
            check_latency("copy_us", times.copy_us)?;
        }
        self.links.values().try_for_each(Link::check)
    }
}

impl Speeds {
    pub(super) fn check(&self) -> Result<()> {
        check_rate("bandwidth_gbs", self.bandwidth_gbs)?;
        check_latency("launch_latency_us", self.launch_latency_us)?;
        check_latency("kernel_latency_us", self.kernel_latency_us)
    }
}

impl Link {
    pub(super) fn check(&self) -> Result<()> {
        check_rate("link_gbs", self.gbs)?;
        check_latency("link_latency_us", self.latency_us)
    }
}

/// No figure may pass this, which keeps every time finite.
const LARGEST_FIGURE: f64 = 1e9;

pub(super) fn check_rate(name: &str, value: f64) -> Result<()> {
    if (1.0 / LARGEST_FIGURE..=LARGEST_FIGURE).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} is {value:?}; it must be above 0 and at most {LARGEST_FIGURE:e}")))
}

pub(super) fn check_latency(name: &str, value: f64) -> Result<()> {
    if (0.0..=LARGEST_FIGURE).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} is {value:?}; it must be from 0 to {LARGEST_FIGURE:e}")))
}

/// Parses TOML, with an error of one line that says where.
pub(super) fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().filter(|span| !span.is_empty()).and_then(|span| text.get(..span.start));
        let place = before.map_or(String::new(), |before| format!("line {}: ", before.split('\n').count()));
        Error::Invalid(format!("{place}{}", error.message()))
    })
}

impl FromStr for Measurements {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Versioned { version } = from_toml(text)?;
        if version != VERSION {
            return Err(Error::Invalid(format!(
                "it is of version {version}, and this build reads {VERSION}"
            )));
        }
        let measurements: Self = from_toml(text)?;
        measurements.check()?;
        Ok(measurements)
    }
}

impl fmt::Display for Measurements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version = {VERSION}\n\n{}", toml::to_string(self).map_err(|_| fmt::Error)?)
    }
}
