//! Byte layouts, rounding, and the checks on sizes.

use super::*;

#[test]
fn decoders_match_gguf_and_numpy_to_the_bit_at_any_alignment() {
    for dtype in ggml_block_types().chain(i_quants()).chain([DType::F16, DType::BF16]) {
        let expected = floats(&format!("{dtype}.values"));
        for padding in 0..4 {
            let bytes = [&vec![0; padding], fixture(&format!("{dtype}.bytes"))].concat();
            assert_eq!(bits(&decoded(dtype, &bytes[padding..], expected.len())), bits(&expected), "{dtype}");
        }
    }
}

#[test]
fn q8_0_and_the_short_floats_round_as_gguf_and_numpy_do() {
    for dtype in [DType::Q8_0, DType::F16, DType::BF16] {
        let values = floats(&format!("{dtype}.input"));
        assert_eq!(
            encoded(dtype, &values, values.len(), None),
            fixture(&format!("{dtype}.output")),
            "{dtype}"
        );
    }
}

#[test]
fn integers_truncate_and_saturate() {
    let values = [-1.9, 2.9, 300.0, -70000.0, f32::NAN];
    assert_eq!(encoded(DType::I16, &values[..2], 2, None), [0xff, 0xff, 2, 0]);
    assert_eq!(round_trip(DType::I8, &values, 5, None), [-1.0, 2.0, 127.0, -128.0, 0.0]);
    assert_eq!(round_trip(DType::I16, &values, 5, None), [-1.0, 2.0, 300.0, -32768.0, 0.0]);
    for dtype in [DType::I32, DType::I64] {
        assert_eq!(round_trip(dtype, &values, 5, None), [-1.0, 2.0, 300.0, -70000.0, 0.0]);
    }
}

#[test]
fn values_that_are_not_finite_spoil_no_other_block() {
    let clean = gaussian(512);
    for dtype in quantized_types() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut values = clean.clone();
            values[3] = bad;
            let (found, rest) = (round_trip(dtype, &values, 512, None), dtype.block_len());
            assert_eq!(found[rest..], round_trip(dtype, &clean, 512, None)[rest..], "{dtype}");
            if dtype == DType::Q8_0 || dtype.is_fp8() {
                assert!(!found[3].is_finite(), "{dtype} hid {bad} as {}", found[3]);
            }
        }
    }
}

#[test]
fn empty_matrices_are_fine() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.has_quantizer()) {
        for row_len in [0, 256] {
            encode(dtype, &[], row_len, None, &mut []).unwrap();
            decode(dtype, &[], row_len, &mut []).unwrap();
            piebald::dtype::convert(DType::F16, &[], dtype, row_len, None, &mut []).unwrap();
        }
    }
}

#[test]
fn wrong_sizes_and_weights_are_named() {
    let q8_0 = |importance: &[f32]| encode(DType::Q8_0, &[0.0; 32], 32, Some(importance), &mut [0; 34]);
    assert_refused(q8_0(&[1.0; 31]), "31 importance weights for rows of 32");
    for bad in [-1.0, f32::NAN, f32::INFINITY] {
        let mut importance = [1.0; 32];
        importance[7] = bad;
        assert_refused(q8_0(&importance), "importance of column 7");
    }
    assert_refused(encode(DType::Q4_K, &[0.0; 576], 576, None, &mut []), "256 values, not 576; q5_0 can");
    assert_refused(decode(DType::Q8_0, &[0; 35], 32, &mut [0.0; 32]), "35 bytes aren't whole rows");
    assert_refused(decode(DType::Q8_0, &[0; 68], 32, &mut [0.0; 32]), "has 2 rows of 32 values, but");
    assert_refused(decode(DType::F16, &[0; 2], 0, &mut []), "2 bytes aren't whole rows of 0");
    assert_refused(decode(DType::FP8, &[], usize::MAX, &mut []), "too long");
}

#[test]
fn a_type_without_a_quantiser_is_only_imitated() {
    let values: Vec<_> = gaussian(512).iter().enumerate().map(|(at, x)| x * [0.02, 7.0][at / 256]).collect();
    for dtype in i_quants() {
        let mut bytes = vec![0; 2 * dtype.block_bytes()];
        assert_refused(encode(dtype, &values, 512, None, &mut bytes), &format!("{dtype} has no quantiser"));
        encode_or_imitate(dtype, &values, 512, &mut bytes).unwrap();
        for (found, values) in decoded(dtype, &bytes, 512).chunks(256).zip(values.chunks(256)) {
            let ratio = rms_error(found, &[0.0; 256], None) / rms_error(values, &[0.0; 256], None);
            assert!((ratio - 1.0).abs() < 0.01, "{dtype}: {ratio}");
        }
    }
}
