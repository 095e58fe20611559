//! A Hugging Face folder is the model that its GGUF form is, however it stores its experts.

use half::bf16;
use piebald::{DType, io::Access, model::Model};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::{KL, on_cpu, tokens, written};
use crate::cli::{fp8_checkpoint, huggingface, qwen35_folder};
use crate::support::{
    checkpoint::{self, Stored},
    command::piebald,
    llama_cpp,
    mixture::{CHOSEN, MIXTURES, MULTIPLIERS, SHARED_NEURONS},
    scratch,
    tiny::Tiny,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    /// That of the published checkpoints.
    Old,
    /// The names that `transformers` 5 has in memory, with all the experts in two tensors.
    New,
}

fn tiny(architecture: &'static str) -> Tiny {
    match architecture {
        "qwen35moe" => Tiny { architecture, experts: 12, ..qwen35_folder::tiny() },
        _ => Tiny {
            experts: 12,
            dtype: DType::F32,
            width: 128,
            feed_forward: 128,
            ..Tiny::mixture(architecture)
        },
    }
}

/// What follows `ffn_` in GGUF's name, and the checkpoint's. `*` is an expert's number.
fn names(architecture: &str, layout: Layout) -> Vec<(&'static str, &'static str)> {
    let own: &[_] = match (architecture, layout) {
        ("granitemoe", Layout::Old) => &[
            ("gate_inp.", "block_sparse_moe.router.layer."),
            ("gate_up_exps.", "block_sparse_moe.input_linear."),
            ("down_exps.", "block_sparse_moe.output_linear."),
        ],
        ("granitemoe", Layout::New) => &[
            ("gate_inp.", "block_sparse_moe.router."),
            ("gate_up_exps.weight", "block_sparse_moe.experts.gate_up_proj"),
            ("down_exps.weight", "block_sparse_moe.experts.down_proj"),
        ],
        ("llama", Layout::Old) => &[
            ("gate_inp.", "block_sparse_moe.gate."),
            ("gate_exps.", "block_sparse_moe.experts.*.w1."),
            ("down_exps.", "block_sparse_moe.experts.*.w2."),
            ("up_exps.", "block_sparse_moe.experts.*.w3."),
        ],
        (_, Layout::Old) => &[
            ("gate_exps.", "mlp.experts.*.gate_proj."),
            ("up_exps.", "mlp.experts.*.up_proj."),
            ("down_exps.", "mlp.experts.*.down_proj."),
        ],
        (_, Layout::New) => &[
            ("gate_up_exps.weight", "mlp.experts.gate_up_proj"),
            ("down_exps.weight", "mlp.experts.down_proj"),
        ],
    };
    let shared: &[_] = match architecture {
        "granitemoe" => {
            &[("gate_up_shexp.", "shared_mlp.input_linear."), ("down_shexp.", "shared_mlp.output_linear.")]
        }
        _ => &[
            ("gate_inp.", "mlp.gate."),
            ("gate_inp_shexp.", "mlp.shared_expert_gate."),
            ("gate_shexp.", "mlp.shared_expert.gate_proj."),
            ("up_shexp.", "mlp.shared_expert.up_proj."),
            ("down_shexp.", "mlp.shared_expert.down_proj."),
        ],
    };
    [own, shared].concat()
}

fn config(tiny: &Tiny) -> Value {
    let mut own = json!({"num_experts_per_tok": CHOSEN, "rope_theta": 10_000});
    let settings = match tiny.architecture {
        "llama" => json!({"model_type": "mixtral", "num_local_experts": tiny.experts}),
        "granitemoe" => {
            MULTIPLIERS.iter().for_each(|&(_, key, value)| own[key] = json!(value));
            json!({
                "model_type": "granitemoeshared", "num_local_experts": tiny.experts,
                "shared_intermediate_size": SHARED_NEURONS,
            })
        }
        "qwen3moe" => json!({
            "model_type": "qwen3_moe", "num_experts": tiny.experts, "moe_intermediate_size": tiny.feed_forward,
            "intermediate_size": 999, "norm_topk_prob": true, "mlp_only_layers": [], "decoder_sparse_step": 1,
        }),
        _ => json!({
            "model_type": "qwen3_5_moe_text", "num_experts": tiny.experts, "moe_intermediate_size": tiny.feed_forward,
            "intermediate_size": null, "shared_expert_intermediate_size": SHARED_NEURONS,
        }),
    };
    own.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    if tiny.architecture == "qwen35moe" {
        qwen35_folder::text_config(own)
    } else {
        huggingface::config(tiny, &own)
    }
}

fn tensors(tiny: &Tiny, layout: Layout) -> Vec<Stored> {
    let mut contents = tiny.build();
    if tiny.architecture == "granitemoe" {
        contents.merge(&["ffn_gate_shexp", "ffn_up_shexp"], "ffn_gate_up_shexp");
    }
    if tiny.architecture == "granitemoe" || layout == Layout::New {
        contents.merge(&["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps");
    }
    let mut tensors = Vec::new();
    for tensor in &contents.tensors {
        let mut tensor = match tiny.architecture {
            "qwen35moe" => qwen35_folder::as_published(tensor, "model.", DType::F32),
            _ => huggingface::as_published(tiny, tensor),
        };
        for (gguf, own) in names(tiny.architecture, layout) {
            tensor.name = tensor.name.replace(&format!("ffn_{gguf}"), own);
        }
        if tensor.name.contains("shared_expert_gate") {
            tensor.shape.insert(0, 1);
        }
        if !tensor.name.contains('*') {
            tensors.push(tensor);
            continue;
        }
        tensors.extend(tensor.bytes.chunks(tensor.bytes.len() / tiny.experts).enumerate().map(
            |(at, bytes)| {
                let name = tensor.name.replace('*', &at.to_string());
                Stored { name, dtype: tensor.dtype, shape: tensor.shape[1..].into(), bytes: bytes.into() }
            },
        ));
    }
    tensors
}

#[test]
fn each_layout_of_each_family_loads_and_converts() {
    let (folder, files) = (scratch(), scratch());
    let converted = files.path().join("converted.gguf");
    for tiny in MIXTURES.map(tiny) {
        let twin = written(&files, "twin", &tiny.build());
        let expected = [on_cpu(&twin), llama_cpp::logits(&twin, &tokens(24))];
        for layout in [Layout::Old, Layout::New] {
            checkpoint::write(folder.path(), &config(&tiny), &tensors(&tiny, layout));
            piebald("quantize").model(&folder).option("-o", &converted).succeeds();
            // Each program is compared with itself, which rounds a router's close calls alike.
            let theirs = llama_cpp::logits(&converted, &tokens(24));
            for kl in [on_cpu(folder.path()).mean_kl(&expected[0]), theirs.mean_kl(&expected[1])] {
                assert!(kl < KL, "{} in the {layout:?} layout: {kl}", tiny.architecture);
            }
        }
    }
}

fn in_bf16(tensor: Stored) -> Stored {
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(&tensor.bytes);
    let bytes = values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
    Stored { dtype: Dtype::BF16, bytes, ..tensor }
}

#[test]
fn fp8_experts_load_one_by_one_or_stacked_and_routers_become_f32() {
    let (folder, tiny) = (scratch(), tiny("qwen3moe"));
    let mut config = config(&tiny);
    config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let [single, stacked] = [Layout::Old, Layout::New].map(|layout| {
        let mut stored = Vec::new();
        for tensor in tensors(&tiny, layout).into_iter().map(in_bf16) {
            if !tensor.name.contains(".experts.") {
                stored.push(tensor);
                continue;
            }
            let (shape, rows) = (tensor.shape.clone(), tensor.bytes.len() / 2 / 128);
            let [mut scales, codes] = fp8_checkpoint::quantize(Stored { shape: vec![rows, 128], ..tensor });
            if let [experts, rows, _] = shape[..] {
                scales.shape = vec![experts, rows / 128, 1];
            }
            stored.extend([scales, Stored { shape, ..codes }]);
        }
        checkpoint::write(folder.path(), &config, &stored);
        let model = Model::open(&folder, Access::Read).unwrap();
        let types = ["up_exps", "gate_inp"].map(|name| model.weight(&format!("blk.0.ffn_{name}.weight")));
        assert_eq!(types.map(|weight| weight.unwrap().dtype().unwrap()), [DType::FP8, DType::F32]);
        on_cpu(folder.path())
    });
    assert!(single == stacked);
    let kl = single.mean_kl(&on_cpu(&tiny.write(&folder)));
    assert!(kl < 0.03, "{kl}");
}

/// With a level router each chosen expert's share is one over all the experts, and not one over the chosen.
#[test]
fn shares_that_do_not_add_up_to_one_are_honoured_but_cannot_be_written() {
    let (folder, files, tiny) = (scratch(), scratch(), tiny("qwen3moe"));
    let [mut with, mut without] = [config(&tiny), config(&tiny)];
    (with["norm_topk_prob"], without["norm_topk_prob"]) = (json!(true), json!(false));
    let logits = |config: &Value, gain: f32| {
        let mut stored = tensors(&tiny, Layout::New);
        for tensor in &mut stored {
            let factor = [("mlp.gate.", 0.0), ("down_proj", gain)]
                .into_iter()
                .find(|(name, _)| tensor.name.contains(name));
            let values = bytemuck::pod_collect_to_vec::<_, f32>(&tensor.bytes).into_iter();
            tensor.bytes =
                values.flat_map(|value| (value * factor.map_or(1.0, |(_, by)| by)).to_le_bytes()).collect();
        }
        checkpoint::write(folder.path(), config, &stored);
        on_cpu(folder.path())
    };
    let expected = logits(&with, 1.0);
    assert!(logits(&without, (tiny.experts / CHOSEN) as f32).largest_gap(&expected) < 0.01);
    piebald("quantize").model(&folder).option("-o", files.path().join("out")).refuses(&["norm_topk_prob"]);
}

#[test]
fn a_folder_that_would_be_computed_wrongly_is_refused() {
    type Edit = fn(&mut Value, &mut Vec<Stored>);
    let cases: &[(Edit, &str)] = &[
        (|config, _| config["mlp_only_layers"] = json!([1]), "mlp_only_layers"),
        (|config, _| config["decoder_sparse_step"] = json!(2), "decoder_sparse_step"),
        (|config, _| config["num_experts_per_tok"] = json!(null), "num_experts_per_tok is missing"),
        (|_, tensors| tensors.retain(|one| !one.name.contains("experts.3.up")), "should be expert 3"),
        (|_, tensors| tensors.retain(|one| !one.name.contains("experts.11.up")), "[128, 128, 11]"),
        (
            |_, tensors| tensors.retain(|one| !one.name.contains("up_proj")),
            "experts.*.up_proj.weight is missing",
        ),
        (
            |_, tensors| {
                let odd = in_bf16(tensors.pop().unwrap());
                tensors.push(odd);
            },
            "differs in type or shape",
        ),
    ];
    let (folder, tiny) = (scratch(), tiny("qwen3moe"));
    for (edit, phrase) in cases {
        let (mut config, mut tensors) = (config(&tiny), tensors(&tiny, Layout::Old));
        edit(&mut config, &mut tensors);
        checkpoint::write(folder.path(), &config, &tensors);
        piebald("logits --tokens 1").model(&folder).refuses(&[phrase]);
    }
}
