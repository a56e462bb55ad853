//! The runtime's pods and containers, kept up from its calls. The runtime lists them only for a new connection.

use std::collections::{BTreeMap, BTreeSet};

use prost::{DecodeError, Message};

use super::call::Call;
use crate::kubernetes::nri::api::{self, Event, State};

#[derive(Default)]
pub struct List {
    pods: BTreeMap<String, Vec<u8>>,
    containers: BTreeMap<String, Container>,
    /// The ids of those that may be yet to start.
    created: BTreeSet<String>,
}

struct Container {
    pod: String,
    name: String,
    /// As the runtime last sent it.
    sent: Vec<u8>,
    /// What has changed since. In protobuf, a field that is appended replaces the earlier one.
    changes: api::Container,
}

impl List {
    /// Adds a `Synchronize`. Returns whether another part follows.
    pub fn extend(&mut self, part: &[u8]) -> Result<bool, DecodeError> {
        let part = api::RawSynchronize::decode(part)?;
        for pod in part.pods {
            self.pods.insert(api::Pod::decode(&pod[..])?.id, pod);
        }
        for sent in part.containers {
            let container = api::Container::decode(&sent[..])?;
            self.insert(&container, sent, container.state());
        }
        Ok(part.more)
    }

    /// The number of pods or of containers, whichever is larger.
    pub fn len(&self) -> usize {
        self.pods.len().max(self.containers.len())
    }

    /// As one `Synchronize`.
    pub fn encode(&self) -> Vec<u8> {
        let current =
            |known: &Container| [&known.sent[..], &known.changes.encode_to_vec()].concat();
        let pods = self.pods.values().cloned().collect();
        let containers = self.containers.values().map(current).collect();
        api::RawSynchronize { pods, containers, more: false }.encode_to_vec()
    }

    /// Does what the runtime does after a call that has succeeded with this reply.
    pub fn apply(&mut self, Call { event, raw, subject, .. }: Call, reply: &[u8]) {
        let pod = subject.pod.unwrap_or_default().id;
        let container = subject.container.unwrap_or_default();
        match event {
            Event::RunPodSandbox => drop(self.pods.insert(pod, raw.pod)),
            Event::StopPodSandbox | Event::RemovePodSandbox => {
                self.pods.remove(&pod);
                self.containers.retain(|_, known| known.pod != pod);
            }
            Event::CreateContainer => {
                // CRI-O does not say when another plugin has failed an earlier try.
                self.created.retain(|id| {
                    let known = self
                        .containers
                        .get(id)
                        .filter(|known| known.changes.state() == State::Created);
                    let is_earlier_try =
                        known.map(|known| known.pod == pod && known.name == container.name);
                    if is_earlier_try == Some(true) {
                        self.containers.remove(id);
                    }
                    is_earlier_try == Some(false)
                });
                self.pods.insert(pod, raw.pod);
                self.insert(&container, raw.container, State::Created);
                let api::Created { adjust, update } = Message::decode(reply).unwrap_or_default();
                self.change(&container.id, adjust.and_then(|adjust| adjust.linux?.resources));
                self.update(update);
            }
            Event::StartContainer => {
                self.pods.insert(pod, raw.pod);
                self.insert(&container, raw.container, State::Running);
            }
            Event::UpdateContainer => {
                self.change(&container.id, subject.resources);
                self.update(api::Updates::decode(reply).unwrap_or_default().update);
            }
            Event::StopContainer | Event::RemoveContainer => {
                self.containers.remove(&container.id);
                self.update(api::Updates::decode(reply).unwrap_or_default().update);
            }
            Event::PostUpdateContainer | Event::ValidateContainerAdjustment | Event::Unknown => {}
        }
    }

    fn insert(&mut self, container: &api::Container, sent: Vec<u8>, state: State) {
        self.created.extend((state == State::Created).then(|| container.id.clone()));
        if state != State::Stopped {
            let (pod, name) = (container.pod_sandbox_id.clone(), container.name.clone());
            let changes = api::Container { state: state.into(), ..api::Container::default() };
            self.containers.insert(container.id.clone(), Container { pod, name, sent, changes });
        }
    }

    fn update(&mut self, updates: Vec<api::Update>) {
        for api::Update { container_id, linux, .. } in updates {
            self.change(&container_id, linux.and_then(|linux| linux.resources));
        }
    }

    fn change(&mut self, id: &str, new: Option<api::Resources>) {
        let (Some(known), Some(new)) = (self.containers.get_mut(id), new) else { return };
        // The lists in it would be added to, and no update changes those.
        let new = api::Resources { cpu: new.cpu, memory: new.memory, ..api::Resources::default() };
        let resources =
            known.changes.linux.get_or_insert_default().resources.get_or_insert_default();
        let _ = resources.merge(&new.encode_to_vec()[..]);
    }
}
