//! A container's OCI spec, as NRI would have passed it on.

use serde::Deserialize;

use crate::kubernetes::nri::api;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    process: Process,
    mounts: Vec<Mount>,
    linux: Linux,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Process {
    env: Vec<String>,
    oom_score_adj: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mount {
    destination: String,
    source: String,
    options: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    devices: Vec<Device>,
    resources: Resources,
    cgroups_path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Device {
    path: String,
    r#type: String,
    major: i64,
    minor: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resources {
    memory: Memory,
    cpu: Cpu,
    hugepage_limits: Vec<HugepageLimit>,
    devices: Vec<DeviceRule>,
}

#[derive(Default, Deserialize)]
struct Memory {
    limit: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cpu {
    shares: Option<u64>,
    quota: Option<i64>,
    cpus: String,
    mems: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HugepageLimit {
    page_size: String,
    limit: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeviceRule {
    allow: bool,
    r#type: String,
}

impl From<Spec> for api::Container {
    fn from(Spec { process, mounts, linux }: Spec) -> Self {
        let mount = |Mount { destination, source, options }| api::Mount {
            destination: destination.into(),
            source: source.into(),
            options: options.into_iter().map(Vec::from).collect(),
        };
        let device = |Device { path, r#type, major, minor }| api::Device {
            path: path.into(),
            r#type,
            major,
            minor,
        };
        let linux = api::LinuxContainer {
            devices: linux.devices.into_iter().map(device).collect(),
            resources: Some(linux.resources.into()),
            oom_score_adj: signed(process.oom_score_adj),
            cgroups_path: linux.cgroups_path,
        };
        Self {
            env: process.env.into_iter().map(Vec::from).collect(),
            mounts: mounts.into_iter().map(mount).collect(),
            linux: Some(linux),
            ..Self::default()
        }
    }
}

impl From<Resources> for api::Resources {
    fn from(Resources { memory, cpu, hugepage_limits, devices }: Resources) -> Self {
        let pages = |HugepageLimit { page_size, limit }| api::HugepageLimit { page_size, limit };
        let rule = |DeviceRule { allow, r#type }| api::DeviceRule { allow, r#type };
        let shares = cpu.shares.map(|value| api::Number { value });
        Self {
            memory: Some(api::Memory { limit: signed(memory.limit) }),
            cpu: Some(api::Cpu {
                shares,
                quota: signed(cpu.quota),
                cpus: cpu.cpus,
                mems: cpu.mems,
            }),
            hugepage_limits: hugepage_limits.into_iter().map(pages).collect(),
            devices: devices.into_iter().map(rule).collect(),
        }
    }
}

fn signed(value: Option<i64>) -> Option<api::Signed> {
    value.map(|value| api::Signed { value })
}
