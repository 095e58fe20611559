//! The architectures. Each is one file and one row of the table here, and `NAME_hf.rs` has the names and settings
//! of its Hugging Face checkpoints.

mod attention;
mod experts_hf;
mod gemma3;
mod gemma3_hf;
mod gemma4;
mod gemma4_hf;
mod gpt2;
mod gpt2_hf;
mod gpt_oss;
mod gpt_oss_hf;
mod granite;
mod layer_types_hf;
mod llama;
mod llama_hf;
mod mistral3_hf;
mod qwen35;
mod qwen35_hf;
mod rope;
mod rope_hf;
mod temperature;
mod windows;

use std::sync::Arc;

use super::{
    Config, Memory,
    checkpoint::{Checkpoint, JoinedQkv},
    net::{Head, Net},
};
use crate::model::checkpoint::ModelType;
use crate::{NodeId, Result};

/// A way from tokens to logits.
pub(super) trait Architecture: Send + Sync {
    /// Builds one pass, up to its logits.
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head>;

    /// Its block for drafts, if the file declares one.
    fn mtp_block(&self) -> Option<&dyn MtpBlock> {
        None
    }

    /// What a layer remembers. All windows of one model are equally long.
    fn memory(&self, _layer: usize) -> Memory {
        Memory::Full
    }

    /// The first layer that this one and those after it need beside their input. A layer may read another's cache.
    fn first_needed(&self, layer: usize) -> usize {
        layer
    }

    /// What it makes of an attention layer's `attn_qkv`.
    fn joined_qkv(&self) -> JoinedQkv {
        JoinedQkv::Separate
    }

    /// Whether GGUF reorders the rows of a folder's Q and K, so that rope turns neighbouring values.
    fn interleaves_in_gguf(&self) -> bool {
        false
    }

    /// Whether a file may hold the tensor `name` although no pass reads it. Any other unread tensor is an
    /// error: the model must do something that this architecture doesn't.
    fn skips(&self, _name: &str) -> bool {
        false
    }
}

/// A multi-token prediction block: one more layer, which reads a token with the model's hidden row of the token before
/// it, and guesses the token after it.
pub(super) trait MtpBlock {
    /// The model's hidden rows, from what its last layer gives.
    fn hidden(&self, net: &mut Net, x: NodeId) -> Result<NodeId>;

    /// Builds the block for the net's tokens. What its head reads stands in for the hidden row in the next guess.
    fn forward(&self, net: &mut Net, config: &Config, previous: NodeId) -> Result<Head>;
}

/// Reads an architecture's own settings, and amends the common ones.
type Reader = fn(&Checkpoint, &mut Config) -> Result<Arc<dyn Architecture>>;

/// Each value of `general.architecture`, with the kinds of Hugging Face checkpoint that translate to it.
const ARCHITECTURES: &[(&str, Reader, &[ModelType])] = &[
    ("llama", llama::read, &[llama_hf::LLAMA, llama_hf::MISTRAL, experts_hf::MIXTRAL]),
    ("qwen2", llama::read, &[llama_hf::QWEN2]),
    ("qwen3", llama::read, &[llama_hf::QWEN3]),
    ("qwen3moe", llama::read, &[experts_hf::QWEN3]),
    ("qwen35", qwen35::read, &[qwen35_hf::MULTIMODAL, qwen35_hf::TEXT]),
    ("qwen35moe", qwen35::read, &[qwen35_hf::MULTIMODAL_EXPERTS, qwen35_hf::TEXT_EXPERTS]),
    ("granitemoe", granite::read, &[experts_hf::GRANITE, experts_hf::GRANITE_SHARED]),
    ("mistral3", llama::read, &[mistral3_hf::MULTIMODAL, mistral3_hf::TEXT]),
    ("gemma3", gemma3::read, &[gemma3_hf::MULTIMODAL, gemma3_hf::TEXT]),
    (
        "gemma4",
        gemma4::read,
        &[gemma4_hf::MULTIMODAL, gemma4_hf::TEXT, gemma4_hf::UNIFIED, gemma4_hf::UNIFIED_TEXT],
    ),
    ("gpt-oss", gpt_oss::read, &[gpt_oss_hf::GPT_OSS]),
    ("gpt2", gpt2::read, &[gpt2_hf::GPT2]),
];

/// Each kind of Hugging Face checkpoint, with its architecture.
pub(super) fn model_types() -> impl Iterator<Item = (&'static str, &'static ModelType)> {
    ARCHITECTURES.iter().flat_map(|&(name, _, model_types)| model_types.iter().map(move |one| (name, one)))
}

/// The architecture and sizes that `checkpoint` declares.
pub(super) fn read(checkpoint: &Checkpoint) -> Result<(Arc<dyn Architecture>, Config)> {
    let wanted = &checkpoint.architecture;
    let Some((_, reader, _)) = ARCHITECTURES.iter().find(|(name, ..)| name == wanted) else {
        let names: Vec<_> = ARCHITECTURES.iter().map(|(name, ..)| *name).collect();
        let reason = format!("unknown architecture {wanted:?}; the architectures are {}", names.join(", "));
        return Err(checkpoint.fault(reason));
    };
    checkpoint.check_foreign_keys()?;
    let mut config = Config::read(checkpoint)?;
    let architecture = reader(checkpoint, &mut config)?;
    // A Qwen's file doesn't say which layers have the window. While the whole context fits, it hides nothing.
    if let Some(window) = config.window.filter(|_| !matches!(wanted.as_str(), "llama" | "mistral3")) {
        config.limit_context(window, "its sliding window ends there, in layers that the file doesn't name");
    }
    Ok((architecture, config))
}
