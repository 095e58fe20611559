//! Parses the command line, with llama.cpp's spellings and errors that list the valid choices.

use std::{env, ffi::OsString};

use clap::{
    Arg, Command, Parser,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::spellings;

/// The process's arguments. On a mistake, or after `--help`, it exits.
pub fn parse<Cli: Parser>() -> Cli {
    let (mut cli, mut arguments) = (Cli::command(), Vec::from_iter(env::args_os()));
    let named = (1..arguments.len()).find_map(|at| Some((at, cli.find_subcommand(&arguments[at])?.clone())));
    if let Some((at, command)) = &named {
        let own = respell(command, arguments.split_off(at + 1));
        arguments.extend(own.unwrap_or_else(|reason| cli.error(ErrorKind::UnknownArgument, reason).exit()));
    }
    Cli::try_parse_from(&arguments).unwrap_or_else(|mut error| {
        if matches!(error.kind(), ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument) {
            let choices = choices(&cli, named.as_ref().map(|(_, command)| command));
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![choices.into()]));
        }
        error.exit()
    })
}

/// A command's arguments with its own flags for llama.cpp's. Values, such as the text after `-p`, stay as they are.
fn respell(command: &Command, arguments: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let find = |flag: &str| command.get_arguments().find(|option| is_spelled(option, flag));
    let (mut own, mut hub) = (Vec::new(), spellings::HubModels::default());
    let mut rest = arguments.into_iter();
    while let Some(argument) = rest.next() {
        let Some(mut flag) = argument.to_str() else {
            own.push(argument);
            continue;
        };
        if flag == "--" {
            own.extend([argument].into_iter().chain(rest.by_ref()));
            break;
        }
        let mut value = None;
        if let Some((name, attached)) = flag.split_once('=').filter(|(name, _)| spellings::is_known(name)) {
            (flag, value) = (name, Some(OsString::from(attached)));
        }
        if find(flag).is_none() {
            if hub.takes(flag, || value.take().or_else(|| rest.next()))? || spellings::is_default(flag) {
                continue;
            }
            match spellings::own(flag).filter(|own| find(own).is_some()) {
                Some(spelling) => flag = spelling,
                None => spellings::refusal(flag, command.get_name()).map_or(Ok(()), Err)?,
            }
        }
        let takes_text = find(flag).is_some_and(Arg::is_allow_hyphen_values_set);
        own.push(flag.into());
        own.extend(value.or_else(|| takes_text.then(|| rest.next()).flatten()));
    }
    Ok([hub.into_arguments()?, own].concat())
}

fn is_spelled(option: &Arg, flag: &str) -> bool {
    match flag.strip_prefix("--") {
        Some(long) => option.get_long_and_visible_aliases().is_some_and(|names| names.contains(&long)),
        None => option.get_short().is_some_and(|short| flag == format!("-{short}")),
    }
}

/// What could have stood in the place of an unknown command or flag.
fn choices(cli: &Command, command: Option<&Command>) -> String {
    let Some(command) = command else {
        let names: Vec<_> = cli.get_subcommands().map(Command::get_name).collect();
        return format!("the commands are {}", names.join(", "));
    };
    let flags: Vec<_> =
        command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect();
    format!("the options of {} are {}", command.get_name(), flags.join(", "))
}
