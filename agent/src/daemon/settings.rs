//! What the config decides that can change while the agent runs.

use std::num::NonZeroUsize;
use std::time::Duration;

use resource_manager::{CpuSet, MAX_HOLDS, Node, Topology};

use super::pools::Pools;
use crate::config::{Config, DEFAULT_GRACE, MemoryPool, Mode, Require, Rules};
use crate::devices::{AllowList, Classes};
use crate::linux::cgroups::Cgroup;
use crate::linux::partition::{self, Partitions};
use crate::linux::{memory, topology};
use crate::pods::Site;
use crate::server::grpc::Terms;

const DEFAULT_STUCK_AFTER: Duration = Duration::from_secs(60);
const DEFAULT_JOBS_PER_USER: usize = MAX_HOLDS / 4;

/// The flags that bear on the settings.
#[derive(Clone)]
pub struct Flags {
    pub cpu_pool: Option<CpuSet>,
    pub mode: Option<Mode>,
}

impl Flags {
    /// Checks the config against the node's CPUs.
    pub fn pools(&self, config: &mut Config) -> Result<(Pools, Topology), String> {
        let topology = topology::read().map_err(|error| error.to_string())?;
        let pools = Pools::new(self.cpu_pool.clone(), config, &topology)?;
        if self.mode == Some(Mode::Manage) {
            pools.leave_a_shared_cpu(&topology)?;
        }
        Ok((pools, topology))
    }
}

pub struct Settings {
    pub node: Node,
    pub terms: Terms,
    pub site: Site,
    pub classes: Classes,
    pub allow: AllowList,
    pub require: Require,
    pub group: Option<u32>,
    /// What the config asks for and this node lacks.
    pub caveats: Vec<String>,
}

impl Settings {
    /// Can block.
    pub fn new(
        config: Config,
        flags: &Flags,
        (pools, topology): (Pools, Topology),
        root: &Cgroup,
    ) -> Self {
        let rules = Rules::of(&config);
        let usual = config.partition.map(|it| it.0).unwrap_or_default();
        let partitions = Partitions { usual, supported: partition::is_supported(root) };
        let (memory_pool, classes) =
            (MemoryPool(config.memory_pool.map(|it| it.0)), Classes::new(config.devices));
        let exclusive_cpus = (&pools.ordinary | &pools.isolated).len();
        let all_memory =
            if flags.mode.is_some() { memory::for_pods(root.hierarchy()) } else { memory::total() };
        Self {
            node: Node {
                topology,
                pool: pools.ordinary,
                isolated: topology::isolated(),
                isolated_pool: pools.isolated,
                strict_reservation: config.strict_reservation,
                memory: memory_pool.of(all_memory),
                classes: classes.limits(),
                has_conditions: config.require != Require::default(),
                stuck_after: config.stuck_after.map_or(DEFAULT_STUCK_AFTER, |it| it.0.0),
            },
            terms: Terms {
                grace: config.grace.map_or(DEFAULT_GRACE, |it| it.0.0),
                rules: rules.clone(),
                partitions,
                limits_memory: memory::can_limit(root.hierarchy()),
                jobs_per_user: config
                    .max_jobs_per_user
                    .map_or(DEFAULT_JOBS_PER_USER, NonZeroUsize::get),
                keep_device_rules: config.keep_device_rules.unwrap_or(true),
            },
            caveats: partitions
                .resolve(rules.policy.partition)
                .1
                .into_iter()
                .chain(classes.caveats())
                .collect(),
            site: Site { rules, partitions, memory_pool, exclusive_cpus },
            classes,
            allow: AllowList::new(config.allow),
            require: config.require,
            group: config.group.map(|it| it.0.0),
        }
    }
}

/// The keys that only a start reads, each with its value in words.
#[derive(PartialEq)]
pub struct Fixed([(&'static str, String); 11]);

impl Fixed {
    pub fn of(config: &Config) -> Self {
        let resources = config
            .devices
            .iter()
            .filter_map(|(name, class)| Some((name, class.resource.as_ref()?)));
        let values: [(_, &dyn std::fmt::Debug); _] = [
            ("socket", &config.socket),
            ("state_dir", &config.state_dir),
            ("history_dir", &config.history_dir),
            ("log_format", &config.log_format),
            ("cgroup_root", &config.cgroup_root),
            ("ebpf", &config.ebpf),
            ("file_probes", &config.file_probes),
            ("max_open_files", &config.max_open_files),
            ("metrics_address", &config.metrics_address),
            ("[kubernetes]", &config.kubernetes),
            ("a class's resource", &Vec::from_iter(resources)),
        ];
        Self(values.map(|(key, value)| (key, format!("{value:?}"))))
    }

    pub fn changes(&self, new: &Self) -> Vec<&'static str> {
        self.0.iter().zip(&new.0).filter(|(old, new)| old != new).map(|(old, _)| old.0).collect()
    }
}
