//! A run of ggml's addresses that one of piebald's tensors holds: plain bytes, or a matrix in a layout of its own.

use std::ops::Range;
use std::sync::Arc;

use piebald::io::SliceCache;
use piebald::{DType, Error, Result, Role, Tensor, WriteOptions};
use xxhash_rust::xxh3::xxh3_128;

pub struct Region {
    pub len: usize,
    pub tensor: Tensor,
    matrix: Option<Matrix>,
}

/// What a tensor in piebald's own layout needs to take and give ggml's bytes.
struct Matrix {
    /// The type that ggml believes it has.
    dtype: DType,
    /// The cache of slices, if there is one and the tensor is stored in other types.
    cache: Option<Arc<SliceCache>>,
    is_written: bool,
    /// Its contents while they arrive in pieces, and how many bytes have come.
    assembly: Option<(Vec<u8>, usize)>,
}

impl Region {
    /// `dtype` is the type that ggml believes it has. `cache` is used if the tensor is stored in others.
    pub fn new(len: usize, tensor: Tensor, dtype: Option<DType>, cache: Option<&Arc<SliceCache>>) -> Self {
        let matrix = dtype.filter(|_| tensor.spec().role != Role::State).map(|dtype| {
            let is_converted = tensor.parts().iter().any(|part| part.dtype != dtype);
            Matrix {
                dtype,
                cache: cache.filter(|_| is_converted).cloned(),
                is_written: false,
                assembly: None,
            }
        });
        Self { len, tensor, matrix }
    }

    pub fn is_matrix(&self) -> bool {
        self.matrix.is_some()
    }

    pub fn write(&mut self, range: Range<usize>, bytes: &[u8]) -> Result<()> {
        match &mut self.matrix {
            None => self.tensor.write_bytes(range.start, bytes),
            Some(matrix) if bytes.len() == self.len => matrix.store(&self.tensor, bytes),
            Some(_) => self.edit(range, |place| place.copy_from_slice(bytes)),
        }
    }

    pub fn read(&self, range: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        match &self.matrix {
            None => return self.tensor.read_bytes(range.start, bytes),
            Some(Matrix { assembly: Some((contents, _)), .. }) => bytes.copy_from_slice(&contents[range]),
            Some(matrix) => bytes.copy_from_slice(&matrix.stored(&self.tensor, self.len)?[range]),
        }
        Ok(())
    }

    pub fn fill(&mut self, range: Range<usize>, value: u8) -> Result<()> {
        match self.matrix {
            None => self.tensor.fill_bytes(range, value),
            Some(_) => self.edit(range, |place| place.fill(value)),
        }
    }

    /// Changes part of a matrix. A matrix that is being loaded is converted once, when all of it has come.
    fn edit(&mut self, range: Range<usize>, change: impl FnOnce(&mut [u8])) -> Result<()> {
        let Some(matrix) = &mut self.matrix else { return Ok(()) };
        let (mut contents, arrived) = match matrix.assembly.take() {
            Some(assembly) => assembly,
            None => (matrix.stored(&self.tensor, self.len)?, 0),
        };
        let arrived = arrived + range.len();
        change(&mut contents[range]);
        matrix.assembly = Some((contents, arrived));
        // A compiled graph may read one that has been written, and would not come here first.
        if arrived >= self.len || matrix.is_written { self.upload_assembly() } else { Ok(()) }
    }

    pub fn upload_assembly(&mut self) -> Result<()> {
        if let Some(matrix) = &mut self.matrix
            && let Some((contents, _)) = matrix.assembly.take()
        {
            matrix.store(&self.tensor, &contents)?;
        }
        Ok(())
    }
}

impl Matrix {
    /// Replaces all that its tensor holds with ggml's bytes.
    fn store(&mut self, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
        self.assembly = None;
        // ggml doesn't say which file the bytes are from, so they are known by their hash. Later writes are
        // edits, which no other start would find again.
        match self.cache.as_ref().filter(|_| !self.is_written) {
            Some(cache) => {
                cache.write(tensor, xxh3_128(bytes), self.dtype, || Ok(bytes), WriteOptions::default())
            }
            None => tensor.write(self.dtype, bytes),
        }?;
        self.is_written = true;
        Ok(())
    }

    /// What its tensor holds, as ggml's `len` bytes.
    fn stored(&self, tensor: &Tensor, len: usize) -> Result<Vec<u8>> {
        if self.is_written { tensor.read(self.dtype) } else { zeroed(len) }
    }
}

pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let full = |_| Error::Invalid(format!("out of main memory: can't allocate {len} bytes"));
    bytes.try_reserve_exact(len).map_err(full)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
