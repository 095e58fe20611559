//! Ministral 3's attention temperature. Each time that a sequence outgrows the original context once more, its queries
//! get longer, which keeps attention over so many keys sharp.

use super::rope::original_context;
use crate::model::{Config, MAX_CONTEXT, Weight, checkpoint::Checkpoint, net::Net};
use crate::{DType, NodeId, Result};

pub(super) struct Temperature {
    /// The original context.
    span: usize,
    /// The factor of the queries in each span.
    factors: Weight,
}

impl Temperature {
    pub fn read(checkpoint: &Checkpoint, config: &Config) -> Result<Option<Self>> {
        let Some(scale) = checkpoint.optional_number("attention.temperature_scale")? else { return Ok(None) };
        let span = original_context(checkpoint, config)?;
        let factors = (1..=MAX_CONTEXT.div_ceil(span)).map(|spans| 1.0 + scale * (spans as f32).ln());
        Ok(Some(Self { span, factors: Weight::computed("attention_temperatures", factors.collect()) }))
    }

    /// The tokens' factors as `[1, 1, tokens]`, unless the context is so short that all are 1.
    pub fn factors(&self, net: &mut Net) -> Result<Option<NodeId>> {
        let table = net.shared(&self.factors)?;
        if net.cache.context <= self.span {
            return Ok(None);
        }
        let (graph, step) = (&mut *net.graph, 1.0 / self.span as f32);
        let positions = graph.cast(net.positions, DType::F32)?;
        // Half a token keeps the first of a span from being rounded into the one before.
        let spans = graph.scale(positions, step, step / 2.0)?;
        let spans = graph.cast(spans, DType::I32)?;
        let table = graph.reshape(table, [1, self.factors.shape()[0]])?;
        let factors = graph.get_rows(table, spans)?;
        graph.reshape(factors, [1, 1, graph.shape(spans)?[0]]).map(Some)
    }
}
