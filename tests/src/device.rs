//! A real block device that is nobody else's.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::NamedTempFile;

use crate::run;

const BYTES: u64 = 8 << 20;

/// It prints as its path, and is detached when dropped.
pub struct LoopDevice {
    path: String,
    _image: Option<NamedTempFile>,
}

/// Two at once would pick the same device, and the loser keeps it open for a while.
fn find(args: &[&OsStr]) -> String {
    run(Command::new("flock").args(["/dev/loop-control", "losetup", "--find", "--show"]).args(args))
}

impl LoopDevice {
    pub fn attach() -> Self {
        Self::on_new_image("--partscan")
    }

    /// Only such a one can change its medium.
    pub fn read_only() -> Self {
        Self::on_new_image("--read-only")
    }

    /// One that is backed by a file or device that is already there.
    pub fn over(backing: &str) -> Self {
        Self { path: find(&[backing.as_ref()]), _image: None }
    }

    fn on_new_image(option: &str) -> Self {
        let image = NamedTempFile::with_prefix("holdover-image-").unwrap();
        image.as_file().set_len(BYTES).unwrap();
        let path = find(&[option.as_ref(), image.path().as_os_str()]);
        Self { path, _image: Some(image) }
    }

    /// Adds `p1` and `p2`, with no partition table, which not every kernel can read.
    pub fn partition(&self) {
        const BLKPG: u32 = 0x1269;
        const ADD: i32 = 1;
        /// `blkpg_partition`: its start, length and number, and two unused names.
        #[repr(C)]
        struct Partition(i64, i64, i32, [u8; 128]);
        /// `blkpg_ioctl_arg`.
        #[repr(C)]
        struct Request<'a>(i32, i32, i32, &'a Partition);
        let device = File::open(&self.path).unwrap();
        for number in [1, 2] {
            let partition = Partition(i64::from(number) << 20, 1 << 20, number, [0; 128]);
            let request = Request(ADD, 0, size_of::<Partition>() as i32, &partition);
            // SAFETY: both structs have the kernel's layout, and outlive the call.
            let added = unsafe { libc::ioctl(device.as_raw_fd(), BLKPG as _, &raw const request) };
            assert_eq!(added, 0, "{}", std::io::Error::last_os_error());
        }
    }

    /// Makes another node for it, which only this user may open, and returns its path.
    pub fn node_at(&self, path: &str, owner: u32) -> String {
        let number = std::fs::metadata(&self.path).unwrap().rdev();
        mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number).unwrap();
        std::os::unix::fs::chown(path, Some(owner), None).unwrap();
        path.to_owned()
    }

    /// Swaps the image for another, with no moment in which somebody else could take the device.
    pub fn change_medium(&self, image: &File) {
        const LOOP_CHANGE_FD: u32 = 0x4c06;
        image.set_len(BYTES).unwrap();
        let device = File::open(&self.path).unwrap();
        // SAFETY: the request takes a descriptor by value.
        let changed =
            unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CHANGE_FD as _, image.as_raw_fd()) };
        assert_eq!(changed, 0, "{}", std::io::Error::last_os_error());
    }
}

impl std::fmt::Display for LoopDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.path)
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["--detach", &self.path]).status();
    }
}
