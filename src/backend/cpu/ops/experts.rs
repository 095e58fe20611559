//! Products with the experts that each token chose.
//!
//! The choices are sorted by expert and cut into batches, each of which is an ordinary matrix product: streamed if it
//! has few tokens, and tiled otherwise. One job does all the batches of a pass, and a few tokens take only one pass.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::multiplier::{MAX_STREAM_TOKENS, Multiplier, Products};
use crate::Result;
use crate::backend::Buffers;
use crate::backend::cpu::crew::{Crew, Need, Parts, piece, take};
use crate::backend::cpu::kernels::{Kernels, Span};
use crate::backend::cpu::view::{At, View};
use crate::graph::GluOp;
use crate::sched::{Bank, Experts};

/// The lanes of tiles in a pass, which bound the memory for its tiles and its products.
const PASS_LANES: usize = 1024;
/// The place of a choice whose expert isn't held here.
const ABSENT: usize = usize::MAX;

/// Some choices of one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Batch {
    /// Counted from the first that is held.
    expert: usize,
    /// The place of its first choice among the sorted ones.
    start: usize,
    len: usize,
    /// None if it is streamed.
    tiles: usize,
    /// Where its tiles and its items start among those of its pass.
    first_tile: usize,
    first_item: usize,
}

impl Batch {
    fn places(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// What follows from a task's shapes.
#[derive(Clone, Copy)]
struct Sizes {
    multiplier: Multiplier,
    lanes: usize,
    held: usize,
    chosen: usize,
    tokens: usize,
    /// The rows of `x` for each token.
    inputs: usize,
    /// The values that are kept for each choice until they are mixed.
    kept: usize,
}

impl Sizes {
    fn of(task: &Experts, kernels: &'static dyn Kernels) -> Self {
        let [chosen, tokens, ..] = task.indices.shape;
        Self {
            multiplier: Multiplier::new(&task.bank.w, task.up.is_some(), kernels),
            lanes: kernels.tile_tokens(),
            held: task.bank.w.shape[2],
            chosen,
            tokens,
            inputs: task.x.shape[1],
            kept: task.shares.map_or(0, |_| task.out.shape[0]),
        }
    }

    fn choices(&self) -> usize {
        self.chosen * self.tokens
    }

    /// With so few tokens every batch is streamed, so that no token's bits depend on the others.
    fn is_decoding(&self) -> bool {
        self.tokens <= MAX_STREAM_TOKENS
    }

    /// The most choices in a pass.
    fn pass_choices(&self) -> usize {
        if self.is_decoding() { self.choices() } else { self.choices().min(PASS_LANES) }
    }

    /// The most tiles in a pass.
    fn pass_tiles(&self) -> usize {
        let most = self.choices() / self.lanes + self.held;
        if self.is_decoding() { 0 } else { most.min(PASS_LANES / self.lanes) }
    }

    /// Whether all of `x` is rounded once, or each streamed choice has its own rounded copy.
    fn shares_rounded(&self) -> bool {
        self.tokens * self.inputs < self.pass_choices()
    }

    fn rounded_rows(&self) -> usize {
        self.pass_choices().min(self.tokens * self.inputs)
    }
}

/// Gate and up are unpacked by one kernel, so they must have one type.
pub(super) fn supports(task: &Experts) -> bool {
    task.up.is_none_or(|(up, _)| up.w.dtype == task.bank.w.dtype)
}

pub(super) fn need(task: &Experts, kernels: &'static dyn Kernels) -> Need {
    let sizes = Sizes::of(task, kernels);
    let (multiplier, choices, index_words) = (sizes.multiplier, sizes.choices(), size_of::<usize>() / 4);
    let shared = [
        sizes.held * index_words,
        choices * index_words,
        choices * index_words,
        choices * size_of::<Batch>() / 4,
        multiplier.rounded_words(sizes.rounded_rows()),
        sizes.pass_tiles() * multiplier.tile_words(),
        sizes.pass_choices() * sizes.kept,
    ];
    let panels = if sizes.is_decoding() { 0 } else { multiplier.panel_scratch(choices) };
    Need::new(&shared, &[panels.max(multiplier.stream_scratch(MAX_STREAM_TOKENS))])
}

struct BoundBank {
    w: View,
    bias: Option<View>,
}

/// [`Experts`], with its operands at their addresses.
pub(super) struct Mixture {
    task: Experts,
    x: View,
    indices: View,
    bank: BoundBank,
    up: Option<(BoundBank, GluOp)>,
    shares: Option<View>,
    addends: Vec<View>,
    out: View,
}

/// A task's choices in the order of their experts. Choice `token * chosen + slot` is that slot of that token.
struct Sorted<'a> {
    /// The choice at each place.
    choices: &'a [usize],
    /// The place of each choice.
    places: &'a [usize],
}

/// The shared memory that each pass uses anew.
struct Room<'a> {
    rounded: &'a mut [Span],
    packed: &'a mut [f32],
    kept: &'a mut [f32],
}

impl Mixture {
    pub fn bind(task: Experts, buffers: &Buffers) -> Result<Self> {
        let view = |operand: &_| View::new(operand, buffers);
        let bank = |Bank { w, bias }| -> Result<_> {
            Ok(BoundBank { w: view(&w)?, bias: bias.as_ref().map(view).transpose()? })
        };
        Ok(Self {
            x: view(&task.x)?,
            indices: view(&task.indices)?,
            bank: bank(task.bank)?,
            up: task.up.map(|(up, glu)| bank(up).map(|up| (up, glu))).transpose()?,
            shares: task.shares.as_ref().map(view).transpose()?,
            addends: task.addends.iter().map(view).collect::<Result<_>>()?,
            out: view(&task.out)?,
            task,
        })
    }

    pub fn run(&self, crew: &mut Crew, mut shared: &mut [f32]) {
        let sizes = Sizes::of(&self.task, crew.kernels);
        let ends = take(&mut shared, sizes.held);
        let [choices, places] = [(); 2].map(|()| take(&mut shared, sizes.choices()));
        let batches = take(&mut shared, sizes.choices());
        let mut room = Room {
            rounded: take(&mut shared, sizes.rounded_rows() * sizes.multiplier.spans()),
            packed: take(&mut shared, sizes.pass_tiles() * sizes.multiplier.tile_words()),
            kept: take(&mut shared, sizes.pass_choices() * sizes.kept),
        };
        self.sort(ends, choices, places);
        let mut batches = cut_into_batches(&sizes, ends, batches);
        let sorted = Sorted { choices: &choices[..ends[sizes.held - 1]], places };
        if self.shares.is_none() && sorted.choices.len() < sizes.choices() {
            crew.rows(&self.out, self.out.shape[0], |[slot, token, _], out: &mut [f32], _| {
                if sorted.places[token * sizes.chosen + slot] == ABSENT {
                    out.fill(0.0);
                }
            });
        }
        if sizes.shares_rounded() && batches.iter().any(|batch| batch.tiles == 0) {
            self.round(&sizes.multiplier, room.rounded, crew, |row| Some(self.x.row(self.x.at(row))));
        }
        // There is a pass even without any batch, as a mix must still be written.
        loop {
            let (pass, rest) = batches.split_at_mut(pass_len(&sizes, batches));
            let places =
                pass.first().map_or(0, |first| first.start)..pass.last().map_or(0, |last| last.places().end);
            self.multiply(&sizes, &sorted, pass, &mut room, crew);
            self.mix(&sorted, places, room.kept, crew);
            if rest.is_empty() {
                return;
            }
            batches = rest;
        }
    }

    /// The place of a choice in the result, unless that is a mix.
    fn at(&self, choice: usize) -> At {
        let chosen = self.indices.shape[0];
        [choice % chosen, choice / chosen, 0]
    }

    fn input(&self, choice: usize) -> &[f32] {
        self.x.row(self.x.repeated(self.at(choice)))
    }

    /// A stable counting sort. It leaves where each expert's choices end.
    fn sort(&self, ends: &mut [usize], choices: &mut [usize], places: &mut [usize]) {
        ends.fill(0);
        for (token, places) in places.chunks_exact_mut(self.indices.shape[0]).enumerate() {
            for (slot, place) in places.iter_mut().enumerate() {
                let index = usize::try_from(self.indices.integer([token, 0, 0], slot)).ok();
                let expert = index.and_then(|index| index.checked_sub(self.task.first));
                *place = expert.filter(|&expert| expert < ends.len()).unwrap_or(ABSENT);
                if let Some(count) = ends.get_mut(*place) {
                    *count += 1;
                }
            }
        }
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for (choice, place) in places.iter_mut().enumerate() {
            if let Some(end) = ends.get_mut(*place) {
                (*place, choices[*end]) = (*end, choice);
                *end += 1;
            }
        }
    }

    /// Fills each row of `rounded` for which `x` has values.
    fn round<'x>(
        &self,
        multiplier: &Multiplier,
        rounded: &mut [Span],
        crew: &mut Crew,
        x: impl Fn(usize) -> Option<&'x [f32]> + Sync,
    ) {
        let (rows, words) = (rounded.len() / multiplier.spans(), multiplier.rounded_words(1));
        let rounded = Parts::new(bytemuck::cast_slice_mut(rounded), words, rows);
        crew.each_small(rows, self.x.shape[0], |row, _| {
            if let Some(values) = x(row) {
                // SAFETY: each row is visited once.
                multiplier.round(values, bytemuck::cast_slice_mut(unsafe { rounded.get(row) }));
            }
        });
    }

    /// Multiplies the batches of a pass. The products go to the result, or to `room.kept` if they are to be mixed.
    fn multiply(&self, sizes: &Sizes, sorted: &Sorted, pass: &mut [Batch], room: &mut Room, crew: &mut Crew) {
        let Some(first_place) = pass.first().map(|first| first.start) else { return };
        let (kernels, multiplier) = (crew.kernels, &sizes.multiplier);
        let streams = multiplier.stream_items(pass.len(), crew.threads());
        let panels = multiplier.panel_items(pass.len(), crew.threads());
        let (mut tiles, mut items, mut len) = (0, 0, 0);
        for batch in &mut *pass {
            (batch.first_tile, batch.first_item) = (tiles, items);
            tiles += batch.tiles;
            items += if batch.tiles == 0 { streams.count() } else { panels.count() };
            len += batch.len;
        }
        // The last batch that starts at or before something is the one that has it.
        let batch_with = |at: usize, start: fn(&Batch) -> usize| {
            &pass[pass.partition_point(|batch| start(batch) <= at) - 1]
        };

        let (spans, words) = (multiplier.spans(), multiplier.tile_words());
        if !sizes.shares_rounded() && pass.iter().any(|batch| batch.tiles == 0) {
            self.round(multiplier, &mut room.rounded[..len * spans], crew, |row| {
                let is_streamed = batch_with(first_place + row, |batch| batch.start).tiles == 0;
                is_streamed.then(|| self.input(sorted.choices[first_place + row]))
            });
        }
        crew.fill(&mut room.packed[..tiles * words], words, |tile, packed, scratch| {
            let batch = batch_with(tile, |batch| batch.first_tile);
            let tokens = piece(tile - batch.first_tile, sizes.lanes, batch.len);
            multiplier.pack(tokens, |token| self.input(sorted.choices[batch.start + token]), packed, scratch);
        });

        let (rounded, packed, kept) = (&*room.rounded, &*room.packed, Parts::new(room.kept, sizes.kept, len));
        crew.each(items, |item, scratch| {
            let batch = batch_with(item, |batch| batch.first_item);
            let (item, choices) = (item - batch.first_item, &sorted.choices[batch.places()]);
            let up = self.up.as_ref().map(|(up, _)| up.w.matrix(batch.expert, 0));
            let weights = (self.bank.w.matrix(batch.expert, 0), up);
            let row_in_pass = |token: usize| batch.start - first_place + token;
            let finish = |products: Products| {
                // SAFETY: only this item has these rows for these choices.
                let out = unsafe {
                    match self.shares {
                        Some(_) => kept.piece(row_in_pass(products.token), products.rows.clone()),
                        None => self.out.row_mut(self.at(choices[products.token]), products.rows.clone()),
                    }
                };
                self.finish(kernels, batch.expert, products, out);
            };
            if batch.tiles > 0 {
                let packed = &packed[batch.first_tile * words..][..batch.tiles * words];
                return multiplier.panel(weights, panels.rows(item), batch.len, packed, scratch, finish);
            }
            let x = |token: usize| {
                let row_of_x = choices[token] * sizes.inputs / sizes.chosen;
                let row = if sizes.shares_rounded() { row_of_x } else { row_in_pass(token) };
                (self.input(choices[token]), &rounded[row * spans..][..spans])
            };
            multiplier.stream(weights, streams.rows(item), batch.len, x, scratch, finish);
        });
    }

    /// Adds an expert's biases to its products, and gates them.
    fn finish(&self, kernels: &dyn Kernels, expert: usize, products: Products, out: &mut [f32]) {
        let Products { rows, values, up, .. } = products;
        let add_bias = |bank: &BoundBank, values: &mut [f32]| {
            if let Some(bias) = &bank.bias {
                kernels.add(&bias.row([self.task.first + expert, 0, 0])[rows.clone()], 1.0, values);
            }
        };
        add_bias(&self.bank, values);
        match &self.up {
            Some((bank, glu)) => {
                add_bias(bank, up);
                kernels.gated(*glu, values, up, out);
            }
            None => out.copy_from_slice(values),
        }
    }

    /// Adds the products that a pass kept to a mix. The first pass starts it, and the last adds the addends.
    fn mix(&self, sorted: &Sorted, pass: Range<usize>, kept: &[f32], crew: &mut Crew) {
        let Some(shares) = &self.shares else { return };
        let (kernels, chosen, len) = (crew.kernels, shares.shape[0], self.out.shape[0]);
        crew.rows(&self.out, len * (1 + pass.len() / shares.shape[1]), |at, out: &mut [f32], _| {
            if pass.start == 0 {
                out.fill(0.0);
            }
            for (place, &share) in sorted.places[at[0] * chosen..].iter().zip(shares.row(at)) {
                if pass.contains(place) {
                    kernels.add(&kept[(place - pass.start) * len..][..len], share, out);
                }
            }
            if pass.end == sorted.choices.len() {
                self.addends.iter().for_each(|addend| kernels.add(addend.row(at), 1.0, out));
            }
        });
    }
}

/// Cuts each expert's choices, which end at `ends`, into as many of `batches` as they need.
fn cut_into_batches<'a>(sizes: &Sizes, ends: &[usize], batches: &'a mut [Batch]) -> &'a mut [Batch] {
    let (mut count, mut start) = (0, 0);
    for (expert, &end) in ends.iter().enumerate() {
        let mut add = |part: Range<usize>, tiles: usize| {
            batches[count] =
                Batch { expert, start: start + part.start, len: part.len(), tiles, ..Batch::zeroed() };
            count += 1;
        };
        let len = end - start;
        if sizes.is_decoding() || sizes.multiplier.streams(len) {
            (0..len.div_ceil(MAX_STREAM_TOKENS)).for_each(|at| add(piece(at, MAX_STREAM_TOKENS, len), 0));
        } else {
            sizes
                .multiplier
                .batches(len)
                .for_each(|part| add(part.clone(), part.len().div_ceil(sizes.lanes)));
        }
        start = end;
    }
    &mut batches[..count]
}

/// How many of the batches fit a pass.
fn pass_len(sizes: &Sizes, batches: &[Batch]) -> usize {
    let (mut choices, mut tiles) = (0, 0);
    let fits = |batch: &&Batch| {
        (choices, tiles) = (choices + batch.len, tiles + batch.tiles);
        choices <= sizes.pass_choices() && tiles <= sizes.pass_tiles()
    };
    batches.iter().take_while(fits).count()
}
