//! Turns the runtime's calls into the pod policy's, and its responses into replies.

use std::sync::Arc;
use std::time::Duration;

use resource_manager::pods::{Call, ContainerSpec, Gap, Mode, Response};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::api::{self, Event};
use super::load::limit;
use super::reading::{Reading, cgroup_of, sandbox};
use super::reply::{Answer, encode, refusal};
use super::runtime::{Time, USUAL_DEADLINE};
use crate::config::Kubernetes;
use crate::devices::{Classes, Inventory};
use crate::engine::Handle;
use crate::kubernetes::Health;
use crate::kubernetes::kubelet::NodeFiles;
use crate::kubernetes::pods::Decided;
use crate::util::Current;
use crate::util::deadline::{Kind, run_with_deadline};

const MIN_SHARES: u64 = 2;
/// Between tries to read the node for a container that was taken on without that, and the time for each.
const REREAD_PERIOD: Duration = Duration::from_secs(2);

/// A container, with its pod.
pub type Subject = (Arc<api::Pod>, api::Container);

#[derive(Clone)]
pub struct Calls {
    pub mode: Mode,
    pub config: Arc<Kubernetes>,
    pub classes: Current<Classes>,
    pub inventory: watch::Receiver<Inventory>,
    pub engine: Handle,
    pub health: Arc<Health>,
    /// Its pid. Paths in a spec are as it sees them.
    pub runtime: u32,
}

impl Calls {
    /// One spec for each container, in order. What the node does not tell in time is left out.
    pub async fn read_all(&self, all: &[Subject], deadline: Instant) -> Vec<ContainerSpec> {
        let mut quick = self.decode(all, &self.inventory.borrow());
        if !quick.iter().all(Reading::is_complete) {
            // A hang among many is no one pod's, or that pod could never be read again.
            let subject = if let [(pod, _)] = all { pod.id.clone() } else { String::new() };
            let (this, all, mut readings) = (self.clone(), all.to_vec(), quick.clone());
            let complete = move || {
                // A driver can make its nodes with no event at all.
                if readings.iter().any(Reading::has_unknown_devices) {
                    readings = this.decode(&all, &this.classes.get().list());
                }
                let node = NodeFiles::new(this.runtime);
                readings.iter_mut().for_each(|reading| reading.complete(&node, &this.config));
                readings
            };
            let completed = run_with_deadline(Kind::Gate, subject, complete);
            match timeout_at(deadline, completed).await {
                Ok(Ok(completed)) => quick = completed,
                _ => quick.iter_mut().for_each(Reading::give_up),
            }
        }
        quick.into_iter().map(|reading| reading.spec).collect()
    }

    fn decode(&self, all: &[Subject], inventory: &Inventory) -> Vec<Reading> {
        let of = |(pod, spec): &Subject| Reading::of(pod, spec, &self.config, self.mode, inventory);
        all.iter().map(of).collect()
    }

    async fn read(&self, subject: &Subject, deadline: Instant) -> ContainerSpec {
        self.read_all(std::slice::from_ref(subject), deadline).await.swap_remove(0)
    }

    /// Takes on containers that have been found running.
    pub async fn discover(&self, found: Vec<Subject>) {
        let specs = self.read_all(&found, Instant::now() + Time::of(USUAL_DEADLINE).for_work).await;
        let unread = unread(found, &specs);
        self.send(Call::Discover(specs)).await;
        self.reread(unread);
    }

    /// Goes on reading the node for containers that went ahead without that, until each is read or gone.
    pub fn reread(&self, mut unread: Vec<Subject>) {
        let this = self.clone();
        tokio::spawn(async move {
            while !unread.is_empty() {
                for subject in std::mem::take(&mut unread) {
                    let spec = this.read(&subject, Instant::now() + REREAD_PERIOD).await;
                    if matches!(this.send(Call::Reread(spec)).await.response, Response::Pending) {
                        unread.push(subject);
                    }
                }
                tokio::time::sleep(REREAD_PERIOD).await;
            }
        });
    }

    /// Never returns if the agent is stopping. What an absent agent means is the runtime's to decide.
    pub async fn send(&self, call: Call) -> Decided {
        match self.engine.send(call).await.flatten() {
            Some(decided) => decided,
            None => std::future::pending().await,
        }
    }

    fn is_refused_if_late(&self, event: Event, subject: &api::Subject) -> bool {
        let is_exempt = subject.pod.iter().any(|pod| self.config.exempts(&sandbox(pod).label()));
        let is_gated = self.mode != Mode::Observe && !is_exempt;
        is_gated && matches!(event, Event::CreateContainer | Event::UpdateContainer)
    }

    /// If `answer` is closed, the supervisor has answered the runtime, and what it refused has not happened.
    pub async fn act(
        &self,
        event: Event,
        subject: api::Subject,
        time: Duration,
        answer: oneshot::Sender<Answer>,
    ) {
        let is_refused_if_late = self.is_refused_if_late(event, &subject);
        if answer.is_closed() && is_refused_if_late {
            return;
        }
        let api::Subject { pod, container, resources } = subject;
        let subject = (Arc::new(pod.unwrap_or_default()), container.unwrap_or_default());
        let (id, update) = (subject.1.id.clone(), resources.unwrap_or_default());
        let reply = match self.decide(event, &subject, update, Instant::now() + time).await {
            Some(Decided { response: Response::Admit(reply), .. }) => reply,
            Some(Decided { reason, .. }) => return drop(answer.send(Err(refusal(reason)))),
            None => return drop(answer.send(Ok(Vec::new()))),
        };
        if answer.send(Ok(encode(event, &id, &reply))).is_ok() {
            return;
        }
        let updated = reply.updates.into_iter().map(|(id, _)| id);
        let lost = updated.chain(reply.adjustment.map(|_| id.clone())).collect();
        self.send(Call::ReplyLost(lost)).await;
        if is_refused_if_late && event == Event::CreateContainer {
            self.send(Call::RemoveContainer(id)).await;
        } else if is_refused_if_late {
            self.send(Call::RevertUpdate(self.read(&subject, Instant::now() + time).await)).await;
        }
    }

    /// `None` for an event that is of no interest.
    async fn decide(
        &self,
        event: Event,
        subject: &Subject,
        update: api::Resources,
        deadline: Instant,
    ) -> Option<Decided> {
        let (pod, container) = subject;
        let id = container.id.clone();
        let call = match event {
            Event::CreateContainer => return Some(self.create(subject, deadline).await),
            Event::StartContainer => return Some(self.start(subject, deadline).await),
            Event::UpdateContainer => {
                let before =
                    container.linux.as_ref().and_then(|linux| limit(linux.resources.as_ref()?));
                let memory_limit = before.zip(limit(&update)).unwrap_or_default();
                let spec = self.read(&(pod.clone(), updated(container, update)), deadline).await;
                Call::UpdateContainer { spec, memory_limit }
            }
            Event::RunPodSandbox => Call::RunPodSandbox(sandbox(pod)),
            Event::StopPodSandbox | Event::RemovePodSandbox => Call::StopPodSandbox(pod.id.clone()),
            Event::PostUpdateContainer => Call::PostUpdateContainer(id),
            Event::StopContainer => Call::StopContainer(id),
            Event::RemoveContainer => Call::RemoveContainer(id),
            Event::Unknown | Event::ValidateContainerAdjustment => return None,
        };
        Some(self.send(call).await)
    }

    async fn create(&self, subject: &Subject, deadline: Instant) -> Decided {
        let spec = self.read(subject, deadline).await;
        loop {
            let (spec, can_wait) = (spec.clone(), Instant::now() < deadline);
            let is_unread = spec.gaps.contains(&Gap::Unread);
            let mut decided = self.send(Call::CreateContainer { spec, can_wait }).await;
            match decided.response {
                Response::Pending => drop(timeout_at(deadline, decided.next_step.changed()).await),
                Response::Admit(_) if is_unread => {
                    self.reread(vec![subject.clone()]);
                    return decided;
                }
                _ => return decided,
            }
        }
    }

    /// It is never refused: that would fail the pod for good.
    async fn start(&self, subject: &Subject, deadline: Instant) -> Decided {
        let (id, cgroup) = (subject.1.id.clone(), cgroup_of(&subject.1));
        let decided = self.send(Call::StartContainer { id, cgroup }).await;
        if !matches!(decided.response, Response::Unknown) {
            return decided;
        }
        let spec = ContainerSpec { started: true, ..self.read(subject, deadline).await };
        let is_unread = spec.gaps.contains(&Gap::Unread);
        let decided = self.send(Call::Adopt(spec)).await;
        if is_unread {
            self.reread(vec![subject.clone()]);
        }
        decided
    }
}

/// Those containers whose specs are not whole.
pub fn unread(all: Vec<Subject>, specs: &[ContainerSpec]) -> Vec<Subject> {
    let unread = all.into_iter().zip(specs).filter(|(_, spec)| spec.gaps.contains(&Gap::Unread));
    unread.map(|(subject, _)| subject).collect()
}

/// A container's CPUs after an update, which has only what changes. Its volumes and devices stay, and are left out.
pub fn updated(container: &api::Container, update: api::Resources) -> api::Container {
    let mut container = api::Container { mounts: Vec::new(), env: Vec::new(), ..container.clone() };
    let linux = container.linux.get_or_insert_default();
    linux.devices.clear();
    let cpu = linux.resources.get_or_insert_default().cpu.get_or_insert_default();
    let new = update.cpu.unwrap_or_default();
    // A kubelet that has forgotten a pod updates it as if it asked for no CPU, which is no resize.
    let least = if new.quota.is_some_and(|quota| quota.value > 0) { 0 } else { MIN_SHARES };
    cpu.shares = new.shares.filter(|shares| shares.value > least).or(cpu.shares);
    cpu.cpus = new.cpus;
    container
}
