//! The memory, hugepages and host ports in a container's spec.

use std::net::IpAddr;
use std::sync::LazyLock;

use bytesize::ByteSize;
use resource_manager::{Memory, Pages, Port, Protocol};
use serde::Deserialize;

use super::api;

static INSTALLED: LazyLock<u64> = LazyLock::new(crate::linux::memory::installed);

pub fn limit(resources: &api::Resources) -> Option<u64> {
    u64::try_from(resources.memory?.limit?.value).ok()
}

/// A request does not reach the runtime. For hugepages, and in a Guaranteed pod, it is the limit. In a
/// Burstable one, the kubelet takes a point off the OOM score for each thousandth of the node's memory.
pub fn memory(resources: &api::Resources, guaranteed: bool, oom: Option<api::Signed>) -> Memory {
    // The kernel's `2MB` is 2 MiB.
    let size = |name: &str| Some(name.replace('B', "iB").parse::<ByteSize>().ok()?.as_u64());
    let limits = resources.hugepage_limits.iter();
    let huge = limits.filter_map(|pages| Some((Pages::Huge(size(&pages.page_size)?), pages.limit)));
    let score = oom.map_or(0, |score| u64::try_from(score.value).unwrap_or(0));
    let implied = (2..999).contains(&score).then(|| *INSTALLED / 1000 * (1000 - score));
    let request = if guaranteed { limit(resources) } else { implied };
    huge.chain(request.map(|bytes| (Pages::Normal, bytes))).collect()
}

/// From the kubelet's annotation, which has a `hostPort` for each port of a `hostNetwork` pod.
pub fn ports(annotation: &str) -> Vec<Port> {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Declared {
        host_port: u16,
        protocol: String,
        #[serde(rename = "hostIP")]
        host_ip: String,
    }
    let port = |declared: Declared| Port {
        protocol: match &*declared.protocol {
            "UDP" => Protocol::Udp,
            "SCTP" => Protocol::Sctp,
            _ => Protocol::Tcp,
        },
        address: declared.host_ip.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified()),
        number: declared.host_port,
    };
    let all: Vec<Declared> = serde_json::from_str(annotation).unwrap_or_default();
    all.into_iter().filter(|port| port.host_port > 0).map(port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_host_ports_are_claimed() {
        let annotation = r#"[{"containerPort":80,"protocol":"TCP"},{"hostPort":53,"containerPort":53,"protocol":"UDP","hostIP":"::1"},
            {"hostPort":8080,"containerPort":80,"protocol":"TCP","hostIP":"0.0.0.0"}]"#;
        assert_eq!(
            ports(annotation).iter().map(Port::to_string).collect::<Vec<_>>(),
            ["[::1]:53/UDP", "8080/TCP"]
        );
    }
}
