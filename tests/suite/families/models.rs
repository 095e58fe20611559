//! Small models of each family with random weights, with the keys that llama.cpp's converter writes.

use piebald::DType;

use crate::support::tiny::{Contents, Tiny};

pub const WINDOW: u32 = 6;
/// The context that `mistral3` had before YaRN.
pub const ORIGINAL_CONTEXT: u32 = 8;
pub const EXPERTS: usize = 4;
pub const EXPERT_NEURONS: usize = 64;
pub const LAYER_WIDTH: usize = 32;

pub fn tiny(architecture: &'static str) -> Tiny {
    let (layers, tied) = (if architecture == "gemma4" { 4 } else { 2 }, architecture.starts_with("gemma"));
    Tiny { layers, tied, width: 64, feed_forward: 128, head_size: 32, ..Tiny::new(architecture) }
}

/// The model of the family that has the most features.
pub fn model(architecture: &'static str) -> Contents {
    let tiny = tiny(architecture);
    match architecture {
        "gemma3" => gemma3(&tiny, Some(2)),
        "mistral3" => mistral3(&tiny),
        "gpt-oss" => gpt_oss(&tiny, DType::MXFP4),
        _ => gemma4(&tiny, true),
    }
}

pub fn remove(model: &mut Contents, is_removed: impl Fn(&str) -> bool) {
    model.tensors.retain(|tensor| !is_removed(&tensor.name));
}

/// Norms after the blocks make their results large whatever the matrices, so these have small gains.
fn small_gains(model: &mut Contents, layer: usize, modules: &[&str], len: usize) {
    for module in modules {
        model.add(&format!("blk.{layer}.{module}.weight"), DType::F32, &[len], 0.5, 0.1);
    }
}

fn gemma(tiny: &Tiny) -> Contents {
    let mut model = tiny.build();
    model.set("attention.sliding_window", WINDOW);
    model.set("rope.freq_base", 1e6f32);
    model.set("rope.freq_base_swa", 300f32);
    model.set("final_logit_softcapping", 5f32);
    model
}

/// Without an `interval` it has the default one.
pub fn gemma3(tiny: &Tiny, interval: Option<u32>) -> Contents {
    let mut model = gemma(tiny);
    interval.into_iter().for_each(|interval| model.set("attention.sliding_window_pattern", interval));
    model.set("rope.scaling.type", "linear");
    model.set("rope.scaling.factor", 8f32);
    for layer in 0..tiny.layers {
        small_gains(&mut model, layer, &["post_attention_norm", "post_ffw_norm"], tiny.width);
        for module in ["attn_q_norm", "attn_k_norm"] {
            model.gain(&format!("blk.{layer}.{module}"), tiny.head_size);
        }
    }
    model
}

fn yarn(model: &mut Contents, original_context: u32) {
    model.set("rope.scaling.type", "yarn");
    model.set("rope.scaling.factor", 16f32);
    model.set("rope.scaling.original_context_length", original_context);
}

pub fn mistral3(tiny: &Tiny) -> Contents {
    let mut model = tiny.build();
    yarn(&mut model, ORIGINAL_CONTEXT);
    model.set("rope.scaling.yarn_beta_fast", 0.5f32);
    model.set("rope.scaling.yarn_beta_slow", 0.0625f32);
    model.set("rope.scaling.yarn_log_multiplier", 0.75f32);
    model.set("attention.temperature_scale", 0.25f32);
    model
}

fn route(model: &mut Contents) {
    model.set("expert_count", EXPERTS as u32);
    model.set("expert_used_count", 2u32);
    model.set("expert_feed_forward_length", EXPERT_NEURONS as u32);
}

/// Its experts are in `dtype`, and their neurons often pass the clamp.
pub fn gpt_oss(tiny: &Tiny, dtype: DType) -> Contents {
    let (mut model, width) = (Tiny { feed_forward: EXPERT_NEURONS, ..tiny.clone() }.build(), tiny.width);
    remove(&mut model, |name| name.contains(".ffn_"));
    route(&mut model);
    yarn(&mut model, 256);
    // This llama.cpp always does.
    model.set("rope.scaling.yarn_truncate", true);
    model.set("attention.sliding_window", WINDOW);
    let (q_len, kv_len) = (tiny.heads * tiny.head_size, tiny.kv_heads * tiny.head_size);
    for layer in 0..tiny.layers {
        let name = |module: &str| format!("blk.{layer}.{module}");
        model.gain(&name("post_attention_norm"), width);
        model.add(&name("attn_sinks.weight"), DType::F32, &[tiny.heads], 2.0, 1.0);
        model.matrix(&name("ffn_gate_inp"), DType::F32, [width, EXPERTS], 1.0);
        let biases = [("attn_q", q_len), ("attn_k", kv_len), ("attn_v", kv_len), ("attn_output", width)];
        for (module, len) in biases.into_iter().chain([("ffn_gate_inp", EXPERTS)]) {
            model.bias(&name(module), len);
        }
        for (module, [inputs, outputs], deviation) in [
            ("ffn_gate_exps", [width, EXPERT_NEURONS], 0.5),
            ("ffn_up_exps", [width, EXPERT_NEURONS], 0.5),
            ("ffn_down_exps", [EXPERT_NEURONS, width], 0.003),
        ] {
            model.add(&name(&format!("{module}.weight")), dtype, &[inputs, outputs, EXPERTS], 0.0, deviation);
            model.add(
                &name(&format!("{module}.bias")),
                DType::F32,
                &[outputs, EXPERTS],
                0.0,
                0.1 + deviation,
            );
        }
    }
    model
}

/// Every second layer is full, with heads twice as wide, half as many KV heads, and values from the keys' matrix. If it
/// has `everything`, it also has experts, embeddings for each layer, and two last layers that are twice as wide and
/// share caches.
pub fn gemma4(tiny: &Tiny, everything: bool) -> Contents {
    let Tiny { layers, width, heads, head_size, dtype, .. } = *tiny;
    let (mut model, owners) = (gemma(tiny), if everything { layers - 2 } else { layers });
    remove(&mut model, |name| name.starts_with("blk.") && !name.ends_with("_norm.weight"));
    let kv_heads = |layer: usize| heads >> (layer % 2);
    let neurons = |layer| tiny.feed_forward << usize::from(layer >= owners);
    let listed = |count: &dyn Fn(usize) -> usize| (0..layers).map(|at| count(at) as i32).collect::<Vec<_>>();
    model.set("attention.head_count_kv", listed(&kv_heads));
    model.set("feed_forward_length", listed(&neurons));
    model
        .set("attention.sliding_window_pattern", (0..layers).map(|layer| layer % 2 == 0).collect::<Vec<_>>());
    model.set("attention.shared_kv_layers", (layers - owners) as u32);
    model.set("embedding_length_per_layer_input", if everything { LAYER_WIDTH as u32 } else { 0 });
    for setting in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        model.set(setting, 2 * head_size as u32);
        model.set(&format!("{setting}_swa"), head_size as u32);
    }
    model.add("rope_freqs.weight", DType::F32, &[head_size], 1.0, 0.0);
    model.tensors.last_mut().unwrap().values[head_size / 4..].fill(1e30);

    for layer in 0..layers {
        let (size, name) = (head_size << (layer % 2), |module: &str| format!("blk.{layer}.{module}"));
        let mut matrices = vec![
            ("attn_q", [width, heads * size]),
            ("attn_output", [heads * size, width]),
            ("ffn_gate", [width, neurons(layer)]),
            ("ffn_up", [width, neurons(layer)]),
            ("ffn_down", [neurons(layer), width]),
        ];
        if layer < owners {
            let modules = ["attn_k", "attn_v"].into_iter().take(2 - layer % 2);
            matrices.extend(modules.map(|module| (module, [width, kv_heads(layer) * size])));
            small_gains(&mut model, layer, &["attn_k_norm"], size);
        }
        if everything {
            matrices.extend([("inp_gate", [width, LAYER_WIDTH]), ("proj", [LAYER_WIDTH, width])]);
            let norms = ["post_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"];
            small_gains(&mut model, layer, &norms, width);
            model.matrix(&name("ffn_gate_inp"), DType::F32, [width, EXPERTS], 1.0);
            model.add(&name("ffn_gate_inp.scale"), DType::F32, &[width], 8.0, 2.0);
            model.add(
                &name("ffn_gate_up_exps.weight"),
                dtype,
                &[width, 2 * EXPERT_NEURONS, EXPERTS],
                0.0,
                0.2,
            );
            model.add(&name("ffn_down_exps.weight"), dtype, &[EXPERT_NEURONS, width, EXPERTS], 0.0, 0.1);
            model.add(&name("ffn_down_exps.scale"), DType::F32, &[EXPERTS], 1.0, 0.4);
        }
        matrices.into_iter().for_each(|(module, shape)| model.matrix(&name(module), dtype, shape, 1.0));
        small_gains(&mut model, layer, &["attn_q_norm"], size);
        small_gains(&mut model, layer, &["post_attention_norm", "post_ffw_norm"], width);
        model.add(&name("layer_output_scale.weight"), DType::F32, &[1], 0.8, 0.1);
    }
    if everything {
        route(&mut model);
        model.matrix("per_layer_token_embd", dtype, [LAYER_WIDTH * layers, tiny.vocabulary], 2.0);
        model.matrix("per_layer_model_proj", dtype, [width, LAYER_WIDTH * layers], 1.0);
        model.gain("per_layer_proj_norm", LAYER_WIDTH);
    }
    model
}
