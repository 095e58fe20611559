//! Turns a source into stored bytes and a node: once for the devices under test, once for the reference.

use std::ops::Range;

use super::source::{Cut, Home, Source, Strides};
use super::values::Random;
use crate::{
    BufferType, DType, DeviceId, Graph, NodeId, Result, Role, Shape, Slice, Split, TensorSpec, dtype,
};

/// NaN in every float type and scale, and -1 in every integer.
const POISON: u8 = 0xFF;
/// An odd multiple of 16, so that an operand has no more alignment than is promised.
const GUARD: usize = 272;

/// A stored tensor, with what each of its parts holds before the run.
#[derive(Clone)]
pub(super) struct Stored {
    pub spec: TensorSpec,
    pub parts: Vec<Vec<u8>>,
    pub written: Written,
}

/// What a run may change of a stored tensor.
#[derive(Clone)]
pub(super) enum Written {
    Nothing,
    Window(Window),
    Everything,
}

/// Where a source's bytes are in the tensor behind it, as pieces of one size in the source's order.
#[derive(Clone)]
pub(super) struct Window {
    dtype: DType,
    row_len: usize,
    piece: usize,
    starts: Vec<usize>,
    /// The size of the tensor.
    total: usize,
}

impl Window {
    /// The whole tensor, with `bytes` in the window and poison around it.
    fn scatter(&self, bytes: &[u8]) -> Vec<u8> {
        let mut whole = vec![POISON; self.total];
        for (&start, piece) in self.starts.iter().zip(bytes.chunks(self.piece)) {
            whole[start..][..self.piece].copy_from_slice(piece);
        }
        whole
    }

    fn gather(&self, whole: &[u8]) -> Vec<u8> {
        self.starts.iter().flat_map(|&start| &whole[start..][..self.piece]).copied().collect()
    }

    pub fn values(&self, whole: &[u8]) -> Result<Vec<f32>> {
        decode(self.dtype, &self.gather(whole), self.row_len)
    }

    /// What the whole tensor would be if nothing outside the window had changed.
    pub fn with_guards_intact(&self, whole: &[u8]) -> Vec<u8> {
        self.scatter(&self.gather(whole))
    }

    fn between_guards(mut self) -> Self {
        self.starts.iter_mut().for_each(|start| *start += GUARD);
        self.total += 2 * GUARD;
        self
    }
}

/// The tensor behind a source, and the views that lead from it to the source.
struct Backing {
    shape: Shape,
    order: [usize; 4],
    /// By axis of the backing tensor: what comes before the source.
    margins: [usize; 4],
}

impl Backing {
    fn of(source: &Source) -> Self {
        let order = match source.strides {
            Strides::Permuted => [0, 2, 1, 3],
            Strides::Transposed => [1, 0, 2, 3],
            _ => [0, 1, 2, 3],
        };
        let dtype = source.dtype;
        let has_whole_rows = dtype.is_fp8() || (dtype.is_quantized() && source.home != Home::State);
        let (before, after) = match source.strides {
            Strides::Padded | Strides::Misaligned if has_whole_rows => ([0, 1, 1, 0], [0, 2, 0, 0]),
            Strides::Padded => ([dtype.block_len().max(16), 1, 1, 0], [0, 2, 0, 0]),
            Strides::Misaligned => ([dtype.block_len(), 1, 0, 0], [2 * dtype.block_len(), 0, 1, 0]),
            _ => ([0; 4], [0; 4]),
        };
        let dims: [usize; 4] =
            std::array::from_fn(|axis| before[axis] + source.shape[order[axis]] + after[axis]);
        Self { shape: dims.into(), order, margins: before }
    }

    fn window(&self, source: &Source) -> Window {
        let (dtype, shape) = (source.dtype, source.shape);
        let piece_len = if self.order[0] == 0 { shape[0] } else { 1 };
        let backing_row = row_bytes(dtype, self.shape[0]);
        let starts = (0..shape.elements()).step_by(piece_len).map(|element| {
            let at = coordinates(shape, element);
            let [column, i, j, k] = std::array::from_fn(|axis| self.margins[axis] + at[self.order[axis]]);
            ((k * self.shape[2] + j) * self.shape[1] + i) * backing_row + row_bytes(dtype, column)
        });
        Window {
            dtype,
            row_len: shape[0],
            piece: row_bytes(dtype, piece_len),
            starts: starts.collect(),
            total: backing_row * self.shape.rows(),
        }
    }

    fn view(&self, graph: &mut Graph, mut node: NodeId, source: &Source) -> Result<NodeId> {
        if self.order != [0, 1, 2, 3] {
            return graph.permute(node, self.order);
        }
        for axis in (0..4).filter(|&axis| self.shape[axis] != source.shape[axis]) {
            node = graph.narrow(node, axis, self.margins[axis]..self.margins[axis] + source.shape[axis])?;
        }
        Ok(node)
    }
}

/// One graph, and two sets of tensors to run it over.
pub(super) struct Operands<'a> {
    pub graph: Graph,
    pub tested: Vec<Stored>,
    /// Nothing is split here, so the reference owes nothing to the passes that handle splits.
    pub reference: Vec<Stored>,
    pub inputs: Vec<(NodeId, Vec<u8>)>,
    devices: &'a [DeviceId],
    random: Random,
}

impl<'a> Operands<'a> {
    pub fn new(devices: &'a [DeviceId], seed: u64) -> Self {
        let (tested, reference, inputs) = Default::default();
        Self { graph: Graph::new(), tested, reference, inputs, devices, random: Random(seed) }
    }

    pub fn add(&mut self, name: &str, source: &Source) -> Result<NodeId> {
        let values = source.values.generate(source.shape, &mut self.random);
        if let Some(cut) = source.slices() {
            return self.add_split(name, source, cut, values);
        }
        let mut bytes = encode(source.dtype, &values, source.shape[0])?;
        let rows = bytes.chunks_mut(row_bytes(source.dtype, source.shape[0])).enumerate();
        rows.filter(|(row, _)| source.used_rows.is_some_and(|used| row % source.shape[1] >= used))
            .for_each(|(_, row)| row.fill(POISON));

        let backing = Backing::of(source);
        let window = backing.window(source);
        let node = match source.home {
            Home::State => {
                let storage = self.add_guarded(name, window, &bytes, source.is_written)?;
                self.graph.alias(storage, GUARD, source.dtype, backing.shape)?
            }
            Home::Input => {
                let node = self.graph.input(name, source.dtype, backing.shape)?;
                self.inputs.push((node, window.scatter(&bytes)));
                node
            }
            _ => {
                let spec = TensorSpec::new(name, source.dtype, backing.shape);
                self.add_weight(spec, &source.home, window.scatter(&bytes), &values)?
            }
        };
        backing.view(&mut self.graph, node, source)
    }

    /// Has a node write its result over poison, between guard bytes.
    pub fn bind(&mut self, node: NodeId) -> Result<()> {
        let result = super::source::source(self.graph.dtype(node)?, self.graph.shape(node)?);
        let storage = self.add_guarded("the result", Backing::of(&result).window(&result), &[], true)?;
        self.graph.bind(node, storage, GUARD)
    }

    fn on_main_device(&self, spec: TensorSpec) -> TensorSpec {
        spec.with_buffer(BufferType::Device(self.devices[0]))
    }

    fn add_guarded(&mut self, name: &str, window: Window, bytes: &[u8], is_written: bool) -> Result<NodeId> {
        let window = window.between_guards();
        let spec = TensorSpec::new(name, DType::I8, [window.total]).with_role(Role::State);
        let parts = vec![window.scatter(bytes)];
        let written = if is_written { Written::Window(window) } else { Written::Nothing };
        let stored = Stored { spec: spec.clone(), parts, written };
        self.tested.push(Stored { spec: self.on_main_device(spec.clone()), ..stored.clone() });
        self.reference.push(stored);
        self.graph.tensor(spec)
    }

    fn add_weight(
        &mut self,
        spec: TensorSpec,
        home: &Home,
        bytes: Vec<u8>,
        values: &[f32],
    ) -> Result<NodeId> {
        let constant = |spec, parts| Stored { spec, parts, written: Written::Nothing };
        self.reference.push(if *home == Home::Unrounded {
            let exact = TensorSpec::new(&spec.name, DType::F32, spec.shape);
            constant(exact, vec![bytemuck::cast_slice(values).to_vec()])
        } else {
            constant(spec.clone(), vec![bytes.clone()])
        });
        let weight = if *home == Home::Mirrored {
            let mirrors = BufferType::Mirrored(self.devices.to_vec());
            constant(spec.clone().with_buffer(mirrors), vec![bytes; self.devices.len()])
        } else {
            constant(self.on_main_device(spec.clone()), vec![bytes])
        };
        // A device keeps its weights side by side, in the order given.
        let [before, after] = ["before", "after"].map(|side| {
            let guard = TensorSpec::new(format!("the guard {side} {}", spec.name), DType::I8, [256]);
            constant(self.on_main_device(guard), vec![vec![POISON; 256]])
        });
        self.tested.extend([before, weight, after]);
        self.graph.tensor(spec)
    }

    fn add_split(&mut self, name: &str, source: &Source, cut: &Cut, mut values: Vec<f32>) -> Result<NodeId> {
        let (shape, axis) = (source.shape, cut.axis.index());
        let ranges = unequal_ranges(shape[axis], cut.grain, cut.types.len());
        let (mut slices, mut parts) = (Vec::new(), Vec::new());
        for ((range, &dtype), &device) in ranges.into_iter().zip(&cut.types).zip(self.devices) {
            parts.push(round_slice(&mut values, shape, axis, &range, dtype)?);
            slices.push(Slice::new(device, range, dtype));
        }
        let split = Split::new(cut.axis, slices);
        let split = if cut.tensor_parallel { split.tensor_parallel() } else { split };

        let (role, written) = if source.is_written {
            (Role::State, Written::Everything)
        } else {
            (Role::Matrix, Written::Nothing)
        };
        let spec = TensorSpec::new(name, DType::F32, shape).with_role(role);
        // What is written must be rounded alike on both sides, so such a source has one type.
        let dtype = if source.is_written { cut.types[0] } else { DType::F32 };
        self.reference.push(Stored {
            spec: TensorSpec::new(name, dtype, shape).with_role(role),
            parts: vec![encode(dtype, &values, shape[0])?],
            written: written.clone(),
        });
        self.tested.push(Stored { spec: spec.clone().with_buffer(BufferType::Split(split)), parts, written });
        self.graph.tensor(spec)
    }
}

/// `count` ranges that cover `len`, each of one grain or more. The last takes any part of a grain.
fn unequal_ranges(len: usize, grain: usize, count: usize) -> Vec<Range<usize>> {
    let spare = (len / grain).saturating_sub(count);
    let edge = |index: usize| match index {
        0 => 0,
        _ if index == count => len,
        _ => (index + spare * (index + 5) / 9) * grain,
    };
    (0..count).map(|index| edge(index)..edge(index + 1)).collect()
}

/// Encodes a slice of `values`, and replaces it with what those bytes stand for.
fn round_slice(
    values: &mut [f32],
    shape: Shape,
    axis: usize,
    range: &Range<usize>,
    dtype: DType,
) -> Result<Vec<u8>> {
    let (step, row_len) =
        (shape.dims()[..axis].iter().product::<usize>(), if axis == 0 { range.len() } else { shape[0] });
    let run = range.start * step..range.end * step;
    let runs = values.chunks(step * shape[axis]).map(|whole| &whole[run.clone()]);
    let bytes = encode(dtype, &runs.collect::<Vec<_>>().concat(), row_len)?;
    let rounded = decode(dtype, &bytes, row_len)?;
    for (whole, rounded) in values.chunks_mut(step * shape[axis]).zip(rounded.chunks(run.len())) {
        whole[run.clone()].copy_from_slice(rounded);
    }
    Ok(bytes)
}

fn coordinates(shape: Shape, mut element: usize) -> [usize; 4] {
    shape.dims().map(|len| {
        let at = element % len;
        element /= len;
        at
    })
}

/// A length that the type can't hold gives 0, and `encode` has refused it by then.
fn row_bytes(dtype: DType, len: usize) -> usize {
    dtype.row_bytes(len).unwrap_or(0)
}

fn encode(dtype: DType, values: &[f32], row_len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; values.len() / row_len * row_bytes(dtype, row_len)];
    dtype::encode_or_imitate(dtype, values, row_len, &mut bytes)?;
    Ok(bytes)
}

pub(super) fn decode(dtype: DType, bytes: &[u8], row_len: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; bytes.len() / row_bytes(dtype, row_len) * row_len];
    dtype::decode(dtype, bytes, row_len, &mut values)?;
    Ok(values)
}
