//! A context on a card, with the modules that have been loaded into it.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use super::sys::{self, CUcontext, CUdevice, CUfunction, CUmodule, CUresult};
use super::{driver, images};
use crate::buffer::Space;
use crate::{Error, Result};

pub(super) struct Context {
    pub name: String,
    pub device: CUdevice,
    pub raw: CUcontext,
    capability: u32,
    is_primary: bool,
    modules: Mutex<HashMap<&'static str, CUmodule>>,
    /// The dynamic shared memory that each kernel has been allowed.
    shared_bytes: Mutex<HashMap<CUfunction, u32>>,
    warnings: Mutex<HashSet<&'static str>>,
}

// SAFETY: the driver's handles may be used from any thread, and `call` makes the context current there.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The card's primary context, which a host program's own CUDA code shares, or else a `separate` one.
    pub fn open(ordinal: usize, name: &str, capability: u32, separate: bool) -> Result<Arc<Self>> {
        let (device, mut raw) = (driver::handle(ordinal)?, null_mut());
        // SAFETY: each writes one handle. A new context starts out current, which the pop undoes.
        let status = unsafe {
            match separate {
                false => sys::cuDevicePrimaryCtxRetain(&mut raw, device),
                true => match sys::cuCtxCreate_v4(&mut raw, null_mut(), 0, device) {
                    CUresult::CUDA_SUCCESS => sys::cuCtxPopCurrent_v2(&mut raw),
                    failure => failure,
                },
            }
        };
        driver::check(name, "create a context", status)?;
        let (modules, shared_bytes, warnings) = Default::default();
        Ok(Arc::new(Self {
            name: name.into(),
            device,
            raw,
            capability,
            is_primary: !separate,
            modules,
            shared_bytes,
            warnings,
        }))
    }

    pub fn space(&self) -> Space {
        Space::Device(self.raw as usize)
    }

    /// Runs `calls` with this context current, and leaves the thread's own as it was.
    pub fn status_of(&self, calls: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context lives as long as `self`.
        let entered = unsafe { sys::cuCtxPushCurrent_v2(self.raw) };
        if entered != CUresult::CUDA_SUCCESS {
            return entered;
        }
        let status = calls();
        // SAFETY: it undoes the push, and writes one handle.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        status
    }

    /// As [`status_of`](Self::status_of), with a failure as an error. `action` completes "can't ...".
    pub fn call(&self, action: &str, calls: impl FnOnce() -> CUresult) -> Result<()> {
        driver::check(&self.name, action, self.status_of(calls))
    }

    /// For the calls that allocate `bytes`.
    pub fn allocate(&self, bytes: usize, calls: impl FnOnce() -> CUresult) -> Result<()> {
        let _held = driver::hold_cards();
        match self.status_of(calls) {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::OutOfMemory { device: self.name.clone(), bytes: bytes as u64 })
            }
            status => driver::check(&self.name, "allocate memory", status),
        }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes the two sizes.
        self.call("read the free memory", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    /// A kernel, which lives as long as this context. Its module is loaded on first use.
    pub fn function(&self, family: &'static str, name: &str) -> Result<CUfunction> {
        let _held = driver::hold_cards();
        let mut modules = self.modules.lock();
        let module = match modules.get(family) {
            Some(&module) => module,
            None => *modules.entry(family).or_insert(self.load(family)?),
        };
        let (symbol, mut function) = (CString::new(name).unwrap_or_default(), null_mut());
        // SAFETY: the module is loaded, and the name ends in NUL.
        self.call(&format!("find the kernel {name}"), || unsafe {
            sys::cuModuleGetFunction(&mut function, module, symbol.as_ptr())
        })?;
        Ok(function)
    }

    /// Lets a kernel be launched with `bytes` of dynamic shared memory, which past 48 KiB takes an opt-in. The
    /// limit belongs to the kernel, so it is never lowered: programs that were prepared earlier may need more.
    pub fn allow_shared(&self, function: CUfunction, bytes: u32) -> Result<()> {
        let mut allowed = self.shared_bytes.lock();
        if bytes > allowed.get(&function).copied().unwrap_or(0) {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the kernel lives as long as this context.
            self.call(&format!("give a kernel {bytes} bytes of shared memory"), || unsafe {
                sys::cuFuncSetAttribute(function, attribute, bytes as i32)
            })?;
            allowed.insert(function, bytes);
        }
        Ok(())
    }

    fn load(&self, family: &str) -> Result<CUmodule> {
        let (mut module, mut status) = (null_mut(), CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU);
        for image in images::for_card(family, self.capability) {
            // A cubin is read in place as ELF, and embedded bytes have no alignment.
            let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(image.bytes);
            // SAFETY: the image is a whole cubin, or text that ends in NUL.
            status =
                self.status_of(|| unsafe { sys::cuModuleLoadData(&mut module, aligned.as_ptr().cast()) });
            if status == CUresult::CUDA_SUCCESS {
                break;
            }
            if image.machine_code {
                self.warn_once(
                    "the driver refused this build's machine code, so it compiles the kernels from PTX",
                );
            }
        }
        driver::check(&self.name, &format!("load the {family} kernels"), status).map(|()| module)
    }

    pub fn warn_once(&self, message: &'static str) {
        if self.warnings.lock().insert(message) {
            tracing::warn!("{}: {message}", self.name);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _held = driver::hold_cards();
        for &module in self.modules.lock().values() {
            // SAFETY: every program holds the context, so none is left to launch these kernels.
            self.status_of(|| unsafe { sys::cuModuleUnload(module) });
        }
        // SAFETY: everything that was made in the context holds it, and so is gone.
        unsafe {
            match self.is_primary {
                true => sys::cuDevicePrimaryCtxRelease_v2(self.device),
                false => sys::cuCtxDestroy_v2(self.raw),
            }
        };
    }
}
