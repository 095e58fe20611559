//! The types that a model has been given, and what they are estimated to cost beside one type for all.

use std::collections::BTreeMap;

use crate::plan::candidate::Placed;
use crate::plan::problem::{Member, Problem};
use crate::{DType, Role};

/// Whole matrices leave a few bytes of a budget unused, so a size this many times as great counts as the same.
const SAME_SIZE: f64 = 1.005;

/// The types of a model's matrices, where the planner has chosen them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TypeSummary {
    /// By role, and then by device.
    pub roles: Vec<RoleTypes>,
    /// Whether the costs rest on measured ones. They are then KL divergences, and otherwise mean squared errors.
    pub is_measured: bool,
    /// The estimated cost of these types.
    pub cost: f64,
    /// The finest allowed type that takes no more bytes, as the type of every matrix, with its estimated cost.
    pub uniform: Option<(DType, f64)>,
}

/// The matrices that have one name in every layer, on one device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoleTypes {
    /// What is left of their names without the layer, such as `ffn_down`.
    pub role: String,
    /// How device lists name the device.
    pub device: String,
    /// Each type with its fraction of their values, the finest first.
    pub types: Vec<(DType, f64)>,
}

/// `blk.3.ffn_down.weight` gives `ffn_down`, and `up3` gives `up`.
fn role(name: &str) -> &str {
    let name = name.strip_suffix(".weight").unwrap_or(name);
    name.rsplit('.').next().unwrap_or(name).trim_end_matches(|letter: char| letter.is_ascii_digit())
}

impl TypeSummary {
    pub(in crate::plan) fn new(problem: &Problem, member: &Member, placed: &Placed) -> Self {
        let mut values: BTreeMap<_, BTreeMap<DType, f64>> = BTreeMap::new();
        for spec in placed.placement.tensors().iter().filter(|spec| spec.role == Role::Matrix) {
            for part in problem.rig.machine.parts(spec) {
                let own = values.entry((role(&spec.name), part.device)).or_default();
                *own.entry(part.dtype).or_default() += part.shape.elements() as f64;
            }
        }
        let roles = values.into_iter().map(|((role, device), values)| {
            let total: f64 = values.values().sum();
            let mut types: Vec<_> =
                values.into_iter().map(|(dtype, own)| (dtype, own / total.max(1.0))).collect();
            types.sort_by(|a, b| b.0.bits_per_value().total_cmp(&a.0.bits_per_value()));
            RoleTypes { role: role.into(), device: problem.rig.profiles[device.0].info.id.clone(), types }
        });

        let (specs, scale) = (member.workload.decode.tensors(), member.errors.divergence.unwrap_or(1.0));
        // A type that can't hold most of the rows is not what the model would be in, but those that it falls back to are.
        let stand_ins = specs.iter().filter(|spec| spec.role == Role::Matrix).take(1).flat_map(|first| {
            problem.options.allowed_types.iter().map(|dtype| dtype.fitting(first.shape[0]))
        });
        let uniforms = stand_ins.filter_map(|dtype| {
            let types = specs.iter().map(|spec| {
                let fitted = dtype.fitting(spec.shape[0]);
                if fitted.bits_per_value() < spec.dtype.bits_per_value() { fitted } else { spec.dtype }
            });
            let types: Vec<_> = types.collect();
            (super::mean_bits(specs, &types) <= SAME_SIZE * placed.bits)
                .then(|| (dtype, scale * member.mean_error(&types)))
        });
        Self {
            roles: roles.collect(),
            is_measured: member.errors.divergence.is_some(),
            cost: scale * placed.error,
            uniform: uniforms.min_by(|a, b| a.1.total_cmp(&b.1)),
        }
    }
}
