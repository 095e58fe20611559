//! Rope's settings in a Hugging Face `config.json`, which many architectures spell alike.

use std::f32::consts::TAU;

use serde_json::json;

use super::layer_types_hf::{FULL, SLIDING};
use super::rope::{DEFAULT_BASE, STILL, is_near, yarn_growth};
use crate::Result;
use crate::model::checkpoint::{ConfigJson, Translation, Weight};

/// `transformers` 5 gathers in the second what earlier versions have in the first and beside it.
const SECTIONS: [&str; 2] = ["rope_scaling", "rope_parameters"];

/// Translates rope that turns the whole of each head.
pub(super) fn settings(model: &mut Translation, head_size: u32) -> Result<()> {
    settings_with_base(model, head_size, DEFAULT_BASE)
}

/// As [`settings`], for a family whose default base is another.
pub(super) fn settings_with_base(model: &mut Translation, head_size: u32, base: f32) -> Result<()> {
    for place in places(model.config())? {
        place.allow_only("partial_rotary_factor", &[json!(1)])?;
    }
    frequencies(model, head_size, base)
}

/// Translates rope that turns the start of each head, by default `share` of it, and gives that length.
pub(super) fn partial_settings(model: &mut Translation, head_size: u32, share: f32) -> Result<u32> {
    let config = model.config();
    let share = setting(config, "partial_rotary_factor", ConfigJson::number)?.unwrap_or(share);
    let rotated = (head_size as f32 * share) as u32;
    if !(2..=head_size).contains(&rotated) || !rotated.is_multiple_of(2) {
        return Err(config.fault(format!(
            "partial_rotary_factor is {share}; it must give an even number from 2 to the head size, {head_size}"
        )));
    }
    frequencies(model, rotated, DEFAULT_BASE)?;
    Ok(rotated)
}

/// Translates the rope of the layers with a window, in a family where they have their own.
pub(super) fn window_settings(model: &mut Translation) -> Result<()> {
    let config = model.config();
    let mut base = config.number("rope_local_base_freq")?;
    for key in SECTIONS {
        let Some(own) = config.section(key)?.map(|all| all.section(SLIDING)).transpose()?.flatten() else {
            continue;
        };
        own.allow_only("rope_type", &[json!("default")])?;
        own.allow_only("partial_rotary_factor", &[json!(1)])?;
        base = own.number("rope_theta")?.or(base);
    }
    model.set("rope.freq_base_swa", base.unwrap_or(DEFAULT_BASE));
    Ok(())
}

/// Translates Gemma 4's rope in its full layers: it has the frequencies of the whole head, but turns only the first pairs.
pub(super) fn proportional_settings(model: &mut Translation, head_size: u32) -> Result<()> {
    let (mut base, mut share) = (1e6, 0.25);
    if let Some(own) = scaling(model.config())? {
        own.required("rope_type", ConfigJson::text)?;
        own.allow_only("rope_type", &[json!("proportional")])?;
        own.allow_only("factor", &[json!(1)])?;
        base = own.required("rope_theta", ConfigJson::number)?;
        share = own.number("partial_rotary_factor")?.unwrap_or(1.0);
    }
    let turning = (head_size as f32 * share) as u32 / 2;
    let divisors = (0..head_size / 2).map(|pair| if pair < turning { 1.0 } else { STILL });
    model.set("rope.freq_base", base);
    model.add(Weight::computed("rope_freqs.weight", divisors.collect()));
    Ok(())
}

/// Rope's own settings, for a family that would otherwise get the scaling of one of its models.
pub(super) fn required_scaling(config: &ConfigJson) -> Result<ConfigJson> {
    scaling(config)?.ok_or_else(|| config.fault("rope_parameters is missing"))
}

/// What `read` finds under `key`, wherever the file keeps it.
pub(super) fn setting<T>(
    config: &ConfigJson,
    key: &str,
    read: fn(&ConfigJson, &str) -> Result<Option<T>>,
) -> Result<Option<T>> {
    places(config)?.iter().find_map(|place| read(place, key).transpose()).transpose()
}

/// Where a setting may be, in order of precedence. Where each type of layer has its own, they are the full layers'.
fn places(config: &ConfigJson) -> Result<Vec<ConfigJson>> {
    let mut places = Vec::new();
    for key in SECTIONS {
        if let Some(all) = config.section(key)? {
            places.push(all.section(FULL)?.unwrap_or(all));
        }
    }
    places.push(config.clone());
    Ok(places)
}

/// The first of the places, unless that is the whole file.
fn scaling(config: &ConfigJson) -> Result<Option<ConfigJson>> {
    let mut places = places(config)?;
    places.pop();
    Ok(places.into_iter().next())
}

fn frequencies(model: &mut Translation, rotated: u32, usual_base: f32) -> Result<()> {
    let config = model.config();
    let base = setting(config, "rope_theta", ConfigJson::number)?.unwrap_or(usual_base);
    model.set("rope.dimension_count", rotated);
    model.set("rope.freq_base", base);

    let Some(scaling) = scaling(config)? else {
        return Ok(());
    };
    let factor = || scaling.required("factor", ConfigJson::number);
    match scaling.text("rope_type")?.or(scaling.text("type")?) {
        Some("default") => {}
        None if scaling.number("factor")?.is_none() => {}
        Some("linear") => {
            model.set("rope.scaling.type", "linear");
            model.set("rope.scaling.factor", factor()?);
        }
        Some("yarn") => {
            yarn_settings(model, &scaling, factor()?)?;
            model.set("rope.scaling.type", "yarn");
            model.set("rope.scaling.factor", factor()?);
        }
        Some("llama3") => {
            model.add(Weight::computed("rope_freqs.weight", llama3_factors(&scaling, base, rotated)?));
        }
        other => {
            let kind = other.unwrap_or_default();
            let reason =
                format!("unknown rope scaling {kind:?}; the kinds are default, linear, llama3, yarn");
            return Err(config.fault(reason));
        }
    }
    Ok(())
}

fn yarn_settings(model: &mut Translation, scaling: &ConfigJson, factor: f32) -> Result<()> {
    if let Some(original) = scaling.count("original_max_position_embeddings")? {
        model.set("rope.scaling.original_context_length", original);
    }
    // Defaults go unsaid, so that a file that has no more than those also loads in releases that know no more.
    for (key, usual) in [("beta_fast", 32.0), ("beta_slow", 1.0)] {
        if let Some(turns) = scaling.number(key)?.filter(|&turns| turns != usual) {
            model.set(&format!("rope.scaling.yarn_{key}"), turns);
        }
    }
    let truncates = scaling.flag("truncate")?.unwrap_or(true);
    if !truncates || model.model_type() == "gpt_oss" {
        model.set("rope.scaling.yarn_truncate", truncates);
    }
    // GGUF can say what the usual growth of the vectors is divided by, as a multiple of the logarithm in it.
    let (own, all) = (scaling.number("mscale")?, scaling.unless_zero("mscale_all_dim", ConfigJson::number)?);
    let undone = match scaling.number("attention_factor")? {
        Some(given) if is_near(given, yarn_growth(factor, 1.0)) => None,
        Some(_) => scaling.allow_only("attention_factor", &[json!(1)]).map(|()| Some(1.0))?,
        None if own.is_some() && own == all => Some(1.0),
        // `transformers` heeds the two only together.
        None => scaling.allow_only("mscale", &[json!(1)]).map(|()| own.and(all))?,
    };
    if let Some(multiplier) = undone {
        model.set("rope.scaling.yarn_log_multiplier", multiplier);
    }
    Ok(())
}

/// Llama 3 slows the pairs that turn few times in the original context by `factor`, leaves those that turn
/// often alone, and blends in between. GGUF stores the result, a divisor for each pair's frequency.
fn llama3_factors(scaling: &ConfigJson, base: f32, rotated: u32) -> Result<Vec<f32>> {
    let number = |key| scaling.required(key, ConfigJson::number);
    let (factor, original) = (number("factor")?, number("original_max_position_embeddings")?);
    let (few, many) = (number("low_freq_factor")?, number("high_freq_factor")?);
    let divisor = |pair: u32| {
        let turns = original * base.powf(-2.0 * pair as f32 / rotated as f32) / TAU;
        let kept = if turns >= many { 1.0 } else { ((turns - few) / (many - few)).clamp(0.0, 1.0) };
        1.0 / (kept + (1.0 - kept) / factor)
    };
    Ok((0..rotated / 2).map(divisor).collect())
}
