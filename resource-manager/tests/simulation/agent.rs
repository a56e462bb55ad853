//! A model of the engine and its adapters, around the real ledger.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use resource_manager::*;

use crate::truth::{Truth, Uid, node};

/// The agent has just died. Nothing more of its step happens.
pub struct Crash;
pub type Step<T = ()> = Result<T, Crash>;

/// What outlives the agent.
#[derive(Default)]
pub struct Surroundings {
    pub truth: Truth,
    pub store: BTreeMap<HoldId, Hold>,
    pub now: Moment,
    /// How many more writes and effects the agent will live to see.
    pub fuse: Option<u32>,
    pub verbose: bool,
    pub waits: u64,
}

impl Surroundings {
    fn survive(&mut self) -> Step {
        self.fuse = self.fuse.map(|left| left.checked_sub(1).ok_or(Crash)).transpose()?;
        Ok(())
    }
}

pub struct Agent {
    pub ledger: Ledger,
    inputs: VecDeque<Input>,
    /// The survey that has been ordered, and not yet looked.
    pub order: Option<ScanRequest>,
    /// The pods that the API server has shown, and those of them that it has shown deleted.
    seen: BTreeSet<Uid>,
    deleted: BTreeSet<Uid>,
}

impl Agent {
    /// Takes up the stored holds, and asks the kernel and the runtime what has become of them.
    pub fn start(world: &mut Surroundings) -> Step<Self> {
        let (ledger, effects) =
            Ledger::open(node(), world.store.values().cloned().collect(), world.now);
        let (inputs, seen, deleted) = Default::default();
        let mut agent = Self { ledger, inputs, order: None, seen, deleted };
        agent.carry_out(world, effects)?;
        for id in agent.ids() {
            agent.release(world, id);
            agent.look(world, id);
        }
        agent.tell(world, Input::Tick)?;
        Ok(agent)
    }

    pub fn ids(&self) -> Vec<HoldId> {
        self.ledger.holds().iter().map(|hold| hold.id).collect()
    }

    pub fn tell(&mut self, world: &mut Surroundings, input: Input) -> Step {
        self.inputs.push_back(input);
        self.settle(world)
    }

    pub fn settle(&mut self, world: &mut Surroundings) -> Step {
        while let Some(input) = self.inputs.pop_front() {
            if world.verbose {
                println!("{input:?}");
            }
            let effects = self.ledger.apply_fast(world.now, input);
            self.carry_out(world, effects)?;
        }
        Ok(())
    }

    fn carry_out(&mut self, world: &mut Surroundings, effects: Vec<Effect>) -> Step {
        for effect in &effects {
            if let (Effect::Changed(..) | Effect::Finished(..), Some(id)) = (effect, effect.hold())
            {
                world.survive()?;
                match self.ledger.hold(id) {
                    Some(hold) => world.store.insert(id, hold.clone()),
                    None => world.store.remove(&id),
                };
            }
        }
        for effect in effects {
            world.survive()?;
            if world.verbose {
                println!("    {effect:?}");
            }
            match effect {
                Effect::Start(id) => self.inputs.push_back(Input::Started(id)),
                Effect::Changed(id, Change::Running) => self.release(world, id),
                Effect::Repin(id, cpus) if !world.truth.get(id).is_pod() => {
                    world.truth.get(id).cpuset = cpus
                }
                Effect::Terminate(id) => self.look(world, id),
                Effect::Kill(id) => world.truth.get(id).killed = true,
                Effect::Scan(order) => {
                    assert!(self.order.replace(order).is_none(), "two surveys at once")
                }
                Effect::Overlap(id, obstacles) => panic!("{id:?} overlaps {obstacles:?}"),
                Effect::Finished(hold, outcome) => finished(world, &hold, &outcome),
                Effect::Explain(id) => {
                    let holdover = |it: &Obstacle| {
                        matches!(it, Obstacle::Hold { state: HolderState::Draining, .. })
                    };
                    world.waits += u64::from(self.ledger.obstacles(id).iter().any(holdover));
                }
                Effect::Changed(id, Change::Freed(freed)) => {
                    freed.devices.iter().for_each(|it| world.truth.free(id, it))
                }
                Effect::Changed(..) | Effect::Repin(..) => {}
            }
        }
        Ok(())
    }

    /// Lets a job exec, once it is stored as running.
    fn release(&self, world: &mut Surroundings, id: HoldId) {
        let workload = world.truth.get(id);
        if let Some(hold @ Hold { phase: Phase::Running(grant), .. }) = self.ledger.hold(id)
            && !workload.is_pod()
            && workload.starts == 0
        {
            workload.cpuset = self.ledger.cpus_of(hold).unwrap();
            world.truth.start(id, grant.clone());
        }
    }

    /// An event is only a wake-up. This asks the kernel, and for a pod the runtime.
    pub fn look(&mut self, world: &mut Surroundings, id: HoldId) {
        let (Some(hold), workload) = (self.ledger.hold(id), world.truth.get(id)) else { return };
        match (hold.drain(), &workload.tasks) {
            (_, Some(_)) => {}
            (Some(_), None) => {
                self.inputs.push_back(Input::VacatedExcept(id, workload.files.clone()))
            }
            (None, None) if workload.over => {
                self.inputs.push_back(Input::drain(id, Cause::Stopped))
            }
            (None, None) if !workload.is_pod() && workload.starts > 0 => {
                self.inputs.push_back(Input::drain(id, Cause::Exited))
            }
            (None, None) => {}
        }
    }

    /// News from the API server. Every deletion in it comes before any pod that it lets share.
    pub fn hear(&mut self, world: &mut Surroundings, pods: &[(Uid, bool)]) -> Step {
        self.seen.extend(pods.iter().map(|(uid, _)| uid));
        self.deleted.extend(pods.iter().filter(|(_, deleted)| *deleted).map(|(uid, _)| uid));
        let concerned = |id: &HoldId| pods.iter().any(|it| it.0 == world.truth.workloads[id].uid);
        let concerned = self.ids().into_iter().filter(concerned);
        let mut fates: Vec<_> = concerned.filter_map(|id| self.fate(world, id)).collect();
        fates.sort_by_key(|input| matches!(input, Input::Confirm(_)));
        self.inputs.extend(fates);
        self.settle(world)
    }

    fn fate(&self, world: &Surroundings, id: HoldId) -> Option<Input> {
        match &world.truth.workloads[&id] {
            pod if pod.is_static => Some(Input::Confirm(id)),
            pod if self.deleted.contains(&pod.uid) => {
                Some(Input::Drain { id, cause: Cause::Deleted, grace: None, force: true })
            }
            pod => self.seen.contains(&pod.uid).then_some(Input::Confirm(id)),
        }
    }

    /// The runtime asks whether it may create a pod's next container. It fails closed.
    pub fn gate(&mut self, world: &mut Surroundings, id: HoldId) -> Step {
        let (request, uid) = (world.truth.get(id).request.clone(), world.truth.get(id).uid);
        // A new sandbox is news that the kubelet is done with the old.
        let old = world.truth.ids(|it| it.uid == uid).into_iter().filter(|old| *old != id);
        self.inputs.extend(old.map(|old| Input::drain(old, Cause::Stopped)));
        let mut claims = request.exact();
        let old =
            self.ledger.hold(id).map(|hold| hold.request.assignments.clone()).unwrap_or_default();
        let known = |assignment: &CpuAssignment| {
            old.iter().find(|it| it.name == assignment.name).unwrap_or(assignment).clone()
        };
        self.inputs
            .push_back(Input::Assign(id, Request { assignments: Vec::new(), ..request.clone() }));
        self.inputs.push_back(Input::RequestCpus(
            id,
            request.policy,
            request.assignments.iter().map(known).collect(),
        ));
        self.inputs.extend(self.fate(world, id));
        self.settle(world)?;

        let Some(hold) = self.ledger.hold(id).filter(|hold| !hold.is_vacated()).cloned() else {
            return Ok(());
        };
        let Some(grant) = hold.grant() else { return Ok(()) };
        let spare =
            &(&grant.cpus - &CpuAssignment::cpus_of(&hold.request.assignments)) - &claims.cpus;
        if !spare.is_empty() {
            self.tell(world, Input::ReleaseCpus(id, spare))?;
        }
        if let Some(next) = request.assignments.first() {
            let Some(assignment) = hold
                .request
                .assignments
                .iter()
                .find(|it| it.name == next.name && it.is_allocated())
            else {
                return Ok(());
            };
            claims.cpus = assignment.cpus.clone();
        }
        if claims.without(grant).is_empty() {
            world.survive()?;
            world.truth.start(id, claims);
        }
        Ok(())
    }
}

/// No workload that is still wanted is dropped without a reason.
fn finished(world: &mut Surroundings, hold: &Hold, outcome: &Outcome) {
    let namesakes = world.truth.ids(|it| {
        (&it.request.name, it.request.user) == (&hold.request.name, hold.request.user) && !it.over
    });
    hold.kept_devices().iter().for_each(|it| world.truth.free(hold.id, it));
    let workload = world.truth.get(hold.id);
    let ignored = match outcome {
        Outcome::Rejected(Rejection::NameTaken(_)) => namesakes.iter().any(|id| *id != hold.id),
        Outcome::Rejected(_) => true,
        Outcome::Cancelled(Cause::GaveUp) => hold.request.wait_timeout.is_some(),
        _ => !workload.is_pending(),
    };
    assert!(ignored, "{:?} was dropped: {outcome:?}", hold.id);
    workload.over |= !workload.is_pod();
}
