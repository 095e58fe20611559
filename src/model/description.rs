//! A model as its headers describe it: enough to build its graphs, with nothing loaded.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use super::{
    Cache, Config, Memory, PassGraph, PassInputs, PassShape, Readout, Tokenizer, Weight,
    arch::{self, Architecture},
    checkpoint::Checkpoint,
    drafter::Duty,
    drafts::{self, HIDDEN_STATE},
    net::{Net, Parts},
};
use crate::{
    DType, Error, Graph, NodeId, PlaceOptions, Placement, Result, TensorSpec,
    io::{Access, FileTensor, Metadata, TensorFile},
};

/// What a pass over some tokens gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// The likeliest token to follow the last, as one `i32`. It is -1 if every logit is NaN.
    Token,
    /// The logits after the last token.
    LastLogits,
    /// The logits after each token.
    AllLogits,
    /// For each of the layers' matrices in the order of the graph's tensors, and for each of its columns: the sum
    /// over the tokens of the squared input. Two or more experts have those sums one after another, each over the
    /// tokens that chose it, and then how many tokens chose each.
    InputSquares,
    /// As `AllLogits`, with the room that [`Session::measure_costs`](super::Session::measure_costs) needs.
    Costs,
}

/// One pass of a model over a fixed number of tokens of one sequence, at any position.
#[non_exhaustive]
pub struct ModelGraph {
    /// The graph. Its [`tensors`](Graph::tensors) are the model's weights and state.
    pub graph: Graph,
    /// The input that takes one `i32` id per token.
    pub tokens: NodeId,
    /// The input that takes one `i32` position per token.
    pub positions: NodeId,
    /// The one output.
    pub output: NodeId,
}

/// How many tensors a message names before it only counts them.
const NAMED_TENSORS: usize = 4;

/// An opened and checked model, none of whose weights has been loaded yet. Clones share it.
#[derive(Clone)]
pub struct Model {
    checkpoint: Arc<Checkpoint>,
    architecture: Arc<dyn Architecture>,
    config: Config,
    /// The weights that the graphs read.
    weights: Arc<HashMap<String, Weight>>,
    pub(super) duty: Duty,
}

impl Model {
    /// Opens a GGUF file, by any shard's name, or a Hugging Face folder.
    ///
    /// It fails if the architecture or one of its settings is not supported, or if a tensor is missing, has the
    /// wrong shape or an unsupported type, or would go unused, or if a download has left zeros in place of weights.
    pub fn open(path: impl AsRef<Path>, access: Access) -> Result<Self> {
        let mut checkpoint = Checkpoint::open(path.as_ref(), access)?;
        let (architecture, config) = arch::read(&checkpoint)?;
        checkpoint.separate(architecture.joined_qkv())?;
        let wanted = || checkpoint.weights.iter().filter(|weight| !architecture.skips(weight.name()));
        let in_file: HashSet<_> = wanted().map(Weight::name_in_file).collect();
        checkpoint.file.check_types(|name| in_file.contains(name))?;
        warn_of_conversions(checkpoint.file.tensors());

        let duty = Duty::Alone;
        let weights = weights_of(Parts {
            checkpoint: &checkpoint,
            architecture: &*architecture,
            config: &config,
            duty: &duty,
        })?;
        let unused = wanted().filter(|weight| !weights.contains_key(weight.name()));
        refuse_unused(&checkpoint, unused.map(Weight::name_in_file).collect())?;
        checkpoint.check_complete()?;
        Ok(Self { checkpoint: Arc::new(checkpoint), architecture, config, weights: Arc::new(weights), duty })
    }

    /// The same model with another part to play, whose weights are checked as those of any.
    pub(super) fn with_duty(&self, duty: Duty) -> Result<Self> {
        let weights = Arc::new(weights_of(Parts { duty: &duty, ..self.parts() })?);
        Ok(Self { weights, duty, ..self.clone() })
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The files that hold its tensors.
    pub fn file(&self) -> &TensorFile {
        &self.checkpoint.file
    }

    /// Its settings under GGUF's keys. Those of a Hugging Face folder are translated from `config.json`, and
    /// leave out the tokenizer.
    pub fn metadata(&self) -> &Metadata {
        self.checkpoint.metadata()
    }

    /// Its weights, in the order of the files.
    ///
    /// They are laid out as GGUF has them, except that a Hugging Face folder's Q and K keep that format's
    /// order of rows. A tensor that holds several weights is listed as those.
    pub fn weights(&self) -> &[Weight] {
        &self.checkpoint.weights
    }

    /// What belongs in the tensor that its graphs call `name`. State has nothing.
    pub fn weight(&self, name: &str) -> Option<&Weight> {
        self.weights.get(name)
    }

    /// Reads its tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match self.checkpoint.folder() {
            Some(folder) => Tokenizer::from_folder(folder, self.config.vocabulary),
            None => Tokenizer::from_gguf(self.metadata(), self.file().path()),
        }
    }

    /// What a layer remembers.
    pub fn memory(&self, layer: usize) -> Memory {
        self.architecture.memory(layer)
    }

    /// What one of the state tensors in its graphs remembers.
    pub fn memory_of(&self, state: &TensorSpec) -> Memory {
        match self.is_of_mtp_block(&state.name) {
            true if state.name.ends_with(HIDDEN_STATE) => Memory::Recurrent,
            true => self.memory(self.config.layers),
            false => self.memory(state.layer.unwrap_or(0)),
        }
    }

    /// Whether it keeps state in [slots](Cache::slots), and so needs [`Cache::rollback`] to drop tokens cheaply.
    pub fn is_recurrent(&self) -> bool {
        self.uses_mtp() || (0..self.config.layers).any(|layer| self.memory(layer) == Memory::Recurrent)
    }

    /// The window of the layers that have one.
    pub fn window(&self) -> Option<usize> {
        (0..self.config.layers).find_map(|layer| match self.memory(layer) {
            Memory::Window(window) => Some(window),
            _ => None,
        })
    }

    /// The graph of a pass over tokens of any sequences. All graphs for one `cache` declare the same tensors, except
    /// that a round also has those of a [draft model](Self::draft_model).
    pub fn pass_graph(&self, cache: Cache, shape: PassShape) -> Result<PassGraph> {
        self.check_pass(cache, shape.tokens, shape.rows)?;
        let mut graph = Graph::new();
        let inputs = PassInputs::declare(&mut graph, shape.tokens, shape.rows)?;
        let drafts =
            (shape.drafts > 0).then(|| drafts::add(&mut graph, self, cache, shape, &inputs)).transpose()?;
        let tokens = drafts.as_ref().map_or(inputs.tokens, |drafts| drafts.tokens);
        let mut net = Net::mixed(&mut graph, self.parts(), cache, PassInputs { tokens, ..inputs })?;
        let (output, hidden) = if shape.readout == Readout::InputSquares {
            (net.measure()?, None)
        } else {
            let head = net.forward()?;
            let output = match shape.readout {
                Readout::Likeliest(count) => graph.top_k(head.logits, count.min(self.config.vocabulary))?,
                _ => head.logits,
            };
            (output, shape.hidden.then_some(head.hidden))
        };
        [output].into_iter().chain(hidden).try_for_each(|node| graph.output(node))?;
        Ok(PassGraph { graph, inputs, output, hidden, drafts })
    }

    /// A simpler graph, for a cache that holds one sequence with one recurrent state and no [ring](Cache::ring).
    /// It stores keys and values as they are, never [rotated](Cache::rotated), and has no part in speculation.
    pub fn graph(&self, cache: Cache, tokens: usize, output: Output) -> Result<ModelGraph> {
        let rows = if matches!(output, Output::Token | Output::LastLogits) { 1 } else { tokens };
        let mut graph = Graph::new();
        let mut net = self.simple_net(&mut graph, cache, tokens, rows)?;
        let (tokens, positions) = (net.tokens, net.positions);
        let mut result = if output == Output::InputSquares { net.measure()? } else { net.forward()?.logits };
        if output == Output::Token {
            result = graph.argmax(result)?;
        }
        graph.output(result)?;
        Ok(ModelGraph { graph, tokens, positions, output: result })
    }

    /// The start of such a graph, whose last `rows` tokens give logits.
    pub(super) fn simple_net<'a>(
        &'a self,
        graph: &'a mut Graph,
        cache: Cache,
        tokens: usize,
        rows: usize,
    ) -> Result<Net<'a>> {
        if cache.slots() > 1 || self.window().is_some_and(|window| cache.ring(window).is_some()) {
            return Err(Error::Invalid("a cache with several slots or with rings needs `pass_graph`".into()));
        }
        self.check_pass(cache, tokens, rows)?;
        let positions = graph.input("positions", DType::I32, [tokens])?;
        let tokens = graph.input("tokens", DType::I32, [tokens])?;
        let parts = Parts { duty: &Duty::Alone, ..self.parts() };
        Ok(Net::single(graph, parts, Cache { rotated: false, ..cache }, [tokens, positions], rows))
    }

    /// Decides where its weights and state go, and in which types. Those of a draft model follow its own.
    pub fn place(&self, cache: Cache, options: &PlaceOptions) -> Result<Placement> {
        let PassGraph { mut graph, inputs, .. } =
            self.pass_graph(cache, PassShape::new(1, 1, Readout::Logits))?;
        if let Some(draft) = self.draft_model() {
            Net::mixed(&mut graph, draft.parts(), cache, inputs)?.forward()?;
        }
        crate::place(&graph, options)
    }

    fn check_pass(&self, cache: Cache, tokens: usize, rows: usize) -> Result<()> {
        cache.check(&self.config)?;
        if !(1..=cache.context).contains(&tokens) {
            return Err(Error::Invalid(format!("a pass takes 1 to {} tokens, not {tokens}", cache.context)));
        }
        if !(1..=tokens).contains(&rows) {
            return Err(Error::Invalid(format!(
                "a pass of {tokens} tokens gives 1 to {tokens} rows, not {rows}"
            )));
        }
        Ok(())
    }

    pub(super) fn parts(&self) -> Parts<'_> {
        let Self { checkpoint, architecture, config, duty, .. } = self;
        Parts { checkpoint, architecture: &**architecture, config, duty }
    }
}

/// The weights that a model's graphs read, by the names of their tensors.
fn weights_of(parts: Parts) -> Result<HashMap<String, Weight>> {
    let mut graph = Graph::new();
    let inputs = PassInputs::declare(&mut graph, 1, 1)?;
    let mut net = Net::mixed(&mut graph, parts, Cache::new(1), inputs)?;
    net.forward()?;
    Ok(net.weights)
}

fn refuse_unused(checkpoint: &Checkpoint, mut names: Vec<&str>) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    names.sort_unstable();
    names.dedup();
    let named = &names[..names.len().min(NAMED_TENSORS)];
    Err(checkpoint.fault(format!(
        "{} with these settings has no use for {} of the tensors, such as {named:?}",
        checkpoint.architecture,
        names.len()
    )))
}

fn warn_of_conversions(tensors: &[FileTensor]) {
    let mut counts = BTreeMap::<_, usize>::new();
    for tensor in tensors.iter().filter(|tensor| tensor.is_converted()) {
        *counts.entry((tensor.type_name(), tensor.dtype().map_or("", DType::name))).or_default() += 1;
    }
    if !counts.is_empty() {
        let list: Vec<_> =
            counts.iter().map(|((from, to), count)| format!("{count} of {from} to {to}")).collect();
        tracing::warn!(
            "some tensors have types that don't run as they are, so loading converts them, which changes their size: {}",
            list.join(", ")
        );
    }
}
