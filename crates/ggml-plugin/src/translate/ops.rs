//! What each of ggml's ops is in piebald's terms.

use piebald::{BinaryOp, DType, NodeId, Result};

use super::flow::Read;
use super::window::Window;
use super::{Translator, dtype_of, unsupported};
use crate::snapshot::Step;

/// The hint that a matmul's matrix is that of a Hadamard transform.
const IS_HADAMARD: i32 = 1;
/// The longest run that piebald transforms.
const MAX_HADAMARD: usize = 256;

impl Translator<'_> {
    /// Gives a new node with the step's result, or its destination if that has been written. Gives nothing if the
    /// result is there only in parts, or another step stands for this one.
    pub(super) fn compute(&mut self, step: &Step) -> Result<Option<NodeId>> {
        check_result_type(step)?;
        if self.residents.has_absorbed(self.now) {
            return Ok(None);
        }
        match step.op {
            "ARGSORT" => return self.argsort(step),
            "GATED_DELTA_NET" => return self.delta_net(step),
            "SSM_CONV" | "SILU" if self.residents.updates(self.now) => self.resident_convolution(),
            "SSM_CONV" => self.convolution(step),
            "CPY" | "CONT" | "DUP" => self.copy(step),
            "CONCAT" => self.concat(step),
            "REPEAT" => self.repeat(step),
            "PAD" => self.pad(step),
            "GET_ROWS" => {
                let [table, indices] = self.sources(step, 0)?;
                self.find_resident()?;
                self.shares_among_all()?.map_or_else(|| self.graph.get_rows(table, indices), Ok)
            }
            "SET_ROWS" => {
                let [values, indices, _] = self.sources(step, 0)?;
                let table = self.destination(self.now)?;
                self.graph.set_rows(table, values, indices).map(|_| table)
            }
            "MUL_MAT" => self.mul_mat(step),
            "MUL_MAT_ID" => self.mul_mat_id(step),
            "ADD_ID" => self.add_id(step),
            "TOP_K" => self.top_k(step),
            "ADD" => self.binary(step, BinaryOp::Add, Self::mixed_experts),
            "SUB" => self.binary(step, BinaryOp::Sub, |_| Ok(None)),
            "MUL" => self.binary(step, BinaryOp::Mul, Self::gated_by_silu),
            "DIV" => self.binary(step, BinaryOp::Div, Self::normalised_shares),
            "NORM" => {
                let [x] = self.sources(step, 1)?;
                self.graph.norm(x, step.float_param(0))
            }
            "RMS_NORM" => {
                let [x] = self.sources(step, 1)?;
                self.graph.rms_norm(x, step.float_param(0))
            }
            "L2_NORM" => {
                let [x] = self.sources(step, 1)?;
                self.graph.l2_norm(x, step.float_param(0))
            }
            "SUM_ROWS" => {
                let [x] = self.sources(step, 0)?;
                self.graph.sum_rows(x)
            }
            "MEAN" => {
                let [x] = self.sources(step, 0)?;
                let sums = self.graph.sum_rows(x)?;
                self.graph.scale(sums, (self.graph.shape(x)?[0] as f32).recip(), 0.0)
            }
            "ARGMAX" => {
                let [x] = self.sources(step, 0)?;
                self.graph.argmax(x)
            }
            "ARANGE" => {
                check_known(step, 0, 3)?;
                let values = self.constant("range", &step.range())?;
                self.graph.contiguous(values)
            }
            "FILL" => self.fill(step),
            "SET" => self.patch(step, false),
            "ACC" => self.patch(step, true),
            "SOFT_MAX" => self.soft_max(step),
            "ROPE" => self.rope(step),
            "FLASH_ATTN_EXT" => self.attention(step),
            _ => self.elementwise(step),
        }
        .map(Some)
    }

    /// The current step's sources, if it has exactly `N`, and no more than `params` parameters.
    pub(super) fn sources<const N: usize>(&mut self, step: &Step, params: usize) -> Result<[NodeId; N]> {
        check_known(step, N, params)?;
        self.required()
    }

    /// Its first `N` sources.
    pub(super) fn required<const N: usize>(&mut self) -> Result<[NodeId; N]> {
        self.all(std::array::from_fn(|index| self.read(index)))
    }

    pub(super) fn all<const N: usize>(&mut self, reads: [Read; N]) -> Result<[NodeId; N]> {
        let nodes = reads.into_iter().map(|read| self.source(read)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| nodes[index]))
    }

    pub(super) fn optional(&mut self, index: usize) -> Result<Option<NodeId>> {
        let read = self.read(index);
        self.flow.operand(read).map(|_| self.source(read)).transpose()
    }

    /// `shortcut` gives the result in a better way, if the step is the end of a pattern.
    fn binary(
        &mut self,
        step: &Step,
        op: BinaryOp,
        shortcut: fn(&mut Self) -> Result<Option<NodeId>>,
    ) -> Result<NodeId> {
        let [a, b] = self.sources(step, 0)?;
        shortcut(self)?.map_or_else(|| self.graph.binary(op, a, b), Ok)
    }

    fn mul_mat(&mut self, step: &Step) -> Result<NodeId> {
        check_product(step, 2)?;
        let [w, mut x] = self.required()?;
        let ([len, rows, planes, cubes], window) =
            (self.graph.shape(w)?.dims(), Window::of(&self.operand(self.read(1))?)?);
        if [planes, cubes] != [1, 1] {
            return self.graph.mul_mat(w, x);
        }
        if step.params[1] == IS_HADAMARD
            && len == rows
            && len.is_power_of_two()
            && (2..=MAX_HADAMARD).contains(&len)
        {
            // It can share a kernel with a rope and a cache write if its rows are heads, as the next view has them.
            let heads = self.flow.root(self.now).views.first().map(|&view| self.flow.steps[view].result);
            let heads =
                heads.filter(|it| it.elements() == step.result.elements() && it.shape[0].is_multiple_of(len));
            if let Some(heads) = heads.filter(|_| window.is_dense()) {
                x = self.source_as(
                    self.read(1),
                    Window { offset: window.offset, ..Window::dense(heads.shape) },
                )?;
            }
            return self.graph.hadamard(x, len);
        }
        // Each of a batch of sequences would read the weights again.
        if let Some(flat) = window.flattened(1) {
            x = self.source_as(self.read(1), flat)?;
        }
        self.graph.mul_mat(w, x)
    }

    fn copy(&mut self, step: &Step) -> Result<NodeId> {
        // A second source is the destination again.
        check_known(step, 2, 0)?;
        let [x] = self.required()?;
        if step.starts_a_root() { self.graph.cast(x, dtype_of(&step.result)?) } else { Ok(x) }
    }

    fn concat(&mut self, step: &Step) -> Result<NodeId> {
        check_known(step, 2, 1)?;
        let parts = (0..2).filter(|&index| step.source(index).is_some_and(|part| !part.is_empty()));
        let parts = parts.map(|index| self.source(self.read(index))).collect::<Result<Vec<_>>>()?;
        self.graph.concat(&parts, step.params[0].cast_unsigned() as usize)
    }

    /// Tiles one axis at a time, by copying from a view that has a stride of 0.
    fn repeat(&mut self, step: &Step) -> Result<NodeId> {
        let [x] = self.sources(step, 0)?;
        let mut tiled = self.graph.contiguous(x)?;
        let (from, to) = (self.graph.shape(x)?.dims(), step.result.shape);
        for axis in (0..4).filter(|&axis| from[axis] != to[axis]) {
            let run = to[..axis].iter().product::<usize>() * from[axis];
            let shape = [run, to[axis] / from[axis], from[axis + 1..].iter().product(), 1];
            let repeated = self.graph.view(tiled, shape, [1, 0, run, 0], 0)?;
            tiled = self.graph.contiguous(repeated)?;
        }
        Ok(tiled)
    }

    /// The parameters are the zeros before and after each axis. A ninth would ask for the other end's values instead.
    fn pad(&mut self, step: &Step) -> Result<NodeId> {
        let [x] = self.sources(step, 8)?;
        let from = self.graph.shape(x)?;
        let before: [_; 4] = std::array::from_fn(|axis| step.params[2 * axis].cast_unsigned() as usize);
        // In `-sm tensor` only the shape is that of this device's part.
        let after =
            std::array::from_fn(|axis| step.result.shape[axis].saturating_sub(before[axis] + from[axis]));
        let padded = self.graph.pad(x, before, after)?;
        let is_right = self.graph.shape(padded)?.dims() == step.result.shape;
        if is_right { Ok(padded) } else { Err(unsupported("it cuts its source")) }
    }
}

/// Refuses a step with more sources or parameters than are understood, such as a later ggml may add.
pub(super) fn check_known(step: &Step, sources: usize, params: usize) -> Result<()> {
    if step.sources.len() > sources {
        return Err(unsupported(format!("the plug-in doesn't know its source {}", step.sources.len() - 1)));
    }
    (params..step.params.len()).try_for_each(|index| check_param(step, index, &[0]))
}

pub(super) fn check_param(step: &Step, index: usize, known: &[i32]) -> Result<()> {
    match step.params[index] {
        value if known.contains(&value) => Ok(()),
        value => {
            Err(unsupported(format!("the plug-in doesn't know its parameter {index}, which is {value}")))
        }
    }
}

/// The first and fourth parameters are the least precisions of the sums and of the vectors. Sums are always in f32 or
/// integers here, and vectors are rounded no further than ggml's CPU rounds them, whatever is asked.
pub(super) fn check_product(step: &Step, sources: usize) -> Result<()> {
    check_known(step, sources, 4)?;
    check_param(step, 1, &[0, IS_HADAMARD]).and(check_param(step, 2, &[0]))
}

/// piebald's quantisers search for better scales than ggml's take, so only in q8_0 do both write the same bytes. A cache
/// is welcome to the better ones.
fn check_result_type(step: &Step) -> Result<()> {
    let dtype = dtype_of(&step.result)?;
    let keeps_type = step.source(0).is_some_and(|source| source.dtype == Some(dtype));
    let is_writable = keeps_type || dtype == DType::Q8_0 || (dtype == DType::Q4_0 && step.result.is_cache);
    if dtype.is_quantized() && !(is_writable && matches!(step.op, "CPY" | "CONT" | "DUP" | "SET_ROWS")) {
        return Err(unsupported(format!("it can't write {dtype}")));
    }
    Ok(())
}
