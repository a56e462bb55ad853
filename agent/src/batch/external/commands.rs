//! What a manager's scripts ask: `Acquire`, `Accept`, `Bind` and `Release`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Name, Request, UserId};

use super::{Entry, ExternalHolds, bound, orphan};
use crate::batch::run::find_job;
use crate::engine::{Command, Engine, Updates};
use crate::linux::cgroups::Cgroup;
use crate::linux::paths::Caller;
use crate::linux::process::ProcessId;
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

type Result<T> = std::result::Result<T, AcquireError>;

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
    type Reply = Result<Updates>;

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

/// A caller has been told of the grant, so the hold is its manager's.
pub struct Accept(pub HoldId);

impl Command for Accept {
    type Reply = Result<()>;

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
    type Reply = Result<Option<String>>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        step(engine, |holds, ledger| holds.bind(ledger, self.0, self.1))
    }
}

/// Drains the hold with this name or id. Replies with both, if there is such a hold.
pub struct Release(pub String);

impl Command for Release {
    type Reply = Result<Option<(HoldId, Name)>>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.step(|holds: &mut ExternalHolds, ledger| match holds.find(ledger, &self.0) {
            Some(hold) => {
                let (id, cause) = (hold.id, Cause::Released);
                holds.inputs.push_back(Input::Drain { id, cause, grace: None, force: true });
                Ok(Some((id, hold.request.name.clone())))
            }
            None if find_job(ledger, UserId(0), &self.0).is_some() => {
                Err(AcquireError::NotExternal(self.0))
            }
            None => Ok(None),
        })
    }
}

pub(super) struct CallerExited(pub HoldId, pub ProcessId);

impl Command for CallerExited {
    type Reply = ();

    fn execute(self, engine: &mut Engine) {
        let Self(id, caller) = self;
        step(engine, |holds, _| {
            let Some(entry) = holds.entries.get_mut(&id) else { return };
            let Custody::Awaited(callers) = &mut entry.custody else { return };
            callers.retain(|other| *other != caller);
            if callers.is_empty() {
                holds.inputs.push_back(orphan(id));
            }
            holds.changed.insert(id);
        });
    }
}

/// A step whose evidence, if it frees anything, is a read of the manager's cgroup.
fn step<T>(engine: &mut Engine, act: impl FnOnce(&mut ExternalHolds, &Ledger) -> T) -> T {
    engine.set_source(Source::Cgroupfs);
    engine.step(act)
}

fn live(ledger: &Ledger, id: HoldId) -> Option<&Hold> {
    ledger.hold(id).filter(|hold| hold.drain().is_none())
}

impl ExternalHolds {
    /// The hold with this id, or the one that has this name now.
    fn find<'a>(&self, ledger: &'a Ledger, name: &str) -> Option<&'a Hold> {
        let has_name = |hold: &Hold| hold.current_name() == Some(name);
        let mut holds = self.entries.keys().filter_map(|id| ledger.hold(*id));
        holds.find(|hold| name.parse() == Ok(hold.id) || has_name(hold))
    }

    fn acquire(&mut self, ledger: &Ledger, command: &Acquire) -> Result<(HoldId, Updates)> {
        let Acquire { request, caller, .. } = command;
        let name = request.name.clone();
        let id = match self.find(ledger, name.as_str()) {
            Some(hold) if repeats(request, &hold.request) => hold.id,
            Some(hold) => {
                return Err(AcquireError::OtherRequest(name, explain::request(&hold.request)));
            }
            None if command.existing => return Err(AcquireError::NotAcquired(name)),
            None => {
                let has_caller = |bound: &Bound| command.cgroup.starts_with(&bound.path);
                let waits_for_caller = |hold: &&Hold| {
                    hold.request.name == name
                        && hold.drain().is_some()
                        && !(hold.is_vacated() || hold.is_abandoned())
                        && self.bound(hold.id).is_some_and(has_caller)
                };
                if let Some(old) = ledger.resource_holders().find(waits_for_caller) {
                    return Err(AcquireError::InsidePredecessor(explain::hold(old)));
                }
                self.insert(command.id, Custody::Awaited(Vec::new()));
                let request = Request { open_ended: true, ..request.clone() };
                self.inputs.push_back(Input::Submit(command.id, request));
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
            self.engine.notify_on_exit(caller.process.clone(), CallerExited(id, caller.id));
        }
        Ok((id, progress))
    }

    fn bind(&mut self, ledger: &Ledger, id: HoldId, to: Bound) -> Result<Option<String>> {
        let hold = live(ledger, id).ok_or(AcquireError::Released(id))?;
        match &self.entries.get(&id).ok_or(AcquireError::Released(id))?.custody {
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
        let allowed = to.path.ancestors().find_map(cpus);
        let wider = allowed.filter(|allowed| !own.is_empty() && !allowed.is_subset(&own));
        Ok(wider.map(|allowed| {
            let (allowed, own) = (text::cpus(&allowed), text::cpus(&own));
            format!("{to} may run on {allowed}, and holds only {own}; have its manager confine it")
        }))
    }

    /// Changes a hold's custody, unless a restart could forget that.
    fn set_custody(&mut self, hold: &Hold, custody: Custody) -> Result<()> {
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
