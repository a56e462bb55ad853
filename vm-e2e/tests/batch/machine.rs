//! The machine with the package installed, and putting it back as it was.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use holdover_tests::{Job, Outcome, Trace, sh, until, until_true};
use serde_json::Value;
use tempfile::TempDir;

pub const CONFIG: &str = "/etc/holdover/config.toml";

pub struct Machine {
    /// Workloads end with it.
    dir: TempDir,
    undo: Vec<String>,
}

impl Machine {
    /// With the package installed, and alice in its group.
    pub fn new() -> Self {
        let marked = Path::new("/run/holdover-disposable").exists();
        assert!(marked, "CANNOT RUN: this would harm a real machine; use make batch-test");
        if !Path::new("/usr/bin/holdover").exists() {
            sh(
                "dpkg --install /opt/holdover/first.deb && usermod --append --groups holdover alice",
            );
        }
        let dir = TempDir::with_prefix_in("scene-", "/tmp").unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
        Self { dir, undo: Vec::new() }
    }

    /// Runs a script now, and another at the end.
    #[track_caller]
    pub fn change(&mut self, script: &str, undo: &str) {
        self.undo.push(undo.to_owned());
        sh(script);
    }

    /// Adds to the agent's config, and restarts it.
    pub fn configure(&mut self, lines: &str) {
        self.change(
            &format!("cp {CONFIG} /tmp/config; cat >>{CONFIG} <<'EOF'\n{lines}\nEOF\nsystemctl restart holdover"),
            &format!("mv /tmp/config {CONFIG}; systemctl restart holdover"),
        );
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir.path().display())
    }

    pub fn trace(&self, label: &str) -> Trace {
        Trace(self.path(label).into())
    }

    /// `holdover run ARGS -- workload BEHAVIOUR`, as alice.
    pub fn submit(&self, label: &str, args: &str, behaviour: &str) -> Job {
        let run = command_as("alice", &format!("holdover run --name {label} {args} --"));
        Job::spawn(run, self.trace(label), &format!("slow {behaviour}"))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let evidence = "holdover status; squeue; sinfo -R; journalctl -n 40 -t holdover -t holdover-slurm -t slurmstepd -t sshd-session -t systemd -o short-monotonic; tail -n 25 /var/log/slurm/*.log";
            let _ = Command::new("sh").args(["-c", evidence]).status();
        }
        let _ = fs::remove_dir_all(self.dir.path());
        self.undo
            .iter()
            .rev()
            .for_each(|undo| drop(Command::new("sh").args(["-c", undo]).output()));
        if !std::thread::panicking() && Path::new("/usr/bin/holdover").exists() {
            until_true("no hold is left", || holds().is_empty());
        }
    }
}

/// The arguments are split at spaces.
pub fn command_as(user: &str, args: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--reuid", user, "--regid", user, "--init-groups"]).args(args.split_whitespace());
    command.current_dir("/tmp");
    command
}

#[track_caller]
pub fn try_sh(script: &str) -> Outcome {
    Outcome::of(Command::new("bash").args(["-c", script]))
}

pub fn status() -> Value {
    serde_json::from_str(&sh("holdover status -o json")).unwrap()
}

pub fn holds() -> Vec<Value> {
    status()["holds"].as_array().unwrap().clone()
}

/// The latest hold of this name, once it is in this phase.
#[track_caller]
pub fn await_phase(name: &str, phase: &str) -> Value {
    let latest = || holds().into_iter().rfind(|hold| hold["name"] == name);
    until(&format!("{name} is {phase}"), || latest().filter(|hold| hold["phase"] == phase))
}

pub fn property(unit: &str, name: &str) -> String {
    sh(&format!("systemctl show --value --property {name} {unit}"))
}
