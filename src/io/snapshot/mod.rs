//! Snapshots: named tensors saved without loss in a safetensors file. `docs/snapshots.md` has the format.
//!
//! This file holds what the writer and the reader must agree on.

mod narrow;
mod read;
mod write;

pub use read::Snapshot;
use serde::{Deserialize, Serialize};
pub use write::SnapshotWriter;

use crate::{BufferType, DType, SplitAxis, Tensor};

const FORMAT: &str = "piebald-snapshot";
const PLAIN_VERSION: u32 = 1;
/// Declared only by a file with a narrowed field, so that others stay readable by the first release.
const NARROWED_VERSION: u32 = 2;
/// The last tensor: the XXH3-128 of the header, then of each other tensor in the order of the file.
const CHECKSUMS: &str = "__checksums__";

/// What the header says of one saved tensor, beyond what safetensors can.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Field {
    name: String,
    #[serde(with = "by_name")]
    dtype: DType,
    /// In ggml's order.
    shape: [usize; 4],
    /// How many of the first rows were saved, if the rest were left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rows: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    split: Option<SavedSplit>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedSplit {
    by_columns: bool,
    /// Absent unless it is true.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    by_matrices: bool,
    tensor_parallel: bool,
    /// Absent if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sections: Option<usize>,
    slices: Vec<SavedSlice>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedSlice {
    device: usize,
    start: usize,
    end: usize,
    #[serde(with = "by_name")]
    dtype: DType,
}

/// One tensor of the safetensors file.
#[derive(Debug, PartialEq)]
struct Piece {
    name: String,
    dtype: DType,
    shape: [usize; 4],
}

impl Field {
    fn of(tensor: &Tensor) -> Self {
        let spec = tensor.spec();
        let split = match &spec.buffer {
            Some(BufferType::Split(split)) => Some(SavedSplit {
                by_columns: split.axis() == SplitAxis::Columns,
                by_matrices: split.axis() == SplitAxis::Matrices,
                tensor_parallel: split.is_tensor_parallel(),
                sections: Some(split.sections()).filter(|&count| count > 1),
                slices: split.slices().iter().map(SavedSlice::of).collect(),
            }),
            _ => None,
        };
        Self { name: spec.name.clone(), dtype: spec.dtype, shape: spec.shape.dims(), rows: None, split }
    }

    /// The type in which the whole logical tensor can be held with no loss, if its slices agree on one.
    fn single_type(&self) -> Option<DType> {
        let Some(split) = &self.split else { return Some(self.dtype) };
        let first = split.slices.first()?.dtype;
        // An FP8 slice of columns has tiles of its own.
        let joins = !(first.is_fp8() && split.by_columns);
        (joins && split.slices.iter().all(|slice| slice.dtype == first)).then_some(first)
    }

    /// The logical tensor if it has a single type, and otherwise each slice.
    fn pieces(&self) -> Vec<Piece> {
        let resized = |axis: usize, len: usize| {
            let mut shape = self.shape;
            shape[axis] = len;
            shape
        };
        if let Some(dtype) = self.single_type() {
            return vec![Piece {
                name: self.name.clone(),
                dtype,
                shape: resized(1, self.rows.unwrap_or(self.shape[1])),
            }];
        }
        let Some(split) = &self.split else { return Vec::new() };
        let piece = |(index, slice): (usize, &SavedSlice)| Piece {
            name: format!("{}#{index}", self.name),
            dtype: slice.dtype,
            shape: resized(split.axis().index(), (slice.end - slice.start) * split.sections()),
        };
        split.slices.iter().enumerate().map(piece).collect()
    }

    fn is_matrix(&self) -> bool {
        self.shape[2..] == [1, 1]
    }

    /// Its types, for messages.
    fn types(&self) -> String {
        match (self.single_type(), &self.split) {
            (None, Some(split)) => {
                let slices = split.slices.iter().map(|s| format!("{}..{} in {}", s.start, s.end, s.dtype));
                let axis = ["columns", "rows", "matrices"][split.axis().index()];
                let sections =
                    split.sections.map_or_else(String::new, |count| format!(" of each of {count} sections"));
                format!("{axis} {}{sections}", slices.collect::<Vec<_>>().join(" and "))
            }
            (single, _) => single.unwrap_or(self.dtype).to_string(),
        }
    }
}

impl SavedSplit {
    fn sections(&self) -> usize {
        self.sections.unwrap_or(1)
    }

    fn axis(&self) -> SplitAxis {
        match (self.by_columns, self.by_matrices) {
            (true, _) => SplitAxis::Columns,
            (false, true) => SplitAxis::Matrices,
            (false, false) => SplitAxis::Rows,
        }
    }
}

impl SavedSlice {
    fn of(slice: &crate::Slice) -> Self {
        Self { device: slice.device.0, start: slice.range.start, end: slice.range.end, dtype: slice.dtype }
    }
}

mod by_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::DType;

    pub fn serialize<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(dtype.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}
