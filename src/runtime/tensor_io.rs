//! Writes a logical tensor into its parts, converting each, and reads it back.
//!
//! Work goes in runs of rows, so memory use doesn't grow with the tensor.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use super::Tensor;
use super::tensor::Holder;
use crate::{BufferType, DType, Element, Error, Part, Result, dtype};

/// The values in one run of rows.
const RUN_VALUES: usize = 4 << 20;
/// FP8 shares scales among this many rows, so runs are multiples of it.
const RUN_ROWS: usize = 128;

/// The optional parts of [`Tensor::write_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct WriteOptions<'a> {
    /// How much each column of the source matters, for the quantisers. That is either one list for all its
    /// matrices, or a list for each along axis 2, end to end.
    pub importance: Option<&'a [f32]>,
    /// Row `i` of the tensor is row `row_order[i]` of the source.
    pub row_order: Option<&'a [usize]>,
    /// Column `i` of the tensor is column `column_order[i]` of the source.
    pub column_order: Option<&'a [usize]>,
}

/// The whole tensor, as the caller has it.
struct Source<'a> {
    dtype: DType,
    bytes: &'a [u8],
    row_len: usize,
    row_bytes: usize,
    /// The length of axis 1.
    rows: usize,
    options: WriteOptions<'a>,
}

impl Tensor {
    /// Fills the tensor from its contents in `dtype`, converting each part to its own type on all cores.
    pub fn write(&self, dtype: DType, bytes: &[u8]) -> Result<()> {
        self.write_with(dtype, bytes, WriteOptions::default())
    }

    /// As [`write`](Self::write), from numbers.
    pub fn write_values<T: Element>(&self, values: &[T]) -> Result<()> {
        self.write(T::DTYPE, bytemuck::cast_slice(values))
    }

    /// As [`write`](Self::write), with importance or in another order.
    pub fn write_with(&self, dtype: DType, bytes: &[u8], options: WriteOptions<'_>) -> Result<()> {
        let shape = self.spec().shape;
        let row_bytes = self.logical_row_bytes(dtype)?;
        self.check_len(bytes.len(), row_bytes * shape.rows(), dtype)?;
        if options
            .importance
            .is_some_and(|importance| ![shape[0], shape[0] * shape[2]].contains(&importance.len()))
        {
            return Err(
                self.invalid(format!("its importance needs one value for each of {} columns", shape[0]))
            );
        }
        for (order, len) in [(options.column_order, shape[0]), (options.row_order, shape[1])] {
            if order.is_some_and(|order| !is_permutation(order, len)) {
                return Err(self.invalid(format!("an order must hold each of 0..{len} once")));
            }
        }
        let source = Source { dtype, bytes, row_len: shape[0], row_bytes, rows: shape[1], options };
        let by_matrix = options.importance.is_some_and(|importance| importance.len() > shape[0]);
        self.parts().iter().enumerate().try_for_each(|(index, part)| {
            self.fill_part(index, by_matrix, |rows| {
                source.converted(part, rows.clone()).map_err(|error| match error {
                    Error::Invalid(reason) => match (part.row(rows.start).1, part.column(0)) {
                        (0, 0) => self.invalid(reason),
                        (row, column) => {
                            self.invalid(format!("counting from row {row}, column {column}: {reason}"))
                        }
                    },
                    other => other,
                })
            })
        })
    }

    /// The whole tensor in `dtype`, whatever its buffer type.
    pub fn read(&self, dtype: DType) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.logical_row_bytes(dtype)? * self.spec().shape.rows())?;
        self.read_into(dtype, &mut bytes)?;
        Ok(bytes)
    }

    /// As [`read`](Self::read), as numbers.
    pub fn read_values<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = zeroed(self.spec().shape.elements())?;
        self.read_into(T::DTYPE, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Fills one of the [`parts`](Self::parts) from bytes in its own type and ggml's layout.
    pub fn write_part(&self, index: usize, bytes: &[u8]) -> Result<()> {
        let part = self.part(index)?;
        let row_bytes = part.plain_row_bytes();
        self.check_len(bytes.len(), row_bytes * part.shape.rows(), part.dtype)?;
        self.fill_part(index, false, |rows| Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].into()))
    }

    /// One of the [`parts`](Self::parts), in its own type and ggml's layout.
    pub fn read_part(&self, index: usize) -> Result<Vec<u8>> {
        let part = self.part(index)?;
        match self.read_rows(index, 0..part.shape.rows())? {
            Cow::Owned(bytes) => Ok(bytes),
            Cow::Borrowed(mapped) => {
                let mut bytes = zeroed(mapped.len())?;
                bytes.copy_from_slice(mapped);
                Ok(bytes)
            }
        }
    }

    fn part(&self, index: usize) -> Result<&Part> {
        let parts = self.parts();
        parts
            .get(index)
            .ok_or_else(|| self.invalid(format!("it has {} parts, and no part {index}", parts.len())))
    }

    fn logical_row_bytes(&self, dtype: DType) -> Result<usize> {
        let row_len = self.spec().shape[0];
        dtype
            .row_bytes(row_len)
            .ok_or_else(|| self.invalid(format!("{dtype} can't hold its rows of {row_len}")))
    }

    fn check_len(&self, given: usize, needed: usize, dtype: DType) -> Result<()> {
        if given != needed {
            return Err(self.invalid(format!("it takes {needed} bytes of {dtype}, not {given}")));
        }
        Ok(())
    }

    /// Writes a part in its [`runs`]. `plain` gives a run of its rows in ggml's layout.
    fn fill_part<'a>(
        &self,
        index: usize,
        by_matrix: bool,
        plain: impl Fn(Range<usize>) -> Result<Cow<'a, [u8]>>,
    ) -> Result<()> {
        let part = &self.parts()[index];
        let Holder::Arena(arena, offset) = &self.0.holders[index] else {
            return Err(self.invalid("it is in a mapped file, which is read-only"));
        };
        let device = &self.0.context.0.devices[part.device.0];
        let (plain_row, stored_row) = (part.plain_row_bytes(), part.stored_row_bytes());
        for rows in runs(part, by_matrix) {
            let mut bytes = plain(rows.clone())?;
            if part.packed.is_some() {
                let mut packed = zeroed(rows.len() * stored_row)?;
                let pieces =
                    bytes.par_chunks(RUN_ROWS * plain_row).zip(packed.par_chunks_mut(RUN_ROWS * stored_row));
                pieces.for_each(|(plain, packed)| device.pack_rows(part.dtype, part.shape[0], plain, packed));
                bytes = packed.into();
            }
            arena.memory.write().write(offset + rows.start * stored_row, &bytes)?;
        }
        self.mark_written(index);
        Ok(())
    }

    /// A run of a part's rows, in ggml's layout.
    fn read_rows(&self, index: usize, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        self.check_written(index)?;
        let part = &self.parts()[index];
        let range = rows.start * part.stored_row_bytes()..rows.end * part.stored_row_bytes();
        let (arena, offset) = match &self.0.holders[index] {
            _ if range.is_empty() => return Ok(Cow::default()),
            Holder::Mapped(bytes) => return Ok(bytes[range].into()),
            Holder::Arena(arena, offset) => (arena, offset),
        };
        let mut stored = zeroed(range.len())?;
        arena.memory.read().read(offset + range.start, &mut stored)?;
        if part.packed.is_none() {
            return Ok(stored.into());
        }
        let mut plain = zeroed(rows.len() * part.plain_row_bytes())?;
        self.0.context.0.devices[part.device.0].unpack_rows(part.dtype, part.shape[0], &stored, &mut plain);
        Ok(plain.into())
    }

    fn read_into(&self, dtype: DType, out: &mut [u8]) -> Result<()> {
        let (shape, row_bytes) = (self.spec().shape, self.logical_row_bytes(dtype)?);
        let count = if let Some(BufferType::Split(_)) = self.spec().buffer { self.parts().len() } else { 1 };
        let parts = &self.parts()[..count];
        let Some(places) =
            parts.iter().map(|part| byte_ranges(dtype, shape[0], part)).collect::<Option<Vec<_>>>()
        else {
            // The cuts go through blocks of the type asked for.
            return dtype::convert(DType::F32, &self.read(DType::F32)?, dtype, shape[0], None, out);
        };
        for (index, (part, places)) in parts.iter().zip(places).enumerate() {
            for rows in runs(part, false) {
                let (stored, len) = (self.read_rows(index, rows.clone())?, places[0].len());
                let mut converted = zeroed(rows.len() * places.len() * len)?;
                dtype::convert(part.dtype, &stored, dtype, part.shape[0], None, &mut converted)?;
                let starts =
                    rows.map(|row| part.row(row)).map(|(matrix, row)| (matrix * shape[1] + row) * row_bytes);
                let starts = starts.flat_map(|start| places.iter().map(move |place| start + place.start));
                starts
                    .zip(converted.chunks(len))
                    .for_each(|(start, bytes)| out[start..][..len].copy_from_slice(bytes));
            }
        }
        Ok(())
    }
}

impl<'a> Source<'a> {
    /// A run of a part's rows, in the part's type.
    fn converted(&self, part: &Part, rows: Range<usize>) -> Result<Cow<'a, [u8]>> {
        let order = self.options.column_order;
        let columns =
            || (0..part.shape[0]).map(|at| order.map_or(part.column(at), |order| order[part.column(at)]));
        let (dtype, bytes) = match byte_ranges(self.dtype, self.row_len, part).filter(|_| order.is_none()) {
            Some(places) => (self.dtype, self.gather(part, rows.clone(), &places)?),
            None => self.pick(part, rows.clone(), &columns().collect::<Vec<_>>())?,
        };
        if dtype == part.dtype {
            return Ok(bytes);
        }
        let importance: Option<Vec<f32>> = self.options.importance.map(|all| {
            let own = &all[part.row(rows.start).0 * self.row_len % all.len()..];
            columns().map(|at| own[at]).collect()
        });
        let mut converted = zeroed(rows.len() * part.plain_row_bytes())?;
        dtype::convert(dtype, &bytes, part.dtype, part.shape[0], importance.as_deref(), &mut converted)?;
        Ok(converted.into())
    }

    /// The bytes at `places` in the source rows behind a run of a part's rows.
    fn gather(&self, part: &Part, rows: Range<usize>, places: &[Range<usize>]) -> Result<Cow<'a, [u8]>> {
        let starts = rows.clone().map(|row| {
            let (matrix, row) = part.row(row);
            (matrix * self.rows + self.options.row_order.map_or(row, |order| order[row])) * self.row_bytes
        });
        let starts = starts.flat_map(|start| places.iter().map(move |place| start + place.start));
        let (first, len, count) =
            (starts.clone().next().unwrap_or(0), places[0].len(), rows.len() * places.len());
        if starts.clone().eq((first..).step_by(len).take(count)) {
            return Ok(self.bytes[first..][..count * len].into());
        }
        let mut bytes = zeroed(count * len)?;
        bytes
            .chunks_mut(len)
            .zip(starts)
            .for_each(|(to, start)| to.copy_from_slice(&self.bytes[start..][..len]));
        Ok(bytes.into())
    }

    /// Single columns of those rows, which takes decoding them if they are quantised.
    fn pick(&self, part: &Part, rows: Range<usize>, columns: &[usize]) -> Result<(DType, Cow<'a, [u8]>)> {
        let dtype = if self.dtype.is_quantized() { DType::F32 } else { self.dtype };
        let size = dtype.block_bytes();
        let stored = self.gather(part, rows.clone(), std::slice::from_ref(&(0..self.row_bytes)))?;
        let mut whole = zeroed(rows.len() * self.row_len * size)?;
        dtype::convert(self.dtype, &stored, dtype, self.row_len, None, &mut whole)?;
        let mut picked = zeroed(rows.len() * columns.len() * size)?;
        let pairs = picked.par_chunks_mut(columns.len() * size).zip(whole.par_chunks(self.row_len * size));
        pairs.for_each(|(to, from)| {
            to.chunks_mut(size)
                .zip(columns)
                .for_each(|(to, at)| to.copy_from_slice(&from[at * size..][..size]));
        });
        Ok((dtype, picked.into()))
    }
}

/// A part's rows in runs, none of which crosses from one matrix into the next if FP8 could notice, or `by_matrix`.
fn runs(part: &Part, by_matrix: bool) -> impl Iterator<Item = Range<usize>> + use<> {
    let all = if part.bytes() == 0 { 0 } else { part.shape.rows() };
    let group = if by_matrix || part.dtype.is_fp8() { part.shape[1] } else { all }.max(1);
    let len = RUN_VALUES.div_ceil(part.shape[0].max(1)).next_multiple_of(RUN_ROWS);
    (0..all).step_by(group).flat_map(move |first| {
        (first..first + group).step_by(len).map(move |start| start..(start + len).min(first + group))
    })
}

/// The bytes of a row that hold a part's columns and nothing else, if there are such.
fn byte_ranges(dtype: DType, row_len: usize, part: &Part) -> Option<Vec<Range<usize>>> {
    if dtype.is_fp8() && part.columns[0].len() != row_len {
        return None;
    }
    part.columns
        .iter()
        .map(|range| Some(dtype.row_bytes(range.start)?..dtype.row_bytes(range.end)?))
        .collect()
}

fn is_permutation(order: &[usize], len: usize) -> bool {
    let mut seen = vec![false; order.len()];
    order.len() == len && order.iter().all(|&at| at < len && !std::mem::replace(&mut seen[at], true))
}

fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>()) as u64;
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory { device: "cpu".into(), bytes })
}
