//! The instruction sets by name, and which of them this processor has.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// An instruction set that the CPU backend has kernels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SimdLevel {
    /// Runs anywhere. It decodes quantised weights to `f32`, so it is several times slower than the others.
    Portable,
    /// x86 with AVX2, FMA and F16C.
    Avx2,
    /// AVX2 with AVX-VNNI.
    AvxVnni,
    /// AVX-512 with its BW, DQ, VL and VNNI extensions.
    Avx512,
    /// 64-bit Arm with the dot-product extension.
    Neon,
    /// AVX-512 with its BW, DQ and VL extensions, as on Skylake Xeons, which lack VNNI.
    Avx512Bw,
}

impl SimdLevel {
    /// Slowest first.
    pub(crate) const ALL: [Self; 6] =
        [Self::Portable, Self::Avx2, Self::AvxVnni, Self::Avx512Bw, Self::Avx512, Self::Neon];

    /// The levels that this processor has, slowest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|level| level.is_present()).collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512Bw => "avx512-bw",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    /// Whether this processor has all the features that the level is compiled for.
    pub(crate) fn is_present(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        macro_rules! avx2_with {
            ($($feature:tt),*) => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c")
                    $(&& is_x86_feature_detected!($feature))*
            };
        }
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2_with!(),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => avx2_with!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bw => avx2_with!("avx512f", "avx512bw", "avx512dq", "avx512vl"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Self::Avx512Bw.is_present() && is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        }
    }

    pub(crate) fn list(levels: &[Self]) -> String {
        levels.iter().map(|level| level.name()).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for SimdLevel {
    type Err = Error;

    /// Accepts any letter case, and spaces around the name.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim();
        Self::ALL.into_iter().find(|level| level.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::Invalid(format!("unknown SIMD level {name:?}; the levels are {}", Self::list(&Self::ALL)))
        })
    }
}
