//! The commands that concern every kind of workload. Each kind has its own beside its code.

use resource_manager::{Cordons, Hold, HoldId, Input, Node};

use super::{Command, Engine, Updates};
use crate::config::Require;
use crate::devices::{AllowList, Classes};
use crate::explain;

/// Applies a reloaded config in one step, so that no scan has a mixture of old and new. What is granted stays so.
pub struct Configure {
    pub node: Node,
    pub classes: Classes,
    pub allow: AllowList,
    pub require: Require,
}

impl Command for Configure {
    type Reply = ();
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) {
        engine.io.scans.configure(self.classes, self.allow, self.require);
        let Node { topology, cordons, .. } = engine.ledger.node().clone();
        engine.apply(Input::Configure(Node { topology, cordons, ..self.node }.into()));
    }
}

/// These are now out of service.
pub struct Cordon(pub Cordons);

impl Command for Cordon {
    type Reply = ();

    fn execute(self, engine: &mut Engine) {
        engine.apply(Input::Cordon(self.0));
    }
}

/// Makes the state directory again if it has been removed. Replies whether it had.
pub struct RestoreJournal;

impl Command for RestoreJournal {
    type Reply = bool;
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) -> bool {
        engine.io.journal.restore()
    }
}

/// Replies with where a job or an external hold stands, now and as that changes.
pub struct Follow(pub HoldId);

impl Command for Follow {
    type Reply = Option<Updates>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.describe(self.0).progress
    }
}

/// Records who overrides the kernel and why, and frees a draining hold's resources. Replies with the hold as it was.
pub struct Abandon {
    pub id: HoldId,
    pub by: String,
    pub reason: String,
}

impl Abandon {
    pub const MAX_REASON_CHARS: usize = 1024;
}

#[derive(Debug, thiserror::Error)]
pub enum AbandonError {
    #[error("there is no hold {0}; see holdover status")]
    Unknown(HoldId),
    #[error("{0} is not draining; delete or release it first")]
    Live(String),
    #[error("{0} is abandoned already; see holdover events --all")]
    Already(String),
}

impl Command for Abandon {
    type Reply = Result<Hold, AbandonError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        let hold = engine.ledger.hold(self.id).ok_or(AbandonError::Unknown(self.id))?.clone();
        if hold.drain().is_none() {
            return Err(AbandonError::Live(explain::hold(&hold)));
        }
        if hold.is_abandoned() {
            return Err(AbandonError::Already(explain::hold(&hold)));
        }
        engine.io.history.abandoned(&hold, &self.by, &self.reason);
        engine.io.history.flush();
        engine.apply(Input::Abandon(self.id));
        Ok(hold)
    }
}
