//! `Abandon`: root's override, and the record of who and why.

use holdover_api::v1;
use tonic::Status;

use super::peer::Peer;
use super::refusal::{invalid, not_found};
use super::service::Service;
use crate::engine::Engine;
use crate::explain;
use crate::linux::process::login_user;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::clip;

const MAX_REASON_CHARS: usize = 1024;
const MAX_OPERATOR_CHARS: usize = 64;

impl Service {
    pub(super) async fn overrule(
        &self,
        peer: Peer,
        v1::AbandonRequest { id, reason, operator }: v1::AbandonRequest,
    ) -> Result<v1::AbandonResponse, Status> {
        let reason = reason.trim().to_owned();
        if !(1..=MAX_REASON_CHARS).contains(&reason.chars().count()) {
            return Err(invalid(format!(
                "give a reason of 1 to {MAX_REASON_CHARS} characters, for the record"
            )));
        }
        let id = id.trim().parse().map_err(|_| {
            invalid(format!(
                "{id} is not a hold's id, and a name could be another's by now; see holdover status"
            ))
        })?;
        let pid = peer.process()?.pid();
        let login = run_with_deadline(Kind::Caller(peer.user), pid, move || login_user(pid)).await;
        let by = who(&operator, login.ok().flatten(), pid);
        let abandon = move |engine: &mut Engine| {
            let hold = engine.ledger().hold(id);
            let hold = hold
                .ok_or_else(|| not_found(format!("there is no hold {id}; see holdover status")))?;
            let who = explain::hold(hold);
            if hold.drain().is_none() {
                return Err(invalid(format!("{who} is still wanted; delete or release it first")));
            }
            if hold.is_abandoned() {
                return Err(invalid(format!(
                    "{who} is abandoned already; see holdover events --all"
                )));
            }
            let (name, freed) = (hold.request.name.to_string(), hold.grant().map(explain::grant));
            engine.abandon(id, &by, &reason);
            Ok(v1::AbandonResponse {
                id: id.to_string(),
                name,
                freed: freed.unwrap_or_default(),
                by,
                reason,
            })
        };
        self.call(abandon).await?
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
