//! The source keeps to the layers that `docs/architecture.md` shows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Lowest first. Each may use only itself and those before it.
const AGENT: [&str; 14] = [
    "util",
    "linux",
    "config",
    "explain",
    "enforce",
    "devices",
    "volumes",
    "state",
    "engine",
    "batch",
    "kubernetes",
    "server",
    "daemon",
    "cli",
];
const RESOURCE_MANAGER: [&str; 7] =
    ["resources", "placement", "model", "admission", "ledger", "enforcement", "pods"];

/// One file, less its comments and its tests.
struct Source {
    /// Such as `kubernetes/nri/calls`. A folder's `mod.rs` has the folder's.
    module: PathBuf,
    text: String,
}

fn sources(dir: &str) -> Vec<Source> {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(dir);
    let (mut paths, mut sources) = (vec![top.clone()], Vec::new());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().unwrap() == "rs" {
            let mut module = path.strip_prefix(&top).unwrap().with_extension("");
            if module.ends_with("mod") {
                module.pop();
            }
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]").next().unwrap().lines();
            let text = code.filter(|line| !line.trim().starts_with("//")).collect();
            sources.push(Source { module, text });
        }
    }
    sources
}

impl Source {
    fn layer(&self) -> &str {
        self.module.iter().next().unwrap().to_str().unwrap()
    }

    /// The names that directly follow `prefix` in a path: `a` and `b` in `prefix::{a::X, b}`.
    fn names_after(&self, prefix: &str) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for rest in self.text.split(&format!("{prefix}::")).skip(1) {
            let mut depth = 0;
            names.insert(first_word(rest));
            for (at, c) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
                depth += i32::from(c == '{') - i32::from(c == '}');
                match depth {
                    0 => break,
                    1 if matches!(c, '{' | ',') => names.extend([first_word(&rest[at + 1..])]),
                    _ => {}
                }
            }
        }
        names.remove("");
        names
    }

    /// The names of the types and traits that it defines.
    fn defined(&self) -> impl Iterator<Item = &str> {
        let after = |kind| self.text.split(kind).skip(1).map(first_word);
        ["pub struct ", "pub enum ", "pub trait ", "pub type "].into_iter().flat_map(after)
    }
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

fn assert_layered(dir: &str, layers: &[&str]) {
    let mut sources = sources(dir);
    sources.retain(|source| !matches!(source.layer(), "lib" | "main" | "fuzz"));
    let rank = |source: &Source| {
        let rank = layers.iter().position(|layer| *layer == source.layer());
        rank.unwrap_or_else(|| panic!("{} is in no layer", source.module.display()))
    };
    for source in &sources {
        for name in source.names_after("crate") {
            // A crate's root can export a layer's types. The lowest that has the name is meant.
            let owners = sources
                .iter()
                .filter(|other| other.layer() == name || other.defined().any(|own| own == name));
            let lowest = owners.map(rank).min().unwrap_or(0);
            assert!(
                lowest <= rank(source),
                "{} uses {name}, of {}",
                source.module.display(),
                layers[lowest]
            );
        }
    }
}

#[test]
fn no_import_points_upward() {
    assert_layered("agent/src", &AGENT);
    assert_layered("resource-manager/src", &RESOURCE_MANAGER);
}

#[test]
fn no_modules_of_one_folder_import_each_other_in_a_cycle() {
    for dir in ["agent/src", "agent/api/src", "resource-manager/src", "ebpf/src"] {
        let sources = sources(dir);
        let modules: BTreeSet<_> = sources.iter().map(|source| &*source.module).collect();
        let mut imports = BTreeMap::<&Path, BTreeSet<PathBuf>>::new();
        for source in &sources {
            // What a file imports, each folder that it is in imports too.
            for (own, up) in source.module.ancestors().zip(1..) {
                let Some(folder) = own.parent() else { continue };
                let absolute: String =
                    folder.iter().map(|name| format!("::{}", name.display())).collect();
                let mut names = source.names_after(&format!("crate{absolute}"));
                names.extend(source.names_after(&vec!["super"; up].join("::")));
                let siblings = names.into_iter().map(|name| folder.join(name));
                imports.entry(own).or_default().extend(
                    siblings.filter(|other| {
                        other != own && other != folder && modules.contains(&**other)
                    }),
                );
            }
        }
        // What is left once every module that imports none of the rest has been taken out.
        while let Some(leaf) = imports
            .iter()
            .find(|(_, used)| used.iter().all(|other| !imports.contains_key(&**other)))
            .map(|(leaf, _)| *leaf)
        {
            imports.remove(leaf);
        }
        assert!(imports.is_empty(), "{dir} has a cycle among {imports:#?}");
    }
}

#[test]
fn only_the_edge_knows_protobuf() {
    for source in sources("agent/src") {
        let is_edge = ["server", "cli", "daemon", "kubernetes/nri", "kubernetes/device_plugin"]
            .iter()
            .any(|edge| source.module.starts_with(edge));
        let has_protobuf = source.names_after("holdover_api").contains("v1")
            || ["tonic::", "prost::"].iter().any(|name| source.text.contains(name));
        assert!(is_edge || !has_protobuf, "{} uses protobuf", source.module.display());
    }
}

#[test]
fn the_architecture_shows_these_layers_in_this_order() {
    let page = include_str!("../../docs/architecture.md");
    let shown =
        page.lines().filter_map(|line| line.strip_prefix("  ")?.split_once([' ', '/', '.']));
    let shown: Vec<_> = shown.map(|(name, _)| name).collect();
    for layers in [&AGENT[..], &RESOURCE_MANAGER] {
        assert!(
            shown.windows(layers.len()).any(|window| window == layers),
            "{layers:?} in {shown:?}"
        );
    }
}
