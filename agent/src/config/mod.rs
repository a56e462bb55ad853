//! The agent's optional TOML file.

mod kubernetes;
mod settings;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use resource_manager::{CpuSet, Partition};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub use self::kubernetes::Kubernetes;
pub use self::settings::{Runtimes, Settings};
pub use self::values::*;
use crate::linux::cgroups::RootName;
use crate::linux::discovery::Builtin;
use crate::util::Output;
use crate::util::failure::{Failure, refuse};
use crate::util::text::reason;

const MAX_BYTES: u64 = 1 << 20;
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub socket: Option<AbsolutePath>,
    pub state_dir: Option<AbsolutePath>,
    pub history_dir: Option<AbsolutePath>,
    pub log_format: Option<Parsed<Output>>,
    pub cgroup_root: Option<Parsed<RootName>>,
    pub cpu_pool: Option<Parsed<CpuSet>>,
    pub reserved_cpus: Option<Parsed<CpuSet>>,
    pub strict_reservation: bool,
    pub isolated_pool: Option<Parsed<CpuSet>>,
    pub memory_pool: Option<Space>,
    policy: PolicyTable,
    locked_policy: Option<Vec<Parsed<PolicyKey>>>,
    pub partition: Option<Parsed<Partition>>,
    pub group: Option<GroupId>,
    pub max_jobs_per_user: Option<NonZeroUsize>,
    pub keep_device_rules: Option<bool>,
    pub grace: Option<Span>,
    pub default_runtime: Option<Runtime>,
    pub max_runtime: Option<Runtime>,
    pub stuck_after: Option<Span>,
    pub ebpf: Option<bool>,
    pub file_probes: Option<bool>,
    pub max_open_files: Option<NonZeroU32>,
    pub metrics_address: Option<Parsed<std::net::SocketAddr>>,
    pub kubernetes: Kubernetes,
    pub require: Require,
    pub devices: BTreeMap<ClassKey, DeviceClass>,
    pub allow: Allow,
}

/// What must be true of the node before any job starts.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Require {
    pub free_disk: BTreeMap<AbsolutePath, Space>,
    pub links: Vec<Parsed<String>>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceClass {
    pub paths: Vec<Glob>,
    pub max: Option<NonZeroUsize>,
    pub per_user: Option<NonZeroUsize>,
    pub default_runtime: Option<Runtime>,
    pub max_runtime: Option<Runtime>,
    pub resource: Option<ResourceName>,
    pub foreign: Option<Foreign>,
    pub reset: Option<Reset>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    pub command: CommandLine,
    timeout: Option<Timeout>,
    pub when: Option<When>,
}

impl Reset {
    pub fn timeout(&self) -> Duration {
        self.timeout.as_ref().map_or(Duration::from_secs(60), |timeout| timeout.0)
    }
}

/// Processes that may have a device open without blocking it.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allow {
    pub executables: Vec<Glob>,
    pub cgroups: Vec<Glob>,
    pub monitors: Option<bool>,
}

impl Config {
    /// Reads a file. An error starts with its path and line.
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let (shown, mut bytes) = (path.display(), Vec::new());
        let read =
            |file: File| (&file).take(MAX_BYTES + 1).read_to_end(&mut bytes).and(file.metadata());
        let owner = match File::open(path).and_then(read) {
            Ok(owner) => owner,
            Err(error) => refuse!("cannot read {shown}: {}; check --config", reason(&error)),
        };
        if bytes.len() as u64 > MAX_BYTES {
            refuse!("{shown} is larger than a config may be (1 MiB); check --config");
        }
        let located = |(line, message)| Failure::refused(format!("{shown}:{line}: {message}"));
        let config = Self::parse(&bytes).map_err(located)?;
        let has_commands = config.devices.values().any(|class| class.reset.is_some());
        if has_commands && (owner.uid() != 0 || owner.mode() & 0o022 != 0) {
            refuse!(
                "{shown} has commands that run as root, and others can change it; chown root and chmod go-w it"
            );
        }
        Ok(config)
    }

    /// Takes out all that would change something, for `observe` mode.
    pub fn only_observe(&mut self) {
        self.devices.values_mut().for_each(|class| (class.reset, class.resource) = (None, None));
        self.kubernetes.fail_closed = false;
    }

    /// An error has its line.
    pub fn parse(bytes: &[u8]) -> Result<Self, (usize, String)> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let line = |at: usize| 1 + bytes.iter().take(at).filter(|byte| **byte == b'\n').count();
        let located = |error: toml::de::Error| {
            let message = error.message().replace("unknown field", "unknown key");
            (line(error.span().map_or(0, |span| span.start)), message)
        };
        let text = str::from_utf8(bytes).map_err(|error| {
            (line(error.valid_up_to()), "this is not UTF-8; save the file as UTF-8".to_owned())
        })?;
        let mut table = DeTable::parse(text).map_err(located)?;
        fold_keys(table.get_mut())
            .map_err(|key| (line(key.start), "duplicate key; remove one".to_owned()))?;
        let config = Self::deserialize(toml::Deserializer::from(table.clone())).map_err(located)?;
        let classes = table.get_ref().get("devices").and_then(|all| all.get_ref().as_table());
        let mut resources = BTreeSet::new();
        for (key, class) in classes.into_iter().flatten() {
            let (name, class) = (key.get_ref(), class.get_ref());
            let paths = class.get("paths").and_then(|paths| paths.get_ref().as_array());
            if Builtin::named(name).is_none() && paths.is_none_or(|paths| paths.is_empty()) {
                return Err((
                    line(key.span().start),
                    format!("the class {name} has no paths; give some"),
                ));
            }
            if let Some(resource) = class.get("resource")
                && !resources.insert(resource.get_ref().as_str().map(str::trim))
            {
                let message = "two classes have this resource; rename one";
                return Err((line(resource.span().start), message.to_owned()));
            }
        }
        Ok(config)
    }
}

/// Puts keys in lower case, except paths. Fails with the place of a key that is then there twice.
fn fold_keys(table: &mut DeTable<'_>) -> Result<(), Range<usize>> {
    for (key, mut value) in std::mem::take(table) {
        if let DeValue::Table(inner) = value.get_mut() {
            fold_keys(inner)?;
        }
        let (span, name) = (key.span(), key.into_inner());
        let name = if name.contains('/') { name } else { name.to_lowercase().into() };
        if table.insert(Spanned::new(span.clone(), name), value).is_some() {
            return Err(span);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "cpu_pool = \"2-3,8\"\ngrace = \"2m\"\n[require]\nfree_disk = { \"/Data\" = \"10GiB\" }\n\
        [devices.gpu]\npaths = [\"/dev/Gpu*\"]\nforeign = \"warn\"\n";

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let saved = "\u{feff}CPU_Pool = \" 2 - 3, 8 \"\r\ngrace = 120\r\n[Require]\r\n\
            free_disk = { \"/Data\" = \"10 gib\" }\r\n[devices.GPU]\r\n  paths = [\"/dev/Gpu*\"]\r\nforeign = \"Warn\"";
        let clean = Config::parse(CLEAN.as_bytes()).unwrap();
        assert_eq!(clean.grace, Some(Span(Duration::from_secs(120))));
        assert_eq!(Config::parse(saved.as_bytes()).unwrap(), clean);
    }

    #[test]
    fn an_error_has_its_line_and_cause() {
        for (from, to, line, cause) in [
            ("grace", "graze", 2, "unknown key `graze`"),
            ("2-3,8", "3-1", 1, "runs backwards"),
            ("2m", "soon", 2, "not a duration"),
            ("10GiB", "101%", 4, "not a size"),
            ("\"/Data\"", "data", 4, "not an absolute path"),
            ("gpu]", "\"g:1\"]", 5, "cannot name a class"),
            ("Gpu*", "Gpu[", 6, "not a glob"),
            ("\"warn\"", "true", 7, "a string in quotes"),
            ("foreign", "forin", 7, "unknown key `forin`"),
            ("gpu]\npaths = [\"/dev/Gpu*\"]", "tpu]", 5, "has no paths"),
            ("foreign = \"warn\"", "reset.command = []", 7, "start the command with"),
            ("foreign = \"warn\"", "reset.command = [\"wipe -f\"]", 7, "each argument apart"),
            (
                "foreign = \"warn\"",
                "reset.command = [\"wipe\", \"{dev}\"]",
                7,
                "the only placeholders",
            ),
            (
                "foreign = \"warn\"",
                "reset = { command = [\"wipe\"], timeout = 0 }",
                7,
                "cannot be a timeout",
            ),
            (
                "foreign = \"warn\"",
                "reset.command = [\"sh\", \"-c\", \"wipe {device}\"]",
                7,
                "whole arguments",
            ),
            ("[require]", "[policy]\nnuma = \"tight\"\n[require]", 4, "the values are best-effort"),
            ("[require]", "[policy]\nnumb = \"none\"\n[require]", 4, "the keys are numa"),
            ("foreign = \"warn\"", "resource = \"gpu\"", 7, "cannot name a resource"),
            (
                "foreign = \"warn\"",
                "resource = \"a/b\"\n[devices.vfio]\nresource = \"a/b\"",
                9,
                "two classes",
            ),
            ("[require]", "[require", 3, "unclosed table"),
            ("[require]", "Grace = 1\n[require]", 2, "duplicate key"),
        ] {
            let error = Config::parse(CLEAN.replace(from, to).as_bytes()).unwrap_err();
            assert!(error.0 == line && error.1.contains(cause), "{to}: {error:?}");
        }
    }

    /// The keys of a table, as the error for one that is not among them lists them.
    fn keys(table: &str) -> Vec<String> {
        let (_, error) = Config::parse(format!("{table}nonesuch = 1").as_bytes()).unwrap_err();
        let (_, known) = error.split_once("expected").unwrap_or_else(|| panic!("{table}: {error}"));
        known.split('`').skip(1).step_by(2).map(|key| format!("{table}{key}")).collect()
    }

    #[test]
    fn the_manual_has_every_key_and_no_other() {
        let tables =
            ["", "require.", "allow.", "kubernetes.", "devices.gpu.", "devices.gpu.reset."];
        let mut real: BTreeSet<_> = tables.into_iter().flat_map(keys).collect();
        real.retain(|key| !tables.iter().any(|table| table.starts_with(&format!("{key}."))));
        let rows = include_str!("../../../docs/configuration.md").lines();
        let listed = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let listed = listed.map(|key| key.replace("CLASS", "gpu").replace(".KEY", ""));
        assert_eq!(listed.collect::<BTreeSet<_>>(), real);
    }

    #[test]
    fn the_packaged_config_is_valid_with_all_its_examples() {
        let text = include_str!("../../../deploy/systemd/config.toml").replace("\"holdover\"", "0");
        let uncommented = text.lines().map(|line| {
            line.strip_prefix('#').filter(|line| !line.starts_with(' ')).unwrap_or(line)
        });
        let config = Config::parse(uncommented.collect::<Vec<_>>().join("\n").as_bytes()).unwrap();
        assert!(config.devices.len() == 1 && config.log_format.is_some());
    }

    #[test]
    fn the_manuals_example_is_valid() {
        let page = include_str!("../../../docs/configuration.md");
        let example = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
        assert_eq!(Config::parse(example.as_bytes()).unwrap().devices.len(), 3);
    }
}
