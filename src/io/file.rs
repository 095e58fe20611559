//! Opening a model's weights, whether GGUF or safetensors, in one file or in shards.

use std::{
    collections::HashMap,
    hash::Hash,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{
    FileTensor, Metadata, fp8, gguf, mxfp4, nvfp4, safetensors,
    shards::{self, Index},
    sniff,
    streamed::OpenFile,
    tensor::{self, Header, Source, StoredType},
};
use crate::{Error, MappedBytes, Result};

/// How a file's tensor data is reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Map the file, so that its pages are read when first used and shared with other processes.
    #[default]
    Map,
    /// Copy the file into memory.
    Read,
    /// Read names, types and shapes only. The file may end after its header.
    HeadersOnly,
    /// Copy each tensor into memory when it is asked for, and keep it only while it is in use.
    Stream,
}

/// The container that a [`TensorFile`] came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// GGUF, version 2 or 3.
    Gguf,
    /// Safetensors.
    Safetensors,
}

/// The metadata and tensors of a GGUF or safetensors file, with those of its other shards.
#[derive(Clone, Debug)]
pub struct TensorFile {
    format: Format,
    paths: Vec<PathBuf>,
    metadata: Metadata,
    tensors: Vec<FileTensor>,
    index: HashMap<String, usize>,
    stamp: u128,
    fingerprint: OnceLock<u128>,
}

impl TensorFile {
    /// Opens a GGUF or safetensors file, any one shard of several, a `*.index.json`, or a folder
    /// that holds one model. The contents decide the format, not the extension.
    pub fn open(path: impl AsRef<Path>, access: Access) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { &shards::find_in_folder(path)? } else { path };
        if path.as_os_str().as_encoded_bytes().ends_with(b".index.json") {
            return Self::open_indexed(path, access);
        }
        let named = Self::open_one(path, access)?;
        match (named.format, shards::siblings(path)) {
            (Format::Gguf, siblings) => match (gguf::shard_count(&named.metadata)?, siblings) {
                (1, _) => Ok(named),
                (_, Some(paths)) => Self::open_shards(&paths, Some(named), access),
                (count, None) => Err(Error::format(
                    path,
                    format!(
                        "this is one of {count} shards, and the others can't be found unless all are \
                         named like NAME-00001-of-{count:05}.gguf"
                    ),
                )),
            },
            (Format::Safetensors, Some(paths)) => Self::open_shards(&paths, Some(named), access),
            (Format::Safetensors, None) => Ok(named),
        }
    }

    /// The container's format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The file, or the first shard.
    pub fn path(&self) -> &Path {
        &self.paths[0]
    }

    /// Every shard, in order.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The metadata of the file, or of the first shard. In safetensors every value is a string.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the order of the files.
    pub fn tensors(&self) -> &[FileTensor] {
        &self.tensors
    }

    /// The tensor with this name, if there is one.
    pub fn get(&self, name: &str) -> Option<&FileTensor> {
        self.index.get(name).map(|&at| &self.tensors[at])
    }

    /// The tensor with this name, or an error that says it is missing.
    pub fn tensor(&self, name: &str) -> Result<&FileTensor> {
        self.get(name).ok_or_else(|| Error::format(self.path(), format!("the tensor {name:?} is missing")))
    }

    /// Fails if any tensor that `is_used` accepts has an unsupported type, naming each such type
    /// with its tensors. Call it before uploading anything.
    pub fn check_types(&self, mut is_used: impl FnMut(&str) -> bool) -> Result<()> {
        let is_refused = |t: &&FileTensor| matches!(t.stored, StoredType::Other(_)) && is_used(&t.name);
        let refused: Vec<_> = self.tensors.iter().filter(is_refused).collect();
        if refused.is_empty() { Ok(()) } else { Err(tensor::unsupported(self.path(), refused)) }
    }

    /// Turns each F8_E4M3 weight of a Hugging Face checkpoint and its scales into one tensor of type
    /// `fp8`, or `fp8_ue8m0` if the scales are F8_E8M0. No value changes.
    ///
    /// `block` is `quantization_config.weight_block_size`: the rows, then the columns, that share a scale.
    /// A scale that is missing, of the wrong shape, negative or not finite is an error.
    pub fn join_fp8_scales(&mut self, block: [usize; 2]) -> Result<()> {
        self.replace(fp8::join_all(self, block)?)
    }

    /// Turns each `NAME_blocks` of a Hugging Face checkpoint and its `NAME_scales` into one tensor of type `mxfp4`,
    /// under the first name. No value changes.
    pub fn join_mxfp4_scales(&mut self) -> Result<()> {
        self.replace(mxfp4::join_all(self)?)
    }

    /// Turns each `nvfp4` weight of a GGUF file and its `.scale` into one tensor, whose [data](FileTensor::data) is
    /// multiplied by that. Its `.input_scale` is left out.
    pub fn join_nvfp4_scales(&mut self) -> Result<()> {
        self.replace(nvfp4::join_all(self)?)
    }

    fn replace(&mut self, tensors: Vec<FileTensor>) -> Result<()> {
        self.fingerprint.take();
        self.index.clear();
        self.tensors.clear();
        self.extend(tensors)
    }

    /// A hash of every tensor's name, type, shape and bytes, which identifies the weights however
    /// their files are named, ordered or sharded. The first call reads all the data, on all cores.
    pub fn fingerprint(&self) -> Result<u128> {
        if let Some(&fingerprint) = self.fingerprint.get() {
            return Ok(fingerprint);
        }
        let mut hashes = self.tensors.par_iter().map(hash_tensor).collect::<Result<Vec<_>>>()?;
        hashes.sort_unstable();
        Ok(*self.fingerprint.get_or_init(|| xxh3_128(bytemuck::cast_slice(&hashes))))
    }

    /// A hash of where the files were, and when they had last changed, as they were opened. Unlike the
    /// [`fingerprint`](Self::fingerprint) it costs nothing, but a copy of the files has another.
    pub fn stamp(&self) -> u128 {
        self.stamp
    }

    fn open_one(path: &Path, access: Access) -> Result<Self> {
        // Taken first, so that a file replaced meanwhile doesn't lend its stamp to the old contents.
        let stamp = stamp(path).map_err(|cause| Error::io(path, cause))?;
        let bytes = match access {
            Access::Map | Access::HeadersOnly => MappedBytes::open(path)?,
            // The map serves for the header alone, and is gone on return.
            Access::Stream => match MappedBytes::open(path) {
                Ok(mapped) => {
                    let file = OpenFile::open(path)?;
                    let source = |offset, len| Ok(Source::Streamed(file.range(offset, len).into()));
                    return Ok(Self {
                        stamp,
                        ..Self::from_header(path, parse(path, &mapped, true)?, source)?
                    });
                }
                Err(unmappable) => MappedBytes::read(path)
                    .inspect(|_| tracing::warn!("a file that can't be mapped is read whole: {unmappable}"))?,
            },
            Access::Read => {
                // Refuse a damaged file before spending memory on it, where it can be mapped at all.
                if let Ok(mapped) = MappedBytes::open(path) {
                    parse(path, &mapped, true)?;
                }
                MappedBytes::read(path)?
            }
        };
        Ok(Self { stamp, ..Self::from_bytes(path, &bytes, access != Access::HeadersOnly)? })
    }

    pub(super) fn from_bytes(path: &Path, bytes: &MappedBytes, with_data: bool) -> Result<Self> {
        let source = |offset, len| {
            if with_data { bytes.window(offset, len).map(Source::Window) } else { Ok(Source::Absent) }
        };
        Self::from_header(path, parse(path, bytes, with_data)?, source)
    }

    fn from_header(
        path: &Path,
        (format, header): (Format, Header),
        source: impl Fn(usize, usize) -> Result<Source>,
    ) -> Result<Self> {
        let (metadata, tensors) = header.into_parts(path, source)?;
        let paths = vec![path.to_owned()];
        let mut file = Self {
            format,
            paths,
            metadata,
            tensors: Vec::new(),
            index: HashMap::new(),
            stamp: 0,
            fingerprint: OnceLock::new(),
        };
        file.extend(tensors)?;
        Ok(file)
    }

    /// Joins the files at `paths`, of which `opened` is one.
    fn open_shards(paths: &[PathBuf], mut opened: Option<Self>, access: Access) -> Result<Self> {
        let count = paths.len();
        if let Some(at) = paths.iter().position(|path| !path.exists()) {
            return Err(Error::format(&paths[at], format!("shard {} of {count} is missing", at + 1)));
        }
        let mut open = |at: usize| {
            let reused = opened.take_if(|file| file.path() == paths[at]);
            let shard = reused.map_or_else(|| Self::open_one(&paths[at], access), Ok)?;
            if shard.format == Format::Gguf {
                gguf::check_shard(shard.path(), &shard.metadata, at, count)?;
            }
            Ok::<_, Error>(shard)
        };
        let mut whole = open(0)?;
        for at in 1..count {
            let shard = open(at)?;
            if shard.format != whole.format {
                return Err(Error::format(shard.path(), "its format differs from the first shard's"));
            }
            whole.stamp ^= shard.stamp;
            whole.paths.extend(shard.paths);
            whole.extend(shard.tensors)?;
        }
        if whole.format == Format::Gguf
            && let Some(declared) = whole.metadata.optional::<usize>("split.tensors.count")?
            && declared != whole.tensors.len()
        {
            let found = whole.tensors.len();
            let reason =
                format!("it declares {declared} tensors, but the shards hold {found}; are they mixed up?");
            return Err(Error::format(whole.path(), reason));
        }
        Ok(whole)
    }

    fn open_indexed(path: &Path, access: Access) -> Result<Self> {
        let index = Index::read(path)?;
        let paths: Vec<_> = index.files().iter().map(|name| path.with_file_name(name)).collect();
        let whole = Self::open_shards(&paths, None, access)?;
        match index.weight_map.iter().find(|(name, _)| whole.get(name).is_none()) {
            Some((name, file)) => Err(Error::format(path, format!("tensor {name:?} is not in {file:?}"))),
            None => Ok(whole),
        }
    }

    fn extend(&mut self, tensors: Vec<FileTensor>) -> Result<()> {
        for tensor in tensors {
            if let Some(other) = self.index.insert(tensor.name.clone(), self.tensors.len()) {
                return Err(tensor.error(format!("it is also in {}", self.tensors[other].path.display())));
            }
            self.tensors.push(tensor);
        }
        Ok(())
    }
}

fn parse<'a>(path: &Path, bytes: &'a [u8], with_data: bool) -> Result<(Format, Header<'a>)> {
    let parsed = if bytes.starts_with(gguf::MAGIC) {
        gguf::parse(path, bytes, with_data).map(|header| (Format::Gguf, header))
    } else if safetensors::is_safetensors(bytes) {
        safetensors::parse(path, bytes, with_data).map(|header| (Format::Safetensors, header))
    } else {
        return Err(Error::format(path, sniff::describe(bytes)));
    };
    parsed.map_err(|fault| fault.in_file(path, bytes.len()))
}

fn stamp(path: &Path) -> std::io::Result<u128> {
    let metadata = std::fs::metadata(path)?;
    let mut hasher = Xxh3::new();
    (path.canonicalize()?, metadata.len(), metadata.modified()?).hash(&mut hasher);
    // Tools that restore a modification time can't restore these.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()).hash(&mut hasher);
    }
    Ok(hasher.digest128())
}

fn hash_tensor(tensor: &FileTensor) -> Result<u128> {
    let mut hasher = Xxh3::new();
    for text in [tensor.name(), tensor.type_name()] {
        hasher.update(text.as_bytes());
        hasher.update(&[0]);
    }
    tensor.shape.iter().for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
    hasher.update(&tensor.window()?);
    match &tensor.source {
        Source::Scaled(scaled) => hasher.update(&scaled.scales.window()?),
        Source::Mxfp4(halves) => hasher.update(&halves.scales.window()?),
        Source::Multiplied(multiplied) => hasher.update(&multiplied.factors.window()?),
        Source::Absent | Source::Window(_) | Source::Streamed(_) => {}
    }
    Ok(hasher.digest128())
}
