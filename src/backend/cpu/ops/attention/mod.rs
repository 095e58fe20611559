//! Attention with an online softmax, so that no matrix of scores is ever held.

mod reach;
mod runs;
mod tiles;

use std::ops::Range;

use self::reach::Reach;
use super::rows::mask_row;
use crate::backend::cpu::crew::{Crew, Need, take};
use crate::backend::cpu::kernels::Kernels;
use crate::backend::cpu::view::{At, View};
use crate::graph::{AttentionForm, AttentionSources, UnaryOp};
use crate::sched::Operand;

/// Up to this many queries of a sequence are each computed just as one is, so they get the bits that they would alone.
const FEW_QUERIES: usize = 4;

/// Whether so many queries of one sequence, with `group` heads for each KV head, fill most of a tile.
fn is_tiled(queries: usize, group: usize, kernels: &dyn Kernels) -> bool {
    queries > FEW_QUERIES && 2 * queries * group > kernels.tile_tokens()
}

pub(super) fn need(form: AttentionForm, sources: &[Operand], kernels: &dyn Kernels) -> Need {
    let AttentionSources { q, k, v, .. } = form.name(sources);
    if form.has_rows {
        return Need::new(&[], &[k.shape[0], v.shape[0]]);
    }
    let (by_runs, by_tiles) = (runs::need(form, q, k, v), tiles::need(k, v, kernels));
    match is_tiled(q.shape[1], q.shape[2] / k.shape[2], kernels) {
        false => by_runs,
        true if !form.has_ranges => by_tiles,
        // The ranges decide, as the task runs.
        true => Need { shared: by_runs.shared, per_thread: by_runs.per_thread.max(by_tiles.per_thread) },
    }
}

pub(super) fn run(form: AttentionForm, sources: &[View], out: &View, crew: &mut Crew, shared: &mut [f32]) {
    let AttentionSources { q, k, v, mask, positions, ranges, sinks, rows } = form.name(sources);
    let attention = Attention { form, q, k, v, mask, positions, ranges, sinks, rows, out };
    if let Some(rows) = rows {
        let kernels = crew.kernels;
        return crew.each_small(q.rows(), rows.shape[0] * k.shape[0], |item, scratch| {
            let at = q.at(item);
            // SAFETY: only this item has this head of this query.
            unsafe {
                attention
                    .finish(at, &mut [], kernels, |out| attention.sum_seen_only(at, out, scratch, kernels))
            };
        });
    }
    // The queries from `waiting` up to `start` are too few of each sequence for tiles.
    let (mut waiting, mut start) = (0, 0);
    while start < q.shape[1] {
        let end = attention.end_of_sequence(start);
        if is_tiled(end - start, attention.group(), crew.kernels) {
            attention.by_runs(waiting..start, crew, shared);
            attention.by_tiles(start..end, crew);
            waiting = end;
        }
        start = end;
    }
    attention.by_runs(waiting..start, crew, shared);
}

struct Attention<'a> {
    form: AttentionForm,
    q: &'a View,
    k: &'a View,
    v: &'a View,
    mask: Option<&'a View>,
    positions: Option<&'a View>,
    ranges: Option<&'a View>,
    sinks: Option<&'a View>,
    rows: Option<&'a View>,
    out: &'a View,
}

impl Attention<'_> {
    /// The query heads that share a KV head.
    fn group(&self) -> usize {
        self.q.shape[2] / self.k.shape[2]
    }

    fn reach(&self, query: usize) -> Reach {
        let rows = self.rows.map_or(self.k.shape[1], |rows| rows.shape[0]);
        let [first, count] = match (self.positions, self.ranges) {
            (Some(positions), _) => [0, positions.integer([0; 3], query) + 1],
            (_, Some(ranges)) => [0, 1].map(|column| ranges.integer([query, 0, 0], column)),
            _ => [0, rows as i64],
        };
        Reach::new(self.form, first, count, rows)
    }

    /// The first query after `start` that is of another sequence, or the number of queries.
    fn end_of_sequence(&self, start: usize) -> usize {
        let (queries, sequence) = (self.q.shape[1], self.reach(start).sequence());
        let differs = |&query: &usize| self.reach(query).sequence() != sequence;
        self.ranges.and_then(|_| (start + 1..queries).find(differs)).unwrap_or(queries)
    }

    /// Applies the soft cap to scaled scores.
    fn cap(&self, scores: &mut [f32], kernels: &dyn Kernels) {
        let Some(cap) = self.form.soft_cap else { return };
        let mut ratios = [0.0; 256];
        for scores in scores.chunks_mut(ratios.len()) {
            let ratios = &mut ratios[..scores.len()];
            ratios.copy_from_slice(scores);
            kernels.scale(ratios, cap.recip(), 0.0);
            kernels.unary(UnaryOp::Tanh, ratios, scores);
            kernels.scale(scores, cap, 0.0);
        }
    }

    /// Whether the mask hides all these rows from all these query heads.
    fn hides(&self, mut heads: impl Iterator<Item = At>, rows: Range<usize>, buffer: &mut [f32]) -> bool {
        let Some(mask) = self.mask else { return false };
        heads.all(|at| !mask_row(mask, at, rows.clone(), buffer).iter().any(|&bias| is_seen(bias)))
    }

    /// Writes a query head's result: `fill` gives it the weighted sum of values, and returns the greatest score
    /// and the total weight, in which that score counts as 1.
    ///
    /// # Safety
    /// Nothing else may use this head's result.
    unsafe fn finish(
        &self,
        at: At,
        scratch: &mut [f32],
        kernels: &dyn Kernels,
        fill: impl FnOnce(&mut [f32]) -> [f32; 2],
    ) {
        let [query, head, batch] = at;
        // SAFETY: the same contract.
        let out = unsafe { self.out.row_mut([head, query, batch], 0..self.v.shape[0]) };
        let [mut greatest, mut total] = fill(out);
        // The fast kernels give unseen keys a weight of zero, which doesn't hide a value that is NaN.
        if self.rows.is_none() && out.iter().fold(false, |found, value| found | value.is_nan()) {
            [greatest, total] = self.sum_seen_only(at, out, scratch, kernels);
        }
        // A query that sees no key gives zeros.
        if total != 0.0 {
            let sink = self.sinks.map_or(0.0, |sinks| (sinks.row([0; 3])[head] - greatest).exp());
            kernels.scale(out, (total + sink).recip(), 0.0);
        }
    }

    /// As the `fill` of [`finish`](Self::finish), key by key. The scratch holds a key and a value.
    #[cold]
    fn sum_seen_only(
        &self,
        at: At,
        sums: &mut [f32],
        mut scratch: &mut [f32],
        kernels: &dyn Kernels,
    ) -> [f32; 2] {
        let [key_row, value_row] = [self.k, self.v].map(|cache| take::<f32>(&mut scratch, cache.shape[0]));
        let (mut greatest, mut total) = (f32::NEG_INFINITY, 0.0);
        sums.fill(0.0);
        for key in self.reach(at[0]).all_rows().flatten() {
            let bias = self.mask.map_or(0.0, |mask| mask_row(mask, at, key..key + 1, &mut [0.0])[0]);
            if !is_seen(bias) {
                continue;
            }
            let place = self.rows.map_or(key as i64, |rows| rows.integer([at[2], 0, 0], key));
            let place = usize::try_from(place).ok().filter(|&place| place < self.k.shape[1]);
            for (cache, row) in [(self.k, &mut *key_row), (self.v, &mut *value_row)] {
                let all = cache.matrix(at[1] / self.group(), at[2] % cache.shape[3]);
                match place {
                    Some(place) => kernels.widen(all.part(place..place + 1), 0..row.len(), row, 0),
                    None => row.fill(0.0),
                }
            }
            let mut score =
                [key_row.iter().zip(self.q.row(at)).map(|(k, q)| k * q).sum::<f32>() * self.form.scale];
            self.cap(&mut score, kernels);
            let score = score[0] + bias;
            let mut weights = [greatest, score];
            greatest = greatest.max(score);
            kernels.exponentiate(&mut weights, greatest);
            total = total * weights[0] + weights[1];
            kernels.scale(sums, weights[0], 0.0);
            kernels.add(value_row, weights[1], sums);
        }
        [greatest, total]
    }
}

fn is_seen(bias: f32) -> bool {
    bias != f32::NEG_INFINITY
}

/// A hidden key's score is minus infinity even if the key is NaN.
fn biased(score: f32, bias: f32) -> f32 {
    if is_seen(bias) { score + bias } else { bias }
}
