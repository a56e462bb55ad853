//! The `holdover/` annotations of pods and claims.

use std::collections::BTreeMap;

use super::{ContainerSpec, Host, Mode, PodManager, Sandbox};
use crate::{BadPolicy, Ledger, Policy, Sharing};

pub const ANNOTATION_PREFIX: &str = "holdover/";
/// The annotation that says how volumes are shared.
pub const SHARING: &str = "holdover/sharing";
/// The annotations with the prefix that are no part of a policy.
const OTHER_KEYS: [&str; 4] = ["retry", "ungated", "config", "sharing"];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BadAnnotation {
    #[error("the annotation {0} is unknown; the accepted ones are {ANNOTATION_PREFIX}{keys}", keys = Policy::KEYS.join(&format!(", {ANNOTATION_PREFIX}")))]
    Unknown(String),
    #[error("the annotation {0} is wrong: {1}")]
    Value(String, BadPolicy),
    #[error("an annotation is not allowed: {0}")]
    Locked(BadPolicy),
    #[error("the annotation {SHARING} of this pod is {0:?}; write shared or exclusive")]
    PodSharing(String),
    #[error("the annotation {SHARING} of the claim {0} is {1:?}; write shared or exclusive")]
    ClaimSharing(String, String),
}

type Result<T> = std::result::Result<T, BadAnnotation>;

impl<H: Host> PodManager<H> {
    /// A pod's annotations as they are now. The runtime has only the first ones, and a mistake must be fixable.
    pub(super) fn annotations(&self, sandbox: &Sandbox) -> Option<&BTreeMap<String, String>> {
        if sandbox.is_static { None } else { self.api.spec(sandbox).map(|spec| &spec.annotations) }
    }

    /// The policy for a container's exclusive CPUs.
    pub(super) fn policy(&self, ledger: &Ledger, spec: &ContainerSpec) -> Result<Policy> {
        parse_policy(ledger, self.annotations(&spec.sandbox).unwrap_or(&spec.annotations))
    }

    /// The most CPUs that a pod which has yet to start, and asks for `resource`, insists on having beside it.
    /// The kubelet does not tell a device plugin which pod it is admitting.
    pub fn cpus_beside(&self, ledger: &Ledger, resource: &str) -> Option<usize> {
        if self.mode != Mode::Manage {
            return None;
        }
        let strict = self.api.awaiting(resource).filter(|spec| {
            parse_policy(ledger, &spec.annotations).is_ok_and(Policy::insists_on_numa)
        });
        let most =
            strict.flat_map(|spec| &spec.containers).filter_map(|container| container.cpus).max();
        most.or(ledger.node().policy.default.insists_on_numa().then_some(1))
    }
}

/// The node's policy under a pod's annotations.
fn parse_policy(ledger: &Ledger, annotations: &BTreeMap<String, String>) -> Result<Policy> {
    let mut policy = ledger.node().policy.default;
    for (name, value) in annotations {
        if let Some(key) = name.strip_prefix(ANNOTATION_PREFIX)
            && !OTHER_KEYS.contains(&key)
        {
            policy.set(key, value).map_err(|error| match error {
                BadPolicy::Key(_) => BadAnnotation::Unknown(name.clone()),
                error => BadAnnotation::Value(name.clone(), error),
            })?;
        }
    }
    ledger.node().policy.allow(policy).map_err(BadAnnotation::Locked)
}

/// Reads a value of [`SHARING`]. `error` makes the error for a wrong one.
pub(super) fn parse_sharing(
    value: Option<&String>,
    error: impl FnOnce(String) -> BadAnnotation,
) -> Result<Option<Sharing>> {
    match value.map(|value| value.trim().to_lowercase()).as_deref() {
        None => Ok(None),
        Some("shared") => Ok(Some(Sharing::Shared)),
        Some("exclusive") => Ok(Some(Sharing::Exclusive)),
        Some(other) => Err(error(other.to_owned())),
    }
}
