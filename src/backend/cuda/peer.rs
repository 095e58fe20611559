//! Turns on direct copies between cards where they work.
//!
//! A driver may offer peer access on a board whose IOMMU then drops the writes. So each link is tried in both
//! directions, and left off if anything goes missing. The driver then stages copies through the host.

use super::context::Context;
use super::memory::{Detour, DeviceMemory};
use super::stream::CudaStream;
use super::sys::{self, CUresult};
use crate::Result;
use crate::backend::Stream;
use crate::buffer::Memory;

/// Several pages, since an IOMMU maps each on its own.
const PROBE_BYTES: usize = 64 << 10;

/// Tries every pair, and gives the names of those that work. Each stream stands for its context.
pub(super) fn connect(streams: &[&CudaStream]) -> Result<Vec<[String; 2]>> {
    let (mut working, mut broken) = (Vec::new(), Vec::new());
    for (index, &a) in streams.iter().enumerate() {
        for &b in &streams[index + 1..] {
            let (first, second) = (&**a.context(), &**b.context());
            if !is_offered(first, second)? || !is_offered(second, first)? {
                continue;
            }
            let enabled = enable(first, second) && enable(second, first);
            let works = if enabled {
                copies_arrive(a, b).and_then(|there| Ok(there && copies_arrive(b, a)?))
            } else {
                Ok(false)
            };
            if !matches!(works, Ok(true)) {
                disable(first, second);
                disable(second, first);
            }
            match works? {
                true => working.push([first.name.clone(), second.name.clone()]),
                false => broken.push(format!("{} and {}", first.name, second.name)),
            }
        }
    }
    if !broken.is_empty() {
        tracing::warn!(
            "peer access between {} is offered but doesn't work, so copies are staged through the host; \
             an IOMMU or PCIe ACS is the usual cause",
            broken.join(", and between ")
        );
    }
    Ok(working)
}

fn is_offered(from: &Context, to: &Context) -> Result<bool> {
    let mut offered = 0;
    if from.device != to.device {
        // SAFETY: it writes one integer.
        from.call("ask about peer access", || unsafe {
            sys::cuDeviceCanAccessPeer(&mut offered, from.device, to.device)
        })?;
    }
    Ok(offered != 0)
}

fn enable(from: &Context, to: &Context) -> bool {
    // SAFETY: both contexts are alive.
    let status = from.status_of(|| unsafe { sys::cuCtxEnablePeerAccess(to.raw, 0) });
    matches!(status, CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
}

fn disable(from: &Context, to: &Context) {
    // SAFETY: both contexts are alive. It fails harmlessly where access was never enabled.
    from.status_of(|| unsafe { sys::cuCtxDisablePeerAccess(to.raw) });
}

/// Whether bytes get from one card to the other, whichever of them queues the copy.
fn copies_arrive(from: &CudaStream, to: &CudaStream) -> Result<bool> {
    let pattern: Vec<u8> = (0..PROBE_BYTES).map(|i| (i % 251 + 1) as u8).collect();
    let (mut source, mut target) = (
        DeviceMemory::new(from, Detour::default(), PROBE_BYTES)?,
        DeviceMemory::new(to, Detour::default(), PROBE_BYTES)?,
    );
    source.write(0, &pattern)?;
    let mut arrived = vec![0; PROBE_BYTES];
    for stream in [from, to] {
        target.zero(0, PROBE_BYTES)?;
        stream.copy(target.span(), source.span())?;
        stream.synchronize()?;
        target.read(0, &mut arrived)?;
        if arrived != pattern {
            return Ok(false);
        }
    }
    Ok(true)
}
