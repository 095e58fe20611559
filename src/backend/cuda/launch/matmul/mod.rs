//! Matmuls. The kernel follows the weights' type and layout, the number of vectors, and the card.

mod decode;
mod experts;
mod grouped;
mod tiles;
mod warps;

use self::decode::MOST_VECTORS;
use self::experts::Mixture;
use self::tiles::Tiling;
use self::warps::BATCHED;
use super::params::{self, ActivationParams, MatmulJob, MatmulParams};
use super::{GRID_LIMIT, Plan, WARP, extent, is_aligned, rows, type_code, workspace_end};
use crate::DType;
use crate::buffer::ALIGNMENT;
use crate::dtype::fp8::{ScaleFormat, TILE};
use crate::sched::{MAX_PARTS, Operand, Product, Products};

const BATCH_COLUMNS: usize = params::BATCH_COLUMNS as usize;
const GROUP: usize = 32;
/// Slow paths are only worth a warning from this many weights.
const LARGE: usize = 1 << 20;

const _: () = assert!(params::MAX_JOBS as usize == MAX_PARTS && size_of::<MatmulParams>() <= 4096);

/// How an activations kernel rewrites `x` for the matmul that follows.
#[derive(Clone, Copy, PartialEq)]
enum Staging {
    Int8,
    /// With a scale for each `span` values, and padded to this many vectors.
    Int8Steps {
        span: u32,
        vectors: usize,
    },
    ScaledF16,
    Bf16Pairs,
    E4m3(ScaleFormat),
}

struct Matmul<'a, 'b> {
    plan: &'a mut Plan<'b>,
    products: &'a Products,
    /// With it, each vector meets the matrices that it chose, and only the tile kernels will do.
    mixture: Option<&'a Mixture<'a>>,
    /// Those of the launch that is being chosen.
    parts: Vec<&'a Product>,
    params: MatmulParams,
    /// What the workspace holds, from where to where.
    staged: Option<Staging>,
    workspace_start: usize,
    staged_end: usize,
    len: usize,
    columns: usize,
    batch: usize,
}

impl Plan<'_> {
    /// A decode kernel takes matrices of many types at once. The rest have a launch for each kind of matrix.
    pub(super) fn products(&mut self, products: &Products) -> Option<()> {
        let mut matmul = Matmul::new(self, products);
        let mut rest = matmul.decode(products.parts.iter().collect())?;
        // Kinds that can share staged vectors follow one another.
        rest.sort_by_key(|part| (has_integer_blocks(part.w.dtype), part.w.dtype.block_len(), part.w.packed));
        while let Some(w) = rest.first().map(|part| part.w) {
            let alike;
            (alike, rest) = rest.into_iter().partition(|part| kind(&part.w) == kind(&w));
            matmul.select(alike)?;
            matmul.of_one_kind(&w)?;
        }
        Some(())
    }

    fn job(&self, part: &Product) -> Option<MatmulJob> {
        let mut job = MatmulJob {
            weights: self.rows(&part.w),
            up: self.optional_rows(part.up),
            out: self.rows(&part.out),
            rows: part.w.shape[1] as u32,
            type_: type_code(part.w.dtype),
            up_type: type_code(part.up.unwrap_or(part.w).dtype),
            ..Default::default()
        };
        for (index, addend) in part.addends.iter().enumerate() {
            *job.addends.get_mut(index)? = self.rows(addend);
        }
        Some(job)
    }
}

fn matrices(part: &Product) -> impl Iterator<Item = &Operand> {
    [&part.w].into_iter().chain(&part.up)
}

/// What the matrices of a launch must have in common, on all but the decode kernels.
fn kind(w: &Operand) -> (DType, bool, usize, usize) {
    (w.dtype, w.packed, w.shape[2], w.shape[3])
}

fn has_integer_blocks(dtype: DType) -> bool {
    !dtype.is_float() && !dtype.is_fp8()
}

impl<'a, 'b> Matmul<'a, 'b> {
    fn new(plan: &'a mut Plan<'b>, products: &'a Products) -> Self {
        let [len, columns, n2, n3] = products.x.shape;
        let mut params = MatmulParams {
            x: plan.rows(&products.x),
            len: len as u32,
            columns: columns as u32,
            n2: n2 as u32,
            activation: products.glu.map_or(params::FUNCTION_NONE, rows::glu),
            ..Default::default()
        };
        if let Some((weight, eps)) = &products.norm {
            (params.norm_weight, params.eps) = (plan.address(weight), *eps);
        }
        let (parts, workspace_start) = (Vec::new(), plan.workspace_used);
        Self {
            plan,
            products,
            mixture: None,
            parts,
            params,
            staged: None,
            workspace_start,
            staged_end: workspace_start,
            len,
            columns,
            batch: n2 * n3,
        }
    }

    /// Makes `parts` the jobs of the next launch.
    fn select(&mut self, parts: Vec<&'a Product>) -> Option<()> {
        for (index, part) in parts.iter().enumerate() {
            *self.params.jobs.get_mut(index)? = self.plan.job(part)?;
        }
        (self.params.job_count, self.parts) = (parts.len() as u32, parts);
        Some(())
    }

    fn matrices(&self) -> impl Iterator<Item = &Operand> {
        self.parts.iter().flat_map(|part| matrices(part))
    }

    /// Quantised experts in ggml's layout have just been uploaded, which took longer than any kernel.
    fn if_large(&self, w: &Operand, warning: &'static str) -> Option<&'static str> {
        let is_uploaded = self.mixture.is_some() && w.dtype.is_quantized() && !w.packed;
        (self.len * w.rows() >= LARGE && !is_uploaded).then_some(warning)
    }

    /// `w` stands for all the matrices in type and layout.
    fn of_one_kind(&mut self, w: &Operand) -> Option<()> {
        if self.matrices().any(|other| kind(other) != kind(w)) {
            return None;
        }
        let [_, _, n2, n3] = self.products.x.shape;
        (self.params.share2, self.params.share3) = ((n2 / w.shape[2]) as u32, (n3 / w.shape[3]) as u32);
        self.of_type(w)
    }

    fn of_type(&mut self, w: &Operand) -> Option<()> {
        (self.params.type_, self.params.packed) = (type_code(w.dtype), w.packed.into());
        if has_integer_blocks(w.dtype) { self.of_integer_blocks(w) } else { self.of_floats(w) }
    }

    fn of_floats(&mut self, w: &Operand) -> Option<()> {
        // These kernels read `x` as it is, so a norm before them stays a task of its own.
        if self.products.norm.is_some() {
            return None;
        }
        let (dtype, capability) = (w.dtype, self.plan.card.capability);
        let (name, piece) =
            if dtype.is_fp8() { ("fp8", 16) } else { (dtype.name(), 16 / dtype.block_bytes()) };
        let whole_pieces = self.len.is_multiple_of(piece);
        let wide = self.matrices().all(|w| is_aligned(w, 16))
            && if dtype.is_fp8() { w.packed } else { whole_pieces };
        // A few vectors aren't worth rounding to e4m3, nor the kernel that has no tensor cores.
        let is_tiled_early = dtype == DType::F16 || (dtype == DType::BF16 && capability >= 80);
        let wants_tiles = self.mixture.is_some()
            || self.columns > if is_tiled_early { MOST_VECTORS } else { BATCH_COLUMNS };
        if !wants_tiles && wide && whole_pieces && is_aligned(&self.products.x, 16) {
            return self.matvec(("matvec_batch_float", &format!("matvec_batch_{name}")), BATCHED).map(drop);
        }
        let staging = match dtype {
            _ if !wide || !wants_tiles => None,
            DType::F16 => Some(Staging::ScaledF16),
            DType::BF16 if capability >= 80 => Some(Staging::Bf16Pairs),
            DType::FP8 | DType::FP8_UE8M0 if capability >= 100 => Some(Staging::E4m3(ScaleFormat::Ue8m0)),
            DType::FP8 | DType::FP8_UE8M0 => Some(Staging::E4m3(ScaleFormat::F32)),
            _ => None,
        };
        if let Some(staging) = staging {
            self.stage(staging)?;
            return self
                .tiles(("matmul_float", &format!("matmul_{name}")), Tiling::of_floats(dtype))
                .map(drop);
        }
        let warning = match dtype {
            DType::F32 if wants_tiles => None,
            DType::BF16 if wide && capability < 80 => {
                self.if_large(w, "this card's tensor cores lack bf16; f16 or q8_0 would prefill faster")
            }
            _ => self.if_large(
                w,
                "a matmul whose rows aren't aligned multiples of 16 bytes runs on a slower kernel",
            ),
        };
        self.tiles(("matmul_plain", "matmul_plain"), Tiling::PLAIN)?.warning = warning;
        Some(())
    }

    /// Launches the kernel that rewrites `x` into the workspace, with the norm if there is one, unless the
    /// launch before needed the same.
    fn stage(&mut self, staging: Staging) -> Option<()> {
        const THREADS: usize = 256;
        if self.staged.replace(staging) == Some(staging) {
            return Some(());
        }
        let (x, len) = (&self.products.x, self.len);
        let mut params = ActivationParams {
            extent: extent(x),
            x: self.params.x,
            norm_weight: self.params.norm_weight,
            eps: self.params.eps,
            ..Default::default()
        };
        let mut rows = x.rows();
        // The bytes of a row's codes and scales, and the values that a block takes at a time.
        let (kernel, code_bytes, scale_bytes, chunk) = match staging {
            Staging::Int8 => ("to_int8", len, len / GROUP * 8, 8 * THREADS),
            Staging::Int8Steps { span, vectors } => {
                (params.span, rows, self.params.vectors) = (span, vectors, vectors as u32);
                let steps = len.div_ceil(params::STEP_LEN as usize);
                let scale_bytes = steps * size_of::<params::StepScales>();
                ("to_int8_steps", steps * params::STEP_LEN as usize, scale_bytes, 8 * THREADS)
            }
            Staging::ScaledF16 => ("to_scaled_f16", 2 * len, 4, len),
            Staging::Bf16Pairs => ("to_bf16_pairs", 4 * len, 0, len),
            Staging::E4m3(format) => {
                params.ue8m0 = (format == ScaleFormat::Ue8m0).into();
                ("to_e4m3_blocks", len.next_multiple_of(16), len.div_ceil(TILE) * 4, 4 * THREADS)
            }
        };
        // The launches before are done with what they staged.
        let code_bytes = (rows * code_bytes).next_multiple_of(ALIGNMENT);
        let bytes = code_bytes + rows * scale_bytes;
        params.codes = self.plan.reserve_from(self.workspace_start, bytes);
        params.scales = params.codes + code_bytes as u64;
        self.staged_end = workspace_end(self.workspace_start, bytes);
        (self.params.codes, self.params.scales) = (params.codes, params.scales);
        let chunks =
            (4 * self.plan.card.multiprocessors / rows).clamp(1, len.div_ceil(chunk).min(GRID_LIMIT));
        let threads = len.div_ceil(8).next_multiple_of(WARP).min(THREADS);
        self.plan.launch(("activations", kernel), [rows, chunks, 1], [threads, 1], &params).map(drop)
    }
}
