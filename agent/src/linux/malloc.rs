//! Keeps glibc from holding on to memory that the agent has freed.

/// What one thread allocates another often frees. In an arena per thread, the second could not use it again.
pub fn share_one_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a limit, which glibc reads when a thread first allocates.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives free pages back to the system.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives back pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}
