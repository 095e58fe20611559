//! A schedule's steps as calls on streams, prepared once so that a run only issues them.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::Context;
use super::launchers::{Launchers, SharedProgram};
use super::relay::{Handover, Relay};
use crate::backend::{Buffers, Event, Program, Stream, cuda};
use crate::buffer::{Space, Span};
use crate::sched::{Action, Bytes, Home, Lane, Schedule, Step};
use crate::{Error, Result};

enum Call {
    Launch(Box<dyn Program>),
    /// Graphs that exchange with one another, and their lanes.
    LaunchTogether(Vec<SharedProgram>, Vec<Lane>),
    /// With `blocks`, the host waits for it.
    Copy {
        lane: Lane,
        to: Span,
        from: Span,
        blocks: bool,
    },
    Record(usize),
    Wait(Lane, usize),
}

pub(super) struct Queue {
    launchers: Launchers,
    calls: Vec<Call>,
    /// By step: the call that issues it, if any does.
    call_of: Vec<usize>,
    /// It is made when it is first needed.
    relay: Option<Relay>,
    events: Vec<Option<Box<dyn Event>>>,
    /// By lane. An unused lane has none.
    streams: Vec<Option<Box<dyn Stream>>>,
    last_lane: Option<Lane>,
    has_exchanges: bool,
}

impl Queue {
    /// `workspaces` are by device.
    pub fn new(
        context: &Context,
        schedule: &Schedule,
        buffers: &Buffers,
        workspaces: &[Span],
    ) -> Result<Self> {
        let streams = (0..schedule.lane_count()).map(|_| None).collect();
        let mut queue = Self {
            launchers: Launchers::default(),
            calls: Vec::new(),
            call_of: Vec::new(),
            relay: None,
            events: Vec::new(),
            streams,
            last_lane: schedule.last_lane,
            has_exchanges: schedule.exchanges.count > 0,
        };
        let is_host = |lane: Lane| context.0.machine.target(lane.device()).is_host();
        let span = |bytes: &Bytes| buffers.0[bytes.buffer.0].part(bytes.range.start, bytes.range.len());
        let mut regions = schedule.regions.iter().peekable();
        let mut recorded_on = Vec::new();
        for (index, &Step { lane, ref action, .. }) in schedule.steps.iter().enumerate() {
            let is_inside_region = matches!(action, Action::Compute(_))
                && regions.peek().is_none_or(|next| next.steps.start != index);
            queue.call_of.push(queue.calls.len() - usize::from(is_inside_region));
            let call = match *action {
                Action::Compute(_) => {
                    let Some(region) = regions.next_if(|region| region.steps.start == index) else {
                        continue;
                    };
                    let (steps, capture) = (&schedule.steps[region.steps.clone()], region.direct.is_none());
                    let tasks: Vec<_> = steps.iter().filter_map(Step::task).collect();
                    let workspace = workspaces[lane.device().0];
                    let program = queue.open(context, lane)?.prepare(&tasks, buffers, workspace, capture)?;
                    if capture && steps.iter().any(|step| step.exchange().is_some()) {
                        queue.add_exchanging(lane, program)?;
                        continue;
                    }
                    Call::Launch(program)
                }
                Action::Transfer { ref to, ref from } => {
                    // The host can't read a card's memory, so the card makes that copy while the host waits.
                    let blocks = is_host(lane) && span(from)?.space() != Space::Host;
                    let lane = if blocks { Lane::side(schedule.buffer(from.buffer).device) } else { lane };
                    queue.open(context, lane)?;
                    Call::Copy { lane, to: span(to)?, from: span(from)?, blocks }
                }
                Action::Record(event) => {
                    let created = queue.open(context, lane)?.event()?;
                    queue.events.resize_with(queue.events.len().max(event + 1), || None);
                    queue.events[event] = Some(created);
                    recorded_on.resize(queue.events.len(), lane);
                    recorded_on[event] = lane;
                    Call::Record(event)
                }
                // Host work has finished by the time the wait is issued.
                Action::Wait(event) if recorded_on.get(event).is_some_and(|&lane| is_host(lane)) => continue,
                Action::Wait(event) => {
                    queue.open(context, lane)?;
                    Call::Wait(lane, event)
                }
            };
            queue.calls.push(call);
        }
        Ok(queue)
    }

    fn add_exchanging(&mut self, lane: Lane, program: Box<dyn Program>) -> Result<()> {
        let program = Arc::new(program.into());
        match self.calls.last_mut() {
            Some(Call::LaunchTogether(programs, lanes)) if !lanes.contains(&lane) => {
                programs.push(program);
                lanes.push(lane);
                self.launchers.reserve(programs.len())?;
            }
            _ => self.calls.push(Call::LaunchTogether(vec![program], vec![lane])),
        }
        Ok(())
    }

    fn open(&mut self, context: &Context, lane: Lane) -> Result<&dyn Stream> {
        if self.streams[lane.0].is_none() {
            self.streams[lane.0] = Some(context.0.devices[lane.device().0].stream()?);
        }
        made(&self.streams, lane.0)
    }

    /// Two timers for [`run`](Self::run).
    pub fn timers(&self) -> Result<[Box<dyn Event>; 2]> {
        Ok([self.last_stream()?.timer()?, self.last_stream()?.timer()?])
    }

    fn last_stream(&self) -> Result<&dyn Stream> {
        made(&self.streams, self.last_lane.map_or(usize::MAX, |lane| lane.0))
    }

    /// Issues every call, between `timers` if there are any, and waits once. Nothing is still running when it
    /// returns, even with an error.
    pub fn run(&mut self, timers: Option<&[Box<dyn Event>; 2]>) -> Result<()> {
        let mark = |at: usize| timers.map_or(Ok(()), |timers| timers[at].record());
        let issued = mark(0).and_then(|()| self.issue(None)).and_then(|()| mark(1));
        self.settle(issued)
    }

    /// Issues a run, and another for as long as `next` gives `true`, by the schedule's handovers. As with
    /// [`run`](Self::run), nothing is still running when it returns, or when `next` panics.
    pub fn run_each(
        &mut self,
        context: &Context,
        schedule: &Schedule,
        mut next: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut relay = self.relay.take().map_or_else(|| self.new_relay(context, schedule), Ok)?;
        relay.restart();
        let issued = catch_unwind(AssertUnwindSafe(|| {
            loop {
                relay.begin_run()?;
                self.issue(Some(&relay))?;
                relay.end_run()?;
                if !next()? {
                    return Ok(());
                }
            }
        }));
        self.relay = Some(relay);
        match issued {
            Ok(issued) => self.settle(issued),
            Err(panic) => {
                drop(self.settle(Ok(())));
                resume_unwind(panic)
            }
        }
    }

    fn new_relay(&mut self, context: &Context, schedule: &Schedule) -> Result<Relay> {
        let mut handovers = Vec::new();
        for handover in schedule.handovers.iter().flatten() {
            let [last, lane] = [handover.last, handover.next].map(|step| schedule.steps[step].lane);
            // Host work has finished by the time the next run is issued.
            if !context.0.machine.target(last.device()).is_host() {
                self.open(context, lane)?;
                let event = self.open(context, last)?.event()?;
                let [last, next] = [handover.last, handover.next].map(|step| self.call_of[step]);
                handovers.push(Handover { last, event, next, lane });
            }
        }
        let uploads = schedule.steps.iter().zip(&self.call_of).filter_map(|(step, &call)| {
            let (Action::Transfer { from: source, .. }, &Call::Copy { lane, from, .. }) =
                (&step.action, self.calls.get(call)?)
            else {
                return None;
            };
            (schedule.buffer(source.buffer).home == Home::Staging).then_some((call, lane, from))
        });
        let stages = self.streams.chunks(2).filter(|lanes| lanes[0].is_some()).count();
        Relay::new(context, handovers, &uploads.collect::<Vec<_>>(), self.last_stream()?, stages)
    }

    /// Waits for all that has been issued, whether or not that went well.
    fn settle(&self, issued: Result<()>) -> Result<()> {
        issued.and_then(|()| self.finish()).map_err(|first| {
            // By card: why it failed, and whether it is lost.
            let mut failed = BTreeMap::new();
            for stream in self.streams.iter().flatten() {
                if let Err(Error::Device { device, reason }) = stream.synchronize() {
                    failed.entry(device).or_insert_with(|| (reason, stream.is_lost()));
                }
            }
            let Error::Device { mut device, mut reason } = first else { return first };
            // A card that waits for a lost one reports the loss as its own.
            if !failed.get(&device).is_some_and(|&(_, is_lost)| is_lost)
                && let Some((lost, (why, _))) = failed.iter().find(|(_, (_, is_lost))| *is_lost)
            {
                (device, reason) = (lost.clone(), why.clone());
            }
            reason.extend(
                failed
                    .keys()
                    .filter(|&other| *other != device)
                    .map(|other| format!("; {other} has failed too")),
            );
            Error::Device { device, reason }
        })
    }

    fn issue(&mut self, relay: Option<&Relay>) -> Result<()> {
        let _held = self.has_exchanges.then(cuda::hold_cards);
        let stream = |lane: Lane| made(&self.streams, lane.0);
        for (index, call) in self.calls.iter_mut().enumerate() {
            for handover in relay.iter().flat_map(|relay| relay.before(index)) {
                stream(handover.lane)?.wait(&*handover.event)?;
            }
            match *call {
                Call::Launch(ref mut program) => program.launch()?,
                Call::LaunchTogether(ref programs, _) => self.launchers.launch(programs)?,
                Call::Copy { lane, to, from, blocks } => {
                    let from = relay.map_or(Ok(None), |relay| relay.source(index))?.unwrap_or(from);
                    stream(lane)?.copy(to, from)?;
                    if blocks {
                        stream(lane)?.synchronize()?;
                    }
                }
                Call::Record(event) => made(&self.events, event)?.record()?,
                Call::Wait(lane, event) => stream(lane)?.wait(made(&self.events, event)?)?,
            }
            relay.map_or(Ok(()), |relay| relay.after(index))?;
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let Some(last) = self.last_lane else { return Ok(()) };
        made(&self.streams, last.0)?.synchronize()?;
        // A fault shows only in the context where it happened, and the result may depend on any of them.
        let others =
            self.streams.iter().enumerate().filter(|&(lane, _)| Lane(lane).device() != last.device());
        others.flat_map(|(_, stream)| stream).try_for_each(|stream| stream.check_done())
    }
}

fn made<T: ?Sized>(slots: &[Option<Box<T>>], index: usize) -> Result<&T> {
    let slot = slots.get(index).and_then(Option::as_deref);
    slot.ok_or_else(|| Error::Schedule("it waits for an event or lane that nothing uses".into()))
}
