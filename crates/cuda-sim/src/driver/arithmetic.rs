//! How long a card takes over a kernel's instructions and tensor-core products.

use crate::exec::{Effort, Efforts, Products};
use crate::rig::Card;

/// A multiprocessor has four schedulers, each of which can issue one warp instruction a cycle.
const SCHEDULERS: f64 = 4.0;
/// The shares of the peak rates that kernels are assumed to keep up. docs/planning.md gives the reasons.
const ISSUE_SHARE: f64 = 0.5;
const TENSOR_SHARE: f64 = 0.7;

/// What one multiprocessor does in a second.
#[derive(Default)]
pub struct Rates {
    multiprocessors: u64,
    instructions: f64,
    int8_products: f64,
    /// With f32 sums.
    f16_products: f64,
}

impl Rates {
    pub fn new(card: &Card) -> Self {
        // A typical boost clock, and a multiprocessor's products in a cycle. GeForce cards run f32 sums at half rate.
        let (typical_mhz, int8, f16) = match card.compute_capability.0 {
            ..80 => (1550.0, 1024.0, 256.0),
            80 => (1410.0, 2048.0, 1024.0),
            81..89 => (1700.0, 1024.0, 256.0),
            90..120 => (1830.0, 4096.0, 2048.0),
            89 | 120.. => (2500.0, 1024.0, 256.0),
        };
        let hertz = card.clock_mhz.unwrap_or(typical_mhz) * 1e6;
        // Data sheets count a multiply-add as two operations.
        let products = |given: Option<f64>, per_cycle: f64| {
            TENSOR_SHARE
                * given.map_or(per_cycle * hertz, |tera| tera * 0.5e12 / f64::from(card.multiprocessors))
        };
        Self {
            multiprocessors: card.multiprocessors.into(),
            instructions: ISSUE_SHARE * SCHEDULERS * hertz,
            int8_products: products(card.int8_tops, int8),
            f16_products: products(card.f16_tflops, f16),
        }
    }

    /// The time of the busiest multiprocessor. With 30 blocks on 28 of them, that is the time of two blocks.
    pub fn seconds(&self, efforts: &Efforts) -> f64 {
        let share = efforts.blocks.div_ceil(self.multiprocessors) as f64 / efforts.blocks.max(1) as f64;
        (share * self.seconds_on_one(efforts.total)).max(self.seconds_on_one(efforts.longest))
    }

    fn seconds_on_one(&self, Effort { issued, products }: Effort) -> f64 {
        // Factors of twice the width go at half the rate.
        let Products { int4, int8, fp8, f16, tf32, half_sums } = products;
        let tensor = (int4 / 2 + int8 + 2 * half_sums) as f64 / self.int8_products
            + (fp8 / 2 + f16 + 2 * tf32) as f64 / self.f16_products;
        tensor.max(issued as f64 / self.instructions)
    }
}
