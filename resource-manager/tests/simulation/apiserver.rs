//! The API server, and the agent's watch on it. The watch lags, breaks and relists.

use std::collections::BTreeMap;
use std::time::Duration;

use resource_manager::pods::{ApiEvent, ApiPod, Claim, WatchFailure};

use crate::pod::Pod;
use crate::world::{Feature, World};

#[derive(Default)]
pub struct ApiServer {
    /// By the UID that the runtime knows.
    objects: BTreeMap<String, ApiPod>,
    /// A resource version is a length of this.
    log: Vec<ApiEvent>,
    /// Versions before this have expired.
    oldest: usize,
}

impl ApiServer {
    pub fn apply(&mut self, pod: &Pod) {
        let uid = &pod.sandbox.uid;
        let mirrors = pod.sandbox.is_static.then(|| uid.clone());
        let object = ApiPod {
            uid: if mirrors.is_some() { format!("mirror-{}", pod.sandbox.id) } else { uid.clone() },
            deleting: pod.deleted_at.map(|_| Duration::from_secs(30)),
            mirrors,
            spec: pod.spec(),
        };
        self.objects.insert(uid.clone(), object.clone());
        self.log.push(ApiEvent::Applied(object));
    }

    pub fn remove(&mut self, uid: &str) {
        self.log.extend(self.objects.remove(uid).map(ApiEvent::Deleted));
    }

    pub fn has(&self, uid: &str) -> bool {
        self.objects.contains_key(uid)
    }

    pub fn compact(&mut self) {
        self.oldest = self.log.len();
    }
}

impl World {
    pub fn is_watch_caught_up(&self) -> bool {
        let latest = self.api.log.len().to_string();
        self.agent.as_ref().is_some_and(|agent| {
            agent.reflector.version() == Some(&latest) && agent.claims.is_empty()
        })
    }

    /// Takes the watch one step on.
    pub fn follow_watch(&mut self) {
        let fails = self.strikes(Feature::WatchFailures, 6);
        let now = self.kernel().now;
        let Some(agent) = &mut self.agent else { return };
        let Some(version) = agent.reflector.version().map(|text| text.parse::<usize>().unwrap())
        else {
            let Some((event, version, step)) = agent.listing.take() else {
                let pods = self.api.objects.values().cloned().collect();
                agent.listing = Some((ApiEvent::Listed(now, pods), self.api.log.len(), self.step));
                return;
            };
            trace!("The list of step {step} arrives");
            agent.reflector.advance(Some(version.to_string()));
            // It shows nothing of a pod that the agent heard of later, or while it knows of no other pod.
            let knows_node = agent.pods.records().any(|(_, record)| record.sandbox.uid == "u0");
            let is_shown = |pod: &Pod| {
                knows_node
                    && pod.deleted_at.is_some_and(|at| at < step)
                    && pod.asked_at.is_some_and(|at| at < step)
                    && pod.ungated_at.is_none()
            };
            return self.deliver(event, is_shown);
        };
        if fails || version < self.api.oldest {
            let failures =
                [WatchFailure::Transport, WatchFailure::Status(429), WatchFailure::Status(504)];
            let failure =
                self.rng.choice(failures).filter(|_| fails).unwrap_or(WatchFailure::Status(410));
            trace!("The watch fails: {failure:?}");
            return agent.reflector.on_failure(failure);
        }
        let Some(event) = self.api.log.get(version).cloned() else { return };
        agent.reflector.advance(Some((version + 1).to_string()));
        let (ApiEvent::Applied(object) | ApiEvent::Deleted(object)) = &event else {
            unreachable!()
        };
        let is_deletion = object.deleting.is_some() || matches!(event, ApiEvent::Deleted(_));
        let uid = object.uid.clone();
        trace!("The watch shows {uid}{}", if is_deletion { " deleted" } else { "" });
        self.deliver(event, |pod| is_deletion && pod.sandbox.uid == uid);
    }

    fn deliver(&mut self, event: ApiEvent, shows_deleted: impl Fn(&Pod) -> bool) {
        self.with_pods(|pods, ledger| pods.on_api_event(ledger, event));
        if self.agent.is_some() {
            for pod in self.pods.iter_mut().filter(|pod| shows_deleted(pod)) {
                pod.shown_at.get_or_insert(self.step);
            }
        }
    }

    /// A claim is named after its volume, and that after its access mode.
    pub fn read_claim(&mut self) {
        let Some(name) = self.agent.as_mut().and_then(|agent| agent.claims.pop_first()) else {
            return;
        };
        trace!("The claim {} is read", name.name);
        let access_modes = vec![name.name.clone()];
        let claim = Claim { volume: Some(name.name.clone()), access_modes, ..Claim::default() };
        self.deliver(ApiEvent::Claim(name, claim), |_| false);
    }
}
