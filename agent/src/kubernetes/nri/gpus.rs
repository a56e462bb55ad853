//! NVIDIA's GPUs, which its runtime adds to a container after the gate, going by these names.

use resource_manager::Device;
use resource_manager::pods::Gap;

use super::api;
use crate::devices::{Classes, Inventory};

const VARIABLE: &[u8] = b"NVIDIA_VISIBLE_DEVICES=";
/// With the `volume-mounts` strategy, the variable names this directory, and each mount in it a GPU.
const MOUNTS: &[u8] = b"/var/run/nvidia-container-devices";

/// Each GPU that a container names, or why it cannot be guarded.
pub fn named(container: &api::Container, inventory: &Inventory) -> Vec<Result<Device, Gap>> {
    let variable = container.env.iter().rev().find_map(|entry| entry.strip_prefix(VARIABLE));
    let listed = variable.filter(|names| *names != MOUNTS).unwrap_or_default();
    let mounted = container.mounts.iter().filter_map(|mount| {
        let name = mount.destination.strip_prefix(MOUNTS)?.strip_prefix(b"/")?;
        // An IMEX channel is shared on purpose. With CDI a mount is `cdi/VENDOR/CLASS/NAME`.
        let is_imex =
            name.starts_with(b"imex/") || name.starts_with(b"cdi/nvidia.com/imex-channel/");
        let cdi = name.strip_prefix(b"cdi/").and_then(|rest| rest.splitn(3, |c| *c == b'/').nth(2));
        (!is_imex).then_some(cdi.unwrap_or(name))
    });
    let has_slice = has_slice(container, inventory);
    let has_gpus =
        inventory.iter().any(|(class, all)| matches!(&*class.0, "gpu" | "mig") && !all.is_empty());
    let gpu = |name: &[u8]| {
        let name = String::from_utf8_lossy(name);
        // A CDI name ends in the same.
        let name = name.rsplit('=').next().unwrap_or_default().trim();
        let name = if name.parse::<u32>().is_ok() { format!("gpu{name}") } else { name.to_owned() };
        match name.as_str() {
            "" | "none" | "void" => None,
            // CUDA's base images set this, and so does every monitor.
            "all" => has_gpus.then_some(Err(Gap::AllGpus)),
            // Only NVML knows a slice by its UUID, but the slice's own node is there to be guarded.
            _ if has_slice && name.starts_with("MIG-") => None,
            _ => Some(Classes::named(inventory, &name).cloned().ok_or(Gap::UnknownGpu)),
        }
    };
    listed.split(|byte| *byte == b',').chain(mounted).filter_map(gpu).collect()
}

/// Whether a container is given the node of a MIG slice.
pub fn has_slice(container: &api::Container, inventory: &Inventory) -> bool {
    let is_slice = |member: &&Device| member.names.iter().any(|name| name.starts_with("MIG-"));
    let slices = || inventory.values().flatten().filter(is_slice);
    let devices = container.linux.iter().flat_map(|linux| &linux.devices);
    devices
        .filter_map(api::Device::node)
        .any(|node| slices().any(|slice| slice.nodes.contains(&node)))
}

/// Whether a node of no class is one that NVIDIA's users share: a channel, or the GPU and the instance around a slice.
pub fn is_shared(path: &[u8], has_slice: bool) -> bool {
    let is_around = path.starts_with(b"/dev/nvidia") || path.starts_with(b"/dev/dri/");
    path.starts_with(b"/dev/nvidia-caps-imex-channels/") || (has_slice && is_around)
}

/// Whether a device plugin's id stands for this GPU. Each replica of a time-sliced one has a suffix.
pub fn has_id(gpu: &Device, id: &str) -> bool {
    let id = id.split("::").next().unwrap_or(id);
    let is_it =
        |name: &String| name.eq_ignore_ascii_case(id) || name.strip_prefix("gpu") == Some(id);
    gpu.path == id || gpu.names.iter().any(is_it)
}

#[cfg(test)]
mod tests {
    use resource_manager::{ClassName, DeviceKind, DeviceNode};

    use super::*;

    #[test]
    fn each_way_of_naming_a_gpu_finds_it() {
        let gpu = |minor: u32, names: [&str; 2]| Device {
            path: format!("/dev/nvidia{minor}"),
            nodes: [DeviceNode { kind: DeviceKind::Char, major: 195, minor }].into(),
            within: None,
            numa: None,
            names: names.map(str::to_owned).to_vec(),
        };
        let inventory = [(
            ClassName("gpu".into()),
            vec![gpu(3, ["GPU-aa", "gpu0"]), gpu(0, ["GPU-bb", "gpu1"])],
        )]
        .into();
        let (first, second) = (Ok("/dev/nvidia3"), Ok("/dev/nvidia0"));
        for (value, mount, expected) in [
            ("GPU-bb, GPU-aa", "/data", &[second, first][..]),
            ("0", "/data", &[first]),
            ("runtime.nvidia.com/gpu=GPU-bb", "/data", &[second]),
            (
                "/var/run/nvidia-container-devices",
                "/var/run/nvidia-container-devices/GPU-aa",
                &[first],
            ),
            ("void", "/data", &[]),
            ("void", "/var/run/nvidia-container-devices/imex/0", &[]),
            ("all", "/data", &[Err(Gap::AllGpus)]),
            ("MIG-cc", "/data", &[Err(Gap::UnknownGpu)]),
        ] {
            let container = api::Container {
                env: [&b"all"[..], value.as_bytes()]
                    .map(|value| [VARIABLE, value].concat())
                    .to_vec(),
                mounts: vec![api::Mount { destination: mount.into(), ..api::Mount::default() }],
                ..api::Container::default()
            };
            let found = named(&container, &inventory);
            let found: Vec<_> = found
                .iter()
                .map(|gpu| gpu.as_ref().map(|gpu| &*gpu.path).map_err(|gap| *gap))
                .collect();
            assert_eq!(found, expected, "{value}");
            let without_gpus = named(&container, &Inventory::new());
            assert_eq!(without_gpus.is_empty(), matches!(value, "void" | "all"), "{value}");
        }
    }
}
