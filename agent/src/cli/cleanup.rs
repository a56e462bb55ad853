//! `holdover cleanup`: removes all that an agent has left on its node.

use std::path::PathBuf;

use resource_manager::CpuSet;
use resource_manager::enforcement::Cpuset;
use resource_manager::pods::{Cpus, PodRecord};

use crate::batch::external;
use crate::cli::{CleanupArgs, print};
use crate::daemon::{Places, bpf, load_config, resets_cgroup, stopped};
use crate::devices;
use crate::enforce::{cpuset, limits};
use crate::kubernetes::apiserver;
use crate::kubernetes::kubelet::NodeFiles;
use crate::linux::cgroups::Cgroup;
use crate::linux::hierarchy::Hierarchy;
use crate::linux::{self, is_gone, partition, topology};
use crate::server::metrics::Monitor;
use crate::state::history::HistoryLog;
use crate::state::journal::Journal;
use crate::state::{Owner, Record};
use crate::util::Output;
use crate::util::failure::Failure;
use crate::util::text::{count, list, say};

pub fn run(args: CleanupArgs, socket: Option<PathBuf>, output: Output) -> Result<(), Failure> {
    if args.all_nodes {
        return crate::util::threads::block_on(async {
            let failed = |cause| {
                Failure::refused(format!("cannot remove the nodes' conditions and taints: {cause}"))
            };
            say(format!(
                "cleared {}",
                count(apiserver::clear_all().await.map_err(failed)?, "node")
            ));
            print(output, &serde_json::json!({ "clean": true }), |_| Vec::new())
        });
    }
    let mut config = load_config(&args.node, "cleanup")?;
    let places = Places::new(&args.node, socket, &mut config);
    crate::util::threads::block_on(async {
        clean(&places, NodeFiles::new(1).shared_pool(&config.kubernetes))
            .map_err(Failure::refused)?;
        if let Some(name) = &args.node.node_name {
            let failed = |cause| {
                Failure::refused(format!("cannot remove the node's condition and taint: {cause}"))
            };
            apiserver::clear(name).await.map_err(failed)?;
        }
        say("this node is clean");
        print(output, &serde_json::json!({ "clean": true }), |_| Vec::new())?;
        if args.stay {
            let stopped = stopped()?;
            let monitor = async {
                match args.node.metrics_address {
                    Some(address) => Monitor::bind(address)?.serve(None).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = stopped => {}
                failed = monitor => return failed,
            }
        }
        Ok(())
    })
}

/// Changes nothing if an agent, a job or an acquired hold is still there.
fn clean(
    Places { socket, state_dir, history_dir, root_name }: &Places,
    shared: Option<CpuSet>,
) -> Result<(), String> {
    let words = |error: linux::Error| error.to_string();
    if std::os::unix::net::UnixStream::connect(socket).is_ok() {
        return Err(format!("an agent is listening on {}; stop it first", socket.display()));
    }
    let hierarchy = Hierarchy::discover().map_err(|error| error.to_string())?;
    let root = Cgroup::root(hierarchy.clone(), root_name);
    let _lock = match root.lock() {
        Ok(None) => {
            return Err(format!("an agent is running on the cgroup {root_name}; stop it first"));
        }
        Err(error) if !is_gone(&error.source) => return Err(words(error)),
        locked => locked.ok(),
    };
    let jobs = root.jobs().map_err(words)?;
    let occupied =
        jobs.iter().filter(|(_, job)| job.processes().map_or(true, |pids| !pids.is_empty()));
    let occupied = list(occupied.map(|(id, _)| id));
    if !occupied.is_empty() {
        return Err(format!(
            "these jobs still have processes: {occupied}; start the agent and delete them first"
        ));
    }
    let (journal, mut records) =
        Journal::open(state_dir, linux::boot_id().map_err(words)?, root_name.to_string())?;

    external::merge_xattrs(&root, &mut records).map_err(words)?;
    let lives = |record: &&Record| matches!(&record.owner, Owner::Acquired(custody) if external::is_kept(&record.hold, custody, &hierarchy));
    let held = list(records.iter().filter(lives).map(|record| crate::explain::hold(&record.hold)));
    if !held.is_empty() {
        return Err(format!(
            "these acquired holds would be forgotten: {held}; start the agent and release them first"
        ));
    }
    for record in records {
        if let Owner::Pod(pod) = record.owner {
            widen(&hierarchy, pod, shared.as_ref()).map_err(words)?;
        }
    }
    for job in jobs.into_values() {
        partition::undo(&job).and_then(|()| job.remove()).map_err(words)?;
    }
    devices::remove_resets(state_dir, &resets_cgroup(&root));
    root.all_acquired()
        .map_err(words)?
        .into_iter()
        .for_each(|id| root.acquired(id).remove_if_unused());
    root.copies().map_err(words)?.iter().rev().for_each(limits::remove);
    root.remove_if_unused();
    bpf::pins(root_name).as_deref().into_iter().for_each(holdover_ebpf::unpin);
    if std::fs::metadata(socket)
        .is_ok_and(|it| std::os::unix::fs::FileTypeExt::is_socket(&it.file_type()))
    {
        let _ = std::fs::remove_file(socket);
    }
    HistoryLog::destroy(history_dir);
    journal.destroy()
}

/// Gives a pod's shared containers back the CPUs that they were kept off, and undoes its partitions.
/// `shared` is the kubelet's pool.
fn widen(hierarchy: &Hierarchy, pod: PodRecord, shared: Option<&CpuSet>) -> linux::Result<()> {
    for container in pod.containers {
        if let (Some(path), Cpus::Own(cpus), true) =
            (&container.cgroup, &container.cpus, container.partitioned)
        {
            partition::undo_removed(&Cgroup::at(hierarchy.clone(), path.clone()), cpus)?;
        }
        let (Some(path), Cpus::Shared { requested, narrowed: true, .. }) =
            (container.cgroup, container.cpus)
        else {
            continue;
        };
        // The kubelet may have given some of what it asked for to another since.
        let choices =
            [shared.cloned(), Some(requested)].into_iter().flatten().find(|it| !it.is_empty());
        let cpus = choices.map_or_else(topology::online, Ok)?;
        let cgroup = Cgroup::at(hierarchy.clone(), path);
        cpuset::apply_to_container(&cgroup, &Cpuset::Shared(cpus))
            .or_else(|error| if cgroup.is_gone() { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}
