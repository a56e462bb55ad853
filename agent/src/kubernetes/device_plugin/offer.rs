//! What a container is given for a device: its nodes, its driver's control nodes, and its name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use resource_manager::{ClassName, Device};

use super::api;
use crate::linux::devices;

/// The control nodes without which a node is of no use, by how its path starts.
const CONTROLS: [(&str, &[&str]); 4] = [
    ("/dev/vfio/", &["/dev/vfio/vfio", "/dev/iommu"]),
    ("/dev/nvidia", &["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]),
    ("/dev/dri/", &["/dev/kfd"]),
    ("/dev/infiniband/", &["/dev/infiniband/rdma_cm"]),
];

/// Its stable name, or its path if it has none.
pub fn id(device: &Device) -> &str {
    device.names.first().unwrap_or(&device.path)
}

/// The paths of a device's nodes as the kernel names them, and of its control nodes. Can block.
pub fn more_nodes(device: &Device) -> Vec<PathBuf> {
    let own = device.nodes.iter().filter_map(|node| {
        devices::kernel_path(*node).filter(|path| devices::leads_to(path, *node))
    });
    let own: Vec<_> = own.chain([device.path.clone().into()]).collect();
    let has = |start| own.iter().any(|path| path.to_string_lossy().starts_with(start));
    let needed = CONTROLS.iter().filter(|(start, _)| has(*start));
    let controls =
        needed.flat_map(|(_, controls)| *controls).map(Path::new).filter(|path| path.exists());
    own.iter().cloned().chain(controls.map(Path::to_owned)).collect()
}

pub fn allocation(
    class: &ClassName,
    devices: &[Device],
    more_nodes: fn(&Device) -> Vec<PathBuf>,
) -> api::Allocation {
    let more = devices.iter().flat_map(more_nodes).filter_map(|path| Some(path.to_str()?.into()));
    let paths: BTreeSet<_> = devices.iter().map(|device| device.path.clone()).chain(more).collect();
    // NVIDIA's runtime adds what is in its driver container's root, going by the variable.
    let paths = paths.into_iter().filter(|path| !path.starts_with("/proc/"));
    let node = |path: String| api::DeviceSpec {
        container_path: path.clone(),
        host_path: path,
        permissions: "rw".into(),
    };
    let joined = |word: fn(&Device) -> &str| devices.iter().map(word).collect::<Vec<_>>().join(",");
    let suffix = class.0.to_uppercase().replace(['-', '.'], "_");
    let mut envs = BTreeMap::from([
        (format!("HOLDOVER_DEVICES_{suffix}"), joined(|device| &device.path)),
        (format!("HOLDOVER_IDS_{suffix}"), joined(id)),
    ]);
    if devices.iter().map(id).all(|id| id.starts_with("GPU-") || id.starts_with("MIG-")) {
        envs.insert("NVIDIA_VISIBLE_DEVICES".into(), joined(id));
    }
    api::Allocation { envs, devices: paths.map(node).collect() }
}
