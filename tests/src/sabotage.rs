//! The entries of `sabotage.toml`, and where in the source each applies.
//!
//! No entry names a Rust file, and spaces do not count, so code can move and be reformatted.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;

use crate::run;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sabotage {
    pub without: String,
    /// The name of a function, or of a file in `deploy`. By default, the whole source is searched.
    within: Option<String>,
    /// The text to replace. With none, the function returns `to` at once.
    from: Option<String>,
    to: String,
    pub fails: Vec<String>,
    #[serde(default)]
    pub on: Place,
}

/// Where an entry's tests run.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    #[default]
    Host,
    Policy,
    Vm,
    Batch,
    Cluster,
}

pub fn all() -> Vec<Sabotage> {
    #[derive(Deserialize)]
    struct List {
        sabotage: Vec<Sabotage>,
    }
    toml::from_str::<List>(include_str!("../sabotage.toml")).unwrap().sabotage
}

/// A file of the product's.
pub struct Source {
    pub path: String,
    pub text: String,
    /// The text up to its tests, without spaces, and where in the text each of those bytes is.
    dense: String,
    offsets: Vec<usize>,
}

pub fn sources(top: &Path) -> Vec<Source> {
    let patterns = ["agent/src/*.rs", "ebpf/src", "resource-manager/src", "deploy"];
    let paths = run(Command::new("git").arg("ls-files").args(patterns).current_dir(top));
    let read = |path: &str| {
        let text = fs::read_to_string(top.join(path)).unwrap();
        let code = text.split("#[cfg(test)]").next().unwrap().bytes().enumerate();
        let (offsets, dense): (_, Vec<_>) =
            code.filter(|(_, byte)| byte.is_ascii_graphic()).unzip();
        Source { path: path.into(), dense: String::from_utf8(dense).unwrap(), offsets, text }
    };
    paths.lines().map(read).collect()
}

impl Source {
    /// The body of each function of this name, from its opening brace.
    fn bodies(&self, name: &str) -> Vec<Range<usize>> {
        let starts = ["(", "<"].into_iter().flat_map(|next| {
            Vec::from_iter(self.dense.match_indices(&format!("fn{name}{next}")).map(|(at, _)| at))
        });
        let body = |start: usize| {
            let open = start + self.dense[start..].find(['{', ';'])?;
            let mut depth = 0;
            let length = self.dense[open..].find(|c| {
                depth += i32::from(c == '{') - i32::from(c == '}');
                depth == 0
            })?;
            (length > 0).then_some(open..open + length)
        };
        starts.filter_map(body).collect()
    }
}

impl Sabotage {
    /// The one file that it applies to, and that file's new text.
    pub fn apply<'a>(&self, sources: &'a [Source]) -> (&'a Source, String) {
        let mut edits = Vec::new();
        for source in sources {
            let scopes = match &self.within {
                Some(name) if !source.path.ends_with(&format!("/{name}")) => source.bodies(name),
                _ => vec![0..source.dense.len(); 1],
            };
            for scope in scopes {
                let Some(from) = &self.from else {
                    let at = source.offsets[scope.start] + 1;
                    edits.push((source, at..at, format!("return {};", self.to)));
                    continue;
                };
                let from: String = from.split_whitespace().collect();
                for (at, _) in source.dense[scope.clone()].match_indices(&from) {
                    let [first, last] =
                        [at, at + from.len() - 1].map(|at| source.offsets[scope.start + at]);
                    edits.push((source, first..last + 1, self.to.clone()));
                }
            }
        }
        let paths = Vec::from_iter(edits.iter().map(|(source, ..)| &source.path));
        assert!(
            edits.len() == 1,
            "the entry without {:?} must apply once, not in {paths:?}",
            self.without
        );
        let (source, range, to) = edits.remove(0);
        let mut text = source.text.clone();
        text.replace_range(range, &to);
        (source, text)
    }
}

#[test]
fn every_entry_applies_in_one_place_and_names_tests_that_exist() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let tests = run(Command::new("git").args(["grep", "-hoE", r"fn \w+\("]).current_dir(&top));
    let sources = sources(&top);
    for entry in all() {
        let (source, text) = entry.apply(&sources);
        assert_ne!(text, source.text, "{}", entry.without);
        for test in entry.fails.iter().filter_map(|test| test.rsplit("::").next()) {
            assert!(tests.contains(&format!("fn {test}(")), "there is no test {test}");
        }
    }
}
