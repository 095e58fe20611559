//! Decoders, quantisers and conversion, against the fixtures of tools/fixtures/dtype.py.

mod convert;
mod foreign;
mod formats;
mod fp8;
mod quality;

use piebald::{
    DType,
    dtype::{decode, encode, encode_or_imitate},
};
use safetensors::SafeTensors;

fn fixture(name: &str) -> &'static [u8] {
    let file = SafeTensors::deserialize(include_bytes!("../../fixtures/dtype.safetensors")).unwrap();
    file.tensor(name).unwrap().data()
}

fn floats(name: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(fixture(name))
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn quantized_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized() && dtype.has_quantizer())
}

fn i_quants() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.has_quantizer())
}

fn ggml_block_types() -> impl Iterator<Item = DType> {
    quantized_types().filter(|dtype| dtype.ggml_id().is_some())
}

/// Standard normal numbers, by Box and Muller's method.
fn gaussian(len: usize) -> Vec<f32> {
    let uniform = |index: usize, seed| {
        (xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed) as f64 + 1.0) / 2f64.powi(64)
    };
    let sample = |i| (-2.0 * uniform(i, 0).ln()).sqrt() * (std::f64::consts::TAU * uniform(i, 1)).cos();
    (0..len).map(|index| sample(index) as f32).collect()
}

/// The output starts out dirty, so that a byte left unwritten shows.
fn encoded(dtype: DType, values: &[f32], row_len: usize, importance: Option<&[f32]>) -> Vec<u8> {
    let mut bytes = vec![0xff; values.len() / row_len * dtype.row_bytes(row_len).unwrap()];
    encode(dtype, values, row_len, importance, &mut bytes).unwrap();
    bytes
}

fn decoded(dtype: DType, bytes: &[u8], row_len: usize) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / dtype.row_bytes(row_len).unwrap() * row_len];
    decode(dtype, bytes, row_len, &mut values).unwrap();
    values
}

fn round_trip(dtype: DType, values: &[f32], row_len: usize, importance: Option<&[f32]>) -> Vec<f32> {
    decoded(dtype, &encoded(dtype, values, row_len, importance), row_len)
}

fn rms_error(values: &[f32], found: &[f32], importance: Option<&[f32]>) -> f64 {
    let (mut error, mut total) = (0.0, 0.0);
    for ((&value, &found), &weight) in
        values.iter().zip(found).zip(importance.unwrap_or(&[1.0]).iter().cycle())
    {
        error += f64::from(weight) * (f64::from(value) - f64::from(found)).powi(2);
        total += f64::from(weight);
    }
    (error / total).sqrt()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: piebald::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} should contain {words:?}");
}
