// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! What the probes and their loader both compile: the layout of events and map keys.

/// The cgroup's subtree lost its last task.
pub const EMPTIED: u64 = 0;
/// The cgroup's subtree gained its first task.
pub const POPULATED: u64 = 1;
/// The cgroup was removed.
pub const REMOVED: u64 = 2;
/// A process was moved to another cgroup. The subject is its pid.
pub const MOVED: u64 = 3;

/// One record in the ring buffer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Record {
    /// What happened.
    pub kind: u64,
    /// The id of the cgroup it happened to.
    pub subject: u64,
}

/// An open file of a followed device node.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct OpenFile {
    /// Its [`device_key`].
    pub node: u64,
    /// The id of the opener's cgroup at the depth of a job's.
    pub job: u64,
    /// When it was opened, in nanoseconds since boot.
    pub at: u64,
    /// The opener.
    pub pid: u64,
    /// The opener's command name, padded with NULs.
    pub comm: [u8; 16],
}

/// A regular file that is open for writing, on a followed filesystem.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WrittenFile {
    /// The kernel's `dev_t`.
    pub filesystem: u64,
    pub inode: u64,
    /// The hold in whose cgroup it was opened, or 0.
    pub hold: u64,
    /// When the opener was started, on `CLOCK_MONOTONIC`.
    pub born: u64,
    pub pid: u64,
    pub comm: [u8; 16],
    /// The directories above it, within its filesystem.
    pub above: Names,
}

/// One thread of a user's process.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Thread {
    pub pid: u32,
    /// How many threads use its descriptor table and its address space. It is 0 if that is not one number, if the
    /// first thread has others, and while it is on a CPU.
    pub sharers: u32,
    /// When it was started, on `CLOCK_MONOTONIC`.
    pub born: u64,
    /// How often it has left a CPU.
    pub switches: u64,
    pub execs: u64,
}

/// A device node that a process has open or mapped.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NodeUse {
    /// Its [`device_key`].
    pub node: u64,
    pub pid: u32,
    /// Negative for a mapping.
    pub fd: i32,
}

/// A Bloom filter of file names. It can have names that were not added, and lacks none that was.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Names(pub [u64; 4]);

impl Names {
    pub const ANY: Self = Self([u64::MAX; 4]);

    /// `name` is its first 31 bytes, padded with NULs.
    #[inline(always)]
    pub fn add(&mut self, name: &[u64; 4]) {
        let mix = |hash: u64, word: &u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let hash = mix(name.iter().fold(0, mix), &0);
        for bit in [hash >> 56, hash >> 48 & 0xff] {
            // No index is computed, which the verifier would have to bound.
            for (at, word) in (0..).zip(&mut self.0) {
                *word |= (((bit >> 6 ^ at).wrapping_sub(1)) >> 63) << (bit & 63);
            }
        }
    }
}

/// A device that is closed to later containers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fenced {
    /// Cgroup ids rise, and those up to this one are let through.
    pub newest: u64,
    /// The cgroups that have the device, padded with zeros. It is open to all when none has a task.
    pub holders: [u64; 7],
}

/// `BPF_DEVCG_DEV_BLOCK`.
pub const BLOCK: u32 = 1;
/// `BPF_DEVCG_DEV_CHAR`.
pub const CHAR: u32 = 2;

/// A device node as one map key. `kind` is [`BLOCK`] or [`CHAR`]. Majors have 12 bits and minors 20.
pub const fn device_key(kind: u32, major: u32, minor: u32) -> u64 {
    (kind as u64) << 32 | (major as u64) << 20 | minor as u64
}
