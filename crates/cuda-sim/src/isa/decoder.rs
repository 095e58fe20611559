//! Gives the modifiers and operands of one statement in the forms that execution uses.

use std::collections::HashMap;

use super::format::{self, Rounding};
use super::registers::Assignment;
use super::types::Type;
use crate::exec::{
    Instruction, Machine, ONES_ROW, Outcome, Predicate, Preset, Products, Program, RowId, SINK_ROW, Scope,
    Slot, Step, Warp, ZERO_ROW, lanes,
};
use crate::ptx::{Kernel, Operand, RegisterKind, Space, Special, Statement, Symbol};

pub type Decoded<T> = Result<T, String>;

/// The rows of a kernel, which grow as its instructions ask for constants.
pub struct Frame {
    assignment: Assignment,
    presets: HashMap<Preset, RowId>,
    dynamic_shared_start: usize,
    shared_granule: usize,
    signals: bool,
    /// Set by each instruction that may store to shared memory.
    pub stored_to_shared: bool,
}

impl Frame {
    pub fn new(kernel: &Kernel, assignment: Assignment) -> Self {
        let presets = HashMap::from([(Preset::Word(0), ZERO_ROW), (Preset::Word(u32::MAX), ONES_ROW)]);
        Self {
            assignment,
            presets,
            dynamic_shared_start: kernel.layout.dynamic_shared_start,
            shared_granule: 16,
            signals: false,
            stored_to_shared: false,
        }
    }

    fn preset(&mut self, preset: Preset) -> RowId {
        *self.presets.entry(preset).or_insert_with(|| {
            self.assignment.rows += 1;
            self.assignment.rows - 1
        })
    }

    fn constant(&mut self, value: u64) -> Slot {
        Slot {
            low: self.preset(Preset::Word(value as u32)),
            high: self.preset(Preset::Word((value >> 32) as u32)),
        }
    }

    pub fn into_program(self, kernel: Kernel, code: Vec<Instruction>) -> Program {
        let presets: Vec<_> = self.presets.into_iter().map(|(preset, row)| (row, preset)).collect();
        let block_ids = presets.iter().filter_map(|&(row, preset)| match preset {
            Preset::Special(Special::Block(axis)) => Some((row, axis)),
            _ => None,
        });
        Program {
            code,
            offsets: kernel.statements.iter().map(|statement| statement.offset).collect(),
            layout: kernel.layout,
            rows: self.assignment.rows as usize,
            predicates: self.assignment.predicates as usize,
            block_ids: block_ids.collect(),
            presets,
            shared_granule: self.shared_granule,
            signals: self.signals,
        }
    }
}

/// A memory operand.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Slot,
    pub offset: u64,
}

pub struct Decoder<'a> {
    /// The module's `sm_` number.
    pub target: u32,
    kernel: &'a Kernel<'a>,
    frame: &'a mut Frame,
    pub statement: &'a Statement<'a>,
    /// Those not yet understood. Any left at the end make the instruction unknown.
    modifiers: Vec<&'a str>,
    /// What the statement gives the tensor cores to do.
    pub products: Option<Box<Products>>,
}

impl<'a> Decoder<'a> {
    pub fn new(
        kernel: &'a Kernel<'a>,
        frame: &'a mut Frame,
        statement: &'a Statement<'a>,
        target: u32,
    ) -> Self {
        let modifiers = statement.opcode.split('.').skip(1).collect();
        Self { target, kernel, frame, statement, modifiers, products: None }
    }

    pub fn name(&self) -> &'a str {
        self.statement.name()
    }

    pub fn unknown(&self) -> String {
        format!("unknown instruction `{}`", self.statement.opcode)
    }

    pub fn finish(&self) -> Decoded<()> {
        if self.modifiers.is_empty() { Ok(()) } else { Err(self.unknown()) }
    }

    /// Takes the first modifier that `parse` accepts.
    pub fn take<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, value) =
            self.modifiers.iter().enumerate().find_map(|(at, modifier)| Some((at, parse(modifier)?)))?;
        self.modifiers.remove(at);
        Some(value)
    }

    pub fn choice(&mut self, choices: &[&'static str]) -> Option<&'static str> {
        self.take(|modifier| choices.iter().copied().find(|&choice| choice == modifier))
    }

    pub fn require(&mut self, choices: &[&'static str]) -> Decoded<&'static str> {
        self.choice(choices).ok_or_else(|| self.unknown())
    }

    pub fn flag(&mut self, flag: &'static str) -> bool {
        self.choice(&[flag]).is_some()
    }

    pub fn ty(&mut self) -> Decoded<Type> {
        self.take(Type::parse).ok_or_else(|| self.unknown())
    }

    pub fn has_float_type(&self) -> bool {
        self.modifiers.last().and_then(|last| Type::parse(last)).is_some_and(|ty| ty.float.is_some())
    }

    /// Takes `.rn` and its like, or with the suffix "i", `.rni` and its like.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|modifier| match modifier.strip_suffix(suffix)? {
            "rn" => Some(Rounding::NearestEven),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn space(&mut self) -> Space {
        let space = self.take(|modifier| match modifier {
            "global" | "const" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Param),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    /// Notes that this instruction stores `bytes` at a time in `space`.
    pub fn stores(&mut self, space: Space, bytes: usize) {
        if matches!(space, Space::Shared | Space::Generic) {
            self.frame.shared_granule = self.frame.shared_granule.min(bytes);
            self.frame.stored_to_shared = true;
        }
    }

    /// Notes that this instruction can wait, or end a wait.
    pub fn signals(&mut self) {
        self.frame.signals = true;
    }

    /// The scope that the opcode names. Without one, it is the card.
    pub fn scope(&self) -> Scope {
        let scope = self.statement.opcode.split('.').find_map(|modifier| match modifier {
            "cta" => Some(Scope::Block),
            "sys" => Some(Scope::System),
            _ => None,
        });
        scope.unwrap_or(Scope::Card)
    }

    pub fn operand_count(&self) -> usize {
        self.statement.operands.len()
    }

    pub fn operand(&self, index: usize) -> Decoded<&'a Operand> {
        self.statement.operands.get(index).ok_or_else(|| "an operand is missing".into())
    }

    /// The parts of a `{...}` or `d|p` operand, or the operand alone.
    pub fn parts(&self, index: usize) -> Decoded<&'a [Operand]> {
        Ok(match self.operand(index)? {
            Operand::Vector(parts) => parts,
            Operand::Pair(parts) => &parts[..],
            single => std::slice::from_ref(single),
        })
    }

    fn single(&self, index: usize) -> Decoded<&'a Operand> {
        match self.parts(index)? {
            [single] => Ok(single),
            _ => Err("expected a single operand".into()),
        }
    }

    pub fn immediate(&self, index: usize) -> Decoded<u64> {
        match self.operand(index)? {
            Operand::Integer(value) => Ok(*value),
            _ => Err("expected a constant".into()),
        }
    }

    pub fn label(&self, operand: &Operand) -> Decoded<usize> {
        match operand {
            Operand::Label(label) => Ok(self.kernel.labels[*label]),
            _ => Err("expected a label".into()),
        }
    }

    pub fn source_of(&mut self, operand: &Operand) -> Decoded<Slot> {
        let wants_double = || self.statement.opcode.ends_with("64");
        let value = match *operand {
            Operand::Register(register) if self.kernel.registers[register] != RegisterKind::Predicate => {
                return Ok(self.frame.assignment.slots[register]);
            }
            Operand::Special(special) => {
                return Ok(Slot { low: self.frame.preset(Preset::Special(special)), high: ZERO_ROW });
            }
            Operand::Symbol(Symbol::Global(index), offset) => {
                let [low, high] =
                    [0, 32].map(|shift| self.frame.preset(Preset::Variable { index, offset, shift }));
                return Ok(Slot { low, high });
            }
            Operand::Symbol(Symbol::At(_, at), offset) => offset.wrapping_add(at as u64),
            Operand::Symbol(Symbol::DynamicShared, offset) => {
                offset.wrapping_add(self.frame.dynamic_shared_start as u64)
            }
            Operand::Integer(value) => value,
            Operand::Single(bits) if wants_double() => f64::from(f32::from_bits(bits)).to_bits(),
            Operand::Single(bits) => bits.into(),
            Operand::Double(value) if wants_double() => value.to_bits(),
            Operand::Double(value) => format::F32.nearest(value),
            _ => return Err("expected a register or a constant".into()),
        };
        Ok(self.frame.constant(value))
    }

    pub fn source(&mut self, index: usize) -> Decoded<Slot> {
        self.source_of(self.single(index)?)
    }

    /// The parts of a vector operand, which must number `count`.
    pub fn sources(&mut self, index: usize, count: usize) -> Decoded<Vec<Slot>> {
        self.counted_parts(index, count)?.iter().map(|part| self.source_of(part)).collect()
    }

    pub fn destination_of(&self, operand: &Operand) -> Decoded<Slot> {
        match *operand {
            Operand::Sink => Ok(Slot::SINK),
            Operand::Register(register) => {
                match (self.kernel.registers[register], self.frame.assignment.slots[register]) {
                    (RegisterKind::Wide, slot) => Ok(slot),
                    (RegisterKind::Narrow, slot) => Ok(Slot { high: SINK_ROW, ..slot }),
                    (RegisterKind::Predicate, _) => Err("a predicate cannot hold this result".into()),
                }
            }
            _ => Err("the result needs a register".into()),
        }
    }

    pub fn destination(&self) -> Decoded<Slot> {
        self.destination_of(self.single(0)?)
    }

    pub fn destinations(&self, count: usize) -> Decoded<Vec<Slot>> {
        self.counted_parts(0, count)?.iter().map(|part| self.destination_of(part)).collect()
    }

    fn counted_parts(&self, index: usize, count: usize) -> Decoded<&'a [Operand]> {
        Some(self.parts(index)?)
            .filter(|parts| parts.len() == count)
            .ok_or_else(|| format!("expected {count} registers"))
    }

    pub fn predicate_of(&self, operand: &Operand) -> Decoded<Predicate> {
        match *operand {
            Operand::Register(register) | Operand::Not(register)
                if self.kernel.registers[register] == RegisterKind::Predicate =>
            {
                let flip = if matches!(operand, Operand::Not(_)) { u32::MAX } else { 0 };
                Ok(Predicate { index: self.frame.assignment.slots[register].low, flip })
            }
            Operand::Integer(0) => Ok(Predicate::FALSE),
            Operand::Integer(_) => Ok(Predicate::TRUE),
            _ => Err("expected a predicate".into()),
        }
    }

    pub fn predicate(&self, index: usize) -> Decoded<Predicate> {
        self.predicate_of(self.operand(index)?)
    }

    /// The predicate that is written as part `part` of the first operand, if there is one.
    pub fn predicate_result(&self, part: usize) -> Decoded<Predicate> {
        match self.parts(0)?.get(part) {
            None | Some(Operand::Sink) => Ok(Predicate::SINK),
            Some(register @ Operand::Register(_)) => self.predicate_of(register),
            _ => Err("the result needs a predicate register".into()),
        }
    }

    pub fn address(&mut self, index: usize, space: Space) -> Decoded<Address> {
        let Operand::Address(base, offset) = self.operand(index)? else {
            return Err("expected an address".into());
        };
        let space = match **base {
            Operand::Symbol(Symbol::At(own, _), _) => own,
            Operand::Symbol(Symbol::DynamicShared, _) => Space::Shared,
            _ => space,
        };
        Ok(match **base {
            Operand::Symbol(Symbol::At(_, at), more) => {
                Address { space, base: Slot::ZERO, offset: offset.wrapping_add(more).wrapping_add(at as u64) }
            }
            _ => Address { space, base: self.source_of(base)?, offset: *offset },
        })
    }

    /// An instruction `d, a, b, ...` whose result in each lane is a function of its `N` sources there.
    pub fn lanewise<const N: usize>(
        &mut self,
        operation: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Decoded<Step> {
        self.lanewise_boxed(Box::new(operation))
    }

    /// Kept apart so that the loop is compiled once for each `N`, and not for each instruction.
    fn lanewise_boxed<const N: usize>(
        &mut self,
        operation: Box<dyn Fn([u64; N]) -> u64 + Send + Sync>,
    ) -> Decoded<Step> {
        if self.operand_count() != N + 1 {
            return Err(format!("expected {} operands", N + 1));
        }
        let (result, mut sources) = (self.destination()?, [Slot::ZERO; N]);
        for (index, source) in sources.iter_mut().enumerate() {
            *source = self.source(index + 1)?;
        }
        Ok(each_lane(move |warp, lane| {
            warp.set(result, lane, operation(sources.map(|source| warp.get(source, lane))));
        }))
    }
}

/// A step that cannot fail and needs only the warp.
pub fn whole_warp(run: impl Fn(&mut Warp) + Send + Sync + 'static) -> Step {
    Box::new(move |warp, _| {
        run(warp);
        Ok(())
    })
}

pub fn each_lane(run: impl Fn(&mut Warp, usize) + Send + Sync + 'static) -> Step {
    whole_warp(move |warp| lanes(warp.mask()).for_each(|lane| run(warp, lane)))
}

/// A step that goes to memory, lane by lane.
pub fn each_access(
    run: impl Fn(&mut Warp, &mut Machine, usize) -> crate::error::Result<()> + Send + Sync + 'static,
) -> Step {
    Box::new(move |warp, machine| -> Outcome {
        lanes(warp.mask()).try_for_each(|lane| run(warp, machine, lane).map_err(|error| error.in_lane(lane)))
    })
}
