//! The Unix socket. Its mode is the API's access control.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket,
};
use rustix::fs::{Mode, fchmod};
use tokio::sync::watch;

use super::limits::Limits;
use super::{Service, server};
use crate::util::failure::{Failure, Result, refuse};
use crate::util::text::reason;

/// Removes its socket when dropped.
pub struct Listener {
    socket: watch::Sender<Arc<UnixListener>>,
    path: PathBuf,
    group: Option<u32>,
}

impl Listener {
    /// Listens for root, and for `group` if there is one.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Self> {
        let shown = path.display();
        match fs::symlink_metadata(path) {
            Ok(file) if !file.file_type().is_socket() => {
                refuse!("{shown} exists and is not a socket; choose another --socket")
            }
            Ok(_) if UnixStream::connect(path).is_ok() => {
                refuse!(
                    "another agent is listening on {shown}; stop it, or choose another --socket"
                )
            }
            Ok(_) => fs::remove_file(path).map_err(|error| failed(path, &error))?,
            Err(_) => {}
        }
        let socket = listen_on(path).map_err(|error| failed(path, &error))?;
        let mut listener =
            Self { socket: watch::Sender::new(socket.into()), path: path.to_owned(), group };
        listener.admit(group).map(|()| listener)
    }

    /// Lets this group in, and no other.
    pub fn admit(&mut self, group: Option<u32>) -> Result {
        self.group = group;
        std::os::unix::fs::chown(&self.path, Some(0), Some(group.unwrap_or(0)))
            .and_then(|()| fs::set_permissions(&self.path, Permissions::from_mode(0o660)))
            .map_err(|error| failed(&self.path, &error))
    }

    /// Listens anew if the socket has been removed. Returns whether it had.
    pub fn restore(&mut self) -> Result<bool> {
        if fs::symlink_metadata(&self.path).is_ok() {
            return Ok(false);
        }
        let socket = listen_on(&self.path).map_err(|error| failed(&self.path, &error))?;
        self.socket.send_replace(socket.into());
        tracing::warn!("{} was removed, and is made again", self.path.display());
        self.admit(self.group).map(|()| true)
    }

    pub fn directory(&self) -> &Path {
        directory(&self.path)
    }

    /// The API, to be run on a thread of its own. It returns only on an error.
    pub fn server(
        &self,
        service: Service,
        limits: Limits,
    ) -> impl Future<Output = Result> + Send + use<> {
        server::serve(self.socket.subscribe(), service, limits)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn directory(socket: &Path) -> &Path {
    socket.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn listen_on(path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new().recursive(true).mode(0o755).create(directory(path))?;
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    // The file is made with this mode, so nobody gets in before it has its group.
    fchmod(&fd, Mode::RUSR | Mode::WUSR)?;
    bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    listen(&fd, Backlog::MAXALLOWABLE)?;
    Ok(fd.into())
}

fn failed(path: &Path, error: &io::Error) -> Failure {
    let cause = format!("{}; choose another --socket", reason(error));
    Failure::cannot(format!("listen on {}", path.display()), cause)
}
