//! The grids of the matrix-vector kernels, and which of their warps take which rows.
//!
//! A result's bits depend on the size of its team, so that is the same for any number of vectors up to eight.

use super::{BATCH_COLUMNS, GROUP, Matmul, has_integer_blocks, matrices};
use crate::backend::cuda::launch::{Launch, WARP, params};
use crate::sched::{Operand, Product};

/// The blocks of a matrix-vector kernel.
#[derive(Clone, Copy)]
pub(super) struct Residency {
    pub threads: u32,
    pub per_multiprocessor: usize,
    pub vectors: usize,
    /// The warps that a block has a use for, even when there are rows for fewer.
    pub wanted_warps: usize,
}

pub(super) const BATCHED: Residency = Residency {
    threads: params::BATCH_THREADS,
    per_multiprocessor: 2,
    vectors: BATCH_COLUMNS,
    wanted_warps: 0,
};

/// Jobs whose pairs of rows are dealt to the same warps. A row of floats takes several times the loads of a
/// quantised one, so a warp that had both would finish long after the rest. Each kind therefore has a crew.
#[derive(Clone, Copy, Default)]
struct Crew {
    pairs: usize,
    bytes: f64,
    /// In one turn a warp takes a pair for each of its teams.
    turns: usize,
}

const FLOATS: usize = 0;
const BLOCKS: usize = 1;

impl Crew {
    /// The warps to use of `room`. Each gets the same number of turns, so that none is left to finish alone.
    fn warps(&self, room: usize) -> usize {
        if self.turns == 0 { 0 } else { self.turns.div_ceil(self.turns.div_ceil(room)) }
    }
}

fn crew_of(part: &Product) -> usize {
    if matrices(part).all(|w| has_integer_blocks(w.dtype)) { BLOCKS } else { FLOATS }
}

/// A gate row makes a pair with its up row, unless they differ in type.
fn pairs(part: &Product) -> usize {
    match part.up {
        Some(up) if up.dtype == part.w.dtype => part.w.shape[1],
        _ => part.w.shape[1].div_ceil(2),
    }
}

/// The values that a lane takes from a row at a time.
pub(super) fn unit_len(w: &Operand) -> usize {
    match w.dtype {
        dtype if dtype.is_fp8() => 16,
        dtype if dtype.is_float() => 16 / dtype.block_bytes(),
        dtype => dtype.block_len().min(2 * GROUP),
    }
}

impl Matmul<'_, '_> {
    /// Gives each job its warps, and launches no more blocks than fit the card at once.
    pub(super) fn matvec(
        &mut self,
        kernel: (&'static str, &str),
        residency: Residency,
    ) -> Option<&mut Launch> {
        let (crews, turns_before) = self.form_teams();
        let chunks = self.columns.div_ceil(residency.vectors);
        let resident = self.plan.card.multiprocessors * residency.per_multiprocessor;
        let (most_blocks, most_warps) =
            ((resident / (chunks * self.batch)).max(1), residency.threads as usize / WARP);

        // The crews share the card by their bytes, but either may have a quarter if it has the turns for that.
        let ([floats, blocks], room) = (crews, most_blocks * most_warps);
        let by_bytes = (room as f64 * floats.bytes / (floats.bytes + blocks.bytes)) as usize;
        let float_warps = floats.warps(by_bytes.clamp(room / 4, room - blocks.turns.min(room / 4)));
        let warps = float_warps + blocks.warps(room - float_warps);

        let mut block_warps = warps.div_ceil(most_blocks).max(4);
        let grid = warps.div_ceil(block_warps);
        if warps == floats.turns + blocks.turns {
            block_warps = block_warps.max(residency.wanted_warps).min(most_warps);
        }
        let border = if blocks.turns == 0 { grid * block_warps } else { float_warps };
        let ranges = [0..border, border..grid * block_warps];
        for ((job, part), turns_before) in self.params.jobs.iter_mut().zip(&self.parts).zip(turns_before) {
            let range = &ranges[crew_of(part)];
            (job.first_warp, job.warps) = (range.start as u32, range.len() as u32);
            job.first = (turns_before % range.len()) as u32;
        }
        self.plan.launch(kernel, [grid, chunks, self.batch], [block_warps * WARP, 1], &self.params)
    }

    /// Sizes each job's teams. Returns the crews, and for each job the turns that its crew takes before it.
    fn form_teams(&mut self) -> ([Crew; 2], Vec<usize>) {
        let mut crews = [Crew::default(); 2];
        for part in &self.parts {
            let crew = &mut crews[crew_of(part)];
            crew.pairs += pairs(part) * self.columns.div_ceil(BATCH_COLUMNS) * self.batch;
            crew.bytes += matrices(part).map(|w| w.extent as f64).sum::<f64>();
        }
        let mut turns_before = Vec::new();
        for (job, part) in self.params.jobs.iter_mut().zip(&self.parts) {
            let crew = &mut crews[crew_of(part)];
            let lanes = team_size(self.len / unit_len(&part.w), crew.pairs, self.plan.card.multiprocessors);
            job.lanes_log2 = lanes.ilog2();
            turns_before.push(crew.turns);
            crew.turns += pairs(part).div_ceil(WARP / lanes);
        }
        (crews, turns_before)
    }
}

/// The lanes that share a pair of rows: a whole warp, unless the rows are short, or there are rows enough to fill
/// the card and fewer lanes would divide them more evenly.
pub(super) fn team_size(units: usize, pairs: usize, multiprocessors: usize) -> usize {
    let mut lanes = WARP;
    while lanes > 8 {
        let half = lanes / 2;
        let is_evener = units.next_multiple_of(half) < units.next_multiple_of(lanes);
        if units > 3 * half && !(is_evener && pairs * half >= 512 * multiprocessors) {
            break;
        }
        lanes = half;
    }
    lanes
}
