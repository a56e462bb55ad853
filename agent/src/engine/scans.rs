//! Runs the ledger's scans, and asks for another when what a hold waits on may have changed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdover_ebpf::Closes;
use resource_manager::{
    DeviceKind, DeviceNode, DeviceState, Hold, Input, Ledger, Moment, Obstacle, ScanRequest,
    VolumeUse,
};
use tokio::io::Interest;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::deferred::sleep_until;
use crate::config::Require;
use crate::devices::{AllowList, Classes, Inventory, Report, Resets, ScanContext, Scanner};
use crate::linux::devices::from_number;
use crate::linux::now;
use crate::linux::readiness::Readiness;
use crate::linux::wakeups::{Interests, Sources, Wakeups};
use crate::state::history::Source;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::volumes::{WriteTracker, Writers};

/// Some changes, such as free disk, come with no event. While one is awaited, scan this often.
const BACKSTOP: Duration = Duration::from_secs(1);
/// Scans take about one part in this many of the time, on the timer and after a wake-up.
const TIMER_SHARE: u32 = 20;
const WAKEUP_SHARE: u32 = 4;
/// One slow scan must not put the next off for long.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct ScanLoop {
    scanner: Arc<Scanner>,
    writers: Arc<Writers>,
    inventory: Inventory,
    /// The same, for other tasks.
    changes: watch::Sender<Inventory>,
    closes: Option<(Closes, Readiness)>,
    running: JoinSet<Report>,
    /// When the last scan began and ended.
    last: (Moment, Moment),
    /// What some hold waits on, if any does, with the nodes that must be closed.
    interests: Option<(Interests, BTreeSet<DeviceNode>)>,
    opening: JoinSet<Option<Sources>>,
    wakeups: Option<Wakeups>,
    /// Something that a hold waits on may have changed since the last scan began.
    woken: bool,
    /// A class may have a new member, which must be guarded even if nobody waits for it.
    arrivals: Arc<Notify>,
    watching: JoinSet<()>,
}

impl ScanLoop {
    pub async fn new(scanner: Arc<Scanner>, writers: Arc<Writers>, closes: Option<Closes>) -> Self {
        let readiness =
            closes.as_ref().and_then(|ring| Readiness::new(ring, Interest::READABLE).ok());
        let inventory = scanner.classes.get().inventory().await.unwrap_or_default();
        let mut scans = Self {
            arrivals: Arc::default(),
            watching: JoinSet::new(),
            changes: watch::Sender::new(inventory.clone()),
            inventory,
            scanner,
            writers,
            closes: closes.zip(readiness),
            running: JoinSet::new(),
            last: Default::default(),
            interests: None,
            opening: JoinSet::new(),
            wakeups: None,
            woken: false,
        };
        scans.watch_classes();
        scans
    }

    pub(super) fn configure(&mut self, classes: Classes, allow: AllowList, require: Require) {
        self.scanner.classes.set(classes);
        self.scanner.users.allow.set(allow);
        self.scanner.require.set(require);
        self.watch_classes();
    }

    fn watch_classes(&mut self) {
        let directories = self.scanner.classes.get().directories();
        self.watching = JoinSet::new();
        self.watching.spawn(watch_arrivals(directories, self.arrivals.clone()));
    }

    pub fn resets(&self) -> &Resets {
        &self.scanner.resets
    }

    pub(super) fn write_tracker(&self) -> Option<&WriteTracker> {
        self.writers.tracker.as_ref()
    }

    /// The members of each class, now and as they change.
    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.changes.subscribe()
    }

    /// Erases the clean marks of a hold's devices.
    pub(super) fn mark_dirty(&self, hold: &Hold) {
        for device in hold.devices() {
            self.scanner.resets.mark_dirty(device);
        }
    }

    pub(super) fn start(&mut self, request: ScanRequest, context: Arc<ScanContext>) {
        (self.last.0, self.woken) = (now(), false);
        let volumes = self.writers.clone().find(request.volumes.clone(), context.clone());
        let has_volumes = !request.volumes.is_empty();
        let devices = self.scanner.clone().scan(request, self.inventory.clone(), context);
        self.running.spawn(async move {
            let (mut report, (volumes, is_from_probes)) = tokio::join!(devices, volumes);
            if has_volumes {
                report.is_from_probes =
                    is_from_probes && (report.is_from_probes || report.scan.states.is_empty());
            }
            report.scan.volumes = volumes;
            report
        });
    }

    /// Listens for what the ledger's holds now wait on, and for nothing else.
    pub fn follow(&mut self, ledger: &Ledger) {
        let needs_rescan = ledger.needs_rescan();
        // The scan under way may settle the matter, and usually does.
        if needs_rescan && !self.running.is_empty() {
            return;
        }
        let interests = needs_rescan.then(|| self.interests_of(ledger));
        if interests == self.interests {
            return;
        }
        (self.wakeups, self.opening) = (None, JoinSet::new());
        if let Some((interests, _)) = interests.clone() {
            let open = run_with_deadline(Kind::Scan, "wakeups", move || Sources::open(&interests));
            self.opening.spawn(async { open.await.ok() });
        }
        self.interests = interests;
    }

    fn interests_of(&self, ledger: &Ledger) -> (Interests, BTreeSet<DeviceNode>) {
        let mut interests = Interests { mounts: true, ..Interests::default() };
        let mut nodes = BTreeSet::new();
        let requires_links = !self.scanner.require.get().links.is_empty();
        for hold in ledger.holds() {
            for volume in hold.kept_volumes() {
                if let Some(VolumeUse::Written(writers)) = ledger.volume_use(hold.id, volume) {
                    interests
                        .exiting
                        .extend(writers.iter().filter(|one| !one.unseen).map(|one| one.pid));
                }
            }
            let mut devices: Vec<_> = hold.kept_devices().iter().collect();
            for obstacle in ledger.obstacles(hold.id) {
                match obstacle {
                    Obstacle::Device(device, _) => devices.push(device),
                    Obstacle::Condition(_) => interests.links = requires_links,
                    _ => {}
                }
            }
            for device in devices {
                let is_char = device.nodes.iter().all(|node| node.kind == DeviceKind::Char);
                match ledger.device_state(device) {
                    Some(DeviceState::Used(users)) => {
                        let visible = users.iter().filter(|user| !user.unseen);
                        interests.exiting.extend(visible.map(|user| user.pid));
                        nodes.extend(device.nodes.iter().chain(&device.within));
                    }
                    Some(DeviceState::Claimed(_)) if is_char => {}
                    // A scan opens these itself, and would wake itself.
                    _ => continue,
                }
                interests.closing.insert(device.path.clone().into());
            }
        }
        (interests, nodes)
    }

    /// The next input for the ledger, and the source of its evidence.
    pub async fn next(&mut self) -> (Input, Source) {
        loop {
            let cost = self.last.1.since(self.last.0);
            let pause = if self.woken {
                BACKSTOP.min(cost * WAKEUP_SHARE)
            } else {
                (cost * TIMER_SHARE).clamp(BACKSTOP, LONGEST_PAUSE)
            };
            let is_awaited = self.interests.is_some() && self.running.is_empty();
            let due = is_awaited.then(|| self.last.1 + pause);
            let wakeup = async {
                self.wakeups.as_mut()?.next().await;
                Some(())
            };
            // An unread ring sends no more wake-ups, so closes that nobody waits for cost nothing.
            let closed = async {
                let (_, nodes) = self.interests.as_ref()?;
                let (closes, readiness) = self.closes.as_mut()?;
                while !closes.read().into_iter().any(|node| nodes.contains(&from_number(node))) {
                    readiness.edge().await;
                }
                Some(())
            };
            tokio::select! {
                Some(Ok(Report { scan, is_from_probes })) = self.running.join_next() => {
                    self.last.1 = now();
                    if self.inventory != scan.inventory {
                        self.inventory.clone_from(&scan.inventory);
                        self.changes.send_replace(scan.inventory.clone());
                    }
                    return (Input::Scanned(scan), if is_from_probes { Source::Ebpf } else { Source::Procfs });
                }
                Some(Ok(sources)) = self.opening.join_next() => {
                    self.wakeups = sources.map(Wakeups::new);
                    // The change may have come between the scan and the watch.
                    self.woken = true;
                }
                Some(()) = wakeup => self.woken = true,
                Some(()) = closed => self.woken = true,
                () = self.scanner.resets.finished() => self.woken = true,
                () = self.arrivals.notified() => return (Input::Rescan, Source::Procfs),
                () = sleep_until(due) => return (Input::Rescan, Source::Procfs),
            }
        }
    }
}

/// The kernel announces a device before udev has made its links, and NVIDIA's nodes not at all.
async fn watch_arrivals(appearing: BTreeSet<PathBuf>, arrivals: Arc<Notify>) {
    loop {
        // Anew each time: what came may be a directory that is on the way to a member.
        let interests = Interests { appearing: appearing.clone(), ..Interests::default() };
        let open = run_with_deadline(Kind::Scan, "arrivals", move || Sources::open(&interests));
        let Ok(sources) = open.await else {
            tokio::time::sleep(LONGEST_PAUSE).await;
            continue;
        };
        let mut wakeups = Wakeups::new(sources);
        arrivals.notify_one();
        wakeups.next().await;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
