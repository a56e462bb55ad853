//! Checks what a manager's script sent for `Acquire` and `Bind`.

use std::path::{Component, Path};

use holdover_api::v1;
use tokio::sync::watch;
use tonic::Status;

use super::error::{invalid, reject};
use super::peer::Peer;
use super::{Service, submit};
use crate::batch::external::Acquire;
use crate::engine::Progress;
use crate::linux::{self, cgroups};
use crate::state::Bound;

impl Service {
    pub(super) async fn reserve(
        self,
        peer: Peer,
        v1::AcquireRequest { request, existing }: v1::AcquireRequest,
    ) -> Result<watch::Receiver<Progress>, Status> {
        let sent =
            request.filter(|sent| sent.name.is_some()).ok_or_else(|| invalid("name the hold"))?;
        if sent.max_runtime_ms.is_some() || sent.memory_bytes.is_some() {
            reject!("an acquired hold's limits on time and memory are its manager's to set");
        }
        if sent.detach || !sent.after.is_empty() {
            reject!("an acquired hold's manager decides when and where its workload runs");
        }
        let id = linux::new_id();
        let (caller, membership) = peer.identify().await?;
        let request =
            submit::request(id, &peer, sent, &self.settings.get(), &self.scanner.classes.get())
                .await?;
        // Its manager goes on without the agent, so what is clean now need not be after a restart.
        self.scanner.resets.distrust_absence();
        let cgroup = membership.unified().unwrap_or_default().trim_start_matches('/').into();
        Ok(self.send(Acquire { id, request, existing, caller, cgroup }).await??)
    }
}

pub fn bound(cgroup: &str, inode: u64) -> Result<Bound, Status> {
    let path = Path::new(cgroup.trim_start_matches('/'));
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    if !is_plain || path.as_os_str().is_empty() {
        reject!("{cgroup} is no cgroup below the root; give its full path");
    }
    if let Some(job) = cgroup.split('/').find_map(cgroups::hold_named) {
        reject!("that process is in job {job}, which has a hold of its own");
    }
    Ok(Bound { path: path.to_owned(), inode })
}
