//! Page-locked main memory, for frontends that keep their own data on the host.

use std::fmt;

use super::Context;
use crate::buffer::{Memory, Space};
use crate::{DeviceId, Result};

/// Main memory that cards copy to and from at the full speed of their link. It starts as zeros.
pub struct PinnedBytes {
    memory: Box<dyn Memory>,
    address: usize,
}

impl Context {
    /// Allocates `len` bytes through a card. For the CPU they are ordinary memory.
    pub fn allocate_pinned(&self, device: DeviceId, len: usize) -> Result<PinnedBytes> {
        let memory = self.device(device)?.allocate_staging(len.max(1))?;
        Ok(PinnedBytes { address: memory.span().address_in(Space::Host)? as usize, memory })
    }
}

impl PinnedBytes {
    /// The first byte, which is aligned to 256. The bytes stay there until this is dropped.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl fmt::Debug for PinnedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedBytes").field(&self.memory.span().len()).finish()
    }
}
