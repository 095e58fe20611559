//! How a model is loaded and run, and what the planner needs to know of that.

use std::{collections::HashMap, sync::Arc};

use super::{
    Session, Speculation,
    passes::{EXACT, padded},
};
use crate::io::{Importance, SliceCache};
use crate::model::{Cache, Config, DraftNodes, Model, Output, PassShape, Readout};
use crate::plan::{ModelPlan, Workload};
use crate::{CompileOptions, Result, Tensor};

/// What a card may take to move a sequence's rows.
const MOVING_BYTES: usize = 2 << 20;

/// How an [`Engine`](super::Engine) or a [`Session`] loads and runs its model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The KV cache, which must be the one that the tensors were placed for.
    pub cache: Cache,
    /// The most tokens in one pass. Longer inputs take several.
    pub batch: usize,
    /// How its graphs are compiled.
    pub compile: CompileOptions,
    /// Where converted slices are kept for the next start. The default is nowhere.
    pub slice_cache: Option<Arc<SliceCache>>,
    /// How much each column of each weight matters, for the quantisers. The default is no such knowledge.
    pub importance: Option<Arc<Importance>>,
    /// Whether importance also gives the neurons that matter most to the finest slice. On by default.
    pub reorder: bool,
    /// How [`generate`](super::Engine::generate) drafts.
    pub speculation: Speculation,
    /// The tensors that other models have too, each with its storage if one of those is loaded.
    pub(super) shared: HashMap<String, Option<Tensor>>,
}

impl EngineOptions {
    /// The default of [`batch`](Self::batch).
    pub const DEFAULT_BATCH: usize = 512;

    /// The defaults, with this cache.
    pub fn new(cache: Cache) -> Self {
        Self {
            cache,
            batch: Self::DEFAULT_BATCH,
            compile: CompileOptions::default(),
            slice_cache: None,
            importance: None,
            reorder: true,
            speculation: Speculation::default(),
            shared: HashMap::new(),
        }
    }

    /// Makes the session one of a group, of whose plan `own` is its part. `loaded` has the sessions of the group
    /// that exist so far, in the plan's order. What they have stored already is used, not stored again.
    pub fn share(&mut self, own: &ModelPlan, loaded: &[Option<&Session>]) -> Result<()> {
        for (name, other) in &own.shared {
            let storage = self.shared.entry(name.clone()).or_default();
            if let Some(Some(session)) = loaded.get(*other) {
                *storage = Some(session.tensors().get(name)?.clone());
            }
        }
        Ok(())
    }

    /// The most tokens that a pass can have.
    pub(super) fn longest_pass(&self) -> usize {
        self.batch.min(self.cache.context)
    }

    /// The most tokens that one sequence can have in a pass.
    pub(super) fn longest_run(&self, model: &Model) -> usize {
        let has_ring = model.window().is_some_and(|window| self.cache.ring(window).is_some());
        if has_ring { self.longest_pass().min(self.cache.window_batch) } else { self.longest_pass() }
    }

    /// The most drafts that one pass can check, and that the layers can drop again at no cost.
    pub(super) fn most_drafts(&self, model: &Model) -> usize {
        let limits = [Some(model), model.draft_model()].into_iter().flatten().map(|model| {
            let checked = self.longest_run(model).saturating_sub(1);
            if model.is_recurrent() { checked.min(self.cache.rollback) } else { checked }
        });
        limits.fold(self.speculation.most_drafts(), usize::min)
    }

    /// The same options for a draft model, which the target's importance says nothing of.
    pub(super) fn for_draft_model(&self) -> Self {
        Self { importance: None, shared: HashMap::new(), speculation: Speculation::NONE, ..self.clone() }
    }
}

impl Model {
    /// What an engine or a session with these options will need, if no batch asks for more than `output`. A
    /// [draft model](Self::draft_model) has a workload of its own.
    pub fn workload(&self, name: &str, options: &EngineOptions, output: Output) -> Result<Workload> {
        let longest = options.longest_pass().max(1);
        let graph = |tokens, rows: usize, readout| {
            let shape = PassShape::new(tokens, padded(rows).min(tokens), readout);
            self.pass_graph(options.cache, shape).map(|pass| pass.graph)
        };
        let (rows, readout) = match output {
            Output::Token => (options.cache.sequences, Readout::Likeliest(1)),
            Output::LastLogits => (options.cache.sequences, Readout::Logits),
            Output::InputSquares => (longest, Readout::InputSquares),
            _ => (longest, Readout::Logits),
        };
        let single = if output == Output::InputSquares { readout } else { Readout::Likeliest(1) };
        let mut workload = Workload::new(name, graph(1, 1, single)?);
        if longest > 1 {
            workload.prefill = Some((graph(longest, rows, readout)?, longest));
        }
        workload.shares_scratch = true;
        workload.sensitivities =
            self.sensitivities(workload.decode.tensors(), options.importance.as_deref(), options.reorder)?;
        // A short pass has more than either of those: logits for every token, both in parts and gathered, and
        // mailboxes, which take 16 bytes a value for each of up to four cards.
        let Config { vocabulary, width, .. } = *self.config();
        let rows = longest.min(EXACT).max(options.most_drafts(self) + 1);
        let rows = if self.has_drafter() { rows.max(DraftNodes::CANDIDATES) } else { rows };
        workload.scratch_margin = rows * (2 * vocabulary * size_of::<f32>() + 64 * width);
        workload.scratch_margin += if options.cache.sequences > 1 { MOVING_BYTES } else { 0 };
        if output == Output::Costs {
            workload.scratch_margin += super::costs::stand_in_bytes(self, options.cache)?;
        }
        Ok(workload)
    }
}
