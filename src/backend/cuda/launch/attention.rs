//! Attention: on tensor cores where the cache allows, and split along the context to fill the card.

use super::params::{self, AttentionParams};
use super::{COUNTERS, Card, Plan, WARP, is_aligned, row_strides};
use crate::DType;
use crate::graph::AttentionSources;
use crate::sched::{Attention, Operand};

const TILE_KEYS: usize = params::ATTENTION_KEYS as usize;
const DECODE_ROWS: usize = params::ATTENTION_DECODE_ROWS as usize;
const THREADS: usize = params::ATTENTION_THREADS as usize;
const MAX_SPLITS: usize = params::ATTENTION_MAX_SPLITS as usize;
/// Up to this many queries divide the keys just as one does, so that each gets the bits that it would alone.
const FEW_QUERIES: usize = 4;
/// A longer pass may split its keys until each multiprocessor takes so many blocks, one after another.
const MOST_WAVES: usize = 4;
const LONGEST_HEAD: usize = 512;
const LONGEST_HADAMARD: usize = 128;

/// A window or a ring of this many keys is as good as none, since counts are `i32`.
const ENDLESS: usize = 1 << 31;

const SLOW: &str = "attention runs without tensor cores, which need an aligned f16, q8_0 or q4_0 cache with heads of at most 512";

fn suits_tensor_cores(cache: &Operand) -> bool {
    let readable = match cache.dtype {
        DType::F16 => is_aligned(cache, 16) && cache.shape[0].is_multiple_of(8),
        DType::Q8_0 | DType::Q4_0 => !cache.packed,
        _ => false,
    };
    readable && cache.shape[0] <= LONGEST_HEAD
}

/// The tensor-core kernels for one length of head on one card.
#[derive(Clone, Copy)]
struct Kernels {
    card: Card,
    /// The length that heads are padded to.
    len: usize,
    /// The query heads of each KV head.
    group: usize,
}

impl Kernels {
    fn is_turing(self) -> bool {
        self.card.capability < 80
    }

    /// The most rows that a block can take in a pass of so many queries.
    fn most_rows(self, queries: usize) -> usize {
        if queries.saturating_mul(self.group) <= DECODE_ROWS || self.is_turing() && self.len == LONGEST_HEAD {
            return DECODE_ROWS;
        }
        let rows =
            if queries <= FEW_QUERIES { params::ATTENTION_FEW_ROWS } else { params::ATTENTION_PREFILL_ROWS };
        let full_len = match self.is_turing() {
            true => params::ATTENTION_LEN_OF_16_ROWS_ON_75,
            false => params::ATTENTION_LEN_OF_16_ROWS,
        };
        rows as usize / if self.len <= full_len as usize { 1 } else { 2 }
    }

    /// The rows that each block takes. They are whole queries if that takes no more blocks, so that a decoding
    /// sequence's keys are read by one.
    fn block_rows(self, queries: usize) -> usize {
        let (rows, most) = (queries * self.group, self.most_rows(queries));
        let whole = most / self.group * self.group;
        if whole > 0 && rows.div_ceil(whole) == rows.div_ceil(most) { whole } else { most }
    }

    /// The blocks for one split of one KV head.
    fn blocks(self, queries: usize) -> usize {
        (queries * self.group).div_ceil(self.block_rows(queries))
    }

    fn family(self, queries: usize) -> &'static str {
        if self.most_rows(queries) == DECODE_ROWS { "attention" } else { "attention_prefill" }
    }

    /// The blocks that the card runs at once.
    fn at_once(self, queries: usize) -> usize {
        let is_small = self.most_rows(queries) == DECODE_ROWS && self.len <= 128 && !self.is_turing();
        self.card.multiprocessors * if is_small { 2 } else { 1 }
    }

    fn shared_bytes(self) -> u32 {
        let limit = match self.is_turing() {
            true => params::ATTENTION_SHARED_LIMIT_ON_75,
            false => params::ATTENTION_SHARED_LIMIT,
        };
        limit.min(self.len as u32 * params::ATTENTION_SHARED_PER_VALUE)
    }
}

/// The number of splits, from `least` up, with which `blocks` for each end soonest if `at_once` run at a time.
/// On 36 multiprocessors, 48 blocks take two waves, and 144 blocks of a third of the work take four.
fn evenest_splits(least: usize, blocks: usize, at_once: usize) -> usize {
    let time = |&splits: &usize| {
        let waves = (blocks * splits).div_ceil(at_once);
        // Each wave is taken to cost a fiftieth more, for its start and its end.
        waves * (50 + waves) * 1024 / splits
    };
    (least..=MOST_WAVES * at_once / blocks).min_by_key(time).unwrap_or(least)
}

/// How many splits a kernel's keys are cut into, if there are enough keys and counters.
struct Splits {
    /// For this pass, and for a single query.
    wanted: usize,
    of_one_query: usize,
    /// A bound on the rows of all splits together, in any pass of more than a few queries.
    most_rows: usize,
    counters: usize,
}

impl Plan<'_> {
    pub(super) fn attention(&mut self, attention: &Attention) -> Option<()> {
        let Attention { form, sources, gate, hadamard, out } = attention;
        let AttentionSources { q, k, v, mask, positions, ranges, sinks, rows } = sources;
        let hadamard = hadamard.unwrap_or(1);
        // A warp transforms the values that it holds.
        (hadamard <= LONGEST_HADAMARD).then_some(())?;
        let [window, ring] = [form.window, form.ring].map(|keys| keys.unwrap_or(ENDLESS).min(ENDLESS) as u32);
        let ([_, queries, heads, batch], [_, keys, kv_heads, _]) = (q.shape, k.shape);
        let mut params = AttentionParams {
            q: self.rows(q),
            out: self.rows(out),
            gate: gate.map(|gate| self.rows(&gate)).unwrap_or_default(),
            k: self.tensor(k),
            v: self.tensor(v),
            mask: mask.map(|mask| self.tensor(&mask)).unwrap_or_default(),
            positions: self.optional(positions.as_ref()),
            ranges: self.optional(ranges.as_ref()),
            range_stride: ranges.map_or(0, |ranges| row_strides(&ranges)[0]),
            sinks: self.optional(sinks.as_ref()),
            rows: self.optional_rows(*rows),
            keys: rows.map_or(keys, |rows| rows.shape[0]) as u32,
            scale: form.scale / form.soft_cap.unwrap_or(1.0),
            soft_cap: form.soft_cap.unwrap_or(0.0),
            window,
            ring,
            hadamard: hadamard as u32,
            queries: queries as u32,
            heads: heads as u32,
            ..Default::default()
        };
        let deciding = if queries <= FEW_QUERIES { 1 } else { queries };
        if suits_tensor_cores(k) && suits_tensor_cores(v) {
            let len = k.shape[0].max(v.shape[0]).next_power_of_two().max(64);
            let (kernels, caches) =
                (Kernels { card: self.card, len, group: heads / kv_heads }, kv_heads * batch);
            // Keys are split if one query has at most half so many blocks. Each of those then needs at most two
            // counters for each of a few queries.
            let at_once = |queries| kernels.at_once(queries).min(COUNTERS / FEW_QUERIES);
            let filling = |queries| (at_once(queries) / (kernels.blocks(queries) * caches)).max(1);
            let blocks = kernels.blocks(queries);
            let splits = Splits {
                wanted: match deciding {
                    1 => filling(1),
                    _ => evenest_splits(filling(queries), blocks * caches, at_once(queries)),
                },
                of_one_query: filling(1),
                most_rows: MOST_WAVES * at_once(usize::MAX) * kernels.most_rows(usize::MAX),
                // Any query may start another sequence's run.
                counters: (blocks + queries) * caches,
            };
            params.parts = 1;
            params.block_rows = kernels.block_rows(queries) as u32;
            params.filling_splits = filling(deciding) as u32;
            let grid = [blocks, self.split(&mut params, attention, splits)?, caches];
            let family = kernels.family(queries);
            let launch = self.launch((family, &format!("{family}_{len}")), grid, [THREADS, 1], &params)?;
            launch.shared_bytes = kernels.shared_bytes();
        } else {
            let parts = v.shape[0].div_ceil(params::ATTENTION_PLAIN_VALUES as usize);
            params.parts = parts as u32;
            // As above, with one counter.
            let at_once = (16 * self.card.multiprocessors).min(COUNTERS / FEW_QUERIES * 2);
            let filling = |queries: usize| (at_once / (queries * heads * batch * parts)).max(1);
            let splits = Splits {
                wanted: filling(deciding),
                of_one_query: filling(1),
                most_rows: at_once / parts,
                counters: out.rows() * parts,
            };
            let grid = [out.rows(), self.split(&mut params, attention, splits)?, parts];
            let launch = self.launch(("attention_plain", "attention_plain"), grid, [WARP, 1], &params)?;
            launch.warning = (keys * k.shape[0] * kv_heads >= 1 << 20).then_some(SLOW);
        }
        Some(())
    }

    /// Cuts the keys into splits, and reserves room for their partial results.
    fn split(
        &mut self,
        params: &mut AttentionParams,
        Attention { form, sources: AttentionSources { q, .. }, out, .. }: &Attention,
        Splits { wanted, of_one_query, most_rows, counters }: Splits,
    ) -> Option<usize> {
        let (queries, parts) = (q.shape[1], params.parts as usize);
        let possible = form.most_keys(params.keys as usize).div_ceil(TILE_KEYS).min(MAX_SPLITS);
        let splits = if counters <= COUNTERS { wanted.min(possible) } else { 1 };
        params.splits = splits as u32;
        if possible > 1 {
            // The room follows bounds on the rows of all splits, and not their number, so that a shorter batch
            // never needs more than a longer one, which plans rely on.
            let of_few = FEW_QUERIES * out.rows() / queries * of_one_query.min(possible);
            let rows = most_rows.max(of_few).min(possible * out.rows());
            let room = [out.shape[0], 2 * parts].map(|len| self.reserve(rows * len * size_of::<f32>()));
            if splits > 1 {
                [params.partial_values, params.partial_totals] = room;
                params.counters = self.counters(counters)?;
            }
        }
        Some(splits)
    }
}
