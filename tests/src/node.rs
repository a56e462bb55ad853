//! A private agent, which leaves nothing behind even if its test fails.

use std::fs::{self, File, Permissions};
use std::io::{Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Job, Signal, Trace, cpus, holdover, send, sh, until, until_true, unwind_on_interrupt};

/// How to start an agent. In both texts, `{dir}` stands for the node's directory.
#[derive(Default)]
pub struct Plan {
    /// The config file.
    pub config: String,
    /// Shell that ends in a command to which the agent's is appended, such as `exec unshare -n`.
    pub wrapper: String,
    /// The CPU pool, or `default` for the agent's own. Otherwise it is the one highest CPU.
    pub pool: Option<String>,
}

pub struct Node {
    /// The highest CPU.
    pub cpu: u32,
    pub plan: Plan,
    dir: TempDir,
    agent: Option<Child>,
}

/// What a finished command did.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Runs a command, with a limit on the wait.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let mut child = Reaped(command.spawn().unwrap());
        let status = until(&format!("{command:?} returns"), || child.0.try_wait().unwrap());
        let text = |mut file: File| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        };
        Self { status, stdout: text(stdout), stderr: text(stderr) }
    }

    /// Its stdout, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout
    }

    /// The lines of its stderr, but for the reminder that a slow machine earns.
    pub fn complaints(&self) -> Vec<&str> {
        self.stderr
            .lines()
            .filter(|line| !line.starts_with("holdover: not released after"))
            .collect()
    }

    /// It failed with this status, and one line that has `text` in it.
    #[track_caller]
    pub fn assert_fails(&self, code: i32, text: &str) {
        assert_eq!(self.status.code(), Some(code), "{self:?}");
        let [line] = self.complaints()[..] else { panic!("not one line: {self:?}") };
        assert!(line.starts_with("holdover: ") && line.contains(text), "no {text:?} in {self:?}");
    }
}

/// A child that is killed when this is dropped.
pub struct Reaped(pub Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Node {
    pub fn start() -> Self {
        Self::with(Plan::default())
    }

    pub fn with_config(config: impl Into<String>) -> Self {
        Self::with(Plan { config: config.into(), ..Plan::default() })
    }

    pub fn with(plan: Plan) -> Self {
        let mut node = Self::prepare(plan);
        node.start_agent();
        node
    }

    /// A node whose agent is not started yet.
    pub fn prepare(plan: Plan) -> Self {
        assert!(
            nix::unistd::geteuid().is_root(),
            "CANNOT RUN: this needs root, to make cgroups; use make"
        );
        let online = cpus(&fs::read_to_string("/sys/devices/system/cpu/online").unwrap());
        assert!(online.len() >= 2, "CANNOT RUN: this needs two CPUs");
        unwind_on_interrupt();
        let dir = TempDir::with_prefix_in("holdover-test-", "/tmp").unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
        Self { cpu: online[online.len() - 1], plan, dir, agent: None }
    }

    /// A path in the node's directory.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir.path().display())
    }

    /// A new directory there.
    pub fn directory(&self, name: &str) -> String {
        fs::create_dir_all(self.path(name)).unwrap();
        self.path(name)
    }

    pub fn cgroup_root(&self) -> &str {
        self.dir.path().file_name().unwrap().to_str().unwrap()
    }

    /// The agent's root cgroup, in each hierarchy where it exists.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        self.cgroup_dirs(self.cgroup_root())
    }

    fn cgroup_dirs(&self, name: &str) -> Vec<PathBuf> {
        let mounts = fs::read("/proc/self/mounts").unwrap();
        let root = |line: &str| {
            let [_, point, kind, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
            kind.starts_with("cgroup").then(|| Path::new(point).join(name))
        };
        String::from_utf8_lossy(&mounts)
            .lines()
            .filter_map(root)
            .filter(|dir| dir.exists())
            .collect()
    }

    /// A started job's directory in cgroup v2.
    pub fn job_cgroup(&self, job: &Trace) -> String {
        let root =
            self.cgroups().into_iter().find(|dir| dir.join("cgroup.events").exists()).unwrap();
        sh(&format!("find {} -name hold-{}", root.display(), job.started().id))
    }

    /// A cgroup of the test's own, in the v1 hierarchy of `controller` if there is one, else in v2.
    pub fn spare_cgroup(&self, controller: Option<&str>) -> String {
        let find = |args: &str| sh(&format!("findmnt -nfo TARGET {args} || true"));
        let v1 = controller
            .map(|name| find(&format!("-t cgroup -O {name}")))
            .filter(|mount| !mount.is_empty());
        let dir =
            format!("{}/{}.spare", v1.unwrap_or_else(|| find("-t cgroup2")), self.cgroup_root());
        fs::create_dir(&dir).unwrap();
        dir
    }

    /// Where the agent pins its probes of device files.
    pub fn pins(&self) -> PathBuf {
        let [devices, ..] = self.all_pins();
        devices
    }

    pub fn all_pins(&self) -> [PathBuf; 3] {
        ["holdover", "holdover-writes", "holdover-fence"]
            .map(|kind| format!("/sys/fs/bpf/{kind}:{}", self.cgroup_root()).into())
    }

    pub fn start_agent(&mut self) {
        let starts = self.log().matches("is ready").count();
        self.spawn_agent();
        until_true("the agent is ready", || {
            assert_eq!(self.agent.as_mut().unwrap().try_wait().unwrap(), None, "the agent exited");
            self.log().matches("is ready").count() > starts
        });
    }

    /// Starts it, and does not wait until it is ready.
    pub fn spawn_agent(&mut self) {
        let fill = |text: &str| text.replace("{dir}", self.dir.path().to_str().unwrap());
        fs::write(self.path("config.toml"), fill(&self.plan.config)).unwrap();
        let wrapper = if self.plan.wrapper.is_empty() { "exec" } else { &self.plan.wrapper };
        let mut agent = Command::new("sh");
        agent.args(["-ec", &format!("{} \"$@\"", fill(wrapper)), "sh"]).arg(holdover());
        agent.args(["agent", "--socket", &self.path("socket"), "--state-dir", &self.path("state")]);
        agent.args(["--config", &self.path("config.toml"), "--cgroup-root", self.cgroup_root()]);
        let pool = self.plan.pool.clone().unwrap_or_else(|| self.cpu.to_string());
        if pool != "default" {
            agent.args(["--cpu-pool", &pool]);
        }
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        self.agent = Some(agent.stdin(Stdio::null()).stderr(log).process_group(0).spawn().unwrap());
    }

    pub fn agent_pid(&self) -> u32 {
        self.agent.as_ref().expect("no agent").id()
    }

    /// Signals the agent, and waits until it has exited.
    pub fn stop_agent(&mut self, signal: Signal) -> ExitStatus {
        send(self.agent_pid(), signal);
        let status = until("the agent exits", || self.agent.as_mut().unwrap().try_wait().unwrap());
        self.agent = None;
        status
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// `holdover ARGS` on this node. The arguments are split at spaces.
    pub fn command(&self, args: &str) -> Command {
        self.command_from(holdover(), args)
    }

    /// The same as another user, from a copy of the binary that the user can reach.
    pub fn command_as(&self, uid: u32, gid: u32, args: &str) -> Command {
        let mut command = self.command_from(&self.reachable(holdover()), args);
        command
            .uid(uid)
            .gid(gid)
            .current_dir("/")
            .env("XDG_STATE_HOME", self.path(&format!("home-{uid}")));
        command
    }

    fn command_from(&self, binary: &Path, args: &str) -> Command {
        let mut command = Command::new(binary);
        command
            .env("HOLDOVER_SOCKET", self.path("socket"))
            .env("XDG_STATE_HOME", self.path("root"))
            .args(args.split_whitespace())
            .stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn holdover(&self, args: &str) -> Outcome {
        Outcome::of(&mut self.command(args))
    }

    /// A line of bash in which `$H` is holdover on this node.
    pub fn shell(&self, script: &str) -> Command {
        let mut bash = self.command_from(Path::new("bash"), "-c");
        bash.arg(script).env("H", holdover()).env("LC_ALL", "C").current_dir(self.dir.path());
        bash
    }

    /// Runs a [`Self::shell`].
    #[track_caller]
    pub fn bash(&self, script: &str) -> Outcome {
        Outcome::of(&mut self.shell(script))
    }

    pub fn trace(&self, label: &str) -> Trace {
        Trace(self.path(label).into())
    }

    /// `holdover run ARGS -- workload BEHAVIOUR`, named `label` unless the arguments name it.
    pub fn submit(&self, label: &str, args: &str, behaviour: &str) -> Job {
        let name = if args.contains("--name") { String::new() } else { format!("--name {label}") };
        Job::spawn(self.command(&format!("run {name} {args} --")), self.trace(label), behaviour)
    }

    /// [`Self::submit`], and waits for the start.
    #[track_caller]
    pub fn running(&self, label: &str, args: &str, behaviour: &str) -> Job {
        let job = self.submit(label, args, behaviour);
        job.started();
        job
    }

    /// A started workload in this cgroup, which is made if need be. `wrapper` is put before its command.
    #[track_caller]
    pub fn in_cgroup(&self, cgroup: &str, wrapper: &str, label: &str, behaviour: &str) -> Job {
        let mut shell = self.shell(&format!(
            "mkdir -p {cgroup}; echo $$ >{cgroup}/cgroup.procs; exec {wrapper} \"$@\""
        ));
        shell.arg("bash");
        let job = Job::spawn(shell, self.trace(label), behaviour);
        job.started();
        job
    }

    /// A started workload that the agent knows nothing of.
    #[track_caller]
    pub fn stranger(&self, label: &str, behaviour: &str) -> Job {
        let job = Job::spawn(Command::new("env"), self.trace(label), behaviour);
        job.started();
        job
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.json("status")
    }

    #[track_caller]
    pub fn holds(&self) -> Vec<Value> {
        self.status()["holds"].as_array().unwrap().clone()
    }

    /// What `holdover ARGS -o json` prints.
    #[track_caller]
    pub fn json(&self, args: &str) -> Value {
        serde_json::from_str(&self.holdover(&format!("{args} -o json")).ok()).unwrap()
    }

    /// The latest job of this name, once it has finished.
    #[track_caller]
    pub fn finished(&self, name: &str) -> Value {
        let latest = || {
            self.json("status --finished")["jobs"]
                .as_array()?
                .iter()
                .rfind(|job| job["name"] == name)
                .cloned()
        };
        until(&format!("{name} has finished"), latest)
    }

    /// The latest hold of this name, once it is in this phase.
    #[track_caller]
    pub fn await_phase(&self, name: &str, phase: &str) -> Value {
        let latest = || self.holds().into_iter().rfind(|hold| hold["name"] == name);
        until(&format!("{name} is {phase}"), || latest().filter(|hold| hold["phase"] == phase))
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        self.holdover("events -o json")
            .ok()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The first event of this kind for a hold.
    #[track_caller]
    pub fn event(&self, id: &str, kind: &str) -> Option<Value> {
        self.events().into_iter().find(|event| event["id"] == id && event["kind"] == kind)
    }

    /// Waits until neither the agent nor the kernel shows any job.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        until_true("no hold is left", || self.holds().is_empty());
        until_true("no job's cgroup is left", || {
            self.cgroups().iter().all(|root| subdirectories(root).is_empty())
        });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the agent's log\n{}", self.log());
            if let Some(dir) = std::env::var_os("HOLDOVER_TEST_LOGS") {
                let test = std::thread::current().name().unwrap_or("agent").replace("::", "-");
                let _ = fs::write(Path::new(&dir).join(test).with_extension("log"), self.log());
            }
        }
        drop(self.agent.take().map(Reaped));
        kill_clients(&self.path("socket"));
        for dir in self.all_pins() {
            let _ = fs::remove_dir_all(dir);
        }
        for _ in 0..1000 {
            let named = |suffix| self.cgroup_dirs(&format!("{}{suffix}", self.cgroup_root()));
            let roots = ["", ".resets", ".spare"].map(named).concat();
            if roots.is_empty() {
                return;
            }
            roots.iter().for_each(|root| {
                drop(
                    File::options()
                        .write(true)
                        .open(root.join("cgroup.kill"))
                        .and_then(|mut file| std::io::Write::write(&mut file, b"1")),
                )
            });
            roots.iter().for_each(|root| remove_cgroup(root));
            std::thread::sleep(Duration::from_millis(10));
        }
        eprintln!("could not remove {:?}", self.cgroups());
    }
}

/// One that a shell has started would outlast the test, waiting for its agent to come back.
fn kill_clients(socket: &str) {
    let variable = format!("HOLDOVER_SOCKET={socket}");
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    for pid in names.filter_map(|name| name.to_str()?.parse().ok()) {
        let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        // The name first, since reading the environment of a stuck process can block.
        if read("comm") == b"holdover\n"
            && read("environ").split(|byte| *byte == 0).any(|one| one == variable.as_bytes())
        {
            let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

fn subdirectories(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

fn remove_cgroup(dir: &Path) {
    subdirectories(dir).iter().for_each(|child| remove_cgroup(child));
    // Removing a partition can lose its CPUs.
    let partition = File::options().write(true).open(dir.join("cpuset.cpus.partition"));
    let _ = partition.and_then(|mut file| std::io::Write::write(&mut file, b"member"));
    let _ = fs::remove_dir(dir);
}
