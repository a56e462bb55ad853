//! The cgroups, and the [`Host`] through which the pod policy reads and writes them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::{Rc, Weak};

use resource_manager::enforcement::Cpuset;
use resource_manager::pods::{CgroupError, CgroupState, Host, Sandbox};
use resource_manager::{CpuSet, HoldId, Memory, Moment, Pages};

pub const EXEMPT_NAMESPACE: &str = "kube-system";

#[derive(Default)]
pub struct Cgroup {
    /// As written. With none that is online, its tasks run on all.
    pub cpus: CpuSet,
    /// Those that it has been promised for itself.
    pub owned: CpuSet,
    pub has_tasks: bool,
    /// The bytes of its files in memory.
    pub files: u64,
    /// It refuses every write.
    pub is_broken: bool,
    watchers: Vec<Weak<Watch>>,
}

impl Cgroup {
    pub fn is_watched(&self) -> bool {
        self.watchers.iter().any(|watch| watch.strong_count() > 0)
    }
}

pub struct Kernel {
    pub now: Moment,
    pub online: CpuSet,
    pub memory: u64,
    pub cgroups: BTreeMap<String, Cgroup>,
    /// The holds of which a cgroup has emptied. They reach the agent in any order.
    pub wakeups: Vec<HoldId>,
    /// How many more writes the agent lives to make.
    pub writes_left: Option<u32>,
    /// The agent has died in the step under way, so nothing more that it does has any effect.
    pub has_agent_died: bool,
    last_id: u64,
}

impl Kernel {
    pub fn new() -> Self {
        Self {
            now: Moment::default(),
            online: (0..8).collect(),
            memory: 100,
            cgroups: [("kubepods".to_owned(), Cgroup::default())].into(),
            wakeups: Vec::new(),
            writes_left: None,
            has_agent_died: false,
            last_id: 0,
        }
    }

    pub fn new_id(&mut self) -> HoldId {
        self.last_id += 1;
        HoldId(self.last_id)
    }

    /// Whether the agent lives to make one more write.
    pub fn allows_write(&mut self) -> bool {
        self.has_agent_died |= self.writes_left == Some(0);
        self.writes_left = self.writes_left.map(|left| left.saturating_sub(1));
        !self.has_agent_died
    }

    pub fn effective_cpus(&self, cgroup: &Cgroup) -> CpuSet {
        let cpus = &cgroup.cpus & &self.online;
        if cpus.is_empty() { self.online.clone() } else { cpus }
    }

    /// A cgroup, if it has tasks of its own.
    pub fn populated(&self, path: &str) -> Option<&Cgroup> {
        self.cgroups.get(path).filter(|cgroup| cgroup.has_tasks)
    }

    /// Counts the tasks of its children too.
    pub fn state(&self, path: &str) -> CgroupState {
        let path = path.trim_end_matches('/');
        if !self.cgroups.contains_key(path) {
            return CgroupState::Gone;
        }
        let is_within = |other: &str| {
            other.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if self.cgroups.iter().any(|(other, cgroup)| cgroup.has_tasks && is_within(other)) {
            CgroupState::Populated
        } else {
            CgroupState::Empty
        }
    }

    pub fn end_tasks(&mut self, path: &str, is_event_lost: bool) {
        let cgroup = self.cgroups.get_mut(path).unwrap();
        cgroup.has_tasks = false;
        if !is_event_lost {
            let watchers = cgroup.watchers.iter().filter_map(Weak::upgrade);
            self.wakeups.extend(watchers.map(|watch| watch.hold));
        }
    }
}

pub struct Watch {
    hold: HoldId,
    cgroup: String,
}

pub struct NodeHost(pub Rc<RefCell<Kernel>>);

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

impl Host for NodeHost {
    type Watch = Rc<Watch>;

    fn now(&self) -> Moment {
        self.0.borrow().now
    }

    fn new_id(&self) -> HoldId {
        self.0.borrow_mut().new_id()
    }

    fn is_exempt(&self, sandbox: &Sandbox) -> bool {
        sandbox.namespace == EXEMPT_NAMESPACE
    }

    fn is_ignored(&self, _: &str) -> bool {
        false
    }

    fn watch(&self, hold: HoldId, path: &Path) -> Result<Rc<Watch>, CgroupError> {
        let mut kernel = self.0.borrow_mut();
        let cgroup = kernel.cgroups.get_mut(text(path)).ok_or(CgroupError::Gone)?;
        let watch = Rc::new(Watch { hold, cgroup: text(path).to_owned() });
        cgroup.watchers.push(Rc::downgrade(&watch));
        Ok(watch)
    }

    fn is_populated(&self, watch: &Rc<Watch>) -> bool {
        self.0.borrow().populated(&watch.cgroup).is_some()
    }

    fn state(&self, path: &Path) -> CgroupState {
        self.0.borrow().state(text(path))
    }

    fn is_gone(&self, path: &Path) -> bool {
        self.state(path) == CgroupState::Gone
    }

    fn populated_cgroups(&self, uid: &str) -> Result<Vec<String>, CgroupError> {
        let (kernel, pod) = (self.0.borrow(), format!("kubepods/{uid}/"));
        kernel.cgroups.get(pod.trim_end_matches('/')).ok_or(CgroupError::Gone)?;
        let populated = kernel.cgroups.iter().filter(|(_, cgroup)| cgroup.has_tasks);
        Ok(populated.filter_map(|(path, _)| path.strip_prefix(&pod)).map(str::to_owned).collect())
    }

    fn cpus(&self, path: &Path) -> Result<CpuSet, CgroupError> {
        let kernel = self.0.borrow();
        Ok(kernel.effective_cpus(kernel.cgroups.get(text(path)).ok_or(CgroupError::Gone)?))
    }

    fn set_cpuset(&self, path: &Path, cpuset: &Cpuset) -> Result<(), CgroupError> {
        let mut kernel = self.0.borrow_mut();
        let is_online = cpuset.cpus().is_subset(&kernel.online);
        if !kernel.allows_write() {
            return Err(CgroupError::Gone);
        }
        let cgroup = kernel.cgroups.get_mut(text(path)).ok_or(CgroupError::Gone)?;
        assert!(!cpuset.cpus().is_empty(), "{} was given no CPU", path.display());
        if cgroup.is_broken {
            return Err(CgroupError::Failed("the kernel refuses it".into()));
        }
        if cgroup.cpus != *cpuset.cpus() {
            trace!("    {} is set to {cpuset:?}", path.display());
        }
        cgroup.cpus = cpuset.cpus().clone();
        if matches!(cpuset, Cpuset::Shared(_)) {
            cgroup.owned = CpuSet::default();
            return Ok(());
        }
        cgroup.owned = cgroup.cpus.clone();
        if is_online { Ok(()) } else { Err(CgroupError::Failed("it got fewer CPUs".into())) }
    }

    fn undo_partition(&self, _: &Path, _: &CpuSet) -> Result<(), CgroupError> {
        Ok(())
    }

    fn lift_quota(&self, _: &Path) -> Result<(), CgroupError> {
        Ok(())
    }

    fn memory_in_files(&self, path: &Path, _: Pages) -> Option<u64> {
        Some(self.0.borrow().cgroups.get(text(path)).map_or(0, |cgroup| cgroup.files))
    }

    fn allocatable_memory(&self) -> Memory {
        Memory::normal(self.0.borrow().memory)
    }

    fn numa_memory(&self, _: u32) -> Memory {
        Memory::normal(self.0.borrow().memory / 2)
    }
}
