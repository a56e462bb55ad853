//! `Submit`: queues a launcher's job, within the operator's limits on its run time.

use std::time::Duration;

use holdover_api::v1;
use resource_manager::{ClassName, Device, Request};
use tonic::Code;

use super::error::{Result, refuse, reject, stopping};
use super::limits::in_turn;
use super::peer::Peer;
use super::{Service, submit};
use crate::batch::run::{Detach, Submit};
use crate::config::Runtime;
use crate::linux;
use crate::linux::cgroups::launcher_named;
use crate::util::text::{clip_words, count};

const MAX_AFTER: usize = 256;

impl Service {
    pub(super) async fn submit_job(
        &self,
        peer: Peer,
        sent: v1::SubmitRequest,
    ) -> Result<v1::SubmitResponse> {
        let (turn, detach) = (peer.allowance.turn_to_act().await, sent.detach);
        let (submit, warnings) = in_turn(turn, self.clone().check_job(peer, sent)).await?;
        let (policy, launcher) = (Some(submit.request.policy.to_string()), submit.launcher.clone());
        let id = self.send(submit).await??;
        if detach {
            let moved = self.send(Detach { id, launcher }).await??.await.map_err(|_| stopping())?;
            moved.map_err(|error| refuse(Code::FailedPrecondition, error))?;
        }
        Ok(v1::SubmitResponse { id: id.to_string(), policy, knows_after: true, warnings })
    }

    /// Such a job is not rejected, since a driver may yet load. Nobody watches a detached one wait.
    async fn shortages(&self, request: &Request) -> Vec<String> {
        let inventory = self.scanner.classes.get().inventory().await.unwrap_or_default();
        let shortage = |(class, members): (&ClassName, &Vec<Device>)| {
            let wanted = request.count_of(class, &inventory);
            (wanted > members.len()).then(|| {
                let present = count(members.len(), "device");
                format!("the node has {present} of class {class}, and the job waits for {wanted}")
            })
        };
        inventory.iter().filter_map(shortage).collect()
    }

    /// Also returns the warnings for its caller.
    async fn check_job(
        self,
        peer: Peer,
        mut sent: v1::SubmitRequest,
    ) -> Result<(Submit, Vec<String>)> {
        let detach = sent.detach;
        let (id, settings) = (linux::new_id(), self.settings.get());
        let (launcher, membership) = peer.identify().await?;
        // A detached launcher is there when it has to ask again. Anything else would get its limits twice.
        let inside = membership.paths().flat_map(|path| path.split('/')).find_map(launcher_named);
        submit::refuse_nesting(&membership, id)?;
        let (command, after) =
            (clip_words(std::mem::take(&mut sent.command)), std::mem::take(&mut sent.after));
        if after.len() > MAX_AFTER {
            reject!("a job can run after at most {MAX_AFTER} others; name fewer");
        }
        if !after.is_empty() {
            self.await_accounts().await?;
        }
        let mut request =
            submit::request(id, &peer, sent, &settings, &self.scanner.classes.get()).await?;
        request.max_runtime = self.runtime(&request).await?;
        let may_lack = detach && !request.devices.is_empty();
        let warnings = if may_lack { self.shortages(&request).await } else { Vec::new() };
        let jobs_per_user = settings.jobs_per_user;
        Ok((Submit { id, launcher, request, command, after, inside, jobs_per_user }, warnings))
    }

    /// Within the limits of the node, and of each class that it asks for a member of.
    async fn runtime(&self, request: &Request) -> Result<Option<Duration>> {
        let (classes, mut limits) = (self.scanner.classes.get(), self.settings.get().runtimes);
        if !request.devices.is_empty() && classes.runtimes().next().is_some() {
            let Some(inventory) = classes.inventory().await else {
                reject!("listing this node's devices hangs; see holdover doctor")
            };
            let asked =
                classes.runtimes().filter(|(class, _)| request.count_of(class, &inventory) > 0);
            limits = asked.fold(limits, |all, (_, own)| all.and(own));
        }
        let (limit, grace) = (limits.limit(request.max_runtime), self.settings.get().grace);
        let shown = humantime::format_duration;
        match (limit, limits.max) {
            (Err(max), _) => reject!(
                "such a job may run for {} at most; give a shorter --max-runtime",
                shown(max)
            ),
            // A job that ignores SIGTERM runs through its grace period too.
            (Ok(Some(limit)), Some(Runtime(max)))
                if limit.saturating_add(request.grace) > max.saturating_add(grace) =>
            {
                reject!(
                    "such a job may run for {} at most, and then has {} to stop; give a shorter --grace or --max-runtime",
                    shown(max),
                    shown(grace)
                )
            }
            (Ok(limit), _) => Ok(limit),
        }
    }
}
