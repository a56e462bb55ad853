//! The relay, between a stand-in for the runtime and the agent's own session with an engine that hangs.

use prost::Message;
use resource_manager::pods::Mode;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};

use super::*;
use crate::config::{AbsolutePath, Kubernetes};
use crate::devices::Classes;
use crate::engine::Handle;
use crate::kubernetes::Health;
use crate::kubernetes::nri::wire::runtime;
use crate::kubernetes::nri::{Calls, Link, reply, serve};
use crate::state::journal::Journal;
use crate::util::Current;

struct Node {
    dir: TempDir,
    listener: UnixListener,
}

struct Runtime(UnixStream);

impl Node {
    /// Its journal has no hold.
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Journal::open(dir.path(), crate::linux::boot_id().unwrap(), String::new()).unwrap();
        Self { listener: UnixListener::bind(dir.path().join("nri")).unwrap(), dir }
    }

    fn relay(&self, mode: Mode, fail_closed: bool) -> Relay {
        let mut config = Kubernetes::default();
        (config.nri_socket, config.fail_closed) =
            (AbsolutePath(self.dir.path().join("nri")), fail_closed);
        Relay::new(Fallback { mode, config, state_dir: self.dir.path().into() })
    }

    /// Takes a connection, and lists these pods in one part each. Returns the events that were asked for.
    async fn accept(&self, version: &str, pods: &[&str]) -> (Runtime, i32) {
        let mut runtime = Runtime(self.listener.accept().await.unwrap().0);
        let configure =
            api::Configure { runtime_name: "containerd".into(), runtime_version: version.into() };
        let configured = runtime.call("Configure", &configure).await.unwrap();
        for name in pods {
            let part =
                api::Synchronize { pods: vec![pod(name)], containers: Vec::new(), more: true };
            let reply = runtime.call("Synchronize", &part).await.unwrap();
            assert!(api::Updates::decode(&reply[..]).unwrap().more);
        }
        runtime.call("Synchronize", &api::Synchronize::default()).await.unwrap();
        (runtime, api::Configured::decode(&configured[..]).unwrap().events)
    }
}

impl Runtime {
    fn frames(method: &str, payload: &impl Message) -> Vec<u8> {
        let (method, payload) = (method.into(), payload.encode_to_vec());
        runtime::call(
            1,
            &api::Call { method, payload, timeout_nano: 400_000_000, ..Default::default() },
            4096,
        )
    }

    async fn call(&mut self, method: &str, payload: &impl Message) -> Answer {
        self.0.write_all(&Self::frames(method, payload)).await.unwrap();
        runtime::next_reply(&mut self.0).await.into()
    }
}

fn pod(label: &str) -> api::Pod {
    let (namespace, name) = label.split_once('/').unwrap();
    api::Pod {
        id: label.into(),
        namespace: namespace.into(),
        name: name.into(),
        ..Default::default()
    }
}

/// A pod's container, with these CPUs to itself if there are any.
fn container(label: &str, cpus: &str) -> api::Subject {
    let cpu = api::Cpu {
        shares: Some(api::Number { value: 1024 }),
        cpus: cpus.into(),
        ..Default::default()
    };
    let resources = Some(api::Resources { cpu: Some(cpu), ..Default::default() });
    let linux = Some(api::LinuxContainer { resources, ..Default::default() });
    let container = api::Container {
        id: format!("{label}/c"),
        pod_sandbox_id: label.into(),
        linux,
        ..Default::default()
    };
    api::Subject { pod: Some(pod(label)), container: Some(container), resources: None }
}

/// Each pod, and each container with its state and its CPUs.
fn listed(connection: &Connection) -> Vec<String> {
    let list = api::Synchronize::decode(&connection.view.list.encode()[..]).unwrap();
    let describe = |one: &api::Container| {
        let cpu = one.linux.clone().unwrap().resources.unwrap().cpu.unwrap();
        format!("{} {:?} {}", one.id, one.state(), cpu.cpus)
    };
    list.pods.iter().map(|pod| pod.id.clone()).chain(list.containers.iter().map(describe)).collect()
}

fn links() -> (Link, Link) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (Link(ours), Link(theirs))
}

#[tokio::test]
async fn validation_is_asked_only_of_a_runtime_that_has_it() {
    for (fail_closed, version, events) in
        [(true, "1.7.24", 0x7af), (false, "2.2.0", 0x7af), (true, "2.2.0", 0x27af)]
    {
        let node = Node::new();
        let ((_, asked), _) =
            node.relay(Mode::Guard, fail_closed).serve(None, node.accept(version, &[])).await;
        assert_eq!(asked, events);
    }
}

#[tokio::test]
async fn with_no_agent_only_what_could_conflict_is_refused_and_the_list_is_kept_up() {
    let node = Node::new();
    let calls = async {
        let (mut runtime, _) = node.accept("2.0.0", &["a/old", "a/ends"]).await;
        let stop = api::StateChange {
            event: Event::StopPodSandbox.into(),
            pod: Some(pod("a/ends")),
            container: None,
        };
        runtime.call("StateChange", &stop).await.unwrap();
        let refusal = runtime.call("CreateContainer", &container("a/own", "1")).await.unwrap_err();
        assert!(refusal.message.contains("the agent is being started"), "{refusal:?}");
        for subject in [container("a/shared", ""), container("kube-system/own", "1")] {
            runtime.call("CreateContainer", &subject).await.unwrap();
        }
        runtime.call("StartContainer", &container("kube-system/own", "1")).await.unwrap();
        let resources = container("a/b", "0").container.unwrap().linux.unwrap().resources;
        for (label, is_admitted) in [("a/shared", false), ("kube-system/own", true)] {
            let update = api::Subject { resources: resources.clone(), ..container(label, "1") };
            assert_eq!(runtime.call("UpdateContainer", &update).await.is_ok(), is_admitted);
        }
        assert_eq!(runtime.call("Later", &()).await.unwrap_err().code, 12);
        assert!(
            runtime
                .call("StopContainer", &7_u32)
                .await
                .unwrap_err()
                .message
                .contains("cannot read")
        );
        runtime
    };
    let (_runtime, connection) = node.relay(Mode::Guard, false).serve(None, calls).await;
    let all = [
        "a/old",
        "a/shared",
        "kube-system/own",
        "a/shared/c Created ",
        "kube-system/own/c Running 0",
    ];
    assert_eq!(listed(&connection.unwrap()), all);
}

#[tokio::test]
async fn after_a_long_absence_nothing_is_refused_unless_the_gate_is_to_fail_closed() {
    for fail_closed in [false, true] {
        let node = Node::new();
        let relay = node.relay(Mode::Guard, fail_closed);
        let call = async {
            let (mut runtime, _) = node.accept("1.7.24", &[]).await;
            relay.down_since.set(Some(Instant::now() - MAX_ABSENCE * 2));
            runtime.call("CreateContainer", &container("a/own", "1")).await
        };
        assert_eq!(relay.serve(None, call).await.0.is_err(), fail_closed);
    }
}

fn calls_to(engine: Handle, mode: Mode) -> Calls {
    let (classes, inventory) =
        (Current::new(Classes::new(Default::default())), watch::channel(Default::default()).1);
    let (config, health) = (Kubernetes::default().into(), Health::new(0).into());
    Calls { mode, config, classes, inventory, engine, health, runtime: 1 }
}

#[tokio::test]
async fn every_call_is_answered_though_the_engine_hangs() {
    for (mode, refuses) in [(Mode::Guard, true), (Mode::Observe, false)] {
        // Nothing reads the inbox, so the engine hangs.
        let ((engine, _inbox), (mut ours, theirs), node) = (Handle::new(), links(), Node::new());
        tokio::spawn(serve(theirs, calls_to(engine, mode), async {}));
        let relay = node.relay(mode, false);
        let calls = async {
            let (mut runtime, _) = node.accept("1.7.24", &[]).await;
            runtime.call("Shutdown", &()).await.unwrap();
            relay.agent_is_up(true).await;
            let gated = runtime.call("CreateContainer", &container("a/shared", "")).await;
            assert_eq!(gated.is_err_and(|refusal| refusal.code != reply::LATE), refuses);
            runtime.call("CreateContainer", &container("kube-system/shared", "")).await.unwrap();
            runtime.call("StartContainer", &container("a/shared", "")).await.unwrap();
        };
        let linked = async {
            tokio::select! {
                lost = relay.link(&mut ours) => panic!("{lost:?}"),
                () = calls => {}
            }
        };
        relay.serve(None, linked).await;
    }
}

#[tokio::test]
async fn a_handover_passes_on_the_list_and_half_of_a_call() {
    let (node, (mut old, mut new)) = (Node::new(), links());
    let frames = Runtime::frames("CreateContainer", &container("a/new", ""));
    let begin = async {
        let (mut runtime, _) = node.accept("1.7.24", &["a/old"]).await;
        let whole = Runtime::frames("RunPodSandbox", &container("a/new", ""));
        runtime.0.write_all(&[&whole[..], &frames[..20]].concat()).await.unwrap();
        runtime::next_reply(&mut runtime.0).await;
        runtime
    };
    let (mut runtime, connection) = node.relay(Mode::Guard, false).serve(None, begin).await;
    handover::send(&mut old, connection.as_ref()).await.unwrap();
    drop(connection);

    let end = async {
        runtime.0.write_all(&frames[20..]).await.unwrap();
        Answer::from(runtime::next_reply(&mut runtime.0).await).unwrap();
    };
    let inherited = handover::receive(&mut new).await.unwrap();
    let (_, connection) = node.relay(Mode::Guard, false).serve(inherited, end).await;
    assert_eq!(listed(&connection.unwrap()), ["a/new", "a/old", "a/new/c Created "]);
}

#[tokio::test]
async fn a_connection_with_other_subscriptions_serves_until_its_replacement_does() {
    let node = Node::new();
    let first = node.relay(Mode::Guard, false);
    let accept = async {
        let (mut runtime, _) = node.accept("2.2.0", &[]).await;
        runtime.call("Shutdown", &()).await.map(|_| runtime).unwrap()
    };
    let (mut old, connection) = first.serve(None, accept).await;
    let replace = async {
        old.call("CreateContainer", &container("a/own", "1")).await.unwrap_err();
        let (mut new, events) = node.accept("2.2.0", &[]).await;
        new.call("ValidateContainerAdjustment", &()).await.unwrap();
        (events, tokio::io::AsyncReadExt::read(&mut old.0, &mut [0]).await.unwrap())
    };
    assert_eq!(node.relay(Mode::Guard, true).serve(connection, replace).await.0, (0x27af, 0));
}
