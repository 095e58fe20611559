//! Cases for attention over a cache that holds several sequences, with windows, rings, sinks and a soft cap.

use super::{Table, fitted};
use crate::check::source::{Home, Source, Strides, floats, matrix, positions, source};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{AttentionOptions, DType, SplitAxis, UnaryOp};

/// The rows of every cache here.
const ROWS: usize = 330;

/// The ranges of a pass, from runs of `(first, the first query's count, queries)`. Counts rise by one within a run.
macro_rules! pass {
    ($name:literal: $($run:expr),*) => {{
        const RUNS: &[(i32, i32, usize)] = &[$($run),*];
        let queries = RUNS.iter().map(|run| run.2).sum::<usize>();
        let values = Values::Pattern($name, |_, column, query| range_of(RUNS, query)[column] as f32);
        source(DType::I32, [2, queries]).home(Home::Input).values(values)
    }};
}

fn range_of(runs: &[(i32, i32, usize)], query: usize) -> [i32; 2] {
    let all = runs.iter().flat_map(|&(first, count, len)| (0..len).map(move |n| [first, count + n as i32]));
    all.cycle().nth(query).unwrap_or_default()
}

/// Passes whose sequences each have 100 rows or more, and no more keys than rows.
fn passes() -> [Source; 6] {
    [
        pass!("one": (37, 150, 1)),
        pass!("four": (200, 3, 1), (0, 100, 1), (0, 0, 1), (100, 70, 1)),
        pass!("two-pairs": (130, 63, 2), (3, 127, 2)),
        pass!("mixed": (200, 90, 1), (0, 40, 19), (100, 1, 3), (200, 5, 1), (0, -6, 6)),
        pass!("prompts": (1, 1, 37), (150, 110, 9)),
        pass!("outside": (-1, 5, 1), (300, 28, 6), (330, 1, 1), (1 << 30, 1 << 30, 1), (310, 1 << 30, 1), (5, -(1 << 30), 1)),
    ]
}

#[derive(Clone)]
struct Case {
    cache: [DType; 2],
    len: usize,
    /// Query heads and KV heads.
    heads: [usize; 2],
    /// The ranges, or else positions.
    reach: Source,
    /// Those that are numbers.
    options: AttentionOptions,
    has_mask: bool,
    has_sinks: bool,
    /// The block of a Hadamard transform of the result.
    hadamard: Option<usize>,
    is_gated: bool,
}

impl Case {
    fn new(cache: DType, reach: &Source) -> Self {
        Self {
            cache: [cache; 2],
            len: 32,
            heads: [4, 2],
            reach: reach.clone(),
            options: AttentionOptions::default(),
            has_mask: false,
            has_sinks: false,
            hadamard: None,
            is_gated: false,
        }
    }

    fn windowed(mut self, window: usize, ring: Option<usize>) -> Self {
        (self.options.window, self.options.ring) = (Some(window), ring);
        self
    }

    fn capped(mut self) -> Self {
        self.options.soft_cap = Some(1.5);
        self
    }

    fn add_to(self, table: &mut Table) {
        let Self { len, heads: [heads, kv_heads], options, has_mask, has_sinks, hadamard, is_gated, .. } =
            self;
        let is_ranged = matches!(self.reach.values, Values::Pattern(..));
        let queries = self.reach.shape[usize::from(is_ranged)];
        let [k, v] = self
            .cache
            .map(|dtype| source(dtype, [fitted(dtype, len), ROWS, kv_heads]).strides(Strides::Permuted));
        let mut sources = vec![floats([len, queries, heads]).strides(Strides::Permuted), k, v, self.reach];
        sources.extend(has_mask.then(|| source(DType::F16, [ROWS, queries]).values(Values::MASK)));
        sources.extend(has_sinks.then(|| floats([heads]).values(Values::Uneven(4.0)).home(Home::Weight)));
        sources.extend(is_gated.then(|| floats([len, heads, queries])));
        table.add(sources, Tolerance::F16.times(4), move |graph, nodes| {
            let (mut options, mut rest) = (options, nodes[4..].iter().copied());
            *(if is_ranged { &mut options.ranges } else { &mut options.positions }) = Some(nodes[3]);
            [options.mask, options.sinks] =
                [has_mask, has_sinks].map(|has| if has { rest.next() } else { None });
            let mut mixed = graph.attention(nodes[0], nodes[1], nodes[2], options)?;
            if let Some(block) = hadamard {
                let joined = graph.reshape(mixed, [len * heads, queries])?;
                mixed = graph.hadamard(joined, block)?;
            }
            let Some(gate) = rest.next() else { return Ok(mixed) };
            let gate = graph.unary(UnaryOp::Sigmoid, gate)?;
            let gate = graph.reshape(gate, graph.shape(mixed)?)?;
            graph.mul(gate, mixed)
        });
        options.window.iter().for_each(|window| _ = table.note(format_args!("window {window}")));
        options.ring.iter().for_each(|ring| _ = table.note(format_args!("ring {ring}")));
        options.soft_cap.iter().for_each(|cap| _ = table.note(format_args!("cap {cap}")));
        hadamard.iter().for_each(|block| _ = table.note(format_args!("hadamard {block}")));
    }
}

pub(super) fn ranged_attention(table: &mut Table) {
    let mut add = |case: Case| case.add_to(table);
    let passes = passes();
    // On CUDA, `f32` takes the plain kernel.
    for dtype in [DType::F16, DType::F32] {
        for pass in &passes {
            let base = Case::new(dtype, pass);
            add(base.clone());
            add(base.clone().windowed(20, None));
            add(base.clone().windowed(70, Some(77)));
            add(Case {
                has_mask: true,
                has_sinks: true,
                is_gated: true,
                ..base.windowed(23, Some(23)).capped()
            });
        }
        for reach in [positions(200, 1), positions(60, 21)] {
            let base = Case::new(dtype, &reach);
            add(base.clone().windowed(1, Some(1)));
            add(base.clone().windowed(65, None));
            add(base.clone().windowed(usize::MAX, Some(usize::MAX)));
            add(base.clone().capped());
            add(Case { has_sinks: true, ..base });
        }
        // Counts far beyond the rows, and far apart within a sequence.
        let laps = pass!("laps": (7, 100_000, 3), (7, 1 << 24, 1), (7, 9, 5), (170, 4_000, 2));
        add(Case::new(dtype, &laps).windowed(140, Some(151)));
    }
    let caches = [DType::F16, DType::Q8_0, DType::Q4_0];
    for pass in [&passes[1], &passes[3]] {
        for cache in caches.into_iter().flat_map(|k| caches.map(|v| [k, v])) {
            add(Case { cache, len: 64, heads: [3, 1], ..Case::new(cache[0], pass).windowed(50, Some(59)) });
        }
        for (len, heads) in [(128, [1, 1]), (256, [6, 1]), (512, [2, 1]), (32, [20, 1])] {
            add(Case { len, heads, has_sinks: true, ..Case::new(DType::Q4_0, pass) });
        }
    }
    in_tensor_mode(table);
}

/// Each device has some of the heads, with their part of the cache and their sinks.
fn in_tensor_mode(table: &mut Table) {
    const LEN: usize = 32;
    const KV_HEADS: usize = 4;
    const HEADS: usize = 2 * KV_HEADS;
    let passes = passes();
    for types in [&[DType::F16; 2][..], &[DType::Q4_0; 3]] {
        for (ranges, ring) in [(&passes[1], None), (&passes[3], Some(37))] {
            let (queries, floating) = (ranges.shape[1], vec![DType::F32; types.len()]);
            let cache = floats([LEN * KV_HEADS, ROWS]).parallel(SplitAxis::Columns, types, LEN).written();
            let sources = [
                floats([LEN, queries]).home(Home::Input),
                matrix(DType::F32, [LEN, LEN * HEADS]).parallel(SplitAxis::Rows, &floating, 2 * LEN),
                cache.clone(),
                cache,
                ranges.clone(),
                floats([HEADS]).values(Values::Uneven(4.0)).home(Home::Weight),
                matrix(DType::F32, [LEN * HEADS, LEN]).parallel(SplitAxis::Columns, &floating, 2 * LEN),
            ];
            table.add(sources, Tolerance::F16.times(4), move |graph, nodes| {
                let q = graph.mul_mat(nodes[1], nodes[0])?;
                let [q, k, v] = [(q, HEADS, queries), (nodes[2], KV_HEADS, ROWS), (nodes[3], KV_HEADS, ROWS)]
                    .map(|(x, heads, rows)| {
                        let heads = graph.reshape(x, [LEN, heads, rows])?;
                        graph.permute(heads, [0, 2, 1, 3])
                    });
                let mut options = AttentionOptions::ranged(nodes[4]);
                (options.window, options.ring) = (Some(30), ring);
                (options.sinks, options.soft_cap) = (Some(nodes[5]), Some(3.0));
                let mixed = graph.attention(q?, k?, v?, options)?;
                let rotated = graph.hadamard(mixed, LEN)?;
                let joined = graph.reshape(rotated, [LEN * HEADS, queries])?;
                graph.mul_mat(nodes[6], joined)
            });
        }
    }
}

/// The result of attention over rotated values is rotated back, and then perhaps gated.
pub(super) fn rotated_attention(table: &mut Table) {
    // One split of the keys, and several. A block of 256 is too long for a warp, and one of 64 spans two heads of 32.
    for reach in [positions(20, 9), positions(140, 1)] {
        for (len, block) in
            [(32, 32), (64, 64), (96, 32), (128, 8), (128, 128), (256, 64), (256, 256), (32, 64)]
        {
            for (cache, is_gated) in [(DType::Q4_0, false), (DType::Q8_0, true), (DType::F32, true)] {
                Case { len, heads: [2, 1], hadamard: Some(block), is_gated, ..Case::new(cache, &reach) }
                    .add_to(table);
            }
        }
        table.with_every_option();
    }
}
