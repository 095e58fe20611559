//! Each op, written as its definition.

use super::{attention::attention, experts, recurrent, view::View};
use crate::graph::{BinaryOp, GluOp, NormKind, Op, Rope, RopeMode, UnaryOp};
use crate::{Result, dtype};

pub(super) fn compute(op: Op, sources: &[View], out: &View) -> Result<()> {
    let x = &sources[0];
    match op {
        Op::GetRows { first_row } => get_rows(x, &sources[1], first_row, out),
        Op::SetRows { first_row, .. } => set_rows(x, &sources[1], first_row, out),
        Op::MulMat => mul_mat(x, &sources[1], out),
        Op::MulMatId(op) => experts::mul_mat_id(op, sources, out),
        Op::TopKIndices { count } => experts::top_k_indices(x, count, out),
        Op::ExpertShares(routing) => experts::shares(routing, x, &sources[1], out),
        Op::Binary(op) => zip_rows(x, &sources[1], out, |a, b| binary(op, a, b)),
        Op::Scale { scale, bias } => map_rows(x, out, |row| {
            row.iter().map(|value| value * f64::from(scale) + f64::from(bias)).collect()
        }),
        Op::Clamp { min, max } => {
            map_rows(x, out, |row| row.iter().map(|value| value.clamp(min.into(), max.into())).collect())
        }
        Op::Unary(op) => map_rows(x, out, |row| row.iter().map(|&value| unary(op, value)).collect()),
        Op::Glu(op) => zip_rows(x, &sources[1], out, |gate, up| glu(op, gate, up)),
        Op::Norm { kind, eps } => map_rows(x, out, |row| norm(kind, eps.into(), row)),
        Op::SoftMax { scale } => soft_max(x, sources.get(1), scale.into(), out),
        Op::Rope(attributes) => rope(x, &sources[1], sources.get(2), attributes, out),
        Op::Attention(form) => attention(form, sources, out),
        Op::CausalConv { activation } => recurrent::causal_conv(sources, activation, out),
        Op::DeltaRule { scale } => recurrent::delta_rule(sources, scale.into(), out),
        Op::Hadamard { block } => map_rows(x, out, |row| row.chunks(block).flat_map(hadamard).collect()),
        Op::Copy => copy(x, out),
        Op::SumRows => map_rows(x, out, |row| vec![row.iter().sum()]),
        Op::Argmax => x.rows().try_for_each(|at| out.set_bytes(at, &argmax(&x.row(at)?).to_le_bytes())),
        Op::TopK { count, first, of_pairs } => map_rows(x, out, |row| top_k(row, count, first, of_pairs)),
    }
}

fn map_rows(x: &View, out: &View, map: impl Fn(&[f64]) -> Vec<f64>) -> Result<()> {
    x.rows().try_for_each(|at| out.set_row(at, map(&x.row(at)?)))
}

/// Combines elements of `a` and `b`, repeating `b` along every axis.
fn zip_rows(a: &View, b: &View, out: &View, combine: impl Fn(f64, f64) -> f64) -> Result<()> {
    a.rows().try_for_each(|at| {
        let (a, b) = (a.row(at)?, b.row(b.repeated(at))?);
        out.set_row(at, a.iter().zip(b.iter().cycle()).map(|(&a, &b)| combine(a, b)))
    })
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
    }
}

pub(super) fn unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Silu => x / (1.0 + (-x).exp()),
        UnaryOp::Gelu => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x);
            0.5 * x * (1.0 + inner.tanh())
        }
        UnaryOp::Relu => x.max(0.0),
        UnaryOp::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::GeluErf => x * normal_below(x),
    }
}

/// The chance that a standard normal number is below `x`: a half, plus the density times `x + x³/3 + x⁵/15 + …`.
fn normal_below(x: f64) -> f64 {
    if x.abs() > 8.0 {
        return f64::from(x > 0.0);
    }
    let (mut term, mut series) = (x, x);
    for odd in (3..300).step_by(2) {
        term *= x * x / f64::from(odd);
        series += term;
    }
    0.5 + series * (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt()
}

fn glu(op: GluOp, gate: f64, up: f64) -> f64 {
    match op {
        GluOp::SwiGlu => unary(UnaryOp::Silu, gate) * up,
        GluOp::GeGlu => unary(UnaryOp::Gelu, gate) * up,
        GluOp::GeGluErf => unary(UnaryOp::GeluErf, gate) * up,
        GluOp::ClampedSwiGlu => {
            let gate = gate.clamp(f64::NEG_INFINITY, 7.0);
            gate * unary(UnaryOp::Sigmoid, 1.702 * gate) * (up.clamp(-7.0, 7.0) + 1.0)
        }
    }
}

/// The row of a table of `rows` rows that `index` names, if any.
pub(super) fn row_named(index: i64, first_row: usize, rows: usize) -> Option<usize> {
    usize::try_from(index).ok()?.checked_sub(first_row).filter(|&row| row < rows)
}

fn get_rows(table: &View, indices: &View, first_row: usize, out: &View) -> Result<()> {
    for [a, b, _] in indices.rows() {
        for (i, index) in indices.integers([a, b, 0])?.into_iter().enumerate() {
            match row_named(index, first_row, table.shape[1]) {
                Some(row) if table.dtype == out.dtype => {
                    out.set_bytes([i, a, b], &table.bytes([row, a, b])?)?
                }
                Some(row) => out.set_row([i, a, b], table.row([row, a, b])?)?,
                None => out.set_bytes([i, a, b], &vec![0; out.row_bytes()])?,
            }
        }
    }
    Ok(())
}

fn set_rows(values: &View, indices: &View, first_row: usize, table: &View) -> Result<()> {
    for [i, a, b] in values.rows() {
        let index = indices.integers(indices.repeated([a, b, 0]))?[i];
        if let Some(row) = row_named(index, first_row, table.shape[1]) {
            let values: Vec<f32> = values.row([i, a, b])?.into_iter().map(|value| value as f32).collect();
            let mut bytes = vec![0; table.row_bytes()];
            dtype::encode(table.dtype, &values, table.shape[0], None, &mut bytes)?;
            dtype::mark_overflow(table.dtype, &values, &mut bytes);
            table.set_bytes([row, a, b], &bytes)?;
        }
    }
    Ok(())
}

fn mul_mat(w: &View, x: &View, out: &View) -> Result<()> {
    for [_, a, b] in x.rows().filter(|at| at[0] == 0) {
        let columns = (0..x.shape[1]).map(|n| x.row([n, a, b])).collect::<Result<Vec<_>>>()?;
        let mut products = vec![Vec::new(); columns.len()];
        for m in 0..w.shape[1] {
            let row = w.row([m, a / (x.shape[2] / w.shape[2]), b / (x.shape[3] / w.shape[3])])?;
            products.iter_mut().zip(&columns).for_each(|(product, column)| product.push(dot(&row, column)));
        }
        products.into_iter().enumerate().try_for_each(|(n, product)| out.set_row([n, a, b], product))?;
    }
    Ok(())
}

fn norm(kind: NormKind, eps: f64, row: &[f64]) -> Vec<f64> {
    let len = row.len() as f64;
    let divided = |length: f64| row.iter().map(|value| value / length).collect();
    let mean = match kind {
        NormKind::Layer => row.iter().sum::<f64>() / len,
        NormKind::Rms => 0.0,
        NormKind::L2 => return divided(dot(row, row).sqrt().max(eps)),
        NormKind::SmoothL2 => return divided((dot(row, row) + eps).sqrt()),
    };
    let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / len;
    row.iter().map(|value| (value - mean) / (variance + eps).sqrt()).collect()
}

fn hadamard(run: &[f64]) -> impl Iterator<Item = f64> {
    let sign = |i: usize, j: usize| if (i & j).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
    let len = run.len();
    (0..len).map(move |i| (0..len).map(|j| sign(i, j) * run[j]).sum::<f64>() / (len as f64).sqrt())
}

pub(super) fn probabilities(scores: &[f64]) -> Vec<f64> {
    if scores.iter().all(|&score| score == f64::NEG_INFINITY) {
        return vec![0.0; scores.len()];
    }
    let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - greatest).exp()).sum();
    scores.iter().map(|score| (score - greatest).exp() / total).collect()
}

pub(super) fn mask_row(mask: Option<&View>, at: [usize; 3], len: usize) -> Result<Vec<f64>> {
    mask.map_or_else(|| Ok(vec![0.0; len]), |mask| mask.row(mask.repeated(at)))
}

fn soft_max(x: &View, mask: Option<&View>, scale: f64, out: &View) -> Result<()> {
    x.rows().try_for_each(|at| {
        let mask = mask_row(mask, at, x.shape[0])?;
        let scores: Vec<_> = x.row(at)?.iter().zip(mask).map(|(x, mask)| x * scale + mask).collect();
        out.set_row(at, probabilities(&scores))
    })
}

fn rope(x: &View, positions: &View, factors: Option<&View>, rope: Rope, out: &View) -> Result<()> {
    let pairs = rope.dims / 2;
    let positions = positions.rows().map(|at| positions.integers(at)).collect::<Result<Vec<_>>>()?;
    let factors = factors.map_or_else(|| Ok(vec![1.0; pairs]), |factors| factors.row([0; 3]))?;
    x.rows().try_for_each(|at| {
        let mut head = x.row(at)?;
        for (pair, factor) in factors.iter().enumerate() {
            let frequency = f64::from(rope.base).powf(-(pair as f64) / pairs as f64) / factor;
            let position = positions[rope.position_of(pair)][at[1]];
            let (sin, cos) = (position as f64 * f64::from(rope.freq_scale) * frequency).sin_cos();
            let (i, j) = match rope.mode {
                RopeMode::Normal => (2 * pair, 2 * pair + 1),
                RopeMode::Neox => (pair, pair + pairs),
            };
            let (a, b) = (head[i] * f64::from(rope.magnitude), head[j] * f64::from(rope.magnitude));
            (head[i], head[j]) = (a * cos - b * sin, a * sin + b * cos);
        }
        out.set_row(at, head)
    })
}

/// Takes rows in the groups that FP8 shares its scales among.
fn copy(x: &View, out: &View) -> Result<()> {
    let mut rows = x.rows().peekable();
    while rows.peek().is_some() {
        let group: Vec<_> = rows.by_ref().take(dtype::fp8::TILE).collect();
        let from = group.iter().map(|&at| x.bytes(at)).collect::<Result<Vec<_>>>()?.concat();
        let mut to = vec![0; group.len() * out.row_bytes()];
        if x.dtype == out.dtype {
            to = from;
        } else if x.dtype.is_integer() && out.dtype.is_integer() {
            for (to, from) in to.chunks_mut(out.dtype.block_bytes()).zip(from.chunks(x.dtype.block_bytes())) {
                let sign = if from[from.len() - 1] >= 0x80 { 0xff } else { 0 };
                to.iter_mut()
                    .enumerate()
                    .for_each(|(index, byte)| *byte = from.get(index).copied().unwrap_or(sign));
            }
        } else {
            let mut values = vec![0.0; group.len() * x.shape[0]];
            dtype::decode(x.dtype, &from, x.shape[0], &mut values)?;
            dtype::encode(out.dtype, &values, x.shape[0], None, &mut to)?;
        }
        group.into_iter().zip(to.chunks(out.row_bytes())).try_for_each(|(at, row)| out.set_bytes(at, row))?;
    }
    Ok(())
}

fn argmax(row: &[f64]) -> i32 {
    let numbers = (0..row.len()).filter(|&i| !row[i].is_nan());
    numbers.reduce(|best, i| if row[i] > row[best] { i } else { best }).map_or(-1, |best| best as i32)
}

pub(super) fn top_k(row: &[f64], count: usize, first: usize, of_pairs: bool) -> Vec<f64> {
    let mut pairs: Vec<[f64; 2]> = match of_pairs {
        true => row.as_chunks().0.to_vec(),
        false => row.iter().zip(first..).map(|(&value, index)| [value, index as f64]).collect(),
    };
    pairs.sort_by(|[a, a_index], [b, b_index]| {
        let by_value = b.partial_cmp(a).unwrap_or(b.is_nan().cmp(&a.is_nan()));
        by_value.then(a_index.total_cmp(b_index))
    });
    pairs[..count].concat()
}
