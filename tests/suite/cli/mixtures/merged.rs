//! A file that merges tensors is the model that has them apart.

use piebald::{
    DType,
    io::{Access, Importance},
    model::Model,
};

use super::{tokens, written};
use crate::support::{
    command::piebald,
    scratch,
    tiny::{Contents, Tiny},
};

/// The delta nets come first, since they have an `attn_qkv` of their own.
const MERGES: [(&[&str], &str); 4] = [
    (&["attn_qkv", "attn_gate"], "attn_qkv_gate"),
    (&["ssm_beta", "ssm_alpha"], "ssm_beta_alpha"),
    (&["attn_q", "attn_k", "attn_v"], "attn_qkv"),
    (&["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps"),
];

fn merged(tiny: &Tiny) -> Contents {
    let mut contents = tiny.build();
    MERGES.iter().for_each(|(parts, name)| contents.merge(parts, name));
    contents
}

/// An uneven importance that depends only on a column's place.
fn importance_for(contents: &Contents) -> Importance {
    let mut importance = Importance::new();
    for tensor in contents.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.")) {
        let columns = tensor.shape[0] * tensor.shape.get(2).unwrap_or(&1);
        importance.insert(&tensor.name, (0..columns).map(|at| (at % 7).pow(3) as f32).collect(), 1).unwrap();
    }
    importance
}

#[test]
fn it_runs_and_is_quantised_alike_with_importance_under_either_name() {
    let folder = scratch();
    let dense = |architecture| Tiny { experts: 0, ..Tiny::mixture(architecture) };
    for tiny in [dense("qwen2"), Tiny { dtype: DType::Q8_0, ..dense("qwen35") }, Tiny::mixture("qwen35moe")] {
        let forms = [tiny.build(), merged(&tiny)];
        assert!(forms[1].tensors.len() < forms[0].tensors.len());
        let [apart, together] = forms.map(|contents| {
            let model = written(&folder, "model", &contents);
            let [importance, converted] = ["imatrix", "q4_0.gguf"].map(|kind| model.with_extension(kind));
            importance_for(&contents).save(&importance).unwrap();
            let weighted =
                |line| piebald(line).words("--quant q4_0").option("--imatrix", &importance).model(&model);
            assert!(!weighted("quantize").option("-o", &converted).succeeds().stderr.contains("lacks"));
            [
                piebald("logits --devices cpu").model(&model),
                piebald("logits --devices cpu").model(&converted),
                weighted("logits --devices cpu,cpu --split-mode tensor --tensor-split 1,1"),
            ]
            .map(|command| command.logits(&tokens(5)))
        });
        assert!(apart == together, "{}", tiny.architecture);
    }
}

#[test]
fn neighbouring_rows_stay_in_the_mapped_file() {
    let folder = scratch();
    let model =
        Model::open(written(&folder, "model", &merged(&Tiny::mixture("llama"))), Access::Map).unwrap();
    let whole = model.file().tensor("blk.1.attn_qkv.weight").unwrap().data().unwrap();
    let values = model.weight("blk.1.attn_v.weight").unwrap().data().unwrap();
    assert_eq!(values.as_ptr_range().end, whole.as_ptr_range().end);
}

#[test]
fn a_merged_tensor_of_another_size_or_beside_its_parts_is_refused() {
    let (folder, tiny) = (scratch(), Tiny::mixture("llama"));
    for (shape, phrase) in
        [(&[64, 258][..], "shape"), (&[64, 0], "attn_q.weight is missing"), (&[64], "missing")]
    {
        let mut contents = merged(&tiny);
        contents.tensors.retain(|tensor| tensor.name != "blk.0.attn_qkv.weight");
        contents.add("blk.0.attn_qkv.weight", DType::F32, shape, 0.0, 1.0);
        piebald("logits --tokens 1")
            .model(written(&folder, "model", &contents))
            .refuses(&["blk.0.attn_q", phrase]);
    }
    let mut contents = merged(&tiny);
    contents.matrix("blk.0.attn_k", DType::F32, [64, 64], 1.0);
    piebald("logits --tokens 1").model(written(&folder, "model", &contents)).refuses(&["attn_qkv", "both"]);
}
