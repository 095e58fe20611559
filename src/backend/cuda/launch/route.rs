//! Choosing each token's experts and their shares.

use super::{Plan, WARP, params};
use crate::graph::Routing;
use crate::sched::Operand;

/// The operands of a route.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub routing: Routing,
    pub logits: &'a Operand,
    pub indices: &'a Operand,
    pub shares: &'a Operand,
}

impl Plan<'_> {
    pub(super) fn route_params(&self, route: Route) -> params::RouteParams {
        params::RouteParams {
            top: self.top_params(route.indices.shape[0], route.logits, route.indices),
            shares: self.rows(route.shares),
            is_chosen: 0,
            among_all: (route.routing == Routing::AmongAll).into(),
        }
    }

    /// With `is_chosen` the indices are read, and not written.
    pub(super) fn route(&mut self, route: Route, is_chosen: bool) -> Option<()> {
        let params = params::RouteParams { is_chosen: is_chosen.into(), ..self.route_params(route) };
        let tokens = route.logits.rows();
        let warps = tokens.min(params::ROUTE_THREADS as usize / WARP);
        self.launch(("experts", "route"), [tokens.div_ceil(warps), 1, 1], [WARP, warps], &params).map(drop)
    }
}
