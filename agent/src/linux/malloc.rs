//! Gives freed memory back to the system, which glibc does not do by itself.

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives back pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}
