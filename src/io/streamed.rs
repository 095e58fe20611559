//! Tensor data that stays in its file until it is asked for, and in memory only while it is in use.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;

use crate::{Error, MappedBytes, Result, buffer::SharedCopy};

/// An open file. Deleting it, or renaming another over it, is harmless.
#[derive(Debug)]
pub(super) struct OpenFile {
    path: PathBuf,
    file: Mutex<File>,
    version: (u64, SystemTime),
}

/// A range of one.
#[derive(Debug)]
pub(super) struct Streamed {
    file: Arc<OpenFile>,
    offset: usize,
    len: usize,
    copy: SharedCopy,
}

fn version(file: &File) -> io::Result<(u64, SystemTime)> {
    file.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let opened = File::open(path).and_then(|file| Ok((version(&file)?, file)));
        let (version, file) = opened.map_err(|cause| Error::io(path, cause))?;
        Ok(Arc::new(Self { path: path.to_owned(), file: file.into(), version }))
    }

    pub fn range(self: &Arc<Self>, offset: usize, len: usize) -> Streamed {
        Streamed { file: self.clone(), offset, len, copy: SharedCopy::default() }
    }

    fn read(&self, offset: usize, len: usize) -> Result<MappedBytes> {
        MappedBytes::filled(len, |bytes| {
            let mut file = self.file.lock();
            let read = file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.read_exact(bytes));
            if version(&file).is_ok_and(|now| now != self.version) {
                return Err(Error::format(&self.path, "it has been changed since it was opened"));
            }
            read.map_err(|cause| Error::io(&self.path, cause))
        })
    }
}

impl Streamed {
    /// Reads only a `range` of it.
    pub fn part(&self, range: Range<usize>) -> Result<MappedBytes> {
        self.file.read(self.offset + range.start, range.len())
    }

    pub fn bytes(&self) -> Result<MappedBytes> {
        self.copy.get_or_make(|| self.file.read(self.offset, self.len))
    }
}
