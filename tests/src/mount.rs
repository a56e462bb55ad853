//! A mount of a test's own.

use crate::sh;

/// It is undone when dropped.
pub struct Mount(String);

impl Mount {
    /// `what` is all of the arguments of `mount` but the last.
    pub fn new(what: &str, point: &str) -> Self {
        sh(&format!("mount {what} {point}"));
        Self(point.to_owned())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        sh(&format!("umount --lazy {}", self.0));
    }
}
