//! `Acquire`, `Bind` and `Release`.

use std::path::{Component, Path};
use std::time::Duration;

use holdover_api::v1;
use resource_manager::{Cause, Input, Request, UserId};
use tonic::Status;

use super::peer::Peer;
use super::refusal::{invalid, not_found};
use super::service::{Replies, Service, parse_id, steps, stopping};
use super::{submit, why};
use crate::batch::external::Bound;
use crate::engine::Engine;
use crate::explain;
use crate::explain::Viewer;
use crate::linux::{self, cgroups};

impl Service {
    pub(super) async fn reserve(
        self,
        peer: Peer,
        v1::AcquireRequest { request, existing }: v1::AcquireRequest,
    ) -> Result<Replies<v1::EnterResponse>, Status> {
        let sent =
            request.filter(|it| it.name.is_some()).ok_or_else(|| invalid("name the hold"))?;
        if sent.max_runtime_ms.is_some() || sent.memory_bytes.is_some() {
            return Err(invalid(
                "an acquired hold's limits on time and memory are its manager's to set",
            ));
        }
        let (id, (caller, membership)) = (linux::new_id(), peer.identify().await?);
        let (terms, classes) = (self.terms.get(), self.scanner.classes.get());
        let request = submit::request(id, &peer, sent, &terms, &classes).await?;
        // Its manager goes on without the agent, so what is clean now need not be after a restart.
        self.scanner.resets.distrust_absence();
        let reserve = move |engine: &mut Engine| {
            engine.refresh_topology();
            let name = request.name.clone();
            // A cgroup of that name may have been removed a moment ago.
            engine.with_acquired(|all, ledger| {
                let namesakes = ledger.granted().filter(|hold| hold.request.name == name);
                namesakes.for_each(|hold| all.look(ledger, hold.id))
            });
            let known = match engine.acquired().find(engine.ledger(), name.as_str()) {
                Some(hold) if !fits(&request, &hold.request) => {
                    let has = explain::request(&Viewer::ROOT.request(hold));
                    return Err(invalid(format!(
                        "{name} is already acquired, for {has}; release it first, or choose another name"
                    )));
                }
                None if existing => {
                    return Err(not_found(format!(
                        "nothing is acquired as {name}; acquire it first"
                    )));
                }
                None => {
                    let own =
                        Path::new(membership.unified().unwrap_or_default().trim_start_matches('/'));
                    if let Some(old) =
                        engine.acquired().waiting_for(engine.ledger(), name.as_str(), own)
                    {
                        return Err(invalid(format!(
                            "{} drains until its cgroup is empty, and this command is in it; try again from outside, or later",
                            explain::hold(old)
                        )));
                    }
                    None
                }
                Some(hold) => Some(hold.id),
            };
            let attend = engine.with_acquired(|all, _| {
                if known.is_none() {
                    all.submit(id, request);
                }
                all.attend(known.unwrap_or(id), caller.clone())
            });
            engine.attended_by(known.unwrap_or(id), caller);
            attend.ok_or_else(stopping)
        };
        Ok(steps(self.call(reserve).await??, peer))
    }
}

/// Whether a request is an earlier one again, or asks for nothing.
fn fits(new: &Request, earlier: &Request) -> bool {
    // Something may have been mounted on a volume since.
    let paths = |request: &Request| {
        Vec::from_iter(request.volumes.iter().map(|volume| volume.path.clone()))
    };
    let wants = |it: &Request| (it.cpus.clone(), it.devices.clone(), paths(it));
    let nothing = Request::new(new.name.clone(), new.user, Duration::ZERO);
    wants(new) == wants(&nothing) || (wants(new), new.policy) == (wants(earlier), earlier.policy)
}

pub fn bind(
    engine: &mut Engine,
    v1::BindRequest { id, cgroup, inode }: v1::BindRequest,
) -> Result<v1::BindResponse, Status> {
    let (id, path) = (parse_id(&id)?, Path::new(cgroup.trim_start_matches('/')));
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    if !is_plain || path.as_os_str().is_empty() {
        return Err(invalid(format!("{cgroup} is no cgroup below the root; give its full path")));
    }
    if let Some(job) = cgroup.split('/').find_map(cgroups::hold_named) {
        return Err(invalid(format!("that process is in job {job}, which has a hold of its own")));
    }
    let bound = Bound { path: path.to_owned(), inode };
    let caveats =
        engine.with_acquired(|all, ledger| all.bind(ledger, id, bound)).map_err(invalid)?;
    caveats.iter().for_each(|caveat| tracing::warn!("{caveat}"));
    Ok(v1::BindResponse { caveats })
}

pub fn release(
    engine: &mut Engine,
    v1::ReleaseRequest { hold: word }: v1::ReleaseRequest,
) -> Result<v1::ReleaseResponse, Status> {
    let ledger = engine.ledger();
    let Some(hold) = engine.acquired().find(ledger, &word) else {
        return match why::job(ledger, UserId(0), &word) {
            Some(_) => Err(invalid(format!(
                "{word} was not acquired; end a job with holdover delete, and a pod with kubectl"
            ))),
            None => Ok(v1::ReleaseResponse { id: None, name: word }),
        };
    };
    let (id, name) = (hold.id, hold.request.name.to_string());
    engine.tell(Input::Drain { id, cause: Cause::Released, grace: None, force: true });
    Ok(v1::ReleaseResponse { id: Some(id.to_string()), name })
}
