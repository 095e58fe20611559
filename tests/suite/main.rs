//! The tests that use the public API and the command line, in one binary so that they link once.

mod check;
mod cli;
mod cpu;
mod cuda;
mod dtype;
mod engine;
mod families;
mod files;
mod model;
mod packaging;
mod pitfalls;
mod plan;
mod plugin;
mod released;
mod schedule;
mod serve;
mod speculation;
mod support;
