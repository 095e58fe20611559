//! Runs ggml's work, compiling it only when it changes.
//!
//! Work may be held back until its results are asked for, as ggml allows. `-sm tensor` depends on that: the
//! small graphs and all-reduces of a token become one schedule over all devices, which the host waits for
//! once.

use std::collections::HashMap;
use std::sync::Arc;

use piebald::io::SliceCache;
use piebald::{
    CompileOptions, Context, DType, DeviceId, Error, PinnedBytes, PlaceOptions, Result, SplitMode,
};

use crate::abi::{self, Status};
use crate::memory::Memory;
use crate::schedules::Schedules;
use crate::snapshot::Piece;
use crate::support::Support;
use crate::weights::RowSplit;

/// The nodes that snapshots hold. A large model's graph has about 4,000 for each device.
const REMEMBERED_NODES: usize = 32_768;

pub struct Engine {
    context: Context,
    slice_types: Vec<Option<DType>>,
    pub row_split: RowSplit,
    pub memory: Memory,
    /// By the address of ggml's buffer.
    pub pinned: HashMap<usize, PinnedBytes>,
    pub support: Support,
    /// By the `uid` of ggml's graph and the device that it was given to.
    snapshots: HashMap<(u64, DeviceId), Arc<Piece>>,
    snapshot_nodes: usize,
    schedules: Schedules,
    held_back: Vec<Arc<Piece>>,
    /// What went wrong in a call that had no way to say so. The next graph reports it.
    pub failure: Option<Status>,
}

impl Engine {
    pub fn new(
        context: Context,
        slice_types: Vec<Option<DType>>,
        cache: Option<SliceCache>,
        options: CompileOptions,
    ) -> Self {
        Self {
            memory: Memory::new(context.clone(), cache),
            support: Support::new(context.clone()),
            pinned: HashMap::new(),
            schedules: Schedules::new(context.clone(), options),
            context,
            slice_types,
            row_split: RowSplit::default(),
            snapshots: HashMap::new(),
            snapshot_nodes: 0,
            held_back: Vec::new(),
            failure: None,
        }
    }

    /// Gives a new buffer's address.
    pub fn allocate(
        &mut self,
        device: DeviceId,
        len: usize,
        is_split: bool,
        holds_matrices: bool,
    ) -> Result<usize> {
        let mut options = PlaceOptions::new(SplitMode::None, [device]);
        options.slice_types = vec![self.slice_types[device.0]];
        if is_split {
            options = self.row_split.options(&self.context, &self.slice_types)?;
        }
        self.schedules.making_room(|_| self.memory.allocate(device, len, options.clone(), holds_matrices))
    }

    pub fn free(&mut self, base: usize) -> Result<()> {
        let outcome = self.finish();
        self.schedules.forget(self.memory.free(base));
        self.support.forget();
        outcome
    }

    /// The snapshot of a graph, which `take` makes unless this `uid` has been seen.
    pub fn snapshot(&mut self, uid: u64, device: DeviceId, take: impl FnOnce() -> Piece) -> Arc<Piece> {
        if let Some(piece) = self.snapshots.get(&(uid, device)) {
            return piece.clone();
        }
        let piece = Arc::new(take());
        if uid != 0 {
            if self.snapshot_nodes > REMEMBERED_NODES {
                (self.snapshots, self.snapshot_nodes) = Default::default();
            }
            self.snapshot_nodes += piece.steps.len().max(1);
            self.snapshots.insert((uid, device), piece.clone());
        }
        piece
    }

    pub fn hold_back(&mut self, piece: Arc<Piece>) {
        self.held_back.push(piece);
    }

    /// Runs the work that has been held back, and waits for it.
    pub fn finish(&mut self) -> Result<()> {
        if self.held_back.is_empty() {
            return Ok(());
        }
        self.schedules.run(&std::mem::take(&mut self.held_back), &mut self.memory)
    }
}

/// Logs an error, and gives ggml's word for it.
pub fn report(error: &Error) -> Status {
    tracing::error!("{error}");
    if matches!(error, Error::OutOfMemory { .. }) { abi::ALLOC_FAILED } else { abi::FAILED }
}
