//! Operands at their addresses.

use std::ops::{Deref, Range};
use std::slice;

use super::kernels::Rows;
use crate::backend::Buffers;
use crate::buffer::Space;
use crate::sched::Operand;
use crate::{DType, Error, Result};

/// A row's place along axes 1, 2 and 3.
pub(super) type At = [usize; 3];

/// An operand whose bytes the executor keeps alive, and free of other use, whenever its program runs.
///
/// No output overlaps a source, so reading a source is safe.
pub(super) struct View {
    operand: Operand,
    address: usize,
    row_bytes: usize,
}

impl Deref for View {
    type Target = Operand;

    fn deref(&self) -> &Operand {
        &self.operand
    }
}

impl View {
    pub fn new(operand: &Operand, buffers: &Buffers) -> Result<Self> {
        let Operand { dtype, shape, strides, .. } = *operand;
        let refuse = |fault: &str| Error::Schedule(format!("a {dtype} operand of shape {shape:?} {fault}"));
        let address = buffers.span(operand)?.address_in(Space::Host)? as usize;
        let row_bytes = dtype.row_bytes(shape[0]).ok_or_else(|| refuse("has a partial block"))?;
        let alignment = if dtype.is_quantized() { 1 } else { dtype.block_bytes() };
        let steps = (0..4).filter(|&axis| shape[axis] > 1).map(|axis| strides[axis]);
        if !steps.chain([address]).all(|bytes| bytes.is_multiple_of(alignment)) {
            return Err(refuse("isn't aligned to its elements"));
        }
        Ok(Self { operand: *operand, address, row_bytes })
    }

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// The place of a row, counting through axes 1, 2 and 3.
    pub fn at(&self, row: usize) -> At {
        let [_, a, b, _] = self.shape;
        if row < a { [row, 0, 0] } else { [row % a, row / a % b, row / a / b] }
    }

    /// The row that stands at `at` when this operand is repeated along every axis.
    pub fn repeated(&self, at: At) -> At {
        std::array::from_fn(|axis| {
            if at[axis] < self.shape[axis + 1] { at[axis] } else { at[axis] % self.shape[axis + 1] }
        })
    }

    /// Whether each row is one run of bytes. Only a copy's operands and a convolution's history may be otherwise.
    pub fn has_dense_rows(&self) -> bool {
        self.shape[0] == 1 || self.dtype.is_quantized() || self.strides[0] == self.dtype.block_bytes()
    }

    fn offset(&self, at: At) -> usize {
        at[0] * self.strides[1] + at[1] * self.strides[2] + at[2] * self.strides[3]
    }

    /// The address of `len` bytes at `offset`, which are checked to be the operand's.
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.extent, "a row outside its operand");
        (self.address + offset) as *mut u8
    }

    /// A source's bytes, from the start of a row to the operand's end.
    pub fn bytes_from(&self, at: At) -> &[u8] {
        let offset = self.offset(at);
        // SAFETY: the bytes are the operand's, and nothing writes a source while its task runs.
        unsafe { slice::from_raw_parts(self.pointer(offset, 0), self.extent - offset) }
    }

    /// A source's dense row.
    pub fn bytes(&self, at: At) -> &[u8] {
        &self.bytes_from(at)[..self.row_bytes]
    }

    /// A row of an `f32` source.
    pub fn row(&self, at: At) -> &[f32] {
        bytemuck::cast_slice(self.bytes(at))
    }

    /// The rows of a source at one place along axes 2 and 3.
    pub fn matrix(&self, a: usize, b: usize) -> Rows<'_> {
        Rows::new(self.dtype, self.bytes_from([0, a, b]), self.shape[0], self.strides[1], self.shape[1])
    }

    /// An element of an `i32` or `i64` source.
    pub fn integer(&self, at: At, column: usize) -> i64 {
        match self.dtype {
            DType::I64 => bytemuck::cast_slice(self.bytes(at))[column],
            _ => bytemuck::cast_slice::<_, i32>(self.bytes(at))[column].into(),
        }
    }

    /// Some bytes of an output, counted from the start of a row.
    ///
    /// # Safety
    /// Nothing else may use them while the result lives.
    #[allow(clippy::mut_from_ref, reason = "threads write disjoint parts of one output")]
    pub unsafe fn bytes_mut(&self, at: At, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: the bytes are the operand's, and the caller has them to itself.
        unsafe {
            slice::from_raw_parts_mut(self.pointer(self.offset(at) + bytes.start, bytes.len()), bytes.len())
        }
    }

    /// Some columns of a row of an `f32` output.
    ///
    /// # Safety
    /// As for [`bytes_mut`](Self::bytes_mut).
    #[allow(clippy::mut_from_ref, reason = "threads write disjoint parts of one output")]
    pub unsafe fn row_mut(&self, at: At, columns: Range<usize>) -> &mut [f32] {
        // SAFETY: the same contract.
        bytemuck::cast_slice_mut(unsafe { self.bytes_mut(at, 4 * columns.start..4 * columns.end) })
    }
}
