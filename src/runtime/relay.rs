//! What a queue needs to issue a run while earlier ones are still under way.

use super::Context;
use crate::Result;
use crate::backend::{Event, Stream};
use crate::buffer::{Memory, Span};
use crate::sched::Lane;

/// Calls are named by their place in the queue.
pub(super) struct Relay {
    handovers: Vec<Handover>,
    uploads: Vec<Upload>,
    /// The end of each run that may be under way, in turn.
    ends: Vec<Box<dyn Event>>,
    host: Box<dyn Stream>,
    /// The runs that have been issued since the devices were last idle.
    runs: usize,
}

/// Call `next`, on `lane`, waits for an event that follows call `last` of the run before.
pub(super) struct Handover {
    pub last: usize,
    pub event: Box<dyn Event>,
    pub next: usize,
    pub lane: Lane,
}

/// A device's inputs are set for the next run while this one's may have yet to be uploaded. So each run uploads a copy.
struct Upload {
    call: usize,
    inputs: Span,
    /// One for each of [`Relay::ends`], end to end.
    copies: Box<dyn Memory>,
}

impl Relay {
    /// `uploads` has the call, lane and source of each. Every device in `stages` can be at work on a run of its own.
    pub fn new(
        context: &Context,
        handovers: Vec<Handover>,
        uploads: &[(usize, Lane, Span)],
        last: &dyn Stream,
        stages: usize,
    ) -> Result<Self> {
        // One more is queued, so that no device waits for the host.
        let ends = (0..=stages).map(|_| last.event()).collect::<Result<Vec<_>>>()?;
        let upload = |&(call, lane, inputs): &(usize, Lane, Span)| {
            let copies = context.0.devices[lane.device().0].allocate_staging(ends.len() * inputs.len())?;
            Ok(Upload { call, inputs, copies })
        };
        let uploads = uploads.iter().map(upload).collect::<Result<_>>()?;
        Ok(Self { handovers, uploads, ends, host: context.0.devices[context.host().0].stream()?, runs: 0 })
    }

    /// To be called once the devices are idle.
    pub fn restart(&mut self) {
        self.runs = 0;
    }

    fn turn(&self) -> usize {
        self.runs % self.ends.len()
    }

    fn copy_for_this_run(&self, upload: &Upload) -> Result<Span> {
        upload.copies.span().part(self.turn() * upload.inputs.len(), upload.inputs.len())
    }

    /// Waits until there is room for one more run, and takes its inputs.
    pub fn begin_run(&self) -> Result<()> {
        if self.runs >= self.ends.len() {
            self.ends[self.turn()].synchronize()?;
        }
        self.uploads
            .iter()
            .try_for_each(|upload| self.host.copy(self.copy_for_this_run(upload)?, upload.inputs))
    }

    /// What a call must wait for.
    pub fn before(&self, call: usize) -> impl Iterator<Item = &Handover> {
        self.handovers.iter().filter(move |handover| handover.next == call && self.runs > 0)
    }

    /// What a call copies in place of its own source, if it is an upload.
    pub fn source(&self, call: usize) -> Result<Option<Span>> {
        let upload = self.uploads.iter().find(|upload| upload.call == call);
        upload.map(|upload| self.copy_for_this_run(upload)).transpose()
    }

    /// To be called once a call has been issued.
    pub fn after(&self, call: usize) -> Result<()> {
        let mut ended = self.handovers.iter().filter(|handover| handover.last == call);
        ended.try_for_each(|handover| handover.event.record())
    }

    pub fn end_run(&mut self) -> Result<()> {
        self.ends[self.turn()].record()?;
        self.runs += 1;
        Ok(())
    }
}
