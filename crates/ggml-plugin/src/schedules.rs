//! The work that has been compiled, so that a graph which comes again only has to be run.
//!
//! A server goes to and fro between many graphs: one for each batch size, slot and length of cache. They all work
//! in one scratch, so an idle one takes almost nothing of a card.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use piebald::{
    CompileOptions, Context, Error, Executable, Graph, Result, Schedule, Scratch, TensorSet, TensorSpec,
};

use crate::memory::Memory;
use crate::snapshot::{Piece, digest};
use crate::translate::{Results, Storage, translate};

/// A large model's token has about 500 for each card.
const MAX_TASKS: usize = 65_536;
/// Each holds streams and events too. With experts in main memory, a token takes one for each layer.
const MAX_SCHEDULES: usize = 512;
/// How many of the schedules that made the scratch grow are given room when it grows again.
const MAX_LARGEST: usize = 8;

pub struct Schedules {
    context: Context,
    options: CompileOptions,
    scratch: Option<Scratch>,
    largest: Vec<Schedule>,
    /// By the digest of their work.
    kept: HashMap<u128, Compiled>,
    runs: u64,
}

struct Compiled {
    executable: Executable,
    tasks: usize,
    /// Those of ggml's that it uses.
    addresses: BTreeSet<usize>,
    last_run: u64,
}

impl Schedules {
    pub fn new(context: Context, options: CompileOptions) -> Self {
        Self { context, options, scratch: None, largest: Vec::new(), kept: HashMap::new(), runs: 0 }
    }

    /// Runs the pieces as one graph, and waits for it.
    pub fn run(&mut self, pieces: &[Arc<Piece>], memory: &mut Memory) -> Result<()> {
        let key = digest(&pieces.iter().map(|piece| piece.digest).collect::<Vec<_>>());
        let mut compiled = match self.kept.remove(&key) {
            Some(compiled) => compiled,
            None => self.compile(pieces, memory)?,
        };
        compiled.executable.run()?;
        self.runs += 1;
        compiled.last_run = self.runs;
        self.kept.insert(key, compiled);
        Ok(())
    }

    /// Drops those that use memory which has been freed, as they would keep it alive.
    pub fn forget(&mut self, freed: Range<usize>) {
        self.kept.retain(|_, compiled| compiled.addresses.range(freed.clone()).next().is_none());
        if self.kept.is_empty() {
            self.clear();
        }
    }

    /// Tries again without the scratch and all that is compiled, if memory runs out.
    pub fn making_room<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let has_room_to_give = !self.largest.is_empty();
        match attempt(self) {
            Err(Error::OutOfMemory { .. }) if has_room_to_give => {
                self.clear();
                attempt(self)
            }
            outcome => outcome,
        }
    }

    fn clear(&mut self) {
        (self.kept, self.scratch, self.largest) = Default::default();
    }

    fn compile(&mut self, pieces: &[Arc<Piece>], memory: &mut Memory) -> Result<Compiled> {
        self.evict();
        // A failure to house a weight isn't one that less scratch could mend, so that comes first.
        let work = Work::new(pieces, memory, Results::InScratch)?;
        memory.report_conversions();
        match self.making_room(|schedules| schedules.prepare(&work)) {
            // ggml has reserved room for every result, so this needs little more.
            Err(error @ Error::OutOfMemory { .. }) => {
                tracing::warn!(
                    "{error}, so a graph runs unfused in ggml's buffer; a smaller -ub or -c would leave room"
                );
                self.clear();
                self.prepare(&Work::new(pieces, memory, Results::InPlace)?)
            }
            outcome => outcome,
        }
    }

    fn prepare(&mut self, work: &Work) -> Result<Compiled> {
        let Work { graph, tensors, .. } = work;
        let in_scratch = |scratch| self.context.compile_in(graph, tensors, &self.options, scratch);
        let mut executable = match self.scratch.as_ref().map(in_scratch) {
            None | Some(Err(Error::ScratchTooSmall(_))) => {
                let scratch = self.grow(graph)?;
                self.context.compile_in(graph, tensors, &self.options, &scratch)?
            }
            Some(outcome) => outcome?,
        };
        work.constants.iter().try_for_each(|(input, bytes)| executable.set_input_bytes(*input, bytes))?;
        let counts = executable.schedule().counts();
        tracing::debug!(
            "compiled {} nodes into {} tasks ({} fused, {} on slices, {} captured) and {} peer copies, in {} ms",
            work.nodes,
            counts.tasks,
            counts.fused_tasks,
            counts.split_tasks,
            counts.captured_tasks,
            counts.peer_copies,
            work.started.elapsed().as_millis()
        );
        Ok(Compiled { executable, tasks: counts.tasks, addresses: work.addresses.clone(), last_run: 0 })
    }

    /// Replaces the scratch by one that holds `graph` too. The old one goes first, with all that ran in it.
    fn grow(&mut self, graph: &Graph) -> Result<Scratch> {
        (self.kept, self.scratch) = Default::default();
        self.largest.truncate(MAX_LARGEST - 1);
        self.largest.insert(0, self.context.final_schedule(graph, graph.tensors(), &self.options)?);
        let scratch = self.context.scratch(&self.largest.iter().collect::<Vec<_>>())?;
        Ok(self.scratch.insert(scratch).clone())
    }

    /// Drops those that have been idle longest, until the rest are within the limits.
    fn evict(&mut self) {
        let mut tasks: usize = self.kept.values().map(|compiled| compiled.tasks).sum();
        while tasks > MAX_TASKS || self.kept.len() >= MAX_SCHEDULES {
            let oldest = self.kept.iter().min_by_key(|(_, compiled)| compiled.last_run).map(|(&key, _)| key);
            tasks -= oldest.and_then(|key| self.kept.remove(&key)).map_or(tasks, |compiled| compiled.tasks);
        }
    }
}

/// Some pieces as a graph over the real buffers.
struct Work {
    graph: Graph,
    constants: Vec<(piebald::NodeId, Vec<u8>)>,
    tensors: TensorSet,
    addresses: BTreeSet<usize>,
    nodes: usize,
    started: Instant,
}

impl Work {
    fn new(pieces: &[Arc<Piece>], memory: &mut Memory, results: Results) -> Result<Self> {
        let (started, nodes) = (Instant::now(), pieces.iter().map(|piece| piece.steps.len()).sum());
        let mut storage = Allocated { memory, tensors: TensorSet::default(), addresses: BTreeSet::new() };
        let translation = translate(pieces, &mut storage, results)?;
        let Allocated { tensors, addresses, .. } = storage;
        Ok(Self {
            graph: translation.graph,
            constants: translation.constants,
            tensors,
            addresses,
            nodes,
            started,
        })
    }
}

/// The real buffers, noting what a graph uses of them.
struct Allocated<'a> {
    memory: &'a mut Memory,
    tensors: TensorSet,
    /// One in each of the tensors.
    addresses: BTreeSet<usize>,
}

impl Storage for Allocated<'_> {
    fn locate(&mut self, address: usize) -> Result<(TensorSpec, usize)> {
        let (tensor, offset) = self.memory.locate(address)?;
        if self.addresses.insert(address - offset) {
            self.tensors.insert(tensor.clone())?;
        }
        Ok((tensor.spec().clone(), offset))
    }

    fn is_static(&mut self, address: usize) -> bool {
        self.memory.is_static(address)
    }
}
