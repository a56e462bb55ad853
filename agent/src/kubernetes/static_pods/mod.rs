//! Has the kubelet try again a static pod that it has rejected, which by itself it never does.
//!
//! Such a pod has no sandbox and mostly no mirror pod. Only an Event says that it was rejected.

mod manifest;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::ListParams;
use resource_manager::pods::Sandbox;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::info;

use self::manifest::Manifest;
use super::apiserver::client::{Error, request};
use super::apiserver::{Notice, Objects};
use super::{Health, Pods, kubelet};
use crate::config::Kubernetes;
use crate::engine::Handle;
use crate::linux::hierarchy::Hierarchy;
use crate::linux::{self, During, host};
use crate::util::deadline::{Kind, run_with_deadline};

const PROBLEM: &str = "rejected static pods are not retried";
/// Between two listings of the directories.
const PERIOD: Duration = Duration::from_secs(10);
/// The kubelet forgets a rejection at its first housekeeping without the pod, which it does every 2 s.
const ABSENCE: Duration = Duration::from_secs(5);
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_secs(20))
    .without_max_times();
/// Between two searches for the rejection of a pod that is not running. The API server has no cache of Events.
const SEARCHES: ExponentialBuilder = RETRIES.with_max_delay(Duration::from_secs(600));
const EVENT_PERIOD: Duration = Duration::from_secs(600);
/// The reasons for a rejection that can pass with no change to the pod or the kubelet, besides `OutOf` anything.
const PASSING: [&str; 7] = [
    "InvalidNodeInfo",
    "NodeAffinity",
    "NodePorts",
    "NodeShutdown",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
    "VolumeAttachmentLimitExceeded",
];

/// A static pod that is not running.
struct Idle {
    manifest: Manifest,
    rejection: Option<Rejection>,
    /// It must be offered first. Withdrawing it again would start the pod and kill it at once.
    may_be_withdrawn: bool,
    pauses: ExponentialBackoff,
    due: Instant,
    /// When it last had an Event of ours.
    told: Option<Instant>,
}

impl Idle {
    async fn offer(&mut self) -> Result<(), Error> {
        let path = self.manifest.path.clone();
        on_disk(move || manifest::offer(&path)).await.map(|()| self.may_be_withdrawn = false)
    }
}

struct Rejection {
    uid: String,
    reason: String,
}

pub struct StaticPods<'a> {
    pub config: &'a Kubernetes,
    pub objects: &'a Objects,
    pub engine: &'a Handle,
    pub notices: &'a mpsc::Sender<Notice>,
    pub health: &'a Health,
}

impl StaticPods<'_> {
    pub async fn serve(&self) -> Infallible {
        let mut idle = BTreeMap::<PathBuf, Idle>::new();
        if self.config.static_pod_dirs.is_empty() {
            return std::future::pending().await;
        }
        loop {
            let next = idle.values().map(|pod| pod.due).fold(Instant::now() + PERIOD, Ord::min);
            sleep_until(next).await;
            let manifests = self.not_running().await;
            idle.retain(|_, pod| manifests.contains(&pod.manifest));
            for manifest in manifests {
                let (pauses, due) = (SEARCHES.build(), Instant::now());
                idle.entry(manifest.path.clone()).or_insert(Idle {
                    manifest,
                    rejection: None,
                    // An earlier agent may have left it so.
                    may_be_withdrawn: true,
                    pauses,
                    due,
                    told: None,
                });
            }
            let due = idle.values_mut().filter(|pod| pod.due <= Instant::now());
            let attempts = due.map(async |pod| {
                let outcome = self.attend(pod).await;
                pod.due = Instant::now() + pod.pauses.next().unwrap_or(PERIOD);
                outcome
            });
            let outcomes = futures_util::future::join_all(attempts).await;
            if idle.is_empty() || !outcomes.is_empty() {
                self.health.record(PROBLEM, &outcomes.into_iter().collect::<Result<(), _>>());
            }
        }
    }

    /// The manifests of which the agent knows no sandbox. None while it cannot know.
    async fn not_running(&self) -> Vec<Manifest> {
        let dirs = Vec::from_iter(self.config.static_pod_dirs.iter().map(|dir| dir.0.clone()));
        let list = move || Vec::from_iter(dirs.iter().flat_map(|dir| manifest::list(dir)));
        let mut manifests = run_with_deadline(Kind::Manifests, "", list).await.unwrap_or_default();
        if manifests.is_empty() || crate::util::lock(&self.health.gate).is_none() {
            return Vec::new();
        }
        let known = self.engine.query(|engine| {
            let records = engine.get::<Pods>().into_iter().flat_map(|pods| pods.manager.records());
            BTreeSet::from_iter(
                records
                    .filter(|(_, pod)| pod.sandbox.is_static)
                    .map(|(_, pod)| pod.sandbox.label()),
            )
        });
        let known = known.await;
        manifests.retain(|pod| {
            known.as_ref().is_some_and(|known| !known.contains(&self.sandbox(pod, "").label()))
        });
        manifests
    }

    async fn attend(&self, pod: &mut Idle) -> Result<(), Error> {
        // By now the kubelet may reject it for something that cannot pass.
        if pod.told.take_if(|at| at.elapsed() > EVENT_PERIOD).is_some() {
            (pod.rejection, pod.pauses) = (None, SEARCHES.build());
        }
        if pod.rejection.is_none() {
            pod.rejection = self.rejection(&pod.manifest).await?;
            if pod.rejection.is_some() {
                pod.pauses = RETRIES.build();
            }
        }
        let Some(Rejection { uid, reason }) = &pod.rejection else { return Ok(()) };
        if pod.may_be_withdrawn {
            return pod.offer().await;
        }
        let (sandbox, manifest) = (self.sandbox(&pod.manifest, uid), pod.manifest.clone());
        let (uid, dir) =
            (uid.clone(), host::path(self.config.kubelet_dir.0.join("pods").join(uid)));
        let withdraw = move || {
            let top = Hierarchy::discover()
                .map_err(std::io::Error::other)
                .during("read", "/proc/self/mountinfo")?
                .unified;
            // The kubelet makes both once it has admitted a pod. The directory stays when the pod has finished.
            let is_admitted = || {
                Ok(!kubelet::pod_cgroups(&top, &uid)?.is_empty()
                    || (manifest.can_finish && dir.exists()))
            };
            // Again at the last moment, since the copy waits for the disk.
            let is_still_rejected = || is_admitted().is_ok_and(|is_admitted| !is_admitted);
            is_admitted().and_then(|is_admitted| match is_admitted {
                true => Ok(false),
                false => manifest::withdraw(&manifest.path, is_still_rejected),
            })
        };
        let withdrawn = on_disk(withdraw).await;
        pod.may_be_withdrawn = !matches!(withdrawn, Ok(false));
        if !withdrawn? {
            return Ok(());
        }
        if pod.told.is_none() {
            pod.told = Some(Instant::now());
            let message = format!(
                "The kubelet has rejected this static pod ({reason}), and is made to try it again until it runs"
            );
            info!("{}: {message}", sandbox.label());
            let _ = self.notices.try_send(Notice::Warning(sandbox, "HoldoverRetrying", message));
        }
        sleep(ABSENCE).await;
        pod.offer().await
    }

    /// The kubelet's last word on a pod, if that is a rejection of this manifest for something that can pass.
    async fn rejection(&self, manifest: &Manifest) -> Result<Option<Rejection>, Error> {
        let Sandbox { namespace, name, .. } = self.sandbox(manifest, "");
        // The kubelet takes no other name, and these go into a path and a selector.
        let is_plain = |text: &str| {
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        };
        if !(is_plain(&namespace) && is_plain(&name)) {
            return Ok(None);
        }
        let selector = format!("involvedObject.kind=Pod,involvedObject.name={name},source=kubelet");
        let api = Api::<Event>::namespaced(self.objects.client.clone(), &namespace);
        let events = request(api.list(&ListParams::default().fields(&selector))).await?.items;
        let time =
            |event: &Event| event.last_timestamp.as_ref().map(|time| SystemTime::from(time.0));
        // An Event's time has whole seconds.
        let is_current = |event: &Event| {
            time(event).is_some_and(|at| at + Duration::from_secs(1) > manifest.modified)
        };
        let can_pass = |event: &Event| {
            event
                .reason
                .as_deref()
                .is_some_and(|reason| reason.starts_with("OutOf") || PASSING.contains(&reason))
        };
        // A pod that replaces another of its name can be rejected in the second in which that one is killed.
        let others = events.into_iter().filter(|event| event.reason.as_deref() != Some("Killing"));
        let last = others
            .max_by_key(|event| (time(event), !can_pass(event)))
            .filter(is_current)
            .filter(can_pass);
        Ok(last.and_then(|event| {
            Some(Rejection {
                uid: event.involved_object.uid.filter(|uid| is_plain(uid))?,
                reason: event.reason?,
            })
        }))
    }

    fn sandbox(&self, manifest: &Manifest, uid: &str) -> Sandbox {
        let (namespace, name) =
            (manifest.namespace.clone(), format!("{}-{}", manifest.name, self.objects.node));
        Sandbox { uid: uid.to_owned(), namespace, name, is_static: true, ..Sandbox::default() }
    }
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> linux::Result<T> + Send + 'static,
) -> Result<T, Error> {
    // They share the copy's name.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    Ok(run_with_deadline(Kind::Manifests, "", work).await.map_err(|_| Error::DiskHangs)??)
}
