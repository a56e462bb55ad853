//! Which devices, volumes and ports two assigned holds may have at once.

use std::collections::BTreeMap;

use crate::{
    Change, Device, Effect, Grant, Hold, HoldId, Ledger, Sharing, Stage, Standing, Tenure, Volume,
};

impl Hold {
    /// How it shares one of its volumes.
    pub fn sharing(&self, volume: &Volume) -> Sharing {
        self.request.sharing.get(&volume.path).copied().unwrap_or_default()
    }

    /// Whether it is being deleted the ordinary way, and its grace period has yet to end.
    fn is_within_grace(&self) -> bool {
        !self.forgotten
            && self.drain().is_some_and(|drain| matches!(drain.stage, Stage::Terminating { .. }))
    }
}

/// An assigned hold that wants something, and another hold that has it.
pub(crate) struct Pair<'a> {
    pub ledger: &'a Ledger,
    pub newcomer: &'a Hold,
    pub holder: &'a Hold,
    /// The holder's.
    pub standing: Standing,
}

/// Each method gives the footing on which the holder is in the way, if it is.
impl Pair<'_> {
    pub fn port(&self) -> Option<Standing> {
        match [self.newcomer, self.holder].map(|hold| hold.request.tenure) {
            _ if !self.holder.is_live_tenant() => Some(self.standing),
            [Tenure::Confirmed, Tenure::Confirmed] => None,
            _ => Some(Standing::Unconfirmed),
        }
    }

    pub fn device(&self, theirs: &Device) -> Option<Standing> {
        self.unless_plainly_shared(|hold| {
            hold.owned_devices().any(|device| device.conflicts_with(theirs))
        })
    }

    pub fn volume(&self, ours: &Volume, theirs: &Volume) -> Option<Standing> {
        let has = |grant: &Grant| {
            grant
                .volumes
                .iter()
                .any(|volume| volume.conflicts_with(theirs) && volume.conflicts_with(ours))
        };
        match self.newcomer.sharing(ours).max(self.holder.sharing(theirs)) {
            Sharing::Shared if self.may_share() => None,
            Sharing::WhileWanted => {
                self.unless_plainly_shared(|hold| hold.grant().is_some_and(has))
            }
            Sharing::Shared | Sharing::Exclusive => Some(self.standing),
        }
    }

    /// Jobs share nothing. A successor takes its predecessor's identity, and with it that one's files.
    fn may_share(&self) -> bool {
        self.holder.is_assigned() && self.holder.request.name != self.newcomer.request.name
    }

    /// What a third, live hold has too was never one owner's, so an orderly shutdown is not waited for.
    fn unless_plainly_shared(&self, has: impl Fn(&Hold) -> bool) -> Option<Standing> {
        let shares = |hold: &Hold| {
            hold.is_live_tenant() && hold.request.tenure == Tenure::Confirmed && has(hold)
        };
        if self.may_share()
            && self.holder.is_within_grace()
            && self.newcomer.request.tenure == Tenure::Confirmed
            && self.ledger.claimants().any(shares)
        {
            return None;
        }
        self.port()
    }
}

impl Ledger {
    pub(crate) fn share(&mut self, id: HoldId, sharing: BTreeMap<String, Sharing>) {
        if let Some(hold) = self.holds.get_mut(&id)
            && hold.is_assigned()
            && hold.request.sharing != sharing
        {
            hold.request.sharing = sharing;
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }
}
