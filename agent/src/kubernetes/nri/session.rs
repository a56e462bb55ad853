//! The agent's end of the link to its supervisor. Every request is answered in time, whatever the engine does.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, Shared};
use prost::Message;
use resource_manager::pods::Call;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::api::{self, request::Kind as Request};
use super::backlog::Backlog;
use super::calls::{Calls, Subject, unread};
use super::reply::{Answer, late};
use super::runtime::{PLUGIN_NAME, Runtime, Time, USUAL_DEADLINE};
use super::{Link, cri};
use crate::kubernetes::IsReady;
use crate::kubernetes::health::{GATE, Gate};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::lock;
use crate::util::text::count;

struct Session {
    calls: Calls,
    backlog: Backlog,
    /// What the engine has to have finished by the next ping.
    ping: Option<JoinHandle<()>>,
    /// Has [`cri::adopt_unknown`] while the runtime's list is awaited.
    search: JoinSet<()>,
    first_list: Shared<BoxFuture<'static, ()>>,
}

/// Returns when the supervisor has gone, or has closed the link to stop the agent.
/// No container is taken on before `first_list` has ended.
pub async fn serve(
    mut link: Link,
    calls: Calls,
    first_list: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let (backlog, first_list) = (Backlog::start(), first_list.boxed().shared());
    let mut session = Session { calls, backlog, ping: None, search: JoinSet::new(), first_list };
    let mut answer = Ok(Vec::new());
    loop {
        link.send(&api::Reply::from(answer)).await?;
        answer = match link.receive::<api::Request>().await?.kind {
            Some(Request::Relayed(relayed)) => session.decide(relayed).await,
            Some(Request::Connected(connected)) => session.connected(connected).await,
            Some(Request::Disconnected(news)) => session.disconnected(news).await,
            Some(Request::Ping(_)) | None => session.ping(),
        };
    }
}

impl Session {
    async fn decide(&self, relayed: api::Relayed) -> Answer {
        let (event, time) = (relayed.event(), Time::of(Duration::from_nanos(relayed.nanos)));
        let (calls, subject) = (self.calls.clone(), relayed.subject.unwrap_or_default());
        let (reply, answer) = oneshot::channel();
        let act = async move { calls.act(event, subject, time.for_work, reply).await };
        self.backlog.push(act).await;
        timeout_at(time.last_moment, answer).await.ok().and_then(Result::ok).unwrap_or_else(|| {
            warn!("the runtime's {event:?} was answered without the engine, which is late");
            Err(late())
        })
    }

    /// Returns once the list has been read, while no other call's time runs. The engine has it after that.
    async fn connected(&mut self, api::Connected { peer, list }: api::Connected) -> Answer {
        let (peer, time) = (peer.unwrap_or_default(), Time::of(USUAL_DEADLINE));
        let list = api::Synchronize::decode(&list[..]).map_err(super::reply::refusal)?;
        self.search.shutdown().await;
        self.calls.runtime = peer.pid;
        let (calls, (is_read, read)) = (self.calls.clone(), oneshot::channel());
        let (is_adopted, adopted) = oneshot::channel::<()>();
        self.ping = Some(tokio::spawn(async { _ = adopted.await }));
        let first_list = self.first_list.clone();
        let work = async move {
            let (sandboxes, subjects) = subjects(list);
            let runtime = Runtime::of(&peer.runtime.unwrap_or_default());
            let (specs, fails_closed, ()) = tokio::join!(
                calls.read_all(&subjects, Instant::now() + time.for_work),
                fails_closed(&calls, &runtime),
                first_list,
            );
            let _ = is_read.send(());
            let found = count(specs.len(), "container");
            let unread = unread(subjects, &specs);
            let takes_updates = runtime.takes_updates();
            calls.send(Call::Synchronize { sandboxes, containers: specs, takes_updates }).await;
            drop(is_adopted);
            calls.reread(unread);
            info!("the gate is connected to {runtime}, which has {found}");
            calls.health.record("the gate fails open", &fails_closed);
            let gate =
                Gate { runtime: runtime.to_string(), fails_closed: fails_closed == Ok(true) };
            *lock(&calls.health.gate) = Some(gate);
            calls.health.clear(GATE);
        };
        self.backlog.push(work).await;
        let _ = timeout_at(time.last_moment, read).await;
        Ok(Vec::new())
    }

    async fn disconnected(
        &mut self,
        api::Disconnected { cause, runtime }: api::Disconnected,
    ) -> Answer {
        self.first_list.clone().await;
        // A search goes on through a change of cause, since it remembers who has exited.
        if runtime != Some(self.calls.runtime) || self.search.is_empty() {
            self.search.shutdown().await;
            if let Some(runtime) = runtime {
                self.calls.runtime = runtime;
                self.search.spawn(cri::adopt_unknown(self.calls.clone(), self.backlog.clone()));
            }
        }
        let health = self.calls.health.clone();
        // After the calls that are still queued, of which one may mark it as up.
        let mark_down = async move {
            *lock(&health.gate) = None;
            health.fail(GATE, cause);
        };
        self.backlog.push(mark_down).await;
        Ok(Vec::new())
    }

    fn ping(&mut self) -> Answer {
        let has_run = self.ping.as_ref().map(JoinHandle::is_finished);
        if has_run != Some(false) {
            let engine = self.calls.engine.clone();
            self.ping = Some(tokio::spawn(async move { _ = engine.send(IsReady).await }));
        }
        if has_run == Some(true) { Ok(Vec::new()) } else { Err(late()) }
    }
}

/// Whether the runtime refuses containers while nothing is connected. An error says why not, though the config asks.
async fn fails_closed(calls: &Calls, runtime: &Runtime) -> Result<bool, String> {
    if !calls.config.fail_closed {
        return Ok(false);
    }
    if !runtime.can_fail_closed() {
        return Err(format!(
            "{runtime} cannot fail closed; that takes containerd 2.2 or CRI-O 1.34"
        ));
    }
    let (asked, pid) = (runtime.clone(), calls.runtime);
    match run_with_deadline(Kind::Gate, "runtime", move || asked.requires_us(pid)).await {
        Ok(true) => Ok(true),
        _ => Err(format!(
            "the config of {runtime} does not have its validator require {PLUGIN_NAME}"
        )),
    }
}

/// The ids of the sandboxes in the runtime's list, and the containers that have not stopped.
fn subjects(mut list: api::Synchronize) -> (BTreeSet<String>, Vec<Subject>) {
    let pods: HashMap<_, _> =
        list.pods.into_iter().map(|pod| (pod.id.clone(), Arc::new(pod))).collect();
    let with_pod = |of: api::Container| Some((pods.get(&of.pod_sandbox_id)?.clone(), of));
    list.containers.retain(|container| container.state() != api::State::Stopped);
    let subjects = list.containers.into_iter().filter_map(with_pod).collect();
    (pods.into_keys().collect(), subjects)
}
