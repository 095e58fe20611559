//! The memory that runs work in, which several executables can share.
//!
//! A device's block starts with the workspace, so that a card's counters are at one place for every schedule. The
//! posts of its exchanges follow what the largest schedule uses. Nothing else lasts from one run to the next.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Context;
use crate::backend::cuda::{Mailboxes, Member};
use crate::buffer::{ALIGNMENT, Memory, Space, Span};
use crate::sched::{Buffer, Home};
use crate::{DeviceId, Error, Result, Schedule};

/// Working memory on each device, from [`Context::scratch`]. Clones share it.
///
/// The executables that are [compiled in](Context::compile_in) one take turns to run, and going from one to another
/// costs nothing.
#[derive(Clone)]
pub struct Scratch(Arc<Blocks>);

struct Blocks {
    context: Context,
    /// By device: its whole block, and the bytes before its posts.
    spans: Vec<Span>,
    work_bytes: Vec<usize>,
    teams: Vec<Team>,
    /// A run holds this lock.
    contents: Mutex<Contents>,
}

struct Contents {
    /// By device.
    memory: Vec<Option<Box<dyn Memory>>>,
    /// By team.
    mailboxes: Vec<Mailboxes>,
}

/// Cards that exchange inside kernels, in their order.
struct Team {
    cards: Vec<DeviceId>,
    /// The values in the largest part.
    values: usize,
    /// Where each card's post starts in its block.
    posts: Vec<usize>,
}

impl Context {
    /// Allocates, on each device, enough for any one of `schedules`, which come from
    /// [`final_schedule`](Self::final_schedule).
    pub fn scratch(&self, schedules: &[&Schedule]) -> Result<Scratch> {
        if !schedules.iter().all(|schedule| self.has_devices_of(schedule)) {
            return Err(Error::Invalid("a schedule was made for other devices than this context's".into()));
        }
        let arenas = |device: usize| schedules.iter().map(move |schedule| &schedule.arenas[device]);
        let work_bytes: Vec<_> = (0..self.0.devices.len())
            .map(|device| arenas(device).map(|arena| arena.work_bytes).max().unwrap_or(0))
            .collect();
        let (mut teams, mut sizes, mut mailboxes) = (teams(schedules), work_bytes.clone(), Vec::new());
        for Team { cards, values, posts } in &mut teams {
            let route = self.route(cards)?.ok_or_else(|| {
                let reason =
                    "these cards can't exchange inside a kernel; `final_schedule` has them use copies";
                Error::Unsupported(reason.into())
            })?;
            mailboxes.push(Mailboxes::new(&*self.0.devices[cards[0].0], route, cards.len(), *values)?);
            for &card in cards.iter() {
                let start = sizes[card.0].next_multiple_of(ALIGNMENT);
                posts.push(start);
                sizes[card.0] = start + self.0.machine.target(card).post_bytes(cards.len(), *values);
            }
        }

        let mut memory = Vec::new();
        for (index, (device, bytes)) in self.0.devices.iter().zip(sizes).enumerate() {
            let mut block = (bytes > 0).then(|| device.allocate(bytes)).transpose()?;
            if let Some(block) = block.as_mut().filter(|_| !device.target().is_host()) {
                block.zero(0, arenas(index).map(|arena| arena.workspace_bytes).max().unwrap_or(0))?;
            }
            memory.push(block);
        }
        for (team, mailboxes) in teams.iter().zip(&mut mailboxes) {
            mailboxes.prepare(&mut team.members(self, &mut memory))?;
        }
        let spans = memory.iter().map(span_of).collect();
        let contents = Mutex::new(Contents { memory, mailboxes });
        Ok(Scratch(Arc::new(Blocks { context: self.clone(), spans, work_bytes, teams, contents })))
    }

    fn has_devices_of(&self, schedule: &Schedule) -> bool {
        self.0.machine.devices.iter().map(|(name, _)| name).eq(&schedule.device_names)
    }
}

/// Each set of cards that exchanges in some schedule, with its posts yet to be placed.
fn teams(schedules: &[&Schedule]) -> Vec<Team> {
    let mut teams: Vec<Team> = Vec::new();
    for schedule in schedules.iter().filter(|schedule| schedule.exchanges.count > 0) {
        let (cards, values) = (schedule.exchanging_cards(), schedule.exchanges.values);
        match teams.iter_mut().find(|team| team.cards == cards) {
            Some(team) => team.values = team.values.max(values),
            None => teams.push(Team { cards, values, posts: Vec::new() }),
        }
    }
    teams
}

impl Scratch {
    /// Whether a schedule can run in it. That may be so of one that it wasn't made for.
    pub fn holds(&self, schedule: &Schedule) -> bool {
        self.lack(schedule).is_none()
    }

    /// The memory that it takes on a device.
    pub fn bytes(&self, device: DeviceId) -> usize {
        self.0.spans.get(device.0).map_or(0, |span| span.len())
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    /// Why it doesn't hold a schedule, if it doesn't.
    fn lack(&self, schedule: &Schedule) -> Option<String> {
        if !self.0.context.has_devices_of(schedule) {
            return Some("it is on other devices".into());
        }
        for (name, (arena, &held)) in
            schedule.device_names.iter().zip(schedule.arenas.iter().zip(&self.0.work_bytes))
        {
            if arena.work_bytes > held {
                return Some(format!("it has {held} bytes on {name}, not {}", arena.work_bytes));
            }
        }
        let held = self.team_of(schedule).map_or(0, |team| self.0.teams[team].values);
        let needed = schedule.exchanges.values;
        (needed > held).then(|| format!("it lets these cards exchange {held} values, not {needed}"))
    }

    fn team_of(&self, schedule: &Schedule) -> Option<usize> {
        let cards = || schedule.exchanges.posts.iter().map(|&post| &schedule.buffer(post).device);
        self.0.teams.iter().position(|team| team.cards.iter().eq(cards()))
    }

    pub(super) fn check_holds(&self, context: &Context, schedule: &Schedule) -> Result<()> {
        if !Arc::ptr_eq(&self.0.context.0, &context.0) {
            return Err(Error::Invalid("the scratch belongs to another context".into()));
        }
        self.lack(schedule).map_or(Ok(()), |lack| Err(Error::ScratchTooSmall(lack)))
    }

    /// By device: the workspace of a schedule that it holds.
    pub(super) fn workspaces(&self, schedule: &Schedule) -> Result<Vec<Span>> {
        self.0
            .spans
            .iter()
            .zip(&schedule.arenas)
            .map(|(span, arena)| span.part(0, arena.workspace_bytes))
            .collect()
    }

    /// Where a scratch buffer or post of a schedule that it holds is.
    pub(super) fn span(&self, schedule: &Schedule, buffer: &Buffer) -> Result<Span> {
        let team =
            self.team_of(schedule).filter(|_| buffer.home == Home::Post).map(|team| &self.0.teams[team]);
        let post = team
            .and_then(|team| team.cards.iter().zip(&team.posts).find(|(card, _)| **card == buffer.device));
        self.0.spans[buffer.device.0].part(post.map_or(buffer.offset, |(_, &start)| start), buffer.bytes)
    }

    /// Waits for its turn, has `run` run a schedule that it holds, and checks the schedule's exchanges.
    pub(super) fn run(&self, schedule: &Schedule, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let Contents { memory, mailboxes } = &mut *self.0.contents.lock();
        let Some(team) = self.team_of(schedule) else { return run() };
        let mut members = self.0.teams[team].members(&self.0.context, memory);
        mailboxes[team].run(&mut members, schedule.exchanges.count, run)
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scratch")
            .field(&self.0.spans.iter().map(|span| span.len()).collect::<Vec<_>>())
            .finish()
    }
}

impl Team {
    /// `memory` is by device.
    fn members<'a>(
        &self,
        context: &'a Context,
        memory: &'a mut [Option<Box<dyn Memory>>],
    ) -> SmallVec<[Member<'a>; 8]> {
        let mut memory: SmallVec<[_; 8]> = memory.iter_mut().map(Option::as_mut).collect();
        let members = self.cards.iter().zip(&self.posts).filter_map(|(&card, &offset)| {
            Some(Member { name: context.0.machine.name(card), memory: &mut **memory[card.0].take()?, offset })
        });
        members.collect()
    }
}

pub(super) fn span_of(memory: &Option<Box<dyn Memory>>) -> Span {
    memory.as_ref().map_or(Span::new(Space::Host, 0, 0), |memory| memory.span())
}
