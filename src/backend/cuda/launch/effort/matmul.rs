//! The arithmetic of the matmul kernels.

use super::instructions;
use crate::DType;
use crate::backend::cuda::launch::params::{self, ActivationParams, MatmulParams};
use crate::backend::cuda::launch::{Card, Launch, WARP, type_code};
use crate::sched::{Effort, Experts, Task};

/// The multiply-adds of one int8 `m16n8k32` product.
const PRODUCT: f64 = 4096.0;
/// What a tile takes outside its main loop: for each block, for each result, and more for each if blocks share it.
const START: f64 = 1100.0;
const STORE: f64 = 0.7;
const SHARE: f64 = 0.25;

/// A tile kernel. Its main loop takes `multiplying + unpacking / columns` instructions for each [`PRODUCT`].
struct Tile {
    rows: u32,
    /// It takes at most `width` vectors, and works on a multiple of `step` of them.
    width: u32,
    step: u32,
    multiplying: f64,
    unpacking: f64,
    /// The tensor cores' multiply-adds, in int8 and in f16, for each one of the matmul.
    tensor: [f64; 2],
}

impl Tile {
    fn of(family: &str, dtype: DType, capability: u32) -> Self {
        match family {
            "matmul_plain" => {
                let side = params::PLAIN_TILE;
                Self {
                    rows: side,
                    width: side,
                    step: side,
                    multiplying: 180.0,
                    unpacking: 0.0,
                    tensor: [0.0; 2],
                }
            }
            "matmul_float" => Self::of_floats(dtype, capability),
            _ => Self::of_blocks(family, dtype, capability),
        }
    }

    fn of_floats(dtype: DType, capability: u32) -> Self {
        // A vector becomes two columns of bf16. Before 8.9, e4m3 is widened to f16.
        let (parts, multiplying, unpacking, products) = match dtype {
            DType::BF16 => (2, 7.0, 730.0, 2.0),
            DType::F16 => (1, if capability < 80 { 5.5 } else { 3.5 }, 730.0, 1.0),
            _ if capability < 89 => (1, 68.0, 470.0, 1.0),
            _ => (1, 7.0, 470.0, 0.5),
        };
        let (width, step) = (params::FLOAT_TILE_COLUMNS / parts, 32 / parts);
        Self { rows: params::TILE_ROWS, width, step, multiplying, unpacking, tensor: [0.0, products] }
    }

    fn of_blocks(family: &str, dtype: DType, capability: u32) -> Self {
        use DType::*;
        let unpacking = match dtype {
            Q8_0 => 230.0,
            Q4_0 | Q4_1 | Q4_K => 310.0,
            Q5_0 | Q5_1 | Q5_K | Q6_K | Q2_K => 400.0,
            IQ3_XXS | IQ3_S => 590.0,
            _ => 480.0,
        };
        // The exact kernel pays for each group's offset, and for a scale to each half of a group.
        let (multiplying, rounding) = match (family, dtype) {
            ("matmul_int8", Q2_K) => (34.0, 0.0),
            ("matmul_int8", Q3_K | Q6_K | IQ2_XS | IQ2_S) => (21.0, 0.0),
            ("matmul_int8", Q4_1 | Q5_1 | Q4_K | Q5_K) => (16.0, 0.0),
            ("matmul_int8", _) => (12.0, 0.0),
            (_, Q6_K) => (8.2, 75.0),
            _ => (6.0, 75.0),
        };
        Self {
            rows: params::TILE_ROWS,
            width: if family == "matmul_fast" {
                params::WIDE_TILE_COLUMNS
            } else {
                params::INT8_TILE_COLUMNS
            },
            step: if family == "matmul_fast" { params::WIDE_TILE_COLUMNS / 2 } else { 16 },
            // On 7.5, a product takes four instructions.
            multiplying: multiplying + if capability < 80 { 3.0 } else { 0.0 },
            unpacking: unpacking + rounding,
            tensor: [1.0, 0.0],
        }
    }
}

impl Card {
    pub(super) fn tiles(self, launch: &Launch, task: &Task) -> Option<Effort> {
        let params: MatmulParams = launch.params()?;
        let tile = Tile::of(launch.family, dtype_of(task, params.type_)?, self.capability);
        let ([column_tiles, row_tiles, depth], step) = (launch.grid(), f64::from(tile.step));
        let (column_tiles, columns) = match Experts::of(task) {
            // The grid has room for any choice of experts. On average, each one's last tile and step are half full.
            Some(experts) => {
                let [choices, used] = experts.expected_use();
                let in_whole = |unit: f64| f64::max(choices / unit + used / 2.0, used);
                (in_whole(tile.width.into()), step * in_whole(step))
            }
            None => (column_tiles, params.columns.next_multiple_of(tile.step).into()),
        };
        let blocks = self.whole_waves(column_tiles * row_tiles * depth);
        let (rows, columns) = (f64::from(tile.rows), columns / column_tiles);
        let weights = rows * f64::from(params.len) / f64::from(params.splits);
        let main_loop = weights * (tile.multiplying * columns + tile.unpacking) / PRODUCT;
        let results = rows * columns * (STORE + if params.splits > 1 { SHARE } else { 0.0 });
        let [int8_products, f16_products] = tile.tensor.map(|each| each * blocks * weights * columns);
        Some(Effort { int8_products, f16_products, ..instructions(blocks * (START + main_loop + results)) })
    }
}

/// The kernel that rewrites a matmul's vectors.
pub(super) fn staging(launch: &Launch, params: &ActivationParams) -> Effort {
    // For each value: the instructions, and the bytes written.
    let (each, bytes) = match launch.kernel.as_str() {
        "to_bf16_pairs" => (0.8, 4.0),
        "to_scaled_f16" => (0.5, 2.0),
        "to_e4m3_blocks" => (1.15, 1.0),
        _ => (0.5, 1.25),
    };
    let values = f64::from(params.extent.len) * f64::from(params.extent.rows);
    Effort { own_bytes: Some((size_of::<f32>() as f64 + bytes) * values), ..instructions(each * values) }
}

/// The type that kernels know by `code`, among the task's.
fn dtype_of(task: &Task, code: u32) -> Option<DType> {
    task.sources.iter().map(|source| source.dtype).find(|&dtype| type_code(dtype) == code)
}

/// The instructions that a matrix-vector kernel spends on a weight. Each line lies on or above the counts in machine
/// code that `tools/kernel_report.py` gives for its types, which are a thread's.
fn weight_instructions(dtype: DType, vectors: u32) -> f64 {
    let (first, added) = match dtype {
        DType::IQ4_NL | DType::IQ4_XS | DType::MXFP4 => (3.1, 0.45),
        DType::IQ3_XXS | DType::IQ3_S => (3.7, 0.45),
        DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => (2.5, 0.5),
        DType::Q2_K | DType::Q3_K => (1.95, 0.6),
        _ if dtype.is_fp8() => (7.4, 1.3),
        _ if dtype.is_float() => (2.8, 1.4),
        _ => (1.75, 0.45),
    };
    (first + added * f64::from(vectors - 1)) / WARP as f64
}

pub(super) fn matvec(launch: &Launch, task: &Task) -> Option<Effort> {
    let params = launch.params::<MatmulParams>().filter(|params| params.columns > 1)?;
    let mut per_value = 0.0;
    for job in &params.jobs[..params.job_count as usize] {
        for code in [job.type_].into_iter().chain((job.up.data != 0).then_some(job.up_type)) {
            per_value += f64::from(job.rows) * weight_instructions(dtype_of(task, code)?, params.columns);
        }
    }
    Some(instructions(per_value * f64::from(params.len) * launch.grid()[2]))
}

/// Each choice of an expert is a product with one vector.
pub(super) fn experts_matvec(experts: &Experts) -> Option<Effort> {
    let ([len, rows, ..], [choices, _]) = (experts.bank.w.shape, experts.expected_use());
    let per_weight: f64 = experts.banks().map(|bank| weight_instructions(bank.w.dtype, 1)).sum();
    (experts.indices.shape[1] > 1).then(|| instructions(choices * len as f64 * rows as f64 * per_weight))
}
