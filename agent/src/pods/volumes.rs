//! How a pod shares each volume: by its claim's annotation, else by its own, else by the claim's access modes.

use std::collections::BTreeMap;

use resource_manager::{
    Hold, HoldId, HolderState, Input, Ledger, Obstacle, Resource, Sharing, Volume,
};

use super::{Pods, Sandbox, Sighting};

pub const SHARING: &str = "holdover/sharing";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
}

/// What matters of a PersistentVolumeClaim. The default stands for one that cannot be read.
#[derive(Clone, Default)]
pub struct Claim {
    /// The persistent volume that it is bound to.
    pub volume: Option<String>,
    pub annotation: Option<String>,
    pub access_modes: Vec<String>,
}

impl Claim {
    fn by_access_modes(&self) -> Sharing {
        let has = |mode: &str| self.access_modes.iter().any(|own| own == mode);
        if has("ReadWriteOncePod") {
            Sharing::Exclusive
        } else if has("ReadWriteMany") || (has("ReadOnlyMany") && !has("ReadWriteOnce")) {
            Sharing::Shared
        } else {
            Sharing::WhileWanted
        }
    }
}

/// `place` is where the annotation is, in words.
fn parse(value: Option<&String>, place: &str) -> Result<Option<Sharing>, String> {
    match value.map(|value| value.trim().to_lowercase()).as_deref() {
        None => Ok(None),
        Some("shared") => Ok(Some(Sharing::Shared)),
        Some("exclusive") => Ok(Some(Sharing::Exclusive)),
        Some(other) => Err(format!(
            "the annotation {SHARING} of {place} is {other:?}; write shared or exclusive"
        )),
    }
}

/// The `NAME` in `pv/NAME/DIRECTORY`.
fn persistent(path: &str) -> Option<&str> {
    path.strip_prefix("pv/")?.split('/').next()
}

impl Pods {
    /// The claim through which a pod has a persistent volume.
    fn claim_of(&self, sandbox: &Sandbox, volume: &str) -> Option<(&ClaimName, &Claim)> {
        let names = self.api.spec(sandbox).into_iter().flat_map(|spec| &spec.claims);
        let mut known = names.filter_map(|name| self.api.claims.get_key_value(name));
        known.find(|(_, claim)| claim.volume.as_deref() == Some(volume))
    }

    /// Whether each of a pod's claims has been read, or has been found unreadable.
    pub(super) fn knows_claims(&self, sandbox: &Sandbox) -> bool {
        self.api
            .spec(sandbox)
            .is_some_and(|spec| spec.claims.iter().all(|name| self.api.claims.contains_key(name)))
    }

    /// A volume that could have been written into the pod's spec is known to others by its name only if it is a claim's.
    pub(super) fn identify_volumes(
        &mut self,
        id: HoldId,
        sandbox: &Sandbox,
        sighting: &mut Sighting,
    ) {
        for volume in &mut sighting.volumes {
            if persistent(&volume.path).is_some_and(|name| self.claim_of(sandbox, name).is_some()) {
                (volume.namespace, volume.private) = (None, false);
            }
        }
        if let Some(pod) = self.pods.get_mut(&id) {
            pod.blocks.extend(sighting.blocks.clone());
        }
    }

    /// For the volumes that a pod has and for `more`. `first` are its annotations as the runtime has them.
    pub(super) fn sharing(
        &self,
        ledger: &Ledger,
        id: HoldId,
        more: &[Volume],
        first: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, Sharing>, String> {
        let (mut all, hold) = (BTreeMap::new(), ledger.hold(id));
        let Some(pod) = self.pods.get(&id) else { return Ok(all) };
        let sandbox = &pod.record.sandbox;
        for volume in hold.into_iter().flat_map(|hold| &hold.request.volumes).chain(more) {
            let own = parse(self.annotations(sandbox).unwrap_or(first).get(SHARING), "this pod")?;
            let name =
                persistent(&volume.path).or(pod.blocks.get(&volume.path).map(String::as_str));
            let sharing = match name.and_then(|name| self.claim_of(sandbox, name)) {
                Some((ClaimName { name, .. }, claim)) => {
                    parse(claim.annotation.as_ref(), &format!("the claim {name}"))?
                        .or(own)
                        .unwrap_or(claim.by_access_modes())
                }
                None if self.knows_claims(sandbox) => own.unwrap_or_default(),
                // As after a restart, or once the pod is force-deleted.
                None => hold
                    .and_then(|hold| hold.request.sharing.get(&volume.path).copied())
                    .or(own)
                    .unwrap_or_default(),
            };
            all.extend((sharing != Sharing::default()).then(|| (volume.path.clone(), sharing)));
        }
        Ok(all)
    }

    /// Follows a change to a pod or to one of its claims. A wrong annotation is told of at the gate.
    pub(super) fn reshare(&mut self, ledger: &Ledger, hold: &Hold) {
        let is_current =
            self.record(hold.id).is_some_and(|record| self.annotations(&record.sandbox).is_some());
        if is_current
            && let Ok(sharing) = self.sharing(ledger, hold.id, &[], &BTreeMap::new())
            && sharing != hold.request.sharing
        {
            self.inputs.push_back(Input::SetSharing(hold.id, sharing));
        }
    }
}

/// What the owner of a pod that waits for a volume can do about it.
pub(super) fn advice(ledger: &Ledger, waiter: &Hold, obstacles: &[Obstacle]) -> Option<String> {
    obstacles.iter().find_map(|obstacle| {
        let Obstacle::Hold { resource: Resource::Volume(_), by, state } = obstacle else { return None };
        let holder = ledger.hold(*by).filter(|holder| holder.is_pod() && holder.request.name != waiter.request.name)?;
        match state {
            HolderState::Unconfirmed => None,
            HolderState::Live => Some(format!(
                "The volume has one writer ({SHARING}=exclusive, or ReadWriteOncePod), so this pod starts only when that one is deleted. A rollout that surges cannot finish: set maxSurge to 0, or the strategy to Recreate"
            )),
            _ if [holder, waiter].iter().any(|hold| hold.request.sharing.values().any(|sharing| *sharing == Sharing::Exclusive)) => None,
            _ => Some(format!("If the two share the volume on purpose, annotate this pod or its claim with {SHARING}=shared")),
        }
    })
}
