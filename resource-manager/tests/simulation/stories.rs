//! Cases that random steps do not reach, in the same world and under the same checks.

use std::time::Duration;

use resource_manager::Grant;
use resource_manager::pods::Mode;

use crate::pod::{Declared, Ending, Pod};
use crate::world::{World, device};

impl World {
    /// A node in `guard` mode, with no faults, whose runtime fails open and is sent no updates.
    fn quiet() -> Self {
        let mut world = Self {
            mode: Mode::Guard,
            fails_closed: false,
            has_supervisor: false,
            is_crio: true,
            features: Vec::new(),
            ..Self::new(0)
        };
        world.add_own_pod();
        world.start_agent();
        world.deliver_all();
        world
    }

    /// Adds a pod with one container, which starts unless it is refused.
    fn try_pod(&mut self, name: &str, claims: Grant) -> usize {
        let count = Some(claims.cpus.len()).filter(|count| *count > 0);
        let pod = Pod {
            sandbox: self.sandbox("default", name.into()),
            declared: vec![Declared { name: "main", count, memory: 0, claims }],
            created_at: self.step,
            ..Pod::default()
        };
        self.api.apply(&pod);
        self.pods.push(pod);
        let index = self.pods.len() - 1;
        self.try_start(index);
        index
    }

    fn try_start(&mut self, pod: usize) -> bool {
        self.sync_pod(pod) && self.sync_pod(pod)
    }

    fn force_delete(&mut self, pod: usize) {
        self.end_pod(pod, Ending::ForceDeleted);
        self.deliver_all();
    }
}

#[test]
fn a_container_that_has_met_the_fence_waits_when_it_restarts() {
    let mut world = World::quiet();
    let claims = Grant { devices: vec![device(0)], ..Grant::default() };
    let holdover = world.try_pod("a", claims.clone());
    world.force_delete(holdover);
    world.disconnect();
    let newcomer = world.try_pod("b", claims);
    world.deliver_all();
    assert_eq!(world.closed_to(&world.pods[newcomer]).count(), 1);

    world.end_tasks(newcomer, 0);
    world.stop_container(newcomer, 0);
    assert!(!world.try_start(newcomer));
    world.end_tasks(holdover, 0);
    world.deliver_all();
    assert!(!world.pods[newcomer].awaits_retry, "the kubelet is not told to try again");
    assert!(world.try_start(newcomer));
}

#[test]
fn a_deleted_pod_is_moved_again_after_systemd_has_put_it_back() {
    let mut world = World::quiet();
    let shared = world.try_pod("shared", Grant::default());
    world.force_delete(shared);
    world.try_pod("exclusive", Grant { cpus: "1".parse().unwrap(), ..Grant::default() });
    let is_on_it = |world: &World| {
        world.kernel().cgroups[&world.pods[shared].containers[0].cgroup].cpus.contains(1)
    };
    assert!(!is_on_it(&world));
    world.set_cpus(shared, 0, None);
    assert!(is_on_it(&world));
    world.pass(Duration::from_secs(5));
    world.fire_timers();
    assert!(!is_on_it(&world));
}

#[test]
fn a_pod_that_ended_while_the_agent_was_down_is_no_overlap_before_the_runtime_lists() {
    let mut world = World::quiet();
    let claims = Grant { cpus: "1".parse().unwrap(), ..Grant::default() };
    let ended = world.try_pod("a", claims.clone());
    world.agent = None;
    world.end_pod(ended, Ending::Completed);
    while world.pods[ended].has_sandbox {
        world.tear_down(ended, true);
    }
    world.try_pod("b", claims);

    world.start_agent();
    world.adopt_unknown();
    let holders = world.agent().ledger.resource_holders().map(|hold| hold.request.name.as_str());
    assert_eq!(Vec::from_iter(holders), ["default/b"]);
}

#[test]
fn the_device_of_a_pod_whose_stop_was_not_reported_is_scanned_before_the_next_has_it() {
    let mut world = World::quiet();
    let claims = Grant { devices: vec![device(0)], ..Grant::default() };
    let ended = world.try_pod("a", claims.clone());
    world.end_pod(ended, Ending::Completed);
    world.end_tasks(ended, 0);
    world.stop_container(ended, 0);
    world.disconnect();
    world.stop_sandbox(ended);
    world.connect();

    let next = world.try_pod("b", claims);
    while !world.is_watch_caught_up() {
        world.follow_watch();
        world.read_claim();
    }
    world.try_start(next);
    assert!(!world.pods[next].is_on_node(&world.kernel()), "it runs before any scan");
    world.deliver_all();
    assert!(world.try_start(next));
}
