//! Granite's mixtures of experts: Llama's layers, with four multipliers.

use std::sync::Arc;

use super::{Architecture, llama::Llama};
use crate::Result;
use crate::model::{Config, checkpoint::Checkpoint};

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    let key = checkpoint.key("rope.scaling.finetuned");
    if checkpoint.metadata().optional(&key)? == Some(false) {
        return Err(checkpoint.fault(format!("{key} is false, which turns rope off; that is not supported")));
    }
    let mut model = Llama::read(checkpoint, config, true)?;
    // Each branch is to be multiplied by `residual` before it joins the stream. Only RMS norms read the stream, so
    // dividing the stream by that and their epsilon by its square does the same, with no more ops in a layer.
    let residual = checkpoint.optional_number("residual_scale")?.unwrap_or(1.0);
    model.eps /= residual * residual;
    model.embedding_scale = checkpoint.optional_number("embedding_scale")?.unwrap_or(1.0) / residual;
    model.attention_scale = checkpoint.optional_number("attention.scale")?;
    model.logit_scale = 1.0 / checkpoint.number("logit_scale")?;
    Ok(Arc::new(model))
}
