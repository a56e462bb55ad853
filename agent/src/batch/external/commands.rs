//! What a manager's scripts ask: `Acquire`, `Accept`, `Bind` and `Release`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Name, Request, UserId};
use tokio::sync::watch;

use super::{Entry, ExternalHolds, bound};
use crate::batch::run::find_job;
use crate::engine::{Command, Engine, Progress};
use crate::linux::cgroups::Cgroup;
use crate::linux::paths::Caller;
use crate::state::history::Source;
use crate::state::{Bound, Custody};
use crate::util::text;
use crate::{explain, linux};

#[derive(Debug, thiserror::Error)]
pub enum AcquireError {
    #[error("{0} is already acquired, for {1}; release it first, or choose another name")]
    OtherRequest(Name, String),
    #[error("nothing is acquired as {0}; acquire it first")]
    NotAcquired(Name),
    #[error(
        "{0} drains until its cgroup is empty, and this command is in it; try again from outside, or later"
    )]
    InsidePredecessor(String),
    #[error("the hold {0} is not granted, or has been released; acquire it again")]
    NotOffered(HoldId),
    #[error("the hold {0} has been released; acquire it again")]
    Released(HoldId),
    #[error("{0} is not granted yet; wait for that")]
    NotGranted(String),
    #[error("{0} is bound to another cgroup, {1}; release it first")]
    BoundElsewhere(String, Bound),
    #[error("the agent sees no cgroup {0}; it has ended, or you are in another cgroup namespace")]
    NoCgroup(Bound),
    #[error("{0} was not acquired; end a job with holdover delete, and a pod with kubectl")]
    NotExternal(String),
    #[error("{0}, so the hold could be forgotten; see holdover doctor")]
    NotStored(linux::Error),
    #[error(transparent)]
    Kernel(#[from] linux::Error),
}

/// Has the caller wait for the hold of this name, which is queued as `id` if there is none.
pub struct Acquire {
    pub id: HoldId,
    pub request: Request,
    /// There must be one already.
    pub existing: bool,
    pub caller: Caller,
    /// The caller's, from the top of cgroup v2.
    pub cgroup: PathBuf,
}

impl Command for Acquire {
    type Reply = Result<watch::Receiver<Progress>, AcquireError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.refresh_topology();
        // A cgroup of that name may have been removed a moment ago.
        step(engine, |holds, ledger| {
            for namesake in ledger.granted().filter(|hold| hold.request.name == self.request.name) {
                holds.check(ledger, namesake.id);
            }
        });
        let (id, progress) = step(engine, |holds, ledger| holds.acquire(ledger, &self))?;
        engine.add_caller(id, self.caller);
        Ok(progress)
    }
}

/// A caller has heard of the grant, so the hold is its manager's.
pub struct Accept(pub HoldId);

impl Command for Accept {
    type Reply = Result<(), AcquireError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        step(engine, |holds, ledger| match (live(ledger, self.0), holds.entries.get(&self.0)) {
            (Some(hold), Some(Entry { offered: true, custody: Custody::Awaited(_), .. })) => {
                holds.set_custody(hold, Custody::Handed)
            }
            (Some(_), Some(Entry { offered: true, .. })) => Ok(()),
            _ => Err(AcquireError::NotOffered(self.0)),
        })
    }
}

/// Binds a hold to its manager's cgroup. Replies with a caveat if that is not confined to the hold's CPUs.
pub struct Bind(pub HoldId, pub Bound);

impl Command for Bind {
    type Reply = Result<Option<String>, AcquireError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        step(engine, |holds, ledger| holds.bind(ledger, self.0, self.1))
    }
}

/// Drains the hold with this name or id. Replies with both, if there is such a hold.
pub struct Release(pub String);

impl Command for Release {
    type Reply = Result<Option<(HoldId, Name)>, AcquireError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.step(|holds: &mut ExternalHolds, ledger| match holds.find(ledger, &self.0) {
            Some(hold) => {
                holds.inputs.push_back(Input::Drain {
                    id: hold.id,
                    cause: Cause::Released,
                    grace: None,
                    force: true,
                });
                Ok(Some((hold.id, hold.request.name.clone())))
            }
            None if find_job(ledger, UserId(0), &self.0).is_some() => {
                Err(AcquireError::NotExternal(self.0))
            }
            None => Ok(None),
        })
    }
}

/// A step whose evidence, if it frees anything, is a read of the manager's cgroup.
pub(super) fn step<T>(
    engine: &mut Engine,
    act: impl FnOnce(&mut ExternalHolds, &Ledger) -> T,
) -> T {
    engine.set_source(Source::Cgroupfs);
    engine.step(act)
}

fn live(ledger: &Ledger, id: HoldId) -> Option<&Hold> {
    ledger.hold(id).filter(|hold| hold.drain().is_none())
}

impl ExternalHolds {
    /// The hold with this id, or the one that has this name now.
    fn find<'a>(&self, ledger: &'a Ledger, word: &str) -> Option<&'a Hold> {
        let mut holds = self.entries.keys().filter_map(|id| ledger.hold(*id));
        holds.find(|hold| {
            word.parse() == Ok(hold.id) || (!hold.forgotten && hold.request.name.as_str() == word)
        })
    }

    fn acquire(
        &mut self,
        ledger: &Ledger,
        command: &Acquire,
    ) -> Result<(HoldId, watch::Receiver<Progress>), AcquireError> {
        let Acquire { request, caller, .. } = command;
        let name = request.name.clone();
        let id = match self.find(ledger, name.as_str()) {
            Some(hold) if repeats(request, &hold.request) => hold.id,
            Some(hold) => {
                return Err(AcquireError::OtherRequest(name, explain::request(&hold.request)));
            }
            None if command.existing => return Err(AcquireError::NotAcquired(name)),
            None => {
                let waits_for_caller = |hold: &&Hold| {
                    hold.request.name == name
                        && hold.drain().is_some()
                        && !(hold.is_vacated() || hold.is_abandoned())
                        && self
                            .bound(hold.id)
                            .is_some_and(|bound| command.cgroup.starts_with(&bound.path))
                };
                if let Some(old) = ledger.resource_holders().find(waits_for_caller) {
                    return Err(AcquireError::InsidePredecessor(explain::hold(old)));
                }
                self.insert(command.id, Custody::Awaited(Vec::new()));
                self.inputs.push_back(Input::Submit(
                    command.id,
                    Request { open_ended: true, ..request.clone() },
                ));
                command.id
            }
        };
        let entry = self.entries.get_mut(&id).ok_or(AcquireError::Released(id))?;
        let progress = entry.reporter.subscribe();
        if let Custody::Awaited(callers) = &mut entry.custody
            && !callers.contains(&caller.id)
        {
            callers.push(caller.id);
            self.changed.insert(id);
            self.on_exit(id, caller.id, caller.process.clone());
        }
        Ok((id, progress))
    }

    fn bind(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        to: Bound,
    ) -> Result<Option<String>, AcquireError> {
        let (hold, entry) =
            live(ledger, id).zip(self.entries.get(&id)).ok_or(AcquireError::Released(id))?;
        match &entry.custody {
            Custody::Awaited(_) => return Err(AcquireError::NotGranted(explain::hold(hold))),
            Custody::Bound(bound) if *bound != to => {
                return Err(AcquireError::BoundElsewhere(explain::hold(hold), bound.clone()));
            }
            Custody::Bound(_) => {}
            Custody::Handed => {
                if bound::open(&to, self.root.hierarchy())?.is_none() {
                    return Err(AcquireError::NoCgroup(to));
                }
                self.set_custody(hold, Custody::Bound(to.clone()))?;
                self.inputs.push_back(Input::Started(id));
                self.check(ledger, id);
            }
        }
        // A cgroup without the controller has its nearest ancestor's CPUs.
        let cpus = |path: &Path| Cgroup::at(self.root.hierarchy().clone(), path.into()).cpus().ok();
        let own = hold.cpus();
        let wider = to
            .path
            .ancestors()
            .find_map(cpus)
            .filter(|allowed| !own.is_empty() && !allowed.is_subset(&own));
        Ok(wider.map(|allowed| {
            format!(
                "{to} may run on {}, and holds only {}; have its manager confine it",
                text::cpus(&allowed),
                text::cpus(&own)
            )
        }))
    }

    /// Changes a hold's custody, unless a restart could forget that.
    fn set_custody(&mut self, hold: &Hold, custody: Custody) -> Result<(), AcquireError> {
        self.write_xattr(hold, &custody).map_err(AcquireError::NotStored)?;
        self.entries.entry(hold.id).and_modify(|entry| entry.custody = custody);
        self.changed.insert(hold.id);
        Ok(())
    }
}

/// Whether a request is an earlier one again, or asks for nothing.
fn repeats(new: &Request, earlier: &Request) -> bool {
    // Volumes count by their paths: something may have been mounted on one since.
    let wants = |request: &Request| {
        let paths: Vec<_> = request.volumes.iter().map(|volume| volume.path.clone()).collect();
        (request.cpus.clone(), request.devices.clone(), paths)
    };
    let nothing = Request::new(new.name.clone(), new.user, Duration::ZERO);
    wants(new) == wants(&nothing) || (wants(new), new.policy) == (wants(earlier), earlier.policy)
}
