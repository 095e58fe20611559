//! Which layers have a sliding window, in the families that mix such layers with full ones.

use crate::Result;
use crate::io::Value;
use crate::model::{Config, Memory, checkpoint::Checkpoint};

pub(super) struct Windows {
    /// `None` if no layer has one.
    length: Option<usize>,
    pattern: Pattern,
}

enum Pattern {
    /// The last of every so many layers is full. With 0, none is.
    Interval(usize),
    /// For each layer, whether it has the window.
    Listed(Vec<bool>),
}

impl Windows {
    /// Takes the window out of `config`, where it would stand for every layer. `interval` is the family's own
    /// pattern. Without one, the file must list its layers.
    pub fn take(checkpoint: &Checkpoint, config: &mut Config, interval: Option<usize>) -> Result<Self> {
        let (metadata, key) = (checkpoint.metadata(), checkpoint.key("attention.sliding_window_pattern"));
        let is_listed = metadata.get(&key).and_then(Value::to::<Vec<bool>>).is_some();
        let pattern = match interval.filter(|_| !is_listed) {
            Some(interval) => Pattern::Interval(metadata.optional(&key)?.unwrap_or(interval)),
            None => Pattern::Listed(checkpoint.one_a_layer(&key, metadata.required(&key)?, config.layers)?),
        };
        Ok(Self { length: config.window.take(), pattern })
    }

    pub fn is_full(&self, layer: usize) -> bool {
        self.memory(layer) == Memory::Full
    }

    pub fn memory(&self, layer: usize) -> Memory {
        let has_window = match &self.pattern {
            Pattern::Interval(interval) => !layer.saturating_add(1).is_multiple_of(*interval),
            Pattern::Listed(flags) => flags.get(layer) == Some(&true),
        };
        self.length.filter(|_| has_window).map_or(Memory::Full, Memory::Window)
    }
}
