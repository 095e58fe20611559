//! llama.cpp's importance files ("imatrix"): how strongly each column of each weight is driven.
//!
//! The GGUF form holds `NAME.in_sum2`, the sums of squared inputs, and `NAME.counts`, how many inputs
//! were summed. The older `.dat` form is a list of names, call counts and sums.
//!
//! What each weight costs in each type is piebald's own addition. It is metadata, which llama.cpp passes over.

use std::{collections::BTreeMap, path::Path};

use super::{
    FileTensor, GgufWriter, Metadata, TensorFile, TensorHeader,
    cursor::{Cursor, Fault, Parsed, at_most, malformed},
    gguf, limits, sniff,
};
use crate::{DType, Error, MappedBytes, Result};

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";
/// Before a weight's name, these are the keys of the names of some types, and of its cost in each.
const COST_TYPES: &str = "piebald.cost_types.";
const COSTS: &str = "piebald.costs.";

/// The mean squared input of each column, for weights named as in GGUF.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Importance {
    /// The names of the calibration texts.
    pub datasets: Vec<String>,
    /// How many chunks of text were run.
    pub chunk_count: u32,
    /// The tokens in a chunk, or 0 if the file doesn't say.
    pub chunk_size: u32,
    weights: BTreeMap<String, Columns>,
}

#[derive(Clone, Debug, PartialEq)]
struct Columns {
    means: Vec<f32>,
    /// The inputs seen by each matrix. A mixture of experts has several under one name.
    counts: Vec<f32>,
    costs: Vec<(DType, f32)>,
}

impl Columns {
    fn from_sums(mut sums: Vec<f32>, counts: Vec<f32>) -> Result<Self, String> {
        if sums.is_empty() || counts.is_empty() || !sums.len().is_multiple_of(counts.len()) {
            return Err(format!("{} sums don't go with {} counts", sums.len(), counts.len()));
        }
        if let Some(bad) = sums.iter().chain(&counts).find(|value| !value.is_finite() || **value < 0.0) {
            return Err(format!("it holds {bad}, but sums and counts must be finite and not negative"));
        }
        let columns = sums.len() / counts.len();
        for (sums, &count) in sums.chunks_mut(columns).zip(&counts) {
            // An expert that was never chosen has no favourite columns.
            sums.iter_mut().for_each(|sum| *sum = if count >= 1.0 { *sum / count } else { 1.0 });
        }
        Ok(Self { means: sums, counts, costs: Vec::new() })
    }
}

impl Importance {
    /// No weights.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads either of llama.cpp's forms.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = MappedBytes::open(path)?;
        if bytes.starts_with(gguf::MAGIC) {
            return Self::from_gguf(&TensorFile::from_bytes(path, &bytes, true)?);
        }
        Self::from_legacy(&bytes).map_err(|fault| {
            let reason = match (sniff::placeholder(&bytes), fault) {
                (Some(reason), _) => return Error::format(path, reason),
                (None, Fault::Truncated) => "it ends too soon".into(),
                (None, Fault::Malformed(reason)) => reason,
            };
            Error::format(
                path,
                format!("not a whole importance file, in GGUF or the older .dat form: {reason}"),
            )
        })
    }

    /// The mean squared input of each column of a weight, such as `blk.0.ffn_down.weight`. Experts have theirs one
    /// after another, and all ones for an expert that no token chose.
    pub fn get(&self, name: &str) -> Option<&[f32]> {
        self.weights.get(name).map(|columns| columns.means.as_slice())
    }

    /// As [`get`](Self::get), but an error if the entry is not for `row_len` columns, which
    /// means that it was measured on another model. The columns of all a weight's experts count.
    pub fn for_weight(&self, name: &str, row_len: usize) -> Result<Option<&[f32]>> {
        match self.get(name) {
            Some(means) if means.len() != row_len => Err(Error::Invalid(format!(
                "the importance file has {} columns for {name:?}, which has {row_len}; it is for another model",
                means.len()
            ))),
            means => Ok(means),
        }
    }

    /// How many inputs a weight saw: one count, or one for each expert.
    pub fn counts(&self, name: &str) -> &[f32] {
        self.weights.get(name).map_or(&[], |columns| &columns.counts)
    }

    /// The KL divergence that converting this weight alone adds, in each type. It is empty unless that was measured.
    pub fn costs(&self, name: &str) -> &[(DType, f32)] {
        self.weights.get(name).map_or(&[], |columns| &columns.costs)
    }

    /// Sets the [`costs`](Self::costs) of a weight that has an entry.
    pub fn set_costs(&mut self, name: &str, costs: Vec<(DType, f32)>) -> Result<()> {
        let invalid = |reason: String| Error::Invalid(format!("the costs of {name:?}: {reason}"));
        if let Some((dtype, bad)) = costs.iter().find(|(_, cost)| !cost.is_finite() || *cost < 0.0) {
            return Err(invalid(format!("{dtype} has {bad}, but a cost must be finite and not negative")));
        }
        self.weights.get_mut(name).ok_or_else(|| invalid("it has no importance".into()))?.costs = costs;
        Ok(())
    }

    /// Every weight's name and means, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &[f32])> {
        self.weights.iter().map(|(name, columns)| (name.as_str(), columns.means.as_slice()))
    }

    /// Sets a weight's entry from the sum of each column's squared input over `count` inputs.
    pub fn insert(&mut self, name: impl Into<String>, sums: Vec<f32>, count: u64) -> Result<()> {
        self.insert_experts(name, sums, &[count])
    }

    /// As [`insert`](Self::insert), with one expert's sums after another's, and a count for each.
    pub fn insert_experts(&mut self, name: impl Into<String>, sums: Vec<f32>, counts: &[u64]) -> Result<()> {
        let name = name.into();
        let columns = Columns::from_sums(sums, counts.iter().map(|&count| count as f32).collect())
            .map_err(|reason| Error::Invalid(format!("importance of {name:?}: {reason}")))?;
        self.weights.insert(name, columns);
        Ok(())
    }

    /// Writes the GGUF form, atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut metadata = Metadata::new();
        metadata.set("general.type", "imatrix");
        // llama.cpp crashes on an empty list.
        let datasets = if self.datasets.is_empty() { vec!["unnamed".into()] } else { self.datasets.clone() };
        metadata.set("imatrix.datasets", datasets);
        metadata.set("imatrix.chunk_count", self.chunk_count);
        metadata.set("imatrix.chunk_size", self.chunk_size);
        let mut headers = Vec::new();
        for (name, Columns { means, counts, costs }) in &self.weights {
            if !costs.is_empty() {
                let (types, costs): (Vec<_>, Vec<_>) =
                    costs.iter().map(|&(dtype, cost)| (dtype.name(), cost)).unzip();
                metadata.set(format!("{COST_TYPES}{name}"), types);
                metadata.set(format!("{COSTS}{name}"), costs);
            }
            let shape = [means.len() / counts.len(), counts.len()];
            headers.push(TensorHeader::new(format!("{name}{SUMS}"), DType::F32, &shape));
            headers.push(TensorHeader::new(format!("{name}{COUNTS}"), DType::F32, &[1, counts.len()]));
        }
        let mut writer = GgufWriter::create(path, &metadata, &headers)?;
        for Columns { means, counts, .. } in self.weights.values() {
            for (means, count) in means.chunks(means.len() / counts.len()).zip(counts) {
                let sums: Vec<f32> = means.iter().map(|mean| mean * count).collect();
                writer.write(bytemuck::cast_slice(&sums))?;
            }
            writer.write(bytemuck::cast_slice(counts))?;
        }
        writer.finish()
    }

    fn from_gguf(file: &TensorFile) -> Result<Self> {
        let mut weights = BTreeMap::new();
        for sums in file.tensors() {
            let Some(name) = sums.name().strip_suffix(SUMS) else { continue };
            let counts = file.tensor(&format!("{name}{COUNTS}"))?;
            let columns = Columns::from_sums(read_floats(sums)?, read_floats(counts)?);
            weights.insert(name.to_owned(), columns.map_err(|reason| sums.error(reason))?);
        }
        if weights.is_empty() {
            let reason = format!("not an importance file: no tensor's name ends in {SUMS}");
            return Err(Error::format(file.path(), reason));
        }
        let metadata = file.metadata();
        let mut importance = Self {
            datasets: metadata.optional("imatrix.datasets")?.unwrap_or_default(),
            chunk_count: metadata.optional("imatrix.chunk_count")?.unwrap_or(0),
            chunk_size: metadata.optional("imatrix.chunk_size")?.unwrap_or(0),
            weights,
        };
        for name in metadata.iter().filter_map(|(key, _)| key.strip_prefix(COSTS)) {
            let types: Vec<&str> = metadata.required(&format!("{COST_TYPES}{name}"))?;
            let costs: Vec<f32> = metadata.required(&format!("{COSTS}{name}"))?;
            if types.len() != costs.len() {
                let reason = format!("{name:?} has {} costs for {} types", costs.len(), types.len());
                return Err(Error::format(file.path(), reason));
            }
            // A later release may know more types.
            let known =
                types.into_iter().zip(costs).filter_map(|(dtype, cost)| Some((dtype.parse().ok()?, cost)));
            importance
                .set_costs(name, known.collect())
                .map_err(|error| Error::format(file.path(), error.to_string()))?;
        }
        Ok(importance)
    }

    fn from_legacy(bytes: &[u8]) -> Parsed<Self> {
        let mut cursor = Cursor::new(bytes);
        let mut importance = Self::new();
        let count = at_most(cursor.u32()?.into(), limits::TENSORS, "weights")?;
        if count == 0 {
            return malformed("it lists no weights");
        }
        for _ in 0..count {
            let name_len = cursor.u32()?;
            let name = cursor.name(name_len.into())?;
            // With no calls recorded, the values are means already.
            let calls = cursor.u32()?.max(1);
            let len = at_most(cursor.u32()?.into(), limits::ARRAY_LEN * 4, "columns")?;
            let sums = floats(cursor.take(4 * len as u64)?);
            let columns = Columns::from_sums(sums, vec![calls as f32])
                .or_else(|reason| malformed(format!("weight {name:?}: {reason}")))?;
            if importance.weights.insert(name.to_owned(), columns).is_some() {
                return malformed(format!("the weight {name:?} appears twice"));
            }
        }
        // The oldest files end here.
        if !cursor.is_at_end() {
            importance.chunk_count = cursor.u32()?;
            let len = cursor.u32()?;
            if len > 0 {
                importance.datasets.push(String::from_utf8_lossy(cursor.take(len.into())?).into_owned());
            }
        }
        Ok(importance)
    }
}

fn read_floats(tensor: &FileTensor) -> Result<Vec<f32>> {
    match tensor.dtype() {
        Ok(DType::F32) => Ok(floats(&tensor.window()?)),
        _ => Err(tensor.error(format!("it should be f32, not {}", tensor.type_name()))),
    }
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&four| f32::from_le_bytes(four)).collect()
}
