//! What `status` and `why` look like, in a pipe and on a terminal.

use holdover_tests::{LoopDevice, Node, Signal, Terminal};

/// A drain, and `waiters` behind it.
fn scene(node: &Node, wants: &str, waiters: usize) -> Vec<holdover_tests::Job> {
    let mut jobs = vec![node.running("train", &format!("{wants} --grace 10m"), "stubborn")];
    node.holdover("delete train --force").ok();
    jobs[0].await_signal(Signal::SIGTERM);
    for n in 0..waiters {
        jobs.push(node.submit(&format!("next{n}"), wants, ""));
        jobs[n + 1].assert_waits("still holds");
    }
    jobs
}

#[test]
fn status_has_the_map_the_resources_and_the_queue_at_any_width() {
    let disk = LoopDevice::attach();
    let node = Node::with_config(format!("devices.disk.paths = ['{disk}']"));
    let data = node.directory("data");
    let _jobs = scene(&node, &format!("--cpus 1 --device disk --volume {data}"), 2);
    let status = node.holdover("status").ok();
    let row = |start: &str| {
        let row = status
            .lines()
            .rfind(|line| line.starts_with(start))
            .unwrap_or_else(|| panic!("{start}: {status}"));
        row.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    assert!(row("NUMA ").ends_with("a]") && status.contains("NUMA 0    0[-"), "{status}");
    assert!(row(&disk.to_string()).contains("disk draining root train ("), "{status}");
    assert!(row(&data).contains("draining train ("), "{status}");
    assert!(
        row("a ").contains("train (deleted) root draining")
            && row("a ").ends_with("train stubborn"),
        "{status}"
    );
    assert!(row("2 ").contains("next1 root") && row("2 ").contains("1 CPU, disk:1"), "{status}");
    assert!(!status.contains('\x1b'));
    assert_eq!(
        Vec::from_iter(node.holds().iter().map(|hold| hold["position"].as_u64())),
        [None, Some(1), Some(2)]
    );

    for width in [20, 40, 80] {
        let narrow = node.bash(&format!("export COLUMNS={width}; $H status; $H why next1")).ok();
        assert!(narrow.lines().all(|line| line.chars().count() <= width), "{narrow}");
        assert!(narrow.contains("next1") && narrow.contains("draining"), "{narrow}");
    }
}

#[test]
fn a_terminal_gets_colour_unless_it_says_no_and_a_watch_follows_the_node() {
    let mut node = Node::start();
    let jobs = scene(&node, "--cpus 1", 0);
    let mut terminal = Terminal::open(&node);
    terminal.press("export TERM=xterm NO_COLOR=; $H status\n");
    terminal.expect("\x1b[33mdraining\x1b[0m");
    terminal.press("NO_COLOR=1 $H status\n");
    terminal.expect("root  draining  ");
    terminal.press("$H timeline\n");
    terminal.expect("add > timeline.html");

    terminal.press("$H status --watch\n");
    terminal.expect("\x1b[H");
    terminal.expect("train");
    node.stop_agent(Signal::SIGTERM);
    terminal.expect("no agent is listening");
    node.start_agent();
    jobs[0].finish();
    terminal.expect("No jobs.");
    terminal.press("\x03");
    terminal.expect("prompt> ");
}

#[test]
fn why_fits_one_screen_and_ends_with_what_to_do() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let strangers: Vec<_> = (0..8)
        .map(|n| node.stranger(&format!("s{n}"), &format!("slow open={}", node.path("log"))))
        .collect();
    let jobs = scene(&node, &format!("--cpus 1 --volume {}", node.path("")), 8);
    let why = node.bash("COLUMNS=80 $H why next7").ok();
    assert!(why.lines().count() < 24 && why.contains("--all shows"), "{why}");
    assert!(why.contains(&format!("pid {} (workload)", jobs[0].started().pid)), "{why}");
    let next = why.rsplit("\n\n").next().unwrap().replace("\n      ", " ");
    assert!(
        next.starts_with("Next: ")
            && next.contains(&format!("holdover delete {}", jobs[0].started().id)),
        "{why}"
    );
    let all = node.holdover("why next7 --all").ok();
    assert!(
        strangers.iter().all(|process| all.contains(&format!("pid {} ", process.started().pid))),
        "{all}"
    );

    let opener = node.stranger("opener", &format!("open={disk}"));
    let why = node.holdover(&format!("why {disk}")).ok();
    assert!(
        why.lines().last().unwrap().starts_with(&format!("Next: end pid {}", opener.started().pid)),
        "{why}"
    );
}

#[test]
fn thirty_two_jobs_fit_one_screen_that_says_what_each_device_is_doing() {
    let gpus = [(); 6].map(|()| LoopDevice::attach());
    let node = Node::with_gpus(&gpus, "");
    let (alice, bob) = (node.user(61001), node.user(61002));
    let gpu = |n: usize| node.path(&format!("gpu{n}"));
    alice.detach("train", &format!("--device {}", gpu(0)), "slow").started();
    bob.detach("old", &format!("--device {} --grace 10m", gpu(1)), "slow stubborn").started();
    bob.holdover("delete old --force").ok();
    let outsider = node.stranger("outsider", &format!("slow open={}", gpu(2)));
    node.holdover(&format!("cordon {} --reason ECC", gpu(3))).ok();
    bob.detach("large", &format!("--device {} --device {}", gpu(0), gpu(4)), "");
    (0..29)
        .for_each(|n| _ = alice.detach(&format!("sweep{n}"), &format!("--device {}", gpu(0)), ""));

    // The caveats and the other devices are this machine's.
    let screen = node.bash("COLUMNS=80 $H status | sed -n '/^.dev/d; /^DEVICE/,$p'").ok();
    assert!(
        screen.lines().count() <= 17 && screen.lines().all(|line| line.len() <= 80),
        "{screen}"
    );
    let rows = Vec::from_iter(
        screen.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")),
    );
    let opener = format!("open user root, pid {}", outsider.started().pid);
    let states = [
        "running 61001 train (",
        "draining 61002 old (",
        &opener,
        "cordoned ECC",
        "reserved 61002 large (",
        "free",
    ];
    assert!(rows[1..].iter().zip(states).all(|(row, state)| row.contains(state)), "{screen}");
    assert!(rows.iter().any(|row| row.starts_with("2 sweep0 +28 61001")), "{screen}");

    assert!(node.bash("COLUMNS=80 $H status --all").ok().contains("sweep28"));
    assert!(!node.holdover("status --user 61002").ok().contains("sweep0"));
    let why = alice.holdover("why large").ok();
    assert!(
        !bob.holdover("why train").ok().contains("holdover delete")
            && why.contains("holdover delete"),
        "{why}"
    );
}

#[test]
fn a_shell_completes_commands_and_the_callers_own_plain_names() {
    let node = Node::with_gpus(&[], "");
    let _jobs = [node.running("train", "", ""), node.running("odd", "--name t;reboot", "")];
    node.user(61001).detach("theirs", "", "").started();
    let complete = |words: &str| {
        let script = format!(
            "PATH=$(dirname $H):$PATH; source <(holdover completions bash); COMP_WORDS=(holdover {words})
            COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _clap_complete_holdover holdover ${{COMP_WORDS[-1]}}; echo ${{COMPREPLY[@]}}"
        );
        node.bash(&script).ok()
    };
    assert_eq!(
        ["acq", "delete t", "logs t", "run --after t"].map(complete),
        ["acquire\n", "train\n", "train\n", "train\n"]
    );
    assert_eq!(complete("run --device g"), "gpu\n");
}
