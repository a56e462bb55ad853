//! Where this host has mounted the cgroup controllers that the agent needs.

use std::path::PathBuf;

use super::mounts::{self, Mount};

#[derive(Clone, Debug, Default)]
pub struct Hierarchy {
    /// cgroup v2, which is the evidence on every host.
    pub unified: PathBuf,
    /// On a hybrid host, the v1 cpuset controller.
    pub cpuset_v1: Option<PathBuf>,
    /// On a hybrid host, the v1 device controller.
    pub devices_v1: Option<PathBuf>,
    pub memory_v1: Option<PathBuf>,
    pub cpu_v1: Option<PathBuf>,
    pub freezer_v1: Option<PathBuf>,
}

impl Hierarchy {
    pub fn discover() -> Result<Self, String> {
        let mounts = mounts::of("self").map_err(|error| error.to_string())?;
        let find = |wanted: &dyn Fn(&Mount) -> bool| {
            let whole = mounts.iter().find(|it| it.root.as_os_str() == "/" && wanted(it));
            whole.map(|mount| mount.point.clone())
        };
        let v1 = |name| find(&|it| it.kind == "cgroup" && it.options.split(',').any(|o| o == name));
        let unified = find(&|mount| mount.kind == "cgroup2").ok_or(
            "cgroup v2 is not mounted; mount it: mount -t cgroup2 none /sys/fs/cgroup/unified",
        )?;
        let hierarchy = Self {
            unified,
            cpuset_v1: v1("cpuset"),
            devices_v1: v1("devices"),
            memory_v1: v1("memory"),
            cpu_v1: v1("cpu"),
            freezer_v1: v1("freezer"),
        };
        if hierarchy.cpuset_v1.is_none() && !hierarchy.offers("cpuset") {
            let remedy = "run the agent on the host, on a kernel with CONFIG_CPUSETS";
            return Err(format!("no cgroup hierarchy has the cpuset controller; {remedy}"));
        }
        Ok(hierarchy)
    }

    /// The same without cgroup v1.
    pub fn unified_only(&self) -> Self {
        Self { unified: self.unified.clone(), ..Self::default() }
    }

    /// Whether cgroup v2 has a controller.
    pub fn offers(&self, controller: &str) -> bool {
        let listed = super::read(self.unified.join("cgroup.controllers")).unwrap_or_default();
        listed.split(' ').any(|name| name == controller)
    }
}
