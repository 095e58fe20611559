//! The arithmetic that a kernel has done, which the clock charges it for.

use std::ops::AddAssign;

use serde::Serialize;

/// Multiply-adds on tensor cores, by the type of their factors.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Products {
    pub int4: u64,
    pub int8: u64,
    /// These three have f32 sums. `f16` includes bf16.
    pub fp8: u64,
    pub f16: u64,
    pub tf32: u64,
    /// Any with f16 sums.
    pub half_sums: u64,
}

impl AddAssign for Products {
    fn add_assign(&mut self, other: Self) {
        self.int4 += other.int4;
        self.int8 += other.int8;
        self.fp8 += other.fp8;
        self.f16 += other.f16;
        self.tf32 += other.tf32;
        self.half_sums += other.half_sums;
    }
}

#[derive(Clone, Copy, Default)]
pub struct Effort {
    /// Warp instructions, less those that a card would not run.
    pub issued: u64,
    pub products: Products,
}

/// The efforts of the blocks of a launch that have ended.
#[derive(Default)]
pub struct Efforts {
    pub blocks: u64,
    pub total: Effort,
    /// That of the block which issued the most.
    pub longest: Effort,
}

impl Efforts {
    pub fn add_block(&mut self, effort: Effort) {
        self.blocks += 1;
        self.total.issued += effort.issued;
        self.total.products += effort.products;
        if effort.issued > self.longest.issued {
            self.longest = effort;
        }
    }
}
