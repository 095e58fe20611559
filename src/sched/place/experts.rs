//! Where the experts of a mixture go: cut by neuron, dealt out whole, or in main memory.

use super::{Placer, shares};
use crate::sched::tensor::Pair;
use crate::{BufferType, Split, SplitAxis};

/// Kernels do badly on slices of fewer neurons.
const LEAST_NEURONS: usize = 64;
/// FP8 shares a scale among this many.
const FP8_NEURONS: usize = 128;

impl Placer<'_> {
    /// The fraction of each layer's experts that the CPU has beside the devices.
    pub(super) fn host_share(&self) -> f64 {
        let is_shared = self.options.expert_host.is_some();
        let layers = self.layers.len().max(1);
        if is_shared { self.options.host_experts.min(layers) as f64 / layers as f64 } else { 0.0 }
    }

    /// Whether a tensor is of experts that are in main memory with all the others of their layer.
    pub(super) fn is_host_expert(&self, tensor: usize) -> bool {
        let is_early =
            |layer| self.layers.partition_point(|&other| other < layer) < self.options.host_experts;
        self.experts[tensor].is_some()
            && self.options.expert_host.is_none()
            && self.specs[tensor].layer.is_some_and(is_early)
    }

    /// Each holder's share of a layer's experts, by position. The CPU follows the devices.
    pub(super) fn expert_shares(&self, tensor: usize) -> Vec<f64> {
        let own = self.layer_holder(tensor);
        let share = |(at, &share): (usize, &f64)| own.map_or(share, |own| f64::from(at == own));
        let host = self.host_share();
        self.shares.iter().enumerate().map(share).map(|share| share * (1.0 - host)).chain([host]).collect()
    }

    /// Cuts a layer's experts alike. `owed` is by holder: the elements that it lacks from the earlier layers' rounding.
    pub(super) fn cut_experts(&mut self, pair: &Pair, owed: &mut [f64]) {
        let down = pair.segments[0].tensor;
        let (shares, elements) = (self.expert_shares(down), self.elements(pair));
        let holders = || (0..shares.len()).filter(|&at| shares[at] > 0.0);
        let grain = holders().map(|at| match self.usual_type(down, self.listed(at)).fitting(pair.units) {
            dtype if dtype.is_fp8() => FP8_NEURONS,
            dtype => dtype.block_len().max(LEAST_NEURONS),
        });
        let grain = grain.max().unwrap_or(LEAST_NEURONS);
        let shape = self.specs[down].shape;
        let is_banked = |tensor: usize| self.specs[tensor].shape.dims()[2..] == [shape[2], 1];
        let is_dealt = pair.units / grain < holders().count()
            && pair.segments.iter().all(|segment| is_banked(segment.tensor));

        let mut weights = vec![0.0; shares.len()];
        for at in holders() {
            owed[at] += shares[at] * elements;
            weights[at] = owed[at].max(f64::EPSILON);
        }
        let (len, grain) = if is_dealt { (shape[2], 1) } else { (pair.units, grain) };
        let ranges = shares::cut(len, grain, &weights);
        owed.iter_mut()
            .zip(&ranges)
            .for_each(|(owed, own)| *owed -= elements * own.len() as f64 / len as f64);
        if !is_dealt {
            return self.cut_segments(pair, &ranges);
        }
        for tensor in pair.segments.iter().map(|segment| segment.tensor) {
            let slices = self.slices(tensor, SplitAxis::Matrices, 1, ranges.iter().cloned());
            self.specs[tensor].buffer =
                Some(BufferType::Split(Split::new(SplitAxis::Matrices, slices).tensor_parallel()));
        }
    }

    /// Gives each holder of a layer's experts a copy of their biases.
    pub(super) fn mirror_bias(&mut self, tensor: usize) {
        let shares = self.expert_shares(tensor);
        self.mirror_on(tensor, (0..shares.len()).filter(|&at| shares[at] > 0.0).collect());
    }

    pub(super) fn experts_warning(&self) -> Option<String> {
        let count = self.options.host_experts.min(self.layers.len());
        (count > 0).then(|| match self.options.expert_host {
            _ if self.experts.iter().all(Option::is_none) => {
                "there are no experts to keep in main memory".into()
            }
            Some(_) => format!(
                "{:.0}% of each layer's experts are in main memory, and run on the CPU",
                100.0 * self.host_share()
            ),
            None => format!("the experts of the first {count} layers are in main memory, and run on the CPU"),
        })
    }
}
