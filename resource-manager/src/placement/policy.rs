//! How a workload's exclusive CPUs are chosen. Config, flags and annotations all use these words.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// Why a key or a value is no part of a policy. Each message lists the accepted ones.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPolicy {
    #[error("there is no policy key {0:?}; the keys are {keys}", keys = Policy::KEYS.join(", "))]
    Key(String),
    #[error("{value:?} is not a value of {key}; the values are {}", accepted.join(", "))]
    Value { key: &'static str, value: String, accepted: &'static [&'static str] },
    #[error("{0:?} is not KEY=VALUE; write one such as numa=single-numa-node")]
    Syntax(String),
    #[error(
        "this node's {0} is not for workloads to change; leave it out, or have it taken out of the agent's locked_policy"
    )]
    Locked(&'static str),
}

/// One line for each key, and under it one for each value. The first value is the default.
macro_rules! policy {
    ($($(#[$doc:meta])* $key:ident: $kind:ident {
        $(#[$first_doc:meta])* $first:ident = $first_word:literal,
        $($(#[$value_doc:meta])* $value:ident = $word:literal,)*
    })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub enum $kind {
                $(#[$first_doc])*
                #[default]
                $first,
                $($(#[$value_doc])* $value,)*
            }

            impl $kind {
                const WORDS: &[&str] = &[$first_word, $($word),*];
                pub const ALL: &[Self] = &[Self::$first, $(Self::$value),*];
            }
        )*

        /// A value for each key. Reads and prints as `numa=restricted,cores=whole`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
        pub struct Policy {
            $($(#[$doc])* pub $key: $kind,)*
        }

        impl Policy {
            pub const KEYS: &[&str] = &[$(stringify!($key)),*];

            /// Sets one key. Letter case and spaces around either do not matter.
            pub fn set(&mut self, key: &str, value: &str) -> Result<(), BadPolicy> {
                match &*key.trim().to_lowercase() {
                    $(stringify!($key) => {
                        self.$key = $kind::ALL[find(stringify!($key), value, $kind::WORDS)?];
                    })*
                    _ => return Err(BadPolicy::Key(shortened(key))),
                }
                Ok(())
            }

            /// The keys in which `other` differs.
            pub fn changes(self, other: Self) -> impl Iterator<Item = &'static str> {
                let all = [$((stringify!($key), self.$key != other.$key)),*];
                all.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key)
            }

            /// The keys that are not at their defaults, with their values.
            fn choices(self) -> impl Iterator<Item = (&'static str, &'static str)> {
                let all = [$((stringify!($key), self.$key as usize, $kind::WORDS)),*];
                all.into_iter().filter(|(_, at, _)| *at > 0).map(|(key, at, words)| (key, words[at]))
            }
        }
    };
}

policy! {
    /// What is promised about NUMA nodes.
    numa: Numa {
        /// Beside its devices and in few nodes, as far as the free CPUs allow.
        BestEffort = "best-effort",
        /// The same, with no regard to devices.
        None = "none",
        /// It waits until it can be placed as closely as on an idle node.
        Restricted = "restricted",
        /// It waits until its CPUs and devices can all be in one node.
        Single = "single-numa-node",
    }
    /// How CPUs are divided between NUMA nodes.
    nodes: Nodes {
        /// The fewest nodes, each filled before the next.
        Pack = "pack",
        /// The fewest nodes, evenly.
        Even = "even",
        /// Every node, evenly.
        Spread = "spread",
    }
    /// How cores are used.
    cores: Cores {
        /// Few cores. One may be shared with another workload.
        Pack = "pack",
        /// Only cores of which it has every thread.
        Whole = "whole",
        /// One thread of each core before a second of any.
        Spread = "spread",
    }
    /// What else to use as few of as possible.
    align: Align {
        None = "none",
        /// Sockets, which `restricted` then counts in place of NUMA nodes.
        Socket = "socket",
        /// Last-level caches.
        Cache = "cache",
        Both = "socket+cache",
    }
    /// Which NUMA nodes its memory may come from.
    mems: Mems {
        /// `Local` under `restricted` and `single-numa-node`, else `Any`.
        Auto = "auto",
        /// Those of its CPUs.
        Local = "local",
        Any = "any",
    }
    /// Where its CPUs come from.
    pool: Pool {
        Ordinary = "ordinary",
        /// The CPUs that the kernel was told to isolate.
        Isolated = "isolated",
    }
    /// Whether its CPUs are taken from the host's own tasks too.
    partition: Partitioning {
        /// As the node is set up.
        Node = "node",
        None = "none",
        Root = "root",
        /// Yes, and from the kernel's own work.
        Isolated = "isolated",
    }
    /// What `numa` and `nodes` apply to, in a pod.
    scope: Scope {
        Container = "container",
        /// All containers together.
        Pod = "pod",
    }
}

fn find(key: &'static str, value: &str, all: &'static [&'static str]) -> Result<usize, BadPolicy> {
    let found = all.iter().position(|word| word.eq_ignore_ascii_case(value.trim()));
    found.ok_or_else(|| BadPolicy::Value { key, value: shortened(value), accepted: all })
}

/// Long input must not push the accepted values out of a message.
fn shortened(text: &str) -> String {
    text.trim().chars().take(64).collect()
}

impl Policy {
    /// Sets each key of a text such as `numa=restricted, cores=whole`, and leaves the others.
    pub fn with(mut self, text: &str) -> Result<Self, BadPolicy> {
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').ok_or(BadPolicy::Syntax(shortened(pair)))?;
            self.set(key, value)?;
        }
        Ok(self)
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a workload's memory is to come from the NUMA nodes of its CPUs.
    pub fn has_local_memory(self) -> bool {
        self.mems == Mems::Local || (self.mems == Mems::Auto && self.insists_on_numa())
    }

    /// Whether it would sooner wait than be spread out.
    pub fn insists_on_numa(self) -> bool {
        matches!(self.numa, Numa::Restricted | Numa::Single)
    }

    /// Whether it can turn down enough free CPUs.
    pub(crate) fn is_strict(self) -> bool {
        self.insists_on_numa() || self.cores == Cores::Whole
    }

    pub(crate) fn aligns_sockets(self) -> bool {
        matches!(self.align, Align::Socket | Align::Both)
    }

    pub(crate) fn aligns_caches(self) -> bool {
        matches!(self.align, Align::Cache | Align::Both)
    }
}

/// The node's policy, and how much of it a workload may override.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePolicy {
    /// For a workload that says nothing.
    pub default: Policy,
    /// The keys that a workload may not change.
    pub locked: Vec<&'static str>,
}

impl NodePolicy {
    /// Lets a workload's policy through, unless it changes a locked key.
    pub fn allow(&self, policy: Policy) -> Result<Policy, BadPolicy> {
        let locked = self.default.changes(policy).find(|key| self.locked.contains(key));
        locked.map_or(Ok(policy), |key| Err(BadPolicy::Locked(key)))
    }
}

impl FromStr for Policy {
    type Err = BadPolicy;

    fn from_str(text: &str) -> Result<Self, BadPolicy> {
        Self::default().with(text)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.choices().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_words_override_earlier_ones_whatever_their_case() {
        let node: Policy = "numa=restricted,cores=whole".parse().unwrap();
        let job = node.with(" Cores = PACK , align=socket+cache,").unwrap();
        assert_eq!(job.to_string(), "numa=restricted,align=socket+cache");
    }

    #[test]
    fn an_error_lists_what_is_accepted() {
        let error = |text: &str| text.parse::<Policy>().unwrap_err().to_string();
        assert!(error("cores=half").ends_with("of cores; the values are pack, whole, spread"));
        assert!(error("core=whole").contains("the keys are numa, nodes, cores"));
        assert!(error("whole").contains("is not KEY=VALUE"));
    }
}
