//! ggml's backend interface, and the all-reduce hooks of `-sm tensor`.

use std::ffi::c_char;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use piebald::DeviceId;

use super::{device, with_engine, with_no_status};
use crate::abi::{self, Status};
use crate::snapshot::{Piece, Step};

static GUID: [u8; 16] = *b"piebald backend\0";

/// A backend's context: its graphs run at once.
const ALONE: usize = 0;
/// It is in a team, and the other members' graphs follow its own.
const MEMBER: usize = 1;
/// It is the last of a team to be given each part of a graph.
const LAST_MEMBER: usize = 2;

/// The devices that all-reduce together.
pub struct Team(Vec<DeviceId>);

pub extern "C" fn new(device: &'static abi::Device, _options: *const c_char) -> Box<abi::Backend> {
    Box::new(abi::Backend {
        guid: &GUID,
        get_name,
        free,
        asynchronous_access: [None; 5],
        synchronize,
        graph_plans: [None; 4],
        graph_compute,
        events: [None; 2],
        graph_optimize: None,
        device,
        context: AtomicUsize::new(ALONE),
    })
}

extern "C" fn get_name(backend: &abi::Backend) -> *const c_char {
    device::get_name(backend.device)
}

extern "C" fn free(backend: Box<abi::Backend>) {
    synchronize(&backend);
}

extern "C" fn synchronize(_: &abi::Backend) {
    with_no_status(|_, engine| engine.finish());
}

extern "C" fn graph_compute(backend: &abi::Backend, graph: &abi::Graph) -> Status {
    let device = DeviceId(backend.device.context);
    let outcome = with_engine(|plugin, engine| {
        if let Some(status) = engine.failure.take() {
            return Ok(status);
        }
        let piece = engine.snapshot(graph.uid, device, || Piece::of(&plugin.host, device, graph));
        // A team's work runs with its last part, while an error can still be returned.
        let more_follows = match backend.context.load(Ordering::Relaxed) {
            MEMBER => true,
            LAST_MEMBER => piece.is_continued(),
            _ => false,
        };
        engine.hold_back(piece);
        if !more_follows {
            engine.finish()?;
        }
        Ok(abi::SUCCESS)
    });
    outcome.unwrap_or_else(|status| status)
}

/// Gives null if one of the backends isn't ours, and ggml then reduces with copies and sums of its own.
pub unsafe extern "C" fn join_team(backends: *const *const abi::Backend, count: usize) -> Option<Box<Team>> {
    // SAFETY: ggml passes that many live backends.
    let backends = unsafe { slice::from_raw_parts(backends, count) };
    // SAFETY: any backend starts with its GUID, and one with ours is as `new` made it.
    let ours = |&backend: &*const abi::Backend| unsafe { ptr::eq((*backend).guid, &GUID).then(|| &*backend) };
    let members = backends.iter().map(ours).collect::<Option<Vec<_>>>()?;
    for (index, member) in members.iter().enumerate() {
        member.context.store(if index + 1 == count { LAST_MEMBER } else { MEMBER }, Ordering::Relaxed);
    }
    with_no_status(|_, engine| {
        engine.support.teams += 1;
        Ok(())
    });
    Some(Box::new(Team(members.iter().map(|member| DeviceId(member.device.context)).collect())))
}

pub unsafe extern "C" fn all_reduce(team: &Team, tensors: *const &abi::Tensor) -> bool {
    // SAFETY: ggml passes a live tensor for each member.
    let tensors = unsafe { slice::from_raw_parts(tensors, team.0.len()) };
    let is_queued = with_no_status(|_, engine| {
        let sides = team.0.iter().zip(tensors).map(|(&device, tensor)| Step::all_reduce(device, tensor));
        engine.hold_back(Arc::new(Piece::new(sides.filter(Step::computes).collect())));
        Ok(())
    });
    is_queued.is_some()
}

pub extern "C" fn free_team(_: Box<Team>) {
    with_no_status(|_, engine| {
        engine.support.teams -= 1;
        Ok(())
    });
}
