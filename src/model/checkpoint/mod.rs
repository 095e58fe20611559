//! A model's files, seen as GGUF settings and GGUF-named weights whichever format they are in.

mod config_json;
mod foreign_keys;
mod huggingface;
mod merged;
mod naming;
mod regroup;
mod weight;

use std::{collections::HashMap, path::Path};

pub(super) use config_json::ConfigJson;
pub(super) use huggingface::{ModelType, Translation};
pub(super) use merged::JoinedQkv;
pub(super) use naming::Naming;
pub(super) use regroup::Regroup;
pub use weight::Weight;

use crate::{
    Error, Result,
    io::{Access, Format, Metadata, TensorFile, Value},
};

/// The most that any count in a model's settings may be. It keeps products of a few counts within `usize`.
pub(super) const MAX_COUNT: usize = 1 << 24;

pub(super) struct Checkpoint {
    pub file: TensorFile,
    huggingface: Option<huggingface::Folder>,
    /// The value of `general.architecture`, which starts the keys of the model's settings.
    pub architecture: String,
    pub weights: Vec<Weight>,
    by_name: HashMap<String, usize>,
}

impl Checkpoint {
    pub fn open(path: &Path, access: Access) -> Result<Self> {
        let mut file = TensorFile::open(path, access)?;
        let (huggingface, weights) = if file.format() == Format::Gguf {
            file.join_nvfp4_scales()?;
            (None, file.tensors().iter().map(|tensor| Weight::stored(tensor.name(), tensor)).collect())
        } else {
            let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
            let (folder, weights) = huggingface::translate(folder, &mut file)?;
            (Some(folder), weights)
        };
        let mut checkpoint = Self {
            file,
            huggingface,
            architecture: String::new(),
            weights: Vec::new(),
            by_name: HashMap::new(),
        };
        checkpoint.set_weights(weights)?;
        checkpoint.architecture = checkpoint.metadata().required("general.architecture")?;
        Ok(checkpoint)
    }

    fn set_weights(&mut self, weights: Vec<Weight>) -> Result<()> {
        self.by_name.clear();
        for (index, weight) in weights.iter().enumerate() {
            if let Some(other) = self.by_name.insert(weight.name().to_owned(), index) {
                let [first, second] = [&weights[other], weight].map(Weight::name_in_file);
                let name = weight.name();
                return Err(self.fault(format!("the tensors {first:?} and {second:?} are both {name:?}")));
            }
        }
        self.weights = weights;
        Ok(())
    }

    /// Fails if a download has left part of the files unwritten.
    pub fn check_complete(&self) -> Result<()> {
        // A folder may store how far a gain is from 1, and then zeros are as good as any values.
        let is_zero = |weight: &Weight| weight.data().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0));
        self.file.check_complete(|name| {
            let mut weights = self.weights.iter().filter(|weight| weight.name_in_file() == name);
            weights.any(|weight| weight.name().ends_with("norm.weight") && is_zero(weight))
        })
    }

    /// The folder, if this is a Hugging Face checkpoint.
    pub fn folder(&self) -> Option<&Path> {
        self.huggingface.as_ref().map(|folder| folder.path.as_path())
    }

    pub fn metadata(&self) -> &Metadata {
        self.huggingface.as_ref().map_or(self.file.metadata(), |folder| &folder.metadata)
    }

    /// The whole key of one of the architecture's settings.
    pub fn key(&self, setting: &str) -> String {
        format!("{}.{setting}", self.architecture)
    }

    /// A setting that must be there, and be a count from 1 to [`MAX_COUNT`].
    pub fn count(&self, setting: &str) -> Result<usize> {
        self.optional_count(setting)?
            .ok_or_else(|| self.fault(format!("{} is missing or 0", self.key(setting))))
    }

    /// A count up to [`MAX_COUNT`]. Converters write 0 for a feature that is off, which is the same as none.
    pub fn optional_count(&self, setting: &str) -> Result<Option<usize>> {
        let key = self.key(setting);
        match self.metadata().optional::<usize>(&key)? {
            Some(count) if count > MAX_COUNT => {
                Err(self.fault(format!("{key} is {count}; the limit is {MAX_COUNT}")))
            }
            count => Ok(count.filter(|&count| count > 0)),
        }
    }

    /// The list under `key`, if it has an entry for each layer.
    pub fn one_a_layer<T>(&self, key: &str, list: Vec<T>, layers: usize) -> Result<Vec<T>> {
        if list.len() == layers {
            return Ok(list);
        }
        Err(self.fault(format!("{key} has {} entries for {layers} layers", list.len())))
    }

    /// A setting's count for each layer, if the file has a list of them.
    pub fn layer_counts(&self, setting: &str) -> Result<Option<Vec<usize>>> {
        let key = self.key(setting);
        let Some(counts) = self.metadata().get(&key).and_then(Value::to) else { return Ok(None) };
        let counts: Vec<usize> = self.one_a_layer(&key, counts, self.count("block_count")?)?;
        match counts.iter().find(|count| !(1..=MAX_COUNT).contains(*count)) {
            Some(count) => Err(self.fault(format!("{key} has {count}; a count is from 1 to {MAX_COUNT}"))),
            None => Ok(Some(counts)),
        }
    }

    /// A setting that must be there, and be a finite number above zero.
    pub fn number(&self, setting: &str) -> Result<f32> {
        self.optional_number(setting)?
            .ok_or_else(|| self.fault(format!("{} is missing or 0", self.key(setting))))
    }

    /// A finite number above zero. As with counts, 0 is the same as none.
    pub fn optional_number(&self, setting: &str) -> Result<Option<f32>> {
        let key = self.key(setting);
        match self.metadata().optional::<f32>(&key)? {
            Some(number) if !(number.is_finite() && number >= 0.0) => {
                Err(self.fault(format!("{key} is {number}; it must be a positive number")))
            }
            number => Ok(number.filter(|&number| number > 0.0)),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Weight> {
        self.by_name.get(name).map(|&index| &self.weights[index])
    }

    pub fn weight(&self, name: &str) -> Result<&Weight> {
        self.get(name).ok_or_else(|| {
            let in_file = self.huggingface.as_ref().and_then(|folder| folder.names.in_file(name));
            self.fault(format!("the tensor {} is missing", in_file.as_deref().unwrap_or(name)))
        })
    }

    /// An error about the model's contents.
    pub fn fault(&self, reason: impl Into<String>) -> Error {
        Error::format(self.folder().unwrap_or(self.file.path()), reason)
    }
}
