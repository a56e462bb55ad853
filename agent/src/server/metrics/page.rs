//! The metrics. They are made from `status` at each scrape, so the two never disagree.

use holdover_api::Named;
use holdover_api::v1::{Kubernetes, Phase, Source, Stage};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use crate::engine::Engine;
use crate::explain::Viewer;
use crate::kubernetes::Pods;
use crate::linux::now;
use crate::server::grpc::Service;

type Labels = Vec<(&'static str, String)>;

const PHASES: [Phase; 5] =
    [Phase::Waiting, Phase::Reserved, Phase::Running, Phase::Draining, Phase::Resetting];

/// `None` if the agent is stopping.
pub async fn render(agent: &Service) -> Option<String> {
    // Anybody who can reach the port can ask, and a page costs as much as there are holds.
    static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);
    let _turn = ONE_AT_A_TIME.acquire().await;
    let (status, views) = agent.snapshot(Viewer::ROOT).await.ok()?;
    let read = |engine: &Engine| {
        // The ledger does not know of a pod's wait for another node.
        let pods =
            engine.get::<Pods>().into_iter().flat_map(|pods| pods.manager.waiters(engine.ledger()));
        let waits = engine.waits();
        let oldest = pods.map(|waiter| now().since(waiter.since)).fold(waits.oldest(), Ord::max);
        (oldest, waits.ended.clone(), waits.given_up)
    };
    let (oldest_wait, waits, given_up) = agent.engine.query(read).await?;
    let holds = || views.iter().map(|view| &view.hold);
    let mut page = Page(Registry::with_prefix("holdover"));

    let count = |phase| holds().filter(|hold| hold.phase() == phase).count();
    let by_phase = PHASES.map(|phase| (vec![("phase", phase.word())], count(phase)));
    page.gauges("holds", "Unfinished jobs and pods", by_phase);
    let stuck = holds().filter(|hold| matches!(hold.stage(), Stage::Stuck | Stage::Leaked));
    page.gauge("stuck_holds", "Holds that have drained for too long", stuck.count() as f64);
    let drains =
        holds().filter(|hold| !matches!(hold.stage(), Stage::Unspecified | Stage::Abandoned));
    let oldest_drain = drains.map(|hold| hold.phase_age_ms).max().unwrap_or(0);
    page.gauge("oldest_drain_seconds", "Age of the oldest drain", seconds(oldest_drain));
    page.gauge("oldest_wait_seconds", "Age of the oldest wait", oldest_wait.as_secs_f64());
    page.0.register("wait_seconds", "Waits that ended in a grant", waits);
    page.counter("waits_given_up", "Waits that ran out", given_up);

    let evidence = status.evidence.unwrap_or_default();
    let levels = |kind: &str, used, fallback| {
        let labels = |source: Source| vec![("kind", kind.to_owned()), ("source", source.word())];
        [Source::Ebpf, fallback].map(|source| (labels(source), usize::from(source == used)))
    };
    let tasks = levels("tasks", evidence.tasks(), Source::Cgroupfs);
    let files = levels("files", evidence.files(), Source::Procfs);
    page.gauges("evidence", "1 for the source of each kind of evidence", [tasks, files].concat());
    page.counter("lost_events", "Kernel events that were dropped", evidence.lost_events);
    let caveats = status.caveats.len() as f64;
    page.gauge("caveats", "Ways in which the guarantee is weaker than the full one", caveats);
    let mode = status.kubernetes.as_ref().map(|pods| pods.mode.clone()).unwrap_or_default();
    let info = vec![("version", status.version), ("kubernetes", mode)];
    page.gauges("agent_info", "Always 1", [(info, 1)]);
    if let Some(status) = status.kubernetes {
        page.kubernetes(status);
    }

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &page.0).ok().map(|()| text)
}

struct Page(Registry);

impl Page {
    fn kubernetes(&mut self, status: Kubernetes) {
        let mut flag = |name, help, value| self.gauge(name, help, u8::from(value).into());
        let Kubernetes { gate_connected: is_up, fails_closed: is_closed, .. } = status;
        flag("gate_connected", "1 while the runtime asks before it creates a container", is_up);
        flag(
            "gate_fails_closed",
            "1 if the runtime refuses containers while the supervisor is down too",
            is_closed,
        );
        flag("api_connected", "1 while the watch on the node's pods is on", status.api_connected);
        self.counter(
            "agent_restarts",
            "Starts of the agent after a crash or a hang",
            status.restarts,
        );
        let (stopped, seen) = (status.overlaps_stopped, status.overlaps_seen);
        self.counter("overlaps_stopped", "Waits of a pod for what was in use", stopped);
        self.counter("overlaps_seen", "Pods that went ahead on what another still had", seen);
        let time = ConstCounter::new(seconds(status.overlap_ms));
        self.0.register("overlap_seconds", "How long those overlaps have lasted", time);
        let family = Family::<Labels, Counter>::default();
        for (reason, count) in status.unguarded {
            family.get_or_create(&vec![("reason", reason)]).inc_by(count);
        }
        let help = "Containers with something that could not be guarded";
        self.0.register("unguarded_containers", help, family);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, all: impl IntoIterator<Item = (Labels, usize)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in all {
            family.get_or_create(&labels).set(value as i64);
        }
        self.0.register(name, help, family);
    }
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}
