//! The options of every command that loads a model, and what they mean to the library.

use std::{env, path::PathBuf, sync::Arc};

use clap::ValueEnum;
use piebald::{
    CompileOptions, DType, Error, Exchange, Result, SimdLevel, SplitMode,
    engine::EngineOptions,
    io::SliceCache,
    model::{Cache, Config, MAX_CONTEXT, Model},
    plan::PlanOptions,
};

use crate::{
    console,
    fit::FitOptions,
    values::{self, count_in},
};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// What llama.cpp's fork reads its slice types from.
const SLICE_TYPES_VARIABLE: &str = "LLAMA_ARG_SPLIT_ROW_QUANT";

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A GGUF file, a Hugging Face folder, owner/repo, owner/repo/file.gguf or owner/repo:QUANT, also -hf
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    pub model: PathBuf,
    /// Read each tensor when it is needed, instead of mapping the files
    #[arg(long)]
    pub no_mmap: bool,
    #[command(flatten)]
    pub loading: LoadOptions,
}

/// Where and how a model runs.
#[derive(clap::Args, Clone)]
pub struct LoadOptions {
    /// cuda:N, a card's UUID or bus id, cpu or ref, separated by commas [default: the GPUs, else the CPU]
    #[arg(long, visible_alias = "device", value_name = "LIST")]
    pub devices: Option<String>,
    /// How to share the model among the devices
    #[arg(long, value_name = "MODE", value_enum, ignore_case = true, default_value = "auto")]
    pub split_mode: Mode,
    /// The devices' shares, in their order
    #[arg(long, value_name = "38,27", allow_hyphen_values = true)]
    pub tensor_split: Option<String>,
    /// The type of the layers' matrices on each device; `default` leaves it as it is [env: LLAMA_ARG_SPLIT_ROW_QUANT]
    #[arg(long, value_name = "q6_k,q4_k")]
    pub slice_types: Option<String>,
    /// Convert the layers' matrices to this type
    #[arg(long, value_name = "TYPE", value_parser = values::weight_type)]
    pub quant: Option<DType>,
    /// Convert the layers' matrices to a mean of X bits a weight, each in the type that suits it
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = values::bits)]
    #[arg(conflicts_with_all = ["quant", "slice_types", "upcast"])]
    pub bits: Option<f64>,
    /// Convert the output head to this type
    #[arg(long, value_name = "TYPE", value_parser = values::weight_type)]
    pub output_type: Option<DType>,
    /// The place in --devices, from 0, of the one that runs what isn't split [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub main_gpu: Option<usize>,
    /// The most tokens that the model can see; 0 is as many as it was trained for [default: 4096, or what the command needs]
    #[arg(short, long, value_name = "CONTEXT", allow_negative_numbers = true, value_parser = count_in(0..=MAX_CONTEXT))]
    pub ctx_size: Option<usize>,
    /// The most tokens in one pass [default: 512]
    #[arg(short, long, value_name = "BATCH", allow_negative_numbers = true, value_parser = count_in(1..=MAX_CONTEXT))]
    batch_size: Option<usize>,
    /// The same, also -ub; if both are given, the smaller counts
    #[arg(long, value_name = "BATCH", allow_negative_numbers = true, value_parser = count_in(1..=MAX_CONTEXT))]
    ubatch_size: Option<usize>,
    /// The most layers to put on the cards, also -ngl; the rest run on the CPU [default: all that fit]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = values::gpu_layers)]
    gpu_layers: Option<usize>,
    /// Accepted for llama.cpp's sake, also -fa: attention is always computed that way
    #[arg(long, value_name = "on|off|auto", num_args = 0..=1, default_missing_value = "on")]
    #[arg(allow_negative_numbers = true, value_parser = values::switch)]
    flash_attn: Option<bool>,
    /// The CPU's threads [default: one per core]
    #[arg(short, long, allow_negative_numbers = true, value_parser = values::threads)]
    pub threads: Option<usize>,
    /// The CPU's instruction set: portable, avx2, avx-vnni, avx512-bw, avx512 or neon [default: the best that it has]
    #[arg(long, value_name = "LEVEL")]
    pub simd: Option<SimdLevel>,
    /// The type of the KV cache: f16, q8_0, q4_0 or f32
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = values::cache_type)]
    cache_type: DType,
    /// The type of its keys alone, also -ctk
    #[arg(long, value_name = "TYPE", value_parser = values::cache_type)]
    cache_type_k: Option<DType>,
    /// The type of its values alone, also -ctv
    #[arg(long, value_name = "TYPE", value_parser = values::cache_type)]
    cache_type_v: Option<DType>,
    /// Neither read nor write the disk cache of converted slices [env: PIEBALD_CACHE_DIR, PIEBALD_CACHE_MIB]
    #[arg(long)]
    pub no_cache: bool,
    /// Launch each kernel by itself, with no CUDA graphs
    #[arg(long)]
    pub no_graphs: bool,
    /// Run each op as a kernel of its own
    #[arg(long)]
    pub no_fusion: bool,
    /// Don't overlap a prompt's copies between cards with its kernels, or one batch with the next
    #[arg(long)]
    pub no_overlap: bool,
    /// On cards, multiply a prompt by the weights as they are, which is slower and rounds a little less
    #[arg(long)]
    pub exact_prefill: bool,
    /// Multiply by the experts in main memory on the CPU, however long the prompt
    #[arg(long)]
    pub no_op_offload: bool,
    /// How cards exchange small results in tensor mode: auto, kernel or copy
    #[arg(long, value_name = "WAY", default_value = "auto")]
    pub exchange: Exchange,
    /// Send a prompt's sums between cards as f32, not rounded to 16 bits
    #[arg(long)]
    pub exact_exchange: bool,
    #[command(flatten)]
    pub fit: FitOptions,
    /// How many sequences there are at once, if the command has several.
    #[arg(skip)]
    pub sequences: Option<usize>,
    /// How many older recurrent states are kept.
    #[arg(skip)]
    pub checkpoints: usize,
    /// How many tokens a layer with a window must be able to go back, if that is more than a batch.
    #[arg(skip)]
    pub window_reach: usize,
    /// Set for the base that `eval` compares with.
    #[arg(skip)]
    ignores_slice_types: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    /// Everything on the main device
    None,
    /// Whole layers on each device
    Layer,
    /// Each matrix cut by rows
    Row,
    /// Attention cut by head and feed-forward blocks by neuron
    Tensor,
    /// Chosen for you
    Auto,
}

impl Mode {
    /// The mode that the user insists on.
    pub fn pinned(self) -> Option<SplitMode> {
        match self {
            Self::None => Some(SplitMode::None),
            Self::Layer => Some(SplitMode::Layer),
            Self::Row => Some(SplitMode::Row),
            Self::Tensor => Some(SplitMode::Tensor),
            Self::Auto => None,
        }
    }
}

impl LoadOptions {
    /// The same devices and split, with the model's own types and an `f16` cache or better.
    pub fn unconverted(&self) -> Self {
        let [cache_type_k, cache_type_v] =
            self.cache_types().map(|dtype| Some(if dtype.is_quantized() { DType::F16 } else { dtype }));
        let (quant, output_type, fit) = (None, None, self.fit.unconverted());
        Self {
            quant,
            bits: None,
            output_type,
            cache_type_k,
            cache_type_v,
            fit,
            ignores_slice_types: true,
            ..self.clone()
        }
    }

    /// Whether the user asks for other types of matrix than the model's.
    pub fn converts(&self) -> bool {
        let has_variable = env::var_os(SLICE_TYPES_VARIABLE).is_some_and(|list| !list.is_empty());
        self.bits.is_some() || self.quant.is_some() || self.slice_types.is_some() || has_variable
    }

    /// Makes the context one batch of this many tokens.
    pub fn read_at_once(&mut self, tokens: usize) {
        (self.ctx_size, self.batch_size, self.ubatch_size) = (Some(tokens), Some(tokens), None);
    }

    /// Those of the keys and of the values.
    pub fn cache_types(&self) -> [DType; 2] {
        [self.cache_type_k, self.cache_type_v].map(|own| own.unwrap_or(self.cache_type))
    }

    /// What `-c` asks for.
    pub fn context(&self, config: &Config) -> Option<usize> {
        self.ctx_size
            .map(|tokens| if tokens == 0 { config.trained_context.min(config.max_context) } else { tokens })
    }

    /// The devices, as the library takes them. `-ngl 0` keeps off the cards, unless some option names them.
    pub fn device_list(&self) -> String {
        let names_none = self.devices.is_none() && self.tensor_split.is_none() && self.main_gpu.is_none();
        values::device_list(if self.gpu_layers == Some(0) && names_none {
            Some("cpu")
        } else {
            self.devices.as_deref()
        })
    }

    pub fn session_options(&self, model: &Model, needed: usize, preferred: usize) -> Result<EngineOptions> {
        let config = model.config();
        let batch =
            self.batch_size.into_iter().chain(self.ubatch_size).min().unwrap_or(EngineOptions::DEFAULT_BATCH);
        let mut cache = Cache::new(self.context(config).unwrap_or(preferred));
        let [keys, values] = self.cache_types();
        (cache.dtype, cache.value_dtype) = (keys, Some(values));
        (cache.sequences, cache.checkpoints) = (self.sequences.unwrap_or(1), self.checkpoints);
        cache.window_batch = batch.max(self.window_reach);
        cache.check(config)?;
        if needed > cache.context {
            let context = cache.context;
            return Err(Error::Invalid(format!("{needed} tokens don't fit in a context (-c) of {context}")));
        }
        if cache.context / cache.sequences > config.trained_context {
            let trained = config.trained_context;
            console::warn(format_args!(
                "the model was trained on {trained} tokens of context, and may ramble past that"
            ));
        }
        let mut options = EngineOptions::new(cache);
        (options.batch, options.compile) = (batch, self.compile_options());
        self.fit.calibrate(&mut options)?;
        options.slice_cache = if self.no_cache { None } else { SliceCache::from_env()?.map(Arc::new) };
        Ok(options)
    }

    /// What the user pins and allows, for `count` devices.
    pub fn plan_options(&self, count: usize) -> Result<PlanOptions> {
        if let Some(main) = self.main_gpu.filter(|&main| main >= count) {
            let reason = format!("--main-gpu is {main}, but the devices in use are 0 to {}", count - 1);
            return Err(Error::Invalid(reason));
        }
        let mut options = PlanOptions::default();
        (options.mode, options.main) = (self.split_mode.pinned(), self.main_gpu);
        options.card_layers = self.gpu_layers.filter(|_| self.device_list() != "cpu");
        if self.flash_attn == Some(false) {
            console::warn("-fa off has no effect: attention is always computed in one fused pass");
        }
        options.shares = self.shares(count)?;
        // A flag goes before the variable.
        options.slice_types = if self.ignores_slice_types || self.bits.is_some() {
            Vec::new()
        } else {
            self.slice_types(count)?
        };
        (options.quant, options.bits, options.output_type) = (self.quant, self.bits, self.output_type);
        options.compile = self.compile_options();
        self.fit.steer(&mut options, count)?;
        options.check(count)?;
        Ok(options)
    }

    fn compile_options(&self) -> CompileOptions {
        let mut compile = CompileOptions::default();
        (compile.fusion, compile.graphs) = (!self.no_fusion, !self.no_graphs);
        (compile.exchange, compile.upload_experts) = (self.exchange, !self.no_op_offload);
        (compile.exact_exchange, compile.overlap) = (self.exact_exchange, !self.no_overlap);
        compile.exact_products = self.exact_prefill;
        compile
    }

    /// One share for each of `count` devices, or none if the user gave none.
    fn shares(&self, count: usize) -> Result<Vec<f64>> {
        // llama.cpp takes 3/1 as well.
        let list = self.tensor_split.as_ref().map(|list| list.replace('/', ","));
        list.map_or(Ok(Vec::new()), |list| values::per_device("--tensor-split", &list, count, values::share))
    }

    /// One type for each of `count` devices, or none if the user gave none.
    fn slice_types(&self, count: usize) -> Result<Vec<Option<DType>>> {
        let variable = env::var_os(SLICE_TYPES_VARIABLE).unwrap_or_default();
        match (&self.slice_types, variable.to_string_lossy().trim()) {
            (Some(list), _) => values::per_device("--slice-types", list, count, values::slice_type),
            (None, "") => Ok(Vec::new()),
            (None, list) => values::per_device(SLICE_TYPES_VARIABLE, list, count, values::slice_type),
        }
    }
}
