//! Which devices, volumes and ports two pods may have at once.

use crate::model::Holds;
use crate::{Allocator, Device, Hold, HolderState, Sharing, Stage, Volume};

impl Hold {
    pub fn sharing(&self, volume: &Volume) -> Sharing {
        self.request.sharing.get(&volume.path).copied().unwrap_or_default()
    }

    pub(crate) fn is_confirmed(&self) -> bool {
        self.request.allocator == Allocator::KubeletConfirmed
    }

    /// Whether it is being deleted the ordinary way, and its grace period has yet to end.
    fn is_within_grace(&self) -> bool {
        !self.forgotten && matches!(self.stage(), Some(Stage::Terminating { .. }))
    }
}

/// A pod that wants something, and another hold that has it.
pub(crate) struct Pair<'a> {
    pub holds: &'a Holds,
    pub newcomer: &'a Hold,
    pub holder: &'a Hold,
    /// The holder's.
    pub state: HolderState,
}

/// Each method gives the holder's state if it is in the way.
impl Pair<'_> {
    pub fn port(&self) -> Option<HolderState> {
        if !self.holder.is_live_pod() || !self.newcomer.is_pod() {
            return Some(self.state);
        }
        let are_confirmed = self.newcomer.is_confirmed() && self.holder.is_confirmed();
        (!are_confirmed).then_some(HolderState::Unconfirmed)
    }

    pub fn device(&self, theirs: &Device) -> Option<HolderState> {
        let has = |hold: &Hold| hold.owned_devices().any(|device| device.conflicts_with(theirs));
        self.unless_shared_with_live_pod(has)
    }

    pub fn volume(&self, ours: &Volume, theirs: &Volume) -> Option<HolderState> {
        let overlaps = |third: &Volume| third.conflicts_with(theirs) && third.conflicts_with(ours);
        let has = |hold: &Hold| hold.grant().is_some_and(|held| held.volumes.iter().any(overlaps));
        match self.newcomer.sharing(ours).max(self.holder.sharing(theirs)) {
            Sharing::Shared if self.may_share() => None,
            Sharing::WhileLive => self.unless_shared_with_live_pod(has),
            Sharing::Shared | Sharing::Exclusive => Some(self.state),
        }
    }

    /// Jobs share nothing. A successor takes its predecessor's identity, and with it that one's files.
    fn may_share(&self) -> bool {
        let (holder, newcomer) = (self.holder, self.newcomer);
        holder.is_pod() && newcomer.is_pod() && holder.request.name != newcomer.request.name
    }

    /// What a third, live hold has too was never one owner's, so an orderly shutdown is not waited for.
    fn unless_shared_with_live_pod(&self, has: impl Fn(&Hold) -> bool) -> Option<HolderState> {
        let shares = |hold: &Hold| hold.is_live_pod() && hold.is_confirmed() && has(hold);
        if self.may_share()
            && self.holder.is_within_grace()
            && self.newcomer.is_confirmed()
            && self.holds.resource_holders().any(shares)
        {
            return None;
        }
        self.port()
    }
}
