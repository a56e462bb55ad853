//! `holdover agent`: start-up and shutdown.

mod args;
pub mod bpf;
mod kubernetes;
mod log;
mod pools;
mod reload;
mod settings;
pub mod supervisor;
mod workloads;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use holdover_api::DEFAULT_SOCKET;
use holdover_api::v1::{Enforcement, Mechanism};
use holdover_ebpf::{KernelTypes, PinDirs};
use resource_manager::pods::Mode;
use resource_manager::{Cordons, MAX_HOLDS, Node};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

pub use self::args::{AgentArgs, NodeArgs};
use self::bpf::{Abilities, DEFAULT_OPEN_FILES, Unavailable};
use self::kubernetes::Kubernetes;
use self::pools::{Flags, Pools};
use self::reload::Reloader;
use self::settings::{Fixed, Loaded};
use self::workloads::Kinds;
use crate::batch::external::{self, ExternalHolds};
use crate::batch::run::{Jobs, RestoreUse, Survivors};
use crate::config::{AbsolutePath, Config};
use crate::devices::{Resets, Scanner, Tracker, Users};
use crate::enforce::cpuset;
use crate::enforce::devices::{DeviceGuard, DeviceRules};
use crate::engine::{Configure, Engine, Handle, History, Io, ScanLoop};
use crate::kubernetes::Pods;
use crate::linux;
use crate::linux::cgroups::{Cgroup, RootName};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::hotplug::Hotplug;
use crate::linux::listing::Listing;
use crate::linux::malloc;
use crate::linux::task_watch::TaskWatch;
use crate::server::grpc::{self, DESCRIPTORS, Limits, Listener, Service};
use crate::server::metrics::{Backend, Monitor};
use crate::state::accounting::Accounting;
use crate::state::history::HistoryLog;
use crate::state::journal::Journal;
use crate::state::{Owner, cordons};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::failure::{Failure, Result, refuse};
use crate::util::text::reason;
use crate::util::threads::{self, aside};
use crate::util::{Current, Output};
use crate::volumes::{WriteTracker, Writers};

const DEFAULT_STATE_DIR: &str = "/run/holdover/state";
const DEFAULT_LASTING_DIR: &str = "/var/lib/holdover";

/// What tells one agent from another on a node.
pub struct Paths {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub history_dir: PathBuf,
    /// For what is to outlast a reboot.
    pub lasting_dir: PathBuf,
    pub root_name: RootName,
}

impl Paths {
    pub fn new(args: &NodeArgs, socket: Option<PathBuf>, config: &mut Config) -> Self {
        let take = |path: &mut Option<AbsolutePath>| path.take().map(|path| path.0);
        let socket = socket.or(take(&mut config.socket)).unwrap_or(DEFAULT_SOCKET.into());
        let state_dir = args.state_dir.clone().or(take(&mut config.state_dir));
        let chosen = take(&mut config.history_dir).or(state_dir.clone());
        // A pod's `/var/lib` is not the node's.
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let lasting = if is_in_pod { DEFAULT_STATE_DIR } else { DEFAULT_LASTING_DIR };
        let root_name = args.cgroup_root.clone().or(config.cgroup_root.take().map(|name| name.0));
        Self {
            socket,
            state_dir: state_dir.unwrap_or(DEFAULT_STATE_DIR.into()),
            history_dir: chosen.clone().unwrap_or(DEFAULT_STATE_DIR.into()),
            lasting_dir: chosen.unwrap_or(lasting.into()),
            root_name: root_name.unwrap_or_default(),
        }
    }
}

/// `who` is the command, which must be root's.
pub fn load_config(args: &NodeArgs, who: &str) -> Result<Config> {
    let config = args.config.as_deref().map(Config::load).transpose()?;
    if !rustix::process::geteuid().is_root() {
        refuse!("{who} manages cgroups, so it must be root; run it with sudo");
    }
    Ok(config.unwrap_or_default())
}

/// What would not work of a config that an agent on this node would take. Can block.
pub fn check_config(path: &std::path::Path) -> Result<Vec<String>> {
    let (mut config, flags) = (Config::load(path)?, Flags { cpu_pool: None, mode: None });
    let limits = config.devices.values().map(|class| (class.default_runtime, class.max_runtime));
    let is_cut = limits
        .chain([(config.default_runtime, config.max_runtime)])
        .any(|(default, max)| max.is_some() && default > max);
    let cut = is_cut.then(|| {
        "a default_runtime is longer than its max_runtime, which counts in its place".to_owned()
    });
    let name = config.cgroup_root.take().map(|name| name.0).unwrap_or_default();
    let (pools, root) =
        (Pools::new(&flags, &mut config)?, Cgroup::root(Hierarchy::discover()?, &name));
    let Loaded { engine: Configure { classes, .. }, caveats, .. } =
        Loaded::new(config, &flags, pools, &root);
    let empty = classes
        .list()
        .into_iter()
        .filter(|(name, all)| all.is_empty() && classes.is_configured(name));
    Ok(empty
        .map(|(name, _)| format!("the class {name} matches no device, so jobs would wait for it"))
        .chain(caveats)
        .chain(cut)
        .collect())
}

/// Catches SIGTERM and SIGINT from now on. The future ends with the first.
pub fn stopped() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn catch(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Failure::cannot("catch signals", error))
}

pub fn resets_cgroup(root: &Cgroup) -> PathBuf {
    PathBuf::from(format!("{}.resets", root.unified().display()))
}

pub fn run(args: AgentArgs, socket: Option<PathBuf>, output: Output) -> Result {
    let config = load_config(&args.node, "the agent")?;
    malloc::share_one_arena();
    let max_files = make_room_for_descriptors();
    // Whatever the caller's was: the group must reach the socket, and jobs read their cgroups.
    umask(rustix::fs::Mode::from_raw_mode(0o022));
    let asked = args.log_format.or((output == Output::Json).then_some(output));
    let _flushed_on_drop =
        log::start(asked.or(config.log_format.as_ref().map(|format| format.0)).unwrap_or(output));
    match (args.kubernetes, args.supervised) {
        (Some(mode), None) => threads::block_on(supervisor::run(mode, args, socket, config)),
        _ => threads::block_on(serve(args, socket, config, max_files)),
    }
}

async fn serve(args: AgentArgs, socket: Option<PathBuf>, mut config: Config, files: u64) -> Result {
    let stopped = stopped()?;
    let hangups = catch(SignalKind::hangup())?;
    threads::keep_a_worker();
    let types = config.ebpf.unwrap_or(true).then(|| spawn_blocking(KernelTypes::read));
    let flags = Flags { cpu_pool: args.cpu_pool, mode: args.kubernetes };
    if flags.mode == Some(Mode::Observe) {
        config.only_observe();
    }
    let fixed = Fixed::of(&config);
    let Paths { socket, state_dir, history_dir, lasting_dir, root_name } =
        Paths::new(&args.node, socket, &mut config);
    let mut kubernetes = match args.kubernetes.zip(args.supervised) {
        Some((mode, restarts)) => {
            Some(Kubernetes::prepare(mode, restarts, args.node.node_name, &mut config).await?)
        }
        None => None,
    };
    let pools = Pools::new(&flags, &mut config)?;

    let boot = linux::boot_id()?;
    let (mut journal, mut records) =
        Journal::open(&state_dir, boot.clone(), root_name.to_string())?;
    let cordons = stored_cordons(lasting_dir.clone()).await?;
    let listener = Listener::bind(&socket, config.group.as_ref().map(|group| group.0))?;
    let configured_address = config.metrics_address.take().map(|address| address.0);
    let monitor = match &mut kubernetes {
        Some(kubernetes) => kubernetes.port.take().map(Monitor::from),
        None => args.node.metrics_address.or(configured_address).map(Monitor::bind).transpose()?,
    };
    let (root, _root_lock) = claim_root(&root_name)?;
    pools.fit(&root).inspect_err(|_| root.remove_if_unused())?;
    external::merge_xattrs(&root, &mut records)?;
    let survivors = Survivors::start_reading(root.clone(), &records).await;
    let guards_pods = flags.mode.is_some_and(|mode| mode != Mode::Observe);
    let types = OptionFuture::from(types).await.transpose();
    let types = types.map_err(|error| Failure::cannot("read the kernel's BTF", error))?;
    let abilities = abilities(types, &config, &root, &root_name, guards_pods);
    let Loaded { engine, settings, caveats, .. } = Loaded::new(config, &flags, pools, &root);
    let (Configure { node, classes, allow, require }, config_lacks) = (engine, caveats);
    let mut kernel_lacks = abilities.caveats(guards_pods);
    let (settings, classes) = (Current::new(settings), Current::new(classes));

    let (probe, closes, writes) = match abilities.files {
        Ok((probe, closes, writes)) => (Some(probe), Some(closes), Some(WriteTracker::new(writes))),
        Err(_) => (None, None, None),
    };
    let scanner = Arc::new(Scanner {
        classes: classes.clone(),
        users: Users::new(
            allow,
            root.clone(),
            Listing::new(abilities.iterators.ok()),
            probe.map(Tracker::new),
        ),
        resets: Resets::open(classes, &state_dir, &boot, resets_cgroup(&root)),
        require: Current::new(require),
    });
    if kubernetes.is_some() {
        scanner.resets.mark_all_dirty();
    }
    if records.iter().any(|record| matches!(record.owner, Owner::Acquired(_))) {
        scanner.resets.distrust_absence();
    }
    let guard = DeviceGuard::new(&root, abilities.filter.and_then(Result::ok));
    let devices = match guard {
        DeviceGuard::Lists(_) => Mechanism::CgroupV1,
        DeviceGuard::Filter { .. } => Mechanism::CgroupV2,
        DeviceGuard::Absent => Mechanism::None,
    };
    let cpus = if root.cpuset_v1().is_some() { Mechanism::CgroupV1 } else { Mechanism::CgroupV2 };
    let watch = TaskWatch::new(abilities.tasks.ok());
    let watch = watch.map_err(|error| Failure::cannot("watch cgroups", error))?;
    let hotplug =
        Hotplug::listen().map_err(|error| Failure::cannot("listen for hotplug", error))?;
    let history = History::new(HistoryLog::open(history_dir)?, grpc::log_event);
    let scans =
        ScanLoop::new(scanner.clone(), Writers::new(writes, scanner.users.clone()), closes).await;
    let (handle, inbox) = Handle::new();

    let rules = DeviceRules::new(guard);
    let to_engine = handle.clone();
    let accounting =
        Accounting::open(&lasting_dir, move |stored| to_engine.notify(RestoreUse::of(stored)));
    let accounting =
        accounting.map_err(|error| Failure::cannot("start a thread", reason(&error)))?;
    let pods = |of: &Kubernetes| {
        of.pods(&root, watch.clone(), abilities.fence.and_then(Result::ok), settings.clone())
    };
    let kinds = Kinds {
        jobs: Jobs::new(
            root.clone(),
            handle.clone(),
            watch.clone(),
            rules,
            scans.inventory(),
            accounting.clone(),
        ),
        external: ExternalHolds::new(root.clone(), handle.clone(), watch.clone()),
        pods: kubernetes.as_ref().map(pods),
    };
    let (workloads, holds) = kinds.recover(records, survivors, &node.pool, &mut journal).await?;
    let io = Io { journal, history, scans, watch: watch.clone(), hotplug, inbox };
    let mut engine = Engine::open(Node { cordons, ..node }, holds, workloads, io);
    kernel_lacks.extend(watch.confirm_probe().err().map(bpf::no_task_probe));

    // The gate and the watch say for themselves when they fail to connect.
    let of_pods = engine.get::<Pods>().map(|pods| pods.health.caveats()).unwrap_or_default();
    let caveats = [&kernel_lacks[..], &config_lacks].concat();
    let of_engine = engine.caveats().filter(|caveat| !of_pods.contains(caveat));
    for caveat in caveats.iter().cloned().chain(of_engine) {
        warn!("{caveat}");
    }
    let service = Service {
        engine: handle.clone(),
        scanner: scanner.clone(),
        settings: settings.clone(),
        enforcement: Enforcement { cpus: cpus.into(), devices: devices.into() },
        caveats: Current::new(caveats),
        accounting,
        cordons_dir: Arc::new(lasting_dir.into()),
        config: args.node.config.and_then(|path| std::path::absolute(path).ok()),
    };
    let limits = Limits::new(settings, files);
    let api = aside("accept", listener.server(service.clone(), limits))?;
    let backend = Backend::Agent(service.clone().into());
    let monitor = monitor.map(|monitor| aside("monitor", monitor.serve(backend)));
    let (monitor, caveats) = (monitor.transpose()?, [kernel_lacks, config_lacks]);
    let mut reloader =
        Reloader { hangups, listener, service, state_dir, root, flags, fixed, caveats };
    let inventory = engine.scans().inventory();
    let sources = kubernetes.map(|sources| sources.serve(handle, inventory, scanner.clone()));
    let (version, pool) = (env!("CARGO_PKG_VERSION"), &engine.ledger().node().pool);
    info!("holdover {version} is ready on {}, with the CPU pool {pool:?}", socket.display());
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        warn!("cannot tell systemd that the agent is ready: {}", reason(&error));
    }
    let outcome = tokio::select! {
        () = engine.run() => Ok(()),
        failed = api => failed,
        failed = reloader.run() => failed,
        Some(failed) = OptionFuture::from(monitor) => failed,
        Some(failed) = OptionFuture::from(sources) => failed,
        () = stopped => Ok(()),
    };
    engine.shutdown();
    scanner.resets.end_all();
    // Other threads have the probes until the process ends, so nothing drops them.
    bpf::pins(&root_name).iter().for_each(holdover_ebpf::unpin_unattached);
    info!("stopped; {} unfinished jobs are left as they are", engine.ledger().unsorted().len());
    outcome
}

/// An agent that cannot know what is out of service would grant it.
async fn stored_cordons(dir: PathBuf) -> Result<Cordons> {
    let hangs = Failure::refused(format!("{} does not answer; check its disk", dir.display()));
    let read = run_with_deadline(Kind::Cordons, "", move || cordons::load(&dir))
        .await
        .map_err(|_| hangs)?;
    read.map_err(|error| {
        Failure::refused(format!("{error}; mend it, or remove it to put all back in service"))
    })
}

/// Each job costs a few descriptors. Returns the limit.
///
/// Call before any thread is started. After that, each growth of the table waits for an RCU grace period.
fn make_room_for_descriptors() -> u64 {
    let hard = getrlimit(Resource::Nofile).maximum.unwrap_or(DESCRIPTORS);
    for most in [hard, hard.max(DESCRIPTORS)].map(Some) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    }
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(DESCRIPTORS);
    let last = limit.min(8 * MAX_HOLDS as u64).saturating_sub(1);
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), last as i32);
    limit
}

fn claim_root(name: &RootName) -> Result<(Cgroup, std::fs::File)> {
    let root = Cgroup::root(Hierarchy::discover()?, name);
    let unusable = |error| {
        root.remove_if_unused();
        let remedy = "the agent needs Linux 6.1 or later, and the host's cgroups, writable";
        Failure::refused(format!("{error}; {remedy}"))
    };
    let Some(lock) = root.create().and_then(|()| root.lock()).map_err(unusable)? else {
        let path = root.unified();
        refuse!(
            "another agent is running on the cgroup {}; stop it, or give this one its own --cgroup-root",
            path.display()
        );
    };
    cpuset::widen_root(&root).and_then(|()| root.enable_controllers()).map_err(unusable)?;
    Ok((root, lock))
}

/// What the kernel allows and the config wants of BPF. There are no `types` if it wants none.
fn abilities(
    types: Option<Result<KernelTypes, holdover_ebpf::Error>>,
    config: &Config,
    root: &Cgroup,
    name: &RootName,
    guards_pods: bool,
) -> Abilities {
    let (ebpf, files) = (types.is_some(), config.file_probes.unwrap_or(true));
    let mut pins = bpf::pins(name);
    let PinDirs { files: of_devices, writes, fence } = &mut pins;
    for (dir, is_used) in [(of_devices, files), (writes, files), (fence, guards_pods)] {
        if let Some(unused) = dir.take_if(|_| !(ebpf && is_used)) {
            holdover_ebpf::unpin(&unused);
        }
    }
    let Some(types) = types else {
        return Abilities::none(root.hierarchy(), Unavailable::TurnedOff);
    };
    let open_files = config.max_open_files.map_or(DEFAULT_OPEN_FILES, NonZeroU32::get);
    let mut abilities = Abilities::load(types, root.hierarchy(), name, open_files, pins);
    if !files {
        abilities.files = Err(Unavailable::TurnedOff);
    }
    // Parsing the kernel's BTF took tens of MiB.
    malloc::trim();
    abilities
}
