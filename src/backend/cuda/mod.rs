//! The CUDA backend, over the driver API alone. docs/cuda.md describes its kernels.
//!
//! [`launch`] turns tasks into kernel launches and needs no hardware. The rest wraps the driver.

mod context;
mod driver;
mod images;
mod launch;
mod mailboxes;
mod memory;
mod pack;
mod params;
mod peer;
mod stream;
mod sys;
mod types;

use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::driver::hold_cards;
pub(crate) use self::mailboxes::{Mailboxes, Member, Route};

use self::context::Context;
use self::launch::Card;
use self::memory::{Detour, DeviceMemory, PinnedMemory};
use self::stream::CudaStream;
use super::{Device, DeviceInfo, Stream};
use crate::buffer::Memory;
use crate::sched::Target;
use crate::{DType, Error, Result};

/// The cards, without creating a context on any. The outer error says why there is no CUDA and how to get it, and
/// an inner one that a card doesn't answer.
pub(crate) fn list() -> Result<Vec<Result<DeviceInfo>>> {
    Ok((0..driver::card_count()?).map(driver::describe).collect())
}

/// Whether NVIDIA's driver is installed, as a sign that the machine is meant to have a card.
pub(crate) fn has_driver() -> bool {
    sys::library().is_ok()
}

/// Those of `cards` that can be used, with a warning for each other. If that leaves none, the reasons are the error.
pub(crate) fn usable<T>(
    cards: impl IntoIterator<Item = Result<T>>,
    info: fn(&T) -> &DeviceInfo,
) -> Result<Vec<T>> {
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for card in cards {
        match card.and_then(|card| Card::new(info(&card)).map(|_| card)) {
            Ok(card) => usable.push(card),
            Err(reason) => reasons.push(reason.to_string()),
        }
    }
    if usable.is_empty() && !reasons.is_empty() {
        return Err(Error::Unsupported(reasons.join("; ")));
    }
    // A program may list the cards and then open them, and should hear of each once.
    static TOLD: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut told = TOLD.lock();
    for reason in reasons {
        if !told.contains(&reason) {
            tracing::warn!("skipping {reason}");
            told.push(reason);
        }
    }
    Ok(usable)
}

/// Opens cards by their place in [`list`]. One that is named again gets a second context.
pub(crate) fn open(ordinals: &[usize]) -> Result<Vec<Arc<dyn Device>>> {
    driver::card_count()?;
    let mut devices = Vec::new();
    for (index, &ordinal) in ordinals.iter().enumerate() {
        let info = driver::describe(ordinal)?;
        let card = Card::new(&info)?;
        let context =
            Context::open(ordinal, &info.id, card.capability, ordinals[..index].contains(&ordinal))?;
        devices.push(CudaDevice {
            info,
            card,
            transfers: CudaStream::new(context, card)?,
            detour: Detour::default(),
            peers: Vec::new(),
        });
    }
    let peers = peer::connect(&devices.iter().map(|device| &device.transfers).collect::<Vec<_>>())?;
    Ok(devices
        .into_iter()
        .map(|device| Arc::new(CudaDevice { peers: peers.clone(), ..device }) as _)
        .collect())
}

/// What a card would do, whether or not it is here.
pub(crate) fn target(info: &DeviceInfo) -> Result<Arc<dyn Target>> {
    Ok(Arc::new(Card::new(info)?))
}

struct CudaDevice {
    info: DeviceInfo,
    card: Card,
    /// Carries the reads and writes that the host waits for.
    transfers: CudaStream,
    detour: Detour,
    /// The pairs of cards between which peer access works.
    peers: Vec<[String; 2]>,
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Arc<dyn Target> {
        Arc::new(self.card)
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        self.transfers.context().free_bytes().map(Some)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(DeviceMemory::new(&self.transfers, self.detour.clone(), bytes)?))
    }

    fn allocate_staging(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(PinnedMemory::new(self.transfers.context(), bytes)?))
    }

    fn stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(self.transfers.context().clone(), self.card)?))
    }

    fn reaches(&self, other: &DeviceInfo) -> bool {
        let pair = [&self.info.id, &other.id];
        self.peers.iter().any(|[a, b]| pair == [a, b] || pair == [b, a])
    }

    fn pack_rows(&self, dtype: DType, row_len: usize, plain: &[u8], packed: &mut [u8]) {
        pack::pack_rows(dtype, row_len, plain, packed);
    }

    fn unpack_rows(&self, dtype: DType, row_len: usize, packed: &[u8], plain: &mut [u8]) {
        pack::unpack_rows(dtype, row_len, packed, plain);
    }
}
