//! Each expert has an importance of its own.

use std::{fs, path::Path};

use piebald::{
    DType, dtype,
    io::{Access, Importance, TensorFile},
};

use super::{lopsided, on_cpu, tokens, written};
use crate::support::{
    command::{Piebald, TWO_CARDS, piebald, simulated},
    llama_cpp, scratch,
    tiny::Tiny,
};

/// It is 64 tokens, since only letters merge.
fn text() -> String {
    ('!'..='`').filter(|one| !one.is_alphabetic()).cycle().take(64).collect()
}

fn measure(command: Piebald, model: &Path) -> (TensorFile, String) {
    let [path, output] = ["txt", "imatrix"].map(|kind| model.with_extension(kind));
    fs::write(&path, text()).unwrap();
    let finished = command.model(model).option("-f", path).option("-o", &output).succeeds();
    (TensorFile::open(output, Access::Read).unwrap(), finished.stderr)
}

fn floats(file: &TensorFile, name: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&file.tensor(name).unwrap().data().unwrap())
}

#[test]
fn sums_and_counts_are_llama_cpps_in_any_mode() {
    let folder = scratch();
    for architecture in ["granitemoe", "qwen35moe"] {
        let model = Tiny { experts: 6, dtype: DType::F32, ..Tiny::mixture(architecture) }.write(&folder);
        let theirs = TensorFile::open(llama_cpp::importance(&model, &text()), Access::Read).unwrap();
        let line = "imatrix -c 32 --split-mode tensor --tensor-split 1,1";
        for command in [
            piebald("imatrix -c 32 -b 7"),
            piebald(line).words("--devices cpu,cpu"),
            simulated(TWO_CARDS, line).words("--n-cpu-moe 1"),
        ] {
            let (ours, _) = measure(command, &model);
            assert_eq!(floats(&ours, "blk.1.ffn_down_exps.weight.counts").iter().sum::<f32>(), 128.0);
            for tensor in ours.tensors() {
                let (name, expected) = (tensor.name(), floats(&theirs, tensor.name()));
                assert_eq!(floats(&ours, name).len(), expected.len(), "{name}");
                assert_eq!(tensor.shape()[0], theirs.tensor(name).unwrap().shape()[0], "{name}");
                // Our shared expert's neurons have been through its gate.
                let is_gated = architecture == "qwen35moe" && name.ends_with("down_shexp.weight.in_sum2");
                let least = if is_gated { 0.02 } else { 0.98 };
                let are_close = |(ours, theirs): (&f32, f32)| (least * theirs..=1.02 * theirs).contains(ours);
                assert!(floats(&ours, name).iter().zip(expected).all(are_close), "{architecture}: {name}");
            }
        }
    }
}

#[test]
fn an_expert_that_no_token_chose_has_equal_columns_and_a_warning() {
    let folder = scratch();
    let model = written(&folder, "model", &lopsided("qwen3moe", None));
    let (file, warning) = measure(piebald("imatrix"), &model);
    assert!(warning.contains("no token reached 36 of the experts' matrices"), "{warning}");
    assert_eq!(floats(&file, "blk.1.ffn_up_exps.weight.counts"), [64.0, 0.0, 0.0, 0.0, 0.0, 64.0, 0.0, 0.0]);
    let importance = Importance::open(file.path()).unwrap();
    let is_level = |means: &[f32]| means.iter().all(|&mean| mean == 1.0);
    let level = importance.get("blk.1.ffn_up_exps.weight").unwrap().chunks(64).map(is_level);
    assert!(level.eq((0..8).map(|expert| expert % 5 > 0)));
}

#[test]
fn quantising_weighs_each_expert_by_its_own_into_a_file_and_on_loading() {
    let folder = scratch();
    for architecture in ["granitemoe", "qwen3moe"] {
        let tiny = Tiny { dtype: DType::F32, ..Tiny::mixture(architecture) };
        let (model, converted) = (tiny.write(&folder), folder.path().join("q4_0.gguf"));
        let (file, _) = measure(piebald("imatrix"), &model);
        let weighted = |line: &str| piebald(line).words("--quant q4_0").option("--imatrix", file.path());
        weighted("quantize").model(&model).option("-o", &converted).succeeds();

        let (name, importance) = ("blk.1.ffn_down_exps.weight", Importance::open(file.path()).unwrap());
        let stored =
            TensorFile::open(&converted, Access::Read).unwrap().tensor(name).unwrap().data().unwrap();
        let (neurons, values) = (tiny.feed_forward, tiny.build().tensor(name).values.clone());
        let means: Vec<_> = importance.get(name).unwrap().chunks(neurons).collect();
        let experts = values.chunks(neurons * tiny.width).zip(stored.chunks(stored.len() / tiny.experts));
        for (expert, (values, stored)) in experts.enumerate() {
            let matches = |means| {
                let mut bytes = vec![0; stored.len()];
                dtype::encode(DType::Q4_0, values, neurons, Some(means), &mut bytes).unwrap();
                bytes == stored
            };
            assert!(matches(means[expert]) && !matches(means[(expert + 1) % tiny.experts]), "{expert}");
        }

        let expected = on_cpu(&converted);
        for devices in ["cpu", "cpu,cpu --split-mode tensor --tensor-split 1,1"] {
            let kl = weighted(&format!("logits --devices {devices}"))
                .model(&model)
                .logits(&tokens(24))
                .mean_kl(&expected);
            assert!(kl < 1e-4, "{architecture} on {devices}: {kl}");
        }
    }
}

#[test]
fn reordering_the_shared_experts_neurons_changes_only_the_rounding() {
    let (folder, mut contents) = (scratch(), Tiny::mixture("qwen35moe").build());
    // It is wide enough to be cut.
    contents.set("expert_shared_feed_forward_length", 512u32);
    contents.tensors.retain(|tensor| !tensor.name.contains("_shexp") || tensor.name.contains("gate_inp"));
    for layer in 0..2 {
        for (module, shape) in [("gate", [64, 512]), ("up", [64, 512]), ("down", [512, 64])] {
            contents.matrix(&format!("blk.{layer}.ffn_{module}_shexp"), DType::F16, shape, 1.0);
        }
    }
    let model = written(&folder, "model", &contents);
    let (file, _) = measure(piebald("imatrix"), &model);
    let [reordered, plain] = ["", "--no-reorder"].map(|flag| {
        let command =
            piebald("logits --devices cpu,cpu --split-mode tensor --tensor-split 1,1 --slice-types f16,f32");
        command.words(flag).option("--imatrix", file.path()).model(&model).logits(&tokens(24))
    });
    assert!(reordered != plain && reordered.largest_gap(&plain) < 0.01);
}
