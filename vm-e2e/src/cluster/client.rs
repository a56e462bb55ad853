//! The cluster as an operator has it: `kubectl`, `helm`, and a shell on one of its nodes.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use holdover_tests::{run, until, until_true};
use serde_json::Value;

use super::control_plane::AUDIT_LOG;
use super::power::{self, Switch};
use super::{DIR, MANAGE, Mode, node};
use crate::image::Member;
use crate::workspace;

#[derive(Clone)]
pub struct Cluster {
    pub(super) dir: PathBuf,
    /// The node on which scripts run.
    member: Member,
    /// What [`Self::install`] installs.
    pub mode: Mode,
}

impl Cluster {
    /// The one that the harness has brought up around this process.
    pub fn find() -> Self {
        let dir = std::env::var_os(DIR).expect("this needs the cluster; run: make cluster-test");
        let mode = if std::env::var_os(MANAGE).is_some() { Mode::Manage } else { Mode::Guard };
        Self { dir: dir.into(), member: Member::First, mode }
    }

    /// The name of the node on which scripts run.
    pub fn node(&self) -> &'static str {
        self.member.name()
    }

    /// The same cluster, with its shell on the second node. That node is off until [`Self::power_on`].
    pub fn second(&self) -> Self {
        Self { member: Member::Second, ..self.clone() }
    }

    pub fn is_on(&self) -> bool {
        node::socket(&self.dir, self.member).exists()
    }

    /// Boots the second node from a new disk, unless it is on, and waits until it is ready.
    pub fn power_on(&self) {
        if !self.is_on() {
            power::switch(&self.dir, Switch::On).unwrap();
        }
        self.await_node();
        self.set_cpu_policy();
    }

    /// Ends the second node at once, as a power cut does.
    pub fn power_off(&self) {
        power::switch(&self.dir, Switch::Off).unwrap();
    }

    /// Takes the second node and its pods out of the cluster.
    pub fn remove(&self) {
        let name = self.node();
        self.power_off();
        self.kubectl(&format!("delete node/{name} --ignore-not-found"));
        self.kubectl(&format!(
            "delete pods -A --field-selector=spec.nodeName={name} --force --grace-period=0"
        ));
    }

    /// Each request that an agent has made, as the API server has logged it.
    pub fn agents_requests(&self) -> Vec<Value> {
        let log = std::fs::read(self.dir.join(AUDIT_LOG)).unwrap();
        serde_json::Deserializer::from_slice(&log).into_iter().map_while(Result::ok).collect()
    }

    /// Runs a bash script as root on the node. An error has its output.
    pub fn try_guest(&self, script: &str) -> Result<String, String> {
        let mut socket = UnixStream::connect(node::socket(&self.dir, self.member)).unwrap();
        write!(socket, "set -e; {script}").and_then(|()| socket.shutdown(Shutdown::Write)).unwrap();
        let mut reply = Vec::new();
        socket.read_to_end(&mut reply).unwrap();
        let (status, text) = reply.split_first().expect("the node has stopped");
        let text = String::from_utf8_lossy(text).trim_end().to_owned();
        if *status == 0 { Ok(text) } else { Err(text) }
    }

    #[track_caller]
    pub fn guest(&self, script: &str) -> String {
        self.try_guest(script).unwrap_or_else(|text| panic!("{script}: {text}"))
    }

    /// `args` are split at spaces. An error has what it said.
    pub fn try_kubectl(&self, args: &str, input: &str) -> Result<String, String> {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(args.split_whitespace());
        let mut child = kubectl
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let text =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim_end().to_owned();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    #[track_caller]
    pub fn kubectl(&self, args: &str) -> String {
        self.try_kubectl(args, "").unwrap_or_else(|text| panic!("kubectl {args}: {text}"))
    }

    /// Creates an object, and returns what `kubectl` said.
    #[track_caller]
    pub fn create(&self, object: &Value) -> String {
        self.try_kubectl("create -f -", &object.to_string()).unwrap_or_else(|text| panic!("{text}"))
    }

    /// An object or a list, or null if there is none.
    pub fn get(&self, what: &str) -> Value {
        let text = self.try_kubectl(&format!("get {what} -o json"), "");
        text.ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    pub(super) fn await_node(&self) {
        until_true("the node is ready, with its devices", || {
            let node = self.get(&format!("node/{}", self.node()));
            let offers = |name| {
                node["status"]["allocatable"][format!("holdover.test/{name}")]
                    .as_str()
                    .is_some_and(|n| n != "0")
            };
            let boot = self.guest("cat /proc/sys/kernel/random/boot_id");
            ["vfio", "cdi", "shared"].into_iter().all(offers)
                && node["status"]["nodeInfo"]["bootID"] == boot
                && !node["spec"]["taints"].to_string().contains("not-ready")
        });
    }

    /// Installs or upgrades the chart, with each of `values` as a `--set-json`.
    pub fn helm(&self, values: &[&str]) {
        self.helm_from(workspace().as_ref(), values);
    }

    pub(super) fn helm_from(&self, tree: &Path, values: &[&str]) {
        let mut helm = Command::new("helm");
        helm.args([
            "upgrade",
            "holdover",
            "--install",
            "--namespace=holdover",
            "--create-namespace",
            "--reset-values",
        ]);
        helm.arg(tree.join("deploy/chart"));
        helm.arg("--values").arg(tree.join("vm-e2e/values.yaml"));
        helm.args((self.mode == Mode::Manage).then_some(r#"--set-json=mode="manage""#));
        run(helm.args(values.iter().flat_map(|value| ["--set-json", value])));
    }

    /// [`Self::helm`] beside a kubelet with the mode's policy, and waits until the agent is ready.
    pub fn install(&self, values: &[&str]) {
        self.set_cpu_policy();
        self.helm(values);
        self.await_rollout();
        self.await_gate();
    }

    fn set_cpu_policy(&self) {
        let policy = if self.mode == Mode::Manage { "none" } else { "static" };
        self.guest(&format!("node policy {policy}"));
    }

    pub fn await_rollout(&self) {
        until_true("the DaemonSet is rolled out", || {
            let set = self.get("--namespace=holdover daemonset/holdover");
            let status = &set["status"];
            status["observedGeneration"] == set["metadata"]["generation"]
                && ["updatedNumberScheduled", "currentNumberScheduled", "numberReady"]
                    .iter()
                    .all(|count| status[count] == status["desiredNumberScheduled"])
        });
        until_true("the earlier pod is gone", || self.agent_pods().len() <= 1);
    }

    pub fn uninstall(&self) {
        run(Command::new("helm").args(["uninstall", "holdover", "--namespace=holdover"]));
        until_true("the agent's pod is gone", || self.agent_pod().is_null());
    }

    pub fn agent_pod(&self) -> Value {
        self.agent_pods().pop().unwrap_or_default()
    }

    /// The DaemonSet's pods on this node, the oldest first.
    pub fn agent_pods(&self) -> Vec<Value> {
        let here = format!("--field-selector=spec.nodeName={}", self.node());
        let ours =
            "--selector=app.kubernetes.io/name=holdover --sort-by=.metadata.creationTimestamp";
        let pods = self.get(&format!("--namespace=holdover pods {here} {ours}"));
        pods["items"].as_array().cloned().unwrap_or_default()
    }

    pub fn await_gate(&self) {
        until_true("the gate is connected", || self.try_guest(&self.fetch("readyz")).is_ok());
    }

    /// A script that prints one of the agent's pages.
    fn fetch(&self, page: &str) -> String {
        format!("busybox wget -qO- http://{}:9477/{page}", self.member.address())
    }

    /// `holdover status`.
    pub fn status(&self) -> Value {
        let text = until("the agent answers", || self.try_guest("holdover status -o json").ok());
        serde_json::from_str(&text).unwrap()
    }

    /// The value of one series, such as `holdover_holds{phase="draining"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        // The supervisor has none to give while its agent starts.
        let page = until("the agent has metrics", || self.try_guest(&self.fetch("metrics")).ok());
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("no {series} in:\n{page}"))
    }
}
