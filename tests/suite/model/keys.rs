//! A setting is judged by its effect, and the tensors count for more than the settings.

use piebald::{
    DType, Result,
    io::{Access, Value},
    model::{Memory, Model},
};
use serde_json::json;

use super::{assert_refused, smallest};
use crate::cli::huggingface::{as_published, config, publish};
use crate::support::{
    checkpoint,
    command::piebald,
    logits::Logits,
    scratch,
    tiny::{Contents, Tiny},
};

fn logits(model: impl AsRef<std::path::Path>) -> Logits {
    piebald("logits --devices cpu").model(model).logits(&[40, 41, 42])
}

fn from_folder(settings: &serde_json::Value) -> Result<Model> {
    let folder = scratch();
    publish(folder.path(), &smallest(), settings);
    Model::open(folder.path(), Access::Read)
}

#[test]
fn a_tied_head_is_whichever_tensors_there_are() {
    let (folder, tiny) = (scratch(), Tiny { dtype: DType::F32, ..smallest() });
    let run = |tied: bool, edit: fn(&mut Contents)| {
        let mut contents = tiny.build();
        edit(&mut contents);
        let tensors: Vec<_> = contents.tensors.iter().map(|tensor| as_published(&tiny, tensor)).collect();
        checkpoint::write(folder.path(), &config(&tiny, &json!({"tie_word_embeddings": tied})), &tensors);
        let has_head = |access| Model::open(&folder, access).unwrap().weight("output.weight").is_some();
        assert_eq!(has_head(Access::Map), has_head(Access::Stream));
        (logits(&folder), has_head(Access::Map))
    };
    assert_eq!(run(true, |_| {}), run(false, |_| {}));
    // The first two tensors are the embeddings and the head.
    let twice: fn(&mut Contents) = |model| model.tensors[0].values = model.tensors[1].values.clone();
    let once = (run(false, twice).0, false);
    assert_eq!(run(true, twice), once);
    assert_eq!(run(true, |model| drop(model.tensors.remove(0))), once);
}

#[test]
fn a_window_is_where_transformers_has_one() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let qwen =
        |layers| json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": layers});
    for (settings, window) in [
        (json!({"model_type": "mistral"}), Memory::Window(4096)),
        (json!({"model_type": "mistral", "sliding_window": null}), Memory::Full),
        (json!({"model_type": "mistral", "layer_types": [full]}), Memory::Full),
        (json!({"use_sliding_window": true, "sliding_window": 8}), Memory::Full),
        (qwen(0), Memory::Window(4096)),
        (qwen(1), Memory::Full),
    ] {
        assert_eq!(from_folder(&settings).unwrap().memory(0), window, "{settings}");
    }
    let mixed = json!({"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 8, "layer_types": [full, sliding]});
    assert_refused(from_folder(&mixed), &["layer_types"]);
    assert_refused(from_folder(&json!({"is_causal": false})), &["is_causal"]);
    assert_eq!(
        from_folder(&json!({"max_position_embeddings": null})).unwrap().config().trained_context,
        2048
    );
}

#[test]
fn yarn_takes_every_spelling_of_a_magnitude_that_it_has() {
    let folder = scratch();
    let with = |mut scaling: serde_json::Value| {
        (scaling["type"], scaling["factor"]) = (json!("yarn"), json!(4));
        publish(folder.path(), &smallest(), &json!({"rope_scaling": scaling}));
        logits(&folder)
    };
    let (grown, plain) = (with(json!({})), with(json!({"mscale": 1, "mscale_all_dim": 1})));
    assert_ne!(grown, plain);
    assert_eq!(with(json!({"attention_factor": 1.13863})), grown);
    assert_eq!(with(json!({"attention_factor": 1})), plain);
    assert_eq!(with(json!({"mscale": 0.7, "mscale_all_dim": 0.7})), plain);
}

#[test]
fn a_key_is_refused_warned_of_or_passed_over_by_its_effect() {
    let folder = scratch();
    let with = |keys: &[(&str, Value)]| {
        let mut contents = smallest().build();
        contents.set("rope.scaling.type", "yarn");
        contents.set("rope.scaling.factor", 4f32);
        keys.iter().for_each(|(key, value)| contents.metadata.set(*key, value.clone()));
        piebald("run --raw -p ab -n 4 --devices cpu").model(contents.write(folder.path().join("model.gguf")))
    };
    let harmless = with(&[
        ("llama.attention.causal", true.into()),
        ("llama.attention.max_alibi_bias", 0f32.into()),
        ("llama.logit_scale", 1f32.into()),
        ("llama.rope.scaling.attn_factor", 1f32.into()),
        ("llama.rope.scaling.yarn_beta_fast", 32f32.into()),
        ("llama.rope.scaling.yarn_ext_factor", 1f32.into()),
        ("llama.rope.scaling.yarn_attn_factor", 0.878_248_9_f32.into()),
    ])
    .succeeds();
    assert_eq!(harmless.stdout, with(&[]).succeeds().stdout);
    assert!(!harmless.stderr.contains("warning"), "{}", harmless.stderr);
    for (key, value, warning) in [
        ("llama.attention.clamp_kqv", 8f32.into(), "clamp_kqv is 8"),
        ("tokenizer.ggml.pre", "".into(), "tokenizer.ggml.pre is missing"),
        ("tokenizer.ggml.add_eos_token", true.into(), "a token after each text"),
    ] {
        assert!(with(&[(key, value)]).succeeds().stderr.contains(warning), "{key}");
    }
    for (key, value) in [
        ("llama.attention.causal", false.into()),
        ("prism.hadamard.block_size", 1024u32.into()),
        ("llama.rope.scaling.yarn_ext_factor", 0.5f32.into()),
    ] {
        with(&[(key, value)]).refuses(&[key]);
    }
}
