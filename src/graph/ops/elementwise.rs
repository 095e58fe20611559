//! Ops on each element.

use smallvec::smallvec;

use super::definition::*;
use crate::{DType, Graph, NodeId, Result};

/// An operation on two tensors, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BinaryOp {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b`
    Mul,
    /// `a / b`
    Div,
}

/// A function of each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UnaryOp {
    /// `x * sigmoid(x)`
    Silu,
    /// GELU in its tanh form, as GPT-2 and ggml have it.
    Gelu,
    /// `max(x, 0)`
    Relu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `ln(1 + exp(x))`
    Softplus,
    /// `e` to the power of `x`.
    Exp,
    /// The natural logarithm: minus infinity at zero, and NaN below it.
    Log,
    /// The square root: NaN below zero.
    Sqrt,
    /// The exact GELU: `x * (1 + erf(x / √2)) / 2`.
    GeluErf,
}

/// A gated linear unit: `activation(gate) * up`, unless the variant says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GluOp {
    /// Gated by [`UnaryOp::Silu`].
    SwiGlu,
    /// Gated by [`UnaryOp::Gelu`].
    GeGlu,
    /// Gated by [`UnaryOp::GeluErf`].
    GeGluErf,
    /// gpt-oss's: `g * sigmoid(1.702 * g) * (u + 1)`, where `g` is `gate` capped at 7, and `u` is `up` clamped to ±7.
    ClampedSwiGlu,
}

impl Graph {
    /// Combines `a` and `b` element by element. `b` repeats along each axis to fill `a`.
    pub fn binary(&mut self, op: BinaryOp, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.add_op(Op::Binary(op), &[a, b], None)
    }

    /// `a + b`, as [`binary`](Self::binary).
    pub fn add(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.binary(BinaryOp::Add, a, b)
    }

    /// `a - b`, as [`binary`](Self::binary).
    pub fn sub(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.binary(BinaryOp::Sub, a, b)
    }

    /// `a * b`, as [`binary`](Self::binary).
    pub fn mul(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.binary(BinaryOp::Mul, a, b)
    }

    /// `a / b`, as [`binary`](Self::binary).
    pub fn div(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.binary(BinaryOp::Div, a, b)
    }

    /// `x * scale + bias`.
    pub fn scale(&mut self, x: NodeId, scale: f32, bias: f32) -> Result<NodeId> {
        self.add_op(Op::Scale { scale, bias }, &[x], None)
    }

    /// Raises each element to `min` and lowers it to `max`. Either may be infinite. NaN stays NaN.
    pub fn clamp(&mut self, x: NodeId, min: f32, max: f32) -> Result<NodeId> {
        self.add_op(Op::Clamp { min, max }, &[x], None)
    }

    /// Applies a function to each element.
    pub fn unary(&mut self, op: UnaryOp, x: NodeId) -> Result<NodeId> {
        self.add_op(Op::Unary(op), &[x], None)
    }

    /// Gates `up`, element by element.
    pub fn glu(&mut self, op: GluOp, gate: NodeId, up: NodeId) -> Result<NodeId> {
        self.add_op(Op::Glu(op), &[gate, up], None)
    }
}

impl Definition for BinaryOp {
    fn properties(&self) -> Properties {
        let name = match self {
            Self::Add => "add",
            Self::Sub => "sub",
            Self::Mul => "mul",
            Self::Div => "div",
        };
        Properties { name, class: Class::Elementwise, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        let (a, b) = (real(operands[0])?, real(operands[1])?);
        need((0..4).all(|i| repeats(b[i], a[i])), "each axis of the second must divide the first's")?;
        Ok((DType::F32, a))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        Some(smallvec![Some(cut.axis), cut.repeating(1, cut.axis)?])
    }
}

pub(super) struct Scale;

impl Definition for Scale {
    fn properties(&self) -> Properties {
        Properties { name: "scale", class: Class::Elementwise, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        Ok((DType::F32, real(operands[0])?))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.alike()
    }
}

pub(super) struct Clamp {
    pub min: f32,
    pub max: f32,
}

impl Definition for Clamp {
    fn properties(&self) -> Properties {
        Properties { name: "clamp", ..Scale.properties() }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        need(self.min <= self.max, "the bounds must be numbers, and the lower must come first")?;
        Scale.result(operands)
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.alike()
    }
}

impl Definition for UnaryOp {
    fn properties(&self) -> Properties {
        let name = match self {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::Relu => "relu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
            Self::Softplus => "softplus",
            Self::Exp => "exp",
            Self::Log => "log",
            Self::Sqrt => "sqrt",
            Self::GeluErf => "gelu_erf",
        };
        Properties { name, class: Class::Elementwise, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        Ok((DType::F32, real(operands[0])?))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.alike()
    }
}

impl Definition for GluOp {
    fn properties(&self) -> Properties {
        let name = match self {
            Self::SwiGlu => "swiglu",
            Self::GeGlu => "geglu",
            Self::GeGluErf => "geglu_erf",
            Self::ClampedSwiGlu => "clamped_swiglu",
        };
        Properties { name, class: Class::Elementwise, cost: Cost::Traffic }
    }

    fn result(&self, operands: &[Signature]) -> Rule<Signature> {
        need(real(operands[0])? == real(operands[1])?, "gate and up must have one shape")?;
        Ok((DType::F32, operands[0].1))
    }

    fn cuts(&self, cut: Cut) -> Option<OperandAxes> {
        cut.alike()
    }
}
