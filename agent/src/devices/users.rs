//! Who has a device open: what procfs shows, and what only the file probes know.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use fnv::FnvHashSet;
use holdover_ebpf::{CgroupId, OpenFile};
use resource_manager::{Device, DeviceNode, DeviceUser, HoldId};

use super::allow::AllowList;
use super::{Purpose, ScanContext, Tracker, service};
use crate::linux;
use crate::linux::accounts::user_name;
use crate::linux::cgroups::Cgroup;
use crate::linux::devices::{from_number, present_nodes};
use crate::linux::last_seen::LastSeen;
use crate::linux::listing::Listing;
use crate::linux::openers::{Openers, ProcScan};
use crate::linux::process::{Membership, comm, real_user, started_by};
use crate::linux::stalls::{Position, Stalled, Stalls};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::list;
use crate::util::{Current, lock};

/// Each device's users, or why they are not known.
type Found = BTreeMap<Device, Result<Vec<DeviceUser>, Unknown>>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unknown {
    #[error(transparent)]
    Stalled(#[from] Stalled),
    #[error("processes start faster than procfs can be scanned")]
    Outrun,
    #[error(transparent)]
    Procfs(Arc<linux::Error>),
    #[error(transparent)]
    Probes(#[from] Arc<holdover_ebpf::Error>),
}

pub(super) struct Query {
    pub wanted: BTreeSet<Device>,
    /// Of every class. To allocate, the probes follow these too, and the held devices.
    pub members: Vec<Device>,
    pub context: Arc<ScanContext>,
    pub purpose: Purpose,
    /// Some class lets a process outside every hold have its devices open.
    pub is_lenient: bool,
}

pub struct Users {
    pub allow: Current<AllowList>,
    pub listing: Listing,
    last_seen: LastSeen,
    root: Cgroup,
    tracker: Option<Tracker>,
    stalls: Stalls,
    /// The processes that the last scan was not allowed to inspect.
    hidden: Mutex<BTreeSet<u32>>,
}

impl Users {
    pub fn new(
        allow: AllowList,
        root: Cgroup,
        listing: Listing,
        tracker: Option<Tracker>,
    ) -> Arc<Self> {
        let (last_seen, stalls, hidden) = Default::default();
        Arc::new(Self {
            allow: Current::new(allow),
            listing,
            last_seen,
            root,
            tracker,
            stalls,
            hidden,
        })
    }

    pub fn hold_of(&self, pid: u32, context: &ScanContext) -> Option<HoldId> {
        let membership = Membership::of(pid).ok()?;
        self.root.hold_of(&membership).or_else(|| context.pod_of(&membership))
    }

    /// Each way in which the evidence is weaker now, and whether every device has the probes' evidence.
    pub async fn caveats(self: &Arc<Self>) -> (Vec<String>, bool) {
        let this = self.clone();
        let read = move || this.tracker.as_ref().map_or(Ok(Vec::new()), Tracker::caveats);
        let mut caveats = match run_with_deadline(Kind::Scan, "probes", read).await {
            Ok(Ok(caveats)) => caveats,
            Ok(Err(error)) => vec![format!("the file probes have failed: {error}")],
            Err(_) => vec!["the file probes have failed: they do not answer".to_owned()],
        };
        let is_from_probes = self.tracker.is_some() && caveats.is_empty();
        let pids = list(lock(&self.hidden).iter().take(8));
        if !pids.is_empty() {
            caveats.push(format!("the kernel hides the open files of pid {pids} from procfs"));
        }
        (caveats, is_from_probes)
    }

    /// The users of these devices, only to be shown.
    pub async fn of(
        self: &Arc<Self>,
        wanted: BTreeSet<Device>,
        context: Arc<ScanContext>,
    ) -> Found {
        let (members, purpose) = (Vec::new(), Purpose::Inspect);
        self.find(Query { wanted, members, context, purpose, is_lenient: false }).await.0
    }

    /// The users of the wanted devices, and whether the probes knew every open file of those.
    pub(super) async fn find(self: &Arc<Self>, query: Query) -> (Found, bool) {
        let has_others = !query.members.is_empty() || !query.context.held.is_empty();
        if query.wanted.is_empty() && !(has_others && self.follower(&query).is_some()) {
            return (Found::new(), false);
        }
        let query = Arc::new(query);
        let (this, asked) = (self.clone(), query.clone());
        let scan = move |skip: &_, position: &_| this.scan(&asked, skip, position);
        let cause = match self.stalls.run("devices", scan).await.map_err(Unknown::from).flatten() {
            Ok(found) => return found,
            Err(cause) => cause,
        };
        (query.wanted.iter().map(|device| (device.clone(), Err(cause.clone()))).collect(), false)
    }

    /// The probes, if they are to follow this query's devices from now on.
    fn follower(&self, query: &Query) -> Option<&Tracker> {
        if query.purpose == Purpose::Allocate { self.tracker.as_ref() } else { None }
    }

    /// Can block.
    fn scan(
        &self,
        query: &Query,
        skip: &BTreeSet<u32>,
        position: &Position,
    ) -> Result<(Found, bool), Unknown> {
        let Query { wanted, members, context, .. } = query;
        let wanted: Vec<_> = wanted.iter().map(|device| (present_nodes(device), device)).collect();
        let mut nodes: BTreeSet<_> = wanted.iter().flat_map(|(nodes, _)| nodes).copied().collect();
        let mut unchecked = BTreeSet::new();
        if let Some(tracker) = self.follower(query) {
            let others = members.iter().chain(&context.held).flat_map(present_nodes);
            unchecked = tracker.follow(&others.chain(nodes.clone()).collect());
            nodes.extend(&unchecked);
        }
        if nodes.is_empty() {
            return Ok((Found::new(), false));
        }

        // Only a handover goes without a scan, which alone can show a file that is older than the probes.
        let is_vacated = |device| context.held.contains(device) && !context.live.contains(device);
        if query.wanted.iter().any(is_vacated)
            && self.follower(query).is_some_and(|tracker| tracker.proves_closed(&nodes))
        {
            let unused = query.wanted.iter().map(|device| (device.clone(), Ok(Vec::new())));
            return Ok((unused.collect(), true));
        }

        // The check for files that are older than the probes takes nobody on trust.
        let waiters = if unchecked.is_empty() { &context.waiters } else { &FnvHashSet::default() };
        let scan = ProcScan {
            listing: &self.listing,
            last_seen: &self.last_seen,
            wanted: &nodes,
            launchers: &context.launchers,
            waiters,
            skip,
            position,
        };
        let openers = scan.run().map_err(|error| Unknown::Procfs(error.into()))?;
        position.enter(0);
        lock(&self.hidden).clone_from(&openers.hidden);
        let mut users = BTreeMap::new();
        for node in nodes {
            let pids = openers.by_node.get(&node).into_iter().flatten();
            users.insert(node, pids.filter_map(|pid| self.user(*pid, context)).collect());
        }
        let trusted =
            self.add_unseen(&unchecked, &openers, context, &mut users).map_err(Arc::new)?;

        let blocks = |user: &DeviceUser| match user.hold {
            Some(id) => !context.is_excused(id),
            None => !query.is_lenient && user.service.is_none(),
        };
        let users_of = |nodes: &BTreeSet<DeviceNode>, device: &Device| {
            let mut found =
                Vec::from_iter(nodes.iter().flat_map(|node| users.get(node)).flatten().cloned());
            let unseen = found.iter().filter(|user| user.unseen);
            let with_own_files: BTreeSet<_> = unseen.map(|user| user.service.clone()).collect();
            found.sort_by_key(|user| (user.pid, user.unseen));
            found.dedup_by_key(|user| user.pid);
            if !nodes.is_subset(&trusted) {
                // A user that is found says more than a gap does, unless it may turn out to be excused.
                if !found.iter().any(blocks) {
                    self.ensure_whole(&openers, device, query)?;
                }
            } else if found.iter().any(|user| user.unseen && blocks(user)) {
                // A service that has the device, and opened none of its files, is where a leak has gone.
                let heirs = found.iter_mut().filter(|user| !with_own_files.contains(&user.service));
                heirs.for_each(|user| user.service = None);
            }
            Ok(found)
        };
        let found =
            wanted.iter().map(|&(ref nodes, device)| (device.clone(), users_of(nodes, device)));
        Ok((found.collect(), wanted.iter().all(|(nodes, _)| nodes.is_subset(&trusted))))
    }

    /// Fails if the scan left out a process that could have the device open.
    fn ensure_whole(&self, scan: &Openers, device: &Device, query: &Query) -> Result<(), Unknown> {
        let Query { members, context, .. } = query;
        // A job cannot open a member that is not its own, unless it has stayed in its caller's v1 device cgroup.
        let is_member = members.iter().any(|member| member.conflicts_with(device));
        let is_confined = |cgroups: Membership| {
            self.root.hold_of(&cgroups).is_some()
                && cgroups.v1("devices").is_none_or(|path| Some(path) == cgroups.unified())
        };
        for &pid in &scan.unread {
            let is_exempt =
                self.hold_of(pid, context).is_some_and(|id| context.exempt.contains(&id));
            if !(is_exempt || is_member && Membership::of(pid).is_ok_and(is_confined)) {
                return Err(Stalled::Hung([pid].into()).into());
            }
        }
        if scan.outrun { Err(Unknown::Outrun) } else { Ok(()) }
    }

    /// Adds an unseen user for each open file on the probes' list. Returns the nodes for which that list is trusted.
    fn add_unseen(
        &self,
        unchecked: &BTreeSet<DeviceNode>,
        openers: &Openers,
        context: &ScanContext,
        users: &mut BTreeMap<DeviceNode, Vec<DeviceUser>>,
    ) -> Result<BTreeSet<DeviceNode>, holdover_ebpf::Error> {
        let Some(tracker) = &self.tracker else { return Ok(BTreeSet::new()) };
        let is_used =
            |node| users.get(node).into_iter().flatten().any(|user| user.service.is_none());
        openers.by_node.keys().for_each(|node| tracker.found_open(node));
        if openers.unread.is_empty() && !openers.outrun {
            unchecked.iter().try_for_each(|node| tracker.checked(*node, is_used(node)))?;
            tracker.found_bare(users.keys().filter(|node| !openers.by_node.contains_key(node)));
        }
        let is_live = |node| context.live.iter().any(|device| device.nodes.contains(node));
        let alone = users.keys().map(|node| (*node, !is_used(node) && !is_live(node))).collect();
        for file in tracker.files(&alone)? {
            if let Some(users) = users.get_mut(&from_number(file.node)) {
                users.extend(self.opener(file, openers, context));
            }
        }
        tracker.trusted()
    }

    /// `None` for a process on the allow-list. One that has just exited counts until the next scan.
    fn user(&self, pid: u32, context: &ScanContext) -> Option<DeviceUser> {
        let membership = Membership::of(pid).ok();
        let job = membership.as_ref().and_then(|cgroups| self.root.hold_of(cgroups));
        let job = job.or(context.launchers.get(&pid).copied());
        // A monitor can be in a pod.
        let hold = job.or_else(|| context.pod_of(membership.as_ref()?));
        let allowed = hold.is_some_and(|id| context.exempt.contains(&id))
            || (job.is_none() && self.allow.get().has(pid, membership.as_ref()));
        if allowed {
            return None;
        }
        // `slurmstepd` lives in its job's cgroup, and has every GPU open.
        let standing = membership.filter(|own| hold.is_none() || own.is_slurm_step_daemon());
        let service = standing.and_then(|own| service::unit_of(pid, &own));
        let hold = if service.is_some() { None } else { hold };
        let owner = if hold.is_none() { real_user(pid).map(user_name) } else { None };
        Some(DeviceUser { pid, comm: comm(pid), hold, owner, service, unseen: false })
    }

    /// Whose a file is, going by who opened it. `None` if that excuses it.
    fn opener(&self, file: OpenFile, scan: &Openers, context: &ScanContext) -> Option<DeviceUser> {
        let OpenFile { node, pid, comm: name, job: cgroup, at } = file;
        let node = from_number(node);
        let unseen = DeviceUser { pid, comm: name.clone(), unseen: true, ..DeviceUser::default() };
        if !scan.unread.contains(&pid) && started_by(pid, at) {
            if pid == std::process::id() || scan.stderr.contains(&(pid, node)) {
                return None;
            }
            return Some(DeviceUser { comm: name, unseen: true, ..self.user(pid, context)? });
        }
        // What a job opened is a leak, whoever has it now.
        if let Some(id) = context.job_in(cgroup, node) {
            let leak = DeviceUser { hold: Some(id), ..unseen };
            return if context.exempt.contains(&id) { None } else { Some(leak) };
        }
        // A daemon can open a device and then fork into the background, or have a helper open it.
        for &heir in scan.by_node.get(&node).into_iter().flatten() {
            match self.user(heir, context) {
                None if comm(heir) == name => return None,
                // Slurm's jobs share the cgroup that the probes record with their step daemons.
                Some(DeviceUser { service: Some(service), comm, .. })
                    if self.probed_as(heir) == Some(cgroup)
                        && (service != service::STEP_DAEMON || comm == name) =>
                {
                    return Some(DeviceUser { service: Some(service), ..unseen });
                }
                // The probes do not record a pod.
                Some(DeviceUser { hold: Some(id), comm, .. })
                    if comm == name && context.containers.values().any(|pod| *pod == id) =>
                {
                    return Some(DeviceUser { hold: Some(id), ..unseen });
                }
                _ => {}
            }
        }
        Some(unseen)
    }

    /// The cgroup that the probes record for a process. That is 0 for one above the depth of a job's.
    fn probed_as(&self, pid: u32) -> Option<CgroupId> {
        let membership = Membership::of(pid).ok()?;
        let path = Path::new(membership.unified()?).strip_prefix("/").ok()?;
        Some(self.root.child_towards(path).unwrap_or(CgroupId(0)))
    }
}
