//! The one error type of the library.

use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. The text names the cause and is fit to show to a user.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or option is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The request is well formed, but this build or device can't do it.
    #[error("{0}")]
    Unsupported(String),
    /// A node can't be added to a graph.
    #[error("node {node}: {reason}")]
    #[non_exhaustive]
    Graph {
        /// The node's number and op, or its name.
        node: String,
        /// The rule that it breaks, with the shapes involved.
        reason: String,
    },
    /// A schedule breaks a rule, so it was not run.
    #[error("schedule refused: {0}")]
    Schedule(String),
    /// A device has too little free memory. Nothing was leaked, and a smaller request may succeed.
    #[error("out of memory on {device}: can't allocate {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The device, such as `cuda:1`.
        device: String,
        /// The size of the request.
        bytes: u64,
    },
    /// A graph needs more room than the [`Scratch`](crate::Scratch) that it was to be compiled in.
    #[error("the scratch doesn't hold this graph: {0}")]
    ScratchTooSmall(String),
    /// No plan fits the models on the devices. Nothing was loaded.
    #[error("{reason}")]
    #[non_exhaustive]
    DoesNotFit {
        /// What was tried, and what is lacking.
        reason: String,
        /// Each device that is too small for the closest plan, with the bytes that it lacks.
        shortfalls: Vec<(String, u64)>,
    },
    /// A device or its driver is missing or failed.
    #[error("{device}: {reason}")]
    #[non_exhaustive]
    Device {
        /// The device, such as `cuda:1`.
        device: String,
        /// What failed.
        reason: String,
    },
    /// The operating system refused to read or write a file.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
    /// A file's contents are malformed or past a limit.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Format {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A download failed.
    #[error("{url}: {reason}")]
    #[non_exhaustive]
    Download {
        /// What was requested.
        url: String,
        /// Why it failed.
        reason: String,
    },
}

impl Error {
    /// An [`Error::Io`] about `path`.
    pub fn io(path: impl AsRef<Path>, cause: std::io::Error) -> Self {
        Self::Io { path: path.as_ref().to_owned(), cause }
    }

    /// An [`Error::Format`] about `path`.
    pub fn format(path: impl AsRef<Path>, reason: impl Into<String>) -> Self {
        Self::Format { path: path.as_ref().to_owned(), reason: reason.into() }
    }
}
