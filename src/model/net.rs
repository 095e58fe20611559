//! What architectures build their graphs with: weights by name, and the common blocks.

use std::collections::HashMap;

use super::drafter::Duty;
use super::{Cache, Config, Memory, PassInputs, Weight};
use super::{arch::Architecture, checkpoint::Checkpoint, excerpt::Excerpt, input_squares::InputSquares};
use crate::{DType, Graph, NodeId, Result, Role, Shape, TensorSpec};

/// What a model's graphs are built from.
#[derive(Clone, Copy)]
pub(super) struct Parts<'a> {
    pub checkpoint: &'a Checkpoint,
    pub architecture: &'a dyn Architecture,
    pub config: &'a Config,
    pub duty: &'a Duty,
}

/// An output head at work.
pub(super) struct Head {
    /// What it reads.
    pub hidden: NodeId,
    pub weight: Weight,
    pub matrix: NodeId,
    pub logits: NodeId,
}

/// One pass of a model, as it is added to a graph. Names of weights and state are relative to the current layer.
pub(super) struct Net<'a> {
    pub graph: &'a mut Graph,
    pub parts: Parts<'a>,
    pub tokens: NodeId,
    pub positions: NodeId,
    /// `None` in a graph for one sequence, whose positions are also its rows and limits.
    pub inputs: Option<PassInputs<NodeId>>,
    pub cache: Cache,
    /// If present, it sees the input of each of the layers' matrices.
    pub input_squares: Option<InputSquares>,
    /// If present, only its layers are built.
    pub excerpt: Option<Excerpt>,
    /// The weights so far, by the name of their tensor.
    pub weights: HashMap<String, Weight>,
    pub layer: Option<usize>,
    /// For an MTP block: what the last layer gives for every token, whether that gives logits or not.
    pub every_row: Option<NodeId>,
    /// By layer: its keys and values, with those of this pass.
    pub caches: HashMap<usize, [NodeId; 2]>,
    embeddings: Option<NodeId>,
    /// How many tokens reach the output head.
    rows: usize,
}

impl<'a> Net<'a> {
    /// A pass whose inputs say whose its tokens are, and which of them give logits.
    pub fn mixed(
        graph: &'a mut Graph,
        parts: Parts<'a>,
        cache: Cache,
        inputs: PassInputs<NodeId>,
    ) -> Result<Self> {
        let rows = graph.shape(inputs.wanted)?[0];
        let net = Self::single(graph, parts, cache, [inputs.tokens, inputs.positions], rows);
        Ok(Self { inputs: Some(inputs), ..net })
    }

    /// A pass over tokens of the only sequence, whose last `rows` give logits.
    pub fn single(
        graph: &'a mut Graph,
        parts: Parts<'a>,
        cache: Cache,
        [tokens, positions]: [NodeId; 2],
        rows: usize,
    ) -> Self {
        Self {
            graph,
            parts,
            tokens,
            positions,
            inputs: None,
            cache,
            input_squares: None,
            excerpt: None,
            weights: HashMap::new(),
            layer: None,
            every_row: None,
            caches: HashMap::new(),
            embeddings: None,
            rows,
        }
    }

    /// Builds the whole model, and has its MTP block take in the tokens too.
    pub fn forward(&mut self) -> Result<Head> {
        let head = self.parts.architecture.forward(self, self.parts.config)?;
        match self.parts.mtp_block() {
            Some(block) => self.follow(block)?,
            // Every graph declares a draft model's coarse head, though only rounds read it.
            None => drop(self.coarse_head(&head)?),
        }
        Ok(head)
    }

    /// Builds the whole model for the sake of its [`InputSquares`].
    pub fn measure(&mut self) -> Result<NodeId> {
        self.input_squares = Some(InputSquares::default());
        self.forward()?;
        self.input_squares.take().unwrap_or_default().joined(self.graph)
    }

    /// What the current layer remembers.
    pub fn memory(&self) -> Memory {
        self.parts.architecture.memory(self.layer.unwrap_or(0))
    }

    /// Passes `x` through every layer. Each adds to it what `mix` gathers from the tokens so far, given the
    /// layer's number, and then what `transform` makes of each token alone.
    pub fn layers(
        &mut self,
        x: NodeId,
        mix: impl Fn(&mut Self, usize, NodeId) -> Result<NodeId>,
        transform: impl Fn(&mut Self, NodeId) -> Result<NodeId>,
    ) -> Result<NodeId> {
        self.whole_layers(x, mix, |net, _, x| {
            let transformed = transform(net, x)?;
            net.graph.add(transformed, x)
        })
    }

    /// As [`layers`](Self::layers), but what `finish` makes of each token is the layer's whole result.
    pub fn whole_layers(
        &mut self,
        mut x: NodeId,
        mix: impl Fn(&mut Self, usize, NodeId) -> Result<NodeId>,
        finish: impl Fn(&mut Self, usize, NodeId) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let tokens = self.graph.shape(x)?[1];
        let mut layers = 0..self.parts.config.layers;
        if let Some(excerpt) = &mut self.excerpt {
            (layers, x) = excerpt.enter(self.graph, x)?;
        }
        for layer in layers {
            self.layer = Some(layer);
            let mixed = mix(self, layer, x)?;
            x = self.graph.add(mixed, x)?;
            // Tokens exchange nothing from here on, so those whose logits aren't wanted can go.
            if layer + 1 == self.parts.config.layers && self.rows < tokens {
                // The wanted rows still go by themselves, so that they round as they do without the block.
                if self.parts.mtp_block().is_some() {
                    self.every_row = Some(finish(self, layer, x)?);
                }
                x = self.wanted_rows(x)?;
            }
            x = finish(self, layer, x)?;
        }
        self.layer = None;
        self.every_row.get_or_insert(x);
        Ok(x)
    }

    /// Of a row for each token, those of the tokens that give logits.
    pub fn wanted_rows(&mut self, x: NodeId) -> Result<NodeId> {
        let tokens = self.graph.shape(x)?[1];
        match &self.inputs {
            Some(inputs) => self.graph.get_rows(x, inputs.wanted),
            None => self.graph.narrow(x, 1, tokens - self.rows..tokens),
        }
    }

    /// The file's weight `name`, which must have this shape.
    pub fn weight(&mut self, name: &str, role: Role, shape: &[usize]) -> Result<NodeId> {
        let weight = self.parts.checkpoint.weight(&self.full_name(name))?;
        if Shape::from_dims(weight.shape())? != Shape::from_dims(shape)? {
            return Err(self.parts.checkpoint.fault(format!(
                "the tensor {} has the shape {:?}, but the model's settings need {shape:?} (row length first)",
                weight.name_in_file(),
                weight.shape()
            )));
        }
        let spec = self.spec(name, weight.dtype()?, Shape::from_dims(shape)?, role);
        self.declare(spec, weight)
    }

    /// A weight that belongs to no layer, from the file or computed.
    pub fn shared(&mut self, weight: &Weight) -> Result<NodeId> {
        let name = self.parts.duty.tensor_name(weight.name());
        self.declare(TensorSpec::new(name, weight.dtype()?, Shape::from_dims(weight.shape())?), weight)
    }

    /// A tensor that keeps its contents from one pass to the next. It starts as zeros.
    pub fn state(&mut self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Result<NodeId> {
        self.graph.tensor(self.spec(name, dtype, shape.into(), Role::State))
    }

    /// The embeddings of the tokens.
    pub fn embed(&mut self) -> Result<NodeId> {
        if let Some(embeddings) = self.embeddings {
            return Ok(embeddings);
        }
        let role = if self.has("output.weight") { Role::Embedding } else { Role::Output };
        let table = self.table("token_embd.weight", role)?;
        Ok(*self.embeddings.insert(self.graph.get_rows(table, self.tokens)?))
    }

    /// The logits for `x`. A model without a head of its own uses its embeddings.
    pub fn head(&mut self, x: NodeId) -> Result<Head> {
        self.head_of(if self.has("output.weight") { "output.weight" } else { "token_embd.weight" }, x)
    }

    /// The logits that the weight `name` gives for `hidden`.
    pub fn head_of(&mut self, name: &str, hidden: NodeId) -> Result<Head> {
        let matrix = self.table(name, Role::Output)?;
        let weight = self.parts.checkpoint.weight(&self.full_name(name))?.clone();
        Ok(Head { hidden, weight, matrix, logits: self.graph.mul_mat(matrix, hidden)? })
    }

    /// The weight `name`, which has a row for each token of the vocabulary.
    pub fn table(&mut self, name: &str, role: Role) -> Result<NodeId> {
        self.weight(name, role, &[self.parts.config.width, self.parts.config.vocabulary])
    }

    /// `x` times the matrix of `module`, plus its bias if the file has one.
    pub fn linear(&mut self, module: &str, x: NodeId, outputs: usize) -> Result<NodeId> {
        let name = format!("{module}.weight");
        let (matrix, name) =
            (self.weight(&name, Role::Matrix, &[self.graph.shape(x)?[0], outputs])?, self.full_name(&name));
        if let Some(excerpt) = &mut self.excerpt {
            excerpt.observe(self.layer, x, &name);
        }
        if let Some(squares) = &mut self.input_squares {
            squares.observe(self.graph, name, x)?;
        }
        let product = self.graph.mul_mat(matrix, x)?;
        self.add_bias(module, product)
    }

    /// `x` times a matrix that is not worth an exchange. It keeps its type, and in `tensor` mode each device has it all.
    pub fn small_product(&mut self, module: &str, x: NodeId, outputs: usize) -> Result<NodeId> {
        let matrix =
            self.weight(&format!("{module}.weight"), Role::Weight, &[self.graph.shape(x)?[0], outputs])?;
        self.graph.mul_mat(matrix, x)
    }

    /// RMS norm along the rows of `x`, with the weight of `module`.
    pub fn rms_norm(&mut self, module: &str, x: NodeId, eps: f32) -> Result<NodeId> {
        let normalized = self.graph.rms_norm(x, eps)?;
        self.apply_gain(module, normalized)
    }

    /// Layer norm along the rows of `x`, with the weight and bias of `module`.
    pub fn layer_norm(&mut self, module: &str, x: NodeId, eps: f32) -> Result<NodeId> {
        let normalized = self.graph.norm(x, eps)?;
        let scaled = self.apply_gain(module, normalized)?;
        self.add_bias(module, scaled)
    }

    /// `[heads · head size, tokens]` as `[head size, heads, tokens]`.
    pub fn split_heads(&mut self, x: NodeId) -> Result<NodeId> {
        let shape = self.graph.shape(x)?;
        self.graph.reshape(x, [self.parts.config.head_size, shape[0] / self.parts.config.head_size, shape[1]])
    }

    /// `x` times `factor`. A factor of 1 adds no op.
    pub fn scale(&mut self, x: NodeId, factor: f32) -> Result<NodeId> {
        if factor == 1.0 { Ok(x) } else { self.graph.scale(x, factor, 0.0) }
    }

    fn apply_gain(&mut self, module: &str, x: NodeId) -> Result<NodeId> {
        let gain = self.weight(&format!("{module}.weight"), Role::Weight, &[self.graph.shape(x)?[0]])?;
        self.graph.mul(x, gain)
    }

    /// `x` plus the bias of `module`, if the file has one.
    pub fn add_bias(&mut self, module: &str, x: NodeId) -> Result<NodeId> {
        let name = format!("{module}.bias");
        if !self.has(&name) {
            return Ok(x);
        }
        let bias = self.weight(&name, Role::Weight, &[self.graph.shape(x)?[0]])?;
        self.graph.add(x, bias)
    }

    /// Whether the file has the tensor `name`.
    pub fn has(&self, name: &str) -> bool {
        self.parts.checkpoint.get(&self.full_name(name)).is_some()
    }

    /// What the file calls the current layer's tensor `name`.
    pub fn full_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.to_owned(), |layer| format!("blk.{layer}.{name}"))
    }

    /// The description of one of the current layer's tensors.
    pub fn spec(&self, name: &str, dtype: DType, shape: Shape, role: Role) -> TensorSpec {
        let mut spec = TensorSpec::new(self.parts.duty.tensor_name(&self.full_name(name)), dtype, shape);
        // An MTP block goes wherever the last layer does, so it moves no other layer to another device.
        (spec.role, spec.layer) = (role, self.layer.map(|layer| layer.min(self.parts.config.layers - 1)));
        spec
    }

    /// Adds a tensor that is to be filled from `weight`.
    pub fn declare(&mut self, spec: TensorSpec, weight: &Weight) -> Result<NodeId> {
        self.weights.insert(spec.name.clone(), weight.clone());
        self.graph.tensor(spec)
    }
}
