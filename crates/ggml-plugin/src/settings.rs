//! The environment variables.

use std::env::{self, VarError};
use std::num::NonZeroUsize;

use piebald::{CompileOptions, Context, ContextOptions, DType, Error, PlaceOptions, Result, SplitMode};

const DEVICES: &str = "PIEBALD_DEVICES";
const THREADS: &str = "PIEBALD_THREADS";
const SIMD: &str = "PIEBALD_SIMD";
const SLICE_TYPES: &str = "LLAMA_ARG_SPLIT_ROW_QUANT";
const EXCHANGE: &str = "PIEBALD_EXCHANGE";
const EXACT_PREFILL: &str = "PIEBALD_EXACT_PREFILL";
const EXACT_EXCHANGE: &str = "PIEBALD_EXACT_EXCHANGE";
/// ggml's own backends read it too, and have this default.
const OFFLOAD_TOKENS: (&str, usize) = ("GGML_OP_OFFLOAD_MIN_BATCH", 32);

pub fn open_devices() -> Result<Context> {
    let mut options = ContextOptions::default();
    options.threads = count(THREADS)?;
    options.simd = variable(SIMD)?.map(|name| name.parse()).transpose().map_err(blame(SIMD))?;
    let list = variable(DEVICES)?;
    Context::open_with(list.as_deref().unwrap_or("auto"), &options).map_err(blame(DEVICES))
}

/// The type of the layers' matrices on each device, or `None` where they keep their own.
pub fn slice_types(context: &Context) -> Result<Vec<Option<DType>>> {
    let Some(list) = variable(SLICE_TYPES)? else { return Ok(vec![None; context.devices().len()]) };
    let parse = |name: &str| match name.trim().eq_ignore_ascii_case("default") {
        true => Ok(None),
        false => name.parse().map(Some),
    };
    let mut options = PlaceOptions::new(SplitMode::Row, context.devices());
    options.slice_types = list.split(',').map(parse).collect::<Result<_>>().map_err(blame(SLICE_TYPES))?;
    options.check().map_err(blame(SLICE_TYPES))?;
    Ok(options.slice_types)
}

pub fn compile_options() -> Result<CompileOptions> {
    let mut options = CompileOptions::default();
    if let Some(way) = variable(EXCHANGE)? {
        options.exchange = way.parse().map_err(blame(EXCHANGE))?;
    }
    (options.exact_products, options.exact_exchange) = (switch(EXACT_PREFILL)?, switch(EXACT_EXCHANGE)?);
    Ok(options)
}

pub fn offload_tokens() -> Result<usize> {
    Ok(count(OFFLOAD_TOKENS.0)?.unwrap_or(OFFLOAD_TOKENS.1))
}

fn count(name: &str) -> Result<Option<usize>> {
    let parse = |text: String| {
        let reason = |_| Error::Invalid(format!("{name} is {text:?}, not a whole number above 0"));
        text.trim().parse().map(NonZeroUsize::get).map_err(reason)
    };
    variable(name)?.map(parse).transpose()
}

fn switch(name: &str) -> Result<bool> {
    match variable(name)?.as_deref().map(str::trim) {
        None | Some("0") => Ok(false),
        Some("1") => Ok(true),
        Some(text) => Err(Error::Invalid(format!("{name} is {text:?}, not 0 or 1"))),
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(text) => Ok(Some(text).filter(|text| !text.trim().is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(Error::Invalid(format!("{name} is not valid UTF-8"))),
    }
}

fn blame(name: &str) -> impl Fn(Error) -> Error {
    move |error| Error::Invalid(format!("{name}: {error}"))
}
