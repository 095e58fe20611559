//! ggml's buffer type interface: a device's own memory, a row split, and page-locked main memory.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::{ptr, slice};

use piebald::DeviceId;

use super::{PLUGIN, buffer, devices, with_engine, with_no_status};
use crate::abi;
use crate::layout::{Layout, TypeCallbacks};
use crate::memory::ALIGNMENT;
use crate::weights::is_layer_matrix;

/// The length of llama.cpp's list of shares.
const MAX_SHARES: usize = 16;

thread_local! {
    /// ggml asks the size of each tensor just before it allocates for them, and that is the only sign of what a
    /// buffer is for.
    static NEXT_HOLDS_MATRICES: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// For split tensors that have the device as their main one. No other device accepts it, or ggml would move
    /// their matmuls away from the rest of their layer.
    Split,
    /// ggml's CPU computes on it.
    Pinned,
}

#[repr(C)]
pub struct BufferType {
    pub interface: abi::BufferType,
    name: CString,
    device: DeviceId,
    kind: Kind,
}

impl BufferType {
    pub fn new(layout: Layout, device: &'static abi::Device, kind: Kind) -> Self {
        let callbacks = TypeCallbacks { get_name, alloc_buffer, get_alignment, get_alloc_size, is_host };
        let name = match kind {
            Kind::Plain => format!("PIEBALD{}", device.context),
            Kind::Split => format!("PIEBALD{}_Split", device.context),
            Kind::Pinned => "PIEBALD_Host".into(),
        };
        let (interface, name) =
            (layout.buffer_type(&callbacks, device), CString::new(name).unwrap_or_default());
        Self { interface, name, device: DeviceId(device.context), kind }
    }

    pub fn is(&self, asked: *const abi::BufferType) -> bool {
        ptr::eq(asked, &self.interface)
    }

    /// For the callbacks below, which ggml gives the interface that it found them in.
    fn of(interface: &abi::BufferType) -> &Self {
        // SAFETY: that is the first field of one of these.
        unsafe { &*ptr::from_ref(interface).cast() }
    }
}

/// The hook of `-sm row`.
pub unsafe extern "C" fn split_buffer_type(
    main: c_int,
    shares: *const f32,
) -> Option<&'static abi::BufferType> {
    let main = usize::try_from(main).ok()?;
    let device = devices().get(main)?;
    let mut copied = vec![0.0; devices().len()];
    if !shares.is_null() {
        let count = copied.len().min(MAX_SHARES);
        // SAFETY: the caller has a share for each device that it can use.
        copied[..count].copy_from_slice(unsafe { slice::from_raw_parts(shares, count) });
    }
    with_no_status(|_, engine| {
        engine.row_split.add(DeviceId(main), copied);
        Ok(&device.split_type.interface)
    })
}

extern "C" fn get_name(interface: &abi::BufferType) -> *const c_char {
    BufferType::of(interface).name.as_ptr()
}

extern "C" fn get_alignment(_: &abi::BufferType) -> usize {
    ALIGNMENT
}

extern "C" fn is_host(interface: &abi::BufferType) -> bool {
    BufferType::of(interface).kind == Kind::Pinned
}

extern "C" fn get_alloc_size(_: &abi::BufferType, tensor: &abi::Tensor) -> usize {
    if tensor.op != abi::OP_NONE {
        NEXT_HOLDS_MATRICES.set(false);
    } else if is_layer_matrix(&tensor.name(), tensor.shape()) {
        NEXT_HOLDS_MATRICES.set(true);
    }
    PLUGIN.as_ref().map_or(0, |plugin| (plugin.host.nbytes)(tensor))
}

extern "C" fn alloc_buffer(interface: &abi::BufferType, len: usize) -> *mut abi::Buffer {
    let (&BufferType { device, kind, .. }, holds_matrices) =
        (BufferType::of(interface), NEXT_HOLDS_MATRICES.take());
    let buffer = with_engine(|plugin, engine| {
        let host = &plugin.host;
        if kind != Kind::Pinned {
            let base = engine.allocate(device, len, kind == Kind::Split, holds_matrices)?;
            return Ok(host.new_buffer(interface, buffer::INTERFACE, base, len));
        }
        let mut bytes = match plugin.context.allocate_pinned(device, len) {
            Ok(bytes) => bytes,
            Err(error) => {
                tracing::warn!("{len} bytes of main memory aren't page-locked, and so copy slowly: {error}");
                return Ok((host.alloc_buffer)((host.cpu_buffer_type)(), len));
            }
        };
        // It is one of the CPU's buffers in all but its type and the way in which it is freed.
        let buffer = (host.cpu_buffer_over)(bytes.as_mut_ptr(), len);
        // SAFETY: ggml has just made it, and nothing else has it yet.
        unsafe {
            (*host.layout.fields(buffer)).buffer_type = interface;
            (*buffer).free_buffer = Some(free_pinned);
        }
        engine.pinned.insert(buffer.addr(), bytes);
        Ok(buffer)
    });
    buffer.unwrap_or(ptr::null_mut())
}

extern "C" fn free_pinned(buffer: &abi::Buffer) {
    with_no_status(|_, engine| Ok(engine.pinned.remove(&ptr::from_ref(buffer).addr())));
}
