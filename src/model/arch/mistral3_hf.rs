//! Hugging Face checkpoints of Ministral 3 and Mistral Small 3: Llama's layers, alone or beside a vision encoder.

use serde_json::json;

use super::{llama_hf, rope_hf};
use crate::Result;
use crate::model::checkpoint::{ConfigJson, ModelType, Naming, Translation};

pub(super) const MULTIMODAL: ModelType = ModelType {
    name: "mistral3",
    section: Some("text_config"),
    naming: &Naming { tied_by_default: true, ..NAMING },
    settings,
};
pub(super) const TEXT: ModelType = ModelType { name: "ministral3", section: None, naming: &NAMING, settings };

const NAMING: Naming = Naming {
    wrappers: &["language_model.", "model."],
    ignored: &["vision_tower.", "multi_modal_projector."],
    // Activations are not rounded to FP8 here, so their scales have no use.
    buffers: &["rotary_emb.inv_freq", ".activation_scale"],
    ..llama_hf::NAMING
};

fn settings(model: &mut Translation) -> Result<()> {
    let config = model.config();
    config.allow_only("model_type", &[json!("ministral3"), json!("mistral")])?;
    llama_hf::settings(model)?;
    if config.text("model_type")? != Some("ministral3") {
        return Ok(());
    }
    model.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-5));
    let scaling = rope_hf::required_scaling(config)?;
    if let Some(scale) = scaling.unless_zero("llama_4_scaling_beta", ConfigJson::number)? {
        let original = scaling.required("original_max_position_embeddings", ConfigJson::count)?;
        model.set("attention.temperature_scale", scale);
        model.set("rope.scaling.original_context_length", original);
    }
    Ok(())
}
