//! `Delete`, `DeleteMany` and `Prioritize`: checks which jobs a caller means.

use std::time::Duration;

use holdover_api::v1::{self, prioritize_request::To};
use resource_manager::{MAX_HOLDS, UserId};
use tonic::Status;

use super::Service;
use super::error::{Result, invalid, reject};
use crate::batch::run::{Delete, JobError, Prioritize, Priority, Selection, Whose};

const MAX_PATTERN_BYTES: usize = 512;

impl Service {
    pub(super) async fn delete_jobs(
        &self,
        caller: UserId,
        v1::DeleteManyRequest { selection, grace_ms, force }: v1::DeleteManyRequest,
    ) -> Result<(Vec<v1::DeleteResponse>, Vec<JobError>)> {
        let (selection, grace) = (checked(caller, selection)?, grace_ms.map(Duration::from_millis));
        let (deleted, errors) = self.send(Delete { selection, grace, force }).await?;
        let shown = deleted
            .iter()
            .map(|(id, name)| v1::DeleteResponse { id: id.to_string(), name: name.to_string() });
        Ok((shown.collect(), errors))
    }

    pub(super) async fn move_jobs(
        &self,
        caller: UserId,
        request: v1::PrioritizeRequest,
    ) -> Result<v1::PrioritizeResponse> {
        let priority = match request.to {
            Some(To::Priority(priority)) => Priority::Exactly(priority),
            Some(To::Top(true)) => Priority::Top,
            Some(To::Top(false)) => Priority::Bottom,
            None => reject!("give a priority, or top or bottom"),
        };
        let (ids, priority) =
            self.send(Prioritize(checked(caller, request.selection)?, priority)).await??;
        if ids.is_empty() {
            reject!("no such job waits; see holdover status");
        }
        Ok(v1::PrioritizeResponse { ids: ids.iter().map(ToString::to_string).collect(), priority })
    }
}

fn checked(caller: UserId, sent: Option<v1::Selection>) -> Result<Selection> {
    let v1::Selection { jobs, all, pattern, waiting, uid, all_users } = sent.unwrap_or_default();
    if jobs.is_empty() != all || (all_users && !all) {
        reject!("give either the jobs' names or ids, or what they have in common");
    }
    if jobs.len() > MAX_HOLDS || pattern.as_ref().is_some_and(|glob| glob.len() > MAX_PATTERN_BYTES)
    {
        reject!(
            "give at most {MAX_HOLDS} jobs, and a pattern of at most {MAX_PATTERN_BYTES} bytes"
        );
    }
    let owner =
        if all_users { Whose::Anybody } else { uid.map(UserId).map_or(Whose::Caller, Whose::User) };
    if ![Whose::Caller, Whose::User(caller)].contains(&owner) && !caller.is_root() {
        return Err(Status::permission_denied(
            "only root may choose other users' jobs; run it with sudo",
        ));
    }
    let pattern = pattern.map(|glob| {
        glob::Pattern::new(&glob)
            .map_err(|error| invalid(format!("{glob} is not a pattern: {}", error.msg)))
    });
    Ok(Selection { caller, owner, jobs, pattern: pattern.transpose()?, is_waiting: waiting })
}
