//! `Abandon`: root's override, and the record of who and why.

use holdover_api::v1;
use tonic::Status;

use super::Service;
use super::error::reject;
use super::peer::Peer;
use crate::engine::Abandon;
use crate::explain;
use crate::linux::process::login_user;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::clip;

const MAX_OPERATOR_CHARS: usize = 64;

impl Service {
    pub(super) async fn abandon_hold(
        &self,
        peer: Peer,
        v1::AbandonRequest { id, reason, operator }: v1::AbandonRequest,
    ) -> Result<v1::AbandonResponse, Status> {
        let reason = reason.trim().to_owned();
        let most = Abandon::MAX_REASON_CHARS;
        if !(1..=most).contains(&reason.chars().count()) {
            reject!("give a reason of 1 to {most} characters, for the record");
        }
        let Ok(id) = id.trim().parse() else {
            reject!(
                "{id} is not a hold's id, and a name could be another's by now; see holdover status"
            );
        };
        let pid = peer.process()?.pid();
        let login = run_with_deadline(Kind::Caller(peer.user), pid, move || login_user(pid)).await;
        let by = who(&operator, login.ok().flatten(), pid);
        let hold = self.send(Abandon { id, by: by.clone(), reason: reason.clone() }).await??;
        let freed = hold.grant().map(explain::grant).unwrap_or_default();
        let (id, name) = (id.to_string(), hold.request.name.to_string());
        Ok(v1::AbandonResponse { id, name, freed, by, reason })
    }
}

/// What the caller says, and then what the kernel does.
fn who(operator: &str, login: Option<u32>, pid: u32) -> String {
    let name = match clip(operator.trim(), MAX_OPERATOR_CHARS) {
        none if none.is_empty() => "root".to_owned(),
        name => format!("{name} as root"),
    };
    match login {
        Some(uid) => format!("{name} (login uid {uid}, pid {pid})"),
        None => format!("{name} (pid {pid})"),
    }
}
