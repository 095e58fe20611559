//! The `piebald` command. Each subcommand is one file with an `Args` and its `run`.

mod arguments;
mod bench;
#[cfg(feature = "serve")]
mod chat;
mod check;
mod console;
mod corpus;
mod devices;
mod eval;
mod exchange;
mod fit;
mod graph;
mod imatrix;
mod inspect;
mod interrupt;
mod kernels;
mod loading;
mod logits;
mod options;
mod output;
mod plan;
mod profiles;
mod quantize;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod speculation;
mod spellings;
mod state;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs language models on unequal GPUs, with each slice of a weight in its own quant type.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print debugging messages too
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt
    Run(run::Args),
    /// Compute the logits after each of some tokens
    Logits(logits::Args),
    /// Serve OpenAI's API over HTTP
    #[cfg(feature = "serve")]
    Serve(serve::Args),
    /// Hold a conversation in the terminal
    #[cfg(feature = "serve")]
    Chat(chat::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Measure matrix products by themselves
    Kernels(kernels::Args),
    /// Test and measure a sum across cards, inside a kernel and by copies
    Exchange(exchange::Args),
    /// Compare every op on the devices with the reference
    Check(check::Args),
    /// Choose how to split one or more models, and predict their speed
    Plan(plan::Args),
    /// Measure which weights matter, for --imatrix
    Imatrix(imatrix::Args),
    /// Measure the quality that a conversion costs
    Eval(eval::Args),
    /// List the devices
    Devices(devices::Args),
    /// Print the schedule of one decode step
    Graph(graph::Args),
    /// Write a model as GGUF, in other types
    Quantize(quantize::Args),
    /// List a file's metadata and tensors
    Inspect(inspect::Args),
}

fn main() -> ExitCode {
    let cli: Cli = arguments::parse();
    console::show_library_messages(cli.verbose);
    let outcome = interrupt::watch().and_then(|()| match cli.command {
        Command::Run(args) => args.run(),
        #[cfg(feature = "serve")]
        Command::Serve(args) => args.run(),
        #[cfg(feature = "serve")]
        Command::Chat(args) => args.run(),
        Command::Logits(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::Kernels(args) => args.run(),
        Command::Exchange(args) => args.run(),
        Command::Check(args) => args.run(),
        Command::Plan(args) => args.run(),
        Command::Imatrix(args) => args.run(),
        Command::Eval(args) => args.run(),
        Command::Devices(args) => args.run(),
        Command::Graph(args) => args.run(),
        Command::Quantize(args) => args.run(),
        Command::Inspect(args) => args.run(),
    });
    if let Err(error) = &outcome {
        console::note(format_args!("error: {error}"));
    }
    interrupt::end_if_pending();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
