//! The pieces of a matrix product that one thread does at a time, whichever tokens meet the matrix.
//!
//! With few tokens the time goes into reading the weights, so each thread streams its own run of rows. With many,
//! the tokens are packed into tiles once, and each thread takes a panel of rows, a span of columns at a time.

use std::ops::Range;

use crate::backend::cpu::crew::{Need, piece, take};
use crate::backend::cpu::kernels::{
    Kernels, Quantized, Rows, SPAN, STREAMS, Span, TILE_ROWS, TILE_WORDS, Tile,
};
use crate::sched::Operand;

/// The bytes of weights in one item of a matrix-vector product: from one microsecond's reading to several.
const STREAM_BYTES: [usize; 2] = [24 << 10, 128 << 10];
const MAX_STREAM_ROWS: usize = 128;
pub(super) const MAX_STREAM_TOKENS: usize = 6;
/// Panels grow in steps that suit both the kernel and the 8×8 transposes.
const PANEL_STEP: usize = 4 * TILE_ROWS;
const MAX_PANEL_ROWS: usize = 4 * PANEL_STEP;
/// The tokens that meet a panel at a time. Their sums with it stay in the second-level cache.
const MAX_TOKENS: usize = 256;
/// A span of `f32`, padded so that rows don't fall on the same cache sets.
const FLOAT_STRIDE: usize = SPAN + 16;

/// A matrix, and the up matrix if that is a gate. The two have one type and shape.
pub(super) type Weights<'a> = (Rows<'a>, Option<Rows<'a>>);

/// One token's products with some rows.
pub(super) struct Products<'a> {
    /// Its place among the tokens that were multiplied together.
    pub token: usize,
    pub rows: Range<usize>,
    pub values: &'a mut [f32],
    /// Empty without an up matrix.
    pub up: &'a mut [f32],
}

impl<'a> Products<'a> {
    fn new(token: usize, rows: Range<usize>, values: &'a mut [f32], up: Option<&'a mut [f32]>) -> Self {
        let len = rows.len();
        Self { token, rows, values: &mut values[..len], up: up.map(|up| &mut up[..len]).unwrap_or_default() }
    }
}

/// Multiplies matrices of one type and shape.
#[derive(Clone, Copy)]
pub(super) struct Multiplier {
    kernels: &'static dyn Kernels,
    quantized: Option<Quantized>,
    decodes_blocks: bool,
    len: usize,
    rows: usize,
    row_bytes: usize,
    /// The runs that a matrix's rows are cut into for streaming. A gate and its up matrix have half the streams each.
    runs: usize,
}

impl Multiplier {
    pub fn new(w: &Operand, is_gate: bool, kernels: &'static dyn Kernels) -> Self {
        let quantized = kernels.quantized(w.dtype);
        Self {
            kernels,
            quantized,
            decodes_blocks: w.dtype.is_quantized() && !w.dtype.is_fp8() && quantized.is_none(),
            len: w.shape[0],
            rows: w.shape[1],
            row_bytes: w.dtype.row_bytes(w.shape[0]).unwrap_or_default(),
            runs: if is_gate { STREAMS / 2 } else { STREAMS },
        }
    }

    /// Whether taking the tokens a few at a time beats filling a tile's spare lanes with zeros.
    pub fn streams(&self, tokens: usize) -> bool {
        tokens <= if self.decodes_blocks { 1 } else { MAX_STREAM_TOKENS }
    }

    /// The spans in a row.
    pub fn spans(&self) -> usize {
        self.len.div_ceil(SPAN)
    }

    /// The words that [`round`](Self::round) fills for some tokens.
    pub fn rounded_words(&self, tokens: usize) -> usize {
        tokens * self.spans() * size_of::<Span>() / 4
    }

    /// The words that [`pack`](Self::pack) fills.
    pub fn tile_words(&self) -> usize {
        self.spans() * self.span_words()
    }

    fn span_words(&self) -> usize {
        self.kernels.tile_tokens() * if self.quantized.is_some() { TILE_WORDS } else { SPAN }
    }

    /// A thread's scratch for [`stream`](Self::stream).
    pub fn stream_scratch(&self, tokens: usize) -> usize {
        tokens * STREAMS * MAX_STREAM_ROWS
    }

    /// A thread's scratch for [`pack`](Self::pack) and [`panel`](Self::panel).
    pub fn panel_scratch(&self, tokens: usize) -> usize {
        let lanes = self.kernels.tile_tokens();
        let sums = MAX_PANEL_ROWS * tokens.min(MAX_TOKENS).next_multiple_of(lanes);
        let staged = MAX_PANEL_ROWS * lanes;
        Need::new(&[], &[MAX_PANEL_ROWS * FLOAT_STRIDE, sums, sums, staged, staged]).per_thread
    }

    /// Cuts many tokens into like batches for [`panel`](Self::panel). Only the last has spare lanes.
    pub fn batches(&self, tokens: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = tokens.div_ceil(tokens.div_ceil(MAX_TOKENS)).next_multiple_of(self.kernels.tile_tokens());
        (0..tokens.div_ceil(size)).map(move |batch| piece(batch, size, tokens))
    }

    /// How streaming is shared out when a job has this many matrices. Large items cost less to claim, and small ones
    /// end more evenly.
    pub fn stream_items(&self, matrices: usize, threads: usize) -> Items {
        let rows = self.rows.div_ceil(self.runs);
        let [least, most] =
            STREAM_BYTES.map(|bytes| bytes.div_ceil(STREAMS * self.row_bytes).min(MAX_STREAM_ROWS));
        let size = match rows.div_ceil((matrices * rows / (24 * threads)).clamp(least, most)) {
            1 => rows,
            items => rows.div_ceil(items.next_multiple_of(threads.div_ceil(matrices))),
        };
        Items { size, rows }
    }

    /// The panels with which the busiest thread finishes soonest. Each costs a pass over the tiles.
    pub fn panel_items(&self, matrices: usize, threads: usize) -> Items {
        // With matrices enough, the short panels at their ends even out.
        if matrices >= 2 * threads {
            return Items { size: MAX_PANEL_ROWS, rows: self.rows };
        }
        let finish =
            |&size: &usize| (matrices * self.rows.div_ceil(size)).div_ceil(threads) * (size + TILE_ROWS / 2);
        let size = (PANEL_STEP..=MAX_PANEL_ROWS).step_by(PANEL_STEP).min_by_key(finish);
        Items { size: size.unwrap_or(PANEL_STEP), rows: self.rows }
    }

    /// Rounds a token for [`stream`](Self::stream), if the kernels want that.
    pub fn round(&self, values: &[f32], rounded: &mut [Span]) {
        if let Some(quantized) = self.quantized {
            values
                .chunks(SPAN)
                .zip(rounded)
                .for_each(|(values, span)| quantized.round_for_matvec(values, span));
        }
    }

    /// Multiplies one of the [`stream_items`](Self::stream_items) by a few tokens, whose values and rounded values `x`
    /// gives. An item is the same piece of each run, so that a thread's streams carry on from one item to the next.
    pub fn stream<'x>(
        &self,
        (w, up): Weights,
        rows: Range<usize>,
        tokens: usize,
        x: impl Fn(usize) -> (&'x [f32], &'x [Span]),
        mut scratch: &mut [f32],
        finish: impl Fn(Products),
    ) {
        let (runs, run_rows) = (self.runs, self.rows.div_ceil(self.runs));
        // A run that would pass the last row starts earlier, and its repeated rows are dropped.
        let first = |run: usize| (run * run_rows).min(self.rows - run_rows) + rows.start;
        let streams = std::array::from_fn(|stream| {
            let (matrix, run) = match up {
                Some(up) if stream >= runs => (up, stream - runs),
                _ => (w, stream),
            };
            matrix.part(first(run)..first(run) + rows.len())
        });
        let (mut values, mut rounded) = ([&[][..]; MAX_STREAM_TOKENS], [&[][..]; MAX_STREAM_TOKENS]);
        (0..tokens).for_each(|token| (values[token], rounded[token]) = x(token));
        let products = take(&mut scratch, tokens * STREAMS * rows.len());
        match self.quantized {
            Some(quantized) => quantized.matvec(&streams, &rounded[..tokens], products),
            None => self.kernels.matvecs(&streams, &values[..tokens], products),
        }
        for (token, products) in products.chunks_exact_mut(STREAMS * rows.len()).enumerate() {
            let (values, ups) = products.split_at_mut(runs * rows.len());
            for run in 0..runs {
                let own = first(run).max(run * run_rows)..first(run) + rows.len();
                if !own.is_empty() {
                    let start = (run + 1) * rows.len() - own.len();
                    finish(Products::new(token, own, &mut values[start..], up.map(|_| &mut ups[start..])));
                }
            }
        }
    }

    /// Makes a tile of some tokens. Its spare lanes are zero.
    pub fn pack<'x>(
        &self,
        tokens: Range<usize>,
        x: impl Fn(usize) -> &'x [f32],
        packed: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (lanes, used) = (self.kernels.tile_tokens(), tokens.len());
        for (span, tile) in packed.chunks_exact_mut(self.span_words()).enumerate() {
            let columns = piece(span, SPAN, self.len);
            let (values, len) = (tokens.clone().map(|token| &x(token)[columns.clone()]), columns.len());
            if let Some(quantized) = self.quantized {
                let spans = take::<Span>(&mut &mut *scratch, lanes);
                values.zip(&mut *spans).for_each(|(values, span)| quantized.round(values, span));
                bytemuck::fill_zeroes(&mut spans[used..]);
                quantized.pack(spans, len, tile);
            } else {
                let staged = &mut scratch[..lanes * FLOAT_STRIDE];
                for (values, row) in values.zip(staged.chunks_exact_mut(FLOAT_STRIDE)) {
                    row[..len].copy_from_slice(values);
                }
                staged[used * FLOAT_STRIDE..].fill(0.0);
                self.kernels.transpose(staged, FLOAT_STRIDE, [lanes, len.next_multiple_of(8)], tile, lanes);
            }
        }
    }

    /// Multiplies one of the [`panel_items`](Self::panel_items) by the tiles of a batch of tokens.
    pub fn panel(
        &self,
        (w, up): Weights,
        rows: Range<usize>,
        tokens: usize,
        packed: &[f32],
        mut scratch: &mut [f32],
        finish: impl Fn(Products),
    ) {
        let (lanes, size) = (self.kernels.tile_tokens(), rows.len().next_multiple_of(PANEL_STEP));
        let tiles = tokens.div_ceil(lanes);
        let panel = take(&mut scratch, size * FLOAT_STRIDE);
        let sums = [(); 2].map(|()| take::<f32>(&mut scratch, tiles * size * lanes));
        let [values, ups] = [(); 2].map(|()| take::<f32>(&mut scratch, lanes * size));
        // A thread's next item is usually the next panel. With few tiles it would otherwise wait for those weights.
        let (w, up) = (w.part(rows.clone()), up.map(|up| up.part(rows.clone())));
        let next = w.run_after(rows.len());
        self.multiply(w, up.map_or(next, |up| up.run_after(0)), tokens, packed, panel, sums[0]);
        if let Some(up) = up {
            self.multiply(up, next, tokens, packed, panel, sums[1]);
        }
        for tile in 0..tiles {
            let start = tile * size * lanes;
            self.kernels.transpose(&sums[0][start..], lanes, [size, lanes], values, size);
            if up.is_some() {
                self.kernels.transpose(&sums[1][start..], lanes, [size, lanes], ups, size);
            }
            for (lane, token) in piece(tile, lanes, tokens).enumerate() {
                let (values, ups) = (&mut values[lane * size..], &mut ups[lane * size..]);
                finish(Products::new(token, rows.clone(), values, up.map(|_| ups)));
            }
        }
    }

    /// The products of some rows with every tile, by tile, then row, then token. `ahead` is prefetched bit by bit.
    fn multiply(
        &self,
        rows: Rows,
        ahead: &[u8],
        tokens: usize,
        packed: &[f32],
        panel: &mut [f32],
        sums: &mut [f32],
    ) {
        let (lanes, spans) = (self.kernels.tile_tokens(), self.spans());
        let sums_per_tile = panel.len() / FLOAT_STRIDE * lanes;
        let mut ahead = ahead.chunks(ahead.len().div_ceil(spans * tokens.div_ceil(lanes)).max(1));
        sums.fill(0.0);
        for span in 0..spans {
            let columns = piece(span, SPAN, self.len);
            let len = columns.len();
            let tiles = packed
                .chunks_exact(self.span_words())
                .skip(span)
                .step_by(spans)
                .zip(sums.chunks_exact_mut(sums_per_tile));
            if let Some(quantized) = self.quantized {
                let panel = take::<Span>(&mut &mut *panel, rows.count().next_multiple_of(TILE_ROWS));
                quantized.unpack(rows, columns, panel);
                bytemuck::fill_zeroes(&mut panel[rows.count()..]);
                for (index, (words, sums)) in tiles.enumerate() {
                    let tile = Tile { words, len, tokens: piece(index, lanes, tokens).len() };
                    quantized.multiply(panel, tile, ahead.next().unwrap_or_default(), sums);
                }
            } else {
                self.kernels.widen(rows, columns, panel, FLOAT_STRIDE);
                for (tile, sums) in tiles {
                    let sums = &mut sums[..rows.count() * lanes];
                    self.kernels.multiply(panel, [FLOAT_STRIDE, 1], &tile[..len * lanes], sums);
                }
            }
        }
    }
}

/// Some rows, cut into the items of a job.
#[derive(Clone, Copy)]
pub(super) struct Items {
    size: usize,
    rows: usize,
}

impl Items {
    pub fn count(self) -> usize {
        self.rows.div_ceil(self.size)
    }

    pub fn rows(self, item: usize) -> Range<usize> {
        piece(item, self.size, self.rows)
    }
}
