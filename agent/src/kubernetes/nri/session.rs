//! One connection to the runtime. It waits for each reply under a node-wide lock, and past its
//! deadline lets the container through and drops the plugin, so every call is answered in time.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use resource_manager::pods::{Call, Gap};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::api::{self, Event};
use super::backlog::{Backlog, MAX_CALLS};
use super::calls::{Answer, Calls, Subject, refusal};
use super::runtime::{PLUGIN_NAME, Runtime};
use super::wire::{Incoming, Wire};
use crate::kubernetes::health::{GATE, Gate};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::lock;
use crate::util::text::{count, reason};

/// Plugins are called in this order. A late one sees the devices and mounts that others add.
const PLUGIN_INDEX: &str = "90";
const EVENTS: [(Event, &str); 9] = [
    (Event::RunPodSandbox, "RunPodSandbox"),
    (Event::StopPodSandbox, "StopPodSandbox"),
    (Event::RemovePodSandbox, "RemovePodSandbox"),
    (Event::CreateContainer, "CreateContainer"),
    (Event::StartContainer, "StartContainer"),
    (Event::UpdateContainer, "UpdateContainer"),
    (Event::PostUpdateContainer, "PostUpdateContainer"),
    (Event::StopContainer, "StopContainer"),
    (Event::RemoveContainer, "RemoveContainer"),
];
const USUAL_DEADLINE: Duration = Duration::from_secs(2);
/// The most pods, and the most containers, in one `Synchronize`.
const MAX_SYNCHRONISED: usize = 16384;
/// gRPC's status code. A newer runtime then falls back to the older form of the call.
const UNIMPLEMENTED: i32 = 12;

#[derive(Debug, thiserror::Error)]
pub enum Disconnected {
    #[error("cannot connect to {}: {}; is NRI turned on?", .0.display(), reason(.1))]
    Connect(PathBuf, io::Error),
    #[error("the runtime closed the connection")]
    Closed,
    #[error("the connection to the runtime failed: {}", reason(.0))]
    Io(io::Error),
    #[error("the runtime turned the plugin down: {0}")]
    Refused(String),
    #[error("the agent is {MAX_CALLS} calls behind the runtime")]
    Behind,
}

impl From<io::Error> for Disconnected {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

/// How a call's time is spent.
#[derive(Clone, Copy)]
struct Time {
    /// For reading the node, and waiting for a scan.
    for_work: Duration,
    /// When it is answered, whatever has become of that.
    last_moment: Instant,
}

impl Time {
    fn of(allowed: Duration) -> Self {
        Self { for_work: allowed / 2, last_moment: Instant::now() + allowed * 3 / 4 }
    }
}

pub struct Session {
    wire: Wire<UnixStream>,
    calls: Calls,
    backlog: Backlog,
    /// With why it fails open, if it is meant to fail closed.
    runtime: Option<(Runtime, Option<String>)>,
    /// Of a `Synchronize`, so far.
    parts: api::Synchronize,
    synchronised: bool,
}

impl Session {
    pub fn new(socket: UnixStream, mut calls: Calls, backlog: Backlog) -> Self {
        calls.runtime =
            socket.peer_cred().ok().and_then(|peer| peer.pid()).map_or(1, i32::cast_unsigned);
        let (wire, parts) = (Wire::new(socket), api::Synchronize::default());
        Self { wire, calls, backlog, runtime: None, parts, synchronised: false }
    }

    pub fn was_synchronised(&self) -> bool {
        self.synchronised
    }

    pub async fn run(&mut self) -> Result<Infallible, Disconnected> {
        let register =
            api::Register { plugin_name: PLUGIN_NAME.into(), plugin_idx: PLUGIN_INDEX.into() };
        let register = api::Call {
            service: "nri.pkg.api.v1alpha1.Runtime".into(),
            method: "RegisterPlugin".into(),
            payload: register.encode_to_vec(),
            timeout_nano: 0,
        };
        self.wire.call(&register).await?;
        loop {
            let (stream, call) = match self.wire.receive().await? {
                Incoming::Call(stream, call) => (stream, call),
                Incoming::Reply(api::Reply { status: Some(status), .. }) if status.code != 0 => {
                    return Err(Disconnected::Refused(status.message));
                }
                Incoming::Reply(_) => continue,
            };
            if self.backlog.is_full() {
                return Err(Disconnected::Behind);
            }
            let answer = self.answer(&call).await;
            let reply = match answer {
                Ok(payload) => api::Reply { status: Some(api::Status::default()), payload },
                Err(status) => api::Reply { status: Some(status), payload: Vec::new() },
            };
            self.wire.reply(stream, &reply).await?;
        }
    }

    async fn answer(&mut self, call: &api::Call) -> Answer {
        let allowed = u64::try_from(call.timeout_nano).ok().filter(|nanos| *nanos > 0);
        let time =
            Time::of(allowed.map_or(USUAL_DEADLINE, Duration::from_nanos).min(USUAL_DEADLINE));
        match &*call.method {
            "Configure" => {
                Ok(self.configure(&decode(call)?, time.last_moment).await.encode_to_vec())
            }
            "Synchronize" => self.synchronize_chunk(decode(call)?, time).await,
            // It is enough to be asked: the runtime refuses a container when this call fails.
            "Shutdown" | "ValidateContainerAdjustment" => Ok(Vec::new()),
            "StateChange" => {
                let change: api::StateChange = decode(call)?;
                let (event, api::StateChange { pod, container, .. }) = (change.event(), change);
                self.event(event, api::Subject { pod, container, resources: None }, time).await
            }
            method => {
                let unknown =
                    api::Status { code: UNIMPLEMENTED, message: format!("no method {method}") };
                let (event, _) = EVENTS.iter().find(|(_, name)| *name == method).ok_or(unknown)?;
                self.event(*event, decode(call)?, time).await
            }
        }
    }

    async fn event(&self, event: Event, subject: api::Subject, time: Time) -> Answer {
        let (calls, fallback) = (self.calls.clone(), self.calls.fallback(event, &subject));
        let (reply, answer) = oneshot::channel();
        let act = async move { calls.act(event, subject, time.for_work, reply).await };
        self.backlog.push(act).await;
        match timeout_at(time.last_moment, answer).await {
            Ok(Ok(answer)) => answer,
            _ => {
                warn!("the runtime's {event:?} was answered without the engine, which is late");
                fallback
            }
        }
    }

    async fn configure(&mut self, request: &api::Configure, deadline: Instant) -> api::Configured {
        let (runtime, pid) = (Runtime::of(request), self.calls.runtime);
        let validates = self.calls.config.fail_closed && runtime.can_fail_closed();
        let open_because = if validates {
            let asked = runtime.clone();
            let requires = run_with_deadline(Kind::Gate, "runtime", move || asked.requires_us(pid));
            (timeout_at(deadline, requires).await != Ok(Ok(true))).then(|| {
                format!("the config of {runtime} does not have its validator require {PLUGIN_NAME}")
            })
        } else {
            let cause =
                format!("{runtime} cannot fail closed; that takes containerd 2.2 or CRI-O 1.34");
            self.calls.config.fail_closed.then_some(cause)
        };
        self.runtime = Some((runtime, open_because));
        let validation = validates.then_some(Event::ValidateContainerAdjustment);
        let events = EVENTS.map(|(event, _)| event).into_iter().chain(validation);
        api::Configured { events: events.map(|event| 1 << (event as i32 - 1)).sum() }
    }

    async fn synchronize_chunk(&mut self, part: api::Synchronize, time: Time) -> Answer {
        self.parts.pods.extend(part.pods);
        self.parts.containers.extend(part.containers);
        if self.parts.pods.len().max(self.parts.containers.len()) > MAX_SYNCHRONISED {
            self.parts = api::Synchronize::default();
            let problem = format!("the node has more than {MAX_SYNCHRONISED} pods or containers");
            return Err(refusal(problem));
        }
        if !part.more {
            self.adopt(time).await;
        }
        Ok(api::Updates { update: Vec::new(), more: part.more }.encode_to_vec())
    }

    /// Returns once the list has been read, while no other call's time runs. The engine has it after that.
    async fn adopt(&mut self, time: Time) {
        let (calls, list) = (self.calls.clone(), std::mem::take(&mut self.parts));
        let (runtime, (is_read, read)) = (self.runtime.clone(), oneshot::channel());
        self.synchronised = runtime.is_some();
        let work = async move {
            let (sandboxes, subjects) = subjects(list);
            let specs = calls.read_all(&subjects, Instant::now() + time.for_work).await;
            let _ = is_read.send(());
            let found = count(specs.len(), "container");
            let all = subjects.into_iter().zip(&specs);
            let unread = all.filter(|(_, spec)| spec.gaps.contains(&Gap::Unread));
            let unread = unread.map(|(subject, _)| subject).collect();
            calls.send(Call::Synchronize(sandboxes, specs)).await;
            calls.reread(unread);
            let Some((runtime, open_because)) = runtime else { return };
            info!("the gate is connected to {runtime}, which has {found}");
            let fails_closed = calls.config.fail_closed && open_because.is_none();
            *lock(&calls.health.gate) = Some(Gate { runtime: runtime.to_string(), fails_closed });
            calls.health.clear(GATE);
            calls.health.record("the gate fails open", &open_because.map_or(Ok(()), Err));
        };
        self.backlog.push(work).await;
        let _ = timeout_at(time.last_moment, read).await;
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

fn decode<T: Message + Default>(call: &api::Call) -> Result<T, api::Status> {
    T::decode(&call.payload[..])
        .map_err(|error| refusal(format!("cannot read the runtime's {}: {error}", call.method)))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::config::Kubernetes;
    use crate::devices::Classes;
    use crate::engine::Handle;
    use crate::kubernetes::nri::wire::runtime;
    use crate::util::Current;
    use resource_manager::pods::Mode;

    async fn converse(fail_closed: bool, calls: &[(&str, Vec<u8>)]) -> (Vec<api::Reply>, Session) {
        let mut config = Kubernetes::default();
        config.fail_closed = fail_closed;
        converse_with(Mode::Guard, config, calls).await
    }

    /// Makes each call in turn, and gives the replies and the session as it was at the end.
    async fn converse_with(
        mode: Mode,
        config: Kubernetes,
        calls: &[(&str, Vec<u8>)],
    ) -> (Vec<api::Reply>, Session) {
        // Nothing reads the inbox, so the engine hangs.
        let (engine, _inbox) = Handle::new();
        let (mut theirs, ours) = UnixStream::pair().unwrap();
        let (classes, inventory) = (
            Current::new(Classes::new(Default::default())),
            tokio::sync::watch::channel(Default::default()).1,
        );
        let mut session = Session::new(
            ours,
            Calls {
                mode,
                config: config.into(),
                classes,
                inventory,
                engine,
                health: Arc::default(),
                runtime: 1,
            },
            Backlog::start(),
        );
        let runtime = async move {
            let mut replies = Vec::new();
            for (method, payload) in calls {
                let call = api::Call {
                    method: (*method).into(),
                    payload: payload.clone(),
                    timeout_nano: 200_000_000,
                    ..api::Call::default()
                };
                theirs.write_all(&runtime::call(1, &call, 4096)).await.unwrap();
                replies.push(runtime::next_reply(&mut theirs).await);
            }
            replies
        };
        (tokio::join!(runtime, session.run()).0, session)
    }

    fn configure(version: &str) -> (&'static str, Vec<u8>) {
        (
            "Configure",
            api::Configure { runtime_name: "containerd".into(), runtime_version: version.into() }
                .encode_to_vec(),
        )
    }

    #[tokio::test]
    async fn validation_is_asked_only_of_a_runtime_that_has_it() {
        for (fail_closed, version, events) in
            [(true, "1.7.24", 0x7af), (false, "2.2.0", 0x7af), (true, "2.2.0", 0x27af)]
        {
            let (replies, _) = converse(fail_closed, &[configure(version)]).await;
            assert_eq!(api::Configured::decode(&replies[0].payload[..]).unwrap().events, events);
        }
    }

    #[tokio::test]
    async fn a_list_in_parts_counts_only_when_the_last_has_come() {
        let part = |more| {
            (
                "Synchronize",
                api::Synchronize { pods: vec![api::Pod::default()], containers: Vec::new(), more }
                    .encode_to_vec(),
            )
        };
        let (_, session) = converse(false, &[configure("2.0.0"), part(true), part(true)]).await;
        assert_eq!((session.was_synchronised(), session.parts.pods.len()), (false, 2));
        let (replies, session) =
            converse(false, &[configure("2.0.0"), part(true), part(false)]).await;
        let more = |reply: &api::Reply| api::Updates::decode(&reply.payload[..]).unwrap().more;
        assert_eq!(
            (more(&replies[1]), more(&replies[2]), session.was_synchronised()),
            (true, false, true)
        );
    }

    #[tokio::test]
    async fn every_call_is_answered_though_the_engine_hangs_and_only_a_gated_container_is_refused()
    {
        let about = |namespace: &str| {
            let pod = Some(api::Pod { namespace: namespace.into(), ..api::Pod::default() });
            api::Subject { pod, ..api::Subject::default() }.encode_to_vec()
        };
        let calls = [
            ("Synchronize", Vec::new()),
            ("CreateContainer", about("default")),
            ("CreateContainer", about("kube-system")),
            ("StartContainer", about("default")),
            ("StopPodSandbox", about("default")),
        ];
        for (mode, refuses) in [(Mode::Guard, true), (Mode::Observe, false)] {
            let (replies, _) = converse_with(mode, Kubernetes::default(), &calls).await;
            let refused: Vec<_> =
                replies.into_iter().map(|reply| reply.status.unwrap().code != 0).collect();
            assert_eq!(refused, [false, refuses, false, false, false]);
        }
    }

    #[tokio::test]
    async fn events_are_taken_in_both_forms_and_other_calls_are_turned_down() {
        let old =
            api::StateChange { event: Event::StopPodSandbox.into(), ..api::StateChange::default() };
        let calls = [
            ("StateChange", old.encode_to_vec()),
            ("StopPodSandbox", vec![]),
            ("Later", vec![]),
            ("StopContainer", vec![0xff]),
        ];
        let codes: Vec<_> = converse(false, &calls)
            .await
            .0
            .into_iter()
            .map(|reply| reply.status.unwrap().code)
            .collect();
        assert_eq!(codes, [0, 0, UNIMPLEMENTED, refusal(String::new()).code]);
    }
}
