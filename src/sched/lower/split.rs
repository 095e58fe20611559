//! `row` mode: the ops that run on each slice of a split tensor where it lies.

use std::collections::HashMap;

use super::Lowering;
use super::storage::{Slices, Storage};
use super::value::Value;
use crate::graph::{Op, Table};
use crate::{BufferType, DType, DeviceId, Graph, NodeId, Result, Role, SplitAxis};

/// Groups the matmuls of whole row-split weights by their input, so that each group needs one
/// broadcast and one gather. A group's first member maps to all of them, and the rest to none.
pub(super) fn matmuls_sharing_an_input(
    graph: &Graph,
    live: &[bool],
    devices: &[DeviceId],
) -> HashMap<NodeId, Vec<(NodeId, Op)>> {
    let mut groups: HashMap<NodeId, Vec<(NodeId, Op)>> = HashMap::new();
    let mut leaders = HashMap::new();
    // A slice and its whole tensor are different nodes over the same memory.
    let memory = |id: NodeId| graph.spec(graph.storage(id)).map(|spec| &spec.name).ok_or(graph.storage(id));
    let mut last_write = HashMap::new();
    for id in graph.ids().filter(|&id| live[id.0] && graph.at(id).computes()) {
        let node = graph.at(id);
        let weight = graph.at(node.sources[0]);
        let is_row_split =
            matches!(&weight.buffer, Some(BufferType::Split(split)) if split.axis() == SplitAxis::Rows);
        let is_constant = graph.spec(node.sources[0]).is_some_and(|spec| spec.role != Role::State);
        // A group runs where its first member stands, and a further source might not be ready there.
        if let (Some(op), &[_, x]) = (node.op(), &node.sources[..])
            && op.is_product()
            && is_row_split
            && is_constant
            && node.binding.is_none()
        {
            let leader =
                *leaders.entry((x, last_write.get(&memory(x)).copied(), devices[id.0])).or_insert(id);
            groups.entry(id).or_default();
            groups.entry(leader).or_default().push((id, op));
        }
        last_write.extend([id].into_iter().chain(node.state()).map(|written| (memory(written), id)));
    }
    groups
}

/// A product with one slice of its weight.
#[derive(Clone)]
struct Share {
    id: NodeId,
    op: Op,
    /// The slice, and then the op's other sources.
    sources: Vec<Value>,
    /// The part of the result that it gives.
    to: Value,
}

impl Lowering<'_> {
    /// Multiplies row-split matrices by one input, and gathers the results on `main`.
    pub(super) fn lower_row_matmuls(&mut self, group: &[(NodeId, Op)], main: DeviceId) -> Result<()> {
        let Some(&(first, _)) = group.first() else { return Ok(()) };
        let x = self.read(self.graph.at(first).sources[1], main)?;
        let mut results = Vec::new();
        // By device.
        let mut work: Vec<Vec<Share>> = vec![Vec::new(); self.out.machine.devices.len()];
        for &(id, op) in group {
            let result = self.result_on(id, main)?;
            results.push((id, result));
            for (rows, w) in
                self.slices(self.graph.at(id).sources[0], main)?.into_iter().flat_map(|slices| slices.pieces)
            {
                let mut sources =
                    [vec![w, x], self.read_all(&self.graph.at(id).sources[2..], w.device)?].concat();
                if let Some(bias) = sources.last_mut().filter(|_| op.has_bias()) {
                    *bias = bias.narrow(0, rows.clone());
                }
                work[w.device.0].push(Share { id, op, sources, to: result.narrow(0, rows) });
            }
        }

        // The other devices start first, so that they work while the main one does.
        let local = std::mem::take(&mut work[main.0]);
        work.retain(|slices| !slices.is_empty());
        let parcels =
            work.iter().map(|slices| self.multiply_into_parcel(slices)).collect::<Result<Vec<_>>>()?;
        for Share { id, op, sources, to } in local {
            self.out.nodes = vec![id];
            self.out.compute(op, &sources, to)?;
        }
        for (slices, parcel) in work.iter().zip(parcels) {
            self.unpack_parcel(slices, parcel, main)?;
        }
        results.into_iter().try_for_each(|(id, result)| {
            self.out.nodes = vec![id];
            self.deliver(id, result)
        })
    }

    /// Multiplies one device's slices, leaving the results end to end so that one copy can carry them.
    fn multiply_into_parcel(&mut self, slices: &[Share]) -> Result<Value> {
        let len = slices.iter().map(|share| share.to.shape().elements()).sum();
        let parcel = self.out.scratch(slices[0].sources[0].device, DType::F32, [len].into());
        for (share, place) in slices.iter().zip(places_in(parcel, slices)) {
            self.out.nodes = vec![share.id];
            self.out.compute(share.op, &share.sources, place)?;
        }
        Ok(parcel)
    }

    fn unpack_parcel(&mut self, slices: &[Share], parcel: Value, main: DeviceId) -> Result<()> {
        self.out.nodes = slices.iter().map(|share| share.id).collect();
        // A lone result can go straight to its place.
        let parcel = if slices.len() == 1 { parcel } else { self.out.fetch(parcel, main)? };
        slices.iter().zip(places_in(parcel, slices)).try_for_each(|(&Share { id, to, .. }, place)| {
            self.out.nodes = vec![id];
            self.out.store(place, to)
        })
    }

    /// A product whose weight is cut by columns, or between its experts.
    pub(super) fn lower_summed_matmul(
        &mut self,
        id: NodeId,
        op: Op,
        slices: &Slices,
        main: DeviceId,
    ) -> Result<()> {
        let sources = &self.graph.at(id).sources;
        let x = self.read(sources[1], main)?;
        self.sum_over_slices(id, slices, main, |pass, range, w, to| {
            let op = op.on_slice(slices.axis, range.start);
            let x = if slices.axis == 0 { x.narrow(0, range) } else { x };
            let further = pass.read_all(op.further(sources), w.device)?;
            pass.out.compute(op, &[vec![w, x], further].concat(), to)
        })
    }

    /// Each slice gives the rows that it has, so the table itself never travels.
    pub(super) fn lower_split_gather(
        &mut self,
        id: NodeId,
        table: Table,
        slices: &Slices,
        main: DeviceId,
    ) -> Result<()> {
        let indices = self.graph.at(id).sources[1];
        let look_up = |pass: &mut Self, row, slice: Value, to| {
            let indices = pass.read(indices, slice.device)?;
            pass.out.compute(table.op_from(row), &[slice, indices], to)
        };
        if slices.axis == 1 {
            return self.sum_over_slices(id, slices, main, |pass, rows, slice, to| {
                look_up(pass, rows.start, slice, to)
            });
        }
        self.produce(id, main, |pass, result| {
            slices.pieces.iter().try_for_each(|(columns, slice)| {
                let to = result.narrow(0, columns.clone());
                let found = pass.out.scratch(slice.device, DType::F32, to.shape());
                look_up(pass, 0, *slice, found)?;
                pass.out.store(found, to)
            })
        })
    }

    /// Has `partial` compute a result of full size from each slice, and adds them in slice order.
    fn sum_over_slices(
        &mut self,
        id: NodeId,
        slices: &Slices,
        main: DeviceId,
        partial: impl Fn(&mut Self, std::ops::Range<usize>, Value, Value) -> Result<()>,
    ) -> Result<()> {
        let shape = self.graph.at(id).shape();
        let mut partials = Vec::new();
        for (range, slice) in &slices.pieces {
            let to = self.out.scratch(slice.device, DType::F32, shape);
            partial(self, range.clone(), *slice, to)?;
            partials.push(to);
        }
        self.produce(id, main, |pass, result| pass.out.sum(&partials, result))
    }

    /// Writes rows into every copy or slice of a table.
    pub(super) fn lower_scatter(&mut self, id: NodeId, table: Table, device: DeviceId) -> Result<()> {
        let node = self.graph.at(id);
        let set = |pass: &mut Self, row, values: Value, to: Value| {
            let indices = pass.read(node.sources[1], to.device)?;
            pass.out.compute(table.op_from(row), &[values, indices], to)
        };
        let mut values = self.read(node.sources[0], device)?;
        if self.graph.at(node.sources[0]).root == node.root {
            // The first write might overwrite the values for the next.
            values = self.out.addressable(values)?;
            values = self.out.copy_on(values, values.device, DType::F32)?;
        }
        match (self.storage(id, device)?, self.slices(id, device)?) {
            (Storage::Uploaded, _) => Err(self.graph.error(id, "an input is read-only")),
            (Storage::Copies(copies), _) => {
                copies.iter().try_for_each(|copy| set(self, 0, values, copy.viewed(node.layout)))
            }
            (Storage::Split(all), None) => {
                self.edit_gathered(&all, node.layout, device, |pass, whole| set(pass, 0, values, whole))
            }
            (Storage::Split(_), Some(slices)) => {
                slices.pieces.iter().try_for_each(|(range, slice)| match slices.axis {
                    0 => set(self, 0, values.narrow(0, range.clone()), *slice),
                    _ => set(self, range.start, values, *slice),
                })
            }
        }
    }
}

/// Where each slice's result lies in a parcel.
fn places_in(parcel: Value, slices: &[Share]) -> impl Iterator<Item = Value> {
    slices.iter().scan(0, move |offset, Share { to, .. }| {
        let place =
            Value { base: *offset, ..Value::new(parcel.device, parcel.buffer, DType::F32, to.shape()) };
        *offset += to.shape().elements() * size_of::<f32>();
        Some(place)
    })
}
