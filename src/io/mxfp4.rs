//! Hugging Face's MXFP4 checkpoints, which keep a weight's codes in `NAME_blocks` and its exponents in `NAME_scales`.

use std::sync::Arc;

use rayon::prelude::*;

use super::{
    FileTensor, TensorFile,
    tensor::{Source, StoredType, byte_len},
};
use crate::{DType, MappedBytes, Result};

const CODES: &str = "_blocks";
const SCALES: &str = "_scales";
/// The bytes of a block's codes.
const CODE_BYTES: usize = 16;
/// The blocks that a thread packs at a time.
const BAND: usize = 1 << 12;

/// A weight's codes and exponents, known to match.
#[derive(Debug)]
pub(super) struct Halves {
    pub codes: FileTensor,
    pub scales: FileTensor,
}

/// The file's tensors, with each weight's codes joined to its exponents and those left out.
pub(super) fn join_all(file: &TensorFile) -> Result<Vec<FileTensor>> {
    let is_joined = |tensor: &FileTensor| {
        tensor.name().strip_suffix(SCALES).is_some_and(|stem| file.get(&format!("{stem}{CODES}")).is_some())
    };
    let kept = file.tensors().iter().filter(|tensor| !is_joined(tensor));
    kept.map(|tensor| match tensor.name().strip_suffix(CODES) {
        Some(stem) => join(tensor, file.tensor(&format!("{stem}{SCALES}"))?),
        None => Ok(tensor.clone()),
    })
    .collect()
}

fn join(codes: &FileTensor, scales: &FileTensor) -> Result<FileTensor> {
    if let Some(other) = [codes, scales].into_iter().find(|tensor| tensor.type_name() != "u8") {
        return Err(
            other.error(format!("the parts of an MXFP4 weight must be u8, not {}", other.type_name()))
        );
    }
    let mut shape = scales.shape().to_vec();
    if shape.is_empty() || codes.shape().split_first() != Some((&CODE_BYTES, &shape)) {
        return Err(codes.error(format!(
            "its shape is {:?}, but it must have {CODE_BYTES} bytes for each of its {shape:?} scales",
            codes.shape()
        )));
    }
    shape[0] = shape[0].saturating_mul(DType::MXFP4.block_len());
    let len = byte_len(DType::MXFP4, &shape).ok_or_else(|| codes.error("it is impossibly large"))?;
    let source = match codes.source {
        Source::Absent => Source::Absent,
        _ => Source::Mxfp4(Arc::new(Halves { codes: codes.clone(), scales: scales.clone() })),
    };
    Ok(FileTensor { stored: StoredType::Supported(DType::MXFP4), shape, len, source, ..codes.clone() })
}

impl Halves {
    /// ggml's blocks. A checkpoint's byte holds two neighbouring codes, and ggml's two that are half a block apart.
    pub fn pack(&self, joined: &FileTensor) -> Result<MappedBytes> {
        let (codes, scales) = (self.codes.window()?, self.scales.window()?);
        let codes = codes.as_chunks::<CODE_BYTES>().0;
        MappedBytes::filled(joined.len, |packed| {
            let blocks = packed.as_chunks_mut::<{ 1 + CODE_BYTES }>().0;
            blocks.par_iter_mut().zip(codes).zip(&scales[..]).with_min_len(BAND).for_each(
                |(([exponent, out @ ..], codes), &scale)| {
                    *exponent = scale;
                    let (early, late) = codes.split_at(CODE_BYTES / 2);
                    for ((out, early), late) in out.as_chunks_mut().0.iter_mut().zip(early).zip(late) {
                        *out = [(early & 0x0F) | (late << 4), (early >> 4) | (late & 0xF0)];
                    }
                },
            );
            Ok(())
        })
    }
}
