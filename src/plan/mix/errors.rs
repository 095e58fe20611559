//! What storing each matrix in each type costs, on one scale for measured costs and for guesses.

use std::collections::HashMap;

use crate::plan::quality::squared_error;
use crate::{DType, Role, TensorSpec};

/// What is known of how much a matrix matters.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sensitivity {
    /// A guess at how much an error in one of its values matters, against 1 for an ordinary matrix. It only decides
    /// where spare bytes go first.
    pub prior: f64,
    /// The KL divergence that converting it alone was measured to add, in some types.
    pub costs: Vec<(DType, f64)>,
    /// How much each column matters, if the neurons that it reads [will be reordered](crate::plan::NeuronGroup::order).
    pub columns: Vec<f32>,
    /// How often each of its experts is chosen.
    pub experts: Vec<f32>,
}

impl Default for Sensitivity {
    fn default() -> Self {
        Self { prior: 1.0, costs: Vec::new(), columns: Vec::new(), experts: Vec::new() }
    }
}

impl Sensitivity {
    /// The divergence for each unit of a type's squared error, by the median type. `None` if nothing was measured.
    fn slope(&self) -> Option<f64> {
        let slopes = self.costs.iter().map(|&(dtype, cost)| cost / squared_error(dtype));
        let mut slopes: Vec<_> = slopes.filter(|slope| slope.is_finite() && *slope > 0.0).collect();
        slopes.sort_by(f64::total_cmp);
        slopes.get(slopes.len() / 2).copied()
    }
}

/// One tensor's errors.
struct Own {
    source: DType,
    /// What multiplies a type's squared error, unless the type is among `measured`.
    weight: f64,
    measured: Vec<(DType, f64)>,
    priority: f64,
    /// By expert, with a mean of 1.
    experts: Vec<f64>,
}

/// The errors of a model's tensors. Without measured costs they are mean squared errors of standard normal values.
/// With them, each is weighted so that the mean over the model stays about the same.
pub(in crate::plan) struct Errors {
    by_tensor: Vec<Own>,
    /// The KL divergence that goes with a mean error of 1, if costs were measured.
    pub divergence: Option<f64>,
}

impl Errors {
    pub fn new(specs: &[TensorSpec], sensitivities: &HashMap<String, Sensitivity>) -> Self {
        let unknown = Sensitivity::default();
        let of = |spec: &TensorSpec| sensitivities.get(&spec.name).unwrap_or(&unknown);
        let (mut slopes, mut measured_values, mut all_values) = (0.0, 0.0, 0.0);
        for spec in specs.iter().filter(|spec| spec.role == Role::Matrix) {
            let (slope, values) = (of(spec).slope(), spec.shape.elements() as f64);
            slopes += slope.unwrap_or(0.0);
            measured_values += slope.map_or(0.0, |_| values);
            all_values += values;
        }
        let unit = (measured_values > 0.0).then(|| slopes / measured_values);
        let own = |spec: &TensorSpec| {
            let known = of(spec);
            let uses = known.experts.iter().map(|&count| f64::from(count));
            let mean = uses.clone().sum::<f64>() / spec.shape[2] as f64;
            let is_usable = known.experts.len() == spec.shape[2] && mean.is_normal();
            let experts = uses.filter(|_| is_usable).map(|count| count / mean).collect();
            let guessed =
                Own { source: spec.dtype, weight: 1.0, measured: Vec::new(), priority: known.prior, experts };
            let Some((slope, unit)) = known.slope().zip(unit) else { return guessed };
            let scale = unit * spec.shape.elements() as f64;
            let measured = known.costs.iter().map(|&(dtype, cost)| (dtype, cost / scale)).collect();
            Own { weight: slope / scale, measured, priority: 1.0, ..guessed }
        };
        Self { by_tensor: specs.iter().map(own).collect(), divergence: unit.map(|unit| unit * all_values) }
    }

    /// The error of one of a tensor's values when it is stored as `dtype`. Rounding twice adds up.
    pub fn of(&self, tensor: usize, dtype: DType) -> f64 {
        let own = &self.by_tensor[tensor];
        let rounding = |dtype| {
            let measured = own.measured.iter().find(|it| it.0 == dtype);
            measured.map_or(own.weight * squared_error(dtype), |it| it.1)
        };
        rounding(own.source) + if dtype == own.source { 0.0 } else { rounding(dtype) }
    }

    /// What multiplies that for a slice that holds these of the tensor's experts.
    pub fn of_experts(&self, tensor: usize, experts: std::ops::Range<usize>) -> f64 {
        let uses = self.by_tensor[tensor].experts.get(experts).filter(|uses| !uses.is_empty());
        uses.map_or(1.0, |uses| uses.iter().sum::<f64>() / uses.len() as f64)
    }

    /// What multiplies a tensor's errors when spare bytes are given out.
    pub(super) fn priority(&self, tensor: usize) -> f64 {
        self.by_tensor[tensor].priority
    }

    pub(super) fn is_measured(&self, tensor: usize) -> bool {
        !self.by_tensor[tensor].measured.is_empty()
    }
}
