//! Every architecture, rope scaling and quantisation preset agrees with llama.cpp on the same GGUF file.

use std::{collections::BTreeSet, path::Path};

use piebald::{
    DType,
    io::{Access, TensorFile},
};

use crate::support::{
    command::piebald,
    llama_cpp,
    logits::Logits,
    scratch,
    tiny::{Contents, Tiny},
};

fn ours(model: &Path, tokens: &[u32]) -> Logits {
    piebald("logits --devices cpu").model(model).logits(tokens)
}

/// The logits of `tiny` after `edit`, once they have been checked against llama.cpp's.
#[track_caller]
fn checked(tiny: &Tiny, edit: impl FnOnce(&mut Contents)) -> Logits {
    let folder = scratch();
    let mut contents = tiny.build();
    edit(&mut contents);
    let model = contents.write(folder.path().join("model.gguf"));
    let tokens = tiny.tokens(48);
    let logits = ours(&model, &tokens);
    let gap = logits.largest_gap(&llama_cpp::logits(&model, &tokens));
    println!("{}: largest gap {gap:.4}", tiny.architecture);
    assert!(gap < 0.05, "{tiny:?} is {gap} from llama.cpp");
    logits
}

#[test]
fn each_architecture_agrees_with_llama_cpp() {
    for tiny in [
        Tiny::new("gpt2"),
        Tiny { tied: false, ..Tiny::new("gpt2") },
        Tiny { kv_heads: 4, ..Tiny::new("llama") },
        Tiny { tied: true, ..Tiny::new("llama") },
        Tiny { heads: 6, kv_heads: 3, head_size: 32, ..Tiny::new("llama") },
        Tiny::new("qwen2"),
        Tiny { head_size: 128, tied: true, ..Tiny::new("qwen3") },
    ] {
        checked(&tiny, |_| {});
    }
}

#[test]
fn each_rope_scaling_agrees_with_llama_cpp() {
    let scaled = |kind: &'static str| {
        move |model: &mut Contents| {
            model.set("rope.scaling.type", kind);
            model.set("rope.scaling.factor", 4f32);
            model.set("rope.scaling.original_context_length", 64u32);
        }
    };
    for tiny in [Tiny::new("llama"), Tiny::new("qwen2")] {
        let plain = checked(&tiny, |_| {});
        assert_eq!(checked(&tiny, scaled("none")), plain);
        let mut variants = vec![
            checked(&tiny, |model| model.set("rope.freq_base", 500_000f32)),
            checked(&tiny, scaled("linear")),
            checked(&tiny, scaled("yarn")),
        ];
        if tiny.architecture == "llama" {
            variants
                .push(checked(&tiny, |model| model.add("rope_freqs.weight", DType::F32, &[32], 4.0, 0.5)));
        }
        for variant in variants {
            assert!(variant.largest_gap(&plain) > 0.5, "this model would pass with the scaling ignored");
        }
    }
}

#[test]
fn every_preset_of_supported_types_agrees_with_llama_cpp() {
    let folder = scratch();
    // The presets give some of eight layers more bits than the rest.
    let tiny = Tiny { layers: 8, feed_forward: 256, kv_heads: 1, ..Tiny::new("llama") };
    let (source, tokens) = (tiny.write(&folder), tiny.tokens(32));
    let mut types = BTreeSet::new();
    let presets = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q2_K_S Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K \
        IQ4_NL IQ4_XS IQ3_M MXFP4_MOE";
    for preset in presets.split(' ') {
        let model = llama_cpp::quantize(&source, preset);
        let file = TensorFile::open(&model, Access::HeadersOnly).unwrap();
        types.extend(file.tensors().iter().map(|tensor| tensor.type_name().to_owned()));
        let kl = ours(&model, &tokens).mean_kl(&llama_cpp::logits(&model, &tokens));
        println!("{preset}: KL {kl:.6}");
        assert!(kl < 0.01, "{preset} has a KL divergence of {kl} from llama.cpp");
    }
    assert_eq!(types.len(), 16, "{types:?}");

    // No preset gives a dense model this type.
    let model = Tiny { dtype: DType::MXFP4, ..tiny }.write(&folder);
    assert!(ours(&model, &tokens).mean_kl(&llama_cpp::logits(&model, &tokens)) < 0.01);
}

#[test]
fn a_sliding_window_in_unknown_layers_limits_the_context() {
    let folder = scratch();
    let mut contents = Tiny::new("qwen2").build();
    contents.set("attention.sliding_window", 16u32);
    let model = contents.write(folder.path().join("model.gguf"));
    let answer = piebald("run --raw -p a --ignore-eos --json").model(&model).succeeds().json();
    assert_eq!((answer["tokens"].as_array().unwrap().len(), answer["stop"].as_str()), (16, Some("context")));
    piebald("run -p a -c 17").model(&model).refuses(&["17", "1 to 16", "sliding window"]);
}

#[test]
fn a_model_that_would_be_computed_wrongly_is_refused() {
    type Edit = fn(&mut Contents);
    let cases: &[(Edit, &[&str])] = &[
        (
            |model| model.metadata.set("general.architecture", "mamba"),
            &["\"mamba\"", "llama", "qwen3", "gpt2"],
        ),
        (|model| model.set("rope.scaling.type", "longrope"), &["\"longrope\"", "linear", "yarn"]),
        (|model| model.set("rope.scaling.attn_factor", 2f32), &["attn_factor"]),
        (|model| model.set("expert_count", 8u32), &["llama.expert_used_count"]),
        (|model| model.set("attention.head_count_kv", 3u32), &["4 heads", "3 KV heads"]),
        (|model| model.set("attention.head_count", 0u32), &["llama.attention.head_count"]),
        (|model| model.set("embedding_length", u64::MAX), &["llama.embedding_length", "limit"]),
        (|model| model.set("rope.freq_base", f32::NAN), &["llama.rope.freq_base", "NaN"]),
        (
            |model| model.set("feed_forward_length", 500u32),
            &["blk.0.ffn_gate.weight", "[256, 512]", "[256, 500]"],
        ),
        (|model| model.set("block_count", 16_000_000u32), &["blk.2.attn_norm.weight", "missing"]),
        (|model| model.set("block_count", 1u32), &["no use for 9", "blk.1."]),
        (|model| model.gain("blk.0.\u{1b}[2Jpost_norm", 256), &["no use for 1", "post_norm"]),
    ];
    let folder = scratch();
    for (edit, phrases) in cases {
        let mut contents = Tiny::new("llama").build();
        edit(&mut contents);
        let model = contents.write(folder.path().join("model.gguf"));
        let message = piebald("logits --tokens 1").model(model).refuses(phrases);
        assert!(!message.contains('\u{1b}'), "{message:?}");
    }
}
