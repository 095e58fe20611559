// The functions of one value, and the gated linear units.
#pragma once

#include "common.cuh"

// GELU's tanh form is x times the sigmoid of this, as (1 + tanh(z)) / 2 = sigmoid(2z).
INLINE float gelu_argument(float x) { return 1.5957691216057308f * x * (1.0f + 0.044715f * x * x); }

INLINE float gelu_erf(float x) { return 0.5f * x * (1.0f + erff(0.7071067811865476f * x)); }

// Unlike fminf and fmaxf, it keeps a NaN.
INLINE float clamped(float x, float least, float most) { return x < least ? least : x > most ? most : x; }

INLINE float activate(uint32_t function, float x) {
    switch (function) {
    case FUNCTION_SILU: return silu(x);
    case FUNCTION_GELU: return x * sigmoid(gelu_argument(x));
    case FUNCTION_RELU: return fmaxf(x, 0.0f);
    case FUNCTION_SIGMOID: return sigmoid(x);
    case FUNCTION_TANH: return tanhf(x);
    case FUNCTION_SOFTPLUS: return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
    case FUNCTION_EXP: return expf(x);
    case FUNCTION_LOG: return logf(x);
    case FUNCTION_SQRT: return sqrtf(x);
    case FUNCTION_GELU_ERF: return gelu_erf(x);
    default: return x;
    }
}

// The kind is FUNCTION_CLAMPED_SWIGLU, or the gate's activation: FUNCTION_SILU, FUNCTION_GELU or FUNCTION_GELU_ERF.
// Three of them share one sigmoid, which keeps the matmul kernels small.
INLINE float glu(uint32_t kind, float gate, float up) {
    if (kind == FUNCTION_GELU_ERF) return gelu_erf(gate) * up;
    float argument = kind == FUNCTION_GELU ? gelu_argument(gate) : gate;
    if (kind == FUNCTION_CLAMPED_SWIGLU) {
        gate = gate > 7.0f ? 7.0f : gate;
        argument = 1.702f * gate;
        up = clamped(up, -7.0f, 7.0f) + 1.0f;
    }
    return gate * sigmoid(argument) * up;
}
