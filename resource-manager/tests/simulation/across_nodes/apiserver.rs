//! The Leases, the requests for them that are under way, and what the API server knows of nodes.

use std::collections::BTreeMap;

use resource_manager::pods::{
    LeaseAnswer, LeaseEvent, LeaseRequest, OtherWriter, Writer, WriterState,
};

use super::Cluster;

pub struct ApiServer {
    /// By the pod's UID.
    pub leases: BTreeMap<String, Lease>,
    pub nodes: Vec<NodeObject>,
    pub requests: Vec<Request>,
    version: u32,
}

#[derive(Clone)]
pub struct Lease {
    pub writer: Writer,
    pub node: usize,
    pub boot: u32,
    version: u32,
    is_abandoned: bool,
}

#[derive(Clone, Default)]
pub struct NodeObject {
    pub boot: u32,
    pub is_out_of_service: bool,
    pub is_deleted: bool,
}

pub struct Request {
    pub node: usize,
    asked: LeaseRequest,
    stage: Stage,
    /// It has timed out, or its agent has died.
    pub is_given_up: bool,
}

/// Each stage is one call to the API server.
enum Stage {
    Sent,
    /// A deletion has read this version.
    Got(u32),
    Listed(Vec<Lease>),
    /// With whether each pod is forgotten.
    PodsRead(Vec<(Lease, bool)>),
    Done(LeaseAnswer),
}

impl ApiServer {
    pub fn new(nodes: usize) -> Self {
        Self {
            leases: BTreeMap::new(),
            nodes: vec![NodeObject::default(); nodes],
            requests: Vec::new(),
            version: 0,
        }
    }
}

impl Request {
    pub fn new(node: usize, asked: LeaseRequest) -> Self {
        Self { node, asked, stage: Stage::Sent, is_given_up: false }
    }
}

impl Cluster {
    pub fn serve_request(&mut self) {
        let Some(at) = self.rng.choice(0..self.api.requests.len()) else { return };
        let Request { node, is_given_up, .. } = self.api.requests[at];
        // What has been given up may be past the cut already.
        if self.nodes[node].is_cut_off && !is_given_up {
            return;
        }
        let Request { asked, stage, .. } = self.api.requests.swap_remove(at);
        if let Stage::Done(answer) = stage {
            return if !is_given_up {
                self.answer(node, &asked, answer)
            };
        }
        let version = self.api.version;
        let stage = self.next_stage(node, &asked, stage);
        if !is_given_up {
            self.api.requests.push(Request { node, asked, stage, is_given_up });
        } else if version != self.api.version {
            self.count("took effect after its failure");
        }
    }

    pub fn fail_request(&mut self) {
        let Some(request) = self.rng.choice(&mut self.api.requests) else { return };
        if !std::mem::replace(&mut request.is_given_up, true) {
            let (node, asked) = (request.node, request.asked.clone());
            self.answer(node, &asked, LeaseAnswer::Failed("it does not answer".into()));
        }
    }

    fn answer(&mut self, node: usize, asked: &LeaseRequest, answer: LeaseAnswer) {
        let said = match &answer {
            LeaseAnswer::Read(others) => {
                format!("Read{:?}", Vec::from_iter(others.iter().map(|other| &other.writer.uid)))
            }
            answer => format!("{answer:?}"),
        };
        trace!("n{node} hears for {}: {said}", asked.uid());
        self.tell(node, LeaseEvent::Answered(asked.uid().to_owned(), answer));
    }

    fn next_stage(&mut self, node: usize, asked: &LeaseRequest, stage: Stage) -> Stage {
        let (uid, boot) = (asked.uid(), self.nodes[node].boot);
        let stored = self.api.leases.get(uid).cloned();
        match (asked, stage) {
            (LeaseRequest::Write(_), _) if self.api.nodes[node].boot != boot => {
                Stage::Done(LeaseAnswer::Failed("the Node has the last boot's id".into()))
            }
            (LeaseRequest::Write(writer), _) => {
                let (version, is_abandoned) =
                    (self.api.version, stored.is_some_and(|old| old.is_abandoned));
                self.store(
                    uid,
                    Some(Lease { writer: writer.clone(), node, boot, version, is_abandoned }),
                );
                Stage::Done(LeaseAnswer::Written)
            }
            (LeaseRequest::Delete(_), stage) => match (stored, stage) {
                (None, _) => Stage::Done(LeaseAnswer::Deleted),
                (Some(lease), Stage::Got(version)) if lease.version == version => {
                    self.store(uid, None);
                    Stage::Done(LeaseAnswer::Deleted)
                }
                (Some(_), Stage::Got(_)) => {
                    Stage::Done(LeaseAnswer::Failed("it has changed".into()))
                }
                (Some(lease), _) => Stage::Got(lease.version),
            },
            (LeaseRequest::Read(_), Stage::Listed(leases)) => {
                let is_forgotten =
                    |lease: &Lease| self.pod(&lease.writer.uid).forgotten_at.is_some();
                Stage::PodsRead(
                    leases.iter().map(|lease| (lease.clone(), is_forgotten(lease))).collect(),
                )
            }
            (LeaseRequest::Read(_), Stage::PodsRead(leases)) => {
                let others = leases.into_iter().map(|(lease, is_forgotten)| {
                    let (state, node) = (self.state(&lease), format!("n{}", lease.node));
                    OtherWriter { writer: lease.writer, node, is_forgotten, state }
                });
                Stage::Done(LeaseAnswer::Read(others.collect()))
            }
            (LeaseRequest::Read(writer), _) => {
                let shares = |lease: &&Lease| {
                    writer.mounts.iter().any(|mount| lease.writer.has(&mount.volume))
                };
                let others = self.api.leases.values().filter(|lease| lease.node != node);
                Stage::Listed(others.filter(shares).cloned().collect())
            }
        }
    }

    fn state(&mut self, lease: &Lease) -> WriterState {
        let (state, outcome) = match &self.api.nodes[lease.node] {
            _ if lease.is_abandoned => {
                (WriterState::Abandoned(String::new()), "ended by an override")
            }
            NodeObject { is_deleted: true, .. } => {
                (WriterState::NodeDeleted, "ended by the Node's deletion")
            }
            NodeObject { is_out_of_service: true, .. } => {
                (WriterState::OutOfService, "ended by the taint")
            }
            NodeObject { boot, .. } if *boot != lease.boot => {
                (WriterState::Rebooted, "ended by a reboot")
            }
            _ => return WriterState::Held,
        };
        self.count(outcome);
        state
    }

    fn store(&mut self, uid: &str, new: Option<Lease>) {
        trace!("  The Lease of {uid} is {}", if new.is_some() { "written" } else { "deleted" });
        self.api.version += 1;
        let old = self.api.leases.remove(uid);
        for mount in old.iter().chain(&new).flat_map(|lease| &lease.writer.mounts) {
            for agent in self.nodes.iter_mut().filter_map(|node| node.agent.as_mut()) {
                if agent.pods.awaited_volumes().contains(&mount.volume) {
                    agent.news.push(LeaseEvent::Changed(mount.volume.clone()));
                }
            }
        }
        self.api.leases.extend(new.map(|lease| (uid.to_owned(), lease)));
    }

    /// The list arrives at some later step.
    pub fn list_leases(&mut self, node: usize) {
        let own = self.api.leases.values().filter(|lease| lease.node == node);
        let listed = LeaseEvent::Listed(own.map(|lease| lease.writer.clone()).collect());
        self.nodes[node].agent.iter_mut().for_each(|agent| agent.news.push(listed.clone()));
    }

    /// What an operator does about a node, once it is really off.
    pub fn give_up_on(&mut self, node: usize) {
        if self.nodes[node].is_on {
            return;
        }
        trace!("An operator gives up on n{node}");
        match self.rng.u8(..3) {
            0 => self.api.nodes[node].is_out_of_service = true,
            1 => self.api.nodes[node].is_deleted = true,
            _ => {
                let is_forgotten = |uid: &str| {
                    self.pods.iter().any(|pod| pod.uid == uid && pod.forgotten_at.is_some())
                };
                for (uid, lease) in
                    self.api.leases.iter_mut().filter(|(_, lease)| lease.node == node)
                {
                    lease.is_abandoned |= is_forgotten(uid);
                }
            }
        }
    }
}
