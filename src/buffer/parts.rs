//! The separately stored parts of a tensor: one, one per mirror, or one per slice.

use std::ops::Range;

use crate::{BufferType, DType, DeviceId, Role, Shape, SplitAxis, TensorSpec};

/// What one device holds of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The device.
    pub device: DeviceId,
    /// The type that it is stored in.
    pub dtype: DType,
    /// Its own shape.
    pub shape: Shape,
    /// The tensor's columns that it holds: ranges of one length, which it has end to end.
    pub columns: Vec<Range<usize>>,
    /// The same for its rows, along axis 1.
    pub rows: Vec<Range<usize>>,
    /// The tensor's matrices that it holds, along axis 2.
    pub matrices: Range<usize>,
    /// The size of a row in the device's own layout, if it has one for this type.
    pub(crate) packed: Option<usize>,
}

impl Part {
    /// The memory that it takes, before alignment.
    pub fn bytes(&self) -> usize {
        self.stored_row_bytes() * self.shape.rows()
    }

    /// The tensor's column that is this part's column `at`.
    pub(crate) fn column(&self, at: usize) -> usize {
        nth(&self.columns, at)
    }

    /// For this part's row `at`: which of the tensor's matrices it is in, and which row of that it is.
    pub(crate) fn row(&self, at: usize) -> (usize, usize) {
        (self.matrices.start + at / self.shape[1], nth(&self.rows, at % self.shape[1]))
    }

    pub(crate) fn plain_row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.shape[0]).unwrap_or(0)
    }

    pub(crate) fn stored_row_bytes(&self) -> usize {
        self.packed.unwrap_or_else(|| self.plain_row_bytes())
    }
}

fn nth(ranges: &[Range<usize>], at: usize) -> usize {
    ranges[at / ranges[0].len()].start + at % ranges[0].len()
}

/// The parts of something of this type and shape that lives in `buffer`, in ggml's layout.
pub(crate) fn parts_in(buffer: &BufferType, dtype: DType, shape: Shape, host: DeviceId) -> Vec<Part> {
    let all = |axis: usize| std::iter::once(0..shape[axis]).collect();
    let whole = |device| Part {
        device,
        dtype,
        shape,
        columns: all(0),
        rows: all(1),
        matrices: 0..shape[2],
        packed: None,
    };
    match buffer {
        BufferType::Host | BufferType::Mapped => vec![whole(host)],
        BufferType::Device(device) => vec![whole(*device)],
        BufferType::Mirrored(devices) => devices.iter().copied().map(whole).collect(),
        BufferType::Split(split) => {
            let parts = split.slices().iter().map(|slice| {
                let mut part = Part {
                    dtype: slice.dtype,
                    shape: split.slice_shape(shape, slice),
                    ..whole(slice.device)
                };
                match split.axis() {
                    SplitAxis::Columns => part.columns = split.ranges(shape, slice),
                    SplitAxis::Rows => part.rows = split.ranges(shape, slice),
                    SplitAxis::Matrices => part.matrices = slice.range.clone(),
                }
                part
            });
            parts.collect()
        }
    }
}

/// The parts of a stored tensor. `packed_row_bytes` gives a device's own row size for a part.
pub(crate) fn stored_parts(
    spec: &TensorSpec,
    host: DeviceId,
    packed_row_bytes: impl Fn(&Part) -> Option<usize>,
) -> Vec<Part> {
    let buffer = spec.buffer.as_ref().unwrap_or(&BufferType::Device(DeviceId(0)));
    let mut parts = parts_in(buffer, spec.dtype, spec.shape, host);
    // Kernels write state in ggml's layout, and a mapped file can't be rewritten.
    if spec.role != Role::State && *buffer != BufferType::Mapped {
        parts.iter_mut().for_each(|part| part.packed = packed_row_bytes(part));
    }
    parts
}
