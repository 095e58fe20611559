//! Joins the `nvfp4` weights of a GGUF file with their factors, which it keeps as tensors of their own.

use std::{collections::HashSet, sync::Arc};

use super::{FileTensor, TensorFile, tensor::Source};
use crate::{
    DType, Result,
    dtype::{self, foreign},
};

/// A weight's blocks, and one factor for all its values or for each of its matrices.
#[derive(Debug)]
pub(super) struct Multiplied {
    pub blocks: FileTensor,
    pub factors: FileTensor,
}

/// The file's tensors, with each `nvfp4` weight joined to its `.scale`. That is left out, and so is its
/// `.input_scale`, which only serves to round activations to 4 bits.
pub(super) fn join_all(file: &TensorFile) -> Result<Vec<FileTensor>> {
    let (mut tensors, mut left_out) = (file.tensors().to_vec(), HashSet::new());
    for tensor in tensors.iter_mut().filter(|tensor| tensor.type_name() == "nvfp4") {
        let Some(stem) = tensor.name().strip_suffix(".weight") else { continue };
        let names = ["scale", "input_scale"].map(|suffix| format!("{stem}.{suffix}"));
        if let Some(factors) = file.get(&names[0]) {
            let matrices: usize = tensor.shape().iter().skip(2).product();
            let count: usize = factors.shape().iter().product();
            if factors.type_name() != "f32" || count == 0 || ![1, matrices].contains(&count) {
                return Err(factors.error(format!(
                    "it must hold one f32, or one for each of {matrices} matrices, not {} {:?}",
                    factors.type_name(),
                    factors.shape()
                )));
            }
            let joined = Multiplied { blocks: tensor.clone(), factors: factors.clone() };
            tensor.source = Source::Multiplied(Arc::new(joined));
        }
        left_out.extend(names);
    }
    tensors.retain(|tensor| !left_out.contains(tensor.name()));
    Ok(tensors)
}

impl Multiplied {
    pub fn convert(&self, out: &mut [u8]) -> Result<()> {
        let mut factors = vec![0.0_f32; self.factors.byte_len() / size_of::<f32>()];
        dtype::decode(DType::F32, &self.factors.window()?, 1, &mut factors)?;
        if let Some(factor) = factors.iter().find(|factor| !factor.is_finite()) {
            return Err(self.factors.error(format!("it holds {factor}, but factors must be finite")));
        }
        let (blocks, share) = (self.blocks.window()?, |len: usize| (len / factors.len()).max(1));
        let matrices = blocks.chunks(share(blocks.len())).zip(out.chunks_mut(share(out.len())));
        matrices
            .zip(&factors)
            .for_each(|((blocks, out), &factor)| foreign::convert_nvfp4(blocks, factor, out));
        Ok(())
    }
}
