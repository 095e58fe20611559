//! The launches of the tile kernels: which one takes a block format, and how its tiles fill the card.

use super::{Matmul, Staging};
use crate::DType;
use crate::backend::cuda::launch::{COUNTERS, Launch, params};
use crate::sched::Operand;

/// Up to this many vectors, reading the weights takes longer than even the exact kernel's arithmetic.
const MOST_EXACT_COLUMNS: usize = 16;
/// What each of a wide tile's two teams takes.
const TEAM_COLUMNS: usize = params::WIDE_TILE_COLUMNS as usize / 2;
const STEP_LEN: usize = params::STEP_LEN as usize;
const MOST_SPLITS: usize = 16;

/// The shape of a kernel's tiles.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tiling {
    rows: u32,
    columns: u32,
    /// The columns of products that each vector takes.
    parts: u32,
    threads: u32,
    /// The blocks that a multiprocessor runs at once, if blocks can split a tile.
    resident: Option<usize>,
}

impl Tiling {
    const INT8: Self = Self::splitting(params::INT8_TILE_COLUMNS, params::INT8_TILE_THREADS, 2);
    const WIDE: Self = Self::splitting(params::WIDE_TILE_COLUMNS, params::WIDE_TILE_THREADS, 1);
    pub const PLAIN: Self = Self {
        rows: params::PLAIN_TILE,
        columns: params::PLAIN_TILE,
        parts: 1,
        threads: params::PLAIN_TILE_THREADS,
        resident: None,
    };

    const fn splitting(columns: u32, threads: u32, resident: usize) -> Self {
        Self { rows: params::TILE_ROWS, columns, parts: 1, threads, resident: Some(resident) }
    }

    pub fn of_floats(dtype: DType) -> Self {
        let (parts, resident) =
            (if dtype == DType::BF16 { 2 } else { 1 }, if dtype.is_fp8() { 1 } else { 2 });
        Self {
            parts,
            ..Self::splitting(params::FLOAT_TILE_COLUMNS / parts, params::FLOAT_TILE_THREADS, resident)
        }
    }
}

impl Matmul<'_, '_> {
    pub(super) fn of_integer_blocks(&mut self, w: &Operand) -> Option<()> {
        let dtype = w.dtype;
        // Most pairs go to experts that have more than their share of them.
        let columns = self.mixture.map_or(self.columns, |mixture| 2 * mixture.pairs / mixture.experts.all);
        if self.plan.is_exact || !w.packed || dtype == DType::Q8_0 || columns <= MOST_EXACT_COLUMNS {
            self.stage(Staging::Int8)?;
            let name = if w.packed { dtype.name() } else { "unpacked" };
            let warning =
                "a quantised matrix that isn't a weight keeps ggml's layout, which is slower to multiply";
            let warning = self.if_large(w, warning).filter(|_| !w.packed);
            self.tiles(("matmul_int8", &format!("matmul_{name}")), Tiling::INT8)?.warning = warning;
            return Some(());
        }
        // As `SPAN` in kernels/matmul_fast.cuh has it.
        let span = if dtype == DType::Q6_K { 32 } else { 64 };
        let has_room = params::WIDE_TILE_BYTES as usize <= self.plan.card.shared_bytes();
        if has_room && columns > TEAM_COLUMNS && self.batch == 1 && self.mixture.is_none() {
            self.stage(Staging::Int8Steps { span, vectors: columns.next_multiple_of(TEAM_COLUMNS) })?;
            let launch = self.tiles(("matmul_fast", &format!("matmul_fast_{dtype}")), Tiling::WIDE)?;
            launch.shared_bytes = params::WIDE_TILE_BYTES;
            return Some(());
        }
        self.stage(Staging::Int8Steps { span, vectors: self.products.x.rows() })?;
        self.tiles(("matmul_fast_narrow", &format!("matmul_fast_narrow_{dtype}")), Tiling::INT8).map(drop)
    }

    pub(super) fn tiles(&mut self, kernel: (&'static str, &str), tiling: Tiling) -> Option<&mut Launch> {
        let rows = if self.products.glu.is_some() { tiling.rows / 2 } else { tiling.rows };
        let mut row_tiles = 0;
        for job in &mut self.params.jobs[..self.parts.len()] {
            job.first = row_tiles;
            row_tiles += job.rows.div_ceil(rows);
        }
        let (width, row_tiles) = (tiling.columns as usize, row_tiles as usize);
        self.params.splits = 1;
        // Columns vary fastest, so the blocks that share a tile of weights run together and read it once.
        let grid = match self.mixture {
            Some(mixture) => [self.group(mixture, width)?, row_tiles, 1],
            None if self.batch > 1 => [self.columns.div_ceil(width), row_tiles, self.batch],
            None => [self.columns.div_ceil(width), row_tiles, self.split(row_tiles, tiling)?],
        };
        self.plan.launch(kernel, grid, [tiling.threads as usize, 1], &self.params)
    }

    /// Has several blocks share each tile where that fills the card better, and gives how many.
    fn split(&mut self, row_tiles: usize, tiling: Tiling) -> Option<usize> {
        let (steps, multiprocessors) = (self.len / STEP_LEN, self.plan.card.multiprocessors);
        let matrix = Matrix { row_tiles, steps, multiprocessors };
        if let room @ 1.. = matrix.room(tiling, self.columns) {
            self.params.partials = self.plan.reserve_from(self.staged_end, room);
        }
        let splits = matrix.splits(tiling, self.columns);
        if splits > 1 {
            self.params.counters = self.plan.counters(matrix.tiles(tiling, self.columns))?;
            self.params.splits = splits as u32;
        }
        Some(splits)
    }
}

/// The weights of a launch, on a card.
#[derive(Clone, Copy)]
struct Matrix {
    row_tiles: usize,
    steps: usize,
    multiprocessors: usize,
}

impl Matrix {
    fn tiles(self, tiling: Tiling, columns: usize) -> usize {
        self.row_tiles * columns.div_ceil(tiling.columns as usize)
    }

    /// Few blocks for each multiprocessor bound the workspace.
    fn most_splits(self, tiling: Tiling, columns: usize) -> usize {
        let most_blocks = (6 * self.multiprocessors).min(COUNTERS);
        MOST_SPLITS.min(self.steps).min(most_blocks / self.tiles(tiling, columns))
    }

    /// The blocks to a tile with which the card is done soonest. On 28 multiprocessors, 40 tiles of 48 steps take two
    /// turns of 48, or in halves three turns of 24.
    ///
    /// The costs are estimates, in steps: 2 to start and end a block, 3 to pass its sums on, and 1 for each split that
    /// the last block waits to read.
    fn splits(self, tiling: Tiling, columns: usize) -> usize {
        let Some(resident) = tiling.resident else { return 1 };
        let cost = |&splits: &usize| {
            // Blocks that run together share the arithmetic, but one alone is little faster for it.
            let turns = (self.tiles(tiling, columns) * splits).div_ceil(self.multiprocessors).max(resident);
            turns * (self.steps.div_ceil(splits) + if splits > 1 { 5 } else { 2 }) + splits
        };
        (1..=self.most_splits(tiling, columns)).min_by_key(cost).unwrap_or(1)
    }

    /// The bytes in which the splits pass their sums on.
    fn partial_bytes(self, tiling: Tiling, columns: usize) -> usize {
        let splits @ 2.. = self.splits(tiling, columns) else { return 0 };
        let width = (columns.min(tiling.columns as usize) * tiling.parts as usize).next_multiple_of(8);
        self.tiles(tiling, columns) * splits * tiling.rows as usize * width * size_of::<f32>()
    }

    /// The most of those for up to so many columns. Plans rely on a shorter batch never needing more than a longer one.
    fn room(self, tiling: Tiling, columns: usize) -> usize {
        let width = tiling.columns as usize;
        let batches = (1..=columns.div_ceil(width)).map(|tiles| columns.min(tiles * width));
        let batches = batches.take_while(|&batch| self.most_splits(tiling, batch) > 1);
        let narrow = if tiling == Tiling::WIDE { self.room(Tiling::INT8, TEAM_COLUMNS) } else { 0 };
        batches.map(|batch| self.partial_bytes(tiling, batch)).fold(narrow, usize::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_are_split_until_they_fill_the_card_and_no_further() {
        let splits =
            |row_tiles, steps, tiling| Matrix { row_tiles, steps, multiprocessors: 28 }.splits(tiling, 64);
        assert_eq!(splits(40, 48, Tiling::WIDE), 2);
        assert_eq!(splits(8, 40, Tiling::INT8), 7);
        assert_eq!(splits(28, 40, Tiling::WIDE), 1);
        assert_eq!(splits(544, 40, Tiling::WIDE), 1);
        assert_eq!(splits(1, 0, Tiling::INT8), 1);
    }

    #[test]
    fn a_longer_batch_has_the_room_of_every_shorter_one() {
        for (row_tiles, steps) in [(1, 2), (5, 12), (8, 40), (40, 68), (100, 40)] {
            let (matrix, mut most) = (Matrix { row_tiles, steps, multiprocessors: 36 }, 0);
            for columns in 5..1100 {
                let tiling = if columns > TEAM_COLUMNS { Tiling::WIDE } else { Tiling::INT8 };
                most = matrix.partial_bytes(tiling, columns).max(most);
                assert_eq!(matrix.room(tiling, columns), most, "{columns} times {row_tiles} by {steps}");
            }
        }
    }
}
