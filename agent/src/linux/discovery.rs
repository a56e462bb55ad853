//! The device classes that need no config. Every function can block.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use resource_manager::Device;

use super::devices::{node_at, numa, places};

const NVIDIA: &str = "/proc/driver/nvidia";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    /// Whole NVIDIA GPUs.
    Gpu,
    /// The slices of an NVIDIA GPU in MIG mode.
    Mig,
    /// Any other GPU that can compute.
    Drm,
    Accel,
    /// An IOMMU group.
    Vfio,
}

impl Builtin {
    pub const ALL: [Self; 5] = [Self::Gpu, Self::Mig, Self::Drm, Self::Accel, Self::Vfio];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Mig => "mig",
            Self::Drm => "drm",
            Self::Accel => "accel",
            Self::Vfio => "vfio",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|class| class.name() == name)
    }

    /// Where its nodes appear.
    pub fn directory(self) -> &'static Path {
        Path::new(match self {
            Self::Gpu => "/dev",
            Self::Mig => "/dev/nvidia-caps",
            Self::Drm => "/dev/dri",
            Self::Accel => "/dev/accel",
            Self::Vfio => "/dev/vfio",
        })
    }

    /// Every such device on the node, each class in natural order.
    pub fn discover() -> Vec<(Self, Device)> {
        let mut found = nvidia();
        let is_nvidia = |name: &str| Path::new(NVIDIA).join("gpus").join(name).exists();
        // A card with no render node only drives a screen.
        for render in entries("/sys/class/drm").iter().filter(|name| name.starts_with("renderD")) {
            let hardware = Path::new("/sys/class/drm").join(render).join("device");
            let name = bus_name(&hardware);
            if !name.as_deref().is_some_and(is_nvidia) {
                found.extend(device(Self::Drm, render, drm_nodes(&hardware), name));
            }
        }
        for accel in entries("/sys/class/accel") {
            let name = bus_name(&Path::new("/sys/class/accel").join(&accel).join("device"));
            found.extend(device(Self::Accel, &accel, [], name));
        }
        found.extend(entries("/dev/vfio").iter().filter_map(|group| vfio(group)));
        found
    }
}

/// A GPU's index is its place by PCI address, as for `nvidia-smi`, and need not be its minor number.
fn nvidia() -> Vec<(Builtin, Device)> {
    let mut found = Vec::new();
    for (index, address) in entries(format!("{NVIDIA}/gpus")).into_iter().enumerate() {
        let information = format!("{NVIDIA}/gpus/{address}/information");
        let Some(minor) = field(&information, "Device Minor:") else { continue };
        // It is all question marks until the driver has initialised the GPU, and a job needs it.
        let Some(uuid) = field(&information, "GPU UUID:").filter(|uuid| !uuid.contains('?')) else {
            continue;
        };
        let slices = slices(&minor, &uuid);
        // Every slice's owner opens the GPU's own node, so a sliced GPU is nobody's.
        if slices.is_empty() {
            let others = drm_nodes(&Path::new("/sys/bus/pci/devices").join(&address));
            let names = [uuid, address, format!("gpu{index}")];
            found.extend(device(Builtin::Gpu, &format!("nvidia{minor}"), others, names));
        }
        found.extend(slices);
    }
    found
}

/// Each compute instance is its capability node. Its name is the form that CUDA takes without NVML.
fn slices(minor: &str, uuid: &str) -> Vec<(Builtin, Device)> {
    let mig = format!("{NVIDIA}/capabilities/gpu{minor}/mig");
    let numbers = |dir: &str, prefix: &str| -> Vec<String> {
        entries(dir).iter().filter_map(|name| Some(name.strip_prefix(prefix)?.to_owned())).collect()
    };
    let mut slices = Vec::new();
    for gi in numbers(&mig, "gi") {
        for ci in numbers(&format!("{mig}/gi{gi}"), "ci") {
            let access = format!("{mig}/gi{gi}/ci{ci}/access");
            let Some(cap) = field(&access, "DeviceFileMinor:") else { continue };
            let name = format!("MIG-{uuid}/{gi}/{ci}");
            slices.extend(device(Builtin::Mig, &format!("nvidia-cap{cap}"), [], [name]));
        }
    }
    slices
}

fn vfio(group: &str) -> Option<(Builtin, Device)> {
    let number: u32 = group.trim_start_matches("noiommu-").parse().ok()?;
    let members = PathBuf::from(format!("/sys/kernel/iommu_groups/{number}/devices"));
    let cdevs = |address: &String| entries(members.join(address).join("vfio-dev"));
    let addresses = entries(&members);
    let others = addresses.iter().flat_map(cdevs);
    let others = others.map(|name| Path::new("/dev/vfio/devices").join(name));
    device(Builtin::Vfio, group, others, addresses.clone())
}

/// `None` until its main node, `name` in the class's directory, is there.
fn device(
    class: Builtin,
    name: &str,
    others: impl IntoIterator<Item = PathBuf>,
    names: impl IntoIterator<Item = String>,
) -> Option<(Builtin, Device)> {
    let path = places(class.directory().join(name)).find(|path| path.exists())?;
    let main = node_at(&path).ok()??;
    let mut nodes = BTreeSet::from([main]);
    nodes.extend(others.into_iter().filter_map(|path| node_at(path).ok()?));
    let (path, names) = (path.to_str()?.to_owned(), Vec::from_iter(names));
    Some((class, Device { path, nodes, within: None, numa: numa(main, &names), names }))
}

fn drm_nodes(hardware: &Path) -> Vec<PathBuf> {
    entries(hardware.join("drm")).iter().map(|name| Builtin::Drm.directory().join(name)).collect()
}

/// A PCI address, for most.
fn bus_name(hardware: &Path) -> Option<String> {
    Some(fs::read_link(hardware).ok()?.file_name()?.to_str()?.to_owned())
}

/// The value on a line such as `Device Minor:  3`.
fn field(file: &str, key: &str) -> Option<String> {
    Some(super::field(&super::read(file).ok()?, key)?.to_owned())
}

/// The names in a directory, with 2 before 10.
fn entries(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.flat_map(|entry| entry.file_name().into_string()));
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}
