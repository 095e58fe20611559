//! Buffer types: plain descriptions of where a node's bytes live.

use std::{fmt, ops::Range};

use super::Shape;
use crate::DType;

/// Far more than any joined matrix has.
const MAX_SECTIONS: usize = 1024;

/// A device, by its position in the list that a [`Context`](crate::Context) was opened with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(pub usize);

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}", self.0)
    }
}

/// Where a node's bytes live.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BufferType {
    /// Main memory. The CPU computes on it.
    Host,
    /// A read-only window of a mapped file. The CPU computes straight from it.
    Mapped,
    /// One device's memory.
    Device(DeviceId),
    /// A whole copy on each of these devices.
    Mirrored(Vec<DeviceId>),
    /// Slices on several devices, each in its own type.
    Split(Split),
}

/// The direction in which a tensor is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SplitAxis {
    /// Each slice holds a range of every row: axis 0 is cut.
    Columns,
    /// Each slice holds whole rows: axis 1 is cut.
    Rows,
    /// Each slice holds whole matrices, such as experts: axis 2 is cut. Only a weight of three axes can be cut so.
    Matrices,
}

impl SplitAxis {
    /// The axis of the shape that is cut.
    pub fn index(self) -> usize {
        match self {
            Self::Columns => 0,
            Self::Rows => 1,
            Self::Matrices => 2,
        }
    }
}

/// One device's piece of a split tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// The device that holds it.
    pub device: DeviceId,
    /// The rows, columns or matrices that it holds.
    pub range: Range<usize>,
    /// The type that it is stored in, whatever the tensor's own.
    pub dtype: DType,
}

impl Slice {
    /// A slice holding `range` on `device`, as `dtype`.
    pub fn new(device: DeviceId, range: Range<usize>, dtype: DType) -> Self {
        Self { device, range, dtype }
    }
}

/// How a tensor is cut. The slices' ranges must cover the axis exactly once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    axis: SplitAxis,
    slices: Vec<Slice>,
    sections: usize,
    tensor_parallel: bool,
}

impl Split {
    /// A split along `axis`. Empty slices are dropped, so their devices hold and launch nothing.
    pub fn new(axis: SplitAxis, slices: impl IntoIterator<Item = Slice>) -> Self {
        let mut slices: Vec<_> = slices.into_iter().filter(|s| s.range.start != s.range.end).collect();
        slices.sort_by_key(|slice| slice.range.start);
        Self { axis, slices, sections: 1, tensor_parallel: false }
    }

    /// Takes the axis as `count` equal sections that are all cut alike, such as the three of a joined
    /// QKV matrix. The slices' ranges then cover one section, and each slice holds its range of every
    /// section, end to end.
    #[must_use]
    pub fn in_sections(mut self, count: usize) -> Self {
        self.sections = count;
        self
    }

    /// The number of sections: 1, unless [`in_sections`](Self::in_sections) says otherwise.
    pub fn sections(&self) -> usize {
        self.sections
    }

    /// Asks for `tensor` mode: results stay on the device that made them for as long as the graph's
    /// structure allows, where `row` mode gathers them after each matmul.
    #[must_use]
    pub fn tensor_parallel(mut self) -> Self {
        self.tensor_parallel = true;
        self
    }

    /// Whether [`tensor_parallel`](Self::tensor_parallel) was asked for.
    pub fn is_tensor_parallel(&self) -> bool {
        self.tensor_parallel
    }

    /// The direction of the cuts.
    pub fn axis(&self) -> SplitAxis {
        self.axis
    }

    /// The slices, in order along the axis.
    pub fn slices(&self) -> &[Slice] {
        &self.slices
    }

    pub(crate) fn slice_shape(&self, whole: Shape, slice: &Slice) -> Shape {
        whole.with(self.axis.index(), slice.range.len() * self.sections)
    }

    /// The ranges of the whole axis that a slice holds, in order.
    pub(crate) fn ranges(&self, whole: Shape, slice: &Slice) -> Vec<Range<usize>> {
        let len = whole[self.axis.index()] / self.sections;
        (0..self.sections)
            .map(|section| section * len + slice.range.start..section * len + slice.range.end)
            .collect()
    }

    fn check(&self, dtype: DType, shape: Shape) -> Result<(), String> {
        let len = shape[self.axis.index()];
        if !(1..=MAX_SECTIONS).contains(&self.sections) || !len.is_multiple_of(self.sections) {
            return Err(format!(
                "{shape} can't be cut in {} equal sections (at most {MAX_SECTIONS})",
                self.sections
            ));
        }
        if self.axis == SplitAxis::Matrices && (self.sections > 1 || shape[3] > 1) {
            return Err(format!("a cut between the matrices of {shape} needs three axes and one section"));
        }
        let len = len / self.sections;
        let end = self.slices.iter().try_fold(0, |next, slice| {
            (slice.range.start == next && slice.range.end > next).then_some(slice.range.end)
        });
        if end != Some(len) || self.slices.is_empty() {
            let ranges: Vec<_> = self.slices.iter().map(|slice| &slice.range).collect();
            return Err(format!("the slices {ranges:?} must cover 0..{len} of {shape} exactly once"));
        }
        self.slices.iter().try_for_each(|slice| {
            if slice.dtype != dtype && (slice.dtype.is_integer() || dtype.is_integer()) {
                return Err(format!("a tensor of {dtype} can't have a slice of {}", slice.dtype));
            }
            check_rows(slice.dtype, self.slice_shape(shape, slice))
                .map_err(|reason| format!("slice {:?}: {reason}", slice.range))
        })
    }
}

impl BufferType {
    /// Whether a tensor of this type and shape can live in this buffer type.
    pub(crate) fn check(&self, dtype: DType, shape: Shape) -> Result<(), String> {
        match self {
            Self::Split(split) => split.check(dtype, shape),
            Self::Mirrored(devices) => {
                if devices.is_empty() || (1..devices.len()).any(|i| devices[..i].contains(&devices[i])) {
                    return Err(format!("a mirror needs one or more different devices, not {devices:?}"));
                }
                check_rows(dtype, shape)
            }
            Self::Host | Self::Mapped | Self::Device(_) => check_rows(dtype, shape),
        }
    }

    /// Whether a graph can write into this buffer type, which it does a section at a time.
    pub(crate) fn check_writable(&self) -> Result<(), String> {
        if matches!(self, Self::Split(split) if split.axis == SplitAxis::Matrices) {
            return Err("only a weight can be cut between its matrices".into());
        }
        let Self::Split(Split { axis: SplitAxis::Columns, sections: 2.., slices, .. }) = self else {
            return Ok(());
        };
        match slices
            .iter()
            .find(|slice| slice.dtype.is_fp8() || slice.dtype.row_bytes(slice.range.len()).is_none())
        {
            Some(Slice { range, dtype, .. }) => Err(format!(
                "sections of {range:?} cut through blocks of {dtype}, so only a weight can have them"
            )),
            None => Ok(()),
        }
    }

    /// The devices that it names.
    pub(crate) fn devices(&self) -> Vec<DeviceId> {
        match self {
            Self::Host | Self::Mapped => Vec::new(),
            Self::Device(device) => vec![*device],
            Self::Mirrored(devices) => devices.clone(),
            Self::Split(split) => split.slices.iter().map(|slice| slice.device).collect(),
        }
    }
}

pub(super) fn check_size(shape: Shape) -> Result<(), String> {
    if shape.is_too_large() {
        return Err(format!("the shape {shape} has more than {} elements", Shape::MAX_ELEMENTS));
    }
    Ok(())
}

pub(super) fn check_rows(dtype: DType, shape: Shape) -> Result<(), String> {
    match dtype.row_bytes(shape[0]) {
        Some(_) => Ok(()),
        None => Err(format!(
            "{dtype} needs rows that are a multiple of {} long, but the shape is {shape}; {} would fit",
            dtype.block_len(),
            dtype.fitting(shape[0])
        )),
    }
}
