//! ggml's device interface: `PIEBALD0`, `PIEBALD1` and so on.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use piebald::{Context, DeviceId, Result};

use super::buffer_type::{BufferType, Kind};
use super::{PLUGIN, backend, caught, devices, with_engine};
use crate::abi;
use crate::engine::report;
use crate::layout::Layout;
use crate::snapshot::Step;

pub struct Device {
    pub interface: &'static abi::Device,
    pub split_type: BufferType,
    name: CString,
    buffer_type: BufferType,
    /// Only a card has one.
    pinned_type: Option<BufferType>,
    description: CString,
    bus_id: Option<CString>,
}

impl Device {
    pub fn new(
        context: &Context,
        id: DeviceId,
        layout: Layout,
        registry: &'static abi::Registry,
    ) -> Result<Self> {
        let info = context.info(id)?;
        let text = |text: String| CString::new(text).unwrap_or_default();
        // llama.cpp drops a device whose bus id it has seen.
        let is_repeat = (0..id.0).any(|earlier| context.info(DeviceId(earlier)).is_ok_and(|it| it == info));
        let interface = Box::leak(Box::new(abi::Device {
            get_name,
            get_description,
            get_memory,
            get_type,
            get_props,
            init_backend: backend::new,
            get_buffer_type,
            get_host_buffer_type,
            buffer_from_host_ptr: None,
            supports_op,
            supports_buft,
            offload_op,
            events: [None; 3],
            registry,
            context: id.0,
        }));
        Ok(Self {
            interface,
            name: text(format!("PIEBALD{}", id.0)),
            buffer_type: BufferType::new(layout, interface, Kind::Plain),
            split_type: BufferType::new(layout, interface, Kind::Split),
            pinned_type: info.compute_capability.map(|_| BufferType::new(layout, interface, Kind::Pinned)),
            description: text(format!("{} ({})", info.name, info.id)),
            bus_id: info.bus_id.as_ref().filter(|_| !is_repeat).map(|id| text(id.to_ascii_lowercase())),
        })
    }

    pub fn of(device: &abi::Device) -> Option<&'static Self> {
        devices().get(device.context)
    }
}

pub extern "C" fn get_name(device: &abi::Device) -> *const c_char {
    Device::of(device).map_or(c"", |device| &device.name).as_ptr()
}

extern "C" fn get_description(device: &abi::Device) -> *const c_char {
    Device::of(device).map_or(c"", |device| &device.description).as_ptr()
}

/// The free and total bytes.
fn memory(device: &abi::Device) -> (usize, usize) {
    let Some(plugin) = &*PLUGIN else { return (0, 0) };
    let (context, id) = (&plugin.context, DeviceId(device.context));
    let sizes = caught(|| {
        let total = context.info(id)?.memory_bytes;
        Ok((context.free_bytes(id)?.unwrap_or(total) as usize, total as usize))
    });
    sizes.map_err(|error| report(&error)).unwrap_or_default()
}

unsafe extern "C" fn get_memory(device: &abi::Device, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes two places to fill.
    unsafe { (*free, *total) = memory(device) };
}

extern "C" fn get_type(_: &abi::Device) -> c_int {
    abi::DEVICE_TYPE_GPU
}

unsafe extern "C" fn get_props(device: &abi::Device, place: *mut abi::DeviceProperties) {
    let (memory_free, memory_total) = memory(device);
    let bus_id = Device::of(device).and_then(|device| device.bus_id.as_ref());
    let properties = abi::DeviceProperties {
        name: get_name(device),
        description: get_description(device),
        memory_free,
        memory_total,
        device_type: get_type(device),
        device_id: bus_id.map_or(ptr::null(), |id| id.as_ptr()),
        capabilities: [false, get_host_buffer_type(device).is_some(), false, false, true],
    };
    // SAFETY: ggml passes a place to fill.
    unsafe { place.write(properties) };
}

extern "C" fn get_buffer_type(device: &abi::Device) -> Option<&'static abi::BufferType> {
    Device::of(device).map(|device| &device.buffer_type.interface)
}

/// All cards give the first one's, as `-sm tensor` has no use for it otherwise.
extern "C" fn get_host_buffer_type(device: &abi::Device) -> Option<&'static abi::BufferType> {
    Device::of(device)?.pinned_type.as_ref()?;
    devices().iter().find_map(|card| Some(&card.pinned_type.as_ref()?.interface))
}

extern "C" fn supports_buft(device: &abi::Device, asked: *const abi::BufferType) -> bool {
    Device::of(device).is_some_and(|own| own.buffer_type.is(asked) || own.split_type.is(asked))
}

extern "C" fn supports_op(device: &abi::Device, node: &abi::Tensor) -> bool {
    let answer = with_engine(|plugin, engine| {
        let step = Step::of(&plugin.host, DeviceId(device.context), node, 0);
        let is_split = |tensor: &abi::Tensor| {
            let buffer_type = tensor.buffer().map(|buffer| plugin.host.fields(buffer).buffer_type);
            buffer_type.is_some_and(|asked| devices().iter().any(|device| device.split_type.is(asked)))
        };
        // llama.cpp places a weight by asking about its op before it has data. Only matmuls gain from a split.
        let mut sources = node.sources().iter().enumerate();
        let would_split_badly = sources.any(|(index, source)| {
            source.is_some_and(|source| source.data == 0 && is_split(source))
                && !matches!((step.op, index), ("MUL_MAT" | "MUL_MAT_ID", 0))
        });
        Ok(step.is_metadata() || (!would_split_badly && engine.support.runs(&engine.memory, step)))
    });
    answer.unwrap_or(false)
}

/// Whether a batch is large enough to be worth uploading a weight that is in main memory.
extern "C" fn offload_op(device: &abi::Device, node: &abi::Tensor) -> bool {
    let (Some(plugin), Some(_)) = (&*PLUGIN, get_host_buffer_type(device)) else { return false };
    let [_, rows, planes, cubes] = node.shape();
    let tokens = match plugin.host.op_name(node) {
        // It reads only a few rows of its table.
        "GET_ROWS" => return false,
        "MUL_MAT" => rows * planes * cubes,
        _ if planes > 1 || node.sources().len() > 2 => planes,
        _ => rows,
    };
    tokens >= plugin.offload_tokens
}
