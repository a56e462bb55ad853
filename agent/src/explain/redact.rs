//! Which paths a user is shown. The agent is root, and must not tell what a directory's mode hides.

use std::path::Path;

use resource_manager::{DeviceRequest, Grant, Hold, Request, UserId};
use serde::{Deserialize, Serialize};

use crate::util::text::clip;

const MAX_TOLD_CHARS: usize = 2048;

/// A sentence about a hold, as each kind of reader is shown it. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Told {
    /// As root is.
    text: String,
    /// For the hold's owner and for others, if it has paths.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    discreet: Option<[String; 2]>,
}

impl Told {
    pub fn of(hold: &Hold, sentence: impl Fn(&Viewer) -> String) -> Self {
        let sentence = |viewer| clip(&sentence(&viewer), MAX_TOLD_CHARS);
        let text = sentence(Viewer::ROOT);
        let readers = [Viewer::of(hold.request.user), Viewer::STRANGER];
        let discreet = text.contains('/').then(|| readers.map(sentence));
        Self { discreet: discreet.filter(|all| all.iter().any(|other| *other != text)), text }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn shown_to(&self, reader: UserId, owner: UserId) -> &str {
        match self.discreet.as_ref().filter(|_| !reader.is_root()) {
            Some([own, _]) if reader == owner => own,
            Some([_, others]) => others,
            None => &self.text,
        }
    }
}

#[derive(Clone)]
pub struct Viewer {
    user: UserId,
    /// Paths that they have given themselves, and so know, with each directory on the way.
    named: Vec<String>,
    /// They are a tenant of a cluster, and know only this namespace's pods.
    namespace: Option<String>,
}

impl Viewer {
    pub const ROOT: Self = Self::of(UserId(0));
    /// The kernel gives no process this id.
    pub const STRANGER: Self = Self::of(UserId(u32::MAX));

    pub const fn of(user: UserId) -> Self {
        Self { user, named: Vec::new(), namespace: None }
    }

    /// Whoever can read the Events and the status of this pod.
    pub fn tenant(pod: &Hold) -> Self {
        let (namespace, _) = pod.request.name.as_str().split_once('/').unwrap_or_default();
        Self { namespace: Some(namespace.to_owned()), ..Self::STRANGER }
    }

    pub fn is_tenant(&self) -> bool {
        self.namespace.is_some()
    }

    /// Every user of the node can list its processes, so only a tenant is kept from a hold's name.
    pub fn knows_of(&self, hold: &Hold) -> bool {
        !self.is_tenant() || self.owns(hold)
    }

    pub fn is_root(&self) -> bool {
        self.user.is_root()
    }

    /// What goes before advice that only root can follow.
    pub fn ask_root(&self) -> &'static str {
        if self.is_root() { "" } else { "ask root to " }
    }

    /// For what is left of a finished hold of `owner`, whose paths are theirs to see.
    pub fn reading(self, owner: UserId) -> Self {
        if self.user == owner { Self::ROOT } else { self }
    }

    pub fn owns(&self, hold: &Hold) -> bool {
        let namespace = hold.request.name.as_str().split_once('/').filter(|_| hold.is_pod());
        self.is_root()
            || self.user == hold.request.user
            || namespace.is_some_and(|(theirs, _)| Some(theirs) == self.namespace.as_deref())
    }

    pub fn naming(&self, paths: impl IntoIterator<Item = String>) -> Self {
        Self { named: self.named.iter().cloned().chain(paths).collect(), ..self.clone() }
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
        grant.devices.iter_mut().for_each(|own| own.path = self.device(Some(hold), &own.path));
        grant.volumes.iter_mut().for_each(|own| own.path = self.volume(Some(hold), &own.path));
        grant
    }

    /// A job's arguments can have paths and secrets. Its program's name is in its processes' too.
    pub fn command(&self, owner: UserId, command: &[String]) -> Vec<String> {
        let program = command.first().and_then(|path| path.rsplit('/').next());
        if self.is_root() || self.user == owner {
            command.to_vec()
        } else {
            Vec::from_iter(program.map(Into::into))
        }
    }

    pub fn request(&self, hold: &Hold) -> Request {
        let mut request = hold.request.clone();
        for device in &mut request.devices {
            if let DeviceRequest::Exact(own) = device {
                own.path = self.device(Some(hold), &own.path);
            }
        }
        request.volumes.iter_mut().for_each(|own| own.path = self.volume(Some(hold), &own.path));
        request
    }
}
