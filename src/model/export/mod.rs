//! Writing a model as one GGUF file that llama.cpp loads, converting its weights on the way.

mod presets;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

pub use presets::Recipe;

use super::{Cache, DraftHead, Model, PassShape, Readout, Weight};
use crate::{
    DType, Error, Result, Role, Routing, TensorSpec, dtype,
    io::{Format, GgufWriter, Importance, Metadata, TensorHeader},
    plan::{self, PlanOptions},
};

/// About how many values are converted at a time, which bounds the memory used.
const BAND_VALUES: usize = 1 << 22;
/// The version of ggml's block formats, which llama.cpp checks.
const QUANTIZATION_VERSION: u32 = 2;

/// What to convert. The default keeps every type that GGUF can hold.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions<'a> {
    /// The types of the layers' matrices. A preset also chooses for the head and the embeddings.
    pub recipe: Option<Recipe>,
    /// In place of a recipe: the mean bits of a value of the layers' matrices, whose types are then
    /// [chosen](plan::choose_types) one by one.
    pub bits: Option<f64>,
    /// The types to choose from. The default is the planner's.
    pub allowed_types: Option<&'a [DType]>,
    /// The type of the output head, and of embeddings that serve as the head.
    pub output_type: Option<DType>,
    /// The type of token embeddings that are not the head.
    pub embedding_type: Option<DType>,
    /// Which columns the quantisers should take most care of.
    pub importance: Option<&'a Importance>,
}

/// What becomes of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// Its name in GGUF.
    pub name: String,
    /// Its type in the model.
    pub source: DType,
    /// The type that was asked for.
    pub wanted: DType,
    /// Its type in the file: `wanted`, unless that can't hold its rows.
    pub dtype: DType,
    /// Its size in the file.
    pub bytes: usize,
}

/// A checked plan for a GGUF file, of which nothing has been written yet.
pub struct Export<'a> {
    metadata: Metadata,
    jobs: Vec<Job<'a>>,
}

struct Job<'a> {
    weight: &'a Weight,
    outcome: Exported,
    importance: Option<&'a [f32]>,
    /// The rows in a head, if the halves of each head are to be interleaved.
    interleaved_head: Option<usize>,
}

impl<'a> Export<'a> {
    /// Chooses each tensor's type, and gathers the settings and the tokenizer.
    pub fn new(model: &'a Model, options: &ExportOptions<'a>) -> Result<Self> {
        let asked = [options.recipe.map(Recipe::base_type), options.output_type, options.embedding_type];
        let allowed = options.allowed_types.unwrap_or_default().iter().copied();
        asked.into_iter().flatten().chain(allowed).try_for_each(presets::check_storable)?;
        if options.recipe.is_some() && options.bits.is_some() {
            return Err(Error::Invalid(
                "a mean size leaves the types open, so it can't go with a recipe".into(),
            ));
        }
        if model.config().experts.is_some_and(|experts| experts.routing != Routing::AmongChosen) {
            let reason = "norm_topk_prob is not true, which a GGUF file has no way to tell llama.cpp";
            return Err(Error::Unsupported(reason.into()));
        }
        // A GGUF file's incomplete block is copied as it is. A checkpoint's would leave a file that lacks tensors.
        let is_gguf = model.file().format() == Format::Gguf;
        let whole = match model.with_mtp(DraftHead::Exact) {
            Err(error) if model.has_mtp_block() && !is_gguf => return Err(error),
            whole => whole.unwrap_or_else(|_| model.clone()),
        };
        let graph = whole.pass_graph(Cache::new(1), PassShape::new(1, 1, Readout::Logits))?.graph;
        let specs: HashMap<_, _> = graph.tensors().iter().map(|spec| (spec.name.as_str(), spec)).collect();

        // A GGUF file's unread tensors may be llama.cpp's to read, and so may a checkpoint's further MTP blocks.
        let is_kept =
            |name: &str| is_gguf || specs.contains_key(name) || model.parts().architecture.skips(name);
        let weights = model.weights().iter().filter(|weight| is_kept(weight.name()));
        let mix = options
            .bits
            .map(|bits| mixed_types(&whole, graph.tensors(), bits, options))
            .transpose()?
            .unwrap_or_default();
        let jobs =
            weights.map(|weight| Job::new(model, weight, specs.get(weight.name()).copied(), &mix, options));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        if options.importance.is_some() {
            check_coverage(&jobs, &specs)?;
        }
        Ok(Self { metadata: metadata(model, options, &mix)?, jobs })
    }

    /// Each tensor, in the file's order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &Exported> {
        self.jobs.iter().map(|job| &job.outcome)
    }

    /// Converts on all cores and writes the file, atomically. `path` may be the model's own.
    /// `progress` is given the bytes of tensor data written since it was last called.
    pub fn write(&self, path: impl AsRef<Path>, mut progress: impl FnMut(usize)) -> Result<()> {
        let header = |job: &Job| TensorHeader::new(job.weight.name(), job.outcome.dtype, job.weight.shape());
        let headers: Vec<_> = self.jobs.iter().map(header).collect();
        let mut writer = GgufWriter::create(path, &self.metadata, &headers)?;
        for job in &self.jobs {
            job.convert(|bytes| writer.write(bytes).inspect(|()| progress(bytes.len())))?;
        }
        writer.finish()
    }
}

impl<'a> Job<'a> {
    fn new(
        model: &Model,
        weight: &'a Weight,
        spec: Option<&TensorSpec>,
        mix: &BTreeMap<String, DType>,
        options: &ExportOptions<'a>,
    ) -> Result<Self> {
        let (name, source, config) = (weight.name(), weight.dtype()?, model.config());
        let (row_len, rows) = rows_of(weight);
        let chosen = match spec.map(|spec| (spec.role, spec.layer)) {
            Some((Role::Matrix, layer)) => options
                .recipe
                .map(|r| r.matrix_type(name, layer.unwrap_or(0), config))
                .or(mix.get(name).copied()),
            Some((Role::Output, _)) => {
                options.output_type.or(options.recipe.and_then(|r| r.head_type(row_len)))
            }
            _ if name.ends_with("token_embd.weight") || name.ends_with("embed_tokens.weight") => {
                options.embedding_type.or(options.recipe.and_then(Recipe::embedding_type))
            }
            _ => None,
        };
        let wanted = chosen.unwrap_or(if source.is_fp8() { DType::BF16 } else { source });
        let dtype = wanted.fitting(row_len);
        let importance = options.importance.map(|importance| weight.importance(importance)).transpose()?;

        // Checkpoints pair each value of a head with the one half a head on. GGUF's `llama` pairs neighbours.
        let is_rotated = ["attn_q", "attn_k"].iter().any(|module| name.split('.').nth(2) == Some(module));
        let interleaves = is_rotated
            && model.parts().architecture.interleaves_in_gguf()
            && model.file().format() != Format::Gguf;
        Ok(Self {
            weight,
            outcome: Exported {
                name: name.into(),
                source,
                wanted,
                dtype,
                bytes: rows * row_bytes(dtype, row_len)?,
            },
            importance: importance.flatten(),
            interleaved_head: interleaves.then_some(config.head_size),
        })
    }

    /// Gives `emit` the tensor's bytes in the file, in order.
    fn convert(&self, mut emit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let Exported { ref name, source, dtype, bytes, .. } = self.outcome;
        if bytes == 0 {
            return Ok(());
        }
        let (row_len, rows) = rows_of(self.weight);
        let (source_row, row) = (row_bytes(source, row_len)?, row_bytes(dtype, row_len)?);
        let band_rows = BAND_VALUES.div_ceil(row_len).next_multiple_of(self.interleaved_head.unwrap_or(1));
        // Each expert has an importance of its own, so no band spans two.
        let matrix_rows = rows / self.importance.map_or(1, |all| all.len() / row_len);
        let (data, mut converted, mut first) = (self.weight.data()?, Vec::new(), 0);
        for band in data.chunks(matrix_rows * source_row).flat_map(|one| one.chunks(band_rows * source_row)) {
            let importance = self.importance.and_then(|all| all.chunks(row_len).nth(first / matrix_rows));
            converted.resize(band.len() / source_row * row, 0);
            dtype::convert(source, band, dtype, row_len, importance, &mut converted).map_err(|error| {
                Error::Invalid(format!("tensor {name:?}, counting from row {first}: {error}"))
            })?;
            first += band.len() / source_row;
            let Some(head) = self.interleaved_head else {
                emit(&converted)?;
                continue;
            };
            for head in converted.chunks(head * row) {
                let (first, second) = head.split_at(head.len() / 2);
                first
                    .chunks(row)
                    .zip(second.chunks(row))
                    .try_for_each(|(a, b)| emit(a).and_then(|()| emit(b)))?;
            }
        }
        Ok(())
    }
}

/// By name: the types of the matrices among `specs`, for a mean of `bits`.
fn mixed_types(
    model: &Model,
    specs: &[TensorSpec],
    bits: f64,
    options: &ExportOptions,
) -> Result<BTreeMap<String, DType>> {
    let mut specs = specs.to_vec();
    // GGUF can't keep FP8 as it is.
    specs.iter_mut().filter(|spec| spec.dtype.is_fp8()).for_each(|spec| spec.dtype = DType::BF16);
    let sensitivities = model.sensitivities(&specs, options.importance, false)?;
    plan::choose_types(
        &specs,
        &sensitivities,
        options.allowed_types.unwrap_or(PlanOptions::DEFAULT_TYPES),
        bits,
    )
}

/// A weight's row length and rows. A vector of plain numbers counts as a column, so that a bias is
/// reordered like the rows of its matrix.
fn rows_of(weight: &Weight) -> (usize, usize) {
    match weight.shape() {
        [] => (1, 1),
        &[len] if weight.dtype().is_ok_and(|dtype| !dtype.is_quantized()) => (1, len),
        [row_len, outer @ ..] => (*row_len, outer.iter().product()),
    }
}

fn row_bytes(dtype: DType, row_len: usize) -> Result<usize> {
    dtype.row_bytes(row_len).ok_or_else(|| Error::Invalid(format!("{dtype} can't hold rows of {row_len}")))
}

/// Refuses an importance file that covers none of the matrices, and reports one that covers only some.
fn check_coverage(jobs: &[Job], specs: &HashMap<&str, &TensorSpec>) -> Result<()> {
    let is_matrix = |job: &&Job| specs.get(job.weight.name()).is_some_and(|spec| spec.role == Role::Matrix);
    let (covered, missed): (Vec<_>, Vec<_>) =
        jobs.iter().filter(is_matrix).partition(|job| job.importance.is_some());
    let Some(example) = missed.first().map(|job| job.weight.name()) else { return Ok(()) };
    if covered.is_empty() {
        let reason = format!("the importance file has none of this model's matrices, such as {example:?}");
        return Err(Error::Invalid(reason));
    }
    tracing::warn!("the importance file lacks {} of the matrices, such as {example:?}", missed.len());
    Ok(())
}

fn metadata(model: &Model, options: &ExportOptions, mix: &BTreeMap<String, DType>) -> Result<Metadata> {
    let mut metadata = model.metadata().clone();
    metadata.retain(|key| !key.starts_with("split.") && key != "general.alignment");
    if model.file().format() != Format::Gguf {
        add_tokenizer(model, &mut metadata)?;
        add_sampling(model, &mut metadata)?;
    }
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    let commonest = mix.values().max_by_key(|&dtype| mix.values().filter(|&other| other == dtype).count());
    if let Some(recipe) = options.recipe.or(commonest.copied().map(Recipe::from)) {
        metadata.retain(|key| !key.starts_with("quantize.") && key != "general.file_type");
        if let Some(file_type) = recipe.file_type() {
            metadata.set("general.file_type", file_type);
        }
    }
    if let Some(importance) = options.importance {
        metadata.set("quantize.imatrix.entries_count", importance.iter().len() as u32);
        metadata.set("quantize.imatrix.chunks_count", importance.chunk_count);
    }
    Ok(metadata)
}

fn add_tokenizer(model: &Model, metadata: &mut Metadata) -> Result<()> {
    let config = model.config();
    metadata.set(format!("{}.vocab_size", config.architecture), config.vocabulary as u32);
    let has = |name: &&str| model.file().path().with_file_name(name).exists();
    if ["tokenizer.json", "tokenizer.model", "vocab.json"].iter().any(has) {
        return model.tokenizer()?.export(config.vocabulary, metadata);
    }
    tracing::warn!("the checkpoint has no tokenizer, so the file will take token ids and not text");
    metadata.set("tokenizer.ggml.model", "none");
    Ok(())
}

/// Carries over what a checkpoint's makers advise for sampling.
fn add_sampling(model: &Model, metadata: &mut Metadata) -> Result<()> {
    let path = model.file().path().with_file_name("generation_config.json");
    if !path.exists() {
        return Ok(());
    }
    let mut config: serde_json::Value = crate::io::read_json(&path)?;
    if config["do_sample"] == false {
        config["temperature"] = 0.into();
    }
    if let Some(count) = config["top_k"].as_i64().and_then(|count| i32::try_from(count).ok()) {
        metadata.set("general.sampling.top_k", count);
    }
    let names = [
        ("temperature", "temp"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (name, key) in names {
        if let Some(value) = config[name].as_f64() {
            metadata.set(format!("general.sampling.{key}"), value as f32);
        }
    }
    Ok(())
}
