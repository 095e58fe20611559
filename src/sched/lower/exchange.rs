//! `tensor` mode's exchanges: one kernel on each card if they are small, and otherwise copies. A prompt's are rounded
//! to half the bytes.

use super::Lowering;
use super::storage::Storage;
use super::value::Value;
use crate::graph::Combine;
use crate::sched::{
    Action, CompileOptions, Exchange, ExchangeForm, ExchangeTask, Home, Kernel, RoundedSum, Schedule, Task,
};
use crate::{BufferType, DType, DeviceId, Graph, NodeId, Result};

/// A sum of fewer rows is never rounded, so that a token's bits don't depend on how many drafts share its pass.
const MIN_ROUNDED_ROWS: usize = 16;

/// By root node: the devices that compute on it.
pub(super) fn readers(graph: &Graph, live: &[bool], devices: &[DeviceId]) -> Vec<Vec<DeviceId>> {
    let mut readers = vec![Vec::new(); graph.nodes.len()];
    for id in graph.ids().filter(|&id| live[id.0] && graph.at(id).computes()) {
        graph.at(id).operands().for_each(|operand| readers[graph.at(operand).root.0].push(devices[id.0]));
    }
    readers
}

pub(super) fn mark_last(schedule: &mut Schedule) {
    for step in &mut schedule.steps {
        if let Action::Compute(Task { kernel: Kernel::Exchange(form), .. }) = &mut step.action {
            form.is_last = form.index + 1 == schedule.exchanges.count;
        }
    }
}

impl Lowering<'_> {
    pub(super) fn lower_exchange(
        &mut self,
        id: NodeId,
        combine: Combine,
        options: &CompileOptions,
        readers: &[DeviceId],
    ) -> Result<()> {
        let node = self.graph.at(id);
        let devices: Vec<_> = node.buffer.iter().flat_map(BufferType::devices).collect();
        let parts = self.read_all(&node.sources, devices[0])?;
        let copies = if self.is_for_kernels(options.exchange, &devices, parts[0]) {
            self.exchange_in_kernels(id, combine, &devices, &parts)?
        } else if parts.len() == 1 && self.can_stand_for(node.sources[0], id) {
            parts
        } else {
            let mut wanted: Vec<_> =
                devices.iter().copied().filter(|device| readers.contains(device)).collect();
            // What nothing computes on is an output.
            wanted.resize(wanted.len().max(1), devices[0]);
            let may_round = combine == Combine::Sum && !options.exact_exchange;
            if may_round && let Some(sums) = self.sum_rounded(&parts, &wanted)? {
                sums
            } else {
                self.exchange_by_copies(id, combine, &parts, &wanted)?
            }
        };
        self.storage[id.0] = Some(Storage::Copies(copies));
        Ok(())
    }

    /// Whether a lone part's memory can serve as the sum's: it is all of its root, and neither is written afterwards.
    fn can_stand_for(&self, part: NodeId, sum: NodeId) -> bool {
        let (graph, root) = (self.graph, self.graph.at(part).root);
        let mut written = graph.nodes[sum.0..].iter().filter_map(|node| Some(graph.at(node.written()?).root));
        graph.at(part).shape().elements() == graph.at(root).shape().elements()
            && !written.any(|written| written == root || written == sum)
    }

    /// Gives the result on each of `devices`.
    fn exchange_by_copies(
        &mut self,
        id: NodeId,
        combine: Combine,
        parts: &[Value],
        devices: &[DeviceId],
    ) -> Result<Vec<Value>> {
        if combine == Combine::Sum {
            self.send_parts(parts, devices)?;
        }
        let combine_on = |&device| {
            let to = self.out.scratch(device, DType::F32, self.graph.at(id).shape());
            match combine {
                Combine::Sum => self.out.sum(parts, to)?,
                Combine::Join => self.out.concat(parts, 0, to)?,
            }
            Ok(to)
        };
        devices.iter().map(combine_on).collect()
    }

    /// Gives the sum on each of `cards`, or `None` if it is small or some device lacks the kernels. A card reads its own
    /// part rounded too, so that all get the same bits.
    fn sum_rounded(&mut self, parts: &[Value], cards: &[DeviceId]) -> Result<Option<Vec<Value>>> {
        let (shape, machine) = (parts[0].shape(), self.out.machine);
        if shape.elements() <= Exchange::MAX_VALUES || shape[1] < MIN_ROUNDED_ROWS {
            return Ok(None);
        }
        let (mut rounded, mut tasks) = (Vec::new(), Vec::new());
        for &part in parts {
            let to = self.out.scratch(part.device, RoundedSum::PART_TYPE, RoundedSum::part_shape(shape));
            let (sources, outputs) = (vec![self.out.operand(part)?], vec![self.out.operand(to)?]);
            tasks.push((part.device, Task::new(Kernel::RoundPart, sources, outputs)));
            rounded.push(to);
        }
        let can_round = |device| tasks.iter().all(|(_, task)| machine.target(device).supports(task));
        if !parts.iter().map(|part| part.device).chain(cards.iter().copied()).all(can_round) {
            return Ok(None);
        }
        tasks.into_iter().for_each(|(card, task)| self.out.push(card, Action::Compute(task)));
        self.send_parts(&rounded, cards)?;
        let sum_on = |&card| {
            let to = self.out.scratch(card, DType::F32, shape);
            let parts = rounded
                .iter()
                .map(|&part| self.out.fetch(part, card).and_then(|part| self.out.operand(part)));
            let sum = RoundedSum {
                parts: parts.collect::<Result<_>>()?,
                addends: Vec::new(),
                out: self.out.operand(to)?,
            };
            self.out.push(card, Action::Compute(sum.task()));
            Ok(to)
        };
        cards.iter().map(sum_on).collect::<Result<_>>().map(Some)
    }

    /// Starts all of a sum's copies before any device waits for one. Later reads of the parts find them.
    fn send_parts(&mut self, parts: &[Value], devices: &[DeviceId]) -> Result<()> {
        let mut copies = devices.iter().flat_map(|&device| parts.iter().map(move |&part| (part, device)));
        copies.try_for_each(|(part, device)| self.out.fetch(part, device).map(drop))
    }

    fn is_for_kernels(&mut self, way: Exchange, devices: &[DeviceId], part: Value) -> bool {
        if way == Exchange::Copy || !(1..=Exchange::MAX_VALUES).contains(&part.shape().elements()) {
            return false;
        }
        let cards = self.out.schedule.exchanging_cards();
        let others =
            (!cards.is_empty() && cards != devices).then(|| "other cards of this graph do so".into());
        let Some(obstacle) = self.out.machine.exchange_obstacle(devices).or(others) else { return true };
        if way == Exchange::Kernel {
            self.out.warn(format!("the devices exchange by copies, not inside a kernel: {obstacle}"));
        }
        false
    }

    /// Gives each card's result. The cards' steps are consecutive, so nothing that waits for one lies between them.
    fn exchange_in_kernels(
        &mut self,
        id: NodeId,
        combine: Combine,
        cards: &[DeviceId],
        parts: &[Value],
    ) -> Result<Vec<Value>> {
        if self.out.schedule.exchanges.count == 0 {
            let posts = cards.iter().map(|&card| self.out.buffer(card, Home::Post, 0)).collect();
            self.out.schedule.exchanges.posts = posts;
        }
        let exchanges = &mut self.out.schedule.exchanges;
        exchanges.count += 1;
        exchanges.values = exchanges.values.max(parts[0].shape().elements());
        let (index, values, posts) = (exchanges.count - 1, exchanges.values, exchanges.posts.clone());

        let part_on = |card: DeviceId| parts.iter().find(|part| part.device == card);
        let senders =
            cards.iter().rev().fold(0, |bits, &card| bits << 1 | u64::from(part_on(card).is_some()));
        let mut results = Vec::new();
        for (place, (&card, post)) in cards.iter().zip(posts).enumerate() {
            self.out.schedule.buffers[post.0].bytes =
                self.out.machine.target(card).post_bytes(cards.len(), values);
            let result = self.out.scratch(card, DType::F32, self.graph.at(id).shape());
            let side = ExchangeTask {
                form: ExchangeForm {
                    combine,
                    index,
                    is_last: false,
                    card: place,
                    cards: cards.len(),
                    senders,
                },
                part: part_on(card).map(|&part| self.out.operand(part)).transpose()?,
                addends: Vec::new(),
                out: self.out.operand(result)?,
                post: self.out.operand(Value::new(card, post, DType::I64, [1].into()))?,
            };
            self.out.push(card, Action::Compute(side.task()));
            results.push(result);
        }
        Ok(results)
    }
}
