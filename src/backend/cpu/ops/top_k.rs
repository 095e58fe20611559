//! The greatest elements of each row, with their indices.

use std::cmp::Ordering;

use crate::backend::cpu::crew::{Crew, Need, take};
use crate::backend::cpu::view::View;

/// A value and its index.
pub(super) type Pair = [f32; 2];

/// Candidates pile up to twice the count, and are then thinned out.
pub(super) fn need(count: usize) -> Need {
    Need::new(&[], &[4 * count])
}

pub(super) fn run(count: usize, first: usize, of_pairs: bool, x: &View, out: &View, crew: &mut Crew) {
    crew.rows(out, x.shape[0], |at, out: &mut [Pair], mut scratch| {
        let (row, pile) = (x.row(at), take(&mut scratch, 2 * count));
        match of_pairs {
            true => select(row.as_chunks().0.iter().copied(), pile, out),
            false => select(row.iter().zip(first..).map(|(&value, index)| [value, index as f32]), pile, out),
        }
    });
}

fn best_first([a, a_index]: &Pair, [b, b_index]: &Pair) -> Ordering {
    b.partial_cmp(a).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan())).then(a_index.total_cmp(b_index))
}

/// Fills `out` with the best pairs in order. `pile` is twice as long.
pub(super) fn select(pairs: impl Iterator<Item = Pair>, pile: &mut [Pair], out: &mut [Pair]) {
    let (mut len, mut floor) = (0, f32::NEG_INFINITY);
    for pair in pairs {
        if pair[0] < floor {
            continue;
        }
        pile[len] = pair;
        len += 1;
        if len == pile.len() {
            len = out.len();
            floor = pile.select_nth_unstable_by(len - 1, best_first).1[0];
        }
    }
    pile[..len].sort_unstable_by(best_first);
    out.copy_from_slice(&pile[..out.len()]);
}
