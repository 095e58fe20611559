//! The machine that a plan is for: each device's memory and speed, and the links between them.

use std::fmt;

use super::arithmetic::DataSheet;
use super::exchange::{ASSUMED_LATENCY_US, ExchangeCosts};
use super::{Arithmetic, Link, Measurements, Speeds};
use crate::sched::Machine;
use crate::{Context, DeviceId, DeviceInfo, Result};

/// Stand-ins for what has not been measured. They are typical of a desktop with a mid-range card.
const ASSUMED_CARD: Speeds = Speeds { bandwidth_gbs: 400.0, launch_latency_us: 5.0, kernel_latency_us: 1.0 };
pub(super) const ASSUMED_CPU: Speeds =
    Speeds { bandwidth_gbs: 30.0, launch_latency_us: 0.0, kernel_latency_us: 1.0 };
const ASSUMED_LINK: Link = Link { gbs: 8.0, latency_us: 15.0 };

/// Where a device's figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Basis {
    /// The probe.
    Measured,
    /// A rig file.
    Given,
    /// Nowhere: they are typical values.
    Assumed,
}

impl Basis {
    /// The lower-case name, as JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Given => "given",
            Self::Assumed => "assumed",
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Profile {
    pub info: DeviceInfo,
    pub speeds: Speeds,
    pub basis: Basis,
    /// Only cards have it.
    pub arithmetic: Option<Arithmetic>,
    /// The memory that is gone before anything is allocated: the context, and other programs.
    pub overhead_bytes: u64,
}

/// Devices to plan for: open ones, by [`survey`](Self::survey), or those of a rig file, by
/// [`parse`](Self::parse).
#[derive(Clone)]
pub struct Rig {
    /// By [`DeviceId`], as in a [`Context`]: the listed devices, then the CPU if it isn't among them.
    pub(super) profiles: Vec<Profile>,
    pub(super) listed: usize,
    /// By sender, then receiver.
    pub(super) links: Vec<Vec<Link>>,
    pub(super) machine: Machine,
    pub(super) exchanges: ExchangeCosts,
}

impl Rig {
    /// Describes open devices as they are now. Figures that `measured` lacks are assumed.
    pub fn survey(context: &Context, measured: &Measurements) -> Result<Self> {
        let machine = context.machine().clone();
        let mut profiles = Vec::new();
        for device in (0..machine.devices.len()).map(DeviceId) {
            let info = context.info(device)?.clone();
            let assumed = if machine.target(device).is_host() { ASSUMED_CPU } else { ASSUMED_CARD };
            let (speeds, basis) =
                measured.speeds(&info).map_or((assumed, Basis::Assumed), |speeds| (speeds, Basis::Measured));
            let arithmetic = measured.arithmetic(&info).or_else(|| DataSheet::default().sustained(&info));
            profiles.push(Profile { info, speeds, basis, arithmetic, overhead_bytes: 0 });
        }
        let links_from = |from: &Profile| {
            let link = |to: &Profile| {
                measured.link(&from.info, &to.info).unwrap_or_else(|| ASSUMED_LINK.between(from, to))
            };
            profiles.iter().map(link).collect()
        };
        let links = profiles.iter().map(links_from).collect();
        let listed = context.devices().len();
        let mut rig = Self { profiles, listed, links, machine, exchanges: ExchangeCosts::default() };
        rig.exchanges = ExchangeCosts::of(&rig, ASSUMED_LATENCY_US, measured);
        for device in context.devices() {
            // A card that is listed twice has one memory, so one figure covers both contexts.
            if let Some(free) = context.free_bytes(device)? {
                let first = rig.pool(device.0);
                let profile = &mut rig.profiles[first];
                profile.overhead_bytes = profile.info.memory_bytes.saturating_sub(free);
            }
        }
        Ok(rig)
    }

    /// The listed devices.
    pub fn devices(&self) -> Vec<DeviceId> {
        (0..self.listed).map(DeviceId).collect()
    }

    /// The first device that has the same memory and bandwidth as this one, as with `cuda:0,cuda:0`.
    pub(super) fn pool(&self, device: usize) -> usize {
        let id = &self.profiles[device].info.id;
        self.profiles.iter().position(|profile| profile.info.id == *id).unwrap_or(device)
    }

    pub(super) fn is_host(&self, device: usize) -> bool {
        self.machine.target(DeviceId(device)).is_host()
    }

    /// In bytes per second.
    pub(super) fn bandwidth(&self, device: usize) -> f64 {
        self.profiles[device].speeds.bandwidth_gbs * 1e9
    }
}

impl Link {
    /// This link from card to card, or the half of it that joins a card to the host.
    pub(super) fn between(self, from: &Profile, to: &Profile) -> Self {
        let are_cards = [from, to].iter().all(|profile| profile.info.compute_capability.is_some());
        Self { latency_us: if are_cards { self.latency_us } else { self.latency_us / 2.0 }, ..self }
    }
}

impl fmt::Debug for Rig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rig").field("profiles", &self.profiles).field("links", &self.links).finish()
    }
}
