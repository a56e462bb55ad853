//! One test's turn on the node, and the props that several tests use.

use std::cell::Cell;
use std::io::Write;
use std::ops::Deref;
use std::time::Duration;

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Cluster, Mode, Pod, Spec, overlap};
use serde_json::{Value, json};

/// The test cluster's values keep the agent off a node with this label.
const NO_AGENT: &str = "no-agent";
/// Matches its command line, and not its supervisor's.
pub const AGENT: &str = "^/holdover agent.* --supervised";
const RESET: &str = r#"
    set +e
    ip route del unreachable 10.0.2.1 2>/dev/null
    iptables -F INPUT; iptables -F OUTPUT
    mountpoint -q /mnt/jam && fsfreeze --unfreeze /mnt/jam 2>/dev/null
    rm -f /etc/kubernetes/manifests/* /opt/holdover/runc /run/delay
    pkill -KILL -x workload
    umount /var/lib/kubelet/pods/*/volumes/*/huge/busy 2>/dev/null
    echo 1 >/sys/devices/system/cpu/cpu3/online
    pkill -KILL -f '^flock -F /run/holdover|^sleep 9999$'
    node require nothing
    node start runtime
    node start kubelet
    true"#;

/// The node has the chart's usual values and no test pod, before and after. Its mode stays until a test needs the other.
pub struct Scene {
    cluster: Cluster,
    reinstall: Cell<bool>,
}

impl Deref for Scene {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Scene {
    pub fn new() -> Self {
        Self::with(&[])
    }

    /// With other values of the chart.
    pub fn with(values: &[&str]) -> Self {
        Self::in_mode(Cluster::find().mode, values)
    }

    /// For what only the kubelet's static policy does, whatever the suite's mode.
    pub fn guarded(values: &[&str]) -> Self {
        Self::in_mode(Mode::Guard, values)
    }

    pub fn managed(values: &[&str]) -> Self {
        Self::in_mode(Mode::Manage, values)
    }

    /// A scene for each of two nodes. The second node stays on until a test wants only one.
    pub fn pair(values: &[&str]) -> (Self, Self) {
        let first = Self::on(Cluster::find(), values);
        let second = Self { cluster: first.second(), reinstall: Cell::new(false) };
        second.power_on();
        second.await_gate();
        second.await_rollout();
        (first, second)
    }

    fn in_mode(mode: Mode, values: &[&str]) -> Self {
        let mut cluster = Cluster::find();
        cluster.mode = mode;
        if cluster.second().is_on() {
            cluster.second().remove();
        }
        Self::on(cluster, values)
    }

    fn on(cluster: Cluster, values: &[&str]) -> Self {
        let mode = cluster.mode;
        let scene = Self { cluster, reinstall: Cell::new(!values.is_empty()) };
        if !values.is_empty()
            || (scene.status()["kubernetes"]["mode"] == "manage") != (mode == Mode::Manage)
        {
            scene.install(values);
        }
        scene
    }

    /// Waits until the kubelet's static policy, if it is on, counts every CPU as shared.
    pub fn await_forgetful_kubelet(&self) {
        until_true("the kubelet takes the CPUs for shared ones", || {
            self.mode == Mode::Manage
                || self
                    .guest("cat /var/lib/kubelet/cpu_manager_state")
                    .contains(r#""defaultCpuSet":"0-7""#)
        });
    }

    fn events(&self, pod: &Pod, reason: &str) -> Value {
        let uid = pod.object()["metadata"]["uid"].as_str().unwrap().to_owned();
        self.get(&format!("events --field-selector=reason={reason},involvedObject.uid={uid}"))["items"].take()
    }

    /// The message of a pod's Event with this reason.
    #[track_caller]
    pub fn await_event(&self, pod: &Pod, reason: &str) -> String {
        until(&format!("{} has an Event {reason}", pod.name), || {
            self.events(pod, reason)[0]["message"].as_str().map(str::to_owned)
        })
    }

    /// By the kubelet's own Events, of which the start is the last.
    #[track_caller]
    pub fn assert_never_refused(&self, pod: &Pod) {
        self.await_event(pod, "Started");
        assert_eq!(self.events(pod, "Failed"), json!([]));
    }

    /// The cluster, for a step that leaves the chart otherwise than it was.
    pub fn changed(&self) -> &Cluster {
        self.reinstall.set(true);
        self
    }

    /// Creates the pods, and waits until they run.
    pub fn run<const N: usize>(&self, specs: [Spec; N]) -> [Pod; N] {
        let pods = specs.map(|spec| spec.create(self));
        pods.iter().for_each(|pod| drop(pod.started()));
        pods
    }

    pub fn agent_pid(&self) -> String {
        self.guest(&format!("pgrep -f '{AGENT}'"))
    }

    /// With its supervisor's lines.
    pub fn agent_log(&self) -> String {
        self.guest("cat /var/log/pods/holdover_*/agent/*.log")
    }

    pub fn supervisor_pid(&self) -> String {
        self.guest(&format!("ps -o ppid= {}", self.agent_pid())).trim().to_owned()
    }

    /// The sockets of the runtime's connection to its plugin, by the kernel's numbers. A new connection has others.
    pub fn connection(&self) -> String {
        let sockets =
            self.guest("ss -xH state established src '*/nri.sock' | awk '{print $(NF-2), $NF}'");
        assert_eq!(sockets.lines().count(), 1, "{sockets}");
        sockets
    }

    /// Kills this node's agent and its supervisor, and keeps them down until [`Self::restore_agent`].
    pub fn remove_agent(&self) {
        let pid = format!("{} {}", self.supervisor_pid(), self.agent_pid());
        self.guest(&format!("kill -STOP {pid}"));
        self.kubectl(&format!("label node/{} {NO_AGENT}=", self.node()));
        self.guest(&format!("kill -KILL {pid}"));
        until_true("the agent's pod is gone", || self.agent_pod().is_null());
    }

    pub fn allow_agent(&self) {
        self.kubectl(&format!("label node/{} {NO_AGENT}-", self.node()));
    }

    pub fn restore_agent(&self) {
        self.allow_agent();
        self.await_gate();
    }

    /// What `kubectl holdover` prints with `-o json`.
    #[track_caller]
    pub fn plugin(&self, args: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("holdover {args} -o json"))).unwrap()
    }

    /// The names of the nodes that hold the writers' Leases.
    pub fn writers(&self) -> Vec<String> {
        let holders = "-o jsonpath={.items[*].spec.holderIdentity}";
        let text =
            self.kubectl(&format!("get leases -n holdover -l holdover/kind=writer {holders}"));
        let mut nodes: Vec<_> = text.split_whitespace().map(str::to_owned).collect();
        nodes.sort();
        nodes
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.get(&format!("node/{}", self.node()))["spec"]["taints"].to_string().contains(key)
    }

    /// Kills the agent, and waits until its supervisor has started it again.
    pub fn crash_agent(&self) {
        self.guest(&format!("kill -KILL {}", self.agent_pid()));
        self.await_gate();
    }

    /// A bound claim of a local volume, as a pod's volume source.
    pub fn claim(&self, name: &str, path: &str, mode: &str) -> Value {
        let anywhere = json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]);
        let source = json!({"local": {"path": path}, "nodeAffinity": {"required": {"nodeSelectorTerms": anywhere}}});
        self.bind(name, source, "ReadWriteOnce", mode)
    }

    /// [`Self::claim`] of a directory.
    pub fn directory_claim(&self, name: &str) -> Value {
        self.guest(&format!("mkdir -p /srv/claims/{name}"));
        self.claim(name, &format!("/srv/claims/{name}"), "Filesystem")
    }

    /// The node of the test plugin's `vfio` device, and of its `cdi` one.
    pub fn groups(&self) -> [String; 2] {
        let groups = self.guest("echo /dev/vfio/[0-9]*");
        groups.split(' ').map(str::to_owned).collect::<Vec<_>>().try_into().unwrap()
    }

    /// Gives a pod's container a child that writes to a filesystem for ever.
    pub fn jammable(&self, spec: Spec) -> Spec {
        self.guest("mkdir -p /mnt/jam; mountpoint -q /mnt/jam || { mkfs.ext4 -qF /dev/vdb; mount /dev/vdb /mnt/jam; }");
        let words = spec.json["spec"]["containers"][0]["command"].as_array().unwrap().iter();
        let main = words.map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ");
        let script = format!("while :; do echo >/jam/file; sleep 0.2; done & exec {main}");
        spec.mount("jam", json!({"hostPath": {"path": "/mnt/jam"}}), json!({}))
            .main("command", json!(["sh", "-c", script]))
    }

    /// Freezes that filesystem, and returns the child once it is in uninterruptible sleep.
    pub fn jam(&self) -> u32 {
        self.guest("fsfreeze --freeze /mnt/jam");
        until("the child is in D state", || {
            self.try_guest("pgrep --runstates D -f '^sh -c while'").ok()?.parse().ok()
        })
    }

    /// Thaws it, after a last look that `child` is there and `waiter` has not started.
    pub fn thaw(&self, child: u32, waiter: &Pod) {
        assert!(waiter.start().is_none(), "{} started beside a live task", waiter.name);
        self.guest(&format!(
            "grep -q '^State:.D' /proc/{child}/status; fsfreeze --unfreeze /mnt/jam"
        ));
    }

    /// The holds of test pods.
    pub fn holds(&self) -> Vec<Value> {
        let mut holds = self.status()["holds"].as_array().unwrap().clone();
        holds.retain(|hold| hold["pod"]["namespace"] == "default");
        holds
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let pods = self.try_kubectl("get pods --all-namespaces", "");
            let agent =
                self.is_on().then(|| self.try_guest("holdover status; holdover events | tail -40"));
            for evidence in [pods, self.try_kubectl("holdover status", "")].into_iter().chain(agent)
            {
                eprintln!("{}", evidence.unwrap_or_else(|text| text));
            }
        }
        let kinds = "statefulsets,replicasets,jobs,pods,resourceclaims,resourceslices";
        let _ = self.try_kubectl(
            &format!("delete {kinds} --all --force --grace-period=0 --wait=false"),
            "",
        );
        if !self.is_on() {
            return self.remove();
        }
        self.kubectl(&format!("uncordon {}", self.node()));
        self.allow_agent();
        self.guest(RESET);
        if self.reinstall.get() {
            self.install(&[]);
        }
        self.await_gate();
        // This is every test's check that nothing leaks.
        until_true("nothing is held", || {
            self.guest("pkill -KILL -x workload || true");
            self.holds().is_empty()
                && !self.writers().contains(&self.node().to_owned())
                && !self.has_taint("holdover/")
        });
        self.guest("rm -f /run/traces/*");
    }
}

/// Ends the holder, and checks that the waiter then starts, unaided and unharmed.
#[track_caller]
pub fn assert_handover(holder: &Pod, waiter: &Pod) {
    holder.assert_running();
    holder.finish();
    assert_eq!(overlap(holder, waiter), Duration::ZERO);
    assert_unharmed(waiter);
}

#[track_caller]
pub fn assert_unharmed(pod: &Pod) {
    let status = until("the kubelet reports it running", || {
        Some(pod.object()["status"].take()).filter(|status| status["phase"] != "Pending")
    });
    assert_eq!(
        (&status["phase"], &status["containerStatuses"][0]["restartCount"]),
        (&json!("Running"), &json!(0)),
        "{status}"
    );
}

/// Says so past the test harness, which would keep it quiet.
pub fn not_tested(what: &str) {
    std::io::stderr().write_all(format!("\nNOT TESTED: {what}\n").as_bytes()).unwrap();
}

/// What some runtime cannot do.
#[derive(Debug)]
pub enum Needs {
    /// Only the disk's own containerd, which is older than 1.7.26, does not wait for that container.
    PluginToConnectWhileAContainerStops,
    /// CRI-O waits for it.
    UpdateWhileAContainerStops,
    /// CRI-O makes both at once.
    ContainerWithoutATask,
}

/// If so, the test is to leave that out.
pub fn runtime_lacks(needs: Needs) -> bool {
    let has =
        |program| Cluster::find().try_guest(&format!("test -e /opt/holdover/{program}")).is_ok();
    let lacks = has("crio")
        || (matches!(needs, Needs::PluginToConnectWhileAContainerStops) && has("containerd"));
    if lacks {
        not_tested(&format!("this needs what the runtime lacks: {needs:?}"));
    }
    lacks
}
