//! Many tokens times their experts: the tile kernels, over pairs of a token and a slot that are sorted by expert.
//!
//! The grid has room for the most tiles that any choice of experts could make, so it doesn't depend on the choice.

use super::Matmul;
use super::experts::Mixture;
use crate::backend::cuda::launch::{Plan, WARP, params, rows};
use crate::graph::GluOp;
use crate::sched::{Bank, Product, Products};

/// The shared memory that `group_pairs` may use.
const SORTING_BYTES: usize = 48 << 10;

impl Plan<'_> {
    /// A gate and an up matrix of two kinds take a launch each.
    pub(super) fn grouped(&mut self, mixture: &Mixture) -> Option<()> {
        let (gate, up) = (mixture.experts.bank, mixture.experts.up);
        match up {
            Some((up, glu)) if super::kind(&up.w) != super::kind(&gate.w) => {
                self.grouped_banks(mixture, gate, None, None)?;
                self.grouped_banks(mixture, up, None, Some(glu))
            }
            _ => self.grouped_banks(mixture, gate, up, None),
        }
    }

    /// With `late_glu`, the result holds the gate's products already.
    fn grouped_banks(
        &mut self,
        mixture: &Mixture,
        bank: Bank,
        up: Option<(Bank, GluOp)>,
        late_glu: Option<GluOp>,
    ) -> Option<()> {
        let (experts, (up, glu)) = (mixture.experts, up.unzip());
        let part = Product { w: bank.w, up: up.map(|up| up.w), addends: Vec::new(), out: experts.out };
        let products = Products { x: experts.x, norm: None, glu, parts: vec![part] };
        let groups = params::Groups {
            biases: [Some(bank), up]
                .map(|bank| bank.map(|bank| self.held_bias(&bank, experts.first)).unwrap_or_default()),
            late_activation: late_glu.map_or(params::FUNCTION_NONE, rows::glu),
            ..Default::default()
        };
        let mut matmul = Matmul { mixture: Some(mixture), ..Matmul::new(self, &products) };
        matmul.select(products.parts.iter().collect())?;
        (matmul.params.groups, matmul.params.jobs[0].out) = (groups, mixture.products);
        matmul.of_type(&bank.w)
    }
}

impl Matmul<'_, '_> {
    /// Launches the kernel that sorts the pairs into tiles of `width`, and gives the number of tiles.
    pub(super) fn group(&mut self, mixture: &Mixture, width: usize) -> Option<usize> {
        // One more group has the pairs whose experts the card lacks.
        let (pairs, groups) = (mixture.pairs, mixture.choices.held as usize + 1);
        let tile_count = (pairs + groups.min(pairs) * (width - 1)) / width;
        let params = params::GroupParams {
            choices: mixture.choices,
            columns: self.plan.reserve(pairs * size_of::<params::Column>()),
            tiles: self.plan.reserve(tile_count * size_of::<params::ExpertTile>()),
            pairs: pairs as u32,
            tile_count: tile_count as u32,
            width_log2: width.ilog2(),
            vectors: self.columns as u32,
        };
        (self.params.groups.columns, self.params.groups.tiles) = (params.columns, params.tiles);
        // Each warp has a count for each group, and so has the block.
        let counts_bytes = groups * size_of::<u32>();
        let most_warps = (SORTING_BYTES / counts_bytes).checked_sub(1).filter(|&warps| warps > 0)?;
        let warps = pairs.div_ceil(4 * WARP).max(groups.div_ceil(WARP)).min(most_warps).min(WARP);
        let launch = self.plan.launch(("experts", "group_pairs"), [1; 3], [warps * WARP, 1], &params)?;
        launch.shared_bytes = ((warps + 1) * counts_bytes) as u32;
        Some(tile_count)
    }
}
