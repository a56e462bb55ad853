//! `holdover probe`: what the kubelet runs in the agent's pod. Two such pods share a node's port during an upgrade.

use std::path::PathBuf;
use std::time::Duration;

use super::{Probe, ProbeArgs, Result};
use crate::daemon::supervisor::{Owner, owner};
use crate::daemon::{Paths, load_config};
use crate::util::failure::refuse;

/// How long a pod that is deleted waits for its replacement. In an uninstall none comes.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(200);

pub async fn run(ProbeArgs { probe, node }: ProbeArgs, socket: Option<PathBuf>) -> Result {
    let Paths { state_dir, .. } = Paths::new(&node, socket, &mut load_config(&node, "a probe")?);
    match probe {
        Probe::Started if owner(&state_dir).await != Some(Owner::ThisContainer) => {
            refuse!("this container's supervisor has yet to take over")
        }
        Probe::Started => {}
        Probe::Replaced => {
            let replaced = async {
                while owner(&state_dir).await == Some(Owner::ThisContainer) {
                    tokio::time::sleep(POLL).await;
                }
            };
            let _ = tokio::time::timeout(REPLACEMENT_TIMEOUT, replaced).await;
        }
    }
    Ok(())
}
