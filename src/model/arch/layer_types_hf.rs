//! `layer_types` in a Hugging Face `config.json`, which says which layers attend to every token.

use crate::Result;
use crate::model::checkpoint::{ConfigJson, Translation};

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

/// Whether each layer is of the type `other` rather than full, if the file lists them.
pub(super) fn flags(config: &ConfigJson, layers: u32, other: &str) -> Result<Option<Vec<bool>>> {
    let Some(types) = config.texts("layer_types")? else { return Ok(None) };
    if types.len() != layers as usize {
        let reason = format!("layer_types has {} entries, but num_hidden_layers is {layers}", types.len());
        return Err(config.fault(reason));
    }
    match types.iter().position(|kind| ![FULL, other].contains(kind)) {
        None => Ok(Some(types.iter().map(|&kind| kind == other).collect())),
        Some(layer) => Err(unsupported(config, types[layer], layer, other)),
    }
}

/// How many layers there are to each full one, which is the last of them. Any other list is refused.
pub(super) fn interval(config: &ConfigJson, layers: u32, other: &str) -> Result<Option<u32>> {
    let Some(flags) = flags(config, layers, other)? else { return Ok(None) };
    let interval = 1 + flags.iter().take_while(|&&is_other| is_other).count();
    match (0..flags.len()).find(|&layer| flags[layer] == (layer + 1).is_multiple_of(interval)) {
        None => Ok(Some(interval as u32)),
        Some(layer) => Err(unsupported(config, if flags[layer] { other } else { FULL }, layer, other)),
    }
}

/// Translates windows that all but the last of every few layers have. The defaults are `length` and `usual`.
pub(super) fn windows(model: &mut Translation, layers: u32, length: u32, usual: u32) -> Result<()> {
    let config = model.config();
    let interval = interval(config, layers, SLIDING)?.or(config.count("sliding_window_pattern")?);
    model.set("attention.sliding_window", config.count("sliding_window")?.unwrap_or(length));
    model.set("attention.sliding_window_pattern", interval.unwrap_or(usual));
    Ok(())
}

fn unsupported(config: &ConfigJson, kind: &str, layer: usize, other: &str) -> crate::Error {
    config.fault(format!(
        "layer_types has {kind:?} for layer {layer}; supported: {other}, with {FULL} at a fixed interval"
    ))
}
