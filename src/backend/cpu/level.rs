//! The choice of kernels for an instruction set.

use std::sync::OnceLock;

use super::kernels::{self, Kernels};
use super::self_check;
use crate::{Error, Result, SimdLevel};

impl SimdLevel {
    /// The fastest level that this processor has and that gives right answers on it.
    pub(super) fn best() -> Self {
        static BEST: OnceLock<SimdLevel> = OnceLock::new();
        let works = |level: &Self| {
            level.checked_kernels().inspect_err(|error| tracing::warn!("{error}; using a slower one")).is_ok()
        };
        *BEST.get_or_init(|| Self::available().into_iter().rev().find(works).unwrap_or(Self::Portable))
    }

    /// This level's kernels, once they have agreed with the portable ones on this processor.
    pub(super) fn checked_kernels(self) -> Result<&'static dyn Kernels> {
        static FAULTS: [OnceLock<Option<String>>; SimdLevel::ALL.len()] = [const { OnceLock::new() }; _];
        let kernels = self.kernels().ok_or_else(|| {
            Error::Unsupported(format!(
                "this processor lacks {self}; it has {}",
                Self::list(&Self::available())
            ))
        })?;
        match FAULTS[self as usize].get_or_init(|| self_check::first_fault(kernels)) {
            None => Ok(kernels),
            Some(fault) => Err(Error::Device {
                device: "cpu".into(),
                reason: format!("the SIMD level {self} gives wrong results for {fault}"),
            }),
        }
    }

    fn kernels(self) -> Option<&'static dyn Kernels> {
        #[cfg(target_arch = "aarch64")]
        use crate::simd::neon::Neon;
        #[cfg(target_arch = "x86_64")]
        use crate::simd::{
            avx2::{Avx2, AvxVnni, Ymm},
            avx512::{Avx512Bw, Avx512Vnni, Zmm},
        };

        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        macro_rules! compiled_for {
            ($floats:ty, $integers:ty) => {
                // SAFETY: the level is present, and includes both.
                self.is_present().then(|| unsafe { kernels::compiled_for::<$floats, $integers>() })
            };
        }
        match self {
            Self::Portable => Some(kernels::portable()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => compiled_for!(Ymm<Avx2>, Ymm<Avx2>),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => compiled_for!(Ymm<Avx2>, Ymm<AvxVnni>),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bw => compiled_for!(Zmm<Avx512Bw>, Zmm<Avx512Bw>),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => compiled_for!(Zmm<Avx512Bw>, Zmm<Avx512Vnni>),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => compiled_for!(Neon, Neon),
            _ => None,
        }
    }
}
