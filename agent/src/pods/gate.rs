//! Whether a container may be created, or have its CPUs changed.
//!
//! That takes two steps, [`Pods::ask`] and [`Pods::answer`], with the ledger's in between.

use resource_manager::{
    Allocator, CpuSet, Grant, Hold, HoldId, Input, Ledger, Name, Obstacle, Request, UserId,
};
use tokio::sync::watch;

use super::plan::seat_of;
use super::waits::Refusal;
use super::{Container, Cpus, Gap, Moves, Pin, Pod, PodRecord, Pods, Sandbox, Sighting};
use crate::config::Mode;
use crate::kubernetes::apiserver::Reason;
use crate::linux::cgroups::Cgroup;
use crate::util::text;
use crate::{explain, linux};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Create,
    /// The kubelet has new CPUs for it, or a new size.
    Update,
    /// It is there already, and was not asked about.
    Adopt,
}

pub enum Verdict {
    Admit {
        /// To replace what it asked for.
        pin: Option<Pin>,
        moves: Moves,
    },
    Refuse(String),
    /// A survey is under way. Ask again when this changes.
    Checking(watch::Receiver<()>),
}

/// What [`Pods::ask`] leaves for [`Pods::answer`].
pub struct Asked {
    pub id: HoldId,
    /// The id of a job that could not be moved off the pod's CPUs.
    pub lodging_job: Option<String>,
    occasion: Occasion,
    /// It may be refused.
    gated: bool,
    /// Its CPUs are the agent's to choose.
    managed: bool,
    /// The exclusive CPUs that it wanted until now.
    wanted: Option<usize>,
    bad_policy: Option<String>,
}

impl Pods {
    /// Tells the ledger what the container claims.
    pub fn ask(
        &mut self,
        ledger: &Ledger,
        occasion: Occasion,
        sandbox: &Sandbox,
        sighting: &mut Sighting,
    ) -> Asked {
        let id = self.hold_for(ledger, sandbox);
        let hold = ledger.hold(id);
        let managed = self.mode == Mode::Manage
            && (sighting.cpus.recorded().is_empty()
                || (occasion == Occasion::Adopt && !sighting.static_policy));
        if self.mode == Mode::Manage && occasion == Occasion::Create {
            self.outranked = !managed;
        }
        self.complete(ledger, id, occasion, managed, sandbox, sighting);
        if occasion != Occasion::Adopt && !managed {
            self.reassigned(ledger, id, sighting.cpus.recorded());
        }

        let (claims, gated) =
            (sighting.claims(), self.gates(ledger, occasion, managed, sandbox, sighting));
        let sharing = self.sharing(ledger, id, &claims.volumes, &sighting.annotations);
        let mut bad_policy = sharing.clone().err().filter(|_| !claims.volumes.is_empty());
        // A slip in an annotation must not keep a running pod's container from restarting.
        let volumes = Grant { volumes: claims.volumes.clone(), ..Grant::default() };
        if let Some(wrong) =
            bad_policy.take_if(|_| hold.is_some_and(|hold| has_all(hold, &volumes)))
        {
            self.warn(id, Reason::BadAnnotation, wrong);
        }
        let is_new = |sharing: &_| hold.is_some_and(|hold| hold.request.sharing != *sharing);
        self.inputs.extend(
            sharing.clone().ok().filter(is_new).map(|sharing| Input::SetSharing(id, sharing)),
        );
        let request = |claims| {
            Some(Request {
                sharing: sharing.unwrap_or_default(),
                ..request(sandbox, sighting, claims)?
            })
        };
        if let Some(pod) = self.pods.get_mut(&id).filter(|_| gated) {
            pod.asks.insert(sighting.name.clone(), claims);
            let mut all = Grant::default();
            pod.asks.values().for_each(|ask| all.add(ask));
            self.inputs.extend(request(all).map(|it| Input::Assign(id, it)));
        } else if hold.is_none_or(|hold| !has_all(hold, &claims)) {
            self.inputs.extend(request(claims).map(|it| Input::Occupy(id, it)));
        }
        if managed {
            bad_policy = self
                .ask_for_cpus(ledger, id, occasion, gated, sandbox, sighting)
                .err()
                .or(bad_policy);
        } else if let Some(hold) = hold {
            let manages = self.mode == Mode::Manage;
            self.amend(hold, |part| {
                part.count *= usize::from(manages && part.name != sighting.name)
            });
        }
        if !gated {
            // Before its fate, or the hold of a deleted pod would end before it had the container.
            self.enrol(id, occasion, managed, sighting);
        }
        self.tell_first_fate(ledger, id);
        let parts = hold.into_iter().flat_map(|hold| &hold.request.assignments);
        let wanted = parts.filter(|it| it.name == sighting.name).map(|it| it.count).next();
        Asked { id, lodging_job: None, occasion, gated, managed, wanted, bad_policy }
    }

    /// Adds to a sighting what the runtime does not show, and takes away what is no news.
    fn complete(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        occasion: Occasion,
        managed: bool,
        sandbox: &Sandbox,
        sighting: &mut Sighting,
    ) {
        let known = self.container(id, &sighting.id);
        let is_update = occasion == Occasion::Update && known.is_some();
        sighting.wants = self.wanted(sandbox, sighting).filter(|_| managed);
        // Once the kubelet has forgotten a pod, it can take the pod's containers for shared ones.
        if let Some(own) = self.kept_cpus(ledger, id, &sighting.id) {
            if managed {
                sighting.wants = Some(own.len());
            } else if own == sighting.cpus.recorded() || (is_update && self.overrules(sandbox)) {
                sighting.cpus = Cpus::Own(own.clone());
            }
        }
        if managed {
            sighting.cpus = self.current_cpus(ledger, id, occasion, sighting);
        }
        // Nobody asked for these to be guarded, and the agent's own pod is one.
        if self.config.exempts(&sandbox.label()) {
            sighting.gaps.retain(|gap| *gap == Gap::Unread);
        }
        if is_update {
            (sighting.devices, sighting.volumes, sighting.ports, sighting.gaps) =
                Default::default();
        } else {
            self.identify_volumes(id, sandbox, sighting);
            sighting.memory = self.memory_with(id, sighting);
            if occasion != Occasion::Adopt && !sighting.memory.is_empty() {
                self.measure_memory(ledger);
            }
        }
    }

    /// The CPUs that a container has to itself, if its pod is unwanted.
    fn kept_cpus(&self, ledger: &Ledger, id: HoldId, container: &str) -> Option<&CpuSet> {
        ledger.hold(id)?.drain()?;
        self.container(id, container)?.cpus.own()
    }

    /// A wrong annotation holds back only a container whose CPUs are yet to be chosen.
    fn ask_for_cpus(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        occasion: Occasion,
        gated: bool,
        sandbox: &Sandbox,
        sighting: &Sighting,
    ) -> Result<(), String> {
        let seated = ledger.hold(id).is_some_and(|hold| seat_of(hold, &sighting.name).is_some());
        let policy = match self.policy(sandbox, sighting) {
            Ok(policy) => policy,
            Err(wrong) if gated && sighting.wants.is_some() && !seated => return Err(wrong),
            Err(wrong) => {
                self.warn(id, Reason::BadAnnotation, wrong);
                match ledger.hold(id).filter(|hold| !hold.request.assignments.is_empty()) {
                    Some(hold) => hold.request.policy,
                    None if sighting.wants.is_none() => return Ok(()),
                    None => self.site.rules.policy,
                }
            }
        };
        self.plan(ledger, id, occasion, policy, sighting);
        Ok(())
    }

    /// With `patient`, the caller can wait for a survey.
    pub fn answer(
        &mut self,
        ledger: &Ledger,
        asked: Asked,
        sandbox: &Sandbox,
        sighting: &mut Sighting,
        patient: bool,
    ) -> Verdict {
        let Asked { id, occasion, gated, managed, .. } = asked;
        if gated {
            if let Err(verdict) = self.clear(ledger, asked, sighting, patient) {
                return verdict;
            }
            self.enrol(id, occasion, managed, sighting);
        } else if managed && occasion == Occasion::Update {
            if let Some(reason) = self.unresized(ledger, &asked, sighting) {
                return Verdict::Refuse(reason);
            }
        } else if managed {
            self.seat_at_once(ledger, id, sighting);
        } else {
            // The kubelet moves a live pod itself, within seconds.
            let deleted =
                |lodger: &(HoldId, _)| ledger.hold(lodger.0).is_some_and(|it| it.drain().is_some());
            let lodger = self.lodgers(ledger, &sighting.claims().cpus).into_iter().find(deleted);
            if let Some((by, reason)) = lodger.filter(|_| occasion == Occasion::Create) {
                tracing::warn!("{} overlaps: {reason}", sandbox.label());
                self.tally.overlap(id, [by]);
            }
        }
        let own = self.own_pin(ledger, id, occasion, sighting).filter(|_| managed);
        let pin = own.or_else(|| self.place(ledger, id, &sighting.id));
        let pin = pin.or_else(|| {
            let kept = self.kept_cpus(ledger, id, &sighting.id)?.clone();
            (!managed && occasion == Occasion::Update && self.overrules(sandbox))
                .then(|| Pin::to(kept))
        });
        // An update that names no CPUs has the runtime apply those on its record, which may be old.
        let pin = pin.or_else(|| {
            (managed && occasion == Occasion::Update)
                .then(|| self.place_anew(ledger, id, &sighting.id))?
        });
        Verdict::Admit { pin, moves: self.take_moves(ledger, &sighting.id) }
    }

    /// Whether the pod has all that the container claims, with nobody else on it. Gives the container its CPUs.
    fn clear(
        &mut self,
        ledger: &Ledger,
        Asked { id, bad_policy, lodging_job, .. }: Asked,
        sighting: &mut Sighting,
        patient: bool,
    ) -> Result<(), Verdict> {
        let hold = ledger.hold(id).filter(|hold| !hold.is_vacated());
        let seat = hold
            .and_then(|it| seat_of(it, &sighting.name))
            .filter(|it| Some(it.len()) == sighting.wants);
        if let Some(seat) = seat {
            sighting.cpus = Cpus::Own(seat.clone());
        }
        let claims = sighting.claims();
        let has_all = hold.is_some_and(|it| has_all(it, &claims))
            && seat.is_some() == sighting.wants.is_some();
        if !has_all && hold.is_none_or(|hold| hold.drain().is_some()) {
            return Err(Verdict::Refuse(
                "this pod is on its way out, so it is given nothing more".to_owned(),
            ));
        }
        let refusal = match (bad_policy, ledger.obstacles(id)) {
            (Some(wrong), _) => Refusal::BadPolicy(wrong),
            _ if sighting.gaps.contains(&Gap::Unread) => Refusal::Unread,
            (_, [Obstacle::Checking]) if !has_all && patient => {
                return Err(Verdict::Checking(self.steps.subscribe()));
            }
            (_, obstacles) if !has_all => Refusal::Obstacles(obstacles),
            _ => {
                let mut pods = self.lodgers(ledger, &claims.cpus).into_iter();
                let pod = pods.find(|(other, _)| *other != id).map(|(other, _)| other.to_string());
                let Some(lodger) = pod.or(lodging_job) else { return Ok(()) };
                Refusal::Lodger(format!(
                    "the hold {lodger} could not be moved off {}",
                    text::cpus(&claims.cpus)
                ))
            }
        };
        Err(self.refuse(ledger, id, refusal))
    }

    /// Why a container could not be given its new number of CPUs. It then keeps no place in the queue,
    /// because nothing would tell if the resize were called off. The kubelet asks again.
    fn unresized(&mut self, ledger: &Ledger, asked: &Asked, sighting: &Sighting) -> Option<String> {
        let (hold, own) = (ledger.hold(asked.id)?, self.own_cpus(asked.id, &sighting.id));
        let count =
            sighting.wants.filter(|count| asked.wanted != Some(*count) && own.len() != *count)?;
        let cause =
            Some(explain::sentence(ledger, &self.viewer(hold.id), hold, ledger.obstacles(hold.id)))
                .filter(|it| !it.is_empty());
        let cause = cause.unwrap_or("it could not be moved".to_owned());
        let reason = format!(
            "{} cannot have {} yet: {cause}",
            sighting.name,
            crate::util::text::count(count, "CPU")
        );
        self.amend(hold, |part| {
            if part.name == sighting.name {
                (part.count, part.cpus) = (asked.wanted.unwrap_or(0), own.clone());
            }
        });
        self.warn(hold.id, Reason::ResizeWaiting, reason.clone());
        Some(reason)
    }

    fn gates(
        &self,
        ledger: &Ledger,
        occasion: Occasion,
        managed: bool,
        sandbox: &Sandbox,
        sighting: &Sighting,
    ) -> bool {
        let claims = sighting.claims();
        let could_wait = match occasion {
            Occasion::Create => {
                !claims.is_empty()
                    || sighting.wants.is_some()
                    || sighting.gaps.contains(&Gap::Unread)
            }
            // A kubelet that has lost its state can swap two live pods' CPUs, and each would wait for the other.
            Occasion::Update => {
                !managed
                    && ledger.resource_holders().any(|hold| {
                        !hold.is_live_pod()
                            && hold.grant().is_some_and(|it| it.cpus.intersects(&claims.cpus))
                    })
            }
            Occasion::Adopt => false,
        };
        could_wait && self.overrules(sandbox)
    }

    /// Whether the runtime heeds the gate about this pod, even when the engine is late.
    pub(super) fn overrules(&self, sandbox: &Sandbox) -> bool {
        self.guards() && !self.config.exempts(&sandbox.label())
    }

    /// A hold whose tasks are gone takes no more containers, so a late one starts another.
    fn hold_for(&mut self, ledger: &Ledger, sandbox: &Sandbox) -> HoldId {
        let open = |id: &HoldId| ledger.hold(*id).is_some_and(|hold| !hold.is_vacated());
        if let Some(id) = self.pods.of_sandbox(&sandbox.id).find(open) {
            return id;
        }
        // What the kernel shows of the sandbox later is news only if it showed the sandbox at all.
        let mut sandbox = sandbox.clone();
        sandbox
            .cgroup
            .take_if(|path| Cgroup::at(self.hierarchy.clone(), path.with_file_name("")).is_gone());
        sandbox.has_pause &= !self.has_stopped(&sandbox);
        let id = linux::new_id();
        self.pods.insert(id, Pod::new(PodRecord { sandbox, containers: Vec::new() }));
        id
    }

    /// Records a container that is let through.
    fn enrol(&mut self, id: HoldId, occasion: Occasion, managed: bool, sighting: &Sighting) {
        let Some(pod) = self.pods.get_mut(&id) else { return };
        self.changed.insert(id);
        pod.asks.remove(&sighting.name);
        pod.wait.take_if(|_| pod.asks.is_empty());
        let containers = &mut pod.record.containers;
        if let Some(known) = containers.iter_mut().find(|it| it.id == sighting.id) {
            let listed = sighting.cpus.recorded();
            match &mut known.cpus {
                // The runtime shows what the agent made of a request, and that is no new request.
                Cpus::Shared { requested, recorded, trimmed }
                    if occasion == Occasion::Adopt
                        && !managed
                        && (listed == recorded
                            || (*trimmed
                                && sighting.cpus.own().is_none()
                                && listed.is_subset(requested))) =>
                {
                    recorded.clone_from(listed);
                }
                cpus => cpus.clone_from(&sighting.cpus),
            }
            return;
        }
        // The kubelet never starts an earlier try, and CRI-O does not say when another plugin failed one.
        containers.retain(|it| {
            !(occasion == Occasion::Create && it.promised && it.name == sighting.name)
        });
        let Sighting { id, name, cgroup, cpus, gaps, weight, .. } = sighting.clone();
        containers.push(Container {
            id,
            name,
            cgroup,
            cpus,
            promised: true,
            weight,
            partitioned: false,
        });
        gaps.into_iter().for_each(|gap| self.tally.unguarded(gap));
    }
}

fn has_all(hold: &Hold, claims: &Grant) -> bool {
    hold.grant().is_some_and(|grant| claims.without(grant).is_empty())
}

fn request(sandbox: &Sandbox, sighting: &Sighting, claims: Grant) -> Option<Request> {
    let label: String = crate::util::text::printable(sandbox.label()).chars().take(128).collect();
    let name = Name::try_from(sandbox.label()).or_else(|_| Name::try_from(label)).ok()?;
    let mut request =
        Request { allocator: Allocator::Kubelet, ..Request::new(name, UserId(0), sighting.grace) };
    request.set_exact(claims);
    request.unallocated.clone_from(&sighting.unallocated);
    Some(request)
}
