//! Streams, events, and prepared launches with or without a CUDA graph.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::Arc;

use super::context::Context;
use super::launch::{Card, Launch};
use super::sys::{self, CUcontext, CUevent, CUfunction, CUgraphExec, CUresult, CUstream};
use crate::backend::{Buffers, Event, Program, Stream};
use crate::buffer::{Space, Span};
use crate::sched::Task;
use crate::{Error, Result};

const SUCCESS: CUresult = CUresult::CUDA_SUCCESS;

/// A stream that doesn't wait for the default one. Clones are the same stream.
#[derive(Clone)]
pub(super) struct CudaStream(Arc<Owned>);

struct Owned {
    context: Arc<Context>,
    card: Card,
    raw: CUstream,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: its events and programs hold it, and so are gone. The driver lets queued work finish.
        self.context.status_of(|| unsafe { sys::cuStreamDestroy_v2(self.raw) });
    }
}

impl CudaStream {
    pub fn new(context: Arc<Context>, card: Card) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        context.call("create a stream", || unsafe { sys::cuStreamCreate(&mut raw, flags) })?;
        Ok(Self(Arc::new(Owned { context, card, raw })))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    fn event_with(&self, flags: sys::CUevent_flags) -> Result<Box<dyn Event>> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        self.context().call("create an event", || unsafe { sys::cuEventCreate(&mut raw, flags as u32) })?;
        Ok(Box::new(CudaEvent { stream: self.clone(), raw }))
    }

    pub fn zero(&self, span: Span) -> Result<()> {
        let address = span.address_in(self.context().space())?;
        if span.len() == 0 {
            return Ok(());
        }
        // SAFETY: the span is in this context, and its owner keeps it alive.
        self.context()
            .call("clear memory", || unsafe { sys::cuMemsetD8Async(address, 0, span.len(), self.0.raw) })
    }
}

impl Stream for CudaStream {
    fn prepare(
        &self,
        tasks: &[&Task],
        buffers: &Buffers,
        workspace: Span,
        capture: bool,
    ) -> Result<Box<dyn Program>> {
        let context = self.context();
        let mut kernels = Vec::new();
        for task in tasks {
            for launch in self.0.card.bind(task, buffers, workspace, context.space())? {
                launch.warning.inspect(|warning| context.warn_once(warning));
                let function = context.function(launch.family, &launch.kernel)?;
                context.allow_shared(function, launch.shared_bytes)?;
                kernels.push((function, launch));
            }
        }
        let mut direct = Direct { stream: self.clone(), kernels };
        Ok(if capture { Box::new(direct.capture()?) } else { Box::new(direct) })
    }

    fn copy(&self, to: Span, from: Span) -> Result<()> {
        let (len, stream, mine) = (to.len(), self.0.raw, self.context().space());
        if from.len() != len || (to.space() != mine && from.space() != mine) {
            return Err(Error::Schedule(format!("{} can't copy {from:?} to {to:?}", self.context().name)));
        }
        if len == 0 {
            return Ok(());
        }
        let (target, source) = (to.address_in(to.space())?, from.address_in(from.space())?);
        // SAFETY: both spans hold `len` bytes in the spaces that they name, and a device's space is its
        // context. Their owners keep them alive until the stream has been synchronised.
        self.context().call("copy memory", || unsafe {
            match (to.space(), from.space()) {
                (Space::Host, _) => sys::cuMemcpyDtoHAsync_v2(target as *mut _, source, len, stream),
                (_, Space::Host) => sys::cuMemcpyHtoDAsync_v2(target, source as *const _, len, stream),
                (Space::Device(a), Space::Device(b)) if a == b => {
                    sys::cuMemcpyDtoDAsync_v2(target, source, len, stream)
                }
                (Space::Device(a), Space::Device(b)) => {
                    sys::cuMemcpyPeerAsync(target, a as CUcontext, source, b as CUcontext, len, stream)
                }
            }
        })
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        self.event_with(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn timer(&self) -> Result<Box<dyn Event>> {
        self.event_with(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let event: &CudaEvent = (event as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| Error::Schedule("a card waits for an event of another backend".into()))?;
        // SAFETY: both handles are alive. The event may be of another context.
        self.context()
            .call("wait for an event", || unsafe { sys::cuStreamWaitEvent(self.0.raw, event.raw, 0) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context().call("finish the queued work", || unsafe { sys::cuStreamSynchronize(self.0.raw) })
    }

    fn check_done(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context().call("finish the queued work", || match unsafe { sys::cuStreamQuery(self.0.raw) } {
            // A stream may seem busy for a moment after its last event has been seen.
            CUresult::CUDA_ERROR_NOT_READY => SUCCESS,
            status => status,
        })
    }

    fn is_lost(&self) -> bool {
        // A failure spoils a context, but a card that is still there can give another.
        let (_held, mut raw) = (super::hold_cards(), null_mut());
        // SAFETY: it writes one handle. Destroying the new context also takes it off this thread.
        let status = unsafe {
            match sys::cuCtxCreate_v4(&mut raw, null_mut(), 0, self.context().device) {
                SUCCESS => sys::cuCtxDestroy_v2(raw),
                failure => failure,
            }
        };
        !matches!(status, SUCCESS | CUresult::CUDA_ERROR_OUT_OF_MEMORY)
    }
}

struct CudaEvent {
    stream: CudaStream,
    raw: CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for CudaEvent {}

impl Event for CudaEvent {
    fn record(&self) -> Result<()> {
        // SAFETY: both handles are alive, and of one context.
        self.stream
            .context()
            .call("record an event", || unsafe { sys::cuEventRecord(self.raw, self.stream.0.raw) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.stream.context().call("finish the queued work", || unsafe { sys::cuEventSynchronize(self.raw) })
    }

    fn seconds_since(&self, earlier: &dyn Event) -> Result<f64> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().ok_or_else(|| {
            Error::Schedule("a card's timer is compared with one of another backend".into())
        })?;
        let mut millis = 0.0;
        // SAFETY: both events are alive, and it writes one number.
        self.stream.context().call("read a timer", || unsafe {
            sys::cuEventElapsedTime_v2(&mut millis, earlier.raw, self.raw)
        })?;
        Ok(f64::from(millis) / 1e3)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The driver keeps what a queued wait needs.
        self.stream.context().status_of(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}

/// Kernels that are launched one by one.
struct Direct {
    stream: CudaStream,
    kernels: Vec<(CUfunction, Launch)>,
}

// SAFETY: the driver lets any thread launch a function.
unsafe impl Send for Direct {}

impl Direct {
    fn capture(&mut self) -> Result<Captured> {
        let stream = self.stream.clone();
        let (context, mode) =
            (stream.context(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        // SAFETY: the stream is alive, and only this thread is using it.
        context.call("start a capture", || unsafe { sys::cuStreamBeginCapture_v2(stream.0.raw, mode) })?;
        let launched = self.launch();
        let (mut graph, mut raw) = (null_mut(), null_mut());
        // The capture ends even after a failed launch, or the stream would be useless.
        // SAFETY: each writes one handle. The executable graph doesn't need the one that it was made from.
        let made = context.call("make a graph", || unsafe {
            let mut status = sys::cuStreamEndCapture(stream.0.raw, &mut graph);
            if status == SUCCESS {
                status = sys::cuGraphInstantiateWithFlags(&mut raw, graph, 0);
                sys::cuGraphDestroy(graph);
            }
            status
        });
        let captured = made.map(|()| Captured { stream: stream.clone(), raw });
        launched.and(captured)
    }
}

impl Program for Direct {
    fn launch(&mut self) -> Result<()> {
        let Owned { context, raw: stream, .. } = &*self.stream.0;
        self.kernels.iter_mut().try_for_each(|(function, launch)| {
            let ([gx, gy, gz], [bx, by]) = (launch.grid, launch.block);
            let mut arguments = [launch.params.as_mut_ptr().cast()];
            // SAFETY: the kernel takes one struct, which `params` holds and the driver copies. `Card::bind`
            // checked every address in it against its buffer, and the executor keeps those alive.
            let status = context.status_of(|| unsafe {
                let arguments = arguments.as_mut_ptr();
                sys::cuLaunchKernel(
                    *function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    1,
                    launch.shared_bytes,
                    *stream,
                    arguments,
                    null_mut(),
                )
            });
            match status {
                SUCCESS => Ok(()),
                _ => super::driver::check(&context.name, &format!("launch {}", launch.kernel), status),
            }
        })
    }
}

/// Kernels that are replayed with one call.
struct Captured {
    stream: CudaStream,
    raw: CUgraphExec,
}

// SAFETY: a graph may be used by any one thread at a time, which `&mut self` ensures.
unsafe impl Send for Captured {}

impl Program for Captured {
    fn launch(&mut self) -> Result<()> {
        // SAFETY: both handles are alive, and the executor keeps alive the memory that the kernels use.
        self.stream
            .context()
            .call("launch a graph", || unsafe { sys::cuGraphLaunch(self.raw, self.stream.0.raw) })
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The driver lets a running graph finish.
        self.stream.context().status_of(|| unsafe { sys::cuGraphExecDestroy(self.raw) });
    }
}
