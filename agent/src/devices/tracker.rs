//! The file probes, and how far they can be trusted for each node. Every method can block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use holdover_ebpf::{Doubt, Error, FileProbe, OpenFile};
use resource_manager::DeviceNode;

use crate::linux::devices::{self, from_number, number};

/// After a missed release, a listed file may be closed. Once it has kept a device for this long
/// with nothing in procfs to bear it out, procfs decides.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(60);

/// Why the probes do not vouch for a node, if they do not.
pub type Trust = Result<(), String>;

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
    /// When each doubtful file, known by the time of its open, was first all that kept its node.
    alone_since: HashMap<Duration, Instant>,
}

impl Tracker {
    pub fn new(probe: FileProbe) -> Self {
        Self(Mutex::new(State {
            probe,
            relevant: BTreeSet::new(),
            failures: BTreeMap::new(),
            bare: BTreeSet::new(),
            alone_since: HashMap::new(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::util::lock(&self.0)
    }

    /// Follows `nodes` too. Returns those that have yet to be checked for earlier opens.
    pub fn follow(&self, nodes: &BTreeSet<DeviceNode>) -> BTreeSet<DeviceNode> {
        let State { probe, relevant, failures, bare, .. } = &mut *self.state();
        relevant.clone_from(nodes);
        let open: BTreeSet<_> =
            probe.files().unwrap_or_default().into_iter().map(|file| file.node).collect();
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
        let unchecked = |node: &&DeviceNode| {
            probe.doubts(number(**node)).is_ok_and(|it| it.contains(&Doubt::Unchecked))
        };
        nodes.iter().filter(unchecked).copied().collect()
    }

    /// Records whether a whole scan, begun after [`Self::follow`], found the node in use.
    pub fn checked(&self, node: DeviceNode, in_use: bool) -> Result<(), Error> {
        let probe = &mut self.state().probe;
        probe.set_doubt(number(node), Doubt::OpenedBefore, in_use)?;
        probe.set_doubt(number(node), Doubt::Unchecked, false)
    }

    /// Records that a scan found a node open.
    pub fn found_open(&self, node: &DeviceNode) {
        self.state().bare.remove(node);
    }

    /// Records the nodes in which a whole scan found nobody. It counts for those that were followed all along.
    pub fn found_bare<'a>(&self, nodes: impl Iterator<Item = &'a DeviceNode>) {
        let State { probe, bare, .. } = &mut *self.state();
        bare.extend(
            nodes.filter(|node| probe.doubts(number(**node)).is_ok_and(|it| it.is_empty())),
        );
    }

    /// Whether the probes alone prove that no file of these nodes is open, so that no scan is needed.
    pub fn vouches_for_closed(&self, nodes: &BTreeSet<DeviceNode>) -> bool {
        let State { probe, bare, .. } = &mut *self.state();
        let is_closed =
            |files: Vec<OpenFile>| files.iter().all(|it| !nodes.contains(&from_number(it.node)));
        // The list first: a run that was missed while it was read then still counts against it.
        nodes.is_subset(bare)
            && probe.files().is_ok_and(is_closed)
            && probe.count_misses().is_ok()
            && nodes.iter().all(|node| probe.doubts(number(*node)).is_ok_and(|it| it.is_empty()))
    }

    /// The open files. `unseen` says, for each node just scanned, whether only they could be keeping it.
    pub fn files(&self, unseen: &BTreeMap<DeviceNode, bool>) -> Result<Vec<OpenFile>, Error> {
        let State { probe, alone_since, .. } = &mut *self.state();
        let mut files = refresh(probe)?;
        let scanned = |file: &OpenFile| unseen.get(&from_number(file.node)).copied();
        alone_since.retain(|at, _| {
            files.iter().any(|file| file.at == *at && scanned(file) != Some(false))
        });
        files.retain(|file| {
            let doubtful = probe.doubts(file.node).is_ok_and(|it| it.contains(&Doubt::MissedClose));
            !(doubtful && scanned(file) == Some(true))
                || alone_since.entry(file.at).or_insert_with(Instant::now).elapsed()
                    < BENEFIT_OF_DOUBT
        });
        Ok(files)
    }

    /// [`Self::trust`] for the nodes that are in a class, held or wanted.
    pub fn relevant_trust(&self) -> Result<BTreeMap<DeviceNode, Trust>, Error> {
        let (mut trust, state) = (self.trust()?, self.state());
        trust.retain(|node, _| state.relevant.contains(node));
        Ok(trust)
    }

    /// How it stands with every node that is followed, or should be.
    pub fn trust(&self) -> Result<BTreeMap<DeviceNode, Trust>, Error> {
        let State { probe, failures, .. } = &mut *self.state();
        refresh(probe)?;
        let mut trust: BTreeMap<_, _> =
            failures.iter().map(|(node, why)| (*node, Err(why.clone()))).collect();
        for node in probe.nodes()? {
            let reason = probe.doubts(node)?.last().map(|doubt| match doubt {
                Doubt::Unchecked => {
                    "it is yet to be checked for files opened before the probes followed it"
                }
                Doubt::OpenedBefore => "it was open before the probes followed it",
                Doubt::Overflow => "it had more open files than max_open_files",
                Doubt::MissedOpen | Doubt::MissedClose => "the kernel skipped a run of the probes",
            });
            trust.insert(from_number(node), reason.map_or(Ok(()), |reason| Err(reason.to_owned())));
        }
        Ok(trust)
    }
}

/// Brings the doubts up to date, and gives the open files.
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
