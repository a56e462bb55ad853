//! The device nodes that each process had when it was last read, so that a scan reads only those that have run since.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use holdover_ebpf::Process;
use resource_manager::DeviceNode;

use super::listing::Listed;
use crate::util::lock;

/// By pid. Each is as it was listed before it was read.
#[derive(Default)]
pub struct LastSeen(Mutex<HashMap<u32, (Process, Vec<DeviceNode>)>>);

impl LastSeen {
    pub fn record(&self, listed: Listed, nodes: BTreeSet<DeviceNode>) {
        if let Some(process) = listed.details {
            lock(&self.0).insert(process.pid, (process, Vec::from_iter(nodes)));
        }
    }

    /// Whether a process had none of `wanted`, and cannot have got one. With `opens_nothing` it may have run.
    pub fn rules_out(
        &self,
        listed: Listed,
        opens_nothing: bool,
        wanted: &BTreeSet<DeviceNode>,
    ) -> bool {
        let Some(now) = listed.details else { return false };
        lock(&self.0).get(&now.pid).is_some_and(|(then, nodes)| {
            let has_slept = now.activity.is_some() && now.activity == then.activity;
            (now.born, now.execs) == (then.born, then.execs)
                && (has_slept || opens_nothing)
                && !nodes.iter().any(|node| wanted.contains(node))
        })
    }

    pub fn keep_only(&self, mut pids: Vec<u32>) {
        pids.sort_unstable();
        lock(&self.0).retain(|pid, _| pids.binary_search(pid).is_ok());
    }
}
