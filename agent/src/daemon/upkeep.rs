//! Reloads the config on SIGHUP, and makes the socket and the state directory again when they are removed.

use std::path::PathBuf;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tracing::{error, info, warn};

use super::settings::{Fixed, Flags, Settings};
use crate::config::{Config, Mode};
use crate::engine::Engine;
use crate::linux::cgroups::Cgroup;
use crate::linux::removals::Removals;
use crate::server::grpc::{Listener, Service};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::list;

/// How soon to try again while a directory cannot be made.
const RETRY: Duration = Duration::from_secs(5);

pub struct Upkeep {
    pub hangups: Signal,
    pub listener: Listener,
    pub service: Service,
    pub state_dir: PathBuf,
    pub root: Cgroup,
    pub flags: Flags,
    /// As they were at the start.
    pub fixed: Fixed,
    /// The caveats that no config changes.
    pub kernel_lacks: Vec<String>,
    pub config_lacks: Vec<String>,
}

impl Upkeep {
    /// Returns only on an error.
    pub async fn run(&mut self) -> Result<(), String> {
        let removals = Removals::new().map_err(|error| format!("cannot watch files: {error}"))?;
        loop {
            let is_watching =
                removals.watch(self.listener.directory()) & removals.watch(&self.state_dir);
            let socket = self.listener.restore().inspect_err(|error| error!("{error}"));
            let store = self.service.engine.node.call(Engine::restore_store).await;
            if socket == Ok(true) || store == Some(true) {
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
        self.service.caveats.set(
            self.kernel_lacks.iter().chain(&self.config_lacks).cloned().chain(caveat).collect(),
        );
    }

    async fn read(&self, path: PathBuf) -> Result<(Settings, Fixed), String> {
        let (flags, root) = (self.flags.clone(), self.root.clone());
        let read = move || {
            let mut config = Config::load(&path)?;
            if flags.mode == Some(Mode::Observe) {
                config.only_observe();
            }
            let (fixed, cpus) = (Fixed::of(&config), flags.pools(&mut config)?);
            cpus.0.fit(&root, &cpus.1)?;
            Ok((Settings::new(config, &flags, cpus, &root), fixed))
        };
        run_with_deadline(Kind::ProcScan, "config", read)
            .await
            .map_err(|_| "reading it hangs".to_owned())?
    }

    async fn apply(
        &mut self,
        Settings { node, terms, site, classes, allow, require, group, caveats }: Settings,
    ) {
        let Service { engine, scanner, .. } = &self.service;
        self.listener.admit(group).unwrap_or_else(|error| error!("{error}"));
        self.service.terms.set(terms);
        self.config_lacks = caveats;
        let scanner = scanner.clone();
        // In one step, so that no survey is ordered for a mixture of old and new.
        let configure = move |engine: &mut Engine| {
            scanner.classes.set(classes);
            scanner.users.allow.set(allow);
            scanner.require.set(require);
            engine.configure(node, site);
        };
        engine.node.call(configure).await;
    }
}
