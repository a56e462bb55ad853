//! The config's `[kubernetes]` table.

use std::time::Duration;

use glob::Pattern;
use serde::Deserialize;

use super::{AbsolutePath, Parsed, PodGlob, Timeout};

/// Those of kubeadm and most others, of k3s, and of RKE2.
const STATIC_POD_DIRS: [&str; 3] = [
    "/etc/kubernetes/manifests",
    "/var/lib/rancher/k3s/agent/pod-manifests",
    "/var/lib/rancher/rke2/agent/pod-manifests",
];

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    pub nri_socket: AbsolutePath,
    pub kubelet_dir: AbsolutePath,
    pub host_paths: Vec<AbsolutePath>,
    pub static_pod_dirs: Vec<AbsolutePath>,
    exempt: Vec<PodGlob>,
    ignore_volumes: Vec<Parsed<Pattern>>,
    pub self_fencing_drivers: Vec<String>,
    pub retry_annotation: bool,
    pub soft_taint: bool,
    pub taint: bool,
    pub max_tainted_nodes: u16,
    hand_back_after: Option<Timeout>,
    pub fail_closed: bool,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            nri_socket: AbsolutePath("/var/run/nri/nri.sock".into()),
            kubelet_dir: AbsolutePath("/var/lib/kubelet".into()),
            host_paths: Vec::new(),
            static_pod_dirs: STATIC_POD_DIRS.map(|dir| AbsolutePath(dir.into())).into(),
            exempt: Pattern::new("kube-system/*").into_iter().map(PodGlob).collect(),
            ignore_volumes: Vec::new(),
            self_fencing_drivers: vec!["pxd.portworx.com".into()],
            retry_annotation: true,
            soft_taint: true,
            taint: false,
            max_tainted_nodes: 3,
            hand_back_after: None,
            fail_closed: false,
        }
    }
}

impl Kubernetes {
    pub fn hand_back_after(&self) -> Option<Duration> {
        self.hand_back_after.as_ref().map(|limit| limit.0)
    }

    /// Whether the volume that `status` calls this is left unguarded, with its subPaths.
    pub fn ignores(&self, volume: &str) -> bool {
        let wholes = || std::path::Path::new(volume).ancestors();
        self.ignore_volumes.iter().any(|glob| wholes().any(|whole| glob.0.matches_path(whole)))
    }

    /// Whether the pod `NAMESPACE/NAME` is never made to wait.
    pub fn exempts(&self, pod: &str) -> bool {
        self.exempt.iter().any(|glob| glob.0.matches(pod))
    }
}
