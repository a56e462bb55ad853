//! `holdover doctor`: what this kernel allows, what is guaranteed as a result, and how to fix the rest.
//!
//! It tries what the agent would, leaves nothing behind, and needs no agent.

mod bundle;

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use holdover_api::Client;
use holdover_api::v1::{Hold, Opener, Stage, StatusRequest, StatusResponse};
use resource_manager::PartitionFallback;
use serde::Serialize;

use crate::cli::print;
use crate::config::Config;
use crate::daemon::bpf::{self, Abilities};
use crate::devices::{AllowList, Classes, Users};
use crate::linux::cgroups::{Cgroup, RootName};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::listing::Listing;
use crate::linux::{self, partition, topology};
use crate::util::Output;
use crate::util::failure::{Failure, refuse};
use crate::util::text::{count, label, list};

const WITHOUT_PARTITIONS: &str = "the host's own tasks can run on jobs' CPUs";
const WITH_PARTITIONS: &str =
    "with partition = \"isolated\", the host's own tasks leave a job's CPUs too";
const PACKAGED_CONFIG: &str = "/etc/holdover/config.toml";
const UPGRADE: &str = "upgrade to Linux 6.1 or later";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// The agent works, with a weaker guarantee.
    Weak,
    /// The agent cannot start.
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

#[derive(Serialize)]
struct Report {
    checks: Vec<Check>,
    bundle: Option<PathBuf>,
}

fn ok(name: &'static str, detail: impl Display) -> Check {
    Check { name, verdict: Verdict::Ok, detail: detail.to_string(), remedy: None }
}

fn weak(name: &'static str, detail: impl Display, remedy: impl Display) -> Check {
    Check { verdict: Verdict::Weak, remedy: Some(remedy.to_string()), ..ok(name, detail) }
}

fn fail(name: &'static str, detail: impl Display, remedy: impl Display) -> Check {
    Check { verdict: Verdict::Fail, ..weak(name, detail, remedy) }
}

pub async fn run(client: &Client, bundle: Option<PathBuf>, output: Output) -> Result<(), Failure> {
    if !rustix::process::geteuid().is_root() {
        refuse!("doctor tries what the agent would, so it must be root; run it with sudo");
    }
    let linux = format!("Linux {}", linux::read("/proc/sys/kernel/osrelease").unwrap_or_default());
    let version = linux::version();
    let untested =
        format!("{linux} is older than any that is tested, and may have no device filter");
    let mut checks = vec![match version {
        _ if version < (5, 14) => fail("kernel", format!("{linux} has no cgroup.kill"), UPGRADE),
        _ if version < (6, 1) => weak("kernel", untested, UPGRADE),
        _ => ok("kernel", linux),
    }];
    let hierarchy = Hierarchy::discover();
    match &hierarchy {
        Ok(hierarchy) => {
            checks.extend(cpus(hierarchy, version));
            checks.extend(probes(hierarchy));
        }
        Err(error) => {
            let error = error.to_string();
            let (cause, remedy) = error.split_once("; ").unwrap_or((&error, "mount /proc"));
            checks.push(fail("cpus", cause, remedy));
        }
    }
    match client
        .call(async |api| api.status(StatusRequest { openers: true, members: false }).await)
        .await
    {
        Ok(status) => {
            checks.extend(agent(&status, &checks));
            checks.extend(status.openers.iter().map(opener));
        }
        Err(error) => {
            let error = error.to_string();
            let (cause, remedy) = error.split_once("; ").unwrap_or((&error, "check its log"));
            checks.push(weak("agent", cause, remedy));
            if let Ok(hierarchy) = hierarchy {
                checks.extend(openers_without_agent(hierarchy).await.iter().map(opener));
            }
        }
    }

    let failed = checks.iter().any(|check| check.verdict == Verdict::Fail);
    let report = Report { checks, bundle };
    if let Some(path) = &report.bundle {
        bundle::write(client, path, &report).await?;
    }
    print(output, &report, lines)?;
    if failed {
        refuse!("the agent cannot run on this node; fix what failed above");
    }
    Ok(())
}

fn cpus(hierarchy: &Hierarchy, version: (u32, u32)) -> [Check; 2] {
    let (is_v1, isolated) = (hierarchy.cpuset_v1.is_some(), topology::isolated());
    let mut confined =
        format!("a job cannot leave its CPUs (cgroup v{})", if is_v1 { 1 } else { 2 });
    if !isolated.is_empty() {
        confined +=
            &format!("; isolcpus={isolated} stays out of the default pool and the shared CPUs");
    }
    let partitions = if is_v1 {
        weak("partitions", WITHOUT_PARTITIONS, "boot Linux 6.7 or later with cgroup_no_v1=cpuset")
    } else if version < (6, 7) {
        weak("partitions", WITHOUT_PARTITIONS, "upgrade to Linux 6.7 or later")
    } else if !partition::isolation_is_safe() {
        weak("partitions", PartitionFallback::UnsafeIsolation, "upgrade to Linux 7.3 or later")
    } else {
        ok("partitions", WITH_PARTITIONS)
    };
    [ok("cpus", confined), partitions]
}

fn probes(hierarchy: &Hierarchy) -> Vec<Check> {
    let root = RootName::default();
    let Abilities { tasks, filter, files, .. } = Abilities::load(
        holdover_ebpf::KernelTypes::read(),
        hierarchy,
        &root,
        1,
        Default::default(),
    );
    let allow_bpf = "give the agent CAP_BPF and CAP_SYS_ADMIN, on a kernel with CONFIG_DEBUG_INFO_BTF and no lockdown";
    let tasks = match tasks.and_then(|probe| Ok(probe.wait_attached()?)) {
        Ok(()) => ok("tasks", "a probe reports the moment a job's last task is gone"),
        Err(cause) => weak("tasks", format!("{} ({cause})", bpf::WITHOUT_TASK_PROBE), allow_bpf),
    };
    let devices = match filter {
        None => ok("devices", "a job cannot open another's device (cgroup v1)"),
        Some(Ok(_)) => ok("devices", "a job cannot open another's device (BPF filter)"),
        Some(Err(cause)) => {
            weak("devices", format!("{} ({cause})", bpf::WITHOUT_DEVICE_FILTER), allow_bpf)
        }
    };
    let files = match files.and_then(|(mut probe, ..)| Ok(probe.attach().map_err(Arc::new)?)) {
        Ok(()) => {
            ok("files", "probes follow each open file of a device or a volume to its last release")
        }
        Err(cause) => weak(
            "files",
            format!("{} ({cause})", bpf::WITHOUT_FILE_PROBES),
            "use a kernel that allows fentry: CONFIG_FUNCTION_TRACER, CONFIG_SECURITY, and no policy against it",
        ),
    };
    let pins = match bpf::pins(&root).files {
        Some(_) => ok("pins", "bpffs keeps the file probes going while the agent restarts"),
        None => weak("pins", bpf::WITHOUT_PINS, "mount -t bpf bpf /sys/fs/bpf"),
    };
    let pins = (files.verdict == Verdict::Ok).then_some(pins);
    [tasks, devices, files].into_iter().chain(pins).collect()
}

fn agent(status: &StatusResponse, above: &[Check]) -> Vec<Check> {
    let jobs = count(status.holds.len(), "job");
    let mut checks = vec![ok("agent", format!("version {}, with {jobs}", status.version))];
    // A caveat ends with its effect, and a check starts with it.
    let effects = || above.iter().filter_map(|check| check.detail.split(" (").next());
    let caveats =
        status.caveats.iter().filter(|caveat| !effects().any(|effect| caveat.ends_with(effect)));
    checks.extend(caveats.map(|caveat| Check { verdict: Verdict::Weak, ..ok("agent", caveat) }));
    let is_stuck = |hold: &&Hold| matches!(hold.stage(), Stage::Stuck | Stage::Leaked);
    let stuck = list(status.holds.iter().filter(is_stuck).map(|hold| label(&hold.name, &hold.id)));
    if !stuck.is_empty() {
        checks.push(weak("jobs", format!("stuck: {stuck}"), "see holdover why ID"));
    }
    checks
}

fn opener(opener: &Opener) -> Check {
    let remedy = "end it or, if it only monitors, put it in [allow] in the config";
    if opener.blocks { weak("open", opener, remedy) } else { ok("open", opener) }
}

/// What an agent with the packaged config would find.
async fn openers_without_agent(hierarchy: Hierarchy) -> Vec<Opener> {
    let config = Config::load(PACKAGED_CONFIG.as_ref()).unwrap_or_default();
    let root = Cgroup::root(hierarchy, &config.cgroup_root.map(|name| name.0).unwrap_or_default());
    let users = Users::new(AllowList::new(config.allow), root, Listing::new(None), None);
    let classes = Arc::new(Classes::new(config.devices));
    let inventory = classes.inventory().await.unwrap_or_default();
    crate::server::grpc::openers(&users, &classes, &inventory, Default::default()).await
}

fn lines(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for Check { name, verdict, detail, remedy } in &report.checks {
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Weak => "weak",
            Verdict::Fail => "FAIL",
        };
        lines.push(format!("{verdict:4}  {name:10}  {detail}"));
        lines.extend(remedy.iter().map(|remedy| format!("{:18}to fix: {remedy}", "")));
    }
    if let Some(path) = report.bundle.as_ref().map(|path| path.display()) {
        lines.push(format!(
            "The bundle is {path}. It has names, user ids and paths; read it before you send it."
        ));
    }
    lines
}
