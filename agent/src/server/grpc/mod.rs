//! The gRPC API. Its messages are also the command line's JSON.

mod abandon;
mod accounts;
mod acquire;
mod advice;
mod bystanders;
mod connection;
mod convert;
mod cordon;
mod error;
mod events;
mod launch;
mod limits;
mod listener;
mod members;
mod openers;
mod peer;
mod selection;
mod server;
mod service;
mod status;
mod submit;
mod timeline;
mod view;
mod why;

use std::path::PathBuf;
use std::sync::Arc;

use holdover_api::v1;
use tonic::Status;

pub use self::convert::log_event;
use self::error::stopping;
pub use self::limits::{DESCRIPTORS, Limits};
pub use self::listener::Listener;
pub use self::openers::openers;
use crate::config::Settings;
use crate::devices::Scanner;
use crate::engine::{Command, Engine, Handle};
use crate::state::accounting::Accounting;
use crate::util::Current;

#[derive(Clone)]
pub struct Service {
    pub engine: Handle,
    pub scanner: Arc<Scanner>,
    pub settings: Current<Settings>,
    pub enforcement: v1::Enforcement,
    /// What this kernel lacks, and what is wrong with the config.
    pub caveats: Current<Vec<String>>,
    pub config: Option<PathBuf>,
    pub accounting: Accounting,
    /// It is locked for as long as the cordons are being changed.
    pub cordons_dir: Arc<tokio::sync::Mutex<PathBuf>>,
}

impl Service {
    async fn send<C: Command>(&self, command: C) -> Result<C::Reply, Status> {
        self.engine.send(command).await.ok_or_else(stopping)
    }

    async fn query<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.engine.query(read).await.ok_or_else(stopping)
    }
}
