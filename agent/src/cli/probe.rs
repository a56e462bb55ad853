//! `holdover probe`: what the kubelet runs in the agent's pod.

use std::time::Duration;

use super::{Probe, ProbeArgs, Result};
use crate::daemon::supervisor::readiness::{self, Readiness};
use crate::daemon::{Paths, bpf, load_config};
use crate::kubernetes::apiserver;
use crate::util::failure::refuse;

/// The kubelet runs the first probe as the container starts. Since that one waits, the rest can be rare.
const READY_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a pod that is deleted waits for its replacement.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(200);

pub async fn run(ProbeArgs { probe, node }: ProbeArgs) -> Result {
    match probe {
        Probe::Ready => {
            let ready = async {
                while !readiness::ask().await.is_ok_and(|now| now != Readiness::NotReady) {
                    tokio::time::sleep(POLL).await;
                }
            };
            if tokio::time::timeout(READY_TIMEOUT, ready).await.is_err() {
                refuse!("the agent is down, or is not connected to the runtime; see its log");
            }
        }
        Probe::Replaced => {
            let replaced = async {
                while readiness::ask().await.is_ok_and(|now| now != Readiness::StandingBy) {
                    tokio::time::sleep(POLL).await;
                }
            };
            // Any other stop, such as an eviction, is what the fence is for.
            if tokio::time::timeout(REPLACEMENT_TIMEOUT, replaced).await.is_err()
                && apiserver::is_uninstalled().await
            {
                let Paths { root_name, .. } =
                    Paths::new(&node, None, &mut load_config(&node, "a probe")?);
                bpf::pins(&root_name).fence.as_deref().into_iter().for_each(holdover_ebpf::unpin);
            }
        }
    }
    Ok(())
}
