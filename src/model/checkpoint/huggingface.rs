//! Translates a Hugging Face checkpoint into GGUF's settings and tensor names, as its [`ModelType`] directs.

use std::{
    collections::BTreeMap,
    convert::identity,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{ConfigJson, MAX_COUNT, Naming, Weight, naming::Names};
use crate::{
    Result,
    io::{Metadata, TensorFile, Value},
    model::arch,
};

const EMBEDDINGS: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// One kind of checkpoint. Each architecture declares its own.
pub(in crate::model) struct ModelType {
    /// The value of `model_type` in `config.json`.
    pub name: &'static str,
    /// The object in `config.json` that has the text model's settings, unless they are at the top.
    pub section: Option<&'static str>,
    pub naming: &'static Naming,
    /// Translates `config.json`, and refuses what the architecture would compute wrongly.
    pub settings: fn(&mut Translation) -> Result<()>,
}

/// A checkpoint, apart from its weights.
pub(super) struct Folder {
    pub path: PathBuf,
    /// Its `config.json`, under GGUF's keys.
    pub metadata: Metadata,
    pub names: Names,
}

/// The checkpoint in `folder`, whose tensors are in `file`.
pub(super) fn translate(folder: &Path, file: &mut TensorFile) -> Result<(Folder, Vec<Weight>)> {
    let config = ConfigJson::read(folder)?;
    let wanted = config.required("model_type", ConfigJson::text)?;
    let Some((architecture, model_type)) = arch::model_types().find(|(_, known)| known.name == wanted) else {
        let names: Vec<_> = arch::model_types().map(|(_, known)| known.name).collect();
        return Err(
            config.fault(format!("unknown architecture {wanted:?}; model_type may be {}", names.join(", ")))
        );
    };
    let section = model_type.section.map(|key| config.section(key)).transpose()?.flatten();
    let text = section.as_ref().unwrap_or(&config);
    if let Some(quantization) =
        config.section("quantization_config")?.or(text.section("quantization_config")?)
    {
        join_scales(&quantization, file)?;
    }

    for place in [&config, text] {
        place.allow_only("is_causal", &[json!(true)])?;
    }
    if folder.join("adapter_config.json").exists() {
        tracing::warn!("the adapter in {} is not applied; merge it into the weights first", folder.display());
    }

    let mut translation = Translation {
        config: text,
        architecture,
        model_type,
        metadata: Metadata::for_file(folder.join("config.json")),
        weights: Vec::new(),
    };
    translation.metadata.set("general.architecture", architecture);
    (model_type.settings)(&mut translation)?;
    let names = translation.names(file)?;
    translation.rename(&config, &names, file)?;
    let Translation { metadata, weights, .. } = translation;
    Ok((Folder { path: folder.to_owned(), metadata, names }, weights))
}

fn join_scales(quantization: &ConfigJson, file: &mut TensorFile) -> Result<()> {
    quantization.allow_only("quant_method", &[json!("fp8"), json!("mxfp4")])?;
    if quantization.required("quant_method", ConfigJson::text)? == "mxfp4" {
        return file.join_mxfp4_scales();
    }
    quantization.allow_only("fmt", &[json!("e4m3")])?;
    // Without blocks, a whole matrix has one scale.
    file.join_fp8_scales(quantization.pair("weight_block_size")?.unwrap_or([MAX_COUNT; 2]))
}

/// A checkpoint on its way to GGUF's terms.
pub(in crate::model) struct Translation<'a> {
    config: &'a ConfigJson,
    architecture: &'static str,
    model_type: &'static ModelType,
    metadata: Metadata,
    weights: Vec<Weight>,
}

impl<'a> Translation<'a> {
    /// The text model's settings.
    pub fn config(&self) -> &'a ConfigJson {
        self.config
    }

    pub fn model_type(&self) -> &'static str {
        self.model_type.name
    }

    /// Adds a weight that GGUF files hold and checkpoints don't.
    pub fn add(&mut self, weight: Weight) {
        self.weights.push(weight);
    }

    /// Sets one of the architecture's keys, such as `block_count` for `llama.block_count`.
    pub fn set(&mut self, setting: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{setting}", self.architecture), value);
    }

    /// Copies a count that must be there, and returns it.
    pub fn copy_count(&mut self, key: &str, setting: &str) -> Result<u32> {
        let count = self.config.required(key, ConfigJson::count)?;
        self.set(setting, count);
        Ok(count)
    }

    /// Copies a count, or sets `default` if it is absent, and returns it.
    pub fn copy_count_or(&mut self, key: &str, setting: &str, default: u32) -> Result<u32> {
        let count = self.config.count(key)?.unwrap_or(default);
        self.set(setting, count);
        Ok(count)
    }

    /// The names in `file`. As in GGUF, the layers of a prediction block count among the model's.
    fn names(&mut self, file: &TensorFile) -> Result<Names> {
        let layers = self.metadata.required(&format!("{}.block_count", self.architecture))?;
        let names = Names::new(self.model_type.naming, file, layers);
        if let predictors @ 1.. = names.predictors(file) {
            self.set("block_count", layers + predictors);
            self.set("nextn_predict_layers", predictors);
        }
        Ok(names)
    }

    /// A tensor that has no name in GGUF keeps its own, and is reported as unused later. `top` is the whole of
    /// `config.json`.
    fn rename(&mut self, top: &ConfigJson, names: &Names, file: &TensorFile) -> Result<()> {
        let naming = self.model_type.naming;
        let tied = top.flag("tie_word_embeddings")?.unwrap_or(naming.tied_by_default)
            || self.config.flag("tie_word_embeddings")? == Some(true);
        let tensors = || file.tensors().iter().filter(|tensor| !names.is_ignored(tensor.name()));
        let find = |wanted| {
            tensors().find(|tensor| names.in_gguf(tensor.name()).is_some_and(|(name, _)| name == wanted))
        };
        let (embeddings, head) = (find(EMBEDDINGS), find(HEAD));
        // As in `transformers`, the tensors count for more than the flag: either of a tied pair stands for both, and
        // two that differ stay apart.
        let head_name = match (embeddings, head) {
            (_, None) if !tied => {
                return Err(
                    top.fault("tie_word_embeddings is not true, but the tensor lm_head.weight is missing")
                );
            }
            (None, Some(_)) if tied => Some(EMBEDDINGS),
            (Some(embeddings), Some(head)) if tied && embeddings.is_same_as(head) => None,
            (Some(_), Some(_)) if tied => {
                tracing::warn!(
                    "tie_word_embeddings is true, but lm_head.weight differs from the embeddings, so it is used"
                );
                Some(HEAD)
            }
            _ => Some(HEAD),
        };
        let mut stacks = BTreeMap::<_, Vec<_>>::new();
        for tensor in tensors() {
            let (name, expert) = names.in_gguf(tensor.name()).unwrap_or_else(|| (tensor.name().into(), None));
            if let Some(expert) = expert {
                stacks.entry(name).or_default().push((expert, tensor));
            } else if name.ends_with("ffn_gate_inp.weight") || name.ends_with("ffn_gate_inp_shexp.weight") {
                // A router's close calls should fall as they do in a GGUF file, which has it in `f32`.
                self.weights.push(Weight::derived(name, tensor, identity)?);
            } else if name == HEAD {
                self.weights.extend(head_name.map(|name| Weight::stored(name, tensor)));
            } else {
                self.weights.push((naming.arrange)(self.config, name, tensor)?);
            }
        }
        for (name, experts) in stacks {
            self.weights.push(Weight::stacked(name, experts)?);
        }
        Ok(())
    }
}
