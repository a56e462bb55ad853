//! Which devices, volumes and ports two assigned holds may have at once.

use crate::model::Holds;
use crate::{Allocator, Device, Grant, Hold, HolderState, Sharing, Stage, Volume};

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
    pub holds: &'a Holds,
    pub newcomer: &'a Hold,
    pub holder: &'a Hold,
    /// The holder's.
    pub state: HolderState,
}

/// Each method gives the footing on which the holder is in the way, if it is.
impl Pair<'_> {
    pub fn port(&self) -> Option<HolderState> {
        match [self.newcomer, self.holder].map(|hold| hold.request.allocator) {
            _ if !self.holder.is_live_pod() => Some(self.state),
            [Allocator::KubeletConfirmed, Allocator::KubeletConfirmed] => None,
            _ => Some(HolderState::Unconfirmed),
        }
    }

    pub fn device(&self, theirs: &Device) -> Option<HolderState> {
        self.unless_plainly_shared(|hold| {
            hold.owned_devices().any(|device| device.conflicts_with(theirs))
        })
    }

    pub fn volume(&self, ours: &Volume, theirs: &Volume) -> Option<HolderState> {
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
            Sharing::Shared | Sharing::Exclusive => Some(self.state),
        }
    }

    /// Jobs share nothing. A successor takes its predecessor's identity, and with it that one's files.
    fn may_share(&self) -> bool {
        self.holder.is_pod() && self.holder.request.name != self.newcomer.request.name
    }

    /// What a third, live hold has too was never one owner's, so an orderly shutdown is not waited for.
    fn unless_plainly_shared(&self, has: impl Fn(&Hold) -> bool) -> Option<HolderState> {
        let shares = |hold: &Hold| {
            hold.is_live_pod() && hold.request.allocator == Allocator::KubeletConfirmed && has(hold)
        };
        if self.may_share()
            && self.holder.is_within_grace()
            && self.newcomer.request.allocator == Allocator::KubeletConfirmed
            && self.holds.resource_holders().any(shares)
        {
            return None;
        }
        self.port()
    }
}
