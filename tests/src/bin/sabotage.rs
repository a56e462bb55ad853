//! Shows that the tests can fail: takes one protection at a time out of a copy of the source, and
//! expects every test that is listed for it to notice.
//!
//! `$ONLY` picks the entries whose description has that text, or one of several that are joined with `|`.
//! `$ON` picks those whose tests run in one place, and `$SHARD` a share of the rest.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use holdover_tests::run;
use holdover_tests::sabotage::{self, Place, Sabotage};
use holdover_tests::shard::Shard;

fn main() -> ExitCode {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let copy = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("sabotage");
    update_copy(source, &copy);
    let (mut sabotage, sources) = (sabotage::all(), sabotage::sources(source));
    let only = std::env::var("ONLY").unwrap_or_default();
    sabotage.retain(|case| only.split('|').any(|text| case.without.contains(text)));
    if let Ok(on) = std::env::var("ON") {
        let on: Place = toml::Value::String(on).try_into().unwrap();
        sabotage.retain(|case| case.on == on);
    }
    // So that each shard gets its share of the slow ones.
    sabotage.sort_by_key(|case| case.on as u8);
    let shard: Shard = std::env::var("SHARD").as_deref().unwrap_or("1/1").parse().unwrap();
    let sabotage = shard.of(sabotage);
    assert!(!sabotage.is_empty(), "no entry has been picked");

    for on in [Place::Host, Place::Policy, Place::Vm, Place::Batch, Place::Cluster] {
        let tests: Vec<_> = sabotage
            .iter()
            .filter(|case| case.on == on)
            .flat_map(|case| case.fails.clone())
            .collect();
        let failures = failures(&copy, &tests, on);
        assert!(failures.is_empty(), "these fail with nothing taken out: {failures:#?}");
    }
    let mut missed = 0;
    for entry @ Sabotage { without, fails, on, .. } in &sabotage {
        let (original, sabotaged) = entry.apply(&sources);
        put(&copy.join(&original.path), sabotaged.as_bytes());
        let failures = failures(&copy, fails, *on);
        put(&copy.join(&original.path), original.text.as_bytes());
        println!("without {without}:");
        for test in fails {
            match failures.get(test) {
                Some(message) => println!("  fails {test}: {message}"),
                None => println!("  STILL PASSES {test}"),
            }
        }
        missed += fails.len() - failures.len();
    }
    ExitCode::from(u8::from(missed > 0))
}

/// Files that are the same keep their times, so that they are not compiled again.
fn update_copy(source: &Path, copy: &Path) {
    let files = run(Command::new("git").arg("ls-files").current_dir(source));
    let list = copy.join("copied");
    for gone in fs::read_to_string(&list).unwrap_or_default().lines() {
        if !files.lines().any(|file| file == gone) {
            let _ = fs::remove_file(copy.join(gone));
        }
    }
    put(&list, files.as_bytes());
    for file in files.lines() {
        let (from, to) = (source.join(file), copy.join(file));
        let bytes = fs::read(&from).unwrap();
        if fs::read(&to).ok().as_ref() != Some(&bytes) {
            put(&to, &bytes);
        }
        fs::set_permissions(to, fs::metadata(from).unwrap().permissions()).unwrap();
    }
}

/// Builds the copy, and returns those of `tests` that fail with it. Each has the first line of its panic,
/// by which a reader can tell a failure that has another cause.
fn failures(copy: &Path, tests: &[String], on: Place) -> BTreeMap<String, String> {
    if tests.is_empty() {
        return BTreeMap::new();
    }
    let mut suite = Command::new("make");
    suite
        .current_dir(copy)
        .env_remove("CARGO_TARGET_DIR")
        .arg("SHARD=1/1")
        .arg(format!("TESTS={}", tests.join(" ")));
    suite.arg(match on {
        Place::Host => "host-test",
        Place::Policy => "policy-test",
        Place::Vm => "vm-test",
        Place::Batch => "batch-test",
        Place::Cluster => "cluster-test",
    });
    let timeout = if matches!(on, Place::Batch | Place::Cluster) { "90" } else { "10" };
    suite.env("HOLDOVER_TEST_TIMEOUT", timeout);
    let output = suite.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    let has_failed = |test: &&String| {
        let verdict = said.lines().find_map(|line| line.strip_prefix(&format!("test {test} ... ")));
        verdict.unwrap_or_else(|| {
            panic!("{test} did not run: {}", String::from_utf8_lossy(&output.stderr))
        }) != "ok"
    };
    let message = |test: &String| {
        let (_, panic) = said.rsplit_once(&format!("thread '{test}'"))?;
        panic.lines().nth(1).map(str::to_owned)
    };
    let failed = tests.iter().filter(has_failed);
    failed.map(|test| (test.clone(), message(test).unwrap_or_default())).collect()
}

fn put(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}
