//! cpuset partitions, which take a workload's CPUs from every other task on the host.

use super::policy::Partitioning;

/// A value of `cpuset.cpus.partition`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Partition {
    /// No partition.
    #[default]
    Member,
    /// The scheduler balances the workload's tasks over its CPUs.
    Root,
    /// The scheduler does not, and the kernel keeps its own work off them.
    Isolated,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a partition; write \"none\", \"root\" or \"isolated\"")]
pub struct BadPartition(String);

impl std::str::FromStr for Partition {
    type Err = BadPartition;

    fn from_str(text: &str) -> Result<Self, BadPartition> {
        match text.to_lowercase().as_str() {
            "none" => Ok(Self::Member),
            "root" => Ok(Self::Root),
            "isolated" => Ok(Self::Isolated),
            _ => Err(BadPartition(text.to_owned())),
        }
    }
}

/// Why a workload gets a weaker partition than it asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PartitionFallback {
    #[error(
        "no partitions (they need Linux 6.7, and cpuset on cgroup v2): the host's own tasks can run on jobs' CPUs"
    )]
    Unsupported,
    #[error(
        "isolated partitions can deadlock this kernel, so root ones stand in: the host's tasks leave a job's CPUs, but the kernel's own work does not"
    )]
    UnsafeIsolation,
}

/// What the config wants of partitions, and what the kernel allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Partitions {
    /// For a workload that does not choose.
    pub default: Partition,
    pub supported: bool,
    /// An isolated one cannot deadlock the kernel.
    pub isolation_is_safe: bool,
}

impl Partitions {
    /// The nearest kind to a workload's choice that the kernel allows, and why, if that is another.
    pub fn resolve(self, choice: Partitioning) -> (Partition, Option<PartitionFallback>) {
        let wanted = match choice {
            Partitioning::Node => self.default,
            Partitioning::None => Partition::Member,
            Partitioning::Root => Partition::Root,
            Partitioning::Isolated => Partition::Isolated,
        };
        match wanted {
            Partition::Member => (wanted, None),
            _ if !self.supported => (Partition::Member, Some(PartitionFallback::Unsupported)),
            Partition::Isolated if !self.isolation_is_safe => {
                (Partition::Root, Some(PartitionFallback::UnsafeIsolation))
            }
            _ => (wanted, None),
        }
    }
}
