//! The functions that ggml calls. No panic leaves them, and each error is logged.

mod backend;
mod buffer;
mod buffer_type;
mod device;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use parking_lot::Mutex;
use piebald::{Context, Error, Result, io::SliceCache};

use self::device::Device;
use crate::abi::{self, Status};
use crate::engine::{Engine, report};
use crate::host::Host;
use crate::{log, settings};

struct Plugin {
    host: Host,
    context: Context,
    registry: &'static abi::Registry,
    devices: Vec<Device>,
    /// The smallest batch for which weights in main memory are uploaded.
    offload_tokens: usize,
    engine: Mutex<Engine>,
}

static PLUGIN: LazyLock<Option<Plugin>> = LazyLock::new(|| {
    let host = caught(Host::find).map_err(log::print_error).ok()?;
    log::install(host.log);
    caught(|| Plugin::open(host)).map_err(|error| report(&error)).ok()
});

pub fn registry() -> Option<&'static abi::Registry> {
    PLUGIN.as_ref().map(|plugin| plugin.registry)
}

impl Plugin {
    fn open(host: Host) -> Result<Self> {
        if !host.is_tested {
            tracing::warn!("ggml {} has a known layout, but hasn't been tested", host.version);
        }
        let context = settings::open_devices()?;
        let (slice_types, cache) = (settings::slice_types(&context)?, SliceCache::from_env()?);
        let engine =
            Mutex::new(Engine::new(context.clone(), slice_types, cache, settings::compile_options()?));
        let registry = Box::leak(Box::new(abi::Registry {
            api_version: host.layout.api_version,
            get_name,
            get_device_count,
            get_device,
            get_proc_address,
            context: 0,
        }));
        let devices =
            context.devices().into_iter().map(|id| Device::new(&context, id, host.layout, registry));
        let (devices, offload_tokens) = (devices.collect::<Result<_>>()?, settings::offload_tokens()?);
        Ok(Self { host, context, registry, devices, offload_tokens, engine })
    }
}

fn caught<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // The panic hook has printed the details.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::Invalid("internal error".into())))
}

/// Runs `body` with the engine to itself.
fn with_engine<T>(body: impl FnOnce(&Plugin, &mut Engine) -> Result<T>) -> Result<T, Status> {
    let plugin = PLUGIN.as_ref().ok_or(abi::FAILED)?;
    caught(|| body(plugin, &mut plugin.engine.lock())).map_err(|error| report(&error))
}

/// As [`with_engine`], for a call that can't return an error. The next graph fails in its place.
fn with_no_status<T>(body: impl FnOnce(&Plugin, &mut Engine) -> Result<T>) -> Option<T> {
    let outcome = with_engine(body);
    if let (Err(status), Some(plugin)) = (&outcome, &*PLUGIN) {
        plugin.engine.lock().failure = Some(*status);
    }
    outcome.ok()
}

fn devices() -> &'static [Device] {
    PLUGIN.as_ref().map_or(&[], |plugin| &plugin.devices)
}

extern "C" fn get_name(_: &abi::Registry) -> *const c_char {
    c"PIEBALD".as_ptr()
}

extern "C" fn get_device_count(_: &abi::Registry) -> usize {
    devices().len()
}

extern "C" fn get_device(_: &abi::Registry, index: usize) -> Option<&'static abi::Device> {
    devices().get(index).map(|device| device.interface)
}

unsafe extern "C" fn get_proc_address(_: &abi::Registry, name: *const c_char) -> *const c_void {
    // SAFETY: ggml passes a string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_split_buffer_type" => buffer_type::split_buffer_type as _,
        b"ggml_backend_comm_init" => backend::join_team as _,
        b"ggml_backend_comm_allreduce_tensor" => backend::all_reduce as _,
        b"ggml_backend_comm_free" => backend::free_team as _,
        _ => std::ptr::null(),
    }
}
