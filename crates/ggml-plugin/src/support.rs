//! Answers whether a device runs a node, by translating and scheduling it. So there is no second list of
//! what is supported to keep in step.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use piebald::{BufferType, CompileOptions, Context, DeviceId, Error, Result, TensorSpec};

use crate::memory::Memory;
use crate::snapshot::{Piece, Step, digest};
use crate::translate::{Results, Storage, translate};
use crate::weights::bytes_spec;

/// The room that each operand is given, as it may have no address yet.
const STAND_IN_BYTES: usize = 1 << 44;
/// Each batch size brings a few hundred questions.
const MAX_ANSWERS: usize = 1 << 16;

pub struct Support {
    context: Context,
    /// By the digest of a step. ggml asks several times about each node of each new graph.
    answers: HashMap<u128, bool>,
    /// How many groups of devices are in `-sm tensor`.
    pub teams: usize,
    /// The errors that have been printed.
    told: HashSet<String>,
}

impl Support {
    pub fn new(context: Context) -> Self {
        Self { context, answers: HashMap::new(), teams: 0, told: HashSet::new() }
    }

    pub fn forget(&mut self) {
        self.answers.clear();
    }

    pub fn runs(&mut self, memory: &Memory, mut step: Step) -> bool {
        (step.name, step.uses, step.is_enabled) = (String::new(), 0, true);
        if !step.computes() {
            return true;
        }
        // Only cards are fast at attention over a list of rows. llama.cpp asks once, and does without if it is declined.
        let is_card = self.context.info(step.device).is_ok_and(|info| info.compute_capability.is_some());
        if step.op == "FLASH_ATTN_EXT" && step.source(5).is_some() && !is_card {
            return false;
        }
        let danger = self.danger(&step);
        for (index, operand) in step.sources.iter_mut().flatten().chain([&mut step.result]).enumerate() {
            if memory.matrix_at(operand.root).is_none() {
                operand.root = index * STAND_IN_BYTES;
            }
        }
        if self.answers.len() > MAX_ANSWERS {
            self.forget();
        }
        let op = step.op;
        *self.answers.entry(digest(&(&step, danger))).or_insert_with(|| {
            let Err(reason) = check_stays_on_its_device(&self.context, memory, step) else { return true };
            match danger.map(|advice| format!("{op} is refused: {reason}. {advice}")) {
                Some(message) if self.told.insert(message.clone()) => tracing::error!("{message}"),
                _ => tracing::debug!("{op} is left to ggml: {reason}"),
            }
            false
        })
    }

    /// What to tell the user, if ggml is known to crash without a reason when this step is declined.
    fn danger(&self, step: &Step) -> Option<&'static str> {
        if step.result.is_cache {
            Some("ggml will abort: choose f16, bf16, q8_0 or q4_0 with -ctk and -ctv")
        } else if step.result.is_view {
            Some("It works in place, so ggml will crash: keep this model off the PIEBALD devices")
        } else if self.teams > 0 && step.op != "GET_ROWS" {
            // The embeddings are looked up on the CPU in any case.
            Some("With -sm tensor ggml crashes on that: use -sm layer, where its CPU takes the op")
        } else {
            None
        }
    }
}

fn check_stays_on_its_device(context: &Context, memory: &Memory, step: Step) -> Result<()> {
    let mut storage = StandIns { memory, device: step.device };
    let graph = translate(&[Arc::new(Piece::new(vec![step]))], &mut storage, Results::InScratch)?.graph;
    let schedule = context.schedule(&graph, graph.tensors(), &CompileOptions::default())?;
    let host = context.host();
    let is_on_host = |spec: &TensorSpec| match &spec.buffer {
        Some(BufferType::Split(split)) => split.slices().iter().any(|slice| slice.device == host),
        buffer => *buffer == Some(BufferType::Device(host)),
    };
    if schedule.counts_on(host).tasks > 0 && !graph.tensors().iter().any(is_on_host) {
        return Err(Error::Unsupported(schedule.warnings().join("; ")));
    }
    Ok(())
}

/// The real matrices, and imagined bytes for all else.
struct StandIns<'a> {
    memory: &'a Memory,
    device: DeviceId,
}

impl Storage for StandIns<'_> {
    fn locate(&mut self, address: usize) -> Result<(TensorSpec, usize)> {
        let imagined = || bytes_spec("operand", address, STAND_IN_BYTES, self.device);
        Ok((self.memory.matrix_at(address).cloned().unwrap_or_else(imagined), 0))
    }

    fn is_static(&mut self, _: usize) -> bool {
        true
    }
}
