//! One test's turn on the node, and the props that several tests use.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Cluster, Mode, Pod, Spec, overlap};
use serde_json::{Value, json};

const RESET: &str = r#"
    set +e
    ip route del unreachable 10.0.2.1 2>/dev/null
    mountpoint -q /mnt/jam && fsfreeze --unfreeze /mnt/jam 2>/dev/null
    rm -f /etc/kubernetes/manifests/* /opt/holdover/runc /run/delay
    pkill -KILL -x workload
    umount /var/lib/kubelet/pods/*/volumes/*/huge/busy 2>/dev/null
    echo 1 >/sys/devices/system/cpu/cpu3/online
    mv /etc/containerd/{usual,config.toml} 2>/dev/null && node stop containerd
    pgrep -x containerd >/dev/null || node start containerd
    pgrep -x kubelet >/dev/null || node start kubelet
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

    fn in_mode(mode: Mode, values: &[&str]) -> Self {
        let mut cluster = Cluster::find();
        cluster.mode = mode;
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
        self.guest("pgrep -f '^/holdover agent'")
    }

    /// Kills the agent, and keeps it down until the chart is installed again.
    pub fn remove_agent(&self) {
        let pid = self.agent_pid();
        self.guest(&format!("kill -STOP {pid}"));
        self.changed().helm(&[r#"nodeSelector={"nowhere":"true"}"#]);
        self.guest(&format!("kill -KILL {pid}"));
        until_true("the agent's pod is gone", || self.agent_pod().is_null());
    }

    /// Kills the agent, and waits until the kubelet has started it again.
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

    /// A bound claim of a directory that the node exports to itself. Each mount of it has its own device number.
    pub fn nfs_claim(&self, name: &str, access: &str) -> Value {
        self.claim_from("127.0.0.1", name, access)
    }

    /// The same, which a second node can mount too.
    pub fn claim_for_both_nodes(&self, name: &str, access: &str) -> Value {
        self.claim_from("10.0.2.1", name, access)
    }

    fn claim_from(&self, server: &str, name: &str, access: &str) -> Value {
        self.guest(&format!("node nfs; mkdir -p /export/{name}"));
        let source = json!({"nfs": {"server": server, "path": format!("/{name}")}, "mountOptions": ["vers=4.2", "nosharecache"]});
        self.bind(name, source, access, "Filesystem")
    }

    fn bind(&self, name: &str, mut volume: Value, access: &str, mode: &str) -> Value {
        let mut claim =
            json!({"accessModes": [access], "volumeMode": mode, "storageClassName": ""});
        volume.as_object_mut().unwrap().extend(claim.as_object().unwrap().clone());
        volume["capacity"] = json!({"storage": "1Mi"});
        volume["claimRef"] = json!({"namespace": "default", "name": name});
        claim["resources"] = json!({"requests": {"storage": "1Mi"}});
        if self.get(&format!("pv/{name}")).is_null() {
            for (kind, spec) in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)] {
                self.create(&json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}));
            }
        }
        json!({"persistentVolumeClaim": {"claimName": name}})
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
            for evidence in [pods, self.try_guest("holdover status; holdover events | tail -40")] {
                eprintln!("{}", evidence.unwrap_or_else(|text| text));
            }
        }
        let _ =
            self.try_kubectl("delete statefulsets,jobs,pods --all --force --grace-period=0", "");
        self.kubectl("uncordon node");
        self.guest(RESET);
        if self.reinstall.get() {
            self.install(&[]);
        }
        self.await_gate();
        // This is every test's check that nothing leaks.
        until_true("nothing is held", || {
            self.guest("pkill -KILL -x workload || true");
            self.holds().is_empty()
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
