//! Passes over a kernel's decoded instructions, which make them quicker to run and change no result.

use crate::exec::{Action, Control, Instruction, Predicate};

/// Joins each stretch of unguarded inline steps into its first instruction. `labels` are where branches land.
pub fn join_steps(code: &mut [Instruction], labels: &[usize]) {
    let mut entered = vec![false; code.len()];
    labels.iter().for_each(|&at| entered[at] = true);
    for at in (1..code.len()).rev().filter(|&at| !entered[at]) {
        if let [first, second, ..] = &mut code[at - 1..]
            && (first.guard, second.guard) == (Predicate::TRUE, Predicate::TRUE)
            && let (Action::Inline(steps), Action::Inline(later)) = (&mut first.action, &mut second.action)
        {
            // Built back to front, so that a long stretch is not copied once for each of its steps.
            later.append(steps);
            std::mem::swap(steps, later);
            first.length += second.length;
            first.issued += second.issued;
        }
    }
    for instruction in code {
        if let Action::Inline(steps) = &mut instruction.action {
            steps.reverse();
        }
    }
}

/// Marks the barriers after which no thread can store to shared memory before the next one. Reads there cannot
/// race, and need not be remembered. `stores` says which instructions may store to it.
pub fn mark_quiet_barriers(code: &mut [Instruction], stores: &[bool]) {
    let mut visited_from = vec![usize::MAX; code.len()];
    for start in 0..code.len() {
        if !code[start].is_full_barrier() {
            continue;
        }
        let (mut pending, mut quiet) = (vec![start + 1], true);
        while let Some(at) = pending.pop().filter(|_| quiet) {
            if std::mem::replace(&mut visited_from[at], start) != start && !code[at].is_full_barrier() {
                quiet = !stores[at];
                code[at].successors(at, &mut pending);
            }
        }
        if let Action::Control(control) = &mut code[start].action
            && let Control::Barrier(barrier) = &mut **control
        {
            barrier.quiet_after = quiet;
        }
    }
}
