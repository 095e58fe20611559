//! One weight of a model, under its GGUF name and in GGUF's layout, whatever file it is in.

use std::{convert::identity, ops::Range, sync::Arc};

use bytemuck::Pod;
use rayon::prelude::*;

use super::{Regroup, merged::merged_name};
use crate::{
    DType, Error, MappedBytes, Result, dtype,
    io::{FileTensor, Importance},
};

/// A weight that has been found in a file's header. Nothing is read until [`data`](Self::data) is called.
#[derive(Clone)]
pub struct Weight {
    name: String,
    shape: Vec<usize>,
    source: Source,
    regroup: Option<Regroup>,
}

#[derive(Clone)]
enum Source {
    Stored(FileTensor),
    /// A matrix, or one for each expert, that is stored column by column.
    Transposed(FileTensor),
    /// A function of each stored float, as `f32`.
    Derived(FileTensor, fn(f32) -> f32),
    Computed(Vec<f32>),
    /// One or more matrices of the same type and shape, each an expert's.
    Stacked(Arc<[FileTensor]>),
    /// A range of one of the first two dimensions of a merged weight.
    Part {
        whole: Arc<Weight>,
        dimension: usize,
        range: Range<usize>,
    },
}

impl Weight {
    fn new(name: impl Into<String>, shape: &[usize], source: Source) -> Self {
        Self { name: name.into(), shape: shape.into(), source, regroup: None }
    }

    pub(in crate::model) fn stored(name: impl Into<String>, tensor: &FileTensor) -> Self {
        // GGUF files hold norms and biases as `f32`, so fused kernels expect that.
        let source = match (tensor.shape(), tensor.dtype()) {
            ([_], Ok(DType::F16 | DType::BF16)) => Source::Derived(tensor.clone(), identity),
            _ => Source::Stored(tensor.clone()),
        };
        Self::new(name, tensor.shape(), source)
    }

    pub(in crate::model) fn derived(
        name: String,
        tensor: &FileTensor,
        function: fn(f32) -> f32,
    ) -> Result<Self> {
        match tensor.dtype()? {
            dtype if dtype.is_float() => {
                Ok(Self::new(name, tensor.shape(), Source::Derived(tensor.clone(), function)))
            }
            dtype => {
                Err(Error::Unsupported(format!("{:?} must be f32, f16 or bf16, not {dtype}", tensor.name())))
            }
        }
    }

    /// The weight of a `Conv1d` that filters each channel alone, as a row of `f32` taps per channel.
    pub(in crate::model) fn depthwise_kernel(name: String, tensor: &FileTensor) -> Result<Self> {
        match *tensor.shape() {
            [taps, 1, channels] => {
                Ok(Self { shape: vec![taps, channels], ..Self::derived(name, tensor, identity)? })
            }
            _ => Err(Error::Unsupported(format!(
                "{:?} has the shape {:?}, but must have PyTorch's [taps, 1, channels] (row length first); \
                 checkpoints converted for MLX are not supported",
                tensor.name(),
                tensor.shape()
            ))),
        }
    }

    pub(in crate::model) fn transposed(name: impl Into<String>, tensor: &FileTensor) -> Result<Self> {
        let dtype = tensor.dtype()?;
        match *tensor.shape() {
            [columns, rows, ref experts @ ..] if dtype.is_float() && !tensor.shape().contains(&0) => {
                Ok(Self::new(name, &[&[rows, columns], experts].concat(), Source::Transposed(tensor.clone())))
            }
            _ => Err(Error::Unsupported(format!(
                "{:?} is stored transposed, so it must be a matrix of f32, f16 or bf16, not {dtype} {:?}",
                tensor.name(),
                tensor.shape()
            ))),
        }
    }

    pub(in crate::model) fn computed(name: impl Into<String>, values: Vec<f32>) -> Self {
        Self::new(name, &[values.len()], Source::Computed(values))
    }

    /// The matrices of the experts, which come with their numbers in any order.
    pub(super) fn stacked(name: String, mut experts: Vec<(u32, &FileTensor)>) -> Result<Self> {
        experts.sort_by_key(|&(number, _)| number);
        let first = experts[0].1;
        for (expected, &(number, tensor)) in (0..).zip(&experts) {
            let reason = if number != expected {
                format!("should be expert {expected}, since each must be there once")
            } else if (tensor.shape(), tensor.type_name()) != (first.shape(), first.type_name()) {
                format!("differs in type or shape from {:?}", first.name())
            } else {
                continue;
            };
            return Err(Error::Invalid(format!("the tensor {:?} {reason}", tensor.name())));
        }
        let shape = [first.shape(), &[experts.len()]].concat();
        Ok(Self::new(name, &shape, Source::Stacked(experts.iter().map(|&(_, one)| one.clone()).collect())))
    }

    /// The weight `name`, which is a `range` of this one's `dimension`.
    pub(super) fn part(&self, name: String, dimension: usize, range: Range<usize>) -> Self {
        let mut shape = self.shape.clone();
        shape[dimension] = range.len();
        Self::new(name, &shape, Source::Part { whole: Arc::new(self.clone()), dimension, range })
    }

    /// The weight `name`, which is every second index of this one's `dimension`, from `first`.
    pub(super) fn alternate(&self, name: String, dimension: usize, first: usize) -> Self {
        let (inner, outer) = self.shape.split_at(dimension);
        let in_pairs = [inner, &[2, outer.iter().product::<usize>() / 2]].concat();
        let mut shape = self.shape.clone();
        shape[dimension] /= 2;
        Self { shape, ..Self { shape: in_pairs, ..self.clone() }.part(name, dimension, first..first + 1) }
    }

    /// With its heads in another order. If that moves none, its bytes stay in the mapped file.
    pub(in crate::model) fn regrouped(mut self, regroup: Regroup) -> Result<Self> {
        if regroup.groups > 1 && regroup.members > 1 {
            regroup.check(self.name_in_file(), self.dtype()?, &self.shape)?;
            self.regroup = Some(regroup);
        }
        Ok(self)
    }

    /// Its name in GGUF, such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its dimensions, row length first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of [`data`](Self::data).
    pub fn dtype(&self) -> Result<DType> {
        match &self.source {
            Source::Stored(tensor) | Source::Transposed(tensor) => tensor.dtype(),
            Source::Derived(..) | Source::Computed(_) => Ok(DType::F32),
            Source::Stacked(experts) => experts[0].dtype(),
            Source::Part { whole, .. } => whole.dtype(),
        }
    }

    /// Its bytes: the mapped file's own, unless they have to be rearranged.
    pub fn data(&self) -> Result<MappedBytes> {
        let bytes = match &self.source {
            Source::Stored(tensor) => tensor.data(),
            Source::Transposed(tensor) if tensor.dtype()? == DType::F32 => transpose::<u32>(tensor),
            Source::Transposed(tensor) => transpose::<u16>(tensor),
            Source::Derived(tensor, function) => derive(tensor.dtype()?, &tensor.data()?, *function),
            Source::Computed(values) => derive(DType::F32, bytemuck::cast_slice(values), identity),
            Source::Stacked(experts) => stack(experts),
            Source::Part { whole, dimension, range } => whole.cut(*dimension, range),
        }?;
        match self.regroup {
            Some(regroup) => regroup.apply(self.dtype()?, &self.shape, &bytes),
            None => Ok(bytes),
        }
    }

    /// The mean squared input of each of its columns, with one expert's after another's. Matrices that a file may
    /// merge read the same input, so the entry of the merged one serves too.
    ///
    /// It fails if the entry is for a weight of another shape.
    pub fn importance<'a>(&self, importance: &'a Importance) -> Result<Option<&'a [f32]>> {
        let size = |dimension| self.shape.get(dimension).copied().unwrap_or(1);
        let find = |name: &str| importance.for_weight(name, size(0) * size(2));
        match (find(&self.name)?, merged_name(&self.name)) {
            (None, Some(merged)) => find(&merged),
            (found, _) => Ok(found),
        }
    }

    /// The bytes of a `range` of `dimension`. They are copied only if they are scattered or misaligned.
    fn cut(&self, dimension: usize, range: &Range<usize>) -> Result<MappedBytes> {
        let (dtype, bytes) = (self.dtype()?, self.data()?);
        let offset = |index: usize| match dimension {
            0 => dtype.row_bytes(index).filter(|_| !dtype.is_fp8()),
            _ => dtype.row_bytes(self.shape[0]).map(|row| row * index),
        };
        let [Some(start), Some(end), Some(stride @ 1..)] =
            [range.start, range.end, self.shape[dimension]].map(offset)
        else {
            let name = self.name_in_file();
            return Err(Error::Unsupported(format!("the tensor {name:?} can't be divided in {dtype}")));
        };
        let len = end - start;
        if len == 0 || (stride == bytes.len() && start.is_multiple_of(align_of::<f32>())) {
            return bytes.window(start, len);
        }
        MappedBytes::filled(bytes.len() / stride * len, |out| {
            let pieces = out.par_chunks_mut(len).zip(bytes.par_chunks(stride));
            pieces.for_each(|(to, from)| to.copy_from_slice(&from[start..end]));
            Ok(())
        })
    }

    /// The name that the file has for it, for messages.
    pub(in crate::model) fn name_in_file(&self) -> &str {
        match &self.source {
            Source::Stored(tensor) | Source::Transposed(tensor) | Source::Derived(tensor, _) => tensor.name(),
            Source::Computed(_) => &self.name,
            Source::Stacked(experts) => experts[0].name(),
            Source::Part { whole, .. } => whole.name_in_file(),
        }
    }
}

fn stack(experts: &[FileTensor]) -> Result<MappedBytes> {
    let len = experts[0].byte_len();
    MappedBytes::filled(len * experts.len(), |out| {
        let pieces = out.par_chunks_mut(len.max(1)).zip(experts);
        pieces.try_for_each(|(to, expert)| expert.data().map(|from| to.copy_from_slice(&from)))
    })
}

fn derive(dtype: DType, bytes: &[u8], function: fn(f32) -> f32) -> Result<MappedBytes> {
    let len = bytes.len() / dtype.block_bytes();
    MappedBytes::filled(len * size_of::<f32>(), |out| {
        let values = bytemuck::cast_slice_mut(out);
        dtype::decode(dtype, bytes, 1, values)?;
        values.iter_mut().for_each(|value| *value = function(*value));
        Ok(())
    })
}

fn transpose<T: Pod + Send + Sync>(tensor: &FileTensor) -> Result<MappedBytes> {
    // Filling several rows at once uses the whole of each cache line that is read.
    const BAND: usize = 32;
    let (rows, row_len) = (tensor.shape()[0], tensor.shape()[1]);
    let bytes = tensor.data()?;
    let stored: &[T] = bytemuck::cast_slice(&bytes);
    MappedBytes::filled(bytes.len(), |out| {
        let matrices = bytemuck::cast_slice_mut::<_, T>(out).chunks_mut(rows * row_len);
        for (matrix, columns) in matrices.zip(stored.chunks(rows * row_len)) {
            matrix.par_chunks_mut(BAND * row_len).enumerate().for_each(|(index, band)| {
                for (position, column) in columns.chunks_exact(rows).enumerate() {
                    for (row, &value) in band.chunks_exact_mut(row_len).zip(&column[index * BAND..]) {
                        row[position] = value;
                    }
                }
            });
        }
        Ok(())
    })
}
