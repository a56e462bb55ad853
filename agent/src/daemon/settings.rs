//! What the config decides that can change while the agent runs.

use std::time::Duration;

use resource_manager::{Cordons, Node};

use super::pools::{Flags, Pools};
use crate::config::{Config, Require, Settings};
use crate::devices::{AllowList, Classes};
use crate::engine::Configure;
use crate::linux::cgroups::Cgroup;
use crate::linux::{memory, topology};

const DEFAULT_STUCK_AFTER: Duration = Duration::from_secs(60);

/// All that a config decides and that a reload can change.
pub struct Loaded {
    pub engine: Configure,
    pub settings: Settings,
    pub group: Option<u32>,
    /// What the config asks for and this node lacks.
    pub caveats: Vec<String>,
}

impl Loaded {
    /// Can block.
    pub fn new(config: Config, flags: &Flags, pools: Pools, root: &Cgroup) -> Self {
        let settings = Settings::new(&config, root);
        let classes = Classes::new(config.devices);
        let all_memory =
            if flags.mode.is_some() { memory::for_pods(root.hierarchy()) } else { memory::total() };
        let node = Node {
            topology: pools.topology,
            pool: pools.ordinary,
            isolated: topology::isolated(),
            isolated_pool: pools.isolated,
            strict_reservation: config.strict_reservation,
            policy: settings.policy.clone(),
            partitions: settings.partitions,
            memory: settings.memory_pool.of(all_memory),
            classes: classes.limits(),
            has_conditions: config.require != Require::default(),
            stuck_after: config.stuck_after.map_or(DEFAULT_STUCK_AFTER, |span| span.0),
            cordons: Cordons::default(),
        };
        let (_, fallback) = settings.partitions.resolve(settings.policy.default.partition);
        let caveats = fallback.iter().map(ToString::to_string).chain(classes.caveats()).collect();
        let (allow, require) = (AllowList::new(config.allow), config.require);
        let engine = Configure { node, classes, allow, require };
        Self { engine, settings, group: config.group.map(|group| group.0), caveats }
    }
}

/// The keys that only a start reads, each with its value in words.
#[derive(PartialEq)]
pub struct Fixed([(&'static str, String); 11]);

impl Fixed {
    pub fn of(config: &Config) -> Self {
        let classes = config.devices.iter();
        let resources = classes.filter_map(|(name, class)| Some((name, class.resource.as_ref()?)));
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
