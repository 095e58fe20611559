//! The arithmetic of the kernels that serve several tokens, for the planner.
//!
//! The counts are of warp instructions. They are fitted to the simulator's `issued_instructions`, and
//! `tests/suite/plan/arithmetic.rs` holds them to it.

mod matmul;

use bytemuck::Pod;

use super::params::{self, AttentionParams};
use super::{Card, Launch};
use crate::sched::{Attention, Effort, Experts, HeadWrite, Operand, Task};

/// For each key that a value of a query meets. This one is an estimate.
const PLAIN_ATTENTION: f64 = 1.0;

impl Launch {
    fn params<T: Pod>(&self) -> Option<T> {
        bytemuck::try_pod_read_unaligned(bytemuck::cast_slice(&self.params).get(..size_of::<T>())?).ok()
    }

    fn grid(&self) -> [f64; 3] {
        self.grid.map(f64::from)
    }
}

fn values(operand: &Operand) -> f64 {
    operand.shape[0] as f64 * operand.rows() as f64
}

fn instructions(instructions: f64) -> Effort {
    Effort { instructions, ..Effort::default() }
}

impl Card {
    /// The bare numbers here and below are instructions for each value or row, unless they are named otherwise.
    ///
    /// `None` for a kernel that is bound by the task's bytes. `keys` is as for [`Target::efforts`](super::Target).
    pub(super) fn effort(self, launch: &Launch, task: &Task, keys: f64) -> Option<Effort> {
        match launch.family {
            "activations" => Some(matmul::staging(launch, &launch.params()?)),
            "matvec_experts" => matmul::experts_matvec(&Experts::of(task)?),
            family if family.starts_with("matvec") => matmul::matvec(launch, task),
            family if family.starts_with("matmul") => self.tiles(launch, task),
            "attention" | "attention_prefill" => self.attention(launch, &Attention::of(task)?, keys),
            "attention_plain" => {
                let queries = Some(Attention::of(task)?.sources.q).filter(|q| q.shape[1] > 1)?;
                Some(instructions(PLAIN_ATTENTION * keys * values(&queries)))
            }
            "delta_prompt" | "delta_scan" | "recurrent" => self.recurrent(launch, &task.outputs[0]),
            "rope" => {
                let writes = HeadWrite::of(task).filter(|writes| writes[0].x.shape[2] > 1)?;
                let each = if writes.iter().any(|write| write.out.dtype.is_quantized()) { 8.0 } else { 4.5 };
                Some(instructions(each * writes.iter().map(|write| values(&write.x)).sum::<f64>()))
            }
            _ if launch.kernel == "convert" && task.outputs[0].rows() > 1 => {
                Some(instructions(6.5 * values(&task.outputs[0]).min(values(&task.sources[0]))))
            }
            _ => None,
        }
    }

    /// How many blocks take as long as `blocks` do. On 28 multiprocessors, 29 take as long as 56.
    fn whole_waves(self, blocks: f64) -> f64 {
        let multiprocessors = self.multiprocessors as f64;
        (blocks / multiprocessors).ceil() * multiprocessors
    }

    fn attention(self, launch: &Launch, attention: &Attention, keys: f64) -> Option<Effort> {
        let params = launch.params::<AttentionParams>().filter(|params| params.queries > 1)?;
        let ([row_blocks, splits, caches], cache) = (launch.grid(), attention.sources.k);
        let (len, tile) =
            (cache.shape[0].next_power_of_two().max(64) as f64, f64::from(params::ATTENTION_KEYS));
        let rows = f64::from(params.block_rows.next_multiple_of(16));
        // Keys are taken in whole tiles, and the last queries see the most.
        let (mean, most) = (keys + tile / 2.0, keys + f64::from(params.queries) / 2.0);
        let splits = splits.min(params.filling_splits.into()).min((mean / tile).ceil());
        let all_rows = rows * self.whole_waves(row_blocks * splits * caches);
        let pairs = f64::max(all_rows * mean, rows * self.multiprocessors as f64 * most) / splits;
        let unpacking = if cache.dtype.is_quantized() { 1.5 } else { 1.0 };
        Some(Effort {
            f16_products: 2.0 * len * pairs,
            ..instructions(unpacking * (pairs * (0.25 + 0.0042 * len) + all_rows * (140.0 + 0.75 * len)))
        })
    }

    /// `out` has a row for each token and head.
    fn recurrent(self, launch: &Launch, out: &Operand) -> Option<Effort> {
        let (rows, blocks) = (out.rows() as f64, launch.grid().iter().product::<f64>());
        let in_waves = self.whole_waves(blocks) / blocks;
        let helper = |each: f64, bytes: f64| Effort {
            own_bytes: Some(bytes * rows),
            ..instructions(each * rows * in_waves)
        };
        Some(match launch.kernel.as_str() {
            "delta_prepare" => helper(70.0, 620.0),
            "delta_net_prepare" => helper(200.0, 1650.0),
            "delta_net_finish" => helper(80.0, 1550.0),
            "delta_scan" => Effort {
                f16_products: 416.0 * values(out) * in_waves,
                ..instructions(4.1 * values(out) * in_waves)
            },
            "causal_conv" if out.shape[1] > 1 => instructions(6.8 * values(out)),
            "delta_rule_128" | "delta_rule_256" if out.shape[2] > 1 => {
                instructions(52.0 * values(out) * in_waves)
            }
            _ => return None,
        })
    }
}
