//! Where the pod watch goes on from. The name is client-go's.

const TOO_MANY_REQUESTS: u16 = 429;

/// The resource version of the last pod event that has been applied.
#[derive(Debug, Default)]
pub struct Reflector {
    version: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchFailure {
    /// The API server refused it with this HTTP status, at the request or within the stream.
    Status(u16),
    Transport,
}

impl Reflector {
    /// The version to watch from. With none, a list comes first.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// A list, an event or a bookmark of this version has been applied.
    pub fn advance(&mut self, version: Option<String>) {
        self.version = version;
    }

    /// Forces a relist.
    pub fn reset(&mut self) {
        self.version = None;
    }

    /// A version that the server has refused is not tried again: it may have expired (410), or be from before a
    /// restore of etcd (504). A server that is only busy or unreachable is spared the list.
    pub fn on_failure(&mut self, failure: WatchFailure) {
        if matches!(failure, WatchFailure::Status(code) if code != TOO_MANY_REQUESTS) {
            self.reset();
        }
    }
}
