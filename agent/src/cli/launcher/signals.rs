//! The caller's signal state, which the job must get unchanged, and signal calls that take
//! numbers, because `nix` has no names for real-time signals.

use std::sync::atomic::{AtomicBool, Ordering};

use libc::c_int;
use nix::sys::signal::{SigSet, SigmaskHow};

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`. The loader calls this earlier still.
#[used]
// SAFETY: the section holds functions that take no arguments that they must read, and this is one.
#[unsafe(link_section = ".init_array")]
static RECORD_SIGPIPE: extern "C" fn() = {
    extern "C" fn record() {
        PIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Ordering::Relaxed);
    }
    record
};

/// What the launcher changes of the state it was started with.
pub struct Inherited {
    mask: SigSet,
    child_ignored: bool,
}

impl Inherited {
    /// Blocks every signal, so that none is lost around the fork.
    pub fn block_all() -> nix::Result<Self> {
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let child_ignored = is_ignored(libc::SIGCHLD);
        // With SIGCHLD ignored, the kernel would throw the job's exit status away.
        set_ignored(libc::SIGCHLD, false);
        Ok(Self { mask, child_ignored })
    }

    /// Lets signals act on the waiting child as they would on the job.
    pub fn restore_mask(&self) {
        let _ = self.mask.thread_set_mask();
    }

    /// The last step before exec: until then a broken socket must not kill the child.
    pub fn restore_dispositions(&self) {
        set_ignored(libc::SIGCHLD, self.child_ignored);
        set_ignored(libc::SIGPIPE, PIPE_WAS_IGNORED.load(Ordering::Relaxed));
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

fn set_ignored(signal: c_int, ignored: bool) {
    // SAFETY: neither disposition runs any code of ours.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Raises a signal with its default action. After a stop signal, returns when continued.
pub fn raise_default(signal: c_int) {
    set_ignored(signal, false);
    // SAFETY: the set is initialised before it is read, and raising a signal that has no handler
    // runs no code of ours.
    unsafe {
        let mut only: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut only);
        libc::sigaddset(&raw mut only, signal);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &raw const only, std::ptr::null_mut());
    }
}

/// Sends a signal to a child that has not been reaped, so that its pid is still its own.
pub fn send(child: nix::unistd::Pid, signal: c_int) {
    // SAFETY: it takes only integers.
    unsafe { libc::kill(child.as_raw(), signal) };
}
