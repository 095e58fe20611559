//! The types that are converted when they are read, against ggml's values.

use piebald::io::{Access, TensorFile};

use super::*;

fn file() -> TensorFile {
    TensorFile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/foreign.gguf"), Access::Map)
        .unwrap()
}

fn values(file: &TensorFile, name: &str) -> Vec<f32> {
    let tensor = file.tensor(name).unwrap();
    decoded(tensor.dtype().unwrap(), &tensor.data().unwrap(), tensor.shape()[0])
}

/// No value may be further off than `limit` times the greatest in its run of 32.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], limit: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.chunks(32).zip(expected.chunks(32)) {
        let peak = expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
        let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit * peak);
        assert!(is_close, "{what}: {found:?} for {expected:?}");
    }
}

const HALF_ROUNDING: f32 = 1.0 / 1024.0;
const NVFP4_ROUNDING: f32 = 1.0 / 120.0;

#[test]
fn each_keeps_its_values() {
    let file = file();
    for (name, target, limit) in [
        ("f64", DType::F32, 0.0),
        ("q8_1", DType::Q8_0, 0.0),
        ("q8_k", DType::Q8_0, HALF_ROUNDING),
        ("q1_0", DType::Q4_0, 0.0),
        ("q2_0", DType::Q4_0, 0.0),
        ("tq1_0", DType::Q2_K, 0.0),
        ("tq2_0", DType::Q2_K, 0.0),
        ("iq1_s", DType::Q4_K, HALF_ROUNDING),
        ("iq1_m", DType::Q6_K, 0.0),
        ("nvfp4", DType::Q8_0, NVFP4_ROUNDING),
    ] {
        let tensor = file.tensor(name).unwrap();
        assert_eq!(
            (tensor.type_name(), tensor.is_converted(), tensor.dtype().unwrap()),
            (name, true, target)
        );
        assert_close(&values(&file, name), &values(&file, &format!("{name}.values")), limit, name);
    }
}

#[test]
fn nvfp4_is_multiplied_by_the_factor_of_each_matrix() {
    let mut file = file();
    let (plain, factors) = (values(&file, "nvfp4.values"), values(&file, "experts.scale"));
    let fingerprint = file.fingerprint().unwrap();
    file.join_nvfp4_scales().unwrap();
    let expected: Vec<_> = plain.iter().enumerate().map(|(at, value)| value * factors[at / 256]).collect();
    assert_close(&values(&file, "experts.weight"), &expected, NVFP4_ROUNDING, "experts");
    assert!(file.get("experts.scale").is_none() && file.get("experts.input_scale").is_none());
    assert_ne!(file.fingerprint().unwrap(), fingerprint);
}

#[test]
fn a_factor_that_takes_a_scale_past_f16_is_an_error() {
    let (folder, original) = (crate::support::scratch(), file());
    let (mut bytes, factors) =
        (std::fs::read(original.path()).unwrap(), original.tensor("experts.scale").unwrap());
    let at =
        bytes.windows(factors.byte_len()).position(|found| *found == factors.data().unwrap()[..]).unwrap();
    bytes[at..at + 4].copy_from_slice(&1e20_f32.to_le_bytes());
    std::fs::write(folder.path().join("large.gguf"), bytes).unwrap();
    let mut file = TensorFile::open(folder.path(), Access::Map).unwrap();
    file.join_nvfp4_scales().unwrap();
    let error = file.tensor("experts.weight").unwrap().data().unwrap_err();
    assert!(error.to_string().contains("too large for q8_0"), "{error}");
}
