//! Functions of each element, and the gated units.

use piebald::{GluOp, NodeId, Result, UnaryOp};

use super::flow::Read;
use super::ops::check_known;
use super::{Translator, unsupported};
use crate::snapshot::Step;

/// `x * sigmoid(QUICK * x)` is close to GELU.
const QUICK: f32 = 1.702;
/// The slope and the limit that [`GluOp::ClampedSwiGlu`] has.
const GPT_OSS: [f32; 2] = [QUICK, 7.0];

impl Translator<'_> {
    pub(super) fn elementwise(&mut self, step: &Step) -> Result<NodeId> {
        let [first, second, third, fourth] = std::array::from_fn(|index| step.float_param(index));
        match step.op {
            "SILU" => self.unary(step, UnaryOp::Silu),
            "GELU" => self.unary(step, UnaryOp::Gelu),
            "GELU_ERF" => self.unary(step, UnaryOp::GeluErf),
            "RELU" => self.unary(step, UnaryOp::Relu),
            "SIGMOID" => self.unary(step, UnaryOp::Sigmoid),
            "TANH" => self.unary(step, UnaryOp::Tanh),
            "SOFTPLUS" => self.unary(step, UnaryOp::Softplus),
            "EXP" => self.unary(step, UnaryOp::Exp),
            "LOG" => self.unary(step, UnaryOp::Log),
            "SQRT" => self.unary(step, UnaryOp::Sqrt),
            "GELU_QUICK" => self.sources(step, 1).and_then(|[x]| self.swish(x, QUICK)),
            "NEG" => self.sources(step, 1).and_then(|[x]| self.graph.scale(x, -1.0, 0.0)),
            "SQR" => self.sources(step, 0).and_then(|[x]| self.graph.mul(x, x)),
            "SCALE" => self.sources(step, 2).and_then(|[x]| self.graph.scale(x, first, second)),
            "CLAMP" => self.sources(step, 2).and_then(|[x]| self.graph.clamp(x, first, second)),
            "SWIGLU" => self.glu(step, 2, GluOp::SwiGlu),
            "GEGLU" => self.glu(step, 2, GluOp::GeGlu),
            "GEGLU_ERF" => self.glu(step, 2, GluOp::GeGluErf),
            "SWIGLU_OAI" if [third, fourth] == GPT_OSS => self.glu(step, 4, GluOp::ClampedSwiGlu),
            "SWIGLU_OAI" => {
                let [gate, up] = self.clamped_gate_and_up(step, fourth)?;
                let (gate, up) = (self.swish(gate, third)?, self.graph.scale(up, 1.0, 1.0)?);
                self.graph.mul(gate, up)
            }
            "SWIGLU_CLAMP" if third == 0.0 => {
                let [gate, up] = self.clamped_gate_and_up(step, fourth)?;
                self.graph.glu(GluOp::SwiGlu, gate, up)
            }
            "REGLU" => {
                let [gate, up] = self.gate_and_up(step, 2)?;
                let gate = self.graph.unary(UnaryOp::Relu, gate)?;
                self.graph.mul(gate, up)
            }
            "GEGLU_QUICK" => {
                let [gate, up] = self.gate_and_up(step, 2)?;
                let gate = self.swish(gate, QUICK)?;
                self.graph.mul(gate, up)
            }
            _ => Err(unsupported("piebald has no such op")),
        }
    }

    /// It reads through a copy, which ggml makes where its own kernels need contiguous data.
    fn unary(&mut self, step: &Step, op: UnaryOp) -> Result<NodeId> {
        let [mut x] = self.sources(step, 1)?;
        let copy = self.flow.producer(self.read(0), "CONT");
        if let Some(original) = copy.and_then(|copy| self.still(Read(copy, 0))) {
            x = self.source(original)?;
        }
        self.graph.unary(op, x)
    }

    /// `x * sigmoid(slope * x)`
    fn swish(&mut self, x: NodeId, slope: f32) -> Result<NodeId> {
        let steep = self.graph.scale(x, slope, 0.0)?;
        let sigmoid = self.graph.unary(UnaryOp::Sigmoid, steep)?;
        self.graph.mul(x, sigmoid)
    }

    /// For a `MUL`: `a * silu(b)` as one op, which is how a delta net ends.
    pub(super) fn gated_by_silu(&mut self) -> Result<Option<NodeId>> {
        let shape = self.operand(self.read(0))?.shape;
        // The convolution's activation isn't a node of its own.
        let silu = self.flow.producer(self.read(1), "SILU").filter(|&silu| !self.residents.updates(silu));
        let gate = silu.and_then(|silu| self.still(Read(silu, 0)));
        let has_shape = |&read: &Read| self.flow.operand(read).is_some_and(|it| it.shape == shape);
        let Some(gate) = gate.filter(|gate| has_shape(gate) && has_shape(&self.read(1))) else {
            return Ok(None);
        };
        let [gate, up] = self.all([gate, self.read(0)])?;
        self.graph.glu(GluOp::SwiGlu, gate, up).map(Some)
    }

    fn glu(&mut self, step: &Step, params: usize, op: GluOp) -> Result<NodeId> {
        let [gate, up] = self.gate_and_up(step, params)?;
        self.graph.glu(op, gate, up)
    }

    /// With one source, they are the halves of its rows.
    fn gate_and_up(&mut self, step: &Step, params: usize) -> Result<[NodeId; 2]> {
        check_known(step, 2, params)?;
        if step.source(1).is_some() {
            return self.merged_experts()?.map_or_else(|| self.required(), Ok);
        }
        let ([x], len) = (self.required()?, step.result.shape[0]);
        let (first, second) = (self.graph.narrow(x, 0, 0..len)?, self.graph.narrow(x, 0, len..2 * len)?);
        let is_swapped = step.params[1] != 0;
        Ok(if is_swapped { [second, first] } else { [first, second] })
    }

    fn clamped_gate_and_up(&mut self, step: &Step, limit: f32) -> Result<[NodeId; 2]> {
        let [gate, up] = self.gate_and_up(step, 4)?;
        Ok([self.graph.clamp(gate, f32::NEG_INFINITY, limit)?, self.graph.clamp(up, -limit, limit)?])
    }
}
