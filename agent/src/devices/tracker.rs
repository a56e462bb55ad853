//! The file probes, and how far they can be trusted for each node. Every method can block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use holdover_ebpf::{Doubt, Error, FileProbe, OpenFile};
use resource_manager::DeviceNode;

use crate::linux::devices::{self, from_number, number};
use crate::util::text::list;

/// After a missed release, a listed file may be closed. Once it has kept a device for this long
/// with nothing in procfs to confirm it, procfs decides.
const MISSED_CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Tracker(Mutex<State>);

struct State {
    probe: FileProbe,
    /// The nodes that were last asked for. Others stay followed, in case they are asked for again.
    relevant: BTreeSet<DeviceNode>,
    /// Why a node could not be followed.
    failures: BTreeMap<DeviceNode, String>,
    /// Followed nodes that their latest scan found with no opener, not even an excused one. Whatever has
    /// opened one of them since is on the probes' list.
    bare: BTreeSet<DeviceNode>,
    /// For each file whose close may have been missed, by the time of its open: since when only it has kept its node.
    alone_since: HashMap<Duration, Instant>,
}

impl Tracker {
    pub fn new(probe: FileProbe) -> Self {
        let (relevant, failures, bare, alone_since) = Default::default();
        Self(Mutex::new(State { probe, relevant, failures, bare, alone_since }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::util::lock(&self.0)
    }

    /// Follows `nodes` too. Returns those that have yet to be checked for earlier opens.
    pub fn follow(&self, nodes: &BTreeSet<DeviceNode>) -> BTreeSet<DeviceNode> {
        let State { probe, relevant, failures, bare, .. } = &mut *self.state();
        relevant.clone_from(nodes);
        let files = probe.files().unwrap_or_default();
        let open: BTreeSet<_> = files.iter().map(|file| file.node).collect();
        for followed in probe.nodes().unwrap_or_default() {
            let node = from_number(followed);
            if !nodes.contains(&node) && !open.contains(&followed) && !devices::exists(node) {
                probe.forget(followed);
                bare.remove(&node);
            }
        }
        let failure =
            |node: &DeviceNode| Some((*node, probe.follow(number(*node)).err()?.to_string()));
        *failures = nodes.iter().filter_map(failure).collect();
        nodes.iter().copied().filter(|node| has(probe, *node, Doubt::Unchecked)).collect()
    }

    /// Records whether a whole scan, begun after [`Self::follow`], found the node in use.
    pub fn checked(&self, node: DeviceNode, in_use: bool) -> Result<(), Error> {
        let probe = &mut self.state().probe;
        probe.set_doubt(number(node), Doubt::OpenedBefore, in_use)?;
        probe.set_doubt(number(node), Doubt::Unchecked, false)
    }

    pub fn found_open(&self, node: &DeviceNode) {
        self.state().bare.remove(node);
    }

    /// Records the nodes in which a whole scan found nobody. It counts for those that were followed all along.
    pub fn found_bare<'a>(&self, nodes: impl Iterator<Item = &'a DeviceNode>) {
        let State { probe, bare, .. } = &mut *self.state();
        bare.extend(nodes.filter(|node| is_trusted(probe, **node)));
    }

    /// Whether the probes alone prove that no file of these nodes is open, so that no scan is needed.
    pub fn proves_closed(&self, nodes: &BTreeSet<DeviceNode>) -> bool {
        let State { probe, bare, .. } = &mut *self.state();
        let is_theirs = |file: &OpenFile| nodes.contains(&from_number(file.node));
        // The list first: a run that was missed while it was read then still counts against it.
        nodes.is_subset(bare)
            && probe.files().is_ok_and(|files| !files.iter().any(is_theirs))
            && probe.count_misses().is_ok()
            && nodes.iter().all(|node| is_trusted(probe, *node))
    }

    /// The open files. `alone` says, for each node just scanned, whether only those files could be keeping it.
    pub fn files(&self, alone: &BTreeMap<DeviceNode, bool>) -> Result<Vec<OpenFile>, Error> {
        let State { probe, alone_since, .. } = &mut *self.state();
        let mut files = refresh(probe)?;
        let is_alone = |file: &OpenFile| alone.get(&from_number(file.node)).copied();
        alone_since.retain(|at, _| {
            files.iter().any(|file| file.at == *at && is_alone(file) != Some(false))
        });
        files.retain(|file| {
            let may_be_closed = has(probe, from_number(file.node), Doubt::MissedClose);
            !(may_be_closed && is_alone(file) == Some(true))
                || alone_since.entry(file.at).or_insert_with(Instant::now).elapsed()
                    < MISSED_CLOSE_TIMEOUT
        });
        Ok(files)
    }

    /// The followed nodes for which the probes' list has every open file, and no other.
    pub fn trusted(&self) -> Result<BTreeSet<DeviceNode>, Error> {
        let probe = &mut self.state().probe;
        refresh(probe)?;
        let followed = probe.nodes()?.into_iter().map(from_number);
        Ok(followed.filter(|node| is_trusted(probe, *node)).collect())
    }

    /// Why the probes cannot be trusted for nodes that are in a class, held or requested.
    pub fn caveats(&self) -> Result<Vec<String>, Error> {
        let State { probe, failures, relevant, .. } = &mut *self.state();
        refresh(probe)?;
        let mut reasons: BTreeMap<_, _> =
            failures.iter().map(|(node, why)| (*node, Some(&**why))).collect();
        for node in probe.nodes()? {
            let reason = probe.doubts(node)?.last().map(|doubt| match doubt {
                Doubt::Unchecked => {
                    "it is yet to be checked for files opened before the probes followed it"
                }
                Doubt::OpenedBefore => "it was open before the probes followed it",
                Doubt::Overflow => "it had more open files than max_open_files",
                Doubt::MissedOpen | Doubt::MissedClose => "the kernel skipped a run of the probes",
            });
            reasons.insert(from_number(node), reason);
        }
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for node in relevant.iter() {
            if let Some(Some(why)) = reasons.get(node) {
                by_reason.entry(why).or_default().push(devices::name(*node));
            }
        }
        let caveat = |(why, nodes)| format!("only procfs vouches for {}: {why}", list(nodes));
        Ok(by_reason.into_iter().map(caveat).collect())
    }
}

fn has(probe: &FileProbe, node: DeviceNode, flag: Doubt) -> bool {
    probe.doubts(number(node)).is_ok_and(|flags| flags.contains(&flag))
}

fn is_trusted(probe: &FileProbe, node: DeviceNode) -> bool {
    probe.doubts(number(node)).is_ok_and(|flags| flags.is_empty())
}

/// Brings each node's flags up to date, and gives the open files.
fn refresh(probe: &mut FileProbe) -> Result<Vec<OpenFile>, Error> {
    probe.count_misses()?;
    let files = probe.files()?;
    // With no file on the list, none is there wrongly.
    for node in probe.nodes()? {
        if probe.doubts(node)?.contains(&Doubt::MissedClose)
            && files.iter().all(|file| file.node != node)
        {
            probe.set_doubt(node, Doubt::MissedClose, false)?;
        }
    }
    Ok(files)
}
