//! One rule each.

use std::time::Duration;

use resource_manager::*;

use crate::world::*;

const SECOND: Duration = Duration::from_secs(1);

impl World {
    pub fn run(&mut self, request: Request) -> HoldId {
        let id = self.submit(request);
        self.settle();
        id
    }

    pub fn is_running(&mut self, id: HoldId) -> bool {
        self.settle();
        self.alive.contains_key(&id)
    }

    fn stage(&self, id: HoldId) -> Stage {
        self.ledger.hold(id).unwrap().drain().unwrap().stage
    }

    fn in_the_way(&self, id: HoldId) -> Vec<(HoldId, HolderState)> {
        let hold = |obstacle: &Obstacle| match obstacle {
            Obstacle::Hold { by, state, .. } => (*by, *state),
            other => panic!("{other:?} is not a hold"),
        };
        self.ledger.obstacles(id).iter().map(hold).collect()
    }
}

fn with_devices(name: &str, cpus: CpuRequest, devices: &[DeviceRequest]) -> Request {
    Request { devices: devices.to_vec(), ..request(name, cpus) }
}

#[test]
fn force_frees_the_name_and_nothing_else() {
    let mut world = World::new(node("2-3"));
    let a = world.run(request("train", count(2)));
    let early = world.run(request("train", count(2)));
    assert!(matches!(world.outcomes[&early], Outcome::Rejected(Rejection::NameTaken(_))));

    world.force_delete(a);
    let b = world.run(request("train", count(2)));
    assert_eq!(world.in_the_way(b), [(a, HolderState::Draining)]);

    world.exit(a);
    assert!(world.is_running(b));
    assert_eq!(world.outcomes[&a], Outcome::Released(Cause::Deleted));
}

#[test]
fn names_are_per_user() {
    let mut world = World::new(node("2-7"));
    world.run(request("train", count(1)));
    let theirs = world.run(Request { user: UserId(1000), ..request("train", count(1)) });
    assert!(world.is_running(theirs));
}

#[test]
fn timeouts_escalate_and_never_free() {
    let mut world = World::new(node("2-3"));
    let a = world.run(Request { max_runtime: Some(SECOND), ..request("a", count(2)) });
    let b = world.run(request("b", count(2)));
    for span in [SECOND, GRACE, STUCK_AFTER, SECOND * 1_000_000] {
        world.pass(span);
    }
    let signal = |effect: &&Effect| matches!(effect, Effect::Terminate(_) | Effect::Kill(_));
    let signals: Vec<_> = world.effects.iter().filter(signal).collect();
    assert_eq!(signals, [&Effect::Terminate(a), &Effect::Kill(a)]);
    assert_eq!(world.in_the_way(b), [(a, HolderState::Stuck)]);
    assert_eq!(world.ledger.next_deadline(), None);
}

#[test]
fn zero_grace_is_one_second_and_a_second_delete_can_only_shorten() {
    let mut world = World::new(node("2-3"));
    let id = world.run(request("a", count(1)));
    for (grace, kill_at) in [(5, 5), (9, 5), (0, 1)] {
        let grace = Some(SECOND * grace);
        world.apply(Input::Drain { id, cause: Cause::Deleted, grace, force: false });
        assert_eq!(world.stage(id), Stage::Terminating { kill_at: Moment(0) + SECOND * kill_at });
    }
}

#[test]
fn an_empty_cgroup_frees_nothing_that_is_still_wanted() {
    let mut world = World::new(node("2-3"));
    let a = world.submit(request("a", count(2)));
    let b = world.submit(request("b", count(2)));
    world.apply(Input::Vacated(a));
    world.settle();
    world.apply(Input::Vacated(a));
    assert_eq!(world.in_the_way(b), [(a, HolderState::Live)]);
}

#[test]
fn a_late_or_doubled_release_leaves_the_successor_alone() {
    let mut world = World::new(node("2-3"));
    let a = world.run(request("job", count(2)));
    world.exit(a);
    let b = world.run(request("job", count(2)));
    let before = (world.ledger.hold(b).cloned(), world.effects.len());
    world.force_delete(a);
    world.apply(Input::Vacated(a));
    assert_eq!((world.ledger.hold(b).cloned(), world.effects.len()), before);
}

#[test]
fn a_leaked_device_does_not_keep_the_cpus_or_the_other_devices() {
    let mut world = World::new(node("2-3"));
    let a = world.run(with_devices("a", count(2), &[gpus(2)]));
    let same = world.run(with_devices("same", count(2), &[DeviceRequest::Exact(device(0))]));
    let other = world.run(with_devices("other", count(2), &[DeviceRequest::Exact(device(1))]));
    world.open.insert(device(0), Some(a));
    world.exit(a);
    assert!(world.is_running(other));
    assert_eq!(world.ledger.hold(a).unwrap().grant().unwrap().devices, [device(0)]);

    world.exit(other);
    world.settle();
    assert_eq!(world.in_the_way(same), [(a, HolderState::Leaked)]);
    world.open.clear();
    world.apply(Input::Rescan);
    assert!(world.is_running(same));
}

#[test]
fn a_scan_begun_before_the_tasks_were_gone_frees_nothing() {
    let mut world = World::new(node("2-3"));
    let volumes = vec![volume("/data")];
    let a = world.run(Request { volumes, ..with_devices("a", count(1), &[gpus(1)]) });
    world.apply(Input::Rescan);
    world.open.insert(device(0), Some(a));
    world.written.insert("/data".into());
    world.exit(a);
    world.settle();
    let hold = world.ledger.hold(a).unwrap();
    assert_eq!((hold.kept_devices().len(), hold.kept_volumes().len()), (1, 1));
}

#[test]
fn an_old_scan_is_not_taken_for_the_answer_to_a_new_request() {
    let mut world = World::new(node("2-3"));
    let a = world.run(Request { volumes: vec![volume("/data")], ..request("a", count(1)) });
    world.apply(Input::Rescan);
    let old = world.scan.clone().unwrap();
    world.settle();
    world.written.insert("/data".into());
    world.exit(a);
    world.apply(Input::Scanned(old));
    world.settle();
    assert_eq!(world.ledger.hold(a).map(|hold| hold.kept_volumes().len()), Some(1));
}

#[test]
fn a_later_request_passes_only_with_what_the_earlier_could_not_use() {
    let mut world = World::new(node("2-7"));
    let a = world.run(request("a", exact("2")));
    let big = world.run(request("big", exact("2-5")));
    let passes = world.run(request("passes", count(2)));
    let queues = world.run(request("queues", count(1)));
    assert!(world.is_running(passes));
    assert!(world.in_the_way(queues).contains(&(big, HolderState::Ahead)));
    world.exit(a);
    assert!(world.is_running(big) && !world.is_running(queues));
}

#[test]
fn a_waiter_on_a_stuck_holder_reserves_nothing() {
    let mut world = World::new(node("2-5"));
    let a = world.run(request("a", count(2)));
    world.run(request("big", count(4)));
    let small = world.run(request("small", count(2)));
    world.force_delete(a);
    world.pass(GRACE);
    assert!(!world.is_running(small));
    world.pass(STUCK_AFTER);
    assert!(world.is_running(small));
}

#[test]
fn shared_jobs_move_before_the_exclusive_one_starts_and_keep_a_cpu() {
    let mut world = World::new(node("0-7"));
    let shared = world.run(request("shared", CpuRequest::Shared));
    let most = world.submit(request("most", exact("1-7")));
    let moved = Effect::Repin(shared, "0".parse().unwrap());
    assert!(world.effects.ends_with(&[moved, Effect::Start(most)]));

    let last = world.run(request("last", count(1)));
    assert_eq!(world.in_the_way(last), [(shared, HolderState::Sharing)]);
    world.exit(most);
    assert!(world.is_running(last));
    assert_eq!(world.alive[&shared].cpus.len(), 7);
}

#[test]
fn an_impatient_request_is_judged_on_a_scan_newer_than_itself() {
    let mut world = World::new(Node { has_conditions: true, ..node("2-7") });
    let impatient =
        |name| Request { wait_timeout: Some(Duration::ZERO), ..request(name, count(1)) };
    world.disk_full = true;
    let refused = world.run(impatient("refused"));
    assert_eq!(world.outcomes[&refused], Outcome::Cancelled(Cause::GaveUp));
    assert_eq!(
        world.ledger.obstacles(refused),
        [Obstacle::Condition(Condition::DiskPercent("/".into(), 5))]
    );
    assert!(!world.ledger.needs_rescan());

    world.disk_full = false;
    let served = world.run(impatient("served"));
    assert!(world.is_running(served));
}

#[test]
fn a_class_that_is_short_is_waited_for() {
    let mut world = World::new(node("2-7"));
    world.unplugged.insert(device(2));
    let id = world.run(with_devices("all", count(1), &[gpus(2), gpus(1)]));
    let short = Obstacle::ClassShort { class: gpu(), present: 2, wanted: 3 };
    assert_eq!(world.ledger.obstacles(id), [short]);
    assert!(world.ledger.needs_rescan());
    world.unplugged.clear();
    world.apply(Input::Rescan);
    assert!(world.is_running(id));
}

#[test]
fn a_cpu_that_goes_offline_is_waited_for() {
    let mut world = World::new(node("2-7"));
    let a = world.run(request("a", exact("7")));
    let b = world.run(request("b", exact("7")));
    world.apply(Input::Topology((0..7).map(|cpu| CpuInfo { cpu, core: cpu, node: 0 }).collect()));
    world.exit(a);
    assert_eq!(world.ledger.obstacles(b), [Obstacle::CpusLost("7".parse().unwrap())]);
    world.apply(Input::Topology(node("").topology));
    assert!(world.is_running(b));
}

#[test]
fn what_can_never_fit_is_rejected_with_the_reason() {
    let twice = [DeviceRequest::Exact(device(5)), DeviceRequest::Exact(device(5))];
    let tpu = DeviceRequest::Class { class: ClassName("tpu".into()), count: 1.try_into().unwrap() };
    let cases = [
        (request("a", count(7)), "7 exclusive CPUs can never fit"),
        (request("a", exact("")), "the CPU list is empty"),
        (request("a", exact("7-8")), "CPU 8 is offline"),
        (request("a", exact("1-2")), "CPU 1 is left to the system"),
        (with_devices("a", count(1), &[gpus(2), gpus(2)]), "4 devices of class gpu can never fit"),
        (with_devices("a", count(1), &[tpu]), "no device class tpu (this node has: gpu)"),
        (with_devices("a", count(1), &twice), "are the same device"),
        (Request { volumes: vec![volume("/v"); 33], ..request("a", count(1)) }, "32 volumes"),
    ];
    let mut world = World::new(node("2-7"));
    for (request, reason) in cases {
        let id = world.run(request);
        let Outcome::Rejected(rejection) = &world.outcomes[&id] else { panic!("{reason}") };
        assert!(rejection.to_string().contains(reason), "{rejection}");
    }
    assert!(world.ledger.holds().is_empty());
}

#[test]
fn a_device_that_stays_in_use_raises_one_alert_and_stays_held() {
    let mut world = World::new(node("2-3"));
    let a = world.run(with_devices("a", count(1), &[gpus(1)]));
    world.open.insert(device(0), Some(a));
    world.exit(a);
    for _ in 0..3 {
        world.settle();
        world.pass(STUCK_AFTER);
    }
    assert_eq!(world.stage(a), Stage::Leaked);
    assert_eq!(
        world.effects.iter().filter(|effect| **effect == Effect::Changed(a, Change::Stuck)).count(),
        1
    );
}

#[test]
fn shared_workloads_keep_off_isolated_cpus_and_keep_one_of_the_rest() {
    let mut world = World::new(Node { isolated: "1-7".parse().unwrap(), ..node("0-7") });
    let shared = world.run(request("shared", CpuRequest::Shared));
    assert_eq!(world.alive[&shared].cpus.to_string(), "0");
    let quiet = world.run(request("quiet", exact("7")));
    let last = world.run(request("last", exact("0")));
    assert!(world.is_running(quiet));
    assert_eq!(world.in_the_way(last), [(shared, HolderState::Sharing)]);
}

#[test]
fn partitions_conflict_with_their_disk_and_not_with_each_other() {
    let disk = device(10);
    let [first, second] =
        [11, 12].map(|minor| Device { within: disk.nodes.first().copied(), ..device(minor) });
    assert!(disk.conflicts_with(&first) && second.conflicts_with(&disk));
    assert!(!first.conflicts_with(&second));
}

#[test]
fn a_full_node_rejects_a_job_and_still_takes_a_pod() {
    let waiter = |n: u64| Hold::new(HoldId(n), n, request(&n.to_string(), count(1)), Moment(0));
    let most = MAX_HOLDS as u64;
    let (mut ledger, _) = Ledger::open(node("1"), (1..most).map(waiter).collect(), Moment(0));
    let mut submit =
        |n| ledger.apply(Moment(0), Input::Submit(HoldId(n), waiter(n).request)).remove(0);
    assert_eq!(submit(most), Effect::Changed(HoldId(most), Change::Submitted));
    assert!(matches!(submit(most + 1), Effect::Finished(_, Outcome::Rejected(Rejection::Full))));
    ledger.apply(Moment(0), Input::Assign(HoldId(0), request("pod", CpuRequest::Shared)));
    assert!(ledger.hold(HoldId(0)).unwrap().grant().is_some());
}

#[test]
fn only_a_draining_hold_can_be_abandoned_and_it_ends_with_its_tasks() {
    let (mut ledger, _) = Ledger::open(node("2"), Vec::new(), Moment(0));
    let (a, b) = (HoldId(1), HoldId(2));
    let mut tell = |input| ledger.apply(Moment(0), input);
    tell(Input::Submit(a, request("a", count(1))));
    tell(Input::Submit(b, request("b", count(1))));
    assert_eq!([a, b].map(|id| tell(Input::Abandon(id))), [[], []]);
    tell(Input::drain(a, Cause::Deleted));
    let effects = tell(Input::Abandon(a));
    assert!(
        effects.contains(&Effect::Kill(a)) && effects.contains(&Effect::Start(b)),
        "{effects:?}"
    );
    assert_eq!(tell(Input::Abandon(a)), []);
    let ended = tell(Input::Vacated(a));
    assert!(matches!(&ended[..], [Effect::Finished(hold, Outcome::Released(_))] if hold.id == a));
    assert_eq!(ledger.held_cpus(), "2".parse().unwrap());
}

#[test]
fn a_hurried_handover_leaves_the_back_of_the_queue_to_the_next_tick_and_nobody_loses_a_turn() {
    let (mut ledger, _) = Ledger::open(node("2-3"), Vec::new(), Moment(0));
    let wants = ["2-3", "2", "2", "2", "2", "2", "3", "3"];
    for (id, cpus) in (0..).zip(wants) {
        ledger.apply_fast(
            Moment(0),
            Input::Submit(HoldId(id), request(&format!("j{id}"), exact(cpus))),
        );
    }
    ledger.apply_fast(Moment(0), Input::drain(HoldId(0), Cause::Exited));
    let mut whole = ledger.clone();
    whole.apply(Moment(0), Input::Vacated(HoldId(0)));
    let effects = ledger.apply_fast(Moment(0), Input::Vacated(HoldId(0)));
    assert!(effects.contains(&Effect::Start(HoldId(1))) && effects.len() < 8 && ledger.is_behind());

    // Even a newcomer that comes before the tick.
    let mut sooner = ledger.clone();
    sooner.apply_fast(Moment(0), Input::Submit(HoldId(9), request("late", exact("3"))));
    assert!(sooner.hold(HoldId(6)).unwrap().grant().is_some());
    assert!(ledger.next_deadline().unwrap() < Moment(0) + SECOND / 100);
    ledger.apply_fast(Moment(0), Input::Tick);
    assert!(ledger.holds() == whole.holds() && !ledger.is_behind());
    assert!((0..8).map(HoldId).all(|id| ledger.obstacles(id) == whole.obstacles(id)));
}

#[test]
fn a_long_queue_does_not_delay_the_scan_of_a_vacated_volume() {
    let (mut ledger, _) = Ledger::open(node("2-3"), Vec::new(), Moment(0));
    for id in 0..100 {
        let cpus = if id % 99 == 0 { exact("2") } else { CpuRequest::Shared };
        let volumes = Vec::from_iter((id < 99).then(|| volume("/v")));
        let request = Request { volumes, ..request(&format!("j{id}"), cpus) };
        ledger.apply_fast(Moment(0), Input::Submit(HoldId(id), request));
    }
    ledger.apply_fast(Moment(0), Input::drain(HoldId(0), Cause::Exited));
    let mut whole = ledger.clone();
    assert!(whole.apply(Moment(0), Input::Vacated(HoldId(0))).contains(&Effect::Start(HoldId(99))));
    let effects = ledger.apply_fast(Moment(0), Input::Vacated(HoldId(0)));
    assert!(effects.len() < 8 && ledger.is_behind());

    // The last waiter needs only the CPU, and does not wait for the scan.
    assert!(ledger.next_deadline().unwrap() < Moment(0) + SECOND / 100);
    assert!(ledger.apply_fast(Moment(0), Input::Tick).contains(&Effect::Start(HoldId(99))));
    assert!(ledger.holds() == whole.holds());
}

#[test]
fn a_repeated_request_is_told_of_a_waiter_that_came_in_between() {
    let mut world = World::new(node("2-7"));
    let [holder, first, inner, again] =
        [("a", "/v"), ("b", "/v"), ("c", "/v/w"), ("d", "/v")].map(|(name, path)| {
            world.run(Request { volumes: vec![volume(path)], ..request(name, CpuRequest::Shared) })
        });
    assert_eq!(world.in_the_way(first), [(holder, HolderState::Live)]);
    assert_eq!(world.in_the_way(again), [(holder, HolderState::Live), (inner, HolderState::Ahead)]);
}

#[test]
fn a_volume_outlasts_its_holders_tasks_for_as_long_as_it_is_written_to() {
    let mut world = World::new(node("2-3"));
    let with_data = |name, cpus| Request { volumes: vec![volume("/data")], ..request(name, cpus) };
    let a = world.run(with_data("a", count(2)));
    world.written.insert("/data".into());
    world.exit(a);
    let (b, on_cpus) =
        (world.run(with_data("b", CpuRequest::Shared)), world.run(request("c", count(2))));
    world.restart();
    assert!(!world.is_running(b) && world.is_running(on_cpus));
    assert_eq!(world.in_the_way(b), [(a, HolderState::Leaked)]);
    world.pass(STUCK_AFTER);
    assert_eq!(world.stage(a), Stage::Leaked);

    world.written.clear();
    assert!(world.ledger.needs_rescan());
    world.apply(Input::Rescan);
    assert!(world.is_running(b));
}
