//! What must hold across nodes, judged by the kernels and not by any agent.

use std::time::Duration;

use resource_manager::pods::Refusal;

use super::kubelet::Pod;
use super::{CLAIMS, Cluster};

const ONCE: &str = CLAIMS[0];
const ONCE_POD: &str = CLAIMS[1];
/// Far more steps than it takes for all to settle.
const MAX_STEPS: u32 = 20_000;

impl Cluster {
    /// The other pods that have this claim of `pod`'s, and may be writing.
    fn writers<'a>(&'a self, pod: &'a Pod, claim: &'a str) -> impl Iterator<Item = &'a Pod> {
        let others = self
            .pods
            .iter()
            .filter(move |other| other.uid != pod.uid && pod.claims.contains(&claim));
        others.filter(move |other| other.claims.contains(&claim) && other.may_write(&self.nodes))
    }

    pub fn check_admission(&mut self, index: usize, is_first_call: bool) {
        let pod = &self.pods[index];
        let elsewhere = |claim| self.writers(pod, claim).filter(|other| other.node != pod.node);
        if let Some(other) = elsewhere(ONCE_POD).next() {
            panic!("{} and {} both write to an exclusive volume", pod.uid, other.uid);
        }
        // A pod that came later, and was live when this one was first asked about, shared the volume with it.
        let was_holdover = |other: &&Pod| {
            other.admitted_at.is_some_and(|at| at < pod.created_at)
                && other.forgotten_at.is_some_and(|at| Some(at) < pod.asked_at)
        };
        if let Some(other) = elsewhere(ONCE).find(was_holdover) {
            panic!("{} starts beside the holdover {}", pod.uid, other.uid);
        }
        if elsewhere(ONCE).any(|other| other.forgotten_at.is_none()) {
            self.count("admitted beside a live writer");
        }
        if is_first_call {
            self.count("admitted at the first call");
        }
        self.pods[index].admitted_at.get_or_insert(self.step);
    }

    pub fn on_refusal(&mut self, container: &str, refusal: &Refusal) {
        let others = refusal.other_writers();
        let outcome = match refusal {
            Refusal::NoLease(_) => "refused without a Lease",
            Refusal::OtherNode(..) if others.iter().any(|other| other.is_forgotten) => {
                "refused for a forgotten writer"
            }
            Refusal::OtherNode(..) => "refused for a live writer",
            _ => "refused by its own node",
        };
        trace!("{container} is {outcome}");
        self.count(outcome);
        if let Refusal::OtherNode(writer, _) = refusal {
            let is_rival = |uid: &str| {
                !self.pod(uid).is_terminating
                    && self.pod(uid).admitted_at.is_none()
                    && !self.api.leases.contains_key(uid)
            };
            if is_rival(&writer.uid) && others.iter().all(|other| is_rival(&other.writer.uid)) {
                self.count("two raced");
            }
            let is_cause = |other: &Pod| {
                other.forgotten_at.is_some()
                    || (writer.has(ONCE_POD) && other.claims.contains(&ONCE_POD))
            };
            assert!(
                others.iter().all(|other| is_cause(self.pod(&other.writer.uid))),
                "{container} waits for a live sharer"
            );
        }
    }

    /// Whoever may be writing has a Lease of this boot's.
    pub fn check_leases(&self) {
        for pod in self.pods.iter().filter(|pod| pod.may_write(&self.nodes)) {
            let boot = self.api.leases.get(&pod.uid).map(|lease| lease.boot);
            assert_eq!(
                boot,
                Some(self.nodes[pod.node].boot),
                "{} may be writing, and has no Lease",
                pod.uid
            );
        }
    }

    /// With no more faults, and no retry but those that an agent asks for, each pod has its turn and no Lease is left.
    pub fn check_liveness(&mut self) {
        trace!("The faults end");
        self.has_faults = false;
        for node in 0..self.nodes.len() {
            self.nodes[node].is_cut_off = false;
            self.nodes[node].kernel.borrow_mut().writes_left = None;
            self.power_on(node);
        }
        loop {
            for pod in 0..self.pods.len() {
                if self.pods[pod].is_terminating || !self.nodes[self.pods[pod].node].is_on {
                    self.force_delete(pod);
                    self.exit(pod);
                }
            }
            let is_served = |this: &Self, pod: &Pod| {
                pod.is_running() || this.writers(pod, ONCE_POD).any(Pod::is_running)
            };
            let waiter = |this: &Self| {
                this.pods
                    .iter()
                    .find(|pod| !pod.is_terminating && !is_served(this, pod))
                    .map(|pod| pod.uid.clone())
            };
            self.settle(|this| Some(format!("{} waits without a cause", waiter(this)?)));
            let running: Vec<_> =
                (0..self.pods.len()).filter(|pod| self.pods[*pod].is_running()).collect();
            if running.is_empty() {
                break;
            }
            running.into_iter().for_each(|pod| self.force_delete(pod));
        }
        self.settle(|this| {
            let (uid, _) =
                this.api.leases.iter().find(|(_, lease)| this.nodes[lease.node].is_on)?;
            Some(format!("the Lease of {uid} is left"))
        });
    }

    /// Goes on until there is no `problem`.
    fn settle(&mut self, problem: impl Fn(&Self) -> Option<String>) {
        for step in 1..MAX_STEPS {
            if problem(self).is_none() {
                return;
            }
            self.advance();
            // An agent lists its Leases again some time after each failure.
            if step % 500 == 0 {
                self.pass(Duration::from_secs(5));
                (0..self.nodes.len()).for_each(|node| self.list_leases(node));
            }
        }
        panic!("{}", problem(self).unwrap_or_default());
    }
}
