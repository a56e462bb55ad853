//! The manual's page about a shared GPU server, line by line, with each user's lines in an SSH login of its own.
//!
//! The machine has no GPU, so NVIDIA's files are fabricated, over spare consoles.

use std::collections::VecDeque;
use std::process::Command;

use holdover_tests::{Outcome, Trace, overlap, sh, until_true, workload};

use crate::machine::{CONFIG, Machine, await_phase, holds, property, status, try_sh};

const PAGE: &str = "/usr/share/doc/holdover/docs/shared-server.md";

const GPUS: &str = r"
    mount -t tmpfs none /proc/driver
    for n in 0 1 2 3; do
        mkdir -p /proc/driver/nvidia/gpus/0000:1$n:00.0
        printf 'GPU UUID: \t GPU-%s\nDevice Minor: \t %s\n' $n $n >/proc/driver/nvidia/gpus/0000:1$n:00.0/information
        mknod -m 666 /dev/nvidia$n c 4 4$n
    done";

/// Every process of a login is killed when it ends.
const LOGINS: &str = r"
    mkdir -p /etc/systemd/logind.conf.d /run/sshd
    printf '[Login]\nKillUserProcesses=yes\nUserStopDelaySec=0\n' >/etc/systemd/logind.conf.d/kill.conf
    systemctl restart systemd-logind
    useradd carol; useradd dave; gpasswd --delete alice holdover
    ssh-keygen -q -t ed25519 -N '' -f /root/key
    for user in alice bob carol dave; do
        usermod --shell /bin/bash --password '*' $user
        install -d -o $user -m 700 /home/$user /home/$user/.ssh
        install -o $user /root/key.pub /home/$user/.ssh/authorized_keys
    done
    systemctl start systemd-user-sessions ssh";

fn login(user: &str, line: &str) -> Outcome {
    let mut ssh = Command::new("ssh");
    ssh.args([
        "-i",
        "/root/key",
        "-oStrictHostKeyChecking=no",
        "-oLogLevel=ERROR",
        "-oKexAlgorithms=curve25519-sha256",
    ]);
    Outcome::of(ssh.args(["-n", &format!("{user}@127.0.0.1"), line]))
}

/// The commands of the page that are yet to be run, each with its prompt.
struct Page(VecDeque<(String, String)>);

impl Page {
    fn read() -> Self {
        let text = std::fs::read_to_string(PAGE).unwrap();
        let blocks = text.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
        let lines = blocks.flat_map(str::lines).filter_map(|line| line.split_once(' '));
        Self(lines.map(|(prompt, line)| (prompt.to_owned(), line.to_owned())).collect())
    }

    /// Runs them up to the first that has `text`, and gives that one's output.
    #[track_caller]
    fn run_through(&mut self, text: &str) -> String {
        loop {
            let (prompt, line) =
                self.0.pop_front().unwrap_or_else(|| panic!("the page has no {text:?}"));
            let said = match prompt.strip_suffix('$') {
                Some(user) => login(user, &format!("export COLUMNS=80; {line}")),
                None => try_sh(&format!("cd /root; {line}")),
            };
            println!("{prompt} {line}\n{}{}", said.stdout, said.stderr);
            let said = said.ok();
            if line.contains(text) {
                return said;
            }
        }
    }
}

#[test]
fn the_page_takes_four_users_from_the_package_to_taking_turns() {
    let mut machine = Machine::new();
    machine.change(GPUS, "umount -l /proc/driver; rm /dev/nvidia*");
    machine
        .change(LOGINS, "systemctl stop ssh user.slice; rm /etc/systemd/logind.conf.d/kill.conf");
    let undo = format!(
        "holdover delete --all-users --grace 1; systemctl revert user.slice; gpasswd --members alice holdover
        mv /root/config {CONFIG}; systemctl restart holdover"
    );
    machine.change(
        &format!("cp {CONFIG} /root/config; cp /opt/holdover/first.deb /root/holdover_1.deb"),
        &undo,
    );
    // Each says which GPUs it can open, and then runs until it is told to end.
    let train = format!(
        "touch /dev/shm/$HOLDOVER_ID; for gpu in /dev/nvidia?; do head -c0 $gpu 2>/dev/null && echo opened $gpu; done\nexec {} {}$HOLDOVER_ID slow",
        workload().display(),
        machine.path("")
    );
    for user in ["alice", "bob", "carol", "dave"] {
        for (name, script) in [("train", &*train), ("report", "echo done")] {
            std::fs::write(format!("/home/{user}/{name}"), format!("#!/bin/sh\n{script}\n"))
                .unwrap();
        }
        sh(&format!("chmod 755 /home/{user}/*"));
    }
    let running = |name: &str| -> Trace {
        let trace = machine.trace(await_phase(name, "running")["id"].as_str().unwrap());
        trace.started();
        trace
    };

    let mut page = Page::read();
    assert!(!page.run_through("config check").contains("warning"));
    page.run_through("set-property");
    let opened = login("alice", "head -c0 /dev/nvidia0");
    assert!(opened.stderr.contains("not permitted"), "{opened:?}");
    login("alice", "setsid sleep 4321 </dev/null &>/dev/null & grep session- /proc/self/cgroup")
        .ok();

    page.run_through("--name report");
    let train = running("train");
    assert_eq!(page.run_through("logs train"), "opened /dev/nvidia0\n");
    page.run_through("--name check");
    until_true("every login has ended, and what it left is killed", || {
        sh("systemctl list-units --quiet 'session-*'; systemctl list-units --quiet 'user*@*'; pgrep -fx 'sleep 4321' || true").is_empty()
    });
    sh(&format!("test -e /dev/shm/{}", train.started().id));
    let before = property("holdover", "InvocationID");
    sh("systemctl restart holdover");
    assert_ne!(property("holdover", "InvocationID"), before);
    assert_eq!(holds().len(), 13);
    let screen = page.run_through("holdover status");
    assert!(
        screen.lines().count() < 30 && screen.matches("running  alice").count() == 4,
        "{screen}"
    );
    let why = page.run_through("why large");
    assert!(why.contains("number 2 in the queue") && why.contains("Starts   within"), "{why}");

    let sweeps = ["sweep-1", "sweep-2", "sweep-3"].map(running);
    train.finish();
    let tune = running("tune");
    assert!(overlap(&train, &tune).is_zero());
    sweeps[0].finish();
    running("check").finish();
    until_true("the GPU is kept for Carol", || {
        let members = status()["classes"][0]["members"].as_array().unwrap().clone();
        members.iter().any(|gpu| {
            gpu["state"] == "reserved" && gpu["hold"] == await_phase("large", "waiting")["id"]
        })
    });

    assert_eq!(page.run_through("delete --waiting").lines().count(), 5);
    assert!(page.run_through("--finished").contains("succeeded"));
    assert_eq!(login("alice", "holdover logs report").ok(), "done\n");
    assert!(
        login("bob", "cat /home/alice/.local/state/holdover/*")
            .stderr
            .contains("Permission denied")
    );
    page.run_through("holdover cordon");
    assert!(login("carol", "holdover why large").ok().contains("is cordoned: ECC errors"));
    sh("grep -q ECC /var/lib/holdover/cordons-v1.json");
    page.run_through("holdover uncordon");
    [&sweeps[1], &sweeps[2], &tune].into_iter().for_each(Trace::finish);
    running("large").finish();
    assert!(["alice", "bob", "carol", "dave"].iter().all({
        let table = page.run_through("usage --weeks");
        move |user| table.contains(user)
    }));
    page.run_through("--csv");
    assert!(page.0.is_empty() && sh("cat /root/usage.csv").contains(",carol,1,"));
    assert!(try_sh("systemd-run --quiet --pipe --wait head -c0 /dev/nvidia0").status.success());
}
