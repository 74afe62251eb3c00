//! Turning signals into a request to save and stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use overdub::Result;
use signal_hook::{consts, flag};

use crate::INTERRUPTED;

/// A flag that Ctrl-C, a request to terminate or a hang-up sets. Once it is set, one of the first two
/// ends the process at once.
pub(crate) fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::default();
    for signal in [consts::SIGINT, consts::SIGTERM] {
        flag::register_conditional_shutdown(signal, INTERRUPTED.into(), Arc::clone(&stop))?;
        flag::register(signal, Arc::clone(&stop))?;
    }
    // A terminal that closes and its shell each send a hang-up, so a second must not cut the save short.
    // Under `nohup`, training goes on.
    #[cfg(unix)]
    if !is_ignored(consts::SIGHUP) {
        flag::register(consts::SIGHUP, Arc::clone(&stop))?;
    }
    Ok(stop)
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "only `sigaction` tells how a signal is handled")]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`. With no new action, the call only fills in the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
