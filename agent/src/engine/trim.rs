//! Gives freed memory back to the system, which glibc does not do by itself.

use std::time::Duration;

use resource_manager::Moment;

use super::sleep_until;
use crate::linux::now;

/// Fewer jobs than this leave nothing worth giving back.
const MANY: usize = 32;

/// Trims once many jobs have come or gone, and that has stopped.
#[derive(Default)]
pub struct Trim {
    level: usize,
    at: Option<Moment>,
}

impl Trim {
    pub fn follow(&mut self, jobs: usize) {
        if jobs.abs_diff(self.level) >= MANY.max(self.level / 8) {
            (self.level, self.at) = (jobs, Some(now() + Duration::from_secs(1)));
        }
    }

    pub async fn due(&mut self) {
        sleep_until(self.at).await;
        self.at = None;
        trim();
    }
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives back pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}
