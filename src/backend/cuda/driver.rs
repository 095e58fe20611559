//! Starts NVIDIA's driver, lists its cards, and turns its status codes into errors.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use parking_lot::{Mutex, MutexGuard};

use super::images;
use super::sys::{self, CUdevice, CUdevice_attribute, CUresult};
use crate::{DeviceInfo, Error, Result};

/// How many cards there are. Nothing else here may be called until this has succeeded.
pub(super) fn card_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize, String>> = OnceLock::new();
    COUNT.get_or_init(start).clone().map_err(|reason| Error::Device { device: "cuda".into(), reason })
}

/// Held while kernels that wait for one another are being launched, and by every call that may wait for a card to
/// fall idle. Such a call from another thread could otherwise come between two cards' launches, and keep the second
/// out of the driver for as long as the first waits for it.
pub(crate) fn hold_cards() -> MutexGuard<'static, ()> {
    static CARDS: Mutex<()> = Mutex::new(());
    CARDS.lock()
}

fn start() -> Result<usize, String> {
    let (major, _) = images::toolkit().map_err(|why| format!("this build has no CUDA kernels: {why}"))?;
    let advice = format!("install an NVIDIA driver for CUDA {major} or later (CUDA 13 needs driver 580)");
    let library = sys::library().map_err(|reason| format!("{reason}; {advice}"))?;
    let lacks = |name: &str| format!("the driver has no {name}; {advice}");
    if let Ok(version) = sys::version(library).ok_or_else(|| lacks("cuDriverGetVersion"))?
        && version / 1000 < major
    {
        return Err(format!("the driver is for CUDA {}.{}; {advice}", version / 1000, version % 1000 / 10));
    }
    sys::bind(library).map_err(lacks)?;
    let mut count = 0;
    // SAFETY: the second writes one integer.
    let status = unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_SUCCESS => sys::cuDeviceGetCount(&mut count),
            failure => failure,
        }
    };
    match status {
        CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_NO_DEVICE => Ok(count as usize),
        failure => Err(format!("the driver didn't start: {}; see what nvidia-smi says", explain(failure))),
    }
}

fn explain(status: CUresult) -> String {
    let mut text = std::ptr::null();
    // SAFETY: on success the driver gives a static string that ends in NUL.
    let text = unsafe {
        let known = sys::cuGetErrorString(status, &mut text) == CUresult::CUDA_SUCCESS && !text.is_null();
        if known { CStr::from_ptr(text) } else { c"unknown error" }
    };
    let advice = match status {
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            "; update the driver, or build with an older CUDA toolkit"
        }
        _ => "",
    };
    format!("{} ({status:?}){advice}", text.to_string_lossy())
}

/// `action` completes "can't ...".
pub(super) fn check(device: &str, action: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Device {
            device: device.into(),
            reason: format!("can't {action}: {}", explain(status)),
        }),
    }
}

pub(super) fn handle(ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: it writes one handle.
    check(&format!("cuda:{ordinal}"), "find the card", unsafe {
        sys::cuDeviceGet(&mut device, ordinal as i32)
    })?;
    Ok(device)
}

pub(super) fn describe(ordinal: usize) -> Result<DeviceInfo> {
    let (id, device) = (format!("cuda:{ordinal}"), handle(ordinal)?);
    let ask = |status| check(&id, "describe the card", status);
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        ask(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }).map(|()| value as u32)
    };
    let text = |get: unsafe fn(*mut c_char, i32, CUdevice) -> CUresult| {
        let mut bytes = [0_u8; 256];
        // SAFETY: it writes at most the length that it is given.
        ask(unsafe { get(bytes.as_mut_ptr().cast(), bytes.len() as i32 - 1, device) })?;
        Ok::<_, Error>(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
    };
    let (mut memory_bytes, mut uuid) = (0, sys::CUuuid { bytes: [0; 16] });
    // SAFETY: each writes the one value that it is given.
    unsafe {
        ask(sys::cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        ask(sys::cuDeviceGetUuid_v2(&mut uuid, device))?;
    }
    let uuid = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
    Ok(DeviceInfo {
        name: text(sys::cuDeviceGetName)?,
        memory_bytes: memory_bytes as u64,
        compute_capability: Some((
            attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        )),
        multiprocessors: Some(attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?),
        uuid: Some(["GPU", &uuid[..8], &uuid[8..12], &uuid[12..16], &uuid[16..20], &uuid[20..]].join("-")),
        bus_id: Some(text(sys::cuDeviceGetPCIBusId)?),
        id,
    })
}
