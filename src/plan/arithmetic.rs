//! How fast a card computes: as the probe found it, or as a share of its data sheet's figures.

use serde::{Deserialize, Serialize};

use super::measurements::check_rate;
use crate::sched::Effort;
use crate::{DeviceInfo, Result};

/// A multiprocessor has four schedulers, each of which can issue one warp instruction a cycle.
const SCHEDULERS: f64 = 4.0;
/// The shares of the peak rates that kernels are assumed to keep up. docs/planning.md gives the reasons.
const ISSUE_SHARE: f64 = 0.5;
const TENSOR_SHARE: f64 = 0.7;
/// Data sheets count a multiply-add as two operations.
const PRODUCTS_PER_TERA_OP: f64 = 0.5e12;

/// The rates that a card keeps up in matmuls of many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Arithmetic {
    /// Billions of warp instructions a second.
    pub giga_instructions: f64,
    /// Trillions of int8 operations a second on tensor cores, where a multiply-add is two.
    pub int8_tops: f64,
    /// The same for f16 with f32 sums.
    pub f16_tflops: f64,
}

/// Peak figures. Those that are missing follow from the compute capability.
#[derive(Clone, Copy, Default)]
pub(super) struct DataSheet {
    pub clock_mhz: Option<f64>,
    pub int8_tops: Option<f64>,
    pub f16_tflops: Option<f64>,
}

impl DataSheet {
    pub fn check(&self) -> Result<()> {
        [("clock_mhz", self.clock_mhz), ("int8_tops", self.int8_tops), ("f16_tflops", self.f16_tflops)]
            .into_iter()
            .try_for_each(|(name, value)| value.map_or(Ok(()), |value| check_rate(name, value)))
    }

    /// `None` for a device that is no card.
    pub fn sustained(&self, info: &DeviceInfo) -> Option<Arithmetic> {
        // A typical boost clock, and a multiprocessor's products in a cycle. GeForce cards run f32 sums at half rate.
        let (typical_mhz, int8, f16) = match info.compute_capability? {
            (..8, _) => (1550.0, 1024.0, 256.0),
            (8, 0) => (1410.0, 2048.0, 1024.0),
            (8, 1..9) => (1700.0, 1024.0, 256.0),
            (9..12, _) => (1830.0, 4096.0, 2048.0),
            (8 | 12.., _) => (2500.0, 1024.0, 256.0),
        };
        let cycles = self.clock_mhz.unwrap_or(typical_mhz) * 1e6 * f64::from(info.multiprocessors?);
        let tensor = |given: Option<f64>, per_cycle: f64| {
            TENSOR_SHARE * given.unwrap_or(per_cycle * cycles / PRODUCTS_PER_TERA_OP)
        };
        Some(Arithmetic {
            giga_instructions: ISSUE_SHARE * SCHEDULERS * cycles / 1e9,
            int8_tops: tensor(self.int8_tops, int8),
            f16_tflops: tensor(self.f16_tflops, f16),
        })
    }
}

impl Arithmetic {
    /// The least rates that explain some efforts' times in seconds. Each was bound by one rate, and shows that the
    /// others are no lower than it needed.
    pub(super) fn shown_by(timed: &[(Effort, f64)]) -> Self {
        let best = |amount: fn(&Effort) -> f64| {
            timed.iter().map(|(effort, seconds)| amount(effort) / seconds).fold(0.0, f64::max)
        };
        Self {
            giga_instructions: best(|effort| effort.instructions) / 1e9,
            int8_tops: best(|effort| effort.int8_products) / PRODUCTS_PER_TERA_OP,
            f16_tflops: best(|effort| effort.f16_products) / PRODUCTS_PER_TERA_OP,
        }
    }

    /// The time of a kernel's instructions, or of its products if that is longer.
    pub(super) fn seconds(&self, effort: &Effort) -> f64 {
        let tensor = effort.int8_products / self.int8_tops + effort.f16_products / self.f16_tflops;
        (tensor / PRODUCTS_PER_TERA_OP).max(effort.instructions / (self.giga_instructions * 1e9))
    }

    pub(super) fn check(&self) -> Result<()> {
        check_rate("giga_instructions", self.giga_instructions)?;
        check_rate("int8_tops", self.int8_tops)?;
        check_rate("f16_tflops", self.f16_tflops)
    }
}
