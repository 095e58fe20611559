//! The table of types. Everything that goes by type, here and in the backends, is derived from it.

use std::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::{Error, Result};

/// A row has the variant, the name, ggml's number, the values and bytes of a block, its [struct](super::blocks), the
/// [rounding error](DType::rounding_error), the [file type](DType::gguf_file_type), and the type for rows that it
/// can't hold if that isn't `f16`. The first token is a dollar sign, for the macro that this one defines.
macro_rules! types {
    ($d:tt $(
        $(#[$doc:meta])*
        $variant:ident $name:literal $ggml:expr, $len:literal / $bytes:literal $(as $block:ident)?,
        error $error:literal, file $file:expr $(, else $fallback:ident)?;
    )*) => {
        /// How the values of a tensor are stored. Types that ggml has are byte-compatible with it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        #[allow(non_camel_case_types)]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The lower-case name, as flags and JSON spell it.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The type's number in ggml and GGUF, if it has one.
            pub const fn ggml_id(self) -> Option<u32> {
                match self { $(Self::$variant => $ggml,)* }
            }

            /// The values in one block: 1 for plain numbers.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$variant => $len,)* }
            }

            /// The bytes of one block, scales included.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)* }
            }

            /// The value of GGUF's `general.file_type` that means "mostly this type", if there is one.
            pub const fn gguf_file_type(self) -> Option<u32> {
                match self { $(Self::$variant => $file,)* }
            }

            /// The RMS error that rounding to this type adds to standard normal weights.
            pub(crate) const fn rounding_error(self) -> f64 {
                match self { $(Self::$variant => $error,)* }
            }

            const fn fallback(self) -> Self {
                match self { $($(Self::$variant => Self::$fallback,)?)* _ => Self::F16 }
            }
        }

        /// A `match` on a type, whose first arm stands for every block format and names its struct:
        /// `match_type!(dtype, B => size_of::<B>(), _ => 0)`.
        macro_rules! match_type {
            ($d dtype:expr, $d alias:ident => $d body:expr, $d($d arms:tt)*) => {
                match $d dtype {
                    $($(crate::DType::$variant => {
                        type $d alias = crate::dtype::blocks::$block;
                        $d body
                    })?)*
                    $d($d arms)*
                }
            };
        }
        pub(crate) use match_type;
    };
}

types! {
    $
    /// IEEE single precision.
    F32 "f32" Some(0), 1 / 4, error 0.0, file Some(0);
    /// IEEE half precision.
    F16 "f16" Some(1), 1 / 2, error 0.000_21, file Some(1);
    /// The upper half of an `f32`.
    BF16 "bf16" Some(30), 1 / 2, error 0.001_7, file Some(32);
    /// 8-bit integers, which also serve as raw bytes.
    I8 "i8" Some(24), 1 / 1, error 0.0, file None;
    /// 16-bit integers.
    I16 "i16" Some(25), 1 / 2, error 0.0, file None;
    /// 32-bit integers.
    I32 "i32" Some(26), 1 / 4, error 0.0, file None;
    /// 64-bit integers.
    I64 "i64" Some(27), 1 / 8, error 0.0, file None;
    /// 4 bits, with a scale per 32 values.
    Q4_0 "q4_0" Some(2), 32 / 18 as BlockQ4_0, error 0.086, file Some(2);
    /// 4 bits, with a scale and a minimum per 32 values.
    Q4_1 "q4_1" Some(3), 32 / 20 as BlockQ4_1, error 0.078, file Some(3);
    /// 5 bits, with a scale per 32 values.
    Q5_0 "q5_0" Some(6), 32 / 22 as BlockQ5_0, error 0.043, file Some(8);
    /// 5 bits, with a scale and a minimum per 32 values.
    Q5_1 "q5_1" Some(7), 32 / 24 as BlockQ5_1, error 0.038, file Some(9);
    /// 8 bits, with a scale per 32 values.
    Q8_0 "q8_0" Some(8), 32 / 34 as BlockQ8_0, error 0.005_4, file Some(7);
    /// 2 bits, with a 4-bit scale and minimum per 16 values.
    Q2_K "q2_k" Some(10), 256 / 84 as BlockQ2K, error 0.297, file Some(10), else IQ4_NL;
    /// 3 bits, with a 6-bit scale per 16 values.
    Q3_K "q3_k" Some(11), 256 / 110 as BlockQ3K, error 0.151, file Some(11), else IQ4_NL;
    /// 4 bits, with a 6-bit scale and minimum per 32 values.
    Q4_K "q4_k" Some(12), 256 / 144 as BlockQ4K, error 0.071, file Some(14), else Q5_0;
    /// 5 bits, with a 6-bit scale and minimum per 32 values.
    Q5_K "q5_k" Some(13), 256 / 176 as BlockQ5K, error 0.036, file Some(16), else Q5_1;
    /// 6 bits, with an 8-bit scale per 16 values.
    Q6_K "q6_k" Some(14), 256 / 210 as BlockQ6K, error 0.017_7, file Some(18), else Q8_0;
    /// 4-bit indices into a non-linear table, with a scale per 32 values.
    IQ4_NL "iq4_nl" Some(20), 32 / 18 as BlockIq4Nl, error 0.076, file Some(25);
    /// The table of `iq4_nl`, with a 6-bit scale per 32 values.
    IQ4_XS "iq4_xs" Some(23), 256 / 136 as BlockIq4Xs, error 0.076, file Some(30), else IQ4_NL;
    /// e2m1 floats, with a power-of-two scale per 32 values.
    MXFP4 "mxfp4" Some(39), 32 / 17 as BlockMxfp4, error 0.115, file None;
    /// e4m3 floats, with an `f32` scale per 128×128 tile.
    ///
    /// A row is its codes followed by its tiles' scales, so rows stand alone and may have any length.
    FP8 "fp8" None, 128 / 132, error 0.026_5, file None;
    /// As [`FP8`](Self::FP8), with each scale a power of two held in one UE8M0 byte.
    FP8_UE8M0 "fp8_ue8m0" None, 128 / 129, error 0.026_5, file None;
    /// Eight values to an 8-bit index into a codebook, with a 4-bit scale per 32. It has no quantiser.
    IQ2_XXS "iq2_xxs" Some(16), 256 / 66 as BlockIq2Xxs, error 0.344, file Some(19), else IQ4_NL;
    /// Eight values to a 9-bit index into a codebook, with a 4-bit scale per 16. It has no quantiser.
    IQ2_XS "iq2_xs" Some(17), 256 / 74 as BlockIq2Xs, error 0.301, file Some(20), else IQ4_NL;
    /// Eight values to a 10-bit index into a codebook, with a 4-bit scale per 16. It has no quantiser.
    IQ2_S "iq2_s" Some(22), 256 / 82 as BlockIq2S, error 0.249, file Some(28), else IQ4_NL;
    /// Four values to an 8-bit index into a codebook, with a 4-bit scale per 32. It has no quantiser.
    IQ3_XXS "iq3_xxs" Some(18), 256 / 98 as BlockIq3Xxs, error 0.182, file Some(23), else IQ4_NL;
    /// Four values to a 9-bit index into a codebook, with a 4-bit scale per 32. It has no quantiser.
    IQ3_S "iq3_s" Some(21), 256 / 110 as BlockIq3S, error 0.137, file Some(26), else IQ4_NL;
}

impl DType {
    /// The type with this number in ggml and GGUF, if it is supported.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.ggml_id() == Some(id))
    }

    /// Whether values are stored in blocks that share a scale.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether this is `f32`, `f16` or `bf16`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether values are integers.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is one of the FP8 types, whose rows may end in a partial block.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::FP8 | Self::FP8_UE8M0)
    }

    /// Whether values can be converted to this type. The others only run as files have them.
    pub const fn has_quantizer(self) -> bool {
        !matches!(self, Self::IQ2_XXS | Self::IQ2_XS | Self::IQ2_S | Self::IQ3_XXS | Self::IQ3_S)
    }

    /// Fails unless values [can be converted](Self::has_quantizer) to this type.
    pub fn check_quantizer(self) -> Result<()> {
        if self.has_quantizer() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{self} has no quantiser: weights that come in it run as they are, but nothing can be converted to it; \
             the nearest choices are q2_k, q3_k"
        )))
    }

    /// The storage cost of one value, scales included.
    pub fn bits_per_value(self) -> f64 {
        (8 * self.block_bytes()) as f64 / self.block_len() as f64
    }

    /// The bytes in a row of `len` values, or `None` if this type can't hold such a row.
    pub const fn row_bytes(self, len: usize) -> Option<usize> {
        let block = self.block_len();
        if self.is_fp8() {
            len.checked_add(len.div_ceil(block) * (self.block_bytes() - block))
        } else if len.is_multiple_of(block) {
            (len / block).checked_mul(self.block_bytes())
        } else {
            None
        }
    }

    /// This type if it can hold rows of `len` values, or else the nearest one with at least as many
    /// bits that can.
    pub fn fitting(self, len: usize) -> Self {
        if self.row_bytes(len).is_some() || self == Self::F16 { self } else { self.fallback().fitting(len) }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Accepts any letter case, and spaces around the name.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim();
        Self::ALL.iter().copied().find(|dtype| dtype.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::Invalid(format!("unknown type {name:?}; the types are {}", names.join(", ")))
        })
    }
}

/// A Rust number that tensors can hold as it is.
pub trait Element: bytemuck::Pod + sealed::Sealed {
    /// The type of a tensor of these.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
