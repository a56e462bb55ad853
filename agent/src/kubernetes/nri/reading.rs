//! What a pod is, and what a container's spec needs of the node.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use resource_manager::pods::{ANNOTATION_PREFIX, ContainerSpec, Cpus, Gap, Mode, Sandbox};
use resource_manager::{CpuSet, Device, DeviceKind, DeviceNode, Extent, Grant, Volume};

use super::volumes::Volumes;
use super::{api, gpus, load};
use crate::config::{DEFAULT_GRACE, Kubernetes};
use crate::devices::Inventory;
use crate::kubernetes::kubelet::NodeFiles;
use crate::linux::devices;

const SHARES_PER_CPU: u64 = 1024;
const MAX_SHARES: u64 = ContainerSpec::MAX_CPUS as u64 * SHARES_PER_CPU;

pub fn sandbox(pod: &api::Pod) -> Sandbox {
    let source = annotation(&pod.annotations, "kubernetes.io/config.source");
    Sandbox {
        id: pod.id.clone(),
        uid: pod.uid.clone(),
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        is_static: source.is_some_and(|source| source != "api"),
        has_pause: pod.pid != 0,
        cgroup: pod.linux.as_ref().and_then(|linux| cgroup(&linux.cgroup_parent)),
    }
}

fn annotation<'a>(all: &'a [api::Annotation], key: &str) -> Option<&'a str> {
    str::from_utf8(&all.iter().find(|entry| entry.key == key)?.value).ok()
}

/// Those of a pod's annotations that are addressed to the agent.
fn annotations(pod: &api::Pod) -> BTreeMap<String, String> {
    let ours = pod.annotations.iter().filter(|entry| entry.key.starts_with(ANNOTATION_PREFIX));
    ours.map(|entry| (entry.key.clone(), String::from_utf8_lossy(&entry.value).into())).collect()
}

pub fn cgroup_of(container: &api::Container) -> Option<PathBuf> {
    cgroup(&container.linux.as_ref()?.cgroups_path)
}

/// A cgroup's path from the top, given that path, systemd's `slice:prefix:id`, or a slice's name.
pub fn cgroup(text: &str) -> Option<PathBuf> {
    let slice = |name: &str| {
        let stem = name.strip_suffix(".slice")?;
        let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]);
        Some(ends.map(|end| format!("{}.slice", &stem[..end])).collect::<PathBuf>())
    };
    let path = match text.split(':').collect::<Vec<_>>()[..] {
        [parent, prefix, id] => {
            slice(parent.rsplit('/').next()?)?.join(format!("{prefix}-{id}.scope"))
        }
        _ if text.contains('/') => text.trim_start_matches('/').into(),
        _ => slice(text)?,
    };
    let plain = path.components().all(|part| matches!(part, std::path::Component::Normal(_)));
    Some(path).filter(|path| plain && path.iter().next().is_some())
}

/// A container's needs. Most need nothing but its spec; [`Self::complete`] reads the node for the rest.
#[derive(Clone)]
pub struct Reading {
    pub spec: ContainerSpec,
    sources: Vec<PathBuf>,
    unclassed: Vec<DeviceNode>,
    /// GPUs that it only names, which any pod can do.
    named: Vec<Device>,
    privileged: bool,
    /// The agent is to choose CPUs for its pod, and so must know where the pod's devices are.
    is_managed: bool,
    /// It has a cpuset, in `manage` mode.
    has_rival: bool,
}

impl Reading {
    pub fn of(
        pod: &api::Pod,
        container: &api::Container,
        config: &Kubernetes,
        mode: Mode,
        inventory: &Inventory,
    ) -> Self {
        let sandbox = sandbox(pod);
        let linux = container.linux.clone().unwrap_or_default();
        let resources = linux.resources.unwrap_or_default();
        let cgroup = cgroup_of(container);
        // It is given every device, and says nothing about which it uses.
        let privileged =
            resources.devices.iter().any(|rule| rule.allow && matches!(&*rule.r#type, "" | "a"));

        let (mut needs, mut gaps, mut unclassed) = (Grant::default(), BTreeSet::new(), Vec::new());
        let mut add = |device| needs.add(&Grant { devices: vec![device], ..Grant::default() });
        let has_slice = gpus::has_slice(container, inventory);
        let given: Vec<_> = linux
            .devices
            .iter()
            .filter_map(|device| Some((device.node()?, &device.path)))
            .collect();
        for &(node, path) in &given {
            match inventory.values().flatten().find(|member| member.nodes.contains(&node)) {
                Some(_) if privileged => drop(gaps.insert(Gap::Privileged)),
                Some(member) => add(member.clone()),
                None if privileged || gpus::is_shared(path, has_slice) => {}
                None => unclassed.push(node),
            }
        }
        let mut named = Vec::new();
        for gpu in gpus::named(container, inventory) {
            let is_given = |gpu: &&Device| {
                !privileged && given.iter().any(|(node, _)| gpu.nodes.contains(node))
            };
            named.extend(gpu.iter().filter(|gpu| !is_given(gpu)).cloned());
            gaps.extend(gpu.map(&mut add).err());
        }

        let volumes = volumes(&sandbox, config);
        let is_writable =
            |mount: &&api::Mount| !mount.options.iter().any(|flag| flag == b"ro" || flag == b"rro");
        let writable = container.mounts.iter().filter(is_writable);
        let sources = writable.map(|mount| PathBuf::from(OsStr::from_bytes(&mount.source)));
        let sources = sources.filter(|source| volumes.may_guard(source)).collect();
        let grace = annotation(&container.annotations, "io.kubernetes.pod.terminationGracePeriod");
        let grace = grace.and_then(|text| text.parse().ok());
        let ports = annotation(&container.annotations, "io.kubernetes.container.ports");
        let cpu = resources.cpu.clone().unwrap_or_default();
        let guaranteed = is_guaranteed(cgroup.as_deref());
        let shares = cpu.shares.map_or(0, |shares| shares.value);
        let is_whole = guaranteed && shares > 0 && shares.is_multiple_of(SHARES_PER_CPU);
        let spec = ContainerSpec {
            id: container.id.clone(),
            name: container.name.clone(),
            cpus: cpus(&cpu, cgroup.as_deref()),
            exclusive_cpus: usize::try_from(shares / SHARES_PER_CPU).ok().filter(|_| is_whole),
            mems: cpu.mems.parse::<CpuSet>().unwrap_or_default().iter().map(u32::from).collect(),
            memory: load::memory(&resources, guaranteed, linux.oom_score_adj),
            ports: ports.map(load::ports).unwrap_or_default(),
            cgroup,
            devices: needs.devices,
            gaps,
            grace: grace.map_or(DEFAULT_GRACE, Duration::from_secs),
            annotations: annotations(pod),
            sandbox,
            started: container.state() != api::State::Created,
            ..ContainerSpec::default()
        };
        let is_managed = guaranteed && mode == Mode::Manage;
        let has_rival = mode == Mode::Manage && !cpu.cpus.is_empty();
        Self { spec, sources, unclassed, named, privileged, is_managed, has_rival }
    }

    /// Whether it has a device that the inventory lacks.
    pub fn has_unknown_devices(&self) -> bool {
        !self.unclassed.is_empty() || self.spec.gaps.contains(&Gap::UnknownGpu)
    }

    pub fn is_complete(&self) -> bool {
        let has_files = !self.sources.is_empty() || !self.named.is_empty() || self.privileged;
        let has_cpus = self.is_managed || self.has_rival || self.spec.cpus.own().is_some();
        !(has_files || has_cpus || self.has_unknown_devices())
    }

    /// Leaves out all that [`Self::complete`] would have added.
    pub fn give_up(&mut self) {
        self.spec.gaps.extend((!self.is_complete()).then_some(Gap::Unread));
    }

    /// Can block.
    pub fn complete(&mut self, node: &NodeFiles, config: &Kubernetes) {
        let (mut needs, mut volumes) = (Grant::default(), self.mounted_volumes(node, config));
        volumes.extend(self.block_volumes(node, config));
        for volume in volumes.into_iter().filter(|volume| !config.ignores(&volume.path)) {
            needs.add(&Grant { volumes: vec![volume], ..Grant::default() });
        }
        let spec = &mut self.spec;
        spec.volumes = needs.volumes;
        if (self.is_managed || !self.named.is_empty())
            && let Some(entries) = node.devices(&spec.sandbox.uid)
        {
            let ids = || entries.iter().flat_map(|entry| entry.ids.values()).flatten();
            let taken = self.named.iter().filter(|gpu| !ids().any(|id| gpus::has_id(gpu, id)));
            spec.unallocated = taken.flat_map(|gpu| &gpu.nodes).copied().collect();
            for entry in &entries {
                let nodes = entry.ids.keys().filter_map(|node| u32::try_from(*node).ok());
                spec.device_nodes.entry(entry.container.clone()).or_default().extend(nodes);
            }
        }
        spec.static_policy = self.has_rival
            && node.cpu_manager(config).is_some_and(|state| state.policy_name != "none");
        // A shared container can have as many CPUs as it asked for by chance.
        if spec.cpus.own().is_some() && spec.cpus.own() == node.shared_pool(config).as_ref() {
            spec.cpus = Cpus::shared(spec.cpus.recorded().clone());
        }
    }

    fn mounted_volumes(&mut self, node: &NodeFiles, config: &Kubernetes) -> Vec<Volume> {
        self.sources.retain(|source| !node.is_inline(source));
        if self.sources.is_empty() {
            return Vec::new();
        }
        let Some(table) = node.mounts() else {
            self.spec.gaps.insert(Gap::Unread);
            return Vec::new();
        };
        let volumes = volumes(&self.spec.sandbox, config);
        let is_inline =
            |source| volumes.whole_of(source, table).is_some_and(|whole| node.is_inline(&whole));
        let sources = self.sources.iter().filter(|source| !is_inline(source));
        sources.filter_map(|source| volumes.identify(source, table)).collect()
    }

    /// The kubelet keeps a block claim open itself, so that can only be guarded as a volume is.
    fn block_volumes(&mut self, node: &NodeFiles, config: &Kubernetes) -> Vec<Volume> {
        let mut nodes = self.unclassed.clone();
        if self.privileged || nodes.iter().any(|node| node.kind == DeviceKind::Block) {
            let pod_dir = config.kubelet_dir.0.join("pods").join(&self.spec.sandbox.uid);
            for (device, volume) in node.block_claims(&pod_dir) {
                self.spec.block_volumes.insert(devices::name(device), volume);
                nodes.extend(self.privileged.then_some(device));
            }
        }
        nodes.retain(|node| !devices::is_control(*node));
        if nodes.extract_if(.., |node| node.kind == DeviceKind::Char).count() > 0 {
            self.spec.gaps.insert(Gap::UnclassedDevice);
        }
        let whole =
            |node: DeviceNode| Extent { filesystem: (node.major, node.minor), root: "/".into() };
        nodes.into_iter().map(|node| Volume::new(devices::name(node), vec![whole(node)])).collect()
    }
}

fn volumes<'a>(sandbox: &'a Sandbox, config: &'a Kubernetes) -> Volumes<'a> {
    let host_paths = config.host_paths.iter().map(|path| &*path.0).collect();
    Volumes { pod_uid: &sandbox.uid, host_paths }
}

fn is_guaranteed(cgroup: Option<&Path>) -> bool {
    let path = cgroup.map(Path::to_string_lossy).unwrap_or_default();
    !path.contains("burstable") && !path.contains("besteffort")
}

/// NRI does not say whether a cpuset is exclusive. The kubelet makes one so for a container of a
/// Guaranteed pod that asks for whole CPUs, and gives it just that many.
fn cpus(cpu: &api::Cpu, cgroup: Option<&Path>) -> Cpus {
    let given: CpuSet = cpu.cpus.parse().unwrap_or_default();
    let shares = MAX_SHARES.min(given.len() as u64 * SHARES_PER_CPU);
    let is_whole = cpu.shares.is_some_and(|own| own.value == shares) && !given.is_empty();
    if is_guaranteed(cgroup) && is_whole { Cpus::Own(given) } else { Cpus::shared(given) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_are_read_in_both_drivers_forms() {
        let slice = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice";
        for (text, path) in [
            ("/kubepods/pod1-2/abc", "kubepods/pod1-2/abc"),
            ("kubepods-burstable-pod1_2.slice:crio:abc", &format!("{slice}/crio-abc.scope")),
            ("kubepods-burstable-pod1_2.slice", slice),
            (&format!("/{slice}"), slice),
        ] {
            assert_eq!(cgroup(text), Some(path.into()));
        }
        for text in ["", "/", "/kubepods/../..", "a.slice:../../..:x", "a:b:c"] {
            assert_eq!(cgroup(text), None, "{text}");
        }
    }

    #[test]
    fn a_slice_is_guarded_and_what_comes_with_it_is_no_gap() {
        let cap = DeviceNode { kind: DeviceKind::Char, major: 510, minor: 21 };
        let slice = Device {
            names: vec!["MIG-GPU-aa/1/0".into()],
            ..devices::device("/dev/nvidia-caps/nvidia-cap21".into(), cap)
        };
        let inventory = [(resource_manager::ClassName("mig".into()), vec![slice.clone()])].into();
        let nodes = [
            ("nvidia0", 195, 0),
            ("nvidia-caps/nvidia-cap20", 510, 20),
            ("nvidia-caps/nvidia-cap21", 510, 21),
            ("nvidia-caps-imex-channels/channel0", 511, 0),
        ];
        let device = |(name, major, minor)| api::Device {
            path: format!("/dev/{name}").into(),
            r#type: "c".into(),
            major,
            minor,
        };
        let mut container = api::Container {
            env: vec![b"NVIDIA_VISIBLE_DEVICES=MIG-bb".into()],
            ..Default::default()
        };
        container.linux.get_or_insert_default().devices = nodes.map(device).into();
        let reading = Reading::of(
            &api::Pod::default(),
            &container,
            &Kubernetes::default(),
            Mode::Guard,
            &inventory,
        );
        assert!(reading.is_complete() && reading.spec.gaps.is_empty());
        assert_eq!(reading.spec.devices, [slice]);
    }

    #[test]
    fn only_a_guaranteed_container_with_whole_cpus_has_them_to_itself() {
        for (shares, list, path, own) in [
            (2048, "2-3", "kubepods/pod1/c", true),
            (262_144, "0-299", "kubepods/pod1/c", true),
            (2048, "2-3", "kubepods/burstable/pod1/c", false),
            (1536, "2-3", "kubepods/pod1/c", false),
            (2048, "", "kubepods/pod1/c", false),
        ] {
            let cpu = api::Cpu {
                shares: Some(api::Number { value: shares }),
                cpus: list.into(),
                ..api::Cpu::default()
            };
            assert_eq!(
                cpus(&cpu, Some(Path::new(path))).own().is_some(),
                own,
                "{shares} {list} {path}"
            );
        }
    }
}
