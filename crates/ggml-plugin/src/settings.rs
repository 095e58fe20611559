//! The environment variables.

use std::env::{self, VarError};
use std::num::NonZeroUsize;

use piebald::{Context, ContextOptions, DType, Error, PlaceOptions, Result, SplitMode};

const DEVICES: &str = "PIEBALD_DEVICES";
const THREADS: &str = "PIEBALD_THREADS";
const SIMD: &str = "PIEBALD_SIMD";
const SLICE_TYPES: &str = "LLAMA_ARG_SPLIT_ROW_QUANT";

pub fn open_devices() -> Result<Context> {
    let mut options = ContextOptions::default();
    if let Some(text) = variable(THREADS)? {
        let threads = text.trim().parse::<NonZeroUsize>();
        let reason = |_| Error::Invalid(format!("{THREADS} is {text:?}, not a whole number above 0"));
        options.threads = Some(threads.map_err(reason)?.get());
    }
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
