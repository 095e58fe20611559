//! Read-only windows of a memory-mapped file.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    ops::Deref,
    path::Path,
    sync::{Arc, Weak},
};

use memmap2::{Mmap, MmapMut};
use parking_lot::Mutex;

use crate::{Error, Result};

/// A read-only window of a shared memory map, which it keeps alive. Cloning copies no bytes.
///
/// A whole map starts on a page boundary, so a window is as aligned as its offset in the file.
#[derive(Clone)]
pub struct MappedBytes {
    map: Arc<Mmap>,
    start: usize,
    len: usize,
}

impl MappedBytes {
    /// Maps a whole file.
    ///
    /// No program may shorten or overwrite the file while a window lives. Deleting it, or renaming
    /// another file over it as this crate's writers do, is harmless.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, _) = open_regular(path).map_err(|cause| Error::io(path, cause))?;
        // SAFETY: the map is read-only. No system can stop another program from changing the file
        // in place, so that is the condition documented above; this crate never does so.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| Error::io(path, cause))?;
        Ok(Self::whole(map))
    }

    /// Copies a whole file into memory, so that later changes to the file don't matter.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (mut file, len) = open_regular(path).map_err(|cause| Error::io(path, cause))?;
        Self::filled(len, |bytes| file.read_exact(bytes).map_err(|cause| Error::io(path, cause)))
    }

    /// `len` bytes of memory with no file behind them, which start as zeros and are written once by `fill`.
    pub fn filled(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let out_of_memory = |_| Error::OutOfMemory { device: "host".into(), bytes: len as u64 };
        let mut map = MmapMut::map_anon(len).map_err(out_of_memory)?;
        fill(&mut map)?;
        Ok(Self::whole(map.make_read_only().map_err(out_of_memory)?))
    }

    /// The `len` bytes that start `offset` bytes into this window.
    pub fn window(&self, offset: usize, len: usize) -> Result<Self> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::Invalid(format!(
                "a window of {len} bytes at offset {offset} doesn't fit in {} mapped bytes",
                self.len
            )));
        }
        Ok(Self { map: Arc::clone(&self.map), start: self.start + offset, len })
    }

    fn whole(map: Mmap) -> Self {
        Self { start: 0, len: map.len(), map: Arc::new(map) }
    }
}

/// Bytes that are made when they are needed, shared by all who hold a window of them, and freed with the last.
#[derive(Debug, Default)]
pub(crate) struct SharedCopy(Mutex<Weak<Mmap>>);

impl SharedCopy {
    /// `make` must give a whole map, not a window of one.
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<MappedBytes>) -> Result<MappedBytes> {
        let mut held = self.0.lock();
        let map = held.upgrade().map_or_else(|| make().map(|bytes| bytes.map), Ok)?;
        *held = Arc::downgrade(&map);
        Ok(MappedBytes { start: 0, len: map.len(), map })
    }
}

/// Opens a file and gives its length. The kind is checked first because opening a pipe can block forever.
fn open_regular(path: &Path) -> io::Result<(File, usize)> {
    let kind = std::fs::metadata(path)?.file_type();
    if kind.is_dir() {
        return Err(io::Error::new(io::ErrorKind::IsADirectory, "is a folder, not a file"));
    }
    if !kind.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "is a pipe or a device, not a regular file"));
    }
    let file = File::open(path)?;
    let len = usize::try_from(file.metadata()?.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
    Ok((file, len))
}

impl Deref for MappedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.start..][..self.len]
    }
}

impl AsRef<[u8]> for MappedBytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for MappedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MappedBytes").field("offset", &self.start).field("len", &self.len).finish()
    }
}
