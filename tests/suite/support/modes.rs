//! Compares a model's logits with known ones, in several split modes and batch sizes.

use std::path::Path;

use super::{
    command::{TWO_CARDS, piebald, simulated},
    logits::Logits,
};

/// Runs `model` with each of the flags in `modes`, on the CPU and on the simulated cards, and checks its mean KL
/// divergence from `expected`. Batches of 1 and 4 read the first few `tokens`, and one of 100 reads them all.
pub fn assert_agrees_in(modes: &[&str], model: &Path, tokens: &[u32], expected: &Logits, limit: f64) {
    for (batch, count) in [(1, 10), (4, 13), (100, tokens.len())] {
        let expected = Logits(expected.0[..count].to_vec());
        for mode in modes {
            let line = format!("logits -b {batch} --tensor-split 1,1 {mode}");
            for (place, command) in [
                ("the CPU", piebald(&line).words("--devices cpu,cpu")),
                ("cards", simulated(TWO_CARDS, &line)),
            ] {
                let kl = command.model(model).logits(&tokens[..count]).mean_kl(&expected);
                println!("{line} on {place}: KL {kl:.7}");
                assert!(kl < limit, "{model:?} with {line} has a KL divergence of {kl} on {place}");
            }
        }
    }
}
