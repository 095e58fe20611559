//! What one task costs its device: its bytes over the bandwidth, or its arithmetic over the device's rate.

use std::collections::HashSet;

use super::Rig;
use crate::graph::Cost;
use crate::sched::{Attention, Experts, Fused, HeadWrite, Home, Kernel, Operand, Task};
use crate::{DType, DeviceInfo, Role, Schedule, TensorSpec};

/// Up to this many tokens, a card's matmul doesn't use its tensor cores.
const SMALL_BATCH: usize = 8;
/// The decode speed that counts is the average over a whole context.
pub(super) const HALF_FULL: Filled = Filled::Fraction(0.5);

/// How much of a causal attention's cache holds keys.
#[derive(Clone, Copy)]
pub(super) enum Filled {
    Fraction(f64),
    Keys(usize),
}

/// The costs of one schedule's tasks.
pub(super) struct Work<'a> {
    rig: &'a Rig,
    filled: Filled,
    /// By buffer.
    is_matrix: Vec<bool>,
}

impl<'a> Work<'a> {
    pub fn new(schedule: &Schedule, specs: &[TensorSpec], rig: &'a Rig, filled: Filled) -> Self {
        let matrices =
            specs.iter().filter(|spec| matches!(spec.role, Role::Matrix | Role::Output | Role::CoarseOutput));
        let matrices: HashSet<&str> = matrices.map(|spec| spec.name.as_str()).collect();
        let is_matrix =
            |home: &Home| matches!(home, Home::Stored { name, .. } if matrices.contains(name.as_str()));
        let is_matrix = schedule.buffers.iter().map(|buffer| is_matrix(&buffer.home)).collect();
        Self { rig, filled, is_matrix }
    }

    /// The seconds for which a task keeps its device busy.
    pub fn seconds(&self, task: &Task, device: usize) -> f64 {
        let info = &self.rig.profiles[device].info;
        let (bytes, arithmetic) = match Experts::of(task) {
            Some(experts) => experts_work(&experts, info),
            None => (self.bytes(task), self.arithmetic_seconds(task, info)),
        };
        arithmetic.max(bytes / self.rig.bandwidth(device))
    }

    fn arithmetic_seconds(&self, task: &Task, info: &DeviceInfo) -> f64 {
        match cost(task) {
            Cost::Traffic | Cost::RowsRead | Cost::RowsWritten => 0.0,
            Cost::Products => self.matmul_seconds(task, info),
            Cost::KeysSeen => {
                let attention = Attention::of(task).filter(|attention| attention.sources.q.shape[1] > 1);
                attention.map_or(0.0, |attention| {
                    // Scores and values each take a product per key. A prompt's first queries see fewer keys than its
                    // last: half as many on average, unless the window fills before the end.
                    let [held, seen] = self.keys(&attention);
                    let is_prompt = matches!(self.filled, Filled::Keys(_));
                    let mean = if is_prompt { seen * (1.0 - 0.5 * seen / held.max(1.0)) } else { seen };
                    2.0 * mean * elements(&attention.sources.q) / product_rate(info, DType::F16)
                })
            }
            Cost::State { slot_axis, .. } if task.outputs[0].shape[slot_axis - 1] == 1 => 0.0,
            Cost::State { slot_axis, passes } => {
                let (result, state) = (&task.outputs[0], &task.outputs[1]);
                let tokens = (result.shape[slot_axis - 1] * result.shape[slot_axis]) as f64;
                let slot = elements(state) / state.shape[slot_axis] as f64;
                f64::from(passes) * slot * tokens / product_rate(info, DType::F32)
            }
        }
    }

    fn matmul_seconds(&self, task: &Task, info: &DeviceInfo) -> f64 {
        let matrices = || task.sources.iter().filter(|source| self.is_matrix[source.buffer.0]);
        let Some(first) = matrices().next() else { return 0.0 };
        let inputs = task.sources.iter().filter(|source| !self.is_matrix[source.buffer.0]);
        let tokens = inputs.filter(|source| source.shape[0] == first.shape[0]).map(Operand::rows).max();
        let Some(tokens) = tokens.filter(|&tokens| tokens > 1) else { return 0.0 };
        matrices().map(|matrix| elements(matrix) * weight_seconds(info, matrix.dtype, tokens)).sum()
    }

    /// The bytes that a task reads and writes. Of a table or a cache it touches only some rows.
    fn bytes(&self, task: &Task) -> f64 {
        let all = |operands: &[Operand]| operands.iter().map(bytes).sum::<f64>();
        let (sources, outputs) = (&task.sources[..], &task.outputs[..]);
        if let Some(writes) = HeadWrite::of(task) {
            return all(sources)
                + writes.iter().map(|write| bytes_as(&write.x, write.out.dtype)).sum::<f64>();
        }
        // Recurrent states follow the result, whose last two axes are the tokens and the batch. Each of the batch reads
        // one slot of them, and a prompt writes one. Each token of a round writes one, while there are slots.
        let recurrent = |batch_axis: usize, slot_axes: &[usize]| {
            let [tokens, batch] = [batch_axis - 1, batch_axis].map(|axis| outputs[0].shape[axis]);
            let stores = if matches!(self.filled, Filled::Keys(_)) { batch } else { tokens * batch };
            let moved = outputs[1..].iter().zip(slot_axes).map(|(state, &axis)| {
                let slots = state.shape[axis];
                bytes(state) / slots as f64 * (batch + slots.min(stores)) as f64
            });
            all(sources) + bytes(&outputs[0]) + moved.sum::<f64>()
        };
        match (task.kernel, cost(task)) {
            (Kernel::Fused(Fused::DeltaNet(_)), _) => recurrent(3, &[2, 3]),
            // What passes through the post is charged to the link.
            (Kernel::Exchange(_), _) => all(sources) + bytes(&outputs[0]),
            (_, Cost::Traffic | Cost::Products) => all(sources) + all(outputs),
            (_, Cost::RowsRead) => {
                let rows = (outputs[0].rows() as f64 / sources[0].rows() as f64).min(1.0);
                bytes(&sources[0]) * rows + all(&sources[1..]) + all(outputs)
            }
            (_, Cost::RowsWritten) => all(sources) + bytes_as(&sources[0], outputs[0].dtype),
            (_, Cost::KeysSeen) => {
                let unseen = |attention: Attention| {
                    let ([_, seen], k) = (self.keys(&attention), attention.sources.k);
                    all(&[k, attention.sources.v]) * (1.0 - seen / k.shape[1] as f64)
                };
                all(sources) - Attention::of(task).map_or(0.0, unseen) + all(outputs)
            }
            (_, Cost::State { slot_axis, .. }) => recurrent(slot_axis, &[slot_axis]),
        }
    }

    /// The keys that a sequence holds, and those of them that its last query sees.
    fn keys(&self, attention: &Attention) -> [f64; 2] {
        let Attention { form, sources, .. } = attention;
        let rows = sources.k.shape[1];
        let keys = match self.filled {
            _ if !form.has_positions && !form.has_ranges => rows as f64,
            // A ring is full long before the context is.
            Filled::Fraction(_) if form.ring.is_some() => rows as f64,
            Filled::Fraction(fraction) => fraction * rows as f64,
            Filled::Keys(keys) => keys as f64,
        };
        let held = if form.ring.is_some() { keys } else { keys.min(rows as f64) };
        [held, held.min(form.most_keys(rows) as f64)]
    }
}

/// The time of one weight's products with `tokens` vectors.
fn weight_seconds(info: &DeviceInfo, dtype: DType, tokens: usize) -> f64 {
    match info.multiprocessors.filter(|_| tokens <= SMALL_BATCH) {
        Some(multiprocessors) => instructions(dtype, tokens) / (ISSUE_RATE * f64::from(multiprocessors)),
        None => tokens as f64 / product_rate(info, dtype),
    }
}

/// The bytes of a task on experts, and the seconds of its arithmetic, if tokens choose at random.
fn experts_work(experts: &Experts, info: &DeviceInfo) -> (f64, f64) {
    let ([chosen, tokens, ..], held) = (experts.indices.shape, experts.bank.w.shape[2] as f64);
    let (picks, all) = ((chosen * tokens) as f64, experts.all as f64);
    // Where whole experts are dealt out, all wait for the device that got more of the picks than its share. For two
    // devices that is 0.8 standard deviations more.
    let share = held / all;
    let own_picks = picks * share + 0.8 * (picks * share * (1.0 - share)).sqrt();
    let distinct = all * (1.0 - (1.0 - chosen as f64 / all).max(0.0).powf(tokens as f64));
    let read = (distinct * own_picks / picks).min(held) / held;
    let vectors = (picks / distinct).round() as usize;

    let banks = || [experts.bank].into_iter().chain(experts.up.map(|(up, _)| up)).map(|bank| bank.w);
    let vectors_bytes: f64 = [experts.x, experts.out].iter().chain(&experts.addends).map(bytes).sum();
    let arithmetic = banks().map(|w| elements(&w) * weight_seconds(info, w.dtype, vectors.max(1)));
    let arithmetic = if tokens > 1 { read * arithmetic.sum::<f64>() } else { 0.0 };
    (read * banks().map(|w| bytes(&w)).sum::<f64>() + vectors_bytes, arithmetic)
}

fn cost(task: &Task) -> Cost {
    match task.kernel {
        Kernel::Op(op) => op.cost(),
        Kernel::Fused(_) if Attention::of(task).is_some() => Cost::KeysSeen,
        // It is charged for whichever matrices it reads.
        Kernel::Fused(_) => Cost::Products,
        Kernel::Exchange(_) | Kernel::RoundPart | Kernel::SumRounded => Cost::Traffic,
    }
}

fn elements(operand: &Operand) -> f64 {
    operand.shape[0] as f64 * operand.rows() as f64
}

fn bytes(operand: &Operand) -> f64 {
    if operand.packed { operand.extent as f64 } else { bytes_as(operand, operand.dtype) }
}

/// The size of an operand's values in another type.
fn bytes_as(operand: &Operand, dtype: DType) -> f64 {
    elements(operand) * dtype.bits_per_value() / 8.0
}

/// The instructions per second that a multiprocessor is assumed to keep up: half of what its 128 lanes issue at 1.7 GHz.
const ISSUE_RATE: f64 = 0.5 * 128.0 * 1.7e9;

/// The instructions that a card's decode kernels spend on a weight. Each line lies on or above the counts that
/// `tools/kernel_report.py` gives for its types.
fn instructions(dtype: DType, tokens: usize) -> f64 {
    let (first, added) = match dtype {
        DType::IQ4_NL | DType::IQ4_XS | DType::MXFP4 => (3.1, 0.45),
        DType::IQ3_XXS | DType::IQ3_S => (3.7, 0.45),
        DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => (2.5, 0.5),
        DType::Q2_K | DType::Q3_K => (1.95, 0.6),
        _ if dtype.is_fp8() => (7.4, 1.3),
        _ if dtype.is_float() => (2.8, 1.4),
        _ => (1.75, 0.45),
    };
    first + added * (tokens - 1) as f64
}

/// The multiply-adds per second that a large matmul is assumed to reach with weights of this type.
///
/// A card's figure is about 30% of the peak of the units that the kernels use, at 1.7 GHz.
fn product_rate(info: &DeviceInfo, dtype: DType) -> f64 {
    const CPU: f64 = 2e11;
    let Some((capability, multiprocessors)) = info.compute_capability.zip(info.multiprocessors) else {
        return CPU;
    };
    let int8 = match capability {
        (..8, _) => 1.5e11,
        (8, 0) | (9..12, _) => 1e12,
        _ => 5e11,
    };
    let relative = match dtype {
        DType::F32 => 0.125,
        _ if dtype.is_float() || dtype.is_fp8() => 0.5,
        _ => 1.0,
    };
    relative * int8 * f64::from(multiprocessors)
}
