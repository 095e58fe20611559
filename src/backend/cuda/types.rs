//! The numbers by which kernels know the types.

use super::params;
use crate::DType;
use crate::dtype::{blocks::Block, match_type};

const _: () = assert!(DType::FP8.block_bytes() == params::BYTES_FP8 as usize);
const _: () = assert!(DType::FP8_UE8M0.block_bytes() == params::BYTES_FP8_UE8M0 as usize);

/// The types that `kernels/formats/all.cuh` lists.
fn block_formats() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized() && !dtype.is_fp8())
}

pub(super) fn type_code(dtype: DType) -> u32 {
    match_type! { dtype,
        B => params::TYPE_FIRST_BLOCK + block_formats().take_while(|&other| other != B::DTYPE).count() as u32,
        DType::F32 => params::TYPE_F32,
        DType::F16 => params::TYPE_F16,
        DType::BF16 => params::TYPE_BF16,
        DType::I8 => params::TYPE_I8,
        DType::I16 => params::TYPE_I16,
        DType::I32 => params::TYPE_I32,
        DType::I64 => params::TYPE_I64,
        DType::FP8 => params::TYPE_FP8,
        DType::FP8_UE8M0 => params::TYPE_FP8_UE8M0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(name: &str) -> String {
        let path = format!("{}/kernels/formats/{name}.cuh", env!("CARGO_MANIFEST_DIR"));
        std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    #[test]
    fn kernels_have_the_tables_formats_in_its_order_and_sizes() {
        let list = header("all");
        let listed = list.lines().filter_map(|line| line.strip_prefix("    X")?.split(['(', ')']).nth(1));
        let expected: Vec<_> = block_formats().map(|dtype| format!("{dtype:?}, {dtype}")).collect();
        assert_eq!(listed.collect::<Vec<_>>(), expected);
        for dtype in block_formats() {
            let line = format!("static_assert({dtype:?}::BLOCK_BYTES == {});", dtype.block_bytes());
            assert!(header(dtype.name()).contains(&line), "{dtype}.cuh lacks {line}");
        }
    }
}
