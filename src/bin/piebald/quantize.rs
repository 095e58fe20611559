//! `piebald quantize`: writes a model as a GGUF file, in other types.

use std::{collections::BTreeMap, path::PathBuf};

use indicatif::HumanBytes;
use piebald::{
    DType, Error, Result,
    io::{Access, Importance},
    model::{Export, ExportOptions, Exported, Model, Recipe},
};
use serde_json::json;

use crate::{console, loading, options, output, values};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder, owner/repo or owner/repo/file.gguf
    #[arg(short, long, default_value = options::DEFAULT_MODEL)]
    model: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT.gguf")]
    output: PathBuf,
    /// The type of the layers' matrices, or a preset of llama.cpp's for the whole file, such as q4_k_m
    #[arg(long, value_name = "TYPE")]
    quant: Option<Recipe>,
    /// A mean of X bits a weight for the layers' matrices, each in the type that suits it
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = values::bits, conflicts_with = "quant")]
    bits: Option<f64>,
    /// The types that --bits may choose from [default: f16,q8_0,q6_k,q5_k,q4_k,iq4_xs,q3_k]
    #[arg(long, value_name = "LIST", requires = "bits")]
    allow_types: Option<String>,
    /// The type of the output head, and of embeddings that serve as the head
    #[arg(long, value_name = "TYPE", value_parser = values::weight_type)]
    output_type: Option<DType>,
    /// The type of token embeddings that are not the head
    #[arg(long, value_name = "TYPE", value_parser = values::weight_type)]
    token_embedding_type: Option<DType>,
    /// An importance file, from `piebald imatrix` or llama.cpp
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// The CPU's threads [default: one per core]
    #[arg(short, long, allow_negative_numbers = true, value_parser = values::threads)]
    threads: Option<usize>,
    /// Read each tensor when it is needed, instead of mapping the files
    #[arg(long)]
    no_mmap: bool,
    /// Print one JSON object, with each tensor's type
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build();
        pool.map_err(|error| Error::Invalid(format!("can't start the threads: {error}")))?
            .install(|| self.convert())
    }

    fn convert(&self) -> Result<()> {
        let allowed_types = self.allow_types.as_deref().map(values::allowed_types).transpose()?;
        let importance = self.imatrix.as_ref().map(Importance::open).transpose()?;
        let model = Model::open(
            loading::locate(&self.model)?,
            if self.no_mmap { Access::Stream } else { Access::Map },
        )?;
        let mut inputs = output::files_of(&model);
        // A GGUF file that was named, and is the whole model, may be converted in place.
        if inputs.len() == 1 && output::is_same(&self.model, &self.output) {
            inputs.clear();
        }
        output::check("-o", &self.output, inputs.iter().chain(&self.imatrix))?;
        let mut options = ExportOptions::default();
        (options.recipe, options.importance) = (self.quant, importance.as_ref());
        (options.bits, options.allowed_types) = (self.bits, allowed_types.as_deref());
        (options.output_type, options.embedding_type) = (self.output_type, self.token_embedding_type);
        let export = Export::new(&model, &options)?;
        describe(&export);

        let bytes: u64 = export.tensors().map(|tensor| tensor.bytes as u64).sum();
        let bar = console::byte_bar("converting", bytes);
        export.write(&self.output, |written| bar.inc(written as u64))?;
        drop(bar);

        let output = self.output.to_string_lossy();
        if !self.json {
            console::note(format_args!("wrote {output}, with {} of weights", HumanBytes(bytes)));
            return Ok(());
        }
        let describe = |t: &Exported| json!({"name": t.name, "type": t.dtype.name(), "bytes": t.bytes});
        let tensors: Vec<_> = export.tensors().map(describe).collect();
        console::print_line(json!({"output": output, "weight_bytes": bytes, "tensors": tensors}))
    }
}

/// Prints a line for each kind of conversion, with a warning if it isn't what the user may expect.
fn describe(export: &Export) {
    let mut groups = BTreeMap::<_, Vec<&Exported>>::new();
    for tensor in export.tensors() {
        groups.entry((tensor.source, tensor.wanted, tensor.dtype)).or_default().push(tensor);
    }
    let mut warnings = Vec::new();
    for ((source, wanted, dtype), tensors) in groups {
        let size = HumanBytes(tensors.iter().map(|tensor| tensor.bytes as u64).sum()).to_string();
        let which = match tensors.len() {
            1 => tensors[0].name.clone(),
            count => format!("{} and {} more", tensors[0].name, count - 1),
        };
        console::note(format_args!("{source:>9} -> {dtype:<7} {size:>11}  {which}"));
        if dtype != wanted {
            warnings.push(format!("{wanted} can't hold the rows of {which}, so they fall back to {dtype}"));
        }
        let conversion = format!("converting {which} from {source} to {dtype}");
        if dtype.bits_per_value() > source.bits_per_value() {
            // GGUF can't hold FP8, so that has no choice but to grow.
            warnings.extend((!source.is_fp8()).then(|| format!("{conversion} gains nothing")));
        } else if source.is_quantized() && dtype != source {
            warnings.push(format!("{conversion} loses more than starting from the unquantised model"));
        }
    }
    warnings.iter().for_each(console::warn);
}
