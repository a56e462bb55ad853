//! The binaries that go into the guest.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Builds these programs and test suites. `$HOLDOVER_BIN` replaces the `holdover` among them.
pub fn build(names: &[&'static str]) -> Result<Vec<(&'static str, PathBuf)>> {
    // The whole workspace, so that its dependencies are compiled with one set of features.
    find(
        &cargo(
            "build --workspace --bins --test bare_metal --test guest --test kubernetes --test batch",
        )?,
        names,
    )
}

/// What the scenarios and the bare-metal suite need.
pub fn build_for_suites() -> Result<Vec<(&'static str, PathBuf)>> {
    build(&["holdover", "workload", "pest", "guest", "bare_metal"])
}

/// Builds the benchmark and what it runs, all optimised.
pub fn build_for_bench() -> Result<Vec<(&'static str, PathBuf)>> {
    find(
        &cargo("build --release --package holdover-tests")?,
        &["holdover", "bench", "workload", "pest"],
    )
}

fn find(built: &[Value], names: &[&'static str]) -> Result<Vec<(&'static str, PathBuf)>> {
    let path = |name: &str| match std::env::var_os("HOLDOVER_BIN") {
        Some(given) if name == "holdover" => Ok(given.into()),
        _ => executable(built, name),
    };
    names.iter().map(|name| Ok((*name, path(name)?))).collect()
}

fn cargo(args: &str) -> Result<Vec<Value>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(args.split(' ')).args(["--locked", "--message-format=json-render-diagnostics"]);
    let output = cargo.current_dir(crate::workspace()).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cargo {args} failed");
    Ok(serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .collect::<Result<_, _>>()?)
}

fn executable(messages: &[Value], name: &str) -> Result<PathBuf> {
    let mut named = messages.iter().filter(|message| message["target"]["name"] == name);
    named
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no {name}"))
}
