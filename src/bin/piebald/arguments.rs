//! Parses the command line, with llama.cpp's short flags and errors that list the valid choices.

use std::{env, ffi::OsString};

use clap::{
    Command, Parser,
    error::{ContextKind, ContextValue, ErrorKind},
};

/// llama.cpp's flags of several letters after one dash, which clap would read as a letter and its value.
const SHORT_FLAGS: &[(&str, &str)] = &[
    ("-sm", "--split-mode"),
    ("-ts", "--tensor-split"),
    ("-mg", "--main-gpu"),
    ("-dev", "--devices"),
    ("-md", "--spec-draft-model"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-cmoe", "--cpu-moe"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
];

/// The flags whose value is the user's own text.
const TEXT_FLAGS: &[&str] = &["-p", "--prompt", "--system-prompt"];

/// The process's arguments. On a mistake, or after `--help`, it exits.
pub fn parse<Cli: Parser>() -> Cli {
    let mut arguments: Vec<OsString> = env::args_os().collect();
    for at in 1..arguments.len() {
        let is_text = TEXT_FLAGS.iter().any(|flag| arguments[at - 1] == *flag);
        if let Some((_, long)) = SHORT_FLAGS.iter().find(|(short, _)| arguments[at] == *short && !is_text) {
            arguments[at] = long.into();
        }
    }
    Cli::try_parse_from(&arguments).unwrap_or_else(|mut error| {
        if let Some(choices) = choices(&Cli::command(), error.kind(), &arguments) {
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![choices.into()]));
        }
        error.exit()
    })
}

/// What could have stood in the place of an unknown command or flag.
fn choices(cli: &Command, mistake: ErrorKind, arguments: &[OsString]) -> Option<String> {
    if !matches!(mistake, ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument) {
        return None;
    }
    let Some(command) = arguments.iter().skip(1).find_map(|argument| cli.find_subcommand(argument)) else {
        let names: Vec<_> = cli.get_subcommands().map(Command::get_name).collect();
        return Some(format!("the commands are {}", names.join(", ")));
    };
    let flags: Vec<_> =
        command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect();
    Some(format!("the options of {} are {}", command.get_name(), flags.join(", ")))
}
