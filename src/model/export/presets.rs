//! Which type each matrix gets: one type for all, or one of llama.cpp's named mixes.

use std::{fmt, str::FromStr};

use crate::{
    DType::{self, MXFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0},
    Error, Result,
    model::Config,
};

/// A type for the layers' matrices, or one of llama.cpp's presets, such as `q4_k_m`. Parse one from its
/// name in any letter case, or make one from a [`DType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Uniform(DType),
    Preset(&'static Preset),
}

#[derive(Debug, PartialEq, Eq)]
struct Preset {
    name: &'static str,
    /// The value of `general.file_type`.
    file_type: u32,
    base: DType,
    /// The matrices that get another type. The first rule that applies wins.
    others: &'static [(Matrix, When, DType)],
    /// The type of the attention's output if there are eight experts.
    beside_eight: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Matrix {
    /// The attention's values, alone or joined with its queries and keys.
    Values,
    AttentionOutput,
    Down,
    /// All three of the routed experts'.
    Experts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum When {
    Always,
    /// In this many of the first layers.
    First(usize),
    /// In the first of this many equal parts of the model.
    FirstPart(usize),
    /// In the first and last eighths, and in every third layer between them.
    Spread,
    /// If four or more heads share each KV head, which makes the matrix small.
    Grouped,
}

use self::{Matrix::*, When::*};

const PRESETS: &[Preset] = &[
    Preset {
        name: "q2_k_s",
        file_type: 21,
        base: Q2_K,
        beside_eight: Q2_K,
        others: &[(Values, Grouped, Q4_K), (Down, FirstPart(8), Q4_K)],
    },
    Preset { name: "q3_k_s", file_type: 11, base: Q3_K, beside_eight: Q5_K, others: &[] },
    Preset {
        name: "q3_k_m",
        file_type: 12,
        base: Q3_K,
        beside_eight: Q5_K,
        others: &[
            (Values, First(2), Q5_K),
            (Values, Always, Q4_K),
            (AttentionOutput, Always, Q4_K),
            (Down, FirstPart(16), Q5_K),
            (Down, Always, Q4_K),
        ],
    },
    Preset {
        name: "q3_k_l",
        file_type: 13,
        base: Q3_K,
        beside_eight: Q3_K,
        others: &[(Values, Always, Q5_K), (AttentionOutput, Always, Q5_K), (Down, Always, Q5_K)],
    },
    Preset {
        name: "q4_k_s",
        file_type: 14,
        base: Q4_K,
        beside_eight: Q5_K,
        others: &[(Values, First(4), Q5_K), (Down, FirstPart(8), Q5_K)],
    },
    Preset {
        name: "q4_k_m",
        file_type: 15,
        base: Q4_K,
        beside_eight: Q5_K,
        others: &[(Values, Spread, Q6_K), (Down, Spread, Q6_K)],
    },
    Preset { name: "q5_k_s", file_type: 16, base: Q5_K, beside_eight: Q5_K, others: &[] },
    Preset {
        name: "q5_k_m",
        file_type: 17,
        base: Q5_K,
        beside_eight: Q5_K,
        others: &[(Values, Spread, Q6_K), (Down, Spread, Q6_K)],
    },
    Preset {
        name: "mxfp4_moe",
        file_type: 38,
        base: Q8_0,
        beside_eight: Q8_0,
        others: &[(Experts, Always, MXFP4)],
    },
];

impl Matrix {
    fn includes(self, module: &str) -> bool {
        match self {
            Values => matches!(module, "attn_v" | "attn_qkv"),
            AttentionOutput => module == "attn_output",
            Down => module.starts_with("ffn_down"),
            Experts => module.ends_with("_exps"),
        }
    }
}

impl When {
    fn holds(self, layer: usize, config: &Config) -> bool {
        let layers = config.layers;
        match self {
            Always => true,
            First(count) => layer < count,
            FirstPart(parts) => layer < layers / parts,
            Spread => !(layers / 8..7 * layers / 8).contains(&layer) || (layer - layers / 8) % 3 == 2,
            Grouped => config.heads >= 4 * config.kv_heads,
        }
    }
}

impl Recipe {
    pub(super) fn base_type(self) -> DType {
        match self.0 {
            Kind::Uniform(dtype) => dtype,
            Kind::Preset(preset) => preset.base,
        }
    }

    pub(super) fn matrix_type(self, name: &str, layer: usize, config: &Config) -> DType {
        let Kind::Preset(preset) = self.0 else { return self.base_type() };
        let module = name.split('.').nth(2).unwrap_or_default();
        // Beside Mixtral's eight wide experts, attention is small enough for finer types to cost little.
        match (module, config.experts.map(|experts| experts.count)) {
            ("attn_k" | "attn_v" | "attn_qkv", Some(8)) => return Q8_0,
            ("attn_output", Some(8)) => return preset.beside_eight,
            _ => {}
        }
        let rule =
            preset.others.iter().find(|(which, when, _)| which.includes(module) && when.holds(layer, config));
        rule.map_or(preset.base, |&(_, _, dtype)| dtype)
    }

    pub(super) fn head_type(self, row_len: usize) -> Option<DType> {
        let Kind::Preset(preset) = self.0 else { return None };
        Some(if preset.base != Q8_0 && Q6_K.row_bytes(row_len).is_some() { Q6_K } else { Q8_0 })
    }

    pub(super) fn embedding_type(self) -> Option<DType> {
        matches!(self.0, Kind::Preset(_)).then(|| self.base_type())
    }

    pub(super) fn file_type(self) -> Option<u32> {
        match self.0 {
            Kind::Uniform(dtype) => dtype.gguf_file_type(),
            Kind::Preset(preset) => Some(preset.file_type),
        }
    }
}

impl From<DType> for Recipe {
    fn from(dtype: DType) -> Self {
        Self(Kind::Uniform(dtype))
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim();
        if let Some(preset) = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name)) {
            return Ok(Self(Kind::Preset(preset)));
        }
        name.parse::<DType>().map(Self::from).map_err(|_| {
            let (types, presets) = (storable_names(), PRESETS.iter().map(|preset| preset.name));
            let presets = presets.collect::<Vec<_>>().join(", ");
            Error::Invalid(format!(
                "unknown type {name:?}; the types are {types}, and the presets are {presets}"
            ))
        })
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Uniform(dtype) => dtype.fmt(f),
            Kind::Preset(preset) => f.pad(preset.name),
        }
    }
}

fn is_storable(dtype: &DType) -> bool {
    dtype.ggml_id().is_some() && !dtype.is_integer()
}

fn storable_names() -> String {
    DType::ALL
        .iter()
        .copied()
        .filter(|dtype| is_storable(dtype) && dtype.has_quantizer())
        .map(DType::name)
        .collect::<Vec<_>>()
        .join(", ")
}

pub(super) fn check_storable(dtype: DType) -> Result<()> {
    if is_storable(&dtype) {
        return dtype.check_quantizer();
    }
    Err(Error::Invalid(format!(
        "a GGUF file can't hold weights of {dtype}; the types are {}",
        storable_names()
    )))
}
