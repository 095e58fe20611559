//! Cases for rope and attention.

use super::layers::{gain, weighted_rms_norm};
use super::{SOME_SLICE_TYPES, Table, fitted, real_types};
use crate::check::source::{Home, Source, Strides, floats, positions, source};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;
use crate::{AttentionOptions, DType, Rope, RopeMode, RopeSections, SplitAxis, UnaryOp};

pub(super) fn rope(table: &mut Table) {
    for (mode, name) in [(RopeMode::Normal, "normal"), (RopeMode::Neox, "neox")] {
        let mut add = |x: Source, first: usize, rope: Rope| {
            let mut sources = vec![x.clone(), positions(first, x.shape[2])];
            if rope.sections.is_some() {
                let unequal = Values::Pattern("unequal", |_, token, row| (1 + token + 17 * row) as f32);
                sources[1] = source(DType::I32, [x.shape[2], 4]).values(unequal);
            }
            if rope.freq_scale != 1.0 {
                sources.push(floats([rope.dims / 2]).values(Values::POSITIVE).home(Home::Weight));
            }
            table.add(sources, Tolerance::F32, move |graph, nodes| {
                graph.rope(nodes[0], nodes[1], nodes.get(2).copied(), rope)
            });
            table.note(format_args!("{name} over {}", rope.dims));
            rope.sections.iter().for_each(|sections| _ = table.note(format_args!("{sections:?}")));
        };
        let over = |dims| Rope::new(mode, dims, 10000.0);
        for (len, dims) in [(2, 2), (6, 6), (64, 64), (80, 20), (67, 64), (128, 128), (256, 64), (600, 600)] {
            add(floats([len, 3, 1]), 7, over(dims));
            add(floats([len, 2, 5, 2]), 0, over(dims));
        }
        add(floats([64, 40, 2]), 3, over(64));
        for counts in [[11, 11, 10, 0], [4, 1, 2, 3]] {
            for sections in [RopeSections::Consecutive(counts), RopeSections::Interleaved(counts)] {
                for (tokens, dims) in [(3, 64), (1, 256)] {
                    let mut rope = over(dims);
                    rope.sections = Some(sections);
                    add(floats([256, 2, tokens]), 5, rope);
                }
            }
        }
        // An angle that was held in `f32` would be wrong in its third decimal here.
        add(floats([128, 2, 3]), 131_070, Rope::new(mode, 128, 500_000.0));
        let mut scaled = over(48);
        (scaled.freq_scale, scaled.magnitude) = (0.25, 1.2);
        add(floats([64, 3, 4]), 900, scaled);
        Strides::UNUSUAL
            .into_iter()
            .for_each(|strides| add(floats([32, 3, 4, 2]).strides(strides), 5, over(32)));
        real_types().for_each(|dtype| add(source(dtype, [fitted(dtype, 32), 2, 3]), 5, over(32)));
        for axis in [SplitAxis::Rows, SplitAxis::Columns] {
            SOME_SLICE_TYPES
                .iter()
                .for_each(|types| add(floats([768, 3, 2]).split(axis, types), 5, over(600)));
        }
    }
}

/// Each head's norm before its rope, alone and on the way into a cache.
pub(super) fn normed_rope(table: &mut Table) {
    fn add(table: &mut Table, x: Source, rope: Rope, cache: Option<DType>) -> &mut Table {
        let [len, heads, tokens, _] = x.shape.dims();
        let mut sources = vec![x, gain(len), positions(3, tokens)];
        sources.extend(cache.map(|dtype| source(dtype, [len * heads, tokens + 5]).written()));
        // The least difference in a value can tip its rounding in the cache.
        let tolerance = Tolerance::F32.or(Tolerance::of_product(cache.as_slice()));
        table.add(sources, tolerance, move |graph, nodes| {
            let normed = weighted_rms_norm(graph, nodes[0], nodes[1])?;
            let rotated = graph.rope(normed, nodes[2], None, rope)?;
            let Some(&cache) = nodes.get(3) else { return Ok(rotated) };
            let rows = graph.reshape(rotated, [len * heads, tokens])?;
            let cache = graph.set_rows(cache, rows, nodes[2])?;
            graph.cast(cache, DType::F32)
        })
    }
    for (mode, name) in [(RopeMode::Normal, "normal"), (RopeMode::Neox, "neox")] {
        let over = |dims| Rope::new(mode, dims, 10000.0);
        // CUDA gives a head up to 256 threads, and fuses the norm of up to 512 values.
        for (len, dims) in [(6, 6), (67, 64), (128, 128), (256, 64), (300, 300), (512, 64), (514, 514)] {
            add(table, floats([len, 3, 2]), over(dims), None).note(name);
        }
        for strides in Strides::UNUSUAL {
            add(table, floats([32, 3, 4, 2]).strides(strides), over(32), None).note(name);
        }
        for (cache, len) in [(DType::F16, 72), (DType::Q8_0, 256), (DType::F32, 128)] {
            add(table, floats([len, 2, 3]), over(64), Some(cache)).note(name).with_every_option();
        }
    }
    // Enough heads that a block takes several, on any card.
    add(table, floats([8, 35, 150]), Rope::new(RopeMode::Neox, 8, 10000.0), None);
}

/// The sizes and options of one attention.
#[derive(Clone)]
struct Attention {
    cache: [DType; 2],
    /// The lengths of a key and of a value.
    lens: [usize; 2],
    queries: usize,
    keys: usize,
    /// Query heads, KV heads and the batch.
    heads: [usize; 3],
    /// Whether the queries are the last keys in use, and poison follows them.
    is_causal: bool,
    mask: Option<(DType, Values)>,
    strides: Strides,
    query_size: f32,
    /// Whether the result is multiplied by the sigmoid of one more source.
    is_gated: bool,
}

impl Attention {
    /// As a model's: causal, with grouped heads, over a cache whose rows hold every head.
    fn new(cache: DType, queries: usize, keys: usize) -> Self {
        Self {
            cache: [cache; 2],
            lens: [fitted(cache, 32); 2],
            queries,
            keys,
            heads: [2, 1, 1],
            is_causal: true,
            mask: None,
            strides: Strides::Permuted,
            query_size: 1.0,
            is_gated: false,
        }
    }

    fn add_to(self, table: &mut Table) {
        let Self { queries, keys, heads: [heads, kv_heads, batch], is_causal, is_gated, .. } = self;
        let q = floats([self.lens[0], queries, heads, batch]).values(Values::Uneven(self.query_size));
        let [k, v] = [0, 1].map(|side| {
            let rows = keys + if is_causal { 9 } else { 0 };
            let cache =
                source(self.cache[side], [self.lens[side], rows, kv_heads, batch]).strides(self.strides);
            if is_causal { cache.used_rows(keys) } else { cache }
        });
        let mask = self.mask.map(|(dtype, values)| {
            source(dtype, [k.shape[1], queries, if kv_heads > 1 { heads } else { 1 }]).values(values)
        });
        let is_masked = mask.is_some();
        let mut sources = vec![q.strides(self.strides), k, v];
        sources.extend(mask.into_iter().chain(is_causal.then(|| positions(keys - queries, queries))));
        let gate = sources.len();
        sources.extend(is_gated.then(|| floats([self.lens[1], heads, queries, batch]).strides(self.strides)));
        // Queries, keys, probabilities and values may each be rounded, and the scores' errors grow with them.
        let tolerance = Tolerance::F16.times(4 * self.query_size as u32);
        table.add(sources, tolerance, move |graph, nodes| {
            let mut options = if is_masked { AttentionOptions::masked(nodes[3]) } else { Default::default() };
            options.scale = is_masked.then_some(0.2);
            options.positions = is_causal.then(|| nodes[gate - 1]);
            let mixed = graph.attention(nodes[0], nodes[1], nodes[2], options)?;
            let Some(&gate) = nodes.get(gate) else { return Ok(mixed) };
            let gate = graph.unary(UnaryOp::Sigmoid, gate)?;
            graph.mul(gate, mixed)
        });
    }
}

/// Keys that lie anywhere in a cache. A few of the rows that they name are outside it.
pub(super) fn listed_attention(table: &mut Table) {
    let mut add = |dtype, len, [queries, keys, batch]: [usize; 3], strides| {
        let cache = source(dtype, [len, keys + 9, 2]).strides(Strides::Permuted);
        let mask = source(DType::F16, [keys, queries, 1, batch]).values(Values::MASK);
        let rows = source(DType::I32, [keys, batch]).values(Values::Indices(-2, keys as i32 + 11));
        let sources = [floats([len, queries, 4, batch]), cache.clone(), cache, mask, rows.strides(strides)];
        table.add(sources, Tolerance::F16.times(4), |graph, nodes| {
            let mut options = AttentionOptions::masked(nodes[3]);
            options.rows = Some(nodes[4]);
            graph.attention(nodes[0], nodes[1], nodes[2], options)
        });
    };
    for (dtype, len) in [(DType::F16, 64), (DType::Q4_0, 256), (DType::Q8_0, 96), (DType::F32, 20)] {
        for sizes in [[1, 200, 1], [4, 65, 3], [19, 70, 2]] {
            add(dtype, len, sizes, Strides::Dense);
        }
    }
    Strides::UNUSUAL.into_iter().for_each(|strides| add(DType::F16, 32, [2, 21, 2], strides));
}

pub(super) fn attention(table: &mut Table) {
    let mut add = |attention: Attention| attention.add_to(table);
    for dtype in real_types() {
        add(Attention::new(dtype, 1, 21));
        add(Attention { heads: [4, 2, 1], ..Attention::new(dtype, 5, 7) });
    }
    for dtype in [DType::F16, DType::Q8_0, DType::F32] {
        let new = |queries, keys| Attention::new(dtype, queries, keys);
        // CUDA takes 16 keys to a warp and 64 to a tile. The CPU takes 48 to a block and 192 to a thread.
        for keys in [1, 15, 16, 17, 47, 48, 49, 63, 64, 65, 191, 192, 193, 700] {
            add(new(1, keys));
        }
        // With two heads, these are around 8, 16, 32, 64 and 128 rows.
        for queries in
            [2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65].into_iter().filter(|&n| dtype != DType::F32 || n < 10)
        {
            add(new(queries, queries + if queries % 2 == 1 { 40 } else { 0 }));
        }
        for (queries, keys) in [(1, 70), (9, 19)] {
            let base = new(queries, keys);
            for lens in
                [[20, 20], [64, 64], [72, 72], [128, 128], [136, 136], [256, 256], [192, 128], [300, 290]]
            {
                add(Attention { lens: lens.map(|len| fitted(dtype, len)), ..base.clone() });
            }
            for heads in [[3, 3, 1], [9, 3, 1], [4, 2, 2]] {
                add(Attention { heads, ..base.clone() });
            }
            for strides in [Strides::Dense, Strides::Padded, Strides::Misaligned] {
                add(Attention { strides, heads: [2, 2, 1], ..base.clone() });
            }
            add(Attention { is_causal: false, ..base.clone() });
            add(Attention { query_size: 30.0, ..base.clone() });
            add(Attention { cache: [dtype, DType::F16], ..base.clone() });
            let masked = Attention { is_causal: false, ..base.clone() };
            add(Attention { mask: Some((DType::F16, Values::MASK)), ..masked.clone() });
            add(Attention { mask: Some((DType::F32, Values::MASK)), heads: [4, 2, 2], ..base.clone() });
            add(Attention { mask: Some((DType::F32, Values::MASKED_OUT)), ..masked });
        }
    }
    add(Attention { strides: Strides::Transposed, ..Attention::new(DType::F16, 3, 20) });
    // More tiles of keys than CUDA makes splits.
    add(Attention::new(DType::F16, 1, 4200));
    tiles(table);
    hidden_keys(table);
    for axis in [SplitAxis::Rows, SplitAxis::Columns] {
        for types in [&[DType::F16, DType::Q8_0][..], &[DType::Q4_0, DType::F32, DType::BF16]] {
            let cache = floats([96, 11, 2]).split(axis, types);
            table.add([floats([96, 3, 4]), cache.clone(), cache], Tolerance::F16.times(4), |graph, nodes| {
                graph.attention(nodes[0], nodes[1], nodes[2], AttentionOptions::default())
            });
        }
    }
}

/// CUDA divides heads of each length in its own way, for up to 16 rows, up to 32, and more.
fn tiles(table: &mut Table) {
    use DType::{F16, Q4_0, Q8_0};
    for (len, caches) in [
        (64, [[Q4_0, Q4_0], [Q8_0, F16], [Q8_0, Q4_0]]),
        (128, [[Q4_0, F16], [F16, F16], [Q8_0, Q8_0]]),
        (256, [[F16, Q8_0], [Q4_0, Q4_0], [Q8_0, F16]]),
        (512, [[Q8_0, Q8_0], [F16, Q4_0], [F16, F16]]),
    ] {
        for (cache, queries) in caches.into_iter().zip([2, 4, 7]) {
            let base = Attention::new(cache[0], queries, 97);
            Attention { cache, lens: [len; 2], heads: [5, 1, 1], ..base }.add_to(table);
        }
    }
    // A block takes tile after tile if there are more tiles than splits, or so many KV heads that the keys aren't
    // split. Sharp scores keep moving its maxima.
    for (cache, mask) in [([F16, Q8_0], None), ([Q4_0, F16], Some((F16, Values::MASK)))] {
        let sharp =
            |queries, keys| Attention { cache, mask, query_size: 3.0, ..Attention::new(F16, queries, keys) };
        sharp(1, 4200).add_to(table);
        Attention { heads: [19, 19, 1], ..sharp(33, 70) }.add_to(table);
    }
}

pub(super) fn gated_attention(table: &mut Table) {
    for dtype in [DType::F16, DType::Q8_0, DType::F32] {
        // One split of the keys and several, and one block of rows and several.
        for (queries, keys) in [(1, 21), (1, 150), (4, 130), (9, 70)] {
            let base = Attention { is_gated: true, heads: [6, 1, 1], ..Attention::new(dtype, queries, keys) };
            base.clone().add_to(table);
            table.with_every_option();
            for lens in [[256, 256], [72, 136], [64, 290]] {
                Attention { lens: lens.map(|len| fitted(dtype, len)), ..base.clone() }.add_to(table);
            }
            let mask = Some((DType::F16, Values::MASK));
            Attention { mask, heads: [4, 2, 2], strides: Strides::Padded, ..base.clone() }.add_to(table);
            Attention { mask, is_causal: false, ..base }.add_to(table);
        }
    }
}

/// A cache whose unused tail is hidden by a mask alone, as llama.cpp's is.
fn hidden_keys(table: &mut Table) {
    const TAIL: Values = Values::Pattern("tail", |_, key, _| if key < 21 { 0.0 } else { f32::NEG_INFINITY });
    for dtype in [DType::F16, DType::Q8_0, DType::F32] {
        for queries in [1, 12, 17] {
            let cache = source(dtype, [64, 256]).used_rows(21);
            let mask = source(DType::F16, [256, queries]).values(TAIL);
            table.add(
                [floats([64, queries, 2]), cache.clone(), cache, mask],
                Tolerance::F16.times(4),
                |graph, nodes| {
                    graph.attention(nodes[0], nodes[1], nodes[2], AttentionOptions::masked(nodes[3]))
                },
            );
        }
    }
}
