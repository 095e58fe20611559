//! Control flow within a warp.
//!
//! Lanes that branch apart become separate paths. The path at the lowest address runs first and paths merge
//! when they meet, which reconverges ordinary code. Results never depend on that: an instruction that needs
//! other lanes waits for them.

use super::{
    Action, Barrier, Control, LANES, Machine, ONES_ROW, Outcome, Predicate, Program, Row, RowId, Warp, lanes,
    lanes_where,
};
use crate::error::finding;

/// How many backward branches a warp takes before others get a turn, in case it is spinning on them.
const TURN: u32 = 1 << 12;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Ready,
    /// It used up a turn, so the warp's other paths go first.
    Yielded,
    /// It waits for memory to change or time to pass.
    Polling,
    /// It needs lanes that are on other paths.
    Waiting,
}

#[derive(Clone, Copy)]
pub struct Path {
    pc: usize,
    lanes: u32,
    state: State,
}

impl Path {
    pub fn ready(pc: usize, lanes: u32) -> Self {
        Self { pc, lanes, state: State::Ready }
    }
}

pub enum Stop {
    Exited,
    Yielded,
    /// Every lane polls, or waits for one that does.
    Polling,
    /// It has come to the barrier at [`Warp::pc`].
    Barrier,
}

fn push(warp: &mut Warp, pc: usize, lanes: u32, state: State) {
    if lanes != 0 {
        warp.paths.push(Path { pc, lanes, state });
    }
}

/// Runs a warp until it exits, comes to a barrier, polls or has had its turn.
pub fn run(warp: &mut Warp, program: &Program, machine: &mut Machine) -> Outcome<Stop> {
    let mut turn = TURN;
    loop {
        let Some(&next) = warp.paths.iter().min_by_key(|path| (path.state, path.pc)) else {
            return Ok(Stop::Exited);
        };
        let stop = if next.state == State::Polling {
            let polling = warp.paths.iter_mut().filter(|path| path.state == State::Polling);
            polling.for_each(|path| path.state = State::Ready);
            Some(Stop::Polling)
        } else if next.state == State::Waiting {
            meet_apart(warp, program, machine)?
        } else {
            let (mut active, mut meeting) = (0, usize::MAX);
            warp.paths.retain(|path| {
                if path.pc == next.pc {
                    active |= path.lanes;
                } else if path.pc > next.pc {
                    meeting = meeting.min(path.pc);
                }
                path.pc != next.pc
            });
            follow(warp, program, machine, Path::ready(next.pc, active), meeting, &mut turn)?
        };
        if let Some(stop) = stop {
            return Ok(stop);
        }
    }
}

/// Runs one path until it splits, stops, or reaches `meeting`, where another path is.
fn follow(
    warp: &mut Warp,
    program: &Program,
    machine: &mut Machine,
    path: Path,
    meeting: usize,
    turn: &mut u32,
) -> Outcome<Option<Stop>> {
    let Path { mut pc, lanes: active, .. } = path;
    let code = &program.code[..];
    let (mut executed, mut issued, mut last_work) = (0, 0, None);
    let result = loop {
        if pc >= meeting {
            push(warp, pc, active, State::Ready);
            break Ok(None);
        }
        let instruction = &code[pc];
        executed += instruction.length as u64;
        issued += instruction.issued as u64;
        let mask =
            if instruction.guard == Predicate::TRUE { active } else { active & warp.test(instruction.guard) };
        warp.set_mask(mask);
        let stepped = match &instruction.action {
            _ if mask == 0 => Ok(()),
            Action::Inline(steps) => {
                steps.iter().for_each(|step| step.run(warp));
                last_work = Some(pc);
                Ok(())
            }
            Action::Step(step) => {
                last_work = Some(pc);
                step(warp, machine)
            }
            &Action::Branch(target) => {
                if target <= pc && warp.watch.looked && warp.watch.end_round() {
                    push(warp, pc + 1, active & !mask, State::Ready);
                    push(warp, target, mask, State::Polling);
                    break Ok(None);
                }
                *turn -= u32::from(target <= pc);
                if mask == active && *turn > 0 && (target > pc || warp.paths.is_empty()) {
                    pc = target;
                    continue;
                }
                push(warp, pc + 1, active & !mask, State::Ready);
                push(warp, target, mask, if *turn > 0 { State::Ready } else { State::Yielded });
                break Ok((*turn == 0).then_some(Stop::Yielded));
            }
            Action::Control(control) => match &**control {
                Control::Collective { members, step } if all_present(warp, *members) => step(warp, machine),
                Control::Aligned(step) if mask == u32::MAX => {
                    if let Some(products) = &instruction.products {
                        machine.effort.products += **products;
                    }
                    step(warp, machine)
                }
                control => {
                    push(warp, pc + 1, active & !mask, State::Ready);
                    break redirect(warp, control, pc, machine);
                }
            },
        };
        if let Err(fault) = stepped {
            break Err(fault);
        }
        pc += instruction.length;
    };
    if let Some(last) = last_work {
        let old = warp.last_work;
        warp.last_work = Row::from_fn(|lane| if active & 1 << lane == 0 { old.0[lane] } else { last as u32 });
    }
    warp.pc = pc;
    machine.instructions += executed;
    machine.effort.issued += issued;
    result
}

/// Whether the whole warp is executing and names the whole warp, which is the usual case.
fn all_present(warp: &Warp, members: RowId) -> bool {
    !warp.is_partial() && (members == ONES_ROW || warp.row(members).0 == [u32::MAX; LANES])
}

/// The lanes of `present` whose live members are all present too, and name the same members.
fn agreeing(named: &[u32; LANES], present: u32, alive: u32) -> u32 {
    lanes_where(present, |lane| {
        let members = named[lane] & alive;
        members & !present == 0 && lanes(members).all(|other| named[other] == named[lane])
    })
}

/// The executing lanes whose fellow members are all executing too.
fn complete_groups(warp: &Warp, members: RowId) -> Outcome<u32> {
    let named = &warp.row(members).0;
    if let Some(lane) = lanes(warp.mask()).find(|&lane| named[lane] >> lane & 1 == 0) {
        let mask = named[lane];
        return Err(
            finding!(IllegalInstruction, "the thread is not in its own member mask {mask:#x}").in_lane(lane)
        );
    }
    Ok(agreeing(named, warp.mask(), warp.alive))
}

/// Handles an instruction that may change the warp's paths, for the lanes of `warp.mask()`.
fn redirect(warp: &mut Warp, control: &Control, pc: usize, machine: &mut Machine) -> Outcome<Option<Stop>> {
    let mask = warp.mask();
    match control {
        Control::Exit => {
            warp.alive &= !mask;
            // Those that were waiting for these lanes need not any more.
            warp.paths.iter_mut().for_each(|path| path.state = State::Ready);
        }
        Control::IndexedBranch { index, targets } => {
            for lane in lanes(mask) {
                let index = warp.row(*index).0[lane];
                let beyond =
                    || finding!(IllegalInstruction, "branch index {index} is beyond the table").in_lane(lane);
                push(warp, *targets.get(index as usize).ok_or_else(beyond)?, 1 << lane, State::Ready);
            }
        }
        Control::Barrier(_) if mask == warp.alive => {
            push(warp, pc + 1, mask, State::Ready);
            return Ok(Some(Stop::Barrier));
        }
        Control::Barrier(_) | Control::Aligned(_) => push(warp, pc, mask, State::Waiting),
        Control::WarpBarrier { members } if all_present(warp, *members) => {
            machine.shared.order.join_warp(warp.index);
            push(warp, pc + 1, mask, State::Ready);
        }
        Control::Collective { members, .. } | Control::WarpBarrier { members } => {
            let complete = complete_groups(warp, *members)?;
            warp.set_mask(complete);
            match control {
                _ if complete == 0 => {}
                Control::Collective { step, .. } => step(warp, machine)?,
                _ => machine.shared.order.join_lanes(warp.index, complete, &warp.row(*members).0),
            }
            push(warp, pc + 1, complete, State::Ready);
            push(warp, pc, mask & !complete, State::Waiting);
        }
    }
    Ok(None)
}

/// Every path is waiting, each at a different instruction. Only barriers that are not `.aligned` can meet so.
fn meet_apart(warp: &mut Warp, program: &Program, machine: &mut Machine) -> Outcome<Option<Stop>> {
    let control = |path: &Path| match &program.code[path.pc].action {
        Action::Control(control) => &**control,
        _ => unreachable!("only control instructions wait"),
    };
    let (mut named, mut at_warp_barrier, mut at_barrier) = ([0; 32], 0, 0);
    for path in &warp.paths {
        match control(path) {
            Control::WarpBarrier { members } => {
                at_warp_barrier |= path.lanes;
                lanes(path.lanes).for_each(|lane| named[lane] = warp.row(*members).0[lane]);
            }
            Control::Barrier(Barrier { aligned: false, reduction: None, .. }) => at_barrier |= path.lanes,
            _ => {}
        }
    }
    let first = warp.paths[0];
    warp.pc = first.pc;
    let mut released = agreeing(&named, at_warp_barrier, warp.alive);
    let mut stop = None;
    match control(&first) {
        _ if released != 0 => machine.shared.order.join_lanes(warp.index, released, &named),
        Control::Barrier(_) if at_barrier == warp.alive => {
            (released, stop) = (at_barrier, Some(Stop::Barrier))
        }
        _ => {
            let (here, exited) = (first.lanes, !warp.alive);
            let stuck = finding!(
                IllegalInstruction,
                "divergent barrier or warp operation: lanes {here:#010x} wait here for lanes that never come \
                 (lanes {exited:#010x} have exited)"
            );
            return Err(stuck.in_lane(here.trailing_zeros() as usize));
        }
    }
    for path in std::mem::take(&mut warp.paths) {
        push(warp, path.pc + 1, path.lanes & released, State::Ready);
        push(warp, path.pc, path.lanes & !released, State::Waiting);
    }
    Ok(stop)
}
