//! Tensors that hold several weights, one's rows after the other's. Each weight is presented by itself, so
//! nothing else needs to know how a file stores them.

use super::{Checkpoint, Weight};
use crate::Result;

/// What an architecture makes of an attention layer's `attn_qkv`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::model) enum JoinedQkv {
    /// It reads it as it is.
    Whole,
    /// Queries, keys and values.
    Separate,
    /// The same, with a gate after each head's query.
    GatedQueries,
}

/// Where a merged module's rows are divided.
#[derive(Clone, Copy)]
enum Division {
    Halves,
    /// The two parts' rows take turns. Only gpt-oss's checkpoints have that, so GGUF has no name for it.
    Turns,
    /// The second part has a row for each column of `ssm_out`.
    DeltaNet,
    /// The queries have a row for each column of `attn_output`, and the keys and values share the rest.
    Attention,
}

const MERGED: &[(&str, Division, &[&str])] = &[
    ("attn_qkv", Division::Attention, &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", Division::DeltaNet, &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", Division::Halves, &["ssm_beta", "ssm_alpha"]),
    ("ffn_gate_up_exps", Division::Halves, &["ffn_gate_exps", "ffn_up_exps"]),
    ("ffn_gate_up_pairs", Division::Turns, &["ffn_gate_exps", "ffn_up_exps"]),
    ("ffn_gate_up_shexp", Division::Halves, &["ffn_gate_shexp", "ffn_up_shexp"]),
];

/// The name that the matrix `name` has in a file that merges it with others.
pub(super) fn merged_name(name: &str) -> Option<String> {
    let (layer, module) = name.strip_suffix(".weight")?.rsplit_once('.')?;
    let (merged, ..) = MERGED.iter().find(|(.., parts)| parts.contains(&module))?;
    Some(format!("{layer}.{merged}.weight"))
}

impl Checkpoint {
    /// Replaces each merged weight by its parts. Their shapes are checked later, like those of any weight.
    pub fn separate(&mut self, qkv: JoinedQkv) -> Result<()> {
        let mut weights = Vec::new();
        for weight in &self.weights {
            weights.extend(self.parts_of(weight, qkv).unwrap_or_else(|| vec![weight.clone()]));
        }
        self.set_weights(weights)
    }

    /// `None` unless `weight` is merged, and has enough rows for its parts.
    fn parts_of(&self, weight: &Weight, qkv: JoinedQkv) -> Option<Vec<Weight>> {
        let (path, kind) = weight.name().rsplit_once('.')?;
        let (layer, module) = path.rsplit_once('.')?;
        let &(_, division, names) = MERGED.iter().find(|(merged, ..)| *merged == module)?;
        // A bias has an element for each row of its matrix.
        let dimension = ["bias", "weight"].iter().position(|&known| known == kind)?;
        let rows = *weight.shape().get(dimension)?;
        let columns_of = |module| self.get(&format!("{layer}.{module}.weight"))?.shape().first().copied();
        let ends = match division {
            Division::Halves => vec![rows / 2, rows],
            Division::Turns => {
                let part =
                    |(first, name)| weight.alternate(format!("{layer}.{name}.{kind}"), dimension, first);
                return rows.is_multiple_of(2).then(|| names.iter().enumerate().map(part).collect());
            }
            Division::DeltaNet => vec![rows.checked_sub(columns_of("ssm_out")?)?, rows],
            Division::Attention if qkv == JoinedQkv::Whole => return None,
            Division::Attention => {
                let queries = columns_of("attn_output")? * if qkv == JoinedQkv::GatedQueries { 2 } else { 1 };
                vec![queries, queries + rows.checked_sub(queries)? / 2, rows]
            }
        };
        let starts = [0].into_iter().chain(ends.iter().copied());
        let parts = names.iter().zip(starts.zip(&ends));
        Some(
            parts
                .map(|(name, (start, &end))| {
                    weight.part(format!("{layer}.{name}.{kind}"), dimension, start..end)
                })
                .collect(),
        )
    }
}
