//! Hugging Face's FP8 checkpoints, which keep a weight's codes and its block scales in two tensors.

use std::{collections::HashSet, sync::Arc};

use super::{
    FileTensor, TensorFile,
    tensor::{Source, StoredType, byte_len},
};
use crate::{
    DType, MappedBytes, Result,
    dtype::{
        self,
        fp8::{self, ScaleGrid},
    },
};

const CODES: &str = "f8_e4m3";
const POWERS_OF_TWO: &str = "f8_e8m0";

/// A weight's codes and scales, known to match.
#[derive(Debug)]
pub(super) struct Scaled {
    pub codes: FileTensor,
    pub scales: FileTensor,
    grid: ScaleGrid,
}

/// The file's tensors, with each FP8 weight joined to its scales and those left out.
pub(super) fn join_all(file: &TensorFile, block: [usize; 2]) -> Result<Vec<FileTensor>> {
    let mut tensors = Vec::new();
    let mut joined_scales = HashSet::new();
    for tensor in file.tensors() {
        if tensor.type_name() == CODES {
            let scales = find_scales(file, tensor)?;
            joined_scales.insert(scales.name());
            tensors.push(join(tensor, scales, block)?);
        } else {
            tensors.push(tensor.clone());
        }
    }
    tensors.retain(|tensor| !joined_scales.contains(tensor.name()));
    Ok(tensors)
}

fn find_scales<'a>(file: &'a TensorFile, codes: &FileTensor) -> Result<&'a FileTensor> {
    let stem = codes.name().strip_suffix(".weight").unwrap_or(codes.name());
    let names =
        [".weight_scale_inv", ".scale", ".weight_scale", "_scale_inv"].map(|end| format!("{stem}{end}"));
    let scales = names.iter().find_map(|name| file.get(name));
    scales.ok_or_else(|| codes.error(format!("it is F8_E4M3, but its scales, {:?}, are missing", names[0])))
}

fn join(codes: &FileTensor, scales: &FileTensor, block: [usize; 2]) -> Result<FileTensor> {
    // If no block spans two experts, their matrices are as one tall one.
    let is_stack = matches!(*codes.shape(), [_, rows, _] if rows.is_multiple_of(block[0]));
    let dimensions = |tensor: &FileTensor| match *tensor.shape() {
        [columns, rows] => Ok([rows, columns]),
        [columns, rows, experts] if is_stack => Ok([rows * experts, columns]),
        _ => Err(tensor.error(format!(
            "it should have 2 dimensions, or 3 with whole blocks of rows for each expert, not the shape {:?}",
            tensor.shape()
        ))),
    };
    let [rows, columns] = dimensions(codes)?;
    let shape = if matches!(scales.shape(), [] | [1]) { [1, 1] } else { dimensions(scales)? };
    let dtype = match scales.dtype() {
        Ok(dtype) if dtype.is_float() => DType::FP8,
        _ if scales.type_name() == POWERS_OF_TWO => DType::FP8_UE8M0,
        _ => {
            return Err(
                scales.error(format!("scales must be f32, bf16, f16 or f8_e8m0, not {}", scales.type_name()))
            );
        }
    };
    let len = byte_len(dtype, codes.shape()).ok_or_else(|| codes.error("it is impossibly large"))?;
    let mut joined = FileTensor { stored: StoredType::Supported(dtype), len, ..codes.clone() };
    if !matches!(codes.source, Source::Absent) {
        let grid = ScaleGrid { scales: read_scales(scales)?, shape, tile: block };
        grid.check(dtype, rows, columns).map_err(|error| scales.error(error))?;
        joined.source =
            Source::Scaled(Arc::new(Scaled { codes: codes.clone(), scales: scales.clone(), grid }));
    }
    Ok(joined)
}

fn read_scales(scales: &FileTensor) -> Result<Vec<f32>> {
    let bytes = scales.data()?;
    if scales.type_name() == POWERS_OF_TWO {
        return Ok(bytes.iter().map(|&code| fp8::ue8m0_to_f32(code)).collect());
    }
    let mut values = vec![0.0; scales.shape().iter().product()];
    dtype::decode(scales.dtype()?, &bytes, 1, &mut values)?;
    Ok(values)
}

impl Scaled {
    /// The bytes of `joined`: each row's codes, followed by its scales.
    pub fn pack(&self, joined: &FileTensor) -> Result<MappedBytes> {
        let (dtype, codes) = (joined.dtype()?, self.codes.window()?);
        MappedBytes::filled(joined.len, |packed| {
            fp8::assemble(dtype, &codes, joined.shape[0], &self.grid, packed)
                .map_err(|error| joined.error(error))
        })
    }
}
