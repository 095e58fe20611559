//! A tensor in a file, described alike for GGUF and safetensors.

use std::{borrow::Cow, collections::HashSet, ops::Range, path::Path, sync::Arc};

use super::{
    Metadata,
    cursor::{Fault, INTERRUPTED, Parsed, malformed},
    fp8::Scaled,
    mxfp4::Halves,
    nvfp4::Multiplied,
    streamed::Streamed,
};
use crate::{DType, Error, MappedBytes, Result, dtype::foreign::Foreign};

/// A tensor's type in its file, which may be one that can only be listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum StoredType {
    Supported(DType),
    Converted(&'static Foreign),
    Other(String),
}

impl StoredType {
    pub fn name(&self) -> &str {
        match self {
            Self::Supported(dtype) => dtype.name(),
            Self::Converted(foreign) => foreign.name,
            Self::Other(name) => name,
        }
    }
}

/// Where a tensor's bytes come from.
#[derive(Clone, Debug)]
pub(super) enum Source {
    /// Only the header was read.
    Absent,
    Window(MappedBytes),
    Streamed(Arc<Streamed>),
    Scaled(Arc<Scaled>),
    Mxfp4(Arc<Halves>),
    Multiplied(Arc<Multiplied>),
}

/// A tensor in a [`TensorFile`](super::TensorFile). It keeps its bytes alive, and cloning copies none.
#[derive(Clone, Debug)]
pub struct FileTensor {
    pub(super) path: Arc<Path>,
    pub(super) name: String,
    pub(super) stored: StoredType,
    pub(super) shape: Vec<usize>,
    pub(super) len: usize,
    pub(super) source: Source,
}

impl FileTensor {
    /// The name, as the file spells it. [`escape`](super::escape) it before printing.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The sizes in ggml's order, with the row length first, whatever the file's format.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of [`data`](Self::data), or an error that names the file's type if that can't be read.
    pub fn dtype(&self) -> Result<DType> {
        match &self.stored {
            StoredType::Supported(dtype) => Ok(*dtype),
            StoredType::Converted(foreign) => Ok(foreign.target),
            StoredType::Other(_) => Err(unsupported(&self.path, [self])),
        }
    }

    /// Whether the file has it in a type that no backend runs, which [`data`](Self::data) converts.
    pub fn is_converted(&self) -> bool {
        matches!(self.stored, StoredType::Converted(_))
    }

    /// The lower-case name of its type in the file, supported or not.
    pub fn type_name(&self) -> &str {
        self.stored.name()
    }

    /// The size of [`data`](Self::data), before any [conversion](Self::is_converted).
    pub fn byte_len(&self) -> usize {
        self.len
    }

    /// The bytes, aligned for their type: a window of the file, unless that would be misaligned, FP8 or MXFP4
    /// codes have to be joined with their scales or it [is converted](Self::is_converted), when each call
    /// makes a copy.
    pub fn data(&self) -> Result<MappedBytes> {
        match &self.source {
            Source::Scaled(scaled) => return scaled.pack(self),
            Source::Mxfp4(halves) => return halves.pack(self),
            Source::Absent | Source::Window(_) | Source::Streamed(_) | Source::Multiplied(_) => {}
        }
        let window = self.window()?;
        if let StoredType::Converted(foreign) = self.stored {
            let len =
                byte_len(foreign.target, &self.shape).ok_or_else(|| self.error("it is impossibly large"))?;
            return MappedBytes::filled(len, |out| {
                match &self.source {
                    Source::Multiplied(multiplied) => multiplied.convert(out)?,
                    _ => (foreign.convert)(&window, out),
                }
                match foreign.has_overflowed(out) {
                    true => Err(self
                        .error(format!("it has values too large for {}, as which it runs", foreign.target))),
                    false => Ok(()),
                }
            });
        }
        if window.as_ptr().addr().is_multiple_of(self.alignment()) {
            return Ok(window);
        }
        tracing::debug!("copying tensor {:?}, which its file leaves misaligned", self.name);
        MappedBytes::filled(window.len(), |copy| {
            copy.copy_from_slice(&window);
            Ok(())
        })
    }

    /// The bytes as they lie in the file.
    pub(super) fn window(&self) -> Result<MappedBytes> {
        match &self.source {
            Source::Window(window) => Ok(window.clone()),
            Source::Streamed(streamed) => streamed.bytes(),
            Source::Scaled(scaled) => scaled.codes.window(),
            Source::Mxfp4(halves) => halves.codes.window(),
            Source::Multiplied(multiplied) => multiplied.blocks.window(),
            Source::Absent => Err(Error::Invalid(format!(
                "tensor {:?} has no data, because only the header of {} was read",
                self.name,
                self.path.display()
            ))),
        }
    }

    /// A `range` of the [`window`](Self::window), cut off at its end. No other bytes are read.
    pub(super) fn part(&self, range: Range<usize>) -> Result<MappedBytes> {
        let [start, end] = [range.start, range.end].map(|at| at.min(self.len));
        match &self.source {
            Source::Streamed(streamed) => streamed.part(start..end),
            _ => self.window()?.window(start, end - start),
        }
    }

    /// Whether `other` has the same type, shape and bytes. Bytes that can't be read, as when only headers were, count
    /// as the same.
    pub fn is_same_as(&self, other: &Self) -> bool {
        const PART: usize = 1 << 22;
        let are_same = |own: Result<MappedBytes>, others: Result<MappedBytes>| {
            own.ok().zip(others.ok()).is_none_or(|(own, others)| own[..] == others[..])
        };
        (&self.stored, &self.shape) == (&other.stored, &other.shape)
            && match self.source {
                Source::Streamed(_) => (0..self.len)
                    .step_by(PART)
                    .all(|at| are_same(self.part(at..at + PART), other.part(at..at + PART))),
                _ => are_same(self.data(), other.data()),
            }
    }

    pub(super) fn error(&self, reason: impl std::fmt::Display) -> Error {
        Error::format(&self.path, format!("tensor {:?}: {reason}", self.name))
    }

    fn alignment(&self) -> usize {
        match self.stored {
            StoredType::Supported(dtype) if dtype.is_quantized() => align_of::<f32>(),
            StoredType::Supported(dtype) => dtype.block_bytes(),
            StoredType::Converted(_) | StoredType::Other(_) => 1,
        }
    }
}

/// The error for tensors whose types are not supported, grouped by type.
pub(super) fn unsupported<'a>(path: &Path, tensors: impl IntoIterator<Item = &'a FileTensor>) -> Error {
    const SHOWN: usize = 8;
    const AMBIGUOUS: (&str, &str) =
        ("ggml_type_43", " (f8_e4m3 in recent ggml and other types in its forks; a file doesn't say which)");
    let mut by_type = std::collections::BTreeMap::<_, Vec<_>>::new();
    for tensor in tensors {
        by_type.entry(tensor.type_name()).or_default().push(tensor.name());
    }
    let groups = by_type.iter().take(SHOWN).map(|(dtype, names)| {
        let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
        let more = names.len() - shown.len();
        let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
        let remark = if *dtype == AMBIGUOUS.0 { AMBIGUOUS.1 } else { "" };
        format!("unsupported type {dtype}{remark} in {}{rest}", shown.join(", "))
    });
    let supported: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
    Error::Unsupported(format!(
        "{}: {}; the supported types are {}",
        path.display(),
        groups.collect::<Vec<_>>().join("; "),
        supported.join(", ")
    ))
}

/// The product of the sizes. They must have one that fits even if a zero among them is left out, so
/// that no stride overflows.
pub(super) fn element_count(shape: &[usize]) -> Option<usize> {
    let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size.max(1)))?;
    isize::try_from(count).ok().map(|_| if shape.contains(&0) { 0 } else { count })
}

/// The bytes in a contiguous tensor, or `None` if the type can't have this shape.
pub(super) fn byte_len(dtype: DType, shape: &[usize]) -> Option<usize> {
    element_count(shape)?;
    let (&row_len, outer) = shape.split_first().unwrap_or((&1, &[]));
    dtype.row_bytes(row_len)?.checked_mul(element_count(outer)?)
}

/// A tensor as a header describes it. `offset` counts from the start of the data.
pub(super) struct Entry<'a> {
    pub name: Cow<'a, str>,
    pub stored: StoredType,
    pub shape: Vec<usize>,
    pub offset: usize,
    pub len: usize,
}

/// The header of one file, with tensors that are known to be distinct and to lie within it.
pub(super) struct Header<'a> {
    pub metadata: Metadata,
    pub entries: Vec<Entry<'a>>,
    pub data_start: usize,
    pub data_end: usize,
}

impl<'a> Header<'a> {
    /// `file_len` is `None` if the data is allowed to be absent.
    pub fn new(
        path: &Path,
        entries: Vec<Entry<'a>>,
        data_start: usize,
        file_len: Option<usize>,
    ) -> Parsed<Self> {
        let mut names = HashSet::new();
        if let Some(entry) = entries.iter().find(|entry| !names.insert(&entry.name)) {
            return malformed(format!("two tensors are named {:?}", entry.name));
        }
        // Overlaps would let a small file ask for any amount of memory.
        let mut in_order: Vec<_> = entries.iter().filter(|entry| entry.len > 0).collect();
        in_order.sort_by_key(|entry| entry.offset);
        let mut data_end = data_start;
        for entry in &in_order {
            let start = data_start.saturating_add(entry.offset);
            if start < data_end {
                return malformed(format!("tensor {:?} overlaps the one before it", entry.name));
            }
            let too_large = || Fault::Malformed(format!("tensor {:?} is impossibly large", entry.name));
            data_end = start.checked_add(entry.len).ok_or_else(too_large)?;
        }
        match file_len {
            Some(len) if len < data_end && !in_order.is_empty() => {
                malformed(format!("the file has {len} bytes, but its tensors need {data_end}; {INTERRUPTED}"))
            }
            _ => Ok(Self { metadata: Metadata::for_file(path), entries, data_start, data_end }),
        }
    }

    /// The tensors, each with the `source` of its offset in the file and its length.
    pub fn into_parts(
        self,
        path: &Path,
        source: impl Fn(usize, usize) -> Result<Source>,
    ) -> Result<(Metadata, Vec<FileTensor>)> {
        let path = Arc::<Path>::from(path);
        let tensors = self.entries.into_iter().map(|Entry { name, stored, shape, offset, len }| {
            let source = source(if len == 0 { 0 } else { self.data_start + offset }, len)?;
            Ok(FileTensor { path: Arc::clone(&path), name: name.into_owned(), stored, shape, len, source })
        });
        Ok((self.metadata, tensors.collect::<Result<_>>()?))
    }
}
