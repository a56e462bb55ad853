//! Pods that run `workload`, and are judged by its own clock.

use std::time::Duration;

use holdover_tests::{Start, until, until_true};
use serde_json::{Value, json};

use super::Cluster;

/// A pod with one container, `main`, which lives through SIGTERM for ten minutes.
#[derive(Clone)]
pub struct Spec {
    /// The name of its trace, which no other pod has.
    trace: String,
    pub json: Value,
}

impl Spec {
    /// `trace` is its name too, until [`Self::named`].
    pub fn new(trace: &str) -> Self {
        let json = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": trace, "labels": {"test": "yes"}},
            "spec": {
                "restartPolicy": "Never", "terminationGracePeriodSeconds": 600,
                "hostNetwork": true, "automountServiceAccountToken": false,
                "volumes": [{"name": "traces", "hostPath": {"path": "/run/traces"}}],
                "containers": [Self::container("main", trace, "stubborn")],
            },
        });
        Self { trace: trace.to_owned(), json }
    }

    /// A container that runs `workload` with these behaviours.
    pub fn container(name: &str, trace: &str, behaviours: &str) -> Value {
        let command = format!("workload /run/traces/{trace} slow {behaviours}");
        json!({
            "name": name, "image": "localhost/workload:1", "imagePullPolicy": "Never",
            "command": command.split_whitespace().collect::<Vec<_>>(),
            "volumeMounts": [{"name": "traces", "mountPath": "/run/traces"}],
        })
    }

    pub fn named(mut self, name: &str) -> Self {
        self.json["metadata"]["name"] = name.into();
        self
    }

    /// Binds it to a node, so that the scheduler has no say.
    pub fn on(self, node: &Cluster) -> Self {
        self.with("nodeName", node.node().into())
    }

    /// Has the scheduler choose a node whenever it has no reason not to.
    pub fn preferring(self, node: &Cluster) -> Self {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.node()]}]});
        let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]});
        self.with("affinity", json!({ "nodeAffinity": preferred }))
    }

    /// A `Job`, `StatefulSet` or `ReplicaSet` of one such pod, with this pod's name. One failure fails the Job.
    pub fn controller(&self, kind: &str) -> Value {
        let name = &self.json["metadata"]["name"];
        let labels = json!({"test": "yes", "app": name});
        let mut spec =
            json!({"template": {"metadata": {"labels": labels}, "spec": self.json["spec"]}});
        if kind == "Job" {
            spec["backoffLimit"] = 0.into();
        } else {
            spec["selector"] = json!({ "matchLabels": labels });
            spec["template"]["spec"]["restartPolicy"] = "Always".into();
        }
        let version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
    }

    /// Sets a key of its policy.
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.json["metadata"]["annotations"][format!("holdover/{key}")] = value.into();
        self
    }

    /// Sets a field of the pod's spec.
    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.json["spec"][field] = value;
        self
    }

    /// Sets a field of `main`.
    pub fn main(mut self, field: &str, value: Value) -> Self {
        self.json["spec"]["containers"][0][field] = value;
        self
    }

    fn push(mut self, list: &str, value: Value) -> Self {
        self.json.pointer_mut(list).and_then(Value::as_array_mut).unwrap().push(value);
        self
    }

    /// Exclusive CPUs. The node has six.
    pub fn cpus(self, count: u32) -> Self {
        self.limit("cpu", count.into()).limit("memory", "64Mi".into())
    }

    /// One of the test plugin's devices: `vfio`, `cdi` or `shared`. The agent offers `edu`.
    pub fn device(self, resource: &str) -> Self {
        self.limit(&format!("holdover.test/{resource}"), 1.into())
    }

    pub fn limit(mut self, resource: &str, amount: Value) -> Self {
        self.json["spec"]["containers"][0]["resources"]["limits"][resource] = amount;
        self
    }

    /// One more of `workload`'s behaviours.
    pub fn does(self, behaviour: &str) -> Self {
        self.push("/spec/containers/0/command", behaviour.into())
    }

    /// Adds a volume, given its source.
    pub fn volume(self, name: &str, mut source: Value) -> Self {
        source["name"] = name.into();
        self.push("/spec/volumes", source)
    }

    /// Mounts a volume at `/NAME`, with any more fields of the mount.
    pub fn mount(self, name: &str, source: Value, mut more: Value) -> Self {
        (more["name"], more["mountPath"]) = (name.into(), format!("/{name}").into());
        self.volume(name, source).push("/spec/containers/0/volumeMounts", more)
    }

    pub fn create(&self, cluster: &Cluster) -> Pod {
        cluster.create(&self.json);
        self.handle(cluster)
    }

    /// Makes it a static pod, whose manifest is `/etc/kubernetes/manifests/NAME.json`.
    pub fn place(&self, cluster: &Cluster) -> Pod {
        let pod = self.handle(cluster);
        cluster.guest(&format!(
            "cd /etc/kubernetes; echo '{}' >new; mv new manifests/{}.json",
            self.json, pod.name
        ));
        Pod { name: format!("{}-node", pod.name), ..pod }
    }

    /// The pod of this name and trace on a node, whoever creates it.
    pub fn handle(&self, cluster: &Cluster) -> Pod {
        let name = self.json["metadata"]["name"].as_str().unwrap().to_owned();
        Pod { cluster: cluster.clone(), name, trace: self.trace.clone() }
    }
}

#[derive(Clone)]
pub struct Pod {
    cluster: Cluster,
    pub name: String,
    trace: String,
}

impl Pod {
    /// Another of its containers, or a process on the node, by its trace.
    pub fn traced(&self, trace: &str) -> Self {
        Self { trace: trace.to_owned(), ..self.clone() }
    }

    /// The API object, or null.
    pub fn object(&self) -> Value {
        self.cluster.get(&format!("pod/{}", self.name))
    }

    #[track_caller]
    pub fn await_admission(&self) {
        let is_admitted = || self.object()["status"]["startTime"].is_string();
        until_true("the kubelet has admitted it", is_admitted);
    }

    pub fn start(&self) -> Option<Start> {
        serde_json::from_str(
            &self.cluster.try_guest(&format!("cat /run/traces/{}.start", self.trace)).ok()?,
        )
        .ok()
    }

    #[track_caller]
    pub fn started(&self) -> Start {
        until(&format!("{} starts", self.trace), || self.start())
    }

    /// Its clock when it last ran.
    pub fn last(&self) -> u64 {
        self.cluster
            .guest(&format!("od -An -tu8 /run/traces/{}.beat", self.trace))
            .trim()
            .parse()
            .unwrap()
    }

    /// Its process, as the node numbers it. One in uninterruptible sleep counts.
    pub fn pid(&self) -> Option<u32> {
        let found =
            self.cluster.try_guest(&format!("pgrep -nf '^workload /run/traces/{} '", self.trace));
        found.ok()?.parse().ok()
    }

    /// The CPUs that the kernel lets it run on now.
    pub fn cpus(&self) -> Vec<u32> {
        let pid = self.pid().expect("it is not running");
        holdover_tests::cpus(
            &self.cluster.guest(&format!("sed -n 's/^Cpus_allowed_list://p' /proc/{pid}/status")),
        )
    }

    /// The runtime's name for its container, by the name of its cgroup.
    pub fn container_id(&self) -> String {
        let pid = self.pid().expect("it is not running");
        self.cluster.guest(&format!("grep -oE '[0-9a-f]{{64}}' /proc/{pid}/cgroup"))
    }

    /// A file of its container's cgroup.
    pub fn cgroup_file(&self, name: &str) -> String {
        let pid = self.pid().expect("it is not running");
        self.cluster.guest(&format!("cat /sys/fs/cgroup$(cut -d: -f3- /proc/{pid}/cgroup)/{name}"))
    }

    /// Waits until it has run once more, which shows that it is alive now.
    #[track_caller]
    pub fn assert_running(&self) {
        let before = self.last();
        until_true("it runs again", || {
            assert!(self.pid().is_some(), "{} is dead", self.trace);
            self.last() > before
        });
    }

    /// Deletes it, and then, as an impatient operator does, force-deletes it.
    pub fn force_delete(&self) {
        self.cluster.kubectl(&format!("delete pod/{} --wait=false", self.name));
        until_true("it gets SIGTERM", || {
            self.cluster
                .try_guest(&format!("grep -q SIGTERM /run/traces/{}.signals", self.trace))
                .is_ok()
        });
        self.forget();
    }

    /// Force-deletes it at once.
    pub fn forget(&self) {
        self.cluster.kubectl(&format!("delete pod/{} --force --grace-period=0", self.name));
    }

    /// Has the kubelet try it again now, and not in its own time.
    pub fn nudge(&self) {
        let now = holdover_tests::now();
        self.cluster.kubectl(&format!("annotate pod/{} --overwrite nudged={now}", self.name));
    }

    /// Tells it to exit with status 0.
    pub fn finish(&self) {
        self.cluster.guest(&format!("kill -USR1 {}", self.pid().expect("it is not running")));
    }

    /// Waits until the gate has refused it for a reason with `text` in it, and returns the message.
    #[track_caller]
    pub fn assert_waits(&self, text: &str) -> String {
        until(&format!("{} waits for {text:?}", self.name), || {
            let status = self.object()["status"].take();
            assert!(self.start().is_none(), "{} started, and should wait for {text:?}", self.name);
            assert_ne!(status["phase"], "Failed", "{status}");
            let lists =
                ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array());
            let mut messages = lists
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|container| container["state"]["waiting"]["message"].as_str());
            messages
                .find(|message| message.contains("holdover: ") && message.contains(text))
                .map(str::to_owned)
        })
    }

    /// The agent's holds of this name, oldest first.
    pub fn holds(&self) -> Vec<Value> {
        let status = self.cluster.status();
        let named = |hold: &&Value| hold["name"] == format!("default/{}", self.name);
        status["holds"].as_array().unwrap().iter().filter(named).cloned().collect()
    }
}

/// How long two workloads both ran, by their own clocks. It waits for `earlier` to end.
#[track_caller]
pub fn overlap(earlier: &Pod, later: &Pod) -> Duration {
    until_true(&format!("{} ends", earlier.trace), || earlier.pid().is_none());
    Duration::from_nanos(earlier.last().saturating_sub(later.started().first))
}
