//! What the tests share: small models, ways to run the command, and llama.cpp as a second opinion.

pub mod checkpoint;
pub mod command;
pub mod header;
pub mod llama_cpp;
pub mod llama_server;
pub mod logits;
pub mod mixture;
pub mod modes;
pub mod mtp;
pub mod on_rig;
pub mod tiny;
pub mod vocabulary;

use std::path::PathBuf;

use piebald::io::hub::{self, HubOptions};

/// The real models, which are downloaded into the Hugging Face cache on first use.
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const GPT2: &str = "openai-community/gpt2";

/// The folder of a real model. Tests take turns, so that only the first downloads it.
pub fn downloaded(model: &str) -> PathBuf {
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = TURN.lock();
    hub::locate(model.as_ref(), &HubOptions::from_env(), &mut |_| {}).unwrap()
}

/// A folder for a test's files, removed when it is dropped.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A seeded source of random numbers (xorshift64*).
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1)
    }

    /// A whole number below `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() >> 32) as usize % bound
    }

    /// A bell-shaped number with mean 0 and variance 1: the sum of four uniform ones.
    pub fn normal(&mut self) -> f32 {
        let sum: u32 = bytemuck::cast::<u64, [u16; 4]>(self.bits()).into_iter().map(u32::from).sum();
        (sum as f32 / 65536.0 - 2.0) * 3f32.sqrt()
    }

    fn bits(&mut self) -> u64 {
        self.0 ^= self.0 >> 12;
        self.0 ^= self.0 << 25;
        self.0 ^= self.0 >> 27;
        self.0.wrapping_mul(0x2545_F491_4F6C_DD1D)
    }
}
