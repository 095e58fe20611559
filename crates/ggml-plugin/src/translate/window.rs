//! Where an operand lies in the tensor behind it, counted in elements.

use piebald::{DType, Result};

use super::unsupported;
use crate::snapshot::Operand;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Window {
    pub shape: [usize; 4],
    /// 0 along axes of length 1.
    pub strides: [usize; 4],
    pub offset: usize,
}

impl Window {
    pub fn of(operand: &Operand) -> Result<Self> {
        let dtype = dtype_of(operand)?;
        let elements = |bytes: usize| match bytes.is_multiple_of(dtype.block_bytes()) {
            true => Ok(bytes / dtype.block_bytes() * dtype.block_len()),
            false => Err(unsupported(format!("a view cuts through an element of {dtype}"))),
        };
        let mut window = Self { shape: operand.shape, strides: [0; 4], offset: elements(operand.offset)? };
        for axis in (0..4).filter(|&axis| operand.shape[axis] > 1) {
            window.strides[axis] = elements(operand.strides[axis])?;
        }
        if dtype.is_quantized() {
            if window.strides[0] != dtype.block_len() || !window.shape[0].is_multiple_of(dtype.block_len()) {
                return Err(unsupported(format!("a view cuts through the blocks of {dtype}")));
            }
            window.strides[0] = 1;
        }
        Ok(window)
    }

    pub fn new(shape: [usize; 4], strides: [usize; 4], offset: usize) -> Self {
        Self {
            shape,
            strides: std::array::from_fn(|axis| if shape[axis] > 1 { strides[axis] } else { 0 }),
            offset,
        }
    }

    pub fn dense(shape: [usize; 4]) -> Self {
        Self::new(shape, std::array::from_fn(|axis| shape[..axis].iter().product()), 0)
    }

    /// Whether its elements follow one another, wherever they start.
    pub fn is_dense(&self) -> bool {
        self.strides == Self::dense(self.shape).strides
    }

    /// One past its last element.
    pub fn end(&self) -> usize {
        self.offset + 1 + (0..4).map(|axis| (self.shape[axis] - 1) * self.strides[axis]).sum::<usize>()
    }

    /// The same elements with the axes after `axis` merged into it, if strides can say so.
    ///
    /// For example, `[d, tokens, sequences]` from axis 1 is `[d, tokens · sequences]`.
    pub fn flattened(mut self, axis: usize) -> Option<Self> {
        for later in axis + 1..4 {
            let (len, stride) = (self.shape[later], self.strides[later]);
            if self.shape[axis] == 1 {
                self.strides[axis] = stride;
            } else if len > 1 && stride != self.shape[axis] * self.strides[axis] {
                return None;
            }
            self.shape[axis] *= len;
            (self.shape[later], self.strides[later]) = (1, 0);
        }
        Some(self)
    }

    /// The same window in terms of a node that holds the elements of `part`, if they are all there.
    pub fn inside(self, part: Self) -> Option<Self> {
        if self == part {
            return Some(Self::dense(self.shape));
        }
        let offset = self.offset.checked_sub(part.offset)?;
        (part.is_dense() && self.end() <= part.end()).then_some(Self { offset, ..self })
    }
}

pub fn dtype_of(operand: &Operand) -> Result<DType> {
    operand.dtype.ok_or_else(|| {
        unsupported("piebald has no kernels for one of its types; `piebald quantize` converts such a model")
    })
}
