//! The container runtime at the other end, and whether it refuses containers while the agent is away.

use std::path::PathBuf;

use toml::de::{DeTable, DeValue};

use super::api;
use crate::linux;

pub const PLUGIN_NAME: &str = "holdover";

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
        let mut numbers = self
            .version
            .trim_start_matches('v')
            .split(|c: char| !c.is_ascii_digit())
            .map(str::parse::<u32>);
        let least = if self.is_crio { (1, 34) } else { (2, 2) };
        matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) >= least)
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
        let read = |pattern: &str| {
            let files =
                glob::glob(&format!("/proc/{pid}/root{pattern}")).into_iter().flatten().flatten();
            files.filter_map(|file: PathBuf| linux::read(file).ok()).collect::<Vec<_>>()
        };
        let mut texts = [read(given.unwrap_or(usual[0])), read(usual[1])].concat();
        let imports: Vec<_> =
            texts.iter().flat_map(|text| strings(text, &["imports"])).flatten().collect();
        texts.extend(imports.iter().flat_map(|pattern| read(pattern)));
        self.is_required_by(&texts)
    }

    /// A later file overrides an earlier one.
    fn is_required_by(&self, texts: &[String]) -> bool {
        let (table, keys) = match self.is_crio {
            true => (
                ["crio", "nri"],
                ["nri_enable_default_validator", "nri_validator_required_plugins"],
            ),
            false => (["plugins", "io.containerd.nri.v1.nri"], ["enable", "required_plugins"]),
        };
        let [enabled, required] = keys.map(|key| {
            let path = [table[0], table[1], "default_validator", key];
            texts.iter().rev().find_map(|text| strings(text, &path)).unwrap_or_default()
        });
        enabled == ["true"] && required.iter().any(|name| name == PLUGIN_NAME)
    }
}

impl std::fmt::Display for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", if self.is_crio { "CRI-O" } else { "containerd" }, self.version)
    }
}

/// The list of strings, or the boolean, at a path in a TOML text.
fn strings(text: &str, path: &[&str]) -> Option<Vec<String>> {
    let top = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    match path.iter().try_fold(&top, |value, key| Some(value.as_table()?.get(*key)?.get_ref()))? {
        DeValue::Boolean(value) => Some(vec![value.to_string()]),
        list => Some(
            list.as_array()?
                .iter()
                .filter_map(|it| it.get_ref().as_str())
                .map(str::to_owned)
                .collect(),
        ),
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
        let page = include_str!("../../../../docs/kubernetes.md");
        let both = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
        for is_crio in [false, true] {
            let requires = |later: String| {
                Runtime { is_crio, version: String::new() }
                    .is_required_by(&[both.to_owned(), later])
            };
            assert!(requires(String::new()));
            assert!(!requires(both.replace("true", "false")));
            assert!(!requires(both.replace("[\"holdover\"]", "[]")));
        }
    }
}
