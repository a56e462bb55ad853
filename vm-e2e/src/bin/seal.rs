//! `seal PROGRAM` replaces a program with a link to a sealed copy in memory, and stays to keep that open.
//!
//! Unless it runs from such a copy, runc makes one for each container, and an emulator translates it anew each time.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

fn main() -> Result<()> {
    let program = std::env::args().nth(1).context("usage: seal PROGRAM")?;
    let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    let mut copy = File::from(memfd_create("sealed", MFdFlags::MFD_ALLOW_SEALING)?);
    std::io::copy(&mut File::open(&program)?, &mut copy)?;
    let size = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
    fcntl(&copy, FcntlArg::F_ADD_SEALS(size | SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SEAL))?;
    // A file that is open for writing cannot be executed.
    let sealed = File::open(path(&copy))?;
    drop(copy);
    let link = format!("{program}.sealed");
    symlink(path(&sealed), &link)?;
    fs::rename(link, program)?;
    loop {
        std::thread::park();
    }
}
