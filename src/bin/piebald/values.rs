//! Parsers for the values of options. Each error gives the valid choices.

use std::ops::RangeInclusive;

use piebald::{DType, Error, Result, model::CACHE_TYPES};

/// The items of a list, which commas or spaces separate.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|character: char| character == ',' || character.is_whitespace())
        .filter(|item| !item.is_empty())
}

/// What `--devices` gave, as the library takes it.
pub fn device_list(given: Option<&str>) -> String {
    given.map_or("auto".into(), |list| items(list).collect::<Vec<_>>().join(","))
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
