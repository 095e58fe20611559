//! The `piebald` command, run as a user runs it.

mod architectures;
mod caches;
mod fp8_checkpoint;
mod granite;
pub mod huggingface;
mod inspect;
mod llama_flags;
mod lost_work;
mod memory;
mod mistakes;
mod mixtures;
mod quantize;
mod qwen35;
mod qwen35_folder;
mod real_models;
mod run;
mod slice_cache;
mod splits;
mod state;
mod weight_types;
