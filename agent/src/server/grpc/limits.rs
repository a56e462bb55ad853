//! What one user may have of the API at a time, so that nobody's load is at another's cost.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, Weak};

use resource_manager::{MAX_HOLDS, UserId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tonic::Status;

use super::error::stopping;
use crate::config::Settings;
use crate::linux::paths::Credentials;
use crate::linux::process::Process;
use crate::util::Current;

/// At most: its launcher's, its child's, and one that asks why it is not released.
const CONNECTIONS_PER_JOB: usize = 3;
const SPARE_CONNECTIONS: usize = 64;
/// A connection takes two descriptors, and a job three more.
const DESCRIPTORS_PER_CONNECTION: u64 = 4;
const MAX_CONNECTIONS: usize = 8 * MAX_HOLDS;
/// What the agent would like its limit on descriptors to be.
pub const DESCRIPTORS: u64 = DESCRIPTORS_PER_CONNECTION * MAX_CONNECTIONS as u64;
/// Each can have a window of unsent events.
const MAX_FOLLOWERS: usize = 64;
/// Each of these can take a thread. More wait for their turn.
const QUERIES_AT_ONCE: usize = 4;
const REQUESTS_AT_ONCE: usize = 16;

/// A share of something that is limited, until it is dropped.
pub type Share = OwnedSemaphorePermit;

pub type Inbox = mpsc::UnboundedSender<Accepted>;

/// A connection, with what it takes of the limits and why none of its calls may be served.
pub struct Accepted {
    pub stream: UnixStream,
    pub process: Option<Arc<Process>>,
    pub credentials: Credentials,
    pub allowance: Arc<Allowance>,
    pub shares: Vec<Share>,
    pub refusal: Option<Status>,
}

struct Limit {
    free: Arc<Semaphore>,
    refusal: String,
}

impl Limit {
    fn new(most: usize, who: &str, what: &str) -> Self {
        let refusal = format!("{who} the limit of {most} {what}; end some, and try again");
        Self { free: Semaphore::new(most).into(), refusal }
    }

    fn take(&self) -> Result<Share, Status> {
        self.free.clone().try_acquire_owned().map_err(|_| Status::resource_exhausted(&self.refusal))
    }
}

/// One user's, for as long as they have a connection or a call.
pub struct Allowance {
    /// The way to their thread, which ends when this is dropped. Their limit on connections bounds it.
    pub inbox: OnceLock<Inbox>,
    connections: Limit,
    calls: Limit,
    followers: Limit,
    queries: Arc<Semaphore>,
    requests: Arc<Semaphore>,
}

impl Allowance {
    pub fn call(&self) -> Result<Share, Status> {
        self.calls.take()
    }

    pub fn follower(&self) -> Result<Share, Status> {
        self.followers.take()
    }

    pub async fn turn_to_query(&self) -> Option<Share> {
        self.queries.clone().acquire_owned().await.ok()
    }

    pub async fn turn_to_act(&self) -> Option<Share> {
        self.requests.clone().acquire_owned().await.ok()
    }
}

/// The work goes on if its call is cancelled, as its threads would, and keeps its turn until it has ended.
pub async fn in_turn<T: Send + 'static>(
    turn: Option<Share>,
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    let work = tokio::spawn(async { (work.await, turn).0 });
    work.await.map_err(|_| stopping())?
}

pub struct Limits {
    settings: Current<Settings>,
    most: usize,
    all: Limit,
    /// Half of all, so that root can always get in.
    but_root: Limit,
    users: HashMap<u32, Weak<Allowance>>,
}

impl Limits {
    pub fn new(settings: Current<Settings>, descriptors: u64) -> Self {
        let most = (descriptors.min(DESCRIPTORS) / DESCRIPTORS_PER_CONNECTION) as usize;
        Self {
            settings,
            most,
            all: Limit::new(most, "the agent has", "connections"),
            but_root: Limit::new(most / 2, "users have between them", "connections to the agent"),
            users: HashMap::new(),
        }
    }

    /// What a new connection takes, or why it may not be served.
    pub fn connect(&mut self, user: UserId) -> (Arc<Allowance>, Result<Vec<Share>, Status>) {
        let allowance = self.allowance(user);
        let but_root = (!user.is_root()).then_some(&self.but_root);
        let limits = [Some(&allowance.connections), but_root, Some(&self.all)];
        let shares = limits.into_iter().flatten().map(Limit::take).collect();
        (allowance, shares)
    }

    pub fn allowance(&mut self, user: UserId) -> Arc<Allowance> {
        if let Some(known) = self.users.get(&user.0).and_then(Weak::upgrade) {
            return known;
        }
        let jobs = if user.is_root() { MAX_HOLDS } else { self.settings.get().jobs_per_user };
        let most = CONNECTIONS_PER_JOB * jobs.min(MAX_HOLDS) + SPARE_CONNECTIONS;
        // With few descriptors, one user must still leave some to the others.
        let most = if user.is_root() { most } else { most.min(self.most / 4) };
        let allowance = Arc::new(Allowance {
            inbox: OnceLock::new(),
            connections: Limit::new(most, "you have", "connections to the agent"),
            calls: Limit::new(most, "you have", "unfinished calls to the agent"),
            followers: Limit::new(MAX_FOLLOWERS, "you have", "readers of events"),
            queries: Semaphore::new(QUERIES_AT_ONCE).into(),
            requests: Semaphore::new(REQUESTS_AT_ONCE).into(),
        });
        self.users.retain(|_, user| user.strong_count() > 0);
        self.users.insert(user.0, Arc::downgrade(&allowance));
        allowance
    }
}
