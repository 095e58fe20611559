//! One repository in the Python client's cache, whose layout and locks are followed exactly:
//!
//! ```text
//! models--OWNER--REPO/blobs/ETAG                 a file's contents (ETAG.incomplete until whole)
//! models--OWNER--REPO/snapshots/COMMIT/NAME      a relative link to a blob
//! models--OWNER--REPO/.no_exist/COMMIT/NAME      empty: the commit has no such file
//! models--OWNER--REPO/refs/main                  a commit
//! .locks/models--OWNER--REPO/ETAG.lock
//! ```

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use crate::{Error, Result, io::write_atomic};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether an identifier from a server or from the cache is safe to use as a file's name.
pub(super) fn is_identifier(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

impl Cache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit that `main` was last seen at.
    pub fn main(&self) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_identifier(commit))
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        write_new(&self.folder.join("refs/main"), commit.as_bytes())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn find(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(commit).join(name)).filter(|path| path.is_file())
    }

    /// The names of the files that `main` has here.
    pub fn list(&self) -> Vec<String> {
        let Some(root) = self.main().map(|commit| self.snapshot(&commit)) else { return Vec::new() };
        let (mut names, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => folders.push(name + "/"),
                    _ => names.push(name),
                }
            }
        }
        names
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) -> Result<()> {
        write_new(&self.absence(commit, name), &[])
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Puts a file in a snapshot. Unless its blob is there, `fill` is called to complete a partial one.
    pub fn install(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let _lock = self.lock(etag, name)?;
        if let Some(path) = self.find(commit, name) {
            return Ok(path);
        }
        let blob = self.folder.join("blobs").join(etag);
        if !blob.is_file() {
            let partial = blob.with_extension("incomplete");
            create_parent(&partial)?;
            fill(&partial)?;
            fs::rename(&partial, &blob).map_err(|cause| Error::io(&blob, cause))?;
        }
        let link = self.snapshot(commit).join(name);
        create_parent(&link)?;
        // It may be a link whose blob was deleted.
        let _ = fs::remove_file(&link);
        let target = format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count()));
        // Where links can't be made, the Python client also moves the blob.
        symlink(&target, &link)
            .or_else(|_| fs::rename(&blob, &link))
            .map_err(|cause| Error::io(&link, cause))?;
        Ok(link)
    }

    fn lock(&self, etag: &str, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        let locked = File::options().create(true).append(true).open(&path).and_then(|file| {
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::warn!("waiting for another process to finish downloading {name}");
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => {
                    tracing::warn!(
                        "can't lock {}, so don't start a second download: {error}",
                        path.display()
                    );
                }
            }
            Ok(file)
        });
        locked.map_err(|cause| Error::io(&path, cause))
    }
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent()
        .map_or(Ok(()), |folder| fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause)))
}

fn write_new(path: &Path, bytes: &[u8]) -> Result<()> {
    create_parent(path)?;
    write_atomic(path, bytes)
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_: &str, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
