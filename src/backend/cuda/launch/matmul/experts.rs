//! Products with the experts that each token chose, and the launch of their decode kernel.
//!
//! A token's result must have the same bits alone as with up to three others. So neither the choice of that kernel nor
//! the size of its teams may follow from how many of those there are.

use super::decode::{MOST_VECTORS, has_whole_pieces, is_packed_blocks};
use super::warps::{team_size, unit_len};
use crate::backend::cuda::launch::{COUNTERS, Plan, WARP, extent, params, rows, type_code};
use crate::sched::{Bank, Experts, Operand};

const MOST_WARPS: usize = params::EXPERTS_THREADS as usize / WARP;
/// For the block's expert and share.
const STATIC_SHARED_BYTES: usize = 16;

/// What the launches of one task have in common.
pub(super) struct Mixture<'a> {
    pub experts: &'a Experts,
    pub choices: params::Choices,
    /// Where each pair's product goes: to the result, or for a mix to the workspace.
    pub products: params::Rows,
    pub pairs: usize,
}

impl Mixture<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Operand> {
        self.experts.banks().map(|bank| &bank.w)
    }

    /// The shared memory that a vector takes in the decode kernel, as int8 and as f32. `None` if that kernel can't read
    /// the matrices.
    fn kept_bytes(&self) -> Option<[usize; 2]> {
        let strips = self.experts.x.shape[0].div_ceil(params::STRIP_LEN as usize);
        let mut bytes = [0; 2];
        for w in self.matrices() {
            if is_packed_blocks(w) {
                bytes[0] = strips * (params::STRIP_BYTES | params::STRIP_PADDING) as usize;
            } else {
                bytes[1] = has_whole_pieces(w).then_some(strips * params::FLOAT_STRIP_BYTES as usize)?;
            }
        }
        Some(bytes)
    }

    /// The decode kernel reads an expert once for each token that chose it. Few are chosen twice while there are at
    /// most half as many pairs as experts.
    fn is_small(&self) -> bool {
        let tokens = self.experts.indices.shape[1];
        tokens <= MOST_VECTORS || (2 * self.pairs <= self.experts.all && tokens <= COUNTERS)
    }
}

impl Plan<'_> {
    pub(in crate::backend::cuda::launch) fn experts(&mut self, experts: &Experts) -> Option<()> {
        let ([_, rows, held, _], [chosen, tokens, ..]) = (experts.bank.w.shape, experts.indices.shape);
        let choices = params::Choices {
            indices: self.rows(&experts.indices),
            shares: self.optional_rows(experts.shares),
            first: experts.first as u64,
            held: held as u32,
            chosen: chosen as u32,
        };
        let pairs = i32::try_from(chosen * tokens).ok()? as usize;
        let mix = match experts.shares {
            Some(_) => Some(self.mix(experts, rows * size_of::<f32>())?),
            None => None,
        };
        let products = mix.map_or(self.rows(&experts.out), |mix| mix.products);
        let mixture = Mixture { experts, choices, products, pairs };

        let room = self.card.shared_bytes() - STATIC_SHARED_BYTES;
        let kept_bytes = mixture.kept_bytes().filter(|[int8, floats]| int8 + floats <= room);
        if let Some(kept_bytes) = kept_bytes.filter(|_| mixture.is_small()) {
            return self.decode_experts(&mixture, kept_bytes, mix);
        }
        self.grouped(&mixture)?;
        mix.map_or(Some(()), |mix| self.each_value(("experts", "mix_slots"), mix.extent, &mix))
    }

    /// The bias, from the row of the first expert that the card has.
    pub(super) fn held_bias(&self, bank: &Bank, first: usize) -> params::Rows {
        let all = self.optional_rows(bank.bias);
        params::Rows { data: all.data + first as u64 * all.stride[0], ..all }
    }

    fn mix(&mut self, experts: &Experts, row_bytes: usize) -> Option<params::MixParams> {
        if experts.addends.len() > params::MAX_MIX_ADDENDS as usize {
            return None;
        }
        let [chosen, tokens, ..] = experts.indices.shape;
        let data = self.reserve(row_bytes.checked_mul(chosen * tokens)?);
        let mut mix = params::MixParams {
            extent: extent(&experts.out),
            products: params::Rows { data, stride: [row_bytes as u64, (row_bytes * chosen) as u64, 0] },
            out: self.rows(&experts.out),
            chosen: chosen as u32,
            ..Default::default()
        };
        for (slot, addend) in mix.addends.iter_mut().zip(&experts.addends) {
            *slot = self.rows(addend);
        }
        Some(mix)
    }

    fn decode_experts(
        &mut self,
        mixture: &Mixture,
        [int8_bytes, float_bytes]: [usize; 2],
        mix: Option<params::MixParams>,
    ) -> Option<()> {
        let (experts, multiprocessors) = (mixture.experts, self.card.multiprocessors);
        let ([len, rows, ..], [chosen, tokens, ..]) = (experts.bank.w.shape, experts.indices.shape);
        let team_rows =
            if experts.up.is_some_and(|(up, _)| up.w.dtype == experts.bank.w.dtype) { 1 } else { 2 };
        let units = mixture.matrices().map(|w| len / unit_len(w)).max()?;
        // A team of under eight lanes has one for every unit.
        let lanes = team_size(units, chosen * rows / team_rows, multiprocessors)
            .min(units.next_power_of_two().max(2));
        let warp_rows = WARP / lanes * team_rows;

        let most_runs = if mix.is_some() { COUNTERS / tokens } else { usize::MAX };
        let turns = block_turns(rows.div_ceil(warp_rows), mixture.pairs, multiprocessors, most_runs)?;
        let runs = rows.div_ceil(turns * warp_rows);
        let mut params = params::ExpertsParams {
            choices: mixture.choices,
            x: self.rows(&experts.x),
            out: mixture.products,
            len: len as u32,
            rows: rows as u32,
            block_rows: (turns * warp_rows) as u32,
            lanes_log2: lanes.ilog2(),
            activation: experts.up.map_or(params::FUNCTION_NONE, |(_, glu)| rows::glu(glu)),
            int8_bytes: int8_bytes as u32,
            float_bytes: float_bytes as u32,
            ..Default::default()
        };
        for (slot, bank) in params.banks.iter_mut().zip(experts.banks()) {
            (slot.weights, slot.bias) = (self.rows(&bank.w), self.held_bias(bank, experts.first));
            slot.type_ = type_code(bank.w.dtype);
        }
        if let Some(mix) = mix {
            (params.mix, params.counters) = (mix, self.counters(tokens * runs)?);
        }
        // Every warp gets as many turns as the next. One that has none still helps to keep the vector.
        let strips = len.div_ceil(params::STRIP_LEN as usize);
        let warps = if turns <= MOST_WARPS {
            turns.max(strips).min(MOST_WARPS)
        } else {
            turns.div_ceil(turns.div_ceil(MOST_WARPS))
        };
        // Pairs vary fastest, so that the cache can serve those that chose the same expert.
        let kernel = ("matvec_experts", "matvec_experts");
        let launch = self.launch(kernel, [mixture.pairs, runs, 1], [warps * WARP, 1], &params)?;
        launch.shared_bytes = (int8_bytes + float_bytes) as u32;
        Some(())
    }
}

/// How many of the `turns` that warps take at an expert go to one block, so that the card is done soonest.
///
/// A multiprocessor runs one block at a time, and keeping the vector takes about as long as a turn of all its warps. Of
/// equal plans the one with the fewest blocks wins, since each block reads the vector again.
fn block_turns(turns: usize, pairs: usize, multiprocessors: usize, most_runs: usize) -> Option<usize> {
    let cost = |&runs: &usize| {
        (pairs * runs).div_ceil(multiprocessors) * (1 + turns.div_ceil(runs).div_ceil(MOST_WARPS))
    };
    (1..=most_runs.min(multiprocessors)).min_by_key(cost).map(|runs| turns.div_ceil(runs))
}
