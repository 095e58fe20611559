//! The ops that move rows and change their type.

use std::ops::Range;

use crate::backend::cpu::crew::{Crew, Need, piece, take};
use crate::backend::cpu::view::{At, View};
use crate::dtype::{self, fp8};
use crate::sched::Operand;

const SIZES_AGREE: &str = "a row's bytes hold its values";

/// The row of a table that `index` names, if any.
fn row_named(index: i64, first_row: usize, table: &View) -> Option<usize> {
    usize::try_from(index).ok()?.checked_sub(first_row).filter(|&row| row < table.shape[1])
}

pub(super) fn get_rows(table: &View, indices: &View, first_row: usize, out: &View, crew: &mut Crew) {
    let len = table.shape[0];
    crew.rows::<u8>(out, len, |[i, a, b], bytes, _| {
        match row_named(indices.integer([a, b, 0], i), first_row, table) {
            Some(row) if table.dtype == out.dtype => bytes.copy_from_slice(table.bytes([row, a, b])),
            Some(row) => {
                dtype::decode(table.dtype, table.bytes([row, a, b]), len, bytemuck::cast_slice_mut(bytes))
                    .expect(SIZES_AGREE)
            }
            None => bytes.fill(0),
        }
    });
}

/// Threads share out the table's rows, not the values', so that the last of two equal indices always wins.
pub(super) fn set_rows(values: &View, indices: &View, first_row: usize, table: &View, crew: &mut Crew) {
    const RUN: usize = 16;
    let len = table.shape[0];
    let shares = if values.rows() * len < 1 << 16 { 1 } else { crew.threads() };
    crew.each(shares, |share, _| {
        for at @ [i, a, b] in (0..values.rows()).map(|row| values.at(row)) {
            let row = row_named(indices.integer(indices.repeated([a, b, 0]), i), first_row, table);
            if let Some(row) = row.filter(|row| row / RUN % shares == share) {
                // SAFETY: only this share has this row.
                let bytes = unsafe { table.bytes_mut([row, a, b], 0..table.row_bytes()) };
                dtype::encode(table.dtype, values.row(at), len, None, bytes).expect(SIZES_AGREE);
                dtype::mark_overflow(table.dtype, values.row(at), bytes);
            }
        }
    });
}

/// The rows and columns that are converted together. FP8 keeps its scales at the end of a row, and shares them
/// between rows.
fn patch(x: &Operand, out: &Operand) -> [usize; 2] {
    const COLUMNS: usize = 8192;
    let rows = if out.dtype.is_fp8() && x.dtype != out.dtype { fp8::TILE.min(x.rows()) } else { 1 };
    [rows, if x.dtype.is_fp8() || out.dtype.is_fp8() { x.shape[0] } else { x.shape[0].min(COLUMNS) }]
}

fn bytes_of(operand: &Operand, columns: usize) -> usize {
    operand.dtype.row_bytes(columns).expect("operands have whole blocks")
}

/// The bytes of one row of a patch's source, of its decoded values, and of its result.
fn scratch_bytes(x: &Operand, out: &Operand) -> [usize; 3] {
    let [rows, columns] = patch(x, out);
    [bytes_of(x, columns), 4 * rows * columns, rows * bytes_of(out, columns)]
}

pub(super) fn need(x: &Operand, out: &Operand) -> Need {
    Need::new(&[], &scratch_bytes(x, out).map(|bytes| bytes.div_ceil(4)))
}

pub(super) fn copy(x: &View, out: &View, crew: &mut Crew) {
    let ([height, width], sizes) = (patch(x, out), scratch_bytes(x, out));
    let across = x.shape[0].div_ceil(width);
    crew.each_small(x.rows().div_ceil(height) * across, height * width, |item, mut scratch| {
        let [gathered, values, converted] = sizes.map(|bytes| take::<u8>(&mut scratch, bytes));
        let (rows, columns) =
            (piece(item / across, height, x.rows()), piece(item % across, width, x.shape[0]));
        let (first, len) = (x.at(rows.start), columns.len());
        if x.dtype == out.dtype {
            // SAFETY: only this item has this patch.
            return unsafe { scatter(gather(x, first, &columns, gathered), out, first, columns.start) };
        }
        let converted = &mut converted[..rows.len() * bytes_of(out, len)];
        if x.dtype.is_integer() && out.dtype.is_integer() {
            let source = gather(x, first, &columns, gathered);
            resize_integers(source, x.dtype.block_bytes(), converted, out.dtype.block_bytes());
        } else {
            let values = &mut bytemuck::cast_slice_mut(values)[..rows.len() * len];
            for (row, values) in rows.clone().zip(values.chunks_exact_mut(len)) {
                dtype::decode(x.dtype, gather(x, x.at(row), &columns, gathered), len, values)
                    .expect(SIZES_AGREE);
            }
            dtype::encode(out.dtype, values, len, None, converted).expect(SIZES_AGREE);
        }
        for (row, bytes) in rows.zip(converted.chunks_exact(bytes_of(out, len))) {
            // SAFETY: only this item has this patch.
            unsafe { scatter(bytes, out, x.at(row), columns.start) };
        }
    });
}

/// Truncates or sign-extends little-endian integers, as `as` does.
fn resize_integers(from: &[u8], from_size: usize, to: &mut [u8], to_size: usize) {
    let kept = from_size.min(to_size);
    for (from, to) in from.chunks_exact(from_size).zip(to.chunks_exact_mut(to_size)) {
        to.fill(if from[from_size - 1] >= 0x80 { 0xff } else { 0 });
        to[..kept].copy_from_slice(&from[..kept]);
    }
}

/// Runs a body with the size of an element as a constant, which turns its copies into moves.
macro_rules! with_size {
    ($size:ident = $dtype:expr => $body:block) => { with_size!($size = $dtype => $body, 1 2 4 8) };
    ($size:ident = $dtype:expr => $body:block, $($bytes:literal)*) => {
        match $dtype.block_bytes() {
            $($bytes => {
                const $size: usize = $bytes;
                $body
            })*
            _ => unreachable!("quantised rows are dense"),
        }
    };
}

/// Some columns of a row as one run of bytes.
fn gather<'a>(x: &'a View, at: At, columns: &Range<usize>, buffer: &'a mut [u8]) -> &'a [u8] {
    if x.has_dense_rows() {
        return &x.bytes(at)[bytes_of(x, columns.start)..bytes_of(x, columns.end)];
    }
    let (bytes, buffer) = (x.bytes_from(at), &mut buffer[..bytes_of(x, columns.len())]);
    with_size!(SIZE = x.dtype => {
        for (column, element) in columns.clone().zip(buffer.as_chunks_mut::<SIZE>().0) {
            element.copy_from_slice(&bytes[column * x.strides[0]..][..SIZE]);
        }
    });
    buffer
}

/// Writes part of a row, from `first_column` on.
///
/// # Safety
/// Nothing else may use those elements of `out`.
unsafe fn scatter(row: &[u8], out: &View, at: At, first_column: usize) {
    if out.has_dense_rows() {
        let start = bytes_of(out, first_column);
        // SAFETY: the caller has the elements to itself.
        return unsafe { out.bytes_mut(at, start..start + row.len()) }.copy_from_slice(row);
    }
    with_size!(SIZE = out.dtype => {
        for (column, element) in (first_column..).zip(row.as_chunks::<SIZE>().0) {
            let start = column * out.strides[0];
            // SAFETY: as above.
            unsafe { out.bytes_mut(at, start..start + SIZE) }.copy_from_slice(element);
        }
    });
}
