//! `holdover agent`: start-up and shutdown.

mod args;
pub mod bpf;
mod kubernetes;
mod log;
mod pools;
mod settings;
mod upkeep;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use holdover_api::DEFAULT_SOCKET;
use resource_manager::MAX_HOLDS;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

pub use self::args::{AgentArgs, NodeArgs};
use self::bpf::{Abilities, DEFAULT_OPEN_FILES};
use self::kubernetes::Kubernetes;
use self::settings::{Fixed, Flags, Settings};
use self::upkeep::Upkeep;
use crate::batch::external::{self, Acquired};
use crate::batch::run::{Jobs, Remains};
use crate::config::{Config, Mode};
use crate::devices::{Resets, Scanner, Tracker, Users};
use crate::enforce::devices::DeviceGuard;
use crate::engine::trim::trim;
use crate::engine::{Engine, ScanLoop};
use crate::linux;
use crate::linux::cgroups::{Cgroup, RootName};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::task_watch::TaskWatch;
use crate::pods::Pods;
use crate::server::grpc::{DESCRIPTORS, Limits, Listener, Service};
use crate::server::metrics::Monitor;
use crate::state::history::HistoryLog;
use crate::state::journal::{Owner, Store};
use crate::util::failure::Failure;
use crate::util::text::reason;
use crate::util::threads::{self, aside};
use crate::util::{Current, Output};

const DEFAULT_STATE_DIR: &str = "/run/holdover/state";

/// What tells one agent from another on a node.
pub struct Places {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub history_dir: PathBuf,
    pub root_name: RootName,
}

impl Places {
    pub fn new(args: &NodeArgs, socket: Option<PathBuf>, config: &mut Config) -> Self {
        let state_dir = args.state_dir.clone().or(config.state_dir.take().map(|it| it.0.0));
        let state_dir = state_dir.unwrap_or(DEFAULT_STATE_DIR.into());
        Self {
            socket: socket
                .or(config.socket.take().map(|it| it.0.0))
                .unwrap_or(DEFAULT_SOCKET.into()),
            history_dir: config.history_dir.take().map_or(state_dir.clone(), |it| it.0.0),
            state_dir,
            root_name: args
                .cgroup_root
                .clone()
                .or(config.cgroup_root.take().map(|it| it.0))
                .unwrap_or_default(),
        }
    }
}

/// `who` is the command, which must be root's.
pub fn load_config(args: &NodeArgs, who: &str) -> Result<Config, Failure> {
    let config = args.config.as_deref().map(Config::load).transpose().map_err(Failure::refused)?;
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::refused(format!(
            "{who} manages cgroups, so it must be root; run it with sudo"
        )));
    }
    Ok(config.unwrap_or_default())
}

/// Catches SIGTERM and SIGINT from now on. The future ends with the first.
pub fn stopped() -> Result<impl Future<Output = ()>, String> {
    let stop = |kind| signal(kind).map_err(|error| format!("cannot catch signals: {error}"));
    let (mut terminate, mut interrupt) =
        (stop(SignalKind::terminate())?, stop(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub fn resets_cgroup(root: &Cgroup) -> PathBuf {
    PathBuf::from(format!("{}.resets", root.unified().display()))
}

pub fn run(args: AgentArgs, socket: Option<PathBuf>, output: Output) -> Result<(), Failure> {
    let config = load_config(&args.node, "the agent")?;
    let descriptors = make_room_for_descriptors();
    let asked = args.log_format.or((output == Output::Json).then_some(output));
    let _flushed_on_drop =
        log::start(asked.or(config.log_format.as_ref().map(|it| it.0)).unwrap_or(output));
    threads::block_on(async {
        serve(args, socket, config, descriptors).await.map_err(Failure::refused)
    })
}

async fn serve(
    args: AgentArgs,
    socket: Option<PathBuf>,
    mut config: Config,
    descriptors: u64,
) -> Result<(), String> {
    let stopped = stopped()?;
    let hangups =
        signal(SignalKind::hangup()).map_err(|error| format!("cannot catch signals: {error}"))?;
    threads::keep_a_worker();
    // Whatever the caller's was: the group must reach the socket, and jobs read their cgroups.
    umask(rustix::fs::Mode::from_raw_mode(0o022));
    let flags = Flags { cpu_pool: args.cpu_pool, mode: args.kubernetes };
    if flags.mode == Some(Mode::Observe) {
        config.only_observe();
    }
    let fixed = Fixed::of(&config);
    let Places { socket, state_dir, history_dir, root_name } =
        Places::new(&args.node, socket, &mut config);
    let kubernetes = match args.kubernetes {
        Some(mode) => Some(Kubernetes::prepare(mode, args.node.node_name, &mut config).await?),
        None => None,
    };
    let (pools, topology) = flags.pools(&mut config)?;

    let boot = linux::boot_id().map_err(|error| error.to_string())?;
    let (store, mut records) = Store::open(&state_dir, boot.clone(), root_name.to_string())?;
    let listener = Listener::bind(&socket, config.group.as_ref().map(|it| it.0.0))?;
    let monitor = match args.node.metrics_address.or(config.metrics_address.take().map(|it| it.0)) {
        Some(address) => Some(Monitor::bind(address)?),
        None => None,
    };
    let (root, _root_lock) = claim_root(&root_name)?;
    pools.fit(&root, &topology).inspect_err(|_| root.remove_if_unused())?;
    external::merge_notes(&root, &mut records).map_err(|error| error.to_string())?;
    let remains = Remains::start_reading(root.clone(), &records).await;
    let abilities = abilities(&config, &root, &root_name);
    let Settings { node, terms, site, classes, allow, require, caveats: config_lacks, .. } =
        Settings::new(config, &flags, (pools, topology), &root);
    let (kernel_lacks, partitions) = (abilities.caveats(), site.partitions);
    let caveats = [&kernel_lacks[..], &config_lacks].concat();

    let ((probe, closes), classes) = (abilities.files.ok().unzip(), Current::new(classes));
    let scanner = Arc::new(Scanner {
        classes: classes.clone(),
        users: Users::new(allow, root.clone(), probe.map(Tracker::new)),
        resets: Resets::open(classes, &state_dir, &boot, resets_cgroup(&root)),
        require: Current::new(require),
    });
    if kubernetes.is_some() {
        scanner.resets.mark_all_dirty();
    }
    if records.iter().any(|record| matches!(record.owner, Owner::Acquired(_))) {
        scanner.resets.distrust_absence();
    }
    let guard = match abilities.filter {
        None => DeviceGuard::lists(),
        Some(Ok(filter)) => DeviceGuard::filter(filter),
        Some(Err(_)) => DeviceGuard::absent(&root),
    };
    let watch = TaskWatch::new(abilities.tasks.ok())
        .map_err(|error| format!("cannot watch cgroups: {error}"))?;
    let (pods, sources) =
        kubernetes.map(|it| it.split(site, root.hierarchy().clone(), watch.clone())).unzip();
    let (acquired, archive) =
        (Acquired::new(root.clone(), watch.clone()), HistoryLog::open(history_dir)?);
    let (jobs, outside) = (
        Jobs::new(root.clone(), watch, guard, partitions),
        ScanLoop::new(scanner.clone(), closes).await,
    );
    let (mut engine, handles) =
        Engine::open(node, (store, records, remains), archive, jobs, acquired, pods, outside)
            .await?;

    // The gate and the watch say for themselves when they fail to connect.
    let of_pods = engine.pods().map(Pods::caveats).unwrap_or_default();
    caveats
        .iter()
        .cloned()
        .chain(engine.caveats().filter(|it| !of_pods.contains(it)))
        .for_each(|caveat| warn!("{caveat}"));
    let (terms, caveats) = (Current::new(terms), Current::new(caveats));
    let limits = Limits::new(terms.clone(), descriptors);
    let config = args.node.config.and_then(|path| std::path::absolute(path).ok());
    let service =
        Service { engine: handles.clone(), scanner: scanner.clone(), terms, caveats, config };
    let api = aside("accept", listener.server(service.clone(), limits))?;
    let monitor =
        monitor.map(|it| aside("monitor", it.serve(Some(service.clone())))).transpose()?;
    let mut upkeep = Upkeep {
        hangups,
        listener,
        service,
        state_dir,
        root,
        flags,
        fixed,
        kernel_lacks,
        config_lacks,
    };
    let sources =
        sources.map(|it| it.serve(handles.node, engine.follow_inventory(), scanner.clone()));
    let (version, pool) = (env!("CARGO_PKG_VERSION"), &engine.ledger().node().pool);
    info!("holdover {version} is ready on {}, with the CPU pool {pool:?}", socket.display());
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        warn!("cannot tell systemd that the agent is ready: {}", reason(&error));
    }
    let outcome = tokio::select! {
        () = engine.run() => Ok(()),
        failed = api => failed,
        failed = upkeep.run() => failed,
        Some(failed) = OptionFuture::from(monitor) => failed,
        Some(failed) = OptionFuture::from(sources) => failed,
        () = stopped => Ok(()),
    };
    engine.do_chores();
    engine.history().archive().close();
    engine.jobs().tidy(engine.ledger());
    scanner.resets.end_all();
    // Other threads have the probes until the process ends, so nothing drops them.
    bpf::pins(&root_name).as_deref().into_iter().for_each(holdover_ebpf::unpin_unattached);
    info!("stopped; {} unfinished jobs are left as they are", engine.ledger().unsorted().len());
    outcome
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

fn claim_root(name: &RootName) -> Result<(Cgroup, std::fs::File), String> {
    let root = Cgroup::root(Hierarchy::discover()?, name);
    let locked = root.create().and_then(|()| root.lock()).and_then(|lock| {
        let prepare = |lock| root.widen().and_then(|()| root.enable_controllers()).map(|()| lock);
        lock.map(prepare).transpose()
    });
    match locked {
        Ok(Some(lock)) => Ok((root, lock)),
        Ok(None) => Err(format!(
            "another agent is running on the cgroup {}; stop it, or give this one its own --cgroup-root",
            root.unified().display()
        )),
        Err(error) => {
            root.remove_if_unused();
            Err(format!(
                "{error}; the agent needs Linux 6.1 or later, and the host's cgroups, writable"
            ))
        }
    }
}

/// What the kernel allows and the config wants of BPF.
fn abilities(config: &Config, root: &Cgroup, name: &RootName) -> Abilities {
    const OFF: &str = "turned off in the config";
    let (ebpf, files) = (config.ebpf.unwrap_or(true), config.file_probes.unwrap_or(true));
    let mut pins = bpf::pins(name);
    pins.take_if(|_| !(ebpf && files)).as_deref().into_iter().for_each(holdover_ebpf::unpin);
    if !ebpf {
        return Abilities::none(root.hierarchy(), OFF);
    }
    let open_files = config.max_open_files.map_or(DEFAULT_OPEN_FILES, NonZeroU32::get);
    let mut abilities = Abilities::load(root.hierarchy(), name, open_files, pins);
    if !files {
        abilities.files = Err(OFF.to_owned());
    }
    // Parsing the kernel's BTF took tens of MiB.
    trim();
    abilities
}
