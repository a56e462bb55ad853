//! Reloads the config on SIGHUP, and makes the socket and the state directory again when they are removed.

use std::path::PathBuf;
use std::time::Duration;

use resource_manager::pods::Mode;
use tokio::signal::unix::Signal;
use tracing::{error, info, warn};

use super::pools::{Flags, Pools};
use super::settings::{Fixed, Loaded};
use crate::config::Config;
use crate::engine::RestoreJournal;
use crate::linux::cgroups::Cgroup;
use crate::linux::removals::Removals;
use crate::server::grpc::{Listener, Service};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::failure::{Failure, Result};
use crate::util::text::list;

/// How soon to try again while a directory cannot be made.
const RETRY: Duration = Duration::from_secs(5);

pub struct Reloader {
    pub hangups: Signal,
    pub listener: Listener,
    pub service: Service,
    pub state_dir: PathBuf,
    pub root: Cgroup,
    pub flags: Flags,
    /// As they were at the start.
    pub fixed: Fixed,
    /// Those about the kernel, and those about the config.
    pub caveats: [Vec<String>; 2],
}

impl Reloader {
    /// Returns only on an error.
    pub async fn run(&mut self) -> Result {
        let removals = Removals::new().map_err(|error| Failure::cannot("watch files", error))?;
        loop {
            let is_watching =
                removals.watch(self.listener.directory()) & removals.watch(&self.state_dir);
            let socket = self.listener.restore().inspect_err(|error| error!("{error}"));
            let journal = self.service.engine.send(RestoreJournal).await;
            if matches!(socket, Ok(true)) || journal == Some(true) {
                continue;
            }
            tokio::select! {
                () = removals.next() => {}
                () = tokio::time::sleep(RETRY), if !is_watching || socket.is_err() => {}
                Some(()) = self.hangups.recv() => self.reload().await,
            }
        }
    }

    async fn reload(&mut self) {
        let Some(path) = self.service.config.clone() else {
            return warn!("there is nothing to reload: the agent was started without --config");
        };
        let caveat = match self.read(path.clone()).await {
            Ok((settings, fixed)) => {
                self.apply(settings).await;
                info!("{} is reloaded", path.display());
                let keys = Some(list(self.fixed.changes(&fixed))).filter(|keys| !keys.is_empty());
                keys.map(|keys| format!("it takes a restart to change {keys}"))
                    .inspect(|caveat| warn!("{caveat}"))
            }
            Err(cause) => {
                error!("the config is not reloaded, and the old one stays: {cause}");
                Some("the last reload failed, so the old config stays; the agent's log has the reason".to_owned())
            }
        };
        let lasting = self.caveats.concat().into_iter();
        self.service.caveats.set(lasting.chain(caveat).collect());
    }

    async fn read(&self, path: PathBuf) -> Result<(Loaded, Fixed)> {
        let (flags, root) = (self.flags.clone(), self.root.clone());
        let read = move || {
            let mut config = Config::load(&path)?;
            if flags.mode == Some(Mode::Observe) {
                config.only_observe();
            }
            let (fixed, pools) = (Fixed::of(&config), Pools::new(&flags, &mut config)?);
            pools.fit(&root)?;
            Ok((Loaded::new(config, &flags, pools, &root), fixed))
        };
        let outcome = run_with_deadline(Kind::ProcScan, "config", read).await;
        outcome.map_err(|_| Failure::refused("reading it hangs"))?
    }

    async fn apply(&mut self, Loaded { engine, settings, group, caveats }: Loaded) {
        self.listener.admit(group).unwrap_or_else(|error| error!("{error}"));
        self.service.settings.set(settings);
        self.caveats[1] = caveats;
        self.service.engine.send(engine).await;
    }
}
