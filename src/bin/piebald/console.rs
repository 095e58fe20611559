//! Everything that the command prints: results to stdout; notes, warnings and progress to stderr.
//!
//! Use these and never `println!`, which panics when its pipe is closed.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use piebald::{Error, Result, io::escape};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format},
    registry::LookupSpan,
};

/// The progress bars, which step aside for each line that is printed. They show only on a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Writes part of a result to stdout, at once. A reader that has had enough, as `head` has, is no error: the command
/// goes on to save and to check what it must.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => IS_CLOSED.store(true, Ordering::Relaxed),
        written => written.map_err(|cause| Error::io("standard output", cause))?,
    }
    Ok(())
}

/// Writes a line of a result to stdout.
pub fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

/// Whether the reader of stdout has gone, so that work which only prints may stop.
pub fn is_closed() -> bool {
    IS_CLOSED.load(Ordering::Relaxed)
}

/// Writes a line to stderr. It may quote a file, so control characters are spelled out.
pub fn note(text: impl Display) {
    let lines: String = text.to_string().lines().map(|line| format!("{}\n", escape(line))).collect();
    // A stderr that fails leaves nowhere to say so.
    BARS.suspend(|| io::stderr().write_all(lines.as_bytes()).ok());
}

/// Writes a warning to stderr.
pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// A bar that counts up to `total` bytes, and clears itself when dropped.
pub fn byte_bar(label: &str, total: u64) -> ProgressBar {
    bar(label, total, "{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
}

/// A bar that counts up to `total` steps, and clears itself when dropped.
pub fn step_bar(label: &str, total: u64) -> ProgressBar {
    bar(label, total, "{msg} {wide_bar} {pos}/{len} {eta}")
}

/// A bar that shows how much of its length is done, and clears itself when dropped.
pub fn percent_bar(label: &str) -> ProgressBar {
    bar(label, 1, "{msg} {wide_bar} {percent}% {eta}")
}

/// Shows how much of a long job is done, given that and its total. With no terminal, it writes a line for each tenth.
pub fn long_progress(label: &str) -> impl FnMut(u64, u64) {
    let bar = percent_bar(label);
    move |done, total| {
        let tenths = |done: u64| 10 * done / total.max(1);
        if bar.is_hidden() && tenths(done) > tenths(bar.position()) {
            note(format_args!("{label}: {}0%", tenths(done)));
        }
        bar.set_length(total);
        bar.set_position(done);
    }
}

fn bar(label: &str, total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = BARS.add(ProgressBar::new(total)).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.with_message(escape(label).into_owned())
}

/// Shows the library's warnings and notes, and with `verbose` its debugging messages.
pub fn show_library_messages(verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    tracing_subscriber::fmt().with_max_level(level).event_format(AsNote).init();
}

/// Hands each event to [`note`], and leaves the subscriber nothing to write.
struct AsNote;

impl<S, N> FormatEvent<S, N> for AsNote
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        _: format::Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        context.format_fields(format::Writer::new(&mut text), event)?;
        if *event.metadata().level() <= Level::WARN {
            warn(text)
        } else {
            note(text)
        }
        Ok(())
    }
}
