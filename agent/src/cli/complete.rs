//! What a shell completes. Its script asks this program, which asks the agent for names.

use std::time::Duration;

use clap_complete::CompletionCandidate;
use holdover_api::v1::{JobsRequest, StatusResponse};
use holdover_api::{Client, DEFAULT_SOCKET, Error};
use nix::unistd::geteuid;

use crate::util::text::quoted;
use crate::util::threads::block_on;

/// The shell's script sets this to its name.
pub const VARIABLE: &str = "HOLDOVER_COMPLETE";
const TIMEOUT: Duration = Duration::from_secs(2);

/// Nothing, if the agent does not answer.
fn ask(names: impl AsyncFnOnce(Client) -> Result<Vec<String>, Error>) -> Vec<CompletionCandidate> {
    let socket = std::env::var_os("HOLDOVER_SOCKET").unwrap_or(DEFAULT_SOCKET.into());
    let answer =
        block_on(async { Ok(tokio::time::timeout(TIMEOUT, names(Client::new(socket))).await??) });
    let mut names = answer.unwrap_or_default();
    // A shell puts a name on the command line as it is.
    names.retain(|name| quoted(name) == *name && !name.starts_with('-'));
    names.sort();
    names.dedup();
    names.into_iter().map(CompletionCandidate::new).collect()
}

/// The caller's own by name, and for root the others by id.
fn job_names(status: &StatusResponse) -> Vec<String> {
    let user = geteuid();
    let holds = status.holds.iter().filter(|hold| hold.uid == user.as_raw() || user.is_root());
    holds
        .map(
            |hold| if hold.uid == user.as_raw() && !hold.forgotten { &hold.name } else { &hold.id },
        )
        .cloned()
        .collect()
}

fn device_names(status: &StatusResponse) -> Vec<String> {
    status
        .classes
        .iter()
        .flat_map(|class| class.devices.iter().chain(&class.ids))
        .cloned()
        .collect()
}

fn class_names(status: &StatusResponse) -> Vec<String> {
    status.classes.iter().map(|class| class.name.clone()).collect()
}

fn in_status(lists: &[fn(&StatusResponse) -> Vec<String>]) -> Vec<CompletionCandidate> {
    ask(async |client| {
        client.status().await.map(|status| lists.iter().flat_map(|list| list(&status)).collect())
    })
}

pub fn jobs() -> Vec<CompletionCandidate> {
    in_status(&[job_names])
}

/// Those that have finished too.
pub fn jobs_ever() -> Vec<CompletionCandidate> {
    ask(async |client| {
        let request = JobsRequest { job: None, uid: Some(geteuid().as_raw()) };
        let finished = client.call(async |api| api.jobs(request).await).await?.jobs;
        Ok(finished
            .into_iter()
            .map(|job| job.name)
            .chain(job_names(&client.status().await?))
            .collect())
    })
}

pub fn devices() -> Vec<CompletionCandidate> {
    in_status(&[device_names])
}

pub fn classes_and_devices() -> Vec<CompletionCandidate> {
    in_status(&[class_names, device_names])
}

pub fn subjects() -> Vec<CompletionCandidate> {
    in_status(&[job_names, class_names, device_names])
}
