//! The runtime's calls about one pod or container: each one's way to the engine, and its answer.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use resource_manager::Ledger;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::api::{self, Event};
use super::load::limit;
use super::reading::{Reading, cgroup_of, sandbox};
use crate::config::{Kubernetes, Mode};
use crate::devices::{Classes, Inventory};
use crate::engine::{Engine, Handle};
use crate::kubernetes::kubelet::NodeFiles;
use crate::pods::{Moves, Occasion, Pin, Pods, Verdict};
use crate::util::Current;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::{clip, printable};

/// gRPC's status code. Others would make the runtime or the kubelet act on it.
const UNKNOWN: i32 = 2;
/// A refusal goes into the pod's status, and the logs of the runtime and the kubelet.
const MAX_REFUSAL_CHARS: usize = 4096;
const NO_QUOTA: i64 = -1;
const LEAST_SHARES: u64 = 2;

pub type Answer = Result<Vec<u8>, api::Status>;

#[derive(Clone)]
pub struct Calls {
    pub config: Arc<Kubernetes>,
    mode: Mode,
    classes: Current<Classes>,
    inventory: watch::Receiver<Inventory>,
    pub engine: Handle,
    /// Its pid. Paths in a spec are as it sees them.
    pub runtime: u32,
}

impl Calls {
    pub fn new(
        mode: Mode,
        config: Arc<Kubernetes>,
        classes: Current<Classes>,
        inventory: watch::Receiver<Inventory>,
        engine: Handle,
    ) -> Self {
        Self { config, mode, classes, inventory, engine, runtime: 1 }
    }

    /// One reading for each container, in order. What the node does not tell in time is left out.
    pub async fn read_all(
        &self,
        all: Vec<(Arc<api::Pod>, api::Container)>,
        deadline: Instant,
    ) -> Vec<Reading> {
        let mode = self.mode;
        let read =
            move |all: &[(Arc<api::Pod>, api::Container)], config: &Kubernetes, inventory: &_| {
                all.iter()
                    .map(|(pod, it)| Reading::of(pod, it, config, mode, inventory))
                    .collect::<Vec<_>>()
            };
        let mut quick = read(&all, &self.config, &self.inventory.borrow());
        let Some(first) = quick.iter().find(|it| !it.is_complete()) else { return quick };
        let (this, mut readings) = (self.clone(), quick.clone());
        let completed = run_with_deadline(Kind::Gate, &first.sandbox.id, move || {
            // A driver can make its nodes with no event at all.
            if readings.iter().any(Reading::has_strays) {
                readings = read(&all, &this.config, &this.classes.get().list());
            }
            let mut node = NodeFiles::new(this.runtime);
            readings.iter_mut().for_each(|reading| reading.complete(&mut node, &this.config));
            readings
        });
        timeout_at(deadline, completed).await.ok().and_then(Result::ok).unwrap_or_else(|| {
            quick.iter_mut().for_each(Reading::give_up);
            quick
        })
    }

    async fn read(&self, pod: api::Pod, container: api::Container, deadline: Instant) -> Reading {
        self.read_all(vec![(pod.into(), container)], deadline).await.swap_remove(0)
    }

    async fn with_pods<T: Default + Send + 'static>(
        &self,
        act: impl FnOnce(&mut Pods, &Ledger) -> T + Send + 'static,
    ) -> T {
        self.engine.with_pods(act).await.unwrap_or_default()
    }

    /// What to answer if the engine has not in time. Silence would let the container through.
    pub fn fallback(&self, event: Event, subject: &api::Subject) -> Answer {
        let exempt =
            subject.pod.as_ref().is_some_and(|it| self.config.exempts(&sandbox(it).label()));
        match event {
            Event::CreateContainer | Event::UpdateContainer
                if self.mode != Mode::Observe && !exempt =>
            {
                Err(refusal("the agent is too busy to decide now; the kubelet tries again".into()))
            }
            _ => Ok(Vec::new()),
        }
    }

    /// If `reply` is closed, the runtime has had the [`Self::fallback`], and what that refused has not happened.
    pub async fn act(
        &self,
        event: Event,
        subject: api::Subject,
        time: Duration,
        reply: oneshot::Sender<Answer>,
    ) {
        let unchanged = self.fallback(event, &subject).is_err().then(|| subject.clone());
        if reply.is_closed() && unchanged.is_some() {
            return;
        }
        let unheard = reply.send(self.event(event, subject, Instant::now() + time).await);
        let (Err(Ok(_)), Some(api::Subject { pod: Some(pod), container: Some(container), .. })) =
            (unheard, unchanged)
        else {
            return;
        };
        if event == Event::CreateContainer {
            return self.with_pods(move |pods, ledger| pods.stopped(ledger, &container.id)).await;
        }
        // It is still on the CPUs that it had.
        let Reading { sandbox, sighting, .. } =
            self.read(pod, container, Instant::now() + time).await;
        let restore = move |engine: &mut Engine| {
            if engine.pods().is_some_and(|pods| pods.owner(&sighting.id).is_some()) {
                engine.adopt_container(&sandbox, sighting, false);
            }
        };
        self.engine.call(restore).await;
    }

    async fn event(&self, event: Event, subject: api::Subject, deadline: Instant) -> Answer {
        let (pod, mut container) =
            (subject.pod.unwrap_or_default(), subject.container.unwrap_or_default());
        let id = container.id.clone();
        match event {
            Event::RunPodSandbox => {
                self.with_pods(move |pods, ledger| pods.sandbox_runs(ledger, &sandbox(&pod))).await
            }
            Event::StopPodSandbox | Event::RemovePodSandbox => {
                self.with_pods(move |pods, ledger| pods.sandbox_stopped(ledger, &pod.id)).await;
            }
            Event::CreateContainer => {
                let reading = self.read(pod, container, deadline).await;
                let (own, others) = self.ask(Occasion::Create, reading, deadline).await?;
                let linux =
                    own.map(|pin| api::LinuxAdjustment { resources: Some(resources(&pin)) });
                let adjust = linux.map(|linux| api::Adjustment { linux: Some(linux) });
                return Ok(api::Created { adjust, update: updates(others) }.encode_to_vec());
            }
            // It must not fail: that would fail the pod for good.
            Event::StartContainer => {
                let cgroup = cgroup_of(&container);
                if !self.with_pods(move |pods, ledger| pods.started(ledger, &id, cgroup)).await {
                    let Reading { sandbox, sighting, .. } =
                        self.read(pod, container, deadline).await;
                    self.engine
                        .call(move |engine| engine.adopt_container(&sandbox, sighting, true))
                        .await;
                }
            }
            Event::UpdateContainer => {
                // An update has only what changes.
                let update = subject.resources.unwrap_or_default();
                let before = container.linux.as_ref().and_then(|it| limit(it.resources.as_ref()?));
                if let Some(growth) =
                    before.zip(limit(&update)).filter(|(before, after)| after > before)
                {
                    let id = id.clone();
                    let crowded =
                        self.with_pods(move |pods, ledger| pods.crowded(ledger, &id, growth));
                    crowded.await.map_or(Ok(()), |why| Err(refusal(why)))?;
                }
                let new = update.cpu.unwrap_or_default();
                let old = container
                    .linux
                    .get_or_insert_default()
                    .resources
                    .get_or_insert_default()
                    .cpu
                    .get_or_insert_default();
                // A kubelet that has forgotten a pod updates it as if it asked for no CPU, which is no resize.
                let limited = new.quota.is_some_and(|quota| quota.value > 0);
                old.shares = new
                    .shares
                    .filter(|shares| shares.value > LEAST_SHARES || (limited && shares.value > 0))
                    .or(old.shares);
                // The kubelet also updates containers that have just exited.
                let known = id.clone();
                if (new.cpus.is_empty() && self.mode != Mode::Manage)
                    || !self.with_pods(move |pods, _| pods.owner(&known).is_some()).await
                {
                    return Ok(Vec::new());
                }
                old.cpus = new.cpus;
                let reading = self.read(pod, container, deadline).await;
                let (own, mut all) = self.ask(Occasion::Update, reading, deadline).await?;
                all.extend(own.map(|pin| (id, pin)));
                return Ok(api::Updates { update: updates(all), more: false }.encode_to_vec());
            }
            Event::PostUpdateContainer => {
                self.with_pods(move |pods, ledger| pods.updated(ledger, &id)).await
            }
            Event::StopContainer | Event::RemoveContainer => {
                self.with_pods(move |pods, ledger| pods.stopped(ledger, &id)).await;
                if event == Event::StopContainer {
                    let update =
                        updates(self.with_pods(|pods, ledger| pods.take_moves(ledger, "")).await);
                    return Ok(api::Updates { update, more: false }.encode_to_vec());
                }
            }
            Event::Unknown | Event::ValidateContainerAdjustment => {}
        }
        Ok(Vec::new())
    }

    /// The CPUs to give the container if not those that it asks for, and the others to move.
    async fn ask(
        &self,
        occasion: Occasion,
        reading: Reading,
        deadline: Instant,
    ) -> Result<(Option<Pin>, Moves), api::Status> {
        loop {
            let (Reading { sandbox, sighting, .. }, patient) =
                (reading.clone(), Instant::now() < deadline);
            match self
                .engine
                .call(move |engine| engine.gate(occasion, &sandbox, sighting, patient))
                .await
                .flatten()
            {
                Some(Verdict::Admit { pin, moves }) => return Ok((pin, moves)),
                Some(Verdict::Refuse(why)) => return Err(refusal(why)),
                Some(Verdict::Checking(mut news)) => {
                    drop(timeout_at(deadline, news.changed()).await)
                }
                // The agent is stopping. What an absent agent means is the runtime's to decide.
                None => std::future::pending().await,
            }
        }
    }
}

pub fn refusal(why: String) -> api::Status {
    api::Status {
        code: UNKNOWN,
        message: format!("holdover: {}", clip(&printable(why), MAX_REFUSAL_CHARS)),
    }
}

fn resources(Pin { cpus, mems, exclusive }: &Pin) -> api::Resources {
    let cpu = api::Cpu {
        shares: None,
        quota: exclusive.then_some(api::Signed { value: NO_QUOTA }),
        cpus: cpus.to_string(),
        mems: crate::linux::topology::list(mems),
    };
    api::Resources { cpu: Some(cpu), ..api::Resources::default() }
}

fn updates(moves: Moves) -> Vec<api::Update> {
    let update = |(container_id, pin)| {
        let linux = Some(api::LinuxUpdate { resources: Some(resources(&pin)) });
        // It may have exited meanwhile, which is no reason to fail another.
        api::Update { container_id, linux, ignore_failure: true }
    };
    moves.into_iter().map(update).collect()
}
