//! Which paths a user is shown. The agent is root, and must not tell what a directory's mode hides.

use std::path::Path;

use resource_manager::{DeviceRequest, Grant, Hold, Request, UserId};

#[derive(Clone)]
pub struct Viewer {
    user: UserId,
    /// Paths that they have given themselves, and so know, with each directory on the way.
    named: Vec<String>,
}

impl Viewer {
    pub const ROOT: Self = Self::of(UserId(0));
    /// The kernel gives no process this id.
    pub const STRANGER: Self = Self::of(UserId(u32::MAX));

    pub const fn of(user: UserId) -> Self {
        Self { user, named: Vec::new() }
    }

    pub fn is_root(&self) -> bool {
        self.user.is_root()
    }

    pub fn owns(&self, hold: &Hold) -> bool {
        self.is_root() || self.user == hold.request.user
    }

    pub fn naming(&self, paths: impl IntoIterator<Item = String>) -> Self {
        Self { user: self.user, named: self.named.iter().cloned().chain(paths).collect() }
    }

    /// Whoever has asked for a volume knows its path, whoever has it now.
    pub fn waiting_as(&self, hold: &Hold) -> Self {
        let own = hold.request.volumes.iter().filter(|_| !self.is_root() && self.owns(hold));
        self.naming(own.map(|volume| volume.path.clone()))
    }

    /// What they are shown for a volume of `holder`.
    pub fn volume(&self, holder: Option<&Hold>, path: &str) -> String {
        if self.knows(holder, path) { path } else { "a hidden volume" }.to_owned()
    }

    pub fn device(&self, holder: Option<&Hold>, path: &str) -> String {
        let public = path.starts_with("/dev/") && !path.starts_with("/dev/shm/");
        if public || self.knows(holder, path) { path } else { "a hidden device" }.to_owned()
    }

    fn knows(&self, holder: Option<&Hold>, path: &str) -> bool {
        self.is_root()
            || holder.is_some_and(|hold| self.owns(hold))
            || self.named.iter().any(|named| Path::new(named).starts_with(path))
    }

    /// What is, or was, a hold's, as they are shown it.
    pub fn grant(&self, hold: &Hold, grant: Option<&Grant>) -> Grant {
        let mut grant = grant.cloned().unwrap_or_default();
        grant.devices.iter_mut().for_each(|it| it.path = self.device(Some(hold), &it.path));
        grant.volumes.iter_mut().for_each(|it| it.path = self.volume(Some(hold), &it.path));
        grant
    }

    pub fn request(&self, hold: &Hold) -> Request {
        let mut request = hold.request.clone();
        for device in &mut request.devices {
            if let DeviceRequest::Exact(it) = device {
                it.path = self.device(Some(hold), &it.path);
            }
        }
        request.volumes.iter_mut().for_each(|it| it.path = self.volume(Some(hold), &it.path));
        request
    }
}
