//! Writing a file so that readers see the old contents or the new, never a part.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;

use crate::{Error, Result};

const SUFFIX: &str = ".piebald-partial";

/// The hidden files that this process is writing.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A file that appears under its name, whole, on [`commit`](Self::commit).
///
/// Until then the bytes go to a hidden file beside it, so the previous file survives an error, a full
/// disk or a kill, and may even be the mapped input. A hidden file that a killed process left behind
/// is removed by the next write to the same name.
#[derive(Debug)]
pub struct AtomicFile {
    writer: BufWriter<File>,
    path: PathBuf,
    /// Absent when the destination is a pipe or a device, which is written directly.
    rename: Option<Rename>,
}

#[derive(Debug)]
struct Rename {
    from: PathBuf,
    to: PathBuf,
}

impl AtomicFile {
    /// Starts a file that will replace `path`, or what it links to, keeping its permissions.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if let Ok(destination) = destination(path) {
            remove_abandoned_in(destination.parent().unwrap_or(path), &hidden_prefix(&destination));
        }
        Self::create_unswept(path)
    }

    /// As [`create`](Self::create), for a caller that writes many files and sweeps their folder once.
    pub(super) fn create_unswept(path: &Path) -> Result<Self> {
        Self::start(path).map_err(|cause| Error::io(path, cause))
    }

    fn start(path: &Path) -> io::Result<Self> {
        let previous = fs::metadata(path).ok();
        if previous.as_ref().is_some_and(|previous| !previous.is_file()) {
            return Ok(Self::new(File::options().write(true).open(path)?, path, None));
        }
        let to = destination(path)?;
        let mut unfinished = UNFINISHED.lock();
        let (file, from) = create_locked(&to)?;
        unfinished.push(from.clone());
        drop(unfinished);
        let this = Self::new(file, path, Some(Rename { from, to }));
        if let Some(previous) = previous {
            // This fails only on file systems that have no permissions to keep.
            let _ = this.writer.get_ref().set_permissions(previous.permissions());
        }
        Ok(this)
    }

    fn new(file: File, path: &Path, rename: Option<Rename>) -> Self {
        Self { writer: BufWriter::with_capacity(1 << 16, file), path: path.to_owned(), rename }
    }

    /// Removes every file that this process has yet to commit, and calls `exit` before another can be started. It is
    /// for a program that is told to stop, and may be called from any thread, but not from a signal handler.
    pub fn discard_all(exit: impl FnOnce()) {
        let unfinished = UNFINISHED.lock();
        unfinished.iter().for_each(|path| drop(fs::remove_file(path)));
        exit();
    }

    /// Adds bytes to the end.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).map_err(|cause| Error::io(&self.path, cause))
    }

    /// Waits for the bytes to reach the disk, then gives the file its name.
    pub fn commit(mut self) -> Result<()> {
        self.publish(true).map_err(|cause| Error::io(&self.path, cause))
    }

    /// Gives the file its name at once. It survives a kill, but a power cut may damage it.
    pub(super) fn commit_unsynced(mut self) -> Result<()> {
        self.publish(false).map_err(|cause| Error::io(&self.path, cause))
    }

    fn publish(&mut self, sync: bool) -> io::Result<()> {
        self.writer.flush()?;
        let Some(Rename { from, to }) = &self.rename else { return Ok(()) };
        if sync {
            self.writer.get_ref().sync_all()?;
        }
        let mut unfinished = UNFINISHED.lock();
        fs::rename(from, to)?;
        unfinished.retain(|path| path != from);
        drop(unfinished);
        // Not every system can sync a folder, and without it a crash still leaves one whole file.
        if sync && let Some(folder) = to.parent().and_then(|folder| File::open(folder).ok()) {
            let _ = folder.sync_all();
        }
        self.rename = None;
        Ok(())
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if let Some(rename) = &self.rename {
            let _ = fs::remove_file(&rename.from);
            UNFINISHED.lock().retain(|path| *path != rename.from);
        }
    }
}

/// Replaces the file at `path` with `bytes`, atomically.
pub fn write_atomic(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.append(bytes)?;
    file.commit()
}

fn destination(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| std::path::absolute(path))
}

/// How the names of a destination's hidden files start. A hash keeps them short whatever its name.
fn hidden_prefix(destination: &Path) -> String {
    let name = destination.file_name().unwrap_or_default();
    format!(".{:016x}-", xxhash_rust::xxh3::xxh3_64(name.as_encoded_bytes()))
}

/// Creates a hidden file and locks it. The system drops the lock when its holder dies, which is how
/// an abandoned file is told from one being written.
fn create_locked(destination: &Path) -> io::Result<(File, PathBuf)> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    loop {
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        let name = format!("{}{}-{serial}{SUFFIX}", hidden_prefix(destination), std::process::id());
        let path = destination.with_file_name(name);
        let file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
            other => other?,
        };
        // Where locks don't work, nobody else can take one to remove the file either.
        let _ = file.lock();
        // Another writer may have taken it for abandoned just before it was locked.
        if path.try_exists()? {
            return Ok((file, path));
        }
    }
}

/// Removes the hidden files in `folder` whose names start with `prefix` and whose writers have died.
pub(super) fn remove_abandoned_in(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let hidden = entry.file_name().to_str().is_some_and(|n| n.starts_with(prefix) && n.ends_with(SUFFIX));
        if hidden
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
