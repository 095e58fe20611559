//! Conversion between types, on several threads.

use piebald::dtype::convert;

use super::*;

fn converted(
    from: DType,
    bytes: &[u8],
    to: DType,
    row_len: usize,
    importance: Option<&[f32]>,
) -> piebald::Result<Vec<u8>> {
    let mut out = vec![0xff; bytes.len() / from.row_bytes(row_len).unwrap() * to.row_bytes(row_len).unwrap()];
    convert(from, bytes, to, row_len, importance, &mut out).map(|()| out)
}

#[test]
fn every_pair_equals_decoding_then_encoding_on_any_number_of_threads() {
    // Pieces of work end in the middle of these rows, and the last group of 128 is short.
    let (rows, row_len) = (131, 768);
    let values: Vec<_> = gaussian(rows * row_len).iter().map(|value| 20.0 * value).collect();
    let importance: Vec<_> = values[..row_len].iter().map(|value| value * value).collect();
    let pools = [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for &from in DType::ALL {
        let mut bytes = vec![0; rows * from.row_bytes(row_len).unwrap()];
        encode_or_imitate(from, &values, row_len, &mut bytes).unwrap();
        let source = decoded(from, &bytes, row_len);
        for &to in DType::ALL {
            if from != to && !to.has_quantizer() {
                assert_refused(converted(from, &bytes, to, row_len, None), "has no quantiser");
                continue;
            }
            let expected =
                if from == to { &bytes } else { &encoded(to, &source, row_len, Some(&importance)) };
            for pool in &pools {
                let found = pool.install(|| converted(from, &bytes, to, row_len, Some(&importance))).unwrap();
                assert!(found == *expected, "{from} to {to} on {} threads", pool.current_num_threads());
            }
        }
    }
}

#[test]
fn ragged_fp8_rows_convert_both_ways() {
    let (values, row_len) = (gaussian(300 * 131), 131);
    let fp8 = converted(DType::F32, bytemuck::cast_slice(&values), DType::FP8, row_len, None).unwrap();
    assert!(fp8 == encoded(DType::FP8, &values, row_len, None));
    let widened = converted(DType::FP8, &fp8, DType::BF16, row_len, None).unwrap();
    assert!(widened == encoded(DType::BF16, &decoded(DType::FP8, &fp8, row_len), row_len, None));
}

#[test]
fn integers_do_not_pass_through_floats() {
    let wide = [(1_i64 << 24) + 1, i32::MAX.into(), -1, (1 << 32) + 300];
    let narrow = converted(DType::I64, bytemuck::cast_slice(&wide), DType::I32, 4, None).unwrap();
    assert_eq!(bytemuck::pod_collect_to_vec::<_, i32>(&narrow), [(1 << 24) + 1, i32::MAX, -1, 300]);
    let back = converted(DType::I32, &narrow, DType::I64, 4, None).unwrap();
    assert_eq!(bytemuck::pod_collect_to_vec::<_, i64>(&back), [wide[0], wide[1], -1, 300]);
    assert_eq!(converted(DType::I32, &narrow, DType::I8, 4, None).unwrap(), [1, 0xff, 0xff, 44]);
}

#[test]
fn the_first_value_that_cannot_be_quantized_is_named() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX] {
        let mut values = vec![1.0; 300 * 256];
        (values[140 * 256 + 9], values[299 * 256]) = (bad, bad);
        let bytes = bytemuck::cast_slice(&values);
        for to in quantized_types() {
            assert_refused(converted(DType::F32, bytes, to, 256, None), "row 140, column 9");
        }
        assert_eq!(converted(DType::F32, bytes, DType::F16, 256, None).is_err(), bad.is_finite());
    }
}

#[test]
fn whatever_is_not_refused_for_its_size_is_held() {
    let noise = gaussian(256);
    for to in quantized_types() {
        let usual = rms_error(&noise, &round_trip(to, &noise, 256, None), None);
        for exponent in 0..126 {
            let size = 2f32.powi(exponent);
            let values: Vec<_> = noise.iter().map(|value| value * size).collect();
            match converted(DType::F32, bytemuck::cast_slice(&values), to, 256, None) {
                Ok(bytes) => {
                    let error = rms_error(&values, &decoded(to, &bytes, 256), None) / f64::from(size);
                    assert!(error < 1.2 * usual, "{to} at {size:e}: {error}, usually {usual}");
                }
                Err(error) => assert!(size > 1e4, "{error}"),
            }
        }
    }
}
