//! Decodes a runtime's bytes into a container's spec, for the fuzzers.

use futures_util::FutureExt;
use prost::Message;
use resource_manager::pods::Mode;
use resource_manager::{ClassName, Device, DeviceKind, DeviceNode};

use super::api;
use super::reading::Reading;
pub use super::reading::cgroup;
use super::runtime::Runtime;
use super::wire::{Incoming, Wire};
use crate::config::Kubernetes;

pub fn read(bytes: &[u8]) {
    let mut wire = Wire::new(tokio::io::join(bytes, tokio::io::sink()));
    while let Some(Ok(incoming)) = wire.receive().now_or_never() {
        if let Incoming::Call(_, call) = incoming {
            read_payload(&call.payload);
        }
    }
    // Few changes keep three lengths true, so the bytes are taken for a payload too.
    read_payload(bytes);
}

fn read_payload(payload: &[u8]) {
    if let Ok(configure) = api::Configure::decode(payload) {
        Runtime::of(&configure).can_fail_closed();
    }
    if let Ok(api::Subject { pod: Some(pod), container: Some(container), .. }) =
        Message::decode(payload)
    {
        let gpu = Device {
            path: "/dev/nvidia0".into(),
            nodes: [DeviceNode { kind: DeviceKind::Char, major: 195, minor: 0 }].into(),
            within: None,
            names: vec!["gpu0".into()],
            numa: None,
        };
        let inventory = [(ClassName("gpu".into()), vec![gpu])].into();
        let config = Kubernetes::default();
        Reading::of(&pod, &container, &config, Mode::Manage, &inventory).spec.needs();
    }
}
