//! Setting the inputs of a compiled graph.

use crate::buffer::Memory;
use crate::sched::{IndexLimit, Port};
use crate::{DType, Element, Error, NodeId, Result, Schedule};

/// The inputs of the next of [several runs](super::Executable::run_each).
pub struct Inputs<'a> {
    pub(super) schedule: &'a Schedule,
    /// By device.
    pub(super) staging: &'a mut [Option<Box<dyn Memory>>],
    /// By input.
    pub(super) is_set: &'a mut [bool],
}

impl Inputs<'_> {
    /// As [`Executable::set_input`](super::Executable::set_input).
    pub fn set<T: Element>(&mut self, input: NodeId, values: &[T]) -> Result<()> {
        check_type::<T>(find(&self.schedule.inputs, input, "input")?.1)?;
        self.set_bytes(input, bytemuck::cast_slice(values))
    }

    /// As [`Executable::set_input_bytes`](super::Executable::set_input_bytes).
    pub fn set_bytes(&mut self, input: NodeId, bytes: &[u8]) -> Result<()> {
        let (index, port) = find(&self.schedule.inputs, input, "input")?;
        if bytes.len() != port.bytes {
            let reason = format!(
                "input {} takes {} bytes of {}, not {}",
                port.label,
                port.bytes,
                port.dtype,
                bytes.len()
            );
            return Err(Error::Invalid(reason));
        }
        let mut limits = self.schedule.index_limits.iter().filter(|limit| limit.input == input);
        limits.try_for_each(|limit| check_indices(limit, port, bytes))?;
        for place in &port.places {
            let buffer = self.schedule.buffer(place.buffer);
            if let Some(memory) = &mut self.staging[buffer.device.0] {
                memory.write(buffer.offset + place.range.start, bytes)?;
            }
        }
        self.is_set[index] = true;
        Ok(())
    }

    pub(super) fn check_all_set(&self) -> Result<()> {
        let mut inputs = self.schedule.inputs.iter().zip(&*self.is_set);
        match inputs.find(|(port, is_set)| !**is_set && !port.places.is_empty()) {
            Some((port, _)) => Err(Error::Invalid(format!("input {} has not been set", port.label))),
            None => Ok(()),
        }
    }
}

pub(super) fn find<'a>(ports: &'a [Port], node: NodeId, kind: &str) -> Result<(usize, &'a Port)> {
    let found = ports.iter().enumerate().find(|(_, port)| port.node == node);
    found.ok_or_else(|| Error::Invalid(format!("node {} is not an {kind} of this graph", node.0)))
}

pub(super) fn check_type<T: Element>(port: &Port) -> Result<()> {
    if port.dtype != T::DTYPE {
        return Err(Error::Invalid(format!("{} is of {}, not {}", port.label, port.dtype, T::DTYPE)));
    }
    Ok(())
}

/// Kernels can't report a bad index, so it is caught here.
fn check_indices(limit: &IndexLimit, port: &Port, bytes: &[u8]) -> Result<()> {
    let IndexLimit { layout, rows, skips, .. } = limit;
    let size = port.dtype.block_bytes();
    for element in 0..layout.shape.elements() {
        let (_, at) = (0..4).fold((element, layout.offset), |(rest, at), axis| {
            (rest / layout.shape[axis], at + rest % layout.shape[axis] * layout.strides[axis])
        });
        let bytes = &bytes[at * size..][..size];
        let index = match port.dtype {
            DType::I64 => bytemuck::pod_read_unaligned::<i64>(bytes),
            _ => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
        };
        let is_allowed = usize::try_from(index).map_or(*skips && index == -1, |index| index < *rows);
        if !is_allowed {
            return Err(Error::Invalid(format!(
                "input {} holds the index {index}, but the rows are 0..{rows}",
                port.label
            )));
        }
    }
    Ok(())
}
