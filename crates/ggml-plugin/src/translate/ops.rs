//! What each of ggml's ops is in piebald's terms.

use piebald::{AttentionOptions, BinaryOp, DType, GluOp, NodeId, Result, UnaryOp};

use super::{Translator, dtype_of, unsupported};
use crate::snapshot::Step;

impl Translator<'_> {
    /// Gives a new node with the step's result, or its destination if that has been written.
    pub(super) fn compute(&mut self, step: &Step) -> Result<NodeId> {
        check_result_type(step)?;
        match step.op {
            "CPY" | "CONT" | "DUP" => self.copy(step),
            "CONCAT" => self.concat(step),
            "REPEAT" => self.repeat(step),
            "GET_ROWS" => {
                let [table, indices] = self.sources(step, 0)?;
                self.graph.get_rows(table, indices)
            }
            "SET_ROWS" => {
                let [values, indices, _] = self.sources(step, 0)?;
                let table = self.operand(&step.result)?;
                self.graph.set_rows(table, values, indices).map(|_| table)
            }
            "MUL_MAT" => {
                // The parameters are a precision and a hint. Sums are always in f32 or integers here.
                let [w, x] = self.sources(step, 2)?;
                self.graph.mul_mat(w, x)
            }
            "ADD" => self.binary(step, BinaryOp::Add),
            "SUB" => self.binary(step, BinaryOp::Sub),
            "MUL" => self.binary(step, BinaryOp::Mul),
            "DIV" => self.binary(step, BinaryOp::Div),
            "SILU" => self.unary(step, UnaryOp::Silu),
            "GELU" => self.unary(step, UnaryOp::Gelu),
            "RELU" => self.unary(step, UnaryOp::Relu),
            "SIGMOID" => self.unary(step, UnaryOp::Sigmoid),
            "TANH" => self.unary(step, UnaryOp::Tanh),
            "SOFTPLUS" => self.unary(step, UnaryOp::Softplus),
            "SWIGLU" => self.glu(step, GluOp::SwiGlu),
            "GEGLU" => self.glu(step, GluOp::GeGlu),
            "NEG" => {
                let [x] = self.sources(step, 1)?;
                self.graph.scale(x, -1.0, 0.0)
            }
            "SQR" => {
                let [x] = self.sources(step, 0)?;
                self.graph.mul(x, x)
            }
            "SCALE" => {
                let [x] = self.sources(step, 2)?;
                self.graph.scale(x, step.float_param(0), step.float_param(1))
            }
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
            "ARGMAX" => {
                let [x] = self.sources(step, 0)?;
                self.graph.argmax(x)
            }
            "CLAMP" => {
                let [x] = self.sources(step, 2)?;
                self.graph.clamp(x, step.float_param(0), step.float_param(1))
            }
            "FILL" => self.fill(step),
            "SET" => self.patch(step, false),
            "ACC" => self.patch(step, true),
            "SOFT_MAX" => self.soft_max(step),
            "ROPE" => self.rope(step),
            "FLASH_ATTN_EXT" => self.attention(step),
            "SSM_CONV" => self.convolution(step),
            "GATED_DELTA_NET" => self.delta_net(step),
            _ => Err(unsupported("piebald has no such op")),
        }
    }

    /// A step's sources, if it has exactly `N`, and no more than `params` parameters.
    pub(super) fn sources<const N: usize>(&mut self, step: &Step, params: usize) -> Result<[NodeId; N]> {
        check_known(step, N, params)?;
        self.required(step)
    }

    /// The first `N` sources.
    pub(super) fn required<const N: usize>(&mut self, step: &Step) -> Result<[NodeId; N]> {
        let nodes = (0..N).filter_map(|index| self.optional(step, index).transpose());
        nodes.collect::<Result<Vec<_>>>()?.try_into().map_err(|_| unsupported("a source is missing"))
    }

    pub(super) fn optional(&mut self, step: &Step, index: usize) -> Result<Option<NodeId>> {
        step.sources.get(index).and_then(Option::as_ref).map(|source| self.operand(source)).transpose()
    }

    fn copy(&mut self, step: &Step) -> Result<NodeId> {
        // A second source is the destination again.
        check_known(step, 2, 0)?;
        let [x] = self.required(step)?;
        if step.starts_a_root() { self.graph.cast(x, dtype_of(&step.result)?) } else { Ok(x) }
    }

    fn concat(&mut self, step: &Step) -> Result<NodeId> {
        check_known(step, 2, 1)?;
        let parts = step.sources.iter().flatten().filter(|part| !part.is_empty());
        let parts = parts.map(|part| self.operand(part)).collect::<Result<Vec<_>>>()?;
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

    fn binary(&mut self, step: &Step, op: BinaryOp) -> Result<NodeId> {
        let [a, b] = self.sources(step, 0)?;
        self.graph.binary(op, a, b)
    }

    fn unary(&mut self, step: &Step, op: UnaryOp) -> Result<NodeId> {
        let [x] = self.sources(step, 1)?;
        self.graph.unary(op, x)
    }

    /// With one source, gate and up are the halves of its rows.
    fn glu(&mut self, step: &Step, op: GluOp) -> Result<NodeId> {
        check_known(step, 2, 2)?;
        let [x] = self.required(step)?;
        if let Some(up) = self.optional(step, 1)? {
            return self.graph.glu(op, x, up);
        }
        let len = step.result.shape[0];
        let (first, second) = (self.graph.narrow(x, 0, 0..len)?, self.graph.narrow(x, 0, len..2 * len)?);
        let is_swapped = step.params[1] != 0;
        if is_swapped { self.graph.glu(op, second, first) } else { self.graph.glu(op, first, second) }
    }

    /// The ALiBi slope and the sinks must be absent.
    fn soft_max(&mut self, step: &Step) -> Result<NodeId> {
        check_known(step, 2, 1)?;
        let [x] = self.required(step)?;
        let mask = self.mask(step, 1, step.result.shape[1])?;
        self.graph.soft_max(x, mask, step.float_param(0))
    }

    fn attention(&mut self, step: &Step) -> Result<NodeId> {
        // The fourth parameter is a precision.
        check_known(step, 4, 4)?;
        if step.float_param(1) != 0.0 || step.float_param(2) != 0.0 {
            return Err(unsupported("piebald's attention has no ALiBi and no soft cap"));
        }
        let [q, k, v] = self.required(step)?;
        let mut options = AttentionOptions::default();
        options.scale = Some(step.float_param(0));
        options.mask = self.mask(step, 3, step.result.shape[2])?;
        self.graph.attention(q, k, v, options)
    }

    /// An optional mask, without the rows that pad it.
    fn mask(&mut self, step: &Step, index: usize, rows: usize) -> Result<Option<NodeId>> {
        self.optional(step, index)?.map(|mask| self.graph.narrow(mask, 1, 0..rows)).transpose()
    }
}

/// Refuses a step with more sources or parameters than are understood, such as a later ggml may add.
pub(super) fn check_known(step: &Step, sources: usize, params: usize) -> Result<()> {
    if step.sources.len() > sources || step.params[params..].iter().any(|&param| param != 0) {
        return Err(unsupported("it has an option that piebald lacks"));
    }
    Ok(())
}

/// piebald's quantisers choose other scales than ggml's, so they agree with it only in q8_0.
fn check_result_type(step: &Step) -> Result<()> {
    let dtype = dtype_of(&step.result)?;
    let keeps_type =
        step.sources.first().copied().flatten().is_some_and(|source| source.dtype == Some(dtype));
    let moves_data = matches!(step.op, "CPY" | "CONT" | "DUP" | "SET_ROWS");
    if dtype.is_quantized() && !(moves_data && (keeps_type || dtype == DType::Q8_0)) {
        return Err(unsupported(format!("it can't write {dtype}; the choices are f32, f16, bf16 and q8_0")));
    }
    Ok(())
}
