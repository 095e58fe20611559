//! The instruction set: turns each statement of a kernel into a closure over a warp.
//!
//! The modules here say what every instruction means, lane by lane and as plainly as they can. `fast`
//! then replaces the common ones with vector code.

mod atomic;
mod compare;
mod control;
mod convert;
mod copies;
mod decoder;
#[cfg(target_arch = "x86_64")]
mod fast;
mod float;
mod format;
mod integer;
mod link;
mod matrix;
mod registers;
mod target;
mod transfer;
mod types;
mod video;
mod warp;

use std::sync::LazyLock;

use decoder::{Decoded, Decoder, Frame};

use crate::exec::{Action, Instruction, Predicate, Program};
use crate::ptx::{Function, Kernel, Module, Statement, parse_kernel};

/// `CUDA_SIM_PLAIN=1` turns off everything that is there only for speed.
static OPTIMISE: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("CUDA_SIM_PLAIN").is_none_or(|value| value != "1"));

/// Decodes a whole kernel.
pub fn compile(module: &Module, function: &Function) -> Result<Program, String> {
    let mut kernel = parse_kernel(module, function)?;
    if *OPTIMISE {
        copies::propagate(&mut kernel);
    }
    let mut frame = Frame::new(&kernel, registers::allocate(&kernel));
    let (mut code, mut stores) = (Vec::new(), Vec::new());
    for statement in &kernel.statements {
        code.push(if *OPTIMISE {
            optimised(module, &kernel, &mut frame, statement)?
        } else {
            decode(module, &kernel, &mut frame, statement)?
        });
        stores.push(std::mem::take(&mut frame.stored_to_shared));
    }
    link::mark_quiet_barriers(&mut code, &stores);
    link::join_steps(&mut code, &kernel.labels);
    Ok(frame.into_program(kernel, code))
}

/// Decodes just enough of a kernel to be sure that every opcode in it is known.
pub fn check(module: &Module, function: &Function) -> Result<(), String> {
    if function.calls {
        return compile(module, function).map(drop);
    }
    if !function.novelties.is_empty() {
        let kernel = parse_kernel(module, function)?;
        let mut frame = Frame::new(&kernel, registers::Assignment::none(&kernel));
        for statement in
            kernel.statements.iter().filter(|statement| function.novelties.contains(&statement.offset))
        {
            decode(module, &kernel, &mut frame, statement)?;
        }
    }
    Ok(())
}

fn decode(
    module: &Module,
    kernel: &Kernel,
    frame: &mut Frame,
    statement: &Statement,
) -> Result<Instruction, String> {
    let instruction = instruction(&mut Decoder::new(kernel, frame, statement, module.target));
    instruction.map_err(|reason| format!("{reason}, in {}", module.quote(statement.offset)))
}

fn optimised(
    module: &Module,
    kernel: &Kernel,
    frame: &mut Frame,
    statement: &Statement,
) -> Result<Instruction, String> {
    if statement.removed {
        let action = Action::Inline(Vec::new());
        return Ok(Instruction { guard: Predicate::TRUE, length: 1, issued: 0, products: None, action });
    }
    let plain = decode(module, kernel, frame, statement)?;
    #[cfg(target_arch = "x86_64")]
    let plain = Instruction {
        action: fast::accelerate(&mut Decoder::new(kernel, frame, statement, module.target), plain.action),
        ..plain
    };
    Ok(plain)
}

fn instruction(d: &mut Decoder) -> Decoded<Instruction> {
    let action = action(d)?;
    d.finish()?;
    let (needed, target) = (target::oldest(d.statement), d.target);
    if needed > target {
        return Err(format!(
            "`{}` needs sm_{needed}, but the module's target is sm_{target}",
            d.statement.opcode
        ));
    }
    let guard = d.statement.guard.as_ref().map_or(Ok(Predicate::TRUE), |guard| d.predicate_of(guard))?;
    // ptxas turns nearly all of these into operands of other instructions.
    let is_folded = matches!(d.name(), "mov" | "cvta") || d.statement.opcode.starts_with("ld.param");
    Ok(Instruction { guard, length: 1, issued: usize::from(!is_folded), products: d.products.take(), action })
}

fn action(d: &mut Decoder) -> Decoded<Action> {
    let step = match d.name() {
        "bra" | "brx" | "ret" | "exit" | "trap" | "bar" | "barrier" | "membar" | "fence" | "nanosleep"
        | "prefetch" | "prefetchu" | "createpolicy" | "griddepcontrol" => return control::decode(d),
        "shfl" | "vote" | "match" | "redux" | "activemask" => return warp::decode(d),
        "mma" | "ldmatrix" | "stmatrix" | "movmatrix" => return matrix::decode(d),
        "mov" => convert::mov(d),
        "cvt" => convert::cvt(d),
        "cvta" | "isspacep" => transfer::address_space(d),
        "ld" | "ldu" => transfer::load(d),
        "st" => transfer::store(d),
        "cp" => transfer::copy_async(d),
        "atom" | "red" => atomic::decode(d),
        "setp" | "set" | "selp" | "slct" | "testp" => compare::decode(d),
        "and" | "or" | "xor" | "not" if d.flag("pred") => compare::logic(d),
        name if name.starts_with('v') => video::decode(d),
        _ if d.has_float_type() => float::decode(d),
        _ => integer::decode(d),
    };
    step.map(Action::Step)
}
