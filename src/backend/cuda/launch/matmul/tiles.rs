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
#[derive(Clone, Copy)]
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
            None => {
                let column_tiles = self.columns.div_ceil(width);
                let depth =
                    if self.batch > 1 { self.batch } else { self.split(column_tiles * row_tiles, tiling)? };
                [column_tiles, row_tiles, depth]
            }
        };
        self.plan.launch(kernel, grid, [tiling.threads as usize, 1], &self.params)
    }

    /// Has several blocks share each of the tiles where that fills the card better, and gives how many.
    fn split(&mut self, tiles: usize, tiling: Tiling) -> Option<usize> {
        let splits = match tiling.resident {
            Some(resident) if tiles <= COUNTERS => {
                best_splits(tiles, self.len / STEP_LEN, self.plan.card.multiprocessors, resident)
            }
            _ => 1,
        };
        if splits > 1 {
            let columns = self.columns.min(tiling.columns as usize) * tiling.parts as usize;
            let tile_bytes = tiling.rows as usize * columns.next_multiple_of(8) * size_of::<f32>();
            self.params.counters = self.plan.counters(tiles)?;
            self.params.partials = self.plan.reserve_from(self.staged_end, tiles * splits * tile_bytes);
            self.params.splits = splits as u32;
        }
        Some(splits)
    }
}

/// The blocks to a tile with which the card is done soonest. On 28 multiprocessors, 40 tiles of 48 steps take two
/// turns of 48, or in halves three turns of 24.
///
/// The costs are estimates, in steps: 2 to start and end a block, 3 to pass its sums on, and 1 for each split that the
/// last block waits to read.
fn best_splits(tiles: usize, steps: usize, multiprocessors: usize, resident: usize) -> usize {
    let cost = |&splits: &usize| {
        // Blocks that run together share the arithmetic, but one alone is little faster for it.
        let turns = (tiles * splits).div_ceil(multiprocessors).max(resident);
        turns * (steps.div_ceil(splits) + if splits > 1 { 5 } else { 2 }) + splits
    };
    // The second limit bounds the workspace.
    let most = MOST_SPLITS.min(steps).min(6 * multiprocessors / tiles);
    (1..=most).min_by_key(cost).unwrap_or(1)
}

#[test]
fn tiles_are_split_until_they_fill_the_card_and_no_further() {
    assert_eq!(best_splits(40, 48, 28, 1), 2);
    assert_eq!(best_splits(8, 40, 28, 2), 7);
    assert_eq!(best_splits(28, 40, 28, 1), 1);
    assert_eq!(best_splits(544, 40, 28, 1), 1);
    assert_eq!(best_splits(1, 0, 28, 2), 1);
}
