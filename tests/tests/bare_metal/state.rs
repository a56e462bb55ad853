//! Whatever has become of the state, the agent starts, and what runs stays protected.

use std::fs;
use std::time::Duration;

use holdover_tests::{
    Job, LoopDevice, Mount, Node, Plan, Signal, is_alive, overlap, send, sh, until_true,
};

const XATTR: &str = "trusted.holdover";

/// A node on which one job runs with one of each resource, and another drains.
struct Scene {
    jobs: [Job; 2],
    wants: [String; 4],
    node: Node,
    _disk: LoopDevice,
}

impl Scene {
    fn on(mut node: Node) -> Self {
        node.start_agent();
        let (disk, [data, old]) =
            (LoopDevice::attach(), ["data", "old"].map(|name| node.directory(name)));
        let wants = [
            "--cpus 1".into(),
            format!("--device {disk}"),
            format!("--volume {data}"),
            format!("--volume {old}"),
        ];
        // A journal that is cut short brings this one back.
        node.holdover(&format!("run {} -- true", wants.join(" "))).ok();
        node.assert_nothing_left();
        let lives = node.running("lives", &wants[..3].join(" "), "");
        let drains = node.running("drains", &format!("{} --grace 1h", wants[3]), "stubborn");
        node.holdover("delete drains --force").ok();
        drains.await_signal(Signal::SIGTERM);
        Self { jobs: [lives, drains], wants, node, _disk: disk }
    }

    #[track_caller]
    fn restart_after(&mut self, what: &str, harm: impl FnOnce(&Node)) {
        println!("{what}");
        self.node.stop_agent(Signal::SIGKILL);
        harm(&self.node);
        self.node.start_agent();
        let [lives, drains] = self.jobs.each_ref().map(|job| job.started().id);
        let running = format!("({lives}) is running");
        let holders = [&running, &running, &running, &format!("({drains}) is draining")];
        for (wants, holder) in self.wants.iter().zip(holders) {
            self.node.holdover(&format!("run --no-wait {wants} -- true")).assert_fails(124, holder);
        }
        assert_eq!(self.node.holds().len(), 2);
        assert_eq!(self.jobs[0].signals(), [""; 0]);
    }

    #[track_caller]
    fn hand_over(mut self) -> Node {
        let next = self.node.submit("next", &self.wants.join(" "), "brief");
        next.assert_waits("lives (");
        self.jobs.iter().for_each(|job| job.finish());
        for job in &mut self.jobs {
            assert_eq!(overlap(job, &next), Duration::ZERO);
            assert!(job.returned().success());
        }
        self.node.assert_nothing_left();
        self.node
    }
}

fn journal(node: &Node) -> String {
    node.path("state/holds.jsonl")
}

fn set_aside(node: &Node) -> usize {
    let names = fs::read_dir(node.path("state")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_str().unwrap().starts_with("holds.bad-")).count()
}

#[test]
fn a_journal_cut_short_anywhere_loses_no_protection() {
    let mut scene = Scene::on(Node::prepare(Plan::default()));
    let whole = fs::read_to_string(journal(&scene.node)).unwrap();
    let ends = whole.match_indices('\n').map(|(at, _)| at + 1);
    let within_a_line = whole[..whole.len() / 2].rfind('\n').unwrap() + 10;
    for len in ends.chain([0, 10, within_a_line]) {
        scene.restart_after(&format!("cut at {len}"), |node| {
            fs::write(journal(node), &whole[..len]).unwrap()
        });
    }
    assert_eq!(set_aside(&scene.hand_over()), 3);
}

#[test]
fn a_damaged_missing_foreign_or_newer_journal_loses_no_protection() {
    let mut scene = Scene::on(Node::prepare(Plan::default()));
    let whole = fs::read_to_string(journal(&scene.node)).unwrap();
    let (cpu, root) =
        (format!(r#""cpus":"{}""#, scene.node.cpu), scene.node.cgroup_root().to_owned());
    for (what, from, to) in [
        ("another CPU", &*cpu, r#""cpus":"0""#),
        ("another volume", "/data", "/date"),
        ("another cgroup root", &root, "holdover-test-none"),
        ("another boot", r#""boot":""#, r#""boot":"earlier-"#),
        ("zeros", "phase", "\0\0\0\0\0"),
        ("a newer format", r#""format":1"#, r#""format":2"#),
    ] {
        assert!(whole.contains(from), "{what}");
        scene
            .restart_after(what, |node| fs::write(journal(node), whole.replace(from, to)).unwrap());
    }
    assert_eq!(set_aside(&scene.node), 2);
    for script in [
        "chown 61001 holds.jsonl",
        "rm holds.jsonl; mkfifo holds.jsonl",
        "rm holds.jsonl; ln -s ../config.toml holds.jsonl",
    ] {
        scene.restart_after(script, |node| {
            drop(sh(&format!("cd {}; {script}", node.path("state"))))
        });
    }
    assert_eq!(set_aside(&scene.node), 4, "only the latest are kept");
    scene.restart_after("no state at all", |node| fs::remove_dir_all(node.path("state")).unwrap());
    scene.hand_over();
}

#[test]
fn an_xattr_that_is_missing_is_made_again_and_a_newer_one_is_read() {
    let mut scene = Scene::on(Node::prepare(Plan::default()));
    let cgroup = scene.node.job_cgroup(&scene.jobs[0]);
    scene.restart_after("no xattr", |_| rustix::fs::removexattr(&cgroup, XATTR).unwrap());
    scene.restart_after("a downgrade", |node| {
        let mut xattr = [0; 8192];
        let len = rustix::fs::getxattr(&cgroup, XATTR, &mut xattr).unwrap();
        let newer = str::from_utf8(&xattr[..len])
            .unwrap()
            .replace(r#""format":1"#, r#""format":2,"new":0"#);
        rustix::fs::setxattr(&cgroup, XATTR, newer.as_bytes(), rustix::fs::XattrFlags::empty())
            .unwrap();
        fs::write(journal(node), "{}").unwrap();
    });
    scene.hand_over();
}

#[test]
fn a_full_disk_is_a_caveat_until_there_is_room_and_loses_no_protection() {
    let node = Node::prepare(Plan::default());
    let dir = node.directory("state");
    let mount = Mount::new("-t tmpfs -o size=64k,nr_inodes=16 none", &dir);
    let (mut scene, _mount) = (Scene::on(node), mount);
    let is_told = |node: &Node| node.status()["caveats"].to_string().contains("No space left");
    let fill = format!("cd {dir}; cat /dev/zero >filler || true");

    sh(&fill);
    until_true("a write fails", || {
        scene.node.holdover("run -- true").ok();
        is_told(&scene.node)
    });
    scene.restart_after("no block", |_| ());
    assert!(is_told(&scene.node));
    let no_inode =
        format!("rm {dir}/*; {fill}; for n in $(seq 16); do touch filler$n || true; done");
    scene.restart_after("no block and no inode", |_| drop(sh(&no_inode)));
    assert!(is_told(&scene.node));

    sh(&format!("rm {dir}/filler*"));
    assert!(!is_told(&scene.node));
    assert!(fs::read_to_string(journal(&scene.node)).unwrap().contains("lives"));
    let node = scene.hand_over();
    drop((_mount, node));
}

#[test]
fn a_job_keeps_a_cpu_that_has_left_the_pool() {
    let mut node = Node::start();
    let a = node.running("a", "--cpus 1", "");
    node.stop_agent(Signal::SIGKILL);
    fs::remove_dir_all(node.path("state")).unwrap();
    node.plan.pool = Some("0".into());
    node.start_agent();

    let shared = node.running("shared", "", "");
    assert!(!holdover_tests::cpus(&shared.started().cpus).contains(&node.cpu));
    assert_eq!(node.await_phase("a", "running")["cpus"], node.cpu.to_string());
    [a, shared].iter().for_each(|job| job.finish());
    node.assert_nothing_left();
}

#[test]
fn a_stranger_that_has_a_dead_jobs_pid_is_neither_signalled_nor_waited_for() {
    let mut node = Node::start();
    let mut a = node.running("a", "--cpus 1 --grace 1", "");
    let pid = a.started().pid;
    node.stop_agent(Signal::SIGKILL);
    a.finish();
    a.await_stderr("no agent is listening");
    send(a.launcher(), Signal::SIGTERM);
    a.returned();
    until_true("it has been reaped", || holdover_tests::state(pid) == 'X');
    let stranger = node.stranger("stranger", &format!("pid={pid} stubborn"));

    node.start_agent();
    node.holdover("run --cpus 1 -- true").ok();
    assert!(is_alive(pid) && stranger.signals().is_empty());
    stranger.assert_running();
}
