//! The second node's power switch: a socket on which a test has the harness boot that node, or cut it off.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Result, ensure};

use super::node::Node;
use crate::image::Member;

const SOCKET: &str = "power.sock";

#[derive(Clone, Copy)]
pub enum Switch {
    On,
    Off,
    /// Off for good.
    End,
    /// The same, and its logs are kept.
    Fail,
}

/// Returns when the node takes scripts, or is off.
pub fn switch(dir: &Path, to: Switch) -> Result<()> {
    let mut socket = UnixStream::connect(dir.join(SOCKET))?;
    socket.write_all(&[to as u8])?;
    socket.shutdown(Shutdown::Write)?;
    socket.read_to_end(&mut Vec::new())?;
    Ok(())
}

/// Obeys the switch for as long as `work` runs.
pub fn with_switch(dir: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let listener = UnixListener::bind(dir.join(SOCKET))?;
    std::thread::scope(|scope| {
        let second = scope.spawn(move || obey(dir, &listener));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let _ = switch(dir, if matches!(outcome, Ok(Ok(()))) { Switch::End } else { Switch::Fail });
        let second = second.join().unwrap().inspect_err(|error| eprintln!("vm-e2e: {error:#}"));
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(second)
    })
}

/// A caller is answered by closing its connection.
fn obey(dir: &Path, listener: &UnixListener) -> Result<()> {
    let next = || -> Result<_> {
        let (mut caller, mut to) = (listener.accept()?.0, [0]);
        caller.read_exact(&mut to)?;
        Ok((to[0], caller))
    };
    let mut request = next()?;
    loop {
        if request.0 == Switch::On as u8 {
            let (booted, mut later) = (request, None);
            Node::boot(dir, Member::Second)?.serve(dir, || {
                drop(booted);
                let (to, _) = later.insert(next()?);
                ensure!(*to != Switch::Fail as u8, "the second node was on at the failure");
                Ok(())
            })?;
            request = later.unwrap();
        } else if request.0 == Switch::Off as u8 {
            drop(request);
            request = next()?;
        } else {
            return Ok(());
        }
    }
}
