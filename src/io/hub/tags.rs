//! Finds the GGUF file that llama.cpp's `owner/repo:TAG` means.

use super::{CONFIG_NAME, HubOptions, cache::Cache, client::Client, lacks, not_cached};
use crate::{Error, Result, io::shards};

const LATEST: &str = "latest";
/// What that stands for, best first.
const PREFERRED: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// What marks the GGUF files that go with a model and aren't one.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];

/// The file's name in its repository, or `None` for the safetensors weights.
pub(super) fn find(repo: &str, tag: &str, options: &HubOptions) -> Result<Option<String>> {
    let is_latest = tag.eq_ignore_ascii_case(LATEST);
    let cached = Cache::new(&options.cache, repo).list();
    // That the cache has some lesser choice doesn't show that the hub has no better.
    if let Some(file) = with_tag(&cached, if is_latest { PREFERRED[0] } else { tag }) {
        return Ok(Some(file));
    }
    let choose = |names: &[String]| match is_latest {
        true => {
            (PREFERRED.iter().find_map(|tag| with_tag(names, tag)).or_else(|| models(names).min().cloned()))
                .map(Some)
                .or_else(|| names.iter().any(|name| name == CONFIG_NAME).then_some(None))
        }
        false => with_tag(names, tag).map(Some),
    };
    let model = format!("{repo}:{tag}");
    if options.offline {
        return choose(&cached).ok_or_else(|| not_cached(&model, options));
    }
    match Client::new(options, repo)?.list() {
        Ok(names) => {
            choose(&names).ok_or_else(|| Error::Download { url: model, reason: lacks(repo, tag, &names) })
        }
        Err(failure) => {
            let Some(choice) = choose(&cached) else { return Err(failure) };
            tracing::warn!(
                "using the cached {} for {model} ({failure})",
                choice.as_deref().unwrap_or("folder")
            );
            Ok(choice)
        }
    }
}

fn models(names: &[String]) -> impl Iterator<Item = &String> {
    names.iter().filter(|name| {
        let own = name.rsplit('/').next().unwrap_or(name);
        let is_companion = COMPANIONS.iter().any(|mark| own.contains(mark));
        own.ends_with(".gguf") && !is_companion && shards::is_first(name) && shards::is_contained(name)
    })
}

/// The tag is a whole word, so `F16` isn't in `m-BF16.gguf`. The shortest name wins: `m-Q4_K_M` over `m-UD-Q4_K_M`.
fn with_tag(names: &[String], tag: &str) -> Option<String> {
    let has_tag = |name: &&String| {
        let name = name.to_ascii_uppercase();
        name.match_indices(&tag.to_ascii_uppercase()).any(|(at, found)| {
            !name[..at].ends_with(char::is_alphanumeric) && name[at + found.len()..].starts_with(['.', '-'])
        })
    };
    models(names).filter(has_tag).min_by_key(|name| (name.len(), *name)).cloned()
}
