//! How much each of a model's matrices matters: a guess by role and depth, and what an importance file adds to it.

use std::collections::HashMap;

use super::{Config, Model};
use crate::{Result, Role, TensorSpec, io::Importance, plan::Sensitivity};

/// How much an error in one value matters, by the start of the matrix's name within its layer. Any other has 1. All these
/// figures are rounded from the costs that were measured on the models of docs/quality.md.
const ROLES: &[(&str, f64)] =
    &[("attn_q.", 0.5), ("attn_k.", 0.5), ("attn_v.", 2.5), ("attn_output.", 1.3), ("ffn_gate", 0.7)];
/// What multiplies that for the down matrices of the first two layers, and for the last layer's feed-forward block.
const EARLY: f64 = 1.5;
const LAST: f64 = 2.5;
/// What multiplies it for routed experts, each of which few tokens see.
const EXPERTS: f64 = 0.1;

impl Model {
    /// By name, for the matrices among `specs`. It refuses importance that is for another model's shapes.
    ///
    /// `reorders` is whether neurons will be placed by their importance.
    pub(crate) fn sensitivities(
        &self,
        specs: &[TensorSpec],
        importance: Option<&Importance>,
        reorders: bool,
    ) -> Result<HashMap<String, Sensitivity>> {
        let mut all = HashMap::new();
        for spec in specs.iter().filter(|spec| spec.role == Role::Matrix) {
            let mut own = Sensitivity::default();
            if let Some((importance, weight)) = importance.zip(self.weight(&spec.name)) {
                let columns = weight.importance(importance)?.filter(|_| reorders && spec.shape[2] == 1);
                own.columns = columns.unwrap_or_default().to_vec();
                own.experts = importance.counts(weight.name()).to_vec();
                own.costs = importance
                    .costs(weight.name())
                    .iter()
                    .map(|&(dtype, cost)| (dtype, cost.into()))
                    .collect();
            }
            own.prior = self.prior(spec);
            all.insert(spec.name.clone(), own);
        }
        Ok(all)
    }

    fn prior(&self, spec: &TensorSpec) -> f64 {
        let (layer, &Config { layers, heads, kv_heads, .. }) = (spec.layer.unwrap_or(0), self.config());
        let module = self
            .weight(&spec.name)
            .and_then(|weight| weight.name().splitn(3, '.').nth(2))
            .unwrap_or_default();
        let role = ROLES.iter().find(|(start, _)| module.starts_with(start)).map_or(1.0, |role| role.1);
        let depth = match layer {
            0 | 1 if module.starts_with("ffn_down") => EARLY,
            _ if layer + 1 == layers && module.starts_with("ffn") => LAST,
            _ => 1.0,
        };
        // Every head that shares a key or a value sees its error.
        let is_shared = ["attn_k.", "attn_v."].iter().any(|start| module.starts_with(start));
        let readers = if is_shared { heads as f64 / kv_heads as f64 } else { 1.0 };
        role * depth * readers * if spec.shape[2] > 1 { EXPERTS } else { 1.0 }
    }
}
