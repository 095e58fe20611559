//! Ops that piebald lacks but that llama.cpp uses in place, built from those that it has.
//!
//! They can't be left to ggml. Its scheduler would give them to the CPU with the destination still here.

use piebald::{NodeId, Result};

use super::ops::check_known;
use super::{Translator, dtype_of};
use crate::snapshot::Step;

impl Translator<'_> {
    pub(super) fn fill(&mut self, step: &Step) -> Result<NodeId> {
        check_known(step, 1, 1)?;
        let value = self.constant("fill", &[step.float_param(0)])?;
        let everywhere = self.graph.view(value, step.result.shape, [0; 4], 0)?;
        if step.starts_a_root() { self.graph.contiguous(everywhere) } else { Ok(everywhere) }
    }

    /// `SET` and `ACC`: writes the second source over a window of the first, or adds it there.
    pub(super) fn patch(&mut self, step: &Step, adds: bool) -> Result<NodeId> {
        let [original, mut patch] = self.sources(step, 5)?;
        let whole = if step.starts_a_root() { self.graph.contiguous(original)? } else { original };
        let size = dtype_of(&step.result)?.block_bytes();
        let [row, plane, cube, offset] =
            std::array::from_fn(|at| step.params[at].cast_unsigned() as usize / size);
        let window = self.graph.view(whole, self.graph.shape(patch)?, [1, row, plane, cube], offset)?;
        if adds {
            patch = self.graph.add(window, patch)?;
        }
        self.graph.copy(patch, window).map(|_| whole)
    }
}
