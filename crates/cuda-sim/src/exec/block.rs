//! Runs a block: each warp in turn up to its next barrier, until all have ended or wait for something outside.

use super::barrier::Barriers;
use super::bypass::Bypasses;
use super::flow::{self, Stop};
use super::global::Handover;
use super::{Effort, Fault, Global, Grid, LANES, Machine, Preset, Program, Row, Shared, Warp, lanes};
use crate::error::{Result, finding};
use crate::ptx::Special;

/// A block that runs more warp instructions than this is taken to be stuck.
const INSTRUCTION_LIMIT: u64 = 1 << 28;

/// A block's state. Its storage serves one block after another, of any kernel.
#[derive(Default)]
pub struct Block {
    id: [u32; 3],
    /// The kernel may have fewer than there are here.
    warps: Vec<Warp>,
    shared: Shared,
    barriers: Barriers,
    bypasses: Bypasses,
    handover: Handover,
    instructions: u64,
    effort: Effort,
}

/// The coordinates of item `index` in a box of `size`.
fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Block {
    /// Sets up what is the same for all blocks of a launch.
    pub(super) fn prepare(&mut self, program: &Program, grid: &Grid) {
        let count = grid.block_threads().div_ceil(LANES);
        self.warps.resize_with(self.warps.len().max(count), Warp::default);
        for (index, warp) in self.warps[..count].iter_mut().enumerate() {
            warp.prepare(index, program);
            let ids: [[u32; 3]; LANES] =
                std::array::from_fn(|lane| coordinates((index * LANES + lane) as u64, grid.threads));
            for &(row, preset) in &program.presets {
                warp.rows[row as usize] = preset_row(preset, grid, index, &ids);
            }
        }
        let layout = &program.layout;
        let dynamic_end = layout.dynamic_shared_start + grid.dynamic_shared;
        let shared_size = if grid.dynamic_shared == 0 { layout.static_shared } else { dynamic_end };
        self.shared.prepare(shared_size, program.shared_granule, count);
        self.bypasses = Bypasses::default();
    }

    /// Becomes block number `index` of the launch that it is prepared for.
    pub(super) fn start(&mut self, program: &Program, grid: &Grid, index: u64) {
        let warps = &mut self.warps[..grid.block_threads().div_ceil(LANES)];
        self.id = coordinates(index, grid.blocks);
        self.shared.start_block();
        for warp in warps.iter_mut() {
            warp.start(grid.block_threads());
            for &(row, axis) in &program.block_ids {
                warp.rows[row as usize] = Row::splat(self.id[axis]);
            }
        }
        self.bypasses.start_block(warps);
        (self.barriers, self.instructions, self.effort) = (Barriers::new(warps.len()), 0, Effort::default());
    }

    /// Runs as far as it can, and returns whether it has ended. `quote` gives the instruction at a text offset.
    pub(super) fn run(
        &mut self,
        program: &Program,
        grid: &Grid,
        global: &mut Global,
        quote: &dyn Fn(usize) -> String,
    ) -> Result<bool> {
        let Self { id, warps, shared, barriers, bypasses, handover, instructions, effort } = self;
        let mut machine = Machine {
            global,
            shared,
            handover,
            parameters: &grid.parameters,
            instructions: *instructions,
            effort,
        };
        let outcome = run_warps(program, &mut machine, warps, barriers, bypasses);
        machine.global.ledger.instructions += machine.instructions - *instructions;
        *instructions = machine.instructions;
        outcome.map_err(|(warp, fault)| {
            let thread = coordinates((warp * LANES + fault.lane) as u64, grid.threads);
            let instruction = quote(program.offsets[warps[warp].pc]);
            fault.error.within(format_args!("block {id:?}, thread {thread:?}, at {instruction}"))
        })?;
        if barriers.live == 0 {
            global.end_block(handover);
            global.ledger.efforts.add_block(*effort);
        }
        Ok(barriers.live == 0)
    }
}

fn preset_row(preset: Preset, grid: &Grid, warp: usize, ids: &[[u32; 3]; LANES]) -> Row {
    match preset {
        Preset::Word(word) => Row::splat(word),
        Preset::Variable { index, offset, shift } => {
            Row::splat((grid.variables[index].wrapping_add(offset) >> shift) as u32)
        }
        Preset::Special(Special::Thread(axis)) => Row::from_fn(|lane| ids[lane][axis]),
        Preset::Special(Special::BlockSize(axis)) => Row::splat(grid.threads[axis]),
        Preset::Special(Special::GridSize(axis)) => Row::splat(grid.blocks[axis]),
        // Set for each block.
        Preset::Special(Special::Block(_)) => Row::splat(0),
        Preset::Special(Special::Lane) => Row::from_fn(|lane| lane as u32),
        Preset::Special(Special::Warp) => Row::splat(warp as u32),
        Preset::Special(Special::DynamicSharedSize) => Row::splat(grid.dynamic_shared as u32),
        Preset::Special(Special::LaneMask { below, own, above }) => Row::from_fn(|lane| {
            let parts = [(below, (1 << lane) - 1), (own, 1 << lane), (above, !1 << lane)];
            parts.iter().filter(|(wanted, _)| *wanted).fold(0, |mask, (_, bits)| mask | bits)
        }),
    }
}

/// Runs until every warp has exited, polls, or waits for one that polls. A fault comes with its warp's index.
fn run_warps(
    program: &Program,
    machine: &mut Machine,
    warps: &mut [Warp],
    barriers: &mut Barriers,
    bypasses: &mut Bypasses,
) -> Result<(), (usize, Box<Fault>)> {
    let mut polling = 0;
    while barriers.runnable() & !polling != 0 {
        for index in lanes(barriers.runnable() & !polling) {
            let stop = flow::run(&mut warps[index], program, machine).map_err(|fault| (index, fault))?;
            let others =
                if bypasses.note_exits(&warps[index]) { barriers.live & !barriers.runnable() } else { 0 };
            for waiting in lanes(others | u32::from(matches!(stop, Stop::Barrier)) << index) {
                let Warp { pc, alive, .. } = warps[waiting];
                bypasses
                    .check(program, pc)
                    .map_err(|error| (waiting, error.in_lane(alive.trailing_zeros() as usize)))?;
            }
            match stop {
                Stop::Exited => barriers.exit(index, program, warps, machine.shared),
                Stop::Barrier => {
                    barriers
                        .arrive(index, program, warps, machine.shared)
                        .map_err(|error| (index, error.in_lane(0)))?;
                }
                _ if machine.instructions > INSTRUCTION_LIMIT => {
                    let stuck = finding!(
                        LaunchTimeout,
                        "the block is still running after {INSTRUCTION_LIMIT} instructions"
                    );
                    return Err((index, stuck.in_lane(warps[index].alive.trailing_zeros() as usize)));
                }
                Stop::Yielded => {}
                Stop::Polling => {
                    polling |= 1 << index;
                    machine.global.ledger.polled = true;
                }
            }
        }
    }
    if barriers.live != 0 && polling == 0 {
        let stuck = finding!(LaunchFailed, "divergent barrier: every warp waits, and no barrier is complete");
        return Err((barriers.live.trailing_zeros() as usize, stuck.in_lane(0)));
    }
    Ok(())
}
