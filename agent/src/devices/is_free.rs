//! Decides whether a device is free: no process uses it, the kernel does not, and it needs no reset.

use resource_manager::{Device, DeviceState, DeviceUser, NotReset};
use tracing::warn;

use super::{Purpose, ScanContext, Scanner};
use crate::config::Foreign;
use crate::linux::devices::{self, Test};
use crate::util::deadline::{Kind, run_with_deadline};

impl Scanner {
    /// [`DeviceState::Clear`] if the device is free, and otherwise why it is not.
    pub(super) async fn is_free(
        &self,
        device: &Device,
        mut users: Vec<DeviceUser>,
        policy: Foreign,
        context: &ScanContext,
        purpose: Purpose,
    ) -> DeviceState {
        if policy != Foreign::Block {
            users.retain(|user| user.service.is_none());
        }
        let test = match purpose {
            Purpose::Allocate if !context.passive && users.is_empty() => Test::Open,
            Purpose::Allocate if !context.passive => Test::OpenIfBlock,
            _ => Test::NoOpen,
        };
        // No policy lets a device be reset under a user's process that has it open.
        if policy == Foreign::Warn && !self.resets.is_dirty(device) {
            for DeviceUser { pid, comm, .. } in users.extract_if(.., |user| user.hold.is_none()) {
                if purpose == Purpose::Allocate {
                    warn!("{} is open in pid {pid} ({comm}); its class allows that", device.path);
                }
            }
        }
        if !users.iter().all(|user| user.hold.is_some_and(|id| context.is_excused(id))) {
            // What these users leave on the device is not for the next owner either.
            if purpose == Purpose::Allocate {
                self.resets.mark_dirty(device);
            }
            // A file that no process shows may be a loop device's, which says more.
            if users.iter().all(|user| user.unseen)
                && let claimed @ DeviceState::Claimed(_) = probe(device, Test::NoOpen).await
            {
                return claimed;
            }
            return DeviceState::Used(users);
        }
        let runs = |user: &DeviceUser| user.hold.is_some_and(|id| !context.waiting.contains(&id));
        if users.iter().any(runs) && self.resets.is_dirty(device) {
            return DeviceState::Dirty(NotReset::OpenInPod);
        }
        let state = match probe(device, test).await {
            DeviceState::Clear => self.resets.ensure_clean(device, context, purpose),
            state => state,
        };
        // One of the excused waiters may have started since, which the ledger knows.
        if state == DeviceState::Clear && !users.is_empty() {
            DeviceState::Used(users)
        } else {
            state
        }
    }
}

async fn probe(device: &Device, test: Test) -> DeviceState {
    let probed = device.clone();
    let state = run_with_deadline(Kind::Scan, &device.path, move || devices::probe(&probed, test));
    state.await.unwrap_or_else(|_| DeviceState::Unknown("its driver does not answer".into()))
}
