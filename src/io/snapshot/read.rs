//! Opening a snapshot, which checks all of it, and restoring tensors from it.

use std::{collections::BTreeMap, path::Path};

use rayon::prelude::*;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;

use super::{CHECKSUMS, FORMAT, Field, NARROWED_VERSION, PLAIN_VERSION, Piece, narrow};
use crate::buffer::parts_in;
use crate::{
    BufferType, DType, DeviceId, Element, Error, MappedBytes, Result, Shape, Slice, Split, Tensor,
    TensorSpec, dtype,
    io::{
        FileTensor, Format, TensorFile, escape,
        tensor::{byte_len, element_count},
    },
};

/// A snapshot whose every byte has been checked. [`SnapshotWriter`](super::SnapshotWriter) makes them.
#[derive(Debug)]
pub struct Snapshot {
    file: TensorFile,
    properties: BTreeMap<String, String>,
    fields: BTreeMap<String, Field>,
}

/// How a saved field gets into a tensor with no loss.
enum Route {
    /// As the logical tensor, which both hold in this type.
    Whole(DType),
    /// Slice by slice, since both are cut alike.
    Slices,
    /// Decoded, since the tensor is `f32`.
    Decoded,
}

impl Snapshot {
    /// Opens a snapshot, and checks its version, its checksums, and that it was saved for `identity`.
    pub fn open(path: impl AsRef<Path>, identity: &str) -> Result<Self> {
        let path = path.as_ref();
        let bytes = MappedBytes::open(path)?;
        let file = TensorFile::from_bytes(path, &bytes, true)?;
        let version = check_version(&file)?;
        check_sums(&file, &bytes)?;

        let saved_for: &str = file.metadata().required("identity")?;
        if saved_for != identity {
            return Err(Error::format(
                path,
                format!("it was saved from another model: {saved_for:?}, not {identity:?}"),
            ));
        }
        let fields: Vec<Field> = parse_json(&file, "fields")?;
        fields.iter().try_for_each(|field| check_field(&file, field, version))?;
        let fields = fields.into_iter().map(|field| (field.name.clone(), field)).collect();
        Ok(Self { properties: parse_json(&file, "properties")?, fields, file })
    }

    /// The names of the saved tensors and lists, in alphabetical order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// A text that was saved with [`set_property`](super::SnapshotWriter::set_property).
    pub fn property(&self, key: &str) -> Result<&str> {
        self.properties
            .get(key)
            .map(String::as_str)
            .ok_or_else(|| self.error(format!("it has no property {key:?}")))
    }

    /// A field's type and shape, and its slices if it was split: what to allocate to get it back as it was.
    pub fn spec(&self, name: &str) -> Result<TensorSpec> {
        let field = self.field(name)?;
        let spec = TensorSpec::new(name, field.dtype, Shape::from_dims(&field.shape)?);
        let Some(saved) = &field.split else { return Ok(spec) };
        let slices = saved
            .slices
            .iter()
            .map(|slice| Slice::new(DeviceId(slice.device), slice.start..slice.end, slice.dtype));
        let split = Split::new(saved.axis(), slices).in_sections(saved.sections());
        Ok(spec.with_buffer(BufferType::Split(if saved.tensor_parallel {
            split.tensor_parallel()
        } else {
            split
        })))
    }

    /// The saved numbers of a field, which must be of the type `T`.
    pub fn values<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let field = self.field(name)?;
        match &field.pieces()[..] {
            [piece] if piece.dtype == T::DTYPE => Ok(bytemuck::pod_collect_to_vec(&self.bytes(piece)?)),
            _ => Err(self.error(format!("{name:?} was saved as {}, not {}", field.types(), T::DTYPE))),
        }
    }

    /// Fills each tensor from the field of its name. All are checked before any is changed.
    ///
    /// A tensor may be placed and cut in any way, but restoring never rounds: it must have the saved
    /// type. A field whose slices differed in type needs the same slices, or a tensor of `f32`.
    pub fn restore<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let checked = tensors.into_iter().map(|tensor| {
            let field = self.field(&tensor.spec().name)?;
            Ok((tensor, field, self.route(field, tensor)?))
        });
        for (tensor, field, route) in checked.collect::<Result<Vec<_>>>()? {
            let pieces = field.pieces();
            match route {
                Route::Whole(dtype) => tensor.write(dtype, &self.padded(&pieces[0], tensor.spec().shape)?)?,
                Route::Decoded => tensor.write(DType::F32, &self.decoded(field, &pieces)?)?,
                Route::Slices => {
                    let write = |(index, piece)| tensor.write_part(index, &self.bytes(piece)?);
                    pieces.iter().enumerate().try_for_each(write)?;
                }
            }
        }
        Ok(())
    }

    fn route(&self, saved: &Field, tensor: &Tensor) -> Result<Route> {
        let live = Field::of(tensor);
        let refuse = |reason: String| Err(self.error(format!("can't restore {:?}: {reason}", saved.name)));
        if tensor.spec().buffer == Some(BufferType::Mapped) {
            return refuse("the tensor is in a mapped file, which is read-only".into());
        }
        match saved.rows {
            Some(rows) if live.is_matrix() && live.shape[0] == saved.shape[0] && live.shape[1] < rows => {
                return refuse(format!("{rows} rows were saved, but the tensor has only {}", live.shape[1]));
            }
            Some(_) if live.is_matrix() && live.shape[0] == saved.shape[0] => {}
            _ if live.shape == saved.shape => {}
            _ => {
                return refuse(format!(
                    "it was saved with the shape {:?}, not {:?}",
                    saved.shape, live.shape
                ));
            }
        }
        match (saved.single_type(), live.single_type()) {
            (Some(dtype), live) if live == Some(dtype) => Ok(Route::Whole(dtype)),
            (None, None) if saved.types() == live.types() => Ok(Route::Slices),
            (None, Some(DType::F32)) => Ok(Route::Decoded),
            _ => refuse(format!("it was saved as {}, but the tensor is {}", saved.types(), live.types())),
        }
    }

    /// A piece in its own type.
    fn bytes(&self, piece: &Piece) -> Result<MappedBytes> {
        let stored = self.file.tensor(&piece.name)?;
        let Some(size) = narrowed_size(piece, stored) else { return stored.data() };
        let bytes = stored.window()?;
        MappedBytes::filled(bytes.len() / size * piece.dtype.block_bytes(), |wide| {
            narrow::widen(piece.dtype, size, &bytes, wide);
            Ok(())
        })
    }

    /// A piece, followed by as many rows of zeros as make up `shape`. Zero bytes mean zero in every type.
    fn padded(&self, piece: &Piece, shape: Shape) -> Result<MappedBytes> {
        let bytes = self.bytes(piece)?;
        match byte_len(piece.dtype, &shape.dims()) {
            Some(len) if len > bytes.len() => MappedBytes::filled(len, |padded| {
                padded[..bytes.len()].copy_from_slice(&bytes);
                Ok(())
            }),
            _ => Ok(bytes),
        }
    }

    /// The logical tensor in `f32`, from its slices.
    fn decoded(&self, field: &Field, pieces: &[Piece]) -> Result<MappedBytes> {
        let [row_len, height, ..] = field.shape;
        MappedBytes::filled(field.shape.iter().product::<usize>() * size_of::<f32>(), |whole| {
            let whole: &mut [f32] = bytemuck::cast_slice_mut(whole);
            let Some(buffer) = self.spec(&field.name)?.buffer.filter(|_| !whole.is_empty()) else {
                return Ok(());
            };
            let parts = parts_in(&buffer, field.dtype, Shape::from(field.shape), DeviceId(0));
            for (part, piece) in parts.iter().zip(pieces) {
                let mut values = vec![0.0; part.shape[0]];
                for (index, bytes) in self.bytes(piece)?.chunks(part.plain_row_bytes()).enumerate() {
                    dtype::decode(part.dtype, bytes, values.len(), &mut values)?;
                    let (matrix, row) = part.row(index);
                    let row = &mut whole[(matrix * height + row) * row_len..][..row_len];
                    values.iter().enumerate().for_each(|(column, &value)| row[part.column(column)] = value);
                }
            }
            Ok(())
        })
    }

    fn field(&self, name: &str) -> Result<&Field> {
        self.fields.get(name).ok_or_else(|| self.error(format!("it has no field {name:?}")))
    }

    fn error(&self, reason: String) -> Error {
        Error::format(self.file.path(), reason)
    }
}

/// The version comes before the checksums, because a later one may keep those differently.
fn check_version(file: &TensorFile) -> Result<u32> {
    let text = |key| file.metadata().get(key).and_then(|value| value.to::<&str>());
    if file.format() != Format::Safetensors || text("format") != Some(FORMAT) {
        return Err(Error::format(file.path(), "this is not a snapshot"));
    }
    let declared = text("version").unwrap_or_default();
    declared.parse().ok().filter(|version| (PLAIN_VERSION..=NARROWED_VERSION).contains(version)).ok_or_else(|| {
        let reason = format!(
            "the snapshot has format version {declared:?}, and this release reads versions {PLAIN_VERSION} \
             to {NARROWED_VERSION}"
        );
        Error::format(file.path(), reason)
    })
}

fn check_sums(file: &TensorFile, bytes: &[u8]) -> Result<()> {
    let damaged = |part: &str| {
        Error::format(file.path(), format!("the snapshot is damaged: {part} fails its checksum"))
    };
    let (sums, tensors) = match file.tensors().split_last() {
        Some((sums, tensors)) if sums.name() == CHECKSUMS && sums.byte_len() == 16 * (1 + tensors.len()) => {
            (bytemuck::pod_collect_to_vec::<u8, u128>(&sums.window()?), tensors)
        }
        _ => return Err(damaged("the header")),
    };
    // Counting back from the end leaves no byte outside a checksum.
    let data_len: usize = file.tensors().iter().map(FileTensor::byte_len).sum();
    if xxh3_128(&bytes[..bytes.len() - data_len]) != sums[0] {
        return Err(damaged("the header"));
    }
    tensors.par_iter().zip(&sums[1..]).try_for_each(|(tensor, &sum)| {
        if xxh3_128(&tensor.window()?) == sum {
            Ok(())
        } else {
            Err(damaged(&format!("{:?}", tensor.name())))
        }
    })
}

/// Checksums show that a file is as it was written. This shows that it was written properly.
fn check_field(file: &TensorFile, field: &Field, version: u32) -> Result<()> {
    let malformed = |what: &str| Error::format(file.path(), format!("the field {:?} has {what}", field.name));
    if element_count(&field.shape).is_none_or(|count| count > Shape::MAX_ELEMENTS) {
        return Err(malformed("an impossible shape"));
    }
    if let Some(split) = &field.split {
        let follow =
            |next, slice: &super::SavedSlice| (slice.start == next && slice.end > next).then_some(slice.end);
        if split.slices.is_empty()
            || split.sections() == 0
            || split.slices.iter().try_fold(0, follow).and_then(|len| len.checked_mul(split.sections()))
                != Some(field.shape[split.axis().index()])
        {
            return Err(malformed("slices that don't cover it exactly once"));
        }
    }
    if field
        .rows
        .is_some_and(|rows| rows > field.shape[1] || !field.is_matrix() || field.single_type().is_none())
    {
        return Err(malformed("an impossible count of rows"));
    }
    for piece in field.pieces() {
        let stored = file.tensor(&piece.name)?;
        let expected = match narrowed_size(&piece, stored) {
            Some(_) if version < NARROWED_VERSION => {
                return Err(malformed("narrowed values in a plain snapshot"));
            }
            Some(size) => element_count(&piece.shape).map(|count| count * size),
            None if piece.dtype.is_quantized() || stored.dtype().ok() == Some(piece.dtype) => {
                byte_len(piece.dtype, &piece.shape)
            }
            None => None,
        };
        if expected != Some(stored.byte_len()) {
            return Err(malformed("data of the wrong type or size"));
        }
    }
    Ok(())
}

/// The size of a stored value, if the piece was narrowed.
fn narrowed_size(piece: &Piece, stored: &FileTensor) -> Option<usize> {
    let size = ["u8", "u16"].iter().position(|&name| name == stored.type_name())? + 1;
    narrow::sizes(piece.dtype).contains(&size).then_some(size)
}

fn parse_json<T: DeserializeOwned>(file: &TensorFile, key: &str) -> Result<T> {
    serde_json::from_str(file.metadata().required(key)?).map_err(|error| {
        Error::format(file.path(), format!("its {key} are malformed: {}", escape(&error.to_string())))
    })
}
