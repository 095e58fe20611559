//! Parsers for the values of options. Each error gives the valid choices.

use std::{
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
};

use piebald::{DType, Error, Result, model::CACHE_TYPES};

/// The items of a list, which commas or spaces separate.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|character: char| character == ',' || character.is_whitespace())
        .filter(|item| !item.is_empty())
}

/// What `--devices` gave, as the library takes it.
pub fn device_list(given: Option<&str>) -> String {
    match given {
        None => "auto".into(),
        // llama.cpp's way to say "no card".
        Some(list) if list.trim().eq_ignore_ascii_case("none") => "cpu".into(),
        Some(list) => items(list).collect::<Vec<_>>().join(","),
    }
}

/// The list that `flag` gave, which must have an item for each of `devices`.
pub fn per_device<T>(
    flag: &str,
    list: &str,
    devices: usize,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Vec<T>> {
    let parsed: Result<Vec<T>, String> = items(list).map(parse).collect();
    let parsed = parsed.map_err(|reason| Error::Invalid(format!("{flag}: {reason}")))?;
    if parsed.len() != devices {
        return Err(Error::Invalid(format!(
            "{flag} {list:?} has {}, for {}; give one for each device, in the order of --devices",
            counted(parsed.len(), "value"),
            counted(devices, "device")
        )));
    }
    Ok(parsed)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A parser of whole numbers within `range`.
pub fn count_in(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let count = text.trim().parse().ok().filter(|count| range.contains(count));
        count.ok_or_else(|| format!("it must be a whole number from {} to {}", range.start(), range.end()))
    }
}

/// A count, or llama.cpp's -1, which means the same as 0.
pub fn count_or_off(most: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| if text.trim() == "-1" { Ok(0) } else { count_in(0..=most)(text) }
}

/// A number of threads. 0 stands for one per core.
pub fn threads(text: &str) -> Result<usize, String> {
    count_or_off(1024)(text)
}

/// A number of layers. It has no limit for llama.cpp's `all` and `auto`, which it also spells -2 and -1.
pub fn gpu_layers(text: &str) -> Result<usize, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "all" | "auto" | "-1" | "-2" => Ok(usize::MAX),
        number => number.parse().map_err(|_| "it must be a number of layers, all or auto".into()),
    }
}

/// Whether one of llama.cpp's switches is on or left to the program.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "enabled" | "true" | "1" | "auto" | "-1" => Ok(true),
        "off" | "disabled" | "false" | "0" => Ok(false),
        _ => Err("it must be on, off or auto".into()),
    }
}

/// A seed. For -1 it is a random one.
pub fn seed(text: &str) -> Result<u64, String> {
    match text.trim() {
        "-1" => Ok(random_seed()),
        number => {
            number.parse().map_err(|_| "it must be a whole number from 0 up, or -1 for a random one".into())
        }
    }
}

/// It has 32 bits, to survive JSON readers that hold every number as a double.
pub fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}

pub fn share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share: &f64| share.is_finite() && *share >= 0.0);
    share.ok_or_else(|| format!("{text:?} is not a share; shares are numbers from 0 up, such as 38,27"))
}

pub fn non_negative(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or_else(|| "it must be a number from 0 up".into())
}

pub fn positive(text: &str) -> Result<f64, String> {
    non_negative(text).ok().filter(|&number| number > 0.0).ok_or_else(|| "it must be a number above 0".into())
}

/// A mean number of bits for a weight.
pub fn bits(text: &str) -> Result<f64, String> {
    let bits = positive(text).ok().filter(|&bits| bits <= 32.0);
    bits.ok_or_else(|| "it must be a number above 0 and at most 32, such as 4.8".into())
}

/// What `--allow-types` lists.
pub fn allowed_types(list: &str) -> piebald::Result<Vec<DType>> {
    let names = items(list).filter(|name| !name.eq_ignore_ascii_case("none"));
    let types: Result<_, String> = names.map(weight_type).collect();
    types.map_err(|reason| Error::Invalid(format!("--allow-types: {reason}, none")))
}

pub fn probability(text: &str) -> Result<f64, String> {
    non_negative(text)
        .ok()
        .filter(|&number| number <= 1.0)
        .ok_or_else(|| "it must be a number from 0 to 1".into())
}

/// A number of MiB, as bytes.
pub fn mebibytes(text: &str) -> Result<u64, String> {
    let count = text.parse::<u32>().map_err(|_| format!("{text:?} is not a whole number of MiB"))?;
    Ok(u64::from(count) << 20)
}

fn real_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_integer())
}

/// A type that weights can have.
pub fn matrix_type(text: &str) -> Result<DType, String> {
    type_among(text, &real_types().collect::<Vec<_>>())
}

/// A type that weights can be converted to.
pub fn weight_type(text: &str) -> Result<DType, String> {
    text.parse().map_or(Ok(()), DType::check_quantizer).map_err(|error| error.to_string())?;
    type_among(text, &real_types().filter(|dtype| dtype.has_quantizer()).collect::<Vec<_>>())
}

/// A [`weight_type`], or `default` for no conversion.
pub fn slice_type(text: &str) -> Result<Option<DType>, String> {
    if text.eq_ignore_ascii_case("default") {
        return Ok(None);
    }
    weight_type(text).map(Some).map_err(|reason| format!("{reason}, default"))
}

pub fn cache_type(text: &str) -> Result<DType, String> {
    type_among(text, CACHE_TYPES)
}

fn type_among(text: &str, choices: &[DType]) -> Result<DType, String> {
    text.parse().ok().filter(|dtype| choices.contains(dtype)).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|dtype| dtype.name()).collect();
        format!("{text:?} is not one of the types {}", names.join(", "))
    })
}
