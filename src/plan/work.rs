//! What one task costs its device: its bytes over the bandwidth, or its arithmetic over the device's rate.

use std::collections::HashSet;

use super::Rig;
use crate::graph::Cost;
use crate::sched::{Attention, Experts, Fused, HeadWrite, Home, Kernel, Operand, Task};
use crate::{DType, DeviceId, Role, Schedule, TensorSpec};

/// The multiply-adds per second that a whole CPU is assumed to reach in a pass of several tokens.
const CPU_PRODUCT_RATE: f64 = 2e11;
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

    /// How many kernels a task takes, and the seconds for which they keep its device busy.
    pub fn kernels_and_seconds(&self, task: &Task, device: usize) -> (usize, f64) {
        let (profile, bandwidth) = (&self.rig.profiles[device], self.rig.bandwidth(device));
        let keys = Attention::of(task).map_or(0.0, |attention| self.mean_keys(&attention));
        let efforts = self.rig.machine.target(DeviceId(device)).efforts(task, keys);
        let (bytes, products) = match Experts::of(task) {
            Some(experts) => experts_work(&experts),
            None => (self.bytes(task), self.products(task, keys)),
        };
        let Some(rates) = profile.arithmetic else {
            return (efforts.len(), f64::max(bytes / bandwidth, products / CPU_PRODUCT_RATE));
        };
        let (mut main, mut helpers) = (0.0, 0.0);
        for effort in &efforts {
            // The kernel latency is that of a whole small kernel, so it covers as much of any other's arithmetic.
            let arithmetic = (rates.seconds(effort) - profile.speeds.kernel_latency_us * 1e-6).max(0.0);
            match effort.own_bytes {
                Some(bytes) => helpers += arithmetic.max(bytes / bandwidth),
                None => main += arithmetic,
            }
        }
        (efforts.len(), helpers + f64::max(main, bytes / bandwidth))
    }

    /// The multiply-adds of a task of several tokens, whose queries see a mean of `keys`.
    fn products(&self, task: &Task, keys: f64) -> f64 {
        match cost(task) {
            Cost::Traffic | Cost::RowsRead | Cost::RowsWritten => 0.0,
            Cost::Products => self.matmul_products(task),
            Cost::KeysSeen => {
                let queries = Attention::of(task).map(|attention| attention.sources.q);
                // Scores and values each take a product per key.
                queries.filter(|q| q.shape[1] > 1).map_or(0.0, |q| 2.0 * keys * elements(&q))
            }
            Cost::State { slot_axis, .. } if task.outputs[0].shape[slot_axis - 1] == 1 => 0.0,
            Cost::State { slot_axis, passes } => {
                let (result, state) = (&task.outputs[0], &task.outputs[1]);
                let tokens = (result.shape[slot_axis - 1] * result.shape[slot_axis]) as f64;
                f64::from(passes) * elements(state) / state.shape[slot_axis] as f64 * tokens
            }
        }
    }

    fn matmul_products(&self, task: &Task) -> f64 {
        let matrices = || task.sources.iter().filter(|source| self.is_matrix[source.buffer.0]);
        let Some(first) = matrices().next() else { return 0.0 };
        let inputs = task.sources.iter().filter(|source| !self.is_matrix[source.buffer.0]);
        let tokens = inputs.filter(|source| source.shape[0] == first.shape[0]).map(Operand::rows).max();
        let Some(tokens) = tokens.filter(|&tokens| tokens > 1) else { return 0.0 };
        tokens as f64 * matrices().map(elements).sum::<f64>()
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

    /// A prompt's first queries see fewer keys than its last: half as many on average, unless the window fills before
    /// the end.
    fn mean_keys(&self, attention: &Attention) -> f64 {
        let [held, seen] = self.keys(attention);
        if matches!(self.filled, Filled::Keys(_)) { seen * (1.0 - 0.5 * seen / held.max(1.0)) } else { seen }
    }
}

/// The bytes of a task on experts, and its multiply-adds if it has several tokens.
fn experts_work(experts: &Experts) -> (f64, f64) {
    let (held, [picks, used]) = (experts.bank.w.shape[2] as f64, experts.expected_use());
    let banks = || experts.banks().map(|bank| bank.w);
    let vectors_bytes: f64 = [experts.x, experts.out].iter().chain(&experts.addends).map(bytes).sum();
    let products = picks / held * banks().map(|w| elements(&w)).sum::<f64>();
    (
        used / held * banks().map(|w| bytes(&w)).sum::<f64>() + vectors_bytes,
        if experts.indices.shape[1] > 1 { products } else { 0.0 },
    )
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
