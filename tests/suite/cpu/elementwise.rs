use piebald::{Context, DType, GluOp, Rope, RopeMode, UnaryOp};

use super::{Case, cpu};

#[test]
fn activations_are_accurate_over_the_whole_range() {
    const SPECIAL: [f32; 8] = [0.0, 1e-20, -1e-3, 1e4, -1e4, f32::MAX, f32::INFINITY, f32::NAN];
    use UnaryOp::*;
    for op in [Silu, Gelu, Relu, Sigmoid, Tanh, Exp, Log, Sqrt, GeluErf] {
        let mut case = Case::new();
        let x = case.input(DType::F32, [4001], |i| {
            SPECIAL.get(i).copied().unwrap_or((i as f32 / 400.0 - 5.0).powi(3))
        });
        let out = case.graph.unary(op, x).unwrap();
        let (relative, absolute) = match op {
            // Its tail cancels in the reference, and magnifies the rounding of its argument here.
            Gelu => (5e-6, 1e-12),
            GeluErf => (1e-6, 3e-7),
            _ => (1e-6, 1e-35),
        };
        case.check_each(out, relative, absolute, &format!("{op:?}"));
    }
}

#[test]
fn the_reference_has_the_known_values_of_the_exact_gelu_and_the_clamped_swiglu() {
    let mut case = Case::new();
    let gate = case.input(DType::F32, [4], |i| [1.0, -2.0, 9.0, -5.0][i]);
    let up = case.input(DType::F32, [4], |i| [-9.0, 0.5, 9.0, 1.0][i]);
    let gelu = case.graph.unary(UnaryOp::GeluErf, gate).unwrap();
    let glu = case.graph.glu(GluOp::ClampedSwiGlu, gate, up).unwrap();
    for (out, wanted) in [
        (gelu, [8.41345e-01, -4.55003e-02, 9.00000e+00, -1.43326e-06]),
        (glu, [-5.07477e+00, -9.65121e-02, 5.59996e+01, -2.01403e-03]),
    ] {
        let got = case.run(&Context::open("ref").unwrap(), out);
        assert!(got.iter().zip(wanted).all(|(got, wanted)| (got / wanted - 1.0f32).abs() < 1e-5), "{got:?}");
    }
}

#[test]
fn padding_is_zero_whatever_it_surrounds() {
    let mut case = Case::new();
    let x = case.input(DType::F16, [2, 2], |i| [f32::NEG_INFINITY, 2.0, 3.0, 4.0][i]);
    let padded = case.graph.pad(x, [1, 0, 0, 0], [2, 1, 0, 0]).unwrap();
    assert_eq!(case.graph.shape(padded).unwrap(), [5, 3].into());
    let out = case.graph.cast(padded, DType::F32).unwrap();
    let wanted = [[0.0, f32::NEG_INFINITY, 2.0, 0.0, 0.0], [0.0, 3.0, 4.0, 0.0, 0.0], [0.0; 5]];
    assert_eq!(case.run(&cpu(1, None), out), wanted.as_flattened());
    assert!(case.graph.pad(x, [usize::MAX; 4], [0; 4]).is_err());
}

#[test]
fn a_clamp_needs_its_bounds_in_order() {
    let mut case = Case::new();
    let x = case.input(DType::F32, [3], |i| [-5.0, 0.5, f32::INFINITY][i]);
    assert!(case.graph.clamp(x, 1.0, 0.0).is_err() && case.graph.clamp(x, f32::NAN, 0.0).is_err());
    let out = case.graph.clamp(x, f32::NEG_INFINITY, 1.0).unwrap();
    assert_eq!(case.run(&cpu(1, None), out), [-5.0, 0.5, 1.0]);
}

#[test]
fn norms_survive_huge_values_and_a_large_mean() {
    let mut case = Case::new();
    let x =
        case.input(DType::F32, [77, 3], |i| [1e25 * (i as f32).sin(), 1e4 + (i as f32).sin(), 0.0][i / 77]);
    for out in [case.graph.norm(x, 1e-5).unwrap(), case.graph.rms_norm(x, 1e-5).unwrap()] {
        case.check_each(out, 1e-6, 1e-6, "norm");
    }
}

#[test]
fn rope_loses_nothing_at_late_positions() {
    for (mode, dims) in [(RopeMode::Normal, 70), (RopeMode::Neox, 70), (RopeMode::Neox, 22)] {
        let mut case = Case::new();
        let x = case.normal(DType::F32, [70, 3, 4, 2]);
        let positions = case.input(DType::I32, [4], |token| [0.0, -3.0, 977.0, 8_000_001.0][token]);
        let factors = case.input(DType::F32, [dims / 2], |pair| 1.0 + pair as f32 / 3.0);
        let mut rope = Rope::new(mode, dims, 5e5);
        (rope.freq_scale, rope.magnitude) = (0.3, 1.2);
        for factors in [None, Some(factors)] {
            let out = case.graph.rope(x, positions, factors, rope).unwrap();
            case.check_each(out, 0.0, 2e-6, "rope");
        }
    }
}

#[test]
fn soft_max_and_argmax_treat_infinities_and_nan_as_the_reference_does() {
    let mut case = Case::new();
    let x = case.input(DType::F32, [37, 5], |i| match (i / 37, i % 37) {
        (0, _) | (1, 1..) => f32::NEG_INFINITY,
        (1, 0) | (2, _) => f32::NAN,
        (3, column) => (column % 20) as f32 * 30.0,
        (_, column) => column as f32 / 7.0,
    });
    let out = case.graph.soft_max(x, None, 0.5).unwrap();
    case.check_each(out, 1e-6, 1e-35, "soft_max");
    let indices = case.graph.argmax(x).unwrap();
    let out = case.graph.cast(indices, DType::F32).unwrap();
    case.check_each(out, 0.0, 0.0, "argmax");
}

#[test]
fn rows_longer_than_a_copys_patch_are_converted_whole() {
    const LEN: usize = 2 * 8192 + 256;
    for dtype in [DType::F32, DType::F16, DType::I32, DType::Q4_K, DType::FP8] {
        let mut case = Case::new();
        let x = case.input(DType::F32, [3, LEN], |i| 50.0 * (i as f32).sin());
        let graph = &mut case.graph;
        let strided = graph.transpose(x).unwrap();
        let cast = graph.cast(strided, dtype).unwrap();
        let back = graph.cast(cast, DType::F32).unwrap();
        let out = graph.contiguous(back).unwrap();
        case.check_each(out, 0.0, 0.0, dtype.name());
    }
}
