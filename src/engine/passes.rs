//! Compiled passes, kept by their padded size. All of them run in one scratch.

use super::{EngineOptions, Weights};
use crate::model::{PassGraph, PassInputs, PassShape, Readout};
use crate::{Error, Executable, Graph, Inputs, NodeId, Result, Scratch, Tensor, TensorSet};

/// A pass of up to this many tokens has exactly its size, and gives a row for each. So every step of one such size
/// uses one pass, whichever rows it wants.
pub(super) const EXACT: usize = 8;
/// How many passes are kept of those sizes, and how many of longer ones. The least recently used goes first.
const KEPT: [usize; 2] = [4 * EXACT, 8];

/// Rounds up, by under an eighth past 64.
pub(super) fn padded(count: usize) -> usize {
    if count <= EXACT {
        count.max(1)
    } else {
        count.next_multiple_of((count.next_power_of_two() / 16).max(EXACT))
    }
}

/// The pass that serves `tokens`, of which `rows` are wanted.
pub(super) fn shape_for(tokens: usize, rows: usize, readout: Readout, longest: usize) -> PassShape {
    // Padding would be counted among the squares.
    if tokens <= EXACT || readout == Readout::InputSquares {
        return PassShape::new(tokens, tokens, readout);
    }
    let tokens = padded(tokens).min(longest);
    PassShape::new(tokens, padded(rows).min(tokens), readout)
}

struct Pass {
    shape: PassShape,
    executable: Executable,
    /// The pass's own, and then those of each step of a draft model.
    inputs: Vec<PassInputs<NodeId>>,
    /// The readout, the hidden rows, and a round's tokens and scores.
    outputs: [Option<NodeId>; 4],
    runs: usize,
}

impl Pass {
    fn new(
        shape: PassShape,
        graph: PassGraph,
        compile: impl FnOnce(&Graph) -> Result<Executable>,
    ) -> Result<Self> {
        let PassGraph { graph, inputs, output, hidden, drafts, .. } = graph;
        let [tokens, scores] = drafts.as_ref().map_or([None; 2], |own| [own.tokens, own.scores].map(Some));
        let inputs = [inputs].into_iter().chain(drafts.into_iter().flat_map(|own| own.steps)).collect();
        Ok(Self {
            shape,
            executable: compile(&graph)?,
            inputs,
            outputs: [Some(output), hidden, tokens, scores],
            runs: 0,
        })
    }

    /// Counts a run that has ended, and gives its results.
    fn results(&mut self) -> Result<Results<'_>> {
        self.runs += 1;
        let [readout, hidden, tokens, scores] = self.outputs;
        let floats = |node: Option<NodeId>| node.map_or(Ok(&[][..]), |node| self.executable.output(node));
        Ok(Results {
            readout: floats(readout)?,
            hidden: floats(hidden)?,
            tokens: tokens.map_or(Ok(&[][..]), |node| self.executable.output(node))?,
            scores: floats(scores)?,
        })
    }
}

/// What a pass gave. A part that it doesn't have is empty.
pub(super) struct Results<'a> {
    pub readout: &'a [f32],
    pub hidden: &'a [f32],
    pub tokens: &'a [i32],
    pub scores: &'a [f32],
}

#[derive(Default)]
pub(super) struct Passes {
    /// The most recently used is last.
    kept: Vec<Pass>,
    scratch: Option<Scratch>,
}

impl Passes {
    /// Makes the pass of this shape the one to [`run`](Self::run), compiling it if it isn't kept. A round may need
    /// the `tensors` of two engines.
    pub fn prepare<'a>(
        &mut self,
        shape: PassShape,
        weights: &Weights,
        tensors: impl Iterator<Item = &'a Tensor>,
        options: &EngineOptions,
    ) -> Result<()> {
        if let Some(at) = self.kept.iter().position(|pass| pass.shape == shape) {
            self.kept[at..].rotate_left(1);
            return Ok(());
        }
        // Each holds host memory for its output, which for these may be hundreds of megabytes.
        let is_bulky =
            |shape: PassShape| shape.rows > EXACT && (shape.readout == Readout::Logits || shape.hidden);
        self.kept.retain(|pass| !(is_bulky(shape) && is_bulky(pass.shape)));
        let is_long = shape.tokens > EXACT;
        let alike: Vec<_> =
            (0..self.kept.len()).filter(|&at| (self.kept[at].shape.tokens > EXACT) == is_long).collect();
        if alike.len() >= KEPT[usize::from(is_long)] {
            self.kept.remove(alike[0]);
        }

        let (context, mut all) = (&weights.0.context, TensorSet::default());
        tensors.cloned().try_for_each(|tensor| all.insert(tensor))?;
        let build = |shape| weights.model().pass_graph(options.cache, shape);
        let compile = |shape, graph, scratch: &Scratch| {
            Pass::new(shape, graph, |graph| context.compile_in(graph, &all, &options.compile, scratch))
        };
        if let Some(scratch) = &self.scratch {
            match compile(shape, build(shape)?, scratch) {
                Err(Error::ScratchTooSmall(_)) => {}
                pass => return pass.map(|pass| self.kept.push(pass)),
            }
        }

        // The old scratch goes before the new one is made, and what ran in it is compiled again now, so that no later
        // step has to.
        self.scratch = None;
        let shapes: Vec<_> = self.kept.drain(..).map(|pass| pass.shape).chain([shape]).collect();
        // With room for the longest pass and the longest round from the start, that is rare.
        let (longest, drafts) = (options.longest_pass(), options.most_drafts(weights.model()));
        let usual =
            [longest, longest.min(4)].map(|tokens| shape_for(tokens, 1, Readout::Likeliest(1), longest));
        let round = (drafts > 0 && weights.model().has_drafter())
            .then(|| PassShape::round(drafts, Readout::Likeliest(1)));
        let specs: Vec<_> = all.iter().map(|tensor| tensor.spec().clone()).collect();
        let schedule = |shape| context.final_schedule(&build(shape)?.graph, &specs, &options.compile);
        let schedules =
            shapes.iter().copied().chain(usual).chain(round).map(schedule).collect::<Result<Vec<_>>>()?;
        let schedules: Vec<_> = schedules.iter().collect();
        let scratch = match context.scratch(&schedules) {
            // A caller that planned for short passes alone may have no room for more.
            Err(Error::OutOfMemory { .. }) => context.scratch(&schedules[..shapes.len()]),
            made => made,
        };
        let scratch = self.scratch.insert(scratch?);
        shapes
            .into_iter()
            .try_for_each(|shape| compile(shape, build(shape)?, scratch).map(|pass| self.kept.push(pass)))
    }

    /// Whether the latest pass ran for the first time, which takes longer.
    pub fn was_new(&self) -> bool {
        self.kept.last().is_none_or(|pass| pass.runs <= 1)
    }

    /// Runs the prepared pass on its own inputs, which those of a draft model's steps follow.
    pub fn run(&mut self, inputs: &[PassInputs<Vec<i32>>]) -> Result<Results<'_>> {
        let pass = self.prepared()?;
        set_inputs(&mut pass.executable.inputs(), &pass.inputs, inputs)?;
        pass.executable.run()?;
        pass.results()
    }

    /// Runs the prepared pass on all the inputs that `next` gives, and gives the results of the last.
    pub fn run_each(
        &mut self,
        mut next: impl FnMut() -> Result<Option<PassInputs<Vec<i32>>>>,
    ) -> Result<Results<'_>> {
        let pass = self.prepared()?;
        pass.executable.run_each(|inputs| match next()? {
            Some(values) => set_inputs(inputs, &pass.inputs, &[values]).map(|()| true),
            None => Ok(false),
        })?;
        pass.results()
    }

    fn prepared(&mut self) -> Result<&mut Pass> {
        self.kept.last_mut().ok_or_else(|| Error::Invalid("no pass has been prepared".into()))
    }
}

fn set_inputs(
    inputs: &mut Inputs,
    nodes: &[PassInputs<NodeId>],
    values: &[PassInputs<Vec<i32>>],
) -> Result<()> {
    let mut pairs = nodes.iter().flat_map(PassInputs::all).zip(values.iter().flat_map(PassInputs::all));
    pairs.try_for_each(|(&node, values)| inputs.set(node, values))
}
