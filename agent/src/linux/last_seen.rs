//! The device nodes that each process had when it was last read, so that a scan reads only those that have run since.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use fnv::{FnvHashMap, FnvHashSet};
use holdover_ebpf::Process;
use resource_manager::DeviceNode;

use super::listing::Listed;
use crate::util::lock;

#[derive(Default)]
pub struct LastSeen(Mutex<State>);

#[derive(Default)]
struct State {
    /// By pid. Each is as it was listed before it was read.
    processes: FnvHashMap<u32, (Process, Nodes)>,
    /// Most processes have the same few nodes. A copy for each would cost each scan a cache miss.
    shared: HashSet<Nodes>,
}

type Nodes = Arc<BTreeSet<DeviceNode>>;

impl LastSeen {
    pub fn record(&self, listed: Listed, nodes: BTreeSet<DeviceNode>) {
        let Some(process) = listed.details else { return };
        let State { processes, shared } = &mut *lock(&self.0);
        let nodes = shared.get(&nodes).cloned().unwrap_or_else(|| nodes.into());
        shared.insert(nodes.clone());
        processes.insert(process.pid, (process, nodes));
    }

    /// Leaves out each process that had none of `wanted`, and cannot have got one. Those that `open_nothing` may have run.
    pub fn not_ruled_out(
        &self,
        listed: &[Listed],
        open_nothing: &FnvHashSet<u32>,
        wanted: &BTreeSet<DeviceNode>,
    ) -> Vec<Listed> {
        let known = &lock(&self.0).processes;
        let is_ruled_out = |now: Process| {
            known.get(&now.pid).is_some_and(|(then, nodes)| {
                let has_slept = now.activity.is_some() && now.activity == then.activity;
                (now.born, now.execs) == (then.born, then.execs)
                    && (has_slept || open_nothing.contains(&now.pid))
                    && nodes.is_disjoint(wanted)
            })
        };
        listed.iter().copied().filter(|one| !one.details.is_some_and(is_ruled_out)).collect()
    }

    pub fn keep_only(&self, mut pids: Vec<u32>) {
        pids.sort_unstable();
        let State { processes, shared } = &mut *lock(&self.0);
        processes.retain(|pid, _| pids.binary_search(pid).is_ok());
        shared.retain(|nodes| Arc::strong_count(nodes) > 1);
    }
}
