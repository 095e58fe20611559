//! Attention, written as its definition.

use super::ops::{dot, mask_row, probabilities};
use super::view::View;
use crate::Result;
use crate::graph::{AttentionForm, AttentionSources};

pub(super) fn attention(form: AttentionForm, sources: &[View], out: &View) -> Result<()> {
    let AttentionSources { q, k, v, mask, positions, ranges, sinks, rows } = form.name(sources);
    let sinks = sinks.map(|sinks| sinks.row([0; 3])).transpose()?;
    let keys = rows.map_or(k.shape[1], |rows| rows.shape[0]);
    for at @ [query, head, batch] in q.rows() {
        let (first, count) = match (positions, ranges) {
            (Some(positions), _) => (0, positions.integers([0; 3])?[query] + 1),
            (_, Some(ranges)) => ranges.integers([query, 0, 0]).map(|pair| (pair[0], pair[1]))?,
            _ => (0, keys as i64),
        };
        let kv_head = head / (q.shape[2] / k.shape[2]);
        let (q_row, mask) = (q.row(at)?, mask_row(mask, at, keys)?);
        let mut seen = rows_in_reach(form, first, count, keys);
        seen.retain(|&row| mask[row] != f64::NEG_INFINITY);
        let listed = rows.map(|rows| rows.integers([batch, 0, 0])).transpose()?;
        let cached = |cache: &View, row: usize| {
            let Some(listed) = &listed else { return cache.row([row, kv_head, batch]) };
            let row = usize::try_from(listed[row]).ok().filter(|&row| row < cache.shape[1]);
            row.map_or(Ok(vec![0.0; cache.shape[0]]), |row| cache.row([row, kv_head, 0]))
        };

        let score = |&row: &usize| {
            let score = dot(&q_row, &cached(k, row)?) * f64::from(form.scale);
            Ok(form.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()) + mask[row])
        };
        let mut scores = seen.iter().map(score).collect::<Result<Vec<_>>>()?;
        scores.extend(sinks.as_ref().map(|sinks| sinks[head]));
        let mut mix = vec![0.0; v.shape[0]];
        for (&row, weight) in seen.iter().zip(probabilities(&scores)) {
            mix.iter_mut().zip(cached(v, row)?).for_each(|(sum, value)| *sum += weight * value);
        }
        out.set_row([head, query, batch], mix)?;
    }
    Ok(())
}

/// The rows of the keys in a query's window, oldest first.
fn rows_in_reach(form: AttentionForm, first: i64, count: i64, rows: usize) -> Vec<usize> {
    let (Ok(first), Ok(count)) = (usize::try_from(first), usize::try_from(count)) else { return Vec::new() };
    let ring = form.ring.unwrap_or(usize::MAX);
    // A key belongs to the sequence if its row, and those of all the keys before it, are in the cache.
    let exists = |key: &usize| first + (*key).min(ring - 1) < rows;
    let oldest = form.window.map_or(0, |window| count.saturating_sub(window));
    (oldest..count).take_while(exists).map(|key| first + key % ring).collect()
}
