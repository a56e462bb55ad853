//! Nodes whose pods want the same network volumes, each with the shipped pod policy.
//!
//! Requests for Leases take several steps, fail, and take effect after they have failed. Agents die and lose their
//! state, and nodes are cut off from the API server, powered off and rebooted. The runtime fails closed.

mod apiserver;
mod checks;
mod kubelet;
mod node;

use std::time::Duration;

use fastrand::Rng;
use resource_manager::Moment;

use self::apiserver::ApiServer;
use self::kubelet::Pod;
use self::node::Node;
use crate::Counts;
use crate::schedule::Schedule;

const MAX_PODS: usize = 16;
/// Each is named after its access mode, and so is its volume.
const CLAIMS: [&str; 2] = ["ReadWriteOnce", "ReadWriteOncePod"];

pub const OUTCOMES: [&str; 12] = [
    "admitted at the first call",
    "admitted beside a live writer",
    "refused for a forgotten writer",
    "refused for a live writer",
    "refused without a Lease",
    "two raced",
    "took effect after its failure",
    "state lost under a writer",
    "ended by a reboot",
    "ended by the taint",
    "ended by the Node's deletion",
    "ended by an override",
];

struct Cluster {
    rng: Rng,
    now: Moment,
    step: u32,
    has_faults: bool,
    api: ApiServer,
    nodes: Vec<Node>,
    pods: Vec<Pod>,
    counts: Counts,
}

pub fn run(schedule: &Schedule) -> Counts {
    // A few schedules have enough nodes for a crowd of waiters.
    let count = if schedule.seed % 100 == 1 { 12 } else { 3 };
    let mut cluster = Cluster {
        rng: Rng::with_seed(schedule.seed),
        now: Moment::default(),
        step: 0,
        has_faults: !schedule.seed.is_multiple_of(4),
        api: ApiServer::new(count),
        nodes: (0..count).map(|_| Node::new()).collect(),
        pods: Vec::new(),
        counts: Counts::new(),
    };
    for node in 0..count {
        cluster.start_agent(node);
        cluster.synchronize(node);
    }
    for seed in &schedule.steps {
        cluster.rng.seed(*seed);
        cluster.disturb();
        for _ in 0..cluster.rng.u8(..12) {
            cluster.advance();
        }
    }
    cluster.rng.seed(schedule.seed);
    cluster.check_liveness();
    cluster.counts
}

impl Cluster {
    /// Something that a user, an operator or a fault does.
    fn disturb(&mut self) -> Option<()> {
        let (node, pod) = (self.rng.usize(..self.nodes.len()), self.rng.choice(0..self.pods.len()));
        match self.rng.u8(..40) {
            0..4 if self.pods.len() >= MAX_PODS => {}
            0..3 => self.add_pod(node),
            3 => (0..self.nodes.len()).for_each(|node| self.add_pod(node)),
            4..7 => self.force_delete(pod?),
            7 => self.delete(pod?),
            8..11 => self.exit(pod?),
            11 => self.pass(Duration::from_secs(11)),
            12..15 => self.nodes[node].is_cut_off = false,
            _ if !self.has_faults => {}
            15 => {
                trace!("n{node} is cut off");
                self.nodes[node].is_cut_off = true;
            }
            16 => self.kill_agent(node, false),
            17 => self.kill_agent(node, true),
            18 => self.nodes[node].kernel.borrow_mut().writes_left = Some(self.rng.u32(..4)),
            19..23 => self.fail_request(),
            23 => self.stop_container(pod?),
            24 if self.rng.bool() => self.power_off(node),
            25 => self.power_on(node),
            26 | 27 => self.give_up_on(node),
            _ => {}
        }
        Some(())
    }

    /// One step of an agent, a kubelet or the API server, or some time.
    fn advance(&mut self) {
        self.step += 1;
        self.pass(Duration::from_millis(1));
        let node = self.rng.usize(..self.nodes.len());
        match self.rng.u8(..16) {
            0..6 => self.serve_request(),
            6..11 => self.inform_agent(node),
            11..15 => self.sync_a_pod(),
            _ => {
                let span = Duration::from_millis(self.rng.u64(..400));
                self.pass(span);
            }
        }
        self.check_leases();
    }

    fn pass(&mut self, span: Duration) {
        self.now = self.now + span;
        for node in 0..self.nodes.len() {
            self.nodes[node].kernel.borrow_mut().now = self.now;
            self.fire_timers(node);
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }
}
