//! The config's `[kubernetes]` table.

use std::str::FromStr;

use glob::Pattern;
use serde::Deserialize;

use super::{AbsolutePath, Parsed};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    pub nri_socket: Parsed<AbsolutePath>,
    pub kubelet_dir: Parsed<AbsolutePath>,
    pub host_paths: Vec<Parsed<AbsolutePath>>,
    exempt: Vec<Parsed<PodGlob>>,
    ignore_volumes: Vec<Parsed<Pattern>>,
    pub retry_annotation: bool,
    pub taint: bool,
    pub fail_closed: bool,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            nri_socket: Parsed(AbsolutePath("/var/run/nri/nri.sock".into())),
            kubelet_dir: Parsed(AbsolutePath("/var/lib/kubelet".into())),
            host_paths: Vec::new(),
            exempt: "kube-system/*".parse().into_iter().map(Parsed).collect(),
            ignore_volumes: Vec::new(),
            retry_annotation: true,
            taint: false,
            fail_closed: false,
        }
    }
}

impl Kubernetes {
    /// Whether the volume that `status` calls this is left unguarded, with its subPaths.
    pub fn ignores(&self, volume: &str) -> bool {
        let wholes = || std::path::Path::new(volume).ancestors();
        self.ignore_volumes.iter().any(|glob| wholes().any(|it| glob.0.matches_path(it)))
    }

    /// Whether the pod `NAMESPACE/NAME` is never made to wait.
    pub fn exempts(&self, pod: &str) -> bool {
        self.exempt.iter().any(|glob| glob.0.0.matches(pod))
    }
}

#[derive(Debug, PartialEq)]
struct PodGlob(Pattern);

impl FromStr for PodGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern =
            Pattern::new(&text.to_lowercase()).ok().filter(|_| text.matches('/').count() == 1);
        pattern.map(Self).ok_or_else(|| {
            format!("{text:?} is not NAMESPACE/NAME; write one such as kube-system/*")
        })
    }
}
