//! A Kubernetes with one node, to which a test can add a second. The control plane runs on the host, and
//! each kubelet and containerd in a guest, all in a network namespace that has no way out.
//!
//! [`run`] brings it up around a command, which finds `kubectl` with our plugin, `helm` and `KUBECONFIG` set up.
//! Tests and the demo drive it through [`Cluster`] and [`Pod`].

mod bench;
mod binaries;
mod client;
mod control_plane;
mod demo;
mod fleet;
mod nfs;
mod node;
mod pod;
mod power;
mod release;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use holdover_tests::shard::Shard;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

pub use self::client::Cluster;
use self::control_plane::ControlPlane;
pub use self::nfs::Export;
use self::node::Node;
pub use self::pod::{Pod, Spec, overlap};
use crate::image::{Image, Member, Role};
use crate::{Kernel, programs};

/// Set, to the cluster's directory, in all that runs inside the network namespace.
const DIR: &str = "HOLDOVER_CLUSTER";
/// Set there too, if the usual mode is `manage`.
const MANAGE: &str = "HOLDOVER_CLUSTER_MANAGE";

#[derive(Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
pub enum Driver {
    Cgroupfs,
    Systemd,
}

/// Who chooses pods' CPUs. The kubelet's policy goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Mode {
    Guard,
    Manage,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// The agent's mode, for the tests that do not choose one
    #[arg(long, default_value = "guard")]
    mode: Mode,
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// The cgroup driver of the kubelet and of the runtime
    #[arg(long, default_value = "cgroupfs")]
    driver: Driver,
    /// Has the Kubernetes binaries, etcd and helm [default: conda-forge's, through micromamba]
    #[arg(long, env = "HOLDOVER_KUBERNETES", value_name = "DIR")]
    binaries: Option<PathBuf>,
    /// Debian's containerd-1.7 or containerd-2, or a directory with containerd, its shim and ctr, or with crio and pinns
    #[arg(long, default_value = "containerd-1.7")]
    runtime: PathBuf,
}

#[derive(clap::Subcommand)]
pub enum Task {
    /// Run the Kubernetes suite
    Test {
        /// Run only this share of them
        #[arg(long, value_name = "I/N", default_value = "1/1")]
        shard: Shard,
        /// Run only the tests whose names have one of these in them
        filters: Vec<String>,
    },
    /// Force-delete pods on two nodes without the agent, then with it
    Demo,
    /// Measure how soon a waiting pod's container is created, with and without the annotation
    Bench,
    /// Measure `kubectl holdover` and a search for Leases, on nodes that exist only in the API server
    Fleet,
    /// Run a command on the host [default: a shell]
    Exec { command: Vec<String> },
    /// Run a bash script in the guest, from within `exec`
    Guest { script: String },
}

pub fn run(options: &Options, task: &Task) -> Result<()> {
    if let Task::Guest { script } = task {
        print!("{}", Cluster::find().guest(script));
        return Ok(());
    }
    match std::env::var_os(DIR) {
        None => prepare(options, task),
        Some(dir) => bring_up(options, task, dir.into()),
    }
}

/// Fetches and builds all that needs the network, then runs this program again without one.
fn prepare(options: &Options, task: &Task) -> Result<()> {
    let dir = TempDir::with_prefix("holdover-cluster-")?;
    let binaries = binaries::find(options.binaries.as_deref())?;
    let programs = programs::build(&[
        "holdover",
        "workload",
        "kubernetes",
        "device-plugin",
        "dra-driver",
        "cri",
        "seal",
        "pest",
    ])?;
    let image = Image::get(options.kernel, Role::Node(Member::First))?;
    let (busybox, runtime) = (image.base.join("busybox"), dir.path().join(node::RUNTIME));
    match options.runtime.to_str() {
        Some("containerd-1.7") => fs::create_dir(runtime)?,
        Some("containerd-2") => symlink(image.containerd_2()?, runtime)?,
        _ => symlink(options.runtime.canonicalize().context("finding --runtime")?, runtime)?,
    }
    drop(image);
    // It takes minutes to build, and only one test needs it.
    let wants = |filter: &String| release::TEST.contains(filter);
    if matches!(task, Task::Test { filters, .. } if filters.is_empty() || filters.iter().any(wants))
    {
        release::stage(dir.path())?;
    }
    symlink(binaries, dir.path().join("bin"))?;
    for (name, file) in programs {
        // They are copied through an emulated machine, where symbols are only weight.
        holdover_tests::run(
            Command::new("strip")
                .arg("--strip-debug")
                .arg(file)
                .arg("-o")
                .arg(dir.path().join(name)),
        );
    }
    fs::create_dir(dir.path().join("plugins"))?;
    symlink("../holdover", dir.path().join("plugins/kubectl-holdover"))?;
    node::pack_images(dir.path(), &busybox)?;

    let mut again = Command::new("unshare");
    again.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
    // The API server dials a node's address, and the guest would drop what seemed to come from itself.
    let network = r#"PATH=$PATH:/usr/sbin; ip link set lo up; for node in 15 16; do ip route add local 10.0.2.$node dev lo src 127.0.0.1; done; exec "$@""#;
    again.args(["--net", "sh", "-ec", network, "sh"]);
    again.arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    let path = format!("{0}/bin:{0}/plugins:{1}", dir.path().display(), std::env::var("PATH")?);
    again.env(DIR, dir.path()).env("PATH", path).env("KUBECONFIG", dir.path().join("kubeconfig"));
    again.envs((options.mode == Mode::Manage).then_some((MANAGE, "1")));
    for cache in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
        again.env(cache, dir.path().join("cache"));
    }
    // Emulation is slow, and the kubelet's own timers are long.
    if std::env::var_os("HOLDOVER_TEST_TIMEOUT").is_none() {
        again.env("HOLDOVER_TEST_TIMEOUT", "180");
    }
    for proxy in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
        again.env_remove(proxy);
    }
    crate::machine::end_with_us(&mut again);
    ensure!(again.status().context("running unshare")?.success(), "the cluster's task failed");
    Ok(())
}

fn bring_up(options: &Options, task: &Task, dir: PathBuf) -> Result<()> {
    let control_plane = ControlPlane::start(&dir)?;
    if matches!(task, Task::Fleet) {
        return fleet::run(&Cluster::find());
    }
    fs::write(dir.join(node::KUBECONFIG), control_plane.kubeconfig(node::GATEWAY))?;
    fs::write(dir.join(node::OPTIONS), serde_json::to_vec(options)?)?;
    Node::boot(&dir, Member::First)?
        .serve(&dir, || power::with_switch(&dir, || carry_out(task, &dir)))
}

fn carry_out(task: &Task, dir: &Path) -> Result<()> {
    let cluster = Cluster::find();
    cluster.await_node();
    let mut command = match task {
        Task::Demo => return demo::play(&cluster),
        Task::Bench => return bench::run(&cluster),
        Task::Fleet | Task::Guest { .. } => unreachable!("it boots no node"),
        Task::Test { shard, filters } => {
            let program = dir.join("kubernetes");
            let listed = holdover_tests::run(Command::new(&program).arg("--list").args(filters));
            let tests = shard.of(listed.lines().filter_map(|line| line.strip_suffix(": test")));
            ensure!(!tests.is_empty(), "no test matches");
            let mut suite = Command::new(program);
            // The tests share the cluster, so they take turns.
            suite.args(["--test-threads", "1", "--exact"]).args(tests);
            suite
        }
        Task::Exec { command } => {
            let mut shell = Command::new(command.first().map_or("bash", String::as_str));
            shell.args(command.iter().skip(1));
            shell
        }
    };
    cluster.install(&[]);
    crate::machine::end_with_us(&mut command);
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}
