//! Element-wise kernels and reductions, as plain loops without branches that the compiler vectorises for each
//! instruction set. [`Kernels`](super::Kernels) says what each does.

#![allow(clippy::extra_unused_type_parameters, reason = "every kernel is called with its instruction set")]

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use crate::graph::{BinaryOp, GluOp, NormKind, RopeMode, UnaryOp};
use crate::simd::Floats;

/// The independent sums that a reduction keeps.
const LANES: usize = 16;

#[inline(always)]
pub(super) fn mul_add<S: Floats>(a: f32, b: f32, c: f32) -> f32 {
    if S::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
}

/// Coefficients run from the highest power down.
#[inline(always)]
fn polynomial<S: Floats, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut value = coefficients[0];
    for &coefficient in &coefficients[1..] {
        value = mul_add::<S>(value, x, coefficient);
    }
    value
}

/// Within 3e-7 of the true value, relatively. It gives 0 below -87 and infinity above 88.
#[inline(always)]
fn exp<S: Floats>(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number plus the exponent bias in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let within = if x < -87.0 { 0.0 } else { x };
    let rounded = mul_add::<S>(within, LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = mul_add::<S>(power, -LN_2[1], mul_add::<S>(power, -LN_2[0], within));
    let series = polynomial::<S, _>(rest, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let value = series * f32::from_bits(rounded.to_bits() << 23);
    match x {
        ..-87.0 => 0.0,
        88.0.. => f32::INFINITY,
        _ => value,
    }
}

#[inline(always)]
fn activate<S: Floats>(op: UnaryOp, x: f32) -> f32 {
    match op {
        UnaryOp::Silu => x / (1.0 + exp::<S>(-x)),
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        UnaryOp::Gelu => {
            x / (1.0 + exp::<S>(-2.0 * FRAC_2_PI.sqrt() * x * mul_add::<S>(0.044715 * x, x, 1.0)))
        }
        UnaryOp::Relu => x.max(0.0),
        UnaryOp::Softplus => x.max(0.0) + exp::<S>(-x.abs()).ln_1p(),
        UnaryOp::Sigmoid => 1.0 / (1.0 + exp::<S>(-x)),
        UnaryOp::Tanh => {
            // Near zero the closed form cancels.
            let series =
                x * polynomial::<S, _>(x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
            let closed = 1.0 - 2.0 / (exp::<S>(2.0 * x) + 1.0);
            if x.abs() < 0.3 { series } else { closed }
        }
        // The square reaches both ends of the range of `f32`, which `exp` doesn't.
        UnaryOp::Exp => {
            let root = exp::<S>(0.5 * x);
            root * root
        }
        UnaryOp::Log => x.ln(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::GeluErf => {
            // The normal distribution's tail to within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
            const TAIL: [f32; 6] = [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53, 0.0];
            let density = 0.5 * FRAC_2_PI.sqrt() * exp::<S>(-0.5 * x * x);
            let tail = density * polynomial::<S, _>(1.0 / mul_add::<S>(0.231_641_9, x.abs(), 1.0), TAIL);
            x * if x < 0.0 { tail } else { 1.0 - tail }
        }
    }
}

#[inline(always)]
fn glu<S: Floats>(op: GluOp, gate: f32, up: f32) -> f32 {
    match op {
        GluOp::SwiGlu => activate::<S>(UnaryOp::Silu, gate) * up,
        GluOp::GeGlu => activate::<S>(UnaryOp::Gelu, gate) * up,
        GluOp::GeGluErf => activate::<S>(UnaryOp::GeluErf, gate) * up,
        GluOp::ClampedSwiGlu => {
            let gate = gate.clamp(f32::NEG_INFINITY, 7.0);
            gate / (1.0 + exp::<S>(-1.702 * gate)) * (up.clamp(-7.0, 7.0) + 1.0)
        }
    }
}

/// Runs a body with `$op` as a constant, so that each variant gets a loop of its own.
macro_rules! specialized {
    ($op:ident: $($variant:path),* => $body:block) => {
        match $op {
            $($variant => {
                let $op = $variant;
                $body
            })*
        }
    };
}

#[inline(always)]
pub(super) fn unary<S: Floats>(op: UnaryOp, x: &[f32], out: &mut [f32]) {
    use UnaryOp::*;
    specialized!(op: Silu, Gelu, Relu, Sigmoid, Tanh, Softplus, Exp, Log, Sqrt, GeluErf => {
        for (out, &x) in out.iter_mut().zip(x) {
            *out = activate::<S>(op, x);
        }
    })
}

#[inline(always)]
pub(super) fn gated<S: Floats>(op: GluOp, gate: &[f32], up: &[f32], out: &mut [f32]) {
    specialized!(op: GluOp::SwiGlu, GluOp::GeGlu, GluOp::GeGluErf, GluOp::ClampedSwiGlu => {
        for ((out, &gate), &up) in out.iter_mut().zip(gate).zip(up) {
            *out = glu::<S>(op, gate, up);
        }
    })
}

#[inline(always)]
pub(super) fn binary<S: Floats>(op: BinaryOp, a: &[f32], b: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn apply(op: BinaryOp, a: f32, b: f32) -> f32 {
        match op {
            BinaryOp::Add => a + b,
            BinaryOp::Sub => a - b,
            BinaryOp::Mul => a * b,
            BinaryOp::Div => a / b,
        }
    }
    specialized!(op: BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Div => {
        if let [b] = *b {
            for (out, &a) in out.iter_mut().zip(a) {
                *out = apply(op, a, b);
            }
            return;
        }
        for (out, a) in out.chunks_mut(b.len()).zip(a.chunks(b.len())) {
            for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                *out = apply(op, a, b);
            }
        }
    })
}

#[inline(always)]
pub(super) fn add<S: Floats>(x: &[f32], factor: f32, out: &mut [f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = mul_add::<S>(*x, factor, *out);
    }
}

#[inline(always)]
pub(super) fn scale<S: Floats>(x: &mut [f32], scale: f32, bias: f32) {
    for x in x {
        *x = mul_add::<S>(*x, scale, bias);
    }
}

/// Combines lanes by halves, which takes four steps where going through them takes sixteen.
#[inline(always)]
fn fold<T: Copy>(mut lanes: [T; LANES], combine: impl Fn(T, T) -> T) -> T {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[half + lane]);
        }
    }
    lanes[0]
}

/// The sum of `(x - center)`, squared if `SQUARE`. In `f64` no square of an `f32` overflows.
#[inline(always)]
fn moment<const SQUARE: bool>(x: &[f32], center: f64) -> f64 {
    let term = |x: f32| if SQUARE { (f64::from(x) - center) * (f64::from(x) - center) } else { f64::from(x) };
    let (chunks, rest) = x.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        for (sum, &x) in sums.iter_mut().zip(chunk) {
            *sum += term(x);
        }
    }
    fold(sums, |a, b| a + b) + rest.iter().map(|&x| term(x)).sum::<f64>()
}

#[inline(always)]
pub(super) fn sum<S: Floats>(x: &[f32]) -> f64 {
    moment::<false>(x, 0.0)
}

#[inline(always)]
pub(super) fn norm<S: Floats>(kind: NormKind, eps: f32, x: &[f32], weight: Option<&[f32]>, out: &mut [f32]) {
    let len = x.len() as f64;
    let mean = match kind {
        NormKind::Layer => sum::<S>(x) / len,
        NormKind::Rms | NormKind::L2 | NormKind::SmoothL2 => 0.0,
    };
    let (squares, eps) = (moment::<true>(x, mean), f64::from(eps));
    let size = match kind {
        NormKind::Layer | NormKind::Rms => (squares / len + eps).sqrt(),
        NormKind::L2 => squares.sqrt().max(eps),
        NormKind::SmoothL2 => (squares + eps).sqrt(),
    };
    let scale = size.recip() as f32;
    // The mean in two parts, as it may dwarf the deviations.
    let (coarse, fine) = (mean as f32, (mean - f64::from(mean as f32)) as f32);
    for (out, x) in out.iter_mut().zip(x) {
        *out = (x - coarse - fine) * scale;
    }
    for (out, weight) in out.iter_mut().zip(weight.unwrap_or_default()) {
        *out *= weight;
    }
}

/// Unlike `f32::max`, one instruction. It ignores a NaN in `x`.
#[inline(always)]
fn greater(so_far: f32, x: f32) -> f32 {
    if x > so_far { x } else { so_far }
}

#[inline(always)]
pub(super) fn max<S: Floats>(x: &[f32]) -> f32 {
    let (chunks, rest) = x.as_chunks::<LANES>();
    let mut greatest = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for (greatest, &x) in greatest.iter_mut().zip(chunk) {
            *greatest = greater(*greatest, x);
        }
    }
    rest.iter().copied().fold(fold(greatest, greater), greater)
}

/// `exp(score - greatest)`, which is 0 even if both are minus infinity.
#[inline(always)]
fn weight<S: Floats>(score: f32, greatest: f32) -> f32 {
    exp::<S>(score - greater(f32::MIN, greatest))
}

#[inline(always)]
pub(super) fn exponentiate<S: Floats>(scores: &mut [f32], greatest: f32) -> f32 {
    for score in scores.iter_mut() {
        *score = weight::<S>(*score, greatest);
    }
    sum::<S>(scores) as f32
}

#[inline(always)]
pub(super) unsafe fn soften_tile<S: Floats>(
    scores: &mut [f32],
    greatest: &mut [f32],
    totals: &mut [f32],
    sums: &mut [f32],
) {
    let tokens = 2 * S::LANES;
    // Local copies stay in registers.
    let mut locals = [[0.0; 32]; 3];
    let [new, factors, new_totals] = locals.each_mut().map(|lanes| &mut lanes[..tokens]);
    new.copy_from_slice(greatest);
    for scores in scores.chunks_exact(tokens) {
        for (new, &score) in new.iter_mut().zip(scores) {
            *new = greater(*new, score);
        }
    }
    for lane in 0..tokens {
        factors[lane] = weight::<S>(greatest[lane], new[lane]);
        new_totals[lane] = totals[lane] * factors[lane];
    }
    for scores in scores.chunks_exact_mut(tokens) {
        for lane in 0..tokens {
            scores[lane] = weight::<S>(scores[lane], new[lane]);
            new_totals[lane] += scores[lane];
        }
    }
    // In explicit vectors: with AVX-512 the compiler would vectorise across the rows, with gathers and scatters.
    for sums in sums.chunks_exact_mut(tokens) {
        for lane in [0, S::LANES] {
            // SAFETY: the caller vouches for the instructions, and both slices hold two vectors.
            unsafe {
                let at = sums.as_mut_ptr().add(lane);
                S::store(at, S::mul(S::load(at), S::load(factors.as_ptr().add(lane))));
            }
        }
    }
    greatest.copy_from_slice(new);
    totals.copy_from_slice(new_totals);
}

#[inline(always)]
pub(super) fn sin_cos<S: Floats>(
    position: f64,
    turns: &[f64],
    factors: &[f32],
    magnitude: f32,
    [sines, cosines]: [&mut [f32]; 2],
) {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    for (((sine, cosine), turns), &factor) in sines.iter_mut().zip(cosines).zip(turns).zip(factors) {
        // The angle is reduced in `f64`, so that late positions lose nothing.
        let quarters = 4.0 * position * turns / f64::from(factor);
        let rounded = quarters + ROUNDER;
        let x = ((quarters - (rounded - ROUNDER)) * std::f64::consts::FRAC_PI_2) as f32;
        let sin =
            x * polynomial::<S, _>(x * x, [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0]);
        let cos = polynomial::<S, _>(x * x, [1.0 / 40320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
        let quadrant = rounded.to_bits() as u32;
        let (sin, cos) = if quadrant & 1 == 0 { (sin, cos) } else { (cos, -sin) };
        let magnitude = if quadrant & 2 == 0 { magnitude } else { -magnitude };
        (*sine, *cosine) = (sin * magnitude, cos * magnitude);
    }
}

#[inline(always)]
pub(super) fn rotate<S: Floats>(mode: RopeMode, sin: &[f32], cos: &[f32], x: &[f32], out: &mut [f32]) {
    let pairs = sin.len();
    let (cos, (x, passed), (out, rest)) = (&cos[..pairs], x.split_at(2 * pairs), out.split_at_mut(2 * pairs));
    let turn = |a: f32, b: f32, pair: usize| [a * cos[pair] - b * sin[pair], a * sin[pair] + b * cos[pair]];
    match mode {
        RopeMode::Normal => {
            let (x, out) = (&x.as_chunks::<2>().0[..pairs], &mut out.as_chunks_mut().0[..pairs]);
            for pair in 0..pairs {
                out[pair] = turn(x[pair][0], x[pair][1], pair);
            }
        }
        RopeMode::Neox => {
            let (first, second) = out.split_at_mut(pairs);
            for pair in 0..pairs {
                [first[pair], second[pair]] = turn(x[pair], x[pairs + pair], pair);
            }
        }
    }
    rest.copy_from_slice(passed);
}
