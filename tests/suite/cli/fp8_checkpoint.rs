//! SmolLM2, saved as FP8 checkpoints are published, loads and answers.

use std::{fs, path::Path};

use half::bf16;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::{
    SMOLLM2,
    checkpoint::{self, Stored},
    command::{TWO_CARDS, piebald, simulated},
    downloaded, scratch,
};

const TILE: usize = 128;

/// The nearest e4m3 code. Once a double is scaled so that the two exponent biases agree, the code is seven of
/// its bits, subnormals included.
fn e4m3(value: f32) -> u8 {
    let magnitude = f64::from(value.abs().min(448.0)) * 2f64.powi(7 - 1023);
    let code = (magnitude.to_bits() + (1 << 48)) >> 49;
    u8::from(value < 0.0) << 7 | code as u8
}

/// A bf16 matrix as codes, and a scale for each tile.
pub(super) fn quantize(matrix: Stored) -> [Stored; 2] {
    let Stored { name, shape, bytes, .. } = matrix;
    let values: Vec<f32> =
        bytemuck::pod_collect_to_vec::<_, bf16>(&bytes).into_iter().map(bf16::to_f32).collect();
    let tiles = vec![shape[0].div_ceil(TILE), shape[1].div_ceil(TILE)];
    let mut scales = vec![0f32; tiles[0] * tiles[1]];
    let mut codes = Vec::with_capacity(values.len());
    for (band, scales) in values.chunks(TILE * shape[1]).zip(scales.chunks_mut(tiles[1])) {
        for (at, value) in band.chunks(shape[1]).flat_map(|row| row.iter().enumerate()) {
            scales[at / TILE] = scales[at / TILE].max(value.abs() / 448.0);
        }
        let row_codes = |(at, value): (usize, &f32)| e4m3(value / scales[at / TILE]);
        codes.extend(band.chunks(shape[1]).flat_map(|row| row.iter().enumerate()).map(row_codes));
    }
    [
        Stored::f32(format!("{name}_scale_inv"), tiles, &scales),
        Stored { name, dtype: Dtype::F8_E4M3, shape, bytes: codes },
    ]
}

fn save_as_fp8(source: &Path, folder: &Path) {
    let bytes = fs::read(source.join("model.safetensors")).unwrap();
    let mut tensors = Vec::new();
    for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        let tensor =
            Stored { name, dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
        if tensor.name.ends_with("_proj.weight") {
            tensors.extend(quantize(tensor))
        } else {
            tensors.push(tensor)
        }
    }
    let mut config: Value = serde_json::from_slice(&fs::read(source.join("config.json")).unwrap()).unwrap();
    config["quantization_config"] = json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [TILE, TILE]});
    checkpoint::write(folder, &config, &tensors);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(source.join(name), folder.join(name)).unwrap();
    }
}

#[test]
fn smollm2_answers_from_an_fp8_checkpoint() {
    assert_eq!([448.0, 1.0, -0.001953125, 0.0].map(e4m3), [0x7E, 0x38, 0x81, 0]);
    let folder = scratch();
    save_as_fp8(&downloaded(SMOLLM2), folder.path());

    let on_cpu = piebald("run -n 7").model(&folder).option("-p", "What is the capital of France?").succeeds();
    assert_eq!(on_cpu.stdout, "The capital of France is Paris.\n");
    assert!(on_cpu.stderr.contains("fp8"), "{}", on_cpu.stderr);

    for mode in ["row", "tensor"] {
        let command = simulated(TWO_CARDS, "run --raw -n 2 --slice-types fp8_ue8m0,q4_k").model(&folder);
        let split = command.option("--split-mode", mode).option("-p", "The capital of France is").succeeds();
        assert_eq!(split.stdout, " Paris.\n", "{mode}");
        assert!(
            split.stderr.contains("fp8_ue8m0") && split.count("/devices/1/kernels") > 0,
            "{}",
            split.stderr
        );
    }
}
