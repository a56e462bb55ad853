//! Who has a device open: what procfs shows, and what only the file probes know.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use holdover_ebpf::{CgroupId, OpenFile};
use resource_manager::{Device, DeviceNode, DeviceUser, HoldId};

use super::allow::AllowList;
use super::{ScanContext, Tracker, Trust, service};
use crate::linux::accounts::user_name;
use crate::linux::cgroups::Cgroup;
use crate::linux::devices;
use crate::linux::devices::{from_number, present_nodes};
use crate::linux::openers::{Openers, Position, ProcScan};
use crate::linux::process::{Membership, comm, real_user, started_by};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::list;
use crate::util::{Current, lock};

/// Each device's users, or why they are not known.
type Found = BTreeMap<Device, Result<Vec<DeviceUser>, String>>;

/// A scan that makes no step for this long hangs on the process that it has come to.
const STALL: Duration = Duration::from_secs(1);
const MAX_HUNG: usize = 32;

struct Order {
    wanted: BTreeSet<Device>,
    members: Vec<Device>,
    context: ScanContext,
    follow: bool,
}

pub struct Users {
    pub allow: Current<AllowList>,
    root: Cgroup,
    tracker: Option<Tracker>,
    /// Where each hung scan stands, for as long as it hangs.
    hung: Mutex<Vec<Weak<Position>>>,
    /// The processes that the last scan was not allowed to inspect.
    hidden: Mutex<BTreeSet<u32>>,
}

impl Users {
    pub fn new(allow: AllowList, root: Cgroup, tracker: Option<Tracker>) -> Arc<Self> {
        let (hung, hidden) = Default::default();
        Arc::new(Self { allow: Current::new(allow), root, tracker, hung, hidden })
    }

    /// The job or pod that a process belongs to.
    pub fn hold_of(&self, pid: u32, context: &ScanContext) -> Option<HoldId> {
        let membership = Membership::of(pid).ok()?;
        self.root.hold_of(&membership).or_else(|| context.pod_of(&membership))
    }

    pub fn has_probes(&self) -> bool {
        self.tracker.is_some()
    }

    /// Each way in which the evidence is weaker now, and whether a device rests on procfs alone.
    pub async fn caveats(self: &Arc<Self>) -> (Vec<String>, bool) {
        let this = self.clone();
        let doubts = move || {
            let trust = this.tracker.as_ref().map_or(Ok(BTreeMap::new()), Tracker::relevant_trust);
            let mut by_reason = BTreeMap::<_, Vec<_>>::new();
            for (node, trust) in trust.map_err(|error| error.to_string())? {
                trust
                    .err()
                    .into_iter()
                    .for_each(|why| by_reason.entry(why).or_default().push(devices::name(node)));
            }
            let caveat = |(why, nodes)| format!("only procfs vouches for {}: {why}", list(nodes));
            Ok::<Vec<_>, String>(by_reason.into_iter().map(caveat).collect())
        };
        let doubts = run_with_deadline(Kind::Scan, "probes", doubts).await;
        let doubts = doubts.unwrap_or_else(|_| Err("they do not answer".to_owned()));
        let mut caveats =
            doubts.unwrap_or_else(|error| vec![format!("the file probes have failed: {error}")]);
        let lowered = !caveats.is_empty();
        let pids = list(lock(&self.hidden).iter().take(8));
        caveats.extend(
            (!pids.is_empty())
                .then(|| format!("the kernel hides the open files of pid {pids} from procfs")),
        );
        (caveats, lowered)
    }

    /// The users of `wanted`, and whether the probes vouch for all of that.
    ///
    /// With `follow`, the probes follow those devices, the held ones and `members` from now on.
    pub async fn find(
        self: &Arc<Self>,
        wanted: BTreeSet<Device>,
        members: Vec<Device>,
        context: ScanContext,
        follow: bool,
    ) -> (Found, bool) {
        let any = !(wanted.is_empty() && members.is_empty() && context.held.is_empty());
        let follow = follow && any && self.tracker.is_some();
        if wanted.is_empty() && !follow {
            return (Found::new(), false);
        }
        let order = Arc::new(Order { wanted, members, context, follow });
        let cause = loop {
            lock(&self.hung).retain(|scan| scan.strong_count() > 0);
            let hung: Vec<_> = lock(&self.hung).iter().filter_map(Weak::upgrade).collect();
            let skip: BTreeSet<_> = hung.iter().map(|it| it.pid.load(Ordering::Relaxed)).collect();
            if hung.len() >= MAX_HUNG {
                break format!("procfs does not answer for pid {}", list(&skip));
            }
            let (this, order, position) = (self.clone(), order.clone(), Arc::<Position>::default());
            let watched = Arc::downgrade(&position);
            let scan = run_with_deadline(Kind::ProcScan, format!("{skip:?}"), move || {
                this.scan(&order, &skip, &position)
            });
            tokio::select! {
                outcome = scan => match outcome {
                    Ok(Ok(found)) => return found,
                    Ok(Err(cause)) => break cause,
                    Err(_) => break "the scan of procfs does not end".to_owned(),
                },
                // The next scan goes round that process.
                () = stalls(&watched) => lock(&self.hung).push(watched),
            }
        };
        (order.wanted.iter().map(|device| (device.clone(), Err(cause.clone()))).collect(), false)
    }

    /// Can block.
    fn scan(
        &self,
        order: &Order,
        skip: &BTreeSet<u32>,
        position: &Position,
    ) -> Result<(Found, bool), String> {
        let Order { wanted, members, context, follow } = order;
        let wanted: Vec<_> = wanted.iter().map(|it| (present_nodes(it), it.clone())).collect();
        let mut nodes: BTreeSet<_> = wanted.iter().flat_map(|(nodes, _)| nodes).copied().collect();
        let followed = || {
            members
                .iter()
                .chain(&context.held)
                .flat_map(present_nodes)
                .chain(nodes.clone())
                .collect()
        };
        let unchecked = self
            .tracker
            .as_ref()
            .filter(|_| *follow)
            .map(|it| it.follow(&followed()))
            .unwrap_or_default();
        nodes.extend(&unchecked);
        if nodes.is_empty() {
            return Ok((Found::new(), false));
        }

        // Only a handover goes without a scan, which alone can show a file that is older than the probes.
        let is_vacated = |device| context.held.contains(device) && !context.live.contains(device);
        let is_handover = *follow && wanted.iter().any(|(_, device)| is_vacated(device));
        if is_handover && self.tracker.as_ref().is_some_and(|it| it.vouches_for_closed(&nodes)) {
            return Ok((
                wanted.into_iter().map(|(_, device)| (device, Ok(Vec::new()))).collect(),
                true,
            ));
        }

        let launchers = context.launchers.keys().copied().collect();
        let openers = ProcScan { wanted: &nodes, launchers: &launchers, skip, position }
            .run()
            .map_err(|it| it.to_string())?;
        position.pid.store(0, Ordering::Relaxed);
        lock(&self.hidden).clone_from(&openers.hidden);
        let seen = |node: &DeviceNode| {
            openers
                .by_node
                .get(node)
                .into_iter()
                .flatten()
                .filter_map(|pid| self.user(*pid, context))
        };
        let mut users: BTreeMap<_, Vec<_>> =
            nodes.iter().map(|node| (*node, seen(node).collect())).collect();
        let trust = match &self.tracker {
            Some(tracker) => self
                .add_unseen(tracker, &unchecked, &openers, context, &mut users)
                .map_err(|it| it.to_string())?,
            None => BTreeMap::new(),
        };

        let vouched =
            |nodes: &BTreeSet<_>| nodes.iter().all(|node| trust.get(node) == Some(&Ok(())));
        let all_vouched = wanted.iter().all(|(nodes, _)| vouched(nodes));
        let device_state = |(nodes, device): (BTreeSet<_>, Device)| {
            let mut found: Vec<_> =
                nodes.iter().filter_map(|node| users.get(node)).flatten().cloned().collect();
            let with_own_files: BTreeSet<_> =
                found.iter().filter(|user| user.unseen).map(|user| user.service.clone()).collect();
            found.sort_by_key(|user| (user.pid, user.unseen));
            found.dedup_by_key(|user| user.pid);
            let guarded = members.iter().any(|member| member.conflicts_with(&device));
            // A user that is found says more than a doubt does, unless it may turn out to be excused.
            let blocks = |user: &DeviceUser| {
                user.hold.map_or(!context.lenient && user.service.is_none(), |id| {
                    !context.waiting.contains(&id) && !context.tenants.contains(&id)
                })
            };
            // A service that has the device, and opened none of its files, is where a leak has gone.
            if vouched(&nodes) && found.iter().any(|user| user.unseen && blocks(user)) {
                for user in found.iter_mut().filter(|user| !with_own_files.contains(&user.service))
                {
                    user.service = None;
                }
            }
            let gap = self
                .gap(&openers, guarded, context)
                .filter(|_| !found.iter().any(blocks) && !vouched(&nodes));
            (device, gap.map_or(Ok(found), Err))
        };
        Ok((wanted.into_iter().map(device_state).collect(), all_vouched))
    }

    /// What a scan left out that could have a device. Jobs cannot open a `guarded` one that is not theirs.
    fn gap(&self, openers: &Openers, guarded: bool, context: &ScanContext) -> Option<String> {
        // One that has stayed in its caller's v1 device cgroup is under no rule of the agent's.
        let is_job = |pid: u32| {
            let membership = Membership::of(pid);
            membership.is_ok_and(|it| {
                self.root.hold_of(&it).is_some()
                    && it.v1("devices").is_none_or(|path| Some(path) == it.unified())
            })
        };
        let is_exempt =
            |pid| self.hold_of(pid, context).is_some_and(|id| context.exempt.contains(&id));
        let unread =
            openers.unread.iter().find(|pid| !(is_exempt(**pid) || guarded && is_job(**pid)));
        let unread = unread.map(|pid| format!("procfs does not answer for pid {pid}"));
        unread.or_else(|| {
            openers.outrun.then(|| "processes start faster than procfs can be scanned".to_owned())
        })
    }

    /// Adds an unseen user for each open file on the probes' list, and says how far that list goes.
    fn add_unseen(
        &self,
        tracker: &Tracker,
        unchecked: &BTreeSet<DeviceNode>,
        openers: &Openers,
        context: &ScanContext,
        users: &mut BTreeMap<DeviceNode, Vec<DeviceUser>>,
    ) -> Result<BTreeMap<DeviceNode, Trust>, holdover_ebpf::Error> {
        let unseen: BTreeSet<_> = users
            .iter()
            .filter(|(_, users)| users.iter().all(|user| user.service.is_some()))
            .map(|it| *it.0)
            .collect();
        openers.by_node.keys().for_each(|node| tracker.found_open(node));
        if openers.unread.is_empty() && !openers.outrun {
            unchecked.iter().try_for_each(|node| tracker.checked(*node, !unseen.contains(node)))?;
            tracker.found_bare(users.keys().filter(|node| !openers.by_node.contains_key(node)));
        }
        let is_live = |node| context.live.iter().any(|device| device.nodes.contains(node));
        let alone =
            users.keys().map(|node| (*node, unseen.contains(node) && !is_live(node))).collect();
        for file in tracker.files(&alone)? {
            if let Some(users) = users.get_mut(&from_number(file.node)) {
                users.extend(self.opener(file, openers, context));
            }
        }
        tracker.trust()
    }

    /// `None` for a process on the allow-list. One that has just exited counts until the next look.
    fn user(&self, pid: u32, context: &ScanContext) -> Option<DeviceUser> {
        let membership = Membership::of(pid).ok();
        let job = membership.as_ref().and_then(|it| self.root.hold_of(it));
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
        let hold = hold.filter(|_| service.is_none());
        let owner = real_user(pid).filter(|_| hold.is_none()).map(user_name);
        Some(DeviceUser { pid, comm: comm(pid), hold, owner, service, unseen: false })
    }

    /// Whose a file is, going by who opened it. `None` if that excuses it.
    fn opener(
        &self,
        file: OpenFile,
        openers: &Openers,
        context: &ScanContext,
    ) -> Option<DeviceUser> {
        let OpenFile { node, pid, comm: name, job: cgroup, at } = file;
        let (node, unseen) = (
            from_number(node),
            DeviceUser { pid, comm: name.clone(), unseen: true, ..DeviceUser::default() },
        );
        if !openers.unread.contains(&pid) && started_by(pid, at) {
            let is_stderr = openers.stderr.contains(&(pid, node));
            let user =
                self.user(pid, context).filter(|_| pid != std::process::id() && !is_stderr)?;
            return Some(DeviceUser { comm: name, unseen: true, ..user });
        }
        // What a job opened is a leak, whoever has it now.
        if let Some(id) = context.job_in(cgroup, node) {
            return (!context.exempt.contains(&id))
                .then_some(DeviceUser { hold: Some(id), ..unseen });
        }
        // A daemon can open a device and then fork into the background, or have a helper open it.
        for &heir in openers.by_node.get(&node).into_iter().flatten() {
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

async fn stalls(scan: &Weak<Position>) {
    let read =
        |it: Arc<Position>| (it.pid.load(Ordering::Relaxed), it.steps.load(Ordering::Relaxed));
    loop {
        let before = scan.upgrade().map(read).filter(|(pid, _)| *pid != 0);
        tokio::time::sleep(STALL).await;
        if before.is_some() && scan.upgrade().map(read) == before {
            return;
        }
    }
}
