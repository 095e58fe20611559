//! What is particular to the CUDA backend. Its ops are tested with the others', from the table of cases.

mod attention;
mod blocks;
mod cache_writes;
mod counts;
mod delta_chunks;
mod driver;
mod exchange;
mod exchange_faults;
mod experts;
mod fusion;
mod packing;
mod prompt_exchange;
mod slots;
mod tiles;
mod vectors;
