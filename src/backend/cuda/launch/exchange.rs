//! One card's side of an exchange, and the kernels before and after the copies of a large one.

use bytemuck::Zeroable;

use super::params::{self, ExchangeParams, RoundPartParams, SumRoundedParams};
use super::{Plan, WARP, is_aligned};
use crate::graph::Combine;
use crate::sched::{ExchangeTask, Operand, RoundedSum};

const THREADS: usize = params::EXCHANGE_THREADS as usize;

impl Plan<'_> {
    pub(super) fn exchange(&mut self, task: &ExchangeTask) -> Option<()> {
        (task.addends.len() <= params::EXCHANGE_MAX_ADDENDS as usize).then_some(())?;
        let (form, part) = (task.form, Operand { shape: task.part_shape(), ..task.out });
        let mut params = ExchangeParams {
            extent: super::extent(&part),
            part: task.part.map(|part| self.rows(&part)).unwrap_or_default(),
            out: self.rows(&task.out),
            post: self.address(&task.post),
            senders: form.senders,
            card: form.card as u32,
            cards: form.cards as u32,
            is_last: form.is_last.into(),
            joins: (form.combine == Combine::Join).into(),
            ..Default::default()
        };
        for (index, addend) in task.addends.iter().enumerate() {
            params.addends[index] = self.rows(addend);
        }
        // Another card may be waiting for any block, so all must be running at once. These fill half of the
        // smallest multiprocessor, which leaves room for the exchange of a second stream.
        let most = (2 * self.card.multiprocessors).min(params::EXCHANGE_MAX_BLOCKS as usize);
        let blocks = (part.shape[0] * part.rows()).div_ceil(2 * THREADS).min(most);
        self.launch(("exchange", "exchange"), [blocks, 1, 1], [THREADS, 1], &params).map(drop)
    }

    pub(super) fn round_part(&mut self, part: &Operand, out: &Operand) -> Option<()> {
        let params = RoundPartParams { extent: groups(part)?, part: self.rows(part), out: self.rows(out) };
        let threads = (params.extent.len as usize).next_multiple_of(WARP).min(THREADS);
        self.launch(("rounded", "round_part"), [part.rows(), 1, 1], [threads, 1], &params).map(drop)
    }

    pub(super) fn sum_rounded(&mut self, sum: &RoundedSum) -> Option<()> {
        let mut params = SumRoundedParams {
            extent: groups(&sum.out)?,
            part_stride: sum.parts.first()?.strides[1] as u64,
            out: self.rows(&sum.out),
            part_count: sum.parts.len() as u32,
            ..Zeroable::zeroed()
        };
        for (index, part) in sum.parts.iter().enumerate() {
            *params.parts.get_mut(index)? = self.address(part);
        }
        for (index, addend) in sum.addends.iter().enumerate() {
            *params.addends.get_mut(index)? = groups(addend).map(|_| self.rows(addend))?;
        }
        self.each_value(("rounded", "sum_rounded"), params.extent, &params)
    }
}

/// The extent of an `f32` matrix in groups of values, if each can be read with one load.
fn groups(matrix: &Operand) -> Option<params::Extent> {
    let ([len, rows, ..], extent) = (matrix.shape, super::extent(matrix));
    let fits = matrix.rows() == rows
        && len.is_multiple_of(RoundedSum::GROUP)
        && is_aligned(matrix, RoundedSum::GROUP * size_of::<f32>());
    fits.then_some(params::Extent { len: (len / RoundedSum::GROUP) as u32, ..extent })
}
