//! Chooses the kernels for a task, with their grids and parameters. It needs no hardware.
//!
//! One function answers all three questions about a task: whether the card can run it, how much workspace it
//! needs, and what to launch. For the first two it runs on made-up addresses.

mod attention;
mod copy;
mod effort;
mod exchange;
mod matmul;
mod recurrent;
mod rope;
mod route;
mod rows;

use bytemuck::Pod;

use self::route::Route;
use super::{pack, params, types::type_code};
use crate::backend::Buffers;
use crate::buffer::{ALIGNMENT, Space, Span};
use crate::graph::Op;
use crate::sched::{
    Attention, DeltaNet, Effort, ExchangeTask, Experts, Fused, HeadWrite, Kernel, Operand, Products,
    RoundedSum, Router, Target, Task,
};
use crate::{DType, DeviceInfo, Error, Result};

const OLDEST_CAPABILITY: u32 = 75;
const WARP: usize = 32;
/// The greatest size of a grid's second and third dimensions.
const GRID_LIMIT: usize = 65535;
/// The counters at the start of the workspace, by which a kernel's blocks find the last to end. They are zero
/// between kernels, so nothing else may be put there.
const COUNTERS: usize = 4096;
const COUNTER_BYTES: usize = COUNTERS * size_of::<u32>();

/// What the choice of kernels depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Card {
    /// Such as 86.
    pub capability: u32,
    multiprocessors: usize,
}

pub(super) struct Launch {
    /// The file in `kernels/`.
    pub family: &'static str,
    pub kernel: String,
    pub grid: [u32; 3],
    pub block: [u32; 2],
    pub shared_bytes: u32,
    /// The kernel's one argument.
    pub params: Vec<u64>,
    /// Why this is slower than it could be, if that is worth saying.
    pub warning: Option<&'static str>,
}

impl Card {
    pub fn new(info: &DeviceInfo) -> Result<Self> {
        let (major, minor) = info.compute_capability.unwrap_or_default();
        let capability = major.saturating_mul(10).saturating_add(minor);
        if capability < OLDEST_CAPABILITY {
            let reason = format!(
                "{} has compute capability {major}.{minor}; the kernels need 7.5 or later",
                info.name
            );
            return Err(Error::Device { device: info.id.clone(), reason });
        }
        Ok(Self { capability, multiprocessors: info.multiprocessors.unwrap_or(1).max(1) as usize })
    }

    /// The launches that compute `task` in memory that must belong to `space`.
    pub fn bind(self, task: &Task, buffers: &Buffers, workspace: Span, space: Space) -> Result<Vec<Launch>> {
        for operand in task.sources.iter().chain(&task.outputs) {
            let start = buffers.span(operand)?.address_in(space)? - operand.offset as u64;
            if !start.is_multiple_of(ALIGNMENT as u64) {
                return Err(Error::Schedule(format!("a buffer of {} is not aligned", task.kernel)));
            }
        }
        let start = |operand: &Operand| buffers.0[operand.buffer.0].address_in(space).unwrap_or(0);
        let plan = self.plan(task, &start, workspace.address_in(space).unwrap_or(0));
        let plan =
            plan.ok_or_else(|| Error::Schedule(format!("the card has no kernel for this {}", task.kernel)))?;
        if plan.workspace_used > 0 {
            workspace.part(0, plan.workspace_used)?.address_in(space)?;
        }
        Ok(plan.launches)
    }

    fn plan<'a>(
        self,
        task: &Task,
        buffer_start: &'a dyn Fn(&Operand) -> u64,
        workspace: u64,
    ) -> Option<Plan<'a>> {
        let mut plan = Plan {
            card: self,
            is_exact: task.is_exact,
            buffer_start,
            workspace,
            workspace_used: 0,
            launches: Vec::new(),
        };
        task.sources.iter().chain(&task.outputs).all(is_addressable).then_some(())?;
        plan.add(task).map(|()| plan)
    }

    fn rehearse(self, task: &Task) -> Option<Plan<'static>> {
        self.plan(task, &|_| ALIGNMENT as u64, ALIGNMENT as u64)
    }
}

impl Target for Card {
    fn supports(&self, task: &Task) -> bool {
        self.rehearse(task).is_some()
    }

    fn workspace(&self, task: &Task) -> usize {
        self.rehearse(task).map_or(0, |plan| plan.workspace_used)
    }

    fn counter_bytes(&self) -> usize {
        COUNTER_BYTES
    }

    fn efforts(&self, task: &Task, keys: f64) -> Vec<Effort> {
        let launches = self.rehearse(task).map(|plan| plan.launches).unwrap_or_default();
        launches.iter().map(|launch| self.effort(launch, task, keys).unwrap_or_default()).collect()
    }

    fn packed_row_bytes(&self, dtype: DType, row_len: usize) -> Option<usize> {
        pack::row_bytes(dtype, row_len)
    }

    fn post_bytes(&self, cards: usize, values: usize) -> usize {
        super::mailboxes::post_bytes(cards, values)
    }

    fn is_host(&self) -> bool {
        false
    }

    fn captures(&self) -> bool {
        true
    }
}

/// Kernels count rows, and values in a row, in 31 bits. Byte offsets have 64.
fn is_addressable(operand: &Operand) -> bool {
    let alignment = match operand.dtype {
        _ if operand.packed => 16,
        dtype if dtype.is_fp8() => 1,
        dtype if dtype.is_quantized() => 2 - dtype.block_bytes() % 2,
        dtype => dtype.block_bytes(),
    };
    let longest = if operand.dtype.is_quantized() { i32::MAX / 4 } else { i32::MAX };
    operand.shape[0] <= longest as usize
        && operand.rows() <= i32::MAX as usize
        && is_aligned(operand, alignment)
}

/// Whether every row starts at a multiple of `bytes`.
fn is_aligned(operand: &Operand, bytes: usize) -> bool {
    operand.offset.is_multiple_of(bytes)
        && row_strides(operand).iter().all(|stride| stride.is_multiple_of(bytes as u64))
}

/// A dimension of size one gets a stride of zero, so that it broadcasts.
fn row_strides(operand: &Operand) -> [u64; 3] {
    [1, 2, 3].map(|axis| if operand.shape[axis] == 1 { 0 } else { operand.strides[axis] as u64 })
}

fn extent(operand: &Operand) -> params::Extent {
    let [len, n1, n2, _] = operand.shape.map(|size| size as u32);
    params::Extent { len, n1, n2, rows: operand.rows() as u32 }
}

/// Where the workspace is free again after `bytes` that are reserved from `offset`.
fn workspace_end(offset: usize, bytes: usize) -> usize {
    offset.max(COUNTER_BYTES) + bytes.next_multiple_of(ALIGNMENT)
}

/// The launches of one task, as they are chosen. A method gives `None` if the card has no kernel for its part.
struct Plan<'a> {
    card: Card,
    is_exact: bool,
    buffer_start: &'a dyn Fn(&Operand) -> u64,
    workspace: u64,
    workspace_used: usize,
    launches: Vec<Launch>,
}

impl Plan<'_> {
    fn add(&mut self, task: &Task) -> Option<()> {
        let (sources, out) = (&task.sources[..], &task.outputs[0]);
        match task.kernel {
            Kernel::Op(Op::MulMat)
            | Kernel::Fused(Fused::MulMatAdd | Fused::MulMatGlu(_) | Fused::Products(_)) => {
                self.products(&Products::of(task)?)
            }
            Kernel::Op(Op::Rope(_) | Op::Hadamard { .. }) | Kernel::Fused(Fused::HeadWrites(_)) => {
                self.head_writes(&HeadWrite::of(task)?)
            }
            Kernel::Op(Op::Attention { .. }) | Kernel::Fused(Fused::Attention { .. }) => {
                self.attention(&Attention::of(task)?)
            }
            Kernel::Fused(Fused::DeltaNet(_)) => self.delta_net(&DeltaNet::of(task)?),
            Kernel::Op(Op::CausalConv { activation }) => self.causal_conv(task, activation),
            Kernel::Op(Op::DeltaRule { scale }) => self.delta_rule(task, scale),
            Kernel::Op(Op::Copy) => self.copy(&sources[0], out),
            Kernel::Op(Op::GetRows { first_row }) => self.get_rows(&sources[0], &sources[1], first_row, out),
            Kernel::Op(Op::SetRows { first_row, .. }) => {
                self.set_rows(&sources[0], &sources[1], first_row, out)
            }
            Kernel::Op(Op::Binary(op)) => self.elementwise(rows::binary(op), [0.0; 2], sources, out),
            Kernel::Op(Op::Unary(op)) => self.elementwise(rows::unary(op), [0.0; 2], sources, out),
            Kernel::Op(Op::Glu(op)) => self.elementwise(rows::glu(op), [0.0; 2], sources, out),
            Kernel::Op(Op::Clamp { min, max }) => {
                self.elementwise(params::FUNCTION_CLAMP, [min, max], sources, out)
            }
            Kernel::Op(Op::Scale { scale, bias }) => {
                self.elementwise(params::FUNCTION_SCALE, [scale, bias], sources, out)
            }
            Kernel::Fused(Fused::Sum) => self.sum(sources, out),
            Kernel::Op(Op::Norm { kind, eps }) | Kernel::Fused(Fused::NormAffine { kind, eps }) => {
                self.norm(kind, eps, sources, out)
            }
            Kernel::Op(Op::SoftMax { scale }) => self.soft_max(scale, sources, out),
            Kernel::Op(Op::SumRows) => self.reduce("sum_rows", &sources[0], out, Default::default()),
            Kernel::Op(Op::Argmax) => self.reduce("argmax", &sources[0], out, Default::default()),
            Kernel::Op(Op::TopK { count, first, of_pairs }) => {
                self.top_k(count, first, of_pairs, &sources[0], out)
            }
            Kernel::Op(Op::TopKIndices { count }) => self.top_k(count, 0, false, &sources[0], out),
            Kernel::Op(Op::ExpertShares(routing)) => {
                self.route(Route { routing, logits: &sources[0], indices: &sources[1], shares: out }, true)
            }
            Kernel::Fused(Fused::Route(routing)) => self
                .route(Route { routing, logits: &sources[0], indices: out, shares: &task.outputs[1] }, false),
            Kernel::Fused(Fused::Router(_)) => self.router(&Router::of(task)?),
            Kernel::Op(Op::MulMatId(_)) | Kernel::Fused(Fused::Experts(_)) => {
                self.experts(&Experts::of(task)?)
            }
            Kernel::Exchange(_) => self.exchange(&ExchangeTask::of(task)?),
            Kernel::RoundPart => self.round_part(&sources[0], out),
            Kernel::SumRounded => self.sum_rounded(&RoundedSum::of(task)?),
        }
    }

    fn address(&self, operand: &Operand) -> u64 {
        (self.buffer_start)(operand) + operand.offset as u64
    }

    fn optional(&self, operand: Option<&Operand>) -> u64 {
        operand.map_or(0, |operand| self.address(operand))
    }

    fn rows(&self, operand: &Operand) -> params::Rows {
        params::Rows { data: self.address(operand), stride: row_strides(operand) }
    }

    fn optional_rows(&self, operand: Option<Operand>) -> params::Rows {
        operand.map(|operand| self.rows(&operand)).unwrap_or_default()
    }

    fn tensor(&self, operand: &Operand) -> params::Tensor {
        params::Tensor {
            rows: self.rows(operand),
            shape: operand.shape.map(|size| size as u32),
            type_: type_code(operand.dtype),
            packed: operand.packed.into(),
        }
    }

    /// The address of `bytes` of workspace.
    fn reserve(&mut self, bytes: usize) -> u64 {
        self.reserve_from(self.workspace_used, bytes)
    }

    /// The same where the launches so far are done with all from `offset` on.
    fn reserve_from(&mut self, offset: usize, bytes: usize) -> u64 {
        self.workspace_used = self.workspace_used.max(workspace_end(offset, bytes));
        self.workspace + offset.max(COUNTER_BYTES) as u64
    }

    /// The address of `count` counters for `is_last_block`, or `None` if there aren't so many.
    fn counters(&mut self, count: usize) -> Option<u64> {
        self.workspace_used = self.workspace_used.max(COUNTER_BYTES);
        (count <= COUNTERS).then_some(self.workspace)
    }

    fn launch(
        &mut self,
        (family, kernel): (&'static str, &str),
        grid: [usize; 3],
        block: [usize; 2],
        params: &impl Pod,
    ) -> Option<&mut Launch> {
        if grid[0] > i32::MAX as usize || grid[1].max(grid[2]) > GRID_LIMIT {
            return None;
        }
        self.launches.push(Launch {
            family,
            kernel: kernel.into(),
            grid: grid.map(|size| size as u32),
            block: block.map(|size| size as u32),
            shared_bytes: 0,
            params: bytemuck::pod_collect_to_vec(bytemuck::bytes_of(params)),
            warning: None,
        });
        self.launches.last_mut()
    }
}
