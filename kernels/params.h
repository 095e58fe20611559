// All that the host and the kernels must agree on. Each kernel takes one of these structs by value.
// src/backend/cuda/params.rs is generated from these headers: run `cargo test -p cuda-params` after a change.
//
// Addresses are integers, and zero means absent. Strides are in bytes.
#pragma once

#include "params/attention.h"
#include "params/exchange.h"
#include "params/experts.h"
#include "params/matmul.h"
#include "params/recurrent.h"
#include "params/rope.h"
#include "params/rows.h"
