//! Fetching models from the Hugging Face hub, into the cache that its Python client uses.
//!
//! A model that is wholly cached is used without touching the network, so it is never updated behind
//! the user's back.
//!
//! The `hf-hub` crate can't stand in for this. As of August 2026 it starts a broken plain download again from the
//! first byte, checks no hash of one, and retries on a fixed schedule whatever `RateLimit` says. It would also add
//! tokio, reqwest and the Xet client to every build.

mod cache;
mod client;
mod download;
mod options;
mod tags;

use std::path::{Path, PathBuf};

pub use options::HubOptions;

use self::{cache::Cache, client::Client};
use super::shards::{self, INDEX_NAME, Index, WEIGHTS_NAME};
use crate::{Error, Result};

const CONFIG_NAME: &str = "config.json";
/// What a model may have beside its configuration and weights.
const OPTIONAL_NAMES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
];

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk, counting those from an earlier attempt.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

/// Finds a model: `model` itself if such a file or folder exists, or else `owner/repo` or
/// `owner/repo/file.gguf` on the hub, downloading what the cache lacks.
///
/// The result is a folder with the configuration, tokenizer and safetensors weights, or a GGUF file
/// with its other shards beside it.
///
/// `owner/repo:Q4_K_M` is the GGUF file with that tag in its name. The tag `latest` takes Q4_K_M, else Q8_0, else
/// the first GGUF file, and else the safetensors weights.
pub fn locate(model: &Path, options: &HubOptions, progress: &mut dyn FnMut(&Progress)) -> Result<PathBuf> {
    if model.exists() {
        return Ok(model.to_owned());
    }
    let tagged = model.to_str().and_then(|text| text.split_once(':'));
    if let Some((Some(Request { repo, file: None }), tag)) =
        tagged.map(|(repo, tag)| (Request::parse(repo.as_ref()), tag))
    {
        let file = tags::find(repo, tag, options)?;
        return fetch(&Request { repo, file: file.as_deref() }, model, options, progress);
    }
    let Some(request) = Request::parse(model) else {
        return Err(Error::Invalid(format!(
            "there is no file or folder {model:?}; a model is a GGUF file, a Hugging Face folder, \
             owner/repo, owner/repo/file.gguf or owner/repo:QUANT"
        )));
    };
    fetch(&request, model, options, progress)
}

fn not_cached(model: &str, options: &HubOptions) -> Error {
    let reason = format!("it is not in {}, and HF_HUB_OFFLINE is set", options.cache.display());
    Error::Download { url: model.into(), reason }
}

fn fetch(
    request: &Request,
    model: &Path,
    options: &HubOptions,
    progress: &mut dyn FnMut(&Progress),
) -> Result<PathBuf> {
    let cache = Cache::new(&options.cache, request.repo);
    let cached = request.find_cached(&cache);
    let failure = match cached {
        Some((path, Known::Whole)) => return Ok(path),
        Some((path, Known::Usable)) if options.offline => return Ok(path),
        None if options.offline => not_cached(&model.to_string_lossy(), options),
        _ => match request.download(&cache, options, progress) {
            Ok(path) => return Ok(path),
            Err(error) => error,
        },
    };
    let Some((path, _)) = cached else { return Err(failure) };
    tracing::warn!("using the cached files of {}, which may lack a tokenizer ({failure})", request.repo);
    Ok(path)
}

/// What the cache knows of a model.
enum Known {
    Whole,
    /// The weights are there, but some optional file is neither there nor known not to exist.
    Usable,
}

struct Request<'a> {
    repo: &'a str,
    /// A GGUF file's path in the repository.
    file: Option<&'a str>,
}

impl<'a> Request<'a> {
    fn parse(model: &'a Path) -> Option<Self> {
        let text = model.to_str()?.trim_end_matches('/');
        let mut parts = text.splitn(3, '/');
        let (owner, name, file) = (parts.next()?, parts.next()?, parts.next());
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let has_extension = |name: &str, extension| name.to_ascii_lowercase().ends_with(extension);
        let is_remote = match file {
            Some(file) => has_extension(file, ".gguf") && shards::is_contained(file),
            None => !has_extension(name, ".gguf") && !has_extension(name, ".safetensors"),
        };
        // A missing file in a folder that exists is a slip, and its name is not the hub's business.
        let is_slip = file.is_some() && model.parent().is_some_and(Path::is_dir);
        let repo = &text[..owner.len() + 1 + name.len()];
        (is_name(owner) && is_name(name) && is_remote && !is_slip).then_some(Self { repo, file })
    }

    /// Calls `fetch` for each file that the model needs, which gives its path if the repository has it.
    /// The result is the name of a needed file that it lacks, if any.
    fn visit(&self, mut fetch: impl FnMut(&str) -> Result<Option<PathBuf>>) -> Result<Option<String>> {
        let required = match self.file {
            Some(file) => shards::sibling_names(file).unwrap_or_else(|| vec![file.to_owned()]),
            None if fetch(CONFIG_NAME)?.is_none() => return Ok(Some(CONFIG_NAME.into())),
            None if fetch(WEIGHTS_NAME)?.is_some() => Vec::new(),
            None => match fetch(INDEX_NAME)? {
                Some(index) => Index::read(&index)?.files().into_iter().map(String::from).collect(),
                None => return Ok(Some(WEIGHTS_NAME.into())),
            },
        };
        for name in required {
            if fetch(&name)?.is_none() {
                return Ok(Some(name));
            }
        }
        if self.file.is_none() {
            for name in OPTIONAL_NAMES {
                fetch(name)?;
            }
        }
        Ok(None)
    }

    fn path_in(&self, snapshot: PathBuf) -> PathBuf {
        self.file.map_or_else(|| snapshot.clone(), |file| snapshot.join(file))
    }

    fn find_cached(&self, cache: &Cache) -> Option<(PathBuf, Known)> {
        let commit = cache.main()?;
        let mut known = Known::Whole;
        let missing = self.visit(|name| {
            let path = cache.find(&commit, name);
            if path.is_none() && OPTIONAL_NAMES.contains(&name) && !cache.is_absent(&commit, name) {
                known = Known::Usable;
            }
            Ok(path)
        });
        matches!(missing, Ok(None)).then(|| (self.path_in(cache.snapshot(&commit)), known))
    }

    fn download(
        &self,
        cache: &Cache,
        options: &HubOptions,
        progress: &mut dyn FnMut(&Progress),
    ) -> Result<PathBuf> {
        let client = Client::new(options, self.repo)?;
        // The first answer pins the commit, so that a push in mid-download can't mix two versions.
        let mut pinned: Option<String> = None;
        let missing = self.visit(|name| {
            if let Some(path) = pinned.as_ref().and_then(|commit| cache.find(commit, name)) {
                return Ok(Some(path));
            }
            let Some(remote) = client.describe(pinned.as_deref().unwrap_or("main"), name)? else {
                return pinned
                    .as_ref()
                    .map_or(Ok(()), |commit| cache.mark_absent(commit, name))
                    .map(|()| None);
            };
            let commit = pinned.get_or_insert_with(|| remote.commit.clone());
            let mut report = |done| progress(&Progress { file: name, done, total: remote.size });
            let fill = |partial: &Path| download::complete(&client, &remote, partial, &mut report);
            cache.install(commit, name, &remote.etag, fill).map(Some)
        })?;
        match (missing, pinned) {
            (None, Some(commit)) => {
                cache.set_main(&commit)?;
                Ok(self.path_in(cache.snapshot(&commit)))
            }
            (missing, _) => Err(self.explain_missing(&client, &missing.unwrap_or_default())),
        }
    }

    fn explain_missing(&self, client: &Client, name: &str) -> Error {
        let repo = self.repo;
        let reason = match client.list() {
            Err(_) => format!("{name} was not found; {}", client.access_advice()),
            Ok(names) => lacks(repo, name, &names),
        };
        Error::Download { url: client.repo_url(), reason }
    }
}

/// Says that a repository with these `names` has no `wanted`, and what it has.
fn lacks(repo: &str, wanted: &str, names: &[String]) -> String {
    let ggufs = names.iter().filter(|name| name.ends_with(".gguf") && shards::is_first(name));
    let choices: Vec<_> = ggufs.map(|file| format!("\n  {repo}/{}", super::escape(file))).collect();
    if choices.is_empty() {
        format!("the repository has no {wanted}, and no GGUF file")
    } else {
        format!("the repository has no {wanted}; its GGUF files are{}", choices.concat())
    }
}
