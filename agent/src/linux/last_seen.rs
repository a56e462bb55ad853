//! The device nodes that each process had when it was last read, so that a scan reads only those that have run since.

use std::collections::BTreeSet;
use std::sync::Mutex;

use fnv::{FnvHashMap, FnvHashSet};
use holdover_ebpf::Process;
use resource_manager::DeviceNode;

use super::listing::Listed;
use crate::util::lock;

/// By pid. Each is as it was listed before it was read.
#[derive(Default)]
pub struct LastSeen(Mutex<FnvHashMap<u32, (Process, Vec<DeviceNode>)>>);

impl LastSeen {
    pub fn record(&self, listed: Listed, nodes: BTreeSet<DeviceNode>) {
        if let Some(process) = listed.details {
            lock(&self.0).insert(process.pid, (process, Vec::from_iter(nodes)));
        }
    }

    /// Leaves out each process that had none of `wanted`, and cannot have got one. Those that `open_nothing` may have run.
    pub fn not_ruled_out(
        &self,
        listed: &[Listed],
        open_nothing: &FnvHashSet<u32>,
        wanted: &BTreeSet<DeviceNode>,
    ) -> Vec<Listed> {
        let known = lock(&self.0);
        let is_ruled_out = |now: Process| {
            known.get(&now.pid).is_some_and(|(then, nodes)| {
                let has_slept = now.activity.is_some() && now.activity == then.activity;
                (now.born, now.execs) == (then.born, then.execs)
                    && (has_slept || open_nothing.contains(&now.pid))
                    && !nodes.iter().any(|node| wanted.contains(node))
            })
        };
        listed.iter().copied().filter(|one| !one.details.is_some_and(is_ruled_out)).collect()
    }

    pub fn keep_only(&self, mut pids: Vec<u32>) {
        pids.sort_unstable();
        lock(&self.0).retain(|pid, _| pids.binary_search(pid).is_ok());
    }
}
