//! ggml's buffer interface. A buffer's context is its address.

use std::slice;
use std::sync::Arc;

use piebald::{DType, Result};

use super::{PLUGIN, with_engine, with_no_status};
use crate::abi::{self, Status};
use crate::host::Host;
use crate::memory::Memory;
use crate::region::zeroed;
use crate::snapshot::{Operand, Piece, Step};
use crate::weights::Tenant;

/// The most that a read of many runs takes from a card at once.
const STAGED_BYTES: usize = 4 << 20;

pub const INTERFACE: abi::BufferInterface = abi::BufferInterface {
    free_buffer,
    get_base,
    init_tensor,
    memset_tensor,
    set_tensor,
    get_tensor,
    set_tensor_2d,
    get_tensor_2d,
    cpy_tensor,
    clear,
    reset: None,
};

extern "C" fn free_buffer(buffer: &abi::Buffer) {
    with_no_status(|_, engine| engine.free(get_base(buffer)));
}

extern "C" fn get_base(buffer: &abi::Buffer) -> usize {
    PLUGIN.as_ref().map_or(0, |plugin| plugin.host.fields(buffer).context)
}

/// A tensor that has a place of its own for good.
fn tenant(host: &Host, buffer: &abi::Buffer, tensor: &abi::Tensor) -> Option<Tenant> {
    let is_passing = host.fields(buffer).usage == abi::USAGE_COMPUTE;
    (!is_passing && !tensor.is_view() && !tensor.ne.contains(&0)).then(|| Tenant {
        name: tensor.name().into(),
        // A result is written by kernels, so it has to stay plain bytes.
        dtype: DType::from_ggml_id(tensor.type_id).filter(|_| tensor.op == abi::OP_NONE),
        shape: tensor.shape(),
        address: tensor.data,
        len: (host.nbytes)(tensor),
    })
}

extern "C" fn init_tensor(buffer: &abi::Buffer, tensor: &abi::Tensor) -> Status {
    let tenant = PLUGIN.as_ref().and_then(|plugin| tenant(&plugin.host, buffer, tensor));
    tenant
        .and_then(|tenant| with_engine(|_, engine| engine.memory.admit(tenant)).err())
        .unwrap_or(abi::SUCCESS)
}

/// Changes memory, after the work that has been held back.
fn change(body: impl FnOnce(&mut Memory) -> Result<()>) {
    with_no_status(|_, engine| {
        engine.finish()?;
        body(&mut engine.memory)
    });
}

/// As [`change`], for a write to a tensor that may not have been announced.
fn write(buffer: &abi::Buffer, tensor: &abi::Tensor, body: impl FnOnce(&mut Memory) -> Result<()>) {
    let tenant = PLUGIN.as_ref().and_then(|plugin| tenant(&plugin.host, buffer, tensor));
    change(|memory| tenant.map_or(Ok(()), |tenant| memory.expect(tenant)).and_then(|()| body(memory)));
}

extern "C" fn clear(buffer: &abi::Buffer, value: u8) {
    change(|memory| memory.clear(get_base(buffer), value));
}

extern "C" fn memset_tensor(
    buffer: &abi::Buffer,
    tensor: &abi::Tensor,
    value: u8,
    offset: usize,
    len: usize,
) {
    write(buffer, tensor, |memory| memory.fill(tensor.data + offset, len, value));
}

unsafe extern "C" fn set_tensor(
    buffer: &abi::Buffer,
    tensor: &abi::Tensor,
    data: *const u8,
    offset: usize,
    len: usize,
) {
    // SAFETY: ggml passes that many bytes, and never none.
    let bytes = unsafe { slice::from_raw_parts(data, len) };
    write(buffer, tensor, |memory| memory.write(tensor.data + offset, bytes));
}

/// Writes `count` runs of `len` bytes. `-sm tensor` loads a range of columns so.
unsafe extern "C" fn set_tensor_2d(
    buffer: &abi::Buffer,
    tensor: &abi::Tensor,
    data: *const u8,
    offset: usize,
    len: usize,
    count: usize,
    tensor_stride: usize,
    data_stride: usize,
) {
    // SAFETY: ggml passes `count` runs of `len` bytes, that far apart.
    let runs = (0..count).map(|run| unsafe { slice::from_raw_parts(data.add(run * data_stride), len) });
    write(buffer, tensor, |memory| {
        let start = tensor.data + offset;
        if tensor_stride != len {
            return runs
                .enumerate()
                .try_for_each(|(run, bytes)| memory.write(start + run * tensor_stride, bytes));
        }
        let mut joined = zeroed(count * len)?;
        joined.chunks_mut(len).zip(runs).for_each(|(place, bytes)| place.copy_from_slice(bytes));
        memory.write(start, &joined)
    });
}

unsafe extern "C" fn get_tensor(
    _: &abi::Buffer,
    tensor: &abi::Tensor,
    data: *mut u8,
    offset: usize,
    len: usize,
) {
    // SAFETY: ggml passes room for that many bytes, and never none. They are only written.
    read(tensor.data + offset, unsafe { slice::from_raw_parts_mut(data, len) });
}

/// The inverse of [`set_tensor_2d`]. `-sm tensor` saves a cache so.
unsafe extern "C" fn get_tensor_2d(
    _: &abi::Buffer,
    tensor: &abi::Tensor,
    data: *mut u8,
    offset: usize,
    len: usize,
    count: usize,
    tensor_stride: usize,
    data_stride: usize,
) {
    // SAFETY: ggml passes room for `count` runs of `len` bytes, that far apart. They are only written.
    let runs = (0..count).map(|run| unsafe { slice::from_raw_parts_mut(data.add(run * data_stride), len) });
    // Each read waits for the card, so runs go together. A cache has one for each token.
    let together = (STAGED_BYTES / tensor_stride.max(len).max(1)).max(1);
    let mut staged = Vec::new();
    for (run, bytes) in runs.enumerate() {
        if run % together == 0 {
            staged.resize((together.min(count - run) - 1) * tensor_stride + len, 0);
            read(tensor.data + offset + run * tensor_stride, &mut staged);
        }
        bytes.copy_from_slice(&staged[run % together * tensor_stride..][..len]);
    }
}

fn read(address: usize, bytes: &mut [u8]) {
    let is_good = with_no_status(|_, engine| {
        engine.finish()?;
        engine.memory.read(address, bytes)?;
        Ok(engine.failure.is_none())
    });
    if is_good != Some(true) {
        // NaN in every float type, so that what a failed run left can't pass for an answer.
        bytes.fill(0xFF);
    }
}

/// Copies between plain bytes on any of our devices. ggml takes the rest through the host.
extern "C" fn cpy_tensor(_: &abi::Buffer, from: &abi::Tensor, to: &abi::Tensor) -> bool {
    let is_done = with_no_status(|plugin, engine| {
        let memory = &mut engine.memory;
        let (Some(_), Some(device)) = (memory.device_of_bytes(from.data), memory.device_of_bytes(to.data))
        else {
            return Ok(false);
        };
        let [from, to] = [from, to].map(|tensor| Operand::bytes_of(tensor, (plugin.host.nbytes)(tensor)));
        engine.finish()?;
        engine.hold_back(Arc::new(Piece::new(vec![Step::copy(device, from, to)])));
        engine.finish().map(|()| true)
    });
    is_done.unwrap_or(false)
}
