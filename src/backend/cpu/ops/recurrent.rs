//! The ops that carry state from token to token. A thread takes a part of the state through every token,
//! so the part stays in its first-level cache however long the prompt is.

use crate::UnaryOp;
use crate::backend::cpu::crew::{Crew, Need, piece, take};
use crate::backend::cpu::kernels::DeltaToken;
use crate::backend::cpu::view::View;
use crate::sched::Operand;

const CHANNELS: usize = 512;
const STATE_ROWS: usize = 32;

/// Where a token's running state comes from.
enum Start {
    Slot(usize),
    Zeros,
    TokenBefore,
}

/// Says which slots each token loads and stores.
struct Slots<'a> {
    /// Without them, a sequence loads its own slot before its first token, and stores it after its last.
    pairs: Option<&'a View>,
    tokens: usize,
    count: usize,
}

impl Slots<'_> {
    fn of_token(&self, token: usize, sequence: usize) -> (Start, Option<usize>) {
        let [load, store] = match self.pairs {
            Some(pairs) => [0, 1].map(|column| pairs.integer([token, 0, 0], column)),
            None => [0, self.tokens - 1].map(|at| if token == at { sequence as i64 } else { -1 }),
        };
        let named = |index: i64| usize::try_from(index).ok().filter(|&slot| slot < self.count);
        let otherwise = if load == -1 && token > 0 { Start::TokenBefore } else { Start::Zeros };
        (named(load).map_or(otherwise, Start::Slot), named(store))
    }
}

pub(super) fn convolution_need(kernel: &Operand) -> Need {
    Need::new(&[], &[kernel.shape[0] * CHANNELS, (kernel.shape[0] - 1) * CHANNELS, CHANNELS])
}

pub(super) fn convolve(activation: Option<UnaryOp>, sources: &[View], out: &View, crew: &mut Crew) {
    let (kernels, [x, kernel, pairs @ .., history]) = (crew.kernels, sources) else { return };
    let ([channels, tokens, batch, _], kept) = (x.shape, history.shape[1]);
    let slots = Slots { pairs: pairs.first(), tokens, count: history.shape[2] };
    let blocks = channels.div_ceil(CHANNELS);
    crew.each_small(blocks * batch, CHANNELS * tokens * (kept + 1), |item, mut scratch| {
        let (own, sequence) = (piece(item % blocks, CHANNELS, channels), item / blocks);
        let [taps, earlier, sums] =
            [kept + 1, kept, 1].map(|rows| take::<f32>(&mut scratch, rows * CHANNELS));
        let sums = &mut sums[..own.len()];
        for (at, channel) in own.clone().enumerate() {
            kernel
                .row([channel, 0, 0])
                .iter()
                .enumerate()
                .for_each(|(tap, &value)| taps[tap * CHANNELS + at] = value);
        }
        let stored = |time: usize, slot: usize| {
            let columns = own.clone().map(|channel| channel * history.strides[0] / size_of::<f32>());
            // SAFETY: only this item has these channels of the history, and it borrows a value once at a time.
            columns.map(move |column| unsafe { &mut history.row_mut([time, slot, 0], column..column + 1)[0] })
        };
        // The token that began the current sequence. `earlier` has the inputs before it.
        let mut first = 0;
        for token in 0..tokens {
            let (start, store) = slots.of_token(token, sequence);
            if !matches!(start, Start::TokenBefore) {
                first = token;
                for (time, row) in earlier.chunks_mut(own.len()).take(kept).enumerate() {
                    match start {
                        Start::Slot(slot) => {
                            row.iter_mut().zip(stored(time, slot)).for_each(|(to, from)| *to = *from)
                        }
                        _ => row.fill(0.0),
                    }
                }
            }
            // The input that a tap meets.
            let window = |tap: usize| match token - first + tap {
                time if time < kept => &earlier[time * own.len()..][..own.len()],
                _ => &x.row([token + tap - kept, sequence, 0])[own.clone()],
            };
            sums.fill(0.0);
            (0..=kept).for_each(|tap| kernels.add_product(window(tap), &taps[tap * CHANNELS..], sums));
            // SAFETY: only this item has these channels of the result.
            let out = unsafe { out.row_mut([token, sequence, 0], own.clone()) };
            match activation {
                Some(op) => kernels.unary(op, sums, out),
                None => out.copy_from_slice(sums),
            }
            if let Some(slot) = store {
                for time in 0..kept {
                    stored(time, slot).zip(window(time + 1)).for_each(|(to, from)| *to = *from);
                }
            }
        }
    });
}

pub(super) fn delta_need(q: &Operand) -> Need {
    Need::new(&[], &[STATE_ROWS * q.shape[0]])
}

pub(super) fn delta_rule(scale: f32, sources: &[View], out: &View, crew: &mut Crew) {
    let (kernels, [q, k, v, gate, beta, pairs @ .., state]) = (crew.kernels, sources) else { return };
    let (len, [value_len, heads, tokens, batch]) = (q.shape[0], v.shape);
    let slots = Slots { pairs: pairs.first(), tokens, count: state.shape[3] };
    let blocks = value_len.div_ceil(STATE_ROWS);
    crew.each_small(blocks * heads * batch, 3 * STATE_ROWS * len * tokens, |item, mut scratch| {
        let own = piece(item % blocks, STATE_ROWS, value_len);
        let (head, sequence) = (item / blocks % heads, item / blocks / heads);
        // SAFETY: only this item has these rows of the state, and it borrows each once at a time.
        let stored = |row: usize, slot: usize| unsafe { state.row_mut([row, head, slot], 0..len) };
        let rows = take::<f32>(&mut scratch, own.len() * len);
        for token in 0..tokens {
            let (at, (start, store)) = ([head, token, sequence], slots.of_token(token, sequence));
            match start {
                Start::Slot(slot) => rows
                    .chunks_mut(len)
                    .zip(own.clone())
                    .for_each(|(to, row)| to.copy_from_slice(stored(row, slot))),
                Start::Zeros => rows.fill(0.0),
                Start::TokenBefore => {}
            }
            let (q, k, v) = (q.row(q.repeated(at)), k.row(k.repeated(at)), &v.row(at)[own.clone()]);
            let token = DeltaToken { q, k, v, decay: gate.row(at)[0].exp(), beta: beta.row(at)[0], scale };
            // SAFETY: only this item has these columns of this head's result.
            kernels.delta_step(rows, token, unsafe { out.row_mut(at, own.clone()) });
            if let Some(slot) = store {
                rows.chunks(len)
                    .zip(own.clone())
                    .for_each(|(from, row)| stored(row, slot).copy_from_slice(from));
            }
        }
    });
}
