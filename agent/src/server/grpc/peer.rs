//! Who is calling, as the kernel tells it.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt};
use resource_manager::UserId;
use tonic::{Request, Status};

use super::limits::{Accepted, Allowance, Limits, Share};
use crate::linux::paths::{Caller, Credentials};
use crate::linux::process::{self, Membership, Process, ProcessId};
use crate::util::deadline::{Kind, run_with_deadline};

#[derive(Clone)]
pub struct Peer {
    pub user: UserId,
    /// As they were when it connected. It may have run a setuid program since.
    pub credentials: Arc<Credentials>,
    pub allowance: Arc<Allowance>,
    /// Why none of its calls is served.
    pub refusal: Option<Status>,
    /// Absent if it has exited, or is outside the agent's pid namespace.
    process: Option<Arc<Process>>,
    /// Counts the call that this came with, for as long as either is kept.
    _call: Option<Arc<Share>>,
}

/// Reads who has connected, and counts the connection against their limits.
pub fn accept(stream: UnixStream, limits: &mut Limits) -> io::Result<Accepted> {
    let ids = getsockopt(&stream, sockopt::PeerCredentials)?;
    let (pid, user) = (ids.pid().cast_unsigned(), UserId(ids.uid()));
    let credentials = Credentials { user, gid: ids.gid(), groups: groups(&stream)? };
    let process = match getsockopt(&stream, sockopt::PeerPidfd) {
        Ok(fd) if pid != 0 => Some(Process::from_pidfd(pid, fd).into()),
        // Before Linux 6.5 the pid must do, and is taken as soon as can be.
        Err(nix::Error::ENOPROTOOPT) => Process::open(pid).ok().map(Arc::new),
        _ => None,
    };
    let (allowance, shares) = limits.connect(user);
    let refusal = shares.as_ref().err().cloned();
    let shares = shares.unwrap_or_default();
    Ok(Accepted { stream, process, credentials, allowance, shares, refusal })
}

impl Peer {
    /// Also gives the connection, and its shares.
    pub fn new(accepted: Accepted) -> (Self, UnixStream, Vec<Share>) {
        let Accepted { stream, process, credentials, allowance, shares, refusal } = accepted;
        let (user, credentials) = (credentials.user, credentials.into());
        (Self { user, credentials, allowance, refusal, process, _call: None }, stream, shares)
    }

    /// Lets a call in, before any of its message is read.
    pub fn admit(mut request: Request<()>) -> Result<Request<()>, Status> {
        let peer = Self::of(&request)?;
        let call = peer.refusal.clone().map_or_else(|| peer.allowance.call(), Err)?;
        request.extensions_mut().insert(Self { _call: Some(call.into()), ..peer });
        Ok(request)
    }

    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::internal("no credentials"))
    }

    /// `what` is the command, which is root's alone.
    pub fn root<T>(request: &Request<T>, what: &str) -> Result<Self, Status> {
        let denied =
            || Status::permission_denied(format!("only root may {what}; run it with sudo"));
        Some(Self::of(request)?).filter(|peer| peer.user.is_root()).ok_or_else(denied)
    }

    pub fn process(&self) -> Result<Arc<Process>, Status> {
        let unseen = "the agent cannot see your process; run the agent in the host's pid namespace";
        self.process.clone().ok_or_else(|| Status::failed_precondition(unseen))
    }

    /// The calling process, and its cgroups.
    pub async fn identify(&self) -> Result<(Caller, Membership), Status> {
        let (process, user) = (self.process()?, self.user);
        let pid = process.pid();
        let read = move || {
            let is_theirs = user.is_root() || process::real_user(pid)? == user.0;
            Some((process::stat(pid).ok()?, Membership::of(pid).ok()?, is_theirs))
        };
        // What was read under the pid is this process's only if it is still alive afterwards.
        let read = run_with_deadline(Kind::Caller(user), pid, read).await.ok().flatten();
        let (stat, membership, is_theirs) = read
            .filter(|_| !process.has_exited())
            .ok_or_else(|| Status::unavailable("the agent cannot read your process in /proc"))?;
        // Its pid has passed to another, or it has become another user.
        if !is_theirs {
            return Err(Status::permission_denied(
                "the process that connected is another user's; connect as the user who is to run the job",
            ));
        }
        let id = ProcessId { pid, started: stat.starttime };
        let (parent, credentials) = (stat.ppid.cast_unsigned(), self.credentials.clone());
        Ok((Caller { process, id, parent, credentials }, membership))
    }
}

/// The supplementary groups with which it connected.
fn groups(stream: &UnixStream) -> io::Result<Vec<u32>> {
    let mut groups = vec![0_u32; 32];
    loop {
        let mut len = size_of_val(&groups[..]) as libc::socklen_t;
        let (fd, list) = (stream.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `len` bytes, which is the list's size.
        let result = unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, list, &raw mut len)
        };
        let outcome = nix::Error::result(result);
        groups.resize(len as usize / size_of::<u32>(), 0);
        match outcome {
            Ok(_) => return Ok(groups),
            // It has said how many there are.
            Err(nix::Error::ERANGE) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
