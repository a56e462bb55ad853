//! The binaries that go into the guest.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The test programs, in the order in which they run.
pub const SUITES: [&str; 2] = ["guest", "bare_metal"];

/// Builds `holdover` (unless `$HOLDOVER_BIN` names it), `workload`, `pest` and the [`SUITES`].
pub fn build() -> Result<Vec<(&'static str, PathBuf)>> {
    let built =
        cargo("test --no-run -p holdover-tests -p holdover-vm-e2e --test bare_metal --test guest")?;
    let mut programs = vec![("holdover", holdover()?)];
    for name in ["workload", "pest"].into_iter().chain(SUITES) {
        programs.push((name, executable(&built, name)?));
    }
    Ok(programs)
}

fn holdover() -> Result<PathBuf> {
    match std::env::var_os("HOLDOVER_BIN") {
        Some(binary) => Ok(binary.into()),
        None => executable(&cargo("build --release --package holdover")?, "holdover"),
    }
}

/// Builds the benchmark and what it runs, all optimised.
pub fn build_for_bench() -> Result<Vec<(&'static str, PathBuf)>> {
    let built = cargo("build --release --package holdover-tests")?;
    let ours =
        ["bench", "workload", "pest"].into_iter().map(|name| Ok((name, executable(&built, name)?)));
    ours.chain([holdover().map(|it| ("holdover", it))]).collect()
}

/// Builds the Kubernetes suite, and gives it with the programs that it needs.
pub fn build_for_cluster() -> Result<ForCluster> {
    let built = cargo(
        "test --no-run -p holdover-tests -p holdover-vm-e2e --test bare_metal --test guest --test kubernetes",
    )?;
    let find = |name| executable(&built, name);
    Ok(ForCluster {
        workload: find("workload")?,
        pest: find("pest")?,
        device_plugin: find("device-plugin")?,
        reconcile: find("reconcile")?,
        suite: find("kubernetes")?,
    })
}

/// Builds the suite for the package, and its `workload`.
pub fn build_for_batch() -> Result<Vec<(&'static str, PathBuf)>> {
    let built =
        cargo("test --no-run -p holdover-tests -p holdover-vm-e2e --test bare_metal --test batch")?;
    ["workload", "batch"].into_iter().map(|name| Ok((name, executable(&built, name)?))).collect()
}

pub struct ForCluster {
    pub workload: PathBuf,
    pub pest: PathBuf,
    pub device_plugin: PathBuf,
    pub reconcile: PathBuf,
    pub suite: PathBuf,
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
        .find_map(|it| it["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no {name}"))
}
