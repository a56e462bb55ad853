//! The socket on which the runtime serves CRI.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use procfs::process::FDTarget;
use rustix::fs::OFlags;

use crate::kubernetes::kubelet::NodeFiles;
use crate::linux;

/// Distributions move it, but do not rename it. This can block.
pub fn find(runtime: u32) -> Option<File> {
    let fds = procfs::process::Process::new(runtime.cast_signed()).ok()?.fd().ok()?;
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    let inodes = BTreeSet::from_iter(fds.flatten().filter_map(|fd| inode(fd.target)));
    let open = |line: &str| {
        let [.., inode, path] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_cri = path.ends_with("/containerd.sock") || path.ends_with("/crio.sock");
        let is_own = is_cri && inodes.contains(&inode.parse().ok()?);
        is_own.then(|| NodeFiles::new(runtime).open(path.as_ref(), OFlags::PATH))?
    };
    // Anybody can forge a line, with a newline in a socket's name.
    let server = |socket: &File| {
        let stream = UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).ok()?;
        Some(getsockopt(&stream, PeerCredentials).ok()?.pid().cast_unsigned())
    };
    let table = linux::read(format!("/proc/{runtime}/net/unix")).ok()?;
    table.lines().filter_map(open).find(|socket| server(socket) == Some(runtime))
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};

    use super::*;

    #[test]
    fn only_the_runtimes_own_socket_is_taken_whatever_others_are_called() {
        let dir = tempfile::tempdir().unwrap();
        let odd = [dir.path().as_os_str().as_bytes(), b"\xff\nno line"].concat();
        let _odd = UnixListener::bind_addr(&SocketAddr::from_abstract_name(odd).unwrap()).unwrap();
        let _own = UnixListener::bind(dir.path().join("crio.sock")).unwrap();
        let found = find(std::process::id()).unwrap();
        let path = std::fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).unwrap();
        assert_eq!(path, dir.path().join("crio.sock"));
        assert!(find(std::os::unix::process::parent_id()).is_none());
    }
}
