//! The node's policy, and how much of it a workload may override.

use std::str::FromStr;

use resource_manager::{BadPolicy, Policy};

use super::{Config, Parsed};

/// A partition takes CPUs from the host itself, so that is the operator's to allow.
const USUALLY_LOCKED: &str = "partition";

#[derive(Debug, PartialEq)]
pub struct PolicyKey(&'static str);

impl FromStr for PolicyKey {
    type Err = BadPolicy;

    fn from_str(text: &str) -> Result<Self, BadPolicy> {
        let known = Policy::KEYS.iter().find(|key| key.eq_ignore_ascii_case(text));
        known.map(|key| Self(key)).ok_or_else(|| BadPolicy::Key(text.to_owned()))
    }
}

#[derive(Clone)]
pub struct Rules {
    pub policy: Policy,
    locked: Vec<&'static str>,
}

impl Rules {
    pub fn of(config: &Config) -> Self {
        let keys = |keys: &Vec<Parsed<PolicyKey>>| keys.iter().map(|key| key.0.0).collect();
        Self {
            policy: config.policy.0,
            locked: config.locked_policy.as_ref().map_or(vec![USUALLY_LOCKED], keys),
        }
    }

    /// Lets a workload's policy through, unless it changes a key that is locked.
    pub fn allow(&self, policy: Policy) -> Result<Policy, String> {
        match self.policy.changes(policy).find(|key| self.locked.contains(key)) {
            Some(key) => Err(format!(
                "this node's {key} is not for workloads to change; leave it out, or have it taken out of the agent's locked_policy"
            )),
            None => Ok(policy),
        }
    }
}
