//! How a pod shares each volume: by its claim's annotation, else by its own, else by the claim's access modes.

use std::collections::BTreeMap;

use super::annotations::parse_sharing;
use super::{BadAnnotation, Claim, ClaimName, ContainerSpec, Host, PodManager, SHARING, Sandbox};
use crate::{Hold, HoldId, Input, Ledger, Sharing, Volume};

pub(super) fn by_access_modes(claim: &Claim) -> Sharing {
    let has = |mode: &str| claim.access_modes.iter().any(|own| own == mode);
    if has("ReadWriteOncePod") {
        Sharing::Exclusive
    } else if has("ReadWriteMany") || (has("ReadOnlyMany") && !has("ReadWriteOnce")) {
        Sharing::Shared
    } else {
        Sharing::WhileLive
    }
}

/// The `NAME` in `pv/NAME/DIRECTORY`.
fn persistent_volume(path: &str) -> Option<&str> {
    path.strip_prefix("pv/")?.split('/').next()
}

/// What the annotation of a claim, or else that of its pod, asks for.
pub(super) fn asked_sharing(
    name: &ClaimName,
    claim: &Claim,
    of_pod: &BTreeMap<String, String>,
) -> Result<Option<Sharing>, BadAnnotation> {
    let own = parse_sharing(of_pod.get(SHARING), BadAnnotation::PodSharing)?;
    let error = |value| BadAnnotation::ClaimSharing(name.name.clone(), value);
    Ok(parse_sharing(claim.annotation.as_ref(), error)?.or(own))
}

impl<H: Host> PodManager<H> {
    /// The claim through which a pod has a persistent volume.
    fn claim_of(&self, sandbox: &Sandbox, volume: &str) -> Option<(&ClaimName, &Claim)> {
        let claims = self.api.spec(sandbox)?.claims.iter();
        let mut known = claims.filter_map(|name| self.api.claims.get_key_value(name));
        known.find(|(_, claim)| claim.volume.as_deref() == Some(volume))
    }

    /// A pod can give an inline volume any name, so a name identifies a volume only if it is a claim's.
    pub(super) fn identify_volumes(&mut self, id: HoldId, spec: &mut ContainerSpec) {
        for volume in &mut spec.volumes {
            if persistent_volume(&volume.path)
                .is_some_and(|name| self.claim_of(&spec.sandbox, name).is_some())
            {
                volume.namespace = None;
                volume.private = false;
            }
        }
        if let Some(pod) = self.pods.get_mut(id) {
            pod.block_volumes.extend(spec.block_volumes.clone());
        }
    }

    /// For the volumes that a pod has and for `more`. `original` are its annotations as the runtime has them.
    pub(super) fn sharing(
        &self,
        ledger: &Ledger,
        id: HoldId,
        more: &[Volume],
        original: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, Sharing>, BadAnnotation> {
        let mut all = BTreeMap::new();
        let Some(pod) = self.pods.get(&id) else { return Ok(all) };
        let (sandbox, request) = (&pod.record.sandbox, ledger.hold(id).map(|hold| &hold.request));
        for volume in request.into_iter().flat_map(|request| &request.volumes).chain(more) {
            let annotations = self.annotations(sandbox).unwrap_or(original);
            let own = parse_sharing(annotations.get(SHARING), BadAnnotation::PodSharing)?;
            let name = persistent_volume(&volume.path)
                .or(pod.block_volumes.get(&volume.path).map(String::as_str));
            let sharing = match name.and_then(|name| self.claim_of(sandbox, name)) {
                Some((name, claim)) => {
                    asked_sharing(name, claim, annotations)?.or(Some(by_access_modes(claim)))
                }
                None if self.api.knows_claims(sandbox) => own,
                // As after a restart, or once the pod is force-deleted.
                None => {
                    request.and_then(|request| request.sharing.get(&volume.path).copied()).or(own)
                }
            };
            if let Some(sharing) = sharing
                && sharing != Sharing::default()
            {
                all.insert(volume.path.clone(), sharing);
            }
        }
        Ok(all)
    }

    /// Follows a change to a pod or to one of its claims. A wrong annotation is reported at the gate.
    pub(super) fn update_sharing(&mut self, ledger: &Ledger, hold: &Hold) {
        if self.record(hold.id).is_some_and(|record| self.annotations(&record.sandbox).is_some())
            && let Ok(sharing) = self.sharing(ledger, hold.id, &[], &BTreeMap::new())
            && sharing != hold.request.sharing
        {
            self.inputs.push_back(Input::SetSharing(hold.id, sharing));
        }
    }
}
