//! Claims of directories that the first node serves, and what its clock says of who wrote there when.

use std::time::Duration;

use holdover_tests::{until, until_true};
use serde_json::{Value, json};

use super::node::GATEWAY;
use super::{Cluster, Spec};

impl Cluster {
    /// A claim that is bound to a new volume with this source, as a pod's volume source.
    pub fn bind(&self, name: &str, mut volume: Value, access: &str, mode: &str) -> Value {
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

    /// An empty directory that both nodes can mount. Each mount of it has its own device number.
    pub fn export(&self, name: &str, access: &str) -> Export {
        self.guest(&format!(
            "node nfs; mkdir -p /export/{name}; find /export/{name} -type f -delete"
        ));
        let source = json!({"nfs": {"server": GATEWAY, "path": format!("/{name}")}, "mountOptions": ["vers=4.2", "nosharecache"]});
        let claim = self.bind(name, source, access, "Filesystem");
        Export { server: self.clone(), dir: format!("/export/{name}"), claim }
    }
}

pub struct Export {
    server: Cluster,
    dir: String,
    /// As a pod's volume source.
    pub claim: Value,
}

impl Export {
    /// A pod that keeps writing to a file there, which is named after its node.
    pub fn writer(&self, name: &str) -> Spec {
        let node =
            json!([{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
        Spec::new(name)
            .mount("data", self.claim.clone(), json!({}))
            .main("env", node)
            .does("append=/data/$(NODE)")
    }

    /// The times of the first and the last write from a node.
    pub fn writes(&self, from: &Cluster) -> Option<(Duration, Duration)> {
        let times = self
            .server
            .try_guest(&format!("stat -c '%.6W %.6Y' {}/{}", self.dir, from.node()))
            .ok()?;
        let seconds = |text: &str| Duration::from_secs_f64(text.parse().unwrap());
        times.split_once(' ').map(|(first, last)| (seconds(first), seconds(last)))
    }

    /// Waits until a write from this node arrives.
    #[track_caller]
    pub fn await_write(&self, from: &Cluster) {
        let before = self.writes(from);
        until_true(&format!("{} writes", from.node()), || self.writes(from) > before);
    }

    /// For how long both nodes have written.
    #[track_caller]
    pub fn two_writers(&self, earlier: &Cluster, later: &Cluster) -> Duration {
        let (first, _) = until(&format!("{} writes", later.node()), || self.writes(later));
        self.writes(earlier).unwrap().1.saturating_sub(first)
    }
}
