//! The table: one row for each op, and for each pattern of ops that a backend may fuse.

mod attention;
mod copies;
mod delta_prompts;
mod experts;
mod layers;
mod matmul;
mod recurrent;
mod rowwise;
mod sequences;

use std::{fmt, sync::Arc};

use super::source::Source;
use super::tolerance::Tolerance;
use crate::{CompileOptions, DType, GluOp, Graph, NodeId, Result, UnaryOp};

/// An op's name, and what adds its cases. An op on elements or rows needs only the call that builds it.
type Row = (&'static str, fn(&mut Table));

const ROWS: &[Row] = &[
    ("add", |table| rowwise::broadcasting(table, Graph::add)),
    ("sub", |table| rowwise::broadcasting(table, Graph::sub)),
    ("mul", |table| rowwise::broadcasting(table, Graph::mul)),
    ("div", |table| rowwise::broadcasting(table, Graph::div)),
    ("scale", |table| rowwise::unary(table, |graph, x| graph.scale(x, -1.7, 0.3))),
    ("silu", |table| rowwise::unary(table, |graph, x| graph.unary(UnaryOp::Silu, x))),
    ("gelu", |table| rowwise::unary(table, |graph, x| graph.unary(UnaryOp::Gelu, x))),
    ("relu", |table| rowwise::unary(table, |graph, x| graph.unary(UnaryOp::Relu, x))),
    ("sigmoid", |table| rowwise::unary(table, |graph, x| graph.unary(UnaryOp::Sigmoid, x))),
    ("tanh", |table| rowwise::unary(table, |graph, x| graph.unary(UnaryOp::Tanh, x))),
    ("softplus", |table| rowwise::unary(table, |graph, x| graph.unary(UnaryOp::Softplus, x))),
    ("exp", |table| rowwise::of_any_value(table, |graph, x| graph.unary(UnaryOp::Exp, x))),
    ("log", |table| rowwise::of_any_value(table, |graph, x| graph.unary(UnaryOp::Log, x))),
    ("sqrt", |table| rowwise::of_any_value(table, |graph, x| graph.unary(UnaryOp::Sqrt, x))),
    ("gelu_erf", |table| rowwise::of_any_value(table, |graph, x| graph.unary(UnaryOp::GeluErf, x))),
    ("clamp", |table| rowwise::of_any_value(table, |graph, x| graph.clamp(x, -0.4, 1.1))),
    ("swiglu", |table| rowwise::binary(table, |graph, gate, up| graph.glu(GluOp::SwiGlu, gate, up))),
    ("geglu", |table| rowwise::binary(table, |graph, gate, up| graph.glu(GluOp::GeGlu, gate, up))),
    ("geglu_erf", |table| rowwise::binary(table, |graph, gate, up| graph.glu(GluOp::GeGluErf, gate, up))),
    ("clamped_swiglu", rowwise::clamped_swiglu),
    ("norm", |table| rowwise::norm(table, Graph::norm)),
    ("rms_norm", |table| rowwise::norm(table, Graph::rms_norm)),
    ("l2_norm", |table| rowwise::norm(table, Graph::l2_norm)),
    ("smooth_l2_norm", |table| rowwise::norm(table, Graph::smooth_l2_norm)),
    ("sum_rows", |table| rowwise::unary(table, Graph::sum_rows)),
    ("argmax", rowwise::argmax),
    ("top_k", rowwise::top_k),
    ("soft_max", rowwise::soft_max),
    ("rope", attention::rope),
    ("attention", attention::attention),
    ("listed_attention", attention::listed_attention),
    ("ranged_attention", sequences::ranged_attention),
    ("causal_conv", recurrent::causal_conv),
    ("delta_rule", recurrent::delta_rule),
    ("causal_conv_in_slots", recurrent::causal_conv_in_slots),
    ("delta_rule_in_slots", recurrent::delta_rule_in_slots),
    ("delta_rule_prompt", delta_prompts::delta_rule),
    ("hadamard", copies::hadamard),
    ("get_rows", copies::get_rows),
    ("set_rows", copies::set_rows),
    ("set_some_rows", copies::set_some_rows),
    ("copy", copies::copy),
    ("concat", copies::concat),
    ("pad", rowwise::pad),
    ("mul_mat", matmul::mul_mat),
    ("mul_mat_grouped", matmul::grouped),
    ("top_k_indices", experts::top_k_indices),
    ("route", experts::route),
    ("mul_mat_id", experts::mul_mat_id),
    ("mix_experts", experts::mix_experts),
    ("add_chain", layers::add_chain),
    ("norm_affine", layers::norm_affine),
    ("mul_mat_add", layers::mul_mat_add),
    ("mul_mat_glu", layers::mul_mat_glu),
    ("projections", layers::projections),
    ("feed_forward", layers::feed_forward),
    ("prompt_sums", layers::prompt_sums),
    ("expert_block", experts::expert_block),
    ("normed_rope", attention::normed_rope),
    ("rotated_cache", copies::rotated_cache),
    ("gated_attention", attention::gated_attention),
    ("rotated_attention", sequences::rotated_attention),
    ("delta_net", recurrent::delta_net),
    ("delta_net_prompt", delta_prompts::delta_net),
    ("self_attention", layers::self_attention),
];

/// Adds nodes over the sources, and gives the result unless all of it is written into sources.
type Build = dyn Fn(&mut Graph, &[NodeId]) -> Result<Option<NodeId>> + Send + Sync;

/// A case that has no devices yet.
#[derive(Clone)]
pub(super) struct Recipe {
    pub op: &'static str,
    pub sources: Vec<Source>,
    pub tolerance: Tolerance,
    pub build: Arc<Build>,
    pub options: CompileOptions,
    /// Whatever tells it from others that have the same sources.
    note: String,
}

pub(super) fn recipes() -> Vec<Recipe> {
    let mut table = Table { op: "", recipes: Vec::new() };
    for &(op, add_cases) in ROWS {
        table.op = op;
        add_cases(&mut table);
    }
    // Sweeps along different axes cross one another.
    let mut names = std::collections::HashSet::new();
    table.recipes.retain(|recipe| names.insert(recipe.to_string()));
    table.recipes
}

struct Table {
    op: &'static str,
    recipes: Vec<Recipe>,
}

impl Table {
    /// Adds a case whose result is the node that `build` gives, along with any source that is written.
    fn add(
        &mut self,
        sources: impl Into<Vec<Source>>,
        tolerance: Tolerance,
        build: impl Fn(&mut Graph, &[NodeId]) -> Result<NodeId> + Send + Sync + 'static,
    ) -> &mut Self {
        self.push(sources.into(), tolerance, Arc::new(move |graph, nodes| build(graph, nodes).map(Some)))
    }

    /// Adds a case that only writes into its sources.
    fn add_in_place(
        &mut self,
        sources: impl Into<Vec<Source>>,
        tolerance: Tolerance,
        build: fn(&mut Graph, &[NodeId]) -> Result<NodeId>,
    ) -> &mut Self {
        self.push(sources.into(), tolerance, Arc::new(move |graph, nodes| build(graph, nodes).map(|_| None)))
    }

    fn push(&mut self, sources: Vec<Source>, tolerance: Tolerance, build: Arc<Build>) -> &mut Self {
        let (op, options) = (self.op, CompileOptions::default());
        self.recipes.push(Recipe { op, sources, tolerance, build, options, note: String::new() });
        self
    }

    /// Adds to the name of the latest case.
    fn note(&mut self, note: impl fmt::Display) -> &mut Self {
        if let Some(recipe) = self.recipes.last_mut() {
            recipe.note = format!("{} {note}", recipe.note);
        }
        self
    }

    /// Repeats the latest case with fusion off, with graphs off, and with both off.
    fn with_every_option(&mut self) {
        let Some(recipe) = self.recipes.last().cloned() else { return };
        for switches in [(false, true), (true, false), (false, false)] {
            let mut recipe = recipe.clone();
            (recipe.options.fusion, recipe.options.graphs) = switches;
            self.recipes.push(recipe);
        }
    }
}

impl Recipe {
    pub fn device_count(&self) -> usize {
        self.sources.iter().filter_map(Source::slices).map(|cut| cut.types.len()).max().unwrap_or(1)
    }

    pub fn is_tensor_parallel(&self) -> bool {
        self.sources.iter().filter_map(Source::slices).any(|cut| cut.tensor_parallel)
    }

    /// It comes from the name, so that adding a case changes no other's data.
    pub fn seed(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(self.to_string().as_bytes())
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<_> = self.sources.iter().map(Source::to_string).collect();
        write!(f, "{}({}){}", self.op, sources.join(", "), self.note)?;
        let flags = [
            (self.is_tensor_parallel(), " tensor-mode"),
            (!self.options.fusion, " no-fusion"),
            (!self.options.graphs, " no-graphs"),
        ];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, word)| f.write_str(word))
    }
}

/// The types that hold real numbers.
fn real_types() -> impl Iterator<Item = DType> + Clone {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_integer())
}

/// The shortest row of `len` or more values that the type can hold.
fn fitted(dtype: DType, len: usize) -> usize {
    if dtype.is_fp8() { len } else { len.next_multiple_of(dtype.block_len()) }
}

/// Every ordered pair of types on two devices. Then on three, with the third type chosen so that every pair
/// meets on every two of the devices. A type with no quantiser meets only itself and its fallback, as in a model.
fn slice_types() -> Vec<Vec<DType>> {
    let (types, kept): (Vec<_>, Vec<_>) = real_types().partition(|dtype| dtype.has_quantizer());
    let kept = kept.into_iter().flat_map(|dtype| [vec![dtype; 2], vec![dtype.fitting(32), dtype]]);
    let pairs = || (0..types.len()).flat_map(|a| (0..types.len()).map(move |b| (a, b)));
    let triples = pairs().map(|(a, b)| vec![types[a], types[b], types[(a + b + 1) % types.len()]]);
    pairs().map(|(a, b)| vec![types[a], types[b]]).chain(triples).chain(kept).collect()
}

/// For ops that gather their split sources, to which the pairing of types makes no difference.
const SOME_SLICE_TYPES: [&[DType]; 3] =
    [&[DType::F32, DType::F32], &[DType::Q6_K, DType::F16], &[DType::FP8, DType::Q4_0, DType::Q4_K]];
