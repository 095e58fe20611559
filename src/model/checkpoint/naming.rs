//! From the names of a Hugging Face checkpoint's tensors to GGUF's, and back.

use std::collections::HashSet;

use super::{ConfigJson, Weight};
use crate::{
    Result,
    io::{FileTensor, TensorFile},
};

/// Starts the names of the multi-token-prediction block, whose layers GGUF numbers on from the model's own.
const PREDICTOR: &str = "mtp.";

/// The file's name and GGUF's: of a module, without `.weight` or `.bias`, or of one tensor.
type Pairs = &'static [(&'static str, &'static str)];

/// How a family of checkpoints names its tensors.
pub(in crate::model) struct Naming {
    /// The modules around the model's body. Depending on what saved it, each may be absent or repeated.
    pub wrappers: &'static [&'static str],
    pub outer: Pairs,
    /// Comes before a layer's number.
    pub layers: &'static str,
    /// What a layer has, in lists that families may share.
    pub inner: &'static [Pairs],
    /// What a layer has if it is a mixture of experts. `*` stands for one expert's number.
    pub experts: Pairs,
    /// What a prediction block has beside its layers. It is empty if the family has no such block.
    pub predictor: Pairs,
    /// The starts of the names of parts that text doesn't pass through, such as a vision encoder.
    pub ignored: &'static [&'static str],
    /// The ends of the names of buffers, which are stored beside the weights and computed anew here.
    pub buffers: &'static [&'static str],
    /// Whether the embeddings serve as the output head if `tie_word_embeddings` is absent.
    pub tied_by_default: bool,
    /// Gives a tensor, whose name in GGUF comes with it, the layout that the architecture reads.
    pub arrange: fn(&ConfigJson, String, &FileTensor) -> Result<Weight>,
}

impl Naming {
    fn unwrapped<'a>(&self, mut name: &'a str) -> &'a str {
        while let Some(rest) = self.wrappers.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
            name = rest;
        }
        name
    }

    fn in_predictor<'a>(&self, name: &'a str) -> Option<&'a str> {
        self.unwrapped(name).strip_prefix(PREDICTOR).filter(|_| !self.predictor.is_empty())
    }
}

/// A family's naming, as one checkpoint uses it.
pub(super) struct Names {
    naming: &'static Naming,
    /// The wrappers that start the names of its body.
    body: String,
    /// The layers of the model itself.
    layers: u32,
}

impl Names {
    pub fn new(naming: &'static Naming, file: &TensorFile, layers: u32) -> Self {
        let body = file.tensors().iter().find_map(|tensor| {
            let rest = naming.unwrapped(tensor.name());
            tensor.name().strip_suffix(rest).filter(|_| rest.starts_with(naming.layers))
        });
        Self { naming, body: body.map_or_else(|| naming.wrappers.concat(), str::to_owned), layers }
    }

    /// The layers of the prediction block. Only the tensors can tell: `transformers` saves a model without
    /// the block, and with the setting that counts its layers.
    pub fn predictors(&self, file: &TensorFile) -> u32 {
        let names = file.tensors().iter().filter_map(|tensor| self.naming.in_predictor(tensor.name()));
        let layers: HashSet<_> =
            names.filter_map(|name| Some(in_layer(self.naming.layers, name)?.0)).collect();
        layers.len() as u32
    }

    pub fn is_ignored(&self, name: &str) -> bool {
        let Naming { ignored, buffers, .. } = self.naming;
        let name = self.naming.unwrapped(name);
        ignored.iter().any(|start| name.starts_with(start)) || buffers.iter().any(|end| name.ends_with(end))
    }

    /// GGUF's name for a tensor, with the number of the expert if it has only one's part of that weight.
    pub fn in_gguf(&self, name: &str) -> Option<(String, Option<u32>)> {
        let numbered = name.split_once(".experts.").and_then(|(start, rest)| {
            let (expert, end) = in_layer("", rest)?;
            Some((self.translate(&format!("{start}.experts.*.{end}"))?, Some(expert)))
        });
        numbered.or_else(|| Some((self.translate(name)?, None)))
    }

    fn translate(&self, name: &str) -> Option<String> {
        let Naming { outer, layers, inner, experts, predictor, .. } = *self.naming;
        let find = |pairs: Pairs, name| replace(pairs.iter().copied(), name);
        let in_predictor = self.naming.in_predictor(name);
        let name = in_predictor.unwrap_or(self.naming.unwrapped(name));
        let first = in_predictor.map_or(0, |_| self.layers);
        match in_layer(layers, name) {
            Some((layer, name)) => {
                let name = inner.iter().chain([&experts]).find_map(|pairs| find(pairs, name))?;
                Some(format!("blk.{}.{name}", first.checked_add(layer)?))
            }
            None if in_predictor.is_some() => Some(format!("blk.{first}.{}", find(predictor, name)?)),
            None => find(outer, name),
        }
    }

    /// What the file calls the weight that GGUF calls `name`.
    pub fn in_file(&self, name: &str) -> Option<String> {
        let Naming { outer, layers, inner, experts, predictor, .. } = *self.naming;
        let find = |pairs: Pairs, name| replace(pairs.iter().map(|&(file, gguf)| (gguf, file)), name);
        let Some((layer, name)) = in_layer("blk.", name) else {
            return Some(format!("{}{}", self.body, find(outer, name)?));
        };
        let own = || inner.iter().chain([&experts]).find_map(|pairs| find(pairs, name));
        Some(match (layer.checked_sub(self.layers), find(predictor, name)) {
            (None, _) => format!("{}{layers}{layer}.{}", self.body, own()?),
            (Some(layer), None) => format!("{PREDICTOR}{layers}{layer}.{}", own()?),
            (Some(_), Some(name)) => format!("{PREDICTOR}{name}"),
        })
    }
}

/// The number after `prefix`, and the rest of the name.
fn in_layer<'a>(prefix: &str, name: &'a str) -> Option<(u32, &'a str)> {
    let (layer, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// Replaces the whole of `name`, or its module, by the second of a pair.
fn replace(mut pairs: impl Iterator<Item = (&'static str, &'static str)>, name: &str) -> Option<String> {
    let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
    let (from, to) = pairs.find(|&(from, _)| from == name || from == module)?;
    Some(format!("{to}{}", &name[from.len()..]))
}
