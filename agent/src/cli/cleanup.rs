//! `holdover cleanup`: removes all that an agent has left on its node.

use std::collections::BTreeSet;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use futures_util::future::OptionFuture;
use resource_manager::CpuSet;
use resource_manager::enforcement::Cpuset;
use resource_manager::pods::{Container, Cpus, PodRecord};

use super::{CleanupArgs, Failure, Output, Result, print};
use crate::batch::external;
use crate::daemon::supervisor::Peers;
use crate::daemon::{Paths, bpf, load_config, resets_cgroup, stopped};
use crate::enforce::{cpuset, limits};
use crate::kubernetes::apiserver;
use crate::kubernetes::kubelet::NodeFiles;
use crate::linux::cgroups::Cgroup;
use crate::linux::hierarchy::Hierarchy;
use crate::linux::{self, partition, topology};
use crate::server::metrics::{Backend, Monitor};
use crate::state::accounting::Accounting;
use crate::state::history::HistoryLog;
use crate::state::journal::Journal;
use crate::state::{Owner, Record, cordons};
use crate::util::failure::refuse;
use crate::util::text::{count, list, say};
use crate::{devices, explain};

pub async fn run(args: CleanupArgs, socket: Option<PathBuf>, output: Output) -> Result {
    let print_clean = || print(output, &serde_json::json!({ "clean": true }), |_| Vec::new());
    if args.all_nodes {
        let failed =
            |cause| Failure::cannot("remove the nodes' conditions, taints and Leases", cause);
        let cleared = apiserver::clear_all(args.keep_leases).await.map_err(failed)?;
        say(format!("cleared {}", count(cleared, "node")));
        return print_clean();
    }
    let mut config = load_config(&args.node, "cleanup")?;
    let shared = NodeFiles::new(1).shared_pool(&config.kubernetes);
    clean(&Paths::new(&args.node, socket, &mut config), shared)?;
    if let Some(name) = &args.node.node_name {
        let failed =
            |cause| Failure::cannot("remove the node's condition, taints and Leases", cause);
        apiserver::clear(name).await.map_err(failed)?;
    }
    say("this node is clean");
    print_clean()?;
    if !args.stay {
        return Ok(());
    }
    let (stopped, monitor) =
        (stopped()?, args.node.metrics_address.map(Monitor::bind).transpose()?);
    tokio::select! {
        () = stopped => Ok(()),
        Some(failed) = OptionFuture::from(monitor.map(|monitor| monitor.serve(Backend::Idle))) => failed,
    }
}

/// Changes nothing if an agent, a job or an acquired hold is still there.
fn clean(paths: &Paths, shared: Option<CpuSet>) -> Result {
    let Paths { socket, state_dir, history_dir, lasting_dir, root_name } = paths;
    if std::os::unix::net::UnixStream::connect(socket).is_ok() {
        refuse!("an agent is listening on {}; stop it first", socket.display());
    }
    let supervisors = Peers::in_dir(state_dir);
    if supervisors.has_owner() {
        refuse!(
            "an agent's supervisor is running on the state in {}; stop it first",
            state_dir.display()
        );
    }
    let hierarchy = Hierarchy::discover()?;
    let root = Cgroup::root(hierarchy.clone(), root_name);
    let _lock = match root.lock() {
        Ok(None) => refuse!("an agent is running on the cgroup {root_name}; stop it first"),
        locked => linux::unless_gone(locked)?,
    };
    let jobs = Vec::from_iter(root.jobs()?.into_iter().chain(root.launchers()?));
    let is_empty = |job: &Cgroup| job.processes().is_ok_and(|pids| pids.is_empty());
    let occupied =
        list(BTreeSet::from_iter(jobs.iter().filter(|(_, job)| !is_empty(job)).map(|(id, _)| id)));
    if !occupied.is_empty() {
        refuse!(
            "these jobs still have processes: {occupied}; start the agent and delete them first"
        );
    }
    let (journal, mut records) =
        Journal::open(state_dir, linux::boot_id()?, root_name.to_string())?;
    external::merge_xattrs(&root, &mut records)?;
    let is_kept = |record: &&Record| match &record.owner {
        Owner::Acquired(custody) => external::is_kept(&record.hold, custody, &hierarchy),
        _ => false,
    };
    let held = list(records.iter().filter(is_kept).map(|record| explain::hold(&record.hold)));
    if !held.is_empty() {
        refuse!(
            "these acquired holds would be forgotten: {held}; start the agent and release them first"
        );
    }

    for record in records {
        if let Owner::Pod(pod) = record.owner {
            widen(&hierarchy, pod, shared.as_ref())?;
        }
    }
    for (_, job) in jobs {
        partition::undo(&job).and_then(|()| job.remove())?;
    }
    devices::remove_resets(state_dir, &resets_cgroup(&root));
    root.all_acquired()?.into_iter().for_each(|id| root.acquired(id).remove_if_unused());
    root.copies()?.iter().rev().for_each(limits::remove);
    root.remove_if_unused();
    bpf::pins(root_name).iter().for_each(holdover_ebpf::unpin);
    supervisors.remove_socket();
    if std::fs::metadata(socket).is_ok_and(|file| file.file_type().is_socket()) {
        let _ = std::fs::remove_file(socket);
    }
    cordons::destroy(lasting_dir);
    Accounting::destroy(lasting_dir);
    HistoryLog::destroy(history_dir);
    Ok(journal.destroy()?)
}

/// Gives a pod's shared containers back the CPUs that they were kept off, and undoes its partitions.
/// `shared` is the kubelet's pool.
fn widen(hierarchy: &Hierarchy, pod: PodRecord, shared: Option<&CpuSet>) -> linux::Result<()> {
    for Container { cgroup, cpus, partitioned, .. } in pod.containers {
        let Some(cgroup) = cgroup.map(|path| Cgroup::at(hierarchy.clone(), path)) else { continue };
        match cpus {
            Cpus::Own(cpus) if partitioned => partition::undo_removed(&cgroup, &cpus)?,
            Cpus::Shared { requested, narrowed: true, .. } => {
                // The kubelet may have given some of what it asked for to another since.
                let cpus =
                    shared.into_iter().cloned().chain([requested]).find(|cpus| !cpus.is_empty());
                let cpuset = Cpuset::Shared(cpus.map_or_else(topology::online, Ok)?);
                let written = cpuset::apply_to_container(&cgroup, &cpuset);
                written.or_else(|error| if cgroup.is_gone() { Ok(()) } else { Err(error) })?;
            }
            _ => {}
        }
    }
    Ok(())
}
