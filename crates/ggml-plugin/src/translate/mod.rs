//! Turns ggml's nodes into one of piebald's graphs. This file finds their operands and stores their
//! results; `ops` says what each computes.
//!
//! Where several of ggml's ops are one of piebald's, each is still translated by itself, and the last looks back and
//! starts again from the first one's sources. The scheduler drops what that leaves unread.

mod all_reduce;
mod attention;
mod elementwise;
mod experts;
mod flow;
mod in_place;
mod ops;
mod recurrent;
mod resident;
mod rope;
mod state_plan;
mod window;

use std::collections::HashMap;
use std::sync::Arc;

use piebald::{BufferType, DType, Element, Error, Graph, NodeId, Result, Role, TensorSpec};

use self::flow::{Flow, Read};
use self::resident::Residents;
use self::window::{Window, dtype_of};
use crate::snapshot::{ALL_REDUCE, Operand, Piece, Step};

/// What is at ggml's addresses.
pub trait Storage {
    /// The stored tensor that holds an address, and the offset in it. Plain bytes have the role `State`.
    fn locate(&mut self, address: usize) -> Result<(TensorSpec, usize)>;

    /// Whether the caller may read whatever is computed at this address.
    fn is_static(&mut self, address: usize) -> bool;
}

/// Where the results go that only the graph itself reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Results {
    InScratch,
    /// At ggml's addresses, which rules out fusing them.
    InPlace,
}

pub struct Translation {
    pub graph: Graph,
    /// The graph's inputs, with the bytes that they always have.
    pub constants: Vec<(NodeId, Vec<u8>)>,
}

pub fn translate(pieces: &[Arc<Piece>], storage: &mut dyn Storage, results: Results) -> Result<Translation> {
    let steps = pieces.iter().flat_map(|piece| &piece.steps).collect();
    let flow = Flow::new(steps, |address| results == Results::InPlace || storage.is_static(address));
    let mut translator = Translator {
        flow: &flow,
        now: 0,
        graph: Graph::new(),
        constants: Vec::new(),
        storage,
        results: vec![None; flow.steps.len()],
        parts: HashMap::new(),
        stored: HashMap::new(),
        views: HashMap::new(),
        residents: Residents::default(),
    };
    let mut start = 0;
    for piece in pieces {
        let steps = start..start + piece.steps.len();
        start = steps.end;
        if piece.steps.first().is_some_and(|step| step.op == ALL_REDUCE) {
            translator.all_reduce(steps)?;
            continue;
        }
        for (at, step) in steps.zip(&piece.steps).filter(|(_, step)| step.computes()) {
            translator.now = at;
            translator.step(step).map_err(|error| match error {
                Error::OutOfMemory { .. } => error,
                _ if step.name.is_empty() => error,
                _ => Error::Unsupported(format!("{} ({}): {error}", step.name, step.op)),
            })?;
        }
        translator.write_old_histories()?;
    }
    Ok(Translation { graph: translator.graph, constants: translator.constants })
}

struct Translator<'a> {
    flow: &'a Flow<'a>,
    /// The step that is being translated.
    now: usize,
    graph: Graph,
    constants: Vec<(NodeId, Vec<u8>)>,
    storage: &'a mut dyn Storage,
    /// By root: a contiguous node with its elements, in any shape.
    results: Vec<Option<NodeId>>,
    /// By root: contiguous nodes with some of its elements. A read that lies in one needs nothing of the rest.
    parts: HashMap<usize, Vec<(Window, NodeId)>>,
    /// By address, type and length. Matmuls share a broadcast only if their input is the very same node, so
    /// these and the views are made once.
    stored: HashMap<(usize, DType, usize), NodeId>,
    views: HashMap<(NodeId, Window), NodeId>,
    residents: Residents,
}

impl Translator<'_> {
    fn step(&mut self, step: &Step) -> Result<()> {
        let at = self.now;
        if !step.starts_a_root() {
            self.flow.home(at).map(|root| self.parts.remove(&root));
        }
        let Some(mut value) = self.compute(step)? else { return Ok(()) };
        if !step.starts_a_root() {
            return self.overwrite(at, value);
        }
        if Window::of(&step.result)? != Window::dense(step.result.shape) {
            return Err(unsupported("the result is not contiguous"));
        }
        let dtype = dtype_of(&step.result)?;
        if self.graph.dtype(value)? != dtype {
            value = self.graph.cast(value, dtype)?;
        }
        self.graph.set_name(value, &step.name)?;
        if self.flow.is_private(at) {
            self.pin(value)?;
        } else {
            let (spec, offset) = self.storage.locate(step.result.root)?;
            let storage = self.graph.tensor(spec)?;
            self.graph.bind(value, storage, offset)?;
        }
        self.results[at] = Some(value);
        Ok(())
    }

    /// Keeps a new node on the device of the current step.
    fn pin(&mut self, node: NodeId) -> Result<NodeId> {
        self.graph.pin(node, BufferType::Device(self.flow.steps[self.now].device)).map(|()| node)
    }

    /// Writes the result of a step that works in place.
    fn overwrite(&mut self, at: usize, value: NodeId) -> Result<()> {
        let destination = self.destination(at)?;
        if value != destination {
            self.graph.copy(value, destination)?;
        }
        Ok(())
    }

    fn destination(&mut self, at: usize) -> Result<NodeId> {
        let result = &self.flow.steps[at].result;
        self.node(result, self.flow.home(at), Window::of(result)?)
    }

    /// One of the current step's sources.
    fn read(&self, index: usize) -> Read {
        Read(self.now, index)
    }

    /// An earlier step's read, if it would give the same values now.
    fn still(&self, read: Read) -> Option<Read> {
        self.flow.still(read, self.now)
    }

    fn operand(&self, read: Read) -> Result<Operand> {
        self.flow.operand(read).copied().ok_or_else(|| unsupported("a source is missing"))
    }

    fn source(&mut self, read: Read) -> Result<NodeId> {
        self.source_as(read, Window::of(&self.operand(read)?)?)
    }

    /// Another window of the tensor behind a source.
    fn source_as(&mut self, read: Read, window: Window) -> Result<NodeId> {
        self.node(&self.operand(read)?, self.flow.origin(read).map(|origin| origin.root), window)
    }

    /// A source, with the axes after `axis` merged into it.
    fn flat_source(&mut self, read: Read, axis: usize) -> Result<NodeId> {
        self.flat_source_as(read, Window::of(&self.operand(read)?)?, axis)
    }

    fn flat_source_as(&mut self, read: Read, window: Window, axis: usize) -> Result<NodeId> {
        if let Some(flat) = window.flattened(axis) {
            return self.source_as(read, flat);
        }
        let strided = self.source_as(read, window)?;
        let copy = self.graph.contiguous(strided)?;
        let mut shape = window.shape[..axis].to_vec();
        shape.extend([window.shape[axis..].iter().product(), 1, 1, 1]);
        self.graph.reshape(copy, [shape[0], shape[1], shape[2], shape[3]])
    }

    /// The node that stands for a window of an operand's tensor, which is `root` or else is stored.
    fn node(&mut self, operand: &Operand, root: Option<usize>, window: Window) -> Result<NodeId> {
        if operand.is_empty() {
            return Err(unsupported("a source has no elements"));
        }
        let dtype = dtype_of(operand)?;
        let mut parts = root.and_then(|root| self.parts.get(&root)).into_iter().flatten();
        let part = parts.find_map(|&(part, node)| Some((node, window.inside(part)?)));
        let (whole, window) = match part.or_else(|| Some((self.results[root?]?, window))) {
            Some(found) => found,
            None if root.is_some_and(|root| self.parts.contains_key(&root)) => {
                return Err(unsupported("it reads more of a result than the graph's views have"));
            }
            None => (self.stored(operand.root, dtype, window.end())?, window),
        };
        if root.is_some() && self.graph.dtype(whole)? != dtype {
            return Err(unsupported("a view has another type than the tensor behind it"));
        }
        if window == Window::dense(self.graph.shape(whole)?.dims()) {
            return Ok(whole);
        }
        if let Some(&view) = self.views.get(&(whole, window)) {
            return Ok(view);
        }
        let view = self.graph.view(whole, window.shape, window.strides, window.offset)?;
        self.views.insert((whole, window), view);
        Ok(view)
    }

    /// The matrix at an address, or else `len` elements of the bytes there.
    fn stored(&mut self, address: usize, dtype: DType, len: usize) -> Result<NodeId> {
        if let Some(&node) = self.stored.get(&(address, dtype, len)) {
            return Ok(node);
        }
        let (spec, offset) = self.storage.locate(address)?;
        let is_bytes = spec.role == Role::State;
        let mut node = self.graph.tensor(spec)?;
        if is_bytes {
            node = self.graph.alias(node, offset, dtype, [len])?;
        } else if offset != 0 {
            return Err(unsupported("a tensor starts in the middle of a matrix"));
        }
        self.stored.insert((address, dtype, len), node);
        Ok(node)
    }

    fn constant<T: Element>(&mut self, name: &str, values: &[T]) -> Result<NodeId> {
        let bytes = bytemuck::cast_slice(values);
        for (node, known) in &self.constants {
            if known == bytes && self.graph.dtype(*node)? == T::DTYPE {
                return Ok(*node);
            }
        }
        let node = self.graph.input(name, T::DTYPE, [values.len()])?;
        self.constants.push((node, bytes.to_vec()));
        Ok(node)
    }
}

fn unsupported(reason: impl Into<String>) -> Error {
    Error::Unsupported(reason.into())
}
