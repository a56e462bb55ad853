//! The Unix socket. Its mode is the API's access control.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::process::umask;

use super::limits::Limits;
use super::server;
use super::service::Service;
use crate::text::reason;

/// Removes its socket when dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// Listens for root, and for `group` if there is one.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Self, String> {
        let shown = path.display();
        let failed = |error| {
            format!("cannot listen on {shown}: {}; choose another --socket", reason(&error))
        };
        match fs::symlink_metadata(path) {
            Ok(file) if !file.file_type().is_socket() => {
                return Err(format!("{shown} exists and is not a socket; choose another --socket"));
            }
            Ok(_) if std::os::unix::net::UnixStream::connect(path).is_ok() => {
                return Err(format!(
                    "another agent is listening on {shown}; stop it, or choose another --socket"
                ));
            }
            Ok(_) => fs::remove_file(path).map_err(failed)?,
            Err(_) => {}
        }
        // Whatever the caller's mask was: the group must reach the socket, and jobs read their cgroups.
        let usual = Mode::from_raw_mode(0o022);
        umask(usual);
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(path.parent().unwrap_or(path))
            .map_err(failed)?;
        umask(Mode::from_raw_mode(0o177));
        let socket = UnixListener::bind(path);
        umask(usual);
        let listener = Self { socket: socket.map_err(failed)?, path: path.to_owned() };
        std::os::unix::fs::chown(path, Some(0), Some(group.unwrap_or(0))).map_err(failed)?;
        fs::set_permissions(path, Permissions::from_mode(0o660)).map_err(failed)?;
        Ok(listener)
    }

    /// The API, to be run on a thread of its own. It returns only on an error.
    pub fn server(
        &self,
        service: Service,
        limits: Limits,
    ) -> impl Future<Output = Result<(), String>> + Send + use<> {
        let socket =
            self.socket.try_clone().map_err(|error| format!("cannot listen: {}", reason(&error)));
        async move { server::serve(socket?, service, limits).await }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
