//! Sends this library's messages, and piebald's, to ggml's log. Errors go straight to stderr.

use std::collections::HashSet;
use std::ffi::CString;
use std::fmt::{Debug, Display};
use std::io::{self, Write};

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::host::Log;

pub fn install(log: Log) {
    // The library has its own copy of `tracing`, so nothing else can have set a subscriber.
    tracing::subscriber::set_global_default(Forwarder { log, warnings: Mutex::default() }).ok();
}

/// llama.cpp writes its log on a thread that it doesn't wait for, so it loses the lines before an exit.
pub fn print_error(error: impl Display) {
    // One write, so that no line of that thread's lands in the middle.
    io::stderr().write_all(format!("piebald: error: {error}\n").as_bytes()).ok();
}

struct Forwarder {
    log: Log,
    /// Those that have been given. A server compiles graphs all day, and each would repeat them.
    warnings: Mutex<HashSet<String>>,
}

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| text += &format!("{value:?}"));
        let level = match *event.metadata().level() {
            Level::ERROR => return print_error(text),
            Level::WARN if !self.warnings.lock().insert(text.clone()) => return,
            Level::WARN => 3,
            Level::INFO => 2,
            _ => 1,
        };
        let text = CString::new(text.replace('\0', "")).unwrap_or_default();
        // SAFETY: the format takes one string.
        unsafe { (self.log)(level, c"piebald: %s\n".as_ptr(), text.as_ptr()) };
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
