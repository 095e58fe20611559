//! A bounded folder of converted slices, so that a second start converts nothing.
//!
//! An entry is one file: the bytes, then a trailer with the format's tag and a checksum that covers
//! the key too. A failing cache costs time and never a result, so its troubles are warnings.

use std::{
    fs::{self, File},
    hash::Hash,
    ops::Deref,
    path::{Path, PathBuf},
    time::SystemTime,
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::{AtomicFile, atomic::remove_abandoned_in};
use crate::{DType, Error, MappedBytes, Part, Result, Tensor, WriteOptions, dtype::QUANTIZER_VERSION};

/// Changes with the layout of an entry.
const TAG: &[u8; 16] = b"piebald-cache-v1";
const TRAILER_BYTES: usize = TAG.len() + size_of::<u128>();
const EXTENSION: &str = "slice";

/// Converted slices on disk, found by a hash of all that they depend on. Processes may share a folder.
#[derive(Debug)]
pub struct SliceCache {
    folder: PathBuf,
    limit: u64,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Absent until something has to be stored.
    contents: Option<Contents>,
    /// The entries read through this value. Evicting them for one another would make a model that is
    /// larger than the limit miss on every entry, every time.
    used: Vec<PathBuf>,
    has_given_up: bool,
    hits: usize,
    misses: usize,
}

#[derive(Debug)]
struct Contents {
    bytes: u64,
    /// Each entry's last use, path and size, with the most recently used first.
    entries: Vec<(SystemTime, PathBuf, u64)>,
}

impl SliceCache {
    /// A cache of at most `limit` bytes in `folder`, which is created when first needed.
    pub fn new(folder: impl Into<PathBuf>, limit: u64) -> Self {
        Self { folder: folder.into(), limit, state: Mutex::default() }
    }

    /// As [`Tensor::write_with`], but from the cache if it has every slice, when `data` is not even called.
    ///
    /// `source` must differ whenever `data` would. The slices' ranges and types, the options and the
    /// quantisers' version are accounted for here. Only quantising is slow enough to be cached.
    pub fn write<Bytes: Deref<Target = [u8]>>(
        &self,
        tensor: &Tensor,
        source: u128,
        dtype: DType,
        data: impl FnOnce() -> Result<Bytes>,
        options: WriteOptions<'_>,
    ) -> Result<()> {
        let parts = tensor.parts();
        if !parts.iter().any(|part| part.dtype.is_quantized() && part.dtype != dtype) {
            return tensor.write_with(dtype, &data()?, options);
        }
        let keys: Vec<_> = parts.iter().map(|part| key(source, dtype, part, options)).collect();
        let len = |part: &Part| part.plain_row_bytes() * part.shape.rows();
        let found: Vec<_> = keys.iter().zip(parts).map(|(&key, part)| self.get(key, len(part))).collect();
        if found.iter().all(Option::is_some) {
            self.state.lock().hits += 1;
            return found
                .iter()
                .flatten()
                .enumerate()
                .try_for_each(|(index, bytes)| tensor.write_part(index, bytes));
        }
        self.state.lock().misses += 1;
        tensor.write_with(dtype, &data()?, options)?;
        for (index, &key) in keys.iter().enumerate() {
            let is_new = found[index].is_none() && !keys[..index].contains(&key);
            if is_new && !self.state.lock().has_given_up {
                self.put(key, &tensor.read_part(index)?);
            }
        }
        Ok(())
    }

    /// How many tensors have been filled from the cache.
    pub fn hits(&self) -> usize {
        self.state.lock().hits
    }

    /// How many tensors have had to be quantised.
    pub fn misses(&self) -> usize {
        self.state.lock().misses
    }

    /// The `len` bytes stored under `key`, mapped from their file. A damaged entry is removed.
    fn get(&self, key: u128, len: usize) -> Option<MappedBytes> {
        let path = self.path(key);
        let entry = MappedBytes::open(&path).ok()?;
        let is_whole = |bytes: &MappedBytes| entry[len..] == trailer(key, bytes);
        let Some(bytes) = entry.window(0, len).ok().filter(is_whole) else {
            tracing::warn!("{} is damaged, and will be rebuilt", path.display());
            let _ = fs::remove_file(&path);
            return None;
        };
        // A read-only cache still serves.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        self.state.lock().used.push(path);
        Some(bytes)
    }

    /// Stores `bytes` under `key`, evicting the entries that have gone unused the longest. If there is
    /// no room or the disk fails, it warns once and stores nothing more.
    fn put(&self, key: u128, bytes: &[u8]) {
        let mut state = self.state.lock();
        let size = (bytes.len() + TRAILER_BYTES) as u64;
        if let Err(error) = self.make_room(&mut state, size).and_then(|()| self.store(key, bytes)) {
            tracing::warn!("the rest of this conversion won't be cached: {error}");
            state.has_given_up = true;
        }
    }

    fn make_room(&self, state: &mut State, size: u64) -> Result<()> {
        let contents = match &mut state.contents {
            Some(contents) => contents,
            unread => unread.insert(Contents::read(&self.folder)?),
        };
        while contents.bytes + size > self.limit {
            let Some((_, path, bytes)) = contents.entries.pop() else {
                let (folder, mebibytes) = (self.folder.display(), self.limit >> 20);
                return Err(Error::Invalid(format!("{folder} is limited to {mebibytes} MiB")));
            };
            if !state.used.contains(&path) && (fs::remove_file(&path).is_ok() || !path.exists()) {
                contents.bytes -= bytes;
            }
        }
        contents.bytes += size;
        Ok(())
    }

    fn store(&self, key: u128, bytes: &[u8]) -> Result<()> {
        let mut file = AtomicFile::create_unswept(&self.path(key))?;
        file.append(bytes)?;
        file.append(&trailer(key, bytes))?;
        // The checksum catches what a power cut leaves, so loading need not wait for the disk.
        file.commit_unsynced()
    }

    fn path(&self, key: u128) -> PathBuf {
        self.folder.join(format!("{key:032x}.{EXTENSION}"))
    }
}

impl Contents {
    fn read(folder: &Path) -> Result<Self> {
        let listing = fs::create_dir_all(folder).and_then(|()| fs::read_dir(folder));
        let listing = listing.map_err(|cause| Error::io(folder, cause))?;
        remove_abandoned_in(folder, ".");
        let describe = |entry: fs::DirEntry| {
            let path =
                Some(entry.path()).filter(|path| path.extension().is_some_and(|end| end == EXTENSION))?;
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, path, metadata.len()))
        };
        let mut entries: Vec<_> = listing.flatten().filter_map(describe).collect();
        entries.sort_unstable_by(|a, b| b.cmp(a));
        Ok(Self { bytes: entries.iter().map(|entry| entry.2).sum(), entries })
    }
}

/// The device is left out, since the bytes are in ggml's layout wherever they go.
fn key(source: u128, dtype: DType, part: &Part, options: WriteOptions) -> u128 {
    let WriteOptions { importance, row_order, column_order } = options;
    let mut hasher = Xxh3::new();
    (QUANTIZER_VERSION, source, dtype.name()).hash(&mut hasher);
    (part.dtype.name(), part.shape.dims(), &part.rows, &part.columns, &part.matrices).hash(&mut hasher);
    (importance.map(bytemuck::cast_slice::<f32, u32>), row_order, column_order).hash(&mut hasher);
    hasher.digest128()
}

fn trailer(key: u128, bytes: &[u8]) -> [u8; TRAILER_BYTES] {
    let mut hasher = Xxh3::new();
    hasher.update(&key.to_le_bytes());
    hasher.update(bytes);
    bytemuck::cast([*TAG, hasher.digest128().to_le_bytes()])
}
