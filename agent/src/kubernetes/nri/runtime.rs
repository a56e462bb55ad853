//! The container runtime at the other end, and whether it refuses containers while no plugin is connected.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use toml::{Table, Value};
use tracing::warn;

use super::api;
use crate::linux;

pub const PLUGIN_NAME: &str = "holdover";
/// For each reply. Past it the runtime lets the container through, and drops the plugin.
pub const USUAL_DEADLINE: Duration = Duration::from_secs(2);

/// How the time that the runtime allows for a call is spent.
#[derive(Clone, Copy)]
pub struct Time {
    /// For reading the node, and waiting for a scan.
    pub for_work: Duration,
    /// When it is answered, whatever has become of that.
    pub last_moment: Instant,
}

impl Time {
    pub fn of(allowed: Duration) -> Self {
        Self { for_work: allowed / 2, last_moment: Instant::now() + allowed * 3 / 4 }
    }
}
const VALIDATOR: &str = "default_validator";

#[derive(Clone)]
pub struct Runtime {
    is_crio: bool,
    version: String,
}

impl Runtime {
    /// containerd 2.0 calls itself `v2`, so whatever is not CRI-O is taken for containerd.
    pub fn of(request: &api::Configure) -> Self {
        Self { is_crio: request.runtime_name == "cri-o", version: request.runtime_version.clone() }
    }

    /// Whether it has validation. An older one turns down a plugin that asks for that.
    pub fn can_fail_closed(&self) -> bool {
        let version = self.version.trim_start_matches('v');
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
        let least = if self.is_crio { (1, 34) } else { (2, 2) };
        matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) >= least)
    }

    /// Whether a reply may update other containers. CRI-O would wait for one that it is stopping, and
    /// create no container on the node until then.
    pub fn takes_updates(&self) -> bool {
        !self.is_crio
    }

    /// Whether its config files require this plugin. NRI does not tell. Can block.
    pub fn requires_us(&self, pid: u32) -> bool {
        let usual = match self.is_crio {
            true => ["/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*"],
            false => ["/etc/containerd/config.toml", "/etc/containerd/conf.d/*.toml"],
        };
        let line = linux::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let given =
            line.split(['\0', '=']).skip_while(|word| !matches!(*word, "-c" | "--config")).nth(1);
        let parse = |file: PathBuf| {
            let table = toml::from_str::<Table>(&linux::read(&file).ok()?);
            table
                .inspect_err(|error| warn!("cannot read {}: {}", file.display(), error.message()))
                .ok()
        };
        let read = |pattern: &str| {
            let files = glob::glob(&format!("/proc/{pid}/root{pattern}")).into_iter().flatten();
            files.flatten().filter_map(parse).collect::<Vec<_>>()
        };
        let mut files = [read(given.unwrap_or(usual[0])), read(usual[1])].concat();
        let imports = files.iter().filter_map(|file| file.get("imports")?.as_array()).flatten();
        files.extend(Vec::from_iter(imports.filter_map(Value::as_str).flat_map(read)));
        self.is_required_by(&files)
    }

    /// A later file overrides an earlier one.
    fn is_required_by(&self, files: &[Table]) -> bool {
        let [top, nri, enable, required] = match self.is_crio {
            true => {
                ["crio", "nri", "nri_enable_default_validator", "nri_validator_required_plugins"]
            }
            false => ["plugins", "io.containerd.nri.v1.nri", "enable", "required_plugins"],
        };
        let validators = files.iter().filter_map(|file| file.get(top)?.get(nri)?.get(VALIDATOR));
        let value = |key| validators.clone().rev().find_map(|validator| validator.get(key));
        let plugins = value(required).and_then(Value::as_array);
        value(enable) == Some(&true.into())
            && plugins.is_some_and(|all| all.contains(&PLUGIN_NAME.into()))
    }
}

impl std::fmt::Display for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", if self.is_crio { "CRI-O" } else { "containerd" }, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_came_with_containerd_2_2_and_crio_1_34() {
        for (name, version, can) in [
            ("containerd", "1.7.24~ds1", false),
            ("v2", "v2.1.9", false),
            ("containerd", "v2.2.0-rc.1", true),
            ("containerd", "2.10.0+unknown", true),
            ("cri-o", "1.33.4", false),
            ("cri-o", "1.34.0", true),
            ("containerd", "", false),
        ] {
            let request =
                api::Configure { runtime_name: name.into(), runtime_version: version.into() };
            assert_eq!(Runtime::of(&request).can_fail_closed(), can, "{name} {version}");
        }
    }

    #[test]
    fn the_manuals_config_requires_the_plugin_unless_a_later_file_undoes_that() {
        let page = include_str!("../../../../docs/supervisor.md");
        let both = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
        for is_crio in [false, true] {
            let requires = |later: String| {
                Runtime { is_crio, version: String::new() }
                    .is_required_by(&[both, &later].map(|text| toml::from_str(text).unwrap()))
            };
            assert!(requires(String::new()));
            assert!(!requires(both.replace("true", "false")));
            assert!(!requires(both.replace("[\"holdover\"]", "[]")));
        }
    }
}
