//! The sums across devices of `-sm tensor`, which become piebald's exchange.

use std::ops::Range;

use piebald::{DType, Result};

use super::Translator;
use super::flow::Read;

impl Translator<'_> {
    /// `sides` has a step for each device.
    pub(super) fn all_reduce(&mut self, sides: Range<usize>) -> Result<()> {
        let flow = self.flow;
        let is_own_node = |at: usize| flow.is_private(at) && flow.is_whole(Read(at, 0));
        let mut parts = Vec::new();
        for at in sides.clone().filter(|&at| flow.steps[at].params[0] != 0) {
            self.now = at;
            // A prompt's sum is cut in halves by its rows, so they have to be its tokens.
            let mut part = self.flat_source(Read(at, 0), 1)?;
            if !is_own_node(at) || flow.steps[at].result.dtype != Some(DType::F32) {
                part = self.graph.cast(part, DType::F32)?;
                self.pin(part)?;
            }
            parts.push(part);
        }
        let devices: Vec<_> = sides.clone().map(|at| flow.steps[at].device).collect();
        let sum = self.graph.all_reduce(&parts, &devices)?;
        self.graph.set_name(sum, &flow.steps[sides.start].name)?;
        for at in sides {
            self.now = at;
            let root = flow.home(at);
            root.map(|root| self.parts.remove(&root));
            let Some(root) = root.filter(|_| is_own_node(at)) else {
                self.overwrite(at, sum)?;
                continue;
            };
            // All devices share the node of the sum, so one that goes on to change it needs a copy.
            let dtype = super::dtype_of(&flow.steps[at].result)?;
            let is_shared = flow.root(root).changes.last() == Some(&at) && dtype == DType::F32;
            let own =
                if is_shared { Ok(sum) } else { self.graph.cast(sum, dtype).and_then(|it| self.pin(it)) };
            self.results[root] = Some(own?);
        }
        Ok(())
    }
}
