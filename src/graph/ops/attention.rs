//! Attention: its options, the names of its sources, and its rules.

use super::definition::*;
use crate::{DType, Graph, NodeId, Result, Shape};

/// The optional parts of [`Graph::attention`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Multiplies the scores. The default is one over the square root of the head's length.
    pub scale: Option<f32>,
    /// Added to the scaled scores: `f32` or `f16`, `[keys, queries, heads, batch]`, with a column for each row of
    /// the cache. The last two axes repeat if they are shorter.
    pub mask: Option<NodeId>,
    /// One `i32` per query: the last key that it sees. Later keys are not read, so a cache's unused
    /// tail costs nothing and one schedule serves every position. Position `p` is the range `(0, p + 1)`.
    pub positions: Option<NodeId>,
    /// In place of positions, for a cache that holds several sequences: `i32` `[2, queries]`, a pair
    /// `(first, count)` for each query. It sees keys `0..count` of its sequence, and key `j` lies in row `first + j`.
    /// So `(100, 3)` sees rows 100 to 102.
    ///
    /// A count of zero or less sees nothing, which suits padding. A sequence ends before the first key whose row is
    /// outside the cache. Queries of one sequence are fastest side by side.
    pub ranges: Option<NodeId>,
    /// Key `j` lies in row `first + j % ring`, so a count may exceed the rows. It needs a window of at most this.
    pub ring: Option<usize>,
    /// A query sees only the last so many of its keys, and earlier ones cost nothing. It needs positions or ranges.
    pub window: Option<usize>,
    /// `[heads]`: for each head, one more score, which counts in the softmax's total and has no value. It is not
    /// scaled or capped.
    pub sinks: Option<NodeId>,
    /// With a cap `c`, each scaled score `s` becomes `c * tanh(s / c)` before the mask is added.
    pub soft_cap: Option<f32>,
    /// For keys that lie anywhere in one cache, which the whole batch shares: `i32` `[keys, batch]`, the row of each.
    /// It needs a mask, which then has a column for each of these keys, and it excludes positions and ranges.
    ///
    /// A row outside the cache holds zeros, so the mask should hide its key. The CPU takes such keys one at a time.
    pub rows: Option<NodeId>,
}

impl AttentionOptions {
    /// The defaults, with these [`positions`](Self::positions).
    pub fn causal(positions: NodeId) -> Self {
        Self { positions: Some(positions), ..Self::default() }
    }

    /// The defaults, with these [`ranges`](Self::ranges).
    pub fn ranged(ranges: NodeId) -> Self {
        Self { ranges: Some(ranges), ..Self::default() }
    }

    /// The defaults, with this [`mask`](Self::mask).
    pub fn masked(mask: NodeId) -> Self {
        Self { mask: Some(mask), ..Self::default() }
    }
}

/// The numbers of [`AttentionOptions`], and which of its tensors are present.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionForm {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub window: Option<usize>,
    pub ring: Option<usize>,
    pub has_mask: bool,
    pub has_positions: bool,
    pub has_ranges: bool,
    pub has_sinks: bool,
    pub has_rows: bool,
}

/// Something for each of attention's sources, such as its node, its shape or its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionSources<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub mask: Option<T>,
    pub positions: Option<T>,
    pub ranges: Option<T>,
    pub sinks: Option<T>,
    pub rows: Option<T>,
}

impl AttentionForm {
    /// Names the first items of a list that is in the order of the node's sources.
    pub fn name<T>(self, sources: impl IntoIterator<Item = T>) -> AttentionSources<T> {
        let mut sources = sources.into_iter();
        let mut next = || sources.next().expect("the builder adds every source that the form has");
        let [q, k, v] = [next(), next(), next()];
        let [mask, positions, ranges, sinks, rows] =
            [self.has_mask, self.has_positions, self.has_ranges, self.has_sinks, self.has_rows]
                .map(|has| has.then(&mut next));
        AttentionSources { q, k, v, mask, positions, ranges, sinks, rows }
    }

    /// Where each source is among the node's.
    pub fn indices(self) -> AttentionSources<usize> {
        self.name(0..)
    }

    /// The most keys that a query sees in a cache of so many rows.
    pub fn most_keys(self, rows: usize) -> usize {
        self.window.map_or(rows, |window| window.min(rows))
    }
}

impl<T> AttentionSources<T> {
    /// The inverse of [`AttentionForm::name`].
    pub fn in_order(self) -> impl Iterator<Item = T> {
        let Self { q, k, v, mask, positions, ranges, sinks, rows } = self;
        [q, k, v].into_iter().chain([mask, positions, ranges, sinks, rows].into_iter().flatten())
    }
}

impl Graph {
    /// Grouped-query attention, with no score matrix in memory.
    ///
    /// `q` `[d, queries, heads, batch]`, `k` `[d, keys, kv heads, batch]` and `v` `[e, keys, kv heads,
    /// batch]` give `[e, heads, queries, batch]`. A query that sees no key gives zeros.
    pub fn attention(
        &mut self,
        q: NodeId,
        k: NodeId,
        v: NodeId,
        options: AttentionOptions,
    ) -> Result<NodeId> {
        let AttentionOptions { scale, mask, positions, ranges, ring, window, sinks, soft_cap, rows } =
            options;
        let form = AttentionForm {
            scale: scale.unwrap_or(1.0 / (self.shape(q)?[0] as f32).sqrt()),
            soft_cap,
            window,
            ring,
            has_mask: mask.is_some(),
            has_positions: positions.is_some(),
            has_ranges: ranges.is_some(),
            has_sinks: sinks.is_some(),
            has_rows: rows.is_some(),
        };
        let sources: Vec<_> =
            AttentionSources { q, k, v, mask, positions, ranges, sinks, rows }.in_order().collect();
        self.add_op(Op::Attention(form), &sources, None)
    }
}

impl Definition for AttentionForm {
    fn properties(&self) -> Properties {
        Properties { name: "attention", class: Class::General, cost: Cost::KeysSeen }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let sources = self.name(operands.iter().copied());
        let (q, k, v) = (real(sources.q)?, real(sources.k)?, real(sources.v)?);
        need(q[0] == k[0] && q[0] > 0, "queries and keys must have one length, above 0")?;
        need(v == k.with(0, v[0]) && k[1] > 0, "it needs one or more keys, each with a value")?;
        need(repeats(k[2], q[2]), "the KV heads must divide the query heads")?;
        let keys = sources.rows.map_or(k[1], |rows| rows.1[0]);
        if let Some(rows) = sources.rows {
            need(rows == (DType::I32, [keys, q[3]].into()) && keys > 0, "rows must be i32 [keys, batch]")?;
            need(k[3] == 1, "rows go with one cache")?;
            need(self.has_mask && !self.has_positions && !self.has_ranges, "rows go with a mask alone")?;
        } else {
            need(k[3] == q[3], "queries and keys must have one batch size")?;
        }
        sources.mask.map_or(Ok(()), |source| mask(source, q.with(0, keys)))?;
        sources.positions.map_or(Ok(()), |source| positions(source, q[1]))?;
        if let Some(ranges) = sources.ranges {
            need(!self.has_positions, "it takes positions or ranges, not both")?;
            need(ranges == (DType::I32, [2, q[1]].into()), "ranges must be i32 [2, queries]")?;
        }
        if let Some(sinks) = sources.sinks {
            need(real(sinks)? == [q[2]].into(), "it needs one sink for each query head")?;
        }
        if let Some(window) = self.window {
            need(window > 0, "a window must hold one or more keys")?;
            need(self.has_positions || self.has_ranges, "a window needs positions or ranges")?;
        }
        if let Some(ring) = self.ring {
            need(self.window.is_some_and(|window| window <= ring), "a ring needs a window that fits in it")?;
        }
        need(
            self.soft_cap.is_none_or(|cap| cap > 0.0 && cap.is_normal()),
            "a soft cap must be finite and above 0",
        )?;
        Ok((DType::F32, Shape([v[0], q[2], q[1], q[3]])))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        (cut.axis == 1).then_some(())?;
        let at = self.indices();
        let axes = AttentionSources {
            q: Some(2),
            k: Some(2),
            v: Some(2),
            mask: if let Some(mask) = at.mask { Some(cut.repeating(mask, 2)?) } else { None },
            positions: at.positions.map(|_| None),
            ranges: at.ranges.map(|_| None),
            sinks: at.sinks.map(|_| Some(0)),
            rows: at.rows.map(|_| None),
        };
        Some(axes.in_order().collect())
    }

    fn also_takes(&self, index: usize, dtype: DType) -> bool {
        let at = self.indices();
        index == at.k || index == at.v || (at.mask == Some(index) && dtype == DType::F16)
    }
}
