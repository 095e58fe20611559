//! Descriptions of the tensors that a case reads and writes. A case's name is made from them.

use std::fmt;

use super::values::Values;
use crate::{DType, Shape, SplitAxis};

#[derive(Clone)]
pub(super) struct Source {
    pub dtype: DType,
    pub shape: Shape,
    pub strides: Strides,
    pub home: Home,
    pub values: Values,
    /// Rows from this one on, along axis 1, hold poison, as a cache's unused tail may.
    pub used_rows: Option<usize>,
    /// Whether the graph writes into it, so that it is compared afterwards.
    pub is_written: bool,
}

/// How a source lies in the tensor behind it. Whatever it doesn't cover holds poison.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Strides {
    Dense,
    /// With a margin along every axis that keeps plain numbers aligned for wide loads.
    Padded,
    /// With a margin that leaves rows aligned only to their elements.
    Misaligned,
    /// With axes 1 and 2 swapped, as the heads of a KV cache are.
    Permuted,
    /// With axes 0 and 1 swapped, so that rows aren't contiguous.
    Transposed,
}

impl Strides {
    pub const UNUSUAL: [Self; 4] = [Self::Padded, Self::Misaligned, Self::Permuted, Self::Transposed];
}

#[derive(Clone, PartialEq)]
pub(super) enum Home {
    /// In ggml's layout on the main device, between guard bytes.
    State,
    /// On the main device, which may repack it.
    Weight,
    /// A weight whose reference keeps the values from before they were quantised.
    Unrounded,
    /// A weight with a copy on each of the case's devices.
    Mirrored,
    Input,
    Split(Cut),
}

/// Slices of unequal size, one on each of the case's devices.
#[derive(Clone, PartialEq)]
pub(super) struct Cut {
    pub axis: SplitAxis,
    pub types: Vec<DType>,
    /// Cuts fall at multiples of this.
    pub grain: usize,
    pub tensor_parallel: bool,
}

/// An `f32` source.
pub(super) fn floats(shape: impl Into<Shape>) -> Source {
    source(DType::F32, shape)
}

/// A dense source of ordinary values, between guard bytes.
pub(super) fn source(dtype: DType, shape: impl Into<Shape>) -> Source {
    Source {
        dtype,
        shape: shape.into(),
        strides: Strides::Dense,
        home: Home::State,
        values: Values::Uneven(if dtype.is_integer() { 1000.0 } else { 1.0 }),
        used_rows: None,
        is_written: false,
    }
}

/// A weight whose products with ordinary values are of ordinary size.
pub(super) fn matrix(dtype: DType, shape: impl Into<Shape>) -> Source {
    let shape = shape.into();
    source(dtype, shape).home(Home::Weight).values(Values::Uneven((shape[0] as f32).sqrt().recip()))
}

/// An input of consecutive positions.
pub(super) fn positions(first: usize, count: usize) -> Source {
    source(DType::I32, [count]).home(Home::Input).values(Values::Counting(first))
}

impl Source {
    pub fn strides(self, strides: Strides) -> Self {
        Self { strides, ..self }
    }

    pub fn home(self, home: Home) -> Self {
        Self { home, ..self }
    }

    pub fn values(self, values: Values) -> Self {
        Self { values, ..self }
    }

    pub fn used_rows(self, rows: usize) -> Self {
        Self { used_rows: Some(rows), ..self }
    }

    pub fn written(self) -> Self {
        Self { is_written: true, ..self }
    }

    /// Cuts it for `row` mode. Columns are cut between blocks, and rows anywhere.
    pub fn split(self, axis: SplitAxis, types: &[DType]) -> Self {
        let grain = if axis == SplitAxis::Columns { widest_block(types) } else { 1 };
        self.cut(Cut { axis, types: types.to_vec(), grain, tensor_parallel: false })
    }

    /// Cuts it for `tensor` mode. Sources with the same number of grains are cut in the same proportions.
    pub fn parallel(self, axis: SplitAxis, types: &[DType], grain: usize) -> Self {
        self.cut(Cut { axis, types: types.to_vec(), grain, tensor_parallel: true })
    }

    fn cut(self, cut: Cut) -> Self {
        Self { dtype: DType::F32, home: Home::Split(cut), ..self }
    }

    pub fn slices(&self) -> Option<&Cut> {
        if let Home::Split(cut) = &self.home { Some(cut) } else { None }
    }
}

/// The longest block among `types`, of which the others are divisors.
pub(super) fn widest_block(types: &[DType]) -> usize {
    types.iter().map(|dtype| dtype.block_len()).max().unwrap_or(1)
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = self.slices().map_or(std::slice::from_ref(&self.dtype), |cut| &cut.types);
        let types: Vec<_> = types.iter().map(|dtype| dtype.name()).collect();
        write!(f, "{}{}", types.join("+"), self.shape.to_string().replace(' ', ""))?;
        f.write_str(match self.strides {
            Strides::Dense => "",
            Strides::Padded => " padded",
            Strides::Misaligned => " misaligned",
            Strides::Permuted => " permuted",
            Strides::Transposed => " transposed",
        })?;
        f.write_str(match &self.home {
            Home::State => "",
            Home::Weight => " weight",
            Home::Unrounded => " unrounded",
            Home::Mirrored => " mirrored",
            Home::Input => " input",
            Home::Split(Cut { axis: SplitAxis::Rows, .. }) => " by rows",
            Home::Split(Cut { axis: SplitAxis::Matrices, .. }) => " by matrices",
            Home::Split(_) => " by columns",
        })?;
        self.values.fmt(f)?;
        self.used_rows.map_or(Ok(()), |rows| write!(f, " {rows} used"))
    }
}
