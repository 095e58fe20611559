//! The driver's library and the functions that the backend calls.
//!
//! The types are cudarc's. Its loader isn't used, because that prefers `libcuda.so`, which is often a toolkit's stub.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub(super) use cudarc::driver::sys::{
    CUcontext, CUctxCreateParams, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUevent_flags,
    CUfunction, CUfunction_attribute, CUgraph, CUgraphExec, CUmodule, CUresult, CUstream, CUstream_flags,
    CUstreamCaptureMode, CUuuid,
};
use libloading::Library;

/// The driver's own name comes first. `libcuda.so` is for linking, and only some installations have nothing else.
const NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// The driver's library, or why there is none.
pub(super) fn library() -> Result<&'static Library, &'static str> {
    static LIBRARY: OnceLock<Result<Library, &str>> = OnceLock::new();
    let find = || {
        let mut reason = "NVIDIA's driver library (libcuda) was not found";
        // SAFETY: this loads the driver's library, whose initialisers ask nothing of us.
        for library in NAMES.iter().filter_map(|&name| unsafe { Library::new(name) }.ok()) {
            if version(&library) != Some(Err(CUresult::CUDA_ERROR_STUB_LIBRARY)) {
                return Ok(library);
            }
            reason = "the libcuda that was found is a toolkit's stub, which belongs in no LD_LIBRARY_PATH";
        }
        Err(reason)
    };
    LIBRARY.get_or_init(find).as_ref().map_err(|&reason| reason)
}

/// The release of CUDA that a driver is for, such as 12040 for 12.4. It is `None` if the library can't be asked.
pub(super) fn version(library: &Library) -> Option<Result<c_int, CUresult>> {
    let mut version = 0;
    // SAFETY: that is the function's signature, and it writes one integer.
    let status = unsafe {
        library.get::<unsafe extern "C" fn(*mut c_int) -> CUresult>("cuDriverGetVersion").ok()?(&mut version)
    };
    Some(if status == CUresult::CUDA_SUCCESS { Ok(version) } else { Err(status) })
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) -> CUresult,)*
        }

        /// Looks up every function. The error is the name of one that is missing.
        pub(super) fn bind(library: &'static Library) -> Result<(), &'static str> {
            let functions = Functions {
                // SAFETY: the signature is the one that cudarc has from `cuda.h`, and the library is never unloaded.
                $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,)*
            };
            FUNCTIONS.get_or_init(|| functions);
            Ok(())
        }

        $(
            // It doesn't compile if the signatures differ.
            const _: unsafe fn($($type),*) -> CUresult = cudarc::driver::sys::$name;

            #[allow(non_snake_case, clippy::too_many_arguments)]
            pub(super) unsafe fn $name($($argument: $type),*) -> CUresult {
                let Some(functions) = FUNCTIONS.get() else { return CUresult::CUDA_ERROR_NOT_INITIALIZED };
                // SAFETY: the caller keeps to the driver's rules for this function.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*
    };
}

functions! {
    cuCtxCreate_v4(context: *mut CUcontext, params: *mut CUctxCreateParams, flags: c_uint, device: CUdevice);
    cuCtxDestroy_v2(context: CUcontext);
    cuCtxDisablePeerAccess(peer: CUcontext);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventElapsedTime_v2(millis: *mut f32, start: CUevent, end: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    cuGetErrorString(status: CUresult, text: *mut *const c_char);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(graph: CUgraphExec);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(graph: CUgraphExec, stream: CUstream);
    cuInit(flags: c_uint);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFreeHost(address: *mut c_void);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, bytes: usize,
        stream: CUstream
    );
    cuMemsetD8Async(to: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
}
