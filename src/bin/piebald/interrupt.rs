//! Ctrl-C, SIGTERM and a closed terminal end a command with no partial file left, and with its work saved if it asks.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use piebald::{Error, Result, io::AtomicFile};
use signal_hook::low_level::emulate_default_handler;

static IS_DEFERRED: AtomicBool = AtomicBool::new(false);
/// The signal that was put off, or 0.
static PENDING: AtomicI32 = AtomicI32::new(0);

/// Takes over those signals for the rest of the process.
#[cfg(unix)]
pub fn watch() -> Result<()> {
    use std::time::{Duration, Instant};

    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

    // SAFETY: all zeros is a valid action, and the call only reads the current one into it.
    let is_under_nohup = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    let failure = |cause| Error::Unsupported(format!("can't watch for Ctrl-C: {cause}"));
    let watched = [SIGINT, SIGTERM].into_iter().chain((!is_under_nohup).then_some(SIGHUP));
    let mut signals = signal_hook::iterator::Signals::new(watched).map_err(failure)?;
    let serve = move || {
        let mut first = Instant::now();
        for signal in signals.forever() {
            if PENDING.swap(signal, SeqCst) == 0 {
                first = Instant::now();
            }
            // `timeout` and a closing terminal send one signal twice, which is no second Ctrl-C.
            let is_second = first.elapsed() > Duration::from_millis(500);
            if is_second || !IS_DEFERRED.load(SeqCst) {
                end_if_pending();
            }
        }
    };
    std::thread::Builder::new().name("piebald-signals".into()).spawn(serve).map(drop).map_err(failure)
}

#[cfg(not(unix))]
pub fn watch() -> Result<()> {
    Ok(())
}

/// From now on a signal only sets [`is_pending`], and the command is to finish up.
pub fn defer() {
    IS_DEFERRED.store(true, SeqCst);
}

pub fn is_pending() -> bool {
    PENDING.load(SeqCst) != 0
}

#[cfg(feature = "serve")]
pub fn is_ctrl_c() -> bool {
    PENDING.load(SeqCst) == signal_hook::consts::SIGINT
}

/// Undoes [`defer`], and forgets any signal that came meanwhile.
#[cfg(feature = "serve")]
pub fn dismiss() {
    IS_DEFERRED.store(false, SeqCst);
    PENDING.store(0, SeqCst);
}

/// Dies of the signal that came, if one did, so that a shell stops its script too.
pub fn end_if_pending() {
    if is_pending() {
        AtomicFile::discard_all(|| drop(emulate_default_handler(PENDING.load(SeqCst))));
    }
}
