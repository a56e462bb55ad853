//! Several users and few GPUs: turns, priorities, backfill, limits on run times, and deleting many jobs at once.

use holdover_tests::{LoopDevice, Node, Signal, overlap};

const ALICE: u32 = 61001;
const BOB: u32 = 61002;

fn gpus<const COUNT: usize>() -> [LoopDevice; COUNT] {
    std::array::from_fn(|_| LoopDevice::attach())
}

/// The names of the waiters, in their order.
fn queue(node: &Node) -> Vec<String> {
    let mut waiters = node.holds();
    waiters.retain(|hold| hold["phase"] == "waiting");
    waiters.sort_by_key(|hold| hold["position"].as_u64());
    waiters.iter().map(|hold| hold["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn another_users_job_starts_at_the_next_free_gpu_and_recent_use_outlasts_a_restart() {
    let gpus = gpus::<2>();
    let mut node = Node::with_gpus(&gpus, "");
    (0..3).for_each(|_| _ = node.user(ALICE).holdover("run --gpus 1 -- true").ok());
    let alices = Vec::from_iter(
        (0..12).map(|n| node.user(ALICE).detach(&format!("a{n}"), "--gpus 1", "slow")),
    );
    let bobs = ["b0", "b1", "b2"].map(|name| node.user(BOB).detach(name, "--gpus 1", "slow"));
    alices[0].finish();
    assert!(overlap(&alices[0], &bobs[0]).is_zero() && alices[2].start().is_none());

    // Each has one job that runs. Only the accounts say that Alice has had more.
    node.finished("a0");
    node.stop_agent(Signal::SIGTERM);
    node.start_agent();
    node.finished("a0");
    assert_eq!(queue(&node)[..4], ["b1", "b2", "a2", "a3"]);
}

#[test]
fn root_alone_moves_a_job() {
    let gpus = gpus::<1>();
    let node = Node::with_gpus(&gpus, "");
    let [running, _, _, last] =
        ["running", "a", "b", "c"].map(|name| node.user(ALICE).detach(name, "--gpus 1", "slow"));
    running.started();
    node.user(ALICE).holdover("priority top c").assert_fails(125, "only root");
    node.holdover(&format!("priority top running --user {ALICE}"))
        .assert_fails(125, "no such job waits");
    node.holdover(&format!("priority -3 a --user {ALICE}")).ok();
    node.holdover(&format!(
        "priority top {}",
        node.await_phase("c", "waiting")["id"].as_str().unwrap()
    ))
    .ok();
    assert_eq!(queue(&node), ["c", "b", "a"]);
    running.finish();
    last.started();
}

#[test]
fn a_short_job_runs_on_what_is_reserved_and_why_gives_the_large_ones_start() {
    let gpus = gpus::<2>();
    let node = Node::with_gpus(&gpus, "default_runtime = '2h'\nmax_runtime = '1d'");
    let (alice, bob) = (node.user(ALICE), node.user(BOB));
    let running = alice.detach("running", "--gpus 1", "slow");
    running.started();
    let large = bob.detach("large", "--gpus 2", "slow");
    let long = alice.detach("long", "--gpus 1 --max-runtime 3h", "slow");
    let short = alice.detach("short", "--gpus 1 --max-runtime 1h", "brief");
    short.started();
    assert!(long.start().is_none());

    let why = node.json("why large")["holds"][0].clone();
    assert!(
        (110..=121).contains(&(why["start_in_ms"].as_u64().unwrap() / 60_000))
            && why["position"] == 1,
        "{why}"
    );
    assert!(bob.holdover("why large").ok().contains("Starts   within "));
    running.finish();
    large.started();

    for device in ["gpu".to_owned(), node.path("gpu1")] {
        alice
            .holdover(&format!("run --device {device} --max-runtime 25h -- true"))
            .assert_fails(125, "may run for 1day at most");
    }
    alice
        .holdover("run --gpus 1 --max-runtime 1s --grace 2d -- true")
        .assert_fails(125, "shorter --grace");
    alice.holdover("run --max-runtime 25h -- true").ok();
}

#[test]
fn many_jobs_are_deleted_in_one_step_and_none_starts_meanwhile() {
    let gpus = gpus::<2>();
    let node = Node::with_gpus(&gpus, "");
    let (alice, bob) = (node.user(ALICE), node.user(BOB));
    let running = alice.detach("sweep-0", "--gpus 1", "slow");
    running.started();
    // Were the first deleted alone, the second would be granted the CPU.
    let waiters = [(1, "--gpus 2"), (2, ""), (3, "")]
        .map(|(n, gpus)| alice.detach(&format!("sweep-{n}"), &format!("--cpus 1 {gpus}"), "brief"));
    assert_eq!(alice.holdover("delete --waiting --match sweep-*").ok().lines().count(), 3);
    assert!(waiters.iter().all(|job| job.start().is_none()) && running.signals().is_empty());
    assert_eq!(node.events().iter().filter(|event| event["kind"] == "reserved").count(), 1);

    for (user, name) in [(alice, "x"), (alice, "y"), (alice, "z"), (bob, "x"), (bob, "y")] {
        user.detach(name, "--gpus 2", "brief");
    }
    alice.holdover("delete x nonesuch y").assert_fails(125, "you have no job nonesuch");
    alice.holdover(&format!("delete --user {BOB}")).assert_fails(125, "only root");
    alice.holdover("delete --match [").assert_fails(125, "not a pattern");
    alice.holdover("delete").assert_fails(125, "required");
    node.holdover("delete --all").ok();
    node.holdover(&format!("delete --user {BOB} {}", running.started().id)).ok();
    assert!(running.signals().is_empty());
    assert_eq!(queue(&node).len(), 3);
    node.holdover(&format!("delete --user {BOB}")).ok();
    assert_eq!(queue(&node), ["z"]);
    node.holdover("delete --all-users").ok();
    node.assert_nothing_left();
}
