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

type Answer = std::io::Result<Readiness>;

pub async fn run(ProbeArgs { probe, node }: ProbeArgs) -> Result {
    match probe {
        Probe::Ready => {
            if !becomes(READY_TIMEOUT, |now| now.is_ok_and(|now| now != Readiness::NotReady)).await
            {
                refuse!("the agent is down, or is not connected to the runtime; see its log");
            }
        }
        Probe::Replaced => {
            let is_replaced = |now: Answer| !now.is_ok_and(|now| now != Readiness::StandingBy);
            // Any other stop, such as an eviction, is what the fence is for.
            if !becomes(REPLACEMENT_TIMEOUT, is_replaced).await && apiserver::is_uninstalled().await
            {
                let Paths { root_name, .. } =
                    Paths::new(&node, None, &mut load_config(&node, "a probe")?);
                bpf::pins(&root_name).fence.as_deref().into_iter().for_each(holdover_ebpf::unpin);
            }
        }
    }
    Ok(())
}

/// Asks this container's supervisor until its answer will do. Returns whether that was within `limit`.
async fn becomes(limit: Duration, will_do: impl Fn(Answer) -> bool) -> bool {
    let asking = async {
        while !will_do(readiness::ask().await) {
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::time::timeout(limit, asking).await.is_ok()
}
