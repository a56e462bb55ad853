//! What each member of a class is doing, in one word.

use std::collections::BTreeMap;

use holdover_api::v1::{self, Use};
use resource_manager::{Device, DeviceState, HoldId, Ledger, NotReset, Phase};

use super::Service;
use super::error::Result;
use crate::devices::Inventory;
use crate::engine::Engine;
use crate::explain::{self, Viewer};
use crate::linux::now;
use crate::util::text::list;

impl Service {
    pub(super) async fn members(
        &self,
        viewer: Viewer,
        inventory: &Inventory,
    ) -> Result<BTreeMap<Device, v1::Member>> {
        let all = Vec::from_iter(inventory.values().flatten().cloned());
        let context = self.query(Engine::scan_context).await?;
        let is_unheld =
            |member: &&Device| !context.held.iter().any(|held| held.conflicts_with(member));
        let unheld = all.iter().filter(is_unheld).cloned().collect();
        let states = self.scanner.inspect(unheld, inventory, context).await;
        self.query(move |engine| {
            let earmarks = engine.ledger().earmarked_devices(now());
            let of = |device: &Device| {
                member(engine.ledger(), &viewer, device, states.get(device), &earmarks)
            };
            all.iter().map(|device| (device.clone(), of(device))).collect()
        })
        .await
    }
}

fn member(
    ledger: &Ledger,
    viewer: &Viewer,
    device: &Device,
    found: Option<&DeviceState>,
    earmarks: &[(Device, HoldId)],
) -> v1::Member {
    let shown = |state: Use, hold: Option<HoldId>, detail: String| v1::Member {
        state: state.into(),
        hold: hold.map(|id| id.to_string()),
        detail,
    };
    let sentence = |state| {
        explain::device_state(ledger, viewer, "it", state)
            .map(|reason| reason.text)
            .unwrap_or_default()
    };
    let holder = ledger.holders_of(device).next();
    let kept =
        holder.and_then(|hold| hold.kept_devices().iter().find(|kept| kept.conflicts_with(device)));
    let found =
        if holder.is_some() { kept.and_then(|kept| ledger.device_state(kept)) } else { found };
    let id = holder.map(|hold| hold.id);
    let cordon = ledger.node().cordons.of_device(device, ledger.inventory());
    let waits = |hold: HoldId| ledger.hold(hold).is_some_and(|hold| hold.grant().is_none());

    match (found, holder.map(|hold| &hold.phase)) {
        (_, None) if let Some(reason) = cordon => shown(Use::Cordoned, None, reason.to_owned()),
        (Some(DeviceState::Resetting), _) => shown(Use::Resetting, id, String::new()),
        (
            Some(
                state @ (DeviceState::Dirty(NotReset::Failed(_) | NotReset::Stuck)
                | DeviceState::Unknown(_)),
            ),
            _,
        ) => shown(Use::Failed, id, sentence(state)),
        (_, Some(Phase::Draining(..))) => shown(Use::Draining, id, String::new()),
        (_, Some(Phase::Reserved(_)))
            if holder.is_some_and(|hold| !hold.is_pod() && !hold.request.open_ended) =>
        {
            shown(Use::Reserved, id, String::new())
        }
        (_, Some(_)) => shown(Use::Running, id, String::new()),
        (Some(DeviceState::Used(users)), None)
            if !users.iter().all(|user| user.hold.is_some_and(waits)) =>
        {
            let name = |user| match explain::owner(user) {
                Some(owner) => format!("{owner}, pid {} ({})", user.pid, user.comm),
                None => format!("pid {} ({})", user.pid, user.comm),
            };
            shown(
                Use::Open,
                None,
                list(explain::in_the_way(ledger, users).into_iter().take(4).map(name)),
            )
        }
        (Some(state @ DeviceState::Claimed(_)), None) => shown(Use::Open, None, sentence(state)),
        (_, None) => {
            match earmarks.iter().find(|(earmarked, _)| earmarked.conflicts_with(device)) {
                Some((_, waiter)) => shown(Use::Reserved, Some(*waiter), String::new()),
                None => shown(Use::Free, None, String::new()),
            }
        }
    }
}
